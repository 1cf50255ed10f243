"""Loop lists, and filtering their rows by FDR, score or label."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.pair_tables import (
    add_bin_anchors,
    bind_bedpe_labels,
    drop_invalid_rows,
    drop_mirrored_rows,
    parse_anchors,
)
from epitool.formats.tables.known_schemas import BEDPE, PAIRS
from epitool.formats.tables.reader import concatenate_blocks, stream_table
from epitool.formats.tables.schema import strip_column_name
from epitool.formats.tables.table import TextTable, format_count
from epitool.genome import FloatArray
from epitool.genome.intervals import Intervals
from epitool.runtime.progress import log_info
from epitool.settings import LOOP_FDR

# These match stripped column names, after removing _LOG10_PATTERN.
_FDR_PATTERN = re.compile(
    r".*(fdr|qval|padj|adj(usted)?p|pval(ue)?adj|benjamini|bonferroni).*|(mango)?q"
)
_P_VALUE_PATTERN = re.compile(r".*pval.*|(mango)?p")
_LOG10_PATTERN = re.compile(r"(neg|minus|m|n)?log10")
_MIN_ROWS_FOR_IDS = 10  # from this row count on, integers that never repeat are IDs, not counts
_CHICAGO_MIN_SCORE = 5.0  # the threshold that CHiCAGO's authors recommend


@dataclass(frozen=True)
class LoopFilter:
    """The user's overrides of a schema's default filter."""

    max_fdr: float | None = None
    min_score: float | None = None
    column: str | None = None  # holds the score if `min_score` is set, and otherwise the FDR

    def __post_init__(self) -> None:
        require(
            self.max_fdr is None or 0 <= self.max_fdr <= 1,
            f"`loop_fdr` must be from 0 to 1, not {self.max_fdr}.",
            code="out_of_range",
        )


def _find_columns(table: TextTable, pattern: re.Pattern[str]) -> list[int]:
    """Find matching columns: linear ones, or else log10 ones. Other logarithms are ambiguous."""
    names = {
        index: name
        for index, name in enumerate(map(strip_column_name, table.header))
        if pattern.fullmatch(_LOG10_PATTERN.sub("", name))
    }
    linear_indices = [index for index, name in names.items() if "log" not in name]
    return linear_indices or [index for index, name in names.items() if "log10" in name]


def _is_mango(table: TextTable) -> bool:
    """Detect Mango and hichipper, which end a BEDPE row with a read pair count and its FDR."""
    width = len(table.header)
    if width not in (8, 9):
        return False
    table = replace(table, fields={"count": width - 2, "fdr": width - 1})
    is_bound = table.match_pattern("fdr", r"^[01]([.,]0*)?$")
    is_fraction = table.match_pattern("fdr", r"(?i)^(0[.,]\d+|\d([.,]\d+)?e-\d+)$") & ~is_bound
    are_ids = len(table.factorize("count")[0]) == len(table) >= _MIN_ROWS_FOR_IDS
    are_counts = table.match_pattern("count", r"^\d+$").all() and not are_ids
    return bool(are_counts and is_fraction.any() and (is_fraction | is_bound).all())


def _find_fdr_column(table: TextTable) -> int | None:
    """Find the index of the FDR column, in a table whose schema names none."""
    if table.schema.is_prefiltered or "label" in table or "called" in table:
        return None
    if table.schema is BEDPE:
        return len(table.header) - 1 if _is_mango(table) else None
    indices = _find_columns(table, _FDR_PATTERN)
    require(
        len(indices) < 2,
        f"{table.display_name} has several FDR columns: "
        f"{', '.join(table.header[index] for index in indices)}. Choose one with `loop_column`.",
        code="ambiguous_column",
    )
    # A p-value above the threshold would be above it after any correction too.
    indices = indices or _find_columns(table, _P_VALUE_PATTERN)
    return indices[0] if len(indices) == 1 else None


def _parse_fdr(table: TextTable) -> tuple[FloatArray, str]:
    """Parse each row's FDR. Also return the column's description for messages."""
    values = table.parse_floats("fdr")
    name = table.get_column_name("fdr")
    if "log10" in strip_column_name(name):
        return 10.0 ** -np.abs(values), f"an FDR, by {name},"
    table.reject_rows(
        (values < 0) | (values > 1),
        "fdr",
        "which is not a probability. To filter by score, pass `loop_column` and `loop_score`",
    )
    return values, name


def _bind_filter_column(table: TextTable, loop_filter: LoopFilter) -> TextTable:
    column = loop_filter.column
    field = "loop_score"
    if "before_scores" in table:
        score_columns = table.header[table.fields["before_scores"] + 1 :]
        require(
            column or len(score_columns) == 1,
            f"{table.display_name} has scores for {', '.join(score_columns[:20])}. "
            "Choose one with `loop_column`.",
            code="ambiguous_column",
        )
        column = column or score_columns[0]
    elif loop_filter.min_score is None:
        field = "fdr"
    elif not column and "loop_score" not in table:
        column = "score"
    return table.bind_field(field, column, "`loop_column`") if column else table


def _filter_rows(table: TextTable, loop_filter: LoopFilter, fdr_index: int | None) -> TextTable:
    if fdr_index is not None:
        table = replace(table, fields={**table.fields, "fdr": fdr_index})
    table = _bind_filter_column(table, loop_filter)
    max_fdr = loop_filter.max_fdr
    if "loop_score" in table:
        min_score = _CHICAGO_MIN_SCORE if loop_filter.min_score is None else loop_filter.min_score
        reason = f"with {table.get_column_name('loop_score')} below {min_score:g} (`loop_score`)"
        table = table.drop_rows(~(table.parse_floats("loop_score") >= min_score), reason)
        if max_fdr is None:
            return table
    if "fdr" not in table:
        require(
            max_fdr is None,
            f"`loop_fdr={max_fdr}` needs an FDR column, but {table.display_name} has none. "
            "Name it with `loop_column`.",
            code="missing_column",
        )
        return table
    if max_fdr is None:
        max_fdr = table.schema.max_fdr or LOOP_FDR
    fdr, description = _parse_fdr(table)
    return table.drop_rows(fdr > max_fdr, f"with {description} above {max_fdr:g} (`loop_fdr`)")


def _drop_negatives(table: TextTable) -> TextTable:
    labeled = bind_bedpe_labels(table, {0, 1}) or table
    for field in ("label", "called"):
        if field in labeled:
            return labeled.drop_rows(labeled.parse_labels(field) == 0, "labelled 0")
    return table


def _parse_loop_anchors(table: TextTable) -> tuple[Intervals, Intervals]:
    """Parse anchors. FitHiChIP's browser files give only 2 bp around each bin's midpoint."""
    anchors = parse_anchors(table)
    if not all((anchor.end - anchor.start == 2).all() for anchor in anchors):
        return anchors
    anchors = parse_anchors(add_bin_anchors(table, [anchor.start + 1 for anchor in anchors]))
    bin_size = anchors[0].end[0] - anchors[0].start[0]
    log_info(
        f"{table.display_name}: its 2 bp anchors are bin midpoints; using bins of {bin_size:,} bp.",
        code="anchors_widened",
    )
    return anchors


def read_loops(
    path: FilePath, loop_filter: LoopFilter | None = None
) -> tuple[Intervals, Intervals]:
    """Read the two anchors of each row that passes the filter and is not labeled 0."""
    loop_filter = loop_filter or LoopFilter()
    family = replace(PAIRS, description="a list of loops")
    blocks = map(drop_invalid_rows, stream_table(path, family))
    first_block = next(blocks)
    is_score_only = loop_filter.min_score is not None and loop_filter.max_fdr is None
    is_column_known = "fdr" in first_block or loop_filter.column or is_score_only
    fdr_index = None if is_column_known else _find_fdr_column(first_block)
    # A table of all tested pairs can be large, so filter each block as it is read.
    filtered_blocks = (
        _filter_rows(block, loop_filter, fdr_index)
        for block in itertools.chain([first_block], blocks)
    )
    table = drop_mirrored_rows(_drop_negatives(concatenate_blocks(filtered_blocks, path)))
    usage = format_count(len(table), "loop")
    if not any(field in table for field in ("fdr", "loop_score", "label", "called")):
        usage += ", with no significance filter (`loop_column` names a column for one)"
    table.log_summary(usage)
    return _parse_loop_anchors(table)
