import gzip
import os
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyBigWig
import pysam
import pytest

from epitool.formats import bam
from epitool.formats.tables import reader as table_reader
from epitool.formats.tracks import BigWigReader, SignalKind, detect_signal_kind
from epitool.genome.intervals import Intervals, Peaks
from epitool.sample import sample as roles
from epitool.sample import streamed_tracks
from epitool.sample.candidates import Candidates
from epitool.sample.tracks import PeakTrack
from tests.sample.synthetic import (
    build_sample,
    make_random_intervals,
    write_bed,
    write_bigwig,
    write_bigwig_rows,
    write_genes,
    write_peaks,
    write_rows,
)
from tests.support import expect_error, get_log_codes, get_log_message

READS = make_random_intervals(0, 3000, length=60_000, width=50)
REGIONS = make_random_intervals(1, 300, ("1", "2", "3"), length=70_000, width=700)
STRANDS = np.resize(["+", "-"], len(READS))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(streamed_tracks, "_READ_BATCH_SIZE", 700)
    monkeypatch.setattr(streamed_tracks, "_TILE_LENGTH", 2**14)
    monkeypatch.setattr(bam, "_CHUNK_BYTES", 1001)
    monkeypatch.setattr(table_reader, "_BLOCK_CHARS", 9000)


def compute_overlap_lengths(regions, others):
    """Return the (regions, others) matrix of overlap lengths."""
    is_same_contig = np.char.add("chr", regions.chrom.astype(str))[:, None] == others.chrom.astype(
        str
    )
    start = np.maximum(regions.start[:, None], others.start)
    return np.maximum(np.minimum(regions.end[:, None], others.end) - start, 0) * is_same_contig


def write_bam(path, reads, flags=0, cigar="5S20M3I10D5N15M", lengths=(10**6, 10**6, 10**6)):
    names = ["chr1", "chr2", "chr3"]
    with pysam.AlignmentFile(path, "wb", reference_names=names, reference_lengths=lengths) as file:
        for chrom, start, flag in zip(reads.chrom, reads.start, np.resize(flags, len(reads))):
            fields = ["read", flag, chrom, start + 1, 30, cigar, "*", 0, 0, "*", "*"]
            file.write(pysam.AlignedSegment.fromstring("\t".join(map(str, fields)), file.header))
    return Path(path)


