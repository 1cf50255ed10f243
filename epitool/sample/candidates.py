"""A sample's candidate elements, each gene's active start site, and the pairs between them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from epitool.errors import UserError
from epitool.genome import BoolArray, IndexArray, StringArray
from epitool.genome.assemblies import get_contig_sort_key
from epitool.genome.genes import Genes
from epitool.genome.intervals import (
    GlobalCoordinates,
    Intervals,
    Peaks,
    cluster_overlaps,
    has_overlap,
    iter_overlaps,
    iter_range_indices,
)
from epitool.genome.pairs import Elements, Pairs
from epitool.sample.sample import ACCESSIBILITY, Sample
from epitool.sample.tracks import PeakTrack
from epitool.settings import ENHANCER_LENGTH, PROMOTER_LENGTH

ELEMENT_WIDTH = 500  # the minimum width, and the width around a summit
PROMOTER_MARGIN = 500  # an element within this distance of a start site is a promoter
_MAX_ELEMENT_WIDTH = 10_000  # a wider peak is a domain, and is split
_OUTLIER_FRACTION = 0.1  # of a file's peaks, which do not change how the others are treated
_BLOCK = 100_000  # pairs


@dataclass(frozen=True)
class CandidatePairs:
    """A batch of candidate pairs, with each pair's row in the elements and in the genes."""

    pairs: Pairs
    element_indices: IndexArray
    gene_indices: IndexArray

    def __getitem__(self, rows: BoolArray) -> "CandidatePairs":
        return CandidatePairs(self.pairs[rows], self.element_indices[rows], self.gene_indices[rows])


@dataclass(frozen=True)
class Candidates:
    elements: Peaks  # disjoint and sorted by position; the signal is accessibility
    are_input_peaks: bool  # whether the elements equal the user's peaks, signal included
    genes: Genes
    start_sites: Intervals  # one base per gene: the start site that is active in the sample
    has_read_counts: bool = False  # whether the elements' signal is a count of reads or fragments

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        peaks = sample.candidate_peaks
        if peaks is None:
            raise UserError(
                "Candidate elements require accessibility peaks. "
                "Pass a peak file of ATAC or DNase in addition to any reads or bigWig.",
                code="missing_peaks",
            )
        # A constant signal is a placeholder, as in a BED file whose scores are all 0.
        peaks = replace(peaks, has_signal=peaks.has_signal and bool(np.ptp(peaks.signal)))
        elements = _merge_windows(_build_peak_windows(peaks))
        track = sample.find_track(ACCESSIBILITY)
        if track is not None and not isinstance(track, PeakTrack):
            signal = track.sum_signal(elements.intervals)
            elements = replace(elements, signal=signal, has_signal=True)
            return cls.from_elements(sample, elements, track.has_read_counts)
        is_element = np.isin(peaks.intervals.compute_hashes(), elements.intervals.compute_hashes())
        is_unchanged = bool(is_element.mean() >= 1 - _OUTLIER_FRACTION)
        are_input_peaks = peaks.has_signal and is_unchanged and bool(peaks.signal.min() >= 0)
        return replace(cls.from_elements(sample, elements), are_input_peaks=are_input_peaks)

    @classmethod
    def from_elements(cls, sample: Sample, elements: Peaks, has_read_counts: bool = False) -> Self:
        """Use disjoint, position-sorted `elements` unchanged, with the sample's genes."""
        genes = sample.reference.genes
        if genes is None:
            raise UserError("Linking requires genes. Pass `genes`.", code="missing_input")
        start_sites = _select_active_start_sites(genes, elements)
        return cls(elements, False, genes, start_sites, has_read_counts)

    @cached_property
    def names(self) -> StringArray:
        """Each element's name: that of its strongest peak, or else its coordinates."""
        intervals = self.elements.intervals
        peak_names = [""] * len(intervals) if self.elements.name is None else self.elements.name
        rows = zip(peak_names, intervals.chrom, intervals.start.tolist(), intervals.end.tolist())
        names = [
            f"{chrom}:{start}-{end}" if name in ("", ".") else name
            for name, chrom, start, end in rows
        ]
        return np.array(names, object)

    @cached_property
    def classes(self) -> StringArray:
        """Each element's class: promoter, genic or intergenic."""
        coordinates = GlobalCoordinates()
        elements = coordinates.get_spans(self.elements.intervals)
        promoters = coordinates.get_spans(self.start_sites.widen(PROMOTER_MARGIN))
        classes = np.full(len(self.elements.intervals), "intergenic", object)
        classes[has_overlap(elements, coordinates.get_spans(self.genes.body))] = "genic"
        classes[has_overlap(elements, promoters)] = "promoter"
        return classes

    def iter_pairs(
        self,
        max_distance: int,
        *,
        genes: BoolArray | None = None,
        elements: BoolArray | None = None,
    ) -> Iterator[CandidatePairs]:
        """Pair each listed gene with every element whose midpoint is within `max_distance`.

        Genes are in order of position, as are a gene's elements, and no gene spans two blocks.
        `genes` and `elements` are masks that restrict the pairs. The promoter is the start site.
        """
        coordinates = GlobalCoordinates()
        midpoints = coordinates.get_midpoints(self.elements.intervals)
        sites = coordinates.get_midpoints(self.start_sites)
        element_rows = np.arange(len(midpoints)) if elements is None else np.flatnonzero(elements)
        gene_rows = np.argsort(sites, kind="stable")
        is_selected = self.genes.is_listed if genes is None else self.genes.is_listed & genes
        gene_rows = gene_rows[is_selected[gene_rows]]
        low = np.searchsorted(midpoints[element_rows], sites[gene_rows] - max_distance)
        high = np.searchsorted(midpoints[element_rows], sites[gene_rows] + max_distance, "right")
        for gene_ranks, element_ranks in iter_range_indices(low, high, _BLOCK):
            pairs = Pairs(
                _build_anchor(
                    self.elements.intervals, element_rows, element_ranks, ENHANCER_LENGTH
                ),
                _build_anchor(self.start_sites, gene_rows, gene_ranks, PROMOTER_LENGTH),
            )
            yield CandidatePairs(pairs, element_rows[element_ranks], gene_rows[gene_ranks])


