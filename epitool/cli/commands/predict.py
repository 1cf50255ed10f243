"""`epitool predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import epitool
from epitool.cli.commands import Command, Device, Json, Store, Style, create_option
from epitool.cli.output import print_tables

Factory = Annotated[
    str | None,
    create_option("For a run of your own module: its package.module:factory.", metavar="NAME"),
]


def run_predict(
    run: Annotated[str, typer.Argument(help="A run, a shipped model or a model file.")],
    pairs: Annotated[
        Path | None, typer.Argument(help="A pair table, or - for stdin. Default: the stored pairs.")
    ] = None,
    *,
    variants: Annotated[
        Path | None,
        create_option(
            "For networks: score the alleles of this VCF or table in the pairs' windows."
        ),
    ] = None,
    model: Factory = None,
    style: Style = "tsv",
    device: Device = "auto",
    store: Store = None,
    cells: Annotated[
        list[str] | None,
        create_option(
            "The cell line whose pairs to score or, with PAIRS, whose tracks to use.", "--cell"
        ),
    ] = None,
    as_json: Json = False,
    **inputs: Any,
) -> None:
    """Score pairs, each with the model that held out its chromosome."""
    tables = epitool.predict(
        run,
        pairs,
        store=store,
        cells=cells or (),
        style=style,
        device=device,
        variants=variants,
        model=model,
        **inputs,
    )
    print_tables(tables, as_json)


COMMANDS = [Command("predict", run_predict)]
