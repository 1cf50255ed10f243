"""Regions in one cell."""

import pytest

from epitool.formats.tables.regions import is_region, parse_regions
from tests.support import expect_error


@pytest.mark.parametrize(
    ("text", "chrom"),
    [
        ("chr1:1000-2000", "chr1"),
        ("chr1-1000-2000", "chr1"),
        ("chr1_1000_2000", "chr1"),
        ("chr1.1000.2000", "chr1"),
        ("chr1,1000,2000", "chr1"),
        ("1:1000:2000", "1"),
        (" chr1:1,000-2,000 ", "chr1"),
        ("chr1:1000..2000", "chr1"),
        ("chr1:1000\u20132000", "chr1"),
        ("chr1:1000-2000:+", "chr1"),
        ("chr1:1000-2000(-)", "chr1"),
        ("chr1:1000-2000,13.46", "chr1"),
        ("intergenic|chr1:1000-2000", "chr1"),
        ("chrUn_KI270302v1_1000_2000", "chrUn_KI270302v1"),
        ("GL000194.1-1000-2000", "GL000194.1"),
        ("scaffold_12_1000_2000", "scaffold_12"),
    ],
)
def test_parse_regions_accepts_separators(text, chrom):
    regions = parse_regions([text], "matrix")
    assert is_region(text)
    assert (regions.chrom[0], regions.start[0], regions.end[0]) == (chrom, 1000, 2000)


@pytest.mark.parametrize("text", ["2020-01-31", "peak_7_2", "peak_1_2", "chr1:100", "1,200,300"])
def test_is_region_rejects_other_text(text):
    assert not is_region(text)


def test_parse_regions_reports_invalid_row():
    with expect_error("invalid_cell", "matrix, row 2", "GATA1"):
        parse_regions(["chr1:100-200", "GATA1"], "matrix")
