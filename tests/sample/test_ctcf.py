import gzip
from pathlib import Path

import numpy as np
import pytest

from epitool.formats import genomes
from epitool.formats.meme import format_motifs
from epitool.formats.peaks import read_sites
from epitool.genome import dna
from epitool.genome.motifs import Motif, MotifScoreMatrix
from epitool.sample import ctcf
from epitool.sample.inputs import SampleFiles, read_sample
from tests.support import (
    encode_two_bit,
    expect_error,
    generate_dna,
    get_log_codes,
    get_log_message,
    write_motifs,
)

SITE = dna.encode(b"TGGCCACCAGGGGGCGCTA")
CORE = Motif("M1", "CTCF", ctcf.BUILTIN_CTCF_MOTIF.probabilities[2:17], 913)


def make_planted_genome():
    """Make a contig with sites from end to end, one with an N, and two very short contigs."""
    rng = np.random.default_rng(0)
    codes = {"chr1": generate_dna(rng, 2019), "tiny": generate_dna(rng, 5), "2": SITE.copy()}
    for start in range(0, 2001, 50):
        codes["chr1"][start : start + 19] = (
            SITE if rng.random() < 0.5 else dna.reverse_complement(SITE)
        )
    codes["chr1"][510] = 0
    return codes


def write_genome(path, codes):
    texts = {name: dna.decode(bases) for name, bases in codes.items()}
    lines = [
        line
        for name, text in texts.items()
        for line in [f">{name}", *(text[start : start + 7] for start in range(0, len(text), 7))]
    ]
    plain = "\n".join(lines).encode() + b"\n"
    contents = {".fa": plain, ".gz": gzip.compress(plain), ".2bit": encode_two_bit(texts)}
    Path(path).write_bytes(contents[Path(path).suffix])
    return Path(path)


def list_sites(genome, motifs=None, **options):
    files = SampleFiles(genome=genome, motifs=motifs)
    sites = read_sample(files, finds_ctcf_sites=True, **options).reference.ctcf_sites
    return list(zip(sites.intervals.chrom, sites.intervals.start, sites.strand, sites.score))


def write_meme(*motifs):
    Path("motifs.meme").write_text("".join(format_motifs(motifs)))
    return Path("motifs.meme")


@pytest.mark.parametrize("name", ["genome.fa", "genome.fa.gz", "genome.2bit"])
@pytest.mark.parametrize("block", [11, 333])
def test_scan_genome_matches_brute_force(monkeypatch, name, block):
    monkeypatch.setattr(genomes, "_BLOCK_CHARS", block)
    monkeypatch.setattr(ctcf, "_SCAN_CHUNK_LENGTH", 60)
    score_matrix = MotifScoreMatrix.from_motif(ctcf.BUILTIN_CTCF_MOTIF)
    expected = []
    for contig, codes in make_planted_genome().items():
        for start in range(len(codes) - 18):
            window = codes[start : start + 19]
            for strand, bases in ((1, window), (-1, dna.reverse_complement(window))):
                if bases.all():
                    p_value = score_matrix.get_p_values(
                        score_matrix.matrix[np.arange(19), dna.BASE_INDEX[bases]].sum()
                    )
                    if p_value < ctcf.SCAN_P_VALUE:
                        expected.append((contig, start, strand, -np.log10(p_value)))
    assert len(expected) == 41
    assert list_sites(write_genome(name, make_planted_genome())) == expected


def test_load_ctcf_motif_orients_reversed_motif(caplog):
    genome = write_genome("genome.fa", make_planted_genome())
    forward = list_sites(genome, write_meme(CORE))
    assert "motif_reversed" not in get_log_codes(caplog)
    assert list_sites(genome, write_meme(CORE.reverse_complement())) == forward
    assert "motif_reversed" in get_log_codes(caplog)
    assert [site[2] for site in forward] == [site[2] for site in list_sites(genome)]


@pytest.mark.parametrize(
    "title",
    [
        ("CTCF_HUMAN.H11MO.0.A", ""),
        ("CTCF.H12CORE.0.P.B", ""),
        ("CTCF_full", ""),
        ("M08271_2.00", "(Ctcf)_(Mus_musculus)_(DBD_0.99)"),
        ("MA0139.2", ""),
        ("1-CCASYAGRKGGC", "STREME-1"),
    ],
)
def test_load_ctcf_motif_accepts_other_names(title):
    other = Motif("CTCFL_HUMAN.H11MO.0.A", "CTCFL", CORE.probabilities[3:10])
    path = write_meme(other, Motif(*title, CORE.probabilities))
    assert ctcf.load_ctcf_motif(path).identifier == title[0]


def test_load_ctcf_motif_rejects_unusable_motifs(caplog):
    path = write_motifs("short.meme", ["AC", "AC"], ["AHR_HUMAN.H11MO.0.B", "CTCF_HUMAN.H11MO.0.A"])
    assert ctcf.load_ctcf_motif(path) is ctcf.BUILTIN_CTCF_MOTIF
    assert "CTCF_HUMAN.H11MO.0.A" in get_log_message(caplog, "uninformative_motif")
    with expect_error("missing_ctcf_motif", "`motifs`"):
        ctcf.load_ctcf_motif(write_motifs("others.meme", ["TGACGTCATGCA", "TTTAAATTAGAA"]))


@pytest.mark.parametrize("name", ["genome.fa", "genome.2bit"])
def test_scan_genome_rejects_masked_genome(name):
    with expect_error("masked_genome", name):
        list_sites(write_genome(name, {"chr1": np.zeros(100, np.uint8)}))


def test_find_motif_sites_caches_by_motif():
    cached = {}

    def get_cached(key, files, compute):
        if key not in cached:
            cached[key] = compute()
        return cached[key]

    genome = write_genome("genome.fa", make_planted_genome())
    first = list_sites(genome, cache=get_cached)
    assert list_sites(genome, write_meme(CORE), cache=get_cached) != first
    genome.unlink()
    assert list_sites(genome, cache=get_cached) == first


def test_scan_genome_recovers_jaspar_sites(data):
    actual = {site[1:3] for site in list_sites(data / "genome/GRCh37.chr20.fa.gz")}
    sites = read_sites(data / "annotation/ctcf_sites.hg19.bed.gz")
    rows = sites.intervals.is_on_chromosomes(["20"])
    expected = set(zip(sites.intervals.start[rows], sites.strand[rows]))
    assert len(actual & expected) > 0.9 * max(len(actual), len(expected))
