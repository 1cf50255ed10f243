"""One set of elements for many samples, and the mapping to each sample's local elements.

Shared elements are disjoint and sorted by position, as `Candidates.elements` are.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from epitool.errors import require
from epitool.formats.peaks import fill_missing_names
from epitool.formats.tables.table import format_examples
from epitool.genome import BoolArray, IndexArray, IntArray, StringArray
from epitool.genome.assemblies import get_contig_sort_key, normalize_contig_name
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Intervals, Peaks, find_overlaps
from epitool.runtime.jit import kernel
from epitool.runtime.progress import log_info
from epitool.settings import MAX_COORDINATE

_MIN_TRIMMED_WIDTH = 100  # a narrower gap between two shared elements does not become one
_PARTITION_COUNT = 16  # of the contigs; bounds the memory of the sort


def _sort_peaks(peaks: Peaks) -> tuple[Peaks, IndexArray]:
    """Sort by position, with one spelling per chromosome. Also return the permutation."""
    intervals = peaks.intervals
    spellings = {normalize_contig_name(name): name for name in reversed(intervals.contigs)}
    contigs = tuple(sorted(spellings.values(), key=get_contig_sort_key))
    index_by_chromosome = {normalize_contig_name(name): index for index, name in enumerate(contigs)}
    indices = [index_by_chromosome[normalize_contig_name(name)] for name in intervals.contigs]
    intervals = replace(intervals, contigs=contigs, contig=np.array(indices)[intervals.contig])
    order = np.lexsort((-intervals.end, intervals.start, intervals.contig))
    return replace(peaks, intervals=intervals)[order], order


def build_consensus_elements(peaks: Peaks, display_name: str) -> tuple[Peaks, IndexArray]:
    """Make the user's peaks the elements. Also return each element's row in `peaks`.

    Two peaks that overlap share the overlap equally, and a peak inside another is dropped.
    """
    intervals = peaks.intervals
    is_invalid = (intervals.start < 0) | (intervals.end <= intervals.start)
    is_invalid |= intervals.end > MAX_COORDINATE
    invalid = intervals[is_invalid]
    require(
        not len(invalid),
        f"{display_name} has {len(invalid):,} peaks with invalid coordinates: "
        f"{format_examples(fill_missing_names(invalid, np.full(len(invalid), '', object)))}",
        code="invalid_cell",
    )
    peaks, rows = _sort_peaks(peaks)
    start, end = GlobalCoordinates().get_spans(peaks.intervals)
    is_kept = end > np.maximum.accumulate(np.append(0, end[:-1]))
    peaks = peaks[is_kept]
    start = start[is_kept]
    end = end[is_kept]
    overlap = np.maximum(end[:-1] - start[1:], 0)
    intervals = replace(
        peaks.intervals,
        start=peaks.intervals.start + np.append(0, overlap // 2),
        end=peaks.intervals.end - np.append(overlap - overlap // 2, 0),
    )
    names = peaks.name
    if overlap.any() or not is_kept.all():
        log_info(
            f"{display_name}: split {np.count_nonzero(overlap):,} overlaps between two peaks, and "
            f"left out {(~is_kept).sum():,} peaks that repeat or lie inside another.",
            code="overlapping_peaks",
        )
        names = np.full(len(start), "", object) if names is None else names
        names = fill_missing_names(peaks.intervals, names)
    return Peaks(intervals, peaks.signal, intervals.midpoint, names), rows[is_kept]


@kernel
def _select_greedily(
    start: IntArray, end: IntArray, summit: IntArray, order: IndexArray
) -> BoolArray:
    """Select elements in `order`, trimming `start` and `end` in place. `summit` is sorted."""
    max_width = (end - start).max()
    is_pending = np.ones(len(summit), np.bool_)
    is_selected = np.zeros(len(summit), np.bool_)
    for index in order:
        is_selected[index] = is_pending[index] and end[index] - start[index] >= _MIN_TRIMMED_WIDTH
        is_pending[index] = False
        if not is_selected[index]:
            continue
        other = index - 1
        while other >= 0 and summit[other] > start[index] - max_width:
            if summit[other] >= start[index]:
                is_pending[other] = False
            elif is_pending[other]:
                end[other] = min(end[other], start[index])
            other -= 1
        other = index + 1
        while other < len(summit) and summit[other] < end[index] + max_width:
            if summit[other] < end[index]:
                is_pending[other] = False
            elif is_pending[other]:
                start[other] = max(start[other], end[index])
            other += 1
    return is_selected


def _to_selection_columns(elements: Peaks, coordinates: GlobalCoordinates) -> list[IntArray]:
    """Return the global summits, their distances to both bounds, and the ranks by signal."""
    intervals = elements.intervals
    return [
        coordinates.get_offsets(intervals) + elements.summit,
        (elements.summit - intervals.start).astype(np.int32),
        (intervals.end - elements.summit).astype(np.int32),
        np.searchsorted(np.sort(-elements.signal), -elements.signal, "right").astype(np.int32),
    ]


def _select_partition(samples: Sequence[list[IntArray]], partition: int) -> IntArray:
    """Return (5, selected): sample, row in it, distances from the summit to both bounds, rank."""
    rows = [
        np.flatnonzero((columns[0] >> CONTIG_BITS) % _PARTITION_COUNT == partition)
        for columns in samples
    ]
    summit, left, right, rank = (
        np.concatenate([columns[index][selected] for columns, selected in zip(samples, rows)])
        for index in range(4)
    )
    if not len(summit):
        return np.empty((5, 0), np.int64)
    # The bounds break ties, so that the order of the samples changes no coordinate.
    by_position = np.lexsort((right, left, summit))
    summit = summit[by_position]
    start = summit - left[by_position]
    end = summit + right[by_position]
    rank = rank[by_position]
    is_selected = _select_greedily(start, end, summit, np.argsort(rank, kind="stable"))
    sample = np.repeat(np.arange(len(samples)), list(map(len, rows)))[by_position]
    columns = (sample, np.concatenate(rows)[by_position], summit - start, end - summit, rank)
    return np.array([column[is_selected] for column in columns])


def _qualify_repeated_names(names: StringArray, samples: StringArray) -> StringArray:
    """Prefix the sample to a name, such as "peak_1", that several samples give to an element."""
    if len(set(names)) == len(names):
        return names
    counts = Counter(name for name, _ in set(zip(names, samples)))
    is_repeated = np.array([counts[name] > 1 and name not in ("", ".") for name in names])
    names[is_repeated] = samples[is_repeated] + ":" + names[is_repeated]
    return names


def select_shared_elements(loaders: Mapping[str, Callable[[bool], Peaks]]) -> Peaks:
    """Select shared elements from those of all samples, in order of rank within their sample.

    An element is dropped if its summit lies in one that was selected before, and is otherwise
    trimmed to the free space. Elements are never merged, so they do not grow with more samples.
    Each keeps its name, and its signal is the reciprocal of its rank.

    `loaders` maps each sample to a function that returns its elements, with names if asked.
    """
    coordinates = GlobalCoordinates()
    columns = [_to_selection_columns(load(False), coordinates) for load in loaders.values()]
    selected = np.hstack([_select_partition(columns, index) for index in range(_PARTITION_COUNT)])
    del columns
    blocks = []
    for index, load in enumerate(loaders.values()):
        _, rows, left, right, rank = selected[:, selected[0] == index]
        elements = load(True)[rows]
        intervals = replace(
            elements.intervals, start=elements.summit - left, end=elements.summit + right
        )
        names = np.full(len(rows), "", object) if elements.name is None else elements.name
        blocks.append(Peaks(intervals, 1 / rank, elements.summit, names))
    shared = Peaks.concatenate(blocks)
    assert shared.name is not None
    sources = np.repeat(np.array(list(loaders), object), [len(block.summit) for block in blocks])
    return _sort_peaks(replace(shared, name=_qualify_repeated_names(shared.name, sources)))[0]


def _contains(intervals: Intervals, positions: IntArray) -> BoolArray:
    return (intervals.start <= positions) & (positions < intervals.end)


def map_shared_elements(shared: Peaks, local: Peaks) -> IndexArray:
    """Return, per shared element, the sample's local element that represents it, or -1.

    That is the strongest one whose summit it contains or that contains its summit. A local one
    without such a match represents a shared element that it overlaps.
    """
    shared_rows, local_rows = find_overlaps(shared.intervals, local.intervals)
    is_match = _contains(shared.intervals[shared_rows], local.summit[local_rows])
    is_match |= _contains(local.intervals[local_rows], shared.summit[shared_rows])
    has_match = np.zeros(len(local.summit), bool)
    has_match[local_rows[is_match]] = True
    rows = np.flatnonzero(is_match | ~has_match[local_rows])
    rows = rows[np.lexsort((-local.signal[local_rows[rows]], ~is_match[rows], shared_rows[rows]))]
    rows = rows[np.diff(shared_rows[rows], prepend=-1) > 0]
    local_indices = np.full(len(shared.summit), -1)
    local_indices[shared_rows[rows]] = local_rows[rows]
    return local_indices
