"""Barcode tables, and fragment counts compared with a brute-force count and with bedtools."""

import gzip
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from epitool.formats import fragments
from epitool.formats.clusters import read_clusters
from epitool.formats.count_matrices import build_peaks
from epitool.formats.fragments import count_fragments
from epitool.formats.peaks import read_peaks
from epitool.genome.intervals import Intervals
from tests.support import expect_error, get_log_message

PEAKS = build_peaks(Intervals.from_columns(["chr1", "chr2"], [100, 100], [200, 200]), None)


def read_text_clusters(text):
    Path("clusters.txt").write_text(text)
    return read_clusters("clusters.txt")


def count_text(text, clusters="AAAC-1\ta\nAAAG-1\tb\n"):
    Path("fragments.tsv").write_text(text)
    return count_fragments("fragments.tsv", PEAKS, read_text_clusters(clusters))


@pytest.mark.parametrize(
    "text",
    [
        "AAAC-1\t10\nAAAG-1\t2\n",
        "Barcode,Cluster\nAAAC-1,10\nAAAG-1,2\n",
        "sep=;\nBarcode;Cluster\nAAAC-1;10\nAAAG-1;2\n",
        "cluster;barcode\n10;AAAC-1\n2;AAAG-1\n",
        ",leiden_0.5\nAAAC-1,10\nAAAG-1,2\n",
        '"","orig.ident","seurat_clusters"\n"AAAC-1","x","10"\n"AAAG-1","x","2"\n',
        '"orig.ident" "seurat_clusters"\n"AAAC-1" "x" "10"\n"AAAG-1" "x" "2"\n',
        "AAAC-1\t10\nAAAG-1\t2\nAAAC-1\t10\n",
    ],
)
def test_read_clusters_accepts_common_layouts(text):
    clusters = read_text_clusters(text)
    assert clusters.barcodes.tolist() == ["AAAC-1", "AAAG-1"]
    assert clusters.names == ("2", "10")
    assert clusters.cluster_indices.tolist() == [1, 0]


def test_read_clusters_splits_replicates():
    clusters = read_text_clusters("barcode,cluster,replicate\nA,T,r1\nC,T,r2\nG,B,r1\nN,NA,r1\n")
    assert clusters.names == ("B_r1", "T_r1", "T_r2")
    assert clusters.groups == ("B", "T", "T")
    assert clusters.cluster_indices.tolist() == [1, 2, 0, -1]


@pytest.mark.parametrize(
    ("text", "code", "value"),
    [
        ("A\tx\nC\ty\nA\ty\n", "conflicting_rows", "line 3"),
        ("barcode,cluster,group\nA,x,1\nC,x,2\n", "conflicting_rows", "line 3"),
        ("barcode,depth,tsse\nA,1,2\n", "missing_column", "tsse"),
        ("AAAC-1\nAAAG-1\n", "missing_column", "AAAC-1"),
    ],
)
def test_read_clusters_rejects_invalid_table(text, code, value):
    with expect_error(code, value):
        read_text_clusters(text)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_count_fragments_equals_brute_force(monkeypatch, is_sorted):
    monkeypatch.setattr(fragments, "_BLOCK_BYTES", 5000)
    rng = np.random.default_rng(0)
    # The coordinates have 1 to 10 digits, and the peaks overlap and nest.
    origins = np.array([0, 9_999_000, 99_999_000, 4_000_000_000])

    def draw_intervals(count, contigs):
        start = rng.choice(origins, count) + rng.integers(0, 3000, count)
        end = start + rng.integers(1, 400, count)
        return Intervals.from_columns(rng.choice(contigs, count), start, end)

    peaks = draw_intervals(150, ["chr1", "chr10", "chrX"])
    reads = draw_intervals(4000, ["1", "10", "X", "GL000220.1"])
    if is_sorted:
        reads = reads[np.lexsort((reads.start, reads.contig))]
    barcodes = ["ACGT" * 6, "ACGT" * 6 + "A", "B.1", "B.10", "12345678", "unlisted"]
    cells = rng.integers(0, len(barcodes), len(reads))
    lines = [
        f"{chrom}\t{start}\t{end}\t{barcodes[cell]}\t7\n"
        for chrom, start, end, cell in zip(reads.chrom, reads.start, reads.end, cells)
    ]
    Path("fragments.tsv.gz").write_bytes(gzip.compress(("# id=x\n#\n" + "".join(lines)).encode()))
    clusters = read_text_clusters("".join(f"{barcodes[i]}\tc{i % 3}\n" for i in range(5)))

    matrix = count_fragments("fragments.tsv.gz", build_peaks(peaks, None), clusters)

    overlaps = (
        (peaks.chrom[:, None] == "chr" + reads.chrom)
        & (peaks.start[:, None] < reads.end)
        & (peaks.end[:, None] > reads.start)
    )
    expected = [overlaps[:, (cells % 3 == index) & (cells < 5)].sum(axis=1) for index in range(3)]
    np.testing.assert_array_equal(matrix.values.T, expected)
    assert matrix.cell_counts.tolist() == [2, 2, 1]


