"""Pairs without coordinates: SPEID's HDF5, the CNN paper's .npy files, and paired FASTA."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.files import (
    FilePath,
    build_corruption_error,
    get_display_name,
    read_magic_bytes,
    translate_io_errors,
)
from epitool.formats.genomes import read_fasta_records
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import TableSchema
from epitool.genome import Array, DnaArray, IntArray, dna
from epitool.runtime import parallel
from epitool.settings import MAX_ROWS, MAX_WINDOW_LENGTH

HDF5_MAGIC_BYTES = b"\x89HDF\r\n\x1a\n"
NPY_MAGIC_BYTES = b"\x93NUMPY"
_ARRAY_NAMES = ("enhancers", "promoters", "labels")
_NPY_NAME_PATTERN = re.compile(rf"(.+)_({'|'.join(_ARRAY_NAMES)})\.npy")
_LABELS = TableSchema(
    "a list of labels, one a line", ["label"], positions={"label": 0}, numeric_columns=[0]
)
_TILE_BYTES = 600_000  # of one-hot data per packing call, to stay in the CPU cache
_TILES_PER_TASK = 16
_TILES_PER_BLOCK = 512


@dataclass(frozen=True)
class WindowStream:
    """The enhancers or the promoters. `iter_blocks()` yields (rows, length), a row per pair."""

    row_count: int
    length: int
    iter_blocks: Callable[[], Iterator[DnaArray]]


@dataclass(frozen=True)
class SequencePairs:
    cell: str | None
    enhancers: WindowStream
    promoters: WindowStream
    labels: IntArray | None

    def __post_init__(self) -> None:
        counts = [self.enhancers.row_count, self.promoters.row_count]
        if self.labels is not None:
            counts.append(len(self.labels))
        summary = ", ".join(f"{count:,} {name}" for count, name in zip(counts, _ARRAY_NAMES))
        require(
            len(set(counts)) == 1,
            f"{self.cell or 'The input'} has {summary}. The counts must be equal.",
            code="length_mismatch",
        )


def _build_window_stream(
    name: str, shape: Sequence[int], dtype: Any, read_rows: Callable[[slice], Array], order: str
) -> WindowStream:
    """Validate a one-hot array's shape, and stream it. `order` gives each channel's base."""
    require(
        len(shape) == 3 and 4 in shape[1:] and dtype.kind in "biuf",
        f"{name} is {dtype} of shape {tuple(shape)}, "
        "but one-hot DNA is (pairs, 4, length) or (pairs, length, 4).",
        code="invalid_shape",
    )
    row_count = shape[0]
    is_channels_first = shape[1] == 4
    length = shape[2] if is_channels_first else shape[1]
    require(
        0 < row_count <= MAX_ROWS,
        f"{name} has {row_count:,} rows; the limit is 1 to {MAX_ROWS:,}.",
        code="limit_exceeded",
    )
    require(
        0 < length <= MAX_WINDOW_LENGTH,
        f"{name} has windows of {length:,} bases; the limit is 1 to {MAX_WINDOW_LENGTH:,}.",
        code="limit_exceeded",
    )
    tile_rows = max(1, _TILE_BYTES // (4 * length * dtype.itemsize))
    task_rows = tile_rows * _TILES_PER_TASK

    def pack_rows(rows: slice) -> DnaArray:
        with translate_io_errors(name):
            one_hot = read_rows(rows)
        if not is_channels_first:
            one_hot = one_hot.transpose(0, 2, 1)
        tiles = parallel.split_range(len(one_hot), tile_rows)
        return np.concatenate([dna.pack_one_hot(one_hot[tile], order) for tile in tiles])

    def iter_blocks() -> Iterator[DnaArray]:
        has_bases = False
        for block in parallel.split_range(row_count, tile_rows * _TILES_PER_BLOCK):
            tasks = [
                slice(start, min(start + task_rows, block.stop))
                for start in range(block.start, block.stop, task_rows)
            ]
            codes = np.concatenate(parallel.map_parallel(pack_rows, tasks))
            has_bases = has_bases or bool(codes.any())
            yield codes
        require(
            has_bases, f"{name} has no base but N: no position is one-hot.", code="masked_genome"
        )

    return WindowStream(row_count, length, iter_blocks)


def _read_labels(name: str, array: Any) -> IntArray:
    require(
        array.dtype.kind in "biuf" and array.ndim and array.size == array.shape[0] <= MAX_ROWS,
        f"{name} must be one numeric column of at most {MAX_ROWS:,} rows, "
        f"not {array.dtype} of shape {array.shape}.",
        code="invalid_shape",
    )
    with translate_io_errors(name):
        labels = np.asarray(array).ravel()
    if len(rows := np.flatnonzero((labels != 0) & (labels != 1))):
        raise UserError(
            f"{name}, row {rows[0] + 1}: the label is {labels[rows[0]]}, but it must be 0 or 1.",
            code="invalid_cell",
        )
    return labels.astype(np.int8)


def _map_rows(path: FilePath, dtype: Any, offset: int, shape: Sequence[int], rows: slice) -> Array:
    # Mapping one slice at a time bounds memory use, and needs neither a copy nor HDF5's lock.
    offset += rows.start * shape[1] * shape[2] * dtype.itemsize
    return np.asarray(np.memmap(path, dtype, "r", offset, (rows.stop - rows.start, *shape[1:])))


def read_hdf5(path: FilePath, order: str) -> list[SequencePairs]:
    """Open each cell line of a file in SPEID's layout."""
    import h5py

    display_name = get_display_name(path)
    with translate_io_errors(f"{display_name} (HDF5)"):
        file = h5py.File(path, "r", locking=False, rdcc_nbytes=64 * 2**20)
        dataset_names = [name for name in file if isinstance(file.get(name), h5py.Dataset)]
    for name in file:
        link = file.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink) and file.get(name) is None:
            raise UserError(
                f"{display_name}: {name!r} is an external link to {link.filename}, which cannot "
                "be opened. Put that file in the same directory.",
                code="file_not_found",
            )
    require(
        not any("pandas_type" in file[name].attrs for name in file if name in file),
        f"{display_name} is a pandas table, which cannot be opened without unpickling. "
        "For TargetFinder, convert training.csv.gz from the same directory.",
        code="wrong_file_type",
    )

    def get_dataset(*aliases: str) -> Any:
        names = [name for name in aliases if name in dataset_names]
        require(names, f"{display_name} lacks the dataset {aliases[0]!r}.", code="missing_dataset")
        return file[names[0]]

    def open_windows(name: str) -> WindowStream:
        dataset = get_dataset(name)
        shape = dataset.shape or ()
        read_rows = dataset.__getitem__
        # For an external link, the offset is into the linked file.
        if (offset := dataset.id.get_offset()) is not None:
            read_rows = partial(_map_rows, dataset.file.filename, dataset.dtype, offset, shape)
        name = f"{display_name}: {name}"
        return _build_window_stream(name, shape, dataset.dtype, read_rows, order)

    cell_pairs = []
    for name in dataset_names:
        if match := re.fullmatch(r"(.+)_X_enhancers|X_enhancers_train", name):
            cell = match[1]
            dataset = get_dataset(*((f"{cell}labels", f"{cell}_labels") if cell else ("y_train",)))
            enhancers = open_windows(name)
            promoters = open_windows(name.replace("X_enhancers", "X_promoters"))
            labels = _read_labels(f"{display_name}: {dataset.name[1:]}", dataset)
            cell_pairs.append(SequencePairs(cell, enhancers, promoters, labels))
    require(
        cell_pairs,
        f"{display_name} is not in SPEID's layout: it has neither CELL_X_enhancers nor "
        f"X_enhancers_train. Its datasets: {', '.join(dataset_names[:8]) or 'none'}.",
        code="missing_dataset",
    )
    return cell_pairs


