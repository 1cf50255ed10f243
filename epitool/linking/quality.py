"""A sample's quality summary, and the checks that it is whole, deep enough and of accessibility.

Each proportion is judged by a confidence bound, so a small region fails only on strong evidence.
docs/link.md lists the limits, and docs/results.md the values of real samples.
"""

from collections.abc import Collection
from dataclasses import dataclass
from math import sqrt
from typing import Self, TypedDict

import numpy as np

from epitool.errors import UserError
from epitool.features.gene_lookup import TargetGenes
from epitool.features.regulation.activity import DNASE_CURVE
from epitool.features.regulation.sample_index import HousekeepingGenes, SampleActivityIndex
from epitool.formats.tables.table import format_count
from epitool.genome import BoolArray, IntArray
from epitool.genome.intervals import has_overlap
from epitool.linking.scoring import Linker
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.builtin import BUILTIN_ASSEMBLIES, read_builtin_ctcf_sites
from epitool.sample.candidates import PROMOTER_MARGIN
from epitool.sample.optional_inputs import EXPRESSION

_CONFIDENCE_Z = 3.0
_STRONG_ACTIVITY = float(DNASE_CURVE(16_218))  # of about the strongest 16,000 elements per genome
_WIDE_PEAK_WIDTH = 2000
# Upstream and downstream of a start site, in bases.
_SUMMIT_SEARCH_WINDOW = (1000, 1000)
_NUCLEOSOME_FREE_WINDOW = (150, 50)

MIN_DEPTH = 500_000  # reads in elements per genome
LOW_DEPTH = 2_000_000
_MIN_ABOVE_MEDIAN_FRACTION = 0.4
_MIN_OPEN_UBIQUITOUS_FRACTION = 0.65
_MIN_OPEN_CODING_FRACTION = 0.33
_MIN_OPEN_UNTYPED_FRACTION = 0.15  # for a gene list without types
_MAX_PROMOTER_ELEMENT_FRACTION = 0.6
_DENSE_GENES_PER_MEGABASE = 30.0  # in a denser genome, most peaks are promoters
_MIN_GENES_PER_MEGABASE = 4.0
_MIN_STRONG_PROMOTER_FRACTION = 0.26
_MIN_TOP_PROMOTER_FRACTION = 0.38  # of the strongest elements, one for every two genes
_MIN_TOP_ELEMENTS_PER_MEGABASE = 0.25  # so that a list of a few genes has evidence against it
_MAX_STRONG_MOTIF_FRACTION = 0.4
_MAX_WIDE_BASE_FRACTION = 0.75
_MIN_CENTERED_SUMMIT_FRACTION = 0.25

_SUBSET_REMEDY = "Provide the whole sample, and the subset as `regions`."
_LOW_DEPTH_EFFECT = "weak links are missed or differ between replicates"


class SampleQuality(TypedDict):
    """A sample's summary. Genes are the protein-coding ones in the regions that have peaks."""

    sample: str | None
    element_count: int
    read_count: int | None  # in elements; None for peaks or coverage without reads
    depth: int | None  # `read_count` per whole human genome
    gene_count: int
    open_promoter_count: int
    active_gene_count: int
    finding: str | None  # the code of the check that failed or warned


@dataclass(frozen=True)
class _Proportion:
    count: int = 0
    total: int = 0

    @classmethod
    def from_mask(cls, mask: BoolArray) -> Self:
        return cls(int(mask.sum()), len(mask))

    def _compute_z(self, limit: float) -> float:
        return (self.count - limit * self.total) / sqrt(max(self.total, 1) * limit * (1 - limit))

    def is_below(self, limit: float) -> bool:
        return self._compute_z(limit) < -_CONFIDENCE_Z

    def is_above(self, limit: float) -> bool:
        return self._compute_z(limit) > _CONFIDENCE_Z

    def __str__(self) -> str:
        return f"{self.count:,} of {self.total:,} ({self.count / max(self.total, 1):.0%})"


