from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import epitool
from epitool.formats.peaks import read_peaks, read_sites
from epitool.genome.assemblies import get_assembly
from epitool.genome.intervals import Intervals
from epitool.genome.pairs import Pairs
from epitool.sample.validation.assembly_consistency import validate_assembly_consistency
from epitool.sample.validation.inputs import SITES, InputProfile
from epitool.sample.validation.pairs import PairValidator
from tests.sample.synthetic import (
    SyntheticSample,
    build_sample,
    make_random_intervals,
    simulate_liftover,
    write_bed,
    write_genes,
    write_manifest,
    write_peaks,
    write_rows,
    write_sites,
)
from tests.support import expect_error, get_log_codes, get_log_message

SAMPLE = SyntheticSample.from_seed()
# Distinguishes an offset in the coordinates from other assembly mismatches.
DISPLACED = "assembly_mismatch", "shift"


def build_complete_sample(**overrides):
    intervals = {
        "ctcf": SAMPLE.ctcf,
        "atac": SAMPLE.accessible,
        "other": SAMPLE.enhancers[::2],
        "sites": SAMPLE.sites,
        "genes": SAMPLE.promoters,
    } | overrides
    tracks = [(name, write_peaks(name, intervals[name])) for name in ("ctcf", "atac", "other")]
    sites = write_sites("sites", intervals["sites"])
    genes = write_genes("genes", intervals["genes"])
    return build_sample(*tracks, ctcf_sites=sites, genes=genes)


@pytest.mark.parametrize(
    ("name", "intervals"),
    [
        ("ctcf", SAMPLE.ctcf),
        ("atac", SAMPLE.accessible),
        ("other", SAMPLE.enhancers[::2]),
        ("sites", SAMPLE.sites),
        ("genes", SAMPLE.promoters),
    ],
)
def test_read_sample_rejects_any_displaced_input(name, intervals):
    assert len(build_complete_sample().tracks) == 3
    with expect_error(*DISPLACED, name):
        build_complete_sample(**{name: simulate_liftover(intervals)})


def test_read_sample_rejects_displaced_replicate():
    rows = [
        ("T", write_peaks("one", SAMPLE.ctcf)),
        ("T", write_peaks("two", simulate_liftover(SAMPLE.ctcf))),
    ]
    with expect_error(*DISPLACED):
        build_sample(*rows)


@pytest.mark.parametrize("name", ["CTCF", "ATAC"])
def test_read_sample_rejects_peaks_of_other_species(name):
    files = {
        "ctcf_sites": write_sites("s", SAMPLE.sites),
        "genes": write_genes("g", SAMPLE.promoters),
    }
    with expect_error("colocalization_failed"):
        build_sample((name, write_peaks("p", make_random_intervals(77, 3000))), **files)


def make_regular_intervals(step, first):
    start = np.arange(first, 20_000_000, step)
    return Intervals.from_columns(["chr1"] * len(start), start, start + 200)


@pytest.mark.parametrize(
    ("name", "peaks", "promoters"),
    [
        ("CTCF", make_random_intervals(77, 20), SAMPLE.promoters),
        ("ATAC", make_random_intervals(77, 20), SAMPLE.promoters),
        ("H3K27me3", make_random_intervals(77, 3000, width=5000), SAMPLE.promoters),
        ("ATAC", SAMPLE.accessible[SAMPLE.accessible.start < 900_000], SAMPLE.promoters),
        (
            "ATAC",
            Intervals.concatenate([SAMPLE.accessible, make_random_intervals(7, 9000)]),
            SAMPLE.promoters,
        ),
        ("ATAC", make_regular_intervals(10_000, 3000), make_regular_intervals(50_000, 10_000)),
        ("H3K4me3", replace(SAMPLE.promoters, end=SAMPLE.promoters.end + 3000), SAMPLE.promoters),
    ],
)
def test_read_sample_accepts_small_or_unusual_peaks(name, peaks, promoters):
    files = {"ctcf_sites": write_sites("s", SAMPLE.sites), "genes": write_genes("g", promoters)}
    assert len(build_sample((name, write_peaks("p", peaks)), **files).find_track(name).peaks.signal)


