"""export: the store's content as tables, FASTA and model files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec import structs

from epitool import registry
from epitool.errors import require, require_choice
from epitool.features import pep
from epitool.formats.files import FilePath
from epitool.formats.outputs import check_output, write_signed_output
from epitool.formats.rows import ExportModelRow, RowList, wrap_table_stream
from epitool.genome import dna
from epitool.genome.pairs import ANCHOR_NAMES
from epitool.ingest.cell_lines import (
    build_negative_rate_column,
    build_pair_columns,
    require_sequence,
    select_comparable_cells,
    select_single_cell,
)
from epitool.predictor.card import require_stored_model
from epitool.runtime import parallel
from epitool.runtime.progress import log_warning
from epitool.settings import to_tuple
from epitool.store.cells import read_pairs
from epitool.store.feature_sets import get_feature_set, has_feature_set
from epitool.store.records import RUNS
from epitool.store.store import Store, StorePath
from epitool.training.held_out_scores import read_run_scores, summarize_run
from epitool.training.predictors import load_run_predictor
from epitool.training.runs import select_current_runs
from epitool.training.splits import open_split

_BATCH_ROWS = 100_000
_KMER_BATCH_ROWS = 1000  # for tables with two columns per 6-mer


@wrap_table_stream
def export_pairs(
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    split: str | None = None,
    names: bool = False,
) -> Iterator[pa.Table]:
    """List cell lines' pairs and labels, in their stored order.

    Parameters
    ----------
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell lines. Default: all.
    split : str, optional
        Add the column "fold", with each pair's fold in this split.
    names : bool
        Whether to add the elements' and genes' names.

    Returns
    -------
    TableStream
    """
    with Store(store) as opened_store:
        entries = select_comparable_cells(opened_store, to_tuple(cells))
        folds = open_split(opened_store, split, entries).folds if split else {}
        name_columns = dict.fromkeys(
            name for cell in entries for name in cell.record.name_columns if names
        )
        rates = [cell.record.negative_rate for cell in entries]
        for cell in entries:
            pairs = read_pairs(cell, names=names)
            columns = build_pair_columns(cell.name, pairs, np.arange(len(pairs)))
            if split:
                columns["fold"] = folds[cell.name]
            for name in name_columns:
                columns[name] = pa.array(pairs.names.get(name, [None] * len(pairs)), pa.string())
            columns |= build_negative_rate_column(pairs.negative_rate, len(pairs), rates)
            yield pa.table(columns)


@wrap_table_stream
def export_scores(
    run: str, *, store: StorePath = None, cells: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """List a run's held-out pairs, with the columns "fold" and "score".

    Parameters
    ----------
    run : str
        The run's name.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell lines to score. Default: the run's own.

    Returns
    -------
    TableStream
    """
    with Store(store) as opened_store:
        [entry] = select_current_runs(opened_store, [run])
        entries = select_comparable_cells(opened_store, to_tuple(cells) or entry.record.cells)
        rates = [cell.record.negative_rate for cell in entries]
        for cell in entries:
            scores = read_run_scores(opened_store, entry, cell.name)
            rows = np.flatnonzero(scores.held_out_mask)
            fold = pa.nulls(len(rows), pa.int16()) if scores.fold is None else scores.fold[rows]
            yield pa.table(
                build_pair_columns(cell.name, scores.pairs, rows)
                | {"fold": fold, "score": scores.score[rows]}
                | build_negative_rate_column(cell.record.negative_rate, len(rows), rates)
            )


@wrap_table_stream
def export_features(
    feature_set: str | None = None, *, store: StorePath = None, cells: Sequence[str] = ()
) -> Iterator[pa.Table]:
    """List one cell line's pairs with a column per feature. DNA becomes counts of each 6-mer.

    Parameters
    ----------
    feature_set : str, optional
        The feature set, or "imported" for the converted table's columns. Default: the only one.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell line. Default: the only one.

    Returns
    -------
    TableStream
    """
    with Store(store) as opened_store:
        cell = select_single_cell(opened_store, to_tuple(cells))
        known_sets = (*registry.FEATURE_SETS, registry.IMPORTED)
        stored_sets = [name for name in known_sets if has_feature_set(opened_store, cell, name)]
        require(
            feature_set or len(stored_sets) == 1,
            f"Select a feature set with `feature_set`. "
            f"{cell.name} has: {', '.join(stored_sets) or 'none'}.",
            code="ambiguous_feature_set" if stored_sets else "missing_features",
        )
        pairs = read_pairs(cell)
        features = get_feature_set(opened_store, cell, feature_set or stored_sets[0]).read()
    rate = pairs.negative_rate
    for batch in parallel.split_range(
        len(pairs), _KMER_BATCH_ROWS if features.dna else _BATCH_ROWS
    ):
        block = features[batch]
        rows = np.arange(batch.start, batch.stop)
        columns = build_pair_columns(cell.name, pairs, rows)
        columns |= {column.name: values for column, values in zip(block.columns, block.values.T)}
        for anchor_name, anchor in zip(ANCHOR_NAMES, block.dna):
            kmer_counts = zip(pep.VOCABULARY, anchor.map_to_pairs(pep.count_words).T)
            columns |= {f"{kmer} ({anchor_name})": counts for kmer, counts in kmer_counts}
        yield pa.table(columns | build_negative_rate_column(rate, len(rows), [rate]))


def export_sequences(
    element: str, *, store: StorePath = None, cells: Sequence[str] = ()
) -> Iterator[str]:
    """List one cell line's windows as FASTA.

    Parameters
    ----------
    element : {"enhancer", "promoter"}
        The element of each pair.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    cells : str or sequence of str
        The cell line. Default: the only one.

    Returns
    -------
    iterator of str
        A record per pair, named by its 1-based row and, if they are known, its coordinates.
    """
    require_choice("element", element, ANCHOR_NAMES)
    with Store(store) as opened_store:
        cell = select_single_cell(opened_store, to_tuple(cells))
        require_sequence(cell)
        anchor = read_pairs(cell, sequence=True).anchors[ANCHOR_NAMES.index(element)]
    regions = [""] * len(anchor.identity)
    if anchor.intervals is not None:
        windows = anchor.intervals.to_windows(anchor.length)
        coordinates = zip(windows.chrom, windows.start, windows.end)
        regions = [f" {chrom}:{start}-{end}" for chrom, start, end in coordinates]
    return (
        f">{element}_{row_number}{regions[index]}\n{dna.decode(anchor.required_sequence[index])}\n"
        for row_number, index in enumerate(anchor.index.tolist(), 1)
    )


def export_model(
    run: str, output: FilePath, *, store: StorePath = None, credit: str = "", replace: bool = False
) -> RowList[ExportModelRow]:
    """Write a run's models and their card as one file, which `predict` and `link` use.

    Parameters
    ----------
    run : str
        The run's name.
    output : path
        The file to write, such as "links.epitool".
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    credit : str
        The source of the training data, for the card.
    replace : bool
        Whether to overwrite a file that epitool did not write.

    Returns
    -------
    RowList
        One row, which describes the file.
    """
    path = Path(output)
    check_output(path, replace)
    with Store(store) as opened_store:
        entry = opened_store.get(RUNS, run)
        predictor = load_run_predictor(opened_store, entry)
        require_stored_model(predictor.name, predictor.card)
        if reason := opened_store.get_stale_reason(entry):
            log_warning(
                f"Run {run!r} is stale: {reason}. Its card will have no held-out metrics.",
                code="stale_entry",
            )
        metrics = () if reason else tuple(summarize_run(opened_store, entry))
        predictor.card = structs.replace(predictor.card, held_out_metrics=metrics, credit=credit)
        with write_signed_output(path, replace) as temporary_path:
            predictor.save(temporary_path)
    model_count = len(predictor.card.members)
    row = ExportModelRow(file=str(path), run=run, models=model_count, bytes=path.stat().st_size)
    return RowList([row])
