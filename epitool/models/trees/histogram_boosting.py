"""Gradient boosting that grows the trees of `boosting.train_booster`, faster for repeated rows.

The features of an element repeat in each of its pairs. LightGBM can merge such rows only through
weights, which changes its bins and its minimum leaf size. Here they are merged after binning, and
the binning and split rules follow LightGBM's defaults. The result is a LightGBM model string.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.models.trees.binning import MAX_BINS, find_bin_bounds
from epitool.registry import TreeParameters
from epitool.runtime import simd
from epitool.runtime.jit import kernel

# Above these, LightGBM bins a sample of the rows, and limits the leaves instead of the depth.
MAX_ROWS = 200_000
MAX_DEPTH = 12

_MIN_LEAF_ROWS = 20
_MIN_LEAF_HESSIAN = 1e-3
_EPSILON = 1e-15
_SPARSE_FRACTION = 0.7  # of the rows, from which LightGBM omits a bin other than that of zero
_COMPLEX_BYTES = 16
_BLOCK_COLUMNS = 16  # their histograms fit in the L1 cache
_BIN_STRIDE = 68  # between histograms. With a power of two, their bins share cache sets.
_MIN_DENSE_FRACTION = 0.3  # of a column's rows outside its default bin
# The bits of LightGBM's `decision_type`.
_MISSING_GOES_LEFT = 2
_NAN_IS_MISSING = 8


class _BinnedRows(NamedTuple):
    """The distinct binned rows, by column for partitioning and by row for histograms."""

    bins: IntArray  # (columns, rows) uint8; NaN has the last bin
    class_counts: FloatArray  # (2, rows): the negative and positive pairs that a row stands for
    bin_counts: IntArray  # (columns,)
    has_nan: BoolArray  # (columns,)
    default_bins: IntArray  # (columns,); their sums are computed by subtraction
    histogram_offsets: IndexArray  # (columns,): those of the dense columns come first
    dense_bins: IntArray  # (blocks, rows, _BLOCK_COLUMNS) uint8, padded with unused columns
    sparse_slots: IndexArray  # into the histograms, for the other columns' non-default bins
    sparse_offsets: IndexArray  # (rows + 1,) into `sparse_slots`


def _bin_rows(values: FloatArray, labels: IntArray) -> tuple[_BinnedRows, list[FloatArray]]:
    """Return the distinct rows, and each column's upper bin bounds."""
    columns = np.ascontiguousarray(values.T)
    has_nan = np.isnan(columns).any(axis=1)
    bins = np.empty(columns.shape, np.uint8)
    bounds = list(map(find_bin_bounds, columns))
    default_bins = np.empty(len(columns), np.uint8)
    for index, (column, column_bounds) in enumerate(zip(columns, bounds)):
        _assign_bins(column, column_bounds, bins[index])
        counts = np.bincount(bins[index])
        is_sparse = counts.max() >= _SPARSE_FRACTION * len(column)
        default_bins[index] = counts.argmax() if is_sparse else column_bounds.searchsorted(0)

    keys = np.ascontiguousarray(bins.T).view(f"V{len(bins)}").ravel()
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    bins = bins.take(first_rows, axis=1)
    is_stored = bins != default_bins[:, None]
    is_dense = np.count_nonzero(is_stored, axis=1) >= _MIN_DENSE_FRACTION * len(first_rows)
    padding = -is_dense.sum() % _BLOCK_COLUMNS
    positions = np.where(
        is_dense, is_dense.cumsum(), is_dense.sum() + padding + (~is_dense).cumsum()
    )
    offsets = _BIN_STRIDE * (positions - 1)
    dense_bins = np.pad(bins[is_dense], ((0, padding), (0, 0)))
    sparse_rows, sparse_columns = np.nonzero(is_stored[~is_dense].T)
    sparse_columns = np.flatnonzero(~is_dense)[sparse_columns]
    binned = _BinnedRows(
        bins,
        np.array([np.bincount(inverse, 1 - labels), np.bincount(inverse, labels)]),
        np.array(list(map(len, bounds))) + has_nan,
        has_nan,
        default_bins,
        offsets,
        np.ascontiguousarray(
            dense_bins.reshape(-1, _BLOCK_COLUMNS, len(first_rows)).swapaxes(1, 2)
        ),
        (offsets[sparse_columns] + bins[sparse_columns, sparse_rows]).astype(np.uint32),
        sparse_rows.searchsorted(np.arange(len(first_rows) + 1)).astype(np.uint64),
    )
    return binned, bounds