def find_npy_files(path: FilePath) -> tuple[str, list[Path]]:
    """Find a cell line's name and its enhancer, promoter and label files, from any one of them."""
    match = _NPY_NAME_PATTERN.fullmatch(Path(path).name)
    if not match:
        raise UserError(
            f"{get_display_name(path)} must be named CELL_enhancers.npy, CELL_promoters.npy or "
            "CELL_labels.npy.",
            code="invalid_file_name",
        )
    return match[1], [Path(path).with_name(f"{match[1]}_{name}.npy") for name in _ARRAY_NAMES]


def _open_npy(path: Path) -> Any:
    is_npy = read_magic_bytes(path).startswith(NPY_MAGIC_BYTES)
    require(is_npy, f"{path} is not a .npy file.", code="wrong_file_type")
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise build_corruption_error(path, error, "numeric array") from None


def _open_npy_windows(path: Path, order: str) -> WindowStream:
    array = _open_npy(path)
    read_rows = array.__getitem__
    if array.flags.c_contiguous:
        read_rows = partial(_map_rows, path, array.dtype, array.offset, array.shape)
    return _build_window_stream(str(path), array.shape, array.dtype, read_rows, order)


def read_npy(path: FilePath, order: str) -> SequencePairs:
    cell, (enhancer_path, promoter_path, label_path) = find_npy_files(path)
    return SequencePairs(
        cell,
        _open_npy_windows(enhancer_path, order),
        _open_npy_windows(promoter_path, order),
        _read_labels(str(label_path), _open_npy(label_path)),
    )


