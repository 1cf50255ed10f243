"""Track manifests, and signal files: detecting their kind, and reading reads and coverage."""

import re
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from epitool.errors import import_extra, require
from epitool.formats.files import (
    FilePath,
    SpooledFile,
    build_corruption_error,
    get_display_name,
    translate_io_errors,
)
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.reader import read_table, stream_table
from epitool.formats.tables.schema import TableSchema, normalize_column_name
from epitool.formats.tables.source import TableInput, TableSource, to_table_path
from epitool.formats.tables.table import TextTable
from epitool.genome import FloatArray, IntArray
from epitool.genome.assemblies import infer_assembly_from_filename
from epitool.genome.intervals import Intervals

# A manifest, or a mapping of each assay's name to its file or files.
type TracksInput = TableInput | Mapping[str, TableInput | Sequence[TableInput]]

_MANIFEST = TableSchema(
    "a manifest of tracks",
    ("name", "filename"),
    optional_fields={name: (name,) for name in ("assembly", "signal", "format")},
    is_hand_edited=True,
)
# Columns that document a file, as in TargetFinder's manifests. They cannot affect a result.
_DESCRIPTIVE_COLUMNS = ("source", "accession", "url", "description", "note", "notes", "comment")
_POSITIONS = {"chrom": 0, "start": 1, "end": 2}
_READS = TableSchema(
    "a file of reads",
    tuple(_POSITIONS),
    (("chr", "start", "end"), ("chrom", "chromstart", "chromend")),
    positions=_POSITIONS,
    numeric_columns=(1, 2),
)
_BEDGRAPH = TableSchema(
    "a bedGraph file",
    _READS.fields,
    _READS.header_aliases,
    positions=_POSITIONS | {"value": 3},
    numeric_columns=(1, 2),
)

_BIGWIG_MAGIC_BYTES = b"\x26\xfc\x8f\x88"  # little-endian
_SCAN_BASES = 2**16  # per bigWig query, when searching for a contig's first interval
_PREVIEW_CHARS = 100_000
_MAX_HEADER_CHARS = 8_000_000
_ROW_PATTERN = re.compile(r"^([^\s#,;]+)[ \t,;]+(\d+)[ \t,;]+(\d+)\b(.*)$", re.MULTILINE)
_WIDE_ROW_PATTERN = re.compile(rb"^[^\s#]+\t\d+\t\d+(\t\S+){2}\t[^\s+-]+\t\S", re.MULTILINE)
_BARCODE_PATTERN = re.compile(r"[ACGT]{8}")
# A read's sequence or ENCODE's N for it, a name with a mate number, an Illumina or SRA name.
_READ_NAME_PATTERN = re.compile(r"[ACGTN]+|.*/[12]|.*(:\d+){3}.*|[SED]RR\d+\.\d+.*")
_MIN_READ_LENGTH = 20
_MAX_READ_LENGTH = 300
_MIN_ROWS_FOR_PILEUP = 500


# Manifests


@dataclass(frozen=True)
class TrackManifest:
    files: dict[str, list[Path]]  # by assay name, as first spelled
    # By path: the assembly in the file's row or name. The first entry is the manifest's.
    assemblies: dict[str, str | None]
    # By assay name and file: the signal column, if the row names one.
    signal_columns: dict[tuple[str, Path], str] = field(default_factory=dict)
    path: Path | None = None  # of the manifest; None for a mapping or an in-memory table
    formats: dict[tuple[str, Path], str] = field(default_factory=dict)  # keyed like signal_columns

    def add_file(
        self,
        name: str,
        path: Path,
        assembly: str = "",
        signal_column: str = "",
        file_format: str = "",
    ) -> bool:
        """Add a file to the assay `name`, ignoring case. Return False if it is listed already."""
        assay = next((key for key in self.files if key.casefold() == name.casefold()), name)
        paths = self.files.setdefault(assay, [])
        if path in paths:
            return False
        paths.append(path)
        self.assemblies[str(path)] = assembly or infer_assembly_from_filename(path)
        if signal_column:
            self.signal_columns[assay, path] = signal_column
        if file_format:
            self.formats[assay, path] = file_format
        return True

    def get_format(self, path: Path, assay: str | None = None) -> FormatOverride:
        """Parse the format in the file's row for `assay`, by default in any of its rows."""
        keys = [(name, path) for name in ([assay] if assay else self.files)]
        text = next(filter(None, map(self.formats.get, keys)), None)
        return parse_signal_format(text, "the manifest's 'format'")