def test_read_sample_accepts_distal_peaks():
    peaks = make_random_intervals(77, 9000)
    distal = abs(peaks.start[:, None] - SAMPLE.promoters.start).min(1) > 2000
    sample = build_sample(
        peaks=write_peaks("p", peaks[distal]), genes=write_genes("g", SAMPLE.promoters)
    )
    assert len(sample.candidate_peaks.signal) == distal.sum()


def write_fragments(peaks):
    rows = np.repeat(np.arange(len(peaks)), 25)
    reads = Intervals.concatenate([peaks[rows], make_random_intervals(5, 20_000)])
    return write_bed("reads", reads, "AACTTAGTCCCATAAA-1", 1)


def test_read_sample_validates_reads_by_pileups():
    peaks = write_bed("peaks", SAMPLE.enhancers)
    assert build_sample(
        ("ATAC", write_fragments(SAMPLE.enhancers)), peaks=peaks
    ).candidate_peaks.has_signal
    assert build_sample(
        ("ATAC", write_fragments(SAMPLE.enhancers[:0])), peaks=peaks
    ).candidate_peaks.has_signal
    with expect_error(*DISPLACED):
        build_sample(("ATAC", write_fragments(simulate_liftover(SAMPLE.enhancers))), peaks=peaks)


def validate_pairs(sample, enhancers, promoters, block_size=1000, source="pairs", assembly=None):
    pairs = Pairs.from_intervals(enhancers, promoters[np.arange(len(enhancers)) % len(promoters)])
    validator = PairValidator(sample, source, assembly)
    for start in range(0, len(pairs), block_size):
        validator.add_pairs(pairs[start : start + block_size])
    validator.finish()
    return validator.assembly


@pytest.mark.parametrize("block_size", [3, 1000])
def test_pair_validator_is_independent_of_block_size(block_size):
    sample = build_sample(("ATAC", write_peaks("p", SAMPLE.accessible)))
    validate_pairs(sample, SAMPLE.enhancers, SAMPLE.promoters, block_size)
    validate_pairs(sample, make_random_intervals(5, 900), SAMPLE.promoters, block_size)
    validate_pairs(
        sample,
        make_random_intervals(5, 900, width=10_000),
        make_random_intervals(6, 900, width=10_000),
        block_size,
    )
    with expect_error(*DISPLACED):
        validate_pairs(
            sample,
            simulate_liftover(SAMPLE.enhancers),
            simulate_liftover(SAMPLE.promoters),
            block_size,
        )
    with expect_error("colocalization_failed"):
        validate_pairs(
            sample, make_random_intervals(5, 900), make_random_intervals(6, 900), block_size
        )


def test_pair_validator_rejects_displaced_first_block():
    validator = PairValidator(build_complete_sample(), "pairs", None)
    with expect_error(*DISPLACED):
        validator.add_pairs(
            Pairs.from_intervals(
                simulate_liftover(SAMPLE.enhancers[:500]), simulate_liftover(SAMPLE.promoters)
            )
        )


def test_pair_validator_allows_unmeasured_first_chromosome(caplog):
    two_chromosome_track = ("both", write_peaks("b", make_random_intervals(1, 9, ("chr1", "chrY"))))
    chr1_track = ("one", write_peaks("o", make_random_intervals(0, 9, ("chr1",))))
    intervals = Intervals.from_columns(["chrY", "1"], [5, 5], [9, 9])
    validate_pairs(build_sample(chr1_track), intervals, intervals, block_size=1)
    validate_pairs(build_sample(chr1_track, two_chromosome_track), intervals[:1], intervals[:1])
    assert "pairs: one" in get_log_message(caplog, "unmeasured_chromosomes")
    with expect_error("no_shared_contigs", "track one"):
        validate_pairs(build_sample(chr1_track), intervals[:1], intervals[:1])
    with expect_error("no_shared_contigs", "track odd"):
        validate_pairs(
            build_sample(
                chr1_track, ("odd", write_peaks("x", make_random_intervals(0, 9, ("CM01",))))
            ),
            intervals,
            intervals,
        )


def make_chromosome_ends(assembly):
    end = np.array(list(get_assembly(assembly).contig_lengths.values())) - 10_000
    return Intervals.from_columns(list(get_assembly(assembly).contig_lengths), end - 200, end)