@dataclass(frozen=True)
class _Finding:
    code: str
    message: str
    is_error: bool = True


def _contains_point(start: IntArray, end: IntArray, sorted_points: IntArray) -> BoolArray:
    return np.searchsorted(sorted_points, end) > np.searchsorted(sorted_points, start)


class _SampleChecks:
    """Each `check_` method returns a finding, or None if the sample passes."""

    def __init__(self, index: SampleActivityIndex) -> None:
        self._index = index
        self._reference = index.sample.reference
        self._locator = locator = index.locator
        self._candidates = candidates = locator.candidates
        genes = candidates.genes
        self._is_open_element = index.accessibility.values > 0
        self._is_strong = index.accessibility.values >= _STRONG_ACTIVITY
        self._is_promoter = _contains_point(
            locator.start - PROMOTER_MARGIN,
            locator.end + PROMOTER_MARGIN,
            np.sort(locator.gene_site[genes.is_coding]),
        )
        self.is_counted_gene = genes.is_coding & index.is_gene_covered
        self._is_open_gene = has_overlap(
            (locator.gene_site - PROMOTER_MARGIN, locator.gene_site + PROMOTER_MARGIN),
            (locator.start[self._is_open_element], locator.end[self._is_open_element]),
        )
        self.open_promoters = _Proportion.from_mask(self._is_open_gene[self.is_counted_gene])
        self._genes_per_megabase = self.open_promoters.total * 1e6 / index.regions.base_count

        # The list is matched by symbol, which gives the wrong genes beyond mammals.
        self._is_ubiquitous = np.zeros(len(genes), bool)
        if self._reference.species in ("human", "mouse"):
            targets = TargetGenes(
                np.arange(len(genes)), candidates.start_sites, genes.symbol, genes.gene_id
            )
            is_ubiquitous, _ = HousekeepingGenes(None).classify_genes(targets)
            self._is_ubiquitous = is_ubiquitous & self.is_counted_gene

        self.read_count = self.depth = None
        if candidates.has_read_counts:
            self.read_count = round(candidates.elements.signal.sum())
            self.depth = round(self.read_count / index.genome_share)

    def find_problem(self) -> _Finding | None:
        """Return the most specific finding. Those of the earlier checks explain the later ones."""
        return (
            self.check_minimum_depth()
            or self.check_signal_order()
            or self.check_ctcf_motifs()
            or self.check_open_promoters()
            or self.check_distal_elements()
            or self.check_gene_density()
            or self.check_peak_shape()
            or self.check_low_depth()
        )

    def _describe_depth(self) -> str:
        return f"The elements contain {self.read_count:,} reads, or {self.depth:,} per genome"

    def check_minimum_depth(self) -> _Finding | None:
        if self.depth is None or self.depth >= MIN_DEPTH:
            return None
        return _Finding(
            "shallow_sample",
            f"{self._describe_depth()}, and the minimum is {MIN_DEPTH:,}. Pool cells or "
            "replicates. If the reads are those of one region, provide all reads, and the region "
            "as `regions`.",
        )

    def check_low_depth(self) -> _Finding | None:
        if self.depth is None or self.depth >= LOW_DEPTH:
            return None
        return _Finding(
            "low_depth",
            f"{self._describe_depth()}. Below {LOW_DEPTH:,}, {_LOW_DEPTH_EFFECT}.",
            is_error=False,
        )

    def check_signal_order(self) -> _Finding | None:
        elements = self._candidates.elements
        if not elements.has_signal or self._candidates.has_read_counts or self._is_promoter.all():
            return None
        differences = elements.signal[self._is_promoter]
        differences = differences - np.median(elements.signal[~self._is_promoter])
        above_median = _Proportion.from_mask(differences[differences != 0] > 0)
        if not above_median.is_below(_MIN_ABOVE_MEDIAN_FRACTION):
            return None
        return _Finding(
            "reversed_signal",
            f"The peaks' signal is in reverse order, as raw p-values and ranks are: only "
            f"{above_median} promoters exceed the median of the other elements. Convert p-values "
            "to -log10, or name another column under 'signal' in a manifest for `tracks`.",
        )

    def check_ctcf_motifs(self) -> _Finding | None:
        sites = read_builtin_ctcf_sites(self._reference.assembly)
        if sites is None:
            return None
        locator = self._locator
        positions = np.sort(locator.coordinates.get_midpoints(sites))
        has_motif = _contains_point(locator.start, locator.end, positions)
        with_motif = _Proportion.from_mask(has_motif[self._is_strong])
        if not with_motif.is_above(_MAX_STRONG_MOTIF_FRACTION):
            return None
        return _Finding(
            "ctcf_peaks",
            f"{with_motif} strong peaks contain a CTCF motif, against under 30% for ATAC and "
            "DNase. These appear to be CTCF or cohesin peaks, which belong in `tracks`.",
            is_error=False,
        )

    def check_open_promoters(self) -> _Finding | None:
        has_types = self._candidates.genes.coding is not None
        ubiquitous = _Proportion.from_mask(self._is_open_gene[self._is_ubiquitous])
        limit = _MIN_OPEN_CODING_FRACTION if has_types else _MIN_OPEN_UNTYPED_FRACTION
        for proportion, kind, minimum in (
            (ubiquitous, "ubiquitously expressed genes", _MIN_OPEN_UBIQUITOUS_FRACTION),
            (self.open_promoters, "genes", limit),
        ):
            if proportion.is_below(minimum):
                return _Finding(
                    "peak_subset",
                    f"Only {proportion} {kind} have an open promoter, and a whole sample has at "
                    f"least {minimum:.0%}. The peaks or reads are a subset, such as differential "
                    f"peaks, or are not from ATAC or DNase. {_SUBSET_REMEDY}",
                )
        return None

    def check_distal_elements(self) -> _Finding | None:
        promoters = _Proportion.from_mask(self._is_promoter[self._is_open_element])
        is_dense = self._genes_per_megabase >= _DENSE_GENES_PER_MEGABASE
        if is_dense or not promoters.is_above(_MAX_PROMOTER_ELEMENT_FRACTION):
            return None
        return _Finding(
            "peak_subset",
            f"{promoters} elements are promoters, and a whole sample has at most "
            f"{_MAX_PROMOTER_ELEMENT_FRACTION:.0%}. {_SUBSET_REMEDY}",
        )

    def check_gene_density(self) -> _Finding | None:
        """Check a gene list that no built-in genes complete."""
        if (
            self._reference.assembly in BUILTIN_ASSEMBLIES
            or self._genes_per_megabase >= _MIN_GENES_PER_MEGABASE
        ):
            return None
        min_count = _MIN_TOP_ELEMENTS_PER_MEGABASE * self._index.regions.base_count / 1e6
        top_count = int(max(self.open_promoters.total / 2, min_count))
        top_rows = np.argsort(-self._index.accessibility.values, kind="stable")[:top_count]
        for rows, minimum in (
            (top_rows, _MIN_TOP_PROMOTER_FRACTION),
            (self._is_strong, _MIN_STRONG_PROMOTER_FRACTION),
        ):
            promoters = _Proportion.from_mask(self._is_promoter[rows])
            if promoters.is_below(minimum):
                return _Finding(
                    "gene_subset",
                    f"`genes` has {self._genes_per_megabase:.1f} coding genes per Mb, and only "
                    f"{promoters} of the strongest peaks lie at their start sites. Genes compete "
                    "for elements, so provide all genes, and select some with `gene`.",
                )
        return None

    def _has_summit(self, summits: IntArray, window: tuple[int, int]) -> BoolArray:
        upstream, downstream = window
        is_reverse = self._candidates.genes.strand < 0
        start = self._locator.gene_site - np.where(is_reverse, downstream, upstream)
        return _contains_point(start, start + upstream + downstream, summits)

    def check_peak_shape(self) -> _Finding | None:
        peaks = self._index.sample.candidate_peaks or self._candidates.elements
        widths = peaks.intervals.end - peaks.intervals.start
        wide_fraction = widths[widths > _WIDE_PEAK_WIDTH].sum() / max(widths.sum(), 1)
        centered = _Proportion()
        if (peaks.summit != peaks.intervals.midpoint).mean() > 0.5:
            summits = np.sort(self._locator.coordinates.get_offsets(peaks.intervals) + peaks.summit)
            is_tested = self._is_ubiquitous & self._has_summit(summits, _SUMMIT_SEARCH_WINDOW)
            is_centered = self._has_summit(summits, _NUCLEOSOME_FREE_WINDOW)
            centered = _Proportion.from_mask(is_centered[is_tested])
        if wide_fraction > _MAX_WIDE_BASE_FRACTION:
            cause = f"{wide_fraction:.0%} of the peaks' bases lie in peaks wider than 2 kb"
        elif centered.is_below(_MIN_CENTERED_SUMMIT_FRACTION):
            cause = f"Only {centered} promoters have a summit in the nucleosome-free region"
        else:
            return None
        return _Finding(
            "histone_peaks",
            f"{cause}. These appear to be peaks of a histone mark such as H3K27ac, which belong "
            "in `tracks`.",
            is_error=False,
        )