def _build_anchor(
    intervals: Intervals, rows: IndexArray, ranks: IndexArray, length: int
) -> Elements:
    """Return `intervals[rows[ranks]]`. `ranks` starts at its minimum and ends at its maximum."""
    distinct = intervals[rows[ranks[0] : ranks[-1] + 1]]
    return Elements(ranks - ranks[0], distinct.compute_hashes(), length, distinct)


def _build_peak_windows(peaks: Peaks) -> Peaks:
    """Return a window around each summit. Without summits, peaks are only widened or split."""
    intervals = peaks.intervals
    width = intervals.end - intervals.start
    # Without a signal, the wider peak counts as the stronger.
    signal = peaks.signal if peaks.has_signal else width.astype(float)
    has_summits = bool((peaks.summit != intervals.midpoint).mean() > _OUTLIER_FRACTION)
    is_centered = has_summits | (width < ELEMENT_WIDTH)
    start = np.where(is_centered, np.maximum(peaks.summit - ELEMENT_WIDTH // 2, 0), intervals.start)
    width = np.where(is_centered, ELEMENT_WIDTH, width)

    window_counts = -(-width // _MAX_ELEMENT_WIDTH)
    rows = np.repeat(np.arange(len(intervals)), window_counts)
    index_in_peak = np.arange(len(rows)) - (np.cumsum(window_counts) - window_counts)[rows]
    windows = replace(
        intervals[rows],
        start=start[rows] + width[rows] * index_in_peak // window_counts[rows],
        end=start[rows] + width[rows] * (index_in_peak + 1) // window_counts[rows],
    )
    summit = np.where(is_centered[rows], peaks.summit[rows], windows.midpoint)
    name = None if peaks.name is None else peaks.name[rows]
    return replace(peaks, intervals=windows, signal=signal[rows], summit=summit, name=name)


def _merge_windows(windows: Peaks) -> Peaks:
    """Merge overlapping windows, keeping the signal and summit of the strongest.

    A sum would grow with the weak summits that a lenient peak call adds around every strong one.
    """
    intervals = windows.intervals
    contigs = tuple(sorted(intervals.contigs, key=get_contig_sort_key))
    index_by_name = {name: index for index, name in enumerate(contigs)}
    contig = np.array([index_by_name[name] for name in intervals.contigs])[intervals.contig]
    intervals = replace(intervals, contigs=contigs, contig=contig)

    clusters = cluster_overlaps(*GlobalCoordinates().get_spans(intervals))
    order = np.lexsort((windows.summit, -windows.signal, clusters))
    cluster_starts = np.flatnonzero(np.diff(clusters[order], prepend=-1))
    strongest = order[cluster_starts]
    return replace(
        windows,
        intervals=replace(
            intervals[strongest],
            start=np.minimum.reduceat(intervals.start[order], cluster_starts),
            end=np.maximum.reduceat(intervals.end[order], cluster_starts),
        ),
        signal=windows.signal[strongest],
        summit=windows.summit[strongest],
        name=None if windows.name is None else windows.name[strongest],
    )


def _select_active_start_sites(genes: Genes, elements: Peaks) -> Intervals:
    """Select each gene's start site nearest its most accessible summit, or else its first."""
    coordinates = GlobalCoordinates()
    sites = genes.start_sites
    if len(sites) == len(genes):
        return sites
    # Only the order of the signal counts. Reads fall roughly as this power of the rank.
    ranks = np.searchsorted(np.sort(-elements.signal), -elements.signal, "right")
    strength = ranks**-0.75
    accessibility = np.zeros(len(sites))
    for site_rows, element_rows in iter_overlaps(
        coordinates.get_spans(sites.widen(PROMOTER_MARGIN)),
        coordinates.get_spans(elements.intervals),
    ):
        distance = abs(sites.start[site_rows] - elements.summit[element_rows])
        weighted_signal = strength[element_rows] / (1 + distance / PROMOTER_MARGIN)
        np.maximum.at(accessibility, site_rows, weighted_signal)
    order = np.lexsort((-accessibility, genes.site_gene))
    return sites[order[np.diff(genes.site_gene[order], prepend=-1) > 0]]
