"""The dependence of results on input files, options and pooled cell lines."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool import Training, TreeSettings, registry
from epitool.formats.tables.writer import format_tables
from epitool.store.records import FEATURES, FITS, RUNS, TuningTrial
from epitool.store.store import Store
from epitool.training.fit_tasks import select_tuned_config
from tests import screens
from tests.support import (
    expect_error,
    get_log_message,
    parse_tsv,
    run_command,
    to_columns,
    train_tiny,
    write_pairs,
)

FEW_TREES = TreeSettings(trees=5)
FIRST_FOLD = Training(("a",), fold=0)


def write_manifest(path, **files):
    Path(path).write_text(
        "name,filename\n" + "".join(f"{name},{filename}\n" for name, filename in files.items())
    )
    return path


def predict_scores(*arguments, **options):
    return to_columns(epitool.predict(*arguments, **options))["score"]


def write_tables(path, tables):
    Path(path).write_bytes(b"".join(format_tables(tables)))
    return path


@pytest.fixture
def two_track_run(simulation_directory):
    """A run on copies of two tracks, which a test may edit or move."""
    Path("tracks").mkdir()
    for name in ("CTCF", "H3K27ac"):
        shutil.copy(simulation_directory / f"a.{name}.bed", f"tracks/{name}.bed")
    epitool.convert(simulation_directory / "a.tsv")
    tracks = write_manifest("tracks/m.csv", CTCF="CTCF.bed", DNase="H3K27ac.bed")
    epitool.compute_features("epw", tracks=tracks)
    return epitool.train("targetfinder", FIRST_FOLD, trees=FEW_TREES)[0]["run"]


def test_predict_detects_changed_manifest(two_track_run, simulation_directory):
    write_manifest("tracks/m.csv", DNase="CTCF.bed", CTCF="H3K27ac.bed")
    with expect_error("input_changed", "a/epw"):
        predict_scores(two_track_run, simulation_directory / "a.tsv", cells=["a"])


def test_predict_rereads_tracks_passed_as_mapping(two_track_run, simulation_directory):
    expected = predict_scores(two_track_run)
    tracks = {"CTCF": "tracks/CTCF.bed", "DNase": "tracks/H3K27ac.bed"}
    epitool.compute_features("epw", tracks=tracks)
    Path("tracks/m.csv").unlink()
    actual = predict_scores(two_track_run, simulation_directory / "a.tsv", cells=["a"])
    assert actual == pytest.approx(expected)


def test_compute_features_updates_moved_track_paths(two_track_run, simulation_directory, caplog):
    Path("tracks").rename("moved")
    with expect_error("input_changed", "a/epw"):
        predict_scores(two_track_run, simulation_directory / "a.tsv", cells=["a"])
    epitool.compute_features("epw", tracks="moved/m.csv")
    assert "a/epw" in get_log_message(caplog, "cache_hit")
    assert predict_scores(
        two_track_run, simulation_directory / "a.tsv", cells=["a"]
    ) == pytest.approx(predict_scores(two_track_run))


def test_predict_matches_tracks_by_role(two_track_run, simulation_directory, caplog):
    files = {"H3K9me3": "CTCF.bed", "ATAC-seq": "H3K27ac.bed", "ctcf": "CTCF.bed"}
    actual = predict_scores(
        two_track_run,
        simulation_directory / "a.tsv",
        tracks=write_manifest("tracks/other.csv", **files),
    )
    assert actual == pytest.approx(predict_scores(two_track_run))
    assert "H3K9me3" in get_log_message(caplog, "unused_tracks")


def test_predict_ignores_additional_stored_track(store, simulation_directory):
    sites = simulation_directory / "ctcf_sites.bed"
    write_manifest("a.csv", CTCF=simulation_directory / "a.CTCF.bed")
    only_ctcf = write_manifest("b.csv", CTCF=simulation_directory / "b.CTCF.bed")
    epitool.compute_features("context", cells=["a"], tracks="a.csv", ctcf_sites=sites)
    [row] = epitool.train("context", FIRST_FOLD, trees=FEW_TREES)
    expected = predict_scores(
        row["run"], simulation_directory / "b.tsv", tracks=only_ctcf, ctcf_sites=sites
    )
    assert predict_scores(row["run"], cells=["b"]) == pytest.approx(expected)
    assert predict_scores(row["run"], simulation_directory / "b.tsv", cells=["b"]) == pytest.approx(
        expected
    )


def test_predict_rejects_rows_of_other_cell_line(store):
    [row] = epitool.train("targetfinder", FIRST_FOLD, trees=FEW_TREES)
    table = write_tables("c.tsv", epitool.export_pairs(cells=["c"]))
    with expect_error("invalid_cell", "line 2", "'c'", "of b"):
        predict_scores(row["run"], table, cells=["b"])
    assert predict_scores(row["run"], table, cells=["c"]) == pytest.approx(
        predict_scores(row["run"], cells=["c"])
    )


def test_relabelling_invalidates_only_runs(two_track_run, caplog):
    table = to_columns(epitool.export_pairs())
    flipped = write_pairs("a.tsv", zip(*list(table.values())[:6], 1 - table["label"]))
    epitool.convert(flipped, replace=True)
    assert [row["name"] for row in epitool.info() if row["status"] != "ok"] == [two_track_run]
    epitool.compute_features("epw", tracks="tracks/m.csv")
    assert "a/epw" in get_log_message(caplog, "cache_hit")


def test_train_rejects_pool_with_different_tracks(store, simulation_directory):
    epitool.compute_features(
        "epw", cells=["b"], tracks=write_manifest("m.csv", CTCF=simulation_directory / "b.CTCF.bed")
    )
    with expect_error("missing_tracks", "'b'", "RAD21"):
        epitool.train("targetfinder", protocol="pooled", trees=FEW_TREES)
    assert not Store().list_entries(FITS)


@pytest.mark.parametrize("option", [{"reverse_complement": True}, {"augment_mode": "shift"}])
def test_train_rejects_augmentation_without_epochs(store, option):
    with expect_error("conflicting_options", "`augment_epochs`"):
        train_tiny(store, "a", network=option)


def test_commands_report_ignored_common_options(store):
    names = [
        row["name"]
        for row in parse_tsv(run_command("info", "--cell", "b", "--threads", "1").stdout)
    ]
    assert names == ["b", "b/context", "b/epw"]
    assert "--seed. [unused_option]" in run_command("info", "--seed", "3").stderr
    assert "[unused_option]" in run_command("remove", "b", "--cell", "a", exit_code=1).stderr


def test_train_pretrains_only_on_selected_cell_lines(store):
    network = epitool.NetworkSettings(kernels=2, dense=2, epochs=1, pretrain_epochs=1)
    options = {"protocol": "pretrain-others", "pretrain_cells": ["c"], "network": network}
    [row] = epitool.train("cnn", FIRST_FOLD, **options)
    assert epitool.info(row["run"])[0]["trained_on"] == "a, c"


def test_tuning_selects_best_then_smallest_trial(store):
    [row] = epitool.train("targetfinder", FIRST_FOLD, trees=TreeSettings(trees=8, tune=True))
    final, *trial_fits = (
        Store().get(FITS, key) for key in Store().get(RUNS, row["run"]).record.all_fit_keys
    )
    by_depth = {fit.record.trial.depth: fit.record.trial.auprc[0] for fit in trial_fits}
    assert len(set(by_depth.values())) == 5
    assert final.record.config.trees.depth == max(by_depth, key=by_depth.get)
    trials = [TuningTrial(2, (10, 20), (0.1, 0.3)), TuningTrial(3, (10, 20), (0.4, 0.4))]
    selected = select_tuned_config(final.record.config, trials).trees
    assert (selected.trees, selected.depth) == (10, 3)


def test_negative_rate_reaches_card_and_exports(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", cells=["plain"])
    table = to_columns(epitool.export_pairs())
    names = [f"gene{start}" for start in table["promoter_start"]]
    rows = zip(*list(table.values())[:6], table["label"], names, np.full(len(names), 0.1))
    epitool.convert(write_pairs("a.tsv", rows, ("label", "promoter_name", "negative_rate")))
    runs = {}
    for cell in ("plain", "a"):
        epitool.compute_features(
            "context", cells=[cell], tracks=simulation_directory / "a.tracks.csv"
        )
        runs[cell] = epitool.train("context", Training((cell,), fold=0), trees=FEW_TREES)[0]["run"]
    assert [epitool.info(name)[0]["population"] for name in runs.values()] == [
        "table",
        "candidates",
    ]
    assert predict_scores(runs["plain"]).mean() > 3 * predict_scores(runs["a"]).mean()
    for tables in (
        epitool.export_pairs(cells=["a"], names=True),
        epitool.export_features(cells=["a"]),
        epitool.export_scores(runs["a"]),
        epitool.predict(runs["a"]),
    ):
        assert set(to_columns(tables)["negative_rate"]) == {0.1}
    assert list(to_columns(epitool.export_pairs(cells=["a"], names=True))["promoter_name"]) == names
    epitool.convert(write_tables("both.tsv", epitool.export_pairs()), store="again")
    assert "negative_rate" not in to_columns(epitool.export_pairs(store="again", cells=["plain"]))
    assert "negative_rate" in to_columns(epitool.export_pairs(store="again", cells=["a"]))


def test_audit_accepts_run_with_missing_track(store, simulation_directory):
    only_ctcf = write_manifest("m.csv", CTCF=simulation_directory / "b.CTCF.bed")
    epitool.compute_features("context", cells=["b"], tracks=only_ctcf)
    training = Training(("a", "b"), fold=0, name="pool")
    epitool.train("context", training, protocol="pooled", trees=FEW_TREES)
    [row] = epitool.audit("pool", cells=["b"])
    assert row["learned_auprc"] > row["chance"]


def test_predict_keeps_stored_tracks_with_genome(store, simulation_directory):
    [row] = epitool.train("context", FIRST_FOLD, protocol="pooled", trees=FEW_TREES)
    actual = predict_scores(
        row["run"],
        simulation_directory / "b.tsv",
        cells=["b"],
        genome=simulation_directory / "genome.fa",
    )
    assert actual == pytest.approx(predict_scores(row["run"], cells=["b"]))


def test_compute_features_updates_assembly_of_renamed_track(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv")
    for assembly in ("hg38", "hg19"):
        track = shutil.copy(simulation_directory / "a.CTCF.bed", f"CTCF.{assembly}.bed")
        epitool.compute_features("ep", tracks=write_manifest("m.csv", CTCF=track))
        assert Store().get(FEATURES, "a/ep").record.assembly == assembly


def test_train_distinguishes_columns_by_case(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", store="plain")
    table = to_columns(epitool.export_pairs(store="plain"))
    label = table["label"]
    noise = np.random.default_rng(0).random(len(table["label"]))
    rows = zip(*list(table.values())[:6], label, label + noise / 2, noise)
    epitool.convert(write_pairs("a.tsv", rows, ("label", "Pol2 (enhancer)", "POL2 (promoter)")))
    assert epitool.train("pep", Training(features="imported"), trees=FEW_TREES)[0]["auprc"] > 0.99


def test_propensity_uses_folds_of_each_identical_cell_line(simulation_directory):
    for cell in "xy":
        epitool.convert(simulation_directory / "a.tsv", cells=[cell])
    table = to_columns(epitool.export_pairs())
    fold = np.random.default_rng(0).integers(2, size=len(table["cell"]))
    rows = zip(*list(table.values())[:6], table["cell"], fold)
    epitool.split("mine", table=write_pairs("folds.tsv", rows, ("cell", "fold")))
    shutil.copytree("epitool.zarr", "alone")
    _, joint_row = epitool.propensity(["product"], Training(split="mine"))
    assert [joint_row] == epitool.propensity(
        ["product"], Training(("y",), split="mine"), store="alone"
    )


def test_predict_rejects_memorized_positions_in_other_assembly(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", assembly="hg19")
    epitool.propensity(["nearest", "geometry"], FIRST_FOLD)
    epitool.convert(simulation_directory / "b.tsv", assembly="hg38")
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        predict_scores("nearest-a", cells=["b"])
    geometry_scores = predict_scores("geometry-a", simulation_directory / "b.tsv", assembly="hg38")
    assert geometry_scores == pytest.approx(predict_scores("geometry-a", cells=["b"]))


@pytest.mark.parametrize("model", ["regulation", "abc"])
def test_regulation_scores_match_across_entry_points(model, tmp_path):
    sample = screens.simulate_sample().select_tracks(["DNase", "H3K27ac"])
    screens.write_sample(sample, tmp_path)
    pairs = screens.simulate_screen(sample)
    # Only gene_classes distinguishes these genes from the others.
    unregulated = sample.reference.genes.symbol[::2]
    label = pairs.labels * ~np.isin(pairs.names["promoter_name"], unregulated)
    epitool.convert(screens.write_screen(replace(pairs, label=label), tmp_path / "screen.tsv"))
    class_rows = "".join(f"{symbol}\tTrue\n" for symbol in unregulated)
    Path("classes.tsv").write_text(f"TargetGene\tis_ubiquitous_uniform\n{class_rows}")
    files = {"tracks": "tracks.csv", "genes": "genes.bed"}
    uses_labels = registry.MODELS[model].uses_labels
    epitool.compute_features(model, **files, gene_classes="classes.tsv" if uses_labels else None)
    training = Training(name="mine", fold=0, all_data=True)
    epitool.train(model, training, trees=TreeSettings(trees=40 if uses_labels else None))
    expected = predict_scores("mine")
    epitool.export_model("mine", "m.epitool")
    assert predict_scores("mine", "screen.tsv") == pytest.approx(expected)

    epitool.compute_features(model, **files)
    assert predict_scores("m.epitool", cells=["screen"]) == pytest.approx(expected)
    shutil.rmtree("epitool.zarr")
    assert predict_scores("m.epitool", "screen.tsv", **files) == pytest.approx(expected)
    if model == "abc":  # `link` scales down the scores of silent genes, so express them all
        levels = "".join(f"{symbol}\t50\n" for symbol in sample.reference.genes.symbol)
        Path("rna.tsv").write_text(f"gene\tTPM\n{levels}")
        files["expression"] = "rna.tsv"
    links = to_columns(epitool.link(**files, model="m.epitool", everything=True))
    by_pair = dict(zip(zip(links["enhancer_start"], links["gene"]), links["score"]))
    linked = [
        by_pair[pair]
        for pair in zip(pairs.enhancer.pair_intervals.start, pairs.get_text_column("promoter_name"))
    ]
    assert linked == pytest.approx(expected, rel=1e-4)
