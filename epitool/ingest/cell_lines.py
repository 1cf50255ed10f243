"""Selecting a command's stored cell lines, and the columns that tables of their pairs share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epitool.errors import require
from epitool.formats.rows import ConvertRow
from epitool.genome import IndexArray
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.runtime.progress import log_info
from epitool.store.cells import CellLine
from epitool.store.records import CELLS
from epitool.store.store import Store


def require_labels(cell: CellLine) -> None:
    require(
        cell.record.has_labels,
        f"Cell line {cell.name} has no labels. Convert a table with a label column.",
        code="missing_labels",
    )


def require_sequence(cell: CellLine) -> None:
    require(
        cell.record.has_sequence,
        f"Cell line {cell.name} has no sequence. "
        "Convert it again with `replace=True`, and `genome` or `null_genome=True`.",
        code="missing_sequence",
    )


def select_labelled_cells(
    store: Store, names: Sequence[str], is_usable: Callable[[CellLine], object], requirement: str
) -> list[CellLine]:
    """Select the named cell lines or, by default, all that have labels and pass `is_usable`.

    `requirement` describes what `is_usable` checks. If no cell line passes, all are returned, so
    that the caller's own check reports what the first one lacks.
    """
    cells = store.select(CELLS, names)
    usable_cells = [cell for cell in cells if cell.record.has_labels and is_usable(cell)]
    if names or not usable_cells:
        for cell in cells:
            require_labels(cell)
        return cells
    if skipped_names := [cell.name for cell in cells if cell not in usable_cells]:
        log_info(
            f"Skipping {', '.join(skipped_names)}: missing labels or {requirement}.",
            code="skipped_cells",
        )
    return usable_cells


def select_single_cell(store: Store, names: Sequence[str]) -> CellLine:
    cells = store.select(CELLS, names)
    require(
        len(cells) == 1,
        f"Select one cell line with `cells`: {', '.join(cell.name for cell in cells)}.",
        code="ambiguous_cell",
    )
    return cells[0]


def select_comparable_cells(store: Store, names: Sequence[str]) -> list[CellLine]:
    """Select cell lines whose pairs have the same columns."""
    cells = store.select(CELLS, names)
    sequence_only_names = [cell.name for cell in cells if not cell.record.has_coordinates]
    require(
        len(sequence_only_names) in (0, len(cells)),
        f"Cell lines without coordinates ({', '.join(sequence_only_names)}) cannot share a "
        "table with those that have them. Select with `cells`.",
        code="incomparable_cells",
    )
    return cells


def describe_cell(cell: CellLine) -> ConvertRow:
    record = cell.record
    return {
        "cell": cell.name,
        "pairs": record.pair_count,
        "positives": record.positive_count,
        "enhancers": record.element_counts[0],
        "promoters": record.element_counts[1],
        "coordinates": record.has_coordinates,
        "sequence": record.has_sequence,
        "assembly": record.assembly,
        "features": len(record.columns),
        "target": record.target,
    }


def build_pair_columns(cell: str, pairs: Pairs, rows: IndexArray) -> dict[str, Any]:
    """Build the columns that begin a table of `pairs[rows]`: coordinates, "cell" and "label".

    Pairs without coordinates get the 1-based numbers of the row and its elements instead.
    """
    # Imported here, because `train` uses this module and needs no Arrow on a cache hit.
    import pyarrow as pa

    from epitool.formats.tables.writer import build_coordinate_columns

    selected = pairs[rows]
    if pairs.has_coordinates:
        columns = build_coordinate_columns(*(anchor.pair_intervals for anchor in selected.anchors))
    else:
        columns = {"row": rows + 1}
        for name, anchor in zip(ANCHOR_NAMES, selected.anchors):
            columns[f"{name}_id"] = anchor.index + 1
    label = pa.nulls(len(rows), pa.int8()) if selected.label is None else selected.label
    return {**columns, "cell": pa.repeat(cell, len(rows)), "label": label}


def build_negative_rate_column(
    rate: float | None, row_count: int, all_rates: Sequence[float | None]
) -> dict[str, Any]:
    """Build "negative_rate", which ends a table if any of its cell lines' `all_rates` is known."""
    if all(other_rate is None for other_rate in all_rates):
        return {}
    return {"negative_rate": np.full(row_count, np.nan if rate is None else rate)}
