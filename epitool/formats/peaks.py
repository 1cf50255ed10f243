"""Interval tables: peaks with their signal and summit, named elements, and CTCF motif sites."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.known_schemas import PEAKS, SITES
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import is_number, strip_column_name
from epitool.formats.tables.table import MISSING_VALUES, TextTable, format_count
from epitool.genome import BoolArray, FloatArray, IntArray, StringArray
from epitool.genome.intervals import Intervals, MotifSites, Peaks, factorize_keys

NO_SIGNAL = "none"  # a value of a manifest's "signal" column
# Stripped names of columns that describe a peak's position, annotation or differential test.
_NON_SIGNAL_PATTERN = re.compile(
    r"x?|unnamed\d+|index|idx|.*id|n|rank|width|length|strand|cluster|group|gc.*|.*(start|end)"
    r"|.*(dist|log2?fc|logfold|foldchange|meandiff|pval|qval|padj|fdr).*|pct\d?|[pqz]|fold|stat|lfcse"
    r"|gene.*|(avg)?diff|zscore|scores|[ftb]|lr|num(peaks|samples)"
)
_COUNT_NAME_PATTERN = re.compile(r".*(bam|bw|bigwig|reads|counts?|[cr]pm|[rf]pkm)")
_MIN_ROWS_FOR_INFERENCE = 10  # to infer a column's meaning from its values

# CTCF, but not its paralog CTCFL; or one of JASPAR's three matrices for it.
_CTCF_PATTERN = r"(?i)(^|[^a-z0-9])(CTCF|MA0139|MA1929|MA1930)($|[^a-z0-9])"
_SATELLITE_PATTERN = r"(?i)CTCF.?Satellite"  # a repeat, which HOMER lists with the motif
_FACTOR_PATTERN = re.compile(r"MA\d{4}\.\d+|(?![ACGTN]+$)([A-Z]{2,})[A-Z\d:-]*")
_SITE_NAME_FIELDS = ("name", "other_name", "factor", "attributes")
_GETFASTA_NAME_PATTERN = re.compile(r"(?:.*::)?(.+):(\d+)-(\d+)(?:\(([.+-]?)\))?")


# Peaks


def _reject_bedpe(table: TextTable) -> None:
    """Reject BEDPE, but not the output of bedtools intersect -wb, whose two intervals overlap."""
    if table.has_header or not table.columns.keys() >= set(range(6)):
        return
    rows = list(zip(*(table.columns[index][:200].to_pylist() for index in range(6))))
    pairs = [row for row in rows if row[0] == row[3] and (row[1] + row[2]).isdecimal()]
    pairs = [row for row in pairs if row[4].isdecimal() and row[5].isdecimal()]
    are_reads = 8 in table.columns and table.columns[8][0].as_py() in ("+", "-")
    are_disjoint = any(int(row[2]) <= int(row[4]) or int(row[5]) <= int(row[1]) for row in pairs)
    require(
        not (2 * len(pairs) > len(rows) and (are_reads or are_disjoint)),
        f"{table.display_name} is BEDPE, with two intervals per row; expected peaks. Pass loops "
        "to `pairs(loops=FILE)`. For paired reads, list their BAM file as the track, or the "
        "fragments from: cut -f 1,2,6 > fragments.bed",
        code="wrong_file_type",
    )


def read_peak_table(
    path: FilePath, all_columns: bool = False, override: FormatOverride | None = None
) -> TextTable:
    override = override or FormatOverride()
    family = override.restrict_family(replace(PEAKS, reads_all_columns=all_columns))
    table = override.apply(read_table(path, family))
    if "chrom" not in override.columns:
        _reject_bedpe(table)
    if "ccre_class" in table:
        is_inactive = table.match_pattern("ccre_class", "Low-DNase")
        table = table.drop_rows(is_inactive, "that are inactive in this biosample (Low-DNase)")
    return table


def parse_peak_names(table: TextTable) -> StringArray | None:
    field = "accession" if "accession" in table else "name"
    if field not in table:
        return None
    if table[:1].is_missing(field).all() and len(table.factorize(field)[0]) == 1:
        return None
    return table.parse_unique_strings(field)


def _is_numeric_column(table: TextTable, index: int) -> bool:
    cells = [cell.strip() for cell in table.columns[index][:50].to_pylist()]
    values = [cell for cell in cells if cell.lower() not in MISSING_VALUES]
    return bool(values) and 2 * sum(map(is_number, values)) >= len(values)


def _find_signal_fields(table: TextTable) -> list[str]:
    """List the fields that may hold the signal, in order of preference."""
    if table.fields.get("name") == 3 == len(table.header) - 1 and not table.has_header:
        # Integers in the last column of BED4 are as likely to be peak numbers as signal.
        fraction = r"[.,]\d*[1-9]|[eE]-"
        is_signal = _is_numeric_column(table, 3) and table.match_pattern("name", fraction).any()
        return ["name"] if is_signal else []
    return [field for field in ("signal", "score") if field in table]


def _find_count_column(table: TextTable) -> str | None:
    """Find the only numeric column of unknown meaning, if it is named for reads. Reject others."""
    candidates = [
        name if table.has_header else str(index + 1)
        for index, name in enumerate(table.header)
        if index not in table.fields.values()
        and not _NON_SIGNAL_PATTERN.fullmatch(strip_column_name(name))
        and _is_numeric_column(table, index)
    ]
    if len(candidates) == 1 and _COUNT_NAME_PATTERN.fullmatch(strip_column_name(candidates[0])):
        return candidates[0]
    require(
        not candidates,
        f"{table.display_name} has no known signal column; the signal could be any of the "
        f"columns {', '.join(candidates[:20])}. Give its name or number, or {NO_SIGNAL!r}, in "
        "`peaks_format=\"signal=COLUMN\"` or in the column 'signal' of a manifest.",
        code="ambiguous_column",
    )
    return None


def _reject_value_lists(table: TextTable, field: str) -> None:
    """Reject "21,89" as a list of two values if many other rows hold a plain integer."""
    if table.delimiter == ";" or len(table) < _MIN_ROWS_FOR_INFERENCE:
        return
    if table.may_contain(field, b",") and table.match_pattern(field, r"^[1-9]\d*$").mean() >= 0.25:
        table.reject_rows(
            table.match_pattern(field, r"^\d+,[1-9]\d+$") & ~table.match_pattern(field, r",[27]5$"),
            field,
            "which looks like a list from bedtools merge -o collapse. Merge with -o max or "
            "-o sum, or write decimals with a point",
            code="ambiguous_number",
        )


def _is_ranking(values: FloatArray) -> bool:
    """Test for a permutation of 1 to N, such as ROSE's scores."""
    count = len(values)
    if count < _MIN_ROWS_FOR_INFERENCE or values.max() != count:
        return False
    return np.array_equal(np.sort(values), np.arange(1, count + 1))


