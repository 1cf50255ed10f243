"""`epitool remove`."""

from typing import Annotated

import typer

import epitool
from epitool import settings
from epitool.cli.commands import Command, Json, Store, create_choice, create_option
from epitool.cli.output import print_rows
from epitool.cli.terminal import Terminal
from epitool.errors import require
from epitool.formats.rows import Rows


def render_removals(terminal: Terminal, rows: Rows) -> None:
    for row in rows:
        terminal.print_paragraph(f"Removed the {row['kind']} {row['name'] or ''}".strip() + ".")


def run_remove(
    name: Annotated[str | None, typer.Argument(help="A name that info lists.")] = None,
    kind: Annotated[
        str | None,
        create_choice("The kind of entry, if two share the name.", settings.ENTRY_GROUPS),
    ] = None,
    cache: Annotated[
        bool,
        create_option("Remove checkpoints, cached results and unused models instead.", "--cache"),
    ] = False,
    store: Store = None,
    cells: Annotated[list[str] | None, create_option("", "--cell", hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Delete a cell line, split, feature set, shard set or run."""
    require(
        not cells,
        "--cell does not restrict what remove deletes. Pass the name that `info()` lists.",
        code="unused_option",
    )
    print_rows(epitool.remove(name, store=store, kind=kind, cache=cache), as_json, render_removals)


COMMANDS = [Command("remove", run_remove)]
