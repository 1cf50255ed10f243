"""Auditing one run, or a split, on one cell line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from epitool import registry
from epitool.audit import leakage, shortcuts, verdict
from epitool.audit.comparison import to_difference_columns
from epitool.audit.findings import BenchmarkFinding, RunFinding, ScoreArtifact, SplitFinding
from epitool.errors import require
from epitool.evaluation.confidence_intervals import Jackknife, assign_resampling_groups
from epitool.evaluation.metrics import align_fold_ties, compute_auprc, to_optional_float
from epitool.formats.predictions import is_outcome_column
from epitool.formats.rows import AuditRow
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.models.baselines import FAST_BASELINES
from epitool.models.baselines.geometry import (
    compute_density_features,
    cross_validate_density,
    fit_surrogate_scores,
)
from epitool.runtime.progress import log_info
from epitool.store.feature_sets import get_feature_set, has_feature_set
from epitool.store.records import CELLS, FITS, RUNS
from epitool.store.runs import read_held_out
from epitool.store.store import Store
from epitool.training.executors import create_progress_group, run_fits
from epitool.training.held_out_scores import RunScores, compute_baseline_columns
from epitool.training.plans import find_missing_input, plan_baseline
from epitool.training.splits import open_split
from epitool.training.training_data import TrainingData

# On a larger table, the 'learned' baseline trains on every positive and about this many negatives.
_MAX_LEARNED_PAIRS = 50_000

# By name, each baseline's scores for the held-out pairs.
type BaselineScores = Mapping[str, FloatArray]


def _score_learned_baseline(store: Store, scores: RunScores) -> FloatArray | None:
    """Fit the 'learned' baseline on the run's features and folds, or use a better stored run."""
    record = scores.record
    spec = registry.LEARNED
    features = record.features
    cells = tuple(store.select(CELLS, record.cells))
    if not record.card or record.card.spec.is_baseline or scores.cell not in record.cells:
        return None
    for cell in cells:
        if missing_input := find_missing_input(store, cell, spec, features):
            if features == registry.IMPORTED:
                log_info(f"Skipping baseline {spec.name!r}: it requires {missing_input}.")
            return None
    data = TrainingData(cells, open_split(store, record.split, cells))
    track_dropout = record.card.config.uses_track_dropout
    plan = plan_baseline(store, data, spec, features, record.folds, track_dropout=track_dropout)
    if (pair_count := sum(cell.record.pair_count for cell in cells)) > _MAX_LEARNED_PAIRS:
        fraction = _MAX_LEARNED_PAIRS / pair_count
        fits = tuple(replace(fit, negative_fraction=fraction) for fit in plan.fits)
        plan = replace(plan, fits=fits)
    if missing_fits := [fit for fit in plan.fits if not store.find(FITS, fit.key)]:
        if not store.is_writable:
            log_info(f"Skipping baseline {spec.name!r}: the store is read-only.")
            return None
        run_fits(missing_fits, None, create_progress_group(store, missing_fits))
    candidates = [plan.read_held_out_scores(store)[scores.cell].score]
    expected = spec.name, features, record.split, (scores.cell,)
    for run in store.list_entries(RUNS):
        actual = run.record.model, run.record.features, run.record.split, run.record.cells
        if actual == expected and not store.get_stale_reason(run):
            candidates.append(read_held_out(run, scores.cell).score)
    held_out = scores.held_out_mask
    label = scores.pairs.labels[held_out]
    fold = data.split.folds[scores.cell]
    complete = [
        align_fold_ties(score, fold) for score in candidates if not np.isnan(score[held_out]).any()
    ]
    return max(complete, key=lambda score: compute_auprc(label, score[held_out]) or 0)


def _score_density_baseline(scores: RunScores, density_features: FloatArray) -> FloatArray:
    fold = scores.get_baseline_folds(registry.GEOMETRY.name)
    assert fold is not None
    return cross_validate_density(scores.pairs, density_features, fold, scores.held_out_mask)


def _score_baselines(store: Store, scores: RunScores) -> BaselineScores:
    baselines = scores.score_baselines(("smoothed", *FAST_BASELINES))
    if (learned := _score_learned_baseline(store, scores)) is not None:
        baselines[registry.LEARNED.name] = learned
    can_read_table = scores.record.imported or scores.record.features == registry.IMPORTED
    if can_read_table and scores.pairs.has_coordinates:
        density_features = compute_density_features(scores.pairs)
        baselines["density"] = _score_density_baseline(scores, density_features)
        surrogate = fit_surrogate_scores(scores.pairs, density_features, scores.score)
        if surrogate is not None:
            baselines["imitation"] = surrogate
    return {name: score[scores.held_out_mask] for name, score in baselines.items()}


