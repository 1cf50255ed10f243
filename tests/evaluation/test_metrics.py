import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from epitool.evaluation import metrics

# The arrays (label, score, weight), with both classes and many ties.
TABLES = (
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(0, 6), st.integers(1, 4)), min_size=2, max_size=40
    )
    .map(np.transpose)
    .filter(lambda columns: np.ptp(columns[0]))
)


@given(TABLES)
def test_compute_metrics_equals_scikit_learn(table):
    label, score, weight = table
    actual = metrics.compute_metrics(label, score, score >= 3)
    assert actual["auroc"] == pytest.approx(roc_auc_score(label, score))
    assert actual["auprc"] == pytest.approx(average_precision_score(label, score))
    assert actual["f1"] == pytest.approx(f1_score(label, score >= 3))
    expected_auprc = average_precision_score(label, score, sample_weight=weight)
    assert metrics.compute_auprc(label, score, weight) == pytest.approx(expected_auprc)


@given(TABLES)
def test_find_best_f1_threshold_equals_exhaustive_search(table):
    label, score, weight = table
    f1 = {value: f1_score(label, score >= value, sample_weight=weight) for value in set(score)}
    threshold = metrics.find_best_f1_threshold(label, score, weight)
    assert f1[threshold] == pytest.approx(max(f1.values()))


@given(TABLES)
def test_compute_metrics_treats_weight_as_repeat_count(table):
    label, score, weight = table
    actual = metrics.compute_metrics(label, score, score >= 3, weight)
    label, score = np.repeat([label, score], weight, axis=1)
    expected = metrics.compute_metrics(label, score, score >= 3)
    for name in expected.keys() - {"pairs", "positives"}:
        assert actual[name] == pytest.approx(expected[name])


@given(TABLES)
def test_crispr_benchmark_metrics_equal_their_definitions(table):
    label, score, _ = table
    masks = [score >= threshold for threshold in sorted(set(score), reverse=True)]
    points = [(label[mask].sum() / label.sum(), label[mask].mean()) for mask in masks]
    segments = itertools.pairwise(points[:-2])
    area = sum((right[0] - left[0]) * (left[1] + right[1]) / 2 for left, right in segments)
    assert metrics.compute_benchmark_area(label, score) == pytest.approx(area)
    expected_precision = next(precision for recall, precision in points if recall >= 0.7)
    assert metrics.compute_metrics(label, score)["precision_at_70_recall"] == expected_precision


def test_compute_metrics_returns_none_for_one_class():
    actual = metrics.compute_metrics(np.zeros(3, int), np.arange(3.0))
    assert (actual["auroc"], actual["auprc"]) == (None, None)
    assert (actual["pairs"], actual["positives"]) == (3, 0)


def test_compute_promoter_metrics_averages_promoters_with_both_classes():
    label = np.array([1, 0, 0, 1, 0, 0])
    score = np.array([3.0, 2, 9, 8, 7, 1])
    actual = metrics.compute_promoter_metrics(label, score, np.array([0, 0, 1, 1, 1, 2]))
    assert (actual["promoters"], actual["auroc"], actual["top_hit"]) == (2, 0.75, 0.5)


def test_align_fold_ties_preserves_order_within_folds():
    fold = np.repeat([0, 1, 2], 4)
    score = np.array([0.1, 0.1, 0.1, 0.4, 0.3, 0.3, 0.2, 0.3, 1, 2, 3, np.nan])
    aligned = metrics.align_fold_ties(score, fold)
    assert len(set(aligned[[0, 1, 2, 4, 5, 7]])) == 1
    assert aligned[6] < aligned[0] < aligned[3]
    assert np.array_equal(aligned[8:], score[8:], equal_nan=True)
