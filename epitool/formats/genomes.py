"""Sequence files: FASTA, and UCSC's 2bit (versions 0 and 1, in either byte order).

FASTA is read in one pass. No index is read or written, so a stale index cannot cause errors.
"""

import os
import re
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from epitool.errors import UserError, locate_write_errors, require
from epitool.formats.files import (
    FilePath,
    TextFile,
    build_corruption_error,
    get_display_name,
    read_magic_bytes,
)
from epitool.genome import DnaArray, IntArray, dna
from epitool.genome.assemblies import normalize_contig_name
from epitool.genome.sequence import Genome
from epitool.runtime.progress import log_info
from epitool.settings import MAX_LINE_LENGTH, MAX_WINDOW_LENGTH

TWO_BIT_BYTE_ORDERS = {b"\x43\x27\x41\x1a": "<", b"\x1a\x41\x27\x43": ">"}
# (256, 4). A byte holds four bases, the first in its highest bits, with T, C, A, G as 0 to 3.
_TWO_BIT_CODES = np.array([8, 2, 1, 4], np.uint8)[
    np.arange(256)[:, None] >> np.array([6, 4, 2, 0]) & 3
]
_BLOCK_CHARS = 4_000_000
# ">" at the start of a line. The literal precedes the lookbehind, for speed.
_HEADER_START_PATTERN = re.compile(r">(?<![^\n]>)")


