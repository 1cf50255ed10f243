"""Baselines that use only the pair table: distances, element lengths and counts, and pair density.

Density reveals how a table was sampled: if one loop makes several pairs positive and negatives are
subsampled, then positives have more neighboring pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from epitool.evaluation.confidence_intervals import MIN_CLASS_SIZE
from epitool.evaluation.metrics import compute_auprc
from epitool.evaluation.splits import score_out_of_fold
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import GlobalCoordinates, iter_range_indices
from epitool.genome.pairs import Pairs
from epitool.models.base import Examples, FitContext, Model, load_arrays, save_arrays
from epitool.models.baselines import compute_finite_distances
from epitool.registry import ModelConfig

DENSITY_RADII = (5_000, 20_000, 100_000)  # bases
DENSITY_BIN_COUNTS = (16, 12, 16, 16)  # for the distance, then the count within each radius
_GEOMETRY_BIN_COUNTS = (128, 24, 24)  # for the distance, then each element's length or count

_TREE_COUNT = 80
_MAX_DEPTH = 3
_LEARNING_RATE = 0.25
_L2_PENALTY = 10.0  # added to a leaf's Hessian; shrinks leaves with few rows or few positives
# A chi-squared value that noise seldom exceeds, so that data without signal get no split.
_MIN_SPLIT_GAIN = 6.0

# The minimum AUPRC with which a surrogate retrieves the top-scored pairs, rescaled so that chance
# is 0. The lower limit applies if the surrogate predicts the labels as well as the scores do,
# because the scores' residual is then noise.
_MIN_FIDELITY = 0.7
_MIN_FIDELITY_IF_AS_ACCURATE = 0.2


def _find_neighbor_ranges(positions: IntArray, radius: int) -> tuple[IndexArray, IndexArray]:
    """Return the start and stop indices of the sorted `positions` within `radius` of each."""
    starts = positions.searchsorted(positions - radius)
    return starts, positions.searchsorted(positions + radius, "right")


def count_neighbors(pairs: Pairs, radius: int) -> FloatArray:
    """Count the pairs with both midpoints within `radius` bases of each pair's, itself included."""
    coordinates = GlobalCoordinates()
    (enhancer_positions, enhancer_indices), (promoter_positions, promoter_indices) = (
        np.unique(coordinates.get_midpoints(elements.pair_intervals), return_inverse=True)
        for elements in pairs.anchors
    )
    keys = promoter_indices * len(enhancer_positions) + enhancer_indices
    order = np.argsort(keys)
    keys = keys[order]
    enhancer_starts, enhancer_stops = (
        bounds[enhancer_indices[order]]
        for bounds in _find_neighbor_ranges(enhancer_positions, radius)
    )
    promoter_starts, promoter_stops = (
        bounds[promoter_indices[order]]
        for bounds in _find_neighbor_ranges(promoter_positions, radius)
    )
    counts = np.zeros(len(pairs))
    for rows, neighbor_promoters in iter_range_indices(promoter_starts, promoter_stops):
        key_offsets = neighbor_promoters * len(enhancer_positions)
        starts = keys.searchsorted(key_offsets + enhancer_starts[rows])
        stops = keys.searchsorted(key_offsets + enhancer_stops[rows])
        counts += np.bincount(order[rows], stops - starts, len(pairs))
    return counts


def compute_density_features(pairs: Pairs) -> FloatArray:
    """Return columns of the distance, and of the neighbor count for each of DENSITY_RADII."""
    counts = [count_neighbors(pairs, radius) for radius in DENSITY_RADII]
    return np.column_stack([compute_finite_distances(pairs), *counts])


def _compute_length_features(pairs: Pairs) -> FloatArray:
    anchors = [elements.pair_intervals for elements in pairs.anchors]
    lengths = [intervals.end - intervals.start for intervals in anchors]
    return np.column_stack([compute_finite_distances(pairs), *lengths])


