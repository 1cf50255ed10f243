"""Comparing scores between runs, between subsets of pairs, and across cell lines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from epitool.errors import UserError, require
from epitool.evaluation.confidence_intervals import (
    AreaEstimates,
    Jackknife,
    assign_resampling_groups,
)
from epitool.evaluation.metrics import compute_promoter_metrics, to_optional_float
from epitool.formats.rows import Row, Rows
from epitool.genome import BoolArray
from epitool.genome.assemblies import get_contig_sort_key, normalize_contig_name
from epitool.runtime.progress import log_info, log_warning
from epitool.store.cells import CellLine
from epitool.store.entry import CorruptEntryError
from epitool.store.runs import Run
from epitool.store.store import Store
from epitool.training.held_out_scores import RunScores, read_run_scores


def to_difference_columns(difference: AreaEstimates) -> Row:
    row: Row = {}
    for metric, estimate in (("auroc", difference.auroc), ("auprc", difference.auprc)):
        name = f"{metric}_difference"
        row[name] = to_optional_float(estimate.value)
        row |= {f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row


def _create_jackknife(
    scores: RunScores, mask: BoolArray, unit: str, seed: int
) -> tuple[Jackknife, str]:
    group, unit = assign_resampling_groups(scores.pairs[mask], unit, seed)
    return Jackknife(scores.pairs.labels[mask], group, scores.get_weights(mask)), unit


def compute_interval_columns(scores: RunScores, unit: str, seed: int) -> Row:
    jackknife, unit = _create_jackknife(scores, scores.held_out_mask, unit, seed)
    areas = jackknife.estimate_areas(scores.score[scores.held_out_mask])
    return {
        "resampled_by": unit,
        "auroc_low": areas.auroc.low,
        "auroc_high": areas.auroc.high,
        "auprc_low": areas.auprc.low,
        "auprc_high": areas.auprc.high,
    }


def compare_runs(scores: RunScores, reference: RunScores, unit: str, seed: int) -> Row:
    """Compute the differences from `reference`, with paired intervals, on the pairs both score."""
    mask = scores.held_out_mask & reference.held_out_mask
    row: Row = {"versus": reference.run, "shared_pairs": int(mask.sum())}
    if 0 < scores.pairs.labels[mask].sum() < mask.sum():
        jackknife, row["resampled_by"] = _create_jackknife(scores, mask, unit, seed)
        difference = jackknife.estimate_difference(scores.score[mask], reference.score[mask])
        row |= to_difference_columns(difference)
    return row


def _is_comparable(first: RunScores, second: RunScores) -> bool:
    splits = {first.record.split, second.record.split} - {None}
    return first.cell == second.cell and len(splits) < 2


def restrict_to_shared_pairs(runs: Sequence[RunScores]) -> list[RunScores]:
    """Give the runs of one cell line the same weights and, within a split, the same pairs."""
    results = []
    restrictions = []
    reweightings = []
    for scores in runs:
        masks = [other.held_out_mask for other in runs if _is_comparable(scores, other)]
        shared_mask = np.logical_and.reduce(masks)
        if 0 < shared_mask.sum() < scores.held_out_mask.sum():
            restrictions.append(f"{scores.run!r} to {shared_mask.sum():,} pairs of {scores.cell}")
            scores = scores.restrict_to(shared_mask)
        weighted = [run for run in runs if run.cell == scores.cell and run.weight is not None]
        if weighted and weighted[0].run != scores.run:
            reweightings.append(f"{scores.run!r} uses those of {weighted[0].run!r}")
            scores = replace(scores, weight=weighted[0].weight)
        results.append(scores)
    if restrictions:
        log_info(f"Restricted to the pairs that all runs score: {'; '.join(restrictions)}.")
    if reweightings:
        log_info(f"Compared runs use the same weights: {'; '.join(reweightings)}.")
    return results


def compute_breakdown(scores: RunScores, by: str) -> Rows:
    """Compute a row per "chromosome" or "fold", or one row of means over each "promoter"."""
    held_out = scores.held_out_mask
    baselines = scores.score_baselines()
    keys: Row = {"run": scores.run, "cell": scores.cell}
    if by == "promoter":
        label = scores.pairs.labels[held_out]
        promoter = scores.pairs.promoter.index[held_out]
        row = keys | compute_promoter_metrics(label, scores.score[held_out], promoter)
        for method, score in baselines.items():
            metrics = compute_promoter_metrics(label, score[held_out], promoter)
            row[f"{method}_auroc"] = metrics["auroc"]
        return [row]
    masks: Mapping[Any, BoolArray]
    if by == "chromosome":
        enhancers = scores.pairs.enhancer.pair_intervals
        contigs = sorted(enhancers[held_out].get_used_contigs(), key=get_contig_sort_key)
        names = {normalize_contig_name(name): name for name in contigs}
        masks = {name: held_out & enhancers.is_on_chromosomes([name]) for name in names.values()}
    else:
        require(
            scores.fold is not None,
            f'`by="fold"` requires folds, but run {scores.run!r} was imported without them.',
            code="missing_folds",
        )
        masks = scores.get_fold_masks()
    return [
        keys | {by: name} | scores.compute_metric_row(mask, baselines)
        for name, mask in masks.items()
    ]


def evaluate_across_cell_lines(
    store: Store,
    runs: Sequence[Run],
    cells: Sequence[CellLine],
    device: str,
    *,
    log_failures: bool = True,
) -> dict[tuple[str, str], Row]:
    """Compute the metrics of each (run name, cell line name) that can be scored."""
    metrics: dict[tuple[str, str], Row] = {}
    failed_runs: dict[tuple[str, str], list[str]] = {}  # by cell line and cause
    for run in runs:
        for cell in cells:
            try:
                scores = read_run_scores(store, run, cell.name, device)
                metrics[run.name, cell.name] = scores.compute_metric_row(scores.held_out_mask, {})
            except CorruptEntryError:
                raise
            except UserError as error:
                failed_runs.setdefault((cell.name, str(error)), []).append(run.name)
    weighted = [f"{run} on {cell}" for (run, cell), row in metrics.items() if "weighted" in row]
    if weighted:
        log_info(f"These metrics are weighted: {', '.join(weighted)}.")
    if log_failures:
        for (cell_name, cause), run_names in failed_runs.items():
            log_warning(
                f"Cannot score cell line {cell_name!r} with {', '.join(run_names)}: {cause}",
                code="skipped_cells",
            )
    return metrics


def list_pretraining_cells(run: Run) -> list[str]:
    """List the cell lines that a run was trained on, other than its own."""
    return [name for name in run.record.trained_on if name not in run.record.cells]


def build_cell_column_names(cell_names: Sequence[str], key_columns: Sequence[str]) -> list[str]:
    """Name a matrix column per cell line, adding "cell_" to a name that a key column has."""
    columns: list[str] = []
    for name in cell_names:
        column = name
        if name in key_columns:
            while column in (*key_columns, *cell_names, *columns):
                column = f"cell_{column}"
            log_info(f"Cell line {name!r} is in column {column!r}.", code="column_renamed")
        columns.append(column)
    return columns
