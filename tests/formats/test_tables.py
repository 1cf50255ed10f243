"""The table parser. All readers share it, so each file variant is tested with each reader."""

import bz2
import gzip
import io
import lzma

import numpy as np
import pyarrow as pa
import pysam
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epitool.formats import pair_tables
from epitool.formats.files import translate_io_errors
from epitool.formats.genes import read_promoters
from epitool.formats.loops import read_loops
from epitool.formats.peaks import read_elements, read_peaks, read_sites
from epitool.formats.spreadsheet import escape_cell, unescape_cell
from epitool.formats.tables import known_schemas
from epitool.formats.tables import reader as table_reader
from epitool.formats.tables.detection import split_line
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import TableSchema
from epitool.formats.tables.writer import format_tables
from epitool.formats.tracks import read_manifest
from epitool.settings import MAX_LINE_LENGTH
from tests.formats.writing import build_workbook
from tests.support import expect_error


def to_builtins(value):
    if hasattr(value, "contigs"):
        return list(zip(value.chrom, value.start, value.end))
    if hasattr(value, "__dict__"):
        return to_builtins(list(vars(value).values()))
    return (
        [to_builtins(item) for item in value]
        if isinstance(value, list | tuple | np.ndarray)
        else value
    )


def read_pairs(path):
    table = pair_tables.bind_label_column(read_table(path, known_schemas.PAIRS), None)
    return [*pair_tables.parse_anchors(table), table.parse_labels("label")]


PAIRS = [
    [*pair_tables.COORDINATE_FIELDS, "label"],
    *([f"chr{n}", "100000", "100200", f"chr{n}", "250000", "251000", str(n % 2)] for n in (1, 2)),
]
PEAKS = [
    ["chr1", "100000", "100200", "x", "0", "+", "2.5", "-1", "-1", "50"],
    ["chr2", "5", "9", "y", "7", "-", "4", "-1", "-1", "-1"],
]
READERS = {
    "pairs": (read_pairs, PAIRS),
    "bedpe": (read_pairs, PAIRS[1:]),
    "loops": (read_loops, PAIRS[1:]),
    "peaks": (read_peaks, PEAKS),
    "elements": (read_elements, PEAKS),
    "promoters": (lambda path: read_promoters(path, 0), PEAKS),
    "sites": (read_sites, PEAKS),
    "manifest": (
        lambda path: list(read_manifest(path).files.items()),
        [["name", "filename"], ["CTCF", "input"]],
    ),
}


def format_rows(rows, delimiter="\t", cell="{}"):
    return "".join(delimiter.join(map(cell.format, row)) + "\n" for row in rows)


VARIANTS = {
    "commas": lambda rows: format_rows(rows, ","),
    "semicolons": lambda rows: format_rows(rows, ";").replace("2.5", "2,5"),
    "spaces": lambda rows: format_rows(rows, "  "),
    "crlf": lambda rows: format_rows(rows).replace("\n", "\r\n"),
    "cr": lambda rows: format_rows(rows).replace("\n", "\r"),
    "bom": lambda rows: "\ufeff" + format_rows(rows),
    "no last newline": lambda rows: format_rows(rows).rstrip(),
    "comments": lambda rows: (
        'track name="x"\nbrowser position chr1:1-2\n# a, b\n'
        + format_rows(rows[:1])
        + "#c\n"
        + format_rows(rows[1:])
    ),
    "blank rows": lambda rows: "\n,,\n" + format_rows(rows, ",").replace("\n", "\n\n,,,\n \n"),
    "title": lambda rows: "Table S1: all of it,,,\n" + format_rows(rows, ","),
    "padded": lambda rows: format_rows(rows, ",", " {} "),
    "quoted": lambda rows: format_rows(rows, ",", '"{}"'),
    "trailing delimiter": lambda rows: (
        format_rows(rows[:1]) + format_rows(rows[1:]).replace("\n", "\t\n")
    ),
    "empty column": lambda rows: format_rows(rows, ",").replace("\n", ",,\n"),
    "scientific": lambda rows: format_rows(rows).replace("100000", "1e+05"),
    "decimals": lambda rows: format_rows(rows).replace("100000", "100000.0"),
    "thousands": lambda rows: format_rows(rows).replace("100000", "100,000"),
    "utf-16": lambda rows: (
        ("# Zürich\n" + format_rows(rows)).replace("\n", "\r\n").encode("utf-16")
    ),
    "windows-1252": lambda rows: ("# Zürich\n" + format_rows(rows)).encode("cp1252"),
    "workbook": lambda rows: build_workbook({"Read me": [["Table S1"]], "Data": rows}),
    "gzip": lambda rows: gzip.compress(format_rows(rows).encode()),
    "bgzip": lambda rows: (
        b"".join(gzip.compress(format_rows([row]).encode()) for row in rows) + gzip.compress(b"")
    ),
}


