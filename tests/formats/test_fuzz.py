"""Fuzzing: for any mutation of a file, its parser returns or raises UserError."""

import contextlib

import numpy as np
import pytest

from epitool.errors import UserError
from epitool.formats import pair_tables
from epitool.formats.genes import read_genes, read_promoters
from epitool.formats.genomes import open_genome
from epitool.formats.loops import read_loops
from epitool.formats.meme import format_motifs, read_motifs
from epitool.formats.pair_tables import parse_features
from epitool.formats.peaks import read_peaks, read_sites
from epitool.formats.tables.known_schemas import PAIRS
from epitool.formats.tables.reader import read_table
from epitool.formats.tracks import read_manifest
from epitool.genome.motifs import MotifScoreMatrix
from tests.support import encode_two_bit, write_motifs

TOKENS = [
    b"\t",
    b"\n",
    b",",
    b'"',
    b"-",
    b"#",
    b">",
    b" ",
    b"\x00",
    b"\xff",
    b"1e999",
    b"9" * 30,
    b"nan",
    "²".encode(),
    b"0x1",
]


def read_pairs(path):
    table = pair_tables.bind_label_column(read_table(path, PAIRS), None)
    return (
        pair_tables.parse_pairs(table, (10, 10)),
        pair_tables.find_cell_masks(table),
        parse_features(table, ()),
    )


def read_genome(path):
    genome = open_genome(path)
    return [genome.fetch_range(name, 0, 9) for name in genome.lengths]


PARSERS = {
    "pairs": (
        read_pairs,
        ",".join(pair_tables.COORDINATE_FIELDS)
        + ",label,x (window)\nchr1,1,5,chr1,90,95,1,0.5\n2,1,5,2,9,15,0,\n",
    ),
    "bedpe": (read_pairs, "chr1\t1\t5\tchr1\t90\t95\t.\t1\n" * 2),
    "peaks": (read_peaks, "chr1\t1\t50\t.\t0\t.\t2.5\t-1\t-1\t7\n" * 2),
    "sites": (read_sites, "chr1\t1\t50\t.\t0\t+\n" * 2),
    "gtf": (
        lambda path: read_promoters(path, 5),
        'chr1\tx\tgene\t5\t90\t.\t-\t.\tgene_id "a";\n' * 2,
    ),
    "gff3": (
        read_genes,
        "1\tx\tgene\t5\t90\t.\t-\t.\tID=a\n1\tx\tmRNA\t5\t80\t.\t-\t.\tParent=a\n",
    ),
    "loops": (read_loops, "chr1 fragmentMid1 chr2 fragmentMid2 q-value\n1 500 1 9500 0.01\n"),
    "seacr": (read_peaks, "chr1\t1\t50\t9.5\t2\tchr1:5-9\n" * 2),
    "manifest": (read_manifest, "name,filename\nCTCF,input\n"),
    "fasta": (read_genome, ">a x\nACGT\nNN\n>b\nacgt\n"),
    "2bit": (read_genome, encode_two_bit({"a": "ACGTNNac", "b": "TT"})),
    "meme": (
        lambda path: [MotifScoreMatrix.from_motif(motif) for motif in read_motifs(path)],
        "MOTIF a b\nletter-probability matrix: alength= 4 w= 2 nsites= 9\n1 0 0 0\n.5 .5 0 0\n",
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_parser_accepts_mutated_file_or_raises_user_error(tmp_path, name):
    parse, sample = PARSERS[name]
    sample = sample if isinstance(sample, bytes) else sample.encode()
    path = tmp_path / "input"
    rng = np.random.default_rng(0)
    accepted_count = 0
    for _ in range(400):
        content = bytearray(sample)
        for _ in range(rng.integers(1, 4)):
            offset = rng.integers(len(content) + 1)
            content[offset : offset + rng.choice([0, 1, 1, 4, 40])] = TOKENS[
                rng.integers(len(TOKENS))
            ] * rng.integers(3)
        path.write_bytes(content)
        with contextlib.suppress(UserError):
            parse(path)
            accepted_count += 1
    assert 0 < accepted_count < 400


def test_format_motifs_round_trips(tmp_path):
    motifs = read_motifs(write_motifs(tmp_path / "a", ["ACG", "TT"]))
    (tmp_path / "b").write_text("".join(format_motifs(motifs)).replace("\n", "\r\n"))
    round_tripped = read_motifs(tmp_path / "b")
    assert [motif.name for motif in round_tripped] == ["ACG", "TT"]
    assert np.allclose(round_tripped[0].probabilities, motifs[0].probabilities)
