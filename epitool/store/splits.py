"""Serialization of splits, and of the class-balanced shards of their training folds.

Folds are keyed by the digest of a cell line's pairs, which excludes the labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epitool.evaluation.splits import UNUSED
from epitool.genome import IntArray
from epitool.genome.pairs import Pairs
from epitool.models.augmentation import SHARD_SIZE, ShardRows
from epitool.runtime.digests import compute_digest
from epitool.store.arrays import ArrayLayout
from epitool.store.cells import CellLine
from epitool.store.entry import Entry, StagedEntry, get_dependency_digests
from epitool.store.records import EXTENSIONS, SPLITS, EntryKind, ShardRecord, SplitRecord, SplitRule
from epitool.store.store import Store

# A split's initial entry, or one of its extensions to cell lines added later.
type SplitEntry = Entry[SplitRecord]


def _compute_cell_specific_key(cell: CellLine) -> str:
    """Key by name too: a fold column can assign equal pairs differently in two cell lines."""
    return compute_digest(cell.record.pairs_digest, cell.name)


@dataclass(frozen=True)
class FoldAssignment:
    """The folds of one or more cell lines."""

    folds: dict[str, IntArray]  # pairs digest -> fold of each pair
    identities: dict[str, IntArray]  # pairs digest -> hash of each pair
    chromosomes: dict[str, int]  # chromosome -> fold

    @classmethod
    def from_folds(
        cls,
        cells: Sequence[CellLine],
        pairs: Sequence[Pairs],
        folds: Sequence[IntArray],
        chromosomes: dict[str, int],
    ) -> "FoldAssignment":
        folds_by_key: dict[str, IntArray] = {}
        identities = {}
        for cell, cell_pairs, fold in zip(cells, pairs, folds):
            key = cell.record.pairs_digest
            if not np.array_equal(folds_by_key.get(key, fold), fold):
                key = _compute_cell_specific_key(cell)
            folds_by_key[key] = fold
            identities[key] = cell_pairs.compute_hashes()
        return cls(folds_by_key, identities, chromosomes)

    def get_fold_numbers(self) -> list[int]:
        numbers = {int(number) for fold in self.folds.values() for number in np.unique(fold)}
        return sorted(number for number in numbers if number > UNUSED)

    def save(self, store: Store, name: str, rule: SplitRule) -> SplitEntry:
        return self._publish(store, SPLITS, name, rule, [])

    def save_extension(self, store: Store, split: SplitEntry) -> SplitEntry:
        name = compute_digest(split.name, split.content_digest, list(self.folds))
        return self._publish(store, EXTENSIONS, name, None, [split])

    def _publish(
        self,
        store: Store,
        kind: EntryKind[SplitRecord],
        name: str,
        rule: SplitRule | None,
        sources: Sequence[SplitEntry],
    ) -> SplitEntry:
        with store.stage_entry(kind, name) as staged:
            for key, fold in self.folds.items():
                staged.write_array(f"fold_{key}", fold)
                staged.write_array(f"identity_{key}", self.identities[key])
            record = SplitRecord(rule, tuple(self.get_fold_numbers()), self.chromosomes)
            dependencies = get_dependency_digests(sources)
            return store.publish(staged.finalize(compute_digest(rule), record, dependencies))


def list_split_entries(store: Store, split: SplitEntry) -> list[SplitEntry]:
    """List the split's initial entry, then its extensions."""
    extensions = [
        extension
        for extension in store.list_entries(EXTENSIONS)
        if extension.dependencies.get(split.reference) == split.content_digest
    ]
    return [split, *extensions]


def find_covering_entry(entries: Sequence[SplitEntry], cell: CellLine) -> SplitEntry | None:
    array_name = f"fold_{cell.record.pairs_digest}"
    return next((entry for entry in entries if array_name in entry.array_digests), None)


def covers_single_table(entry: SplitEntry) -> bool:
    return sum(name.startswith("fold_") for name in entry.array_digests) == 1


def read_folds(entry: SplitEntry, cell: CellLine) -> IntArray:
    folds = entry.read_optional_array(f"fold_{_compute_cell_specific_key(cell)}")
    return entry.read_array(f"fold_{cell.record.pairs_digest}") if folds is None else folds


def read_assigned_pairs(entries: Sequence[SplitEntry]) -> list[tuple[IntArray, IntArray]]:
    """Read the pair hashes and folds of every table in `entries`, removed cell lines included."""
    return [
        (entry.read_array(name.replace("fold_", "identity_")), entry.read_array(name))
        for entry in entries
        for name in entry.array_digests
        if name.startswith("fold_")
    ]


def write_shards(staged: StagedEntry[ShardRecord], rows: ShardRows) -> ShardRecord:
    """Write the records so that each Zarr chunk is one balanced shard."""
    layout = ArrayLayout(["record"], chunk_rows=SHARD_SIZE)
    staged.write_array("pair", rows.pair, layout)
    staged.write_array("shift", rows.shift, layout)
    staged.write_array("strand", rows.strand, layout)
    return ShardRecord(len(rows.pair))


def read_shards(entry: Entry[ShardRecord]) -> ShardRows:
    return ShardRows(*(entry.read_array(name) for name in ("pair", "shift", "strand")))
