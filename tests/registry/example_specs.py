"""A feature set and a model that are added to epitool only through the registry."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from epitool.features.base import FeatureColumn, Features
from epitool.models.base import Model, load_arrays, save_arrays
from epitool.registry import FeatureSpec, ModelSpec, ReceptiveField

FLANK = 5000


class NearbySignal:
    def __init__(self, sample):
        self.tracks = sample.tracks
        regions = ("enhancer", "promoter")
        self.columns = tuple(
            FeatureColumn(name, region, "nearby") for name in self.tracks for region in regions
        )

    def __call__(self, pairs):
        values = [
            np.log1p(track.sum_signal(elements.pair_intervals.widen(FLANK)))
            for track in self.tracks.values()
            for elements in pairs.anchors
        ]
        return Features(self.columns, np.column_stack(values).astype(np.float32))


@dataclass(frozen=True)
class LinearState:
    columns: tuple[FeatureColumn, ...]
    intercept: float


class Linear(Model):
    State = LinearState

    def __init__(self, weights, state):
        self.weights = weights
        self.state = state

    @classmethod
    def fit(cls, config, examples, context):
        regression = LogisticRegression().fit(examples.pair_features.values, examples.pairs.labels)
        state = LinearState(examples.pair_features.columns, float(regression.intercept_[0]))
        return cls(regression.coef_[0].astype(float), state)

    @classmethod
    def load(cls, config, directory, state, device):
        return cls(load_arrays(directory)["weights"], state)

    def save(self, directory):
        save_arrays(directory, {"weights": self.weights})

    def score(self, examples):
        values = examples.pair_features.align_values(self.state.columns)
        return expit(values @ self.weights + self.state.intercept)


NEARBY = FeatureSpec(
    "nearby", f"{__name__}:NearbySignal", ReceptiveField(flank=FLANK), required_inputs=("tracks",)
)
LINEAR = ModelSpec("linear", f"{__name__}:Linear", "features", feature_sets=("nearby",))
