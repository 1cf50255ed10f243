"""Genes as exons, transcripts, single start sites and promoter windows."""

from functools import partial

import numpy as np
import pytest

from epitool.formats.genes import parse_gene_format, read_genes, read_promoters
from epitool.genome.intervals import Intervals, Peaks
from epitool.sample.builtin import read_builtin_genes
from epitool.sample.start_sites import assign_builtin_symbols, locate_start_sites
from tests.formats.writing import write_table
from tests.support import get_log_codes

# Gene, transcript, strand and exons. Each gene's transcripts share their last exon.
TRANSCRIPTS = [
    ("GA", "ENST01", "+", [(1000, 1200), (9000, 9200)]),
    ("GA", "ENST02", "+", [(4000, 4200), (9000, 9200)]),
    ("GB", "ENST03", "-", [(50000, 50200), (70000, 70200)]),
    ("GB", "ENST04", "-", [(50000, 50200), (65000, 65200)]),
]
START_SITES = [("GA", 1000), ("GA", 4000), ("GB", 70199), ("GB", 65199)]


def get_start_sites(genes):
    return list(zip(genes.symbol[genes.site_gene], genes.site))


def write_transcripts(header, row, by_exon=False):
    lines = [header]
    for gene, transcript, strand, exons in TRANSCRIPTS:
        for start, end in exons if by_exon else [(exons[0][0], exons[-1][1])]:
            values = {
                "first": start + 1,
                "tss": start + 1 if strand == "+" else end,
                "starts": "".join(f"{exon[0]}," for exon in exons),
                "ends": "".join(f"{exon[1]}," for exon in exons),
                "offsets": "".join(f"{exon[0] - start}," for exon in exons),
            }
            lines.append(row.format(gene, transcript, strand, start=start, end=end, **values))
    return write_table("genes", "\n".join(lines))


@pytest.mark.parametrize(
    ("header", "row", "by_exon"),
    [
        (
            "seqnames start end width strand tx_id gene_name type",  # Signac
            "chr1 {first} {end} 200 {2} {1} {0} exon",
            True,
        ),
        (
            "#hg38.knownGene.name hg38.knownGene.chrom hg38.knownGene.strand "
            "hg38.knownGene.txStart hg38.knownGene.txEnd hg38.kgXref.geneSymbol",
            "{1} chr1 {2} {start} {end} {0}",
            False,
        ),
        (
            "Gene~name Chromosome/scaffold~name Transcription~start~site~(TSS) Strand",
            "{0} 1 {tss} {2}1",
            False,
        ),
        (
            "Chromosome/scaffold~name Gene~start~(bp) Gene~end~(bp) Strand Gene~name",
            "1 {first} {end} {2}1.0 {0}",
            False,
        ),
        ("", "chr1 {start} {end} {1} 0 {2} {0}", False),
        ("seq from to direction label", "chr1 {start} {end} {2} {0}", False),
    ],
)
def test_read_genes_collapses_transcripts(header, row, by_exon):
    assert get_start_sites(read_genes(write_transcripts(header, row, by_exon))) == START_SITES


def test_read_genes_collapses_exons_without_transcripts():
    path = write_transcripts("GeneID Chr Start End Strand", "{0} chr1 {first} {end} {2}", True)
    assert get_start_sites(read_genes(path)) == [("GA", 1000), ("GB", 70199)]


@pytest.mark.parametrize(
    "row",
    [
        "{1} chr1 {2} {start} {end} {start} {start} 2 {starts} {ends} P12345 uc001aaa.1",
        "chr1 {start} {end} {1} 0 {2} {start} {end} 0,0,0 2 200,200, {offsets}",
    ],
    ids=["knownGene", "BED12"],
)
def test_read_genes_groups_transcripts_by_shared_exons(row, caplog):
    genes = read_genes(write_transcripts("", row))
    assert genes.symbol.tolist() == ["ENST01", "ENST03"]
    assert genes.site.tolist() == [site for _, site in START_SITES]
    assert "genes_from_transcripts" in get_log_codes(caplog)


def write_windows(chroms, sites, strands, upstream, downstream, row="{0} {1} {2} G{4} 0 {3}"):
    lines = []
    for index, (chrom, site, strand) in enumerate(zip(chroms, sites, strands)):
        left, right = (upstream, downstream) if strand > 0 else (downstream, upstream)
        bounds = (site - left, site + right + 1)
        lines.append(row.format(chrom, *bounds, "+" if strand > 0 else "-", index, bounds[0] + 1))
    return write_table("promoters", "\n".join(lines))


@pytest.mark.parametrize("row", ["{0} {1} {2} G{4} 0 {3}", "{0} {1} {2} G{4}"])
@pytest.mark.parametrize(("upstream", "downstream"), [(250, 249), (2000, 200), (3000, 3000)])
def test_read_genes_locates_start_sites_by_builtin_genes(upstream, downstream, row):
    builtin = read_builtin_genes("mm10")
    rows = np.arange(100, 4000, 100)
    sites = builtin.site[rows]
    path = write_windows(
        builtin.body.chrom[rows], sites, builtin.strand[rows], upstream, downstream, row
    )
    assert read_genes(path, locate_sites=locate_start_sites).site.tolist() == sites.tolist()
    windows = read_promoters(path, 0).intervals
    assert set(windows.end - windows.start) == {upstream + downstream + 1}


def test_assign_builtin_symbols_uses_builtin_start_sites():
    builtin = read_builtin_genes("hg19")
    rows = [500, 2500, 4500]
    columns = (builtin.body.chrom[rows], builtin.site[rows], builtin.strand[rows])
    path = write_windows(*columns, 0, 30_000, "{0} {1} {2} NM_{4} 0 {3}")
    genes = assign_builtin_symbols(read_genes(path), "genes")
    assert genes.symbol.tolist() == builtin.symbol[rows].tolist()


SITES = np.arange(1, 41) * 20_000
STRANDS = np.tile([1, -1], 20)


@pytest.mark.parametrize(("upstream", "downstream"), [(2000, 0), (2000, 200), (0, 2000)])
def test_read_genes_locates_start_sites_by_peaks(upstream, downstream):
    row = '{0} x gene {5} {2} . {3} . gene_id~"G{4}";'
    path = write_windows(["2L"] * 40, SITES, STRANDS, upstream, downstream, row)
    summits = SITES - 50 * STRANDS
    intervals = Intervals.from_columns(np.full(40, "2L"), summits - 200, summits + 200)
    locate_sites = partial(locate_start_sites, peaks=Peaks(intervals, np.ones(40), summits))
    assert read_genes(path, locate_sites=locate_sites).site.tolist() == SITES.tolist()


def test_read_genes_needs_offset_without_evidence(caplog):
    path = write_windows(["2L"] * 40, SITES, STRANDS, 700, 300)
    read_genes(path, locate_sites=locate_start_sites)
    assert "start_sites_unlocated" in get_log_codes(caplog)
    override = parse_gene_format("upstream=700", "genes_format")
    assert read_genes(path, override, locate_start_sites).site.tolist() == SITES.tolist()


def test_read_promoters_reads_short_genes_of_small_genome():
    widths = np.random.default_rng(0).integers(300, 4000, 1000)
    rows = [f"I {5000 * row} {5000 * row + width} G{row} 0 +" for row, width in enumerate(widths)]
    path = write_table("genes", "\n".join(rows))
    promoters = read_promoters(path, 0).intervals
    assert set(promoters.end - promoters.start) == {1}
    promoters = read_promoters(path, 0, parse_gene_format("promoters", "format")).intervals
    assert (promoters.end - promoters.start).tolist() == widths.tolist()
