"""`epitool split`."""

from pathlib import Path
from typing import Annotated

import typer

import epitool
from epitool import settings
from epitool.cli.commands import (
    Cells,
    Command,
    Json,
    Replace,
    Seed,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.output import print_rows
from epitool.cli.terminal import Terminal, list_nonempty_columns
from epitool.formats.rows import Rows


def render_folds(terminal: Terminal, rows: Rows) -> None:
    """Draw a row per fold, in which the list of chromosomes wraps between names."""
    spaced = [row | {"chromosomes": row.get("chromosomes", "").replace(",", ", ")} for row in rows]
    terminal.print_table(spaced, list_nonempty_columns(rows), wrapped_column="chromosomes")


def run_split(
    name: Annotated[
        str | None, typer.Argument(help="The split's name. Default: derived from --by and --folds.")
    ] = None,
    by: Annotated[
        str | None,
        create_choice(
            "The unit that is assigned to folds. Default: chromosome.",
            [*settings.DEFAULT_FOLDS, "column"],
        ),
    ] = None,
    folds: Annotated[
        str | None,
        create_option(
            "The fold count, or all for one per chromosome. Default: 5, or 10 for random."
        ),
    ] = None,
    groups: Annotated[
        str | None, create_option('Each fold\'s chromosomes, as in "chr1,chr10;chr3,chr4".')
    ] = None,
    table: Annotated[
        Path | None, create_option("A table of pairs with a fold column.", "--from")
    ] = None,
    fold_column: Annotated[str | None, create_option("That column's name. Default: fold.")] = None,
    replace: Replace = False,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Assign the pairs of every cell line to folds."""
    rows = epitool.split(
        name,
        store=store,
        by=by,
        folds=folds,
        groups=groups,
        table=table,
        fold_column=fold_column,
        cells=cells or (),
        seed=seed,
        replace=replace,
    )
    print_rows(rows, as_json, render_folds)


COMMANDS = [Command("split", run_split)]