@pytest.mark.parametrize(
    "text",
    [
        "chr1\t150\t160\tAAAC-1\r\nchr2\t199\t260\tAAAG-1\r\n",
        "chrom\tstart\tend\tbarcode\nchr1\t150\t160\tAAAC-1\n\nchr2\t199\t260\tAAAG-1",
        "chr1\t150\t160\tAAAC-1\t1\t+\nchr1\t200\t260\tAAAG-1\t1\t-\nchr2\t0\t101\tAAAG-1\t1\t+\n",
    ],
)
def test_count_fragments_accepts_layouts(text):
    assert count_text(text).values.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("clusters", ["AAAC\ta\nAAAG\tb\n", "pbmc#AAAC-1\ta\npbmc#AAAG-1\tb\n"])
def test_count_fragments_matches_renamed_barcodes(clusters):
    matrix = count_text("chr1\t150\t160\tAAAC-1\nchr2\t150\t160\tAAAG-1\n", clusters)
    assert matrix.values.tolist() == [[1, 0], [0, 1]]


def test_count_fragments_rejects_barcodes_of_several_libraries():
    with expect_error("no_matching_barcodes", "x#AAAC-1", "(AAAC-1)"):
        count_text("chr1\t150\t160\tAAAC-1\n", "x#AAAC-1\ta\ny#AAAC-1\tb\n")


def test_count_fragments_names_unmatched_barcodes(caplog):
    count_text("chr1\t150\t160\tAAAC-1\nchr1\t150\t160\tTTTT-1\nchr1\t150\t160\tAAAC-1\n")
    assert "1 of 2" in get_log_message(caplog, "unmatched_barcodes")
    assert "AAAG-1" in get_log_message(caplog, "unmatched_barcodes")
    assert "1 of 3" in get_log_message(caplog, "unlisted_barcodes")
    assert "TTTT-1" in get_log_message(caplog, "unlisted_barcodes")


@pytest.mark.parametrize(
    "line", ["chr1\t150\t160", "chr1\t160\t150\tA", "chr1\t-5\t9\tA", "chr1 1 2 A", "chr1\t15"]
)
def test_count_fragments_rejects_invalid_line(line):
    with expect_error("invalid_fragment", "line 3"):
        count_text(f"# comment\nchr1\t150\t160\tAAAC-1\n{line}")


def test_count_fragments_rejects_other_chromosomes():
    with expect_error("no_signal_in_peaks", "scaffold_1", "chr1"):
        count_text("scaffold_1\t150\t160\tAAAC-1\n")


@pytest.mark.skipif(not shutil.which("bedtools"), reason="bedtools is not installed")
def test_count_fragments_equals_awk_and_bedtools(data):
    fragments_path = data / "singlecell/PBSmall.fragments.tsv.gz"
    peaks_path = data / "singlecell/atac_v1_pbmc_5k_peaks.hg19.bed.gz"
    text = gzip.decompress(fragments_path.read_bytes()).decode()
    barcodes = sorted({line.split("\t")[3] for line in text.splitlines()})
    clusters = read_text_clusters("".join(f"{name}\t{name[0]}\n" for name in barcodes))
    program = 'NR == FNR {cluster[$1] = $2; next} {print > (cluster[$4] ".bed")}'
    subprocess.run(["awk", program, "clusters.txt", "-"], input=text, text=True, check=True)

    matrix = count_fragments(fragments_path, read_peaks(peaks_path), clusters)

    assert matrix.names == ("B", "M", "T")
    for name, counts in zip(matrix.names, matrix.values.T):
        command = ["bedtools", "intersect", "-c", "-a", peaks_path, "-b", f"{name}.bed"]
        lines = subprocess.check_output(command, text=True).splitlines()
        assert counts.tolist() == [int(line.split("\t")[3]) for line in lines]
