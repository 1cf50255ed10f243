"""Stores of format 1. The release with that format wrote tests/fixtures/format-1.tar.gz."""

import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import epitool
from epitool.api.demo import write_simulation
from epitool.genome.simulation import simulate_dataset
from epitool.store.records import CELLS, ENTRY_KINDS, RUNS
from epitool.store.store import Store
from tests.support import ROOT, expect_error, read_directory, to_columns, write_motifs


@pytest.fixture(autouse=True)
def format1_store(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    write_simulation(simulate_dataset(["a", "b"], 4, 8, seed=3), tmp_path / "inputs")
    for name in ("genome.fa", "a.CTCF.bed"):
        shutil.copy(tmp_path / "inputs" / name, tmp_path)
    (tmp_path / "few.csv").write_text("name,filename\nCTCF,a.CTCF.bed\n")
    return tmp_path / "epitool.zarr"


def read_root_format(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]["epitool_format"]


def get_statuses(store=None):
    return {row["status"] for row in epitool.info(store=store, verify=True)}


def test_read_only_format1_store_reproduces_scores(format1_store):
    format1_store.chmod(0o555)
    before = read_directory(format1_store)
    assert all(Store().list_entries(kind) for kind in ENTRY_KINDS.values())
    assert get_statuses() == {"ok"}
    assert next(epitool.export_sequences("enhancer", cells=["a"])).startswith(">enhancer_1 chr1:")
    runs = [run for run in Store().list_entries(RUNS) if run.record.fold_fit_keys]
    assert len(runs) > 10
    for run in runs:
        stored = run.read_array("score0")
        predicted = to_columns(epitool.predict(run.name, cells=["a"]))["score"]
        held_out = ~np.isnan(stored)
        assert predicted[held_out] == pytest.approx(stored[held_out], abs=1e-4), run.name
    assert read_directory(format1_store) == before


def test_format1_runs_keep_stored_metrics():
    for name in ("context-a", "cnn-a", "targetfinder-a-epw"):
        metadata = json.loads((Store().get(RUNS, name).directory / "zarr.json").read_text())
        [expected] = metadata["attributes"]["facts"]["summary"]
        scores = to_columns(epitool.export_scores(name))
        assert average_precision_score(scores["label"], scores["score"]) == pytest.approx(
            expected["auprc"]
        )
        [actual] = epitool.evaluate([name])
        assert (actual["auroc"], actual["auprc"]) == pytest.approx(
            (expected["auroc"], expected["auprc"])
        )


def test_format1_context_run_rejects_current_features():
    assert np.isfinite(to_columns(epitool.predict("context-a"))["score"]).all()
    with expect_error("outdated_model", "context"):
        list(epitool.predict("context-a", "a.tsv", cells=["a"]))


@pytest.mark.parametrize("run", ["targetfinder-a-epw", "pep-a-pep-motif", "cnn-a"])
def test_exported_format1_run_reproduces_scores(run):
    options = {
        "targetfinder-a-epw": {"tracks": "few.csv"},
        "pep-a-pep-motif": {"motifs": write_motifs("m.meme", ["CCACCAGG"]), "genome": "genome.fa"},
        "cnn-a": {"genome": "genome.fa"},
    }[run]
    epitool.export_model(run, "old.epitool")
    predicted = to_columns(epitool.predict("old.epitool", "a.tsv", **options))["score"]
    assert predicted == pytest.approx(to_columns(epitool.predict(run))["score"], abs=1e-5)


def test_rewriting_format1_entries_keeps_dependents_current(format1_store):
    epitool.convert("a.tsv", genome="genome.fa", enhancer_length=60, promoter_length=40)
    assert (Store().get(CELLS, "a").format, read_root_format(format1_store)) == (2, 2)
    epitool.split("chromosome", folds=2)
    epitool.compute_features("epw", cells=["a"], tracks="few.csv")
    assert get_statuses() == {"ok"}


def test_retraining_keeps_format1_run():
    name = "targetfinder-a-epw"
    scores = to_columns(epitool.export_scores(name))["score"]
    trees = epitool.TreeSettings(3)
    with expect_error("name_conflict", name):
        epitool.train("targetfinder", epitool.Training(("a",), fold=0, name=name), trees=trees)
    [row] = epitool.train("targetfinder", epitool.Training(("a",), fold=0), trees=trees)
    assert row["run"] == f"{name}-2"
    assert np.array_equal(to_columns(epitool.export_scores(name))["score"], scores)
    assert get_statuses() == {"ok"}


def test_format_upgrade_is_atomic_under_kill(format1_store, tmp_path):
    for run in Store().list_entries(RUNS):
        if run.name != "product-a":
            epitool.remove(run.name)
    scores = to_columns(epitool.export_scores("product-a"))["score"]
    assert read_root_format(format1_store) == 1
    call = "epitool.convert('a.tsv', cells=['new'], store=STORE)"
    subprocess.run(
        [sys.executable, ROOT / "tests/cli/kill_points.py", format1_store, call], check=True
    )
    killed_stores = list(tmp_path.glob("killed-*"))
    assert {read_root_format(killed_store) for killed_store in killed_stores} == {1, 2}
    for killed_store in killed_stores:
        assert get_statuses(killed_store) == {"ok"}
        assert read_root_format(killed_store) == 2 or not Store(killed_store).find(CELLS, "new")
        exported = to_columns(epitool.export_scores("product-a", store=killed_store))["score"]
        assert np.array_equal(exported, scores)
        shutil.rmtree(killed_store)


def test_format1_imported_scores_are_evaluated():
    [run] = [run for run in Store().list_entries(RUNS) if run.record.imported]
    [row] = epitool.evaluate([run.name])
    assert row["pairs"] == Store().get(CELLS, "a").record.pair_count
    assert row["auroc"] == 1  # the fixture's scores are its labels
