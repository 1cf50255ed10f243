"""Table schemas, and matching a header or a row against one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from epitool.formats.tables.columns import TableSample

type Fields = dict[str, int]  # field: column index

_VALUE_PATTERN = re.compile(r"-?\d[\d.,e+ '\xa0\u202f]*|true|false|yes|no", re.IGNORECASE)
_INTEGER = r"(\d+|\d{1,3}([,. '\xa0\u202f]\d{3})+)([.,]0+)?|\d([.,]\d+)?e\+\d+"
_OR_MISSING = r"|\.|#?n/?a|nan|null|none"
_NUMBER = rf"[-+\u2212(]?({_INTEGER}|[\d,]*\.\d+|\d*[.,]?\d+(e[-+]?\d+)?|inf)[-)]?{_OR_MISSING}"
_EN_DASH = "\u2013"
_POSITION = r"\d{1,3}(?:,\d{3})+|\d{1,18}"
# For re and RE2. A class and "|" may precede the region, and a strand or a score may follow it.
REGION_PATTERN = (
    rf"^\s*(?:[^|]*\|)?(?P<chrom>[^\s,;:|]+?)[:,._-](?P<start>{_POSITION})"
    rf"(?:[:,._{_EN_DASH}-]|\.\.)(?P<end>{_POSITION})(?:[:_(][-+*.]\)?|,[-+.\deE]+)?\s*$"
)
# The pattern of each cell type in `TableSchema.from_row_pattern`. Other types match any text.
_CELL_PATTERNS = {
    cell_type: re.compile(pattern, re.IGNORECASE)
    for cell_types, pattern in {
        "start end enhancer_start enhancer_end promoter_start promoter_end INTEGER": _INTEGER,
        "score signal fdr NUMBER": _NUMBER,
        "offset": rf"-1([.,]0+)?|{_INTEGER}{_OR_MISSING}",
        "strand": r"'?[-+]|[.*?]?|-?1",
        "STRAND": r"'?[-+]|[.*?]?",
        "SIGN": r"'?[-+]",
        "CONTIG": r"(?!\d{3,}$).+",  # not a position
        "LIST": r"-?\d+(,-?\d+)*,?",
        "COLOR": r"0|\.|\d+(,\d+){2}",
        "feature_type WORD": r"(?!inf$|na$|nan$).*[a-df-z].*",
        "summit_region": REGION_PATTERN,
        "COMMA_REGION": r"[^\s,]+,\d+,\d+",
        "factor": r"[a-z]\S+",
        "accession": r"E[HM]\d\dE\d+",
        "ccre_class": r"(Low-DNase|[pd]ELS|PLS|CTCF-only|DNase-|CA|TF|Unclassified|High-).*",
    }.items()
    for cell_type in cell_types.split()
}


def normalize_column_name(name: str) -> str:
    """Lowercase a name, remove a leading "#", and replace whitespace by underscores."""
    return "_".join(name.lstrip("# ").lower().split())


@lru_cache(maxsize=4096)
def strip_column_name(name: str) -> str:
    """Keep only letters and digits. R writes "#chr" as "X.chr", and "q-value" as "q.value"."""
    return re.sub(r"^x\.|[\W_]", "", name.lower())


def find_column_name(aliases: str, stripped_names: Sequence[str]) -> str | None:
    """Find the first of the aliases "a|b|c" among the names. The alias "a*" matches a prefix."""
    for alias in aliases.split("|"):
        stripped_alias = strip_column_name(alias)
        if stripped_alias in stripped_names:
            return stripped_alias
        if alias.endswith("*"):
            for name in stripped_names:
                if name.startswith(stripped_alias):
                    return name
    return None


def is_value(cell: str) -> bool:
    """Test for a number or a boolean, as opposed to a column name."""
    return _VALUE_PATTERN.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    """Test for a number or a missing value."""
    return _CELL_PATTERNS["NUMBER"].fullmatch(cell) is not None


def parse_integer(cell: str) -> int | None:
    """Parse a non-negative integer as a spreadsheet may write it. Return None for other text."""
    if len(cell) > 30 or not _CELL_PATTERNS["INTEGER"].fullmatch(cell):
        return None
    if "e" in cell.lower():
        return int(min(float(cell.replace(",", ".")), 2**63))
    return int(re.sub(r"[.,]0{1,2}$|\D", "", cell))


def _is_inside_interval(cell: str, bed_row: Sequence[str]) -> bool:
    position, start, end = map(parse_integer, (cell, bed_row[1], bed_row[2]))
    if position is None or start is None or end is None:
        return False
    return start <= position <= end


def _has_cell_type(cell: str, cell_type: str, row: Sequence[str]) -> bool:
    if cell_type == "INSIDE":
        return _is_inside_interval(cell, row)
    if cell_type == "THICK":  # some tools leave BED's thickStart and thickEnd unset
        return cell in ("0", ".") or _is_inside_interval(cell, row)
    return cell_type not in _CELL_PATTERNS or _CELL_PATTERNS[cell_type].fullmatch(cell) is not None


@dataclass(frozen=True)
class TableSchema:
    """One tool's table format: how to detect it, and which column holds which field."""

    description: str
    fields: Sequence[str]  # required
    # For tables with a header. Case and punctuation are ignored, and "|" separates aliases.
    header_aliases: Sequence[Sequence[str]] = ()  # other headers, with a name per field
    optional_fields: Mapping[str, Sequence[str]] = field(default_factory=dict)  # field: aliases
    marker_columns: Sequence[str] = ()  # further required names, which identify this schema
    first_column: str = ""  # the required first name, if any
    # For tables without a header.
    positions: Mapping[str, int] = field(default_factory=dict)  # field: column index
    numeric_columns: Sequence[int] = ()  # indices whose values distinguish a row from a title
    cell_types: Sequence[str] = ()  # one per column, which identify this schema
    # For tables whose columns are found by their values, under any header or none.
    find_fields: "Callable[[TableSample], Fields | None] | None" = None
    infers_origin: bool = False  # `one_based` follows from the table

    reads_all_columns: bool = False  # otherwise only the fields are parsed
    one_based: bool = False  # starts are 1-based, and ends inclusive
    is_hand_edited: bool = False  # a short last row is not truncation, and "#" comments a row out
    is_prefiltered: bool = False  # rows passed several tests, so no column is a filter
    max_fdr: float | None = None  # the tool's own limit, if it lists only significant rows

    @classmethod
    def from_header(
        cls,
        description: str,
        required: Mapping[str, str],
        optional: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Self:
        """Build a schema from mappings of fields to their column names."""
        optional_fields = {name: (aliases,) for name, aliases in (optional or {}).items()}
        header = tuple(required.values())
        return cls(description, tuple(required), (header,), optional_fields, **options)

    @classmethod
    def from_row_pattern(cls, description: str, pattern: str, **options: Any) -> Self:
        """Build a schema from a token per column: a field, or the TYPE of an ignored column.

        "field:TYPE" restricts a field's values. A last token "..." allows further columns.
        """
        tokens = [token.split(":") for token in pattern.split()]
        positions = {token[0]: index for index, token in enumerate(tokens) if token[0].islower()}
        types = [token[-1] for token in tokens]
        return cls(description, tuple(positions), positions=positions, cell_types=types, **options)

    @classmethod
    def from_values(
        cls,
        description: str,
        find_fields: "Callable[[TableSample], Fields | None]",
        optional: Mapping[str, str],
        **options: Any,
    ) -> Self:
        """Build a schema whose coordinates are found by `find_fields`, and the rest by name."""
        optional_fields = {name: (aliases,) for name, aliases in optional.items()}
        return cls(description, (), (), optional_fields, find_fields=find_fields, **options)

    @property
    def headers(self) -> list[Sequence[str]]:
        """The accepted headers, each with a name per required field."""
        return [] if self.cell_types or not self.fields else [*self.header_aliases, self.fields]

    @property
    def min_width(self) -> int:
        return max(self.positions[name] for name in self.fields) + 1

    def matches_row(self, row: Sequence[str]) -> bool:
        """Test whether a table without a header could have this row."""
        if not self.positions or len(row) < self.min_width:
            return False
        if not self.cell_types:
            return any(is_value(row[index]) for index in self.numeric_columns)
        types = [cell_type for cell_type in self.cell_types if cell_type != "..."]
        if len(row) < len(types) or (len(row) > len(types) and "..." not in self.cell_types):
            return False
        return all(_has_cell_type(cell, cell_type, row) for cell_type, cell in zip(types, row))


@dataclass(frozen=True)
class SchemaFamily:
    """The schemas of one kind of data, such as peaks. The first that matches is used."""

    description: str
    schemas: Sequence[TableSchema]
    header_hint: str  # the column names to suggest for a table that matches no schema
    reads_all_columns: bool = False  # overrides the schemas' setting

    @classmethod
    def from_schema(cls, schema: "TableSchema | SchemaFamily") -> "SchemaFamily":
        if isinstance(schema, SchemaFamily):
            return schema
        return cls(schema.description, [schema], ", ".join(schema.fields))
