"""overlap: count or list the positive pairs that cell lines have in common."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from epitool.audit.comparison import build_cell_column_names
from epitool.audit.overlap import (
    OverlapCounts,
    compute_overlap_percent,
    count_overlaps,
    deduplicate_positives,
    iter_matching_rows,
    locate_positives,
    select_overlap_inputs,
)
from epitool.errors import require
from epitool.formats.rows import Row, RowList, Rows, wrap_table_stream
from epitool.genome import IndexArray
from epitool.runtime.progress import log_info
from epitool.settings import to_tuple
from epitool.store.store import Store, StorePath

if TYPE_CHECKING:
    import pyarrow as pa


def _summarize_overlap(counts: OverlapCounts, thresholds: Sequence[float]) -> Rows:
    """Summarize the percentages over all combinations of two cell lines, per threshold."""
    rows, columns = np.triu_indices(counts.matches.shape[1], 1)
    return [
        {
            "threshold": threshold,
            "min_percent": float(percentages.min()),
            "mean_percent": float(percentages.mean()),
            "max_percent": float(percentages.max()),
        }
        for threshold, percentages in zip(
            thresholds, compute_overlap_percent(counts)[:, rows, columns]
        )
    ]


def _log_overlap_summary(
    counts: OverlapCounts, thresholds: Sequence[float], names: Sequence[str]
) -> None:
    """Log the percentages, stating what they count, since the matrix counts matches instead."""
    for index, row in enumerate(_summarize_overlap(counts, thresholds)):
        if len(names) > 2:
            message = (
                f"a mean of {row['mean_percent']:.2f}% (from {row['min_percent']:.2f}% to "
                f"{row['max_percent']:.2f}%) of the positives in the smaller of two cell lines "
                "have a match in the other"
            )
        else:
            matched = counts.matched_positives[index]
            smaller = min((0, 1), key=lambda cell: (matched[cell, cell], matched[cell, 1 - cell]))
            larger = 1 - smaller
            message = (
                f"{matched[smaller, larger]:,} of the {matched[smaller, smaller]:,} positives of "
                f"{names[smaller]!r} ({row['mean_percent']:.2f}%) have a match in "
                f"{names[larger]!r}, with {counts.matches[index, 0, 1]:,} matches in total"
            )
        log_info(f"At threshold {row['threshold']:g}, {message}.", code="overlap_summary")


def overlap(
    thresholds: Sequence[float] = (),
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    percent: bool = False,
    summary: bool = False,
) -> RowList[Row]:
    """Count the matches between the positive pairs of each two cell lines.

    Parameters
    ----------
    thresholds : sequence of float
        The overlap that both elements need, as a fraction of the shorter one. With two values, the
        larger fills the upper triangle. Default: 0.2.
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        The cell lines. Default: all that have labels.
    percent : bool
        Return the percentage of positives that have a match, in the cell line with fewer.
    summary : bool
        Return only the minimum, mean and maximum of those percentages, per threshold.

    Returns
    -------
    RowList
        By default, a square matrix of match counts, with the positive counts on the diagonal.
        A pair that matches several others is counted once for each.
    """
    with Store(store) as opened_store:
        cell_lines, thresholds = select_overlap_inputs(
            opened_store, to_tuple(cells), to_tuple(thresholds)
        )
        counts = count_overlaps(opened_store, cell_lines, thresholds)
    names = [cell.name for cell in cell_lines]
    if summary:
        require(len(names) > 1, "`summary` requires two cell lines.", code="too_few_cells")
        return RowList(_summarize_overlap(counts, thresholds))
    if len(names) > 1:
        _log_overlap_summary(counts, thresholds, names)
    if len(thresholds) > 1:
        log_info(f"Above the diagonal: threshold {thresholds[1]:g}. Below it: {thresholds[0]:g}.")
    if not percent:
        log_info(
            "The diagonal counts positive pairs. Other entries count matches, and one pair can "
            "have several; `percent=True` counts each pair once."
        )
    values = compute_overlap_percent(counts) if percent else counts.matches
    matrix = np.triu(values[-1], 1) + np.tril(values[0])
    columns = build_cell_column_names(names, ("cell",))
    return RowList(
        {"cell": name, **dict(zip(columns, row))} for name, row in zip(names, matrix.tolist())
    )


@wrap_table_stream
def overlap_matches(
    thresholds: Sequence[float] = (), *, store: StorePath = None, cells: Sequence[str] = ()
) -> Iterator["pa.Table"]:
    """List the matches between the positive pairs of each two cell lines.

    Parameters
    ----------
    thresholds : sequence of float
        As for `overlap`. The smaller value is used.
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        The cell lines. Default: all that have labels.

    Returns
    -------
    TableStream
        Arrow tables with a row per match. The columns "row" and "other_row" are 1-based.
    """
    import pyarrow as pa

    from epitool.formats.tables.writer import build_coordinate_columns

    with Store(store) as opened_store:
        cell_lines, thresholds = select_overlap_inputs(
            opened_store, to_tuple(cells), to_tuple(thresholds)
        )
        require(
            len(cell_lines) > 1, "Listing matches requires two cell lines.", code="too_few_cells"
        )
        positives = locate_positives(cell_lines, thresholds[0])
    distinct_pairs = deduplicate_positives(positives)
    has_coordinates = all(cell.record.has_coordinates for cell in cell_lines)

    def build_columns(cell_index: int, indices: IndexArray, prefix: str) -> dict[str, Any]:
        rows, enhancers, promoters = positives[cell_index]
        columns: dict[str, Any] = {}
        if has_coordinates:
            columns |= build_coordinate_columns(enhancers[indices], promoters[indices])
        columns["cell"] = pa.repeat(cell_lines[cell_index].name, len(indices))
        columns["row"] = rows[indices] + 1
        return {prefix + name: values for name, values in columns.items()}

    # An empty batch provides the header even if nothing matches.
    empty_batch = np.empty(0, int), np.empty(0, int)
    for a, b in itertools.combinations(range(len(cell_lines)), 2):
        batches = iter_matching_rows(distinct_pairs[a], distinct_pairs[b], thresholds[0])
        for i, j in itertools.chain([empty_batch], batches):
            yield pa.table(build_columns(a, i, "") | build_columns(b, j, "other_"))