class TwoBitGenome(Genome):
    def __init__(self, path: FilePath) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._file_size = os.fstat(self._descriptor).st_size
        self._byte_order = TWO_BIT_BYTE_ORDERS[self._read_bytes(0, 4)]
        version, contig_count = self._read_integers(4, 2).tolist()
        require(
            version in (0, 1),
            f"{get_display_name(path)} is 2bit version {version}; only 0 and 1 are supported.",
            code="wrong_file_type",
        )
        offset_size = 8 if version else 4
        # By contig: the offset of the packed bases, and the starts and ends of the runs of N.
        self._records: dict[str, tuple[int, IntArray, IntArray]] = {}
        lengths: dict[str, int] = {}
        offset = 16
        for _ in range(contig_count):
            name_size = self._read_bytes(offset, 1)[0]
            name = self._read_bytes(offset + 1, name_size).decode("latin-1")
            if not name or name in lengths:
                raise build_corruption_error(path, "empty or duplicate contig name", "2bit file")
            record_offset = int(self._read_integers(offset + 1 + name_size, 1, offset_size)[0])
            offset += 1 + name_size + offset_size
            lengths[name], gap_count = self._read_integers(record_offset, 2).tolist()
            gaps = self._read_integers(record_offset + 8, 2 * gap_count)
            gap_starts, gap_sizes = gaps.reshape(2, gap_count)
            mask_count = int(self._read_integers(record_offset + 8 + 8 * gap_count, 1)[0])
            bases_offset = record_offset + 16 + 8 * gap_count + 8 * mask_count
            self._read_bytes(bases_offset + (lengths[name] + 3) // 4, 0)  # detects truncation
            self._records[name] = (bases_offset, gap_starts, gap_starts + gap_sizes)
        super().__init__(get_display_name(path), lengths)

    def _read_bytes(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self._file_size - size:
            raise build_corruption_error(self._path, "an offset is past its end", "2bit file")
        return os.pread(self._descriptor, size, offset)

    def _read_integers(self, offset: int, count: int, item_size: int = 4) -> IntArray:
        data = self._read_bytes(offset, count * item_size)
        return np.frombuffer(data, f"{self._byte_order}u{item_size}").astype(np.int64)

    def read_range(self, contig: str, start: int, end: int) -> DnaArray:
        bases_offset, gap_starts, gap_ends = self._records[contig]
        packed = self._read_bytes(bases_offset + start // 4, (end + 3) // 4 - start // 4)
        codes = _TWO_BIT_CODES[np.frombuffer(packed, np.uint8)].ravel()[start % 4 :][: end - start]
        for gap in np.flatnonzero((gap_starts < end) & (gap_ends > start)):
            codes[max(gap_starts[gap] - start, 0) : gap_ends[gap] - start] = 0
        return codes


def _encode_lines(text: str, display_name: str, line_number: int) -> tuple[DnaArray, int]:
    """Encode sequence lines that start at `line_number`. Also count the ambiguous letters."""
    codes = dna.encode(text.encode(), mark_ambiguous=True)
    max_code = codes.max(initial=0)
    if max_code == dna.INVALID:
        index = next(i for i, char in enumerate(text) if dna.INVALID in dna.encode(char.encode()))
        line_number += text.count("\n", 0, index)
        raise UserError(
            f"{display_name}, line {line_number}: {text[index]!r} is not a base.",
            code="invalid_fasta",
        )
    if max_code < dna.AMBIGUOUS:
        return codes, 0
    return codes & np.uint8(dna.AMBIGUOUS - 1), int(np.count_nonzero(codes == dna.AMBIGUOUS))


def _require_fasta(condition: object, message: str) -> None:
    require(condition, message, code="invalid_fasta")


def _stream_fasta(path: FilePath) -> Iterator[str | DnaArray]:
    """Yield each record's name, followed by its bases in chunks."""
    name = get_display_name(path)
    line_number = 1
    ambiguous_count = 0
    has_record = False
    has_bases = False
    with TextFile(path) as file:
        while text := file.read(_BLOCK_CHARS, MAX_LINE_LENGTH):
            chunks = _HEADER_START_PATTERN.split(text) if ">" in text else [text]
            for index, chunk in enumerate(chunks):
                if index:
                    header, newline, chunk = chunk.partition("\n")
                    location = f"{name}, line {line_number}"
                    _require_fasta(header.strip(), f"{location}: the record has no name.")
                    _require_fasta(len(header) < MAX_LINE_LENGTH, f"{location}: header too long.")
                    line_number += len(newline)
                    has_record = True
                    yield header.split()[0]
                if chunk and not chunk.isspace():
                    _require_fasta(has_record, f"{name} is not FASTA: it must start with '>'.")
                    codes, count = _encode_lines(chunk, name, line_number)
                    ambiguous_count += count
                    has_bases = has_bases or bool(codes.any())
                    yield codes
                line_number += chunk.count("\n")
    _require_fasta(has_record, f"{name} has no FASTA record.")
    require(has_bases, f"{name} has no base but N. Use unmasked sequence.", code="masked_genome")
    if ambiguous_count:
        log_info(
            f"{name}: read {ambiguous_count:,} ambiguous IUPAC letters, such as R and Y, as N.",
            code="ambiguous_bases",
        )


def read_fasta_records(path: FilePath) -> Iterator[tuple[str, DnaArray]]:
    """Yield the name and bases of each record, which may have up to MAX_WINDOW_LENGTH."""
    name = None
    chunks = [np.empty(0, np.uint8)]
    for item in _stream_fasta(path):
        if isinstance(item, str):
            if name is not None:
                yield name, np.concatenate(chunks)
            name = item
            del chunks[1:]
        else:
            chunks.append(item)
            require(
                sum(map(len, chunks)) <= MAX_WINDOW_LENGTH,
                f"{get_display_name(path)}: the record {name!r} exceeds the limit of "
                f"{MAX_WINDOW_LENGTH:,} bases. Pass a genome as `genome`.",
                code="limit_exceeded",
            )
    yield str(name), np.concatenate(chunks)


def _is_two_bit(path: FilePath) -> bool:
    return read_magic_bytes(path)[:4] in TWO_BIT_BYTE_ORDERS


def stream_genome(path: FilePath) -> Iterator[str | DnaArray]:
    """Yield each contig's name, followed by its bases in chunks, from FASTA or 2bit."""
    if _is_two_bit(path):
        genome = TwoBitGenome(path)
        for name, length in genome.lengths.items():
            yield name
            for start in range(0, length, _BLOCK_CHARS):
                yield genome.read_range(name, start, min(start + _BLOCK_CHARS, length))
        return
    names: set[str] = set()
    for item in _stream_fasta(path):
        if isinstance(item, str):
            _require_fasta(
                item not in names,
                f"{get_display_name(path)} has two records named {item!r}. Remove one.",
            )
            names.add(item)
        yield item


class FastaGenome(Genome):
    """Encodes the selected chromosomes into a temporary file, for random access in little RAM."""

    def __init__(self, path: FilePath, chromosomes: set[str] | None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[str, int] = {}
        lengths: dict[str, int] = {}
        with locate_write_errors(tempfile.gettempdir()):
            for item in stream_genome(path):
                if isinstance(item, str):
                    name = item
                    lengths[name] = 0
                    if chromosomes is None or normalize_contig_name(name) in chromosomes:
                        self._offsets[name] = self._file.tell()
                else:
                    lengths[name] += len(item)
                    if name in self._offsets:
                        self._file.write(item.data)
            self._file.flush()
        super().__init__(get_display_name(path), lengths)

    def read_range(self, contig: str, start: int, end: int) -> DnaArray:
        data = os.pread(self._file.fileno(), end - start, self._offsets[contig] + start)
        return np.frombuffer(data, np.uint8)


def open_genome(path: FilePath, chromosomes: set[str] | None = None) -> Genome:
    """Open FASTA or 2bit. If `chromosomes` (normalized names) is set, only they can be read."""
    return TwoBitGenome(path) if _is_two_bit(path) else FastaGenome(path, chromosomes)
