"""Tables of gene expression: a column of gene names, and a numeric column per sample or unit."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.detection import get_filled_width, split_line
from epitool.formats.tables.schema import TableSchema, is_number, strip_column_name
from epitool.formats.tables.source import TableSource
from epitool.formats.tables.table import TextTable
from epitool.genome import FloatArray, StringArray

_SCHEMA = TableSchema("gene expression", ("value",))
_BATCH_CHARS = 2**22
_SAMPLE_ROWS = 200
# Of one sample's several quantities, as RSEM, Salmon and StringTie list them, the first is used.
_UNITS = ("tpm", "fpkm", "rpkm", "cpm", "abundance", "expectedcount", "counts", "count")
# Numeric columns that describe the gene, as featureCounts and RSEM write them.
_ANNOTATION_PATTERN = re.compile(
    r"chr|chrom|chromosome|start|end|stop|strand|(gene|effective|eff)?length|entrez(gene)?(id)?"
    r"|geneid|index"
)


@dataclass(frozen=True)
class ExpressionTable:
    """One sample's expression, in any unit that is proportional to abundance."""

    names: StringArray  # (rows, columns): every text column, since any may name the genes
    values: FloatArray  # not negative; NaN where missing


def _read_rows(source: TableSource) -> tuple[str, list[int], list[list[str]]]:
    """Return the delimiter, and the line number and cells of each line that is not a comment."""
    batches = source.iter_batches(_BATCH_CHARS, lambda sheets: next(iter(sheets)))
    lines = "".join(batches).split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if line.strip() and line[0] != "#"]
    require(numbers, f"{source.display_name} has no rows.", code="empty_input")
    if lines[0].startswith("#1.2"):  # GCT, whose second line gives the table's shape
        numbers = numbers[1:] or numbers
    last_line = lines[numbers[-1] - 1]
    delimiter = next((delimiter for delimiter in "\t;," if delimiter in last_line), " ")
    # A header may be written as a comment.
    previous_line = lines[numbers[0] - 2] if numbers[0] > 1 else ""
    if previous_line.count(delimiter) == last_line.count(delimiter) and delimiter != " ":
        numbers.insert(0, numbers[0] - 1)
    return delimiter, numbers, [split_line(lines[number - 1], delimiter) for number in numbers]


def _is_numeric(cells: Sequence[str]) -> bool:
    return any(cells) and 2 * sum(map(is_number, cells)) > len(cells)


def _match_sample(table: TextTable, indices: Sequence[int], name: str) -> list[int]:
    """List the columns named after a sample, ignoring case and punctuation if none is exact."""
    return [index for index in indices if table.header[index] == name] or [
        index
        for index in indices
        if strip_column_name(table.header[index]) == strip_column_name(name)
    ]


def _are_cluster_numbers(cells: Sequence[str]) -> bool:
    """Test whether a first row's numbers count from 0 or 1, as the names of clusters do."""
    numbers = sorted(int(cell) for cell in cells if cell.isdecimal())
    return len(cells) > 1 and numbers in (list(range(len(cells))), list(range(1, len(cells) + 1)))


def _choose_column(
    table: TextTable, numeric_indices: Sequence[int], sample_name: str | None
) -> int:
    index_by_name = {strip_column_name(table.header[index]): index for index in numeric_indices}
    indices = [
        index
        for index in numeric_indices
        if table.header[index]
        and not _ANNOTATION_PATTERN.fullmatch(strip_column_name(table.header[index]))
    ]
    if len(indices) == 1:
        return indices[0]
    matches = _match_sample(table, indices, sample_name) if sample_name else []
    matches = matches or [index_by_name[unit] for unit in _UNITS if unit in index_by_name][:1]
    names = ", ".join(table.header[index] for index in indices[:30])
    require(
        indices,
        f"{table.display_name} has no numeric column. Provide gene names and their expression.",
        code="missing_column",
    )
    require(
        len(matches) == 1,
        f"{table.display_name} has {len(indices)} columns of expression"
        + (f", and no single one is named {sample_name!r}" if sample_name else "")
        + f". Set `expression_column` to one of: {names}.",
        code="ambiguous_column",
    )
    return matches[0]


