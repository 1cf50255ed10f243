"""`epitool attribute`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import epitool
from epitool.cli.commands import (
    Assembly,
    Command,
    Device,
    Genome,
    Json,
    ReplaceFile,
    Store,
    create_option,
)
from epitool.cli.commands.predict import Factory
from epitool.cli.output import print_tables
from epitool.cli.terminal import TableView, sort_descending


def _sort_by_largest_effect(table: Any) -> Any:
    import pyarrow.compute as pc

    return sort_descending(pc.max_element_wise(*(pc.abs(table[base]) for base in "ACGT")))


_VIEW = TableView(
    priority_columns=("pair", "element", "offset", "ref", *"ACGT"),
    select_rows=_sort_by_largest_effect,
    selection_note="smaller effects",
)


def run_attribute(
    run: Annotated[str, typer.Argument(help="A run or a model file of a network.")],
    pairs: Annotated[
        Path | None, typer.Argument(help="A pair table, or - for stdin. Default: a stored pair.")
    ] = None,
    pair: Annotated[
        int | None, create_option("One pair, by its 1-based row in PAIRS or in export pairs.")
    ] = None,
    cells: Annotated[
        list[str] | None,
        create_option("The stored pair's cell line. Default: the run's.", "--cell"),
    ] = None,
    genome: Genome = None,
    assembly: Assembly = None,
    model: Factory = None,
    plot: Annotated[
        Path | None, create_option("Draw one pair's effects in this PNG, SVG or PDF file.")
    ] = None,
    replace: ReplaceFile = False,
    device: Device = "auto",
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Show how every substitution in a pair's windows changes a network's logit."""
    tables = epitool.compute_attributions(
        run,
        pairs,
        store=store,
        cells=cells or (),
        pair=pair,
        genome=genome,
        assembly=assembly,
        model=model,
        plot=plot,
        replace=replace,
        device=device,
    )
    print_tables(tables, as_json, _VIEW)


COMMANDS = [Command("attribute", run_attribute, {"compute_attributions": ()})]
