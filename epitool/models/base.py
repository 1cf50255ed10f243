"""The interface of every model, and the helpers that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import numpy as np
from safetensors.numpy import load_file, save

from epitool import registry
from epitool.errors import UserError
from epitool.evaluation.splits import assign_inner_folds
from epitool.features.base import FeatureColumn, Features
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.motifs import Motif
from epitool.genome.pairs import Pairs
from epitool.models.augmentation import ShardRows
from epitool.registry import ModelConfig
from epitool.sample.sample import Sample

if TYPE_CHECKING:
    from epitool.models.neural.networks import Network

MIN_PLATT_SLOPE = 0.01
_ARRAYS_FILENAME = "arrays.safetensors"


@dataclass(frozen=True)
class Examples:
    """Pairs and their model inputs. The fields after `features` are used only in training."""

    pairs: Pairs
    features: Features | None = None
    fold: IntArray | None = None
    weight: FloatArray | None = None  # the inverse of each pair's sampling probability
    cell_index: IndexArray | None = None  # of each pair, among the training cell lines
    samples: tuple[Sample, ...] = ()  # by `cell_index`, if the model uses track dropout
    # Each pair's row in `features`, which a subset shares with its parent instead of copying.
    feature_rows: IndexArray | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, rows: Any) -> "Examples":
        def select_rows(values: Any) -> Any:
            return None if values is None else values[rows]

        return replace(
            self,
            pairs=self.pairs[rows],
            feature_rows=self.shared_rows[rows] if self.features else None,
            fold=select_rows(self.fold),
            weight=select_rows(self.weight),
            cell_index=select_rows(self.cell_index),
        )

    @property
    def shared_features(self) -> Features:
        """The uncopied feature matrix, which may include the rows of other pairs."""
        if self.features is None:
            raise UserError(
                "The model needs features. Run `compute_features()` first.", code="missing_features"
            )
        return self.features

    @property
    def shared_rows(self) -> IndexArray:
        """Each pair's row in `shared_features`."""
        return np.arange(len(self)) if self.feature_rows is None else self.feature_rows

    @cached_property
    def pair_features(self) -> Features:
        """The feature matrix with exactly one row per pair."""
        features = self.shared_features
        return features if self.feature_rows is None else features[self.feature_rows]


@dataclass(frozen=True)
class FitContext:
    """The device of a fit, and the stored results that it starts from."""

    description: str = ""  # identifies the fit in messages
    device: str = "auto"
    checkpoint_directory: Path = Path()
    pretrained_directory: Path | None = None  # holds a network's initial weights
    shards: ShardRows | None = None
    factory: Callable[[], Any] | None = None  # of a user's model


@dataclass(frozen=True)
class Epoch:
    epoch: int
    augmented: bool
    loss: float
    pairs_per_second: float


@dataclass(frozen=True)
class NoState:
    """The state of a model that stores everything in its files."""


class Model(ABC):
    """A fitted model consists of its `state`, which is stored as JSON, and the files it saves."""

    State: ClassVar[type] = NoState  # a frozen dataclass
    state: Any = NoState()
    threshold: float | None = None  # the minimum positive score, for a sample with all tracks
    columns: Sequence[FeatureColumn] = ()  # of the result of `compute_contributions`
    history: Sequence[Epoch] = ()

    @classmethod
    @abstractmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self: ...

    @classmethod
    @abstractmethod
    def load(cls, config: ModelConfig, directory: Path, state: Any, device: str) -> Self:
        """Load a model with a `State` instance. `directory` may be deleted after this returns."""

    @abstractmethod
    def save(self, directory: Path) -> None: ...

    @abstractmethod
    def score(self, examples: Examples) -> FloatArray:
        """Return float64 scores, higher for likelier pairs. No score depends on other pairs."""

    def compute_upper_bounds(self, examples: Examples) -> FloatArray:
        """Return values that `score` cannot exceed, from the result of `compute_bound_features`."""
        return np.full(len(examples), np.inf)

    def get_thresholds(self, examples: Examples) -> FloatArray:
        """Return each pair's minimum positive score, or NaN if the model has no threshold."""
        return np.full(len(examples), np.nan if self.threshold is None else self.threshold)

    @classmethod
    def compute_staged_scores(
        cls,
        config: ModelConfig,
        training: Examples,
        validation: Examples,
        tree_counts: Sequence[int],
    ) -> list[FloatArray]:
        """Fit on `training`, and score `validation` after each of the ascending `tree_counts`."""
        raise UserError(
            f"Model {config.model!r} does not support `tune`.", code="unsupported_model"
        )

    def compute_contributions(self, examples: Examples) -> FloatArray:
        """Return (pairs, columns + 1) terms of the log-odds. The last column is the base value."""
        raise UserError(
            "The model does not support feature contributions.", code="unsupported_model"
        )

    def extract_motifs(self, pairs: Pairs, seed: int) -> list[Motif]:
        """Return the motifs that activate a network's first layer in `pairs`."""
        raise UserError(
            "The model learns no motifs: it is not a network.", code="unsupported_model"
        )

    def get_network(self) -> "Network":
        raise UserError("The model is not a network.", code="unsupported_model")


# Takes the arguments of `load_model`.
type ModelLoader = Callable[[ModelConfig, Path, Any, str], Model]


def make_validation_masks(examples: Examples, fold_count: int) -> list[BoolArray]:
    """Return a mask per inner fold, omitting those that leave only one class for training."""
    assert examples.fold is not None
    inner_folds = assign_inner_folds(examples.pairs, examples.fold, fold_count)
    labels = examples.pairs.labels
    masks = [inner_folds == fold for fold in np.unique(inner_folds)]
    return [mask for mask in masks if 0 < labels[~mask].sum() < (~mask).sum()]


def load_model_class(name: str) -> type[Model]:
    return registry.import_object(registry.MODELS[name].class_path)


def load_model(config: ModelConfig, directory: Path, state: Any, device: str) -> Model:
    """Load a fitted model. `state` is its `State` as decoded JSON."""
    model_class = load_model_class(config.model)
    return model_class.load(config, directory, msgspec.convert(state, model_class.State), device)


def save_arrays(directory: Path, arrays: Mapping[str, Array]) -> None:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    (directory / _ARRAYS_FILENAME).write_bytes(save(contiguous))


def load_arrays(directory: Path) -> dict[str, Array]:
    return load_file(directory / _ARRAYS_FILENAME)


def fit_platt_scaling(
    margins: FloatArray, labels: IntArray, weights: FloatArray | None = None
) -> tuple[float, float]:
    """Return the slope and intercept that map `margins` to log-odds.

    `weights` corrects for the sampling of negatives.
    """
    # These imports are slow, and scoring does not need them.
    from scipy.special import logit
    from sklearn.linear_model import LogisticRegression

    regression = LogisticRegression(tol=1e-8, max_iter=1000).fit(margins[:, None], labels, weights)
    if regression.coef_[0, 0] > MIN_PLATT_SLOPE:
        return float(regression.coef_[0, 0]), float(regression.intercept_[0])
    # The margins are not predictive. Preserve their order, but map them to about the base rate.
    base_rate = np.average(labels, weights=weights)
    return MIN_PLATT_SLOPE, float(logit(base_rate) - MIN_PLATT_SLOPE * margins.mean())
