"""Published values, on the public data. Skipped if that is absent."""

import csv
import gzip
import shutil
import subprocess

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import epitool
from epitool.audit.overlap import DistinctPairs, count_matches
from epitool.evaluation.splits import assign_loci, label_components
from epitool.genome.intervals import GlobalCoordinates, Intervals, cluster_overlaps
from epitool.store import records
from epitool.store.cells import read_pairs
from epitool.store.store import Store
from tests.support import expect_error, to_columns, train_tiny, write_speid

CELLS = ["GM12878", "HeLa-S3", "HUVEC", "IMR90", "K562", "NHEK"]


@pytest.fixture(scope="module")
def targetfinder_store(data, tmp_path_factory):
    store = tmp_path_factory.mktemp("real") / "tables.zarr"
    for cell in CELLS:
        epitool.convert(data / f"targetfinder/pairs/{cell}.csv.gz", store=store, assembly="hg19")
    return store


def read_cells(store, **options):
    return [read_pairs(cell, **options) for cell in Store(store).list_entries(records.CELLS)]


def test_overlap_reproduces_table_1(targetfinder_store):
    # The published table has three misprints below the diagonal: 57, 31, 70 for 70, 21, 57.
    assert [
        [row[cell] for cell in CELLS]
        for row in epitool.overlap([0.2, 1.0], store=targetfinder_store)
    ] == [
        [2113, 26, 28, 24, 28, 19],
        [54, 1740, 62, 15, 43, 63],
        [71, 138, 1524, 41, 33, 51],
        [43, 28, 65, 1254, 11, 42],
        [68, 90, 70, 21, 1977, 33],
        [38, 133, 91, 52, 57, 1291],
    ]


def test_assign_loci_counts_targetfinder_loci(targetfinder_store):
    assert np.concatenate(assign_loci(read_cells(targetfinder_store))).max() + 1 == 564


def test_audit_reproduces_memorization_scores_on_random_folds(targetfinder_store):
    rows = epitool.audit(split="random", store=targetfinder_store)
    assert {(row["status"], round(row["exact_propensity_auroc"], 3)) for row in rows} == {
        ("leak", 1)
    }
    for name, expected in {
        "product_auroc": [0.817, 0.845, 0.822, 0.845, 0.804, 0.898],
        "smoothed_auroc": [0.924, 0.948, 0.929, 0.910, 0.931, 0.959],
        "nearest_auprc": [0.851, 0.924, 0.855, 0.858, 0.879, 0.943],
    }.items():
        assert [row[name] for row in rows] == pytest.approx(expected, abs=0.015)
    assert {row["status"] for row in epitool.audit(store=targetfinder_store)} == {"clean"}


def test_evaluate_reproduces_targetfinder_f1(data, targetfinder_store):
    run = epitool.import_scores(
        data / "targetfinder/published-predictions/K562.csv.gz",
        "prediction",
        store=targetfinder_store,
    )
    assert epitool.evaluate([run], store=targetfinder_store)[0]["f1"] == pytest.approx(
        0.848, abs=5e-4
    )


def test_features_equal_published_table(data):
    epitool.convert(data / "targetfinder/NHEK.training.csv.gz")
    epitool.compute_features("ep", tracks=data / "tracks/NHEK/core.csv")
    actual, expected = (to_columns(epitool.export_features(name)) for name in ("ep", "imported"))
    assert (len(actual), len(expected)) == (8 + 8, 8 + 40)
    for name in list(actual)[8:]:
        assert np.allclose(actual[name], expected[name], rtol=1e-6, atol=1e-6), name


@pytest.mark.skipif(not shutil.which("bedtools"), reason="bedtools is not installed")
def test_window_features_equal_bedtools(data, targetfinder_store, tmp_path):
    epitool.compute_features(
        "epw", store=targetfinder_store, cells=["NHEK"], tracks=data / "tracks/NHEK/core.csv"
    )
    actual = to_columns(epitool.export_features("epw", store=targetfinder_store, cells=["NHEK"]))
    start = np.minimum(actual["enhancer_end"], actual["promoter_end"]) + 1
    end = np.maximum(actual["enhancer_start"], actual["promoter_start"]) - 1
    order = np.lexsort((start, actual["enhancer_chrom"].astype(str)))
    (tmp_path / "w.bed").write_text(
        "".join(f"{actual['enhancer_chrom'][i]}\t{start[i]}\t{end[i]}\n" for i in order)
    )
    sorted_peaks = f"bedtools sort -i {data}/tracks/NHEK/*Ctcf*"
    command = f"{sorted_peaks} | bedtools map -a w.bed -b - -c 7 -o sum -null 0"
    sums = [
        float(line.split()[3]) for line in subprocess.check_output(command, shell=True).splitlines()
    ]
    assert np.allclose(actual["CTCF (window)"][order], sums / (end - start)[order], rtol=1e-6)


