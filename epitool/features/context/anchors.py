"""The inputs of the context measures: directed anchors, and ranked peaks and motif sites.

An anchor is an element with the direction of its partner. Offsets are positive towards the partner
("ahead") and negative away from it ("behind"), so a mirrored genome gives the same features. Many
pairs share an anchor, so its measures are computed once.

Positions are global coordinates. Every sum and rank is per chromosome, so a chromosome's features
do not depend on which other chromosomes are present.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Protocol, Self

import numpy as np

from epitool.errors import UserError
from epitool.features.range_queries import IndexRanges, WeightedPoints, compute_quantile_ranks
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, MotifSites, Spans
from epitool.sample.sample import Sample

KB = 1000
_MB = 1_000_000
ANCHOR_RADIUS = 10 * KB  # points within this distance of an element's midpoint belong to its anchor
_MAX_GAP = _MB  # a longer gap between points, such as a centromere, counts as unmeasured
_SITE_DECAY_PER_MB = 10  # a site's strength falls e-fold with this many better sites per megabase


def is_on_covered_chromosome(queries: IntArray, positions: IntArray) -> BoolArray:
    """Test if each query's chromosome contains any of the sorted `positions`."""
    chromosomes = queries >> CONTIG_BITS
    first = np.searchsorted(positions, chromosomes << CONTIG_BITS)
    return first < np.searchsorted(positions, (chromosomes + 1) << CONTIG_BITS)


class ChromosomeGroups:
    """Sorted positions, grouped by chromosome. Every method returns a value per position."""

    def __init__(self, positions: IntArray) -> None:
        self._positions = positions
        self._group_starts = np.flatnonzero(np.diff(positions >> CONTIG_BITS, prepend=-1))
        self._group_sizes = np.diff(self._group_starts, append=len(positions))

    def sum_values(self, values: Array) -> Array:
        return np.repeat(np.add.reduceat(values, self._group_starts), self._group_sizes)

    def rank_values(self, values: FloatArray) -> FloatArray:
        ranks = np.empty(len(values))
        for first, last in pairwise([*self._group_starts, len(values)]):
            ranks[first:last] = compute_quantile_ranks(values[first:last])
        return ranks

    def compute_covered_megabases(self) -> FloatArray:
        gaps = np.diff(self._positions, prepend=0)
        return self.sum_values(np.minimum(gaps, _MAX_GAP)) / _MB


@dataclass(frozen=True)
class RankedPeaks:
    """Peaks sorted by summit."""

    summit: IntArray
    start: IntArray
    end: IntArray
    rank: FloatArray  # of the signal on its chromosome, in (0, 1]

    @classmethod
    def from_sample(cls, sample: Sample, track: str, coordinates: GlobalCoordinates) -> Self:
        """Rank the peaks of `track`, a name or a role. An absent track gives no peaks."""
        name = sample.find_track_name(track)
        if name is None:
            empty = np.empty(0, np.int64)
            return cls(empty, empty, empty, np.empty(0))
        peaks = sample.tracks[name].peaks
        if peaks is None:
            raise UserError(
                f"Track {name!r} has only coverage or reads, but the context features require "
                "called peaks. Add its peak file to `tracks`, or remove the track.",
                code="missing_peaks",
            )
        summits = coordinates.get_offsets(peaks.intervals) + peaks.summit
        order = np.argsort(summits, kind="stable")
        start, end = coordinates.get_spans(peaks.intervals[order])
        ranks = ChromosomeGroups(summits[order]).rank_values(peaks.signal[order])
        return cls(summits[order], start, end, ranks)


@dataclass(frozen=True)
class RankedSites:
    """Motif sites sorted by position."""

    position: IntArray
    strand: IntArray
    strength: FloatArray  # 1 for a chromosome's best match, and near 0 for common ones

    @classmethod
    def from_sites(cls, sites: MotifSites | None, coordinates: GlobalCoordinates) -> Self:
        """Rank `sites`. Only better sites affect a strength, so the list's cutoff barely does."""
        if sites is None:
            return cls(np.empty(0, np.int64), np.empty(0, np.int8), np.empty(0))
        positions = coordinates.get_midpoints(sites.intervals)
        order = np.argsort(positions, kind="stable")
        groups = ChromosomeGroups(positions[order])
        site_counts = groups.sum_values(np.ones(len(positions)))
        better_counts = (1 - groups.rank_values(sites.score[order])) * site_counts
        strength = np.exp(-better_counts / groups.compute_covered_megabases() / _SITE_DECAY_PER_MB)
        return cls(positions[order], sites.strand[order], strength)


