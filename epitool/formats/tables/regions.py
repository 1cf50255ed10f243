"""Regions that are written in one cell, such as chr1:100-200, chr1-100-200 or chr1_100_200."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.formats.tables.schema import REGION_PATTERN, TableSchema
from epitool.formats.tables.table import TextTable
from epitool.genome.intervals import Intervals

_SAMPLE_ROWS = 20
_REGION = re.compile(REGION_PATTERN)
_REGION_LIST = TableSchema("a list of regions", ("region",))


def is_region(cell: str) -> bool:
    """Test for a region. A date such as 2020-01-31 and a name such as peak_7_2 are not."""
    match = _REGION.match(cell)
    if not match or re.fullmatch(r"\d{3,}\W.*|\d+([,.]\d{3})+", cell.strip()):
        return False
    start, end = (int(re.sub(r"\D", "", match[name])) for name in ("start", "end"))
    return start <= end and end > 31


def are_regions(cells: Sequence[str]) -> bool:
    """Test whether most of a column's first cells are regions."""
    sample = cells[:_SAMPLE_ROWS]
    return 2 * sum(map(is_region, sample)) > len(sample)


def find_region_columns(table: TextTable) -> list[int]:
    """List the indices of the parsed columns that hold regions."""
    return [
        index
        for index, column in sorted(table.columns.items())
        if are_regions(column[:_SAMPLE_ROWS].to_pylist())
    ]


def expand_region(table: TextTable, field: str, prefix: str = "") -> TextTable:
    """Split the regions in `field` into the fields chrom, start and end, each after `prefix`.

    The numbers are kept as written, since single-cell tools copy them from a BED file.
    """
    groups = pc.extract_regex(table.get_column(field), REGION_PATTERN)
    problem = "which is not a region such as chr1:100-200"
    table.reject_rows(np.asarray(groups.is_null()), field, problem)
    for name in ("chrom", "start", "end"):
        table = table.add_column(prefix + name, groups.field(name))
    return table


def parse_regions(names: Sequence[str] | pa.Array, display_name: str) -> Intervals:
    """Parse a list of regions, such as a matrix's row names. An error gives the 1-based row."""
    table = TextTable(
        display_name,
        _REGION_LIST,
        header=("the name",),
        has_header=False,
        delimiter="\t",
        fields={"region": 0},
        columns={0: pa.array(names, pa.string())},
        line_numbers=np.arange(len(names)) + 2,
        dropped_counts=Counter(),
        is_columnar=True,
    )
    return expand_region(table, "region").parse_intervals()
