"""Classifying a table's columns by their values, and finding its coordinates under any header.

Each finder returns fields, as a mapping of a field's name to its column index.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import median

from epitool.formats.tables.regions import are_regions
from epitool.formats.tables.schema import Fields, parse_integer, strip_column_name
from epitool.formats.tables.table import MISSING_VALUES

INTERVAL_FIELDS = ("chrom", "start", "end")
_CHROMOSOME = (
    r"(?i)(chr|scaffold|contig|lg)[\w.]*|(\d\d?)(\.0)?|\d[LRAB]|[XYZW]|XY|MT?|[IVX]{1,5}"
    r"|(N[CTW]_|GL|KI|JH|CM)\d{6,}(\.\d+)?"
)
_MIN_POSITION = 100  # the median of a column of positions; smaller integers are counts or IDs
_MIN_AMBIGUOUS_POSITION = 1_000_000  # a second such column makes the position ambiguous

# These match stripped column names. Text around the stem is a tag, as in "bait_chr" or "start2".
_CHROM_NAME = re.compile(r"(.*?)(?:chromosome|chrom|chr|seqnames)(.*)")
# Names under which bare numbers are chromosomes: in several languages, or R's and pandas' defaults.
_NUMBERED_CHROM_NAME = re.compile(r".*(chr|[ck]rom|contig|scaf|seq|linkage).*|(ch|lg|v|x|col)?\d*")
_START_STEMS = ("start", "chromstart", "txstart", "begin", "s")
_END_STEMS = ("end", "chromend", "txend", "stop", "e")
_LENGTH_NAME = re.compile(r"(width|length)\d?")
# The names that Bioconductor, GFF, Ensembl and NCBI use. Their starts are 1-based.
_ONE_BASED_NAME = re.compile(
    r"seqnames?\d?|seqid|chromosome(scaffold)?name|ensgene|startposition.*"
)
# SCENIC+ renames BioMart's columns to those of PyRanges, but keeps the 1-based coordinates.
_SCENICPLUS_GENE_NAMES = {"transcriptionstartsite", "transcripttype"}


@dataclass(frozen=True)
class TableSample:
    """A table's first rows, all of one width, and its column names if it has any."""

    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    named_fields: Fields  # the optional fields that the header names; never coordinates

    @property
    def names(self) -> list[str]:
        return [strip_column_name(name) for name in self.header or ()]

    @property
    def width(self) -> int:
        return len(self.rows[0] if self.rows else self.header or ())

    def get_values(self, index: int) -> list[str]:
        """Get the cells of a column that are not missing."""
        return [row[index] for row in self.rows if row[index].lower() not in MISSING_VALUES]

    def matches_column(self, index: int, test: str | Callable[[str], object]) -> bool:
        """Test whether most values of a column match a pattern or pass a test."""
        values = self.get_values(index)
        matches = map(re.compile(test).fullmatch if isinstance(test, str) else test, values)
        return 2 * sum(map(bool, matches)) > len(values)

    def find_columns(self, test: str | Callable[[str], object]) -> list[int]:
        return [index for index in range(self.width) if self.matches_column(index, test)]

    def get_integers(self, *indices: int) -> list[tuple[int, ...]]:
        """Get the rows in which all these columns are integers; none, unless most rows are."""
        rows = [tuple(parse_integer(row[index]) for index in indices) for row in self.rows]
        integers = [row for row in rows if None not in row]
        return integers if 2 * len(integers) > len(rows) else []  # type: ignore[return-value]


def find_named_intervals(header: Sequence[str]) -> list[Fields]:
    """Find the columns chrom, start and end whose names have a common tag."""
    names = [strip_column_name(name) for name in header]
    intervals: list[Fields] = []
    for index, name in enumerate(names):
        if match := _CHROM_NAME.fullmatch(name):
            starts, ends = (
                [
                    names.index(tagged)
                    for stem in stems
                    if (tagged := stem.join(match.groups())) in names
                ]
                for stems in (_START_STEMS, _END_STEMS)
            )
            if starts and ends and all(starts[0] != other["start"] for other in intervals):
                intervals.append(dict(zip(INTERVAL_FIELDS, (index, starts[0], ends[0]))))
    return intervals


def _are_bounds(sample: TableSample, start_index: int) -> bool:
    """Test whether a column and the next one could be starts and ends."""
    if start_index + 1 >= sample.width:
        return False
    bounds = sample.get_integers(start_index, start_index + 1)
    return bool(bounds) and 10 * sum(start <= end for start, end in bounds) >= 9 * len(bounds)


def _find_chromosome_columns(sample: TableSample, excluded: Collection[int]) -> list[int]:
    return [
        index
        for index in sample.find_columns(_CHROMOSOME)
        if index not in excluded and not are_regions(sample.get_values(index))
    ]