def _parse_signal(table: TextTable, field: str) -> FloatArray:
    """Parse a signal column, with NaN for a missing value (which narrowPeak writes as -1)."""
    _reject_value_lists(table, field)
    signal = table.parse_floats(field)
    if not np.isfinite(signal).all():
        table.reject_rows(
            np.isinf(signal) | table.match_pattern(field, r"(?i)^\s*nan\s*$"),
            field,
            "but a signal must be finite. Remove or correct the row",
        )
    return np.where(signal == -1, np.nan, signal) if field == "signal" else signal


def _select_signal(table: TextTable, fields: list[str]) -> tuple[FloatArray, str]:
    """Parse the first usable signal field. Return its values and a description for the log."""
    description = "with no signal"
    for field in fields:
        signal = _parse_signal(table, field)
        if field == "score" and _is_ranking(signal):
            description = "with no signal, since the scores are ranks"
        # Tools that compute no signal fill its column with zeros.
        elif signal.any() or field == "user_signal":
            missing_count = int(np.isnan(signal).sum())
            if missing_count == len(table):
                return signal, "with no signal"
            index = table.fields[field]
            column = table.header[index] if table.has_header else f"column {index + 1}"
            missing = f" ({missing_count:,} have none, and count as 1)" if missing_count else ""
            return signal, f"with the signal in {column}{missing}"
    return np.full(len(table), np.nan), description


