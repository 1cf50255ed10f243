from dataclasses import replace

import numpy as np

from epitool.formats.links import LinkMetadata, ScoredLinks, build_link_table
from epitool.formats.tables.writer import format_tables
from epitool.genome.intervals import Intervals
from epitool.genome.pairs import Pairs


def format_links(style, score=(0.25, 0.5), chroms=("1", "1"), cell="K562", enhancer_names=None):
    enhancers = Intervals.from_columns(["1", "1"], [100, 9000], [600, 9500])
    promoters = Intervals.from_columns(chroms, [5000, 5000], [5001, 5001])
    names = {
        **({"enhancer_name": np.array(enhancer_names, object)} if enhancer_names else {}),
        "promoter_name": np.array(["GATA1", "GATA1"], object),
        "gene_id": np.array(["ENSG01.7", ""], object),
    }
    pairs = replace(Pairs.from_intervals(enhancers, promoters), names=names)
    links = ScoredLinks.from_pairs(pairs, np.array(score), held_out=np.array([1, 0]))
    table = build_link_table(style, links, LinkMetadata("regulation", cell, "hg38", 0.2))
    text = b"".join(format_tables([table, table[:0]])).decode()
    return [line.split("\t") for line in text.splitlines()]


def test_bedpe_appends_extra_columns():
    assert " ".join(format_links("bedpe")[0]) == "1 100 600 1 5000 5001 1:100-600|GATA1 0.25 . . 1"


def test_interact_spans_element_to_gene():
    [track], _, row = format_links("interact", cell='my "T" cells')
    assert track.startswith("track type=interact name=\"my 'T' cells links\"")
    assert row[:6] == ["chr1", "5000", "9500", "1:9000-9500/GATA1", "500", "0.5"]
    assert " ".join(row[8:]) == "chr1 9000 9500 1:9000-9500 . chr1 5000 5001 GATA1 ."


def test_interact_writes_scored_trans_link_on_each_chromosome():
    _, *rows = format_links("interact", score=(np.nan, 0.5), chroms=("1", "2"))
    assert [row[:3] for row in rows] == [["chr1", "9000", "9500"], ["chr2", "5000", "5001"]]


def test_e2g_has_benchmark_join_columns():
    header, first, second = format_links("e2g")
    row = dict(zip(header, first))
    assert (row["chr"], row["TargetGene"], row["CellType"]) == ("chr1", "GATA1", "K562")
    assert (row["TargetGeneEnsemblID"], row["DistanceToTSS"]) == ("ENSG01", "4650")
    assert (row["held_out"], second[header.index("TargetGeneEnsemblID")]) == ("1", "NA")


def test_igvf_writes_cell_line_in_header_comments():
    *comments, header, first, _ = format_links("igvf", cell="K562\nclone")
    assert ["# BiosampleTermName: K562 clone"] in comments
    assert ["# GenomeReference: GRCh38"] in comments
    assert all(line.startswith("# ") for [line] in comments)
    assert header[:4] == ["ElementChr", "ElementStart", "ElementEnd", "ElementName"]
    assert first == [
        "chr1",
        "100",
        "600",
        "chr1:100-600",
        "enhancer",
        "GATA1",
        "ENSG01",
        "5000",
        "0.25",
        "1",
    ]


def test_e2g_names_unnamed_enhancer_by_coordinates():
    header, *rows = format_links("e2g", enhancer_names=["e1", ""])
    assert [row[header.index("name")] for row in rows] == ["e1", "1:9000-9500"]