def _compute_count_features(pairs: Pairs) -> FloatArray:
    counts = [np.bincount(elements.index)[elements.index] for elements in pairs.anchors]
    return np.column_stack([compute_finite_distances(pairs), *counts])


@dataclass(frozen=True)
class GridTrees:
    """Boosted trees on a few binned inputs, trained on the grid of bins instead of on the rows.

    The cost is nearly independent of the row count, and the result is independent of the row
    order. LightGBM would take longer to import than an audit takes to run.
    """

    edges: tuple[FloatArray, ...]  # the bin edges of each input
    margins: FloatArray  # per grid cell, the log-odds relative to the training base rate

    @classmethod
    def fit(cls, inputs: FloatArray, targets: Array, bin_counts: Sequence[int]) -> Self:
        """Fit (rows, len(bin_counts)) `inputs` to `targets` in [0, 1]."""
        edges = tuple(
            _compute_bin_edges(column, targets, count)
            for column, count in zip(inputs.T, bin_counts)
        )
        shape = tuple(len(column_edges) + 1 for column_edges in edges)
        cells = np.ravel_multi_index(_assign_bins(inputs, edges), shape)
        row_counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
        target_sums = np.bincount(cells, targets, np.prod(shape)).reshape(shape)
        base_odds = (target_sums.sum() + 0.5) / (row_counts.sum() - target_sums.sum() + 0.5)
        margins = np.zeros(shape)
        for _ in range(_TREE_COUNT):
            probabilities = 1 - 1 / (1 + base_odds * np.exp(margins))
            expected_sums = row_counts * probabilities
            derivatives = np.array(
                [target_sums - expected_sums, expected_sums * (1 - probabilities)]
            )
            if not (split := _find_best_split(derivatives)):
                break
            _add_tree(margins, derivatives, split, _MAX_DEPTH)
        return cls(edges, margins)

    def score(self, inputs: FloatArray) -> FloatArray:
        """Return the margins, with ties broken in favor of a small distance, inputs[:, 0]."""
        return self.margins[_assign_bins(inputs, self.edges)] - 1e-9 * np.log1p(inputs[:, 0])


def _compute_bin_edges(column: FloatArray, targets: Array, bin_count: int) -> FloatArray:
    """Take half of the edges from the quantiles of all rows, and half from those of positives."""
    levels = np.linspace(0, 1, bin_count // 2 + 1)[1:-1]
    subsets = [column, column[targets > 0.5]]
    return np.unique(
        [np.quantile(values, levels, method="lower") for values in subsets if len(values)]
    )


def _assign_bins(inputs: FloatArray, edges: Sequence[FloatArray]) -> tuple[IndexArray, ...]:
    return tuple(map(np.searchsorted, edges, inputs.T))


def _find_best_split(derivatives: FloatArray) -> tuple[int, int] | None:
    """Return the axis and first right bin that best split (2, *bins) gradients and Hessians."""
    best_split = None
    best_gain = _MIN_SPLIT_GAIN
    axes = range(derivatives.ndim - 1)
    for axis in axes:
        left = np.einsum(derivatives, [len(axes), *axes], [len(axes), axis]).cumsum(1)
        right = left[:, -1:] - left
        scores = left[0] ** 2 / (left[1] + _L2_PENALTY) + right[0] ** 2 / (right[1] + _L2_PENALTY)
        index = int(scores.argmax())
        if (gain := scores[index] - scores[-1]) > best_gain:
            best_split = axis, index + 1
            best_gain = gain
    return best_split


def _add_tree(
    margins: FloatArray, derivatives: FloatArray, split: tuple[int, int] | None, depth: int
) -> None:
    """Add the subtree with root `split` to `margins`, a view of the grid."""
    if not split:
        margins += _LEARNING_RATE * derivatives[0].sum() / (derivatives[1].sum() + _L2_PENALTY)
        return
    axis, index = split
    for bins in (slice(index), slice(index, None)):
        region = (*[slice(None)] * axis, bins)
        child_derivatives = derivatives[:, *region]
        child_split = _find_best_split(child_derivatives) if depth > 1 else None
        _add_tree(margins[region], child_derivatives, child_split, depth - 1)


class GeometryBaseline(Model):
    """Trees on the distance and the two element lengths.

    Scores are log-odds relative to the training base rate, so all folds without signal score 0.
    """

    def __init__(self, trees: GridTrees) -> None:
        self._trees = trees

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        inputs = _compute_length_features(examples.pairs)
        return cls(GridTrees.fit(inputs, examples.pairs.labels, _GEOMETRY_BIN_COUNTS))

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: Any, device: str) -> Self:
        arrays = load_arrays(directory)
        edges = tuple(arrays[f"edges{axis}"] for axis in range(len(_GEOMETRY_BIN_COUNTS)))
        return cls(GridTrees(edges, arrays["lift"]))

    def save(self, directory: Path) -> None:
        arrays = {f"edges{axis}": edges for axis, edges in enumerate(self._trees.edges)}
        save_arrays(directory, {"lift": self._trees.margins, **arrays})

    def score(self, examples: Examples) -> FloatArray:
        return self._trees.score(_compute_length_features(examples.pairs))


