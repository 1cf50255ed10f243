import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import epitool
from epitool import Training, registry
from epitool.models.base import Model, load_model_class
from tests.registry import example_specs
from tests.support import NETWORKS, ROOT, expect_error, to_columns, train_tiny


@pytest.fixture
def linear_run(monkeypatch, simulation_directory):
    monkeypatch.setitem(registry.FEATURE_SETS, "nearby", example_specs.NEARBY)
    monkeypatch.setitem(registry.MODELS, "linear", example_specs.LINEAR)
    epitool.convert(simulation_directory / "a.tsv")
    epitool.compute_features("nearby", tracks=simulation_directory / "a.tracks.csv")
    [row] = epitool.train("linear")
    return row


def test_registered_model_supports_every_command(linear_run, simulation_directory):
    assert linear_run["run"] == "linear-a-nearby" and linear_run["auroc"] > 0.6
    [verdict] = epitool.audit(linear_run["run"])
    assert verdict["status"] == "clean" and verdict["learned_auprc"] > verdict["chance"]
    assert "CTCF nearby (promoter)" in to_columns(epitool.export_features("nearby"))
    held_out = to_columns(epitool.export_scores(linear_run["run"]))["score"]
    epitool.export_model(linear_run["run"], "linear.epitool")
    scored = epitool.predict(
        "linear.epitool",
        simulation_directory / "a.tsv",
        tracks=simulation_directory / "a.tracks.csv",
    )
    assert to_columns(scored)["score"] == pytest.approx(held_out)


def test_new_feature_version_rejects_outdated_entries(
    linear_run, simulation_directory, monkeypatch
):
    monkeypatch.setitem(registry.FEATURE_SETS, "nearby", replace(example_specs.NEARBY, version=2))
    tracks = simulation_directory / "a.tracks.csv"
    assert len(to_columns(epitool.predict(linear_run["run"]))["score"]) == linear_run["pairs"]
    with expect_error("outdated_model", "nearby"):
        list(epitool.predict(linear_run["run"], simulation_directory / "a.tsv", tracks=tracks))
    with expect_error("outdated_features", "nearby"):
        epitool.train("linear", Training(seed=1))


def test_new_model_version_invalidates_cache(linear_run, monkeypatch):
    assert epitool.train("linear")[0]["run"] == linear_run["run"]
    monkeypatch.setitem(registry.MODELS, "linear", replace(example_specs.LINEAR, version=2))
    assert epitool.train("linear")[0]["run"] == linear_run["run"] + "-2"


def test_spec_paths_are_importable():
    for spec in registry.MODELS.values():
        assert issubclass(load_model_class(spec.name), Model)
        assert set(spec.feature_sets) <= {*registry.FEATURE_SETS, registry.IMPORTED}
    assert all(
        callable(registry.import_object(spec.builder_path))
        for spec in registry.FEATURE_SETS.values()
    )


def test_get_non_default_settings_omits_defaults():
    spec = registry.MODELS["cnn"]
    settings = registry.apply_overrides(spec.defaults, epitool.NetworkSettings(epochs=32, pool=10))
    assert spec.get_non_default_settings(settings) == {"pool": 10}


@pytest.mark.parametrize(
    ("model", "augment_epochs", "population"),
    [("cnn", 0, "table"), ("cnn", 1, None), ("epiann", 0, None), ("speid", 0, None)],
)
def test_info_calls_network_scores_probabilities_only_if_unbalanced(
    store, model, augment_epochs, population
):
    [run] = train_tiny(store, "a", model, network={"augment_epochs": augment_epochs})
    [row] = epitool.info(run["run"])
    assert row["population"] == population
    assert ("probability" in row["score"]) == bool(population)


@pytest.mark.parametrize(("model", "population"), [("targetfinder", "table"), ("pep", None)])
def test_info_calls_tree_scores_probabilities_only_if_unweighted(store, model, population):
    training = Training(("a",), features="epw", fold=0)
    [run] = epitool.train(model, training, trees=epitool.TreeSettings(trees=2))
    epitool.export_model(run["run"], "model.epitool")
    [row] = epitool.info("model.epitool")
    assert row["population"] == population
    assert ("probability" in row["score"]) == bool(population)


@pytest.mark.parametrize("name", NETWORKS)
def test_network_with_balanced_batches_ignores_base_rate(name):
    spec = registry.MODELS[name]
    assert (
        spec.ignores_base_rate
        or not registry.import_object(spec.architecture).uses_balanced_batches
    )


def test_mypy_checks_public_api_calls(tmp_path):
    calls = [f"reveal_type(epitool.{name})" for name in epitool.__all__]
    calls += ["epitool.train('cnn', protocl='pooled')", "epitool.no_such_command()"]
    Path("script.py").write_text("\n".join(["import epitool", *calls, ""]))
    command = [sys.executable, "-m", "mypy", tmp_path / "script.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert len(re.findall(r'Revealed type is "(Overload\()?def \(', output)) == len(epitool.__all__)
    assert re.findall(r"error: .*\[(.*)\]", output) == ["call-arg", "attr-defined"]
