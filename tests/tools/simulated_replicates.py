"""Negative binomial replicates, with and without planted differences."""

import numpy as np

from epitool.evaluation.differential import normalize_counts, normalize_peak_signal


def simulate_counts(seed, depths, dispersion, fold_changes, abundance=None):
    """Draw (elements, samples) counts. A depth is the mean count of an element of abundance 1."""
    random = np.random.default_rng(seed)
    element_count = len(fold_changes)
    if abundance is None:
        abundance = random.lognormal(0, 1.1, element_count)
    means = np.outer(abundance, depths * random.uniform(0.6, 1.6, len(depths))) * fold_changes
    dispersions = dispersion * random.lognormal(0, 0.5, (element_count, 1))
    return random.poisson(random.gamma(1 / dispersions, means * dispersions))


def call_peaks(counts):
    """Call the strongest 70% of each sample's elements, if they have at least 8 reads."""
    return counts >= np.maximum(np.quantile(counts, 0.3, axis=0), 8)


def normalize_simulated(counts, has_counts):
    return (
        normalize_counts(counts)
        if has_counts
        else normalize_peak_signal(counts, call_peaks(counts), len(counts) / 120_000)
    )