@kernel
def _assign_bins(column: FloatArray, bounds: FloatArray, bins: IntArray) -> None:
    """Count the bounds below each value, which vectorizes where a binary search would branch."""
    # A constant trip count lets the compiler keep the bounds in registers.
    padded = np.full(MAX_BINS + 1, np.inf)
    for index in range(len(bounds)):
        padded[index] = bounds[index]
    for row in range(len(column)):
        count = 0
        for index in range(MAX_BINS + 1):
            count += padded[index] < column[row]
        bins[row] = count if column[row] == column[row] else len(bounds)


@kernel
def _compute_derivatives(odds: FloatArray, class_counts: FloatArray, derivatives: Array) -> None:
    """Fill `derivatives` with gradient + i * Hessian. LightGBM rounds each pair's to float32."""
    for row in range(len(odds)):
        negative = 1 / (1 + odds[row])
        positive = odds[row] * negative
        derivatives[row] = complex(
            class_counts[0, row] * np.float32(positive)
            - class_counts[1, row] * np.float32(negative),
            class_counts[0, row] * np.float32(positive * (1 - positive))
            + class_counts[1, row] * np.float32(negative * (1 - negative)),
        )


@kernel
def _fill_histograms(
    binned: _BinnedRows, rows: IndexArray, derivatives: Array, total: complex, histograms: Array
) -> None:
    """Add the derivatives of `rows`, which sum to `total`, to `histograms` of zeros."""
    components = derivatives.view(np.float64)
    sums = histograms.view(np.float64)
    for block in range(len(binned.dense_bins)):
        bins = binned.dense_bins[block]
        for row in rows:
            value = simd.load(components, 2 * np.intp(row), _COMPLEX_BYTES)
            for column in range(_BLOCK_COLUMNS):
                slot = 2 * ((block * _BLOCK_COLUMNS + column) * _BIN_STRIDE + bins[row, column])
                simd.store(sums, slot, simd.load(sums, slot, _COMPLEX_BYTES) + value)
    for row in rows:
        value = simd.load(components, 2 * np.intp(row), _COMPLEX_BYTES)
        for index in range(binned.sparse_offsets[row], binned.sparse_offsets[np.intp(row) + 1]):
            slot = 2 * np.intp(binned.sparse_slots[index])
            simd.store(sums, slot, simd.load(sums, slot, _COMPLEX_BYTES) + value)
    for column, offset in enumerate(binned.histogram_offsets):
        default_slot = offset + binned.default_bins[column]
        histograms[default_slot] = 0
        remainder = total
        for slot in range(offset, offset + binned.bin_counts[column]):
            remainder -= histograms[slot]
        histograms[default_slot] = remainder


