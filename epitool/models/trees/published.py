"""TargetFinder and PEP: boosted trees on all columns of a feature set."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from scipy.special import expit

from epitool.features.base import FeatureColumn, Features
from epitool.genome import FloatArray, IntArray
from epitool.models.base import Examples, FitContext, Model, load_arrays, save_arrays
from epitool.models.trees import boosting, words
from epitool.registry import ModelConfig

TREES_FILENAME = "trees.txt"
_TREE_TO_SPLIT_COLUMN_RATIO = 4


@dataclass(frozen=True)
class TreeState:
    columns: tuple[FeatureColumn, ...]


def _to_numeric_features(features: Features, word_vectors: dict[str, FloatArray]) -> Features:
    return words.embed_regions(features.dna, word_vectors) if features.dna else features


class _TreeModel(Model):
    State = TreeState
    threshold = 0.5

    def __init__(
        self, booster: boosting.Booster, word_vectors: dict[str, FloatArray], state: TreeState
    ) -> None:
        self.booster = booster
        self.word_vectors = word_vectors
        self.state = state
        self.columns = state.columns

    @staticmethod
    @abstractmethod
    def get_published_parameters(column_count: int, labels: IntArray) -> dict[str, Any]:
        """Return the LightGBM equivalents of the parameters in the model's paper."""

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        features = examples.pair_features
        labels = examples.pairs.labels
        word_vectors = words.fit_vectors(features.dna, config.seed) if features.dna else {}
        features = _to_numeric_features(features, word_vectors)
        parameters = cls.get_published_parameters(len(features.columns), labels)
        booster = boosting.train_booster(
            features.values, labels, config.trees, config.seed, **parameters
        )
        return cls(booster, word_vectors, TreeState(features.columns))

    @classmethod
    def compute_staged_scores(
        cls,
        config: ModelConfig,
        training: Examples,
        validation: Examples,
        tree_counts: Sequence[int],
    ) -> list[FloatArray]:
        model = cls.fit(config, training, FitContext())
        values = model._get_values(validation)
        return list(boosting.iter_staged_margins(model.booster, values, tree_counts))

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: TreeState, device: str) -> Self:
        return cls(boosting.load_booster(directory / TREES_FILENAME), load_arrays(directory), state)

    def save(self, directory: Path) -> None:
        boosting.save_booster(self.booster, directory / TREES_FILENAME)
        save_arrays(directory, self.word_vectors)

    def _get_values(self, examples: Examples) -> FloatArray:
        features = _to_numeric_features(examples.pair_features, self.word_vectors)
        return features.align_values(self.columns)

    def score(self, examples: Examples) -> FloatArray:
        return expit(boosting.predict_margins(self.booster, self._get_values(examples)))

    def compute_contributions(self, examples: Examples) -> FloatArray:
        return boosting.predict_margins(self.booster, self._get_values(examples), pred_contrib=True)


class TargetFinder(_TreeModel):
    @staticmethod
    def get_published_parameters(column_count: int, labels: IntArray) -> dict[str, Any]:
        # LightGBM builds a histogram for every column that a tree may use. So each tree samples a
        # small set of columns, and each split samples from that set.
        columns_per_split = max(int(math.log2(column_count)), 1)
        columns_per_tree = min(_TREE_TO_SPLIT_COLUMN_RATIO * columns_per_split, column_count)
        return {
            "feature_fraction": columns_per_tree / column_count,
            "feature_fraction_bynode": columns_per_split / columns_per_tree,
            "min_data_in_leaf": 1,
        }


class Pep(_TreeModel):
    @staticmethod
    def get_published_parameters(column_count: int, labels: IntArray) -> dict[str, Any]:
        # XGBoost's defaults, which PEP used.
        return {
            "scale_pos_weight": float((labels == 0).sum() / labels.sum()),
            "lambda_l2": 1,
            "min_sum_hessian_in_leaf": 1,
            "min_data_in_leaf": 1,
        }
