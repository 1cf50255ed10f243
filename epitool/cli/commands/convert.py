"""`epitool convert`."""

from pathlib import Path
from typing import Annotated, cast

import typer

import epitool
from epitool import settings
from epitool.cli.commands import (
    Assembly,
    Command,
    Genome,
    Json,
    Replace,
    Seed,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.output import print_rows
from epitool.cli.terminal import Terminal
from epitool.formats.rows import Rows
from epitool.registry import TARGETS, Target

_Paths = Annotated[
    list[Path] | None,
    typer.Argument(
        help="Pair tables, BEDPE, SPEID's HDF5 or CELL_enhancers.npy; - for stdin.", metavar="FILES"
    ),
]
_Enhancers = Annotated[
    Path | None, create_option("FASTA with a record per pair, instead of FILES.")
]
_Labels = Annotated[
    Path | None, create_option("A label per line, for --enhancers and --promoters.")
]
_NullGenome = Annotated[
    bool, create_option("Use seeded random DNA at the real coordinates.", "--null-genome")
]
_Chain = Annotated[
    Path | None, create_option("A UCSC chain that lifts the pairs to another assembly.")
]
_Target = Annotated[
    str | None,
    create_choice("What the labels mean. Default: regulation for CRISPR, else contact.", TARGETS),
]
_ChannelOrder = Annotated[
    str | None,
    create_option(
        f"The bases of a one-hot file's four channels. Default: {settings.CHANNEL_ORDER}."
    ),
]
_ChannelCheck = Annotated[
    bool, create_option("Reject a channel order that the sequence contradicts.")
]
_LabelColumn = Annotated[
    str | None, create_option("The label column, by name or number. Default: label.")
]
_FeatureColumns = Annotated[
    list[str] | None,
    create_option("A column to import as a feature; repeatable.", "--feature-column"),
]
_Cells = Annotated[
    list[str] | None,
    create_option("Each file's cell line, or those to select from one file of several.", "--cell"),
]


def render_cell_lines(terminal: Terminal, rows: Rows) -> None:
    count_columns = ("pairs", "positives", "enhancers", "promoters")
    other_columns = [name for name in rows[0] if name not in ("cell", *count_columns)]
    terminal.print_summary(rows, ["cell"], [*count_columns, *other_columns], count_columns[:2])


def run_convert(
    path: _Paths = None,
    enhancers: _Enhancers = None,
    promoters: Annotated[Path | None, create_option("FASTA with a record per pair.")] = None,
    labels: _Labels = None,
    genome: Genome = None,
    null_genome: _NullGenome = False,
    chain: _Chain = None,
    chromosomes: Annotated[str, create_option("Keep only pairs on these, as in chr20,chr21.")] = "",
    assembly: Assembly = None,
    target: _Target = None,
    enhancer_length: Annotated[
        int | None,
        create_option(f"The window length, in bases. Default: {settings.ENHANCER_LENGTH}."),
    ] = None,
    promoter_length: Annotated[
        int | None,
        create_option(f"The window length, in bases. Default: {settings.PROMOTER_LENGTH}."),
    ] = None,
    channel_order: _ChannelOrder = None,
    channel_check: _ChannelCheck = True,
    label_column: _LabelColumn = None,
    feature_columns: _FeatureColumns = None,
    replace: Replace = False,
    store: Store = None,
    cells: _Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Store cell lines' pairs, and their sequence if there is any."""
    rows = epitool.convert(
        path,
        store=store,
        cells=cells or (),
        enhancers=enhancers,
        promoters=promoters,
        labels=labels,
        genome=genome,
        null_genome=null_genome,
        seed=seed,
        chain=chain,
        target=cast(Target | None, target),
        chromosomes=chromosomes.replace(",", " ").split(),
        assembly=assembly,
        enhancer_length=enhancer_length,
        promoter_length=promoter_length,
        channel_order=channel_order,
        channel_check=channel_check,
        label_column=label_column,
        feature_columns=feature_columns or (),
        replace=replace,
    )
    print_rows(rows, as_json, render_cell_lines)


COMMANDS = [Command("convert", run_convert)]
