"""Stored splits: creation from a rule or a table's column, and extension to new cell lines.

A pair's fold never changes once it is assigned.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from epitool.errors import UserError, require
from epitool.evaluation import splits
from epitool.evaluation.splits import TRAINING, UNUSED, infer_chromosome_folds, split_by_chromosome
from epitool.genome import IntArray
from epitool.genome.assemblies import get_contig_sort_key
from epitool.genome.pairs import Pairs
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info, log_warning
from epitool.settings import DEFAULT_FOLDS, MAX_FOLDS
from epitool.store.cells import CellLine, read_pairs
from epitool.store.names import build_name_conflict_error, check_name
from epitool.store.records import CELLS, SPLITS, SplitRule
from epitool.store.splits import (
    FoldAssignment,
    SplitEntry,
    covers_single_table,
    find_covering_entry,
    list_split_entries,
    read_assigned_pairs,
    read_folds,
)
from epitool.store.store import Store

if TYPE_CHECKING:
    from epitool.ingest.joins import TableJoin


@dataclass(frozen=True)
class Split:
    name: str
    method: str
    fold_numbers: list[int]
    cells: tuple[CellLine, ...]
    sources: dict[str, list[SplitEntry]]  # cell line -> the entries that define its folds
    unsaved_folds: dict[str, IntArray]  # of cell lines without an entry, in a read-only store

    @cached_property
    def folds(self) -> dict[str, IntArray]:
        """The fold of each pair, by cell line. It is lazy, because a cache hit may not need it."""
        return self.unsaved_folds | {
            cell.name: read_folds(entries[-1], cell)
            for cell in self.cells
            if (entries := self.sources[cell.name])
        }


def _assign_chromosomes(
    pairs: Sequence[Pairs], rule: SplitRule, existing: dict[str, int]
) -> dict[str, int]:
    if rule.method == "column":
        return existing
    if rule.groups:
        return {name: fold for fold, group in enumerate(rule.groups) for name in group}
    fold_count = None if rule.fold_count is None else len(set(existing.values())) or rule.fold_count
    return existing | splits.assign_chromosome_folds(pairs, fold_count, existing)


def _assign_loci(
    store: Store, cells: Sequence[CellLine], fold_count: int, entries: Sequence[SplitEntry]
) -> list[IntArray]:
    covered = {
        cell: entry
        for cell in store.list_entries(CELLS)
        if (entry := find_covering_entry(entries, cell))
    }
    needs_sequence = not all(cell.record.has_coordinates for cell in (*cells, *covered))
    existing = [
        (read_pairs(cell, sequence=needs_sequence), read_folds(entry, cell))
        for cell, entry in covered.items()
    ]
    pairs = [read_pairs(cell, sequence=needs_sequence) for cell in cells]
    return splits.split_by_locus(pairs, fold_count, existing)


def _assign_folds(
    store: Store, cells: Sequence[CellLine], rule: SplitRule, entries: Sequence[SplitEntry] = ()
) -> FoldAssignment:
    """Assign folds to `cells`, consistently with the split's existing `entries`."""
    tables = [read_pairs(cell) for cell in cells]
    chromosomes = {
        name: k for entry in entries for name, k in entry.record.chromosome_folds.items()
    }
    if rule.method == "chromosome" or chromosomes:
        for cell in cells:
            require(
                cell.record.has_coordinates,
                f"Cell line {cell.name!r} has no coordinates, so it cannot be split by chromosome. "
                "Use the split 'locus'.",
                code="missing_coordinates",
            )
        chromosomes = _assign_chromosomes(tables, rule, chromosomes)
        folds = [split_by_chromosome(pairs, chromosomes) for pairs in tables]
    elif rule.method == "locus":
        fold_count = len(entries[0].record.folds) if entries else rule.fold_count or 0
        folds = _assign_loci(store, cells, fold_count, entries)
    elif rule.method == "column":
        existing = read_assigned_pairs(entries)
        folds = [splits.find_existing_folds(pairs.compute_hashes(), existing) for pairs in tables]
    else:
        existing = read_assigned_pairs(entries)
        folds = []
        for pairs in tables:
            folds.append(splits.split_randomly(pairs, rule.fold_count or 0, rule.seed, existing))
            existing.append((pairs.compute_hashes(), folds[-1]))
    for cell, fold in zip(cells, folds):
        if unused_count := np.count_nonzero(fold == UNUSED):
            log_warning(
                f"{unused_count:,} pairs of {cell.name!r} have no unique fold, "
                "so they are excluded from training and testing.",
                code="unassigned_pairs",
            )
    return FoldAssignment.from_folds(cells, tables, folds, chromosomes)


def create_initial_assignment(store: Store, rule: SplitRule) -> FoldAssignment:
    """Assign folds to every cell line in the store that `rule` applies to."""
    cells = store.select(CELLS)
    if rule.method == "chromosome":
        cells = [cell for cell in cells if cell.record.has_coordinates] or cells
    assignment = _assign_folds(store, cells, rule)
    fold_count = len(assignment.get_fold_numbers())
    unit = "pair" if rule.method == "random" else rule.method
    remedy = " Use the split 'locus'." if rule.method == "chromosome" else ""
    require(
        fold_count > 1,
        f"A split requires at least two folds, but the data have only one {unit}.{remedy}",
        code="too_few_folds",
    )
    if rule.fold_count and fold_count < rule.fold_count and not rule.groups:
        log_info(f"Only {fold_count} of {rule.fold_count} folds have pairs.", code="empty_folds")
    return assignment


