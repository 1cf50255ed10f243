"""Barriers to loop extrusion, and the context measures of those that could anchor a pair's loop.

Each chromosome takes its barriers from the best available evidence: CTCF and cohesin peaks, else
CTCF motifs in open chromatin, else the motifs alone. The evidence gives positions and strengths on
one scale, and the motifs give the orientations.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epitool.features.context.anchors import (
    ANCHOR_RADIUS,
    KB,
    AnchorPairs,
    Anchors,
    ChromosomeGroups,
    Measures,
    RankedPeaks,
    RankedSites,
    StrongestPoint,
    is_on_covered_chromosome,
)
from epitool.features.range_queries import WeightedPoints, find_nearest
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import GlobalCoordinates
from epitool.genome.pairs import ANCHOR_NAMES
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, Sample

TRACK_ROLES = (CTCF, COHESIN, ACCESSIBILITY)  # of the tracks that barriers are derived from
EVIDENCE_TYPES = ("CTCF peaks", "cohesin peaks", "open chromatin", "motifs")

_COHESIN_TRACK = "RAD21"  # or else any other track of its role
_MAX_SUMMIT_GAP = 250  # bases between the CTCF and cohesin summits of one barrier
_COHESIN_WEIGHT = 0.7  # in a barrier's rank, where CTCF is measured too
_TYPICAL_COHESIN_SHIFT = 15  # bases from the CTCF summit to the cohesin summit
_MAX_MOTIF_GAP = 100  # bases from a summit to its motif
_UNORIENTED_WEIGHT = 0.35  # in each direction, of a peak without a motif
_SHIFT_PRIOR_COUNT = 20  # pseudo-peaks in which the cohesin shift is uninformative

# These estimate the strength that peaks would give a motif. They follow GM12878 and HeLa-S3.
_UNMEASURED_FACTOR = 0.6  # times the motif's strength, without accessibility data
_CLOSED_FACTOR = 0.08  # times the motif's strength, outside accessibility peaks
_OPEN_INTERCEPT = 0.15  # inside a peak, the strength is linear in the peak's rank
_OPEN_SLOPE = 0.7
_MOTIF_INTERCEPT = 0.7  # and is multiplied by a factor that is linear in the motif's strength
_MOTIF_SLOPE = 0.5
_HALF_OPEN_GAP = 40  # bases outside a peak at which openness is 0.5
_CLUSTER_RADIUS = 1500
_CLUSTER_DISCOUNT = 0.3  # a cluster of peaks is open for reasons other than CTCF

# The measures that are named after one anchor, although they depend on both.
_COMPETITOR_SUM = "rivalling the {}"
_COMPETITOR_MAX = "best rivalling the {}"
_SHARE = "share of the {}"
_MARGIN = "margin of the {}"
_CHANCE = "chance of the {}"
ROLE_MEASURE_TEMPLATES = (_COMPETITOR_SUM, _COMPETITOR_MAX, _SHARE, _MARGIN, _CHANCE)
EVIDENCE_MEASURE_TEMPLATE = "from {}"

_FACING_RADII_KB = (3, 7, 13, 30)
_AVERTED_RADII_KB = (7, 30)
_AHEAD_KB = (50, 200)
_BEHIND_KB = 50
_ANCHOR_STRENGTH = "facing within 13 kb"  # the measure of the barriers that belong to an anchor
_ATTENUATION_SCALE = 6 * KB
_LOCAL_RADIUS = 50 * KB
_COMPETITION_RADII_KB = (100, 400)
_PARTNER_OFFSETS_KB = (40, 150)
_BEHIND_COMPETITOR_DISTANCE = 150 * KB
_BEHIND_COMPETITOR_WEIGHT = 0.5
_MAX_BOUNDARY_GAP = 40 * KB  # between two divergent barriers that form a boundary
_COMPETITOR_MARGIN = 8 * KB  # barriers closer to an anchor's strongest one do not compete with it
_BLOCKING_RATES = {"leaky": 0.15, "tight": 0.5}  # per unit of strength in the window
_PSEUDOCOUNT = 0.1  # keeps a weak barrier without competitors from getting a large share
# The minimum and the product of these over the two anchors are features too.
_COMBINED_MEASURES = (
    "facing within 7 kb",
    _ANCHOR_STRENGTH,
    "facing within 30 kb",
    "best",
    "best motif",
    "local share",
)


@dataclass(frozen=True)
class Barriers:
    """Barriers sorted by position."""

    position: IntArray
    strength: FloatArray  # from 0 to about 1
    rightward: FloatArray  # its weight as the anchor of a loop to its right, from 0 to 1
    leftward: FloatArray
    motif: FloatArray  # the strength of its motif, or 0 without one


@dataclass(frozen=True)
class _UnorientedBarriers:
    position: IntArray
    strength: FloatArray
    cohesin_shift: FloatArray  # the side of the cohesin summit, from -1 (left) to 1


def _find_nearest_or_missing(positions: IntArray, queries: IntArray) -> tuple[IndexArray, Array]:
    """Call `find_nearest`. Without `positions`, return index -1 and an infinite offset."""
    if not len(positions):
        return np.full(len(queries), -1), np.full(len(queries), np.inf)
    return find_nearest(positions, queries)


def _take_or_zero(values: Array, indices: IndexArray) -> Array:
    """Return `values[indices]`, with 0 for the index -1."""
    return np.append(values, 0)[indices]


def _find_ctcf_barriers(ctcf: RankedPeaks, cohesin: RankedPeaks) -> _UnorientedBarriers:
    indices, shift = _find_nearest_or_missing(cohesin.summit, ctcf.summit)
    has_cohesin = abs(shift) < _MAX_SUMMIT_GAP
    weight = _COHESIN_WEIGHT * is_on_covered_chromosome(ctcf.summit, cohesin.summit)
    rank = (1 - weight) * ctcf.rank + weight * _take_or_zero(cohesin.rank, indices) * has_cohesin
    cohesin_shift = np.tanh(shift / _TYPICAL_COHESIN_SHIFT) * has_cohesin
    return _UnorientedBarriers(ctcf.summit, rank**2, cohesin_shift)


def _find_cohesin_only_barriers(ctcf: RankedPeaks, cohesin: RankedPeaks) -> _UnorientedBarriers:
    _, offsets = _find_nearest_or_missing(ctcf.summit, cohesin.summit)
    lacks_ctcf = abs(offsets) >= _MAX_SUMMIT_GAP
    positions = cohesin.summit[lacks_ctcf]
    weight = np.where(is_on_covered_chromosome(positions, ctcf.summit), _COHESIN_WEIGHT, 1)
    strength = (weight * cohesin.rank[lacks_ctcf]) ** 2
    return _UnorientedBarriers(positions, strength, np.zeros(len(positions)))


def _find_motif_barriers(
    positions: IntArray, motif_strength: FloatArray, accessibility: RankedPeaks
) -> _UnorientedBarriers:
    indices, _ = _find_nearest_or_missing(accessibility.summit, positions)
    start = _take_or_zero(accessibility.start, indices)
    end = _take_or_zero(accessibility.end, indices)
    gap = np.maximum(np.maximum(start - positions, positions - end), 0)
    openness = 1 / (1 + (gap / _HALF_OPEN_GAP) ** 2)

    rank = _take_or_zero(accessibility.rank, indices)
    summits = WeightedPoints(accessibility.summit, accessibility.rank)
    cluster = summits.find_ranges(positions - _CLUSTER_RADIUS, positions + _CLUSTER_RADIUS + 1)
    neighbor_ranks = np.maximum(summits.sum_ranges(cluster) - rank, 0)
    open_strength = (_OPEN_INTERCEPT + _OPEN_SLOPE * rank) / (
        1 + _CLUSTER_DISCOUNT * neighbor_ranks
    )
    open_strength *= _MOTIF_INTERCEPT + _MOTIF_SLOPE * motif_strength

    strength = np.where(
        is_on_covered_chromosome(positions, accessibility.summit),
        openness * open_strength + (1 - openness) * _CLOSED_FACTOR * motif_strength,
        _UNMEASURED_FACTOR * motif_strength,
    )
    return _UnorientedBarriers(positions, strength, np.zeros(len(positions)))


def _orient_barriers(groups: list[_UnorientedBarriers], sites: RankedSites) -> Barriers:
    positions = np.concatenate([group.position for group in groups])
    order = np.argsort(positions, kind="stable")
    positions = positions[order]
    strength = np.concatenate([group.strength for group in groups])[order]
    shift = np.concatenate([group.cohesin_shift for group in groups])[order]

    site_indices, offsets = _find_nearest_or_missing(sites.position, positions)
    has_motif = abs(offsets) < _MAX_MOTIF_GAP
    strand = _take_or_zero(sites.strand, site_indices) * has_motif
    # Cohesin stalls on the side that the motif points to. Regress strand on shift among the peaks
    # with a motif, to predict the strand of those without one.
    chromosomes = ChromosomeGroups(positions)
    variance = chromosomes.sum_values(shift**2 * has_motif) + _SHIFT_PRIOR_COUNT
    slope = chromosomes.sum_values(strand * shift) / variance
    predicted_strand = np.clip(slope * shift, -1, 1)
    rightward = np.where(has_motif, strand > 0, _UNORIENTED_WEIGHT * (1 + predicted_strand))
    leftward = np.where(has_motif, strand < 0, _UNORIENTED_WEIGHT * (1 - predicted_strand))
    motif_strength = _take_or_zero(sites.strength, site_indices) * has_motif
    return Barriers(positions, strength, rightward, leftward, motif_strength)


@dataclass(frozen=True)
class BarrierEvidence:
    """The inputs that barriers are derived from. Any of them may be empty."""

    ctcf: RankedPeaks
    cohesin: RankedPeaks
    accessibility: RankedPeaks
    sites: RankedSites

    @classmethod
    def from_sample(cls, sample: Sample, coordinates: GlobalCoordinates) -> Self:
        return cls(
            RankedPeaks.from_sample(sample, CTCF, coordinates),
            RankedPeaks.from_sample(sample, _COHESIN_TRACK, coordinates),
            RankedPeaks.from_sample(sample, ACCESSIBILITY, coordinates),
            RankedSites.from_sites(sample.reference.ctcf_sites, coordinates),
        )

    def get_usage_masks(self, positions: IntArray) -> dict[str, BoolArray]:
        """Map each of EVIDENCE_TYPES to whether it is used on each position's chromosome."""
        has_ctcf = is_on_covered_chromosome(positions, self.ctcf.summit)
        has_cohesin = is_on_covered_chromosome(positions, self.cohesin.summit)
        has_motifs = is_on_covered_chromosome(positions, self.sites.position)
        has_accessibility = is_on_covered_chromosome(positions, self.accessibility.summit)
        uses_accessibility = has_accessibility & has_motifs & ~has_ctcf & ~has_cohesin
        return dict(zip(EVIDENCE_TYPES, (has_ctcf, has_cohesin, uses_accessibility, has_motifs)))


