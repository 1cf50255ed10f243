"""Tables whose columns are found by their values, and the user's override of that detection."""

from pathlib import Path

import pytest

from epitool.formats.loops import read_loops
from epitool.formats.pair_tables import find_cell_masks, parse_anchors, read_pair_table
from epitool.formats.peaks import read_peaks
from epitool.formats.tracks import (
    SignalKind,
    detect_signal_kind,
    parse_signal_format,
    read_manifest,
    stream_reads,
)
from tests.formats.writing import write_table
from tests.support import expect_error

BOUNDS = [(100000, 101000), (300000, 301500)]


def write_rows(header, row, rows=BOUNDS):
    """Write `row` for each interval: {0} is the start, {1} the end, {2} the 1-based start."""
    lines = [row.format(start, end, start + 1, end - start) for start, end in rows]
    return write_table("input", "\n".join([header, *lines]))


def get_bounds(intervals):
    assert intervals.get_chromosomes() == {"1"}
    return list(zip(intervals.start, intervals.end))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("peak gene distance peak_type", "chr1_{0}_{1} GA -2462 distal"),  # Cell Ranger
        ("chrom start end gene distance peak_type", "chr1 {0} {1} GA 2462 distal"),
        ('"","p_val","avg_log2FC","pct.1","p_val_adj"', '"chr1-{0}-{1}",1e-70,2.3,0.6,1e-65'),
        ("p_val avg_log2FC pct.1", "chr1-{0}-{1} 1e-70 2.3 0.6"),  # write.table's row names
        ("p_val cluster gene", "1e-70 3 chr1-{0}-{1}"),
        ("p_val,pct.1,", "1e-70,0.6,chr1-{0}-{1}"),
        ("Strand End Start Chr GeneID", "+ {1} {2} chr1 p"),
        ("Scaffold From To", "chr1 {0} {1}"),
        ("peak_end peak_chr peak_start", "{1} 1 {0}"),
        ("id seq left right width", "p 1 {2} {1} {3}"),
        ("", "p7 chr1 {0} {1}"),
        ("", "7 1 {0} {1}"),
        ("Peaks B~cell T~cell", "chr1:{0}-{1} true false"),  # SnapATAC2's merge_peaks
        ("Peaks 0 1 2", "chr1:{0}-{1} true false true"),
        (",names,scores,logfoldchanges,pvals_adj", "0,chr1:{0}-{1},20.1,2.1,1e-5"),  # Scanpy
        ("chr start end interval_id num_peaks num_samples", "1 {0} {1} Interval_1 3 2"),  # nf-core
        ("", "chr1:{0}-{1} chr1:{0}-{1} Peaks chr1 {0} {1}"),  # Cell Ranger's features.tsv
        ("seqnames start end width strand", "chr1-{0}-{1} chr1 {2} {1} {3} *"),
    ],
)
def test_read_peaks_finds_coordinates_under_any_header(header, row):
    peaks = read_peaks(write_rows(header, row))
    assert get_bounds(peaks.intervals) == BOUNDS
    assert not peaks.has_signal


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("baseMean log2FoldChange lfcSE stat pvalue padj", "chr1:{0}-{1} {3} 2 0.1 9 1e-9 1e-7"),
        ("seqnames start end width strand Conc Conc_A Fold FDR", "7 1 {2} {1} {3} * {3} 3 2 0.01"),
        ("seqnames start end width strand score distToTSS GC idx", "1 {2} {1} {3} * {3} 5 0.4 1"),
        ("logFC logCPM F PValue FDR", "chr1_{0}_{1} 2.1 {3} 30 1e-9 1e-5"),
        ("Geneid Chr Start End Strand Length a.bam", "p chr1 {2} {1} + {3} {3}"),
        ("#'chr' 'start' 'end' 'a.bam'", "chr1 {0} {1} {3}.0"),
    ],
    ids=["DESeq2", "DiffBind", "ArchR", "edgeR", "featureCounts", "deepTools"],
)
def test_read_peaks_finds_signal_beside_statistics(header, row):
    peaks = read_peaks(write_rows(header, row))
    assert get_bounds(peaks.intervals) == BOUNDS
    assert peaks.signal.tolist() == [1000, 1500]


