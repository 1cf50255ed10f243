"""import_scores: store an external method's predictions as a run."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from epitool.audit import score_import
from epitool.audit.provenance import ModelProvenance, trace_provenance
from epitool.audit.score_import import ScoreOptions
from epitool.errors import require, require_choice
from epitool.evaluation.splits import TRAINING
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.genome import IntArray
from epitool.ingest.cell_lines import require_labels
from epitool.ingest.joins import TableJoin, join_table
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_warning
from epitool.settings import AGGREGATES, JOINS, to_tuple
from epitool.store.entry import Entry
from epitool.store.records import RUNS, DeclaredFolds, ImportedScores, RunRecord
from epitool.store.runs import HeldOutScores, Run, read_held_out
from epitool.store.store import Store, StorePath
from epitool.training.runs import RunName, find_cached_run, log_cache_hit, publish_run
from epitool.training.splits import (
    assign_folds_from_column,
    create_column_rule,
    open_split,
    save_split,
)

_KEY_VERSION = 3


def _save_column_split(
    store: Store, run_name: str, digest: str, column: str, joins: Sequence[TableJoin]
) -> str:
    """Store a fold column as a split, and return its name. As in scikit-learn, -1 is training."""
    assignment = assign_folds_from_column(joins, TRAINING)
    rule = create_column_rule(digest, column, joins, assignment)
    name = f"{run_name}-folds-{compute_digest(rule)[:6]}"
    save_split(store, name, rule, lambda: assignment, replace=False)
    return name


def _build_scores(
    joins: Sequence[TableJoin],
    folds: Mapping[str, IntArray],
    provenance: ModelProvenance | None,
    options: ScoreOptions,
) -> tuple[list[HeldOutScores], tuple[str, ...]]:
    """Return each cell line's scores, and the cell lines whose rows are all training data."""
    held_out = []
    training_cells = []
    for join in joins:
        fold = folds.get(join.cell.name)
        if provenance and (model_fold := provenance.folds.get(join.cell.name)) is not None:
            fold = model_fold if fold is None else np.where(model_fold < 0, model_fold, fold)
        fold = score_import.mark_training_pairs(join, fold)
        if score_import.has_no_held_out_pairs(join, fold):
            training_cells.append(join.cell.name)
            fold = None
        held_out.append(score_import.build_held_out_scores(join, fold, options))
    if training_cells:
        log_warning(
            f"No scored pair of {', '.join(training_cells)} is held out, so the metrics may "
            "measure only memorization.",
            code="no_held_out_pairs",
        )
    return held_out, tuple(training_cells)


def _check_fold_columns(
    joins: Sequence[TableJoin], held_out: Sequence[HeldOutScores]
) -> tuple[DeclaredFolds, ...]:
    results: list[DeclaredFolds] = []
    for join, scores in zip(joins, held_out):
        results += score_import.check_declared_folds(join, ~np.isnan(scores.score))
    for declared in results:
        if any(declared.overlap_fractions.values()):
            log_warning(
                f"According to column {declared.column!r}, held-out pairs of {declared.cell} "
                "overlap training rows, so the metrics may measure only memorization.",
                code="leaking_folds",
            )
    return tuple(results)


def _is_same_import(keys: Sequence[str], held_out: Mapping[str, HeldOutScores], run: Run) -> bool:
    return run.key in keys and all(
        np.allclose(read_held_out(run, name).score, scores.score, atol=0, equal_nan=True)
        for name, scores in held_out.items()
    )


