"""The per-gene columns from which expression is predicted: accessibility, marks and the prior."""

import numpy as np

from epitool.features.range_queries import IndexRanges
from epitool.features.regulation.sample_index import (
    DEFAULT_GENE_LENGTH,
    MIN_GENE_LENGTH,
    RangeQueryArray,
    SampleActivityIndex,
)
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.genome.intervals import Intervals
from epitool.sample.builtin import GenePrior
from epitool.sample.sample import H3K4ME3, H3K27AC, POLR2A

type GeneColumns = dict[str, FloatArray]
type _Offset = int | IntArray  # bases downstream of a start site

MARKS = (H3K27AC, H3K4ME3, POLR2A)
_MARK_REGIONS = ("promoter", "downstream", "downstream_5k", "body", "around")
MARK_COLUMNS = tuple(f"{mark}_{region}" for mark in MARKS for region in _MARK_REGIONS)
PRIOR_COLUMNS = ("prior_max", "tissue_match")

# Below this quantile, reads give background and peak calls give nothing, so values are tied.
_MIN_MARK_QUANTILE = 0.35
_OPEN_PROMOTER_ACTIVITY = 3.0
_RIDGE_PENALTY = 3000.0  # so that a chromosome or a region gets a weaker tissue match
_MIN_MATCH_GENE_COUNT = 50


def _get_windows(index: SampleActivityIndex, first: _Offset, last: _Offset) -> IndexRanges:
    """Return the bounds of the bases from `first` to `last`, relative to each start site."""
    is_reverse = index.locator.candidates.genes.strand < 0
    return np.where(is_reverse, -last, first), np.where(is_reverse, -first, last)


def _compute_transcribed_lengths(index: SampleActivityIndex) -> IntArray:
    """Return the bases from the start site to the 3' end, or a default for an unknown body."""
    start, end = index.gene_spans
    sites = index.locator.gene_site
    length = np.where(index.locator.candidates.genes.strand < 0, sites - start, end - sites)
    has_body = end - start >= MIN_GENE_LENGTH
    return np.where(has_body, np.maximum(length, MIN_GENE_LENGTH), DEFAULT_GENE_LENGTH)


def _compute_neighbor_columns(index: SampleActivityIndex, promoter: FloatArray) -> GeneColumns:
    """Count the other coding genes around each gene, and the fraction with an open promoter."""
    sites = index.locator.gene_site
    is_coding = index.locator.candidates.genes.is_coding
    coding_rows = np.flatnonzero(is_coding)
    coding_rows = coding_rows[np.argsort(sites[coding_rows], kind="stable")]
    openness = np.minimum(promoter / _OPEN_PROMOTER_ACTIVITY, 1) * is_coding
    coding_openness = RangeQueryArray(openness[coding_rows])
    columns = {}
    for kilobases in (2, 100, 500):
        first = np.searchsorted(sites[coding_rows], sites - 1000 * kilobases)
        last = np.searchsorted(sites[coding_rows], sites + 1000 * kilobases)
        neighbor_counts = (last - first - is_coding).astype(float)
        columns[f"genes_{kilobases}k"] = neighbor_counts
        if kilobases > 2:
            open_counts = coding_openness.sum_ranges(first, last) - openness
            columns[f"open_genes_{kilobases}k"] = (open_counts + 0.5) / (neighbor_counts + 1)
    return columns