def test_read_sample_ranks_assembly_evidence(caplog):
    small = write_peaks("small.hg19.bed", make_random_intervals(0, 5))
    assert build_sample(peaks=small).reference.assembly == "hg19"
    assert build_sample(peaks=small, assembly="GRCh38").reference.assembly == "hg38"
    with expect_error("assembly_mismatch"):
        build_sample(("T", write_peaks("small.hg38.bed", make_random_intervals(1, 5))), peaks=small)
    for assembly in ("hg19", "hg38", "hs1", "mm9", "mm10", "mm39"):
        assert (
            build_sample(peaks=write_peaks("p", make_chromosome_ends(assembly))).reference.assembly
            == assembly
        )
    caplog.clear()
    misnamed = write_peaks("wide.hg19.bed", make_chromosome_ends("hg38"))
    assert build_sample(peaks=misnamed).reference.assembly == "hg38"
    assert "wide.hg19.bed" in get_log_message(caplog, "filename_assembly_ignored")
    with expect_error("assembly_mismatch", "wide.hg19.bed", "hg38"):
        build_sample(peaks=misnamed, assembly="hg19")


def test_filename_assemblies_are_ignored_for_aligned_inputs():
    sites = write_sites("sites.hg19.bed", SAMPLE.sites)
    assert (
        build_sample(
            ("CTCF", write_peaks("p.hg38", SAMPLE.ctcf)), ctcf_sites=sites
        ).reference.assembly
        is None
    )
    sample = build_sample(peaks=write_peaks("atac.hg19", SAMPLE.accessible))
    assert validate_pairs(sample, SAMPLE.enhancers, SAMPLE.promoters, source="pairs.hg38") is None
    assert validate_pairs(sample, SAMPLE.enhancers, SAMPLE.promoters, assembly="hg38") == "hg38"
    assert validate_pairs(sample, SAMPLE.enhancers, SAMPLE.promoters) == "hg19"
    with expect_error("assembly_mismatch"):
        validate_pairs(sample, SAMPLE.enhancers[:2], SAMPLE.promoters, source="pairs.hg38")


def test_read_sample_uses_manifest_assembly_column():
    write_peaks("p", make_random_intervals(0, 5))
    Path("m.csv").write_text("name,filename,assembly\nT,p,GRCm38\n")
    assert build_sample(tracks="m.csv").reference.assembly == "mm10"
    with expect_error("assembly_mismatch"):
        build_sample(tracks="m.csv", assembly="hg19")


def test_read_sample_allows_only_small_overhang():
    def write_peak(end):
        return write_peaks("p", Intervals.from_columns(["chr19"], [end - 500], [end]))

    assert build_sample(peaks=write_peak(61_431_700), assembly="mm10").reference.assembly == "mm10"
    with expect_error("contig_bounds_exceeded", "mm10", "70,000,000"):
        build_sample(peaks=write_peak(70_000_000), assembly="mm10")


def test_pairs_rejects_displaced_peaks():
    genes = write_genes("genes", SAMPLE.promoters)
    assert sum(map(len, epitool.pairs(write_peaks("p", SAMPLE.accessible), genes)))
    assert sum(map(len, epitool.pairs(write_peaks("p", SAMPLE.enhancers), genes)))
    with expect_error(*DISPLACED):
        next(epitool.pairs(write_peaks("p", simulate_liftover(SAMPLE.accessible)), genes))


@pytest.mark.parametrize("orientation", [1, -1])
def test_read_sample_orients_sites_by_cohesin_summits(orientation):
    strand = np.random.default_rng(0).choice([1, -1], len(SAMPLE.sites))
    shift = np.random.default_rng(1).normal(10 * strand, 20).astype(int)
    cohesin = replace(SAMPLE.sites, start=SAMPLE.sites.start + shift, end=SAMPLE.sites.end + shift)
    rows = [("CTCF", write_peaks("c", SAMPLE.sites)), ("SMC3", write_peaks("r", cohesin))]
    sample = build_sample(*rows, ctcf_sites=write_sites("s", SAMPLE.sites, orientation * strand))
    assert sample.reference.ctcf_sites.strand.tolist() == strand.tolist()


def test_read_sample_orients_real_sites_by_spacing(data):
    sites = build_sample(ctcf_sites=data / "annotation/ctcf_sites.hg19.bed.gz").reference.ctcf_sites
    strands = np.where(sites.strand > 0, "-", "+")
    path = write_bed("reversed.bed", sites.intervals, "CTCF", sites.score, strands)
    assert (
        build_sample(ctcf_sites=path).reference.ctcf_sites.strand.tolist() == sites.strand.tolist()
    )


