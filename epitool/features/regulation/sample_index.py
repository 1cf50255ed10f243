"""The per-sample inputs of the regulation features: activity, promoters and gene classes."""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

import numpy as np

from epitool.features.gene_lookup import CandidateLocator, TargetGenes, find_group_argmax
from epitool.features.range_queries import WeightedCoverage
from epitool.features.regulation.activity import (
    DNASE_CURVE,
    H3K27AC_CURVE,
    ActivityCurve,
    compute_activity,
    estimate_genome_share,
    find_background,
    impute_signal,
    rank_among,
    shrink_activity,
)
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.coverage import CoveredRegions
from epitool.genome.intervals import Intervals
from epitool.runtime.progress import log_warning
from epitool.sample.builtin import GenePrior, get_gene_prior
from epitool.sample.candidates import PROMOTER_MARGIN
from epitool.sample.sample import COHESIN, CTCF, H3K4ME3, H3K27AC, POLR2A, Sample, get_track_role
from epitool.sample.tracks import PeakTrack

# One line per gene: its symbol, its Ensembl id, and 1 or 0 for each of the two classes.
GENE_CLASSES_PATH = files("epitool.features.regulation") / "housekeeping.tsv"

_PROMOTER_RADIUS = 2000  # from a start site to an element that can be its promoter
_COMPETITOR_SATURATION = 2.0  # the activity at which a promoter competes with full weight
DEFAULT_GENE_LENGTH = 27_000  # of a typical human gene; used if the body is unknown
MIN_GENE_LENGTH = 50
_MIN_GENES_PER_MEGABASE = 1  # the sparsest human chromosome has three
_REFERENCE_ELEMENT_COUNT = 100_000  # the most accessible ones, among which other tracks are ranked
# How many of those count as marked. Beyond that rank, reads give background and peaks give nothing.
_MARKED_COUNTS = {H3K27AC: 45_000, H3K4ME3: 40_000, POLR2A: 20_000, CTCF: 25_000, COHESIN: 20_000}


@cache
def _read_gene_classes() -> tuple[set[str], set[str]]:
    """Return the symbols and ids of the ubiquitous genes, and those with a P2 promoter."""
    lines = GENE_CLASSES_PATH.read_text().upper().splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    ubiquitous, housekeeping = (
        {name for row in rows if row[column] == "1" for name in row[:2] if name}
        for column in (2, 3)
    )
    return ubiquitous, housekeeping


class HousekeepingGenes:
    """The packaged lists of genes that depend little on enhancers.

    Genes match by Ensembl id or by case-insensitive symbol, which covers most orthologs.
    """

    def __init__(self, ubiquitous_genes: frozenset[str] | None) -> None:
        """Read the lists. `ubiquitous_genes` replaces that of ubiquitously expressed genes."""
        self._ubiquitous, self._housekeeping = _read_gene_classes()
        if ubiquitous_genes is not None:
            self._ubiquitous = {symbol.upper() for symbol in ubiquitous_genes}

    def classify_genes(self, targets: TargetGenes) -> tuple[BoolArray, BoolArray]:
        """Return masks of the ubiquitously expressed genes and of those with a P2 promoter."""
        gene_names = list(zip(map(str.upper, targets.symbols), targets.gene_ids))
        return (
            np.array([not self._ubiquitous.isdisjoint(names) for names in gene_names], bool),
            np.array([not self._housekeeping.isdisjoint(names) for names in gene_names], bool),
        )


