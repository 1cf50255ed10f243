"""Pair tables: their anchors, labels, cell lines and feature columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.known_schemas import BEDPE, COORDINATE_FIELDS, CRISPR, FITHIC, PAIRS
from epitool.formats.tables.reader import read_table, stream_table
from epitool.formats.tables.schema import strip_column_name
from epitool.formats.tables.table import TextTable, format_count, log_table_summary, parse_label
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.genome.intervals import GlobalCoordinates, Intervals, hash_integers
from epitool.genome.pairs import ANCHOR_NAMES, Elements, Pairs
from epitool.runtime.progress import log_info

NAME_FIELDS = ("enhancer_name", "promoter_name", "gene_id")
DISTANCE_COLUMN = "distance"

_MIN_BIN_SIZE = 200
_CELL_PREFIX_PATTERN = re.compile(r"([^|:]+)\|\w+:\d+-\d+")  # TargetFinder: K562|chr1:540-900
_REGION_FEATURE_PATTERN = re.compile(r".+ \((enhancer|promoter|window)\)")
# These three match stripped column names.
_CRISPR_FEATURE_PATTERN = re.compile(r".+(rpm(expandedregion)?|percentile|peakoverlap)")
_LABEL_DERIVED_PATTERN = re.compile(
    r"label|regulated|significant|effectsize.*|pvalue.*|powerateffectsize.*|interactionsinwindow"
    r"|(imputed)?(in)?direct(vsindirect|rate).*"
)
_SAMPLING_COLUMN_PATTERN = re.compile(
    r"bin|enhancerdistancetopromoter|activepromotersinwindow|window(start|end)"
)
_METADATA_FIELDS = (*COORDINATE_FIELDS, *NAME_FIELDS, "cell", "negative_rate", "valid")


def add_bin_anchors(table: TextTable, midpoints: Sequence[IntArray]) -> TextTable:
    """Add anchors from their midpoints. Equal bins that start at 0 determine the bin size."""
    half_size = int(np.gcd.reduce(np.concatenate(midpoints)))
    require(
        2 * half_size >= _MIN_BIN_SIZE
        and all((midpoint // half_size % 2).all() for midpoint in midpoints),
        f"{table.display_name} gives only fragment midpoints, and the fragments differ in size. "
        "Write each fragment's start and end, as BEDPE.",
        code="unknown_bin_size",
    )
    for anchor_name, midpoint in zip(ANCHOR_NAMES, midpoints):
        table = table.add_column(f"{anchor_name}_start", midpoint - half_size)
        table = table.add_column(f"{anchor_name}_end", midpoint + half_size)
    return table


def drop_invalid_rows(table: TextTable) -> TextTable:
    """Drop a CRISPR benchmark's invalid and unmapped rows. Give Fit-Hi-C's rows their anchors."""
    if "valid" in table:
        is_invalid = table.map_values("valid", lambda text: parse_label(text) != 1, "") == 1
        table = table.drop_rows(is_invalid, "whose ValidConnection is not TRUE")
    if table.schema is CRISPR:
        is_unmapped = np.any([table.is_missing(field) for field in COORDINATE_FIELDS], axis=0)
        table = table.drop_rows(is_unmapped, "with NA for a coordinate")
    if table.schema is FITHIC and len(table):
        midpoints = [table.parse_integers(f"{name}_midpoint") for name in ANCHOR_NAMES]
        return add_bin_anchors(table, midpoints)
    return table


def drop_mirrored_rows(table: TextTable) -> TextTable:
    """Keep the row from the upstream anchor, where most pairs are listed from both anchors.

    WashU's longrange and Cicero do so. A table that tells enhancers from promoters is unchanged.
    """
    has_roles = not table.schema.find_fields or any(
        name in table for name in (*NAME_FIELDS, "label")
    )
    if has_roles or "promoter_region" not in table or not len(table):
        return table
    first, second = parse_anchors(table)
    keys = hash_integers(first.compute_hashes()) + second.compute_hashes()
    mirrored_keys = hash_integers(second.compute_hashes()) + first.compute_hashes()
    has_mirror = np.isin(mirrored_keys, keys)
    if has_mirror.mean() <= 0.5:
        return table
    get_midpoints = GlobalCoordinates().get_midpoints
    is_downstream = get_midpoints(first) > get_midpoints(second)
    return table.drop_rows(has_mirror & is_downstream, "that repeat a pair from its other anchor")


def read_pair_table(path: FilePath) -> TextTable:
    table = drop_mirrored_rows(drop_invalid_rows(read_table(path, PAIRS)))
    table.log_summary()
    return table


def stream_pair_table(path: FilePath) -> Iterator[TextTable]:
    row_count = 0
    dropped_counts = Counter[str]()
    for block in map(drop_invalid_rows, stream_table(path, PAIRS)):
        row_count += len(block)
        dropped_counts += block.dropped_counts
        yield block
    usage = format_count(row_count, "row")
    log_table_summary(block.display_name, block.schema, usage, dropped_counts)


def parse_anchors(table: TextTable) -> tuple[Intervals, Intervals]:
    return table.parse_intervals("enhancer_"), table.parse_intervals("promoter_")


def replace_anchors(table: TextTable, enhancers: Intervals, promoters: Intervals) -> TextTable:
    for anchor_name, anchor in zip(ANCHOR_NAMES, (enhancers, promoters)):
        start = anchor.start + table.schema.one_based
        for name, values in {"chrom": anchor.chrom, "start": start, "end": anchor.end}.items():
            table = table.add_column(f"{anchor_name}_{name}", values)
    return table


def bind_bedpe_labels(table: TextTable, expected_values: set[int]) -> TextTable | None:
    """Bind "label" to BEDPE's score or name column, if one has exactly `expected_values`."""
    if table.schema is BEDPE:
        for index in (7, 6):
            if index < len(table.header):
                labeled = replace(table, fields={**table.fields, "label": index})
                if set(map(parse_label, labeled.factorize("label")[0])) == expected_values:
                    return labeled
    return None


