"""`epitool fetch`."""

from pathlib import Path
from typing import Annotated

import typer

import epitool
from epitool import settings
from epitool.cli.commands import Cells, Command, Json, create_option
from epitool.cli.output import print_rows
from epitool.cli.terminal import render_all_columns


def run_fetch(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(settings.DOWNLOADS)}.")],
    folder: Annotated[Path, create_option("The output directory.", "--dir")] = Path("epitool-data"),
    mirror: Annotated[
        str | None, create_option("A base URL that serves the same files, by their paths in --dir.")
    ] = None,
    cells: Cells = None,
    as_json: Json = False,
) -> None:
    """Download the public data that the examples use."""
    rows = epitool.fetch(name, folder, cells=cells or (), mirror=mirror)
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [Command("fetch", run_fetch)]
