"""Genomic intervals, peaks and motif sites, and overlap queries by sorting and binary search."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xxhash

from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.assemblies import normalize_contig_name

# Contigs are 2**CONTIG_BITS apart in GlobalCoordinates, which exceeds any distance or flank.
CONTIG_BITS = 36

type Spans = tuple[IntArray, IntArray]  # starts and ends in GlobalCoordinates


def hash_integers(values: IntArray) -> IntArray:
    """Map 64-bit integers to uint64 hashes, bijectively (the SplitMix64 finalizer)."""
    state = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def factorize_keys(keys: IntArray) -> tuple[IndexArray, IndexArray]:
    """Return the first row of each distinct key, ascending, and each row's index among them."""
    # np.unique would use a stable sort, which is several times slower.
    order = np.argsort(keys)
    sorted_keys = keys[order]
    is_run_start = np.ones(len(keys), bool)
    is_run_start[1:] = sorted_keys[1:] != sorted_keys[:-1]
    first_row_by_run = np.minimum.reduceat(order, np.flatnonzero(is_run_start))
    is_first = np.zeros(len(keys), bool)
    is_first[first_row_by_run] = True
    index_by_run = np.cumsum(is_first)[first_row_by_run] - 1
    indices = np.empty_like(order)
    indices[order] = index_by_run[np.cumsum(is_run_start) - 1]
    return np.flatnonzero(is_first), indices


@dataclass(frozen=True)
class Intervals:
    """`contig` indexes `contigs`; `start` and `end` are int64."""

    contigs: tuple[str, ...]
    contig: IndexArray
    start: IntArray
    end: IntArray

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, contig=self.contig[rows], start=self.start[rows], end=self.end[rows])

    @classmethod
    def from_columns(cls, chrom: Sequence[str] | StringArray, start: Any, end: Any) -> Self:
        contigs, contig = np.unique(np.asarray(chrom, str), return_inverse=True)
        return cls(
            tuple(contigs.tolist()), contig, np.asarray(start, np.int64), np.asarray(end, np.int64)
        )

    @classmethod
    def concatenate(cls, blocks: Sequence["Intervals"]) -> Self:
        index_by_name: dict[str, int] = {}
        contig = []
        for block in blocks:
            indices = [index_by_name.setdefault(name, len(index_by_name)) for name in block.contigs]
            contig.append(np.array(indices, np.int32)[block.contig])
        start = np.concatenate([block.start for block in blocks])
        end = np.concatenate([block.end for block in blocks])
        return cls(tuple(index_by_name), np.concatenate(contig), start, end)

    @property
    def chrom(self) -> StringArray:
        """Each interval's contig name, as the input spelled it."""
        return np.array(self.contigs, object)[self.contig]

    @property
    def midpoint(self) -> IntArray:
        return (self.start + self.end) // 2

    def get_used_contigs(self) -> list[str]:
        """Return the contigs that have at least one interval."""
        return [self.contigs[index] for index in np.flatnonzero(np.bincount(self.contig))]

    def compute_extents(self) -> dict[str, int]:
        """Return the maximum end coordinate on each used contig."""
        ends = np.zeros(len(self.contigs), np.int64)
        np.maximum.at(ends, self.contig, self.end)
        return {name: end for name, end in zip(self.contigs, ends.tolist()) if end}

    def get_chromosomes(self) -> set[str]:
        """Return the normalized names of the used contigs."""
        return set(map(normalize_contig_name, self.get_used_contigs()))

    def is_on_chromosomes(self, chromosomes: Iterable[str]) -> BoolArray:
        """Test each interval's contig for membership, comparing normalized names."""
        selected = set(map(normalize_contig_name, chromosomes))
        is_selected = [normalize_contig_name(name) in selected for name in self.contigs]
        return np.array(is_selected, bool)[self.contig]

    def to_windows(self, length: int) -> Self:
        """Return windows centered on the midpoints. Their starts may be negative."""
        start = self.midpoint - length // 2
        return replace(self, start=start, end=start + length)

    def widen(self, margin: int) -> Self:
        return replace(self, start=self.start - margin, end=self.end + margin)

    def compute_hashes(self) -> IntArray:
        """Return a uint64 per interval that is equal for equal intervals, in any table."""
        contig_hashes = [
            xxhash.xxh3_64_intdigest(normalize_contig_name(name).encode()) for name in self.contigs
        ]
        hashes: IntArray = np.array(contig_hashes, np.uint64)[self.contig]
        hashes = hash_integers(hashes + self.start.astype(np.uint64))
        return hash_integers(hashes + self.end.astype(np.uint64))