def make_chromosome_20_intervals(seed, count, assembly):
    """Make intervals on chromosome 20, up to its end."""
    return make_random_intervals(
        seed, count, ("chr20",), get_assembly(assembly).contig_lengths["20"] - 1000
    )


def test_pair_validator_rejects_conflicting_extents():
    sample = build_sample(("CTCF", write_peaks("p", make_chromosome_20_intervals(0, 1500, "hg38"))))
    validate_pairs(
        sample,
        make_chromosome_20_intervals(1, 900, "hg38"),
        make_chromosome_20_intervals(2, 400, "hg38"),
    )
    with expect_error("colocalization_failed"):
        validate_pairs(
            sample,
            make_chromosome_20_intervals(1, 900, "hg19"),
            make_chromosome_20_intervals(2, 400, "hg19"),
        )


def test_read_sample_detects_offset_of_weakly_related_inputs():
    promoters = make_random_intervals(2, 130, ("chr1",), 33_000_000)
    peaks = Intervals.concatenate(
        [promoters[::4], make_random_intervals(0, 700, ("chr1",), 33_000_000)]
    )
    genes = write_genes("genes", promoters)
    assert build_sample(("T", write_peaks("p", peaks)), genes=genes).reference.genes
    shifted = replace(peaks, start=peaks.start + 91_000, end=peaks.end + 91_000)
    with expect_error(*DISPLACED, "91,000"):
        build_sample(("T", write_peaks("p", shifted)), genes=genes)


def test_validate_assembly_consistency_on_each_real_chromosome(data):
    peaks = read_peaks(data / "tracks/K562/CTCF.GRCh38.narrowPeak.gz")
    same, other = (
        read_sites(data / f"annotation/ctcf_sites.{name}.bed.gz") for name in ("hg38", "hg19")
    )
    for contig in peaks.intervals.get_used_contigs():
        profile = InputProfile.from_peaks(
            "peaks", "CTCF", peaks[peaks.intervals.is_on_chromosomes([contig])]
        )
        same_profile, other_profile = (
            InputProfile(
                "sites", SITES, sites.intervals[sites.intervals.is_on_chromosomes([contig])]
            )
            for sites in (same, other)
        )
        assert validate_assembly_consistency([profile, same_profile], {}) is None
        with expect_error(*DISPLACED):
            validate_assembly_consistency([profile, other_profile], {})


def write_regular_peaks(name, width, chrom="chr1"):
    midpoints = np.arange(10_000, 1_200_000, 10_000)
    return write_rows(name, chrom, midpoints - width // 2, midpoints + width // 2, "p", 7)


def link_with_widths(accessibility_width, h3k27ac_width, h3k27ac_chrom="chr1"):
    tracks = write_manifest(
        ("H3K27ac", write_regular_peaks("mark.bed", h3k27ac_width, h3k27ac_chrom))
    )
    genes = write_rows("genes.bed", ["chr1"], 50_000, 90_000, "GA", 0, "+")
    peaks = write_regular_peaks("open.bed", accessibility_width)
    return list(epitool.link(peaks, genes, tracks=tracks, model="abc"))


def test_link_rejects_swapped_tracks():
    with expect_error("swapped_tracks", "open.bed", "mark.bed"):
        link_with_widths(5000, 150)


@pytest.mark.parametrize(("width", "is_broad"), [(400, False), (5000, True)])
def test_link_warns_of_broad_accessibility_peaks(width, is_broad, caplog):
    assert link_with_widths(width, 5000)
    assert ("broad_peaks" in get_log_codes(caplog)) == is_broad


def test_link_rejects_track_on_other_chromosomes():
    with expect_error("no_shared_contigs", "H3K27ac", "chr2"):
        link_with_widths(400, 2000, "chr2")


@pytest.mark.parametrize(("column", "remedy"), [("asembly", "assembly"), ("sample", "`samples`")])
def test_manifest_with_unknown_column_is_rejected(column, remedy):
    Path("peaks.bed").write_text("chr1\t100\t200\n")
    Path("m.csv").write_text(f"name,filename,accession,{column}\nATAC,peaks.bed,ENCFF1,a\n")
    with expect_error("unknown_column", f"columns {column}.", remedy):
        build_sample(tracks="m.csv")
