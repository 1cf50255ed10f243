"""The extra columns of a variant table, which `link` appends to its rows."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from epitool.formats.fine_mapping import find_distinct_rows
from epitool.formats.rows import create_untyped_field
from epitool.formats.tables.table import TextTable
from epitool.formats.variants import Variants
from epitool.genome import IndexArray

_IDENTIFYING_FIELDS = ("chrom", "pos", "start", "end", "name", "location", "last")


def _list_extra_columns(table: TextTable | None) -> list[int]:
    """List the named columns but the variant's position and name. A VCF has none."""
    if table is None or not table.has_header or "ref" in table.schema.fields:
        return []
    identifying = {table.fields.get(field) for field in _IDENTIFYING_FIELDS}
    return [index for index in table.columns if index not in identifying and table.header[index]]


def _join_distinct_cells(column: pa.Array, first_rows: IndexArray, groups: IndexArray) -> pa.Array:
    """Return a cell per group, with the group's distinct values separated by commas."""
    cells = column.take(first_rows)
    differing_rows = np.flatnonzero(np.asarray(column) != np.asarray(cells)[groups])
    if not len(differing_rows):
        return cells
    values = [{cell: None} for cell in cells.to_pylist()]
    for group, cell in zip(groups[differing_rows], column.take(differing_rows).to_pylist()):
        values[group][cell] = None
    return pa.array([",".join(filter(None, distinct)) for distinct in values], pa.string())


def merge_repeated_rows(variants: Variants) -> Variants:
    """Merge the rows of one variant, trait, set and posterior, such as VEP's row per transcript."""
    first_rows, groups = find_distinct_rows(variants)
    table = variants.table
    if table is None or len(first_rows) == len(variants):
        return variants
    merged_table = table.take(first_rows)
    columns = {
        index: _join_distinct_cells(table.columns[index], first_rows, groups)
        for index in _list_extra_columns(table)
    }
    merged_table = replace(merged_table, columns=merged_table.columns | columns)
    return replace(variants[first_rows], table=merged_table)


def append_variant_columns(output: pa.Table, variants: Variants, rows: IndexArray) -> pa.Table:
    """Append the extra columns of the variants at `rows`. A used name gets the prefix "input_"."""
    sample_index = output.schema.get_field_index("sample")
    for index in _list_extra_columns(variants.table):
        assert variants.table is not None
        name = variants.table.header[index]
        while name.lower() in map(str.lower, output.column_names):
            name = f"input_{name}"
        cells = replace(
            variants.table,
            fields={"extra": index},
            columns={index: variants.table.columns[index].take(rows)},
        )
        output = output.append_column(
            create_untyped_field(name), pa.array(cells.parse_strings("extra"), pa.string())
        )
    if sample_index < 0:
        return output
    # With many samples, "sample" remains the last column.
    return output.remove_column(sample_index).append_column("sample", output["sample"])
