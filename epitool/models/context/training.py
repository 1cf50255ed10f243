"""Training and calibration of the context model.

Most negatives are easy and contribute little gradient. So they are importance-sampled by a pilot
model's probability, and weighted by the inverse of their sampling probability.

Each ensemble member holds out one inner fold of the training data. Its margins on that fold
calibrate the model, so calibration needs no additional fit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from epitool.evaluation.metrics import find_best_f1_threshold
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.models.base import MIN_PLATT_SLOPE, Examples, fit_platt_scaling, make_validation_masks
from epitool.models.context.ensemble import (
    CHUNK_ROWS,
    ContextEnsemble,
    append_view_flags,
    get_perceptron_views,
    make_views,
    swap_anchors,
)
from epitool.models.context.perceptron import Perceptrons
from epitool.models.context.track_dropout import (
    ContextCalibration,
    apply_random_track_dropout,
    compute_sample_types,
)
from epitool.models.trees import boosting
from epitool.registry import ModelConfig
from epitool.runtime import parallel
from epitool.runtime.progress import log_warning

_MAX_PILOT_STEPS = 300
_PILOT_ROUND_COUNT = 2
_NEGATIVES_PER_POSITIVE = 3  # in each sampling round
_MAX_NEGATIVE_WEIGHT_RATIO = 8  # the total weight of the negatives over that of the positives
_IMPORTANCE_EXPONENT = 0.6  # a negative's importance is the pilot's probability to this power
# Relative to the mean importance. The pilot sees tracks that dropout may remove later.
_MIN_RELATIVE_IMPORTANCE = 0.15

_MEMBER_COUNT = 4
_ROUND_COUNT = 4
_ROUND_COUNT_WITH_DROPOUT = 6
_STEPS_PER_POSITIVE = 0.7
_MIN_STEPS = 100
_MAX_STEPS = 3000
_MIN_CALIBRATION_CLASS_SIZE = 100  # draws, for a sample type to get a separate calibration
_BOOSTING_PARAMETERS = {
    "num_leaves": 16,
    "min_data_in_leaf": 40,
    "lambda_l2": 10,
    "extra_trees": True,
    "feature_fraction": 0.1,
    # These three speed up the binning.
    "bin_construct_sample_cnt": 10_000,
    "enable_bundle": False,
    "is_enable_sparse": False,
}


@dataclass(frozen=True)
class ImportanceSample:
    """One row per draw. A pair is drawn at most once per round."""

    pair_indices: IndexArray
    round_indices: IndexArray
    weights: FloatArray  # the number of population pairs that a draw represents


def balance_weights(labels: IntArray, weights: FloatArray) -> FloatArray:
    """Rescale `weights` so that the positives' mean is 1, and cap the negatives' total."""
    is_positive = labels == 1
    weights = weights / weights[is_positive].mean()
    max_negative_weight = _MAX_NEGATIVE_WEIGHT_RATIO * is_positive.sum()
    negative_scale = min(max_negative_weight / weights[~is_positive].sum(), 1)
    return np.where(is_positive, weights, negative_scale * weights)


def _sample_pairs(
    labels: IntArray,
    weights: FloatArray,
    importance: FloatArray,
    round_count: int,
    rng: np.random.Generator,
) -> ImportanceSample:
    """Draw every positive in each round, and negatives in proportion to their `importance`."""
    is_negative = labels == 0
    expected_count = _NEGATIVES_PER_POSITIVE * np.count_nonzero(labels)
    probabilities = np.ones(len(labels))
    if expected_count < is_negative.sum():
        relative = importance[is_negative] / importance[is_negative].mean()
        relative = np.maximum(relative, _MIN_RELATIVE_IMPORTANCE)
        probabilities[is_negative] = np.minimum(expected_count * relative / relative.sum(), 1)
    rounds, indices = np.nonzero(rng.random((round_count, len(labels))) < probabilities)
    return ImportanceSample(indices, rounds, weights[indices] / probabilities[indices])


def draw_importance_sample(
    examples: Examples, views: IndexArray, round_count: int, rng: np.random.Generator
) -> ImportanceSample:
    """Fit a pilot perceptron on a uniform sample, and oversample the negatives it scores high."""
    values = examples.shared_features.values
    feature_rows = examples.shared_rows
    labels = examples.pairs.labels
    weights = np.asarray(examples.weight)
    uniform = _sample_pairs(labels, weights, np.ones(len(labels)), _PILOT_ROUND_COUNT, rng)
    pilot_labels = labels[uniform.pair_indices]
    pilot = Perceptrons.fit(
        append_view_flags(values, feature_rows[uniform.pair_indices]),
        get_perceptron_views(views),
        pilot_labels,
        balance_weights(pilot_labels, uniform.weights)[:, None],
        min(_MAX_PILOT_STEPS, int(labels.sum())),
        rng,
    )
    margins = [
        pilot.predict_margins(append_view_flags(values, feature_rows[chunk]))[:, 0]
        for chunk in parallel.split_range(len(labels), CHUNK_ROWS)
    ]
    importance = expit(np.concatenate(margins)) ** _IMPORTANCE_EXPONENT
    return _sample_pairs(labels, weights, importance, round_count, rng)


@dataclass(frozen=True)
class _CalibrationData:
    """One row per draw, with its log-odds from the member that held it out."""

    margins: FloatArray
    labels: IntArray
    weights: FloatArray

    def __getitem__(self, mask: BoolArray) -> "_CalibrationData":
        return _CalibrationData(self.margins[mask], self.labels[mask], self.weights[mask])

    @property
    def min_class_size(self) -> int:
        return int(np.bincount(self.labels, minlength=2).min())

    def fit_calibration(self) -> ContextCalibration:
        relative_weights = self.weights / self.weights.mean()
        slope, intercept = fit_platt_scaling(self.margins, self.labels, relative_weights)
        probabilities = expit(slope * self.margins + intercept)
        threshold = find_best_f1_threshold(self.labels, probabilities, self.weights)
        return ContextCalibration(slope, intercept, threshold)


@dataclass(frozen=True)
class CalibratedEnsemble:
    ensemble: ContextEnsemble
    default_calibration: ContextCalibration  # for the most frequent sample type in training
    calibration_by_sample_type: dict[int, ContextCalibration]


def _assign_holdout_members(examples: Examples) -> IndexArray:
    """Return the member that holds out each pair, or -1 if every member trains on it."""
    members = np.full(len(examples), -1)
    for member, mask in enumerate(make_validation_masks(examples, _MEMBER_COUNT)):
        members[mask] = member
    return members


def _fit_calibrations(
    data: _CalibrationData,
    held_out: BoolArray,
    sample_types: IntArray,
    default_type: int,
    description: str,
) -> tuple[ContextCalibration, dict[int, ContextCalibration]]:
    """Return the calibration of `default_type`, and that of each of `sample_types`."""
    if not data[held_out].min_class_size:
        log_warning(
            f"{description}: no validation split has both classes. Calibrating on training data; "
            "probabilities will be overconfident. Train on pairs from more loci.",
            code="no_validation_split",
        )
        held_out = np.ones(len(sample_types), bool)
    pooled = data[held_out].fit_calibration()
    calibrations = {}
    for sample_type in np.unique(sample_types).tolist():
        subset = data[held_out & (sample_types == sample_type)]
        is_sufficient = subset.min_class_size >= _MIN_CALIBRATION_CLASS_SIZE
        calibrations[sample_type] = subset.fit_calibration() if is_sufficient else pooled
    default = calibrations.get(default_type, pooled)
    if default.slope <= MIN_PLATT_SLOPE:
        log_warning(
            f"{description}: calibration failed, because the model does not predict its validation "
            f"labels (Platt slope at most {MIN_PLATT_SLOPE}). Every score will be near the base "
            "rate. Check that the tracks and the labels are from the same cell type and assembly, "
            "or train on more pairs.",
            code="calibration_failed",
        )
    return default, calibrations


def fit_ensemble(config: ModelConfig, examples: Examples, description: str) -> CalibratedEnsemble:
    """Train and calibrate the ensemble. `description` identifies the fit in warnings."""
    rng = np.random.default_rng(config.seed)
    features = examples.shared_features
    views = make_views(features.columns)
    round_count = _ROUND_COUNT_WITH_DROPOUT if config.uses_track_dropout else _ROUND_COUNT
    sample = draw_importance_sample(examples, views, round_count, rng)
    flagged = append_view_flags(features.values, examples.shared_rows[sample.pair_indices])
    labels = examples.pairs.labels[sample.pair_indices]
    if config.uses_track_dropout:
        apply_random_track_dropout(flagged, examples, sample.pair_indices, rng)

    holdout_members = _assign_holdout_members(examples)[sample.pair_indices]
    training_masks = holdout_members != np.arange(_MEMBER_COUNT)[:, None]
    weights = balance_weights(labels, sample.weights)
    positive_count = np.count_nonzero(examples.pairs.labels)
    step_count = int(np.clip(_STEPS_PER_POSITIVE * positive_count, _MIN_STEPS, _MAX_STEPS))
    perceptrons = Perceptrons.fit(
        flagged, get_perceptron_views(views), labels, (weights * training_masks).T, step_count, rng
    )
    # The trees see each draw in one view, which alternates by round.
    swapped_rows = np.flatnonzero(sample.round_indices % 2)
    swap_anchors(flagged, swapped_rows, views)
    boosters = boosting.train_boosters_on_subsets(
        flagged, labels, weights, training_masks, config.trees, config.seed, **_BOOSTING_PARAMETERS
    )
    tree_texts = [booster.model_to_string() for booster in boosters]
    swap_anchors(flagged, swapped_rows, views)
    ensemble = ContextEnsemble.from_members(tree_texts, perceptrons, views)

    margins = np.empty(len(labels))
    for member in range(_MEMBER_COUNT):
        mask = np.maximum(holdout_members, 0) == member
        margins[mask] = ensemble.predict_member_margins(member, flagged[mask])
    training_types = compute_sample_types(features.values, features.columns)[examples.shared_rows]
    calibrations = _fit_calibrations(
        _CalibrationData(margins, labels, sample.weights),
        holdout_members >= 0,
        compute_sample_types(flagged, features.columns),
        int(np.bincount(training_types).argmax()),
        description,
    )
    return CalibratedEnsemble(ensemble, *calibrations)