def _parse_summits(table: TextTable, peaks: Intervals) -> IntArray:
    """Parse 0-based summit positions. A missing or outlying summit becomes the midpoint."""
    if "summit_region" in table:
        summit = table.parse_intervals("summit_").midpoint
    elif "summit" in table and _is_numeric_column(table, table.fields["summit"]):
        summit = table.parse_base_pairs("summit") - table.schema.one_based
        if np.mean(summit < peaks.start) > 0.5:  # MACS 1 and others write an offset
            summit = peaks.start + summit
    elif "offset" in table and _is_numeric_column(table, table.fields["offset"]):
        summit = peaks.start + table.parse_base_pairs("offset")
    else:
        return peaks.midpoint
    is_inside = (summit >= peaks.start) & (summit < peaks.end)
    return np.where(is_inside, summit, peaks.midpoint).astype(np.int64)


def read_peaks(
    path: FilePath, signal_column: str | None = None, override: FormatOverride | None = None
) -> Peaks:
    """Read peaks. `signal_column` is a name or a 1-based number. A missing signal becomes 1."""
    parameter = "the manifest's 'signal'"
    if override and "signal" in override.columns:
        columns = dict(override.columns)
        signal_column = columns.pop("signal")
        parameter = f"signal= in {override.parameter}"
        override = replace(override, columns=columns)
    table = read_peak_table(path, bool(signal_column), override)
    if signal_column and signal_column.lower() == NO_SIGNAL:
        fields = []
    elif signal_column:
        table = table.bind_field("user_signal", signal_column, parameter)
        fields = ["user_signal"]
    else:
        fields = _find_signal_fields(table)
        has_other_columns = not fields and table.schema.reads_all_columns
        if has_other_columns and (count_column := _find_count_column(table)):
            table = table.bind_field("user_signal", count_column)
            fields = ["user_signal"]
    intervals = table.parse_intervals()
    signal, description = _select_signal(table, fields)
    table.log_summary(f"{format_count(len(table), 'peak')} {description}")
    names = None if fields == ["name"] else parse_peak_names(table)
    summits = _parse_summits(table, intervals)
    has_signal = not np.isnan(signal).all()
    return Peaks(intervals, np.nan_to_num(signal, nan=1.0), summits, names, has_signal)


# Named elements


@dataclass(frozen=True)
class NamedIntervals:
    intervals: Intervals
    name: StringArray
    gene_id: StringArray | None = None


def fill_missing_names(intervals: Intervals, names: StringArray) -> StringArray:
    """Return a copy of `names` with "chrom:start-end" for each missing name."""
    names = names.copy()
    is_missing = (names == "") | (names == ".")
    unnamed = intervals[is_missing]
    coordinates = zip(unnamed.chrom, unnamed.start.tolist(), unnamed.end.tolist())
    names[is_missing] = [f"{chrom}:{start}-{end}" for chrom, start, end in coordinates]
    return names


def build_named_intervals(
    intervals: Intervals, names: StringArray, gene_id: StringArray | None = None
) -> NamedIntervals:
    """Fill missing names, and drop rows that repeat both a name and an interval."""
    names = fill_missing_names(intervals, names)
    codes = pa.array(names, pa.string()).dictionary_encode().indices.to_numpy()
    rows = factorize_keys(intervals.compute_hashes() + codes.astype(np.uint64))[0]
    return NamedIntervals(intervals[rows], names[rows], None if gene_id is None else gene_id[rows])


