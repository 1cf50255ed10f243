"""`epitool features`."""

from typing import Annotated, Any

import epitool
from epitool import registry
from epitool.cli.commands import Cells, Command, Json, Store, create_choice
from epitool.cli.output import print_rows
from epitool.cli.terminal import render_all_columns


def run_features(
    feature_set: Annotated[str, create_choice("The feature set.", registry.FEATURE_SETS, "--set")],
    *,
    store: Store = None,
    cells: Cells = None,
    as_json: Json = False,
    **inputs: Any,
) -> None:
    """Compute features of a cell line's pairs, from tracks or from sequence."""
    rows = epitool.compute_features(feature_set, store=store, cells=cells or (), **inputs)
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [Command("features", run_features, {"compute_features": ()})]