WRITERS = {
    "BAM": lambda: write_bam("signal", READS),
    "10x": lambda: write_bed("signal", READS, "s1_AACTTAGTCCCATAAA-1", 3),
    "10x with strands": lambda: write_bed("signal", READS, "AACTTAGTCCCATAAA-1", 3, STRANDS),
    "numbered cells": lambda: write_bed("signal", READS, READS.start % 97, READS.start % 3 + 1),
    "bulk fragments": lambda: write_bed("my.fragments.tsv", READS),
    "ENCODE tagAlign": lambda: write_bed("signal", READS, "N", 1000, STRANDS),
    "bamtobed": lambda: write_bed("signal", READS, "HWI:313:4:1103:15408/1", 40, STRANDS),
    "one strand first": lambda: write_bed("signal", READS, ".", ".", "+"),
    "bare reads": lambda: write_bed("signal", READS, ".", ".", STRANDS),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_reads_track_matches_brute_force(writer):
    track = build_sample(("ATAC", WRITERS[writer]())).find_track("DNase")
    assert track.peaks is None
    expected = np.count_nonzero(compute_overlap_lengths(REGIONS, READS), axis=1)
    assert expected.sum() > 1000
    assert track.sum_signal(REGIONS).tolist() == expected.tolist()
    assert track.is_measured(REGIONS).tolist() == (REGIONS.chrom != "3").tolist()


@pytest.mark.parametrize("thread_count", [1, 3])
def test_reads_track_counts_only_primary_alignments(monkeypatch, thread_count):
    monkeypatch.setattr("epitool.runtime.parallel.get_thread_count", lambda: thread_count)
    flags = np.resize([0, 16, 99, 4, 256, 512, 1024, 2048], len(READS))
    track = build_sample(("T", write_bam("reads.bam", READS, flags))).find_track("T")
    primary_reads = READS[np.isin(flags, [0, 16, 99])]
    assert (
        track.sum_signal(REGIONS).tolist()
        == (compute_overlap_lengths(REGIONS, primary_reads) > 0).sum(1).tolist()
    )


@pytest.mark.parametrize("damage", ["no end block", "cut", "flipped"])
def test_read_sample_rejects_corrupt_bam(damage):
    data = bytearray(write_bam("reads.bam", READS).read_bytes())
    data[len(data) // 2] ^= 255 * (damage == "flipped")
    Path("reads.bam").write_bytes(data[: {"no end block": -28, "cut": -500}.get(damage)])
    with expect_error("corrupt_file", "reads.bam"):
        build_sample(("T", "reads.bam"))


@pytest.mark.parametrize("start", [b"CRAM\3\0", b"@HD\tVN:1.6\n"])
def test_read_sample_rejects_sam_and_cram(start):
    Path("reads").write_bytes(start)
    with expect_error("wrong_file_type", "samtools view -b"):
        build_sample(("T", "reads"))


def make_coverage_runs():
    rng = np.random.default_rng(0)
    edges = np.unique(rng.integers(60_000, size=900))
    intervals = Intervals.from_columns(["chr1"] * (len(edges) - 1), edges[:-1], edges[1:])
    intervals = intervals[rng.random(len(intervals)) < 0.8]
    return intervals, rng.integers(-8, 400, len(intervals)) / 8


@pytest.mark.parametrize("kind", ["bigWig", "bedGraph", "shuffled bedGraph"])
def test_coverage_track_sums_over_bases(kind):
    intervals, values = make_coverage_runs()
    order = np.random.default_rng(0).permutation(len(intervals))
    path = {
        "bigWig": lambda: write_bigwig(
            "signal.bw", intervals.chrom, intervals.start, intervals.end, values
        ).rename("signal"),
        "bedGraph": lambda: write_bed("signal", intervals, values),
        "shuffled bedGraph": lambda: write_bed("signal.bdg", intervals[order], values[order]),
    }[kind]()
    track = build_sample(("T", path)).find_track("T")
    assert track.sum_signal(REGIONS) == pytest.approx(
        compute_overlap_lengths(REGIONS, intervals) @ values
    )
    assert track.is_measured(REGIONS).tolist() == (REGIONS.chrom == "1").tolist()
    assert track.peaks is None


def test_bedgraph_track_exposes_isolated_rows_as_peaks():
    path = write_rows("p.bedGraph", "chr1", [100, 900], [200, 1000], [3, 5])
    sample = build_sample(("ATAC", path))
    assert sample.candidate_peaks.signal.tolist() == [3, 5]
    assert sample.find_track("ATAC").sum_signal(
        Intervals.from_columns(["chr1"], [150], [910])
    ).tolist() == [200]


def test_bigwig_track_reads_tile_once(monkeypatch):
    intervals, values = make_coverage_runs()
    track = build_sample(
        ("T", write_bigwig("s.bw", intervals.chrom, intervals.start, intervals.end, values))
    ).find_track("T")
    first = track.sum_signal(REGIONS)
    monkeypatch.delattr(BigWigReader, "read_runs")
    assert track.sum_signal(REGIONS[::-2]).tolist() == first[::-2].tolist()


def write_small_bigwig():
    rows = [("chr1", 10, 20, 1.5), ("chr1", 20, 30, np.inf), ("chr3", 9_000_000, 9_000_001, 2)]
    return write_bigwig_rows("s.bw", dict.fromkeys(["chr1", "chr2", "chr3"], 9_000_001), rows)


@pytest.mark.parametrize("has_numpy", [True, False])
def test_bigwig_reader_maps_nonfinite_values_to_zero(monkeypatch, has_numpy):
    monkeypatch.setattr(pyBigWig, "numpy", has_numpy and pyBigWig.numpy)
    bigwig = BigWigReader(write_small_bigwig())
    edges, levels = bigwig.read_runs("chr1", 5, 40)
    assert (edges.tolist(), levels.tolist()) == ([5, 10, 20, 40], [0, 1.5, 0])
    assert bigwig.nonempty_contigs == ["chr1", "chr3"]


def test_bigwig_reader_accepts_empty_file():
    assert BigWigReader(write_bigwig_rows("s.bw", {"chr1": 100}, [])).nonempty_contigs == []


def test_bigwig_reader_never_opens_url(monkeypatch):
    Path("http:/host.invalid").mkdir(parents=True)
    path = write_small_bigwig().rename("http://host.invalid/s.bw")
    open_reader = pyBigWig.open

    def open_local_file(name):
        assert name.startswith("/")
        return open_reader(name)

    monkeypatch.setattr(pyBigWig, "open", open_local_file)
    assert BigWigReader(path).nonempty_contigs == ["chr1", "chr3"]


@pytest.mark.parametrize("name", ["\u4fe1\u53f7.bw".encode(), b"\xff.bw"])
def test_bigwig_reader_accepts_any_filename_encoding(name):
    path = write_small_bigwig()
    try:
        path = path.rename(os.fsdecode(name))
    except OSError:
        pytest.skip("the file system requires UTF-8 names")
    assert BigWigReader(path).read_runs("chr1", 10, 20)[1].tolist() == [1.5]


@pytest.mark.parametrize("damage", ["header", "data", "index", "block"])
def test_read_sample_rejects_corrupt_bigwig(damage):
    path = write_small_bigwig()
    content = path.read_bytes()
    data_offset, index_offset = struct.unpack_from("<QQ", content, 16)
    damaged_contents = {
        "header": content[:30],
        "data": content[: data_offset + 20],
        "index": content[: index_offset + 60],
        "block": content[: data_offset + 12] + b"\xff" * 8 + content[data_offset + 20 :],
    }
    path.write_bytes(damaged_contents[damage])
    with expect_error("corrupt_file", "s.bw", "bigWig"):
        build_sample(("T", path))


def test_read_sample_rejects_big_endian_bigwig():
    Path("s.bw").write_bytes(b"\x88\x8f\xfc\x26" + bytes(60))
    with expect_error("wrong_file_type", "big-endian"):
        build_sample(("T", "s.bw"))


def test_bigwig_reader_is_thread_safe():
    intervals, values = make_coverage_runs()
    bigwig = BigWigReader(
        write_bigwig("s.bw", intervals.chrom, intervals.start, intervals.end, values)
    )

    def read_levels(start):
        return bigwig.read_runs("chr1", start, start + 5000)[1].tolist()

    starts = range(0, 60_000, 200)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_levels, starts)) == list(map(read_levels, starts))