def _build_manifest(tracks: Mapping[str, Any]) -> TrackManifest:
    require(tracks, "`tracks` is an empty mapping. Add a track, or omit it.", code="empty_input")
    manifest = TrackManifest({}, {"": None})
    for name, value in tracks.items():
        require(
            isinstance(name, str) and name.strip(),
            f"Each key of `tracks` must be a track name, not {name!r}.",
            code="invalid_type",
        )
        is_list = isinstance(value, list | tuple) and len(value) > 0
        for index, table in enumerate(value if is_list else [value]):
            parameter = f"tracks[{name}][{index}]" if is_list else f"tracks[{name}]"
            path = TableSource(table, parameter).path
            path = path if isinstance(path, Path) else Path(path)
            require(
                path.is_file(),
                f"`tracks` lists {path} for {name!r}, but that is not a file. Check the path.",
                code="file_not_found",
            )
            require(
                manifest.add_file(name.strip(), path),
                f"`tracks` lists {path} twice for {name!r}, which would double its signal.",
                code="duplicate_file",
            )
    return manifest


def read_manifest(tracks: TracksInput) -> TrackManifest:
    """Read a manifest. File names are relative to its file, or else to the working directory."""
    if isinstance(tracks, Mapping):
        return _build_manifest(tracks)
    path = to_table_path(tracks, "tracks")
    table = read_table(path, _MANIFEST)
    _reject_unknown_columns(table)
    return parse_manifest(table, path)


def _reject_unknown_columns(table: TextTable) -> None:
    """Reject a column that may be meant to have an effect, such as a misspelled "assembly"."""
    unknown = [
        name
        for index, name in enumerate(map(normalize_column_name, table.header))
        if table.has_header and name not in ("", *_DESCRIPTIVE_COLUMNS)
        if index not in table.fields.values()
    ]
    remedy = "Remove them. A manifest has the columns name, filename, assembly, signal and format"
    if "sample" in unknown:
        remedy = "Pass a sample sheet as `samples`. A manifest lists the files of one sample"
    require(
        not unknown,
        f"{table.display_name} has the unknown columns {', '.join(unknown)}. {remedy}, and may "
        f"describe each file under {', '.join(_DESCRIPTIVE_COLUMNS)}.",
        code="unknown_column",
    )


def parse_manifest(table: TextTable, path: FilePath) -> TrackManifest:
    """Parse rows of the table at `path` that have the fields of a manifest."""
    manifest_path = None if isinstance(path, SpooledFile) else Path(path)
    directory = manifest_path.parent if manifest_path else Path()
    assemblies = {str(path): infer_assembly_from_filename(path)}
    manifest = TrackManifest({}, assemblies, path=manifest_path)
    columns = [
        table.parse_strings(name) if name in table else [""] * len(table)
        for name in ("name", "filename", "assembly", "signal", "format")
    ]
    for row, (name, filename, *options) in enumerate(zip(*columns)):
        file = directory / filename.replace("\\", "/")
        if not name:
            table.raise_cell_error(row, "name", "but every track needs a name")
        if not file.is_file():
            base = "the manifest" if manifest_path else "the working directory"
            problem = f"but there is no file {file}. Paths are relative to {base}"
            table.raise_cell_error(row, "filename", problem, code="file_not_found")
        if not manifest.add_file(name, file, *options):
            problem = "which is listed twice and would double the signal"
            table.raise_cell_error(row, "filename", problem, code="duplicate_file")
    return manifest


# Detecting the kind of a signal file


class SignalKind(Enum):
    PEAKS = "peaks"
    BIGWIG = "bigWig"
    BEDGRAPH = "bedGraph"
    BAM = "BAM"
    FRAGMENTS = "fragments"
    TAGALIGN = "tagAlign"


# The kinds that a user can declare. Binary formats are always detected.
_DECLARED_KINDS = {
    "peaks": SignalKind.PEAKS,
    "reads": SignalKind.TAGALIGN,
    "fragments": SignalKind.FRAGMENTS,
    "bedgraph": SignalKind.BEDGRAPH,
}


def parse_signal_format(text: str | None, parameter: str) -> FormatOverride:
    override = FormatOverride.parse(text, parameter, _DECLARED_KINDS, ("name", "signal", "summit"))
    require(
        override.kind in (None, "peaks") or not (override.columns or override.one_based),
        f"{parameter} is {text!r}, but only peaks can have other columns or another origin.",
        code="invalid_format",
    )
    return override


class _BedRow(NamedTuple):
    chrom: str
    start: int
    end: int
    cells: list[str]  # from column 4 on


def _parse_bed_rows(text: str) -> list[_BedRow]:
    rows = []
    for chrom, start, end, tail in _ROW_PATTERN.findall(text):
        cells = tail.split("\t") if "\t" in tail else re.split(r"[ ;,]+", tail)
        rows.append(_BedRow(chrom, int(start), int(end), [cell.strip() for cell in cells if cell]))
    return rows


