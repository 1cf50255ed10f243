"""Enrichment of fine-mapped variants in the elements that are specific to each sample.

The statistic is the posterior-weighted sum, over the elements that contain a variant, of the
sample's log activity minus the mean over all samples. Its null distribution comes from moving each
locus, as a unit, to elements matched for distance to a start site, mean accessibility and length.

The test is competitive: it compares samples with each other, given that a variant is in an element.
"""

from dataclasses import dataclass

import numpy as np

from epitool.genome import Array, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import CONTIG_BITS

RESAMPLE_COUNT = 2000
MAX_LOCUS_GAP = 250_000
DISTANCE_BIN_EDGES = (1_000, 10_000, 50_000)
MAX_ACCESSIBILITY_BIN_COUNT = 20
MAX_LENGTH_BIN_COUNT = 5
MIN_STRATUM_SIZE = 100
# Each sample is scaled to this mean before log1p, which makes the pseudocount independent of units.
MEAN_ACTIVITY = 5.0
# Bounds the resampling buffer, in float32 values.
MAX_BATCH_SIZE = 1 << 20
MIN_DEVIATION = 1e-6
MIN_SKEWNESS = 1e-3


@dataclass(frozen=True)
class Background:
    """The elements shared by all samples, stratified for matching. Reusable across traits.

    Attributes:
        contigs: (elements,) integer contig codes.
        starts: (elements,) 0-based starts.
        ends: (elements,) exclusive ends.
        strata: (elements,) stratum index of each element.
        residuals: (elements, samples) specificity, standardized within each stratum.
        deviations: (strata, samples) standard deviation of specificity in each stratum.
    """

    contigs: IndexArray
    starts: IntArray
    ends: IntArray
    strata: IndexArray
    residuals: FloatArray
    deviations: FloatArray


@dataclass(frozen=True)
class Enrichment:
    """One trait's result. Arrays have shape (samples,), and are NaN where nothing can be tested.

    Attributes:
        fold_changes: Geometric mean of relative activity at the variants, over the background's.
        z_scores: The statistic, in standard deviations from the mean of the null distribution.
        p_values: One-sided, for enrichment.
        variant_count: Variants with a positive posterior that are inside an element.
        locus_count: Loci that these variants form; the number of independent observations.
    """

    fold_changes: FloatArray
    z_scores: FloatArray
    p_values: FloatArray
    variant_count: int
    locus_count: int


def build_background(
    contigs: IndexArray,
    starts: IntArray,
    ends: IntArray,
    activities: FloatArray,
    tss_distances: Array,
) -> Background:
    """Stratify elements, and standardize each sample's specificity within the strata.

    Parameters:
        contigs: (elements,) non-negative integer contig codes.
        starts: (elements,) 0-based starts. Elements are disjoint, sorted by contig and start.
        ends: (elements,) exclusive ends.
        activities: (elements, samples) linear signal, 0 without a peak, in any unit per sample.
        tss_distances: (elements,) bases to the nearest start site; inf on a contig without genes.

    Raises:
        ValueError: For fewer than 2 samples, invalid activities, or unsorted elements.
    """
    if activities.shape[1] < 2:
        raise ValueError(f"activities has {activities.shape[1]} samples; the minimum is 2")
    if not (np.isfinite(activities).all() and (activities >= 0).all()):
        raise ValueError("activities must be finite and non-negative")
    has_signal = activities.any(axis=0)
    if not has_signal.all():
        raise ValueError(f"activities is 0 throughout columns {np.flatnonzero(~has_signal)}")
    if (_encode_positions(contigs, starts)[1:] < _encode_positions(contigs, ends)[:-1]).any():
        raise ValueError("elements must be disjoint and sorted by contigs, then starts")

    log_activities = np.log1p(activities * (MEAN_ACTIVITY / activities.mean(axis=0)))
    accessibility = log_activities.mean(axis=1)
    specificity = log_activities - accessibility[:, None]
    strata: IndexArray = np.digitize(tss_distances, DISTANCE_BIN_EDGES)
    strata = _split_strata(strata, accessibility, MAX_ACCESSIBILITY_BIN_COUNT)
    # A long element contains more variants by chance, and length differs between samples.
    strata = _split_strata(strata, ends - starts, MAX_LENGTH_BIN_COUNT)
    centered = specificity - _compute_stratum_means(specificity, strata)[strata]
    deviations = np.sqrt(_compute_stratum_means(centered**2, strata))
    deviations[deviations < MIN_DEVIATION] = 0
    residuals = centered / np.maximum(deviations, MIN_DEVIATION)[strata]
    return Background(
        contigs=contigs,
        starts=starts,
        ends=ends,
        strata=strata,
        residuals=np.ascontiguousarray(residuals, dtype=np.float32),
        deviations=deviations.astype(np.float32),
    )


