"""Matrices of peaks by samples as text: featureCounts, nf-core, deepTools and plain tables."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.clusters import CellClusters
from epitool.formats.files import FilePath
from epitool.formats.tables.regions import are_regions, expand_region, is_region
from epitool.formats.tables.schema import is_value
from epitool.formats.tables.table import TextTable, format_examples
from epitool.formats.tables.untyped import find_column, stream_untyped_table
from epitool.genome import FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import Intervals, Peaks
from epitool.runtime.progress import log_info, log_warning

COORDINATE_COLUMNS = {
    "chrom": "chrom|chr|chromosome|seqnames|seqname|contig",
    "start": "start|chromStart",
    "end": "end|chromEnd|stop",
}
_NAME_COLUMNS = "Geneid|name|peak_id|peak_name|peak|interval_id|id|region"
_ANNOTATION_COLUMNS = ("strand", "length", "width", "score", "summit")
_FILE_SUFFIX_PATTERN = re.compile(r"(\.m(Lb|Rp)\.clN)?(\.sorted)?\.(bam|sam|bw|bigwig)$", re.I)
_NF_CORE_REPLICATE_PATTERN = re.compile(r"(.+)_(?:REP|R)\d+\.mLb\.clN\..*")


@dataclass(frozen=True)
class CountMatrix:
    display_name: str
    peaks: Peaks  # in the file's order; they may overlap
    values: FloatArray  # (peaks, samples), finite
    names: tuple[str, ...]
    groups: tuple[str, ...]
    cell_counts: IntArray | None = None  # per sample, if the samples are clusters of cells


def build_peaks(intervals: Intervals, names: StringArray | None) -> Peaks:
    return Peaks(intervals, np.ones(len(intervals)), intervals.midpoint, names)


def locate_named_peaks(names: StringArray, peaks: Peaks | None, display_name: str) -> Intervals:
    """Look up the coordinates of a matrix that has only peak ids."""
    if peaks is None or peaks.name is None:
        raise UserError(
            f"{display_name} has no coordinates for its peaks ({format_examples(names)}). Name "
            "them as in chr1:100-200, add chrom, start and end, or provide `peaks` with these "
            "names. A matrix of genes cannot be linked.",
            code="missing_coordinates",
        )
    row_by_name = {name: row for row, name in enumerate(peaks.name)}
    missing = [name for name in names if name not in row_by_name]
    require(
        not missing,
        f"`peaks` lacks {len(missing):,} peaks of {display_name}: {format_examples(missing)}",
        code="unknown_peak",
    )
    return peaks.intervals[np.array([row_by_name[name] for name in names])]


def match_cells(
    barcodes: Sequence[str], clusters: CellClusters, display_name: str
) -> tuple[IndexArray, IntArray]:
    """Return the cluster of each cell of a matrix, or -1, and each cluster's cell count."""
    row_by_barcode = clusters.index_barcodes()
    rows = np.array([row_by_barcode.get(barcode, -1) for barcode in barcodes])
    is_matched = np.isin(np.arange(len(clusters.barcodes)), rows)
    cell_counts = clusters.count_matched_cells(is_matched, display_name, barcodes)
    if unlisted := [barcode for barcode, row in zip(barcodes, rows) if row < 0]:
        log_info(
            f"Left out {len(unlisted):,} of {len(rows):,} cells of {display_name} that "
            f"{clusters.display_name} does not list: {format_examples(unlisted)}",
            code="unlisted_barcodes",
        )
    return np.where(rows >= 0, clusters.cluster_indices[rows], -1), cell_counts


def _locate_fields(table: TextTable) -> dict[str, int]:
    """Find the columns of the coordinates, if there are any, and of the peak's name."""
    header = table.header
    require(
        find_column(header, "num_samples") is None,
        f"{table.display_name} is nf-core's table of peak calls, not of counts. Provide the file "
        "that ends in featureCounts.txt.",
        code="wrong_file_type",
    )
    columns = {field: find_column(header, names) for field, names in COORDINATE_COLUMNS.items()}
    fields = {field: index for field, index in columns.items() if index is not None}
    name_index = find_column(header, _NAME_COLUMNS + "|")
    if len(fields) == len(columns):
        return fields if name_index is None else {**fields, "name": name_index}
    require(
        not are_regions(header[1:]),
        f"{table.display_name} has a column per peak. Transpose it to a row per peak.",
        code="transposed_matrix",
    )
    require(
        not is_region(header[0]) and not is_region("-".join(header[:3])),
        f"{table.display_name} has no header. Add a first line that names the samples.",
        code="missing_header",
    )
    return {"name": name_index or 0}


