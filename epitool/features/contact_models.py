"""The contact of the ABC score: a power law of the distance, or a map adjusted as ABC does.

The constants and steps are those of broadinstitute/ABC-Enhancer-Gene-Prediction.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from epitool.features.gene_lookup import CandidateLocator, Coordinates
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.genome.intervals import CONTIG_BITS, Intervals
from epitool.sample.candidates import PROMOTER_MARGIN

if TYPE_CHECKING:
    from epitool.sample.contact_map import ContactMap

_PLATEAU = 5000  # the power laws are constant within this distance
_MIN_PROMOTER_CONTACT = 0.01  # with a lower one, the map does not cover the gene


@dataclass(frozen=True)
class PowerLaw:
    gamma: float
    log_scale: float

    def __call__(self, distance: Coordinates | int) -> FloatArray:
        return np.exp(self.log_scale) * (np.maximum(distance, _PLATEAU) + 1.0) ** -self.gamma


AVERAGE_POWER_LAW = PowerLaw(1.024238616787792, 5.9594510043736655)
REFERENCE_POWER_LAW = PowerLaw(0.87, -4.80 + 11.63 * 0.87)


class ContactModel(Protocol):
    def get_contacts(self, elements: Coordinates, sites: IntArray) -> FloatArray:
        """Return the contact of each element midpoint with a start site, in global coordinates."""


class PowerLawContacts:
    def get_contacts(self, elements: Coordinates, sites: IntArray) -> FloatArray:
        return AVERAGE_POWER_LAW(abs(elements - sites))


def scale_contacts(observed: FloatArray, distance: Coordinates) -> FloatArray:
    """Rescale observed contacts to the decay of the reference power law."""
    return observed * REFERENCE_POWER_LAW(distance) / AVERAGE_POWER_LAW(distance)


def adjust_contacts(observed: FloatArray, distance: Coordinates) -> FloatArray:
    """Rescale observed contacts, and add the power law as a pseudocount."""
    return scale_contacts(observed, distance) + AVERAGE_POWER_LAW(distance)


class MapContacts:
    """A missing contact is 0. A gene that the map does not cover gets the power law instead."""

    def __init__(self, contact_map: "ContactMap", locator: CandidateLocator) -> None:
        self._map = contact_map
        self._locator = locator
        elements = locator.candidates.elements.intervals
        numbers = (locator.start >> CONTIG_BITS).astype(np.int64)
        # Contigs are numbered in order of first use, and the elements are the first to use any.
        self._contig_by_number = np.zeros(numbers.max() + 1, np.int64)
        self._contig_by_number[numbers] = elements.contig
        self._contigs = elements.contigs

    def _look_up_contacts(self, positions: Coordinates, sites: IntArray) -> FloatArray:
        numbers = sites >> CONTIG_BITS
        offsets = numbers << CONTIG_BITS
        start = sites - offsets
        intervals = Intervals(self._contigs, self._contig_by_number[numbers], start, start + 1)
        contacts = self._map.look_up_contacts(intervals, (positions - offsets).astype(np.int64))
        return np.nan_to_num(contacts)

    def _is_site_covered(self, sites: IntArray) -> BoolArray:
        """Test the summed contact with each site's promoter elements, or else with its own bin."""
        locator = self._locator
        rows, elements = locator.find_overlaps(sites - PROMOTER_MARGIN + 1, sites + PROMOTER_MARGIN)
        contacts = self._look_up_contacts(locator.midpoint[elements], sites[rows])
        totals = np.where(
            np.bincount(rows, minlength=len(sites)),
            np.bincount(rows, contacts, len(sites)),
            self._look_up_contacts(sites, sites),
        )
        return totals >= _MIN_PROMOTER_CONTACT

    def get_contacts(self, elements: Coordinates, sites: IntArray) -> FloatArray:
        distance = abs(elements - sites)
        distinct_sites, site_indices = np.unique(sites, return_inverse=True)
        observed = np.where(
            self._is_site_covered(distinct_sites)[site_indices],
            self._look_up_contacts(elements, sites),
            AVERAGE_POWER_LAW(distance),
        )
        return adjust_contacts(observed, distance)
