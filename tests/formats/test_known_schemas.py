"""Every known schema parses to the same values, and unknown schemas are rejected."""

import re

import numpy as np
import pytest

from epitool.formats.genes import read_genes, read_promoters
from epitool.formats.loops import LoopFilter, read_loops
from epitool.formats.peaks import is_ctcf_name, read_peaks, read_sites
from epitool.formats.tables import known_schemas
from epitool.genome.assemblies import normalize_contig_name
from tests.formats import schema_examples
from tests.formats.writing import write_table
from tests.support import ROOT, expect_error, get_log_codes, get_log_message


def write_example(header, row, rows):
    return write_table("input", "\n".join([header, *(row.format(*values) for values in rows)]))


def get_summaries(caplog):
    """Get the messages without the coordinate columns that follow a general schema's name."""
    return [re.sub(r" \(.*; [01]-based\)", "", message) for message in caplog.messages]


def to_tuples(intervals):
    return list(zip(map(normalize_contig_name, intervals.chrom), intervals.start, intervals.end))


@pytest.mark.parametrize("tool", schema_examples.PEAKS)
def test_read_peaks_parses_each_schema(tool, caplog):
    description, header, row, provided_fields = schema_examples.PEAKS[tool]
    peaks = read_peaks(write_example(header, row, schema_examples.PEAK_ROWS))
    assert to_tuples(peaks.intervals) == [("1", 100000, 101000), ("1", 300000, 301000)]
    assert peaks.has_signal == ("signal" in provided_fields)
    assert peaks.signal.tolist() == ([24, 3] if "signal" in provided_fields else [1, 1])
    assert peaks.summit.tolist() == (
        [100100, 300900] if "summit" in provided_fields else [100500, 300500]
    )
    assert len(get_summaries(caplog)) == 1
    assert get_summaries(caplog)[0].startswith(f"input: read as {description}; used 2 peaks")


@pytest.mark.parametrize("tool", schema_examples.GENES)
def test_read_genes_parses_each_schema(tool, caplog):
    description, header, row, has_ids = schema_examples.GENES[tool]
    path = write_example(header, row, schema_examples.GENE_ROWS)
    genes = read_genes(path)
    assert get_summaries(caplog) == [
        f"input: read as {description}; used 2 genes with 2 start sites."
    ]
    assert to_tuples(genes.body) == [("1", 300000, 310000), ("1", 400000, 420000)]
    assert (genes.symbol.tolist(), genes.strand.tolist()) == (["GA", "GB"], [1, -1])
    assert (genes.gene_id.tolist() == ["ENSG01", "ENSG02"]) == has_ids
    promoters = read_promoters(path, 0)
    assert to_tuples(promoters.intervals) == [("1", 300000, 300001), ("1", 419999, 420000)]
    assert to_tuples(genes.start_sites) == to_tuples(promoters.intervals)


@pytest.mark.parametrize("tool", schema_examples.SITES)
def test_read_sites_parses_each_schema(tool, caplog):
    description, header, row = schema_examples.SITES[tool]
    sites = read_sites(write_example(header, row, schema_examples.SITE_ROWS))
    assert to_tuples(sites.intervals) == [("1", 1000, 1019), ("1", 3000, 3019)]
    assert (sites.strand.tolist(), sites.score.tolist()) == ([1, -1], [20, 15])
    assert get_summaries(caplog) == [
        f"input: read as {description}; used 2 sites; left out 1 of other factors."
    ]


@pytest.mark.parametrize("tool", schema_examples.LOOPS)
def test_read_loops_parses_each_schema(tool, caplog):
    description, header, row, is_filtered = schema_examples.LOOPS[tool]
    enhancers, promoters = read_loops(write_example(header, row, schema_examples.LOOP_ROWS))
    loops = schema_examples.LOOP_ROWS[:1] if is_filtered else schema_examples.LOOP_ROWS
    assert to_tuples(enhancers) == [("1", *loop[:2]) for loop in loops]
    assert to_tuples(promoters) == [("1", *loop[2:4]) for loop in loops]
    assert get_summaries(caplog)[0].startswith(
        f"input: read as {description}; used {len(loops)} loop"
    )
    assert ("rows_dropped" in get_log_codes(caplog)) == is_filtered