class RangeQueryArray:
    """A value per element, with constant-time sums and maxima over half-open index ranges."""

    # Sums are in fixed point, so that they do not depend on the order of the contigs.
    _UNIT = 2.0**-30

    def __init__(self, values: FloatArray) -> None:
        self.values = values
        self._padded = np.append(values, 0)
        self._prefix_sums = np.cumsum(np.rint(np.append(0, values) / self._UNIT).astype(np.int64))

    @property
    def total(self) -> float:
        return float(self._prefix_sums[-1] * self._UNIT)

    def get_values(self, indices: IndexArray) -> FloatArray:
        """Return the values at `indices`, and zero for the index -1."""
        return self._padded[indices]

    def sum_ranges(self, first: IndexArray, last: IndexArray) -> FloatArray:
        return (self._prefix_sums[last] - self._prefix_sums[first]) * self._UNIT

    def max_ranges(self, first: IndexArray, last: IndexArray) -> FloatArray:
        # Two ranges whose length is a power of two cover any range, so two lookups suffice.
        level = np.frexp(last - first)[1].astype(np.int64)
        row_offset = level * len(self._padded)
        length = (1 << level) >> 1
        table = self._sparse_table.ravel()
        return np.maximum(table[row_offset + first], table[row_offset + last - length])

    @cached_property
    def _sparse_table(self) -> FloatArray:
        """Row k holds the maximum of the 2 ** (k - 1) values from each index. Row 0 is zero."""
        table = np.zeros((len(self.values).bit_length() + 1, len(self._padded)), np.float32)
        table[1] = self._padded
        for level in range(2, len(table)):
            half = 2 ** (level - 2)
            table[level, :-half] = np.maximum(table[level - 1, :-half], table[level - 1, half:])
        return table


@dataclass(frozen=True)
class PromoterElements:
    """One row per start site."""

    element_indices: IndexArray  # of the candidate element that is its promoter, or -1
    activity: FloatArray  # that element's, attenuated by its distance from the start site


