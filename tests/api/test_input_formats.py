"""Reading of other tools' file formats through the public API."""

import re

import h5py
import numpy as np
import pytest

import epitool
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store
from tests.formats.writing import write_table
from tests.support import (
    expect_error,
    generate_dna,
    get_log_message,
    to_columns,
    to_one_hot,
    write_pairs,
)

CRISPR = """
    chrom chromStart chromEnd chrTSS startTSS endTSS measuredGeneSymbol ValidConnection Regulated
    chr1 1000 1500 chr1 9000 9001 GA TRUE TRUE
    chr1 3000 3500 chr1 9000 9001 GA TRUE FALSE
    chr1 8800 9300 chr1 9000 9001 GA PromoterElement TRUE
    chr1 1000 1500 chr1 NA NA GB TRUE FALSE
"""
# hg38's chr1 moves by 100 up to a gap at 5,000; what lies from 20,000 goes reversed to chr2.
CHAIN = """chain 9 chr1 248956422 + 0 12000 chr1 249250621 + 100 11100 1
5000 1000 0
6000

chain 5 chr1 248956422 + 20000 30000 chr2 243199373 - 0 10000 2
10000

"""


def read_cell_line(name):
    with Store(None) as store:
        cell = store.get(CELLS, name)
        return cell.record, read_pairs(cell, sequence=True, names=True)


@pytest.fixture
def elements():
    enhancers = write_table(
        "enhancers.bed", "chr1 100000 100400 e1\nchr1 200000 200400 e2\nchr2 5 9 e3"
    )
    promoters = write_table(
        "promoters.bed", "1 300000 300200 GA\n1 500000 500200 GB\n2 90000 90001 GC"
    )
    return enhancers, promoters


def test_pairs_merges_summits_of_one_peak(elements):
    rows = "chr1 100000 101000 p1a 50 . 4 9 7 200\nchr1 100000 101000 p1b 80 . 6 12 10 800"
    table = to_columns(epitool.pairs(write_table("peaks", rows), elements[1]))
    assert table["promoter_name"].tolist() == ["GA", "GB"]


def test_pairs_takes_start_sites_from_gene_bodies(elements):
    genes = write_table(
        "genes", "chr1 300000 500000 GA 0 + ENSG01.5\nchr1 50000 400000 GB 0 - ENSG02"
    )
    table = to_columns(epitool.pairs(elements[0], genes))
    actual = set(zip(table["promoter_name"], table["gene_id"], table["promoter_start"]))
    assert actual == {("GA", "ENSG01", 300000), ("GB", "ENSG02", 399999)}


def test_pairs_labels_by_significant_loops(elements, caplog):
    loops = write_table(
        "loops",
        """
        chr1 s1 e1 chr2 s2 e2 Q-Value_Bias
        chr1 100000 105000 chr1 300000 305000 1e-6
        chr1 200000 205000 chr1 500000 505000 0.7
        """,
    )
    table = to_columns(epitool.pairs(*elements, loops=loops))
    assert table["enhancer_name"].tolist() == ["e1", "e1", "e2", "e2"]
    assert table["label"].tolist() == [1, 0, 0, 0]
    message = get_log_message(caplog, "chromosomes_without_loops")
    assert " 1 candidates" in message
    assert "chr2" in message
    assert to_columns(epitool.pairs(*elements, loops=loops, loop_fdr=0.8))["label"].sum() == 2


def test_pairs_reports_rate_only_for_random_negatives(elements):
    loops = write_table("loops", "chr1 100000 105000 chr1 300000 305000")
    random_negatives = to_columns(epitool.pairs(*elements, loops=loops, ratio=1))
    assert random_negatives["negative_rate"].tolist() == [1 / 3] * 2
    matched = to_columns(epitool.pairs(*elements, loops=loops, negatives="distance"))
    assert "negative_rate" not in matched


