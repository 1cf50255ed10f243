"""Detecting a table's delimiter, header and schema from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.tables.columns import (
    TableSample,
    find_intervals,
    find_named_intervals,
    is_one_based,
)
from epitool.formats.tables.regions import is_region
from epitool.formats.tables.schema import (
    Fields,
    SchemaFamily,
    TableSchema,
    find_column_name,
    is_value,
    normalize_column_name,
    strip_column_name,
)
from epitool.formats.tables.table import MISSING_VALUES, TextTable
from epitool.runtime.progress import log_info
from epitool.settings import MAX_COLUMNS, MAX_LINE_LENGTH

BLANK_LINE_PATTERN = r'^[\s,;"]*$'
COMMENT_LINE_PATTERN = r'^(?:\s*"?#|"?(?:track|browser)(?: |\t[a-z]+[=\t]|[\s,;"]*$))'
_IGNORED_LINE_PATTERN = re.compile(f"{BLANK_LINE_PATTERN}|{COMMENT_LINE_PATTERN}")
_SETTING_COMMENT_PATTERN = re.compile(r"# \w+=[^\s,;]*")  # Cell Ranger writes one per contig
_QUALIFIED_NAME_PATTERN = re.compile(r"#?[a-zA-Z]+\d+\.\w+\.\w+")  # UCSC: hg38.knownGene.txStart
_DELIMITERS = "\t;, "
_SAMPLE_ROWS = 20  # half of them must match a schema
_MAX_TITLE_LINES = 20  # above a table whose columns are found by their values
# The names that R, pandas and Excel give to unnamed columns.
_PLACEHOLDER_PATTERN = re.compile(r"(v|x|col|column)?[_.]?\d*")


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def get_filled_width(cells: Sequence[str]) -> int:
    """Count the cells up to the last non-empty one."""
    return max((number for number, cell in enumerate(cells, 1) if cell), default=0)


def check_line_length(length: int, location: str) -> None:
    require(
        length <= MAX_LINE_LENGTH,
        f"{location}: the line exceeds the limit of {MAX_LINE_LENGTH:,} characters.",
        code="limit_exceeded",
    )


def _sample_rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Split the first rows, padded to the width of row 1. A trailing delimiter adds no column."""
    data_lines = [
        line for line in lines[: 5 * _SAMPLE_ROWS] if not _IGNORED_LINE_PATTERN.match(line)
    ]
    rows = [split_line(line, delimiter) for line in data_lines[:_SAMPLE_ROWS]]
    if not rows:
        return []
    width = min(len(rows[0]), max(map(get_filled_width, rows)))
    return [(row + [""] * width)[:width] for row in rows]


def _locate_fields(
    cells: Sequence[str], schema: TableSchema, header: Sequence[str], location: str
) -> dict[str, int]:
    names = [strip_column_name(cell) for cell in cells]
    field_aliases = dict(zip(schema.fields, header))
    field_aliases |= {field: "|".join(aliases) for field, aliases in schema.optional_fields.items()}
    fields = {}
    for field, aliases in field_aliases.items():
        if name := find_column_name(aliases, names):
            fields[field] = names.index(name)
            require(
                names.count(name) == 1,
                f"{location}: two columns are named {cells[fields[field]]!r}. "
                "Remove or rename one.",
                code="duplicate_column",
            )
    return fields


