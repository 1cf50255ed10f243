import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import epitool
from epitool import Training, TreeSettings
from epitool.genome import dna
from epitool.store.records import FITS, RUNS
from epitool.store.store import Store
from tests.support import (
    MOTIFS,
    NETWORKS,
    build_planted_store,
    expect_error,
    get_log_codes,
    to_columns,
    train_tiny,
    write_motifs,
    write_pairs,
)

LEARNING_SETTINGS = {
    "kernels": 16,
    "kernel_width": 12,
    "pool": 30,
    "dense": 32,
    "learning_rate": 5e-3,
    "batch_size": 50,
    "augment_epochs": 0,
}


@pytest.fixture(scope="module")
def planted_store(tmp_path_factory):
    return build_planted_store(tmp_path_factory.mktemp("store"), {"big": 2000, "small": 120})


def get_model_digests(run, store=None):
    opened_store = Store(store)
    models = [
        opened_store.get(FITS, key) for key in opened_store.get(RUNS, run).record.all_fit_keys
    ]
    return [(model.file_digests, model.record.trial, model.record.threshold) for model in models]


def load_weights(key):
    return load_file(Store().get(FITS, key).directory / "weights.safetensors")


@pytest.mark.parametrize("model", NETWORKS)
def test_network_learns_planted_rule(planted_store, model):
    [row] = train_tiny(planted_store, "big", model, network=LEARNING_SETTINGS | {"epochs": 12})
    assert row["split"] == "chromosome"
    assert row["auroc"] > 0.95


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_network_learns_in_mixed_precision(planted_store, precision):
    [row] = train_tiny(
        planted_store,
        "big",
        network=LEARNING_SETTINGS | {"epochs": 6, "precision": precision, "engine": "plain"},
    )
    assert row["auroc"] > 0.95


def test_audit_credits_learned_pair_rule(planted_store):
    [row] = train_tiny(planted_store, "big", network=LEARNING_SETTINGS | {"epochs": 12})
    [audit_row] = epitool.audit(row["run"], store=planted_store)
    assert audit_row["beats_baselines"]
    assert (audit_row["status"], audit_row["skill"]) == ("clean", "beats baselines")


def test_explain_recovers_planted_motif(planted_store, tmp_path):
    [row] = train_tiny(planted_store, "big", network=LEARNING_SETTINGS | {"epochs": 12})
    motifs = epitool.explain(row["run"], store=planted_store, logos="logos.png").motifs
    consensuses = [
        dna.decode(1 << motif.probabilities.argmax(1))
        for motif in motifs
        if "enhancer" in motif.name
    ]
    assert any(MOTIFS[0][2:-2] in consensus for consensus in consensuses)
    assert (tmp_path / "logos.png").read_bytes().startswith(b"\x89PNG")


def test_pretraining_improves_small_target(planted_store):
    def train_auprc(protocol, **settings):
        return train_tiny(
            planted_store,
            "small",
            protocol=protocol,
            fold="all",
            network=LEARNING_SETTINGS | {"epochs": 8, **settings},
        )[0]["auprc"]

    baseline_auprc = train_auprc("single")
    assert train_auprc("pretrain-others", pretrain_epochs=5) > baseline_auprc + 0.2
    assert train_auprc("transfer", pretrain_epochs=5) > baseline_auprc + 0.2


def test_pep_finds_planted_motif(tmp_path):
    store = build_planted_store(tmp_path, {"x": 300}, spacing=4200)
    motifs = write_motifs("m.meme", ["CATTAGGATCCA", *MOTIFS])
    epitool.compute_features("pep-motif", store=store, motifs=motifs)
    [row] = epitool.train("pep", store=store, trees=TreeSettings(trees=30))
    top = epitool.explain(row["run"], store=store).contributions[0]
    assert row["auroc"] > 0.8
    assert (top["track"], top["region"]) == (MOTIFS[1], "promoter")


def flip_held_out_labels(simulation_directory, split):
    for cell in "abc":
        table = to_columns(epitool.export_pairs(cells=[cell], split=split))
        rows = zip(*list(table.values())[:6], table["label"] ^ (table["fold"] == 0))
        options = {
            "genome": simulation_directory / "genome.fa",
            "enhancer_length": 600,
            "promoter_length": 400,
        }
        epitool.convert(write_pairs(f"{cell}.tsv", rows), **options, replace=True)