def _is_majority(values: Sequence[object]) -> bool:
    return 2 * sum(map(bool, values)) > len(values)


def _has_pileup(rows: Sequence[_BedRow]) -> bool:
    """Test whether many rows overlap, as reads do and peaks do not."""
    overlap_count = sum(a.chrom == b.chrom and b.start < a.end for a, b in pairwise(sorted(rows)))
    return len(rows) >= _MIN_ROWS_FOR_PILEUP and 10 * overlap_count > len(rows)


def _is_bedgraph(rows: Sequence[_BedRow], text: str, filename: str) -> bool:
    values = [row.cells[0] for row in rows]
    if not _is_majority([re.fullmatch(r"(?i)[-+]?[\d.,]+(e[-+]?\d+)?", value) for value in values]):
        return False
    if re.search(r"\.(bedgraph|bdg|bg)(\.\w+)?$", filename) or re.search("type=.?bedGraph", text):
        return True
    are_row_numbers = len(values) > 2 and all(
        a.isdecimal() and b == str(int(a) + 1) for a, b in pairwise(values)
    )
    adjacent_count = sum(a.chrom == b.chrom and a.end == b.start for a, b in pairwise(rows))
    return 4 * adjacent_count >= len(rows) and not are_row_numbers


def _is_fragment_file(rows: Sequence[_BedRow], filename: str) -> bool:
    """Test for rows with a cell barcode, followed by a count of duplicate read pairs."""
    counts = [row.cells[1] for row in rows if len(row.cells) > 1]
    if not all(count.isdecimal() for count in counts):
        return False
    barcodes = [row.cells[0] for row in rows if row.cells]
    if _is_majority([_BARCODE_PATTERN.search(barcode) for barcode in barcodes]):
        return True
    # Some platforms number their cells, and bulk pipelines write no barcode.
    if re.search(r"(?<![a-z])fragments\.(tsv|bed|txt)", filename):
        return True
    has_repeats = 10 < len(set(barcodes)) < len(barcodes)
    return "1" in counts and median(map(int, counts)) < 10 and has_repeats and _has_pileup(rows)


def _is_tagalign(rows: Sequence[_BedRow], filename: str) -> bool:
    strands = {row.cells[2] for row in rows}
    if not strands <= {"+", "-"}:
        return False
    has_read_names = _is_majority([_READ_NAME_PATTERN.fullmatch(row.cells[0]) for row in rows])
    if "tagalign" in filename or has_read_names:
        # A wider row whose name is a sequence is a motif site, unlike chromap's, whose name is N.
        return len(rows[0].cells) == 3 or not re.fullmatch("[ACGT]+", rows[0].cells[0])
    if len(rows[0].cells) > 3:
        return False
    # Motif sites are stranded too, but shorter, and HOMER puts all of its peaks on one strand.
    if not _MIN_READ_LENGTH <= median(row.end - row.start for row in rows) <= _MAX_READ_LENGTH:
        return False
    has_placeholders = all(row.cells[:2] == [".", rows[0].cells[1]] for row in rows)
    has_integer_scores = all(row.cells[1].isdecimal() for row in rows)
    if len(strands) == 2:
        return has_placeholders or (has_integer_scores and _has_pileup(rows))
    return has_placeholders and _has_pileup(rows)  # a file may be sorted by strand


