"""Tracks: one assay's signal along the genome, independent of the file format."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.intervals import GlobalCoordinates, Intervals, Peaks
from epitool.runtime import parallel

# A track is genome-wide but sparse if it has peaks on this many chromosomes, and a quarter of
# those have so few peaks that another chromosome could have none by chance.
_SPARSE_MIN_CHROMOSOMES = 12
_SPARSE_MAX_PEAKS = 5
# A chromosome with this many times fewer peaks than another has only outliers, as liftOver leaves.
_OUTLIER_RATIO = 1000
_REGION_BATCH_SIZE = 30_000  # fits in the CPU cache


class ArrayCache(Protocol):
    def __call__(
        self, key: str, files: Sequence[Path], compute: Callable[[], dict[str, Array]], /
    ) -> dict[str, Array]:
        """Return the result of `compute`, cached by `key` and the content of `files`."""


def compute_uncached(
    key: str, files: Sequence[Path], compute: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """Implement ArrayCache for callers that have no store."""
    return compute()


class Track(Protocol):
    @property
    def has_read_counts(self) -> bool:
        """Whether `sum_signal` counts reads or fragments."""

    @property
    def contigs(self) -> Sequence[str]:
        """The contigs that have signal, as the file spells them."""

    @property
    def peaks(self) -> Peaks | None:
        """None for a track of only coverage or reads."""

    def is_measured(self, regions: Intervals) -> BoolArray:
        """Test whether each region's chromosome has data. Elsewhere signal is missing, not 0."""

    def sum_signal(self, regions: Intervals) -> FloatArray:
        """Return the signal in each region, not divided by its length."""


def _is_required_chromosome(chromosome: str) -> bool:
    """Test for an autosome or X. The cells may have no Y, and many pipelines omit it."""
    return chromosome.isdecimal() or chromosome == "X"


def _count_below(sorted_values: IntArray, queries: IntArray) -> IndexArray:
    """Compute np.searchsorted within the range of the queries, which tend to be clustered."""
    start, stop = np.searchsorted(sorted_values, [queries.min(), queries.max()])
    return start + np.searchsorted(sorted_values[start:stop], queries)


class PeakTrack:
    """Every peak that overlaps a region counts in full, however short the overlap."""

    has_read_counts = False

    def __init__(self, peaks: Peaks) -> None:
        self.peaks = peaks
        self.contigs: Sequence[str] = peaks.intervals.get_used_contigs()
        self._coordinates = GlobalCoordinates()
        self._peak_counts: Counter[str] = Counter()
        for name, count in zip(peaks.intervals.contigs, np.bincount(peaks.intervals.contig)):
            if count:
                self._peak_counts[normalize_contig_name(name)] += int(count)
        counts = [
            count for name, count in self._peak_counts.items() if _is_required_chromosome(name)
        ]
        self._max_peak_count = max(counts, default=0)
        self._is_sparse = bool(
            len(counts) >= _SPARSE_MIN_CHROMOSOMES
            and np.quantile(counts, 0.25) <= _SPARSE_MAX_PEAKS
            and self._max_peak_count < _OUTLIER_RATIO
        )

    def _is_chromosome_measured(self, chromosome: str) -> bool:
        if not _is_required_chromosome(chromosome):
            return chromosome in self._peak_counts
        peak_count = self._peak_counts[chromosome]
        return self._is_sparse or peak_count * _OUTLIER_RATIO > self._max_peak_count

    def is_measured(self, regions: Intervals) -> BoolArray:
        chromosomes = map(normalize_contig_name, regions.contigs)
        return np.array(list(map(self._is_chromosome_measured, chromosomes)), bool)[regions.contig]

    @cached_property
    def _prefix_sums(self) -> list[tuple[IntArray, FloatArray]]:
        """The sorted starts with the signal before each, and the same for the ends."""
        sums = []
        for edges in self._coordinates.get_spans(self.peaks.intervals):
            order = np.argsort(edges)
            sums.append((edges[order], np.concatenate([[0], np.cumsum(self.peaks.signal[order])])))
        return sums

    def sum_signal(self, regions: Intervals) -> FloatArray:
        (peak_starts, start_sums), (peak_ends, end_sums) = self._prefix_sums
        totals = np.zeros(len(regions))
        for rows in parallel.split_range(len(regions), _REGION_BATCH_SIZE):
            start, end = self._coordinates.get_spans(regions[rows])
            started_count = _count_below(peak_starts, end)
            ended_count = _count_below(peak_ends, start + 1)
            signal = start_sums[started_count] - end_sums[ended_count]
            totals[rows] = np.where(started_count > ended_count, signal, 0)
        return totals


class SummedTrack:
    """The sum of several files of one assay: replicates, or one file per chromosome."""

    peaks = None

    def __init__(self, tracks: Sequence[Track]) -> None:
        self._tracks = tracks
        self.has_read_counts = all(track.has_read_counts for track in tracks)
        self.contigs: Sequence[str] = sorted({name for track in tracks for name in track.contigs})

    def is_measured(self, regions: Intervals) -> BoolArray:
        return regions.is_on_chromosomes(self.contigs)

    def sum_signal(self, regions: Intervals) -> FloatArray:
        return np.sum([track.sum_signal(regions) for track in self._tracks], axis=0)


def _split_between_summits(peaks: Peaks) -> Intervals:
    """Return the peaks' intervals, splitting one that has several summits halfway between them."""
    hashes = peaks.intervals.compute_hashes()
    order = np.lexsort((peaks.summit, hashes))
    left = order[:-1]
    right = order[1:]
    is_split = (hashes[left] == hashes[right]) & (peaks.summit[left] != peaks.summit[right])
    left = left[is_split]
    right = right[is_split]
    start = peaks.intervals.start.copy()
    end = peaks.intervals.end.copy()
    end[left] = start[right] = (peaks.summit[left] + peaks.summit[right] + 1) // 2
    return replace(peaks.intervals, start=start, end=end)


class QuantifiedPeakTrack:
    """Peaks together with reads or coverage, which give every sum and each peak's signal.

    Peaks on chromosomes without reads or coverage are dropped.
    """

    def __init__(self, peaks: Peaks, signal: Track) -> None:
        self._signal_track = signal
        self.has_read_counts = signal.has_read_counts
        peaks = peaks[signal.is_measured(peaks.intervals)]
        peak_signal = signal.sum_signal(_split_between_summits(peaks))
        self.peaks = replace(peaks, signal=peak_signal, has_signal=True)
        self._peak_track = PeakTrack(self.peaks)
        self.contigs = self._peak_track.contigs

    def is_measured(self, regions: Intervals) -> BoolArray:
        return self._peak_track.is_measured(regions) & self._signal_track.is_measured(regions)

    def sum_signal(self, regions: Intervals) -> FloatArray:
        return self._signal_track.sum_signal(regions)
