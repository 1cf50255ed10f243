"""`train` with `init` and `freeze`, and the audit of a fine-tuned run."""

import shutil

import pytest
import torch

import epitool
from epitool import NetworkSettings, Training
from examples.motif_network import MotifNetwork
from tests.support import build_planted_store, expect_error, get_log_codes, train_tiny

NETWORK = {"kernels": 16, "kernel_width": 12, "learning_rate": 5e-3, "batch_size": 50}


@pytest.fixture(scope="module")
def _trained_store(tmp_path_factory):
    store = build_planted_store(tmp_path_factory.mktemp("planted"), {"large": 3000, "small": 120})
    train_tiny(store, "large", network=NETWORK | {"epochs": 8}, name="first")
    return store


@pytest.fixture(autouse=True)
def trained_store(_trained_store, tmp_path):
    """Run "first" holds out fold 0 of cell line "large"."""
    return shutil.copytree(_trained_store, tmp_path / "epitool.zarr")


def fine_tune(init, cell="small", model=None, freeze=False, **training):
    network = NetworkSettings(epochs=2)
    [row] = epitool.train(
        model, Training(cell, **training), init=init, freeze=freeze, network=network
    )
    return row


def audit_run(row):
    [verdict] = epitool.audit(row["run"])
    return verdict


def test_fine_tuning_beats_training_from_scratch(trained_store):
    [scratch] = train_tiny(trained_store, "small", network=NETWORK | {"epochs": 20})
    [tuned] = epitool.train(training=Training("small"), init="first")
    assert tuned["run"] == "cnn-small-fine-tuned"
    assert tuned["auroc"] > 0.95 and tuned["auroc"] > scratch["auroc"] + 0.2
    assert audit_run(tuned)["status"] == "clean"


def test_file_and_run_give_equal_results_and_outlive_their_source():
    epitool.export_model("first", "first.epitool")
    rows = [fine_tune("first"), fine_tune("first.epitool")]
    epitool.remove("first", kind="run")
    first, second = (epitool.load_torch_module(row["run"]).state_dict() for row in rows)
    torch.testing.assert_close(first, second)
    assert [audit_run(row)["status"] for row in rows] == ["clean", "clean"]
    assert "first.epitool" in epitool.info(rows[1]["run"])[0]["trained_on"]


@pytest.mark.parametrize("freeze", [False, True])
def test_freeze_keeps_branch_weights(freeze):
    before = epitool.load_torch_module("first")
    after = epitool.load_torch_module(fine_tune("first", freeze=freeze)["run"])
    assert (
        all(map(torch.equal, before.branches.parameters(), after.branches.parameters())) == freeze
    )
    assert not all(map(torch.equal, before.dense.parameters(), after.dense.parameters()))


def test_audit_reports_leak_through_initial_run(caplog):
    row = fine_tune("first", "large", fold=1)
    assert "initial_model_overlap" in get_log_codes(caplog)
    verdict = audit_run(row)
    assert (verdict["status"], verdict["beats_baselines"]) == ("leak", None)
    assert "'first'" in verdict["split_verdict"] and "100%" in verdict["split_verdict"]


def test_audit_reports_leak_through_earlier_fine_tuning():
    second = fine_tune("first", fold=1, name="second")
    assert audit_run(second)["status"] == "clean"  # the same chromosomes, but other regions
    assert audit_run(fine_tune("second", "large", fold=1))["status"] == "leak"


@pytest.mark.parametrize("source", ["file", "removed run"])
def test_audit_counts_training_chromosomes_if_pairs_are_unavailable(source):
    epitool.export_model("first", "first.epitool")
    row = fine_tune("first.epitool" if source == "file" else "first", fold=1)
    epitool.remove("first", kind="run")
    assert audit_run(row)["status"] == "leak"
    predictions = epitool.predict(row["run"]).to_arrow()
    assert not any(predictions["held_out"].to_pylist())


def test_each_fold_starts_from_member_that_held_it_out(trained_store, caplog):
    train_tiny(trained_store, "small", fold="all", name="folds")
    epitool.export_model("folds", "folds.epitool")
    for init in "folds", "folds.epitool":
        assert audit_run(fine_tune(init, fold="all"))["status"] == "clean"
    assert "initial_model_overlap" not in get_log_codes(caplog)


def test_replaced_initial_run_invalidates_cache(trained_store):
    first = fine_tune("first")
    assert fine_tune("first")["run"] == first["run"]
    train_tiny(trained_store, "small", network=NETWORK, name="first", replace=True)
    assert fine_tune("first")["run"] == first["run"] + "-2"


def test_user_module_is_fine_tuned_with_its_factory():
    epitool.train(MotifNetwork, Training("small", name="own"), network=NetworkSettings(epochs=1))
    with expect_error("missing_factory"):
        fine_tune("own")
    row = fine_tune("own", model=MotifNetwork, freeze=True)
    before, after = (
        epitool.load_torch_module(run, model=MotifNetwork) for run in ("own", row["run"])
    )
    torch.testing.assert_close(before.branches.state_dict(), after.branches.state_dict())
    assert not torch.equal(before.head[1].weight, after.head[1].weight)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"freeze": True}, "conflicting_options"),
        ({"init": "first", "model": "speid"}, "conflicting_options"),
        ({"init": "first", "protocol": "transfer"}, "conflicting_options"),
        ({"init": "first", "network": NetworkSettings(kernels=3)}, "conflicting_options"),
        ({"init": "contact"}, "unsupported_model"),
        ({"init": "absent"}, "model_not_found"),
    ],
)
def test_invalid_options_are_rejected(options, code):
    with expect_error(code):
        epitool.train(**options)
