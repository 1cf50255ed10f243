"""Counting the positive pairs that cell lines have in common (the CNN paper's Table 1).

Two pairs match if their enhancers, and also their promoters, overlap by at least `threshold` times
the length of the shorter one.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from epitool.errors import require
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import resolve_assembly
from epitool.genome.intervals import (
    GlobalCoordinates,
    Intervals,
    Spans,
    factorize_keys,
    hash_integers,
    iter_overlaps,
    iter_range_indices,
)
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning
from epitool.settings import OVERLAP_THRESHOLD
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import CELLS
from epitool.store.results import get_cached_value
from epitool.store.store import Store

_ALGORITHM_VERSION = 2
_CachedCounts = list[list[list[list[int]]]]


class DistinctPairs:
    """Deduplicated pairs, so that thousands of identical rows cost as much as one."""

    def __init__(self, enhancers: Spans, promoters: Spans) -> None:
        coordinates = np.array([*enhancers, *promoters])
        key = np.zeros(coordinates.shape[1], np.uint64)
        for column in coordinates:
            key = hash_integers(key + column.astype(np.uint64))
        first_rows, self._inverse = factorize_keys(key)
        self.row_counts = np.bincount(self._inverse)
        self.enhancer = coordinates[0, first_rows], coordinates[1, first_rows]
        self.promoter = coordinates[2, first_rows], coordinates[3, first_rows]

    def iter_rows(self, pair_indices: IndexArray) -> Iterator[tuple[IndexArray, IndexArray]]:
        """Yield batches of (index into `pair_indices`, original row), for every duplicate."""
        order = np.argsort(self._inverse, kind="stable")
        ends = np.cumsum(self.row_counts)[pair_indices]
        for index, position in iter_range_indices(ends - self.row_counts[pair_indices], ends):
            yield index, order[position]


def _compute_overlap_fraction(a: Spans, b: Spans, i: IndexArray, j: IndexArray) -> FloatArray:
    """Compute the overlap of a[i] and b[j] as a fraction of the shorter one."""
    a_start, a_end = (bound[i] for bound in a)
    b_start, b_end = (bound[j] for bound in b)
    overlap = np.minimum(a_end, b_end) - np.maximum(a_start, b_start)
    return overlap / np.minimum(a_end - a_start, b_end - b_start)


def _count_distinct_starts(spans: Sequence[Spans]) -> int:
    return sum(int(np.count_nonzero(np.diff(np.sort(start)))) + 1 for start, _ in spans)


def _iter_matches(
    a: DistinctPairs, b: DistinctPairs, threshold: float
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield batches of the indices (i, j) of matching distinct pairs."""
    # Join on the anchor with fewer repeats: all candidates of a promoter would match each other.
    anchors = [(a.enhancer, b.enhancer), (a.promoter, b.promoter)]
    join_anchor, filter_anchor = sorted(anchors, key=_count_distinct_starts, reverse=True)
    for i, j in iter_overlaps(*join_anchor):
        for anchor in (filter_anchor, join_anchor):
            is_match = _compute_overlap_fraction(*anchor, i, j) >= threshold
            i = i[is_match]
            j = j[is_match]
        yield i, j


def count_matches(a: DistinctPairs, b: DistinctPairs, threshold: float) -> tuple[int, int, int]:
    """Count the matches, the rows of `a` that have any, and the rows of `b` that have any."""
    match_count = 0
    a_matched = np.zeros(len(a.row_counts), bool)
    b_matched = np.zeros(len(b.row_counts), bool)
    for i, j in _iter_matches(a, b, threshold):
        match_count += int(a.row_counts[i] @ b.row_counts[j])
        a_matched[i] = True
        b_matched[j] = True
    return match_count, int(a.row_counts[a_matched].sum()), int(b.row_counts[b_matched].sum())


