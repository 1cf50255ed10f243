"""The training data of a fit: cell lines, their split and features, and class-balanced shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epitool.errors import require
from epitool.evaluation.splits import get_training_mask
from epitool.features.base import Features
from epitool.genome import BoolArray
from epitool.genome.pairs import Pairs
from epitool.ingest.cell_lines import require_labels, require_sequence
from epitool.ingest.samples import load_stored_sample
from epitool.models.augmentation import ShardRows, make_balanced_rows
from epitool.models.base import Examples
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info
from epitool.store.cells import CellLine, has_flanks, read_labels, read_pairs
from epitool.store.entry import Entry, get_dependency_digests
from epitool.store.feature_sets import FeatureSet
from epitool.store.records import SHARDS, ShardRecord
from epitool.store.splits import read_shards, write_shards
from epitool.store.store import Store
from epitool.training.splits import Split

SHARDS_VERSION = 1


@dataclass(frozen=True, eq=False)
class TrainingData:
    cells: tuple[CellLine, ...]
    split: Split
    feature_sets: tuple[FeatureSet, ...] = ()

    @property
    def cell_names(self) -> tuple[str, ...]:
        return tuple(cell.name for cell in self.cells)

    @property
    def sources(self) -> list[Entry[Any]]:
        split_entries = [entry for name in self.cell_names for entry in self.split.sources[name]]
        return [*self.cells, *split_entries, *(features.entry for features in self.feature_sets)]

    @property
    def key_parts(self) -> tuple[list[str], tuple[str, ...]]:
        # Names matter only to a column split, which can assign equal cell lines different folds.
        names = self.cell_names if self.split.method == "column" else ()
        return [source.content_digest for source in self.sources], names

    @property
    def has_negative_rates(self) -> bool:
        """Whether every cell line records its negative sampling rate."""
        return all(cell.record.negative_rate is not None for cell in self.cells)

    def select_cells(self, names: Sequence[str]) -> "TrainingData":
        indices = [self.cell_names.index(name) for name in names]
        cells = tuple(self.cells[index] for index in indices)
        sets = tuple(self.feature_sets[index] for index in indices) if self.feature_sets else ()
        return TrainingData(cells, self.split, sets)

    def load_examples(self, store: Store, sequence: bool, samples: bool) -> Examples:
        """Concatenate the cell lines' rows, optionally with their `sequence` and `samples`."""
        cell_pairs = [read_pairs(cell, sequence=sequence, names=samples) for cell in self.cells]
        pairs = Pairs.concatenate(cell_pairs)
        cell_index = np.repeat(np.arange(len(cell_pairs)), list(map(len, cell_pairs)))
        weight = np.ones(len(pairs))
        if self.has_negative_rates:
            rates = np.array([cell.record.negative_rate for cell in self.cells], float)
            weight = np.where(pairs.labels == 1, 1, 1 / rates[cell_index])
        sets = self.feature_sets
        return Examples(
            pairs,
            Features.concatenate([features.read() for features in sets]) if sets else None,
            np.concatenate([self.split.folds[name] for name in self.cell_names]),
            weight,
            cell_index,
            tuple(load_stored_sample(store, features.entry) for features in sets if samples),
        )

    def load_shard_rows(
        self,
        store: Store,
        fold: int | None,
        training_mask: BoolArray,
        mode: str,
        reverse_complement: bool,
        seed: int,
    ) -> ShardRows:
        """Concatenate the cell lines' shards, with `pair` as an index into the training rows."""
        training_index = np.cumsum(training_mask) - 1
        shards = []
        offset = 0
        for cell in self.cells:
            entry = ensure_shards(store, cell, self.split, fold, mode, reverse_complement, seed)
            rows = read_shards(entry)
            shards.append((training_index[rows.pair + offset], rows.shift, rows.strand))
            offset += cell.record.pair_count
        return ShardRows(*map(np.concatenate, zip(*shards)))


def check_window_lengths(cells: Sequence[CellLine]) -> None:
    names = {cell.record.lengths: cell.name for cell in cells}
    summary = " and ".join(f"{name!r} has {size[0]}+{size[1]}" for size, name in names.items())
    require(
        len(names) == 1,
        f"One network requires one window size, but {summary}.",
        code="window_length_mismatch",
    )


def require_numeric_features(feature_sets: Sequence[FeatureSet]) -> None:
    for record in (feature_set.record for feature_set in feature_sets):
        require(
            record.columns,
            f"Feature set {record.set_name!r} has no numeric columns: its model learns them. "
            "Use another feature set.",
            code="missing_features",
        )


def check_augment_mode(cell: CellLine, mode: str) -> None:
    require_sequence(cell)
    require_labels(cell)
    require(
        mode != "shift" or has_flanks(cell),
        f"Augmentation mode 'shift' requires flanking sequence, but cell line {cell.name!r} has "
        "none. Use mode 'rotate', or convert it again with `genome` and `replace=True`.",
        code="missing_flanks",
    )


def ensure_shards(
    store: Store,
    cell: CellLine,
    split: Split,
    fold: int | None,
    mode: str,
    reverse_complement: bool,
    seed: int,
) -> Entry[ShardRecord]:
    """Get or build the shards of the pairs outside `fold`, or of all pairs if it is None."""
    held_out = "all-data" if fold is None else f"fold{fold}"
    name = f"{cell.name}/{split.name}/{held_out}/{mode}"
    name += "+rc" if reverse_complement else ""
    name += f"/seed{seed}" if seed else ""
    sources: list[Entry[Any]] = [cell, *split.sources[cell.name]]
    key = compute_digest(SHARDS_VERSION, name, [source.content_digest for source in sources])
    if entry := store.find_cached(SHARDS, name, key):
        log_info(f"Cache hit: the shards {name} are already built.", code="cache_hit")
        return entry
    labels = read_labels(cell)
    rows = np.flatnonzero(get_training_mask(split.folds[cell.name], fold))
    require(
        0 < labels[rows].sum() < len(rows),
        f"Cannot balance the training pairs of {cell.name!r} ({held_out}): they have one class.",
        code="single_class",
    )
    rng = np.random.default_rng([seed] if fold is None else [seed, fold])
    shard_rows = make_balanced_rows(
        rows, labels, mode, reverse_complement, min(cell.record.lengths), rng
    )
    with store.lock("shards", name), store.stage_entry(SHARDS, name) as staged:
        record = write_shards(staged, shard_rows)
        entry = staged.finalize(key, record, get_dependency_digests(sources))
        return store.find_cached(SHARDS, name, key) or store.publish(entry)
