"""The streaming reader of tables in any supported schema."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from epitool.errors import UserError, require
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.tables.detection import (
    BLANK_LINE_PATTERN,
    COMMENT_LINE_PATTERN,
    check_line_length,
    detect_schema,
    get_filled_width,
    split_line,
)
from epitool.formats.tables.regions import expand_region
from epitool.formats.tables.schema import SchemaFamily, TableSchema, is_value
from epitool.formats.tables.source import TableSource
from epitool.formats.tables.table import TextTable
from epitool.genome import IntArray
from epitool.settings import MAX_ROWS

_BLOCK_CHARS = 8_000_000
_MAX_PREAMBLE_LINES = 10_000  # before the first row
_BLOCKS_BEFORE_LINE_COUNT = 5
_TRUNCATION_CHECK_ROWS = 1000  # the last row's width is compared with theirs
# By first byte: whether a line can match BLANK_LINE_PATTERN or COMMENT_LINE_PATTERN.
_MAY_BE_IGNORED = np.zeros(256, bool)
_MAY_BE_IGNORED[list(b' \t\n,;"#tb')] = True
_REGION_FIELDS = ("region", "summit_region", "enhancer_region", "promoter_region")
# A cell with its delimiter. Group 1 is a quoted cell. Group 2 is any other, without the opening
# quote if that is never closed.
_CELL_PATTERN = r' *(?:((?:"[^"]*")+(?:[^"{0}][^{0}]*)?)|"*([^{0}]*)){0}'


def _is_data_row(line: str, template: TextTable) -> bool:
    """Test whether a line that starts like a comment is a row, such as that of the element "#1"."""
    cells = split_line(line.rstrip("\n"), template.delimiter)
    if not template.has_header or len(cells) != len(template.header) or get_filled_width(cells) < 2:
        return False
    if template.schema.is_hand_edited and cells[0].startswith("#"):
        return False
    chrom_indices = [index for field, index in template.fields.items() if field.endswith("chrom")]
    start_indices = [index for field, index in template.fields.items() if field.endswith("start")]
    return 0 not in chrom_indices + start_indices and all(
        is_value(cells[index]) for index in start_indices
    )


def _extract_data_lines(
    text: str, first_line_number: int, template: TextTable, header_line: str
) -> tuple[pa.Array, IntArray, int]:
    """Return a block's data lines with their newlines, their numbers, and its total line count."""
    data = text.encode() + (b"\n" if text and not text.endswith("\n") else b"")
    chars = np.frombuffer(data, np.uint8)
    offsets = np.concatenate([[0], np.flatnonzero(chars == ord("\n")) + 1]).astype(np.int32)
    lengths = np.diff(offsets)
    if len(lengths):
        longest = int(lengths.argmax())
        check_line_length(lengths[longest], template.format_location(first_line_number + longest))
    lines = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data))
    line_numbers = np.arange(first_line_number, first_line_number + len(lines))
    is_data = np.ones(len(lines), bool)
    candidate_indices = np.flatnonzero(_MAY_BE_IGNORED[chars[offsets[:-1]]])
    if len(candidate_indices):
        candidates = lines.take(candidate_indices)
        is_blank = np.asarray(pc.match_substring_regex(candidates, BLANK_LINE_PATTERN))
        is_comment = np.asarray(pc.match_substring_regex(candidates, COMMENT_LINE_PATTERN))
        is_data[candidate_indices[is_blank]] = False
        for index in candidate_indices[is_comment]:
            is_data[index] = _is_data_row(lines[index].as_py(), template)
    # Concatenated files repeat their header.
    if header_line:
        is_data &= np.asarray(pc.not_equal(lines, header_line))
    if not is_data.all():
        lines = lines.filter(is_data)
        line_numbers = line_numbers[is_data]
    return lines, line_numbers, len(lengths)


def _check_last_row(
    lines: pa.Array, line_number: int, template: TextTable, has_newline: bool
) -> None:
    """Reject a last row that has fewer cells than the header and than every other row."""
    last_row = split_line(lines[-1].as_py().rstrip("\n"), template.delimiter)
    width = len(last_row) if has_newline else get_filled_width(last_row)
    header_width = get_filled_width(template.header)
    if width >= header_width or template.schema.is_hand_edited:
        return
    other_widths = [
        get_filled_width(split_line(line.rstrip("\n"), template.delimiter))
        for line in lines[-_TRUNCATION_CHECK_ROWS:-1].to_pylist()
    ]
    require(
        width >= min(other_widths) if other_widths else len(last_row) >= header_width,
        f"{template.format_location(line_number)}: the last row has {width} of "
        f"{len(template.header)} cells, so the input is probably truncated. "
        "Create or copy it again, or remove the line.",
        code="truncated_row",
    )


