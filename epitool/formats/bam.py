"""BAM files, sorted or not. No index is read.

pysam validates the file and reads its header. Records are parsed here (SAM specification, section
4.2), because a Python object per record takes three times as long. Decompression dominates, and
BGZF blocks (section 4.1) are independent, so it runs in parallel.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from epitool.errors import import_extra, require
from epitool.formats.files import build_corruption_error, get_display_name, translate_io_errors
from epitool.genome import IntArray
from epitool.genome.intervals import Intervals
from epitool.runtime import parallel
from epitool.runtime.jit import kernel

_CHUNK_BYTES = 2**20  # decompressed per task; small enough for the CPU cache
_MAX_WORKERS = 4  # more would only wait for the record parser
_PREFETCH_CHUNKS = 16  # keeps the workers busy while the caller sorts a batch of reads
# A BGZF header ends with the block's size minus 1. A block ends with its decompressed size.
_BGZF_HEADER = struct.Struct("<4s8x2s2xH")
_BGZF_MAGIC_BYTES = (b"\x1f\x8b\x08\x04", b"BC")
# Unmapped, secondary, failed, duplicate or supplementary, as in samtools view -F 0xF04.
_EXCLUDED_FLAGS = 0xF04
# Field offsets from the start of a record, which begins with its size in 4 bytes.
_CONTIG_OFFSET = 4
_POSITION_OFFSET = 8
_NAME_LENGTH_OFFSET = 12
_CIGAR_COUNT_OFFSET = 16
_FLAG_OFFSET = 18
_NAME_OFFSET = 36
_CONSUMES_REFERENCE = 0b110001101  # M, D, N, = and X; bit i is operation i of MIDNSHP=X
_MALFORMED = -1


@kernel
def _read_uint(data: NDArray[np.uint8], offset: int, size: int) -> int:
    """Read a little-endian unsigned integer of `size` bytes."""
    value = 0
    for byte in range(size):
        value |= int(data[offset + byte]) << 8 * byte
    return value


@kernel
def _parse_records(data: NDArray[np.uint8], contig_count: int, spans: IntArray) -> tuple[int, int]:
    """Fill `spans` (3, capacity) with contigs, starts and ends. Return the read and byte counts."""
    read_count = 0
    offset = 0
    while offset + _NAME_OFFSET <= len(data):
        record_end = offset + 4 + _read_uint(data, offset, 4)
        cigar_start = offset + _NAME_OFFSET + _read_uint(data, offset + _NAME_LENGTH_OFFSET, 1)
        cigar_end = cigar_start + 4 * _read_uint(data, offset + _CIGAR_COUNT_OFFSET, 2)
        if cigar_end > record_end:
            return read_count, _MALFORMED
        if record_end > len(data):
            break
        contig = _read_uint(data, offset + _CONTIG_OFFSET, 4)
        start = _read_uint(data, offset + _POSITION_OFFSET, 4)
        flags = _read_uint(data, offset + _FLAG_OFFSET, 2)
        if not flags & _EXCLUDED_FLAGS and contig < contig_count and start < 2**31:
            length = 0
            for operation_offset in range(cigar_start, cigar_end, 4):
                operation = _read_uint(data, operation_offset, 4)
                if _CONSUMES_REFERENCE >> (operation & 15) & 1:
                    length += operation >> 4
            spans[0, read_count] = contig
            spans[1, read_count] = start
            spans[2, read_count] = start + max(length, 1)
            read_count += 1
        offset = record_end
    return read_count, offset


def _iter_compressed_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the remainder of the file in chunks of complete BGZF blocks."""
    blocks: list[bytes] = []
    decompressed_size = 0
    while header := file.read(_BGZF_HEADER.size):
        *magic_bytes, last_offset = _BGZF_HEADER.unpack(header.ljust(_BGZF_HEADER.size))
        if tuple(magic_bytes) != _BGZF_MAGIC_BYTES or last_offset < _BGZF_HEADER.size:
            raise OSError("malformed BGZF block")
        body = file.read(last_offset + 1 - _BGZF_HEADER.size)
        blocks += [header, body]
        decompressed_size += int.from_bytes(body[-4:], "little")
        if decompressed_size >= _CHUNK_BYTES:
            yield b"".join(blocks)
            blocks = []
            decompressed_size = 0
    if blocks:
        yield b"".join(blocks)


def _decompress_chunk(chunk: bytes) -> bytes:
    with xopen(io.BytesIO(chunk), "rb", threads=0, format="gz") as file:
        return file.read()


class BamReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        pysam = import_extra("pysam", "reads")
        verbosity = pysam.set_verbosity(0)
        try:
            # An absolute path cannot be parsed as a URL.
            with pysam.AlignmentFile(str(path.absolute()), check_sq=False) as file:
                self.lengths: dict[str, int] = dict(zip(file.references, file.lengths))
                self._first_record_offset: int = file.tell()
        except (OSError, ValueError) as error:
            raise build_corruption_error(path, error, "BAM file") from None
        finally:
            pysam.set_verbosity(verbosity)
        require(
            self.lengths,
            f"{get_display_name(path)} has unaligned reads. Align them first.",
            code="unaligned_reads",
        )

    def _iter_chunks(self) -> Iterator[bytes]:
        # A virtual offset combines a block's file offset with an offset into its content.
        block_offset, content_offset = divmod(self._first_record_offset, 2**16)
        with translate_io_errors(self._path), open(self._path, "rb") as file:
            file.seek(block_offset)
            for data in parallel.map_prefetched(
                _decompress_chunk, _iter_compressed_chunks(file), _MAX_WORKERS, _PREFETCH_CHUNKS
            ):
                yield data[content_offset:]
                content_offset = 0

    def iter_reads(self) -> Iterator[Intervals]:
        """Yield the reference spans of primary alignments. Each mate of a pair is one read."""
        contigs = tuple(self.lengths)
        remainder = b""
        for chunk in self._iter_chunks():
            data = remainder + chunk
            spans = np.empty((3, len(data) // _NAME_OFFSET), np.int64)
            read_count, byte_count = _parse_records(
                np.frombuffer(data, np.uint8), len(contigs), spans
            )
            if byte_count == _MALFORMED:
                raise build_corruption_error(self._path, "malformed record", "BAM file")
            remainder = data[byte_count:]
            yield Intervals(contigs, *spans[:, :read_count].copy())
        if remainder:
            raise build_corruption_error(self._path, "incomplete last record", "BAM file")
