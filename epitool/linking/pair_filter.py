"""The restrictions on which candidate pairs are scored. None of them changes a score."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epitool.errors import require
from epitool.formats.files import get_display_name
from epitool.formats.peaks import NamedIntervals, read_elements
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.genome import BoolArray, StringArray
from epitool.genome.assemblies import (
    infer_assembly_from_extents,
    infer_assembly_from_filename,
    resolve_assembly,
)
from epitool.genome.intervals import GlobalCoordinates, find_overlaps, has_overlap
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.candidates import Candidates
from epitool.sample.validation.pairs import validate_contig_bounds


@dataclass(frozen=True)
class PairFilter:
    regions: NamedIntervals | None = None  # an element must overlap one
    max_distance: int | None = None  # in bases; None for the model's default
    promoters: bool = True  # whether to keep the elements of class "promoter"
    regions_assembly: str | None = None

    @classmethod
    def from_options(
        cls, regions: TableInput | None, max_distance: int | None, promoters: bool
    ) -> Self:
        """Build the filter from the keywords of `link`, reading the file of `regions`."""
        require(
            max_distance is None or max_distance >= 1,
            f"`max_distance` must be at least 1, got {max_distance}.",
            code="out_of_range",
        )
        path = to_table_path(regions, "regions")
        if path is None:
            return cls(None, max_distance, promoters)
        elements = read_elements(path)
        assembly = infer_assembly_from_extents(
            elements.intervals.compute_extents()
        ) or infer_assembly_from_filename(get_display_name(path))
        return cls(elements, max_distance, promoters, assembly)

    def validate_regions(self, candidates: Candidates, assembly: str | None) -> None:
        """Reject regions of another assembly, and count those that overlap no element."""
        if self.regions is None:
            return
        regions = self.regions.intervals
        resolve_assembly({"`regions`": self.regions_assembly, "the sample": assembly})
        validate_contig_bounds(assembly, [regions], "`regions`")
        get_spans = GlobalCoordinates().get_spans
        has_element = has_overlap(get_spans(regions), get_spans(candidates.elements.intervals))
        is_expected = has_element.mean() >= 0.5
        (log_info if is_expected else log_warning)(
            f"{has_element.sum():,} of {len(regions):,} regions overlap an element."
            + ("" if is_expected else " Check that `regions` has the assembly of the peaks."),
            code="region_counts" if is_expected else "unmatched_regions",
        )

    def select_elements(self, candidates: Candidates) -> BoolArray | None:
        """Return a mask of the elements that pass, or None if the filter restricts none."""
        if self.regions is None and self.promoters:
            return None
        elements = candidates.elements.intervals
        mask = np.ones(len(elements), bool) if self.promoters else candidates.classes != "promoter"
        if self.regions is not None:
            get_spans = GlobalCoordinates().get_spans
            mask &= has_overlap(get_spans(elements), get_spans(self.regions.intervals))
        return mask

    def format_region_names(self, candidates: Candidates) -> StringArray:
        """Return each element's regions, comma-separated in the file's order, or an empty name."""
        assert self.regions is not None
        elements = candidates.elements.intervals
        overlaps = zip(*(rows.tolist() for rows in find_overlaps(elements, self.regions.intervals)))
        names = np.full(len(elements), "", object)
        for element, region in sorted(overlaps):
            names[element] += ("," if names[element] else "") + self.regions.name[region]
        return names
