"""A format 2 store and model files of epitool 0.3.0 load, score and serve as a cache."""

import pytest

import epitool
from tests.compatibility import scenario, serialized
from tests.support import expect_error

ENTRY_KINDS = {"cells", "splits", "folds", "features", "shards", "runs", "models", "results"}


@pytest.fixture(autouse=True)
def _enter_store_directory(store_directory, monkeypatch):
    monkeypatch.chdir(store_directory)


def read_entry_identities():
    """Map each entry to its digests and inode. Recomputing an entry changes its inode."""
    return {
        name: (attributes["key"], attributes["content"], directory.stat().st_ino)
        for name, (directory, attributes) in serialized.read_entries().items()
    }


def test_fixture_has_every_entry_kind():
    assert {name.split("/")[0] for name in serialized.read_entries()} == ENTRY_KINDS


def test_every_entry_passes_verification():
    rows = epitool.info(verify=True)
    assert {row["status"] for row in rows} == {"ok"}
    assert {row["name"] for row in rows} >= {*scenario.FITTED_RUNS, "external", "a", "a/context"}


@pytest.mark.parametrize("run", [*scenario.FITTED_RUNS, "external"])
def test_run_exports_recorded_held_out_scores(run, expected):
    scores = scenario.collect_scores(epitool.export_scores(run))
    assert scores == pytest.approx(expected["held_out_scores"][run], rel=1e-5)


@pytest.mark.parametrize("run", [run for run in scenario.FITTED_RUNS if run != "regulation"])
def test_run_predicts_recorded_scores(run, expected):
    scores = scenario.collect_scores(epitool.predict(run))
    assert scores == pytest.approx(expected["run_scores"][run], rel=1e-4, abs=1e-6)


def test_outdated_run_asks_for_retraining():
    with expect_error("outdated_model"):
        scenario.collect_scores(epitool.predict("regulation"))


@pytest.mark.parametrize("model", scenario.OUTDATED_MODELS)
def test_outdated_model_asks_for_retraining(model):
    with expect_error("outdated_model"):
        scenario.predict_with_model_file(model)
    with expect_error("outdated_model"):
        epitool.link("ATAC.bed", "genes.bed", model=model)


@pytest.mark.parametrize(
    "model", [model for model in scenario.MODEL_INPUTS if model not in scenario.OUTDATED_MODELS]
)
def test_model_file_predicts_recorded_scores(model, expected):
    scores = scenario.predict_with_model_file(model)
    assert scores == pytest.approx(expected["model_scores"][model], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("model", scenario.MODEL_INPUTS)
def test_exported_model_file_keeps_serialized_names(model, tmp_path):
    epitool.export_model(model, tmp_path / "exported.epitool")
    actual = serialized.describe_model_file(tmp_path / "exported.epitool")
    recorded = serialized.describe_model_file(f"{model}.epitool")
    assert actual["members"] == recorded["members"]
    assert set(actual["fields"]) >= set(recorded["fields"])


@pytest.mark.parametrize("step", scenario.CURRENT_STEPS)
def test_repeated_step_is_cache_hit(step):
    identities = read_entry_identities()
    scenario.STEPS[step]()
    assert read_entry_identities() == identities
