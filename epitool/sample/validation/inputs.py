"""The view of an input file that the validation uses, and the validation of peak widths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from epitool.errors import require
from epitool.genome import FloatArray, IntArray
from epitool.genome.assemblies import infer_assembly_from_extents, infer_assembly_from_lengths
from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals, MotifSites, Peaks
from epitool.runtime.progress import log_warning
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, H3K4ME3, H3K27AC, POLR2A
from epitool.sample.tracks import Track
from epitool.sample.validation.colocalization import ReferencePositions

# The roles of inputs that are not tracks. The parentheses keep them apart from track roles.
SITES = "(sites)"
GENES = "(genes)"
ELEMENTS = "(elements)"
# Roles that colocalize with more other roles come first.
_ROLE_PRIORITY = (ACCESSIBILITY, GENES, SITES, CTCF, H3K27AC, POLR2A, H3K4ME3, COHESIN)

# The 90th percentile of peak width is about 150 bases in ENCODE's DNase, 1,100 in MACS's calls of
# ATAC, and 5,500 in ENCODE's broad H3K27ac.
_MAX_NARROW_WIDTH = 1200
_MIN_BROAD_WIDTH = 3000
_MIN_PEAKS_FOR_WIDTH = 100


@dataclass(frozen=True, eq=False)
class InputProfile:
    """The location of one input's data: either `intervals`, or a `signal` of reads or coverage."""

    name: str  # for messages
    role: str
    intervals: Intervals | None = None
    position: IntArray | None = None  # each interval's reference position; default: its midpoint
    strength: FloatArray | None = None
    signal: Track | None = None
    filename_assembly: str | None = None
    lengths: Mapping[str, int] = field(default_factory=dict)  # of contigs, from a header
    signal_extents: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_peaks(cls, name: str, role: str, peaks: Peaks) -> Self:
        return cls(name, role, peaks.intervals, peaks.summit, peaks.signal)

    @classmethod
    def from_sites(cls, name: str, sites: MotifSites) -> Self:
        return cls(name, SITES, sites.intervals, strength=sites.score)

    @classmethod
    def from_genes(cls, name: str, genes: Genes) -> Self:
        is_first_site = np.diff(genes.site_gene, prepend=-1) > 0
        is_coding = 0 if genes.coding is None else genes.coding[genes.site_gene]
        return cls(name, GENES, genes.start_sites, strength=2.0 * is_coding + is_first_site)

    @cached_property
    def reference_positions(self) -> ReferencePositions:
        assert self.intervals is not None
        return ReferencePositions(self.intervals, self.position, self.strength)

    @cached_property
    def extents(self) -> Mapping[str, int]:
        """The maximum end coordinate on each contig."""
        return self.signal_extents if self.intervals is None else self.intervals.compute_extents()

    @cached_property
    def content_assembly(self) -> str | None:
        """The assembly that the header's contig lengths, or else the extents, identify."""
        if self.lengths:
            return infer_assembly_from_lengths(self.lengths)
        return infer_assembly_from_extents(self.extents)

    @property
    def contigs(self) -> Sequence[str]:
        return self.signal.contigs if self.signal else list(self.extents)

    @property
    def has_known_role(self) -> bool:
        return self.role in _ROLE_PRIORITY


def sort_by_priority(profiles: Sequence[InputProfile]) -> list[InputProfile]:
    """Sort inputs by their value as a reference for others. Reads and coverage come last."""

    def get_sort_key(profile: InputProfile) -> tuple[bool, int]:
        rank = _ROLE_PRIORITY.index(profile.role) if profile.has_known_role else len(_ROLE_PRIORITY)
        return profile.intervals is None, rank

    return sorted(profiles, key=get_sort_key)


def _compute_peak_widths(profiles: Sequence[InputProfile], role: str) -> dict[str, float]:
    """Return the 90th percentile of peak width in each peak file of a role."""
    return {
        profile.name: float(np.percentile(peaks.end - peaks.start, 90))
        for profile in profiles
        if profile.role == role
        and (peaks := profile.intervals) is not None
        and len(peaks) >= _MIN_PEAKS_FOR_WIDTH
    }


def validate_peak_widths(profiles: Sequence[InputProfile]) -> None:
    """Detect mislabelled tracks: open chromatin is narrower than the H3K27ac around it."""
    h3k27ac_widths = _compute_peak_widths(profiles, H3K27AC)
    narrow_files = [name for name, width in h3k27ac_widths.items() if width < _MAX_NARROW_WIDTH]
    for name, width in _compute_peak_widths(profiles, ACCESSIBILITY).items():
        if width <= _MIN_BROAD_WIDTH:
            continue
        finding = (
            f"{name} is labelled accessibility, but 10% of its peaks exceed {width:,.0f} bases"
        )
        require(
            not narrow_files,
            f"{finding}, while the H3K27ac peaks in {', '.join(narrow_files)} are narrow. "
            "The tracks seem swapped. If they are not, call narrow accessibility peaks.",
            code="swapped_tracks",
        )
        log_warning(
            f"{finding}, which is typical of a histone mark. Each peak becomes one element, so "
            "use narrow ATAC or DNase peaks if you have them.",
            code="broad_peaks",
        )