def compute_trait_enrichment(
    background: Background,
    contigs: IndexArray,
    positions: IntArray,
    posteriors: FloatArray,
    *,
    resample_count: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> Enrichment:
    """Test one trait's variants in every sample. The result does not depend on row order.

    Parameters:
        background: The result of `build_background`.
        contigs: (variants,) contig codes as in `background`; -1 for an unknown contig.
        positions: (variants,) 0-based positions. List each variant once.
        posteriors: (variants,) posterior probabilities.
        resample_count: Draws from which the moments of the null distribution are estimated.
        seed: Seed of the draws.
    """
    containing = _find_containing_elements(background, contigs, positions)
    is_counted = (containing >= 0) & (posteriors > 0)
    if not is_counted.any():
        missing = np.full(background.residuals.shape[1], np.nan)
        return Enrichment(missing, missing, missing, variant_count=0, locus_count=0)

    elements, inverse = np.unique(containing[is_counted], return_inverse=True)
    weights = np.bincount(inverse, posteriors[is_counted])
    keys = _encode_positions(background.contigs[elements], background.starts[elements])
    loci = np.concatenate([[0], np.cumsum(np.diff(keys) > MAX_LOCUS_GAP)])
    scales = weights[:, None] * background.deviations[background.strata[elements]]
    observed = (scales * background.residuals[elements]).sum(axis=0)

    generator = np.random.default_rng(seed)
    moved = _resample_loci(background, elements, weights, loci, resample_count, generator)
    null = _sum_residuals(background.residuals, moved, scales.astype(np.float32))
    null_mean = null.mean(axis=0)
    null_deviation = null.std(axis=0)
    null_deviation[null_deviation == 0] = np.nan
    z_scores = (observed - null_mean) / null_deviation
    skewness = (((null - null_mean) / null_deviation) ** 3).mean(axis=0)
    return Enrichment(
        fold_changes=np.exp((observed - null_mean) / weights.sum()),
        z_scores=z_scores,
        p_values=_compute_tail_probabilities(z_scores, skewness),
        variant_count=int(is_counted.sum()),
        locus_count=int(loci[-1]) + 1,
    )


def _encode_positions(contigs: IndexArray, positions: IntArray) -> IntArray:
    """Return int64 keys that sort by contig, then position."""
    return (contigs.astype(np.int64) << CONTIG_BITS) + positions


def _find_containing_elements(
    background: Background, contigs: IndexArray, positions: IntArray
) -> IndexArray:
    """Return the index of the element that contains each position, or -1."""
    start_keys = _encode_positions(background.contigs, background.starts)
    indices = np.searchsorted(start_keys, _encode_positions(contigs, positions), side="right") - 1
    is_inside = (background.contigs[indices] == contigs) & (positions < background.ends[indices])
    return np.where(is_inside, indices, -1)


def _split_strata(strata: IndexArray, values: Array, max_bin_count: int) -> IndexArray:
    """Split each stratum at quantiles of `values`, and renumber from 0. Ties share a stratum."""
    refined = strata * max_bin_count
    order = np.argsort(strata.astype(np.int16), kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        bin_count = min(max(len(members) // MIN_STRATUM_SIZE, 1), max_bin_count)
        edges = np.quantile(values[members], np.arange(1, bin_count) / bin_count)
        refined[members] += np.searchsorted(edges, values[members])
    return (np.cumsum(np.bincount(refined) > 0) - 1)[refined]


def _compute_stratum_means(values: FloatArray, strata: IndexArray) -> FloatArray:
    """Return the (strata, samples) means of (elements, samples) values."""
    sums = np.column_stack([np.bincount(strata, column) for column in values.T])
    return np.asarray(sums / np.bincount(strata)[:, None])


def _resample_loci(
    background: Background,
    elements: IndexArray,
    weights: FloatArray,
    loci: IndexArray,
    resample_count: int,
    generator: np.random.Generator,
) -> IndexArray:
    """Return (resamples, elements) indices of the elements that replace `elements`.

    A locus's element of largest weight moves within its stratum. The others keep their index offset
    from it, which preserves the correlation of neighbors; standardized residuals match them.
    """
    leads = elements[np.lexsort((-weights, loci))[np.flatnonzero(np.diff(loci, prepend=-1))]]
    members = np.argsort(background.strata.astype(np.int16), kind="stable")
    sizes = np.bincount(background.strata)
    offsets = np.cumsum(sizes) - sizes
    lead_strata = background.strata[leads]
    draws = generator.integers(sizes[lead_strata], size=(resample_count, len(leads)))
    shifts = members[offsets[lead_strata] + draws] - leads
    return (elements + shifts[:, loci]) % len(members)


def _sum_residuals(residuals: FloatArray, indices: IndexArray, scales: FloatArray) -> FloatArray:
    """Return the (resamples, samples) sums of `residuals[indices] * scales`, in batches."""
    batch_size = max(MAX_BATCH_SIZE // scales.size, 1)
    sums = np.empty((len(indices), residuals.shape[1]))
    for start in range(0, len(indices), batch_size):
        batch = slice(start, start + batch_size)
        sums[batch] = np.einsum("res,es->rs", residuals.take(indices[batch], axis=0), scales)
    return sums


def _compute_tail_probabilities(z_scores: FloatArray, skewness: FloatArray) -> FloatArray:
    """Return the upper tail of a standardized gamma distribution (Pearson type III).

    Unlike an empirical p-value, it has no lower bound of 1 / resample_count. Negative skewness
    would bound the upper tail, so it is replaced by the conservative, nearly normal case.
    """
    from scipy import special

    shape = 4 / np.maximum(skewness, MIN_SKEWNESS) ** 2
    return np.asarray(special.gammaincc(shape, np.maximum(shape + z_scores * np.sqrt(shape), 0)))