@pytest.mark.parametrize("split", ["chromosome", "random"])
def test_held_out_labels_do_not_affect_networks(store, simulation_directory, split):
    def train_models():
        variants = [("single", {}), ("pooled", {})] + [
            (protocol, {"pretrain_epochs": 1}) for protocol in ("pretrain-others", "transfer")
        ]
        runs = [
            train_tiny(
                store,
                None if protocol == "pooled" else "a",
                protocol=protocol,
                network=settings | {"augment_epochs": 1, "device": "cpu"},
                split=split,
            )
            for protocol, settings in variants
        ]
        return [rows[0]["positives"] for rows in runs], [
            get_model_digests(rows[0]["run"]) for rows in runs
        ]

    positives, expected = train_models()
    flip_held_out_labels(simulation_directory, split)
    flipped_positives, actual = train_models()
    assert min(flipped_positives) > max(positives)
    assert actual == expected


def test_held_out_labels_do_not_affect_tuning_or_calibration(store, simulation_directory):
    def train_models():
        options = {"cells": ["a"], "tracks": simulation_directory / "a.tracks.csv"}
        epitool.compute_features("epw", **options)
        epitool.compute_features("context", **options)
        first = Training(("a",), fold=0)
        tuned = TreeSettings(trees=10, tune=True)
        runs = epitool.train("targetfinder", first, trees=tuned) + epitool.train(
            "context", first, trees=TreeSettings(trees=10)
        )
        return [
            get_model_digests(row["run"])
            for row in runs + epitool.propensity(["learned", "gp"], first, trees=tuned)
        ]

    expected = train_models()
    flip_held_out_labels(simulation_directory, "chromosome")
    assert train_models() == expected


def test_word_vectors_use_only_training_folds(tmp_path):
    def train_models(store):
        epitool.compute_features("pep-word", store=store)
        [row] = epitool.train(
            "pep", Training(split="halves", fold=0), store=store, trees=TreeSettings(trees=3)
        )
        return get_model_digests(row["run"], store)

    rows = [
        [
            f"chr{number}",
            start,
            start + 9,
            f"chr{number}",
            start + 20_000,
            start + 29_000,
            start % 3 == 0,
        ]
        for number in (1, 2)
        for start in range(9000, 9006)
    ]
    for store, offset in (("one", 0), ("two", 10**6)):
        table = [
            [
                value + offset if row[0] == "chr1" and index in (1, 2, 4, 5) else value
                for index, value in enumerate(row)
            ]
            for row in rows
        ]
        epitool.convert(write_pairs("x.tsv", table), store=store, null_genome=True)
        epitool.split("halves", groups="chr1;chr2", store=store)
    assert train_models("one") == train_models("two")


@pytest.mark.parametrize("model", ["cnn", "inception"])
def test_transfer_freezes_branches_of_shared_pretraining(store, model):
    rows = train_tiny(store, None, model, "transfer", {"pretrain_epochs": 1})
    assert [row["run"] for row in rows] == [f"{model}-{cell}-transfer" for cell in "abc"]
    assert len(Store().list_entries(FITS)) == 4
    tuned, pretrained = map(load_weights, Store().get(RUNS, rows[0]["run"]).record.all_fit_keys)
    for name in tuned:
        assert (
            np.array_equal(tuned[name], pretrained[name]) == name.startswith("branches")
            or name == "dense.bias"
        )


def test_caching_frozen_outputs_preserves_weights(store, monkeypatch):
    copy = shutil.copytree(store, "other")
    options = {"protocol": "transfer", "network": {"pretrain_epochs": 1, "device": "cpu"}}
    expected = get_model_digests(train_tiny(store, "a", **options)[0]["run"])
    monkeypatch.setattr("epitool.models.neural.training_loop._MAX_FROZEN_BYTES", 0)
    assert get_model_digests(train_tiny(copy, "a", **options)[0]["run"], copy) == expected


