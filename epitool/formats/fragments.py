"""Counting a fragments file per peak and cluster, in one pass over its bytes.

A row is chromosome, start, end and barcode, separated by tabs, and may have further columns. It
counts once for each peak that it overlaps, whatever its number of duplicate reads, as with
`bedtools intersect -c`. Rows may be in any order. One thread decompresses while another counts.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.clusters import CellClusters
from epitool.formats.count_matrices import CountMatrix
from epitool.formats.files import FilePath, TextFile, get_display_name
from epitool.formats.tables.source import PARQUET_MAGIC_BYTES, TableSource
from epitool.formats.tables.table import format_examples
from epitool.genome import Array, IntArray
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.intervals import GlobalCoordinates, Peaks
from epitool.runtime import parallel
from epitool.runtime.jit import borrowing_kernel
from epitool.runtime.progress import Progress, log_info, log_warning
from epitool.settings import MAX_COORDINATE, MAX_LINE_LENGTH

_BLOCK_BYTES = 2**22
_TAB, _NEWLINE, _CARRIAGE_RETURN, _HASH_SIGN, _ZERO, _NINE = b"\t\n\r#09"
_PADDING_LENGTH = 8
_PADDING = bytes(_PADDING_LENGTH)  # follows the data, so that a word can be read at any position
_EACH_BYTE = np.uint64(0x0101010101010101)
_EACH_HIGH_BIT = np.uint64(0x8080808080808080)
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NOT_FOUND = -1
# Why `_count_lines` returned.
_END_OF_BLOCK, _UNKNOWN_CONTIG, _INVALID_LINE = range(3)
# The indices of the running totals.
_LINES, _FRAGMENTS, _UNLISTED, _IN_PEAKS = range(4)
_EXAMPLE_BYTES = 100_000  # are searched for examples of unlisted barcodes
_MIN_FRACTION_IN_PEAKS = 0.05


@borrowing_kernel
def _load_word(data: Array, position: int) -> np.uint64:
    """Read eight bytes as a little-endian integer. The compiler makes this one load."""
    word = np.uint64(0)
    for index in range(8):
        word |= np.uint64(data[np.uint64(position + index)]) << np.uint64(8 * index)
    return word


@borrowing_kernel
def _hash_cell(data: Array, position: int) -> tuple[np.uint64, int]:
    """Hash the cell at `position`. Return a non-zero key and the position of its delimiter."""
    key = np.uint64(0)
    flags = np.uint64(0)
    while not flags:
        word = _load_word(data, position)
        # The lowest flag marks the first byte up to a carriage return, which ends the cell.
        flags = (word - _EACH_BYTE * np.uint64(_CARRIAGE_RETURN + 1)) & ~word & _EACH_HIGH_BIT
        cell_mask = ((flags & -flags) >> np.uint64(7)) - np.uint64(1)
        key = (key ^ (key >> np.uint64(32)) ^ (word & cell_mask)) * _HASH_MULTIPLIER
        byte_count = ((cell_mask & _EACH_BYTE) * _EACH_BYTE) >> np.uint64(56)
        position += np.int64(byte_count)  # type: ignore[assignment]
    return key | np.uint64(1), position


@borrowing_kernel
def _find_slot(keys: Array, key: np.uint64) -> np.uint64:
    """Probe a hash table, whose size is a power of two, for `key` or an empty slot."""
    mask = np.uint64(len(keys) - 1)
    slot = (key >> np.uint64(36)) & mask
    while keys[slot] != key and keys[slot]:
        slot = (slot + np.uint64(1)) & mask
    return slot


@borrowing_kernel
def _insert_cells(data: Array, cell_values: IntArray, keys: Array, values: IntArray) -> None:
    position = 0
    for value in cell_values:
        key, position = _hash_cell(data, position)
        while data[position] != _NEWLINE:
            position += 1
        position += 1
        slot = _find_slot(keys, key)
        keys[slot] = key
        values[slot] = value


class _HashTable:
    """Maps names to non-negative integers, for `_find_slot`. Names are compared by 63-bit hash."""

    def __init__(self, entries: Mapping[bytes, int]) -> None:
        self._entries = dict(entries)
        self._rebuild()

    def _rebuild(self) -> None:
        size = 2 ** (len(self._entries).bit_length() + 2)
        self.keys = np.zeros(size, np.uint64)
        self.values = np.full(size, _NOT_FOUND)
        self._insert(self._entries)

    def _insert(self, entries: Mapping[bytes, int]) -> None:
        data = np.frombuffer(b"\n".join(entries) + b"\n" + _PADDING, np.uint8)
        _insert_cells(data, np.array(list(entries.values()), np.int64), self.keys, self.values)

    def add(self, name: bytes, value: int) -> None:
        self._entries[name] = value
        if 2 * len(self._entries) > len(self.keys):
            self._rebuild()
        else:
            self._insert({name: value})


@borrowing_kernel
def _parse_coordinate(data: Array, position: int) -> tuple[Any, int]:
    """Parse the cell after the tab at `position`. Return it, or -1, and its end."""
    if data[np.uint64(position)] != _TAB:
        return -1, position
    position += 1
    first = position
    value = np.int64(0)
    digits = _load_word(data, position) ^ (_EACH_BYTE * np.uint64(_ZERO))
    # Most coordinates have at least eight digits, which are combined pairwise in three steps.
    if not (digits | (digits + _EACH_BYTE * np.uint64(0x80 - 10))) & _EACH_HIGH_BIT:
        digits = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
        digits = (digits * np.uint64(100) + (digits >> np.uint64(16))) & np.uint64(0xFFFF0000FFFF)
        digits = (digits * np.uint64(10_000) + (digits >> np.uint64(32))) & np.uint64(0xFFFFFFFF)
        value = np.int64(digits)
        position += 8
    while _ZERO <= data[np.uint64(position)] <= _NINE:
        value = 10 * value + np.int64(data[np.uint64(position)]) - _ZERO
        position += 1
    return (value if 0 < position - first <= 10 else -1), position


@borrowing_kernel
def _count_lines(
    data: Array,
    position: int,
    contigs: tuple[Array, IntArray],
    barcodes: tuple[Array, IntArray],
    cluster_indices: IntArray,
    peaks: tuple[IntArray, IntArray, IntArray],
    counts: IntArray,
    is_matched: Array,
    totals: IntArray,
) -> tuple[int, int]:
    """Count from `position` in `data`, lines with padding. Return a status and a position.

    `contigs` maps names to global offsets, and `barcodes` to rows of `cluster_indices`. `peaks`
    has the sorted global starts, the ends, and the running maximum of the ends.
    """
    contig_keys, contig_offsets = contigs
    barcode_keys, barcode_rows = barcodes
    peak_start, peak_end, max_end = peaks
    peak_count = len(peak_start)
    first_peak = 0
    previous_contig_key = np.uint64(0)
    offset = _NOT_FOUND
    while position < len(data) - _PADDING_LENGTH:
        line_start = position
        if data[position] != _HASH_SIGN and data[position] not in (_NEWLINE, _CARRIAGE_RETURN):
            contig_key, position = _hash_cell(data, position)
            start, position = _parse_coordinate(data, position)
            end, position = _parse_coordinate(data, position)
            if not 0 <= start <= end <= MAX_COORDINATE or data[position] != _TAB:
                return _INVALID_LINE, line_start
            if contig_key != previous_contig_key:
                previous_contig_key = contig_key
                offset = contig_offsets[_find_slot(contig_keys, contig_key)]
                if offset == _NOT_FOUND:
                    return _UNKNOWN_CONTIG, line_start
            barcode_key, position = _hash_cell(data, position + 1)
            row = barcode_rows[_find_slot(barcode_keys, barcode_key)]
            totals[_FRAGMENTS] += 1
            if row == _NOT_FOUND or cluster_indices[row] < 0:
                totals[_UNLISTED] += 1
            else:
                is_matched[row] = True
                start += offset
                end += offset
                # In a sorted file, the first peak that can overlap is mostly that of the last row.
                if (first_peak < peak_count and max_end[first_peak] <= start) or (
                    first_peak > 0 and max_end[first_peak - 1] > start
                ):
                    first_peak = np.searchsorted(max_end, start, "right")
                peak = first_peak
                while peak < peak_count and peak_start[peak] < end:
                    if peak_end[peak] > start:
                        counts[peak, cluster_indices[row]] += 1
                    peak += 1
                totals[_IN_PEAKS] += peak > first_peak
        while data[np.uint64(position)] != _NEWLINE:
            position += 1
        position += 1
        totals[_LINES] += 1
    return _END_OF_BLOCK, position


def _iter_blocks(path: FilePath) -> Iterator[bytes]:
    """Yield blocks of complete lines, each with its final newline."""
    with TextFile(path) as file:
        if file.magic_bytes.startswith(PARQUET_MAGIC_BYTES):
            yield from map(str.encode, TableSource(path).iter_batches(_BLOCK_BYTES))
            return
        while block := file.read_byte_lines(_BLOCK_BYTES, MAX_LINE_LENGTH):
            yield block if block.endswith(b"\n") else block + b"\n"


class _FragmentCounter:
    def __init__(self, display_name: str, peaks: Peaks, clusters: CellClusters) -> None:
        self._display_name = display_name
        self._clusters = clusters
        coordinates = GlobalCoordinates()
        start, end = coordinates.get_spans(peaks.intervals)
        self.peak_order = np.argsort(start)
        end = end[self.peak_order]
        self._peaks = (start[self.peak_order], end, np.maximum.accumulate(end))
        first_rows = np.unique(peaks.intervals.contig, return_index=True)[1]
        examples = peaks.intervals[first_rows]
        self._offset_by_chromosome = dict(
            zip(map(normalize_contig_name, examples.chrom), coordinates.get_offsets(examples))
        )
        self._contigs = _HashTable({})
        self._row_by_barcode = clusters.index_barcodes()
        self._barcodes = _HashTable(
            {key.encode(): row for key, row in self._row_by_barcode.items()}
        )
        self._has_header = False
        self.contig_names: list[str] = []
        self.unlisted_examples: list[str] = []
        self.counts = np.zeros((len(start), len(clusters.names)), np.uint32)
        self.is_matched = np.zeros(len(clusters.barcodes), bool)
        self.totals = np.zeros(4, np.int64)

    def add_block(self, block: bytes) -> None:
        data = np.frombuffer(block + _PADDING, np.uint8)
        unlisted_count = self.totals[_UNLISTED]
        position = 0
        while position < len(block):
            status, position = _count_lines(
                data,
                position,
                (self._contigs.keys, self._contigs.values),
                (self._barcodes.keys, self._barcodes.values),
                self._clusters.cluster_indices,
                self._peaks,
                self.counts,
                self.is_matched,
                self.totals,
            )
            if status == _END_OF_BLOCK:
                break
            line = block[position : block.index(b"\n", position)]
            if status == _UNKNOWN_CONTIG:
                self._add_contig(line.partition(b"\t")[0])
            else:
                self._skip_header(line)
                position += len(line) + 1
        if not self.unlisted_examples and self.totals[_UNLISTED] > unlisted_count:
            self._collect_examples(block)

    def _add_contig(self, name: bytes) -> None:
        text = name.decode("utf-8-sig", "replace")
        self.contig_names.append(text)
        # No peak lies at offset 0.
        self._contigs.add(name, self._offset_by_chromosome.get(normalize_contig_name(text), 0))

    def _skip_header(self, line: bytes) -> None:
        cells = line.split(b"\t")
        is_header = len(cells) > 3 and cells[1][:1].isalpha() and cells[2][:1].isalpha()
        if not is_header or self._has_header or self.totals[_FRAGMENTS]:
            self._raise_line_error(line)
        self._has_header = True
        self.totals[_LINES] += 1

    def _raise_line_error(self, line: bytes) -> NoReturn:
        raise UserError(
            f"{self._display_name}, line {self.totals[_LINES] + 1}: "
            f"{line[:80].decode(errors='replace')!r} is not a fragment. Expected chromosome, "
            "start, end and barcode, separated by tabs.",
            code="invalid_fragment",
        )

    def _collect_examples(self, block: bytes) -> None:
        lines = block[:_EXAMPLE_BYTES].decode(errors="replace").split("\n")[:-1]
        rows = [line.rstrip().split("\t") for line in lines if not line.startswith("#")]
        barcodes = dict.fromkeys(row[3] for row in rows if len(row) > 3 and row[1].isdecimal())
        self.unlisted_examples = [name for name in barcodes if name not in self._row_by_barcode]


def _count_file(path: FilePath, counter: _FragmentCounter) -> None:
    progress = Progress(f"Reading {get_display_name(path)}", None, "MB")
    pending: Future[None] | None = None
    with ThreadPoolExecutor(1, thread_name_prefix="epitool") as pool:
        for block in _iter_blocks(path):
            if pending:
                pending.result()
            if parallel.get_thread_count() > 1:
                pending = pool.submit(counter.add_block, block)
            else:
                counter.add_block(block)
            progress.advance(round(len(block) / 1e6))
        if pending:
            pending.result()


def count_fragments(path: FilePath, peaks: Peaks, clusters: CellClusters) -> CountMatrix:
    """Count the fragments of each cluster that overlap each peak."""
    name = get_display_name(path)
    counter = _FragmentCounter(name, peaks, clusters)
    _count_file(path, counter)
    _, fragment_count, unlisted_count, in_peak_count = counter.totals.tolist()
    require(fragment_count, f"{name} has no fragments.", code="empty_input")
    cell_counts = clusters.count_matched_cells(counter.is_matched, name, counter.unlisted_examples)
    require(
        in_peak_count,
        f"No fragment of {name} ({format_examples(counter.contig_names)}) overlaps a peak "
        f"({format_examples(peaks.intervals.contigs)}). Check the assembly and chromosome names.",
        code="no_signal_in_peaks",
    )
    if unlisted_count:
        examples = format_examples(counter.unlisted_examples)
        log_info(
            f"Left out {unlisted_count:,} of {fragment_count:,} fragments, whose barcodes have no "
            f"cluster in {clusters.display_name}" + (f": {examples}" if examples else "."),
            code="unlisted_barcodes",
        )
    cell_fragment_count = fragment_count - unlisted_count
    fraction = in_peak_count / cell_fragment_count
    summary = f"{name}: {fraction:.1%} of {cell_fragment_count:,} fragments overlap a peak."
    if fraction < _MIN_FRACTION_IN_PEAKS:
        log_warning(
            f"{summary} Check that `peaks` is the complete set, in the same assembly.",
            code="few_fragments_in_peaks",
        )
    else:
        log_info(summary, code="fragments_counted")
    values = np.empty_like(counter.counts, np.float32)
    values[counter.peak_order] = counter.counts
    return CountMatrix(name, peaks, values, clusters.names, clusters.groups, cell_counts)