def _format_summary(quality: SampleQuality, has_expression: bool) -> str:
    depth = "depth unknown (no reads)"
    if quality["depth"] is not None:
        depth = (
            f"depth {quality['read_count']:,} reads in elements ({quality['depth']:,} per genome)"
        )
    open_promoters = _Proportion(quality["open_promoter_count"], quality["gene_count"])
    active_genes = _Proportion(quality["active_gene_count"], quality["gene_count"])
    subject = f"Quality of {quality['sample']}" if quality["sample"] else "Quality"
    return (
        f"{subject}: {depth}; open promoters {open_promoters}; genes "
        f"{'measured' if has_expression else 'predicted'} active {active_genes}."
    )


def log_low_depth_samples(qualities: Collection[SampleQuality]) -> None:
    """Log one warning that names every sample whose finding is "low_depth"."""
    depths = [
        f"{quality['sample']!r} ({quality['depth']:,})"
        for quality in qualities
        if quality["finding"] == "low_depth"
    ]
    if depths:
        log_warning(
            f"Depth is below {LOW_DEPTH:,} reads in elements per genome in {len(depths):,} of "
            f"{format_count(len(qualities), 'scored sample')}, so {_LOW_DEPTH_EFFECT}: "
            f"{', '.join(depths)}.",
            code="low_depth",
        )