def test_reads_track_uses_cached_counts(monkeypatch):
    cached = {}

    def get_cached(key, files, compute):
        if key not in cached:
            cached[key] = compute()
        return cached[key]

    def count_reads(regions):
        return (
            build_sample(("T", "reads.bam"), options={"cache": get_cached})
            .find_track("T")
            .sum_signal(regions)
        )

    write_bam("reads.bam", READS)
    first = count_reads(REGIONS)
    assert count_reads(REGIONS[::-1]).tolist() == first[::-1].tolist()
    monkeypatch.setattr(bam.BamReader, "iter_reads", None)
    assert count_reads(REGIONS).tolist() == first.tolist()


@pytest.mark.parametrize(
    "columns",
    [
        (),
        (np.arange(900),),
        (np.arange(900) / 7,),
        ([f"peak_{n}" for n in range(900)], 3),
        ("rep1", 1),
        (".", 0, "."),
        ([f"chr1-{n}" for n in range(900)], 1, "+"),
        ("MA0139.1", 6.25, STRANDS[:900]),
    ],
)
def test_detect_signal_kind_recognizes_peaks(columns):
    assert (
        detect_signal_kind(write_bed("file", make_random_intervals(0, 900), *columns))
        is SignalKind.PEAKS
    )


def test_detect_signal_kind_reads_numbered_tiles_as_peaks():
    start = np.arange(0, 5000, 500)
    assert (
        detect_signal_kind(write_rows("f", "1", start, start + 500, np.arange(10)))
        is SignalKind.PEAKS
    )


PEAKS = Intervals.from_columns(
    ["chr1", "chr2", "chr3"], [20_000, 30_000, 100], [21_000, 30_500, 600]
)


def count_overlapping_reads(intervals):
    unprefixed = Intervals.from_columns(
        [name.removeprefix("chr") for name in intervals.chrom], intervals.start, intervals.end
    )
    return np.count_nonzero(compute_overlap_lengths(unprefixed, READS), axis=1).tolist()


@pytest.mark.parametrize("listed", [[], ["peaks.bed"], ["other.narrowPeak"]])
def test_read_sample_quantifies_peaks_from_fragments(caplog, listed):
    write_peaks("other.narrowPeak", PEAKS)
    rows = [("scATAC-seq", WRITERS["10x"]()), *(("DNase", file) for file in listed)]
    sample = build_sample(*rows, peaks=write_bed("peaks.bed", PEAKS))
    assert list(sample.tracks) == [roles.ACCESSIBILITY]
    assert sample.candidate_peaks is sample.find_track("ATAC").peaks
    assert sample.candidate_peaks.signal.tolist() == count_overlapping_reads(PEAKS[:2])
    assert sample.candidate_peaks.has_signal
    assert sample.find_track("ATAC").sum_signal(READS[:9]).tolist() == count_overlapping_reads(
        READS[:9]
    )
    assert "dropped 1 " in get_log_message(caplog, "peaks_quantified")
    assert "missing_signal" not in get_log_codes(caplog)


def test_read_sample_merges_tracks_by_role():
    peaks = write_rows("p", "chr1", 20_000, 21_000, ".", 0, ".", 1, -1, -1, [700, 100])
    rows = [("H3K27ac", peaks), ("H3K27ac ChIP-seq", WRITERS["BAM"]())]
    assert len(build_sample(*rows).tracks) == 2
    (track,) = build_sample(*rows, options={"merges_roles": True}).tracks.values()
    halves = Intervals.from_columns(["chr1"] * 2, [20_400, 20_000], [21_000, 20_400])
    assert track.peaks.signal.tolist() == count_overlapping_reads(halves)


