"""The regions of a genome in which a sample has peaks, in global coordinates."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epitool.genome import BoolArray, FloatArray, IntArray

_MAX_GAP = 1_000_000  # a longer gap between two peaks is not covered
_FLANK = 5000  # covered on each side of a peak


@dataclass(frozen=True)
class CoveredRegions:
    """Sorted, disjoint, half-open regions."""

    start: IntArray
    end: IntArray

    @classmethod
    def from_spans(cls, start: IntArray, end: IntArray) -> Self:
        """Join at least one span across gaps of up to 1 Mb. `start` and `end` are each sorted."""
        is_break = start[1:] - end[:-1] > _MAX_GAP
        return cls(
            start[np.append(True, is_break)] - _FLANK, end[np.append(is_break, True)] + _FLANK
        )

    @property
    def base_count(self) -> int:
        return int((self.end - self.start).sum())

    def contains(self, positions: IntArray) -> BoolArray:
        started_counts = np.searchsorted(self.start, positions, "right")
        return started_counts > np.searchsorted(self.end, positions, "right")

    def _measure_flanks(self, positions: IntArray, radius: int) -> FloatArray:
        """Return the covered bases to the left and right, (2, positions), up to `radius`."""
        index = np.maximum(np.searchsorted(self.start, positions, "right") - 1, 0)
        flanks = np.array([positions - self.start[index], self.end[index] - positions])
        return np.where(self.contains(positions), np.minimum(flanks, radius), radius).astype(float)

    def count_missing_bases(self, positions: IntArray, radius: int) -> FloatArray:
        """Count the bases within `radius` that lie past the ends of each position's region."""
        return (radius - self._measure_flanks(positions, radius)).sum(axis=0)

    def integrate_missing_contact(
        self, positions: IntArray, radius: int, plateau: int
    ) -> FloatArray:
        """Integrate plateau / (distance + plateau) over those bases.

        Times the sample's mean per covered base, it completes a contact-weighted sum at the end of
        a scaffold or region, where shares would otherwise be inflated.
        """
        flanks = self._measure_flanks(positions, radius)
        return plateau * np.log((radius + plateau) / (flanks + plateau)).sum(axis=0)
