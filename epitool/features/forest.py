"""Branchless, vectorized inference for small LightGBM trees, without LightGBM.

Each value is encoded as a one-byte bin: its rank among its column's thresholds. A tree's leaves
are numbered from left to right, and every row starts at leaf 0. In preorder, each split takes the
rows that are at its leftmost leaf and go right, and moves them to its right child's leftmost leaf.
So a split is two byte comparisons over a block of rows, which compile to SIMD instructions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from epitool.genome import Array, FloatArray, IndexArray, IntArray
from epitool.runtime import parallel
from epitool.runtime.jit import kernel

MAX_LEAVES = 32
MAX_THRESHOLDS = 253  # per column, so that its bins and the bin of NaN fit in a byte
_BLOCK_ROWS = 512
_TASK_ROWS = 8 * _BLOCK_ROWS
# The bits of LightGBM's `decision_type`.
_CATEGORICAL = 1
_MISSING_GOES_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8

_SPLIT_DTYPE = np.dtype(
    [
        ("column", np.uint32),
        ("threshold", np.float32),  # larger values go right
        ("nan_goes_right", np.uint8),
        # The left child has leaves [leaf_start, right_start), the right [right_start, leaf_stop).
        ("leaf_start", np.uint8),
        ("right_start", np.uint8),
        ("leaf_stop", np.uint8),
        ("left_delta", np.float64),  # the change in the expected log-odds
        ("right_delta", np.float64),
    ],
    align=True,
)


class ForestTooLargeError(ValueError):
    """The trees are valid, but exceed MAX_LEAVES or MAX_THRESHOLDS."""


class _Binning(NamedTuple):
    thresholds: FloatArray  # distinct and ascending within each column
    column_offsets: IndexArray  # (columns + 1,) into `thresholds`
    split_bins: IntArray  # per split, the highest bin that goes left


@kernel
def _encode_bins(values: FloatArray, binning: _Binning, bins: IntArray) -> None:
    """Fill the (columns, _BLOCK_ROWS) `bins` for up to _BLOCK_ROWS rows. Only NaN has bin 0."""
    block = np.zeros(_BLOCK_ROWS, np.float32)
    ranks = np.empty(_BLOCK_ROWS, np.int32)
    offsets = binning.column_offsets
    for column in range(len(bins)):
        for row in range(len(values)):
            block[row] = values[row, column]
        for row in range(_BLOCK_ROWS):
            ranks[row] = block[row] == block[row]
        for threshold in binning.thresholds[offsets[column] : offsets[column + 1]]:
            for row in range(_BLOCK_ROWS):
                ranks[row] += block[row] > threshold
        for row in range(_BLOCK_ROWS):
            bins[column, row] = ranks[row]


@kernel
def _find_leaves(bins: IntArray, splits: Array, split_bins: IntArray, leaves: IndexArray) -> None:
    """Fill `leaves` with each row's leaf in one tree."""
    leaves[:] = 0
    for index in range(len(splits)):
        column = splits[index].column
        leaf_start = splits[index].leaf_start
        # Subtracting 1 from the bin of NaN wraps it around to the highest bin.
        shift = splits[index].nan_goes_right
        step = np.uint8(splits[index].right_start - leaf_start)
        max_left_bin = np.uint8(split_bins[index] - shift)
        for row in range(_BLOCK_ROWS):
            goes_right = np.uint8(bins[column, row] - shift) > max_left_bin
            leaves[row] += step * (goes_right & (leaves[row] == leaf_start))


@kernel
def _sum_leaf_values(
    values: FloatArray,
    splits: Array,
    tree_offsets: IndexArray,
    binning: _Binning,
    leaf_values: FloatArray,
) -> FloatArray:
    margins = np.zeros(len(values))
    bins = np.empty((len(binning.column_offsets) - 1, _BLOCK_ROWS), np.uint8)
    leaves = np.empty(_BLOCK_ROWS, np.uint8)
    for start in range(0, len(values), _BLOCK_ROWS):
        _encode_bins(values[start : start + _BLOCK_ROWS], binning, bins)
        sums = margins[start : start + _BLOCK_ROWS]
        for tree in range(len(leaf_values)):
            nodes = slice(tree_offsets[tree], tree_offsets[tree + 1])
            _find_leaves(bins, splits[nodes], binning.split_bins[nodes], leaves)
            for row in range(len(sums)):
                sums[row] += leaf_values[tree, leaves[row]]
    return margins


