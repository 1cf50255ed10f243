"""The context measures of distance, of element length, and of one track's peaks."""

import numpy as np

from epitool.features.context.anchors import (
    ANCHOR_RADIUS,
    KB,
    AnchorPairs,
    Anchors,
    ChromosomeGroups,
    Measures,
    RankedPeaks,
    is_on_covered_chromosome,
)
from epitool.features.range_queries import WeightedCoverage, WeightedPoints
from epitool.genome import FloatArray

_FIRST_BAND_CENTER = 10 * KB
_BAND_COUNT = 16
_BANDS_PER_DOUBLING = 2
# A shorter length reflects the peak caller, and not how much of a loop anchor it can overlap.
_MIN_LENGTH = KB

_WEIGHT_PER_MB = 7  # the sum of a track's weights, regardless of the peak count
_RADII_KB = (1, 7, 20, 400)
_MARGINS_KB = (3, 10)
_OFFSET_RANGES_KB = ((0, 8), (8, 50))
_BREADTH_MARGIN = 8 * KB
_COUNT_RADIUS = 10 * KB
_AHEAD_OFFSETS = (5 * KB, 50 * KB)
_BEHIND_OFFSETS = (-5 * KB, -100 * KB)
_ATTENUATION_SCALE = 5 * KB
_FLANK_LENGTH = 200 * KB
# The minimum of these over the two anchors is a feature too.
_COMBINED_MEASURES = ("within 7 kb", "coverage within 10 kb", "breadth", "best")


def compute_distance_measures(pairs: AnchorPairs) -> Measures:
    """Encode distance as itself and as bands, because loop frequency is not monotone in it."""
    doublings = np.log2((pairs.distance + 1) / _FIRST_BAND_CENTER)
    band_position = np.clip(_BANDS_PER_DOUBLING * doublings, 0, _BAND_COUNT - 1).astype(np.float32)
    measures = {"": pairs.distance}
    for band in range(_BAND_COUNT):
        center = _FIRST_BAND_CENTER * 2 ** (band / _BANDS_PER_DOUBLING)
        measures[f"near {center / KB:.0f} kb"] = np.maximum(1 - abs(band_position - band), 0)
    return Measures(window=measures)


def compute_length_measures(pairs: AnchorPairs) -> Measures:
    return Measures(anchor={"": np.maximum(pairs.anchors.end - pairs.anchors.start, _MIN_LENGTH)})


class TrackMeasures:
    """Measures of peaks as summits and as coverage, each weighted by rank and uniformly."""

    def __init__(self, peaks: RankedPeaks) -> None:
        groups = ChromosomeGroups(peaks.summit)
        total_weight = _WEIGHT_PER_MB * groups.compute_covered_megabases()
        lengths_kb = np.maximum(peaks.end - peaks.start, 1) / KB

        def build_summits(weights: FloatArray) -> WeightedPoints:
            return WeightedPoints(peaks.summit, weights * total_weight / groups.sum_values(weights))

        def build_coverage(weights: FloatArray) -> WeightedCoverage:
            heights = weights * total_weight / groups.sum_values(weights * lengths_kb)
            return WeightedCoverage(peaks.start, peaks.end, heights)

        rank_weights = peaks.rank**2
        uniform_weights = np.ones(len(peaks.rank))
        self._summits = build_summits(rank_weights)
        self._uniform_summits = build_summits(uniform_weights)
        self._coverage = build_coverage(rank_weights)
        self._uniform_coverage = build_coverage(uniform_weights)

    def _measure_anchors(self, anchors: Anchors) -> dict[str, FloatArray]:
        summits = self._summits
        measures = {f"within {kb} kb": anchors.sum_nearby(summits, kb * KB) for kb in _RADII_KB}
        measures["ahead"] = anchors.sum_between(summits, *_AHEAD_OFFSETS)
        measures["behind"] = anchors.sum_between(summits, *_BEHIND_OFFSETS)
        strongest = anchors.find_strongest(summits, _ATTENUATION_SCALE)
        measures["best"] = strongest.attenuated_weight
        measures["offset of best"] = strongest.offset
        measures["count"] = anchors.sum_nearby(self._uniform_summits, _COUNT_RADIUS)

        integrate = self._coverage.integrate
        lengths = np.maximum(anchors.end - anchors.start, 1)
        measures["cover of the element"] = integrate(anchors.start, anchors.end) / lengths
        for kb in _MARGINS_KB:
            spans = anchors.start - kb * KB, anchors.end + kb * KB
            measures[f"coverage within {kb} kb"] = integrate(*spans)
        for near_kb, far_kb in _OFFSET_RANGES_KB:
            for side, step in (("ahead", KB), ("behind", -KB)):
                spans = anchors.get_spans(near_kb * step, far_kb * step)
                measures[f"coverage to {far_kb} kb {side}"] = integrate(*spans)
        spans = anchors.start - _BREADTH_MARGIN, anchors.end + _BREADTH_MARGIN
        measures["breadth"] = self._uniform_coverage.integrate(*spans)
        return measures

    def __call__(self, pairs: AnchorPairs) -> Measures:
        summits = self._summits
        anchor_measures = self._measure_anchors(pairs.anchors)
        total = summits.sum_ranges(pairs.find_window_ranges(summits))
        window_measures = {"total": total, "density": total / (pairs.distance + 1)}
        flank_sums = pairs.anchors.sum_between(summits, -ANCHOR_RADIUS, -_FLANK_LENGTH)
        flank_total = flank_sums[pairs.indices].sum(axis=0)
        density_ratio = (total + 1) / (flank_total + 1) * _FLANK_LENGTH / (pairs.distance + 1)
        pair_measures = {"contrast": np.log(density_ratio)}
        for name in _COMBINED_MEASURES:
            pair_measures[f"{name}, minimum"] = anchor_measures[name][pairs.indices].min(axis=0)
        is_covered = is_on_covered_chromosome(pairs.anchors.midpoint, summits.position)
        return Measures(anchor_measures, window_measures, pair_measures, is_covered)