def find_barriers(evidence: BarrierEvidence) -> Barriers:
    sites = evidence.sites
    has_peaks = is_on_covered_chromosome(sites.position, evidence.ctcf.summit)
    has_peaks |= is_on_covered_chromosome(sites.position, evidence.cohesin.summit)
    groups = [
        _find_ctcf_barriers(evidence.ctcf, evidence.cohesin),
        _find_cohesin_only_barriers(evidence.ctcf, evidence.cohesin),
        _find_motif_barriers(
            sites.position[~has_peaks], sites.strength[~has_peaks], evidence.accessibility
        ),
    ]
    return _orient_barriers(groups, sites)


def _build_mirrored_points(
    positions: IntArray, right_weights: FloatArray, left_weights: FloatArray
) -> WeightedPoints:
    """Build points for `Anchors.mirror_leftward`, with weights for each anchor direction."""
    return WeightedPoints(
        np.concatenate([-positions[::-1], positions]),
        np.concatenate([left_weights[::-1], right_weights]),
    )


def _compute_boundaries(rightward: WeightedPoints, leftward: WeightedPoints) -> WeightedPoints:
    """Score each position by the geometric mean of the barriers that point away on both sides."""
    positions = rightward.position
    left_ranges = leftward.find_ranges(positions - _MAX_BOUNDARY_GAP, positions + 1)
    right_ranges = rightward.find_ranges(positions, positions + _MAX_BOUNDARY_GAP + 1)
    product = leftward.sum_ranges(left_ranges) * rightward.sum_ranges(right_ranges)
    return WeightedPoints(positions, np.sqrt(product))