def write_input(tmp_path, content):
    path = tmp_path / "input"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("reader", READERS)
def test_reader_parses_variant_like_clean_file(tmp_path, reader, variant):
    read, rows = READERS[reader]
    clean = to_builtins(read(write_input(tmp_path, format_rows(rows))))
    assert to_builtins(read(write_input(tmp_path, VARIANTS[variant](rows)))) == clean


@pytest.mark.parametrize(
    ("content", "code", "value"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "wrong_file_type",
            "Git LFS",
        ),
        (b"<!DOCTYPE html>\n<html>404</html>", "wrong_file_type", "HTML"),
        (gzip.compress(format_rows(PAIRS * 50).encode(), mtime=0)[:-20], "corrupt_file", "input"),
        (lzma.compress(b"x" * 99)[:30] + b"?" * 40, "corrupt_file", "input"),
        (bz2.compress(b"x" * 99)[:20] + b"?" * 40, "corrupt_file", "input"),
        (gzip.compress(b"x")[:10] + b"\xff" * 40, "corrupt_file", "input"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 40, "corrupt_file", "input"),
        (b"PAR1\x15" + b"\0" * 40, "corrupt_file", "Parquet"),
        (b"\x81\x8d\xff" * 9, "invalid_encoding", "UTF-8"),
        (b"PK\x03\x04\xff\xfe", "invalid_workbook", "Excel"),
        (b"\xeb\xf2\x89\x87\x04", "wrong_file_type", "bigBedToBed"),
        (b"", "empty_input", "input"),
        (b"x" * (MAX_LINE_LENGTH + 1), "limit_exceeded", "line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("reader", READERS)
def test_reader_rejects_non_table(tmp_path, reader, content, code, value):
    with expect_error(code, value):
        READERS[reader][0](write_input(tmp_path, content))


def test_read_table_ignores_header_order_and_case(tmp_path):
    clean = to_builtins(read_pairs(write_input(tmp_path, format_rows(PAIRS))))
    shuffled = [[name.replace("_", " ").title() for name in PAIRS[0]], *PAIRS[1:]]
    assert (
        to_builtins(read_pairs(write_input(tmp_path, format_rows([row[::-1] for row in shuffled]))))
        == clean
    )


@pytest.mark.parametrize(("cell", "value"), [("1 ", 1), ("1.0", 1), ("TRUE", 1), ("false", 0)])
def test_parse_labels_accepts_numbers_and_booleans(tmp_path, cell, value):
    assert read_pairs(write_input(tmp_path, format_rows([PAIRS[0], [*PAIRS[1][:6], cell]])))[
        2
    ].tolist() == [value]


@pytest.mark.parametrize(
    ("column", "value", "code", "problem"),
    [
        (6, "2", "invalid_cell", "label is '2'"),
        (6, "", "invalid_cell", "label is ''"),
        (1, "12x", "invalid_cell", "integer"),
        (1, "-5", "invalid_cell", "enhancer_start is '-5'"),
        (2, "7", "invalid_cell", "enhancer_end is '7'"),
        (2, "99999999999", "invalid_cell", "4,294,967,295"),
        (2, "1.23E+08", "rounded_number", "1.23E+08"),
        (1, "100.000", "ambiguous_number", "100.000"),
        (0, "", "invalid_cell", "enhancer_chrom"),
        (0, "chr1\0", "invalid_cell", "enhancer_chrom"),
    ],
)
@pytest.mark.parametrize("block_chars", [130, 10_000])
def test_invalid_cell_error_gives_physical_line(
    tmp_path, monkeypatch, block_chars, column, value, code, problem
):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARS", block_chars)
    invalid_row = [value if index == column else cell for index, cell in enumerate(PAIRS[1])]
    with expect_error(code, "line 8", problem):
        read_pairs(
            write_input(
                tmp_path,
                "# note\n" + format_rows(PAIRS) + "\n#\n" + format_rows([PAIRS[1], invalid_row]),
            )
        )


def test_read_table_names_missing_or_duplicate_column(tmp_path):
    with expect_error("missing_column", "promoter_end"):
        read_pairs(write_input(tmp_path, format_rows([row[:5] + row[6:] for row in PAIRS])))
    with expect_error("duplicate_column", "'label'"):
        read_pairs(write_input(tmp_path, format_rows([row + row[6:] for row in PAIRS])))


def test_read_table_enforces_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table_reader, "MAX_ROWS", 1)
    with expect_error("limit_exceeded", "1 rows"):
        read_pairs(write_input(tmp_path, format_rows(PAIRS)))


def test_bind_label_column_ignores_constant_zero_score(tmp_path):
    assert read_pairs(write_input(tmp_path, format_rows([[*row, "0"] for row in PAIRS[1:]])))[
        2
    ].tolist() == [1, 0]


def test_read_loops_locates_juicer_columns_by_name(tmp_path):
    content = "chr1\tx1\tx2\tchr2\ty1\ty2\tcolor\n10\t100\t200\t10\t900\t900\t0,255,255\n"
    assert to_builtins(read_loops(write_input(tmp_path, content))) == [
        [("10", 100, 200)],
        [("10", 900, 901)],
    ]


@pytest.mark.parametrize("attributes", ['gene_id "G{0}"; gene_name "N{0}";', "ID=G{0};Name=N{0}"])
def test_read_promoters_converts_one_based_starts_once(tmp_path, attributes):
    rows = [
        ["chr1", "x", feature, "101", "500", ".", strand, ".", attributes.format(strand)]
        for strand in "+-"
        for feature in ("gene", "exon")
    ]
    genes = read_promoters(write_input(tmp_path, "##gff-version 3\n" + format_rows(rows)), 0)
    assert to_builtins(genes) == [
        [("chr1", 100, 101), ("chr1", 499, 500)],
        ["N+", "N-"],
        ["G+", "G-"],
    ]


@pytest.mark.parametrize(
    ("cells", "signal"),
    [
        ("", 1),
        ("2.5", 2.5),
        ("name", 1),
        ("name 7", 7),
        ("name 7 +", 7),
        (". 7 . 3 -1 -1", 3),
        (". 7 . -1 -1 -1 2", 1),
        ("n 7 + 10 20 0", 7),
    ],
)
def test_read_peaks_selects_signal_column(tmp_path, cells, signal):
    assert read_peaks(
        write_input(tmp_path, format_rows([["chr1", "10", "20", *cells.split()]]))
    ).signal.tolist() == [signal]


@pytest.mark.parametrize(
    ("value", "code"),
    [*((value, "invalid_cell") for value in ("nan", "inf", "high")), ("1,234", "ambiguous_number")],
)
def test_read_peaks_rejects_invalid_signal(tmp_path, value, code):
    with expect_error(code, "line 2", value):
        read_peaks(write_input(tmp_path, f"chr1\t1\t2\tx\t3\nchr1\t1\t2\ty\t{value}\n"))


def test_escape_cell_escapes_only_formulas():
    for cell in ("=1+1", "@x", "+cmd", "-2+3"):
        assert escape_cell(cell) == "'" + cell
        assert unescape_cell(escape_cell(cell)) == cell
    assert [escape_cell(cell) for cell in ("-", "+", "-1.5e-3", "a\tb")] == [
        "-",
        "+",
        "-1.5e-3",
        '"a\tb"',
    ]


@given(st.lists(st.text(' =@+-"\t\ra1é', max_size=3), min_size=1, max_size=4), st.integers(0, 3))
def test_format_tables_escapes_every_cell(texts, offset):
    printed = b"".join(format_tables([pa.table({"x": texts}).slice(offset)], header=False)).decode()
    assert printed == "".join(escape_cell(cell) + "\n" for cell in texts[offset:])


def test_read_table_counts_lines_before_parsing_long_file(tmp_path, monkeypatch):
    for name, value in (("MAX_ROWS", 5000), ("_BLOCK_CHARS", 200), ("_MAX_PREAMBLE_LINES", 5)):
        monkeypatch.setattr(table_reader, name, value)
    unparsable = format_rows([PAIRS[1] * 2])
    with expect_error("limit_exceeded", "5,000 rows"):
        read_pairs(
            write_input(tmp_path, format_rows(PAIRS[:1] + PAIRS[1:] * 50) + unparsable * 5000)
        )


def compress_bgzf(tmp_path, content):
    with pysam.BGZFile(str(tmp_path / "packed"), "wb") as file:
        file.write(content.encode())
    return (tmp_path / "packed").read_bytes()


@pytest.mark.parametrize("is_piped", [False, True])
def test_read_table_requires_bgzip_eof_block(tmp_path, monkeypatch, is_piped):
    def read(content):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        return read_pairs("-" if is_piped else write_input(tmp_path, content))

    compressed = compress_bgzf(tmp_path, format_rows(PAIRS))
    assert read(compressed)[2].tolist() == [1, 0]
    with expect_error("corrupt_file", "bgzip"):
        read(compressed[:-28])


@pytest.mark.parametrize("ending", ["", "\t", "\n"])
@pytest.mark.parametrize("reader", ["pairs", "bedpe", "peaks", "promoters", "sites"])
def test_reader_rejects_truncated_last_row(tmp_path, reader, ending):
    read, rows = READERS[reader]
    content = format_rows(rows) + "\t".join(rows[-1][:-1]) + ending
    with expect_error("truncated_row", f"line {len(rows) + 1}:"):
        read(write_input(tmp_path, content))


def test_read_table_accepts_consistently_short_rows(tmp_path):
    content = format_rows([[*PAIRS[0], "notes"], *PAIRS[1:]])
    assert read_pairs(write_input(tmp_path, content))[2].tolist() == [1, 0]


@pytest.mark.parametrize("block_chars", [200, 10_000])
def test_read_table_keeps_row_that_starts_like_comment(tmp_path, monkeypatch, block_chars):
    monkeypatch.setattr(table_reader, "_BLOCK_CHARS", block_chars)
    header = ["enhancer_name", *PAIRS[0]]
    names = ["#1", "track 2", "browser"]
    rows = [header, *([name, *PAIRS[1]] for name in names), ["# the end"], header]
    table = pair_tables.read_pair_table(write_input(tmp_path, format_rows(rows)))
    assert table.parse_strings("enhancer_name").tolist() == names


def test_read_table_skips_commented_row(tmp_path):
    assert (
        len(
            read_pairs(
                write_input(tmp_path, format_rows(PAIRS[:2]) + "#" + format_rows(PAIRS[2:]))
            )[2]
        )
        == 1
    )


def test_read_peaks_parses_summit_with_thousands_separator(tmp_path):
    content = "chr\tstart\tend\tsummit\nchr1\t100,000\t101,000\t100,100\n"
    assert read_peaks(write_input(tmp_path, content)).summit.tolist() == [100100]
    with expect_error("ambiguous_number", "100.100"):
        read_peaks(write_input(tmp_path, content.replace("100,100", "100.100")))


def test_read_peaks_rejects_totals_row(tmp_path):
    with expect_error("invalid_cell", "line 2: chrom is 'Total'"):
        read_peaks(write_input(tmp_path, "chr1\t1\t2\nTotal\t1\t2\n"))


def test_read_table_detects_compression_by_content(tmp_path):
    (tmp_path / "pairs.tsv.gz").write_text(format_rows(PAIRS))
    assert read_pairs(tmp_path / "pairs.tsv.gz")[2].tolist() == [1, 0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_elements_decodes_each_encoding(tmp_path, encoding):
    content = "chr1\t1\t2\tZürich µ\n".encode(encoding)
    assert read_elements(write_input(tmp_path, content)).name.tolist() == ["Zürich µ"]


def test_read_table_rejects_workbook_with_two_tables(tmp_path):
    with expect_error("ambiguous_sheet", "K562, HeLa"):
        read_pairs(write_input(tmp_path, build_workbook({"K562": PAIRS, "HeLa": PAIRS})))


def test_read_manifest_accepts_hand_edited_rows(tmp_path):
    content = "name,filename,signal\nA,input,4\n#B,input,4\ntrack 1,input,5\nC,input"
    assert list(read_manifest(write_input(tmp_path, content)).files) == ["A", "track 1", "C"]


@pytest.mark.parametrize("name", ["β-cell", "TNF-α", "增强子", "Ж", "a–b"])  # noqa: RUF001
def test_read_elements_decodes_valid_utf8_as_utf8(tmp_path, name):
    content = f"chr1\t1\t2\t{name}\n"
    assert read_elements(write_input(tmp_path, content)).name.tolist() == [name]


def test_read_elements_decodes_windows_1252_after_long_ascii_prefix(tmp_path):
    content = ("#" * 99_999 + "\n") * 50 + "chr1\t1\t2\tZürich\n"
    assert read_elements(write_input(tmp_path, content.encode("cp1252"))).name[0] == "Zürich"


def test_translate_io_errors_passes_unrelated_library_errors():
    with pytest.raises(pa.ArrowTypeError), translate_io_errors("input"):
        raise pa.ArrowTypeError("a bug")


@given(
    st.sampled_from("\t;, "),
    st.lists(
        st.lists(st.sampled_from(["a", "", " b ", '"c d"', ' "e,;\t""f"', 'g"h']), max_size=4),
        min_size=1,
        max_size=5,
    ),
)
def test_read_table_splits_ragged_rows_like_csv_module(tmp_path_factory, delimiter, tails):
    rows = [list("pqrstu"), *(["1", "2", *tail] for tail in [[], *tails])]
    lines = [delimiter.join(row) for row in rows]
    path = write_input(tmp_path_factory.getbasetemp(), "\n".join(lines) + "\n")
    table = read_table(path, TableSchema("a table", list("pqrstu"), is_hand_edited=True))
    expected = [(split_line(line, delimiter) + [""] * 6)[:6] for line in lines[1:]]
    assert [list(row) for row in zip(*map(table.parse_strings, "pqrstu"))] == expected


def test_read_table_rejects_row_longer_than_header(tmp_path):
    with expect_error("too_many_cells", "line 3", "8 cells"):
        read_pairs(write_input(tmp_path, format_rows([*PAIRS[:2], [*PAIRS[2], "x"]])))


def test_read_table_ends_unclosed_quote_at_its_cell(tmp_path):
    content = 'chr1\t1\t2\t"a\t5\nchr1\t3\t4\tb\t6\n'
    peaks = read_peaks(write_input(tmp_path, "chr1\t0\t1\tc\t4\n" * 2 + content))
    assert (peaks.name.tolist(), peaks.signal.tolist()) == (list("ccab"), [4, 4, 5, 6])
