"""`epitool info`."""

from typing import Annotated

import typer

import epitool
from epitool.cli.commands import Cells, Command, Json, Store, create_option
from epitool.cli.output import print_rows
from epitool.cli.terminal import Terminal, render_all_columns
from epitool.formats.rows import Rows


def _format_size(byte_count: int) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count / 1e3:.0f} kB"


def render_entries(terminal: Terminal, rows: Rows) -> None:
    """Draw a table per kind of entry, in which the details wrap and the names do not."""
    for index, kind in enumerate(dict.fromkeys(row["kind"] for row in rows)):
        if index:
            terminal.print_blank_line()
        entries = [
            {
                kind: row["name"],
                "size": _format_size(row["bytes"]).rjust(8),
                "details": row["details"] + ("" if row["status"] == "ok" else f"; {row['status']}"),
            }
            for row in rows
            if row["kind"] == kind
        ]
        terminal.print_table(entries, [kind, "size", "details"], wrapped_column="details")


def run_info(
    model: Annotated[
        str | None,
        typer.Argument(help="A model file, a shipped model or a run. Default: the store."),
    ] = None,
    verify: Annotated[
        bool, create_option("Read all data and verify its checksums.", "--verify")
    ] = False,
    store: Store = None,
    cells: Cells = None,
    as_json: Json = False,
) -> None:
    """List the store's entries and their status, or describe a model and its required inputs."""
    rows = epitool.info(model, store=store, cells=cells or (), verify=verify)
    print_rows(rows, as_json, render_all_columns if model else render_entries)


COMMANDS = [Command("info", run_info)]