def bind_label_column(table: TextTable, column: str | None) -> TextTable:
    """Bind "label" to `column`, or else to the column that is detected."""
    if column:
        return table.bind_field("label", column, "`label_column`")
    # A constant column may be a placeholder, so prefer one with both labels, and never use zeros.
    if labeled := bind_bedpe_labels(table, {0, 1}) or bind_bedpe_labels(table, {1}):
        log_info(
            f"{table.display_name}: read column {labeled.fields['label'] + 1} as the labels.",
            code="label_column_inferred",
        )
        return labeled
    if "label" not in table:
        log_info(
            f"{table.display_name} has no label column. To use one, name it with `label_column`.",
            code="no_label_column",
        )
    return table


def has_labels(table: TextTable) -> bool:
    return "label" in table and not table.is_missing("label").all()


def _parse_negative_rate(table: TextTable) -> float | None:
    field = "negative_rate"
    if field not in table or np.isnan(rates := table.parse_floats(field)).all():
        return None
    table.reject_rows(~((rates > 0) & (rates <= 1)), field, "but it must be above 0 and at most 1")
    table.reject_rows(rates != rates[0], field, "but all rows of a cell line must have one rate")
    return float(rates[0])


def parse_pairs(
    table: TextTable, lengths: Sequence[int], distinct_contigs: Collection[str] = ()
) -> Pairs:
    """Parse pairs with enhancer and promoter windows of `lengths` bp.

    `distinct_contigs` are not merged with other spellings of their names.
    """
    negative_rate = _parse_negative_rate(table)
    enhancer, promoter = (
        Elements.from_intervals(intervals, length, distinct_contigs)
        for intervals, length in zip(parse_anchors(table), lengths)
    )
    labels = table.parse_labels("label") if has_labels(table) else None
    names = {name: table.parse_strings(name) for name in NAME_FIELDS if name in table}
    return Pairs(enhancer, promoter, labels, names, negative_rate)