def _open_fasta_windows(path: FilePath) -> WindowStream:
    row_count = 0
    length = 0
    for row_count, (name, codes) in enumerate(read_fasta_records(path), 1):
        length = length or len(codes)
        require(
            len(codes) == length > 0,
            f"{get_display_name(path)}: record {row_count} ({name}) has {len(codes):,} bases, "
            f"and the first has {length:,}. Windows must have equal, non-zero lengths.",
            code="length_mismatch",
        )

    def iter_blocks() -> Iterator[DnaArray]:
        records = (codes for _, codes in read_fasta_records(path))
        while block := list(itertools.islice(records, 1024)):
            yield np.stack(block)

    return WindowStream(row_count, length, iter_blocks)


def read_fasta_pairs(
    enhancers: FilePath, promoters: FilePath, labels: FilePath | None = None
) -> SequencePairs:
    values = None if labels is None else read_table(labels, _LABELS).parse_labels("label")
    return SequencePairs(
        None, _open_fasta_windows(enhancers), _open_fasta_windows(promoters), values
    )


def check_channel_order(windows: WindowStream, order: str, display_name: str) -> None:
    """Reject an order under which a dinucleotide other than CG is the strongly depleted one.

    Vertebrate DNA is depleted in CG. DNA without a depleted dinucleotide, such as the null genome,
    is consistent with every order.
    """
    ratios, dinucleotide_count = dna.compute_dinucleotide_ratios(next(windows.iter_blocks())[:1000])
    first, second = divmod(int(ratios.argmin()), 4)
    min_ratio = ratios[first, second]
    cg_ratio = ratios[1, 2]
    if dinucleotide_count < 5000 or min_ratio > 0.6 or cg_ratio < max(0.7, 1.5 * min_ratio):
        return
    dinucleotide = dna.BASES[first] + dna.BASES[second]
    suggestion = ""
    if first != second:
        bases = dict(zip(map(order.index, dinucleotide), "CG"))
        other_bases = iter("AT")
        likely_order = "".join(bases.get(channel) or next(other_bases) for channel in range(4))
        suggestion = f", probably {likely_order}"
    raise UserError(
        f"{display_name} is inconsistent with the channel order {order}: {dinucleotide} is "
        f"depleted ({min_ratio:.2f} of expected) and CG is not ({cg_ratio:.2f}). Pass the file's "
        f"`channel_order`{suggestion}, or `channel_check=False` if the DNA is not vertebrate.",
        code="channel_order_mismatch",
    )
