"""A test of whether two files' strongest positions colocalize, are offset, or are unrelated.

Files of one assembly overlap more often than their shifted copies do. Files of two assemblies of
one species overlap too, but only after a shift by an offset that is constant over megabases.
"""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from epitool.genome import FloatArray, IntArray
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.intervals import Intervals, hash_integers
from epitool.sample.tracks import Track

# Two assemblies of one species mostly differ by a single offset over this many bases.
_WINDOW_LENGTH = 2**22
_WINDOW_COUNT = 16  # that are compared
_MIN_WINDOW_POSITIONS = 5  # of each file, for a window to be compared
_MAX_WINDOW_POSITIONS = 300
_THINNING_LENGTH = 4096  # only the strongest position in this many bases is used
_BIN_LENGTH = 512  # bases over which reads and coverage are summed
_MIN_PILEUP_RATIO = 5  # of a bin's signal to the mean

# Two positions overlap if they are within a tolerance, which is in this range of bases.
_MIN_TOLERANCE = 150
_MAX_TOLERANCE = 1000
_MAX_CHANCE_FRACTION = 0.1  # of overlaps by chance, which limits the number of target positions
_WINDOWS_PER_GROUP = 8
_MIN_GROUP_TOLERANCE = 600  # an offset drifts over a group of windows
# Files that share more windows than one chromosome has are identified by their extents.
_WINDOWS_PER_CHROMOSOME = 64
_MAX_BIOLOGICAL_OFFSET = 2500  # bases, such as from a start site to the first nucleosome
_MAX_SIMILAR_OFFSETS = 12  # more nearly optimal offsets indicate evenly spaced elements
# The shifts are irregular so that they do not match the period of evenly spaced elements.
_CONTROL_SHIFTS = np.array([7_919, 11_003, 15_331, 19_477, 24_229, 29_683, 35_671, 43_261])

# Thresholds on the log-likelihood ratio (LLR), in nats.
_MIN_ALIGNED_LLR = 5
_SKIP_SEARCH_LLR = 15
_SEARCH_NULL_LLR = 12  # the best of about 50,000 offsets can reach this by chance
_MIN_DISPLACED_LLR = 15  # 2 of 50,000 windows of matching public files reached this
_MIN_TOTAL_DISPLACED_LLR = 7  # summed over the displaced windows, in excess of _SEARCH_NULL_LLR


class Window(NamedTuple):
    chromosome: str  # normalized
    start: int

    def __str__(self) -> str:
        prefix = "chr" if len(self.chromosome) <= 2 else ""
        return f"{prefix}{self.chromosome}:{(self.start + _WINDOW_LENGTH // 2) // 10**6} Mb"