def _lock_split(store: Store, name: str) -> contextlib.AbstractContextManager[None]:
    return store.lock("splits", name) if store.is_writable else contextlib.nullcontext()


def save_split(
    store: Store, name: str, rule: SplitRule, assign: Callable[[], FoldAssignment], replace: bool
) -> None:
    """Save the result of `assign`, unless the split exists. With `replace`, always reassign."""
    check_name("split", name)
    require(
        name not in DEFAULT_FOLDS or name == rule.method,
        f'The split name {name!r} is reserved for `by="{name}"`.',
        code="invalid_name",
    )
    with _lock_split(store, name):
        existing = store.find(SPLITS, name)
        if replace or not existing:
            assign().save(store, name, rule)
        elif existing.record.rule == rule:
            log_info(f"Cache hit: split {name!r} already exists.", code="cache_hit")
        else:
            raise build_name_conflict_error(existing)


def _choose_strictest_split(cells: Sequence[CellLine]) -> str:
    has_several_chromosomes = all(len(cell.record.chromosomes or ()) > 1 for cell in cells)
    name = "chromosome" if has_several_chromosomes else "locus"
    log_info(f"Using the {name} split, the strictest that the data allow.", code="default_split")
    return name


def _create_or_extend_split(
    store: Store, name: str, cells: Sequence[CellLine]
) -> tuple[list[SplitEntry], FoldAssignment | None]:
    """Return the split's entries, and the assignment that a read-only store could not save."""
    split = store.find(SPLITS, name)
    if not split:
        rule = SplitRule(name, DEFAULT_FOLDS[name])
        assignment = create_initial_assignment(store, rule)
        if not store.is_writable:
            return [], assignment
        split = assignment.save(store, name, rule)
    entries = list_split_entries(store, split)
    new_cells = [cell for cell in cells if not find_covering_entry(entries, cell)]
    if not new_cells:
        return entries, None
    assert split.record.rule is not None
    assignment = _assign_folds(store, new_cells, split.record.rule, entries)
    names = ", ".join(cell.name for cell in new_cells)
    log_info(f"Extended split {name!r} to the new pairs of {names}.", code="split_extended")
    if not store.is_writable:
        return entries, assignment
    return [*entries, assignment.save_extension(store, split)], None


def open_split(store: Store, name: str | None, cells: Sequence[CellLine]) -> Split:
    """Open a split, extending it to `cells`. By default, use the strictest that they allow."""
    name = name or _choose_strictest_split(cells)
    split = store.find(SPLITS, name) if name in DEFAULT_FOLDS else store.get(SPLITS, name)
    entries = list_split_entries(store, split) if split else []
    unsaved = None
    if not all(find_covering_entry(entries, cell) for cell in cells):
        with _lock_split(store, name):
            entries, unsaved = _create_or_extend_split(store, name, cells)
    unsaved_folds = {}
    sources = {}
    for cell in cells:
        if entry := find_covering_entry(entries, cell):
            sources[cell.name] = [entries[0], entry]
        elif unsaved and cell.record.pairs_digest in unsaved.folds:
            unsaved_folds[cell.name] = unsaved.folds[cell.record.pairs_digest]
            sources[cell.name] = []
        else:
            raise UserError(
                f'Split {name!r} cannot assign folds to {cell.name!r}. Use `split="locus"`.',
                code="missing_coordinates",
            )
    numbers = {number for entry in entries for number in entry.record.folds}
    numbers.update(unsaved.get_fold_numbers() if unsaved else ())
    rule = entries[0].record.rule if entries else None
    method = rule.method if rule else name
    return Split(name, method, sorted(numbers), tuple(cells), sources, unsaved_folds)


def _list_nonempty_folds(split: Split, cell: str) -> Sequence[int]:
    entries = split.sources[cell]
    if entries and covers_single_table(entries[-1]):
        return entries[-1].record.folds  # avoids reading an array
    return [number for number in split.fold_numbers if (split.folds[cell] == number).any()]


def choose_folds(
    split: Split, fold: int | str | None, cells: Sequence[str], all_by_default: bool
) -> list[int]:
    """Choose the held-out folds: `fold`, or by default all nonempty folds or only the first."""
    names = ", ".join(cells)
    nonempty = sorted({number for cell in cells for number in _list_nonempty_folds(split, cell)})
    require(
        nonempty,
        f"Split {split.name!r} assigns no pair of {names} to a fold.",
        code="no_held_out_pairs",
    )
    if fold == "all" or (fold is None and all_by_default):
        return nonempty
    if fold is None:
        if nonempty[0] != split.fold_numbers[0]:
            log_info(
                f"Holding out fold {nonempty[0]}, because fold {split.fold_numbers[0]} has no pair "
                f"of {names}.",
                code="empty_folds",
            )
        return nonempty[:1]
    require(
        str(fold).isdecimal() and int(fold) in nonempty,
        f"Invalid value {fold!r} for `fold`. Use 'all', or a fold of split {split.name!r} that has "
        f"pairs of {names}: {nonempty}.",
        code="invalid_choice",
    )
    return [int(fold)]