def _find_revealing_columns(store: Store, scores: RunScores) -> tuple[str, ...]:
    cell = store.get(CELLS, scores.cell)
    if not has_feature_set(store, cell, registry.IMPORTED):
        return ()
    features = get_feature_set(store, cell, registry.IMPORTED).read()
    names = [column.name for column in features.columns]
    return shortcuts.find_revealing_columns(scores.pairs, names, features.values)


def _check_benchmark(
    scores: RunScores,
    baselines: BaselineScores,
    group: IntArray,
    revealing_columns: tuple[str, ...],
    seed: int,
) -> BenchmarkFinding:
    label = scores.pairs.labels[scores.held_out_mask]
    finding = BenchmarkFinding(
        has_sufficient_pairs=shortcuts.has_min_class_size(scores.pairs.labels),
        chance=float(label.mean()),
        propensity_test=shortcuts.run_propensity_test(scores.pairs, seed),
        revealing_columns=revealing_columns,
    )
    names = registry.DISTANCE.name, registry.GEOMETRY.name
    candidates = [baselines[name] for name in names if name in baselines]
    if not candidates:
        return finding
    geometry = max(candidates, key=lambda score: compute_auprc(label, score) or 0)
    if (density := baselines.get("density")) is None:
        density_features = compute_density_features(scores.pairs)
        density = _score_density_baseline(scores, density_features)[scores.held_out_mask]
    jackknife = Jackknife(label, group)
    difference = jackknife.estimate_difference(density, geometry)
    return replace(
        finding,
        geometry=jackknife.estimate_areas(geometry),
        density=jackknife.estimate_areas(density),
        density_beats_geometry=(difference.auprc.low or 0) > 0,
    )


def _check_subset_skill(
    scores: RunScores, baselines: BaselineScores, mask: BoolArray, seed: int
) -> RunFinding | None:
    """Compare the run with the baselines on the held-out pairs that `mask` selects."""
    pairs = scores.pairs[scores.held_out_mask][mask]
    if not 0 < pairs.labels.sum() < len(pairs):
        return None
    score = scores.score[scores.held_out_mask][mask]
    group, _ = assign_resampling_groups(pairs, "auto", seed)
    subset_baselines = {name: baseline[mask] for name, baseline in baselines.items()}
    return RunFinding.from_scores(pairs.labels, score, subset_baselines, group)


def _find_artifact(
    scores: RunScores,
    finding: RunFinding,
    benchmark: BenchmarkFinding,
    baselines: BaselineScores,
    seed: int,
) -> ScoreArtifact | None:
    pairs = scores.pairs[scores.held_out_mask]
    score = scores.score[scores.held_out_mask]
    if shortcuts.is_label_copy(pairs.labels, score):
        return ScoreArtifact.LABEL_COPY
    if scores.record.imported and is_outcome_column(scores.record.imported.column):
        return ScoreArtifact.OUTCOME_COLUMN
    if benchmark.is_explained_by_density and "imitation" in finding.differences:
        return ScoreArtifact.SAMPLING_DENSITY
    if shortcuts.has_element_labels(pairs, score):
        return ScoreArtifact.ELEMENT_LABELS
    untied = finding.untied_finding
    if finding.tied_fraction and not (untied and untied.beats_baselines):
        return ScoreArtifact.PAIR_SELECTION
    if (is_listed := shortcuts.find_pairs_above_cutoff(pairs.labels, score)) is not None:
        listed = _check_subset_skill(scores, baselines, is_listed, seed)
        if not (listed and listed.beats_baselines):
            return ScoreArtifact.ABRUPT_CUTOFF
    if shortcuts.is_independent_of_distance(pairs, score):
        return ScoreArtifact.MEASUREMENT_NOISE
    return None


def _check_skill(
    scores: RunScores,
    baselines: BaselineScores,
    group: IntArray,
    split: SplitFinding,
    benchmark: BenchmarkFinding,
    seed: int,
) -> RunFinding:
    label = scores.pairs.labels[scores.held_out_mask]
    score = scores.score[scores.held_out_mask]
    finding = RunFinding.from_scores(label, score, baselines, group)
    finding = replace(finding, may_have_seen_labels=split.may_have_seen_labels)
    if not split.is_imported:
        return finding
    if (is_tied := shortcuts.find_largest_tie(score)).any():
        untied = _check_subset_skill(scores, baselines, ~is_tied, seed)
        finding = replace(finding, tied_fraction=float(is_tied.mean()), untied_finding=untied)
    return replace(finding, artifact=_find_artifact(scores, finding, benchmark, baselines, seed))


