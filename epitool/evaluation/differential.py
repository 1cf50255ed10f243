"""Normalization of accessibility across samples, and a test of differences between groups.

The test is limma's moderated t with a variance trend and a fold-change threshold (Smyth 2004;
McCarthy and Smyth 2009), on SciPy's distributions. Matrices are (features, samples).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from epitool.genome import BoolArray, FloatArray, IndexArray

_LOG2_VARIANCE_FACTOR = 1 / np.log(2) ** 2  # converts a variance of natural logarithms
# In a human genome, accessibility falls about as 1 / (rank + offset).
_RANK_OFFSET = 6000
_MAX_RANK_OFFSET_FRACTION = 0.25  # of the peak count
_IMPUTATION_ITERATIONS = 4
_PRIOR_COUNT = 1.0
_OFFSET_BIN_COUNT = 5  # wide bins, so that differential elements cannot dominate one
_OFFSET_TRIM_FRACTION = 0.3  # of each tail, as in edgeR's TMM
_MIN_BIN_SIZE = 200
_TREND_BIN_COUNT = 20
_BIOLOGICAL_VARIANCE = 0.1  # in squared log2 units; it only balances deep and shallow samples
_FOLD_CHANGE_PRIOR_VARIANCE = 0.5  # in squared log2 units
_MIN_VARIANCE = 1e-3  # of identical replicates, in squared log2 units
# The fold changes of the null hypothesis. They absorb the error of normalization, which is larger
# for censored ranks.
_NULL_COUNT_FOLD_CHANGE = 1.25
_NULL_RANK_FOLD_CHANGE = 1.5


@dataclass(frozen=True)
class LogSignal:
    """Log2 accessibility on one scale for all samples."""

    values: FloatArray
    counting_variance: FloatArray | None = None  # of each value, if it comes from a read count

    def __getitem__(self, rows: IndexArray | BoolArray) -> Self:
        variance = self.counting_variance
        return type(self)(self.values[rows], None if variance is None else variance[rows])


def normalize_peak_signal(
    signal: FloatArray, is_called: BoolArray, genome_share: float
) -> LogSignal:
    """Convert each sample's signal to a function of its rank, counted from the strongest peak.

    That rank changes neither with depth, nor with the units, nor with how many weak peaks were
    called. An uncalled element is censored: it gets the other samples' mean, or the sample's
    weakest peak's value if that is lower. `genome_share` is the samples' size in human genomes.
    """
    from scipy.stats import rankdata

    peak_counts = is_called.sum(axis=0)
    rank_offset = min(
        _RANK_OFFSET * genome_share, _MAX_RANK_OFFSET_FRACTION * np.median(peak_counts)
    )
    values = np.empty(signal.shape, np.float32)
    limits = -np.log2(peak_counts + rank_offset).astype(np.float32)
    values[:] = limits
    for sample, mask in enumerate(is_called.T):
        values[mask, sample] = -np.log2(rankdata(-signal[mask, sample]) + rank_offset)
    totals = values.sum(axis=1, dtype=float)
    for _ in range(_IMPUTATION_ITERATIONS):
        for sample, limit in enumerate(limits):
            rows = np.flatnonzero(~is_called[:, sample])
            other_totals = totals[rows] - values[rows, sample]
            values[rows, sample] = np.minimum(other_totals / (len(limits) - 1), limit)
            totals[rows] = other_totals + values[rows, sample]
    return LogSignal(values)


def _split_by_quantile(values: FloatArray, max_bin_count: int) -> list[IndexArray]:
    bin_count = min(max(len(values) // _MIN_BIN_SIZE, 1), max_bin_count)
    return np.array_split(np.argsort(values, kind="stable"), bin_count)


def normalize_counts(counts: FloatArray) -> LogSignal:
    """Convert read counts to log2 counts per million, without trends in abundance.

    A count is compared with its expectation from all samples, so that a zero in a shallow sample
    is no evidence. Samples differ in their fraction of background reads too, which shifts weak
    elements against strong ones: a trimmed mean per abundance bin removes that.
    """
    from scipy.stats import trim_mean

    depths = counts.sum(axis=0, dtype=float)
    fractions = counts.sum(axis=1, dtype=float) / depths.sum()
    abundance = np.log2(1e6 * (fractions + _PRIOR_COUNT / depths.sum()))
    bins = _split_by_quantile(abundance, _OFFSET_BIN_COUNT)
    centers = [np.median(abundance[rows]) for rows in bins]
    values = np.empty(counts.shape, np.float32)
    variance = np.empty(counts.shape, np.float32)
    for sample, depth in enumerate(depths):
        expected = fractions * depth + _PRIOR_COUNT
        ratios = np.log2((counts[:, sample] + _PRIOR_COUNT) / expected)
        offsets = [trim_mean(ratios[rows], _OFFSET_TRIM_FRACTION) for rows in bins]
        values[:, sample] = abundance + ratios - np.interp(abundance, centers, offsets)
        variance[:, sample] = _LOG2_VARIANCE_FACTOR / expected
    return LogSignal(values, variance)


@dataclass(frozen=True)
class Design:
    """The group index of each sample. Each group is compared with the mean of the other groups."""

    group_indices: IndexArray

    @property
    def group_sizes(self) -> IndexArray:
        return np.bincount(self.group_indices)

    @property
    def is_tested(self) -> BoolArray:
        """Whether each group has replicates, as has another group."""
        has_replicates = self.group_sizes > 1
        return has_replicates & (has_replicates.sum() > 1)

    def sum_groups(self, values: FloatArray) -> FloatArray:
        """Sum (features, samples) to (features, groups)."""
        return values @ np.eye(len(self.group_sizes), dtype=values.dtype)[self.group_indices]

    def average_groups(self, values: FloatArray) -> FloatArray:
        return self.sum_groups(values) / self.group_sizes.astype(values.dtype)


def average_others(values: FloatArray) -> FloatArray:
    """Return, for each column of (features, groups), the mean of the other columns."""
    return (values.sum(axis=1, keepdims=True) - values) / (values.shape[1] - 1)


def _compute_contrast_variance(group_variance: FloatArray) -> FloatArray:
    return group_variance + average_others(group_variance) / (group_variance.shape[1] - 1)


def estimate_fold_changes(signal: LogSignal, design: Design) -> FloatArray:
    """Return log2 fold changes, (features, groups), shrunk towards zero where reads are few."""
    means = design.average_groups(signal.values)
    fold_changes = means - average_others(means)
    if signal.counting_variance is not None:
        group_variance = design.average_groups(signal.counting_variance) / design.group_sizes
        fold_changes /= 1 + _compute_contrast_variance(group_variance) / _FOLD_CHANGE_PRIOR_VARIANCE
    return fold_changes


def moderate_variances(
    variances: FloatArray, degrees_of_freedom: int, abundance: FloatArray
) -> tuple[FloatArray, float]:
    """Shrink variances to their trend in abundance, and return them with their degrees of freedom.

    The prior is a scaled inverse chi-squared distribution, fitted by the moments of log variances.
    """
    from scipy.optimize import brentq
    from scipy.special import digamma, polygamma

    half = degrees_of_freedom / 2
    log_variances = np.log(variances) - digamma(half) + np.log(half)
    bins = _split_by_quantile(abundance, _TREND_BIN_COUNT)
    centers = [abundance[rows].mean() for rows in bins]
    trend = np.interp(abundance, centers, [log_variances[rows].mean() for rows in bins])
    excess = np.sum((log_variances - trend) ** 2) / max(len(trend) - len(bins), 1)
    excess -= polygamma(1, half)
    # The prior cannot hold more information than all features together.
    prior_half = half * len(variances)
    if excess > polygamma(1, prior_half):
        prior_half = brentq(lambda x: polygamma(1, x) - excess, 1e-6, prior_half)
    prior = np.exp(trend + digamma(prior_half) - np.log(prior_half))
    posterior = (half * variances + prior_half * prior) / (half + prior_half)
    return posterior, 2 * min(half + prior_half, half * len(variances))


def compute_p_values(signal: LogSignal, design: Design) -> FloatArray:
    """Test whether each group exceeds the others by more than the null's fold change.

    The p-values are one-sided, of shape (features, groups), and NaN for a group that is not tested.
    """
    from scipy.special import stdtr

    values = signal.values
    p_values = np.full((len(values), len(design.group_sizes)), np.nan)
    if not design.is_tested.any() or not len(values):
        return p_values
    weights = np.ones_like(values)
    null_fold_change = _NULL_RANK_FOLD_CHANGE
    if signal.counting_variance is not None:
        null_fold_change = _NULL_COUNT_FOLD_CHANGE
        weights /= signal.counting_variance + _BIOLOGICAL_VARIANCE
    group_weights = design.sum_groups(weights)
    means = design.sum_groups(weights * values) / group_weights
    residual_count = len(design.group_indices) - len(design.group_sizes)
    squares = weights * (values - means[:, design.group_indices]) ** 2
    variances = np.maximum(squares.sum(axis=1, dtype=float) / residual_count, _MIN_VARIANCE)
    variances, degrees_of_freedom = moderate_variances(
        variances, residual_count, values.mean(axis=1)
    )
    errors = np.sqrt(variances[:, None] * _compute_contrast_variance(1 / group_weights))
    statistics = (means - average_others(means) - np.log2(null_fold_change)) / errors
    p_values[:, design.is_tested] = stdtr(degrees_of_freedom, -statistics[:, design.is_tested])
    return p_values


def compute_fdr(p_values: FloatArray) -> FloatArray:
    """Apply the Benjamini-Hochberg procedure to all values that are not NaN, as one family."""
    from scipy.stats import false_discovery_control

    fdr = np.full(p_values.shape, np.nan)
    is_tested = ~np.isnan(p_values)
    if is_tested.any():
        fdr[is_tested] = false_discovery_control(p_values[is_tested])
    return fdr
