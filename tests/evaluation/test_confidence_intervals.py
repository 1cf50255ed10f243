import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score

from epitool.audit.findings import RunFinding
from epitool.evaluation.confidence_intervals import Jackknife
from tests.evaluation import calibration


def test_estimate_difference_equals_naive_jackknife():
    rng = np.random.default_rng(0)
    label = np.tile([1, 0, 0], 80)
    group = np.arange(240) // 24
    score = 2 * label + rng.normal(size=240)
    baseline = label + rng.normal(size=240)

    def compute_difference(mask):
        auprc = average_precision_score(label[mask], score[mask])
        return auprc - average_precision_score(label[mask], baseline[mask])

    value = compute_difference(group >= 0)
    replicates = np.array([compute_difference(group != left_out) for left_out in range(10)])
    margin = stats.t.ppf(0.975, 9) * np.sqrt(0.9 * np.sum((replicates - value) ** 2))
    estimate = Jackknife(label, group).estimate_difference(score, baseline).auprc
    assert (estimate.low, estimate.high) == pytest.approx((value - margin, value + margin))


def test_estimate_areas_is_unchanged_by_duplicate_pairs():
    rng = np.random.default_rng(0)
    label = rng.integers(2, size=300)
    group = np.arange(300) % 15
    score = label + rng.normal(size=300)
    expected = Jackknife(label, group).estimate_areas(score).auroc
    actual = Jackknife(np.tile(label, 5), np.tile(group, 5)).estimate_areas(np.tile(score, 5)).auroc
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


def test_estimate_areas_omits_interval_if_one_group_dominates():
    group = np.concatenate([np.zeros(200, int), np.arange(200) % 40])
    label = np.tile([1, 0, 0], 134)[:400]
    assert Jackknife(label, group).estimate_areas(label + 0.0).auprc.low is None


def test_run_finding_is_calibrated_on_null_scores():
    coverage = []
    for positive_count, locus_count in ((5, 30), (150, 3), (20, 30), (50, 10), (150, 30)):
        counts = calibration.measure_calibration(positive_count, locus_count, benchmark_count=25)
        assert counts.false_positive_count <= 0.05 * counts.run_count
        assert bool(counts.coverage) == (positive_count >= 20 and locus_count > 3)
        coverage += counts.coverage
    assert (np.mean(coverage, axis=0) >= 0.9).all()


def test_run_finding_detects_skill():
    rng = np.random.default_rng(0)
    for _ in range(5):
        pairs = calibration.simulate_pairs(rng, 500, 100)
        score = 0.7 * pairs.label + rng.normal(size=len(pairs.label))
        finding = RunFinding.from_scores(pairs.label, score, {"constant": 0 * score}, pairs.locus)
        assert finding.beats_baselines