@kernel
def _sum_split_deltas(
    values: FloatArray, splits: Array, tree_offsets: IndexArray, binning: _Binning
) -> FloatArray:
    """Return the (columns, rows) contributions."""
    contributions = np.zeros(values.shape[::-1])
    bins = np.empty((len(binning.column_offsets) - 1, _BLOCK_ROWS), np.uint8)
    leaves = np.empty(_BLOCK_ROWS, np.uint8)
    for start in range(0, len(values), _BLOCK_ROWS):
        _encode_bins(values[start : start + _BLOCK_ROWS], binning, bins)
        for tree in range(len(tree_offsets) - 1):
            nodes = slice(tree_offsets[tree], tree_offsets[tree + 1])
            _find_leaves(bins, splits[nodes], binning.split_bins[nodes], leaves)
            for split in splits[nodes]:
                sums = contributions[split.column, start : start + _BLOCK_ROWS]
                for row in range(len(sums)):
                    leaf = leaves[row]
                    delta = split.left_delta if leaf < split.right_start else split.right_delta
                    sums[row] += delta if split.leaf_start <= leaf < split.leaf_stop else 0.0
    return contributions


def _round_down_to_float32(thresholds: FloatArray) -> FloatArray:
    """Round toward -inf, which preserves the result of comparisons with float32 values."""
    max_float = np.finfo(np.float32).max
    rounded = np.clip(thresholds, -max_float, max_float).astype(np.float32)
    return np.where(rounded > thresholds, np.nextafter(rounded, -max_float), rounded)


class _TreeParser:
    """Parses one tree of a LightGBM model string, in which a negative child index is a leaf."""

    def __init__(self, text: str, column_count: int) -> None:
        fields = dict(line.split("=") for line in text.split("\n\n")[0].splitlines()[1:])
        self._column_count = column_count
        self._columns, self._decision_types, self._left_children, self._right_children = (
            list(map(int, fields[name].split()))
            for name in ("split_feature", "decision_type", "left_child", "right_child")
        )
        self._leaf_values, self._node_values, thresholds = (
            list(map(float, fields[name].split()))
            for name in ("leaf_value", "internal_value", "threshold")
        )
        self._thresholds = _round_down_to_float32(np.array(thresholds)).tolist()
        leaf_count = len(self._leaf_values)
        if leaf_count > MAX_LEAVES:
            raise ForestTooLargeError(f"A tree has {leaf_count} leaves; the limit is {MAX_LEAVES}")
        if not np.isfinite(self._leaf_values + self._node_values + self._thresholds).all():
            raise ValueError(
                "Invalid tree: leaf_value, internal_value and threshold must be finite"
            )
        root = 0 if self._columns else -1
        nodes = range(-leaf_count, len(self._columns))
        if sorted([root, *self._left_children, *self._right_children]) != list(nodes):
            raise ValueError(
                "Invalid tree: left_child and right_child must reference each node exactly once"
            )
        self.splits: list[tuple] = []  # each parent precedes its descendants
        self.leaf_values: list[float] = []  # from left to right
        self.root_value = self._visit_node(root)

    def _visit_node(self, node: int) -> float:
        """Collect the splits and leaves of the subtree at `node`, and return the node's value."""
        if node < 0:
            self.leaf_values.append(self._leaf_values[~node])
            return self.leaf_values[-1]
        column = self._columns[node]
        decision_type = self._decision_types[node]
        threshold = self._thresholds[node]
        if not 0 <= column < self._column_count:
            raise ValueError(
                f"Invalid tree: split_feature={column} is not among {self._column_count} columns"
            )
        if decision_type & (_CATEGORICAL | _ZERO_IS_MISSING):
            raise ValueError(f"Invalid tree: decision_type={decision_type} is not a numeric split")
        if decision_type & _NAN_IS_MISSING:
            nan_goes_right = not decision_type & _MISSING_GOES_LEFT
        else:  # The training data had no NaN, so LightGBM treats NaN as zero.
            nan_goes_right = threshold < 0

        value = self._node_values[node]
        leaf_start = len(self.leaf_values)
        left_delta = self._visit_node(self._left_children[node]) - value
        right_start = len(self.leaf_values)
        right_delta = self._visit_node(self._right_children[node]) - value
        bounds = leaf_start, right_start, len(self.leaf_values)
        self.splits.insert(0, (column, threshold, nan_goes_right, *bounds, left_delta, right_delta))
        return value


