"""`epitool export`."""

from pathlib import Path
from typing import Annotated

import epitool
from epitool.cli.commands import (
    Cells,
    Command,
    Json,
    ReplaceFile,
    Run,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.output import print_rows, print_tables, write_stdout
from epitool.cli.terminal import render_all_columns

GROUP_HELP = "Print stored pairs, sequences, features or scores, or write a model file."


def run_export_pairs(
    split: Annotated[str | None, create_option("Add each pair's fold in this split.")] = None,
    names: Annotated[bool, create_option("Add the elements' and genes' names.", "--names")] = False,
    store: Store = None,
    cells: Cells = None,
    as_json: Json = False,
) -> None:
    """Print a cell line's pairs and labels."""
    tables = epitool.export_pairs(store=store, cells=cells or (), split=split, names=names)
    print_tables(tables, as_json)


def run_export_sequences(
    element: Annotated[str, create_choice("The element of each pair.", ("enhancer", "promoter"))],
    store: Store = None,
    cells: Cells = None,
) -> None:
    """Print FASTA, with a record per pair."""
    write_stdout(epitool.export_sequences(element, store=store, cells=cells or ()))


def run_export_features(
    feature_set: Annotated[
        str | None,
        create_option("The feature set; imported for the converted table's columns.", "--set"),
    ] = None,
    store: Store = None,
    cells: Cells = None,
    as_json: Json = False,
) -> None:
    """Print a cell line's pairs with a column per feature."""
    print_tables(epitool.export_features(feature_set, store=store, cells=cells or ()), as_json)


def run_export_scores(
    run: Run, store: Store = None, cells: Cells = None, as_json: Json = False
) -> None:
    """Print a run's held-out pairs with their folds and scores."""
    print_tables(epitool.export_scores(run, store=store, cells=cells or ()), as_json)


def run_export_model(
    run: Run,
    output: Annotated[
        Path, create_option("The model file to write, as in links.epitool.", "--output", "-o")
    ],
    credit: Annotated[
        str, create_option("The source of the training data, for the model card.")
    ] = "",
    replace: ReplaceFile = False,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Write a run's models as one file, which predict and link use without a store."""
    rows = epitool.export_model(run, output, store=store, credit=credit, replace=replace)
    print_rows(rows, as_json, render_all_columns)


COMMANDS = [
    Command("export pairs", run_export_pairs),
    Command("export sequences", run_export_sequences),
    Command("export features", run_export_features),
    Command("export scores", run_export_scores),
    Command("export model", run_export_model),
]