def _parse_csv(
    lines: pa.Array, delimiter: str, width: int, column_indices: Sequence[int]
) -> list[pa.Array]:
    """Parse lines of `width` cells into string columns, which are null from index `width` on."""
    names = [str(index) for index in column_indices]
    size = int(np.frombuffer(lines.buffers()[1], np.int32)[len(lines)])
    table = pyarrow.csv.read_csv(
        pa.BufferReader(lines.buffers()[2][:size]),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=size + 1
        ),
        pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            include_missing_columns=True,
            check_utf8=False,
        ),
    )
    if len(table) != len(lines):
        raise pa.ArrowInvalid("A quote is not closed within its line")
    return [column.chunk(0) for column in table.combine_chunks().columns]


def _normalize_lines(lines: pa.Array, delimiter: str) -> tuple[pa.Array, IntArray]:
    """End every cell with one delimiter, fix padded or unclosed quotes, and count the cells."""
    lines = pc.binary_join_element_wise(pc.utf8_trim(lines, " \n"), "", delimiter)
    has_quote = pc.match_substring(lines, '"')
    quoted_lines = lines.filter(has_quote)
    if delimiter == " ":
        lines = pc.replace_substring_regex(lines, "  +", " ")
    # The cell pattern is slow, and only lines with quotes need it.
    pattern = _CELL_PATTERN.format(delimiter)
    quoted_widths = pc.count_substring_regex(quoted_lines, pattern)
    widths = pc.replace_with_mask(pc.count_substring(lines, delimiter), has_quote, quoted_widths)
    quoted_lines = pc.replace_substring_regex(quoted_lines, pattern, rf"\1\2{delimiter}")
    lines = pc.replace_with_mask(lines, has_quote, quoted_lines)
    return pc.binary_join_element_wise(lines, "", "\n"), np.asarray(widths)


def _parse_ragged_lines(
    lines: pa.Array, line_numbers: IntArray, template: TextTable, column_indices: Sequence[int]
) -> list[pa.Array]:
    """Parse lines that differ in cell count or padding. Arrow takes one cell count per call."""
    delimiter = template.delimiter
    header_width = len(template.header)
    lines, widths = _normalize_lines(lines, delimiter)
    groups = []
    has_surplus = np.zeros(len(lines), bool)
    for width in np.unique(widths).tolist():
        rows = np.flatnonzero(widths == width)
        surplus_indices = range(header_width, width) if template.has_header else ()
        # Each line ends with a delimiter, which adds an empty cell.
        parsed = _parse_csv(
            lines.take(rows), delimiter, width + 1, [*column_indices, *surplus_indices]
        )
        columns = [pc.utf8_trim_whitespace(column).fill_null("") for column in parsed]
        groups.append(columns[: len(column_indices)])
        for column in columns[len(column_indices) :]:
            has_surplus[rows] |= np.asarray(pc.not_equal(column, ""))
    row = has_surplus.argmax()
    require(
        not has_surplus[row],
        f"{template.format_location(line_numbers[row])}: {widths[row]} cells under a header of "
        f"{header_width}. Quote any text that contains the delimiter.",
        code="too_many_cells",
    )
    original_order = np.argsort(np.argsort(widths, kind="stable"))
    return [pa.concat_arrays(chunks).take(original_order) for chunks in zip(*groups)]


def _parse_lines(
    lines: pa.Array, line_numbers: IntArray, template: TextTable, column_indices: Sequence[int]
) -> list[pa.Array]:
    # Counting each line's cells costs more than parsing, so assume the header's count first.
    if template.delimiter != " ":
        with suppress(pa.ArrowInvalid):
            return _parse_csv(lines, template.delimiter, len(template.header), column_indices)
    return _parse_ragged_lines(lines, line_numbers, template, column_indices)


def _expand_regions(table: TextTable) -> TextTable:
    """Split a field such as "summit_region" (chr1:100-200) into its chrom, start and end fields."""
    is_found_by_value = table.schema.cell_types or table.schema.find_fields
    for field in _REGION_FIELDS if is_found_by_value else ():
        if field in table:
            table = expand_region(table, field, field.removesuffix("region"))
    return table


def _get_first_lines(text: str) -> list[str]:
    contig_comments = re.match(r"(?:#(?: \w+=.*)?\n)*", text)
    line_count = _MAX_PREAMBLE_LINES + (contig_comments[0].count("\n") if contig_comments else 0)
    return text.split("\n", line_count)[:line_count]