def create_column_rule(
    digest: str, column: str, joins: Sequence["TableJoin"], assignment: FoldAssignment
) -> SplitRule:
    """Identify a column split by its file's `digest`, its `column` and the pairs that it covers."""
    key_parts = [digest, column, [join.cell.record.pairs_digest for join in joins]]
    # One column can define several splits: -1 has two meanings, and there are two join methods.
    if any((fold == TRAINING).any() for fold in assignment.folds.values()):
        key_parts.append("with training rows")
    if any(join.is_overlap_join for join in joins):
        key_parts.append("by overlap")
    return SplitRule("column", column_digest=compute_digest(*key_parts))


def _parse_fold_values(
    column: str, raw_values: Sequence[str], minus_one_fold: int
) -> dict[str, int]:
    """Map values to folds. Integers keep their value; names are numbered in natural order."""
    # Imported on use: they load pyarrow, which a cache hit does not need.
    from epitool.formats.fold_columns import is_training_value, normalize_role_values
    from epitool.formats.tables.table import MISSING_VALUES

    values = [value.removesuffix(".0") for value in normalize_role_values(column, raw_values)]
    folds = {"-1": minus_one_fold, str(TRAINING): TRAINING}
    folds |= {value: UNUSED for value in values if value.lower() in MISSING_VALUES}
    names = sorted(set(values) - folds.keys(), key=get_contig_sort_key)
    require(
        len(names) <= MAX_FOLDS,
        f"Column {column!r} has {len(names):,} distinct values; the limit is {MAX_FOLDS:,} folds.",
        code="limit_exceeded",
    )
    training_names = [name for name in names if is_training_value(name, names)]
    test_names = [name for name in names if name not in training_names]
    is_numeric = all(name.isdecimal() and int(name) <= MAX_FOLDS for name in test_names)
    folds |= {name: int(name) if is_numeric else index for index, name in enumerate(test_names)}
    folds |= dict.fromkeys(training_names, TRAINING)
    if training_names or not is_numeric:
        mapping = [f"{name} is {folds[name]}" for name in test_names]
        mapping += [f"{name} is never held out" for name in training_names]
        log_info(f"Folds: {', '.join(mapping)}.", code="fold_mapping")
    return {raw_value: folds[value] for raw_value, value in zip(raw_values, values)}


def _map_row_folds_to_pairs(join: "TableJoin", row_folds: IntArray) -> IntArray:
    matches = join.matches
    values = row_folds.astype(float)
    min_fold = matches.aggregate(values, "min")
    max_fold = matches.aggregate(values, "max")
    fold = np.where(min_fold < max_fold, matches.assign_one_to_one(values), min_fold)
    conflicting_groups = matches.pair_group[np.isnan(fold) & matches.is_matched]
    conflicting_rows = matches.row_index[np.isin(matches.row_group, conflicting_groups)]
    is_conflicting = np.isin(np.arange(len(row_folds)), conflicting_rows)
    join.table.reject_rows(
        is_conflicting, "fold", "but another row gives the same pair another fold"
    )
    return np.nan_to_num(fold, nan=UNUSED).astype(np.int16)


def assign_unlisted_pairs(join: "TableJoin", fold: IntArray) -> IntArray:
    """Assign the pairs that a link list omits, as predicted negatives, their chromosome's fold."""
    is_unlisted = ~join.matches.is_matched
    if not join.is_link_list or not is_unlisted.any():
        return fold
    chromosomes = infer_chromosome_folds([join.pairs], [fold])
    require(
        chromosomes,
        f"{join.table.display_name} has no row for {is_unlisted.sum():,} pairs of "
        f"{join.cell.name!r}, and their folds cannot be inferred from their chromosomes. "
        "Add a row for each pair.",
        code="unlisted_pairs",
    )
    return np.where(is_unlisted, split_by_chromosome(join.pairs, chromosomes), fold)


def assign_folds_from_column(joins: Sequence["TableJoin"], minus_one_fold: int) -> FoldAssignment:
    """Assign folds from the tables' field "fold", in which -1 means `minus_one_fold`."""
    columns = [join.table.parse_strings("fold") for join in joins]
    distinct_values = sorted({value for column in columns for value in column})
    column_name = joins[0].get_column_name("fold")
    fold_by_value = _parse_fold_values(column_name, distinct_values, minus_one_fold)
    folds = []
    for join, column in zip(joins, columns):
        row_folds = np.array([fold_by_value[value] for value in column])
        folds.append(assign_unlisted_pairs(join, _map_row_folds_to_pairs(join, row_folds)))
    cells = [join.cell for join in joins]
    pairs = [join.pairs for join in joins]
    return FoldAssignment.from_folds(cells, pairs, folds, infer_chromosome_folds(pairs, folds))
