"""The examples at small size, the installed package, and the generated reference."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.metrics import roc_auc_score

import epitool
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store
from tests.support import (
    ROOT,
    TINY_OPTIONS,
    parse_tsv,
    to_columns,
    write_motifs,
    write_pairs,
    write_speid,
)
from tests.tools.command_reference import format_reference


def run_example(name, *arguments, exit_code=0, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [
        sys.executable if name.endswith(".py") else "bash",
        ROOT / "examples" / name,
        *arguments,
    ]
    process = subprocess.run(
        command, env=os.environ | {"PATH": path} | variables, capture_output=True, text=True
    )
    assert process.returncode == exit_code, process.stderr
    return process.stdout


def read_tsv(path):
    return parse_tsv(Path(path).read_text())


def test_cnn_paper_example_writes_every_table(store):
    cells = {name: read_pairs(Store().get(CELLS, name), sequence=True)[:400] for name in "ab"}
    write_speid(
        "all.h5",
        {
            name: (*(anchor.sequence[anchor.index] for anchor in pairs.anchors), pairs.label)
            for name, pairs in cells.items()
        },
    )
    training_options = " ".join([*TINY_OPTIONS, "--augment-epochs=1"])
    run_example(
        "cnn_paper.sh",
        "all.h5",
        "out",
        SPLITS="random",
        TRAIN=training_options,
        PRETRAIN="--pretrain-epochs=1",
    )
    for name in (
        "tables2-3",
        "tables4-5",
        "tables6-7",
        "tables8-9",
        "deep-cnn",
        "inception",
        "epiann",
    ):
        rows = read_tsv(f"out/random.{name}.tsv")
        assert [row["train"] for row in rows] == ["a", "b"] * 3
        run_a, run_b = read_tsv(f"out/random.{name}.runs.tsv")
        for row_a, row_b in zip(rows[::2], rows[1::2]):
            assert (row_a["a"], row_b["b"]) == (run_a[row_a["metric"]], run_b[row_b["metric"]])
        cross_scores = to_columns(
            epitool.export_scores(run_a["run"], store="out/epitool.zarr", cells=["b"])
        )
        expected = roc_auc_score(cross_scores["label"], cross_scores["score"])
        assert float(rows[0]["b"]) == pytest.approx(expected, abs=1e-5)
    assert len(read_tsv("out/random.figure2.tsv")) == 10


def test_propensity_paper_example_writes_every_figure(simulation_directory):
    inputs = (
        simulation_directory / "a.tsv",
        simulation_directory / "a.tracks.csv",
        simulation_directory / "genome.fa",
        write_motifs("m.meme", ["CCACCAGGGGGC"]),
    )
    run_example("propensity_paper.sh", *inputs, "out", FOLDS="3", TREES="--trees=5 --depth=2")
    assert float(read_tsv("out/figure1.tsv")[1]["auroc"]) > 0.7
    assert [row["depth"] for row in read_tsv("out/table1.tsv")] == ["2"] * 3
    assert read_tsv("out/figures5-6.tsv")[1]["versus"] == "layer-learned"


def test_link_peaks_example_ranks_loops_first(simulation_directory):
    for cell in "ab":
        os.mkdir(cell)
        shutil.copy(simulation_directory / f"{cell}.H3K27ac.bed", f"{cell}/enhancers.bed")
        shutil.copy(simulation_directory / f"{cell}.H3K4me3.bed", f"{cell}/promoters.bed")
        Path(cell, "tracks.csv").write_text(
            f"name,filename\nCTCF,{simulation_directory}/{cell}.CTCF.bed\n"
        )
    Path("a/loops.bedpe").write_text(
        "".join(
            line
            for line in (simulation_directory / "a.tsv").read_text().splitlines(True)
            if line[-2] == "1"
        )
    )
    run_example(
        "link_peaks.sh",
        "a",
        "b",
        simulation_directory / "ctcf_sites.bed",
        "out",
        TRAIN="--trees=20",
    )
    top_links = sorted(read_tsv("out/links.tsv"), key=lambda row: -float(row["Score"]))[:50]
    assert (
        float(top_links[-1]["Score"]) > 0.3
        and max(int(row["DistanceToTSS"]) for row in top_links) < 300_000
    )


def test_link_samples_example_resumes_after_failure(simulation_directory):
    arguments = (
        "link_samples.sh",
        simulation_directory / "a.genes.bed",
        "out",
        simulation_directory / "a.ATAC.bed",
        "b.bed",
    )
    Path("b.bed").write_text("chr1\t100\tbroken\n")
    run_example(*arguments, exit_code=1)
    [result_path] = Path("out").glob("*.gz")
    modification_time = result_path.stat().st_mtime_ns
    shutil.copy(simulation_directory / "a.ATAC.bed", "b.bed")
    counts = parse_tsv(run_example(*arguments))
    assert result_path.stat().st_mtime_ns == modification_time
    linked_genes = {
        row["gene"] for row in parse_tsv(gzip.decompress(result_path.read_bytes()).decode())
    }
    assert linked_genes and {row["gene"]: row["samples"] for row in counts} == dict.fromkeys(
        linked_genes, "2"
    )


def test_referee_example_reports_leak(store):
    epitool.propensity(["nearest"], epitool.Training(("a",), split="random"))
    scores = to_columns(epitool.export_scores("nearest-a-random"))
    write_pairs("scores.tsv", zip(*scores.values()), list(scores)[6:])
    output = run_example("referee.py", "scores.tsv", "submitted.zarr")
    [row] = epitool.audit("scores-scores", store="submitted.zarr")
    assert (row["status"], row["skill"]) == ("leak", "does not beat baselines")
    assert " ".join(output.splitlines()) == row["verdict"]


def test_demo_runs_from_wheel_without_cache_directory(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-compile",
    ]
    subprocess.run([*install, "--target", "site", *tmp_path.glob("*.whl")], check=True)
    # A file at a cache directory's path prevents even root from writing there.
    for package in tmp_path.glob("site/epitool/**/__init__.py"):
        (package.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("XDG_", "NUMBA_", "MPL"))
    }
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path / "site")}
    process = subprocess.run(
        ["site/bin/epitool", "demo"], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    leaky, clean, context = parse_tsv(process.stdout)
    assert [row["status"] for row in (leaky, clean, context)] == ["leak", "clean", "clean"]
    assert float(context["auprc"]) > float(leaky["auprc"]) > 2 * float(clean["auprc"])
    assert (tmp_path / "epitool-demo/report.html").stat().st_size > 10_000


def test_command_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == format_reference(), "run: make reference"
