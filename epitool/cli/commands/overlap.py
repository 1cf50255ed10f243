"""`epitool overlap`."""

from typing import Annotated

import epitool
from epitool import settings
from epitool.cli.commands import Cells, Command, Json, Store, create_option
from epitool.cli.output import print_rows, print_tables
from epitool.cli.terminal import render_all_columns
from epitool.errors import require

_Thresholds = Annotated[
    list[float] | None,
    create_option(
        "The minimum overlap, as a fraction of the shorter element; twice for the matrix's two "
        f"triangles. Default: {settings.OVERLAP_THRESHOLD}.",
        "--threshold",
    ),
]


def run_overlap(
    thresholds: _Thresholds = None,
    percent: Annotated[
        bool,
        create_option(
            "Print the percentage of the smaller cell line's positives that match.", "--percent"
        ),
    ] = False,
    summary: Annotated[
        bool, create_option("Print only the minimum, mean and maximum percentage.", "--summary")
    ] = False,
    list_matches: Annotated[bool, create_option("List the matches instead.", "--list")] = False,
    store: Store = None,
    cells: Cells = None,
    as_json: Json = False,
) -> None:
    """Count the positive pairs that cell lines have in common."""
    require(
        percent + summary + list_matches < 2,
        "--percent, --summary and --list are mutually exclusive.",
        code="conflicting_options",
    )
    if list_matches:
        print_tables(
            epitool.overlap_matches(thresholds or (), store=store, cells=cells or ()), as_json
        )
        return
    rows = epitool.overlap(
        thresholds or (), store=store, cells=cells or (), percent=percent, summary=summary
    )
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [Command("overlap", run_overlap, {"overlap": (), "overlap_matches": ["list_matches"]})]
