import contextlib
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool import Training, TreeSettings, registry
from epitool.errors import UserError
from epitool.formats.tables.writer import format_tables
from epitool.predictor import model_file as archive
from tests.support import (
    NETWORKS,
    expect_error,
    parse_tsv,
    run_command,
    to_columns,
    train_tiny,
    write_motifs,
)

FEW_TREES = TreeSettings(trees=5)
FIRST_FOLD = Training(("a",), fold=0)


def predict_scores(model, table=None, **options):
    return to_columns(epitool.predict(model, table, **options))["score"]


def train_run(model, simulation_directory):
    """Train on cell line "a". Return the run and the options that supply its inputs."""
    tracks = {"tracks": simulation_directory / "a.tracks.csv"}
    genome = {"genome": simulation_directory / "genome.fa"}
    if model in NETWORKS:
        return train_tiny(None, "a", model, network={"augment_epochs": 0})[0]["run"], genome
    if model == "pep":
        motifs = {"motifs": write_motifs("m.meme", ["CCACCAGG"]), **genome}
        epitool.compute_features("pep-motif", cells=["a"], **motifs)
        return epitool.train(model, FIRST_FOLD, trees=FEW_TREES)[0]["run"], motifs
    if model in registry.list_baselines():
        reads_tracks = registry.MODELS[model].input_type == "features"
        return epitool.propensity([model], FIRST_FOLD)[0]["run"], tracks if reads_tracks else {}
    sites = {"ctcf_sites": simulation_directory / "ctcf_sites.bed"} if model == "context" else {}
    return epitool.train(model, FIRST_FOLD, trees=FEW_TREES)[0]["run"], tracks | sites


@pytest.mark.parametrize(
    "model", [*NETWORKS, "targetfinder", "pep", "context", *registry.list_baselines()]
)
def test_model_file_reproduces_run_scores_without_store(
    store, simulation_directory, tmp_path, model
):
    name, options = train_run(model, simulation_directory)
    expected = predict_scores(name)
    epitool.export_model(name, "m.epitool")
    options = {option: Path(path).absolute() for option, path in options.items()}
    os.mkdir("empty")
    with contextlib.chdir("empty"):
        actual = predict_scores(tmp_path / "m.epitool", simulation_directory / "a.tsv", **options)
        [card] = epitool.info(tmp_path / "m.epitool")
        assert not os.listdir()
    assert actual == pytest.approx(expected, abs=1e-6)
    assert (card["model"], card["trained_on"], card["members"]) == (model, "a", 1)


def test_model_file_reads_imported_features_from_table(store):
    Path("x.tsv").write_bytes(b"".join(format_tables(epitool.export_features("epw", cells=["a"]))))
    epitool.convert("x.tsv", store="other")
    [row] = epitool.train("targetfinder", store="other", trees=FEW_TREES)
    epitool.export_model(row["run"], "m.epitool", store="other")
    assert predict_scores("m.epitool", "x.tsv") == pytest.approx(
        predict_scores(row["run"], store="other")
    )


def test_all_data_fit_exports_one_member_with_fold_metrics(store, simulation_directory):
    [by_fold] = epitool.train("targetfinder", Training(("a",)), trees=FEW_TREES)
    options = ["--model=targetfinder", "--cell=a", "--trees=5", "--all-data", "--name=shared"]
    [row] = parse_tsv(run_command("train", *options).stdout)
    assert float(row["auprc"]) == pytest.approx(by_fold["auprc"], rel=1e-5)
    run_command("export", "model", "shared", "-o", "m.epitool", "--credit", "Simulated")
    [card] = json.loads(run_command("info", "m.epitool", "--json").stdout)
    assert (card["members"], card["credit"]) == (1, "Simulated")
    assert f"AUPRC {by_fold['auprc']:.3f}" in card["held_out"]
    scored = to_columns(epitool.predict("m.epitool", cells=["a"]))
    assert not scored["held_out"].any()
    assert np.array_equal(scored["score"], predict_scores("shared"))
    assert not np.allclose(scored["score"], predict_scores(by_fold["run"]))


def test_all_data_network_supports_shards_and_pretraining(store):
    network = {"augment_epochs": 1, "pretrain_epochs": 1}
    [row] = train_tiny(store, "a", protocol="transfer", network=network, all_data=True)
    assert row["run"] == "cnn-a-transfer-all-data"
    assert not to_columns(epitool.predict(row["run"]))["held_out"].any()


