"""The audit of imported scores that derive from the labels, or from epitool's own models."""

import re
from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool import Training
from epitool.audit.findings import ScoreArtifact
from epitool.cli.commands.evaluate import _mark_pretraining
from epitool.formats.tables.writer import format_tables
from epitool.predictor.predictor import Predictor
from tests.api.test_audit import CHROMOSOME_SPLIT, get_findings, import_columns
from tests.benchmark_tables import get_chromosome_numbers, simulate_benchmark, write_columns
from tests.support import TINY, expect_error, get_log_codes, parse_tsv, run_command
from tests.tools.imported_scores import audit_scores


def simulate_screen():
    """Simulate labels that depend on distance and on an activity, and return both."""
    rng = np.random.default_rng(0)
    table = simulate_benchmark(loci=5)
    pair_count = len(table["label"])
    distance = np.exp(rng.uniform(np.log(2e3), np.log(1e6), pair_count)).astype(int)
    table["enhancer_start"] = table["promoter_start"] + distance
    table["enhancer_end"] = table["enhancer_start"] + 500
    activity = rng.lognormal(0, 1.2, pair_count)
    table["label"] = (np.log(activity / distance) + 0.6 * rng.logistic(size=pair_count) > -7.4) * 1
    return table, distance, activity


@pytest.fixture
def screen():
    table, distance, activity = simulate_screen()
    epitool.convert(write_columns("x.tsv", table))
    return table, distance, activity


def find_artifact(table, score):
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, score=score))
    assert not findings.run.unbeaten_baselines and findings.run.skill == "unknown"
    return findings.run.artifact


def test_audit_credits_predictor_on_importer_declaration(screen):
    table, distance, activity = screen
    [row] = epitool.audit(import_columns(table, CHROMOSOME_SPLIT, score=activity / distance))
    assert (row["status"], row["skill"]) == ("clean", "beats baselines")
    assert "declaration" in row["split_verdict"] and "declaration" in row["run_verdict"]


@pytest.mark.parametrize("self_weight", [1, 0], ids=["all_pairs", "leave_one_out"])
def test_audit_detects_gene_mean_label_divided_by_distance(screen, self_weight):
    table, distance, _ = screen
    gene = np.unique(table["promoter_name"], return_inverse=True)[1]
    count = np.bincount(gene, table["label"])[gene] - (1 - self_weight) * table["label"]
    score = (count / (7 + self_weight) + 0.01) / distance
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, score=score))
    assert findings.run.artifact is ScoreArtifact.ELEMENT_LABELS
    assert not findings.run.beats_baselines


@pytest.mark.parametrize(
    ("jitter", "artifact"),
    [(1e-9, ScoreArtifact.PAIR_SELECTION), (1e-6, ScoreArtifact.ABRUPT_CUTOFF)],
)
def test_audit_detects_selected_list_with_jitter(screen, jitter, artifact):
    table, distance, _ = screen
    rng = np.random.default_rng(1)
    is_listed = (table["label"] == 1) | (rng.random(len(distance)) < 0.15)
    score = np.where(is_listed, 1 / distance, jitter * rng.random(len(distance)))
    assert find_artifact(table, score) is artifact


def simulate_effect_sizes(table):
    return -2.8 * table["label"] + np.random.default_rng(1).normal(size=len(table["label"]))


def test_audit_detects_measurement_by_its_name(screen):
    table, _, _ = screen
    columns = {name: values for name, values in table.items() if name != "label"}
    path = write_columns("p.tsv", columns, EffectSize=simulate_effect_sizes(table))
    options = "--score-column", "EffectSize", "--lower-is-better", "--split", "chromosome"
    run_command("evaluate", "--scores", path, *options)
    assert get_findings("scores-p").run.artifact is ScoreArtifact.OUTCOME_COLUMN
    assert parse_tsv(run_command("audit", "scores-p").stdout)[0]["skill"] == "unknown"