def test_weights_do_not_depend_on_thread_count(store, monkeypatch):
    copy = shutil.copytree(store, "other")
    network = {"kernels": 100, "device": "cpu"}
    # Report three cores, so that the thread counts differ on a smaller machine too.
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(3), raising=False)
    monkeypatch.setenv("EPITOOL_THREADS", "3")
    expected = get_model_digests(train_tiny(store, "a", network=network)[0]["run"])
    monkeypatch.setenv("EPITOOL_THREADS", "1")
    assert get_model_digests(train_tiny(copy, "a", network=network)[0]["run"], copy) == expected


def test_run_names_follow_cache_keys(store, caplog):
    def train_run(**options):
        caplog.clear()
        return train_tiny(store, "a", **options)[0]["run"], "cache_hit" in get_log_codes(caplog)

    assert [train_run(), train_run(), train_run(network={"epochs": 2})] == [
        ("cnn-a", False),
        ("cnn-a", True),
        ("cnn-a-2", False),
    ]
    assert train_run(network={"epochs": 2}) == ("cnn-a-2", True)
    with expect_error("name_conflict", "cnn-a", "`replace=True`"):
        train_run(name="cnn-a", seed=5)
    assert train_run(name="cnn-a", seed=5, replace=True) == ("cnn-a", False)
    assert len(Store().list_entries(FITS)) == 2
    assert [row["run"] for row in epitool.propensity(["distance"], Training(name="x"))] == [
        "x-a",
        "x-b",
        "x-c",
    ]
    epitool.remove("cnn-a-2")
    assert len(Store().list_entries(FITS)) == 16


def test_reconverting_cell_line_makes_dependents_stale(store, simulation_directory):
    [row] = epitool.train("targetfinder", Training(("a",)), trees=TreeSettings(trees=3))
    epitool.convert(simulation_directory / "b.tsv", cells=["a"], replace=True)
    stale = {row["name"] for row in epitool.info() if row["status"].startswith("stale")}
    assert stale == {"a/epw", "a/context", row["run"]}
    for call in (
        epitool.audit,
        epitool.explain,
        epitool.export_scores,
        epitool.predict,
        lambda _: epitool.train("targetfinder"),
    ):
        with expect_error("stale_entry"):
            list(call(row["run"]))
    assert (
        len(to_columns(epitool.export_pairs(cells=["a"], split="chromosome"))["fold"])
        != row["pairs"]
    )


def test_pretraining_requires_second_cell_line(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", store="one", null_genome=True)
    for protocol in ("pretrain-others", "transfer"):
        with expect_error("too_few_cells", protocol):
            train_tiny("one", None, protocol=protocol)


def test_train_requires_both_classes_in_training_folds(caplog):
    rows = [
        [
            f"chr{number}",
            start,
            start + 9,
            f"chr{number}",
            start + 900,
            start + 909,
            number == 1 and start < 20,
        ]
        for number in (1, 2, 3)
        for start in range(0, 63, 7)
    ]
    epitool.convert(write_pairs("x.tsv", rows), store="few", null_genome=True)
    with expect_error("single_class", "0 positives", "18 negatives"):
        train_tiny("few", None)
    [row] = train_tiny("few", None, fold=1)
    assert (row["auroc"], row["positives"]) == (None, 0)
    assert "undefined_metrics" in get_log_codes(caplog)


def test_train_rejects_pool_wider_than_window(tmp_path):
    with expect_error("window_too_short"):
        train_tiny(build_planted_store(tmp_path, {"x": 60}), None, network={"pool": 255})


def test_train_stops_on_non_finite_loss(store, monkeypatch):
    monkeypatch.setattr(
        "torch.nn.init.xavier_uniform_", lambda weight: torch.nn.init.constant_(weight, torch.nan)
    )
    with expect_error("non_finite_loss"):
        train_tiny(store, "a")
    assert not Store().list_entries(RUNS)


def test_single_cell_cache_hit_reads_no_array(simulation_directory, monkeypatch):
    epitool.convert(simulation_directory / "a.tsv", null_genome=True, store="alone")
    first = train_tiny("alone", "a")
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert train_tiny("alone", "a") == first
