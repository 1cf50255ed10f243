"""A table of string columns, and their conversion to values with errors that give the line."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import UserError, require
from epitool.formats.spreadsheet import unescape_cell
from epitool.formats.tables.schema import TableSchema, normalize_column_name
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import Intervals
from epitool.runtime.progress import log_info, log_series_item
from epitool.settings import MAX_COORDINATE

MISSING_VALUES = ("", ".", "na", "n/a", "#n/a", "nan", "null", "none")
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_THOUSANDS_PATTERN = r"^\d{1,3}([, '\x{a0}\x{202f}]\d{3})+(\.0*)?$|^\d{1,3}(\.\d{3}){2,}$"
_AMBIGUOUS_POINT_PATTERN = r"^[1-9]\d{0,2}\.\d{3}$"
_CONTIG_PATTERN = re.compile(r'(?!(total|sum|mean|average):?$)[^\s"]+', re.IGNORECASE)
_STRANDS = {
    **dict.fromkeys(("+", "1", "+1", "plus", "forward", "fwd", "f"), 1),
    **dict.fromkeys(("-", "-1", "minus", "reverse", "rev", "r"), -1),
    **dict.fromkeys(("*", "?", "0", *MISSING_VALUES), 0),
}
_BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def _to_numpy(column: pa.Array) -> Array:
    return column.to_numpy(zero_copy_only=False)


def _match_pattern(column: pa.Array, pattern: str) -> BoolArray:
    return _to_numpy(pc.match_substring_regex(column, pattern))


def _unescape_cells(cells: pa.Array) -> pa.Array:
    """Remove padding, and the apostrophe that escapes a spreadsheet formula."""
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.starts_with(cells, "'")).as_py():
        return pa.array(map(unescape_cell, cells.to_pylist()), pa.string())
    return cells


def parse_label(text: str) -> int | None:
    """Parse 0, 1 or a boolean. Return None for other text."""
    try:
        return {0.0: 0, 1.0: 1}.get(float(text.replace(",", ".")))
    except ValueError:
        return _BOOLEANS.get(text.lower())


def parse_strand(text: str) -> int | None:
    """Parse a strand as 1, -1 or 0 for none. pandas writes -1 as -1.0."""
    return _STRANDS.get(re.sub(r"(?<=\d)[.,]0+$", "", text.lower().replace("\u2212", "-")))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_examples(names: Sequence[str] | StringArray, max_count: int = 3) -> str:
    """Join the first `max_count` names for a message, with an ellipsis if there are more."""
    return ", ".join(names[:max_count]) + (", ..." if len(names) > max_count else "")


def _format_dropped_counts(dropped_counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped_counts.items())


def log_table_summary(
    display_name: str, schema: TableSchema, usage: str, dropped_counts: Counter[str]
) -> None:
    """Log the detected schema and the dropped rows. `usage` starts with a count: "12 peaks"."""
    message = f"{display_name}: read as {schema.description}; used {usage}"
    if dropped_counts:
        dropped = _format_dropped_counts(dropped_counts)
        log_info(f"{message}; left out {dropped}.", code="rows_dropped")
    else:
        series = f"read as {schema.description}; used all {usage.partition(' ')[2]}"
        log_series_item(series, f"{message}.")


@dataclass(frozen=True)
class TextTable:
    display_name: str
    schema: TableSchema
    header: tuple[str, ...]  # as written, or generated if the file has none
    has_header: bool
    delimiter: str
    fields: dict[str, int]  # field: column index
    columns: dict[int, pa.Array]  # column index: strings; only the parsed columns
    line_numbers: IntArray  # 1-based, one per row
    dropped_counts: Counter[str]  # reason: row count
    is_columnar: bool = False  # from Parquet or memory, which have rows but no lines

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __contains__(self, field: str) -> bool:
        return field in self.fields

    def __getitem__(self, rows: BoolArray | slice) -> Self:
        if not isinstance(rows, slice) and rows.all():
            return self
        columns = {
            index: column[rows] if isinstance(rows, slice) else column.filter(rows)
            for index, column in self.columns.items()
        }
        return replace(self, columns=columns, line_numbers=self.line_numbers[rows])

    def take(self, rows: IndexArray) -> Self:
        columns = {index: column.take(rows) for index, column in self.columns.items()}
        return replace(self, columns=columns, line_numbers=self.line_numbers[rows])

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        return replace(
            tables[0],
            columns={
                index: pa.concat_arrays([table.columns[index] for table in tables])
                for index in tables[0].columns
            },
            line_numbers=np.concatenate([table.line_numbers for table in tables]),
            dropped_counts=sum((table.dropped_counts for table in tables), Counter[str]()),
        )

    def drop_rows(self, mask: BoolArray, reason: str) -> Self:
        """Drop and count the masked rows. `reason` follows the count: "12 without a strand"."""
        if not mask.any():
            return self
        dropped_counts = self.dropped_counts + Counter({reason: int(mask.sum())})
        return replace(self[~mask], dropped_counts=dropped_counts)

    def log_summary(self, usage: str = "") -> None:
        """Log the detected schema and the row counts. Raise if no row remains."""
        require(
            len(self),
            f"{self.display_name} has no usable row; "
            f"left out {_format_dropped_counts(self.dropped_counts)}.",
            code="no_usable_rows",
        )
        usage = usage or format_count(len(self), "row")
        log_table_summary(self.display_name, self.schema, usage, self.dropped_counts)

    def add_column(self, field: str, values: Any) -> Self:
        """Append a column, and bind `field` to it."""
        index = len(self.header)
        return replace(
            self,
            header=(*self.header, field),
            fields={**self.fields, field: index},
            columns={**self.columns, index: pc.cast(pa.array(values), pa.string())},
        )

    def bind_field(self, field: str, column: str, parameter: str = "") -> Self:
        """Bind `field` to the column with this name or 1-based number.

        `parameter` is the user's source of `column`, as an error should spell it.
        """
        normalized = normalize_column_name(column)
        indices = [
            index
            for index, name in enumerate(self.header)
            if normalize_column_name(name) == normalized
        ]
        number = column.removesuffix(".0")
        if not indices and number.isdecimal() and 1 <= int(number) <= len(self.header):
            indices = [int(number) - 1]
        require(
            len(indices) == 1,
            f"{self.display_name} has {len(indices) or 'no'} columns named {column!r}. "
            f"Set {parameter or 'the column'} to one of: {', '.join(self.header[:30])}.",
            code="duplicate_column" if indices else "missing_column",
        )
        return replace(self, fields={**self.fields, field: indices[0]})

    def format_location(self, line_number: int) -> str:
        if self.is_columnar:
            return f"{self.display_name}, row {line_number - 1}"
        return f"{self.display_name}, line {line_number}"

    def raise_cell_error(
        self, row: int, field: str, problem: str, *, code: str = "invalid_cell"
    ) -> NoReturn:
        """Raise "FILE, line N: COLUMN is VALUE, `problem`."."""
        value = self.get_column(field)[int(row)].as_py()[:60]
        location = self.format_location(self.line_numbers[row])
        raise UserError(
            f"{location}: {self.get_column_name(field)} is {value!r}, {problem}.", code=code
        )

    def reject_rows(
        self, is_invalid: BoolArray, field: str, problem: str, *, code: str = "invalid_cell"
    ) -> None:
        """Raise a cell error for the first invalid row, if there is one."""
        if is_invalid.any():
            self.raise_cell_error(int(is_invalid.argmax()), field, problem, code=code)

    def get_column(self, field: str) -> pa.Array:
        return self.columns[self.fields[field]]

    def get_column_name(self, field: str) -> str:
        index = self.fields[field]
        return self.header[index] or f"column {index + 1}"

    def match_pattern(self, field: str, pattern: str) -> BoolArray:
        return _match_pattern(self.get_column(field), pattern)

    def may_contain(self, field: str, text: bytes) -> bool:
        """Return False only if no cell contains `text`. Much faster than `match_pattern`."""
        return text in self.get_column(field).buffers()[2].to_pybytes()

    def is_missing(self, field: str) -> BoolArray:
        column = pc.utf8_lower(pc.utf8_trim_whitespace(self.get_column(field)))
        return _to_numpy(pc.is_in(column, pa.array(MISSING_VALUES)))

    def factorize(self, field: str) -> tuple[list[str], IndexArray]:
        """Return the distinct strings, without padding, and each row's index into them."""
        raw = self.get_column(field).dictionary_encode()
        trimmed = _unescape_cells(raw.dictionary).dictionary_encode()
        return trimmed.dictionary.to_pylist(), _to_numpy(trimmed.indices)[_to_numpy(raw.indices)]

    def parse_strings(self, field: str) -> StringArray:
        encoded = self.get_column(field).dictionary_encode()
        return _to_numpy(_unescape_cells(encoded.dictionary))[_to_numpy(encoded.indices)]

    def parse_unique_strings(self, field: str) -> StringArray:
        """Parse as `parse_strings` does, but faster for a column with few repeated values."""
        return _to_numpy(_unescape_cells(self.get_column(field)))

    def map_values(self, field: str, parse: Callable[[str], int | None], problem: str) -> IntArray:
        """Map each string to an int8 with `parse`. Reject rows for which it returns None."""
        texts, codes = self.factorize(field)
        values = [parse(text) for text in texts]
        self.reject_rows(np.array([value is None for value in values], bool)[codes], field, problem)
        return np.array(values, np.int8)[codes]

    def parse_labels(self, field: str) -> IntArray:
        return self.map_values(field, parse_label, "but a label must be 0, 1, TRUE or FALSE")

    def parse_strands(self) -> IntArray:
        """Parse strands as int8: 1, -1, or 0 if the row or the table has none."""
        if "strand" not in self:
            return np.zeros(len(self), np.int8)
        return self.map_values("strand", parse_strand, "but the strand must be + or -")

    def parse_integers(self, field: str) -> IntArray:
        """Parse int64, also from scientific notation or with thousands separators."""
        try:
            return _to_numpy(pc.cast(self.get_column(field), pa.int64()))
        except pa.ArrowInvalid:
            column = pc.utf8_trim_whitespace(self.get_column(field))
        digits_only = pc.replace_substring_regex(column, r"\.0{0,2}$|\D", "")
        column = pc.if_else(_match_pattern(column, _THOUSANDS_PATTERN), digits_only, column)
        self.reject_rows(~_match_pattern(column, _NUMBER_PATTERN), field, "which is not an integer")
        self.reject_rows(
            _match_pattern(column, _AMBIGUOUS_POINT_PATTERN),
            field,
            "which may have a decimal point or a thousands separator. Save it without separators",
            code="ambiguous_number",
        )
        values = _to_numpy(pc.cast(column, pa.float64()))
        is_inexact = (values != np.floor(values)) | (abs(values) > 2**53)
        self.reject_rows(is_inexact, field, "which is not an integer")
        # R writes 1e+05 only when that is exact. A spreadsheet writes 1.23E+08 for a long number.
        digit_counts = _to_numpy(pc.find_substring(column, "E")) - 1
        self.reject_rows(
            _match_pattern(column, r"\.\d+E") & (abs(values) >= 10.0**digit_counts),
            field,
            "which a spreadsheet or float32 has rounded. Store the column as integers",
            code="rounded_number",
        )
        return values.astype(np.int64)

    def parse_floats(self, field: str) -> FloatArray:
        """Parse float64, with NaN for missing values. A decimal comma is accepted."""
        try:
            return _to_numpy(pc.cast(self.get_column(field), pa.float64()))
        except pa.ArrowInvalid:
            column = pc.utf8_lower(pc.utf8_trim_whitespace(self.get_column(field)))
        column = pc.replace_substring(column, "\u2212", "-")
        has_thousands = _match_pattern(column, r"^-?[1-9]\d{0,2}(,\d{3})+\.\d+$")
        column = pc.if_else(has_thousands, pc.replace_substring(column, ",", ""), column)
        is_ambiguous = _match_pattern(column, r"^-?[1-9]\d{0,2},\d{3}$")
        has_decimal_comma = _match_pattern(column, r"^-?\d*,\d+$") & ~is_ambiguous
        if self.delimiter != ";" and not has_decimal_comma.any():
            self.reject_rows(
                is_ambiguous,
                field,
                "which may have a decimal comma or a thousands separator. Use neither",
                code="ambiguous_number",
            )
        column = pc.replace_substring(column, ",", ".")
        column = pc.if_else(pc.is_in(column, pa.array(MISSING_VALUES)), "nan", column)
        is_number = _match_pattern(column, _NUMBER_PATTERN + "|^nan$|^[-+]?inf$")
        self.reject_rows(~is_number, field, "which is not a number")
        return _to_numpy(pc.cast(column, pa.float64()))

    def parse_base_pairs(self, field: str) -> Array:
        """Parse positions or distances, where "1,234" is 1234: int64, or float64 with NaN."""
        try:
            return self.parse_integers(field)
        except UserError:
            if self.match_pattern(field, _AMBIGUOUS_POINT_PATTERN).any():
                raise
            return self.parse_floats(field)

    def parse_intervals(self, prefix: str = "", *, one_based: bool = False) -> Intervals:
        """Parse the fields chrom, start and end after `prefix`. An empty interval gets one base."""
        one_based = one_based or self.schema.one_based
        chrom_field, start_field, end_field = (prefix + name for name in ("chrom", "start", "end"))
        contigs, contig_indices = self.factorize(chrom_field)
        is_malformed = np.array(
            [not (name.isprintable() and _CONTIG_PATTERN.fullmatch(name)) for name in contigs], bool
        )
        self.reject_rows(
            is_malformed[contig_indices], chrom_field, "which is not a chromosome name"
        )
        # pandas writes chromosome 1 as 1.0 in a column that has missing values.
        contigs = [re.sub(r"^(\d+)\.0$", r"\1", name) for name in contigs]
        start = self.parse_integers(start_field) - one_based
        end = self.parse_integers(end_field)
        self.reject_rows(start < 0, start_field, "which is before the chromosome's first base")
        self.reject_rows(end < start, end_field, "which is less than the start")
        self.reject_rows(
            end > MAX_COORDINATE, end_field, f"which exceeds the limit of {MAX_COORDINATE:,}"
        )
        return Intervals(tuple(contigs), contig_indices, start, np.maximum(end, start + 1))