class ReferencePositions:
    """The strongest positions of a file of peaks, sites or elements, by window."""

    def __init__(
        self,
        intervals: Intervals,
        position: IntArray | None = None,
        strength: FloatArray | None = None,
    ) -> None:
        """By default, `position` is the midpoint and all strengths are equal."""
        self._position = intervals.midpoint if position is None else position
        self._strength = np.zeros(len(intervals)) if strength is None else strength
        self._has_strengths = len(intervals) > 0 and np.ptp(self._strength) > 0
        self._width = intervals.end - intervals.start
        # The distance in bases by which a position may miss the feature that it represents.
        self.uncertainty = int(np.median(self._width)) // 2 if len(intervals) else 0
        normalized = np.array([normalize_contig_name(name) for name in intervals.contigs], str)
        names, chromosome = np.unique(normalized, return_inverse=True)
        window_keys = (chromosome[intervals.contig] << 32) + self._position // _WINDOW_LENGTH
        self._order = np.argsort(window_keys)
        unique_keys, counts = np.unique(window_keys, return_counts=True)
        starts = (unique_keys & 0xFFFFFFFF) * _WINDOW_LENGTH
        windows = list(map(Window, names[unique_keys >> 32].tolist(), starts.tolist()))
        self.counts: Mapping[Window, int] = dict(zip(windows, counts.tolist()))
        self._stops = dict(zip(windows, np.cumsum(counts).tolist()))  # of its rows in `_order`
        self._positions_by_window: dict[Window, IntArray] = {}

    def _rank_positions(self, window: Window) -> IntArray:
        """Order a window's positions by strength, then width, independent of the row order."""
        stop = self._stops.get(window, 0)
        rows = self._order[stop - self.counts.get(window, 0) : stop]
        position = self._position[rows]
        sort_keys = hash_integers(position), -self._width[rows], -self._strength[rows]
        return position[np.lexsort(sort_keys)]

    def get_positions(self, window: Window) -> IntArray:
        """Return a window's strongest positions, sorted by coordinate."""
        if window not in self._positions_by_window:
            ranked = self._rank_positions(window)
            thinned = np.sort(np.unique(ranked // _THINNING_LENGTH, return_index=True)[1])
            self._positions_by_window[window] = np.sort(ranked[thinned[:_MAX_WINDOW_POSITIONS]])
        return self._positions_by_window[window]

    def get_flanked_positions(self, group: Sequence[Window], max_count: int) -> IntArray:
        """Return the positions in adjacent windows and in one more on each side.

        `max_count` is the limit per window for a file without strengths.
        """
        first_start = group[0].start - _WINDOW_LENGTH
        starts = range(first_start, group[-1].start + 2 * _WINDOW_LENGTH, _WINDOW_LENGTH)
        windows = [Window(group[0].chromosome, start) for start in starts]
        if self._has_strengths:
            return np.concatenate([self.get_positions(window) for window in windows])
        # Without a ranking, any dropped position may be the matching one, so the limit is higher.
        return np.concatenate(
            [np.unique(self._rank_positions(window)[:max_count]) for window in windows]
        )


def find_pileups(track: Track, windows: Sequence[Window]) -> ReferencePositions:
    """Find the bins of these windows with enriched reads or coverage. Flat signal has none."""
    window_starts = np.array([window.start for window in windows], np.int64)
    chromosomes = [window.chromosome for window in windows]
    origins = Intervals.from_columns(chromosomes, window_starts, window_starts)
    starts = window_starts[:, None] + np.arange(0, _WINDOW_LENGTH, _BIN_LENGTH)
    contig = np.repeat(origins.contig, starts.shape[1])
    bins = Intervals(origins.contigs, contig, starts.ravel(), starts.ravel() + _BIN_LENGTH)
    totals = track.sum_signal(bins).reshape(starts.shape)
    # The mean excludes empty bins, or else any two isolated reads would be a pileup.
    nonempty_counts = np.maximum(np.count_nonzero(totals, axis=1), 1)
    means = np.abs(totals).sum(1) / nonempty_counts
    is_pileup = (totals > _MIN_PILEUP_RATIO * means[:, None]).ravel()
    return ReferencePositions(bins[is_pileup], strength=totals.ravel()[is_pileup])


class WindowAlignment(NamedTuple):
    """The positions in a window overlap after a shift by `offset` bases."""

    window: Window
    offset: int
    log_likelihood_ratio: float


@dataclass(frozen=True)
class Colocalization:
    window_count: int
    aligned_count: int  # windows whose positions overlap without a shift
    displaced: tuple[WindowAlignment, ...]  # windows whose positions overlap only after a shift
    position_count: int  # the maximum possible `overlap_count`
    overlap_count: int
    expected_count: float  # the mean overlap count of shifted copies
    is_precise: bool  # false for broad domains or bins, whose midpoints are arbitrary

    @property
    def is_displaced(self) -> bool:
        """Allows for aligned windows, because some regions keep their coordinates in a liftover."""
        excess = sum(window.log_likelihood_ratio - _SEARCH_NULL_LLR for window in self.displaced)
        return excess > _MIN_TOTAL_DISPLACED_LLR and 3 * len(self.displaced) >= self.aligned_count

    @property
    def is_aligned(self) -> bool:
        return self.aligned_count > 0.6 * self.window_count and not self.displaced

    @property
    def _error_margin(self) -> float:
        return 3 * math.sqrt(self.expected_count + 1)

    @property
    def is_enriched(self) -> bool:
        exceeds_chance = self.overlap_count > self.expected_count + self._error_margin
        return exceeds_chance or 4 * self.aligned_count > self.window_count

    @property
    def is_depleted(self) -> bool:
        """Whether so few overlap that one file may have been selected to exclude the other."""
        return self.overlap_count <= self.expected_count / 3

    def excludes_overlap_fraction(self, fraction: float) -> bool:
        """Test for chance-level overlap among enough positions to detect an excess `fraction`."""
        has_power = 2 * self._error_margin < fraction * self.position_count
        return self.is_precise and not self.is_enriched and has_power


def _count_overlaps(queries: IntArray, targets: IntArray, tolerance: int) -> tuple[int, float]:
    """Return the number of queries near a sorted target, and its mean over shifted copies."""
    copies = queries + np.concatenate([[0], _CONTROL_SHIFTS, -_CONTROL_SHIFTS])[:, None]
    low = np.searchsorted(targets, copies - tolerance)
    high = np.searchsorted(targets, copies + tolerance, "right")
    counts = np.count_nonzero(high > low, axis=1)
    return int(counts[0]), float(counts[1:].mean())


def _compute_log_likelihood_ratio(count: int, expected_count: float, trial_count: int) -> float:
    """Return the LLR of a binomial count, or 0 if it does not exceed `expected_count`."""
    mean = expected_count + 1 / len(_CONTROL_SHIFTS)
    if count <= mean:
        return 0.0
    miss_count = trial_count - count
    miss_ratio = max(miss_count, 1) / (trial_count - mean)
    return count * math.log(count / mean) + miss_count * math.log(miss_ratio)


def _find_modal_offset(queries: IntArray, targets: IntArray, tolerance: int) -> int | None:
    """Return the most frequent offset from a query to a target, if it is a distinct mode."""
    lows, highs = np.searchsorted(targets, [queries - _WINDOW_LENGTH, queries + _WINDOW_LENGTH])
    offsets = np.concatenate(
        [targets[low:high] - query for query, low, high in zip(queries, lows, highs)]
    )
    histogram = np.bincount((offsets + _WINDOW_LENGTH) // tolerance, minlength=2)
    smoothed = histogram[:-1] + histogram[1:]
    mode = int(smoothed.argmax())
    if np.count_nonzero(smoothed > 0.8 * smoothed[mode]) > _MAX_SIMILAR_OFFSETS:
        return None
    modal_offsets = offsets[abs(offsets - ((mode + 1) * tolerance - _WINDOW_LENGTH)) <= tolerance]
    return int(np.median(modal_offsets)) if len(modal_offsets) else None


def select_densest_windows(counts: dict[Window, int]) -> list[Window]:
    """Select the windows with the most positions, breaking ties by a hash."""

    def get_sort_key(window: Window) -> tuple[int, int]:
        checksum = zlib.crc32(window.chromosome.encode(), window.start // _WINDOW_LENGTH)
        return -min(counts[window], _MAX_WINDOW_POSITIONS), checksum

    eligible = [window for window, count in counts.items() if count >= _MIN_WINDOW_POSITIONS]
    return sorted(eligible, key=get_sort_key)[:_WINDOW_COUNT]


class _WindowAligner:
    """Aligns two files by window, and accumulates the overlap counts of single windows."""

    def __init__(self, first: ReferencePositions, second: ReferencePositions) -> None:
        self._files = first, second
        self._uncertainty = max(first.uncertainty, second.uncertainty)
        self._position_count = 0
        self._overlap_count = 0
        self._expected_count = 0.0

    def _align_group(self, group: Sequence[Window], min_tolerance: int) -> WindowAlignment | None:
        """Find the offset at which the positions of adjacent windows overlap, if there is one."""
        tolerance = int(np.clip(self._uncertainty, min_tolerance, _MAX_TOLERANCE))
        # The sparser file gives the queries, because most of them should then have a match.
        sparse, dense = sorted(
            self._files, key=lambda file: sum(file.counts[window] for window in group)
        )
        queries = np.concatenate([sparse.get_positions(window) for window in group])
        max_targets = int(_MAX_CHANCE_FRACTION * _WINDOW_LENGTH / (2 * tolerance))
        targets = dense.get_flanked_positions(group, max(max_targets, _MAX_WINDOW_POSITIONS))
        count, expected_count = _count_overlaps(queries, targets, tolerance)
        if len(group) == 1:
            self._position_count += min(len(queries), len(dense.get_positions(group[0])))
            self._overlap_count += count
            self._expected_count += expected_count
        center = group[len(group) // 2]
        aligned_llr = _compute_log_likelihood_ratio(count, expected_count, len(queries))
        if aligned_llr <= _SKIP_SEARCH_LLR:
            offset = _find_modal_offset(queries, targets, tolerance)
            if offset is not None:
                shifted_counts = _count_overlaps(queries + offset, targets, tolerance)
                displaced_llr = _compute_log_likelihood_ratio(*shifted_counts, len(queries))
                if displaced_llr > _MIN_DISPLACED_LLR + aligned_llr:
                    return WindowAlignment(center, offset, displaced_llr)
        return WindowAlignment(center, 0, aligned_llr) if aligned_llr > _MIN_ALIGNED_LLR else None

    def align(self, groups: Sequence[Sequence[Window]], min_tolerance: int) -> Colocalization:
        matches = [match for group in groups if (match := self._align_group(group, min_tolerance))]
        displaced = tuple(match for match in matches if abs(match.offset) > _MAX_BIOLOGICAL_OFFSET)
        return Colocalization(
            window_count=len(groups),
            aligned_count=len(matches) - len(displaced),
            displaced=displaced,
            position_count=self._position_count,
            overlap_count=self._overlap_count,
            expected_count=self._expected_count,
            is_precise=self._uncertainty <= _MAX_TOLERANCE,
        )


def _group_windows(windows: Collection[Window]) -> list[list[Window]]:
    """Return groups of adjacent windows, each overlapping the next by half."""
    groups = []
    stride = _WINDOWS_PER_GROUP // 2
    for _, chromosome_windows in groupby(sorted(windows), lambda window: window.chromosome):
        adjacent = list(chromosome_windows)
        if len(adjacent) > 1:
            starts = range(0, max(len(adjacent) - stride, 1), stride)
            groups += [adjacent[start : start + _WINDOWS_PER_GROUP] for start in starts]
    return groups


def measure_colocalization(first: ReferencePositions, second: ReferencePositions) -> Colocalization:
    shared_windows = first.counts.keys() & second.counts.keys()
    windows = select_densest_windows(
        {window: min(first.counts[window], second.counts[window]) for window in shared_windows}
    )
    is_genome_wide = len(shared_windows) > _WINDOWS_PER_CHROMOSOME
    if is_genome_wide:  # The densest windows are then denser, so half as many suffice.
        windows = windows[: _WINDOW_COUNT // 2]
    aligner = _WindowAligner(first, second)
    by_window = aligner.align([[window] for window in windows], _MIN_TOLERANCE)
    if by_window.is_aligned or by_window.is_displaced or is_genome_wide:
        return by_window
    # Files that seldom overlap need longer ranges to show an offset.
    by_group = aligner.align(_group_windows(shared_windows), _MIN_GROUP_TOLERANCE)
    return by_group if by_group.is_displaced else by_window
