"""Range and neighborhood queries over weighted points and intervals in global coordinates."""

import numpy as np

from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.runtime.jit import kernel

type IndexRanges = tuple[IndexArray, IndexArray]  # half-open: the first index, and the last + 1

_SEARCH_RADIUS_IN_SCALES = 5  # of `find_strongest`; a point farther away is negligible


@kernel
def _search_galloping(positions: IntArray, queries: IntArray) -> IndexArray:
    """Compute `searchsorted`, starting from the previous result since queries are nearly sorted."""
    indices = np.empty(len(queries), np.intp)
    low = 0
    for row, query in enumerate(queries):
        high = low
        step = 1
        while low > 0 and positions[low - 1] >= query:
            high = low - 1
            low = max(low - step, 0)
            step *= 2
        while high < len(positions) and positions[high] < query:
            low = high + 1
            high = min(high + step, len(positions))
            step *= 2
        while low < high:
            middle = (low + high) // 2
            if positions[middle] < query:
                low = middle + 1
            else:
                high = middle
        indices[row] = low
    return indices


@kernel
def _sum_nearby(
    positions: IntArray,
    weights: FloatArray,
    first: IndexArray,
    start: IntArray,
    end: IntArray,
    radius: int,
) -> FloatArray:
    sums = np.zeros(len(start))
    slope = 2 / radius
    for row in range(len(start)):
        for point in range(first[row], len(positions)):
            if positions[point] >= end[row] + radius:
                break
            gap = max(start[row] - positions[point], positions[point] - end[row], 0)
            sums[row] += weights[point] * min((radius - gap) * slope, 1)
    return sums


@kernel
def _find_strongest(
    positions: IntArray,
    weights: FloatArray,
    first: IndexArray,
    start: IntArray,
    end: IntArray,
    scale: int,
) -> tuple[FloatArray, IndexArray]:
    maxima = np.zeros(len(start))
    indices = np.full(len(start), -1)
    for row in range(len(start)):
        for point in range(first[row], len(positions)):
            if positions[point] >= end[row] + _SEARCH_RADIUS_IN_SCALES * scale:
                break
            gap = max(start[row] - positions[point], positions[point] - end[row], 0)
            attenuated_weight = weights[point] / (1 + (gap / scale) ** 2)
            if attenuated_weight > maxima[row]:
                maxima[row] = attenuated_weight
                indices[row] = point
    return maxima, indices


@kernel
def _max_ranges(weights: FloatArray, first: IndexArray, last: IndexArray) -> FloatArray:
    maxima = np.zeros(len(first))
    for row in range(len(first)):
        for point in range(first[row], last[row]):
            maxima[row] = max(maxima[row], weights[point])
    return maxima


class WeightedPoints:
    """Points sorted by position."""

    # Sums are in fixed point, so that a range's sum does not depend on the points before it.
    _UNIT = 2.0**-30

    def __init__(self, position: IntArray, weight: FloatArray) -> None:
        self.position = position
        self.weight = weight.astype(float)
        fixed_weights = np.rint(self.weight / self._UNIT).astype(np.int64)
        self._prefix_sums = np.concatenate([[0], np.cumsum(fixed_weights)])

    def count_before(self, queries: IntArray) -> IndexArray:
        """Count the points strictly to the left of each query position."""
        return _search_galloping(self.position, queries)

    def find_ranges(self, start: IntArray, end: IntArray) -> IndexRanges:
        """Find the points in each half-open interval, for `sum_ranges` and `max_ranges`."""
        first = self.count_before(start)
        return first, np.maximum(self.count_before(end), first)

    def sum_ranges(self, ranges: IndexRanges) -> FloatArray:
        return (self._prefix_sums[ranges[1]] - self._prefix_sums[ranges[0]]) * self._UNIT

    def max_ranges(self, ranges: IndexRanges) -> FloatArray:
        return _max_ranges(self.weight, *ranges)

    def sum_nearby(self, start: IntArray, end: IntArray, radius: int) -> FloatArray:
        """Sum the weights near each interval: in full up to radius / 2, then tapering to 0."""
        first = self.count_before(start - radius)
        return _sum_nearby(self.position, self.weight, first, start, end, radius)

    def find_strongest(
        self, start: IntArray, end: IntArray, scale: int
    ) -> tuple[FloatArray, IndexArray]:
        """Return the largest attenuated weight near each interval, and its point's index or -1.

        A weight is halved at a gap of `scale` bases.
        """
        first = self.count_before(start - _SEARCH_RADIUS_IN_SCALES * scale + 1)
        return _find_strongest(self.position, self.weight, first, start, end, scale)


class WeightedCoverage:
    """The coverage function of weighted intervals."""

    _UNIT = 2.0**-20

    def __init__(self, start: IntArray, end: IntArray, weight: FloatArray) -> None:
        edges = np.concatenate([start, end])
        order = np.argsort(edges, kind="stable")
        fixed_weights = np.rint(weight / self._UNIT).astype(np.int64)
        steps = np.concatenate([fixed_weights, -fixed_weights])[order]
        self._edges = edges[order]
        self._heights = np.concatenate([[0], np.cumsum(steps)])
        # Integer overflow is harmless here: differences of wrapped values are still exact.
        self._moments = np.concatenate([[0], np.cumsum(steps * self._edges)])

    def _integrate_to(self, positions: IntArray) -> IntArray:
        edge_counts = _search_galloping(self._edges, positions)
        return positions * self._heights[edge_counts] - self._moments[edge_counts]

    def integrate(self, start: IntArray, end: IntArray) -> FloatArray:
        """Integrate the coverage over each half-open interval, in weight times bases."""
        return (self._integrate_to(end) - self._integrate_to(start)) * self._UNIT


def compute_quantile_ranks(values: FloatArray) -> FloatArray:
    """Rank values in (0, 1], averaging ties. Unlike signal, ranks transfer between laboratories."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - (counts - 1) / 2) / len(values))[inverse]


def find_nearest(positions: IntArray, queries: IntArray) -> tuple[IndexArray, IntArray]:
    """Return the index of the nearest of the sorted `positions`, and its offset from each query."""
    right = np.minimum(np.searchsorted(positions, queries), len(positions) - 1)
    left = np.maximum(right - 1, 0)
    is_left_nearer = abs(queries - positions[left]) < abs(positions[right] - queries)
    indices = np.where(is_left_nearer, left, right)
    return indices, positions[indices] - queries