@dataclass(frozen=True)
class Forest:
    """Trees with numeric splits and up to MAX_LEAVES leaves, whose values sum to log-odds."""

    splits: Array  # of _SPLIT_DTYPE, grouped by tree
    tree_offsets: IndexArray  # (trees + 1,) into `splits`
    leaf_values: FloatArray  # (trees, MAX_LEAVES)
    base_margin: float  # the sum of the root values

    def __post_init__(self) -> None:
        _ = self._binning  # raises ForestTooLargeError on construction instead of on first use

    @classmethod
    def from_text(cls, text: str, column_count: int) -> Self:
        """Parse and validate LightGBM's `model_to_string()`. The kernels check no bounds."""
        trees = [_TreeParser(tree, column_count) for tree in text.split("\nTree=")[1:]]
        if not trees or "\nend of trees" not in text:
            raise ValueError("Invalid LightGBM model: it has no trees, or is truncated")
        leaf_values = np.zeros((len(trees), MAX_LEAVES))
        for row, tree in zip(leaf_values, trees):
            row[: len(tree.leaf_values)] = tree.leaf_values
        splits = np.array([split for tree in trees for split in tree.splits], _SPLIT_DTYPE)
        tree_offsets = np.cumsum([0] + [len(tree.splits) for tree in trees])
        return cls(splits, tree_offsets, leaf_values, sum(tree.root_value for tree in trees))

    @classmethod
    def from_mean(cls, forests: Sequence["Forest"]) -> Self:
        """Build the forest whose log-odds are the mean of those of `forests`."""
        splits = np.concatenate([forest.splits for forest in forests], dtype=_SPLIT_DTYPE)
        splits["left_delta"] /= len(forests)
        splits["right_delta"] /= len(forests)
        split_counts = np.concatenate([np.diff(forest.tree_offsets) for forest in forests])
        leaf_values = np.concatenate([forest.leaf_values for forest in forests]) / len(forests)
        base_margin = sum(forest.base_margin for forest in forests) / len(forests)
        return cls(splits, np.cumsum([0, *split_counts]), leaf_values, base_margin)

    def remap_columns(self, column_indices: IndexArray) -> Self:
        """Return a forest that reads column column_indices[i] where this one reads column i."""
        splits = self.splits.copy()
        splits["column"] = column_indices[splits["column"]]
        return replace(self, splits=splits)

    @cached_property
    def _binning(self) -> _Binning:
        order = np.lexsort((self.splits["threshold"], self.splits["column"]))
        columns = self.splits["column"][order]
        thresholds = self.splits["threshold"][order]
        is_distinct = np.ones(len(order), bool)
        is_distinct[1:] = (np.diff(columns) != 0) | (thresholds[1:] != thresholds[:-1])
        counts = np.bincount(columns[is_distinct])
        if counts.max(initial=0) > MAX_THRESHOLDS:
            raise ForestTooLargeError(
                f"A column has {counts.max()} distinct thresholds; the limit is {MAX_THRESHOLDS}"
            )
        column_offsets = np.cumsum([0, *counts])
        split_bins = np.empty(len(order), np.uint8)
        split_bins[order] = np.cumsum(is_distinct) - column_offsets[columns]
        return _Binning(thresholds[is_distinct], column_offsets, split_bins)

    def _check_column_count(self, values: FloatArray) -> None:
        required_count = len(self._binning.column_offsets) - 1
        if required_count > values.shape[1]:
            raise ValueError(
                f"The trees read {required_count} columns, but the input has {values.shape[1]}"
            )

    def predict_margins(self, values: FloatArray) -> FloatArray:
        """Return the log-odds of (rows, columns) float32 `values`."""
        self._check_column_count(values)

        def predict_rows(rows: slice) -> FloatArray:
            return _sum_leaf_values(
                values[rows], self.splits, self.tree_offsets, self._binning, self.leaf_values
            )

        chunks = parallel.map_parallel(predict_rows, parallel.split_range(len(values), _TASK_ROWS))
        return np.concatenate([np.empty(0), *chunks])

    def compute_contributions(self, values: FloatArray) -> FloatArray:
        """Return (rows, columns) terms that sum to the log-odds minus `base_margin`.

        Each split on a row's decision path adds its change in the expected log-odds to its column.
        """
        self._check_column_count(values)
        return _sum_split_deltas(values, self.splits, self.tree_offsets, self._binning).T
