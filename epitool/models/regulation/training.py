"""Training of the regulation model's forests, and their calibration on held-out loci."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from msgspec import structs

from epitool.evaluation.metrics import find_threshold_at_recall
from epitool.features.regulation import MOTIF_MEASURES, PRIOR_MEASURES
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.models.base import Examples, fit_platt_scaling, make_validation_masks
from epitool.models.regulation.forests import (
    ACCESSIBILITY_FOREST,
    MIXED_FOREST,
    ForestCache,
    RuleColumns,
    TrackLayout,
    TrackSetCalibration,
    build_rules,
)
from epitool.models.trees import boosting
from epitool.registry import ModelConfig
from epitool.runtime.progress import log_warning

_CALIBRATION_FOLD_COUNT = 4
_MIN_PAIRS_PER_LEAF = 20
_L2_PENALTY = 5
_MASKED_COPY_WEIGHT = 0.25
# Accessibility alone has fewer columns, and generalizes better with more and smaller trees.
_ACCESSIBILITY_TREE_FACTOR = 4 / 3
# A threshold has 70% recall on held-out loci of expressed genes. Since the expression rule then
# removes further links, it is limited to this value.
_MAX_THRESHOLD = 0.33
# Peaks without signal give flatter scores. This factor gives about as many links as with signal.
_NO_SIGNAL_THRESHOLD_FACTOR = 1.3


def _append_masked_copy(layout: TrackLayout, values: FloatArray, seed: int) -> FloatArray:
    """Repeat the rows without the prior, the motifs or both, as other species have them."""
    kept_groups = np.random.default_rng(seed).integers(4, size=(len(values), 1))
    is_masked = layout.has_measure(PRIOR_MEASURES) & (kept_groups != 0)
    is_masked |= layout.has_measure(MOTIF_MEASURES) & (kept_groups != 1)
    return np.vstack([values, np.where(is_masked, np.float32("nan"), values)])


def train_forests(
    config: ModelConfig,
    layout: TrackLayout,
    values: FloatArray,
    labels: IntArray,
    names: Iterable[str] = (),
) -> dict[str, str]:
    """Train the forests in `names`, or all of `layout`. Return LightGBM's text of each, by name."""
    values = _append_masked_copy(layout, values, config.seed)
    weights = np.repeat([1 - _MASKED_COPY_WEIGHT, _MASKED_COPY_WEIGHT], len(labels))
    forest_texts = {}
    for name in names or layout.get_forest_masks():
        training_values = values
        trees = config.trees
        leaf_count = 8
        columns_per_tree = 9
        if name == MIXED_FOREST:
            rng = np.random.default_rng(config.seed + 1)
            track_masks = rng.integers(layout.full_mask + 1, size=len(values))
            training_values = layout.mask_tracks(values, track_masks)
        elif name == ACCESSIBILITY_FOREST:
            trees = structs.replace(trees, trees=round(trees.trees * _ACCESSIBILITY_TREE_FACTOR))
            leaf_count = columns_per_tree = 5
        column_indices = layout.get_column_indices(name)
        booster = boosting.train_booster(
            training_values[:, column_indices],
            np.tile(labels, 2),
            trees,
            config.seed,
            weights,
            num_leaves=leaf_count,
            extra_trees=True,
            feature_fraction=min(columns_per_tree / len(column_indices), 1),
            min_data_in_leaf=2 * _MIN_PAIRS_PER_LEAF,
            lambda_l2=_L2_PENALTY,
            monotone_constraints=[layout.columns[i].monotone_direction for i in column_indices],
            monotone_constraints_method="intermediate",
        )
        forest_texts[name] = booster.model_to_string()
    return forest_texts


def fit_calibrations(
    config: ModelConfig,
    layout: TrackLayout,
    examples: Examples,
    forest_texts: Mapping[str, str],
    description: str,
) -> tuple[TrackSetCalibration, ...]:
    """Fit one calibration per track mask. `forest_texts` were trained on all of `examples`."""
    values = examples.pair_features.values
    labels = examples.pairs.labels
    track_masks = range(layout.full_mask + 1)

    def compute_margins(texts: Mapping[str, str], rows: BoolArray) -> list[FloatArray]:
        forests = ForestCache(layout, texts)
        return [
            forests.compute_margins(layout.mask_tracks(values[rows], mask), mask)
            for mask in track_masks
        ]

    margins = np.full((len(track_masks), len(examples)), np.nan)
    for is_validation in make_validation_masks(examples, _CALIBRATION_FOLD_COUNT):
        fold_texts = train_forests(config, layout, values[~is_validation], labels[~is_validation])
        margins[:, is_validation] = compute_margins(fold_texts, is_validation)
    if (is_unscored := np.isnan(margins[0])).any():
        log_warning(
            f"{description}: too few loci to hold out {is_unscored.sum():,} pairs. Calibrating "
            "them on training data; probabilities will be overconfident.",
            code="calibration_on_training_data",
        )
        margins[:, is_unscored] = compute_margins(forest_texts, is_unscored)

    row_masks = layout.get_track_masks(examples.pair_features)
    rule_values = layout.get_rule_values(examples.pair_features)
    calibrations = []
    for track_mask, mask_margins in zip(track_masks, margins):
        rows = (row_masks & track_mask) == track_mask
        if len(np.unique(labels[rows])) < 2:
            # No cell line has this combination of tracks.
            rows = np.ones(len(labels), bool)
        calibrations.append(_fit_calibration(mask_margins[rows], labels[rows], rule_values[rows]))
    return tuple(calibrations)


def _fit_calibration(
    margins: FloatArray, labels: IntArray, rule_values: FloatArray
) -> TrackSetCalibration:
    calibration = TrackSetCalibration(*fit_platt_scaling(margins, labels), threshold=1.0)
    ones = np.ones(len(labels))
    rules = build_rules(rule_values, calibration.threshold)
    rules = replace(rules, expression_probability=ones, expression_call=ones)
    scores = rules.compute_scores(calibration.compute_probabilities(margins))
    threshold = min(find_threshold_at_recall(labels, scores)[0], _MAX_THRESHOLD)
    if not RuleColumns(*rule_values.T).has_signal.any():
        threshold *= _NO_SIGNAL_THRESHOLD_FACTOR
    return replace(calibration, threshold=threshold)
