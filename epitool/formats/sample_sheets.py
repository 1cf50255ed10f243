"""Sample sheets: a manifest of tracks with the columns sample and, optionally, group."""

from dataclasses import dataclass

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.tables.reader import read_table
from epitool.formats.tables.schema import TableSchema
from epitool.formats.tables.table import TextTable
from epitool.formats.tracks import TrackManifest, parse_manifest

_SAMPLE_SHEET = TableSchema(
    "a sample sheet",
    ("sample",),
    optional_fields={
        name: (name,) for name in ("name", "filename", "group", "assembly", "signal", "format")
    },
    is_hand_edited=True,
)


@dataclass(frozen=True)
class SheetEntry:
    """The rows of one sample."""

    group: str | None
    manifest: TrackManifest | None  # None if the rows only assign a group


def _validate_columns(table: TextTable) -> None:
    missing = [field for field in ("name", "filename") if field not in table]
    require(
        not missing or (len(missing) == 2 and "group" in table),
        f"{table.display_name} lacks the columns {', '.join(missing)}. A sample sheet has the "
        "columns sample, name (the assay, such as ATAC), filename and optionally group.",
        code="missing_column",
    )
    unknown = [
        name
        for index, name in enumerate(table.header)
        if name and index not in table.fields.values()
    ]
    require(
        not unknown,
        f"{table.display_name} has the unknown columns {', '.join(unknown)}. Remove them, or "
        f"rename them to one of: {', '.join(_SAMPLE_SHEET.optional_fields)}.",
        code="unknown_column",
    )


def _parse_group(rows: TextTable) -> str | None:
    if "group" not in rows:
        return None
    groups = rows.parse_strings("group")
    group = next(filter(None, groups), None)
    rows.reject_rows(
        (groups != "") & (groups != group),
        "group",
        f"but another row of this sample has {group!r}",
        code="conflicting_groups",
    )
    return group


def read_sample_sheet(path: FilePath) -> dict[str, SheetEntry]:
    """Read the entries by sample, in order. File names are relative to the sheet."""
    table = read_table(path, _SAMPLE_SHEET)
    _validate_columns(table)
    names = table.parse_strings("sample")
    table.reject_rows(names == "", "sample", "but every row needs a sample")
    has_file = np.zeros(len(table), bool)
    if "filename" in table:
        has_file = (table.parse_strings("filename") != "") | (table.parse_strings("name") != "")
    entries = {}
    for name in dict.fromkeys(names):
        file_rows = table[(names == name) & has_file]
        manifest = parse_manifest(file_rows, path) if len(file_rows) else None
        entries[name] = SheetEntry(_parse_group(table[names == name]), manifest)
    return entries