@pytest.mark.parametrize(
    ("family", "examples"),
    [
        (known_schemas.PEAKS, schema_examples.PEAKS),
        (known_schemas.GENES, schema_examples.GENES),
        (known_schemas.SITES, schema_examples.SITES),
        (known_schemas.PAIRS, schema_examples.LOOPS),
    ],
    ids=["peaks", "genes", "sites", "loops"],
)
def test_known_schemas_have_examples_and_documentation(family, examples):
    names = {schema.description for schema in family.schemas}
    assert names == {description for description, *_ in examples.values()}
    manual = (ROOT / "docs/inputs.md").read_text().lower()
    assert [name for name in names if f"| {name.lower()} |" not in manual] == []


def test_read_peaks_rejects_unknown_header_above_other_numbers():
    with expect_error("unknown_schema", "line 1", "chrom, start and end"):
        read_peaks(write_table("input", "scaffold reads mapped\nchr1 9 5"))


@pytest.mark.parametrize(
    ("text", "choices", "column"),
    [
        ("chr1 100000 101000 240 900 1000 0.9 600000", "5, 6, 7, 8", "5"),
        ("chr start end liver lung\nchr1 100000 101000 900 7", "liver, lung", "Liver"),
    ],
)
def test_read_peaks_requires_name_of_unknown_signal_column(text, choices, column):
    path = write_table("input", text)
    with expect_error("ambiguous_column", f"columns {choices}.", "'signal'"):
        read_peaks(path)
    assert read_peaks(path, column).signal.tolist() == [900]
    assert not read_peaks(path, "none").has_signal


def test_read_genes_keeps_start_site_of_each_transcript(caplog):
    genes = read_genes(
        write_table(
            "input",
            """
            1 x transcript 101 700 . - . gene_id~"A";~transcript_id~"2";
            1 x gene 101 900 . - . gene_id~"A";~gene_name~"GA";~gene_type~"protein_coding";
            1 x transcript 101 900 . - . gene_id~"A";~transcript_id~"1";
            1 x transcript 301 700 . - . gene_id~"A";~transcript_id~"3";
            1 x exon 301 400 . - . gene_id~"A";~transcript_id~"3";
            Y x gene 101 900 . - . gene_id~"A";~gene_name~"GA";~gene_type~"lncRNA";
            1 x exon 5001 5100 . + . gene_id~"GFP";~transcript_id~"4";
            1 x transcript 7001 7100 . . . gene_id~"MSTRG.1";~transcript_id~"5";
            """,
        )
    )
    sites = list(zip(genes.symbol[genes.site_gene], genes.start_sites.chrom, genes.site))
    assert sites == [("GA", "1", 899), ("GA", "1", 699), ("GA", "Y", 899), ("GFP", "1", 5000)]
    assert genes.coding.tolist() == [True, False, False]
    assert "1 without a strand" in get_log_message(caplog, "rows_dropped")


def test_read_genes_separates_distant_copies_of_symbol():
    rows = "1 100 900 U6 0 +\n1 300 900 U6 0 +\n1 9000000 9000900 U6 0 +"
    assert read_genes(write_table("input", rows)).site_gene.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "row", ["1 1000 90000 GA", "1 1000 1500 peak_1 9 . 2.5 3 3 70"], ids=["bodies", "peaks"]
)
def test_read_genes_requires_strands(row):
    with expect_error("missing_strand"):
        read_genes(write_table("input", row))


def test_read_genes_warns_about_symbols_converted_to_dates(caplog):
    read_genes(write_table("input", "1 100 900 2-Sep 0 +"))
    assert "2-Sep" in get_log_message(caplog, "gene_name_is_date")


