"""Digests of settings, arrays and files. They detect corruption, and are not cryptographic."""

import json
import os
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from epitool.runtime import parallel

_CHUNK_BYTES = 2**26
_READ_BYTES = 2**19


def compute_digest(*values: Any) -> str:
    """Compute the hexadecimal digest of records and JSON-serializable values."""
    text = json.dumps(values, sort_keys=True, allow_nan=False, default=msgspec.to_builtins)
    return xxhash.xxh3_128_hexdigest(text.encode())


class ArrayDigest:
    """An incremental digest of an array's values, shape and dtype, fed in blocks of rows."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()
        self._row_count = 0
        self._row_type = ""

    def update(self, block: NDArray[Any]) -> Self:
        if block.dtype.kind in "OTU":
            self._hash.update("".join(f"{len(text)}:{text}" for text in block.tolist()).encode())
            self._row_type = "text"
        else:
            self._hash.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
            self._row_type = f"{block.dtype.str}{block.shape[1:]}"
        self._row_count += len(block)
        return self

    def hexdigest(self) -> str:
        return compute_digest(self._hash.hexdigest(), self._row_type, self._row_count)


def compute_file_digest(path: str | Path) -> str:
    """Hash a file's 64 MiB chunks in parallel, then hash their digests in order."""

    def hash_chunk(chunk: slice) -> str:
        digest = xxhash.xxh3_128()
        for offset in range(chunk.start, chunk.stop, _READ_BYTES):
            digest.update(os.pread(file.fileno(), _READ_BYTES, offset))
        return digest.hexdigest()

    with open(path, "rb") as file:
        chunks = parallel.split_range(os.fstat(file.fileno()).st_size, _CHUNK_BYTES)
        return compute_digest(*parallel.map_parallel(hash_chunk, chunks))
