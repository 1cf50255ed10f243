"""Feature matrices with typed columns, and the lazily read DNA that some models use instead."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from epitool.features.monotonicity import MONOTONE_DIRECTIONS
from epitool.genome import Array, BoolArray, DnaArray, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import factorize_keys
from epitool.genome.pairs import Elements, Pairs
from epitool.genome.sequence import Genome
from epitool.runtime import parallel
from epitool.sample.sample import get_track_role

_REGION_BLOCK_SIZE = 1024  # regions held in memory at a time


@dataclass(frozen=True)
class SequenceRegions:
    """Variable-length DNA for one anchor of each pair. Pairs that share an element share it."""

    index: IndexArray  # the region of each pair
    lengths: IntArray  # per region
    read: Callable[[int], DnaArray]  # returns a region's sequence

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, index=self.index[rows])

    @classmethod
    def from_genome(cls, elements: Elements, genome: Genome, margin: int) -> Self:
        """Extend each element by `margin` bases on both sides, clipped to its contig."""
        intervals = elements.required_intervals
        chroms = intervals.chrom
        starts = np.maximum(intervals.start - margin, 0)
        ends = np.minimum(intervals.end + margin, genome.get_contig_lengths(intervals))

        def read_region(region: int) -> DnaArray:
            return genome.fetch_range(chroms[region], int(starts[region]), int(ends[region]))

        return cls(elements.index, ends - starts, read_region)

    @classmethod
    def from_windows(cls, elements: Elements) -> Self:
        windows = elements.required_sequence
        return cls(elements.index, np.full(len(windows), elements.length), windows.__getitem__)

    @classmethod
    def from_concatenated(cls, index: IndexArray, bases: DnaArray, ends: IntArray) -> Self:
        """Wrap the concatenated sequences of all regions. `ends` are their end offsets."""
        lengths = np.diff(ends, prepend=0)
        starts = ends - lengths
        return cls(index, lengths, lambda region: bases[starts[region] : ends[region]])

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        region_counts = [len(chunk.lengths) for chunk in chunks]
        offsets = np.cumsum([0, *region_counts[:-1]])
        chunk_indices = np.repeat(np.arange(len(chunks)), region_counts)

        def read_region(region: int) -> DnaArray:
            chunk_index = chunk_indices[region]
            return chunks[chunk_index].read(region - offsets[chunk_index])

        index = np.concatenate([chunk.index + offset for chunk, offset in zip(chunks, offsets)])
        return cls(index, np.concatenate([chunk.lengths for chunk in chunks]), read_region)

    def drop_unused(self) -> Self:
        """Keep only the regions that a pair refers to, in order of first use."""
        first_rows, index = factorize_keys(self.index)
        regions = self.index[first_rows]
        return type(self)(index, self.lengths[regions], lambda region: self.read(regions[region]))

    def iter_blocks(self) -> Iterator[list[DnaArray]]:
        """Yield the sequences of all regions, in order."""
        for block in parallel.split_range(len(self.lengths), _REGION_BLOCK_SIZE):
            yield [self.read(region) for region in range(block.start, block.stop)]

    def map_to_pairs(self, function: Callable[[list[DnaArray]], Array]) -> FloatArray:
        """Return a float32 row per pair. `function` receives each region once, in blocks."""
        regions = self.drop_unused()
        rows = [function(block).astype(np.float32) for block in regions.iter_blocks()]
        return np.concatenate(rows)[regions.index]


class FeatureColumn(NamedTuple):
    """The identity of a feature. Stores and model cards serialize the four fields as an array."""

    source: str  # the track or motif
    region: str  # "enhancer", "promoter", "window" (between the two) or "pair"
    measure: str = ""
    header: str = ""  # the column's name in the user's table, if it was imported

    @classmethod
    def from_header(cls, header: str, region: str) -> "FeatureColumn":
        return cls(header.removesuffix(f" ({region})"), region, header=header)

    @property
    def name(self) -> str:
        quantity = f"{self.source} {self.measure}" if self.measure else self.source
        return self.header or f"{quantity} ({self.region})"

    @property
    def monotone_direction(self) -> int:
        """1 if a larger value must not lower the score, -1 if it must not raise it, or else 0."""
        directions = MONOTONE_DIRECTIONS.get(get_track_role(self.source), {})
        return directions.get((self.region, self.measure), 0)


def list_sources(columns: Iterable[FeatureColumn]) -> list[str]:
    return list(dict.fromkeys(column.source for column in columns))


def match_tracks(requested: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """Map requested track names to available ones: exactly, case-insensitively, then by role.

    The mapping is one-to-one, so RAD21 does not also substitute for SMC3.
    """
    requested = list(requested)
    available = list(available)
    exact_names = set(requested) & set(available)
    unassigned = {name.casefold(): name for name in available if name not in exact_names}
    matches = {}
    unmatched = []
    for name in requested:
        if name in exact_names:
            matches[name] = name
        elif name.casefold() in unassigned:
            matches[name] = unassigned.pop(name.casefold())
        else:
            unmatched.append(name)
    if unmatched:
        by_role = {get_track_role(name): name for name in reversed(unassigned.values())}
        for name in unmatched:
            if (role := get_track_role(name)) in by_role:
                matches[name] = by_role.pop(role)
    return matches


def match_columns(
    requested: Sequence[FeatureColumn], available: Sequence[FeatureColumn]
) -> IndexArray:
    """Return the index in `available` of each requested column, or -1."""
    sources = match_tracks(list_sources(requested), list_sources(available))
    indices = {(c.source, c.region, c.measure): index for index, c in enumerate(available)}
    keys = [(sources.get(c.source, ""), c.region, c.measure) for c in requested]
    return np.array([indices.get(key, -1) for key in keys], int)


def merge_columns(column_lists: Iterable[Sequence[FeatureColumn]]) -> tuple[FeatureColumn, ...]:
    """Return the union of the columns, with each source spelled as it first appears."""
    union: dict[FeatureColumn, None] = {}
    for columns in column_lists:
        spellings = match_tracks(list_sources(columns), list_sources(union))
        for column, index in zip(columns, match_columns(columns, list(union))):
            if index < 0:
                union[column._replace(source=spellings.get(column.source, column.source))] = None
    return tuple(union)


@dataclass(frozen=True)
class Features:
    columns: tuple[FeatureColumn, ...]
    values: FloatArray  # (pairs, columns) float32; NaN where a track is missing
    dna: tuple[SequenceRegions, ...] = ()  # of enhancers and promoters, for k-mer models

    def __getitem__(self, rows: Any) -> Self:
        dna = tuple(regions[rows] for regions in self.dna)
        return replace(self, values=self.values[rows], dna=dna)

    def align_values(self, columns: Sequence[FeatureColumn]) -> FloatArray:
        """Return the (pairs, len(columns)) values of `columns`, with NaN for absent ones."""
        indices = match_columns(columns, self.columns)
        if np.array_equal(indices, np.arange(len(self.columns))):
            return self.values
        # `take` is faster on a row-major matrix, but would first copy a column-major one.
        is_column_major = self.values.flags.f_contiguous
        values = self.values[:, indices] if is_column_major else self.values.take(indices, axis=1)
        values[:, indices < 0] = np.nan
        return values

    def find_uncovered_rows(self, tracks: Iterable[str]) -> BoolArray:
        """Return a mask of the rows in which all columns of any of `tracks` are NaN."""
        is_uncovered = np.zeros(len(self.values), bool)
        for source in match_tracks(tracks, list_sources(self.columns)).values():
            indices = [i for i, column in enumerate(self.columns) if column.source == source]
            nan_rows = np.flatnonzero(np.isnan(self.values[:, indices[0]]))
            is_uncovered[nan_rows] |= np.isnan(self.values[nan_rows][:, indices]).all(axis=1)
        return is_uncovered

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        if len(chunks) == 1:
            return chunks[0]
        columns = merge_columns(chunk.columns for chunk in chunks)
        values = np.concatenate([chunk.align_values(columns) for chunk in chunks])
        dna = tuple(map(SequenceRegions.concatenate, zip(*(chunk.dna for chunk in chunks))))
        return cls(columns, values, dna)


class FeatureBuilder(Protocol):
    """A feature set bound to one sample. A pair's features never depend on the other pairs."""

    columns: tuple[FeatureColumn, ...]

    def __call__(self, pairs: Pairs) -> Features: ...
