"""Compressed, checksummed Zarr arrays. zarr is imported on use, so a cache hit can skip it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from epitool.genome import Array

_CHUNK_BYTES = 2**21
_ESTIMATED_STRING_BYTES = 32
_ZSTD_LEVEL = 1
_BLOSC_LEVEL = 3


@dataclass(frozen=True)
class ArrayLayout:
    dimensions: Sequence[str] = ()  # default: derived from the array's name
    attributes: Mapping[str, Any] = field(default_factory=dict)
    chunk_rows: int | None = None  # default: the number of rows in 2 MiB


def _get_fill_value(dtype: np.dtype[Any]) -> Any:
    """Get a sentinel that data never contain, so that a plain Zarr reader shows a missing chunk."""
    if dtype.kind == "f":
        return -np.inf
    return np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min


def _choose_compressor(values: Array) -> Any:
    """Choose Zstandard, preceded by a byte shuffle for multi-byte integers and float vectors.

    The shuffle groups bytes by significance, which shrinks coordinates, indices and scores. Feature
    matrices repeat whole runs of values, and the shuffle would break those runs.
    """
    from zarr.codecs import BloscCodec, ZstdCodec

    is_wide_integer = values.dtype.kind in "iu" and values.itemsize > 1
    is_float_vector = values.dtype.kind == "f" and values.ndim == 1
    if is_wide_integer or is_float_vector:
        return BloscCodec(
            cname="zstd", clevel=_BLOSC_LEVEL, shuffle="shuffle", typesize=values.itemsize
        )
    return ZstdCodec(level=_ZSTD_LEVEL)


def create_array(
    directory: Path, values: Array, layout: ArrayLayout, appendable: bool = False
) -> Any:
    """Create a Zarr array of `values`, chunked by rows. If `appendable`, chunks are full-sized."""
    import zarr
    from zarr.codecs import Crc32cCodec

    is_string = values.dtype.kind in "OTU"
    row_shape = values.shape[1:]
    row_bytes = _ESTIMATED_STRING_BYTES if is_string else values.itemsize * int(np.prod(row_shape))
    chunk_rows = layout.chunk_rows or max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    chunk_shape = (chunk_rows if appendable else min(chunk_rows, len(values)), *row_shape)
    default_dimensions = [f"{directory.name}_{axis}" for axis in range(values.ndim)]
    array = zarr.create_array(
        directory,
        shape=values.shape,
        dtype=str if is_string else values.dtype,
        chunks=tuple(max(size, 1) for size in chunk_shape),
        compressors=[_choose_compressor(values), Crc32cCodec()],
        fill_value="" if is_string else _get_fill_value(values.dtype),
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=layout.dimensions or default_dimensions,
        attributes=dict(layout.attributes),
        config={"write_empty_chunks": True},
        zarr_format=3,
    )
    if values.size:
        array[...] = values
    return array


def read_array(directory: Path) -> Array:
    """Read an array. Raise FileNotFoundError for a missing chunk, which zarr would fill in."""
    import zarr

    array = zarr.open_array(directory, mode="r", zarr_format=3)
    chunk_counts = [-(-size // chunk_size) for size, chunk_size in zip(array.shape, array.chunks)]
    for chunk_index in itertools.product(*map(range, chunk_counts)):
        (directory / ".".join(map(str, ("c", *chunk_index)))).stat()
    values = np.asarray(array[...])
    return values.astype(object) if values.dtype.kind in "TU" else values