def check_sample(
    linker: Linker, validate: bool = True, *, logs_low_depth: bool = True
) -> SampleQuality:
    """Log and return the summary of the linker's sample.

    A failed check raises UserError with the code "shallow_sample", "reversed_signal", "peak_subset"
    or "gene_subset". Without `validate`, it is a warning. A caller that disables
    `logs_low_depth` passes the results to `log_low_depth_samples`.
    """
    index = linker.activity_index
    checks = _SampleChecks(index)
    name = index.sample.name
    finding = checks.find_problem()
    if finding:
        message = f"Sample {name!r}: {finding.message}" if name else finding.message
        if finding.is_error and validate:
            remedy = "For a deliberate control, use `validate=False`."
            raise UserError(f"{message} {remedy}", code=finding.code)
        if logs_low_depth or finding.code != "low_depth":
            log_warning(message, code=finding.code)
    quality = SampleQuality(
        sample=name,
        element_count=len(linker.candidates.elements.intervals),
        read_count=checks.read_count,
        depth=checks.depth,
        gene_count=checks.open_promoters.total,
        open_promoter_count=checks.open_promoters.count,
        active_gene_count=int(linker.expression.is_active[checks.is_counted_gene].sum()),
        finding=finding.code if finding else None,
    )
    has_expression = index.sample.get_input(EXPRESSION) is not None
    log_info(_format_summary(quality, has_expression), code="sample_quality")
    return quality
