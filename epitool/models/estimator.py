"""The `Model` implementation for a user's scikit-learn classifier, which is never stored."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import expit

from epitool.errors import UserError, require
from epitool.features.base import FeatureColumn
from epitool.genome import FloatArray, IntArray
from epitool.models.base import Examples, FitContext, Model
from epitool.registry import ModelConfig

_PROBE_CLASS_SIZE = 100  # rows of each class in the trial fit
_MIN_PROBED_ROWS = 2000  # a smaller fit is too short to need a trial


def _create_seeded_estimator(factory: Callable[[], Any], seed: int) -> Any:
    """Create the estimator, with `seed` for each `random_state` that is unset, nested or not."""
    estimator = factory()
    if hasattr(estimator, "get_params"):
        seeds = {
            name: seed
            for name, value in estimator.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        }
        estimator.set_params(**seeds)
    return estimator


def _compute_scores(estimator: Any, values: FloatArray) -> FloatArray:
    has_probabilities = hasattr(estimator, "predict_proba")
    method = "predict_proba" if has_probabilities else "decision_function"
    output = np.asarray(getattr(estimator, method)(values), np.float64)
    expected_shape = (len(values), 2) if has_probabilities else (len(values),)
    description = f"{type(estimator).__name__}.{method}"
    require(
        output.shape == expected_shape,
        f"{description} returned shape {output.shape} for {len(values)} pairs, but must return "
        f"{expected_shape}.",
        code="invalid_output_shape",
    )
    require(not np.isnan(output).any(), f"{description} returned NaN.", code="invalid_model")
    return output[:, 1] if has_probabilities else expit(output)


def _check_output_shape(estimator: Any, values: FloatArray, labels: IntArray) -> None:
    """Fit on a few rows, so that a wrong shape is reported before the long fit."""
    rows = np.concatenate([np.flatnonzero(labels == label)[:_PROBE_CLASS_SIZE] for label in (0, 1)])
    # An estimator may need more rows than these. The full fit reports any other ValueError.
    with contextlib.suppress(ValueError):
        estimator.fit(values[rows], labels[rows])
        _compute_scores(estimator, values[rows])


class EstimatorModel(Model):
    threshold = 0.5

    def __init__(self, estimator: Any, columns: Sequence[FeatureColumn]) -> None:
        self._estimator = estimator
        self.columns = columns

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        assert context.factory is not None
        features = examples.pair_features
        labels = examples.pairs.labels.astype(np.int64)
        if len(labels) >= _MIN_PROBED_ROWS:
            trial = _create_seeded_estimator(context.factory, config.seed)
            _check_output_shape(trial, features.values, labels)
        estimator = _create_seeded_estimator(context.factory, config.seed)
        try:
            estimator.fit(features.values, labels)
        except ValueError as error:
            remedy = ""
            if np.isnan(features.values).any():
                remedy = " Absent features are NaN: if it needs numbers, add a SimpleImputer."
            raise UserError(
                f"{type(estimator).__name__}.fit failed: {str(error).splitlines()[0]}{remedy}",
                code="invalid_model",
            ) from error
        return cls(estimator, features.columns)

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: Any, device: str) -> Self:
        raise UserError("A scikit-learn classifier is not stored.", code="scores_only_run")

    def save(self, directory: Path) -> None:
        """Write nothing: only pickle could store an arbitrary estimator."""

    def score(self, examples: Examples) -> FloatArray:
        return _compute_scores(self._estimator, examples.pair_features.align_values(self.columns))
