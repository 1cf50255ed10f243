"""Tracks of reads and of coverage, whose files are too large for memory.

A file is read once, and only on a cache miss. Its signal is spooled to a temporary file, at eight
bytes per read or change of value, and later queries are answered from there.

The names of the track classes are part of their cache keys.
"""

import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash

from epitool.errors import locate_write_errors, require
from epitool.formats.files import get_display_name
from epitool.formats.tracks import BigWigReader, stream_bedgraph
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.intervals import Intervals, Peaks
from epitool.runtime.progress import Progress
from epitool.sample.tracks import ArrayCache

_CACHE_VERSION = 1
_READ_BATCH_SIZE = 2**20  # reads that are sorted at a time
_TILE_LENGTH = 2**20  # bases of a bigWig that are read at a time


@dataclass(frozen=True)
class _Segment:
    """The signal in one range of a contig: two arrays of 4-byte numbers in the temporary file."""

    contig: str
    start: int
    end: int
    file_offset: int
    array_lengths: tuple[int, int]


class StreamedTrack(ABC):
    peaks: Peaks | None = None
    has_read_counts = False

    def __init__(self, path: Path, cache: ArrayCache) -> None:
        self._path = path
        self._cache = cache
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._lock = threading.Lock()

    @property
    @abstractmethod
    def contigs(self) -> Sequence[str]: ...

    @abstractmethod
    def _find_segments(self, chromosome: str, start: IntArray, end: IntArray) -> Iterable[_Segment]:
        """Return at least the segments that overlap any of these regions."""

    def _sum_segment(self, segment: _Segment, start: IntArray, end: IntArray) -> FloatArray:
        """Integrate coverage, a step function with a float32 level between each two edges."""
        edges, levels = self._read_segment(segment)
        integral = np.concatenate([[0], np.cumsum(levels.view(np.float32) * np.diff(edges * 1.0))])
        return np.interp(end, edges, integral) - np.interp(start, edges, integral)

    def _write_segment(
        self, contig: str, start: int, end: int, positions: IntArray, values: Array
    ) -> _Segment:
        lengths = len(positions), len(values)
        segment = _Segment(contig, int(start), int(end), self._spool.tell(), lengths)
        with locate_write_errors(tempfile.gettempdir()):
            self._spool.write(positions.astype(np.uint32).data)
            self._spool.write(values.data)
            self._spool.flush()
        return segment

    def _read_segment(self, segment: _Segment) -> list[IntArray]:
        data = os.pread(self._spool.fileno(), 4 * sum(segment.array_lengths), segment.file_offset)
        return np.split(np.frombuffer(data, np.uint32), [segment.array_lengths[0]])

    def is_measured(self, regions: Intervals) -> BoolArray:
        return regions.is_on_chromosomes(self.contigs)

    def _compute_totals(self, regions: Intervals) -> dict[str, Array]:
        totals = np.zeros(len(regions))
        for contig, rows in _group_by_contig(regions):
            start = np.maximum(regions.start[rows], 0)
            end = np.maximum(regions.end[rows], 0)
            for segment in self._find_segments(normalize_contig_name(contig), start, end):
                hits = np.flatnonzero((start < segment.end) & (end > segment.start))
                if len(hits):
                    totals[rows[hits]] += self._sum_segment(segment, start[hits], end[hits])
        return {"total": totals}

    def sum_signal(self, regions: Intervals) -> FloatArray:
        key = f"totals in {xxhash.xxh3_128_hexdigest(regions.compute_hashes().data)}"
        return self._get_cached(key, lambda: self._compute_totals(regions))["total"]

    def _get_cached(self, key: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        with self._lock:
            versioned_key = f"{type(self).__name__} {key}, version {_CACHE_VERSION}"
            return self._cache(versioned_key, [self._path], compute)


def _group_by_contig(intervals: Intervals) -> Iterator[tuple[str, IndexArray]]:
    """Yield each used contig with its rows."""
    order = np.argsort(intervals.contig, kind="stable")
    boundaries = np.flatnonzero(np.diff(intervals.contig[order])) + 1
    for rows in np.split(order, boundaries):
        if len(rows):
            yield intervals.contigs[intervals.contig[rows[0]]], rows


class SequentialTrack(StreamedTrack):
    """A track whose file has no random access. Its rows may be in any order."""

    @abstractmethod
    def _spool_file(self) -> Iterator[_Segment]: ...

    @cached_property
    def _segments_by_chromosome(self) -> dict[str, list[_Segment]]:
        segments = defaultdict(list)
        for segment in self._spool_file():
            segments[normalize_contig_name(segment.contig)].append(segment)
        require(
            segments,
            f"{get_display_name(self._path)} contains no aligned read or other signal.",
            code="empty_track",
        )
        return dict(segments)

    def _find_segments(self, chromosome: str, start: IntArray, end: IntArray) -> Iterable[_Segment]:
        return self._segments_by_chromosome.get(chromosome, [])

    def _compute_summary(self) -> dict[str, Array]:
        segments = [segment for group in self._segments_by_chromosome.values() for segment in group]
        extents: dict[str, int] = {}
        for segment in segments:
            extents[segment.contig] = max(extents.get(segment.contig, 0), segment.end)
        return {
            "contigs": np.array(list(extents), object),
            "ends": np.array(list(extents.values())),
            "count": np.array([sum(segment.array_lengths[0] for segment in segments)]),
        }

    @cached_property
    def _summary(self) -> dict[str, Array]:
        return self._get_cached("summary", self._compute_summary)

    @cached_property
    def extents(self) -> dict[str, int]:
        """The maximum end coordinate on each contig."""
        return dict(zip(self._summary["contigs"].tolist(), self._summary["ends"].tolist()))

    @property
    def contigs(self) -> Sequence[str]:
        return list(self.extents)


class ReadsTrack(SequentialTrack):
    """The signal in a region is the number of reads or fragments that overlap it."""

    has_read_counts = True

    def __init__(
        self, path: Path, cache: ArrayCache, iter_reads: Callable[[], Iterator[Intervals]]
    ) -> None:
        super().__init__(path, cache)
        self._iter_reads = iter_reads

    @property
    def read_count(self) -> int:
        return int(self._summary["count"][0])

    def _iter_batches(self) -> Iterator[Intervals]:
        progress = Progress(f"Reading {get_display_name(self._path)}", None, "reads")
        pending: list[Intervals] = []
        pending_count = 0
        for block in self._iter_reads():
            progress.advance(len(block))
            pending.append(block)
            pending_count += len(block)
            if pending_count >= _READ_BATCH_SIZE:
                yield Intervals.concatenate(pending)
                pending = []
                pending_count = 0
        if pending_count:
            yield Intervals.concatenate(pending)

    def _spool_file(self) -> Iterator[_Segment]:
        for reads in self._iter_batches():
            for contig, rows in _group_by_contig(reads):
                starts = np.sort(reads.start[rows].astype(np.uint32))
                ends = np.sort(reads.end[rows].astype(np.uint32))
                yield self._write_segment(contig, starts[0], ends[-1], starts, ends)

    def _sum_segment(self, segment: _Segment, start: IntArray, end: IntArray) -> Array:
        read_starts, read_ends = self._read_segment(segment)
        started_count = np.searchsorted(read_starts, np.minimum(end, 2**32 - 1).astype(np.uint32))
        ended_count = np.searchsorted(read_ends, start.astype(np.uint32), "right")
        return started_count - ended_count


class BedGraphTrack(SequentialTrack):
    """The signal in a region is the sum over its bases. Overlapping rows are added."""

    def _spool_file(self) -> Iterator[_Segment]:
        for block, values in stream_bedgraph(self._path):
            for contig, rows in _group_by_contig(block):
                positions = np.concatenate([block.start[rows], block.end[rows]])
                edges, edge_indices = np.unique(positions, return_inverse=True)
                deltas = np.bincount(edge_indices, np.concatenate([values[rows], -values[rows]]))
                depth = np.cumsum(np.bincount(edge_indices, np.repeat([1, -1], len(rows))))
                # Rounding errors must leave no signal between rows.
                levels = np.where(depth > 0, np.cumsum(deltas), 0)[:-1].astype(np.float32)
                yield self._write_segment(contig, edges[0], edges[-1], edges, levels)


class BigWigTrack(StreamedTrack):
    """The signal in a region is the sum over its bases. Only the queried tiles are read."""

    def __init__(self, path: Path, cache: ArrayCache) -> None:
        super().__init__(path, cache)
        self._reader = BigWigReader(path)
        self.lengths = self._reader.lengths
        self._tiles: dict[tuple[str, int], _Segment] = {}
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for contig in self.contigs:
            self._aliases[normalize_contig_name(contig)].append(contig)

    @property
    def contigs(self) -> Sequence[str]:
        return self._reader.nonempty_contigs

    def _load_tile(self, contig: str, start: int) -> _Segment:
        if (contig, start) not in self._tiles:
            end = min(start + _TILE_LENGTH, self.lengths[contig])
            edges, levels = self._reader.read_runs(contig, start, end)
            self._tiles[contig, start] = self._write_segment(
                contig, start, end, edges, levels.astype(np.float32)
            )
        return self._tiles[contig, start]

    def _find_segments(self, chromosome: str, start: IntArray, end: IntArray) -> Iterable[_Segment]:
        for contig in self._aliases.get(chromosome, []):
            tile_starts = np.arange(0, self.lengths[contig], _TILE_LENGTH)
            started_count = np.searchsorted(np.sort(start), tile_starts + _TILE_LENGTH)
            ended_count = np.searchsorted(np.sort(end), tile_starts, "right")
            for tile_start in tile_starts[started_count > ended_count].tolist():
                yield self._load_tile(contig, tile_start)
