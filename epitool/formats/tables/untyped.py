"""Tables whose column names are the user's own, such as count matrices and cell metadata."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.detection import BLANK_LINE_PATTERN, split_line
from epitool.formats.tables.reader import stream_table
from epitool.formats.tables.schema import SchemaFamily, TableSchema, strip_column_name
from epitool.formats.tables.table import TextTable
from epitool.settings import MAX_COLUMNS

_COMMENTED_HEADER_PATTERN = re.compile(r"# ?'?(chr|chrom|chromosome|barcode)'?\t", re.IGNORECASE)


def _detect_header(
    lines: Sequence[str], family: SchemaFamily, display_name: str
) -> tuple[TextTable, int]:
    """Take the first line that is neither blank nor a comment as the header."""
    numbered_lines = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if not re.match(f"{BLANK_LINE_PATTERN}|sep=.$", line)  # Excel's hint
        and (not line.startswith("#") or _COMMENTED_HEADER_PATTERN.match(line))
    ]
    require(
        numbered_lines,
        f"{display_name} has no rows; expected {family.description}.",
        code="empty_input",
    )
    number, line = numbered_lines[0]
    row = numbered_lines[1][1] if len(numbered_lines) > 1 else line
    delimiters = [char for char in "\t;," if char in row]
    delimiter = next(iter([char for char in delimiters if char in line] + delimiters), " ")
    # deepTools writes #'chr', 'start' and so on.
    header = [re.sub(r"^'(.*)'$", r"\1", cell) for cell in split_line(line.lstrip("# "), delimiter)]
    cells = split_line(row, delimiter)
    if len(cells) == len(header) + 1 and cells[-1]:
        header.insert(0, "")  # R's write.table has no header cell for the row names
    while len(header) > 1 and not header[-1]:
        header.pop()
    require(
        len(header) <= MAX_COLUMNS,
        f"{display_name}: {len(header):,} columns exceed the limit of {MAX_COLUMNS:,}.",
        code="limit_exceeded",
    )
    template = TextTable(
        display_name,
        family.schemas[0],
        tuple(header),
        has_header=True,
        delimiter=delimiter,
        fields={},
        columns={},
        line_numbers=np.empty(0, int),
        dropped_counts=Counter(),
    )
    return template, number


def stream_untyped_table(path: FilePath, description: str) -> Iterator[TextTable]:
    """Yield blocks with every column parsed and no field bound."""
    schema = TableSchema(description, (), reads_all_columns=True)
    return stream_table(path, schema, detect=_detect_header)


def find_column(header: Sequence[str], aliases: str) -> int | None:
    """Find the column of the first of the aliases "a|b|c", ignoring case and punctuation."""
    names = [strip_column_name(name) for name in header]
    matches = (name for name in map(strip_column_name, aliases.split("|")) if name in names)
    return next((names.index(name) for name in matches), None)
