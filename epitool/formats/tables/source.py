"""Table arguments: text files, workbooks, Parquet files and in-memory tables.

Every source is presented as delimited text, so one parser applies the same checks to all of them.
"""

import csv
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Protocol, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import UserError, locate_write_errors, require
from epitool.formats.files import (
    FilePath,
    SpooledFile,
    TextFile,
    build_corruption_error,
    get_display_name,
    read_lines,
    translate_io_errors,
)
from epitool.formats.spreadsheet import quote_cell
from epitool.runtime.digests import compute_file_digest
from epitool.settings import MAX_LINE_LENGTH

# With the first byte of a Thrift header, because a text table may start with the name PAR1.
PARQUET_MAGIC_BYTES = b"PAR1\x15"
WORKBOOK_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip (.xlsx, .ods) and OLE (.xls)
_BATCH_CELLS = 500_000
# The names that pandas, Polars and Arrow generate for the columns of a file without a header.
_GENERATED_NAME_PATTERN = re.compile(r"(?:column_|f)?(\d*)")
_MAX_EXACT_FLOAT32 = 2**24


class ArrowStream(Protocol):
    """A pandas, Polars or Arrow table, or any other exporter of Arrow's C stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type TableInput = FilePath | ArrowStream
type SheetSelector = Callable[[Mapping[str, str]], str]


class TableSource:
    """A path or an in-memory table. `parameter` names the latter in messages.

    An in-memory table is spooled to a temporary TSV file. It can then be read repeatedly, and its
    digest depends on its values alone, not on its library, chunking or dictionary encoding.
    """

    def __init__(self, table: TableInput, parameter: str = "table") -> None:
        self.path: FilePath
        if isinstance(table, str | Path):
            self.path = table
        elif isinstance(table, os.PathLike):
            self.path = Path(table)
        else:
            self.path = _spool_table(table, parameter)
        self.display_name = get_display_name(self.path)
        # True if line 1 holds column names and line N row N - 1. Reading Parquet sets it.
        self.is_columnar = isinstance(self.path, SpooledFile) and self.path.is_table

    def iter_batches(
        self, batch_chars: int, select_sheet: SheetSelector | None = None
    ) -> Iterator[str]:
        """Yield the table as text, in non-empty batches of complete lines.

        `select_sheet` chooses among a workbook's sheets. Without it, a workbook yields nothing.
        """
        with TextFile(self.path) as file:
            if file.magic_bytes.startswith(PARQUET_MAGIC_BYTES):
                self.is_columnar = True
                yield from _read_parquet(file)
            elif not file.magic_bytes.startswith(WORKBOOK_MAGIC_BYTES):
                yield from iter(lambda: file.read(batch_chars, MAX_LINE_LENGTH + 1), "")
            elif select_sheet:
                sheets = _read_sheets(file)
                sheet = io.StringIO(sheets[select_sheet(sheets)])
                yield from iter(lambda: read_lines(sheet, batch_chars, MAX_LINE_LENGTH + 1), "")

    def read_preview(self, char_count: int) -> str:
        """Read the lines in the first `char_count` characters. Empty for a workbook."""
        text = next(self.iter_batches(char_count), "")
        return read_lines(io.StringIO(text), char_count, MAX_LINE_LENGTH)

    def compute_digest(self) -> str:
        with translate_io_errors(self.path):
            return compute_file_digest(self.path)


@overload
def to_table_path(table: TableInput, parameter: str) -> FilePath: ...
@overload
def to_table_path(table: None, parameter: str) -> None: ...
def to_table_path(table: TableInput | None, parameter: str) -> FilePath | None:
    """Convert the table argument `parameter` to a path. None and paths are returned unchanged."""
    return None if table is None else TableSource(table, parameter).path


def is_single_table(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or hasattr(value, "__arrow_c_stream__")


# Workbooks


def _format_sheet_cell(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return " ".join(str(cell).splitlines())


def _read_sheets(file: TextFile) -> dict[str, str]:
    """Read each sheet as TSV, by name. Line numbers equal the sheet's row numbers."""
    import python_calamine

    try:
        workbook = python_calamine.load_workbook(io.BytesIO(file.read_bytes()))
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise UserError(
            f"{get_display_name(file.path)} is a zip archive, or a corrupt or encrypted Excel "
            f"workbook ({error}). Extract it, or save the sheet as CSV.",
            code="invalid_workbook",
        ) from None
    texts = {}
    for name, sheet in sheets.items():
        text = io.StringIO()
        text.write("\n" * (sheet.start[0] if sheet.start else 0))
        writer = csv.writer(text, delimiter="\t", lineterminator="\n")
        writer.writerows(map(_format_sheet_cell, row) for row in sheet.to_python())
        texts[name] = text.getvalue()
    return texts


# Parquet files and in-memory tables