@pytest.mark.parametrize("option", [{"ratio": 5}, {"loop_fdr": 0.1}, {"promoter_flank": 50}])
def test_pairs_rejects_ineffective_option(elements, option):
    with expect_error("unused_option", *option):
        list(epitool.pairs(*elements, **option))


def test_compute_features_uses_manifest_signal_column():
    epitool.convert(write_pairs("x.tsv", [["chr1", 1000, 2000, "chr1", 8000, 9000, 1]]))
    write_table("peaks.bed", "chr1 1000 2000 240 900 1000 0.9 600000")
    with expect_error("ambiguous_column", "'signal'"):
        epitool.compute_features("ep", tracks=write_table("tracks", "name filename\nT peaks.bed"))
    for column, signal in ((5, 900), (4, 240)):
        manifest = write_table("tracks", f"name filename signal\nT peaks.bed {column}")
        epitool.compute_features("ep", tracks=manifest)
        actual = to_columns(epitool.export_features("ep"))["T (enhancer)"]
        assert actual == pytest.approx([signal / 1000])


def test_convert_filters_crispr_table(caplog):
    epitool.convert(write_table("screen.tsv", CRISPR))
    record, pairs = read_cell_line("screen")
    assert (record.target, record.negative_rate) == ("regulation", None)
    assert pairs.labels.tolist() == [1, 0]
    assert "1 whose ValidConnection is not TRUE, 1 with NA" in caplog.text
    assert to_columns(epitool.export_features("imported"))["distance"].tolist() == [7750, 5750]


def test_convert_reads_fulco_table(data):
    [row] = epitool.convert(data / "crispr/Fulco2019.GRCh38.tsv.gz")
    assert (row["pairs"], row["positives"]) == (3771, 101)


def test_convert_reads_gene_column_of_any_table(caplog):
    rows = [["chr1", 1000, 2000, "chr1", 1500, 1501, 1, "GA", "NA"]]
    path = write_pairs("x.tsv", rows, ("label", "gene", "CTCF (window)"))
    epitool.convert(path, target="regulation")
    record, pairs = read_cell_line("x")
    assert (record.target, pairs.names["promoter_name"].tolist()) == ("regulation", ["GA"])
    assert "CTCF (window)" in get_log_message(caplog, "empty_feature")
    assert "1 of 1 pairs" in get_log_message(caplog, "overlapping_anchors")


def test_convert_accepts_several_files(caplog):
    a = write_pairs("a.tsv", [["1", 0, 9, "1", 50, 60, 1]])
    b = write_pairs("b.tsv", [["1", 0, 9, "1", 50, 70, 1]])
    epitool.convert(b)
    assert [row["cell"] for row in epitool.convert([a, b])] == ["a", "b"]
    assert ": b " in get_log_message(caplog, "cache_hit")
    assert [row["cell"] for row in epitool.convert([a, b], cells=["x", "y"])] == ["x", "y"]
    assert read_cell_line("y")[1].promoter.pair_intervals.end.tolist() == [70]
    with expect_error("cell_count_mismatch", "`cells`"):
        epitool.convert([a, b], cells=["x"])
    with expect_error("duplicate_cell", "a.tsv", "b.tsv", " z"):
        epitool.convert([a, b], cells=["z", "z"])


def test_convert_ignores_inferred_assembly_of_same_pairs():
    rows = [["1", 0, 9, "1", 50, 60, 1]]
    epitool.convert(write_pairs("x.tsv", rows))
    assert epitool.convert(write_pairs("x.hg19.tsv", rows))[0]["assembly"] is None
    with expect_error("name_conflict", "'x'"):
        epitool.convert("x.tsv", assembly="hg19")


