"""split: assign pairs to folds under a name."""

from collections.abc import Sequence

import numpy as np

from epitool.errors import require, require_choice
from epitool.evaluation.splits import UNUSED
from epitool.formats.files import FilePath, get_display_name
from epitool.formats.rows import RowList, SplitRow
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.genome import IntArray
from epitool.genome.assemblies import get_contig_sort_key, normalize_contig_name
from epitool.ingest.joins import join_table
from epitool.runtime.progress import log_warning
from epitool.settings import DEFAULT_FOLDS, MAX_FOLDS, check_range, to_tuple
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import CELLS, SplitRule
from epitool.store.store import Store, StorePath
from epitool.training.splits import (
    assign_folds_from_column,
    create_column_rule,
    create_initial_assignment,
    open_split,
    save_split,
)


def _parse_groups(text: str) -> tuple[tuple[str, ...], ...]:
    parsed = (
        tuple(normalize_contig_name(name.strip()) for name in group.split(",") if name.strip())
        for group in text.split(";")
    )
    groups = tuple(filter(None, parsed))
    names = [name for group in groups for name in group]
    require(
        len(groups) > 1,
        f"`groups` must have at least two groups, as in 'chr1,chr3;chr2,chr4', not {text!r}.",
        code="too_few_folds",
    )
    require(
        len(names) == len(set(names)),
        f"`groups` lists a chromosome more than once: {text!r}.",
        code="duplicate_name",
    )
    return groups


def _save_column_split(
    store: Store, name: str, table: FilePath, column: str, cells: Sequence[str], replace: bool
) -> list[CellLine]:
    """Save the split that `column` defines, and return the cell lines that `table` covers."""
    digest, joins = join_table(store, table, cells, {"fold": column}, "exact")
    assignment = assign_folds_from_column(joins, UNUSED)
    folds = np.concatenate(list(assignment.folds.values()))
    require(
        len(np.unique(folds[folds != UNUSED])) > 1,
        f"Column {column!r} defines fewer than two folds, so none can be held out.",
        code="too_few_folds",
    )
    if unused_count := np.count_nonzero(folds == UNUSED):
        log_warning(
            f"{unused_count:,} pairs have no fold in {get_display_name(table)}, "
            "so they are excluded from training and testing.",
            code="unassigned_pairs",
        )
    rule = create_column_rule(digest, column, joins, assignment)
    save_split(store, name, rule, lambda: assignment, replace)
    return [join.cell for join in joins]


def _summarize_folds(name: str, by: str, cell: CellLine, fold: IntArray) -> list[SplitRow]:
    all_pairs = read_pairs(cell)
    rows = []
    for number in np.unique(fold).tolist():
        pairs = all_pairs[fold == number]
        row = SplitRow(split=name, cell=cell.name, fold=number, pairs=len(pairs))
        row["positives"] = None if pairs.label is None else int(pairs.label.sum())
        if by == "chromosome":
            chromosomes = pairs.enhancer.pair_intervals.get_used_contigs()
            row["chromosomes"] = ",".join(sorted(chromosomes, key=get_contig_sort_key))
        rows.append(row)
    return rows


def split(
    name: str | None = None,
    *,
    store: StorePath = None,
    by: str | None = None,
    folds: int | str | None = None,
    groups: str | None = None,
    table: TableInput | None = None,
    fold_column: str | None = None,
    cells: Sequence[str] = (),
    seed: int = 0,
    replace: bool = False,
) -> RowList[SplitRow]:
    """Assign pairs to folds, and store the assignment under a name.

    Parameters
    ----------
    name : str, optional
        The split's name. Default: derived from `by` and `folds`.
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    by : {"chromosome", "locus", "random", "column"}, optional
        The method. Default: "column" with `table`, else `name` if it is a method, else
        "chromosome".
    folds : int or "all", optional
        The number of folds; "all" makes one per chromosome. Default: 5, or 10 for "random".
    groups : str, optional
        The chromosomes of each fold, as in "chr1,chr3;chr2,chr4".
    table : path or table, optional
        A table of pairs with a fold column.
    fold_column : str, optional
        The fold column of `table`. Default: "fold".
    cells : sequence of str
        The cell lines to report, and to join `table` to. Default: all.
    seed : int
        The seed of a random split.
    replace : bool
        Whether to overwrite an existing split, reassigning all current cell lines.

    Returns
    -------
    list of dict
        The numbers of pairs and positives, a row per cell line and fold.
    """
    table = to_table_path(table, "table")
    cells = to_tuple(cells)
    by = by or ("column" if table else name if name in DEFAULT_FOLDS else "chromosome")
    name = name or "-".join(filter(None, (by, str(folds or "") or ("groups" if groups else ""))))
    require_choice("by", by, [*DEFAULT_FOLDS, "column"])
    require(
        (by == "column") == bool(table),
        '`by="column"` and `table` require each other.',
        code="conflicting_options",
    )
    require(table or not fold_column, "`fold_column` requires `table`.", code="conflicting_options")
    require(
        not groups or (by == "chromosome" and not folds),
        '`groups` requires `by="chromosome"`, and excludes `folds`.',
        code="conflicting_options",
    )
    require(
        folds is None
        or (folds == "all" and by == "chromosome")
        or (str(folds).isdecimal() and 1 < int(folds) <= MAX_FOLDS),
        f"`folds` must be from 2 to {MAX_FOLDS:,}, or 'all' with `by=\"chromosome\"`, not {folds}.",
        code="out_of_range",
    )
    check_range("seed", seed)
    with Store(store) as opened:
        selected = [
            cell
            for cell in opened.select(CELLS, cells)
            if by != "chromosome" or cell.record.has_coordinates
        ]
        if table:
            column = fold_column or "fold"
            selected = _save_column_split(opened, name, table, column, cells, replace)
        else:
            fold_count = None if folds == "all" else int(folds or DEFAULT_FOLDS[by])
            chromosomes = _parse_groups(groups) if groups else ()
            rule = SplitRule(by, fold_count, chromosomes, seed if by == "random" else 0)
            save_split(opened, name, rule, lambda: create_initial_assignment(opened, rule), replace)

        cell_folds = open_split(opened, name, selected).folds
        return RowList(
            row
            for cell in selected
            for row in _summarize_folds(name, by, cell, cell_folds[cell.name])
        )
