"""The user's description of a file's format, which overrides what would be detected."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from epitool.errors import require
from epitool.formats.tables.columns import TableSample
from epitool.formats.tables.schema import Fields, SchemaFamily, TableSchema, strip_column_name
from epitool.formats.tables.table import TextTable

_COORDINATE_KEYS = ("chrom", "start", "end", "region")
_ORIGINS = {"0-based": False, "1-based": True}


@dataclass(frozen=True)
class FormatOverride:
    """Parsed from text such as "peaks, 1-based, chrom=2, start=3, end=4, signal=liver"."""

    parameter: str = ""  # the text's source, as a message spells it
    kind: str | None = None
    one_based: bool | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # field: name or 1-based number
    upstream: int | None = None  # bases from a promoter window's 5' end to its start site

    @classmethod
    def parse(
        cls, text: str | None, parameter: str, kinds: Collection[str], keys: Collection[str]
    ) -> Self:
        """Parse `text`, which may have one of `kinds`, an origin, and values for `keys`."""
        keys = (*_COORDINATE_KEYS, *keys)
        words = []
        values: dict[str, str] = {}
        for item in re.findall(r"[^\s,;]+", text or ""):
            key, separator, value = item.partition("=")
            key = key.lower()
            require(
                key in keys and value and key not in values
                if separator
                else key in (*kinds, *_ORIGINS),
                f"{parameter} has the unknown or repeated item {item!r}. Its items are "
                f"{', '.join([*kinds, *_ORIGINS, *(f'{name}=' for name in keys)])}.",
                code="invalid_format",
            )
            if separator:
                values[key] = value
            else:
                words.append(key)
        origins = [_ORIGINS[word] for word in words if word in _ORIGINS]
        chosen_kinds = [word for word in words if word in kinds]
        upstream = values.pop("upstream", None)
        coordinates = values.keys() & _COORDINATE_KEYS
        for condition, rule in (
            (len(origins) < 2 and len(chosen_kinds) < 2, "have at most one kind and one origin"),
            (upstream is None or re.fullmatch(r"[0-9]{1,9}", upstream), "give upstream in bases"),
            (
                coordinates in (set(), {"region"}, {"chrom", "start", "end"}),
                "give either all of chrom, start and end, or region",
            ),
        ):
            require(condition, f"{parameter} is {text!r}, but must {rule}.", code="invalid_format")
        return cls(
            parameter,
            next(iter(chosen_kinds), None),
            next(iter(origins), None),
            values,
            None if upstream is None else int(upstream),
        )

    @property
    def is_empty(self) -> bool:
        return self == FormatOverride(self.parameter)

    def _find_coordinates(self, sample: TableSample) -> Fields | None:
        fields = {}
        for key in self.columns.keys() & _COORDINATE_KEYS:
            column = self.columns[key]
            if strip_column_name(column) in sample.names:
                fields[key] = sample.names.index(strip_column_name(column))
            elif column.isdecimal() and 1 <= int(column) <= sample.width:
                fields[key] = int(column) - 1
            else:
                return None
        if "region" in fields:
            is_valid = sample.matches_column(fields["region"], r".*\d\D+\d+.*")
        else:
            is_valid = bool(sample.get_integers(fields["start"], fields["end"]))
        return dict(sorted(fields.items(), key=lambda item: item[1])) if is_valid else None

    def restrict_family(self, family: SchemaFamily) -> SchemaFamily:
        """Replace the schemas by one with the user's coordinate columns, if there are any."""
        if self.columns.keys() & _COORDINATE_KEYS:
            general = next(schema for schema in family.schemas if schema.find_fields)
            schema: TableSchema = replace(
                general, fields=(), header_aliases=(), find_fields=self._find_coordinates
            )
            hint = f"that {self.parameter} names, or correct it"
            family = replace(family, schemas=[schema], header_hint=hint)
        return replace(family, reads_all_columns=True) if self.columns else family

    def apply(self, table: TextTable) -> TextTable:
        """Bind the user's other columns, and set the origin."""
        for name, column in self.columns.items():
            if name not in _COORDINATE_KEYS:
                table = table.bind_field(name, column, f"{name}= in {self.parameter}")
        if self.one_based is None:
            return table
        description = re.sub(r"[01](?=-based)", str(int(self.one_based)), table.schema.description)
        schema = replace(table.schema, description=description, one_based=self.one_based)
        return replace(table, schema=schema)
