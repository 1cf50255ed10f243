"""Queries of per-element values at, near and between the anchors of pairs."""

from functools import cached_property

import numpy as np

from epitool.features.gene_lookup import Coordinates, LocatedPairs
from epitool.features.range_queries import IndexRanges
from epitool.features.regulation.sample_index import RangeQueryArray, SampleActivityIndex
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.runtime.jit import kernel

CONTACT_RADIUS = 1_000_000  # of the sums over a gene's elements and over an element's promoters
CONTACT_PLATEAU = 5000  # contact levels off within about this distance
_ANCHOR_MARGIN = 1500  # elements within this distance of an anchor are excluded from the window
_INTERCHROMOSOMAL_DISTANCE = 1e9


def compute_contact(distance: Coordinates) -> FloatArray:
    """Compute a contact that is 1 at distance 0 and decays as the inverse of the distance."""
    return CONTACT_PLATEAU / (distance + CONTACT_PLATEAU)


@kernel
def sum_nearby_contacts(positions: IntArray, weights: FloatArray, queries: IntArray) -> FloatArray:
    """Sum weight times `compute_contact` over the sorted `positions` within CONTACT_RADIUS."""
    sums = np.zeros(len(queries))
    for row, query in enumerate(queries):
        index = np.searchsorted(positions, query - CONTACT_RADIUS + 1)
        while index < len(positions) and positions[index] < query + CONTACT_RADIUS:
            sums[row] += weights[index] / (abs(positions[index] - query) + CONTACT_PLATEAU)
            index += 1
    return sums * CONTACT_PLATEAU


class PairIndexLookup:
    """Each query is computed once per distinct anchor, and returns a value per pair.

    Positions are global coordinates.
    """

    def __init__(self, sample_index: SampleActivityIndex, pairs: LocatedPairs) -> None:
        coordinates = sample_index.locator.coordinates
        self._locator = sample_index.locator
        self._regions = sample_index.regions
        self._midpoints = sample_index.locator.midpoint
        # Per distinct enhancer.
        self.enhancer_positions = coordinates.get_midpoints(pairs.enhancers)
        self._element_indices = pairs.element_indices
        # Per distinct gene.
        self.targets = pairs.targets
        self.gene_sites = coordinates.get_midpoints(pairs.targets.start_sites)
        self.promoters = sample_index.find_promoters(self.gene_sites)
        # Per pair.
        self.enhancer_indices = pairs.enhancer_indices
        self.target_indices = pairs.target_indices
        self.offset = (
            self.enhancer_positions[self.enhancer_indices] - self.gene_sites[self.target_indices]
        )
        self.distance = np.minimum(abs(self.offset), _INTERCHROMOSOMAL_DISTANCE)
        half_widths = (pairs.enhancers.end - pairs.enhancers.start) // 2
        self.gap = self.distance - half_widths[self.enhancer_indices]
        self.contact = compute_contact(self.distance)

    def _find_ranges(self, positions: IntArray, radius: int) -> IndexRanges:
        first = np.searchsorted(self._midpoints, positions - radius)
        return first, np.searchsorted(self._midpoints, positions + radius)

    def _find_anchor_ranges(self, positions: IntArray, element_indices: IndexArray) -> IndexRanges:
        """Find the range of elements that belong to each anchor, including the anchor's element."""
        first, last = self._find_ranges(positions, _ANCHOR_MARGIN)
        first = np.where(element_indices < 0, first, np.minimum(first, element_indices))
        return first, np.maximum(last, element_indices + 1)

    @cached_property
    def _enhancer_ranges(self) -> IndexRanges:
        return self._find_anchor_ranges(self.enhancer_positions, self._element_indices)

    @cached_property
    def window_ranges(self) -> IndexRanges:
        """The range of elements between each pair's anchors."""
        enhancer_first, enhancer_last = self._enhancer_ranges
        gene_first, gene_last = self._find_anchor_ranges(
            self.gene_sites, self.promoters.element_indices
        )
        first = np.minimum(enhancer_last[self.enhancer_indices], gene_last[self.target_indices])
        last = np.maximum(enhancer_first[self.enhancer_indices], gene_first[self.target_indices])
        return first, np.maximum(last, first)

    def get_enhancer_values(self, array: RangeQueryArray) -> FloatArray:
        return array.get_values(self._element_indices)[self.enhancer_indices]

    def get_promoter_values(self, array: RangeQueryArray) -> FloatArray:
        return array.get_values(self.promoters.element_indices)[self.target_indices]

    def sum_near_enhancer(self, array: RangeQueryArray, radius: int) -> FloatArray:
        ranges = self._find_ranges(self.enhancer_positions, radius)
        return array.sum_ranges(*ranges)[self.enhancer_indices]

    def sum_enhancer_neighbors(self, array: RangeQueryArray, radius: int) -> FloatArray:
        """Sum the values within `radius` of the enhancer, excluding the enhancer's element."""
        anchor_first, anchor_last = self._enhancer_ranges
        first, last = self._find_ranges(self.enhancer_positions, radius)
        sums = array.sum_ranges(np.minimum(first, anchor_first), np.maximum(last, anchor_last))
        sums -= array.sum_ranges(np.maximum(self._element_indices, 0), self._element_indices + 1)
        return sums[self.enhancer_indices]

    def sum_near_promoter(self, array: RangeQueryArray, radius: int) -> FloatArray:
        return array.sum_ranges(*self._find_ranges(self.gene_sites, radius))[self.target_indices]

    def sum_overlapping_enhancer(self, array: RangeQueryArray, width: int) -> FloatArray:
        """Sum over the elements that touch a window of `width` bases around the enhancer."""
        first = np.searchsorted(self._locator.end, self.enhancer_positions - width // 2)
        last = np.searchsorted(self._locator.start, self.enhancer_positions + width // 2)
        return array.sum_ranges(first, last)[self.enhancer_indices]

    def extrapolate_near_promoter(self, array: RangeQueryArray, radius: int) -> FloatArray:
        """Estimate the part of `sum_near_promoter` past the ends of a scaffold or region."""
        missing_counts = self._regions.count_missing_bases(self.gene_sites, radius)
        return (array.total / self._regions.base_count * missing_counts)[self.target_indices]

    def extrapolate_contacts(self, array: RangeQueryArray, positions: IntArray) -> FloatArray:
        """Estimate, per position, the part of a contact-weighted sum past those ends."""
        regions = self._regions
        missing = regions.integrate_missing_contact(positions, CONTACT_RADIUS, CONTACT_PLATEAU)
        return array.total / regions.base_count * missing

    def sum_gene_contacts(self, array: RangeQueryArray) -> FloatArray:
        """Sum value times contact over the elements within CONTACT_RADIUS of the gene."""
        sums = sum_nearby_contacts(self._midpoints, array.values, self.gene_sites)
        return (sums + self.extrapolate_contacts(array, self.gene_sites))[self.target_indices]
