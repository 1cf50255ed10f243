"""Enhancer-promoter pairs, stored as indices into distinct elements."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from zlib import crc32

import numpy as np

from epitool.errors import UserError
from epitool.genome import BoolArray, DnaArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import GlobalCoordinates, Intervals, factorize_keys, hash_integers
from epitool.settings import ENHANCER_LENGTH, PROMOTER_LENGTH

ANCHOR_NAMES = ("enhancer", "promoter")
# Bases stored on each side of a sequence window, so that shift augmentation reads real sequence.
FLANK_LENGTH = 200


@dataclass(frozen=True)
class Elements:
    """One anchor of a pair table. `index` has a row per pair, the other arrays one per element."""

    index: IndexArray
    identity: IntArray  # uint64 hash of the coordinates, or of the sequence if there are none
    length: int  # of the sequence window, even if `sequence` is None
    intervals: Intervals | None = None
    sequence: DnaArray | None = None  # (elements, length)
    flank: DnaArray | None = None  # (elements, 2 * FLANK_LENGTH): left, then right

    @classmethod
    def from_intervals(
        cls, rows: Intervals, length: int, distinct_contigs: Collection[str] = ()
    ) -> Self:
        """Deduplicate an interval per pair. `distinct_contigs` are not merged with aliases."""
        hashes = rows.compute_hashes()
        if distinct_contigs:
            salts = [
                crc32(name.encode()) if name in distinct_contigs else 0 for name in rows.contigs
            ]
            hashes = hashes + np.array(salts, np.uint64)[rows.contig]
        first_rows, index = factorize_keys(hashes)
        return cls(index, hashes[first_rows], length, rows[first_rows])

    @classmethod
    def concatenate(cls, blocks: Sequence["Elements"]) -> Self:
        def concatenate_field(name: str, concatenate: Any = np.concatenate) -> Any:
            values = [getattr(block, name) for block in blocks]
            return None if any(value is None for value in values) else concatenate(values)

        offsets = np.cumsum([0] + [len(block.identity) for block in blocks])
        return cls(
            np.concatenate([block.index + offset for block, offset in zip(blocks, offsets)]),
            concatenate_field("identity"),
            blocks[0].length,
            concatenate_field("intervals", Intervals.concatenate),
            concatenate_field("sequence"),
            concatenate_field("flank"),
        )

    @property
    def required_intervals(self) -> Intervals:
        if self.intervals is None:
            raise UserError(
                "Coordinates are required, but these pairs were converted from sequence alone.",
                code="missing_coordinates",
            )
        return self.intervals

    @property
    def required_sequence(self) -> DnaArray:
        if self.sequence is None:
            raise UserError(
                "Sequence is required. Convert the pairs with `genome` or `null_genome`.",
                code="missing_sequence",
            )
        return self.sequence

    @property
    def pair_intervals(self) -> Intervals:
        """One interval per pair."""
        return self.required_intervals[self.index]


@dataclass(frozen=True)
class Pairs:
    enhancer: Elements
    promoter: Elements
    label: IntArray | None = None  # int8
    names: dict[str, StringArray] = field(default_factory=dict)  # such as promoter_name
    negative_rate: float | None = None  # the sampled fraction of all negatives, if known

    def __len__(self) -> int:
        return len(self.enhancer.index)

    def __getitem__(self, rows: Any) -> Self:
        return replace(
            self,
            enhancer=replace(self.enhancer, index=self.enhancer.index[rows]),
            promoter=replace(self.promoter, index=self.promoter.index[rows]),
            label=None if self.label is None else self.label[rows],
            names={name: values[rows] for name, values in self.names.items()},
        )

    @classmethod
    def from_intervals(
        cls,
        enhancers: Intervals,
        promoters: Intervals,
        label: IntArray | None = None,
        lengths: Sequence[int] = (ENHANCER_LENGTH, PROMOTER_LENGTH),
    ) -> Self:
        enhancer = Elements.from_intervals(enhancers, lengths[0])
        promoter = Elements.from_intervals(promoters, lengths[1])
        return cls(enhancer, promoter, label)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        if len(blocks) == 1:
            return blocks[0]
        columns = dict.fromkeys(name for block in blocks for name in block.names)
        return cls(
            Elements.concatenate([block.enhancer for block in blocks]),
            Elements.concatenate([block.promoter for block in blocks]),
            np.concatenate([block.labels for block in blocks]),
            {
                name: np.concatenate([block.get_text_column(name) for block in blocks])
                for name in columns
            },
        )

    def get_text_column(self, name: str) -> StringArray:
        """Return a column of `names`, or empty strings if the table had no such column."""
        return self.names[name] if name in self.names else np.full(len(self), "", object)

    @property
    def anchors(self) -> tuple[Elements, Elements]:
        return self.enhancer, self.promoter

    @property
    def has_coordinates(self) -> bool:
        return self.enhancer.intervals is not None

    @property
    def labels(self) -> IntArray:
        if self.label is None:
            raise UserError(
                "Labels are required. Convert a table that has a label column.",
                code="missing_labels",
            )
        return self.label

    def compute_hashes(self) -> IntArray:
        """Return a uint64 per pair that is equal for the same two elements in any cell line."""
        enhancer, promoter = (anchor.identity[anchor.index] for anchor in self.anchors)
        return hash_integers(hash_integers(enhancer) + promoter)

    def get_chromosomes(self) -> set[str]:
        enhancer, promoter = (anchor.pair_intervals.get_chromosomes() for anchor in self.anchors)
        return enhancer | promoter

    def get_midpoints(self, coordinates: GlobalCoordinates) -> tuple[IntArray, IntArray]:
        """Return each pair's enhancer and promoter midpoints in global coordinates."""
        enhancer, promoter = (
            coordinates.get_midpoints(anchor.required_intervals)[anchor.index]
            for anchor in self.anchors
        )
        return enhancer, promoter

    def is_intrachromosomal(self) -> BoolArray:
        coordinates = GlobalCoordinates()
        enhancer, promoter = (
            coordinates.get_offsets(anchor.required_intervals)[anchor.index]
            for anchor in self.anchors
        )
        return enhancer == promoter

    def compute_distances(self) -> FloatArray:
        """Return the distances between midpoints in bases, infinite across chromosomes."""
        enhancer, promoter = self.get_midpoints(GlobalCoordinates())
        return np.where(self.is_intrachromosomal(), np.abs(enhancer - promoter), np.inf)
