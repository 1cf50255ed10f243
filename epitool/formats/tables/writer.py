"""Writing tables as TSV."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.formats.spreadsheet import ESCAPE_PATTERN, ESCAPE_PREFIXES, escape_cell
from epitool.formats.tables.known_schemas import COORDINATE_FIELDS
from epitool.genome.intervals import Intervals
from epitool.runtime import parallel

_ESCAPE_PREFIX_BYTES = list(ESCAPE_PREFIXES.encode())
_HEADER_TEXT_KEY = b"head"


def build_coordinate_columns(enhancers: Intervals, promoters: Intervals) -> dict[str, Any]:
    columns = []
    for anchor in (enhancers, promoters):
        columns += [
            pa.array(anchor.contigs, pa.string()).take(anchor.contig),
            anchor.start,
            anchor.end,
        ]
    return dict(zip(COORDINATE_FIELDS, columns))


def _may_need_escaping(cells: Any) -> bool:
    """Scan for control characters and escape prefixes, which is faster than ESCAPE_PATTERN."""
    offsets = np.frombuffer(cells.buffers()[1], np.int32)[
        cells.offset : cells.offset + len(cells) + 1
    ]
    data = np.frombuffer(cells.buffers()[2] or b"", np.uint8)[: offsets[-1]]
    return bool(
        offsets[0] < offsets[-1]
        and (
            data[offsets[0] :].min() < ord(" ")
            or np.isin(data.take(offsets[:-1], mode="clip"), _ESCAPE_PREFIX_BYTES).any()
        )
    )


def _format_column(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    is_text = pa.types.is_string(column.type)
    column = pc.fill_null(pc.cast(column, pa.string()), "NA")
    if (
        is_text
        and _may_need_escaping(column)
        and pc.any(pc.match_substring_regex(column, ESCAPE_PATTERN)).as_py()
    ):
        encoded = column.dictionary_encode()
        return pa.array(map(escape_cell, encoded.dictionary.to_pylist()), pa.string()).take(
            encoded.indices
        )
    return column


def _format_batch(batch: pa.RecordBatch) -> bytes:
    cells = [_format_column(column) for column in batch.columns]
    cells[-1] = pc.binary_join_element_wise(cells[-1], "\n", "")
    lines = pc.binary_join_element_wise(*cells, "\t")
    return lines.buffers()[2][
        : np.frombuffer(lines.buffers()[1], np.int32)[len(lines)]
    ].to_pybytes()


def attach_header_text(table: pa.Table, text: str) -> pa.Table:
    """Make `format_tables` write `text` instead of the line of column names."""
    return table.replace_schema_metadata({_HEADER_TEXT_KEY: text})


def format_tables(tables: Iterable[pa.Table], header: bool = True) -> Iterator[bytes]:
    """Yield TSV in chunks, with NA for null and NaN."""
    for table in tables:
        if header:
            names = "\t".join(map(escape_cell, table.column_names)).encode() + b"\n"
            yield (table.schema.metadata or {}).get(_HEADER_TEXT_KEY, names)
            header = False
        batches = table.to_batches(max(1000, 200_000 // table.num_columns))
        yield from parallel.map_parallel(_format_batch, (batch for batch in batches if len(batch)))