@pytest.mark.parametrize(
    ("header", "row", "text"),
    [
        ("a b c d e f g", "chr1 5 900 chr1 {2} {1} {3}", "chrom=d start=e end=f signal=g 1-based"),
        ("", "chr1 5 900 chr1 {0} {1} {3}", "chrom=4,start=5,end=6,signal=7"),
        ("old new n", "chr1:5-900 chr1:{0}-{1} {3}", "region=new; signal=n"),
        ("seqnames start end n", "chr1 {0} {1} {3}", "0-based signal=n"),
    ],
)
def test_read_peaks_applies_override(header, row, text):
    peaks = read_peaks(write_rows(header, row), override=parse_signal_format(text, "format"))
    assert get_bounds(peaks.intervals) == BOUNDS
    assert peaks.signal.tolist() == [1000, 1500]


@pytest.mark.parametrize(
    "text", ["genes", "peaks reads", "start=2", "signal=", "signal=4 signal=5", "reads signal=5"]
)
def test_parse_signal_format_rejects_invalid_text(text):
    with expect_error("invalid_format", "`peaks_format`"):
        parse_signal_format(text, "`peaks_format`")


def test_read_peaks_rejects_override_of_absent_columns():
    override = parse_signal_format("chrom=1 start=2 end=9", "`peaks_format`")
    with expect_error("unknown_schema", "`peaks_format`"):
        read_peaks(write_rows("", "chr1 {0} {1}"), override=override)


@pytest.mark.parametrize("contig_count", [2_200, 30_000])
def test_detect_signal_kind_skips_long_header(contig_count):
    header = "".join(f"# primary_contig=scaffold_{index:040}\n" for index in range(contig_count))
    path = Path("cells.tsv")
    path.write_text(header + "chr1\t100\t250\tCGCACGAGCACGGATT-1\t6\n")
    assert detect_signal_kind(path) is SignalKind.FRAGMENTS
    assert sum(map(len, stream_reads(path))) == 1


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("chr1 {0} {1} N 42 - 1", SignalKind.TAGALIGN),  # chromap
        ("chr1 {0} {1} SRR1.7/1 42 + 50M", SignalKind.TAGALIGN),  # bamtobed -cigar
        ("chr1 {0} {1} peak_1 42 + 9.5 3 2 100", SignalKind.PEAKS),
        ("chr1 {0} {1} CCACCAGGGGGC 42 + CTCF", SignalKind.PEAKS),
    ],
)
def test_detect_signal_kind_classifies_wide_rows(row, kind):
    assert detect_signal_kind(write_rows("", row)) is kind


def test_detect_signal_kind_applies_override():
    override = parse_signal_format("fragments", "format")
    assert detect_signal_kind(write_rows("", "chr1 {0} {1}"), override) is SignalKind.FRAGMENTS


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "chr1,900001,904000 chr1,{2},{1} 13.46"),  # CHiCAGO: the bait is first, from 1
        ("", "chr1 {0} {1} chr1:900000-904000,13.46\nchr1 900000 904000 chr1:{0}-{1},13.46"),
        (
            "Peak1 Peak2 coaccess",  # Cicero
            "chr1_900000_904000 chr1_{0}_{1} 0.3\nchr1_{0}_{1} chr1_900000_904000 0.3",
        ),
        ("tss_chr tss_start tss_end cre_chr cre_start cre_end", "chr1 900000 904000 chr1 {0} {1}"),
        ("Details Details Score\nPeak2 Peak1 score", "chr1_900000_904000 chr1_{0}_{1} 0.3"),
        ("#chrA startA endA chrB startB endB", "chr1 {0} {1} chr1 900000 904000"),
    ],
)
def test_pair_readers_find_anchors(header, row):
    path = write_rows(header, row)
    for enhancers, promoters in (parse_anchors(read_pair_table(path)), read_loops(path)):
        assert get_bounds(enhancers) == BOUNDS
        assert get_bounds(promoters) == [(900000, 904000)] * 2


@pytest.mark.parametrize(("encoding", "cell"), [("utf-8", "β-cell"), ("cp1252", "naïve")])
def test_read_pair_table_decodes_cell_name(encoding, cell):
    text = f"chrom1,start1,end1,chrom2,start2,end2,cell\nchr1,5,9,chr1,50,90,{cell}\n"
    Path("pairs.csv").write_text(text, encoding)
    assert list(find_cell_masks(read_pair_table("pairs.csv"))) == [cell]


def test_read_manifest_decodes_file_name():
    write_table("NF-κB.bed", "chr1 5 9")
    Path("tracks.csv").write_text("name,filename\nRELA,NF-κB.bed\n", "utf-8")
    assert read_manifest("tracks.csv").files == {"RELA": [Path("NF-κB.bed")]}
