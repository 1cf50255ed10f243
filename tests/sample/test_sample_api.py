"""Reading and validation of a sample through the public API."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool.formats.meme import format_motifs
from epitool.formats.tables import reader
from epitool.genome.motifs import Motif
from epitool.sample.ctcf import BUILTIN_CTCF_MOTIF
from tests.sample.synthetic import (
    SyntheticSample,
    build_sample,
    simulate_liftover,
    write_bigwig,
    write_manifest,
    write_peaks,
    write_rows,
    write_sites,
)
from tests.support import expect_error, get_log_codes, get_log_message, to_columns, write_pairs

SAMPLE = SyntheticSample.from_seed()


def compute_columns(name="ep", cell="x", **files):
    epitool.compute_features(name, cells=[cell], **files)
    return to_columns(epitool.export_features(name, cells=[cell]))


def write_random_pairs(path, enhancers, promoters):
    """Pair each enhancer with a random promoter on its chromosome."""
    rng = np.random.default_rng(0)
    rows = []
    for chrom, start, end in zip(enhancers.chrom, enhancers.start, enhancers.end):
        row = rng.choice(np.flatnonzero(promoters.chrom == chrom))
        rows.append([chrom, start, end, chrom, promoters.start[row], promoters.end[row], row % 2])
    return write_pairs(path, rows)


def open_pipe(path):
    os.mkfifo("pipe")
    data = Path(path).read_bytes()
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    return "pipe"


def test_compute_features_marks_unmeasured_chromosome_missing():
    rows = [["chr1", 1000, 2000, "chr1", 9000, 9500, 1], ["chr2", 10, 20, "chr2", 900, 950, 0]]
    epitool.convert(write_pairs("x.tsv", rows))
    runs = ("chr1", [1000, 1500], [1500, 2000], [2000.0, 4000.0])
    fragments = write_rows("fragments", "chr1", [900, 1990, 2000], 2100, "ACGTACGTACGTACGT-1", 7)
    tracks = write_manifest(
        ("bedGraph", write_rows("coverage", *runs)),
        ("bigWig", write_bigwig("coverage.bw", *runs)),
        ("reads", fragments),
    )
    columns = compute_columns(tracks=tracks)
    for name, value in [("bedGraph", 3000), ("bigWig", 3000), ("reads", 0.002)]:
        assert columns[f"{name} (enhancer)"] == pytest.approx([value, np.nan], nan_ok=True)
        assert columns[f"{name} (promoter)"] == pytest.approx([0, np.nan], nan_ok=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The file of a model that was trained on DNase-seq."""
    directory = tmp_path_factory.mktemp("model")
    store = {"store": directory / "store"}
    epitool.convert(
        write_random_pairs(directory / "x.tsv", SAMPLE.enhancers, SAMPLE.promoters), **store
    )
    peaks = write_peaks(directory / "peaks", SAMPLE.accessible)
    tracks = write_manifest(("DNase-seq", peaks), path=directory / "tracks.csv")
    epitool.compute_features("ep", tracks=tracks, **store)
    trees = epitool.TreeSettings(trees=5)
    (row,) = epitool.train("targetfinder", trees=trees, **store)
    epitool.export_model(row["run"], directory / "model.epitool", **store)
    return directory / "model.epitool"


def predict_with_peaks(model, pairs, name="DNase-seq", peaks=SAMPLE.accessible, **options):
    tracks = write_manifest((name, write_peaks("peaks", peaks)))
    return epitool.predict(model, pairs, tracks=tracks, **options)


def test_predict_matches_track_by_role(model):
    pairs = write_random_pairs("pairs", SAMPLE.enhancers, SAMPLE.promoters)
    expected = to_columns(predict_with_peaks(model, pairs))["score"]
    assert len(set(expected)) > 5
    assert (
        to_columns(predict_with_peaks(model, pairs, "ATAC"))["score"].tolist() == expected.tolist()
    )


@pytest.mark.parametrize("first", ["chr1", "chr2"])
def test_predict_gives_na_on_unmeasured_chromosome(model, monkeypatch, caplog, first):
    monkeypatch.setattr(reader, "_BLOCK_CHARS", 5000)
    enhancers = SAMPLE.enhancers[np.argsort(SAMPLE.enhancers.chrom != first)]
    peaks = SAMPLE.accessible[SAMPLE.accessible.is_on_chromosomes(["chr1"])]
    columns = to_columns(
        predict_with_peaks(
            model, write_random_pairs("pairs", enhancers, SAMPLE.promoters), peaks=peaks
        )
    )
    is_unmeasured = enhancers.is_on_chromosomes(["chr2"])
    assert np.isnan(columns["score"]).tolist() == is_unmeasured.tolist()
    assert f"{is_unmeasured.sum()} of 900" in get_log_message(caplog, "unscored_pairs")


