"""`epitool augment`."""

from typing import Annotated

import epitool
from epitool import settings
from epitool.cli.commands import (
    Cells,
    Command,
    Fold,
    Json,
    ReverseComplement,
    Seed,
    Split,
    Store,
    create_choice,
)
from epitool.cli.output import print_rows
from epitool.cli.terminal import render_all_columns


def run_augment(
    split: Split = None,
    fold: Fold = None,
    mode: Annotated[
        str,
        create_choice("Rotate windows, or shift them along the genome.", settings.AUGMENTATIONS),
    ] = "rotate",
    reverse_complement: ReverseComplement = False,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write class-balanced shards from a split's training folds."""
    rows = epitool.augment(
        store=store,
        cells=cells or (),
        split=split,
        fold=fold,
        mode=mode,
        reverse_complement=reverse_complement,
        seed=seed,
    )
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [Command("augment", run_augment)]