def read_elements(path: FilePath, override: FormatOverride | None = None) -> NamedIntervals:
    """Read one element per distinct interval. A peak caller may write a row per summit."""
    table = read_peak_table(path, override=override)
    intervals = table.parse_intervals()
    is_duplicate = np.ones(len(table), bool)
    is_duplicate[factorize_keys(intervals.compute_hashes())[0]] = False
    table = table.drop_rows(is_duplicate, "that repeat an interval")
    intervals = intervals[~is_duplicate]
    table.log_summary(format_count(len(table), "element"))
    names = parse_peak_names(table)
    if names is None:
        names = np.full(len(table), "", object)
    return NamedIntervals(intervals, fill_missing_names(intervals, names))


# CTCF motif sites


def is_ctcf_name(text: str) -> bool:
    """Test whether a motif's name or ID denotes CTCF, as "CTCF_HUMAN.H11MO.0.A" does."""
    return re.search(_CTCF_PATTERN, text) is not None and not re.search(_SATELLITE_PATTERN, text)


def _match_site_names(table: TextTable, pattern: str) -> BoolArray:
    fields = [field for field in _SITE_NAME_FIELDS if field in table]
    return np.asarray(np.any([table.match_pattern(field, pattern) for field in fields], axis=0))


def _select_ctcf_rows(table: TextTable) -> TextTable:
    """Select the rows that name CTCF. If none does, keep all, unless they name other factors."""
    is_ctcf = _match_site_names(table, _CTCF_PATTERN)
    if is_ctcf.any():
        is_ctcf &= ~_match_site_names(table, _SATELLITE_PATTERN)
        require(
            is_ctcf.any(),
            f"{table.display_name} has only sites of the CTCF satellite repeat. "
            "Provide sites of the CTCF motif.",
            code="no_ctcf_sites",
        )
        return table.drop_rows(~is_ctcf, "of other factors")
    names = table[:1000].factorize("name")[0] if "name" in table else []
    factors = [_FACTOR_PATTERN.fullmatch(name) for name in names]
    stems = {factor[1] for factor in factors if factor}
    require(
        not (all(factors) and (len(stems) > 1 or None in stems)),
        f"{table.display_name} has no CTCF site, only sites of {', '.join(names[:3])}. "
        "Provide sites of the CTCF motif.",
        code="no_ctcf_sites",
    )
    return table


def _to_chromosome_coordinates(sites: Intervals, strand: IntArray) -> tuple[Intervals, IntArray]:
    """Map sites on sequences that bedtools getfasta named "chr1:100-200" to the chromosome."""
    regions = [match for match in map(_GETFASTA_NAME_PATTERN.fullmatch, sites.contigs) if match]
    if len(regions) < len(sites.contigs):
        return sites, strand
    chrom = np.array([region[1] for region in regions])[sites.contig]
    region_start = np.array([int(region[2]) for region in regions])[sites.contig]
    region_end = np.array([int(region[3]) for region in regions])[sites.contig]
    # With -s, a sequence named "chr1:100-200(-)" is the reverse complement.
    is_reversed = np.array([region[4] == "-" for region in regions])[sites.contig]
    start = np.where(is_reversed, region_end - sites.end, region_start + sites.start)
    intervals = Intervals.from_columns(chrom, start, start + sites.end - sites.start)
    return intervals, np.where(is_reversed, -strand, strand)


def read_sites(path: FilePath) -> MotifSites:
    table = _select_ctcf_rows(read_table(path, SITES))
    strand = table.parse_strands()
    require(
        strand.any(),
        f"{table.display_name} has no strands. Motif sites are BED6, with + or - in column 6.",
        code="missing_strand",
    )
    table = table.drop_rows(strand == 0, "without a strand")
    score = np.nan_to_num(table.parse_floats("score")) if "score" in table else np.zeros(len(table))
    table.log_summary(format_count(len(table), "site"))
    intervals, strand = _to_chromosome_coordinates(table.parse_intervals(), strand[strand != 0])
    return MotifSites(intervals, strand, score)
