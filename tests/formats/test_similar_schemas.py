"""Files that resemble a simpler schema, and would give wrong results if parsed as it."""

from pathlib import Path

import pytest

from epitool.formats.genes import read_genes, read_promoters
from epitool.formats.loops import read_loops
from epitool.formats.peaks import read_elements, read_peaks, read_sites
from tests.formats.writing import write_table
from tests.support import expect_error

BEDPE_HEADER = "chrom1 start1 end1 chrom2 start2 end2"
LOOP = "chr1 5000 10000 chr1 50000 55000"
SECOND_LOOP = "chr1 20000 25000 chr1 90000 95000"


def read_loop_starts(path):
    return read_loops(path)[0].start.tolist()


def write_scored_peaks(scores):
    rows = [
        f"chr1 {1000 * index} {1000 * index + 500} p{index} {score}"
        for index, score in enumerate(scores)
    ]
    return write_table("input", "\n".join(rows))


@pytest.mark.parametrize(
    ("header", "base"),
    [
        ("seqnames start end width strand type gene_id gene_name transcript_id", 1),
        ("seqname start end score strand feature gene_id gene_name transcript_id", 1),
        ("Chromosome Start End Score Strand Feature gene_id gene_name transcript_id", 0),
    ],
)
def test_read_genes_uses_features_of_gtf_data_frame(header, base):
    rows = [(1000, "gene", "NA"), (1000, "transcript", "T1"), (1500, "transcript", "T2")]
    rows += [(1700, "exon", "T1"), (1800, "CDS", "T1")]
    lines = [
        f"chr1 {start + base} 2000 9 + {feature} ENSG01.1 GA {name}"
        for start, feature, name in rows
    ]
    path = write_table("input", "\n".join([header, *lines]))
    genes = read_genes(path)
    assert (genes.symbol.tolist(), genes.gene_id.tolist()) == (["GA"], ["ENSG01"])
    assert genes.site.tolist() == [1000, 1500]
    assert read_promoters(path, 0).intervals.start.tolist() == [1000]


def test_read_genes_keeps_rows_if_type_is_biotype():
    rows = "chr1 100 900 + protein_coding GA\nchr1 2000 3000 + lncRNA GB"
    assert len(read_genes(write_table("input", "chr start end strand type gene\n" + rows))) == 2


@pytest.mark.parametrize(
    ("names", "significant", "insignificant"),
    [
        ("", "9 1e-04", "2 1"),
        ("", ". 9 0.001", ". 2 0.7"),
        ("mango.P mango.FDR", "1e-6 0.001", "0.01 0.7"),
        ("P.Value adj.P.Val", "1e-6 0.001", "0.01 0.7"),
        ("p-value BH_qvalue", "1e-6 0.001", "0.01 0.7"),
        ("-log10(q-value)", "8.2", "0.4"),
        ("LogP FDR(Benjamini,~based~on~9~tests)", "-12 0.001", "-4 0.7"),
        ("pvalue", "1e-6", "0.7"),
    ],
)
def test_read_loops_detects_fdr_column(names, significant, insignificant):
    header = f"{BEDPE_HEADER} {names}" if names else ""
    assert read_loop_starts(
        write_table("input", f"{header}\n{LOOP} {significant}\n{SECOND_LOOP} {insignificant}")
    ) == [5000]


def test_read_loops_does_not_filter_by_score_column(caplog):
    assert read_loop_starts(write_table("input", f"{LOOP} a 0.9\n{SECOND_LOOP} b 0.01")) == [
        5000,
        20000,
    ]
    assert "`loop_column`" in caplog.text


def test_read_loops_rejects_multiple_fdr_columns():
    with expect_error("ambiguous_column", "FDR_a, FDR_b", "`loop_column`"):
        read_loops(write_table("input", f"{BEDPE_HEADER} FDR_a FDR_b\n{LOOP} 0.01 0.9"))


def test_read_loops_widens_midpoints_of_equal_bins_only():
    rows = "chr1 7499 7501 chr1:52499-52501,5.2 1 .\nchr1 22499 22501 chr1:92499-92501,5.2 2 ."
    enhancers, promoters = read_loops(write_table("input", rows))
    assert (enhancers.start.tolist(), promoters.end.tolist()) == ([5000, 20000], [55000, 95000])
    with expect_error("unknown_bin_size"):
        read_loops(write_table("input", "chr1 7410 7412 chr1 52499 52501"))


def test_read_peaks_ignores_rank_scores():
    assert not read_peaks(write_scored_peaks([3, 1, 2, *range(4, 13)])).has_signal
    assert read_peaks(write_scored_peaks([3, 3, 2, *range(4, 13)])).has_signal


def test_read_peaks_distinguishes_value_lists_from_decimals():
    with expect_error("ambiguous_number", "21,89", "-o collapse"):
        read_peaks(write_scored_peaks(["55", "21,89"] * 6))
    assert read_peaks(write_scored_peaks(["55", *["21,89"] * 11])).signal[1] == 21.89


def test_read_peaks_skips_pandas_header_and_index():
    rows = "".join(f"{index},chr1,{index}000,{index}500,p,7,.,6.5,2,2,40\n" for index in (1, 2))
    Path("input").write_text(",0,1,2,3,4,5,6,7,8,9\n" + rows)
    assert read_peaks("input").summit.tolist() == [1040, 2040]


@pytest.mark.parametrize("row", [LOOP, "chr1 100 150 chr1 120 170 r1 42 + -"])
@pytest.mark.parametrize("read", [read_peaks, read_elements])
def test_peak_readers_reject_bedpe(read, row):
    with expect_error("wrong_file_type", "BEDPE", "fragments.bed"):
        read(write_table("input", row))


def test_read_elements_accepts_bedtools_intersect_output():
    assert len(read_elements(write_table("input", "chr1 100 500 chr1 400 900")).name) == 1


def test_read_sites_excludes_ctcf_satellite():
    satellite = "chr1 500 519 CTCF-SatelliteElement(Zf?)/CD4+-CTCF-ChIP-Seq/Homer 9 +"
    path = write_table("input", f"chr1 100 119 CTCF(Zf)/CD4+-CTCF-ChIP-Seq/Homer 9 -\n{satellite}")
    assert read_sites(path).intervals.start.tolist() == [100]
    with expect_error("no_ctcf_sites", "satellite"):
        read_sites(write_table("input", satellite))


def test_read_sites_maps_reverse_complemented_sequence():
    rows = "CTCF chr1:1000-1100(-) 1 19 +\nCTCF chr1:1000-1100(+) 1 19 +"
    sites = read_sites(write_table("input", "motif_id sequence_name start stop strand\n" + rows))
    assert (sites.intervals.start.tolist(), sites.strand.tolist()) == ([1081, 1000], [-1, 1])
