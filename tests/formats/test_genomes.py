import gzip

import pytest

from epitool.formats import genomes
from epitool.formats.genomes import open_genome
from epitool.genome import dna
from tests.support import encode_two_bit, expect_error

RECORDS = {"chr1": "ACGTNNacgtTTGAC", "chrM": "GGNCA"}
FASTA = "".join(
    f">{name} a > b\n{text[:4]}\n{text[4:]}\n" for name, text in RECORDS.items()
).encode()
FILES = {
    "plain": FASTA,
    "crlf": FASTA.replace(b"\n", b"\r\n"),
    "iupac": FASTA.replace(b"NN", b"Ry"),
    "gzip": gzip.compress(FASTA, mtime=0),
    "2bit": encode_two_bit(RECORDS),
    "2bit, big-endian": encode_two_bit(RECORDS, ">"),
    "2bit, version 1": encode_two_bit(RECORDS, version=1),
}


@pytest.mark.parametrize("file_type", FILES)
@pytest.mark.parametrize("block_chars", [3, 1000])
def test_open_genome_fetches_every_range(tmp_path, monkeypatch, file_type, block_chars):
    monkeypatch.setattr(genomes, "_BLOCK_CHARS", block_chars)
    (tmp_path / "g").write_bytes(FILES[file_type])
    (tmp_path / "g.fai").write_text("chr1\t99\t0\t60\t61\n")
    genome = open_genome(tmp_path / "g")
    padded = "NNN" + RECORDS["chr1"].upper() + "NNN"
    assert genome.lengths == {"chr1": 15, "chrM": 5}
    for start in range(len(padded)):
        for end in range(start + 1, len(padded) + 1):
            assert dna.decode(genome.fetch_range("1", start - 3, end - 3)) == padded[start:end]
    assert dna.decode(genome.fetch_range("MT", 0, 5)) == "GGNCA"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["g", "g.fai"]


@pytest.mark.parametrize(
    ("content", "code", "value"),
    [
        (b">a\nAC\nA7\n", "invalid_fasta", "line 3: '7'"),
        (b"ACGT\n", "invalid_fasta", "'>'"),
        (b">a\nA\n>a\nC\n", "invalid_fasta", "'a'"),
        (FILES["2bit"][:-1], "corrupt_file", "2bit"),
        (FILES["gzip"][:-9], "corrupt_file", "/g"),
    ],
)
def test_open_genome_rejects_invalid_file(tmp_path, content, code, value):
    (tmp_path / "g").write_bytes(content)
    with expect_error(code, value):
        open_genome(tmp_path / "g")


def test_fetch_range_prefers_exact_contig_name_to_alias(tmp_path):
    (tmp_path / "g").write_text(">chr1\nAAAA\n>1\nCCCC\n")
    genome = open_genome(tmp_path / "g")
    assert dna.decode(genome.fetch_range("1", 0, 2)) == "CC"
    with expect_error("ambiguous_contig", "NC_000001.11"):
        genome.fetch_range("NC_000001.11", 0, 2)
