"""`epitool demo`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import epitool
from epitool.cli.commands import Command, Json, Seed, create_option
from epitool.cli.commands.audit import summarize_answers
from epitool.cli.output import print_rows
from epitool.cli.terminal import Terminal

_Directory = Annotated[
    Path,
    typer.Argument(
        help="The directory for the files, the store and the report.", metavar="DIRECTORY"
    ),
]


def _render_summary(directory: Path, terminal: Terminal, rows: Sequence[Any]) -> None:
    """Draw a line for each run's AuditRow, and name the files to open."""
    summaries = [
        {"run": row["run"], "AUPRC": row["auprc"], "chance": row["chance"]} | summarize_answers(row)
        for row in rows
    ]
    terminal.print_blank_line()
    terminal.print_table(summaries, list(summaries[0]))
    terminal.print_blank_line()
    terminal.print_paragraph(f"The runs and their audits: {directory / 'report.html'}")
    terminal.print_paragraph(f"Loops, links, specific genes and variants: {directory / '*.tsv'}")
    terminal.print_paragraph(f"The simulated inputs, to try any command: {directory / 'data'}")


def run_demo(
    folder: _Directory = Path("epitool-demo"),
    store: Annotated[Path | None, create_option("The store. Default: in DIRECTORY.")] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Simulate a small genome and three cell lines, and run every stage on them."""
    rows = epitool.demo(folder, store=store, seed=seed)
    print_rows(rows, as_json, partial(_render_summary, folder))


COMMANDS = [Command("demo", run_demo)]