def test_export_model_is_deterministic(store):
    [row] = epitool.propensity(["product"], FIRST_FOLD)
    for name in ("one.epitool", "two.epitool", "two.epitool"):
        epitool.export_model(row["run"], name)
    assert Path("one.epitool").read_bytes() == Path("two.epitool").read_bytes()


def test_export_model_keeps_existing_file(store):
    [row] = epitool.propensity(["product"], FIRST_FOLD)
    Path("notes.txt").write_text("notes")
    with expect_error("output_exists", "`replace=True`"):
        epitool.export_model(row["run"], "notes.txt")
    assert Path("notes.txt").read_text() == "notes"


@pytest.fixture
def model_file(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv")
    epitool.export_model(epitool.propensity(["product"], FIRST_FOLD)[0]["run"], "m.epitool")
    return Path("m.epitool")


def rewrite_model_file(path, edit=lambda document: None, member_content=None):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile("edited.epitool", "w") as target:
        document = json.loads(source.read(archive.CARD_FILENAME))
        edit(document)
        target.writestr(archive.CARD_FILENAME, json.dumps(document))
        for name in set(source.namelist()) - {archive.CARD_FILENAME}:
            target.writestr(name, member_content or source.read(name))
    return "edited.epitool"


def test_corrupt_model_file_never_changes_scores(model_file, simulation_directory):
    Path("few.tsv").write_text(
        "".join((simulation_directory / "a.tsv").read_text().splitlines(True)[:50])
    )
    original = model_file.read_bytes()
    expected = predict_scores(model_file, "few.tsv")
    rng = np.random.default_rng(0)
    rejected_count = 0
    # The zip headers are at both ends of the file.
    offsets = [*rng.integers(len(original), size=40), *range(0, 40, 2), *range(-230, -30, 2)]
    for offset in offsets:
        corrupted = bytearray(original)
        corrupted[offset] ^= 1 << rng.integers(8)
        model_file.write_bytes(corrupted)
        try:
            assert np.array_equal(predict_scores(model_file, "few.tsv"), expected)
        except UserError as error:
            rejected_count += "m.epitool" in str(error)
    assert rejected_count > 50
    for content in (original[: len(original) // 2], b"", b"\x80\x04K\x01."):
        model_file.write_bytes(content)
        with expect_error("corrupt_model", model_file):
            epitool.info(model_file)


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (
            lambda document: document.update(epitool_model_format=2, card="unreadable"),
            "unsupported_version",
        ),
        (lambda document: document["card"]["recipe"].update(version=99), "unsupported_version"),
        (
            lambda document: document["card"]["recipe"].update(model="os:getcwd"),
            "unsupported_version",
        ),
        (lambda document: document["card"].update(features="hi-c"), "unsupported_version"),
        (lambda document: document["card"].update(lengths="long"), "corrupt_model"),
        (lambda document: document["card"].update(members=[]), "corrupt_model"),
        (
            lambda document: document["card"]["members"][0].update(files={"../x.txt": ""}),
            "corrupt_model",
        ),
        (lambda document: document["card"]["members"][0].update(files={}), "corrupt_model"),
        (
            lambda document: document["card"]["members"][0].update(state={"mean": "low"}),
            "corrupt_model",
        ),
    ],
)
def test_read_card_rejects_newer_or_malformed_card(model_file, simulation_directory, edit, code):
    with expect_error(code, "edited.epitool"):
        predict_scores(rewrite_model_file(model_file, edit), simulation_directory / "a.tsv")


def test_info_rejects_replaced_weights(model_file):
    with expect_error("corrupt_model", "digest"):
        epitool.info(rewrite_model_file(model_file, member_content=b"other weights"))


def test_info_rejects_oversized_model_file(model_file, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MODEL_BYTES", 1000)
    with expect_error("model_too_large", "1,000"):
        epitool.info(model_file)


def test_predict_lists_runs_for_unknown_model(model_file):
    with expect_error("model_not_found", "produt", "product-a"):
        predict_scores("produt")


def test_predict_rejects_missing_model_file():
    with expect_error("file_not_found", "gone.epitool"):
        predict_scores("gone.epitool")


def test_predict_requires_pairs_for_model_file(model_file):
    with expect_error("missing_input"):
        predict_scores(model_file)