def _find_unnamed_intervals(sample: TableSample) -> list[Fields]:
    """Find adjacent columns of starts and ends after a chromosome, and a strand if there is one."""
    used = set(sample.named_fields.values())
    chromosomes = _find_chromosome_columns(sample, used)
    intervals = []
    for start in range(1, sample.width - 1):
        if {start, start + 1} & used or not _are_bounds(sample, start):
            continue
        if start in chromosomes and _are_bounds(sample, start + 1):
            continue  # a numbered chromosome after a row number
        chrom = (
            start - 2 if start > 1 and sample.matches_column(start - 1, r"'?[-+*]") else start - 1
        )
        # Contigs may have any name, but then no other column may be a chromosome.
        has_chromosome = any(index <= start for index in chromosomes)
        is_contig = not has_chromosome and sample.matches_column(chrom, r"[A-Za-z][\w.|-]*")
        if chrom not in used and (chrom in chromosomes or is_contig):
            is_wide = max(end for (end,) in sample.get_integers(start + 1)) >= _MIN_POSITION
            if is_wide or sample.matches_column(chrom, r"(?i)chr\w+"):
                intervals.append(dict(zip(INTERVAL_FIELDS, (chrom, start, start + 1))))
                used |= {chrom, start, start + 1}
    return intervals


def find_regions(sample: TableSample) -> list[Fields]:
    indices = range(sample.width)
    return [{"region": index} for index in indices if are_regions(sample.get_values(index))]


def find_intervals(sample: TableSample) -> list[Fields]:
    """Find the intervals of a row, from left to right: chrom, start and end, or else "region".

    Columns are found by their names if those have a common tag, and otherwise by their values.
    """
    if named := find_named_intervals(sample.header or ()):
        return named
    regions = find_regions(sample)
    # Beside a region, numbers that resemble a numbered chromosome's interval are usually counts.
    intervals = [
        fields
        for fields in _find_unnamed_intervals(sample)
        if not regions or sample.matches_column(fields["chrom"], r"(?i)chr\w+")
    ]
    return intervals or regions


def _is_other_numeric_column(sample: TableSample, index: int) -> bool:
    """Test for numbers whose header does not name a chromosome, such as SuSiEx's "CS_ID"."""
    if sample.header is None or _NUMBERED_CHROM_NAME.fullmatch(sample.names[index]):
        return False
    return all(parse_integer(cell) is not None for cell in sample.get_values(index))


def find_position(sample: TableSample) -> Fields | None:
    """Find "chrom" and "pos", if only one column can hold positions."""
    used = set(sample.named_fields.values())
    medians = {
        index: median(value for (value,) in integers)
        for index in range(sample.width)
        if index not in used and (integers := sample.get_integers(index))
    }
    position = max(medians, key=medians.__getitem__, default=None)
    if position is None or medians[position] < _MIN_POSITION:
        return None
    if sum(value >= _MIN_AMBIGUOUS_POSITION for value in set(medians.values())) > 1:
        return None
    # Row numbers, flags and centimorgans of 0 also look like numbered chromosomes.
    chromosomes = [
        index
        for index in _find_chromosome_columns(sample, used)
        if index < position
        and not sample.matches_column(index, r"0(\.0)?")
        and not _is_other_numeric_column(sample, index)
    ]
    named = [index for index, name in enumerate(sample.names) if _CHROM_NAME.fullmatch(name)]
    chromosomes = [index for index in named if index != position] or chromosomes
    return {"chrom": chromosomes[-1], "pos": position} if chromosomes else None


def is_saf_header(header: Sequence[str]) -> bool:
    names = [name for name in map(strip_column_name, header) if name]
    has_saf_id = names[:1] == ["geneid"] or ("geneid" in names and len(names) == 5)
    return has_saf_id and "strand" in names


def is_one_based(sample: TableSample, fields: Fields) -> bool:
    """Infer whether the starts in `fields` (chrom, start and end) are 1-based."""
    start = fields["start"]
    end = fields["end"]
    for index, name in enumerate(sample.names):
        if _LENGTH_NAME.fullmatch(name) and (rows := sample.get_integers(start, end, index)):
            excesses = {length - (last - first) for first, last, length in rows}
            if excesses in ({0}, {1}):
                return excesses == {1}
    if _SCENICPLUS_GENE_NAMES.issubset(sample.names):
        return True
    if sample.header is not None:
        return is_saf_header(sample.header) or any(map(_ONE_BASED_NAME.fullmatch, sample.names))
    # SAF, HOMER and MAGMA write an ID, the interval and the strand.
    return (start, end) == (2, 3) and sample.width > 4 and sample.matches_column(4, r"'?[-+]")