def test_convert_lifts_pairs_with_chain(tmp_path, caplog):
    (tmp_path / "chain").write_text(CHAIN)
    rows = [
        ["1", 1000, 1500, "1", 9000, 9001, 1],
        ["1", 4000, 5010, "1", 9000, 9001, 0],  # ends just inside the gap
        ["1", 21000, 21500, "1", 29000, 29001, 0],
        ["1", 5200, 5700, "1", 9000, 9001, 1],  # in the gap
        ["1", 1000, 1500, "1", 29000, 29001, 0],  # anchors map to different chromosomes
    ]
    epitool.convert(write_pairs("x.hg38.tsv", rows), chain="chain")
    record, pairs = read_cell_line("x")
    enhancers = pairs.enhancer.pair_intervals
    end = 243199373
    assert list(zip(enhancers.chrom, enhancers.start, enhancers.end)) == [
        ("chr1", 1100, 1600),
        ("chr1", 4100, 5110),
        ("chr2", end - 1500, end - 1000),
    ]
    assert (record.assembly, pairs.promoter.pair_intervals.start[0]) == ("hg19", 8100)
    assert re.findall(r"\b\d\b", get_log_message(caplog, "pairs_lifted")) == ["3", "2", "1"]
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        epitool.convert(write_pairs("y.hg19.tsv", rows), chain="chain")


def test_convert_lifts_real_crispr_benchmark(data):
    chain = data / "chain/hg38ToHg19.over.chain.gz"
    [row] = epitool.convert(data / "crispr/K562.GRCh38.tsv.gz", chain=chain)
    assert (row["pairs"], row["positives"], row["assembly"]) == (10352, 471, "hg19")
    assert read_cell_line("K562")[1].enhancer.pair_intervals.start[0] == 3691278


def convert_enhancer_sequences(genome):
    rows = [[chrom, 300, 304, chrom, 320, 324, 1] for chrom in ("1", "chr1")]
    options = {"enhancer_length": 4, "promoter_length": 4}
    epitool.convert(write_pairs("x.tsv", rows), genome=write_table("genome.fa", genome), **options)
    enhancer = read_cell_line("x")[1].enhancer
    return enhancer.required_sequence[enhancer.index].tolist()


def test_convert_separates_aliases_present_in_genome():
    assert convert_enhancer_sequences(f">1\n{'A' * 600}\n>chr1\n{'C' * 600}") == [[1] * 4, [2] * 4]


def test_convert_counts_ambiguous_bases(caplog):
    assert convert_enhancer_sequences(f">1\n{'A' * 300}RyNC{'A' * 300}") == [[0, 0, 0, 2]] * 2
    assert "read 2 " in get_log_message(caplog, "ambiguous_bases")


@pytest.mark.parametrize("rest", ["", "ACGT"])
def test_convert_rejects_masked_genome(rest):
    with expect_error("masked_genome"):
        convert_enhancer_sequences(f">1\n{'N' * 900}{rest}")


def test_convert_follows_hdf5_external_links(tmp_path):
    codes = generate_dna(np.random.default_rng(0), 3, 20)
    with h5py.File("parts.h5", "w") as file:
        file["dna"] = to_one_hot(codes)
    with h5py.File("all.h5", "w") as file:
        file["x_X_enhancers"] = file["x_X_promoters"] = h5py.ExternalLink("parts.h5", "dna")
        file["xlabels"] = [0, 1, 0]
    epitool.convert("all.h5")
    assert np.array_equal(read_cell_line("x")[1].enhancer.required_sequence, codes)
    (tmp_path / "parts.h5").unlink()
    with expect_error("file_not_found", "parts.h5"):
        epitool.convert("all.h5", store="other.zarr")


def test_overlap_percent_is_at_most_100():
    a = write_pairs("a.tsv", [["1", 1000, 2000, "1", 50000, 51000, 1]])
    halves = [
        ["1", 1000 + offset, 1500 + offset, "1", 50000 + offset, 50500 + offset, 1]
        for offset in (0, 500)
    ]
    epitool.convert([a, write_pairs("b.tsv", halves)])
    assert epitool.overlap()[0]["b"] == 2
    assert epitool.overlap(percent=True) == [{"cell": name, "a": 100, "b": 100} for name in "ab"]
