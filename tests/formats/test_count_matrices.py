"""Count matrices as text, as AnnData and as Cell Ranger's HDF5."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy import sparse

from epitool.formats import cell_matrices
from epitool.formats.cell_matrices import read_cell_matrix
from epitool.formats.clusters import CellClusters
from epitool.formats.count_matrices import build_peaks, read_text_matrix
from epitool.genome.intervals import Intervals
from tests.support import expect_error, get_log_message

FEATURE_COUNTS = """\
# Program:featureCounts v2.0.3; Command:"featureCounts" "-F" "SAF" "-a" "peaks.saf" "{0}" "{1}"
Geneid\tChr\tStart\tEnd\tStrand\tLength\t{0}\t{1}
p1\tchr1\t101\t200\t+\t100\t1\t2
p2\tchr2\t301\t400\t+\t100\t3\t0
"""
CELL_COUNT = 40
REGIONS = [f"chr1:{1000 * index}-{1000 * index + 500}" for index in range(25)]
BARCODES = np.array([f"cell{index}" for index in range(CELL_COUNT)], object)
CODES = np.arange(CELL_COUNT) % 4 - 1  # -1 is a missing label
COUNTS = np.random.default_rng(0).poisson(0.4, (CELL_COUNT, len(REGIONS)))
TOTALS = np.array([COUNTS[np.equal(CODES, code)].sum(axis=0) for code in range(3)]).T


def read_text(text, clusters=None, peaks=None):
    Path("matrix.txt").write_text(text)
    return read_text_matrix("matrix.txt", clusters, peaks)


def list_intervals(matrix):
    intervals = matrix.peaks.intervals
    return list(zip(intervals.chrom, intervals.start, intervals.end))


@pytest.mark.parametrize(
    "text",
    [
        FEATURE_COUNTS.format("bam/a.bam", "bam/b.sorted.bam"),
        "chrom\tstart\tend\ta\tb\nchr1\t100\t200\t1\t2\nchr2\t300\t400\t3\t0\n",
        "#'chr'\t'start'\t'end'\t'a.bam'\t'b.bam'\nchr1\t100\t200\t1.0\t2.0\nchr2\t300\t400\t3\t0\n",
        "seqnames,start,end,width,strand,a,b\nchr1,101,200,100,*,1,2\nchr2,301,400,100,*,3,0\n",
        ",a,b\nchr1:100-200,1,2\nchr2:300-400,3,0\n",
        '"a"\t"b"\n"chr1-100-200"\t1\t2\n"chr2-300-400"\t3\t0\n',
        "peak\ta\tb\np1\t1\t2\np2\t3\t0\n",
    ],
)
def test_read_text_matrix_accepts_layouts(text):
    intervals = Intervals.from_columns(["chr2", "chr1"], [300, 100], [400, 200])
    matrix = read_text(text, peaks=build_peaks(intervals, np.array(["p2", "p1"], object)))
    assert list_intervals(matrix) == [("chr1", 100, 200), ("chr2", 300, 400)]
    assert matrix.names == matrix.groups == ("a", "b")
    assert matrix.values.tolist() == [[1, 2], [3, 0]]


def test_read_text_matrix_groups_nf_core_replicates():
    text = FEATURE_COUNTS.format("T0_REP1.mLb.clN.sorted.bam", "T0_REP2.mLb.clN.sorted.bam")
    matrix = read_text(text.replace("\t101\t", "\t0\t"))
    assert matrix.names == ("T0_REP1", "T0_REP2")
    assert matrix.groups == ("T0", "T0")
    assert matrix.peaks.name.tolist() == ["p1", "p2"]
    assert matrix.peaks.intervals.start[0] == 0


def test_read_text_matrix_keeps_directories_of_equal_file_names():
    assert read_text(FEATURE_COUNTS.format("a/x.bam", "b/x.bam")).names == ("a/x.bam", "b/x.bam")


def test_read_text_matrix_sums_clusters():
    clusters = CellClusters.from_labels(
        "x", np.array(list("abc"), object), np.array(list("xyx"), object)
    )
    matrix = read_text("peak,a,b,c,d\nchr1:100-200,1,2,4,8\n", clusters)
    assert matrix.names == ("x", "y")
    assert matrix.values.tolist() == [[5, 2]]


@pytest.mark.parametrize(
    ("text", "code", "value"),
    [
        ("gene,a,b\nTP53,1,2\n", "missing_coordinates", "TP53"),
        ("peak,a,b\nchr1:100-200,1,2\nchr1:300-400,NA,2\n", "invalid_cell", "line 3"),
        ("peak,a,a\nchr1:100-200,1,2\n", "duplicate_column", "named a"),
        ("chr1\t100\t200\t1\t2\nchr1\t300\t400\t1\t2\n", "missing_header", "matrix.txt"),
        (",chr1:100-200,chr1:300-400\na,1,2\n", "transposed_matrix", "matrix.txt"),
        (FEATURE_COUNTS.format("a", "b").replace("101", "101;301"), "wrong_file_type", "line 3"),
        ("chr,start,end,num_peaks,num_samples\nchr1,1,9,1,1\n", "wrong_file_type", "featureCounts"),
    ],
)
def test_read_text_matrix_rejects_invalid_table(text, code, value):
    with expect_error(code, value):
        read_text(text)


def write_strings(group, name, values):
    return group.create_dataset(name, data=list(values), dtype=h5py.string_dtype())


def write_sparse(parent, name, matrix):
    group = parent.require_group(name)
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": matrix.shape})
    for key in ("data", "indices", "indptr"):
        group[key] = getattr(matrix, key)


def write_anndata(values=None, features=REGIONS):
    """Write the layout of AnnData 0.8 and later. The barcodes are nullable, as from pandas 3."""
    with h5py.File("cells.h5ad", "w") as file:
        if isinstance(values, np.ndarray):
            file["X"] = values
        else:
            write_sparse(file, "X", sparse.csr_array(COUNTS) if values is None else values)
        for name in ("obs", "var"):
            file.create_group(name).attrs["_index"] = "_index"
        write_strings(file, "var/_index", features)
        write_strings(file, "obs/_index/values", BARCODES)
        file["obs/_index/mask"] = np.zeros(CELL_COUNT, bool)
        write_strings(file, "obs/leiden/categories", "abc")
        file["obs/leiden/codes"] = CODES.astype(np.int8)
    return Path("cells.h5ad")


@pytest.mark.parametrize("convert", [sparse.csr_array, sparse.csc_array, np.array])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_read_cell_matrix_sums_obs_column(monkeypatch, convert, dtype):
    monkeypatch.setattr(cell_matrices, "_BATCH_VALUES", 60)
    matrix = read_cell_matrix(write_anndata(convert((COUNTS * 50).astype(dtype))), "leiden", None)
    assert matrix.names == ("a", "b", "c")
    assert matrix.cell_counts.tolist() == [10, 10, 10]
    assert list_intervals(matrix)[1] == ("chr1", 1000, 1500)
    np.testing.assert_array_equal(matrix.values, 50 * TOTALS)


def test_read_cell_matrix_prefers_counts_to_normalized_values():
    path = write_anndata(sparse.csr_array(np.log1p(COUNTS)))
    with h5py.File(path, "a") as file:
        write_sparse(file, "layers/counts", sparse.csr_array(COUNTS))
    np.testing.assert_array_equal(read_cell_matrix(path, "leiden", None).values, TOTALS)


def test_read_cell_matrix_reads_coordinates_from_var():
    path = write_anndata(features=[f"peak{index}" for index in range(len(REGIONS))])
    with h5py.File(path, "a") as file:
        write_strings(file, "var/chrom", ["chr3"] * len(REGIONS))
        file["var/start"] = 100 * np.arange(len(REGIONS))
        file["var/end"] = 100 * np.arange(len(REGIONS)) + 50
    matrix = read_cell_matrix(path, "leiden", None)
    assert list_intervals(matrix)[2] == ("chr3", 200, 250)
    assert matrix.peaks.name[2] == "peak2"


def test_read_cell_matrix_reads_peaks_of_cell_ranger_multiome(caplog):
    with h5py.File("matrix.h5", "w") as file:
        write_sparse(file, "matrix", sparse.csc_array(COUNTS.T))
        file["matrix/barcodes"] = BARCODES.astype("S")
        file["matrix/features/id"] = np.array(["ENSG00000141510", *REGIONS[1:]], "S")
    is_listed = CODES >= 0
    labels = np.array(list("abc"), object)[CODES[is_listed]]
    clusters = CellClusters.from_labels("clusters.csv", BARCODES[is_listed], labels)
    matrix = read_cell_matrix(Path("matrix.h5"), clusters, None)
    np.testing.assert_array_equal(matrix.values, TOTALS[1:])
    assert "10 of 40" in get_log_message(caplog, "unlisted_barcodes")


def test_read_cell_matrix_rejects_unknown_column():
    with expect_error("missing_column", "louvain", "leiden"):
        read_cell_matrix(write_anndata(), "louvain", None)


@pytest.mark.parametrize("key", ["indices", "indptr"])
def test_read_cell_matrix_rejects_index_out_of_bounds(key):
    path = write_anndata()
    with h5py.File(path, "a") as file:
        file["X"][key][-2] = 10**6
    with expect_error("corrupt_file", "cells.h5ad"):
        read_cell_matrix(path, "leiden", None)


def test_read_cell_matrix_reads_anndata_0_7(data):
    path = data / "singlecell/mm10_atac.h5ad"
    matrix = read_cell_matrix(path, "Sample", None)
    with h5py.File(path) as file:
        values = sparse.csr_array(tuple(file["X"][key][:] for key in ("data", "indices", "indptr")))
        expected = values[file["obs/Sample"][:] == 1].sum(axis=0)
    assert matrix.names == ("Sample1", "Sample2", "Sample3")
    np.testing.assert_array_equal(matrix.values[:, 1], expected)
    with expect_error("missing_input", "1,000", "Sample"):
        read_cell_matrix(path, None, None)