@dataclass(frozen=True)
class Peaks:
    intervals: Intervals
    signal: FloatArray  # float64
    summit: IntArray  # a contig position; the midpoint if the file has no summits
    name: StringArray | None = None
    has_signal: bool = True  # if false, every signal is 1

    def __getitem__(self, rows: IndexArray | BoolArray) -> "Peaks":
        name = None if self.name is None else self.name[rows]
        return Peaks(
            self.intervals[rows], self.signal[rows], self.summit[rows], name, self.has_signal
        )

    @classmethod
    def concatenate(cls, blocks: list["Peaks"]) -> "Peaks":
        names = [block.name for block in blocks if block.name is not None]
        return cls(
            Intervals.concatenate([block.intervals for block in blocks]),
            np.concatenate([block.signal for block in blocks]),
            np.concatenate([block.summit for block in blocks]),
            np.concatenate(names) if len(names) == len(blocks) else None,
            any(block.has_signal for block in blocks),
        )


@dataclass(frozen=True)
class MotifSites:
    intervals: Intervals
    strand: IntArray  # 1 or -1
    score: FloatArray  # higher for a better match; only the ranking is used


class GlobalCoordinates:
    """Maps contigs to disjoint ranges of one int64 axis, in order of first use."""

    def __init__(self) -> None:
        self._contig_numbers: dict[str, int] = {}

    def get_offsets(self, intervals: Intervals) -> IntArray:
        """Return the global coordinate of the start of each interval's contig."""
        numbers = [
            self._contig_numbers.setdefault(name, len(self._contig_numbers) + 1)
            for name in map(normalize_contig_name, intervals.contigs)
        ]
        return (np.array(numbers, np.int64) << CONTIG_BITS)[intervals.contig]

    def get_spans(self, intervals: Intervals) -> Spans:
        offsets = self.get_offsets(intervals)
        return offsets + intervals.start, offsets + intervals.end

    def get_midpoints(self, intervals: Intervals) -> IntArray:
        return self.get_offsets(intervals) + intervals.midpoint


def has_overlap(query: Spans, targets: Spans) -> BoolArray:
    """Test whether each query shares a base with any target."""
    order = np.argsort(targets[0])
    max_ends = np.concatenate([[np.iinfo(np.int64).min], np.maximum.accumulate(targets[1][order])])
    return max_ends[np.searchsorted(targets[0][order], query[1])] > query[0]


def cluster_overlaps(start: IntArray, end: IntArray) -> IndexArray:
    """Label the connected components of overlapping intervals, in order of position."""
    order = np.argsort(start)
    is_cluster_start = start[order][1:] >= np.maximum.accumulate(end[order])[:-1]
    labels = np.zeros(len(start), np.int64)
    labels[order[1:]] = np.cumsum(is_cluster_start)
    return labels


def iter_range_indices(
    low: IndexArray, high: IndexArray, batch_size: int = 250_000
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield every (i, j) with low[i] <= j < high[i], in order, about `batch_size` at a time."""
    counts = np.maximum(high - low, 0)
    ends = np.cumsum(counts)
    first_row = 0
    while first_row < len(counts):
        offset = ends[first_row] - counts[first_row]
        stop_row = max(int(np.searchsorted(ends, offset + batch_size, "right")), first_row + 1)
        rows = np.repeat(np.arange(first_row, stop_row), counts[first_row:stop_row])
        if len(rows):
            flat_indices = np.arange(offset, offset + len(rows))
            yield rows, flat_indices - ends[rows] + counts[rows] + low[rows]
        first_row = stop_row


def iter_overlaps(left: Spans, right: Spans) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield every (i, j) where left[i] and right[j] share a base, in batches.

    Of two overlapping intervals one starts inside the other, so no other pair is visited.
    """
    left_order = np.argsort(left[0])
    right_order = np.argsort(right[0])
    left_start = left[0][left_order]
    right_start = right[0][right_order]
    for i, j in iter_range_indices(
        np.searchsorted(right_start, left_start), np.searchsorted(right_start, left[1][left_order])
    ):
        yield left_order[i], right_order[j]
    for j, i in iter_range_indices(
        np.searchsorted(left_start, right_start, "right"),
        np.searchsorted(left_start, right[1][right_order]),
    ):
        yield left_order[i], right_order[j]


def concatenate_index_pairs(
    batches: Iterable[tuple[IndexArray, IndexArray]],
) -> tuple[IndexArray, IndexArray]:
    """Concatenate the batches of `iter_range_indices` or `iter_overlaps`. There may be none."""
    first, second = np.concatenate([np.empty((2, 0), np.int64), *batches], axis=1)
    return first, second


def find_overlaps(left: Intervals, right: Intervals) -> tuple[IndexArray, IndexArray]:
    """Return the indices into `left` and `right` of every pair that shares a base, unsorted."""
    get_spans = GlobalCoordinates().get_spans
    return concatenate_index_pairs(iter_overlaps(get_spans(left), get_spans(right)))
