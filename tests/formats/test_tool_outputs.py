"""Outputs of SuSiEx, PolyFun, SCENIC+ and HOMER whose columns resemble another schema's."""

import pytest

from epitool.formats.fine_mapping import parse_fine_mapping
from epitool.formats.genes import read_genes
from epitool.formats.variants import read_variants
from tests.formats.writing import write_table
from tests.support import expect_error


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("CS_ID SNP BP CS_PIP\n1 rs1 5000000 0.9\n2 rs2 5000900 0.8", "missing_position"),
        ("CS_ID CS_LENGTH MAX_PIP_SNP BP\n1 5 rs1 5000000\n2 7 rs2 5000900", "unknown_schema"),
    ],
)
def test_susiex_set_columns_are_not_chromosomes(text, code):
    with expect_error(code):
        read_variants(write_table("susiex", text))


def test_numbered_chromosome_column_may_have_a_translated_name():
    variants = read_variants(write_table("variants", "Kromosom cs pos\n22 1 5000000\n22 2 5000900"))
    assert variants.intervals.get_chromosomes() == {"22"}


def test_polyfun_aggregated_label_zero_is_no_set():
    text = """CHR SNP BP PIP BETA_MEAN CREDIBLE_SET
        1 rs1 5000 0.99 0.1 chr1:1-3000001:1
        1 rs2 6000 0.95 0.1 chr1:1-3000001:0
        1 rs3 7000 0.99 0.1 chr1:1-3000001:10"""
    fine_mapping = parse_fine_mapping(read_variants(write_table("polyfun", text), keeps_rows=True))
    assert fine_mapping.set_indices.tolist() == [0, -1, 1]


def test_scenicplus_annotation_is_one_based_with_a_site_per_transcript():
    text = """Chromosome Start End Strand Gene Transcription_Start_Site Transcript_type
        chr1 1001 20000 + GA 1001 protein_coding
        chr1 1001 20000 + GA 4001 protein_coding
        chr1 50001 70000 - GB 70000 protein_coding"""
    assert read_genes(write_table("genes", text)).site.tolist() == [1000, 4000, 69999]


def test_homer_numeric_strands_are_refused():
    text = "PeakID chr start end strand\nGA chr1 1001 20000 0\nGB chr1 50001 70000 1"
    with expect_error("ambiguous_strand", "strand"):
        read_genes(write_table("genes", text))


def test_full_width_digits_name_the_same_chromosome():
    text = "chrom pos\nchr22 5000\nchr\uff12\uff12 6000"
    assert read_variants(write_table("variants", text)).intervals.get_chromosomes() == {"22"}