def _read_table(path: FilePath) -> tuple[TextTable, list[int], StringArray]:
    """Return the table, the indices of its numeric columns, and its text columns."""
    source = TableSource(path, "expression")
    delimiter, line_numbers, rows = _read_rows(source)
    sampled_rows = rows[1 : _SAMPLE_ROWS + 1] or rows
    width = max(map(get_filled_width, sampled_rows))
    sampled_columns = zip(*((row + [""] * width)[:width] for row in sampled_rows))
    numeric_indices = [index for index, cells in enumerate(sampled_columns) if _is_numeric(cells)]

    # R's write.table has no header cell for the row names.
    header = [""] * (width - len(rows[0])) + rows[0][:width]
    first_values = [header[index] for index in numeric_indices]
    has_header = (
        not header[0]
        or not all(map(is_number, first_values))
        or _are_cluster_numbers(first_values)
        or strip_column_name(header[0]) in ("gene", "geneid", "genename", "symbol")
    )
    if has_header:
        line_numbers = line_numbers[1:]
        rows = rows[1:]
    else:
        header = [f"column_{number}" for number in range(1, width + 1)]
    columns = zip(*((row + [""] * width)[:width] for row in rows))
    table = TextTable(
        source.display_name,
        _SCHEMA,
        tuple(header),
        has_header,
        delimiter,
        fields={str(index): index for index in range(width)},
        columns={index: pa.array(cells, pa.string()) for index, cells in enumerate(columns)},
        line_numbers=np.array(line_numbers, np.int64),
        dropped_counts=Counter(),
        is_columnar=source.is_columnar,
    )
    name_fields = [str(index) for index in range(width) if index not in numeric_indices]
    require(
        rows and name_fields,
        f"{table.display_name} has no column of gene symbols or Ensembl ids. Add one.",
        code="missing_column",
    )
    return table, numeric_indices, np.column_stack(list(map(table.parse_strings, name_fields)))


def _parse_values(table: TextTable, index: int) -> FloatArray:
    table = replace(table, fields={"value": index})
    values = table.parse_floats("value")
    table.reject_rows(
        (values < 0) | np.isinf(values),
        "value",
        "but expression must be TPM, RPKM, CPM or counts, and not a logarithm or a z-score",
    )
    table.log_summary(f"{len(table):,} rows with the values in {table.get_column_name('value')!r}")
    return values


def read_expression(
    path: FilePath, column: str | None = None, sample_name: str | None = None
) -> ExpressionTable:
    """Read `column`, or else the only numeric column, that of `sample_name`, or that of a unit."""
    table, numeric_indices, names = _read_table(path)
    if column:
        index = table.bind_field("value", column, "`expression_column`").fields["value"]
    else:
        index = _choose_column(table, numeric_indices, sample_name)
    return ExpressionTable(names, _parse_values(table, index))


def read_sample_expression(
    path: FilePath, group_by_sample: Mapping[str, str]
) -> dict[str, ExpressionTable]:
    """Read each sample's column, or else its group's. A sample with neither is left out."""
    table, numeric_indices, names = _read_table(path)
    # A column that is exactly the name of CD4+ does not also stand for CD4-.
    exact_names = {*group_by_sample, *group_by_sample.values()}
    tables = {}
    for sample, group in group_by_sample.items():
        indices = [
            index
            for index in numeric_indices
            if table.header[index] in (sample, group) or table.header[index] not in exact_names
        ]
        matches = _match_sample(table, indices, sample) or _match_sample(table, indices, group)
        if len(matches) == 1:
            tables[sample] = ExpressionTable(names, _parse_values(table, matches[0]))
    return tables