@dataclass(frozen=True)
class StrongestPoint:
    """Per anchor, the point with the largest weight after attenuation by its gap to the element."""

    attenuated_weight: FloatArray  # 0 if there is none
    weight: FloatArray
    position: IntArray  # the element's midpoint if there is none
    offset: FloatArray  # bases ahead of the element's edge; 0 inside it, and NaN if there is none


@dataclass(frozen=True)
class Anchors:
    start: IntArray
    end: IntArray
    midpoint: IntArray
    direction: IntArray  # 1 if the partner is to the right, and -1 if it is to the left

    def get_spans(self, from_offset: int, to_offset: int, origin: IntArray | None = None) -> Spans:
        """Return the spans between two offsets from `origin`, by default the midpoint."""
        origin = self.midpoint if origin is None else origin
        edges = origin + self.direction * from_offset, origin + self.direction * to_offset
        return np.minimum(*edges), np.maximum(*edges)

    def find_ranges(
        self,
        points: WeightedPoints,
        from_offset: int,
        to_offset: int,
        origin: IntArray | None = None,
    ) -> IndexRanges:
        """Find the points between two offsets, both inclusive."""
        start, end = self.get_spans(from_offset, to_offset, origin)
        return points.find_ranges(start, end + 1)

    def sum_between(self, points: WeightedPoints, from_offset: int, to_offset: int) -> FloatArray:
        return points.sum_ranges(self.find_ranges(points, from_offset, to_offset))

    def sum_nearby(self, points: WeightedPoints, radius: int) -> FloatArray:
        return points.sum_nearby(self.start, self.end, radius)

    def find_strongest(self, points: WeightedPoints, scale: int) -> StrongestPoint:
        attenuated_weight, indices = points.find_strongest(self.start, self.end, scale)
        has_point = indices >= 0
        position = np.where(has_point, points.position[indices], self.midpoint)
        offset = self.direction * (position - np.clip(position, self.start, self.end))
        return StrongestPoint(
            attenuated_weight,
            points.weight[indices] * has_point,
            position,
            np.where(has_point, offset, np.nan),
        )

    def mirror_leftward(self) -> "Anchors":
        """Negate the positions of leftward anchors, so that every direction is 1."""
        start = np.where(self.direction > 0, self.start, -self.end)
        end = np.where(self.direction > 0, self.end, -self.start)
        return Anchors(start, end, self.direction * self.midpoint, np.ones_like(self.direction))


@dataclass(frozen=True)
class AnchorPairs:
    anchors: Anchors  # distinct
    indices: IndexArray  # (2, pairs) into `anchors`: the enhancers, then the promoters
    distance: FloatArray  # between midpoints; NaN for interchromosomal pairs

    @classmethod
    def from_elements(cls, start: IntArray, end: IntArray, element_indices: IndexArray) -> Self:
        """Build anchors from `element_indices`, (2, pairs) into `start` and `end`."""
        midpoints = (start[element_indices] + end[element_indices]) // 2
        is_intrachromosomal = midpoints[0] >> CONTIG_BITS == midpoints[1] >> CONTIG_BITS
        is_leftward = is_intrachromosomal & (midpoints > midpoints[::-1])
        keys, indices = np.unique((2 * element_indices + is_leftward).ravel(), return_inverse=True)
        start = start[keys // 2]
        end = end[keys // 2]
        anchors = Anchors(start, end, (start + end) // 2, np.where(keys % 2, -1, 1))
        distance = np.where(is_intrachromosomal, abs(midpoints[0] - midpoints[1]), np.nan)
        return cls(anchors, indices.reshape(2, -1), distance)

    def find_window_ranges(
        self, points: WeightedPoints, margin: int = ANCHOR_RADIUS, origin: IntArray | None = None
    ) -> IndexRanges:
        """Find the points between each pair's origins (its midpoints), over `margin` from both."""
        origin = self.anchors.midpoint if origin is None else origin
        first = points.count_before(origin + margin + 1)[self.indices].min(axis=0)
        last = points.count_before(origin - margin)[self.indices].max(axis=0)
        return first, np.where(np.isnan(self.distance), first, np.maximum(last, first))


@dataclass(frozen=True)
class Measures:
    """One source's values for each region, by the name of the measure."""

    anchor: dict[str, Array] = field(default_factory=dict)  # a value per distinct anchor
    window: dict[str, Array] = field(default_factory=dict)  # a value per pair
    pair: dict[str, Array] = field(default_factory=dict)
    is_covered: BoolArray | None = None  # whether each anchor's chromosome is measured; None if all


class MeasureSource(Protocol):
    def __call__(self, pairs: AnchorPairs) -> Measures: ...
