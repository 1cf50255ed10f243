"""A snapshot of a shipped model's features at build time, so that a test detects changes."""

import json
from pathlib import Path

import numpy as np

from epitool.runtime.digests import compute_file_digest


def _get_record_path(model):
    return Path(__file__).with_name(f"{model.stem}.json")


def _compute_weighted_means(features):
    """Weight the rows, so that values that move between pairs change the means too."""
    weight = 1 + np.arange(len(features.values)) % 7
    means = weight @ np.nan_to_num(features.values.astype(float), nan=-1) / weight.sum()
    return {column.name: float(f"{mean:.7g}") for column, mean in zip(features.columns, means)}


def write_record(model, features):
    """Record `features`, which come from a simulated sample that the test can regenerate."""
    record = {"model": compute_file_digest(model), "features": _compute_weighted_means(features)}
    _get_record_path(model).write_text(json.dumps(record, indent=2) + "\n")


def check_record(model, features):
    record = json.loads(_get_record_path(model).read_text())
    remedy = "Run `make models`."
    assert record["model"] == compute_file_digest(model), (
        f"{model.name} is not the one recorded. {remedy}"
    )
    actual = _compute_weighted_means(features)
    expected = record["features"]
    changed = [
        name
        for name in actual | expected
        if not np.isclose(actual.get(name, np.nan), expected.get(name, np.nan), rtol=1e-5)
    ]
    assert not changed, f"{changed} changed since {model.name} was built. {remedy}"