@pytest.mark.parametrize(("count", "width"), [(2, 500), (30, 10_000)])
def test_read_promoters_keeps_stranded_promoters_unchanged(count, width):
    starts = np.arange(count) * 50_000
    path = write_table(
        "input", "\n".join(f"1 {start} {start + width} G{start} 0 -" for start in starts)
    )
    assert to_tuples(read_promoters(path, 0).intervals) == [
        ("1", start, start + width) for start in starts
    ]


def test_read_sites_distinguishes_site_names_from_other_factors():
    assert (
        len(read_sites(write_table("input", "1 5 24 site_1 9 +\n1 55 74 site_2 9 -")).strand) == 2
    )
    with expect_error("no_ctcf_sites", "GATA2, MYC"):
        read_sites(write_table("input", "1 5 24 GATA2 9 +\n1 55 74 MYC 9 -"))


def test_is_ctcf_name_excludes_paralog():
    for name in ("CTCF_HUMAN.H11MO.0.A", "MA0139.2", "(Ctcf)_(Mus_musculus)", "CTCF(Zf)/Homer"):
        assert is_ctcf_name(name)
    assert not is_ctcf_name("CTCFL_HUMAN.H11MO.0.A")


@pytest.mark.parametrize(
    ("tool", "loop_filter", "count"),
    [
        ("FitHiChIP", LoopFilter(max_fdr=0.8), 2),
        ("FitHiChIP", LoopFilter(column="p"), 2),
        ("CHiCAGO", LoopFilter(min_score=2), 2),
        ("peak matrix", LoopFilter(min_score=2, column="Mon"), 2),
        ("BEDPE", LoopFilter(min_score=400_000, column="5"), 1),
    ],
)
def test_read_loops_applies_user_filter(tool, loop_filter, count):
    path = write_example(*schema_examples.LOOPS[tool][1:3], schema_examples.LOOP_ROWS)
    assert len(read_loops(path, loop_filter)[0]) == count


@pytest.mark.parametrize(
    ("header", "row", "code", "value"),
    [
        ("chr1 fragmentMid1 chr2 fragmentMid2", "1 10417 1 93310", "unknown_bin_size", "BEDPE"),
        ("chr1 s1 e1 chr2 s2 e2 fdr", "1 0 9 1 50 59 0.7", "no_usable_rows", "fdr above 0.05"),
        ("chr1 s1 e1 chr2 s2 e2 fdr", "1 0 9 1 50 59 12.5", "invalid_cell", "fdr is '12.5'"),
        (
            "baitChr baitStart baitEnd oeChr oeStart oeEnd dist Mon Neu",
            "1 1 9 1 51 59 50 7 2",
            "ambiguous_column",
            "Mon, Neu",
        ),
    ],
)
def test_read_loops_rejects_ambiguous_or_empty_table(header, row, code, value):
    with expect_error(code, value):
        read_loops(write_table("input", f"{header}\n{row}"))


def test_read_loops_rejects_unknown_column_order():
    with expect_error("unknown_schema", "loops"):
        read_loops(write_table("input", "chr1 1 9 GA chr1 51 59 . 12 7.5\n" * 2))


def test_read_genes_reads_gff3_with_trailing_fasta():
    rows = """
        1 x gene 101 900 . + . ID=gene:A;Name=GA
        1 x processed_transcript 201 800 . - . ID=gene:B;Name=GB;gene_id=B
        1 x transcript 201 800 . - . ID=transcript:1;Parent=gene:B
        ##FASTA
        >1
        ACGT
    """
    assert read_genes(write_table("input", rows)).symbol.tolist() == ["GA", "GB"]


def test_read_promoters_rejects_unstranded_gene_bodies():
    with expect_error("missing_strand", "89,000"):
        read_promoters(write_table("input", "1 1000 90000 GA"), 0)
