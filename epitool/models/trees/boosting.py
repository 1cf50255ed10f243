"""Training and prediction with LightGBM."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.registry import TreeParameters
from epitool.runtime import parallel

Booster = lightgbm.Booster


def _build_parameters(
    settings: TreeParameters, seed: int, overrides: dict[str, Any]
) -> dict[str, Any]:
    """Return LightGBM parameters whose result does not depend on the thread count."""
    return {
        "objective": "binary",
        "learning_rate": settings.learning_rate,
        "max_depth": settings.depth,
        "num_leaves": min(2**settings.depth, 4096),
        "max_bin": 63,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "num_threads": parallel.get_thread_count(),
        "verbose": -1,
        **overrides,
    }


def train_booster(
    values: FloatArray,
    labels: IntArray,
    settings: TreeParameters,
    seed: int,
    weights: FloatArray | None = None,
    **overrides: Any,
) -> Booster:
    dataset = lightgbm.Dataset(values, labels, weight=weights)
    return lightgbm.train(_build_parameters(settings, seed, overrides), dataset, settings.trees)


def train_boosters_on_subsets(
    values: FloatArray,
    labels: IntArray,
    weights: FloatArray,
    masks: BoolArray,
    settings: TreeParameters,
    seed: int,
    **overrides: Any,
) -> Iterator[Booster]:
    """Train a booster per row of `masks`. They divide `settings.trees` and share one binning."""
    parameters = _build_parameters(settings, seed, overrides)
    dataset = lightgbm.Dataset(values, labels, weight=weights, params=parameters)
    tree_count = -(-settings.trees // len(masks))
    for index, mask in enumerate(masks):
        subset = dataset.subset(np.flatnonzero(mask).tolist())
        yield lightgbm.train(parameters | {"seed": seed ^ index}, subset, tree_count)


def predict_margins(booster: Booster, values: FloatArray, **options: Any) -> FloatArray:
    """Return log-odds. `options` are passed to `Booster.predict`."""
    return np.asarray(
        booster.predict(values, raw_score=True, num_threads=parallel.get_thread_count(), **options)
    )


def iter_staged_margins(
    booster: Booster, values: FloatArray, tree_counts: Sequence[int]
) -> Iterator[FloatArray]:
    """Yield the log-odds after each of the ascending `tree_counts`, evaluating each tree once."""
    margins: FloatArray = np.zeros(len(values))
    start = 0
    for stop in tree_counts:
        if start < booster.num_trees():
            margins = margins + predict_margins(
                booster, values, start_iteration=start, num_iteration=stop - start
            )
        start = stop
        yield margins


def save_booster(booster: Booster, path: Path) -> None:
    path.write_text(booster.model_to_string())


def load_booster(path: Path) -> Booster:
    return Booster(model_str=path.read_text())
