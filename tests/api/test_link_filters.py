"""`regions`, `max_distance` and `promoters` select rows of `link`, and change no score."""

import pyarrow as pa
import pytest

import epitool
from tests import screens
from tests.sample.synthetic import write_rows
from tests.support import expect_error, get_log_codes, get_log_message, parse_tsv, run_command


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters")
    screens.write_sample(screens.simulate_sample(("chr9", "chr10")), directory)
    return directory / "DNase.bed", directory / "genes.bed"


@pytest.fixture(scope="module")
def everything(files):
    return list_links(*files, everything=True)


def list_links(*files, **options):
    return pa.concat_tables(epitool.link(*files, **options)).to_pylist()


def test_regions_select_and_name_elements(files, everything, caplog):
    regions = [
        ("chr9", 0, 900_000, "a"),
        ("chr9", 600_000, 1_200_000, "b"),
        ("chr5", 0, 500, "unmatched"),
    ]
    expected = []
    for row in everything:
        names = [
            name
            for chrom, start, end, name in regions
            if chrom == row["enhancer_chrom"]
            and start < row["enhancer_end"]
            and row["enhancer_start"] < end
        ]
        if names:
            expected.append(row | {"region": ",".join(names)})
    path = write_rows("regions.bed", *zip(*regions))
    assert list_links(*files, regions=path, everything=True) == expected
    assert {row["region"] for row in expected} == {"a", "a,b", "b"}
    assert "2 of 3" in get_log_message(caplog, "region_counts")


def test_regions_without_elements_give_warning(files, caplog):
    assert not list_links(*files, regions=write_rows("regions.bed", ["chr5"], 0, 500))
    assert "unmatched_regions" in get_log_codes(caplog)


def test_regions_of_other_assembly_are_rejected(files):
    path = write_rows("regions.hg19.bed", ["chr9"], 0, 500)
    with expect_error("assembly_mismatch", "`regions`"):
        list_links(*files, regions=path, assembly="hg38")


def test_max_distance_selects_pairs(files, everything):
    assert list_links(*files, everything=True, max_distance=50_000) == [
        row for row in everything if row["distance"] <= 50_000
    ]
    rows = list_links(*files, everything=True, max_distance=2_000_000)
    assert [row for row in rows if row["distance"] <= 1_000_000] == everything
    assert 1_990_000 < max(row["distance"] for row in rows) <= 2_000_000


@pytest.mark.parametrize("max_distance", [0, -5, 2_000_001])
def test_max_distance_out_of_range_is_rejected(files, max_distance):
    with expect_error("out_of_range", "`max_distance`"):
        list_links(*files, max_distance=max_distance)


def test_no_promoters_omits_promoter_elements(files, everything):
    arguments = ("--peaks", files[0], "--genes", files[1], "--all", "--no-promoters")
    rows = parse_tsv(run_command("link", *arguments).stdout)
    expected = [row for row in everything if row["element_class"] != "promoter"]
    assert len(expected) < len(everything)
    assert [(row["enhancer_name"], row["gene"], float(row["score"])) for row in rows] == [
        (row["enhancer_name"], row["gene"], row["score"]) for row in expected
    ]


def test_filter_omits_variants_in_excluded_elements(files, everything):
    by_class = {row["element_class"]: row for row in everything}
    rows = [
        (row["enhancer_chrom"], row["enhancer_start"] + 100, name) for name, row in by_class.items()
    ]
    variants = write_rows("variants.txt", *zip(*rows))
    links = list_links(*files, variants=variants, promoters=False)
    assert {row["variant"] for row in links} == {"genic", "intergenic"}
