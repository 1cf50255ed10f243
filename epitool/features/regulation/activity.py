"""Activity: an element's signal on one scale, for any assay, depth, species and peak caller.

Only the order of the signal counts. An element's rank in the whole sample is divided by the
sample's share of a genome, and its activity is that of K562's element of the resulting rank. The
share is estimated from the genes and bases that the peaks cover, so no contig name is read.
"""

from dataclasses import dataclass

import numpy as np

from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.genome.coverage import CoveredRegions
from epitool.genome.intervals import Spans

# The protein-coding genes and the bases that a whole human sample covers.
REFERENCE_GENE_COUNT = 18_500
_REFERENCE_BASE_COUNT = 2_700_000_000
_BASE_SHARE_WEIGHT = 0.3  # keeps the share of a gene desert above zero
_MARGINAL_FRACTION = 0.02  # the weakest elements barely passed the caller's cutoff, and fade to 0
_HALF_EVIDENCE_COUNT = 2.0  # the read count at which an element keeps half of its activity

# The weights of log(peak bases) within each distance of an element, and of lying at a start site.
_DENSITY_WEIGHTS = {0: 1.0, 1500: 0.5, 10_000: 0.25}
_PROMOTER_WEIGHT = 1.0
_PROMOTER_MARGIN = 250


@dataclass(frozen=True)
class ActivityCurve:
    """Reads per million as a function of rank, interpolated linearly on log-log axes."""

    ranks: tuple[float, ...]
    reads: tuple[float, ...]

    def __call__(self, rank: FloatArray | float) -> FloatArray:
        return np.exp(np.interp(np.log(rank), np.log(self.ranks), np.log(self.reads)))


# Points of ABC's reference for quantile normalization (EnhancersQNormRef.K562.txt; Fulco et al.
# 2019, Nasser et al. 2021). It ends near rank 150,000; the last point extrapolates it towards zero.
_RANKS = (16, 162, 1622, 8109, 16_218, 32_436, 48_654, 81_090, 113_527, 145_963, 400_000)
DNASE_CURVE = ActivityCurve(
    _RANKS, (101, 52.4, 25.0, 11.3, 6.66, 3.40, 2.15, 1.17, 0.73, 0.44, 0.01)
)
H3K27AC_CURVE = ActivityCurve(
    _RANKS, (92.0, 52.5, 23.7, 9.83, 5.32, 2.25, 1.23, 0.51, 0.25, 0.10, 0.01)
)


def estimate_genome_share(
    regions: CoveredRegions, gene_sites: IntArray, coding: BoolArray | None
) -> float:
    """Estimate the size of a sample, in human genomes. `coding` is None without gene types.

    The number of strong peaks follows the number of genes, so a fly genome is 0.7 and not 0.05.
    Only a list with types can give more than 1, since non-coding genes would inflate the count.
    """
    is_covered = regions.contains(gene_sites)
    if coding is None:
        gene_share = min(int(is_covered.sum()) / REFERENCE_GENE_COUNT, 1.0)
    else:
        gene_share = int((is_covered & coding).sum()) / REFERENCE_GENE_COUNT
    base_share = min(regions.base_count / _REFERENCE_BASE_COUNT, 1.0)
    return gene_share + _BASE_SHARE_WEIGHT * max(base_share - gene_share, 0.0)


def compute_activity(
    signal: FloatArray, genome_share: float, curve: ActivityCurve = DNASE_CURVE
) -> FloatArray:
    """Evaluate `curve` at each element's rank. Ties get their mean. `signal` may be negative."""
    _, levels, tie_counts = np.unique(-signal, return_inverse=True, return_counts=True)
    by_rank = curve((np.arange(len(signal)) + 0.5) / genome_share)
    fraction_below = (np.arange(len(signal), 0, -1) - 0.5) / len(signal)
    by_rank *= np.minimum(fraction_below / _MARGINAL_FRACTION, 1) ** 2
    return (np.add.reduceat(by_rank, np.cumsum(tie_counts) - tie_counts) / tie_counts)[levels]


def find_background(signal: FloatArray) -> BoolArray:
    """Find the elements with the lowest signal, which is zero or the peak caller's cutoff.

    If most elements share a nonzero minimum, it is no cutoff, and none is background.
    """
    is_lowest = signal == signal.min()
    return is_lowest & (signal.min() == 0 or is_lowest.mean() <= 0.5)


def rank_among(signal: FloatArray, is_reference: BoolArray, genome_share: float) -> FloatArray:
    """Return genome-wide ranks among the reference elements. Zero signal gives infinity."""
    reference = np.sort(-signal[is_reference])
    min_ranks = np.searchsorted(reference, -signal, "left")
    max_ranks = np.searchsorted(reference, -signal, "right")
    ranks = np.maximum((min_ranks + max_ranks) / 2, 0.5) / genome_share
    return np.where(signal > 0, ranks, np.inf)


def shrink_activity(activity: FloatArray, read_counts: FloatArray) -> FloatArray:
    """Scale activity by its evidence: 1 read keeps 20%, 2 keep 50% and 10 keep 96%."""
    return activity * read_counts**2 / (read_counts**2 + _HALF_EVIDENCE_COUNT**2)


def impute_signal(elements: Spans, peaks: Spans, gene_sites: IntArray) -> FloatArray:
    """Order the elements of a peak file without signal, for `compute_activity`.

    Strong elements are wide, have several summits, lie in clusters, and lie at start sites. `peaks`
    are the file's rows, in any order; a peak that is repeated for each summit counts each time.
    """
    start, end = elements
    peak_widths = peaks[1] - peaks[0]
    peak_midpoints = (peaks[0] + peaks[1]) // 2
    order = np.argsort(peak_midpoints, kind="stable")
    peak_midpoints = peak_midpoints[order]
    cumulative_widths = np.append(0, np.cumsum(peak_widths[order]))
    median_width = np.median(peak_widths)
    signal = np.zeros(len(start))
    for flank, weight in _DENSITY_WEIGHTS.items():
        first = np.searchsorted(peak_midpoints, start - flank)
        last = np.searchsorted(peak_midpoints, end + flank)
        bases = cumulative_widths[last] - cumulative_widths[first]
        # A piece of a wide peak may contain no midpoint.
        signal += weight * np.log(np.where(bases > 0, bases, median_width))
    sites = np.sort(gene_sites)
    site_counts = np.searchsorted(sites, end + _PROMOTER_MARGIN)
    site_counts -= np.searchsorted(sites, start - _PROMOTER_MARGIN)
    return np.round(signal + _PROMOTER_WEIGHT * (site_counts > 0), 9)