@kernel
def _find_best_split(
    binned: _BinnedRows, histograms: Array, total: complex, pair_count: int, is_usable: BoolArray
) -> tuple[int, int, bool, complex]:
    """Return the column (-1 if none), the last left bin, whether NaN goes left, and the left sum.

    Like LightGBM, it estimates a side's pairs from its Hessian, and clears `is_usable` for the
    columns without a gain, which the node's descendants then skip. Its terms of _EPSILON and its
    order of operations are kept too, because their rounding decides between equal gains.
    """
    total_hessian = total.imag + 2 * _EPSILON
    pairs_per_hessian = pair_count / total_hessian
    parent_gain = total.real**2 / total_hessian
    best_improvement = 0.0
    best = (-1, 0, False, 0j)
    for column in range(len(is_usable)):
        if not is_usable[column]:
            continue
        histogram = histograms[binned.histogram_offsets[column] :]
        bin_count = binned.bin_counts[column]
        has_nan_bin = binned.has_nan[column] and bin_count > 2
        improvement = 0.0
        candidate = best
        # One scan accumulates the right side, and sends NaN left. The other does the opposite.
        for is_forward in range(1 + has_nan_bin):
            best_gain = parent_gain + improvement
            gradient = 0.0
            hessian = _EPSILON
            count = 0
            for step in range(bin_count - 1 - (has_nan_bin and not is_forward)):
                index = step if is_forward else bin_count - 1 - has_nan_bin - step
                gradient += histogram[index].real
                hessian += histogram[index].imag
                count += int(histogram[index].imag * pairs_per_hessian + 0.5)
                if index == 0 and binned.default_bins[column] == 0:
                    hessian = total_hessian - _EPSILON
                    count = pair_count
                    for other in range(1, bin_count):
                        hessian -= histogram[other].imag
                        count -= int(histogram[other].imag * pairs_per_hessian + 0.5)
                if count < _MIN_LEAF_ROWS or hessian < _MIN_LEAF_HESSIAN:
                    continue
                other_gradient = total.real - gradient
                other_hessian = total_hessian - hessian
                if pair_count - count < _MIN_LEAF_ROWS or other_hessian < _MIN_LEAF_HESSIAN:
                    break
                gain = gradient**2 / hessian + other_gradient**2 / other_hessian
                if gain > best_gain:
                    best_gain = gain
                    improvement = gain - parent_gain
                    if is_forward:
                        candidate = (column, index, False, complex(gradient, hessian))
                    else:
                        nan_goes_left = has_nan_bin or not binned.has_nan[column]
                        left_total = complex(other_gradient, other_hessian)
                        candidate = (column, index - 1, nan_goes_left, left_total)
        is_usable[column] = improvement > 0
        if improvement > best_improvement:
            best_improvement = improvement
            best = candidate
    return best


@kernel
def _partition_rows(
    bins: IntArray, goes_left: BoolArray, rows: IndexArray, pair_counts: IntArray
) -> tuple[IndexArray, IndexArray, int]:
    """Return both sides' rows, and the left side's number of pairs."""
    left = np.empty_like(rows)
    right = np.empty_like(rows)
    left_size = 0
    pair_count = 0
    for index, row in enumerate(rows):
        left[left_size] = row
        right[index - left_size] = row
        left_size += goes_left[bins[row]]
        pair_count += goes_left[bins[row]] * pair_counts[row]
    return left[:left_size], right[: len(rows) - left_size], pair_count


class _Node(NamedTuple):
    rows: IndexArray
    total: complex  # gradient + i * Hessian
    pair_count: int


