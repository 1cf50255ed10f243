"""The propensity paper's two-layer model: trees per region, combined by a Gaussian process.

Features of different regions never interact, so it measures the accuracy that is possible without
pairwise information.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import expit

from epitool import registry
from epitool.features.base import FeatureColumn
from epitool.features.forest import Forest, ForestTooLargeError
from epitool.genome import FloatArray, IntArray
from epitool.models.base import Examples, FitContext, Model, load_arrays, save_arrays
from epitool.models.baselines import GaussianProcess, fit_gaussian_process, predict_gaussian_process
from epitool.models.trees import histogram_boosting
from epitool.registry import ModelConfig
from epitool.runtime import parallel


@dataclass(frozen=True)
class LearnedState:
    columns: tuple[FeatureColumn, ...]


def _fit_second_layer(
    config: ModelConfig, margins: FloatArray, labels: IntArray
) -> GaussianProcess:
    """Return an empty process for a model of one region, which needs no second layer."""
    has_multiple_regions = len(registry.MODELS[config.model].regions) > 1
    return fit_gaussian_process(margins, labels, config.seed) if has_multiple_regions else {}


def _apply_second_layer(process: GaussianProcess, margins: FloatArray) -> FloatArray:
    return predict_gaussian_process(process, margins) if process else expit(margins[:, 0])


def _train_trees(config: ModelConfig, labels: IntArray, values: FloatArray) -> str:
    """Return a LightGBM model string. Importing LightGBM takes longer than most of these fits."""
    trees = config.trees
    if len(values) <= histogram_boosting.MAX_ROWS and trees.depth <= histogram_boosting.MAX_DEPTH:
        return histogram_boosting.train_model_text(values, labels, trees)
    from epitool.models.trees import boosting

    return boosting.train_booster(values, labels, trees, config.seed).model_to_string()


def _make_margin_predictor(text: str, column_count: int) -> Callable[[FloatArray], FloatArray]:
    """Use a Forest, which is several times faster, unless the trees exceed its limits."""
    try:
        return Forest.from_text(text, column_count).predict_margins
    except ForestTooLargeError:
        from epitool.models.trees import boosting

        return partial(boosting.predict_margins, boosting.Booster(model_str=text))


class LearnedPropensity(Model):
    State = LearnedState
    threshold = 0.5

    def __init__(
        self, model_texts: dict[str, str], process: GaussianProcess, state: LearnedState
    ) -> None:
        self.model_texts = model_texts  # by region
        self.process = process
        self.state = state
        regions = [column.region for column in state.columns]
        self._predictors = {
            region: _make_margin_predictor(text, regions.count(region))
            for region, text in model_texts.items()
        }

    def _get_values_by_region(self, examples: Examples) -> dict[str, FloatArray]:
        values = {}
        for region in registry.LEARNED.regions:
            if columns := [column for column in self.state.columns if column.region == region]:
                values[region] = examples.pair_features.align_values(columns)
        return values

    def _predict_margins(self, examples: Examples) -> FloatArray:
        """Return (pairs, regions) log-odds."""
        regions = self._get_values_by_region(examples).items()
        return np.column_stack([self._predictors[region](values) for region, values in regions])

    def _predict_staged_margins(self, examples: Examples, tree_counts: Sequence[int]) -> FloatArray:
        """Return (tree counts, pairs, regions) log-odds."""
        from epitool.models.trees import boosting

        margins = []
        for region, values in self._get_values_by_region(examples).items():
            booster = boosting.Booster(model_str=self.model_texts[region])
            margins.append(list(boosting.iter_staged_margins(booster, values, tree_counts)))
        return np.stack(margins, axis=2)

    @classmethod
    def _fit_first_layer(cls, config: ModelConfig, examples: Examples) -> Self:
        regions = registry.MODELS[config.model].regions
        columns = [column for column in examples.pair_features.columns if column.region in regions]
        state = LearnedState(tuple(columns))
        values = cls({}, {}, state)._get_values_by_region(examples)
        train = partial(_train_trees, config, examples.pairs.labels)
        return cls(dict(zip(values, parallel.map_parallel(train, values.values()))), {}, state)

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        model = cls._fit_first_layer(config, examples)
        margins = model._predict_margins(examples)
        model.process = _fit_second_layer(config, margins, examples.pairs.labels)
        return model

    @classmethod
    def compute_staged_scores(
        cls,
        config: ModelConfig,
        training: Examples,
        validation: Examples,
        tree_counts: Sequence[int],
    ) -> list[FloatArray]:
        model = cls._fit_first_layer(config, training)
        processes = [
            _fit_second_layer(config, margins, training.pairs.labels)
            for margins in model._predict_staged_margins(training, tree_counts)
        ]
        validation_margins = model._predict_staged_margins(validation, tree_counts)
        return list(map(_apply_second_layer, processes, validation_margins))

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: LearnedState, device: str) -> Self:
        regions = {column.region for column in state.columns} & set(registry.LEARNED.regions)
        texts = {region: (directory / f"{region}.txt").read_text() for region in regions}
        return cls(texts, load_arrays(directory), state)

    def save(self, directory: Path) -> None:
        for region, text in self.model_texts.items():
            (directory / f"{region}.txt").write_text(text)
        save_arrays(directory, self.process)

    def score(self, examples: Examples) -> FloatArray:
        return _apply_second_layer(self.process, self._predict_margins(examples))