def test_predict_rejects_displaced_pairs_before_output(model, monkeypatch):
    pairs = write_random_pairs(
        "pairs", simulate_liftover(SAMPLE.enhancers), simulate_liftover(SAMPLE.promoters)
    )
    with expect_error("assembly_mismatch"):
        next(predict_with_peaks(model, open_pipe(pairs)))
    monkeypatch.setattr(reader, "_BLOCK_CHARS", 200)
    with expect_error("assembly_mismatch"):
        next(predict_with_peaks(model, pairs))


def test_compute_features_rejects_displaced_sites_from_pipe():
    epitool.convert(write_random_pairs("x.tsv", SAMPLE.enhancers, SAMPLE.promoters))
    tracks = write_manifest(("CTCF", write_peaks("peaks", SAMPLE.ctcf)))
    sites = open_pipe(write_sites("sites", simulate_liftover(SAMPLE.sites)))
    with expect_error("assembly_mismatch", "peaks and pipe", "shift"):
        compute_columns("context", tracks=tracks, ctcf_sites=sites)


def test_assembly_option_overrides_filename(model):
    row = ["chr1", 1000, 2000, "chr1", 9000, 9500, 1]
    assert epitool.convert(write_pairs("x.hg19ToHg38.tsv", [row]))[0]["assembly"] == "hg38"
    pairs = write_pairs("y.hg19.tsv", [row])
    assert epitool.convert(pairs, assembly="hg38")[0]["assembly"] == "hg38"
    for name in ("peaks.hg19ToHg38.bed", "peaks.hg19.bed"):
        tracks = write_manifest(("ATAC", write_rows(name, "chr1", [1000], 1100, ".", 50)))
        assert compute_columns(tracks=tracks, assembly="hg38")["ATAC (enhancer)"] == pytest.approx(
            [0.05]
        )
        assert len(next(epitool.predict(model, pairs, tracks=tracks, assembly="hg38"))) == 1
    with expect_error("assembly_mismatch"):
        compute_columns(tracks=tracks)


@pytest.mark.parametrize("assembly", ["mm9", "mm10", "GRCm39"])
def test_convert_rejects_pairs_past_mouse_chromosome(assembly):
    pairs = write_pairs("x.tsv", [["chr19", 70_000_000, 70_000_500, "chr19", 9000, 9500, 1]])
    with expect_error("contig_bounds_exceeded", "70000000"):
        epitool.convert(pairs, assembly=assembly)


def test_compute_features_orients_reversed_motif(simulation_directory, caplog):
    epitool.convert(simulation_directory / "a.tsv", cells=["x"])
    files = {
        "tracks": simulation_directory / "a.tracks.csv",
        "genome": simulation_directory / "genome.fa",
    }
    expected = compute_columns("context", **files)
    other = Motif("AHR_HUMAN.H11MO.0.B", "", np.eye(4))
    reversed_motif = Motif(
        "CTCF_HUMAN.H11MO.0.A",
        "",
        BUILTIN_CTCF_MOTIF.probabilities[::-1, ::-1],
        BUILTIN_CTCF_MOTIF.site_count,
    )
    Path("motifs.meme").write_text("".join(format_motifs([other, reversed_motif])))
    np.testing.assert_equal(compute_columns("context", motifs="motifs.meme", **files), expected)
    assert get_log_codes(caplog).count("genome_scan") == 1
    unoriented = compute_columns("context", tracks=files["tracks"])
    with pytest.raises(AssertionError):
        np.testing.assert_equal(unoriented, expected)


@pytest.mark.parametrize("other", ["ctcf_sites", "genes"])
def test_read_sample_distinguishes_real_assemblies(data, other):
    paths = {
        "ctcf_sites": "annotation/ctcf_sites.{}.bed.gz",
        "genes": "genes/CollapsedGeneBounds.{}.bed.gz",
    }
    peaks = shutil.copy(data / "abc/K562.chr22.GRCh38.atac.narrowPeak.gz", "peaks")
    same = shutil.copy(data / paths[other].format("hg38"), "same")
    assert build_sample(peaks=peaks, **{other: same}).reference.assembly == "hg38"
    with expect_error("assembly_mismatch"):
        build_sample(
            peaks=peaks, **{other: shutil.copy(data / paths[other].format("hg19"), "other")}
        )