@dataclass(frozen=True)
class Audit:
    """The findings for one run, or for a split alone, on one cell line."""

    scores: RunScores
    baselines: BaselineScores
    resampling_unit: str
    split: SplitFinding
    benchmark: BenchmarkFinding
    run: RunFinding | None  # None for a split alone

    @cached_property
    def best_baseline(self) -> str | None:
        label = self.scores.pairs.labels[self.scores.held_out_mask]
        auprcs = {name: compute_auprc(label, score) or 0 for name, score in self.baselines.items()}
        return max(auprcs, key=auprcs.__getitem__, default=None)

    def _get_run_columns(self, run: RunFinding) -> AuditRow:
        row = AuditRow(
            auroc=to_optional_float(run.areas.auroc.value),
            auprc=to_optional_float(run.areas.auprc.value),
        )
        if self.best_baseline:
            row["shared_pairs"] = int(self.scores.held_out_mask.sum())
            row["resampled_by"] = self.resampling_unit
            row |= cast(AuditRow, to_difference_columns(run.differences[self.best_baseline]))
        if self.split.is_imported:
            row["tied"] = run.tied_fraction
        row["beats_baselines"] = run.beats_baselines
        return row

    def to_row(self) -> AuditRow:
        """Convert to the public columns, in their output order."""
        scores = self.scores
        run = self.run
        label = scores.pairs.labels[scores.held_out_mask]
        overlap_fractions = self.split.overlap_fractions
        test = self.benchmark.propensity_test
        row = AuditRow(
            run=scores.run or None,
            cell=scores.cell,
            split=scores.record.split,
            status=self.split.status,
            explained_by=self.benchmark.explained_by,
            skill=run.skill if run else None,
            reads=",".join(self.split.regions.kinds) or None,
            pairs=len(label),
            positives=int(label.sum()),
            shared_enhancer=overlap_fractions.get("enhancer"),
            shared_promoter=overlap_fractions.get("promoter"),
            shared_window=overlap_fractions.get("window"),
            shared_span=overlap_fractions.get("span"),
            shared_flank=overlap_fractions.get("flank"),
            exact_propensity_auroc=test.auroc if test else None,
            shuffled_propensity_auroc=test.mean_shuffled_auroc if test else None,
            revealing_columns=",".join(self.benchmark.revealing_columns) or None,
            chance=self.benchmark.chance,
        )
        row |= cast(AuditRow, compute_baseline_columns(label, self.baselines))
        row["best_baseline"] = self.best_baseline
        if run:
            row |= self._get_run_columns(run)
        row["split_verdict"] = verdict.format_split_verdict(self.split)
        row["benchmark_verdict"] = verdict.format_benchmark_verdict(self.benchmark)
        row["run_verdict"] = verdict.format_run_verdict(run, self.split) if run else None
        verdicts = row["split_verdict"], row["benchmark_verdict"], row["run_verdict"]
        row["verdict"] = " ".join(filter(None, verdicts))
        return row


def audit_run(store: Store, scores: RunScores, seed: int, other_cells: Sequence[str] = ()) -> Audit:
    """Audit held-out scores. Weights are ignored, because the scores' author could choose them.

    To audit a split alone, pass scores with an empty `run` that only mark the held-out pairs, and
    in `other_cells` the other cell lines that a model may be trained on.
    """
    require(
        scores.held_out_mask.any(),
        f"Cell line {scores.cell!r} has no held-out pairs.",
        code="no_held_out_pairs",
    )
    revealing_columns = _find_revealing_columns(store, scores)
    if scores.run:
        split = leakage.check_run_leakage(store, scores, revealing_columns)
    else:
        split = leakage.check_split_leakage(store, scores, other_cells)
    baselines = _score_baselines(store, scores)
    group, unit = assign_resampling_groups(scores.pairs[scores.held_out_mask], "auto", seed)
    benchmark = _check_benchmark(scores, baselines, group, revealing_columns, seed)
    run = _check_skill(scores, baselines, group, split, benchmark, seed) if scores.run else None
    return Audit(scores, baselines, unit, split, benchmark, run)
