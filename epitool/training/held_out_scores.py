"""A run's held-out scores on one cell line, and their summary metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epitool import registry
from epitool.errors import require
from epitool.evaluation.metrics import (
    ScoreBins,
    align_fold_ties,
    compute_areas,
    compute_auprc,
    compute_auroc,
    compute_f1,
    compute_metrics,
    to_optional_float,
)
from epitool.evaluation.splits import TRAINING, UNUSED, assign_strictest_folds
from epitool.formats.rows import Row, Rows
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import resolve_assembly
from epitool.genome.pairs import Pairs
from epitool.models.baselines import FAST_BASELINES, cross_validate, is_propensity_baseline
from epitool.predictor.predictor import score_member
from epitool.runtime.progress import log_info, log_series_item, log_status, log_warning
from epitool.store.cells import CellLine, read_pairs
from epitool.store.entry import Entry
from epitool.store.records import CELLS, RunRecord
from epitool.store.results import get_cached_arrays, get_cached_value
from epitool.store.runs import HeldOutScores, Run, read_held_out
from epitool.store.store import Store
from epitool.training.predictors import (
    ResolvedModel,
    check_stored_inputs,
    load_fold_predictor,
    load_stored_examples,
)
from epitool.training.splits import open_split

# Increment when `RunScores.summarize` changes its output, to invalidate cached summaries.
_SUMMARY_VERSION = 3
# With more folds than this, the geometry baseline holds out several at once.
_MAX_GEOMETRY_FITS = 10
_MAX_HELD_OUT_FRACTION = 0.6
_MIN_SKILL_AUROC = 0.6  # below this, effects on a model's scores come with a warning


def compute_baseline_columns(
    label: IntArray, scores: Mapping[str, FloatArray], weight: FloatArray | None = None
) -> Row:
    row: Row = {}
    for method, score in scores.items():
        auroc, auprc = compute_areas(*ScoreBins(label, score).count_classes(weight))
        row[f"{method}_auroc"] = to_optional_float(auroc)
        row[f"{method}_auprc"] = to_optional_float(auprc)
    return row


def _get_max_fold_fraction(fold: IntArray) -> float:
    return np.bincount(fold[fold >= 0], minlength=1).max() / len(fold)


@dataclass(frozen=True)
class RunScores:
    """A run's scores on one cell line. Every array has shape (pairs,)."""

    run: str
    record: RunRecord
    cell: str
    pairs: Pairs
    fold: IntArray | None  # None for scores imported without folds
    score: FloatArray  # NaN for a pair that was not held out
    threshold: FloatArray  # NaN where there is none
    weight: FloatArray | None = None  # sample weights of imported scores
    is_listed: BoolArray | None = None  # whether the imported file has the pair; None if it has all

    @property
    def held_out_mask(self) -> BoolArray:
        return ~np.isnan(self.score)

    def restrict_to(self, mask: BoolArray) -> "RunScores":
        return replace(self, score=np.where(mask, self.score, np.nan))

    def get_weights(self, rows: BoolArray | IndexArray) -> FloatArray | None:
        return None if self.weight is None else self.weight[rows]

    def get_fold_masks(self) -> dict[int, BoolArray]:
        """Get the mask of each fold's held-out pairs."""
        if self.fold is None:
            return {}
        held_out = self.held_out_mask
        numbers = np.unique(self.fold[held_out]).tolist()
        return {number: held_out & (self.fold == number) for number in numbers}

    def compute_predictions(self) -> BoolArray | None:
        """Compute the predicted classes, or None if the scores are not 0/1 and lack a threshold."""
        held_out = self.held_out_mask
        if not np.isnan(self.threshold[held_out]).any():
            return self.score >= self.threshold
        if self.record.imported and np.array_equal(np.unique(self.score[held_out]), (0, 1)):
            return self.score == 1
        return None

    def _compute_f1(self, rows: BoolArray | IndexArray) -> float | None:
        """Compute F1 on the threshold's population, or None if the table cannot represent it."""
        predictions = self.compute_predictions()
        card = self.record.card
        rate = self.pairs.negative_rate
        if predictions is None or (card and card.population == "candidates" and rate is None):
            return None
        labels = self.pairs.labels[rows]
        weight = self.get_weights(rows)
        if card and card.spec.is_calibrated and card.population != "table" and rate:
            sampling_weight = np.where(labels == 1, 1, 1 / rate)
            weight = sampling_weight if weight is None else weight * sampling_weight
        return compute_f1(labels, predictions[rows], weight)

    def get_baseline_folds(self, method: str) -> IntArray | None:
        """Get the folds to cross-validate a baseline in, or None if it is not applicable."""
        spec = registry.MODELS[method]
        fold = self.fold
        if spec.input_type == "coordinates" and not self.pairs.has_coordinates:
            return None
        if not spec.uses_labels:
            return np.zeros(len(self.pairs), np.int16)
        if fold is not None and self.record.imported:
            fold = np.where(fold == UNUSED, TRAINING, fold)
        if spec.can_memorize:
            return fold
        # An imported file with few or no training pairs must not get an undertrained baseline.
        if fold is None or (
            self.record.imported and _get_max_fold_fraction(fold) > _MAX_HELD_OUT_FRACTION
        ):
            return assign_strictest_folds(self.pairs)
        return np.where(fold >= 0, fold % _MAX_GEOMETRY_FITS, fold)

    def score_baselines(self, methods: tuple[str, ...] = FAST_BASELINES) -> dict[str, FloatArray]:
        """Score the held-out pairs with each applicable baseline among `methods`."""
        return {
            method: cross_validate(method, self.pairs, fold, self.held_out_mask)
            for method in methods
            if (fold := self.get_baseline_folds(method)) is not None
        }

    def compute_metric_row(
        self, rows: BoolArray | IndexArray, baselines: Mapping[str, FloatArray]
    ) -> Row:
        labels = self.pairs.labels[rows]
        weight = self.get_weights(rows)
        row: Row = {**compute_metrics(labels, self.score[rows], weight=weight)}
        row["f1"] = self._compute_f1(rows)
        if weight is not None:
            row["weighted"] = True
        for method in FAST_BASELINES:
            row |= {f"{method}_auroc": None, f"{method}_auprc": None}
        baseline_scores = {method: scores[rows] for method, scores in baselines.items()}
        return row | compute_baseline_columns(labels, baseline_scores, weight)

    def summarize(self, baselines: Mapping[str, FloatArray]) -> Row:
        """Compute pooled metrics, their standard deviation over folds, and baseline metrics."""
        row = self.compute_metric_row(self.held_out_mask, baselines)
        if row["auroc"] is None:
            log_warning(
                f"{self.run} on {self.cell}: {row['positives']} of {row['pairs']} held-out pairs "
                "are positive, so AUROC and AUPRC are undefined.",
                code="undefined_metrics",
            )
        elif row["benchmark_area"] is None:
            log_series_item(
                "have too few distinct scores for benchmark_area",
                f"{self.run} on {self.cell}: benchmark_area is omitted, because the positives have "
                "too few distinct scores. Use auprc.",
            )
        masks = self.get_fold_masks().values()
        for name, compute_metric in (("auroc", compute_auroc), ("auprc", compute_auprc)):
            fold_values = (
                compute_metric(self.pairs.labels[mask], self.score[mask], self.get_weights(mask))
                for mask in masks
            )
            values = [value for value in fold_values if value is not None]
            row[f"{name}_sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return {
            "run": self.run,
            "cell": self.cell,
            "model": self.record.model,
            "split": self.record.split,
            "folds": len(masks) or None,
            **row,
        }