def _find_sample_columns(table: TextTable) -> list[int]:
    annotation_indices = {find_column(table.header, name) for name in _ANNOTATION_COLUMNS}
    indices = []
    text_columns = []
    for index, name in enumerate(table.header):
        if not name or index in annotation_indices or index in table.fields.values():
            continue
        cells = [cell.strip() for cell in table.columns[index][:100].to_pylist()]
        if any(map(is_value, cells)):
            indices.append(index)
        else:
            text_columns.append(name)
    if text_columns:
        log_warning(
            f"{table.display_name}: ignored columns without numbers: {', '.join(text_columns)}.",
            code="ignored_columns",
        )
    require(indices, f"{table.display_name} has no column of counts.", code="missing_column")
    return indices


def _parse_values(table: TextTable, column_indices: Sequence[int]) -> FloatArray:
    values = np.empty((len(table), len(column_indices)), np.float32, order="F")
    for output_index, index in enumerate(column_indices):
        column = replace(table, fields={"count": index})
        values[:, output_index] = column.parse_floats("count")
        is_invalid = ~np.isfinite(values[:, output_index])
        column.reject_rows(is_invalid, "count", "but a count must be a finite number")
    return values


def _parse_intervals(table: TextTable) -> Intervals:
    table.reject_rows(
        table.match_pattern("start", ";"),
        "start",
        "so this row is a gene with several exons. Count the reads in peaks instead",
        code="wrong_file_type",
    )
    intervals = table.parse_intervals()
    # featureCounts and GRanges are 1-based. nf-core passes BED starts, which may be 0, unchanged.
    is_one_based = find_column(table.header, "Geneid|seqnames") is not None
    return replace(intervals, start=np.maximum(intervals.start - is_one_based, 0))


def _derive_sample_names(columns: Sequence[str], display_name: str) -> tuple[list[str], list[str]]:
    """Shorten file names to sample names, and group the replicates of nf-core."""
    duplicates = [name for name, count in Counter(columns).items() if count > 1]
    require(
        not duplicates,
        f"{display_name} has several columns named {format_examples(duplicates)}. Rename them.",
        code="duplicate_column",
    )
    filenames = [
        PurePosixPath(name).name if _FILE_SUFFIX_PATTERN.search(name) else name for name in columns
    ]
    names = [_FILE_SUFFIX_PATTERN.sub("", name) for name in filenames]
    if len(set(names)) < len(names):
        names = list(columns)
    matches = map(_NF_CORE_REPLICATE_PATTERN.fullmatch, filenames)
    return names, [match[1] if match else name for match, name in zip(matches, names)]


def read_text_matrix(
    path: FilePath, clusters: CellClusters | None, named_peaks: Peaks | None
) -> CountMatrix:
    """Read a table with a row per peak. With `clusters`, columns are summed block by block."""
    blocks = stream_untyped_table(path, "a count matrix")
    table: TextTable | None = next(blocks)
    assert table is not None
    display_name = table.display_name
    require(len(table), f"{display_name} has a header but no rows.", code="empty_input")
    fields = _locate_fields(table)
    column_indices = _find_sample_columns(replace(table, fields=fields))
    columns = [table.header[index] for index in column_indices]
    names, groups = _derive_sample_names(columns, display_name)
    membership = cell_counts = None
    if clusters:
        barcodes = columns if set(columns) & set(clusters.barcodes) else names
        cluster_indices, cell_counts = match_cells(barcodes, clusters, display_name)
        membership = (cluster_indices[:, None] == np.arange(len(clusters.names))).astype(float)
        names = list(clusters.names)
        groups = list(clusters.groups)

    has_regions = "name" in fields and are_regions(table.columns[fields["name"]][:100].to_pylist())
    value_blocks = []
    name_blocks = []
    interval_blocks = []
    while table is not None:
        table = replace(table, fields=fields)
        if "chrom" in table:
            interval_blocks.append(_parse_intervals(table))
        elif has_regions:
            interval_blocks.append(expand_region(table, "name").parse_intervals())
        if "name" in table:
            name_blocks.append(table.parse_unique_strings("name"))
        values = _parse_values(table, column_indices)
        value_blocks.append(values if membership is None else values @ membership)
        table = next(blocks, None)

    peak_names = np.concatenate(name_blocks) if name_blocks else None
    if interval_blocks:
        intervals = Intervals.concatenate(interval_blocks)
    else:
        assert peak_names is not None
        intervals = locate_named_peaks(peak_names, named_peaks, display_name)
    peaks = build_peaks(intervals, peak_names)
    return CountMatrix(
        display_name, peaks, np.concatenate(value_blocks), tuple(names), tuple(groups), cell_counts
    )