def _detect_table_kind(path: Path) -> SignalKind:
    text = TableSource(path).read_preview(_PREVIEW_CHARS)
    if text.startswith("#") and not _ROW_PATTERN.search(text, len(text) // 2):
        # Cell Ranger's header has a line per contig.
        text = TableSource(path).read_preview(_MAX_HEADER_CHARS)
        first_row = _ROW_PATTERN.search(text)
        text = text[: text.find("\n", first_row.start() + _PREVIEW_CHARS)] if first_row else ""
    _reject_alignment_format(path, "SAM", text.startswith(("@HD\t", "@SQ\t")))
    rows = _parse_bed_rows(text)
    if not rows:
        return SignalKind.PEAKS
    filename = path.name.lower()
    cell_count = len(rows[0].cells)
    rows = [row for row in rows if len(row.cells) == cell_count]
    if cell_count == 1 and _is_bedgraph(rows, text, filename):
        return SignalKind.BEDGRAPH
    if cell_count <= 3 and _is_fragment_file(rows, filename):
        return SignalKind.FRAGMENTS
    if cell_count >= 3 and _is_tagalign(rows, filename):
        return SignalKind.TAGALIGN
    return SignalKind.PEAKS


def _reject_alignment_format(path: Path, format_name: str, is_detected: bool) -> None:
    require(
        not is_detected,
        f"{get_display_name(path)} is {format_name}. Convert it to BAM with samtools view -b.",
        code="wrong_file_type",
    )


def detect_signal_kind(path: Path, override: FormatOverride | None = None) -> SignalKind:
    """Detect reads or coverage. Any other file is PEAKS, and `read_peaks` validates it."""
    if override and not override.is_empty:
        return _DECLARED_KINDS[override.kind or "peaks"]
    with translate_io_errors(path), open(path, "rb") as file:
        prefix = file.read(4096)
    if prefix.startswith((_BIGWIG_MAGIC_BYTES, _BIGWIG_MAGIC_BYTES[::-1])):
        return SignalKind.BIGWIG
    _reject_alignment_format(path, "CRAM", prefix.startswith(b"CRAM"))
    with suppress(zlib.error):
        prefix = zlib.decompressobj(wbits=31).decompress(prefix, len(prefix))
    if prefix.startswith(b"BAM\1"):
        return SignalKind.BAM
    # Wide rows without a strand can only be peaks, which saves parsing a preview.
    return SignalKind.PEAKS if _WIDE_ROW_PATTERN.search(prefix) else _detect_table_kind(path)


# Reads and coverage


def stream_reads(path: Path) -> Iterator[Intervals]:
    """Yield blocks of fragments or tagAlign reads. A row counts once, whatever its duplicates."""
    for table in stream_table(path, _READS):
        yield table.parse_intervals()


def stream_bedgraph(path: Path) -> Iterator[tuple[Intervals, FloatArray]]:
    """Yield blocks of intervals with their per-base values, as float32 to match bigWig."""
    for table in stream_table(path, _BEDGRAPH, extra_columns=[3]):
        if "value" not in table:  # the header may call it anything
            table = table.bind_field("value", "4")
        values = table.parse_floats("value")
        table.reject_rows(np.isinf(values), "value", "but a signal must be finite. Correct the row")
        yield table.parse_intervals(), np.nan_to_num(values).astype(np.float32)


def _open_bigwig(library: ModuleType, path: Path) -> Any:
    """Open a local file. pyBigWig parses a name that starts with a scheme as a URL."""
    absolute_path = path.absolute()
    if str(absolute_path).isascii():
        return library.open(str(absolute_path))
    # pyBigWig encodes the name as UTF-8, and crashes if that fails.
    with tempfile.TemporaryDirectory() as directory:
        link_path = Path(directory, "track.bigWig").absolute()
        link_path.symlink_to(absolute_path)
        return library.open(str(link_path))


class BigWigReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        library = import_extra("pyBigWig", "bigwig")
        # pyBigWig may be built without NumPy, and then returns lists.
        self._value_options = {"numpy": True} if library.numpy else {}
        self._lock = threading.Lock()  # all queries share one file offset
        self._check_magic_bytes()
        with self._translate_errors():
            self._reader = _open_bigwig(library, path)
            self.lengths: dict[str, int] = self._reader.chroms()
            # The header may list contigs that have no data.
            self.nonempty_contigs = [name for name in self.lengths if self._has_intervals(name)]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, UnicodeDecodeError) as error:  # the latter for a contig's name
            raise build_corruption_error(self._path, error, "bigWig file") from None

    def _check_magic_bytes(self) -> None:
        with translate_io_errors(self._path), open(self._path, "rb") as file:
            magic_bytes = file.read(4)
        name = get_display_name(self._path)
        require(
            magic_bytes != _BIGWIG_MAGIC_BYTES[::-1],
            f"{name} is a big-endian bigWig file, which pyBigWig cannot read. "
            "Convert it with UCSC's bigWigToBedGraph.",
            code="wrong_file_type",
        )
        require(
            magic_bytes == _BIGWIG_MAGIC_BYTES,
            f"{name} does not start with bigWig's magic bytes.",
            code="wrong_file_type",
        )

    def _has_intervals(self, contig: str) -> bool:
        length = self.lengths[contig]
        return any(
            self._reader.intervals(contig, start, min(start + _SCAN_BASES, length))
            for start in range(0, length, _SCAN_BASES)
        )

    def read_runs(self, contig: str, start: int, end: int) -> tuple[IntArray, FloatArray]:
        """Read runs of equal values: N + 1 boundaries from `start` to `end`, and N values.

        A missing or non-finite value becomes 0.
        """
        with self._lock, self._translate_errors():
            values = np.asarray(self._reader.values(contig, start, end, **self._value_options))
        values[~np.isfinite(values)] = 0
        run_starts = np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1])
        return np.append(start + run_starts, end), values[run_starts]