def import_scores(
    path: TableInput,
    score_column: str | None = None,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    name: str | None = None,
    split: str | None = None,
    fold_column: str | None = None,
    model: FilePath | None = None,
    join: str | None = None,
    aggregate: str | None = None,
    fill: float | None = None,
    lower_is_better: bool = False,
    threshold: float | None = None,
    weight_column: str | None = None,
    weights: TableInput | None = None,
    replace: bool = False,
) -> str:
    """Join a table of predictions to stored pairs, and store the scores as a run.

    Parameters
    ----------
    path : path or table
        The table of predictions, or "-" for standard input.
    score_column : str, optional
        The column of scores. Default: "score", or the method's own, such as "ABC.Score".
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        The cell lines. Default: those that the table names, or the store's only one.
    name : str, optional
        The run's name. Default: "scores-" and the file's stem, or "scores-table".
    split : str, optional
        The stored split in which you declare that the scores were held out.
    fold_column : str, optional
        Instead of `split`, the table's column of held-out folds, or of train and test.
    model : path, optional
        The model file that made epitool's own "e2g" or "igvf" output, for its training
        chromosomes. A shipped model or a run of the store is found by its digest.
    join : {"exact", "overlap"}, optional
        How rows are matched to pairs. Default: by gene and overlap if the elements differ.
    aggregate : {"sum", "mean", "max", "min"}, optional
        How a pair's several scores are combined. Default: "sum" for ABC, else "mean".
    fill : float, optional
        The score of a pair without a prediction. Default: 0, or else the lowest rank. Setting it
        also accepts a join that leaves almost every pair without a prediction.
    lower_is_better : bool
        Whether a lower value predicts a positive, as for distances and p-values.
    threshold : float, optional
        The score from which a pair is predicted positive, for F1.
    weight_column : str, optional
        A column of weights for the pairs.
    weights : path or table, optional
        The table that has `weight_column`, if `path` does not.
    replace : bool
        Replace a different run that has the same name.

    Returns
    -------
    str
        The run's name.
    """
    path = to_table_path(path, "path")
    weights = to_table_path(weights, "weights")
    require(
        not (split and fold_column),
        "Use `split` or `fold_column`, not both.",
        code="conflicting_options",
    )
    require(
        weight_column or not weights, "`weights` requires `weight_column`.", code="unused_option"
    )
    require_choice("join", join or JOINS[0], JOINS)
    require_choice("aggregate", aggregate or AGGREGATES[0], AGGREGATES)
    require(
        math.isfinite(threshold or 0),
        f"`threshold` must be finite, not {threshold}.",
        code="out_of_range",
    )
    require(not math.isnan(fill or 0), "`fill` must be a number, not NaN.", code="out_of_range")
    options = ScoreOptions(aggregate, fill, lower_is_better, threshold)
    columns = {"score": score_column or ""}
    if fold_column:
        columns["fold"] = fold_column
    if weight_column and not weights:
        columns["weight"] = weight_column
    stem = "stdin" if str(path) == "-" else Path(path).name.split(".")[0]
    run_name = RunName(name or f"scores-{stem}", bool(name), replace)
    with Store(store) as opened_store:
        digest, joins = join_table(opened_store, path, to_tuple(cells), columns, join)
        cell_lines = [table_join.cell for table_join in joins]
        cell_names = tuple(cell.name for cell in cell_lines)
        for cell in cell_lines:
            require_labels(cell)
        if fold_column:
            split = _save_column_split(opened_store, run_name.text, digest, fold_column, joins)
        folds = open_split(opened_store, split, cell_lines) if split else None
        provenance = trace_provenance(opened_store, joins, model)
        scoring_model = provenance.record if provenance else None
        declared = folds.folds if folds else {}
        held_out, training_cells = _build_scores(joins, declared, provenance, options)
        # The held_out column of `predict` already says which rows its model was trained on.
        has_unknown_model = bool(
            joins[0].model_tags and not provenance and "held_out" not in joins[0].table.header
        )

        weights_digest = digest
        if weight_column:
            weight_joins = joins
            if weights:
                weights_digest, weight_joins = join_table(
                    opened_store, weights, cell_names, {"weight": weight_column}, "exact"
                )
            held_out = list(map(score_import.attach_weights, held_out, weight_joins))

        sources: list[Entry[Any]] = [*cell_lines]
        if folds:
            sources += [entry for cell_name in cell_names for entry in folds.sources[cell_name]]
        column = joins[0].get_column_name("score")
        key = compute_digest(
            _KEY_VERSION,
            [digest, column, weights_digest, weight_column],
            [table_join.is_overlap_join for table_join in joins],
            repr(dataclasses.astuple(options)),
            [source.reference + source.content_digest for source in sources],
            *([scoring_model] if scoring_model else []),
        )
        declared_folds = _check_fold_columns(joins, held_out)
        # An earlier release may have stored other scores under `key`, from a faulty join.
        keys = key, compute_digest(key)
        is_same_import = partial(_is_same_import, keys, dict(zip(cell_names, held_out)))
        if run := find_cached_run(opened_store, run_name, is_same_import):
            log_cache_hit([run])
            return run.name
        if any(
            run.key == key for run in opened_store.list_entries(RUNS) if not is_same_import(run)
        ):
            key = keys[1]
        display_name = get_display_name(path)
        record = RunRecord(
            cells=cell_names,
            split=split,
            folds=tuple(folds.fold_numbers) if folds else (),
            imported=ImportedScores(
                display_name,
                digest,
                column,
                training_cells,
                declared_folds,
                scoring_model,
                has_unknown_model,
            ),
        )
        return publish_run(opened_store, run_name, key, record, held_out, sources).name
