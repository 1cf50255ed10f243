import numpy as np
import pytest
from scipy import stats

from epitool.evaluation.differential import (
    Design,
    LogSignal,
    compute_fdr,
    compute_p_values,
    estimate_fold_changes,
    moderate_variances,
    normalize_counts,
    normalize_peak_signal,
)
from tests.tools.simulated_replicates import normalize_simulated, simulate_counts

PAIR = Design(np.array([0, 1]))


def test_normalize_peak_signal_ignores_units_and_peak_count():
    signal = np.random.default_rng(0).lognormal(size=2000)
    matrix = np.column_stack([signal, np.log(signal) - 3])
    is_called = np.column_stack([signal > 0, signal > np.quantile(signal, 0.75)])
    fold_changes = estimate_fold_changes(normalize_peak_signal(matrix, is_called, 0.01), PAIR)
    assert (fold_changes[is_called[:, 1]] == 0).all()
    assert abs(fold_changes).max() < 1e-6


def test_normalize_peak_signal_finds_strong_uncalled_element():
    signal = np.tile(np.arange(1000.0)[:, None], 2)
    is_called = np.ones(signal.shape, bool)
    is_called[[0, -1], 1] = False
    fold_changes = estimate_fold_changes(normalize_peak_signal(signal, is_called, 0.01), PAIR)
    assert fold_changes[-1, 0] > 4
    assert abs(fold_changes[0, 0]) < 0.01


def test_normalize_counts_corrects_depth_and_background():
    means = np.random.default_rng(0).lognormal(6, 1, 5000)
    counts = np.column_stack([10 * means, means + 100]).round()
    assert np.quantile(abs(estimate_fold_changes(normalize_counts(counts), PAIR)), 0.95) < 0.3


def test_estimate_fold_changes_shrinks_low_counts():
    counts = np.full((1000, 2), 50.0)
    counts[:2] = [[4, 0], [800, 200]]
    low, high = estimate_fold_changes(normalize_counts(counts), PAIR)[:2, 0]
    assert low < 1
    assert high == pytest.approx(2, abs=0.05)


def test_moderate_variances_recovers_prior():
    random = np.random.default_rng(0)
    abundance = random.uniform(size=50_000)
    prior = np.exp(-2 * abundance)
    variances = prior * 6 / random.chisquare(6, 50_000) * random.chisquare(4, 50_000) / 4
    posterior, degrees_of_freedom = moderate_variances(variances, 4, abundance)
    assert degrees_of_freedom == pytest.approx(10, abs=0.3)
    np.testing.assert_allclose(posterior, (4 * variances + 6 * prior) / 10, rtol=0.1)


def test_compute_p_values_is_uniform_at_null_boundary():
    values = np.random.default_rng(0).normal(size=(5000, 7)) + np.log2([1.5] * 2 + [1] * 5)
    p_values = compute_p_values(LogSignal(values), Design(np.array([0, 0, 1, 1, 1, 2, 2])))
    assert stats.kstest(p_values[:, 0], "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("groups", "expected"),
    [([0, 1, 2], [False] * 3), ([0, 0, 1], [False] * 2), ([0, 0, 1, 1, 2], [True, True, False])],
)
def test_compute_p_values_requires_replicates_on_both_sides(groups, expected):
    values = np.random.default_rng(0).normal(size=(50, len(groups)))
    fdr = compute_fdr(compute_p_values(LogSignal(values), Design(np.array(groups))))
    assert (np.isfinite(fdr) == expected).all()


@pytest.mark.parametrize("has_counts", [True, False])
def test_compute_fdr_reports_only_planted_differences(has_counts):
    design = Design(np.repeat([0, 1], 3))

    def find_differences(seed, fold_changes):
        counts = simulate_counts(seed, [15, 15, 15, 60, 60, 60], 0.05, fold_changes)
        return compute_fdr(compute_p_values(normalize_simulated(counts, has_counts), design)) < 0.05

    fold_changes = np.ones((3000, 6))
    assert sum(find_differences(seed, fold_changes).any() for seed in range(40)) <= 2
    fold_changes[:100, :3] = 8
    is_detected = find_differences(0, fold_changes)
    # Ranks are tested against a larger fold change than counts.
    assert is_detected[:100, 0].mean() > (0.8 if has_counts else 0.7)
    assert is_detected[100:].sum() <= 5