def _match_header(
    cells: Sequence[str], family: SchemaFamily, location: str
) -> tuple[TableSchema, dict[str, int]] | None:
    """Find the schema and field indices of a header. Raise if it matches only partially."""
    names = [strip_column_name(cell) for cell in cells]
    fewest_missing: list[str] = []
    for schema in family.schemas:
        if not all(find_column_name(marker, names) for marker in schema.marker_columns):
            continue
        if schema.first_column and schema.first_column != next(filter(None, names), None):
            continue
        for header in schema.headers:
            missing = [name.split("|")[0] for name in header if not find_column_name(name, names)]
            if not missing:
                return schema, _locate_fields(cells, schema, header, location)
            is_partial_match = len(header) - len(missing) >= max(2, (len(header) + 1) // 2)
            if is_partial_match and (not fewest_missing or len(missing) < len(fewest_missing)):
                fewest_missing = missing
    require(
        not fewest_missing,
        f"{location}: the header lacks {', '.join(fewest_missing)}. Add or rename the columns.",
        code="missing_column",
    )
    return None


def _match_numbered_rows(
    sample: TableSample, family: SchemaFamily, fields: Fields
) -> tuple[TableSchema, Fields] | None:
    """Match the row patterns after a first column of row numbers or UCSC's bins."""
    rows = sample.rows
    if "start" not in fields or is_one_based(sample, fields):
        return None
    for schema in family.schemas:
        if schema.cell_types and 2 * sum(schema.matches_row(row[1:]) for row in rows) >= len(rows):
            return schema, {name: index + 1 for name, index in schema.positions.items()}
    return None


def _match_rows(
    rows: Sequence[Sequence[str]], family: SchemaFamily, finds_columns: bool
) -> tuple[TableSchema, Fields] | None:
    """Find the schema and field indices of rows without a header, if the first row is one.

    Half the rows must match, so that an invalid row gets its own error.
    """
    first_row = rows[0][: get_filled_width(rows[0])]
    matches = [
        schema
        for schema in family.schemas
        if schema.matches_row(first_row)
        or (
            finds_columns
            and schema.find_fields
            and schema.find_fields(TableSample(None, rows[:1], {}))
        )
    ]
    if not matches:
        return None
    sample = TableSample(None, rows, {})
    # A row number and a numbered chromosome would pass for BED's chromosome and start.
    is_numbered = (
        finds_columns
        and sample.get_integers(0)
        and any(
            (fields.get("chrom"), fields.get("start")) == (1, 2)
            for fields in find_intervals(sample)
        )
    )
    for schema in family.schemas:
        if schema.find_fields and (fields := schema.find_fields(sample)):
            numbered_match = _match_numbered_rows(sample, family, fields) if is_numbered else None
            return numbered_match or (schema, fields)
        if is_numbered and schema.positions.get("chrom") == 0:
            continue
        if 2 * sum(map(schema.matches_row, rows)) >= len(rows):
            break
    else:
        positional = [schema for schema in matches if schema.positions]
        if not positional:
            return None
        schema = positional[0]
    return schema, {name: index for name, index in schema.positions.items() if index < len(rows[0])}


def _match_unknown_header(
    cells: Sequence[str], rows: Sequence[Sequence[str]], family: SchemaFamily, location: str
) -> tuple[TableSchema, Fields, Sequence[str]] | None:
    """Find fields by the values of `rows`, if `cells` can be their header. Also return that."""
    if not cells or _is_placeholder_header(cells) or _is_numbered_header(cells):
        return None
    width = len(rows[0]) if rows else len(cells)
    header = ["", *cells] if width == len(cells) + 1 else cells  # R's row names have no header
    if len(header) < width or sum(map(bool, header)) < max(width - 1, 1):
        return None  # a title
    has_numbers = [bool(re.search(r"\d\d", " ".join(row))) for row in rows[:2]]
    if any(map(is_region, header)) or (has_numbers == [False, True] and all(rows[0])):
        return None  # a row, or the first of two header lines
    rows = [[*row, *[""] * (len(header) - width)] for row in rows]
    for schema in family.schemas:
        if not schema.find_fields:
            continue
        named_fields = _locate_fields(header, replace(schema, fields=()), (), location)
        if fields := schema.find_fields(TableSample(header, rows, named_fields)):
            # An invalid first row is no header: its cells resemble those below them.
            is_row = schema.find_fields(TableSample(None, [header], {})) or any(
                is_value(header[index]) or header[index].lower() in MISSING_VALUES[1:]
                for index in fields.values()
            )
            return None if is_row else (schema, named_fields | fields, header)
    return None


def _describe_columns(
    schema: TableSchema, fields: Fields, header: Sequence[str] | None, rows: Sequence[Sequence[str]]
) -> TableSchema:
    """Infer `one_based`, and add it and the coordinates' columns to the schema's description."""
    if not schema.infers_origin or (header is None and schema.positions):
        return schema
    prefix = "enhancer_" if "enhancer_start" in fields else ""
    bounds = {name.removeprefix(prefix): index for name, index in fields.items()}
    width = len(header or rows[0])
    sample = TableSample(header, [[*row, *[""] * width][:width] for row in rows], {})
    one_based = "pos" in fields or ("start" in bounds and is_one_based(sample, bounds))
    columns = [
        header[index] if header and header[index] else f"column {index + 1}"
        for name, index in fields.items()
        if name.endswith(("chrom", "start", "end", "region", "pos"))
    ]
    description = f"{schema.description} ({', '.join(columns)}; {int(one_based)}-based)"
    return replace(schema, description=description, one_based=one_based)


def _lacks_numeric_column(rows: Sequence[Sequence[str]], schema: TableSchema) -> bool:
    return len(rows) > 1 and not all(
        any(is_value(row[index]) for row in rows) for index in schema.numeric_columns
    )


def _build_unknown_schema_error(display_name: str, family: SchemaFamily) -> UserError:
    return UserError(
        f"{display_name} is not {family.description} in a supported format. "
        f"Add a header with the columns {family.header_hint}.",
        code="unknown_schema",
    )


def _has_row_names(header: Sequence[str], rows: Sequence[Sequence[str]], fields: Fields) -> bool:
    """Detect R's write.table, which names the rows in a column that has no header cell."""
    if not rows or any(len(row) != len(header) + 1 for row in rows):
        return False
    intervals = find_intervals(TableSample(None, rows, {}))
    if "start" in fields and intervals and "start" in intervals[0]:
        return intervals[0]["start"] == fields["start"] + 1
    return all(is_region(row[0]) or (row[0].isdecimal() and not is_value(row[1])) for row in rows)


def _build_template(
    display_name: str,
    schema: TableSchema,
    fields: Fields,
    header: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
    delimiter: str,
) -> TextTable:
    """Build a table without rows. Without a `header`, the sampled `rows` give the width."""
    names = {index: name for name, index in fields.items()}
    return TextTable(
        display_name,
        _describe_columns(schema, fields, header, rows),
        tuple(header or (names.get(index, f"column_{index + 1}") for index in range(len(rows[0])))),
        header is not None,
        delimiter,
        fields,
        columns={},
        line_numbers=np.empty(0, int),
        dropped_counts=Counter(),
    )


def _is_placeholder_header(cells: Sequence[str]) -> bool:
    return all(_PLACEHOLDER_PATTERN.fullmatch(normalize_column_name(cell)) for cell in cells)


def _is_invalid_row(previous: Sequence[str], row: Sequence[str]) -> bool:
    """Test whether the line before the first valid row is a data row too, and not a title."""
    has_value = any(map(is_value, previous[1:])) and not _is_placeholder_header(previous)
    return get_filled_width(previous) == len(row) > 2 and has_value


def _is_numbered_header(cells: Sequence[str]) -> bool:
    """Detect pandas' header 0, 1, 2 for unnamed columns, after an optional unnamed index."""
    names = list(cells if cells[0] else cells[1:])
    return len(names) > 2 and names == [str(index) for index in range(len(names))]


def _check_title(
    title: Sequence[str], row: Sequence[str], family: SchemaFamily, location: str
) -> None:
    """Accept a line before the first row as a title, unless it has a name for every column."""
    if _is_placeholder_header(title):
        return
    require(
        len(row) < 3 or get_filled_width(title) != len(row) or not all(title[1 : len(row)]),
        f"{location}: the header matches no supported format. Name the columns "
        f"{family.header_hint}, and make sure that starts are 0-based.",
        code="unknown_schema",
    )
    log_info(f"{location}: skipped; it is neither a known header nor a row.", code="line_skipped")


def _has_row_pattern(rows: Sequence[Sequence[str]], family: SchemaFamily) -> bool:
    return bool(rows) and any(schema.matches_row(rows[0]) for schema in family.schemas)


def detect_schema(
    lines: Sequence[str], family: SchemaFamily, display_name: str
) -> tuple[TextTable, int]:
    """Return an empty table with the file's columns, and the line count before its first row."""
    title_number = 0  # of the last line that was neither ignored nor matched
    title_count = 0
    header_error = None
    has_finder = any(schema.find_fields for schema in family.schemas)
    for number, line in enumerate(lines, 1):
        location = f"{display_name}, line {number}"
        check_line_length(len(line), location)
        if _SETTING_COMMENT_PATTERN.fullmatch(line):
            continue
        is_ignored = _IGNORED_LINE_PATTERN.match(line)
        next_lines = lines[number : number + 5 * _SAMPLE_ROWS]
        is_last_comment = next_lines and not _IGNORED_LINE_PATTERN.match(next_lines[0])
        finds_columns = has_finder and title_count < _MAX_TITLE_LINES
        for delimiter in _DELIMITERS:
            cells = split_line(line, delimiter)
            require(
                len(cells) <= MAX_COLUMNS,
                f"{location}: {len(cells):,} columns exceed the limit of {MAX_COLUMNS:,}.",
                code="limit_exceeded",
            )
            # A prose comment above tab-separated rows is no header, whatever words it has.
            if is_ignored and delimiter == " " and "\t" in "".join(next_lines[:5]):
                continue
            if len(cells) > 2 and all(map(_QUALIFIED_NAME_PATTERN.fullmatch, cells)):
                cells = [cell.rpartition(".")[2] for cell in cells]
            names = [cells[0].lstrip("# "), *cells[1:]] if cells else []
            try:
                header_match = _match_header(cells, family, location)
            except UserError as error:
                # A title may mention column names, so raise only if no later line matches.
                if not is_ignored and delimiter != " ":
                    header_error = error
                if error.code != "missing_column":
                    continue
                header_match = None
            if header_match:
                schema, fields = header_match
                rows = _sample_rows(next_lines, delimiter)
                if _has_row_names(names, rows, fields):
                    names = ["", *names]
                    fields = {name: index + 1 for name, index in fields.items()}
                return _build_template(display_name, schema, fields, names, rows, delimiter), number
            # A line is one cell only if it has none of the other delimiters.
            is_split = len(cells) > 1 or not re.search("[\t;, ]", line.strip())
            if finds_columns and is_split and (is_last_comment or not is_ignored):
                rows = _sample_rows(next_lines, delimiter)
                # Above regions, numbers are the names of clusters and not BED's start and end.
                has_region_rows = bool(rows) and any(map(is_region, rows[0][:1]))
                is_row = _has_row_pattern([cells], family) and not has_region_rows
                is_comment = (
                    is_ignored
                    and _has_row_pattern(rows, family)
                    and not find_named_intervals(names)
                )
                if not (is_row or is_comment) and (
                    match := _match_unknown_header(names, rows, family, location)
                ):
                    return _build_template(display_name, *match, rows, delimiter), number
            if is_ignored or header_error or not cells or _is_numbered_header(cells):
                continue
            row = cells[: get_filled_width(cells)]
            if not (finds_columns or _has_row_pattern([row], family)):
                continue
            rows = _sample_rows(lines[number - 1 : number + 5 * _SAMPLE_ROWS], delimiter)
            if row_match := _match_rows(rows, family, finds_columns and is_split):
                schema, fields = row_match
                if _lacks_numeric_column(rows, schema):
                    raise _build_unknown_schema_error(display_name, family)
                template = _build_template(display_name, schema, fields, None, rows, delimiter)
                title = split_line(lines[title_number - 1], delimiter) if title_number else []
                if _is_invalid_row(title, row):
                    return template, title_number - 1
                _check_title(title, row, family, f"{display_name}, line {title_number}")
                return template, number - 1
        if not is_ignored:
            title_number = number
            title_count += 1
    require(
        title_number,
        f"{display_name} has no rows; expected {family.description}.",
        code="empty_input",
    )
    raise header_error or _build_unknown_schema_error(display_name, family)
