"""Boosting on merged rows, against LightGBM."""

import numpy as np
import pytest

from epitool.features.forest import Forest
from epitool.models.trees import boosting
from epitool.models.trees.histogram_boosting import train_model_text
from epitool.registry import TreeParameters


def simulate_features(rng, row_count):
    """Simulate 40 columns: continuous, signed, discrete, sparse, constant and incomplete."""
    normal = rng.normal(size=(8, row_count, 5))
    is_masked = rng.random((row_count, 5)) < 0.25
    columns = [
        normal[0],
        np.exp(normal[1]),
        -np.exp(normal[2]) * np.arange(5),
        (3 * normal[3]).round(),
        np.where(is_masked, abs(normal[4]), 0),
        np.minimum(np.exp(normal[5]), 0.5),
        np.where(is_masked, np.nan, normal[6] + np.arange(5) ** 2),
        np.where(is_masked[::-1], np.nan, normal[7] > 0),
    ]
    return np.hstack(columns).astype(np.float32)


@pytest.mark.parametrize(
    ("seed", "element_count", "depth"), [(0, 3000, 3), (1, 400, 3), (2, 900, 5)]
)
def test_train_model_text_matches_lightgbm(seed, element_count, depth):
    rng = np.random.default_rng(seed)
    elements, queries = np.split(simulate_features(rng, 2 * element_count), 2)
    values = elements[rng.integers(element_count, size=3000)]
    margins = np.nan_to_num(values, nan=2).clip(-2, 2) @ rng.normal(0, 0.4, values.shape[1])
    labels = (margins - np.median(margins) + rng.logistic(size=len(values)) > 1).astype(np.int8)
    settings = TreeParameters(trees=25, depth=depth, learning_rate=0.1)
    text = train_model_text(values, labels, settings)
    expected = boosting.predict_margins(
        boosting.train_booster(values, labels, settings, 0), queries
    )
    assert Forest.from_text(text, 40).predict_margins(queries) == pytest.approx(expected)
    booster = boosting.Booster(model_str=text)
    assert boosting.predict_margins(booster, queries) == pytest.approx(expected)


def test_train_model_text_predicts_base_rate_without_splits():
    values = np.ones((100, 2), np.float32)
    labels = (np.arange(100) < 20).astype(np.int8)
    text = train_model_text(values, labels, TreeParameters(trees=5, depth=3, learning_rate=0.1))
    assert Forest.from_text(text, 2).predict_margins(values) == pytest.approx(np.log(0.25))
    booster = boosting.Booster(model_str=text)
    assert boosting.predict_margins(booster, values) == pytest.approx(np.log(0.25))