def _format_column(column: pa.Array) -> pa.Array:
    """Format a column as TSV cells. Null and NaN become empty, and 5.0 becomes "5"."""
    if pa.types.is_dictionary(column.type):
        return _format_column(column.dictionary).take(column.indices).fill_null("")
    if pa.types.is_nested(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()])
    cells = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        cells = pc.if_else(np.isnan(values), "", cells)
        if values.dtype == np.float32 and (is_inexact := abs(values) > _MAX_EXACT_FLOAT32).any():
            # The parser rejects this notation as a coordinate, since digits have been lost.
            rounded = pa.array([f"{value:.6E}" for value in values[is_inexact]])
            cells = pc.replace_with_mask(cells, is_inexact, rounded)
    elif pa.types.is_boolean(column.type):
        cells = pc.utf8_upper(cells)
    elif not pa.types.is_integer(column.type):
        cells = cells.fill_null("")
        if pc.any(pc.match_substring_regex(cells, r'^"|[\t\r\n]')).as_py():
            cells = pa.array(map(quote_cell, cells.to_pylist()), pa.string())
    return cells.fill_null("")


def _resolve_columns(schema: pa.Schema) -> list[tuple[str, int | range]]:
    """List each output column's name, with its index in `schema` or the values of a RangeIndex.

    A named pandas index holds data, and comes first. An unnamed one only labels the rows.
    """
    index_columns: list[tuple[str, int | range]] = []
    data_columns = dict(enumerate(schema.names))
    for level in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, dict):
            if level["name"] is not None and str(level["name"]) not in schema.names:
                values = range(level["start"], level["stop"], level["step"])
                index_columns.append((str(level["name"]), values))
        elif (index := schema.get_field_index(level)) >= 0:
            del data_columns[index]
            if not level.startswith("__index_level_"):
                index_columns.append((level, index))
    columns = index_columns + [(name, index) for index, name in data_columns.items()]
    matches = [_GENERATED_NAME_PATTERN.fullmatch(name) for name, _ in columns]
    numbers = [int(match[1] or 0) for match in matches if match]
    if len(numbers) < len(columns):
        return columns
    # Detection skips these placeholders, and identifies the columns by position.
    return [(f"V{rank + 1}", columns[index][1]) for rank, index in enumerate(np.argsort(numbers))]


def _get_batch_rows(schema: pa.Schema) -> int:
    return max(1000, _BATCH_CELLS // max(len(schema), 1))


def _format_batches(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[str]:
    """Yield TSV. The first batch starts with the line of column names."""
    columns = _resolve_columns(schema)
    header = "\t".join(quote_cell(name) for name, _ in columns) + "\n"
    offset = 0
    for batch in batches:
        if not len(batch) or not columns:
            continue
        cells = [
            _format_column(
                pa.array(key[offset : offset + len(batch)])
                if isinstance(key, range)
                else batch[key]
            )
            for _, key in columns
        ]
        lines = pc.binary_join_element_wise(*cells, "\t")
        text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_py()
        yield header + text + "\n"
        header = ""
        offset += len(batch)
    if header:
        yield header


def _read_parquet(file: TextFile) -> Iterator[str]:
    import pyarrow.parquet

    # Parquet needs random access, which a pipe lacks.
    is_seekable = str(file.path) != "-" and Path(file.path).is_file()
    stream: IO[bytes]
    with open(file.path, "rb") if is_seekable else io.BytesIO(file.read_bytes()) as stream:
        try:
            parquet = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
            schema = parquet.schema_arrow
            batches = parquet.iter_batches(_get_batch_rows(schema), use_threads=False)
            yield from _format_batches(schema, batches)
        except (pa.ArrowException, OSError) as error:
            raise build_corruption_error(file.path, error, "Parquet file") from None


def _to_arrow_table(table: Any) -> pa.Table:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(table, pandas.DataFrame):
        index_names = [None if name is None else str(name) for name in table.index.names]
        table = table.rename(columns=str).rename_axis(index=index_names)
        # An object column may mix types, such as the chromosomes 1 and "X". Arrow rejects that.
        object_columns = [name for name, dtype in table.dtypes.items() if dtype.kind == "O"]
        return pa.table(table.astype(dict.fromkeys(object_columns, "string")))
    stream = pa.chunked_array(table)
    if not pa.types.is_struct(stream.type):
        return pa.table({"0": stream})  # a Series
    is_arrow = isinstance(table, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
    metadata = table.schema.metadata if is_arrow else None  # describes a pandas index
    names = [field.name for field in stream.type]
    return pa.Table.from_arrays(stream.flatten(), names, metadata=metadata)


def _spool_table(table: object, parameter: str) -> SpooledFile:
    require(
        hasattr(table, "__arrow_c_stream__"),
        f"`{parameter}` must be a path or a pandas, Polars or Arrow table, "
        f"not {type(table).__name__}.",
        code="invalid_type",
    )
    path = SpooledFile.create(f"<{parameter}>", is_table=True)
    try:
        arrow_table = _to_arrow_table(table)
        batches = arrow_table.to_batches(_get_batch_rows(arrow_table.schema))
        with locate_write_errors(path.parent), open(path, "w", encoding="utf-8") as file:
            file.writelines(_format_batches(arrow_table.schema, batches))
    except (pa.ArrowException, ValueError) as error:
        raise UserError(
            f"Cannot convert `{parameter}` to an Arrow table: {error}", code="invalid_table"
        ) from None
    return path