def compute_accessibility_columns(index: SampleActivityIndex) -> GeneColumns:
    """Describe the accessibility at each gene's promoter, in its body and around it."""
    locator = index.locator

    def find_elements(first: _Offset, last: _Offset) -> IndexRanges:
        start, end = (locator.gene_site + bound for bound in _get_windows(index, first, last))
        return np.searchsorted(locator.end, start, "right"), np.searchsorted(locator.start, end)

    activity = index.accessibility
    length = _compute_transcribed_lengths(index)
    # The square root keeps a few strong elements from dominating a sum.
    root = RangeQueryArray(np.sqrt(activity.values) * np.minimum(activity.values, 1))
    enhancer_root = RangeQueryArray(root.values * index.is_enhancer)
    promoter = find_elements(-2000, 2000)
    body = find_elements(1000, np.maximum(length, 1001))
    columns = {
        "promoter_100": activity.max_ranges(*find_elements(-100, 100)),
        "promoter_500": activity.max_ranges(*find_elements(-500, 500)),
        "promoter_2k": activity.max_ranges(*promoter),
        "promoter_sum": root.sum_ranges(*promoter),
        "upstream_2k": root.sum_ranges(*find_elements(-2000, -400)),
        "downstream_2k": root.sum_ranges(*find_elements(400, 2000)),
        "downstream_10k": root.sum_ranges(*find_elements(2000, 10_000)),
        "body_max": activity.max_ranges(*body),
        "body_density": root.sum_ranges(*body) * 10_000 / (length + 5000),
        "length": length.astype(float),
    }
    for kilobases in (10, 25, 100, 500):
        ranges = find_elements(-1000 * kilobases, 1000 * kilobases)
        columns[f"enhancers_{kilobases}k"] = enhancer_root.sum_ranges(*ranges)
    columns |= _compute_neighbor_columns(index, columns["promoter_500"].astype(float))
    columns["enhancers_per_gene"] = columns["enhancers_100k"] / (columns["genes_100k"] + 1)
    return columns


def compute_mark_columns(index: SampleActivityIndex) -> GeneColumns:
    """Describe each of MARKS that the sample has, at and after each start site.

    Values are quantiles among the covered coding genes, and NaN on a chromosome without the track.
    """
    sites = index.locator.candidates.start_sites
    length = np.clip(_compute_transcribed_lengths(index), 2000, 50_000)
    offsets: list[tuple[int, _Offset]]
    offsets = [(-1000, 1000), (0, 2000), (2000, 5000), (500, length + 500), (-10_000, 10_000)]
    # One query for all regions, since a track of reads is scanned once per query.
    bounds = np.concatenate([_get_windows(index, first, last) for first, last in offsets], axis=1)
    start, end = bounds + np.tile(sites.start, len(offsets))
    windows = Intervals(sites.contigs, np.tile(sites.contig, len(offsets)), start, end)
    columns = {}
    for mark in MARKS:
        if (name := index.sample.find_track_name(mark)) is None:
            continue
        is_measured = index.sample.tracks[name].is_measured(sites)
        is_reference = (
            is_measured & index.is_gene_covered & index.locator.candidates.genes.is_coding
        )
        densities = index.integrate_track(name, windows) / (end - start)
        for region, density in zip(_MARK_REGIONS, densities.reshape(len(offsets), -1)):
            reference = np.sort(density[is_reference])
            quantile = np.searchsorted(reference, density) / max(len(reference), 1)
            quantile = np.maximum(quantile, _MIN_MARK_QUANTILE)
            columns[f"{mark}_{region}"] = np.where(is_measured, quantile, np.nan)
    return columns


def compute_prior_columns(
    prior: GenePrior, probability: FloatArray, is_covered: BoolArray
) -> GeneColumns:
    """Describe each gene's expression in Roadmap in ways that do not penalize lineage genes.

    "prior_max" is its highest expression in any sample. "tissue_match" is how much more it is
    expressed in the samples that resemble this one: a ridge regression, over all covered genes, of
    `probability` (predicted without the prior) on Roadmap's principal components. The gene's mean
    is only a covariate, since as a feature it silences genes such as GATA1 in K562.
    """
    rows = prior.has_prior & is_covered
    weights = np.zeros(prior.components.shape[1])
    if rows.sum() >= _MIN_MATCH_GENE_COUNT:
        covariates = np.vander(prior.get_statistic("mean")[rows], 4)
        values = np.column_stack([prior.components[rows], probability[rows]])
        residuals = values - covariates @ np.linalg.lstsq(covariates, values)[0]
        products = residuals.T @ residuals
        penalty = _RIDGE_PENALTY * np.eye(len(weights))
        weights = np.linalg.solve(products[:-1, :-1] + penalty, products[:-1, -1])
    # Rounding removes the last bits, which depend on the order of the genes and on BLAS.
    return dict(
        zip(PRIOR_COLUMNS, (prior.get_statistic("max"), (prior.components @ weights).round(6)))
    )
