"""A new optional input needs a registry entry and a feature, which are both in this file."""

from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool import registry
from epitool.cli.app import run_command_line
from epitool.errors import require
from epitool.features.base import FeatureColumn, Features
from epitool.sample.optional_inputs import INPUT_SPECS, InputSpec
from tests.support import expect_error, get_log_message, to_columns, write_pairs

PAIR_COUNT = 200
LABELS = np.random.default_rng(0).integers(2, size=PAIR_COUNT)
STARTS = 100_000 * np.arange(PAIR_COUNT)


class MethylationInput(InputSpec[np.ndarray]):
    """A level for each 100 kb bin, from the column that is named after the sample."""

    name = "methylation"
    description = "Methylation levels by sample."
    options = {"methylation_column": "The column of levels."}  # noqa: RUF012

    def read_input(self, path, sample, options):
        return np.genfromtxt(path, names=True)[options.get("methylation_column", sample.name)]

    def validate_input(self, value, sample):
        require(value.max() <= 1, f"`methylation` has the level {value.max()}.", code="bad_level")

    def write_arrays(self, value):
        return {"levels": value}

    def read_arrays(self, arrays):
        return arrays["levels"]


class UnstoredMethylationInput(MethylationInput):
    write_arrays = InputSpec.write_arrays


class MethylationFeatures:
    columns = (FeatureColumn("methylation", "enhancer"),)

    def __init__(self, sample):
        levels = sample.get_input(MethylationInput())
        self._levels = np.linspace(0, 1, PAIR_COUNT) if levels is None else levels

    def __call__(self, pairs):
        bins = pairs.enhancer.pair_intervals.start // 100_000
        return Features(self.columns, self._levels[bins, None].astype(np.float32))


@pytest.fixture(autouse=True)
def _registered_input(monkeypatch):
    monkeypatch.setitem(INPUT_SPECS, "methylation", MethylationInput())
    spec = registry.FeatureSpec(
        "methyl",
        f"{__name__}:MethylationFeatures",
        registry.ReceptiveField(),
        accepted_inputs=("methylation",),
    )
    monkeypatch.setitem(registry.FEATURE_SETS, "methyl", spec)
    chroms = np.resize(["chr1", "chr2", "chr3", "chr4"], PAIR_COUNT)
    rows = zip(chroms, STARTS, STARTS + 500, chroms, STARTS + 20_000, STARTS + 20_500, LABELS)
    epitool.convert(write_pairs("x.tsv", rows))
    levels = np.column_stack([LABELS, 1 - LABELS, 2 * LABELS])
    np.savetxt("levels.tsv", levels, header="x inverted invalid", comments="")


def train_on_methylation(**inputs):
    epitool.compute_features("methyl", **inputs)
    training = epitool.Training(features="methyl", fold=0, name="run")
    return epitool.train("targetfinder", training, trees=epitool.TreeSettings(trees=20))[0]


def predict_labels(*arguments, **options):
    return (to_columns(epitool.predict(*arguments, **options))["score"] > 0.5).tolist()


def read_stored_levels():
    return to_columns(epitool.export_features("methyl"))["methylation (enhancer)"].tolist()


def test_optional_input_reaches_train_and_predict():
    assert train_on_methylation(methylation="levels.tsv")["auprc"] == 1
    epitool.export_model("run", "model.epitool")
    inputs = {"methylation": "levels.tsv", "methylation_column": "inverted"}
    assert predict_labels("model.epitool", "x.tsv", **inputs) == (LABELS == 0).tolist()


def test_predict_reads_stored_input_without_its_file():
    train_on_methylation(methylation="levels.tsv")
    Path("levels.tsv").unlink()
    assert predict_labels("run", "x.tsv") == (LABELS == 1).tolist()


def test_predict_rereads_unstored_input_if_unchanged():
    INPUT_SPECS["methylation"] = UnstoredMethylationInput()
    train_on_methylation(methylation="levels.tsv", methylation_column="inverted")
    assert predict_labels("run", "x.tsv") == (LABELS == 1).tolist()
    Path("levels.tsv").write_text("inverted\n0\n")
    with expect_error("input_changed", "levels.tsv"):
        predict_labels("run", "x.tsv")


def test_predict_requires_input_of_training():
    train_on_methylation(methylation="levels.tsv")
    epitool.export_model("run", "model.epitool")
    with expect_error("missing_input", "`methylation`"):
        predict_labels("model.epitool", "x.tsv")
    epitool.compute_features("methyl")
    with expect_error("missing_input", "`methylation`"):
        predict_labels("model.epitool", cells=["x"])


def test_predict_ignores_input_absent_from_training(caplog):
    train_on_methylation()
    epitool.export_model("run", "model.epitool")
    expected = predict_labels("model.epitool", "x.tsv")
    assert (
        predict_labels("model.epitool", "x.tsv", cells=["x"], methylation="levels.tsv") == expected
    )
    assert "`methylation`" in get_log_message(caplog, "unused_option")
    epitool.compute_features("methyl", methylation="levels.tsv")
    assert predict_labels("model.epitool", cells=["x"]) == expected


def test_train_rejects_pool_with_different_inputs():
    epitool.convert("x.tsv", cells=["y"])
    epitool.compute_features("methyl", cells=["x"], methylation="levels.tsv")
    epitool.compute_features("methyl", cells=["y"])
    with expect_error("input_mismatch", "`methylation`"):
        epitool.train("targetfinder", epitool.Training(features="methyl"), protocol="pooled")


def test_cache_key_includes_input_options(caplog):
    epitool.compute_features("methyl", methylation="levels.tsv")
    epitool.compute_features("methyl", methylation="levels.tsv")
    assert "x/methyl" in get_log_message(caplog, "cache_hit")
    epitool.compute_features("methyl", methylation="levels.tsv", methylation_column="inverted")
    assert read_stored_levels() == (1 - LABELS).tolist()


def test_features_command_has_flags_of_optional_input():
    flags = ["--methylation", "levels.tsv", "--methylation-column", "inverted"]
    assert run_command_line(["features", "--set", "methyl", *flags]) == 0
    assert read_stored_levels() == (1 - LABELS).tolist()


@pytest.mark.parametrize(
    ("feature_set", "inputs", "code"),
    [
        ("methyl", {"methylation": "levels.tsv", "methylation_column": "invalid"}, "bad_level"),
        ("methyl", {"methylation_column": "x"}, "missing_input"),
        ("methyl", {"methylations": "levels.tsv"}, "unknown_keyword"),
        ("pep-word", {"methylation": "levels.tsv"}, "unused_option"),
    ],
)
def test_compute_features_rejects_invalid_optional_input(feature_set, inputs, code):
    with expect_error(code, "`methylation"):
        epitool.compute_features(feature_set, **inputs)
