"""The context model: a calibrated ensemble of trees and perceptrons on the context features."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import expit

from epitool.features.base import FeatureColumn
from epitool.genome import FloatArray
from epitool.models.base import Examples, FitContext, Model
from epitool.models.context.ensemble import ContextEnsemble, make_views
from epitool.models.context.track_dropout import (
    SAMPLE_TYPE_COUNT,
    ContextCalibration,
    compute_sample_types,
)
from epitool.registry import ModelConfig

_LAST_SQUARE_ROOT_VERSION = 2  # of the model; its perceptrons read square roots of the features


@dataclass(frozen=True)
class ContextState:
    """The field names are stored in fits and model files."""

    columns: tuple[FeatureColumn, ...]
    # The calibration for the sample type that was most frequent in training.
    slope: float
    intercept: float
    threshold: float
    by_kind: tuple[tuple[int, ContextCalibration], ...] = ()  # per sample type seen in training


class ContextModel(Model):
    State = ContextState

    def __init__(self, config: ModelConfig, ensemble: ContextEnsemble, state: ContextState) -> None:
        self._ensemble = ensemble
        self.state = state
        self.columns = state.columns
        self.threshold = state.threshold
        default_calibration = [state.slope, state.intercept, state.threshold]
        self._calibrations = np.tile(default_calibration, (SAMPLE_TYPE_COUNT, 1))
        if state.by_kind and not config.uses_track_dropout:
            # Without track dropout, the model cannot interpret barriers from other evidence.
            self._calibrations[:] = np.nan
        for sample_type, calibration in state.by_kind:
            self._calibrations[sample_type] = astuple(calibration)

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        from epitool.models.context import training  # imports LightGBM, which scoring does not need

        result = training.fit_ensemble(config, examples, context.description)
        default = result.default_calibration
        state = ContextState(
            examples.shared_features.columns,
            default.slope,
            default.intercept,
            default.threshold,
            tuple(result.calibration_by_sample_type.items()),
        )
        return cls(config, result.ensemble, state)

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: ContextState, device: str) -> Self:
        square_root = config.version <= _LAST_SQUARE_ROOT_VERSION
        ensemble = ContextEnsemble.load(directory, make_views(state.columns), square_root)
        return cls(config, ensemble, state)

    def save(self, directory: Path) -> None:
        self._ensemble.save(directory)

    def _get_calibrations(self, examples: Examples) -> FloatArray:
        """Return (3, pairs): each pair's slope, intercept and threshold."""
        features = examples.pair_features
        return self._calibrations[compute_sample_types(features.values, features.columns)].T

    def score(self, examples: Examples) -> FloatArray:
        slopes, intercepts, _ = self._get_calibrations(examples)
        margins = self._ensemble.predict_margins(examples.pair_features.align_values(self.columns))
        return expit(slopes * margins + intercepts)

    def get_thresholds(self, examples: Examples) -> FloatArray:
        return self._get_calibrations(examples)[2]

    def compute_contributions(self, examples: Examples) -> FloatArray:
        slopes, intercepts, _ = self._get_calibrations(examples)
        values = examples.pair_features.align_values(self.columns)
        contributions = self._ensemble.compute_contributions(values)
        contributions *= slopes[:, None]
        contributions[:, -1] += intercepts
        return contributions