def _select_sheet(sheets: Mapping[str, str], family: SchemaFamily, display_name: str) -> str:
    """Select the only sheet that matches a schema of the family, or else the first."""
    matching_names = []
    for name, text in sheets.items() if len(sheets) > 1 else ():
        with suppress(UserError):
            detect_schema(_get_first_lines(text), family, display_name)
            matching_names.append(name)
    require(
        len(matching_names) < 2,
        f"{display_name} has several sheets that could be {family.description}: "
        f"{', '.join(matching_names)}. Save the intended sheet as a separate file.",
        code="ambiguous_sheet",
    )
    return next(iter(matching_names or sheets))


def stream_table(
    path: FilePath,
    schema: TableSchema | SchemaFamily,
    extra_columns: Sequence[int] = (),
    detect: Callable[[Sequence[str], SchemaFamily, str], tuple[TextTable, int]] = detect_schema,
) -> Iterator[TextTable]:
    """Yield a table in blocks of rows. A table with a header and no rows yields one empty block.

    `extra_columns` are the indices of columns to parse in addition to the schema's fields.
    `detect` replaces `detect_schema` for a table whose column names are not known in advance.
    """
    family = SchemaFamily.from_schema(schema)
    source = TableSource(path)
    select_sheet = partial(_select_sheet, family=family, display_name=source.display_name)
    batches = source.iter_batches(_BLOCK_CHARS, select_sheet)
    first_batch = next(batches, "")
    first_lines = _get_first_lines(first_batch)
    template, preamble_line_count = detect(first_lines, family, source.display_name)
    template = replace(template, is_columnar=source.is_columnar)
    require(
        preamble_line_count or not source.is_columnar,
        f"The column names of {source.display_name} look like a data row: {first_lines[0][:60]!r}. "
        "Load a file that has no header with header=None (pandas) or has_header=False (Polars).",
        code="header_is_data",
    )
    header_line = first_lines[preamble_line_count - 1] + "\n" if template.has_header else ""
    column_indices = sorted({*template.fields.values(), *extra_columns})
    if family.reads_all_columns or template.schema.reads_all_columns:
        column_indices = list(range(len(template.header)))
    start = sum(len(line) + 1 for line in first_lines[:preamble_line_count])
    next_line_number = preamble_line_count + 1
    batches = itertools.chain([first_batch], batches)
    del first_batch, first_lines  # a generator's locals would keep megabytes alive
    is_empty = True
    for text in batches:
        fasta_directive = ""
        if "attributes" in template and "#" in text:  # GFF3 may end with sequences
            text, fasta_directive, _ = text.partition("##FASTA\n")
        lines, line_numbers, line_count = _extract_data_lines(
            text[start:], next_line_number, template, header_line
        )
        if len(lines):
            if len(text) < _BLOCK_CHARS or not text.endswith("\n"):
                _check_last_row(lines, line_numbers[-1], template, text.endswith("\n"))
            is_empty = False
            parsed = _parse_lines(lines, line_numbers, template, column_indices)
            columns = dict(zip(column_indices, parsed))
            yield _expand_regions(replace(template, columns=columns, line_numbers=line_numbers))
        if fasta_directive:
            break
        next_line_number += line_count
        start = 0
    if is_empty:
        yield replace(template, columns=dict.fromkeys(column_indices, pa.array([], pa.string())))


def _has_too_many_lines(path: FilePath) -> bool:
    line_counts = (text.count("\n") for text in TableSource(path).iter_batches(_BLOCK_CHARS))
    max_lines = MAX_ROWS + _MAX_PREAMBLE_LINES
    return any(total > max_lines for total in itertools.accumulate(line_counts))


def concatenate_blocks(blocks: Iterable[TextTable], path: FilePath) -> TextTable:
    """Concatenate the blocks of the table at `path`, which must have 1 to MAX_ROWS rows."""
    tables = []
    row_count = 0
    for block in blocks:
        tables.append(block)
        row_count += len(block)
        # Count a long file's lines early, so that one above the limit never fills the memory.
        is_too_long = (
            len(tables) == _BLOCKS_BEFORE_LINE_COUNT
            and Path(path).is_file()
            and _has_too_many_lines(path)
        )
        require(
            row_count <= MAX_ROWS and not is_too_long,
            f"{block.display_name} exceeds the limit of {MAX_ROWS:,} rows. Split it.",
            code="limit_exceeded",
        )
    require(
        row_count or any(table.dropped_counts for table in tables),
        f"{get_display_name(path)} has a header but no rows.",
        code="empty_input",
    )
    return tables[0] if len(tables) == 1 else TextTable.concatenate(tables)


def read_table(path: FilePath, schema: TableSchema | SchemaFamily) -> TextTable:
    return concatenate_blocks(stream_table(path, schema), path)
