"""In-memory tables and Parquet files give the same results and errors as text files."""

import gc
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from epitool.formats.genes import read_genes
from epitool.formats.pair_tables import read_pair_table
from epitool.formats.peaks import read_peaks
from epitool.formats.tables import source
from epitool.formats.tables.known_schemas import COORDINATE_FIELDS
from epitool.formats.tables.source import TableSource, to_table_path
from epitool.formats.tracks import SignalKind, detect_signal_kind, read_manifest, stream_bedgraph
from epitool.formats.variants import read_variants
from tests.formats import schema_examples
from tests.formats.writing import write_table
from tests.support import expect_error

COLUMNS = {
    "chrom": ["1", "X"],
    "start": [100, 200_000_000],
    "end": [600, 200_000_900],
    "name": ["β-cell", "b"],
    "signal": [2.5, None],
}
EXPECTED = [("1", 100, 600, "β-cell", 2.5), ("X", 200_000_000, 200_000_900, "b", 1)]


def build_frame(**columns):
    return pd.DataFrame(COLUMNS | columns)


def write_parquet(table):
    if isinstance(table, pl.DataFrame):
        table.write_parquet("peaks.parquet")
    else:
        pyarrow.parquet.write_table(pa.table(table), "peaks.parquet", row_group_size=1)
    return "peaks.parquet"


def read_peak_rows(table):
    peaks = read_peaks(to_table_path(table, "peaks"))
    intervals = peaks.intervals
    return list(zip(intervals.chrom, intervals.start, intervals.end, peaks.name, peaks.signal))


TABLES = {
    "pandas": build_frame,
    "pandas categorical": lambda: build_frame().astype({"chrom": "category", "end": "category"}),
    "pandas nullable": lambda: build_frame().convert_dtypes(),
    "pandas float coordinates": lambda: build_frame().astype({"start": float, "end": float}),
    "pandas mixed objects": lambda: build_frame(chrom=[1, "X"]),
    "pandas filtered index": lambda: pd.DataFrame(COLUMNS, index=pd.Index([7, 3])),
    "pandas named index": lambda: build_frame().set_index("chrom"),
    "pandas multi-index": lambda: build_frame().set_index(["chrom", "start"]),
    "pandas copied index": lambda: build_frame().set_index("chrom", drop=False),
    "pandas range index": lambda: (
        build_frame()
        .drop(columns="start")
        .set_axis(pd.RangeIndex(100, 200_000_001, 199_999_900, name="start"))
    ),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars categorical": lambda: pl.DataFrame(COLUMNS).cast({"chrom": pl.Categorical}),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow batch": lambda: pa.record_batch(COLUMNS),
    "arrow reader": lambda: pa.table(COLUMNS).to_reader(1),
}


@pytest.mark.parametrize("name", TABLES)
def test_read_peaks_accepts_in_memory_table(name):
    assert read_peak_rows(TABLES[name]()) == EXPECTED


@pytest.mark.parametrize("name", [name for name in TABLES if "mixed" not in name])
def test_read_peaks_accepts_parquet(name):
    assert read_peak_rows(write_parquet(TABLES[name]())) == EXPECTED


def test_read_peaks_accepts_parquet_on_standard_input(monkeypatch):
    content = Path(write_parquet(build_frame())).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_peak_rows("-") == EXPECTED


def test_compute_digest_depends_only_on_values():
    names = [name for name in TABLES if name != "pandas range index"]
    assert len({TableSource(TABLES[name]()).compute_digest() for name in names}) == 1
    changed = TableSource(build_frame(signal=[2.5, 1.0]))
    assert changed.compute_digest() != TableSource(build_frame()).compute_digest()


@pytest.mark.parametrize("tool", ["narrowPeak", "Genrich", "IDR"])
@pytest.mark.parametrize(
    "load",
    [
        lambda path: pd.read_csv(path, sep="\t", header=None),
        lambda path: pd.read_csv(path, sep="\t", header=None, index_col=3),
        lambda path: pl.read_csv(path, separator="\t", has_header=False),
    ],
    ids=["pandas", "pandas with index", "polars"],
)
def test_read_peaks_identifies_unnamed_columns_by_position(tool, load):
    row = schema_examples.PEAKS[tool][2]
    path = write_table(
        "input", "\n".join(row.format(*cells) for cells in schema_examples.PEAK_ROWS)
    )
    assert read_peak_rows(load(path)) == read_peak_rows(path)