def test_speid_hdf5_matches_coordinates_on_chromosome_20(data):
    genome = data / "genome/GRCh37.chr20.fa.gz"
    for cell in CELLS:
        epitool.convert(
            data / f"targetfinder/pairs/{cell}.csv.gz", genome=genome, chromosomes=["chr20"]
        )
    cells = read_cells(None, sequence=True)
    assert sum(map(len, cells)) == 5856
    text = "".join(gzip.decompress(genome.read_bytes()).decode().split("\n")[1:])
    midpoint = cells[0].enhancer.pair_intervals.midpoint[0]
    assert text[midpoint - 1500 : midpoint + 1500].upper() in next(
        epitool.export_sequences("enhancer", cells=CELLS[:1])
    )

    content = {
        name: (*(anchor.sequence[anchor.index] for anchor in cell.anchors), cell.label)
        for name, cell in zip(CELLS, cells)
    }
    with expect_error("channel_order_mismatch", "ATCG"):
        epitool.convert(write_speid("all.h5", content), store="speid", channel_order="ACGT")
    epitool.convert("all.h5", store="speid")
    sequence_cells = read_cells("speid", sequence=True)
    for cell, (*codes, _) in zip(sequence_cells, content.values()):
        assert all(
            np.array_equal(anchor.sequence[anchor.index], expected_codes)
            for anchor, expected_codes in zip(cell.anchors, codes)
        )

    windows = Intervals.concatenate(
        [
            cell.anchors[index].pair_intervals.to_windows(cell.anchors[index].length)
            for index in (0, 1)
            for cell in cells
        ]
    )
    enhancer, promoter = cluster_overlaps(windows.start, windows.end - 199).reshape(2, -1)
    expected = label_components(enhancer, promoter, len(windows))[enhancer]
    actual = np.concatenate(assign_loci(sequence_cells))
    assert len(set(zip(actual, expected))) == len(set(actual)) == len(set(expected))

    coordinates = GlobalCoordinates()
    indexes = [
        DistinctPairs(
            *(
                coordinates.get_spans(anchor.pair_intervals.to_windows(anchor.length))
                for anchor in cell[cell.label == 1].anchors
            )
        )
        for cell in cells
    ]
    for threshold in (0.2, 1.0):
        matrix = epitool.overlap([threshold], store="speid")
        for a, b in zip(*np.triu_indices(6, 1)):
            assert matrix[a][CELLS[b]] == count_matches(indexes[a], indexes[b], threshold)[0]

    for store in (None, "speid"):
        [row] = train_tiny(
            store, "K562", protocol="pretrain-others", network={"pretrain_epochs": 1}
        )
        assert row["split"] == "locus"
        assert epitool.audit(row["run"], store=store)[0]["status"] == "clean"
        assert len(to_columns(epitool.predict(row["run"], store=store))["score"]) == len(cells[4])


def test_convert_reads_crispr_benchmark(data):
    path = data / "crispr/K562.GRCh38.tsv.gz"
    [row] = epitool.convert(path)
    assert (row["cell"], row["pairs"], row["positives"], row["assembly"]) == (
        "K562",
        10356,
        471,
        "hg38",
    )
    with gzip.open(path, "rt") as file:
        header = next(csv.reader(file, delimiter="\t"))
    assert list(to_columns(epitool.export_features()))[8:] == [*header[25:38], "distance"]
    table = to_columns(epitool.export_pairs())
    distance = abs((table["enhancer_start"] + table["enhancer_end"]) // 2 - table["promoter_start"])
    [baseline] = epitool.propensity(["distance"])
    assert baseline["auprc"] == pytest.approx(average_precision_score(table["label"], -distance))
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        epitool.compute_features(
            "context",
            tracks=data / "tracks/K562/core.csv",
            ctcf_sites=data / "annotation/ctcf_sites.hg19.bed.gz",
        )


def test_propensity_matching_removes_shortcut_but_not_leak(data, tmp_path):
    from epitool.formats.tables.writer import format_tables

    files = next(data.glob("tracks/K562/*Dnase*")), data / "annotation/K562.promoters.bed"
    table = epitool.pairs(
        *files, loops=data / "annotation/K562.HiCCUPS_looplist.txt.gz", negatives="propensity"
    )
    (tmp_path / "K562.tsv").write_bytes(b"".join(format_tables(table)))
    epitool.convert("K562.tsv")
    [row] = epitool.audit(split="random")
    assert row["exact_propensity_auroc"] <= 0.75
    assert row["status"] == "leak"
