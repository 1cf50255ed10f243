import numpy as np
import pytest

import epitool
from tests.support import expect_error, get_log_codes, to_columns, write_pairs

CHR1_ROWS = [
    ["chr1", start, start + 9, "chr1", start + 20_000, start + 20_009, start % 3 == 0]
    for start in range(0, 10**6, 50_000)
]


def export_folds(split, *cells):
    return to_columns(epitool.export_pairs(cells=cells, split=split))


@pytest.mark.parametrize("name", ["chromosome", "locus", "random"])
def test_split_extension_keeps_existing_folds(simulation_directory, name):
    epitool.convert(simulation_directory / "a.tsv")
    before = export_folds(name, "a")
    positives = np.bincount(before["fold"], before["label"])
    assert len(positives) == (10 if name == "random" else 5)
    assert positives.max() - positives.min() <= (1 if name == "random" else 0.6 * positives.mean())
    epitool.convert(simulation_directory / "b.tsv")
    epitool.convert(simulation_directory / "a.tsv", cells=["twin"], enhancer_length=500)
    assert np.array_equal(export_folds(name, "a")["fold"], before["fold"])
    assert np.array_equal(export_folds(name, "twin")["fold"], before["fold"])
    assert (export_folds(name, "b")["fold"] >= 0).mean() > 0.8
    if name == "chromosome":
        all_cells = export_folds(name)
        assert len(set(zip(all_cells["enhancer_chrom"], all_cells["fold"]))) == 10


def test_split_uses_chromosome_groups(store, caplog):
    rows = epitool.split("custom", groups="1,chr3;chr2", cells=["a"])
    assert [(row["fold"], row.get("chromosomes")) for row in rows][1:] == [
        (0, "chr1,chr3"),
        (1, "chr2"),
    ]
    assert "unassigned_pairs" in get_log_codes(caplog)


def test_split_with_fold_per_chromosome_is_cached(store, caplog):
    assert len(epitool.split("per-chromosome", folds="all", cells=["a"])) == 10
    epitool.split("per-chromosome", folds="all")
    assert "cache_hit" in get_log_codes(caplog)
    with expect_error("name_conflict", "per-chromosome", "`replace=True`"):
        epitool.split("per-chromosome", folds=3)


@pytest.mark.parametrize(
    ("name", "options", "code", "value"),
    [
        ("chromosome", {"by": "random"}, "invalid_name", "chromosome"),
        ("x", {"groups": "chr1;1"}, "duplicate_name", "chr1;1"),
        ("x", {"folds": 1}, "out_of_range", "`folds`"),
    ],
)
def test_split_rejects_invalid_options(store, name, options, code, value):
    with expect_error(code, value):
        epitool.split(name, **options)


def test_default_split_is_strictest_possible(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", chromosomes=["chr1", "chr2"], store="two")
    assert epitool.audit(store="two")[0]["split"] == "chromosome"
    epitool.convert(write_pairs("one.tsv", CHR1_ROWS))
    assert epitool.audit()[0]["split"] == "locus"


def test_pair_spanning_folds_is_unused():
    epitool.convert(
        write_pairs(
            "x.tsv",
            [*CHR1_ROWS, ["chr2", 1, 2, "chr2", 9, 10, 1], ["chr1", 1, 2, "chr2", 9, 10, 1]],
        )
    )
    assert export_folds("chromosome", "x")["fold"][-3:].tolist() == [0, 1, -1]


def test_split_reads_fold_column():
    rows = [
        ["chr1", start, start + 9, "chr1", start + 900, start + 909, start % 2, "ba"[start < 30]]
        for start in range(0, 63, 7)
    ]
    epitool.convert(write_pairs("x.tsv", rows, ["label", "partition"]))
    epitool.split(
        "column",
        table=write_pairs("f.tsv", rows[:0:-1], ["label", "partition"]),
        fold_column="partition",
    )
    assert export_folds("column")["fold"].tolist() == [-1, 0, 0, 0, 0, 1, 1, 1, 1]