def cross_validate_density(
    pairs: Pairs, density_features: FloatArray, folds: IntArray, held_out: BoolArray
) -> FloatArray:
    """Return out-of-fold scores of trees on `density_features`, and NaN where not `held_out`."""

    def score_fold(training: BoolArray, test: BoolArray) -> FloatArray | float:
        if not training.any():
            return 0.0
        trees = GridTrees.fit(
            density_features[training], pairs.labels[training], DENSITY_BIN_COUNTS
        )
        return trees.score(density_features[test])

    return score_out_of_fold(folds, held_out, score_fold)


def fit_surrogate_scores(
    pairs: Pairs, density_features: FloatArray, scores: FloatArray
) -> FloatArray | None:
    """Approximate `scores` by trees on the table's geometry, or return None if that fails.

    The trees are not trained on the labels. Scores that they reproduce can still outperform
    "geometry", by a finer fit or through the counts. The result is NaN where `scores` is NaN.
    """
    held_out = ~np.isnan(scores)
    labels = pairs.labels[held_out]
    scores = scores[held_out]
    sorted_scores = np.sort(scores)
    lower, upper = (np.searchsorted(sorted_scores, scores, side) for side in ("left", "right"))
    ranks = len(scores) - (lower + upper) / 2  # descending, with ties averaged
    top_count = 2 * max(int(labels.sum()), MIN_CLASS_SIZE)
    targets = 0.5 ** (ranks / top_count)
    is_top = (ranks < top_count).astype(np.int8)
    if not 0 < is_top.sum() < len(is_top):
        return None
    surrogates = [
        GridTrees.fit(inputs[held_out], targets, bin_counts).score(inputs[held_out])
        for inputs, bin_counts in (
            (_compute_length_features(pairs), _GEOMETRY_BIN_COUNTS),
            (_compute_count_features(pairs), _GEOMETRY_BIN_COUNTS),
            (density_features, DENSITY_BIN_COUNTS),
        )
    ]
    auprcs = [compute_auprc(is_top, surrogate) or 0.0 for surrogate in surrogates]
    surrogate = surrogates[int(np.argmax(auprcs))]
    fidelity = (max(auprcs) - is_top.mean()) / (1 - is_top.mean())
    is_as_accurate = (compute_auprc(labels, surrogate) or 0.0) >= (
        compute_auprc(labels, scores) or 0.0
    )
    if fidelity < (_MIN_FIDELITY_IF_AS_ACCURATE if is_as_accurate else _MIN_FIDELITY):
        return None
    result = np.full(len(held_out), np.nan)
    result[held_out] = surrogate
    return result