def iter_matching_rows(
    a: DistinctPairs, b: DistinctPairs, threshold: float
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield batches of the original rows of `a` and `b`, with an entry per match."""
    for i, j in _iter_matches(a, b, threshold):
        for match_index, a_rows in a.iter_rows(i):
            for row_index, b_rows in b.iter_rows(j[match_index]):
                yield a_rows[row_index], b_rows


def select_overlap_inputs(
    store: Store, names: Sequence[str], thresholds: Sequence[float]
) -> tuple[list[CellLine], list[float]]:
    """Validate the arguments, and return the cell lines and the sorted thresholds."""
    require(
        len(thresholds) <= 2,
        f"`thresholds` takes one value, or two for the two triangles, not {len(thresholds)}.",
        code="invalid_value",
    )
    for threshold in thresholds:
        require(
            0 < threshold <= 1,
            f"`thresholds` must be above 0 and at most 1 (a fraction of the shorter element), "
            f"not {threshold}.",
            code="out_of_range",
        )
    cells = [cell for cell in store.select(CELLS, names) if names or cell.record.has_labels]
    unlabelled = ", ".join(cell.name for cell in cells if not cell.record.has_labels)
    require(
        cells and not unlabelled,
        f"Counting overlaps requires labels, but there are none in {unlabelled or 'the store'}.",
        code="missing_labels",
    )
    if all(cell.record.has_coordinates for cell in cells):
        resolve_assembly({cell.name: cell.record.assembly for cell in cells})
    else:
        require(
            all(cell.record.has_sequence for cell in cells),
            "Some cell lines have only coordinates and others only sequence. "
            "Select comparable ones with `cells`.",
            code="incomparable_cells",
        )
        log_info(
            "Without coordinates, sequence windows are compared. They are wider than elements."
        )
    return cells, sorted(set(thresholds)) or [OVERLAP_THRESHOLD]


class LocatedPositives(NamedTuple):
    """The positive pairs of one cell line."""

    rows: IndexArray
    enhancers: Intervals
    promoters: Intervals


def locate_positives(cells: Sequence[CellLine], threshold: float) -> list[LocatedPositives]:
    """Locate positive pairs by coordinates, or else by assembling their sequence windows."""
    has_coordinates = all(cell.record.has_coordinates for cell in cells)
    rows = []
    intervals = []
    windows = []
    for cell in cells:
        pairs = read_pairs(cell, sequence=not has_coordinates)
        rows.append(np.flatnonzero(pairs.labels))
        for anchor in pairs[rows[-1]].anchors:
            if has_coordinates:
                intervals.append(anchor.pair_intervals)
            else:
                index = anchor.index
                windows.append((anchor.required_sequence[index], anchor.identity[index]))
    if not has_coordinates:
        from epitool.genome.window_assembly import MIN_OVERLAP, assemble_windows

        min_length = min(min(cell.record.lengths) for cell in cells)
        if threshold * min_length < MIN_OVERLAP and threshold < 1:
            log_warning(
                f"Threshold {threshold:g} allows overlaps of under {MIN_OVERLAP} bases, which are "
                "indistinguishable from repeats and may be missed.",
                code="overlap_below_resolution",
            )
        intervals = assemble_windows(*zip(*windows))
    return list(map(LocatedPositives, rows, intervals[::2], intervals[1::2]))


def deduplicate_positives(cells: Sequence[LocatedPositives]) -> list[DistinctPairs]:
    coordinates = GlobalCoordinates()
    spans = [
        (coordinates.get_spans(cell.enhancers), coordinates.get_spans(cell.promoters))
        for cell in cells
    ]
    return parallel.map_parallel(lambda anchors: DistinctPairs(*anchors), spans)


@dataclass(frozen=True)
class OverlapCounts:
    """Counts of shape (thresholds, cells, cells). The diagonals hold the positive counts."""

    matches: IntArray  # one pair can be in several matches
    matched_positives: IntArray  # the row's positives that match any positive of the column


def count_overlaps(
    store: Store, cells: Sequence[CellLine], thresholds: Sequence[float]
) -> OverlapCounts:
    key = ["overlap", _ALGORITHM_VERSION, thresholds]
    compute = partial(_compute_counts, cells, thresholds)
    hit_message = "Cache hit: using the stored overlap counts."
    counts = get_cached_value(store, key, cells, _CachedCounts, compute, hit_message)
    return OverlapCounts(*np.array(counts))


def _compute_counts(cells: Sequence[CellLine], thresholds: Sequence[float]) -> _CachedCounts:
    positive_counts = np.diag([cell.record.positive_count or 0 for cell in cells])
    matches, matched = np.tile(positive_counts, (2, len(thresholds), 1, 1))
    positives = deduplicate_positives(locate_positives(cells, thresholds[0]))

    def fill_entry(task: tuple[int, tuple[int, ...]]) -> None:
        index, (a, b) = task
        counts = count_matches(positives[a], positives[b], thresholds[index])
        matches[index, a, b], matched[index, a, b], matched[index, b, a] = counts
        matches[index, b, a] = matches[index, a, b]

    cell_pairs = itertools.combinations(range(len(cells)), 2)
    parallel.map_parallel(fill_entry, list(itertools.product(range(len(thresholds)), cell_pairs)))
    return [matches.tolist(), matched.tolist()]


def compute_overlap_percent(counts: OverlapCounts) -> FloatArray:
    """Compute the percentage of matched positives in the cell line that has fewer positives."""
    positives = counts.matched_positives[0].diagonal()[:, None]
    row_percent = 100 * counts.matched_positives / np.maximum(positives, 1)
    column_percent = row_percent.transpose(0, 2, 1)
    return np.select(
        [positives < positives.T, positives > positives.T],
        [row_percent, column_percent],
        np.minimum(row_percent, column_percent),
    )