def _score_other_cell(store: Store, run: Run, cell: CellLine, device: str) -> HeldOutScores:
    """Score each fold of another cell line with the fit that holds it out. Scores are cached."""
    predictor = load_fold_predictor(store, run, device)
    split = open_split(store, run.record.split, [cell])
    if split.method != "chromosome":
        resolve_assembly({run.name: predictor.card.assembly, cell.name: cell.record.assembly})
    fold = split.folds[cell.name]
    feature_set = check_stored_inputs(store, predictor, cell)

    def compute_scores() -> dict[str, FloatArray]:
        log_status(f"Scoring {cell.name} with {run.name}.")
        examples = load_stored_examples(store, predictor, cell, feature_set)
        tracks = predictor.card.required_tracks
        score, threshold = np.full((2, len(fold)), np.nan)
        for member_index, fold_number in enumerate(run.record.folds):
            if (mask := fold == fold_number).any():
                model = predictor.load_member(member_index)
                score[mask], threshold[mask] = score_member(model, examples[mask], tracks)
        return {"score": score, "threshold": threshold}

    sources: list[Entry[Any]] = [run, cell, *split.sources[cell.name]]
    if feature_set:
        sources.append(feature_set.entry)
    arrays = get_cached_arrays(store, "scores", sources, compute_scores)
    return HeldOutScores(fold, arrays["score"], arrays["threshold"])


def read_run_scores(store: Store, run: Run, cell_name: str, device: str = "auto") -> RunScores:
    """Read the run's scores on one of its cell lines, or compute them for another cell line."""
    cell = store.get(CELLS, cell_name)
    require(
        cell.record.has_labels,
        f"Cell line {cell_name!r} has no labels to evaluate against. Use `predict()`.",
        code="missing_labels",
    )
    if cell_name in run.record.cells:
        scores = read_held_out(run, cell_name)
    else:
        scores = _score_other_cell(store, run, cell, device)
    card = run.record.card
    if card and scores.fold is not None and is_propensity_baseline(card.spec):
        scores = replace(scores, score=align_fold_ties(scores.score, scores.fold))
    pairs = read_pairs(cell, sequence=not cell.record.has_coordinates)
    return RunScores(run.name, run.record, cell_name, pairs, **vars(scores))


def summarize_run(store: Store, run: Run) -> Rows:
    """Get a row of metrics per cell line of the run. It is cached, so a repeat reads no array."""

    def compute_rows() -> Rows:
        cell_scores = (read_run_scores(store, run, name) for name in run.record.cells)
        return [scores.summarize(scores.score_baselines()) for scores in cell_scores]

    return get_cached_value(store, ["summary", _SUMMARY_VERSION], [run], Rows, compute_rows)


def log_model_skill(model: ResolvedModel) -> str:
    """Log and return the held-out score beside chance, without which its effects mean nothing."""
    rows = list(model.predictor.card.held_out_metrics)
    if model.run and model.store and not model.store.get_stale_reason(model.run):
        rows = summarize_run(model.store, model.run)
    rows = [row for row in rows if row["auprc"] is not None]
    metrics = "; ".join(
        f"{row['cell']}, split {row['split']}: AUPRC {row['auprc']:.3f} (chance "
        f"{row['chance']:.3f}), AUROC {row['auroc']:.3f}"
        for row in rows
    )
    summary = f"Held-out score of {model.predictor.name!r}: {metrics or 'unknown'}."
    if any(row["auroc"] >= _MIN_SKILL_AUROC for row in rows):
        log_info(summary, code="model_skill")
    else:
        log_warning(
            f"{summary} Without skill on held-out pairs, its effects are not evidence of function.",
            code="low_skill",
        )
    return summary