class BarrierMeasures:
    """A "facing" barrier points towards the anchor's partner; an "averted" one points away."""

    def __init__(self, barriers: Barriers, evidence: BarrierEvidence) -> None:
        self._evidence = evidence
        positions = barriers.position
        right_weights = barriers.strength * barriers.rightward
        left_weights = barriers.strength * barriers.leftward
        self._rightward = WeightedPoints(positions, right_weights)
        self._leftward = WeightedPoints(positions, left_weights)
        self._boundaries = _compute_boundaries(self._rightward, self._leftward)
        self._facing = _build_mirrored_points(positions, right_weights, left_weights)
        self._averted = _build_mirrored_points(positions, left_weights, right_weights)
        self._facing_motifs = _build_mirrored_points(
            positions, right_weights * barriers.motif, left_weights * barriers.motif
        )

    def _measure_anchors(
        self, anchors: Anchors, strongest: StrongestPoint
    ) -> dict[str, FloatArray]:
        facing = self._facing
        averted = self._averted
        measures = {}
        for name, points, radii_kb in (
            ("facing", facing, _FACING_RADII_KB),
            ("averted", averted, _AVERTED_RADII_KB),
        ):
            for kb in radii_kb:
                measures[f"{name} within {kb} kb"] = anchors.sum_nearby(points, kb * KB)
            for kb in _AHEAD_KB:
                sum_ahead = anchors.sum_between(points, ANCHOR_RADIUS, kb * KB)
                measures[f"{name} {kb} kb ahead"] = sum_ahead
            sum_behind = anchors.sum_between(points, -ANCHOR_RADIUS, -_BEHIND_KB * KB)
            measures[f"{name} {_BEHIND_KB} kb behind"] = sum_behind

        measures["best"] = strongest.attenuated_weight
        measures["weight of best"] = strongest.weight
        measures["offset of best"] = strongest.offset
        measures["gap to best"] = abs(strongest.offset)
        strongest_motif = anchors.find_strongest(self._facing_motifs, _ATTENUATION_SCALE)
        measures["best motif"] = strongest_motif.attenuated_weight
        local_sum = anchors.sum_between(facing, -_LOCAL_RADIUS, _LOCAL_RADIUS)
        measures["local share"] = strongest.attenuated_weight / (_PSEUDOCOUNT + local_sum)
        for kb in _COMPETITION_RADII_KB:
            competitors = anchors.find_ranges(facing, -kb * KB, kb * KB, strongest.position)
            competitor_max = _PSEUDOCOUNT + facing.max_ranges(competitors)
            competitor_sum = _PSEUDOCOUNT + facing.sum_ranges(competitors)
            measures[f"lead in {kb} kb"] = strongest.weight / competitor_max
            measures[f"share of {kb} kb"] = strongest.weight / competitor_sum
        near_kb, far_kb = _PARTNER_OFFSETS_KB
        partners = anchors.find_ranges(averted, near_kb * KB, far_kb * KB, strongest.position)
        measures[f"best partner in {far_kb} kb"] = averted.max_ranges(partners)
        return measures

    def __call__(self, pairs: AnchorPairs) -> Measures:
        anchors = pairs.anchors.mirror_leftward()
        strongest = anchors.find_strongest(self._facing, _ATTENUATION_SCALE)
        anchor_measures = self._measure_anchors(anchors, strongest)
        anchor_sum = anchor_measures[_ANCHOR_STRENGTH][pairs.indices]
        anchor_max = strongest.attenuated_weight[pairs.indices]

        # A barrier in the window competes with the anchor that has the same orientation.
        origins = strongest.position * pairs.anchors.direction
        window = pairs.find_window_ranges(self._rightward, _COMPETITOR_MARGIN, origins)
        is_rightward = pairs.anchors.direction[pairs.indices] > 0
        competitor_sum = np.where(
            is_rightward, self._rightward.sum_ranges(window), self._leftward.sum_ranges(window)
        )
        competitor_max = np.where(
            is_rightward, self._rightward.max_ranges(window), self._leftward.max_ranges(window)
        )
        sum_behind = anchors.sum_between(self._facing, -ANCHOR_RADIUS, -_BEHIND_COMPETITOR_DISTANCE)
        weighted_behind = _BEHIND_COMPETITOR_WEIGHT * sum_behind[pairs.indices]
        share = anchor_sum / (anchor_sum + competitor_sum + _PSEUDOCOUNT)
        chance = anchor_sum / (anchor_sum + competitor_sum + weighted_behind + _PSEUDOCOUNT)
        margin = anchor_max - competitor_max

        total = competitor_sum.sum(axis=0)
        boundary_window = pairs.find_window_ranges(self._boundaries, 2 * ANCHOR_RADIUS)
        window_measures = {
            "total": total,
            "density": total / (pairs.distance + ANCHOR_RADIUS),
            "imbalance": abs(competitor_sum[0] - competitor_sum[1]) / (total + 3 * _PSEUDOCOUNT),
            "best boundary": self._boundaries.max_ranges(boundary_window),
        }
        pair_measures = {}
        for side, name in enumerate(ANCHOR_NAMES):
            window_measures[_COMPETITOR_SUM.format(name)] = competitor_sum[side]
            window_measures[_COMPETITOR_MAX.format(name)] = competitor_max[side]
            pair_measures[_SHARE.format(name)] = share[side]
            pair_measures[_CHANCE.format(name)] = chance[side]
            pair_measures[_MARGIN.format(name)] = margin[side]
        combined = {name: anchor_measures[name][pairs.indices] for name in _COMBINED_MEASURES}
        combined |= {"share": share, "chance": chance, "margin": margin}
        for name, values in combined.items():
            pair_measures[f"{name}, minimum"] = values.min(axis=0)
            pair_measures[f"{name}, product"] = values.prod(axis=0)
        for name, rate in _BLOCKING_RATES.items():
            pair_measures[f"{name} loop"] = np.sqrt(anchor_max.prod(axis=0)) * np.exp(-rate * total)

        usage_masks = self._evidence.get_usage_masks(pairs.anchors.midpoint)
        for evidence_type, is_used in usage_masks.items():
            name = EVIDENCE_MEASURE_TEMPLATE.format(evidence_type)
            pair_measures[name] = is_used[pairs.indices].all(axis=0)
        is_covered = np.any(list(usage_masks.values()), axis=0)
        return Measures(anchor_measures, window_measures, pair_measures, is_covered)
