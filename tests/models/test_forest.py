"""Tree inference, against LightGBM's."""

import re
from dataclasses import replace

import numpy as np
import pytest

from epitool.features.forest import MAX_LEAVES, MAX_THRESHOLDS, Forest, ForestTooLargeError
from epitool.models.baselines.learned import _make_margin_predictor
from epitool.models.trees import boosting
from epitool.registry import TreeParameters

COLUMN_COUNT = 6


def train_example_booster(row_count=3000, depth=5, tree_count=20):
    """Return a booster, and inputs that have NaN also in columns where its training had none."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5000, COLUMN_COUNT)).round(1).astype(np.float32)
    labels = (np.sin(3 * values[:, :5]).sum(1) > 0).astype(int)
    values[:, :3][rng.random((5000, 3)) < 0.2] = np.nan
    settings = TreeParameters(trees=tree_count, depth=depth, learning_rate=0.1)
    booster = boosting.train_booster(
        values[:row_count], labels[:row_count], settings, 0, min_data_in_leaf=5
    )
    values[rng.random(values.shape) < 0.1] = np.nan
    return booster, values


def to_forest(booster):
    return Forest.from_text(booster.model_to_string(), COLUMN_COUNT)


def check_margins(forest, values, expected):
    assert forest.predict_margins(values) == pytest.approx(expected, abs=1e-12)
    contributions = forest.compute_contributions(values)
    assert contributions.sum(1) + forest.base_margin == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("row_count", [8, 3000])
def test_forest_matches_lightgbm(row_count):
    booster, values = train_example_booster(row_count)
    check_margins(to_forest(booster), values, boosting.predict_margins(booster, values))


@pytest.mark.parametrize("row_count", [8, 3000])
def test_from_mean_averages_remapped_forests(row_count):
    booster, values = train_example_booster(row_count)
    forest = to_forest(booster)
    mean_forest = Forest.from_mean([forest, forest.remap_columns(np.arange(COLUMN_COUNT)[::-1])])
    margins = [boosting.predict_margins(booster, view) for view in (values, values[:, ::-1])]
    check_margins(mean_forest, values, np.mean(margins, axis=0))


def test_compute_contributions_matches_shapley_values_for_stumps():
    booster, values = train_example_booster(depth=1)
    expected = boosting.predict_margins(booster, values, pred_contrib=True)[:, :-1]
    assert abs(expected).max() > 0.1
    assert to_forest(booster).compute_contributions(values) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected_text"),
    [
        (r"split_feature=\d", "split_feature=6", "split_feature=6"),
        (r"split_feature=\d", "split_feature=-1", "split_feature=-1"),
        (r"left_child=-?\d+", "left_child=0", "left_child"),
        (r"leaf_value=\S+", "leaf_value=nan", "leaf_value"),
        (r"decision_type=\d+", "decision_type=1", "decision_type=1"),
        (r"end of trees", "", "truncated"),
    ],
)
def test_from_text_rejects_corrupt_trees(pattern, replacement, expected_text):
    text = re.sub(pattern, replacement, train_example_booster()[0].model_to_string(), count=1)
    with pytest.raises(ValueError, match=expected_text):
        Forest.from_text(text, COLUMN_COUNT)


def test_from_text_rejects_too_many_leaves():
    with pytest.raises(ForestTooLargeError, match=f"leaves.* {MAX_LEAVES}"):
        to_forest(train_example_booster(depth=8)[0])


def test_forest_rejects_too_many_thresholds():
    forest = to_forest(train_example_booster()[0])
    splits = forest.splits.copy()
    splits["column"] = 0
    splits["threshold"] = np.arange(len(splits))
    with pytest.raises(ForestTooLargeError, match=f"{len(splits)} .* {MAX_THRESHOLDS}"):
        replace(forest, splits=splits)


def test_predict_margins_rejects_too_few_columns():
    booster, values = train_example_booster()
    with pytest.raises(ValueError, match=r"columns.* 2$"):
        to_forest(booster).predict_margins(values[:, :2])


@pytest.mark.parametrize("depth", [3, 8])
def test_margin_predictor_matches_lightgbm_at_any_depth(depth):
    booster, values = train_example_booster(depth=depth, tree_count=5)
    actual = _make_margin_predictor(booster.model_to_string(), values.shape[1])(values)
    assert np.array_equal(actual, boosting.predict_margins(booster, values))


def test_iter_staged_margins_matches_separate_fits():
    booster, values = train_example_booster(depth=2, tree_count=30)
    for tree_count, margins in zip([5, 30], boosting.iter_staged_margins(booster, values, [5, 30])):
        reference, _ = train_example_booster(depth=2, tree_count=tree_count)
        assert margins == pytest.approx(boosting.predict_margins(reference, values))