def test_audit_detects_renamed_measurement(screen):
    table, _, _ = screen
    assert find_artifact(table, -simulate_effect_sizes(table)) is ScoreArtifact.MEASUREMENT_NOISE


def write_predictions(model, style):
    """Write the model's scores without held_out, as `link` does."""
    text = b"".join(format_tables(epitool.predict(model, "x.tsv", style=style))).decode()
    Path("p.tsv").write_text(re.sub(r"(?m)\t(held_out|[01])(?=(\tModel|\t\S+@\w+)?$)", "", text))
    return "p.tsv"


def train_geometry(**options):
    return epitool.propensity(["geometry"], Training(("x",), **options))[0]["run"]


@pytest.mark.parametrize("style", ["e2g", "igvf"])
def test_audit_reports_leak_for_scores_on_training_pairs(screen, style):
    path = write_predictions(train_geometry(split="random"), style)
    [row] = epitool.audit(epitool.import_scores(path, split="chromosome"))
    assert row["status"] == "leak" and not row["beats_baselines"]


def test_audit_needs_no_declaration_for_held_out_model(screen):
    run = train_geometry()
    [row] = epitool.audit(epitool.import_scores(write_predictions(run, "e2g")))
    assert (row["status"], row["pairs"]) == ("clean", len(screen[1]))
    assert run in row["split_verdict"] and "declaration" not in row["verdict"]


def test_import_scores_excludes_training_chromosomes_of_model(screen):
    [expected] = epitool.propensity(["geometry"], Training(fold=0))
    [row] = epitool.audit(epitool.import_scores(write_predictions(expected["run"], "e2g")))
    assert (row["status"], row["pairs"]) == ("clean", expected["pairs"])


def test_audit_identifies_model_file_by_digest(screen, caplog):
    table, _, _ = screen
    epitool.export_model(train_geometry(split="random"), "m.epitool")
    path = write_predictions("m.epitool", "igvf")
    epitool.convert("x.tsv", store="other.zarr", cells=["renamed"])
    subset = write_columns("subset.tsv", table, get_chromosome_numbers(table) > 2)
    epitool.convert(subset, store="other.zarr")

    def get_status(cell, **options):
        options |= {"store": "other.zarr", "cells": [cell], "split": "chromosome"}
        return epitool.audit(epitool.import_scores(path, **options), store="other.zarr")[0][
            "status"
        ]

    assert get_status("renamed") == "unknown" and "unknown_model" in get_log_codes(caplog)
    assert get_status("renamed", model="m.epitool") == "leak"
    assert get_status("subset", model="m.epitool") == "unknown"
    with expect_error("model_mismatch", Predictor.open("m.epitool").card.digest):
        get_status("renamed", model="abc")


def test_evaluate_matrix_marks_pretraining_cell_lines(caplog):
    for name in "xyz":
        table = simulate_benchmark(chromosomes=3, loci=1)
        epitool.convert(
            write_columns(f"{name}.tsv", table),
            null_genome=True,
            enhancer_length=120,
            promoter_length=80,
        )
    training = Training(("x",), fold=0)
    network = epitool.NetworkSettings(**TINY, pretrain_epochs=1)
    epitool.train(
        "cnn", training, protocol="pretrain-others", pretrain_cells=["y"], network=network
    )
    train_geometry(fold=0)
    rows = epitool.evaluate(matrix=True, metrics="auroc")
    assert [row["pretrained_on"] for row in rows] == ["y", None]
    assert "pretrained_cells" in get_log_codes(caplog)
    marked = _mark_pretraining(rows[0])
    assert marked["y"].endswith("*") and marked["z"] == rows[0]["z"]


def test_audit_credits_only_real_predictors_on_crispr_benchmark(data):
    rows = audit_scores(data, "store.zarr")
    assert [name for name, row in rows.items() if row["beats_baselines"]] == list(rows)[:3]