def test_read_peaks_rejects_first_row_loaded_as_header():
    path = write_table("input", "chr1 10 20 a 5\nchr1 30 40 b 6")
    with expect_error("header_is_data", "<peaks>", "header=None"):
        read_peak_rows(pd.read_csv(path, sep="\t"))


@pytest.mark.parametrize("convert", [pa.table, write_parquet])
@pytest.mark.parametrize(
    ("start", "code"),
    [
        ([100, None], "invalid_cell"),
        ([100, 2.5], "invalid_cell"),
        (np.array([100, 200_000_016], np.float32), "rounded_number"),
    ],
)
def test_read_peaks_reports_row_of_invalid_coordinate(convert, start, code):
    with expect_error(code, "row 2: start"):
        read_peak_rows(convert(build_frame(start=start)))


@pytest.mark.parametrize("convert", [pa.table, write_parquet])
def test_read_peaks_reads_every_batch(convert, monkeypatch):
    monkeypatch.setattr(source, "_BATCH_CELLS", 1)
    frame = pd.DataFrame({"chrom": "1", "end": np.arange(2500) + 9, "name": "a"})
    rows = read_peak_rows(convert(frame.rename_axis("start")))
    assert [row[1:3] for row in rows] == [(start, start + 9) for start in range(2500)]


def test_read_pair_table_keeps_special_characters_in_cells():
    names = ['"a" b', "c\td", "e\nf", "#g", "=1+1"]
    coordinates = dict(zip(COORDINATE_FIELDS, ["1", 1, 2, "1", 8, 9]))
    frame = pd.DataFrame({"enhancer_name": names, **coordinates, "label": True, "x": [[1, 2]] * 5})
    for table in (frame, pa.table(frame)):
        pairs = read_pair_table(to_table_path(table, "pairs"))
        assert pairs.parse_strings("enhancer_name").tolist() == [*names[:2], "e f", *names[3:]]
        assert pairs.parse_labels("label").tolist() == [1] * 5


def test_read_genes_accepts_null_categories():
    frame = build_frame(strand=pd.Categorical(["-", None]))
    for table in (frame, pa.table(frame)):
        assert read_genes(to_table_path(table, "genes")).site.tolist() == [599]


def test_read_variants_accepts_vcf_columns():
    frame = pd.DataFrame({"#CHROM": [1], "POS": [500], "ID": [None], "REF": "ACG", "ALT": "A"})
    variants = read_variants(to_table_path(frame, "variants"))
    assert (variants.name.tolist(), variants.intervals.end.tolist()) == (["1:500:ACG:A"], [502])


def test_stream_bedgraph_accepts_named_columns():
    frame = pd.DataFrame({"chrom": "1", "start": [0, 5, 9], "end": [5, 9, 20], "depth": [1, 4, 2]})
    for path in (to_table_path(frame, "tracks"), Path(write_parquet(frame))):
        assert detect_signal_kind(path) is SignalKind.BEDGRAPH
        [(_, values)] = stream_bedgraph(path)
        assert values.tolist() == [1, 4, 2]


@pytest.mark.parametrize(
    ("table", "code"),
    [
        (COLUMNS, "invalid_type"),
        (np.zeros((2, 3)), "invalid_type"),
        (build_frame()[["chrom", "start", "end", "end"]], "invalid_table"),
        (build_frame()[:0], "empty_input"),
        (pd.DataFrame(), "empty_input"),
        (build_frame().drop(columns="end"), "missing_column"),
    ],
)
def test_read_peaks_rejects_invalid_table(table, code):
    with expect_error(code, "peaks"):
        read_peak_rows(table)


def test_to_table_path_deletes_file_with_last_reference():
    path = to_table_path(build_frame(), "peaks")
    directory = path.parent
    assert directory.is_dir()
    del path
    gc.collect()
    assert not directory.exists()


@pytest.mark.parametrize(
    ("tracks", "code"),
    [
        ({}, "empty_input"),
        ({"": "input"}, "invalid_type"),
        ({"CTCF": []}, "invalid_type"),
        ({"CTCF": "absent"}, "file_not_found"),
        ({"CTCF": "input", "ctcf": ["input"]}, "duplicate_file"),
    ],
)
def test_read_manifest_rejects_invalid_mapping(tracks, code):
    write_table("input", "chr1 10 20")
    with expect_error(code, "tracks"):
        read_manifest(tracks)