@dataclass
class _TreeGrower:
    """Grows one tree, and adds its leaf values to `margins`."""

    binned: _BinnedRows
    bounds: list[FloatArray]
    pair_counts: IntArray
    derivatives: Array
    margins: FloatArray
    learning_rate: float
    bias: float  # added to the values of the first tree
    splits: list[dict[str, float]] = field(default_factory=list)
    leaf_values: list[float] = field(default_factory=list)

    def build_histograms(self, node: _Node) -> Array:
        histograms = np.zeros((len(self.bounds) + _BLOCK_COLUMNS) * _BIN_STRIDE, complex)
        _fill_histograms(self.binned, node.rows, self.derivatives, node.total, histograms)
        return histograms

    def _split_node(
        self, node: _Node, column: int, last_bin: int, nan_goes_left: bool, left_total: complex
    ) -> tuple[_Node, _Node]:
        goes_left = np.arange(MAX_BINS + 1) <= last_bin
        goes_left[len(self.bounds[column])] = nan_goes_left
        left_rows, right_rows, left_count = _partition_rows(
            self.binned.bins[column], goes_left, node.rows, self.pair_counts
        )
        right_total = node.total + 2j * _EPSILON - left_total
        return (
            _Node(left_rows, left_total - 1j * _EPSILON, left_count),
            _Node(right_rows, right_total - 1j * _EPSILON, node.pair_count - left_count),
        )

    def grow_subtree(self, node: _Node, histograms: Array, is_usable: BoolArray, depth: int) -> int:
        """Return the index of the subtree's root: that of a split, or ~index of a leaf."""
        value = -self.learning_rate * node.total.real / (node.total.imag + _EPSILON)
        column = -1
        if depth:
            is_usable = is_usable.copy()
            column, last_bin, nan_goes_left, left_total = _find_best_split(
                self.binned, histograms, node.total, node.pair_count, is_usable
            )
        if column < 0:
            value = value if self.splits else 0.0
            self.margins[node.rows.view(np.intp)] += value
            self.leaf_values.append(value + self.bias)
            return -len(self.leaf_values)

        index = len(self.splits)
        has_nan = self.binned.has_nan[column]
        split = {
            "split_feature": column,
            "threshold": min(self.bounds[column][last_bin], 1e300),
            "decision_type": _MISSING_GOES_LEFT * nan_goes_left + _NAN_IS_MISSING * has_nan,
            "internal_value": value + self.bias,
        }
        self.splits.append(split)
        left, right = self._split_node(node, column, last_bin, nan_goes_left, left_total)
        left_histograms = right_histograms = histograms  # unused by leaves
        if depth > 1 and left.pair_count < right.pair_count:
            left_histograms = self.build_histograms(left)
            right_histograms = histograms - left_histograms
        elif depth > 1:
            right_histograms = self.build_histograms(right)
            left_histograms = histograms - right_histograms
        split["left_child"] = self.grow_subtree(left, left_histograms, is_usable, depth - 1)
        split["right_child"] = self.grow_subtree(right, right_histograms, is_usable, depth - 1)
        return index

    def format_tree(self, index: int) -> str:
        names = "split_feature threshold decision_type left_child right_child internal_value"
        fields = {name: [split[name] for split in self.splits] for name in names.split()}
        lines = [f"Tree={index}", f"num_leaves={len(self.leaf_values)}", "num_cat=0"]
        for name, values in (fields | {"leaf_value": self.leaf_values}).items():
            lines.append(f"{name}={' '.join(map(str, values))}")
        return "\n".join([*lines, "shrinkage=1", "", "", ""])


def _format_model(trees: list[str], column_count: int) -> str:
    header = [
        "tree",
        "version=v4",
        "num_class=1",
        "num_tree_per_iteration=1",
        "label_index=0",
        f"max_feature_idx={column_count - 1}",
        "objective=binary sigmoid:1",
        "feature_names=" + " ".join(f"Column_{index}" for index in range(column_count)),
        "feature_infos=" + " ".join(["none"] * column_count),
    ]
    return "\n".join([*header, "", "".join(trees) + "end of trees", ""])


def train_model_text(values: FloatArray, labels: IntArray, settings: TreeParameters) -> str:
    """Train on (rows, columns) float32 `values` and 0/1 `labels`, with the logistic loss."""
    binned, bounds = _bin_rows(values, labels)
    pair_counts = binned.class_counts.sum(axis=0).astype(int)
    rate = np.clip(labels.mean(), _EPSILON, 1 - _EPSILON)
    bias = float(np.log(rate / (1 - rate)))
    rows = np.arange(len(pair_counts), dtype=np.uint64)
    margins = np.full(len(rows), bias)
    derivatives = np.empty(len(rows), complex)
    is_usable = np.ones(len(bounds), bool)
    trees = []
    for index in range(settings.trees):
        _compute_derivatives(np.exp(margins), binned.class_counts, derivatives)
        grower = _TreeGrower(
            binned, bounds, pair_counts, derivatives, margins, settings.learning_rate, bias
        )
        root = _Node(rows, complex(derivatives.sum()), len(labels))
        grower.grow_subtree(root, grower.build_histograms(root), is_usable, settings.depth)
        trees.append(grower.format_tree(index))
        bias = 0.0
        if not grower.splits:
            break
    return _format_model(trees, len(bounds))
