"""Sparse matrices of cells by peaks in HDF5: AnnData's .h5ad and Cell Ranger's .h5.

The matrix is summed per cluster in batches, so memory does not depend on the number of cells.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.errors import UserError, require
from epitool.formats.clusters import CellClusters
from epitool.formats.count_matrices import (
    COORDINATE_COLUMNS,
    CountMatrix,
    build_peaks,
    locate_named_peaks,
    match_cells,
)
from epitool.formats.files import build_corruption_error, get_display_name
from epitool.formats.tables.regions import parse_regions
from epitool.formats.tables.schema import REGION_PATTERN
from epitool.formats.tables.table import format_examples
from epitool.formats.tables.untyped import find_column
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import Intervals, Peaks
from epitool.runtime.jit import borrowing_kernel
from epitool.runtime.parallel import split_range
from epitool.runtime.progress import log_info

_BATCH_VALUES = 2**21
_PREVIEW_VALUES = 100_000  # are tested for being counts
_MIN_PEAK_FRACTION = 0.05
_MAX_UNCLUSTERED_ROWS = 100  # more rows than this are cells, not samples


@dataclass(frozen=True)
class _CellMatrix:
    values: Any  # a dense dataset of cells by features, or a group of data, indices and indptr
    is_by_cell: bool  # whether indptr runs over the cells
    barcodes: StringArray
    feature_names: StringArray
    feature_columns: Any  # the group of further columns per feature
    cell_columns: Any


def _read_column(element: Any) -> Array:
    """Read an AnnData column. Missing values of a categorical or nullable one become ""."""
    if isinstance(element, h5py.Dataset):
        if "categories" not in element.attrs:
            is_text = h5py.check_string_dtype(element.dtype)
            return element.astype("T")[:].astype(object) if is_text else element[:]
        categories = element.file[element.attrs["categories"]]  # before AnnData 0.8
        codes = element[:]
    elif "codes" in element:
        categories = element["categories"]
        codes = element["codes"][:]
    else:
        return np.where(element["mask"][:], "", _read_column(element["values"]).astype(object))
    return np.append(_read_column(categories).astype(object), "")[codes]


def _read_strings(element: Any) -> StringArray:
    return np.array(list(map(str, _read_column(element).tolist())), object)


def _has_counts(matrix: Any) -> bool:
    preview = matrix["data"][:_PREVIEW_VALUES] if isinstance(matrix, h5py.Group) else matrix[:1]
    return bool(((preview >= 0) & (preview == np.floor(preview))).all())


def _open_anndata(file: h5py.File, display_name: str) -> _CellMatrix:
    require(
        isinstance(file.get("obs"), h5py.Group) and isinstance(file.get("var"), h5py.Group),
        f"{display_name} is HDF5, but neither AnnData 0.7 or later nor a Cell Ranger matrix.",
        code="wrong_file_type",
    )
    keys = [key for key in ("layers/counts", "X", "raw/X") if key in file]
    require(
        keys,
        f"{display_name} has no matrix X. Store the counts of cells by peaks in it.",
        code="empty_input",
    )
    key = next((key for key in keys if _has_counts(file[key])), keys[0])
    if key != "X":
        log_info(f"{display_name}: using the counts in {key}.", code="matrix_layer")
    obs = file["obs"]
    var = file["raw/var" if key == "raw/X" else "var"]
    return _CellMatrix(
        file[key],
        file[key].attrs.get("encoding-type") != "csc_matrix",
        _read_strings(obs[obs.attrs["_index"]]),
        _read_strings(var[var.attrs["_index"]]),
        var,
        obs,
    )


def _open_cell_ranger(matrix: h5py.Group) -> _CellMatrix:
    barcodes = _read_strings(matrix["barcodes"])
    return _CellMatrix(matrix, True, barcodes, _read_strings(matrix["features/id"]), {}, {})


@contextmanager
def _open_matrix(path: Path) -> Iterator[_CellMatrix]:
    try:
        with h5py.File(path, "r") as file:
            if "matrix/barcodes" in file:
                yield _open_cell_ranger(file["matrix"])
            else:
                yield _open_anndata(file, get_display_name(path))
    except UserError:
        raise
    except (OSError, KeyError, IndexError, ValueError) as error:
        raise build_corruption_error(path, error, "HDF5 matrix") from None


def _locate_features(
    matrix: _CellMatrix, named_peaks: Peaks | None, display_name: str
) -> tuple[Intervals, BoolArray]:
    """Return the coordinates of the features that are peaks, and which those are."""
    names = pa.array(matrix.feature_names, pa.string())
    is_peak = np.asarray(pc.match_substring_regex(names, REGION_PATTERN))
    # A multiome matrix also has genes, but a few gene symbols resemble regions.
    if is_peak.mean() > _MIN_PEAK_FRACTION:
        if not is_peak.all():
            log_info(
                f"{display_name}: left out {(~is_peak).sum():,} features that are not peaks "
                f"({format_examples(matrix.feature_names[~is_peak])}).",
                code="rows_dropped",
            )
        return parse_regions(names.filter(is_peak), display_name), is_peak
    is_peak = np.ones(len(names), bool)
    keys = list(matrix.feature_columns)
    indices = [find_column(keys, aliases) for aliases in COORDINATE_COLUMNS.values()]
    columns = [matrix.feature_columns[keys[index]] for index in indices if index is not None]
    if len(columns) < len(indices):
        return locate_named_peaks(matrix.feature_names, named_peaks, display_name), is_peak
    chrom, start, end = columns
    intervals = Intervals.from_columns(_read_strings(chrom), _read_column(start), _read_column(end))
    return intervals, is_peak


def _read_cell_clusters(matrix: _CellMatrix, column: str | None, display_name: str) -> CellClusters:
    """Cluster the cells by a column of obs. Without one, each of a few rows is a sample."""
    columns = [name for name in matrix.cell_columns if not name.startswith("_")]
    choices = f" or one of its columns: {', '.join(columns[:30])}" if columns else ""
    if column is None:
        require(
            len(matrix.barcodes) <= _MAX_UNCLUSTERED_ROWS,
            f"{display_name} has {len(matrix.barcodes):,} cells. Set `clusters` to a barcode "
            f"table{choices}.",
            code="missing_input",
        )
        return CellClusters.from_labels(display_name, matrix.barcodes, matrix.barcodes)
    require(
        column in columns,
        f"`clusters` is {column!r}, which is neither a file nor a column of {display_name}. "
        f"Set it to a barcode table{choices}.",
        code="missing_column",
    )
    labels = _read_strings(matrix.cell_columns[column])
    return CellClusters.from_labels(display_name, matrix.barcodes, labels)


@borrowing_kernel
def _add_cells(
    indptr: IntArray, indices: IntArray, data: Array, clusters: IndexArray, totals: FloatArray
) -> None:
    """Add a batch of cells to `totals`, (clusters, features), by cluster for the CPU cache."""
    for cluster in range(len(totals)):
        for cell in range(len(clusters)):
            if clusters[cell] == cluster:
                for position in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
                    totals[cluster, indices[position]] += data[position]


@borrowing_kernel
def _add_features(
    indptr: IntArray, indices: IntArray, data: Array, clusters: IndexArray, totals: FloatArray
) -> None:
    """Add a batch of features to `totals`, (features of the batch, clusters)."""
    for feature in range(len(totals)):
        for position in range(np.uint64(indptr[feature]), np.uint64(indptr[feature + 1])):
            cluster = clusters[indices[position]]
            if cluster >= 0:
                totals[feature, cluster] += data[position]


def _iter_sparse_batches(
    group: h5py.Group, row_count: int, column_count: int
) -> Iterator[tuple[slice, IntArray, IntArray, FloatArray]]:
    """Yield ranges of the compressed rows, each with its validated indptr, indices and data."""
    indptr = group["indptr"][:].astype(np.int64)
    value_count = min(len(group["data"]), len(group["indices"]))
    if len(indptr) != row_count + 1 or (np.diff([0, *indptr, value_count]) < 0).any():
        raise ValueError("indptr does not match the matrix")
    first = 0
    while first < row_count:
        stop = int(np.searchsorted(indptr, indptr[first] + _BATCH_VALUES, "right")) - 1
        stop = max(stop, first + 1)
        values = slice(indptr[first], indptr[stop])
        indices = group["indices"][values].astype(np.int32, copy=False).view(np.uint32)
        if indices.max(initial=0) >= column_count:
            raise ValueError("an index exceeds the shape of the matrix")
        data = group["data"][values].astype(np.float32, copy=False)
        yield slice(first, stop), indptr[first : stop + 1] - indptr[first], indices, data
        first = stop


def _sum_clusters(matrix: _CellMatrix, clusters: IndexArray, cluster_count: int) -> FloatArray:
    """Sum each cluster's cells, as (features, clusters). float32 is exact up to 16 million."""
    cell_count = len(clusters)
    feature_count = len(matrix.feature_names)
    if not matrix.is_by_cell:
        totals = np.zeros((feature_count, cluster_count), np.float32)
        for rows, *batch in _iter_sparse_batches(matrix.values, feature_count, cell_count):
            _add_features(*batch, clusters, totals[rows])
        return totals
    totals = np.zeros((cluster_count, feature_count), np.float32)
    if isinstance(matrix.values, h5py.Group):
        for rows, *batch in _iter_sparse_batches(matrix.values, cell_count, feature_count):
            _add_cells(*batch, clusters[rows], totals)
    else:
        membership = np.arange(cluster_count)[:, None] == clusters
        for rows in split_range(cell_count, max(_BATCH_VALUES // feature_count, 1)):
            totals += membership[:, rows] @ matrix.values[rows].astype(np.float32)
    return totals.T


def read_cell_matrix(
    path: Path, clusters: CellClusters | str | None, named_peaks: Peaks | None
) -> CountMatrix:
    """Sum the cells of each cluster. `clusters` is a barcode table or the name of an obs column."""
    display_name = get_display_name(path)
    with _open_matrix(path) as matrix:
        intervals, is_peak = _locate_features(matrix, named_peaks, display_name)
        if isinstance(clusters, CellClusters):
            indices, cell_counts = match_cells(matrix.barcodes.tolist(), clusters, display_name)
        else:
            clusters = _read_cell_clusters(matrix, clusters, display_name)
            indices = clusters.cluster_indices
            cell_counts = np.bincount(indices[indices >= 0])
        values = _sum_clusters(matrix, indices, len(clusters.names))[is_peak]
    require(
        np.isfinite(values).all(),
        f"{display_name} has values that are not finite. Provide raw counts.",
        code="invalid_cell",
    )
    peaks = build_peaks(intervals, matrix.feature_names[is_peak])
    return CountMatrix(display_name, peaks, values, clusters.names, clusters.groups, cell_counts)