def find_cell_masks(table: TextTable) -> dict[str, BoolArray]:
    """Find the row mask of each cell line that the table names."""
    if "cell" in table:
        names, codes = table.factorize("cell")
        if names != [""]:
            is_empty = np.array([not name for name in names])[codes]
            table.reject_rows(is_empty, "cell", "but it must name a cell line")
            return {name: codes == code for code, name in enumerate(names)}
    if "enhancer_name" in table:
        names = table.factorize("enhancer_name")[0]
        prefixes = {match and match[1] for match in map(_CELL_PREFIX_PATTERN.fullmatch, names)}
        if len(prefixes) == 1 and (cell := prefixes.pop()):
            return {cell: np.ones(len(table), bool)}
    return {}


# Feature columns


def is_label_derived(table: TextTable, index: int) -> bool:
    """Test whether a column is the label, or is named as a measurement that determines it."""
    is_measurement = _LABEL_DERIVED_PATTERN.fullmatch(strip_column_name(table.header[index]))
    return bool(is_measurement) or index == table.fields.get("label")


def _find_default_features(table: TextTable) -> dict[str, str]:
    """Map each column that is a feature by default to its region."""
    regions = {}
    for name in table.header:
        if match := _REGION_FEATURE_PATTERN.fullmatch(name.lower()):
            regions[name] = match[1]
        elif table.schema is CRISPR and _CRISPR_FEATURE_PATTERN.fullmatch(strip_column_name(name)):
            regions[name] = "enhancer"
    return regions | {DISTANCE_COLUMN: "pair"} if table.schema is CRISPR else regions


def _parse_distances(table: TextTable) -> FloatArray:
    """Parse the CRISPR benchmark's distances in bp, or else compute those between midpoints."""
    for name in table.header:
        if strip_column_name(name) == "distancetotss":
            return abs(table.bind_field("distance", name).parse_base_pairs("distance"))
    distances = Pairs.from_intervals(*parse_anchors(table)).compute_distances()
    return np.where(np.isinf(distances), np.nan, distances)


def _parse_feature(table: TextTable, column: str) -> tuple[str, FloatArray]:
    """Return a feature's name as the header spells it, and its values."""
    if column == DISTANCE_COLUMN and DISTANCE_COLUMN not in map(strip_column_name, table.header):
        return DISTANCE_COLUMN, _parse_distances(table)
    table = table.bind_field("feature", column, "`feature_columns`")
    index = table.fields["feature"]
    name = table.header[index]
    require(
        not is_label_derived(table, index),
        f"{table.display_name}: the column {column!r} derives from the labels, so it cannot be a "
        "feature.",
        code="label_derived_column",
    )
    require(
        not _SAMPLING_COLUMN_PATTERN.fullmatch(strip_column_name(name))
        and index not in map(table.fields.get, _METADATA_FIELDS),
        f"{table.display_name}: the column {column!r} identifies a pair or describes its "
        "sampling, so it cannot be a feature.",
        code="metadata_column",
    )
    values = table.parse_floats("feature")
    table.reject_rows(abs(values) > 3e38, "feature", "but a feature must be finite or empty")
    return name, values


def parse_features(
    table: TextTable, requested_columns: Sequence[str]
) -> tuple[list[str], list[str], FloatArray]:
    """Parse the requested or default features: names, regions, and float32 (rows, columns)."""
    default_regions = _find_default_features(table)
    columns = list(requested_columns or default_regions)
    names = []
    values = np.empty((len(table), len(columns)), np.float32)
    for index, column in enumerate(columns):
        name, values[:, index] = _parse_feature(table, column)
        names.append(name)
    return names, [default_regions.get(name, "pair") for name in names], values
