"""`epitool report`."""

from pathlib import Path
from typing import Annotated

import epitool
from epitool import settings
from epitool.cli.commands import (
    Cells,
    Command,
    Genes,
    Json,
    ReplaceFile,
    Runs,
    Seed,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.output import print_rows
from epitool.cli.terminal import render_all_columns


def run_report(
    runs: Runs = None,
    output: Annotated[Path, create_option("The HTML file to write.", "--output", "-o")] = Path(
        "report.html"
    ),
    figures: Annotated[
        Path | None, create_option("Also write each figure to this directory.")
    ] = None,
    figure_format: Annotated[
        str | None, create_choice("The figures' format. Default: png.", settings.FIGURE_FORMATS)
    ] = None,
    locus: Annotated[
        str | None, create_option("The region of the arc plot, as in chr1:1000000-2000000.")
    ] = None,
    genes: Genes = None,
    replace: ReplaceFile = False,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page: verdicts, curves, heatmaps and explanations."""
    rows = epitool.write_report(
        runs or (),
        output,
        store=store,
        cells=cells or (),
        figures=figures,
        figure_format=figure_format,
        locus=locus,
        genes=genes,
        replace=replace,
        seed=seed,
    )
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [Command("report", run_report, {"write_report": ()})]
