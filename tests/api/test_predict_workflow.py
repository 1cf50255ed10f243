"""The path from a table of pairs to predictions: pairs, features, train, predict and explain."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score

import epitool
from epitool import Training, TreeSettings
from epitool.formats.tables.writer import format_tables
from tests.support import (
    expect_error,
    get_log_codes,
    get_log_message,
    to_columns,
    train_tiny,
    write_pairs,
)

FEW_TREES = TreeSettings(trees=40)


def write_tables(path, tables):
    with open(path, "wb") as file:
        file.writelines(format_tables(tables))
    return path


def test_pairs_matches_brute_force(tmp_path):
    rng = np.random.default_rng(0)
    enhancers, promoters = (
        {
            (rng.integers(1, 3), start, start + rng.integers(1, 90))
            for start in rng.integers(3000, size=60)
        }
        for _ in "ep"
    )
    (tmp_path / "e.bed").write_text(
        "".join(f"chr{chrom}\t{start}\t{end}\n" for chrom, start, end in enhancers)
    )
    (tmp_path / "p.bed").write_text(
        "".join(f"{chrom}\t{start}\t{end}\tgene{start}\n" for chrom, start, end in promoters)
    )
    columns = to_columns(epitool.pairs("e.bed", "p.bed", min_distance=20, max_distance=500))
    expected = [
        (start, end, gene_start, gene_end, f"gene{gene_start}")
        for chrom, start, end in enhancers
        for gene_chrom, gene_start, gene_end in promoters
        if chrom == gene_chrom
        and 20 <= abs((start + end) // 2 - (gene_start + gene_end) // 2) <= 500
        and (end <= gene_start or gene_end <= start)
    ]
    names = ("enhancer_start", "enhancer_end", "promoter_start", "promoter_end", "promoter_name")
    assert sorted(zip(*(columns[name] for name in names))) == sorted(expected)


def test_pooled_model_is_calibrated_in_new_cell_line(simulation_directory, tmp_path, caplog):
    def write_labelled_pairs(cell, **options):
        positives = [
            line
            for line in (simulation_directory / f"{cell}.tsv").read_text().splitlines(True)
            if line.endswith("1\n")
        ]
        (tmp_path / "loops.bedpe").write_text("".join(positives))
        peaks = (simulation_directory / f"{cell}.{mark}.bed" for mark in ("H3K27ac", "H3K4me3"))
        return write_tables(f"{cell}.tsv", epitool.pairs(*peaks, loops="loops.bedpe", **options))

    sites = simulation_directory / "ctcf_sites.bed"
    for cell in "ab":
        epitool.convert(write_labelled_pairs(cell, ratio=5))
        epitool.compute_features(
            "context",
            cells=[cell],
            tracks=simulation_directory / f"{cell}.tracks.csv",
            ctcf_sites=sites,
        )
    [run] = {row["run"] for row in epitool.train("context", protocol="pooled", trees=FEW_TREES)}
    (tmp_path / "subset.csv").write_text(
        f"name,filename\nctcf,{simulation_directory}/c.CTCF.bed\n"
        f"rad21,{simulation_directory}/c.RAD21.bed\n"
    )
    table = write_labelled_pairs("c", negatives="all")
    for tracks in (simulation_directory / "c.tracks.csv", "subset.csv"):
        scored = to_columns(epitool.predict(run, table, tracks=tracks, ctcf_sites=sites))
        label = scored["label"].astype(int)
        assert average_precision_score(label, scored["score"]) > 0.5 > 10 * label.mean()
        assert 0.5 < scored["score"].mean() / label.mean() < 2
        assert scored["held_out"].all()
    assert "H3K27ac, H3K4me3" in get_log_message(caplog, "missing_optional_tracks")
    unoriented = to_columns(epitool.predict(run, table, tracks="subset.csv"))["score"]
    assert 0.5 < unoriented.mean() / label.mean() < 2
    assert "missing_ctcf_sites" in get_log_codes(caplog)


def train_run(store, model):
    if model == "cnn":
        return train_tiny(store, "a", fold="all")[0]["run"]
    if model in ("targetfinder", "context"):
        return epitool.train(model, Training(("a",)), trees=FEW_TREES)[0]["run"]
    return epitool.propensity([model], Training(("a",)))[0]["run"]


@pytest.mark.parametrize("model", ["cnn", "targetfinder", "context", "learned"])
def test_predict_returns_held_out_scores_for_any_rows(store, simulation_directory, tmp_path, model):
    run = train_run(store, model)
    all_rows = to_columns(epitool.predict(run, simulation_directory / "a.tsv"))
    assert list(all_rows)[6:] == ["label", "score", "held_out"]
    assert all_rows["score"] == pytest.approx(
        to_columns(epitool.export_scores(run))["score"], abs=1e-6
    )
    assert all_rows["score"] == pytest.approx(to_columns(epitool.predict(run))["score"], abs=1e-6)
    header, *lines = (simulation_directory / "a.tsv").read_text().splitlines(True)
    (tmp_path / "subset.tsv").write_text(header + "".join(lines[::-37]))
    assert to_columns(epitool.predict(run, "subset.tsv"))["score"] == pytest.approx(
        all_rows["score"][::-37], abs=1e-6
    )


def test_predict_flags_held_out_chromosomes(store, simulation_directory):
    run = train_tiny(store, "a")[0]["run"]
    scored = to_columns(epitool.predict(run))
    assert np.array_equal(
        scored["held_out"],
        to_columns(epitool.export_pairs(cells=["a"], split="chromosome"))["fold"] == 0,
    )
    e2g, bedpe = (
        to_columns(epitool.predict(run, simulation_directory / "a.tsv", style=style))
        for style in ("e2g", "bedpe")
    )
    assert " ".join(e2g) == (
        "chr start end name class TargetGene TargetGeneEnsemblID TargetGeneTSS CellType Score "
        "DistanceToTSS held_out Model"
    )
    assert np.array_equal(e2g["Score"], bedpe["score"]) and list(bedpe).index("score") == 7
    assert np.array_equal(
        e2g["DistanceToTSS"], abs(scored["enhancer_start"] - scored["promoter_start"])
    )
    assert len(to_columns(epitool.predict(run, write_pairs("empty.tsv", [])))["score"]) == 0


@pytest.mark.parametrize("model", ["targetfinder", "context"])
def test_explain_contributions_sum_to_score(store, model):
    run = train_run(store, model)
    contributions = epitool.explain(run, pair=7).contributions
    assert expit(sum(row["contribution"] for row in contributions)) == pytest.approx(
        to_columns(epitool.export_scores(run))["score"][6], rel=1e-3
    )
    assert sum(row["share"] for row in epitool.explain(run).contributions) == pytest.approx(1)


def test_train_on_shuffled_labels_scores_at_chance(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", store="other")
    table = to_columns(epitool.export_pairs(store="other"))
    epitool.convert(
        write_pairs(
            "x.tsv",
            zip(*list(table.values())[:6], np.random.default_rng(0).permutation(table["label"])),
        )
    )
    epitool.compute_features(
        "context",
        tracks=simulation_directory / "a.tracks.csv",
        ctcf_sites=simulation_directory / "ctcf_sites.bed",
    )
    [row] = epitool.train("context", trees=FEW_TREES)
    assert abs(row["auroc"] - 0.5) < 0.07
    assert epitool.audit(row["run"])[0]["beats_baselines"] is False


def test_predict_rejects_incompatible_inputs(store, simulation_directory, tmp_path):
    network = train_tiny(store, "a")[0]["run"]
    trees = train_run(store, "targetfinder")
    epitool.convert(simulation_directory / "b.tsv", cells=["wide"], null_genome=True)
    with expect_error("window_length_mismatch", 600, 400):
        list(epitool.predict(network, cells=["wide"]))
    (tmp_path / "one.hg19.csv").write_text(
        f"name,filename\nCTCF,{simulation_directory}/a.CTCF.bed\n"
    )
    with expect_error("missing_tracks", "RAD21"):
        list(epitool.predict(trees, simulation_directory / "a.tsv", tracks="one.hg19.csv"))
    table = write_pairs("x.GRCh38.tsv", [["chrZ", 1, 2, "chrZ", 8, 9, 1]])
    manifest = (
        (simulation_directory / "a.tracks.csv")
        .read_text()
        .replace(",a.", f",{simulation_directory}/a.")
    )
    (tmp_path / "all.hg19.csv").write_text(manifest)
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        list(epitool.predict(trees, table, tracks="all.hg19.csv"))
    epitool.convert(table)
    with expect_error("no_shared_contigs"):
        epitool.compute_features("ep", cells=["x"], tracks=simulation_directory / "a.tracks.csv")


def test_compute_features_recomputes_after_track_changes(store, tmp_path, caplog):
    (tmp_path / "tracks.csv").write_text("name,filename\nx,x.bed\n")
    cache_hits = []
    for signal in (1, 1, 2):
        (tmp_path / "x.bed").write_text(f"chr1\t0\t9999999\tp\t{signal}\n")
        caplog.clear()
        epitool.compute_features("ep", cells=["a"], tracks="tracks.csv")
        cache_hits.append("cache_hit" in get_log_codes(caplog))
        features = to_columns(epitool.export_features("ep", cells=["a"]))
        assert features["x (enhancer)"][0] == pytest.approx(signal / 200)
    assert cache_hits == [False, True, False]