def test_candidates_count_reads_in_element_window():
    peaks = write_rows("p", "chr1", 20_000, 22_000, ".", 0, ".", 1, -1, -1, [700, 900])
    genes = write_genes("genes", PEAKS)
    elements = Candidates.from_sample(
        build_sample(("ATAC", WRITERS["10x"]()), peaks=peaks, genes=genes)
    ).elements
    assert elements.signal.tolist() == count_overlapping_reads(
        Intervals.from_columns(["chr1"], [20_450], [21_150])
    )


def test_read_sample_rejects_reads_as_peaks():
    with expect_error("missing_peaks", "`peaks`"):
        build_sample(peaks=WRITERS["10x"]())


def test_read_sample_warns_of_peaks_without_signal(caplog):
    build_sample(peaks=write_bed("peaks.bed", PEAKS))
    assert "missing_signal" in get_log_codes(caplog)


def list_measured_chromosomes(counts):
    chrom = np.repeat(list(counts), list(counts.values()))
    intervals = Intervals.from_columns(chrom, np.arange(len(chrom)), np.arange(len(chrom)) + 1)
    names = np.array(["1", "chr21", "chrX", "chrY", "chrUn_1"])
    track = PeakTrack(Peaks(intervals, np.ones(len(intervals)), intervals.start))
    return names[track.is_measured(Intervals.from_columns(names, [0] * 5, [1] * 5))].tolist()


def test_peak_track_infers_measured_chromosomes():
    assert list_measured_chromosomes({"chr1": 2}) == ["1"]
    assert list_measured_chromosomes({f"chr{n}": 30 for n in range(1, 21)}) == ["1"]
    assert list_measured_chromosomes({f"chr{n}": n for n in range(1, 16)}) == ["1", "chr21", "chrX"]
    assert list_measured_chromosomes({"chr1": 5000, "chr21": 2, "chrY": 2}) == ["1", "chrY"]


@pytest.mark.parametrize(
    "names",
    [
        ["ATAC", "atac-seq", "ATACseq", "scATAC", "DNase-seq", "DNaseI", "DHS", "accessibility"],
        ["RAD21", "Smc3", "SMC1A", "cohesin", "Rad21 ChIP-seq"],
        ["POLR2A", "Pol2", "Pol II", "RNAPII", "RNA Pol II"],
        ["H3K27ac", "h3k27AC", "H3K27ac-human", "H3K27ac CUT&Tag"],
    ],
)
def test_get_track_role_merges_synonyms(names):
    assert len(set(map(roles.get_track_role, names))) == 1


def test_get_track_role_separates_other_assays():
    names = ["CTCF", "CTCFL", "CTCF input", "H3K27ac", "H3K27me3", "H3K4me1", "H3K4me3", "POLR3A"]
    assert len(set(map(roles.get_track_role, names))) == len(names)


@pytest.mark.parametrize(
    "name",
    [
        "PEsample_peaks_sorted.bam",
        "SEsample_peaks_sorted.bam",
        "CTCF_SE_ChIP_chr22_50k.bed.gz",
        "K562_chr22p.atac_fragments.tsv.gz",
    ],
)
def test_reads_track_matches_bedtools(data, monkeypatch, name):
    if not shutil.which("bedtools"):
        pytest.skip("bedtools is not installed")
    monkeypatch.setattr(bam, "_CHUNK_BYTES", 2**20)
    start = np.arange(10_000_000, 51_000_000, 1500)
    regions = Intervals.from_columns(["chr22"] * len(start), start, start + 1000)
    command = ["bedtools", "coverage", "-counts", "-a", write_bed("regions.bed", regions), "-b"]
    process = subprocess.run([*command, data / "reads" / name], capture_output=True, check=True)
    expected = [int(line.split()[-1]) for line in process.stdout.splitlines()]
    assert sum(expected) > 3000
    track = build_sample(("T", data / "reads" / name)).find_track("T")
    assert track.peaks is None
    assert track.sum_signal(regions).tolist() == expected


def test_bigwig_track_matches_bedgraph_track(data):
    path = data / "reads/bigtools_valid.bigWig"
    with pyBigWig.open(str(path)) as reader:
        rows = [f"chr17\t{a}\t{b}\t{v}\n" for a, b, v in reader.intervals("chr17")]
    Path("signal.gz").write_bytes(gzip.compress("".join(rows).encode(), 1))
    sample = build_sample(("bigWig", path), ("bedGraph", "signal.gz"))
    regions = make_random_intervals(0, 300, ("chr17",), length=300_000, width=4000)
    from_bigwig, from_bedgraph = (track.sum_signal(regions) for track in sample.tracks.values())
    assert from_bigwig.sum() > 10**8
    assert from_bigwig == pytest.approx(from_bedgraph, rel=1e-6)