def warn_if_few_genes(locator: CandidateLocator) -> None:
    candidates = locator.candidates
    megabases = len(np.unique(locator.midpoint // 1_000_000))
    contigs = candidates.elements.intervals.get_used_contigs()
    gene_count = int(candidates.start_sites.is_on_chromosomes(contigs).sum())
    if gene_count < _MIN_GENES_PER_MEGABASE * megabases:
        log_warning(
            f"`genes` lists only {gene_count:,} genes for {megabases:,} Mb of peaks. Genes compete "
            "for elements, so a partial list inflates the scores. Provide all genes, and select "
            "some with `link(gene=NAME)`.",
            code="partial_gene_list",
        )


class SampleActivityIndex:
    """Range-query arrays over a sample's candidate elements. Positions are global coordinates."""

    def __init__(self, sample: Sample, locator: CandidateLocator) -> None:
        self.sample = sample
        self.locator = locator
        genes = locator.candidates.genes
        self.regions = CoveredRegions.from_spans(locator.start, locator.end)
        self.is_gene_covered = self.regions.contains(locator.gene_site)
        self.genome_share = estimate_genome_share(self.regions, locator.gene_site, genes.coding)
        self.accessibility = RangeQueryArray(self._compute_accessibility())

        # Promoters are counted as elements, and for coding genes only, so that a list with every
        # antisense RNA and pseudogene gives the same competition as a list without them.
        is_coding = genes.is_coding
        promoters = self.find_promoters(locator.gene_site[is_coding])
        has_element = promoters.element_indices >= 0
        promoter_activity = np.zeros(len(locator.midpoint))
        np.maximum.at(
            promoter_activity,
            promoters.element_indices[has_element],
            promoters.activity[has_element],
        )
        self.promoter_activity = RangeQueryArray(promoter_activity)
        competitor_weights = np.minimum(promoter_activity / _COMPETITOR_SATURATION, 1)
        self.competitors = RangeQueryArray(competitor_weights)
        self.is_enhancer = promoter_activity == 0
        self.gene_spans = locator.coordinates.get_spans(genes.body)
        self._coding_bounds = [np.sort(bound[is_coding]) for bound in self.gene_spans]

    def _compute_accessibility(self) -> FloatArray:
        locator = self.locator
        elements = locator.candidates.elements
        if not elements.has_signal:
            peaks = (self.sample.candidate_peaks or elements).intervals
            peak_spans = locator.coordinates.get_spans(peaks)
            signal = impute_signal((locator.start, locator.end), peak_spans, locator.gene_site)
            return compute_activity(signal, self.genome_share)
        activity = self.normalize_signal(elements.signal, DNASE_CURVE)
        if locator.candidates.has_read_counts:
            return shrink_activity(activity, elements.signal)
        return activity

    def normalize_signal(self, signal: FloatArray, curve: ActivityCurve) -> FloatArray:
        """Quantile-normalize a measured value per element to `curve`."""
        return compute_activity(signal, self.genome_share, curve) * ~find_background(signal)

    @cached_property
    def gene_prior(self) -> GenePrior:
        return get_gene_prior(self.locator.candidates.genes, self.sample.reference.is_human)

    def find_promoters(self, sites: IntArray) -> PromoterElements:
        """Find the promoter element of each start site.

        Annotated start sites are often 1 to 2 kb from the true ones, so nearby elements count.
        """
        locator = self.locator
        genes, elements = locator.find_overlaps(sites - _PROMOTER_RADIUS, sites + _PROMOTER_RADIUS)
        gap = np.maximum(
            locator.start[elements] - sites[genes], sites[genes] - locator.end[elements]
        )
        attenuation = np.interp(gap, (PROMOTER_MARGIN, _PROMOTER_RADIUS), (1, 0.1))
        attenuated_activity = self.accessibility.values[elements] * attenuation
        activity = np.zeros(len(sites))
        np.maximum.at(activity, genes, attenuated_activity)
        element_indices = find_group_argmax(len(sites), genes, elements, attenuated_activity)
        return PromoterElements(element_indices, activity)

    def integrate_track(self, name: str, windows: Intervals) -> FloatArray:
        """Sum a track's signal. A peak is weighted by its overlap, as its reads would be."""
        track = self.sample.tracks[name]
        if not isinstance(track, PeakTrack):
            return track.sum_signal(windows)
        get_spans = self.locator.coordinates.get_spans
        coverage = WeightedCoverage(*get_spans(track.peaks.intervals), track.peaks.signal)
        return coverage.integrate(*get_spans(windows))

    def compute_track_activity(self, name: str, width: int) -> RangeQueryArray:
        """Compute a track's activity in a window of `width` bases around each element."""
        elements = self.locator.candidates.elements.intervals
        signal = self.integrate_track(name, elements.to_windows(width))
        is_reference = self.accessibility.values >= DNASE_CURVE(_REFERENCE_ELEMENT_COUNT)
        is_measured = self.sample.tracks[name].is_measured(elements)
        measured_share = self.genome_share * max(is_measured.mean(), 1 / len(elements))
        activity = H3K27AC_CURVE(rank_among(signal, is_reference & is_measured, measured_share))
        background = H3K27AC_CURVE(_MARKED_COUNTS[get_track_role(name)])
        return RangeQueryArray(np.maximum(activity - background, 0))

    def get_gene_bodies(self, targets: TargetGenes) -> tuple[IntArray, IntArray, IntArray]:
        """Return each gene's start, end and strand. An unknown body gets a default, unstranded."""
        start, end = (bound[targets.gene_indices] for bound in self.gene_spans)
        has_body = (targets.gene_indices >= 0) & (end - start >= MIN_GENE_LENGTH)
        sites = self.locator.coordinates.get_midpoints(targets.start_sites)
        return (
            np.where(has_body, start, sites - DEFAULT_GENE_LENGTH // 2),
            np.where(has_body, end, sites + DEFAULT_GENE_LENGTH // 2),
            np.where(has_body, self.locator.candidates.genes.strand[targets.gene_indices], 0),
        )

    def is_in_coding_gene(self, positions: IntArray) -> BoolArray:
        start_counts, end_counts = (
            np.searchsorted(bound, positions, "right") for bound in self._coding_bounds
        )
        return start_counts > end_counts
