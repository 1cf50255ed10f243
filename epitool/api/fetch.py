"""fetch: download the public data that the examples and the shipped models use."""

import csv
import gzip
import hashlib
import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import pooch
import pyarrow as pa
import pyarrow.csv

from epitool.errors import NO_SPACE_ERRNOS, UserError, require, require_choice
from epitool.formats.files import FilePath, check_magic_bytes, translate_io_errors, write_atomically
from epitool.formats.rows import FetchRow, RowList
from epitool.formats.tables.reader import TableSchema, read_table
from epitool.formats.tables.writer import format_tables
from epitool.ingest import public_data
from epitool.runtime.progress import Progress, log_info, log_warning
from epitool.settings import DOWNLOADS, to_tuple

_RETRY_COUNT = 3
_RETRY_HINT = "Try again, or pass `mirror`."
_CHUNK_BYTES = 2**20
_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
_GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_PAIR_COLUMNS = ("enhancer_chrom", "promoter_chrom", "label")
_MAX_LISTED_FILES = 3
_DATASET_ALIASES = {"grch37": "hg19", "grch38": "hg38"}
_MANIFEST_SCHEMA = TableSchema("a list of peak files", ("name", "filename"))
_MATCH_COLUMNS = ["chrom", "start", "end", "name", "score", "significance", "strand"]
_MIN_SIGNIFICANCE = 561  # -100 log10 p, for p = 2.5e-6


class _ProgressBar:
    """Adapts `Progress` to pooch's interface for progress bars."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.total = 0
        self.reset()

    def reset(self) -> None:
        self._progress = Progress(self._name, None, "MB")
        self._byte_count = 0

    def update(self, byte_count: int) -> None:
        self._byte_count += byte_count
        self._progress.total = self.total // 10**6
        self._progress.advance(self._byte_count // 10**6 - self._progress.completed)

    def close(self) -> None:
        pass


def _validate_url(url: str, *, allow_loopback_http: bool = True) -> None:
    """Require HTTPS, except on the loopback interface, whose traffic stays on the machine."""
    try:
        components = urlsplit(url)
    except ValueError as error:
        raise UserError(f"Invalid URL {url}: {error}.", code="invalid_url") from None
    # urllib and requests parse the host differently if there is a backslash.
    is_loopback = components.hostname in _LOOPBACK_HOSTS and "\\" not in components.netloc
    require(
        components.scheme == "https"
        or (allow_loopback_http and is_loopback and components.scheme == "http"),
        f"Cannot download from {url}: fetch requires HTTPS. Pass an https:// URL as `mirror`.",
        code="insecure_url",
    )


def _validate_redirect(response: Any, **_: object) -> None:
    """Validate a redirect's target. As a response hook, it runs before requests follows it."""
    if response.is_redirect:
        target_url = urljoin(response.url, response.headers["location"])
        _validate_url(target_url, allow_loopback_http=urlsplit(response.url).scheme == "http")


def _compute_checksum(path: Path, *, decompress: bool = False) -> str:
    with gzip.open(path) if decompress else path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify_checksum(path: Path, expected: str, source: str, hint: str) -> None:
    """Verify the file or its decompressed content, since gzip's output varies by version."""
    actual = _compute_checksum(path)
    if actual != expected:
        with suppress(*_GZIP_ERRORS):
            actual = _compute_checksum(path, decompress=True)
    require(
        actual == expected,
        f"Checksum mismatch for {source}: SHA-256 is {actual}, expected {expected}. {hint}",
        code="checksum_mismatch",
    )


def _validate_format(path: Path, name: str, url: str) -> None:
    """Check that a file without a checksum is complete, and has the format of `name`."""
    require(path.stat().st_size, f"{url} is empty. {_RETRY_HINT}", code="invalid_download")
    try:
        if name.endswith(".gz"):
            with gzip.open(path) as archive:
                while archive.read(_CHUNK_BYTES):  # the CRC is checked at the end
                    pass
        elif name.endswith(".h5"):
            import h5py

            h5py.File(path, "r", locking=False).close()  # the superblock records the file size
    except (OSError, *_GZIP_ERRORS) as error:
        raise UserError(
            f"{url} is not a valid {PurePosixPath(name).suffix} file ({error}). {_RETRY_HINT}",
            code="invalid_download",
        ) from None
    if name.endswith(".csv"):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = [column.strip('" \n') for column in file.readline(_CHUNK_BYTES).split(",")]
        expected = _MANIFEST_SCHEMA.fields if name.endswith("/filenames.csv") else _PAIR_COLUMNS
        missing = [column for column in expected if column not in header]
        require(
            not missing,
            f"{url} lacks the columns {', '.join(missing)}. {_RETRY_HINT}",
            code="invalid_download",
        )


def _warn_unverified(names: Sequence[str]) -> None:
    if names:
        unlisted_count = len(names) - _MAX_LISTED_FILES
        suffix = f" and {unlisted_count} more files" if unlisted_count > 0 else ""
        log_warning(
            f"No checksum is known for {', '.join(names[:_MAX_LISTED_FILES])}{suffix}; "
            "only the file format was validated.",
            code="unverified_download",
        )


@dataclass(frozen=True)
class _Downloader:
    directory: Path
    mirror: str | None
    unverified_names: list[str] = field(default_factory=list)

    def fetch_file(self, name: str, url: str) -> Path:
        """Download unless the file exists: it gets its name only once it is complete."""
        path = self.directory / name
        if self.mirror:
            url = f"{self.mirror.rstrip('/')}/{quote(name)}"
        checksum = public_data.load_checksums().get(path.name)
        if path.exists():
            if checksum:
                with translate_io_errors(path):
                    _verify_checksum(path, checksum, str(path), "Delete it, and fetch it again.")
            log_info(f"Cache hit: {path} exists.", code="cache_hit")
            return path
        _validate_url(url)
        http_downloader = pooch.HTTPDownloader(
            progressbar=_ProgressBar(name),
            chunk_size=_CHUNK_BYTES,
            timeout=60,
            hooks={"response": _validate_redirect},
        )

        def download_and_verify(url: str, output: str, registry: pooch.Pooch) -> None:
            temporary_path = Path(output)
            temporary_path.unlink()  # pooch creates it with mode 0600; a new file follows the umask
            http_downloader(url, output, registry)
            with temporary_path.open("rb") as file:
                check_magic_bytes(url, file.read(64))
            if name.endswith(".gz") and not url.endswith(".gz"):
                temporary_path.write_bytes(gzip.compress(temporary_path.read_bytes(), mtime=0))
            if checksum:
                _verify_checksum(temporary_path, checksum, url, _RETRY_HINT)
            else:
                _validate_format(temporary_path, name, url)
                self.unverified_names.append(name)

        log_info(f"Downloading {url}")
        registry = pooch.Pooch(
            self.directory, "", {name: None}, {name: url}, retry_if_failed=_RETRY_COUNT
        )
        try:
            registry.fetch(name, downloader=download_and_verify)
        except OSError as error:
            if error.errno in NO_SPACE_ERRNOS:
                raise OSError(error.errno, error.strerror, str(path.parent)) from None
            status = getattr(getattr(error, "response", None), "status_code", None)
            raise UserError(
                f"Could not download {url} ({error}). {_RETRY_HINT}",
                code="url_not_found" if status == 404 else "download_failed",
            ) from None
        return path

    def fetch_files(self, urls: Mapping[str, str]) -> Iterator[Path]:
        return (self.fetch_file(name, url) for name, url in urls.items())


def _write_manifest(path: Path, tracks: Sequence[tuple[str, str]]) -> Path:
    """Write the manifest unless it exists, since the user may have edited it."""
    if not path.exists():
        with write_atomically(path) as temporary_path, temporary_path.open("w", newline="") as file:
            csv.writer(file).writerows([_MANIFEST_SCHEMA.fields, *tracks])
    return path


def _append_to_manifest(path: Path, track: str, filename: str) -> None:
    """Add a file that an earlier fetch could not download."""
    text = path.read_text(encoding="utf-8-sig")
    if filename not in text:
        with path.open("a", newline="") as file:
            file.write("" if text.endswith("\n") else "\n")
            csv.writer(file).writerow([track, filename])


def _fetch_targetfinder_peaks(downloader: _Downloader, cell: str) -> Iterator[Path]:
    """Fetch every file in TargetFinder's list, and write a manifest of them for `tracks`."""

    def fetch_cell_file(filename: str) -> Path:
        url = public_data.get_peak_file_url(cell, filename)
        return downloader.fetch_file(f"targetfinder/{cell}/{filename}", url)

    list_path = fetch_cell_file("filenames.csv")
    manifest_path = list_path.with_name("tracks.hg19.csv")
    table = read_table(list_path, _MANIFEST_SCHEMA)
    tracks = []
    for track, listed_name in zip(table.parse_strings("name"), table.parse_strings("filename")):
        filename = listed_name.removesuffix(".gz") + ".gz"
        require(
            PurePosixPath(filename).name == filename and "\\" not in filename,
            f"{table.display_name} lists {filename!r}, which is a path and not a file name.",
            code="invalid_download",
        )
        is_new = not manifest_path.with_name(filename).exists()
        try:
            path = fetch_cell_file(filename)
        except UserError as error:
            if error.code != "url_not_found":
                raise
            log_warning(
                f"{filename} is not on the server, so the manifest of {cell} omits it.",
                code="url_not_found",
            )
            continue
        if is_new and manifest_path.exists():
            _append_to_manifest(manifest_path, track, filename)
        tracks.append((track, filename))
        yield path
    yield _write_manifest(manifest_path, tracks)


def _fetch_core_tracks(downloader: _Downloader, cell: str) -> Iterator[Path]:
    tracks = public_data.CORE_TRACKS[cell]
    for filename in tracks.values():
        url = public_data.get_peak_file_url(cell, filename)
        yield downloader.fetch_file(f"tracks/{cell}/{filename}", url)
    yield _write_manifest(downloader.directory / f"tracks/{cell}/core.csv", list(tracks.items()))


def _fetch_ctcf_sites(downloader: _Downloader) -> Path:
    """Fetch JASPAR's matches, and write the most significant as BED6 with -log10 p as the score."""
    path = downloader.directory / "annotation/ctcf_sites.hg19.bed.gz"
    if path.exists():
        return path
    source = downloader.fetch_file("annotation/MA0139.1.hg19.tsv.gz", public_data.CTCF_MATCHES_URL)
    with translate_io_errors(source, pa.ArrowInvalid):
        matches = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=_MATCH_COLUMNS, skip_rows=1),
            pyarrow.csv.ParseOptions(delimiter="\t"),
        )
    matches = matches.filter(matches["significance"].to_numpy() >= _MIN_SIGNIFICANCE)
    columns = {
        "chrom": matches["chrom"],
        "start": matches["start"].to_numpy() - 1,
        "end": matches["end"],
        "name": matches["name"],
        "score": matches["significance"].to_numpy() / 100,
        "strand": matches["strand"],
    }
    with write_atomically(path) as temporary_path, gzip.open(temporary_path, "wb") as file:
        file.writelines(format_tables([pa.table(columns)], header=False))
    return path


def _fetch_dataset(downloader: _Downloader, name: str, cells: Sequence[str]) -> Iterator[Path]:
    if name in public_data.DATASET_URLS:
        yield from downloader.fetch_files(public_data.DATASET_URLS[name])
    elif name == "ctcf-sites":
        yield _fetch_ctcf_sites(downloader)
    elif name == "targetfinder":
        yield from downloader.fetch_files(public_data.get_targetfinder_pair_urls(cells))
    elif name == "targetfinder-peaks":
        for cell in cells:
            yield from _fetch_targetfinder_peaks(downloader, cell)
    elif name == "core-tracks":
        for cell in cells:
            yield from _fetch_core_tracks(downloader, cell)
    else:
        for dataset in ("genes", "crispr", "chains", "ctcf-sites", "core-tracks"):
            yield from _fetch_dataset(downloader, dataset, cells)
        yield from downloader.fetch_files(public_data.BUILTIN_SOURCE_URLS)
        for cell in cells:
            yield from downloader.fetch_files(public_data.get_annotation_urls(cell))


def fetch(
    name: str,
    folder: FilePath = "epitool-data",
    *,
    cells: Sequence[str] = (),
    mirror: str | None = None,
) -> RowList[FetchRow]:
    """Download a public data set. A file that exists is verified, and not downloaded again.

    Parameters
    ----------
    name : str
        The data set, such as "genes", "hg38" or "targetfinder".
    folder : path
        The output directory.
    cells : str or sequence of str
        The cell lines, for a data set that has files per cell line. Default: all.
    mirror : str, optional
        A base URL that serves each file under its path within `folder`.

    Returns
    -------
    RowList
        A row per file.
    """
    name = _DATASET_ALIASES.get(name.lower(), name)
    require_choice("name", name, DOWNLOADS)
    has_core_tracks = name in ("core-tracks", "models")
    all_cells = list(public_data.CORE_TRACKS if has_core_tracks else public_data.TARGETFINDER_CELLS)
    cells = to_tuple(cells)
    for cell in cells:
        require_choice("cells", cell, all_cells)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = _Downloader(Path(folder).absolute(), mirror)
    try:
        paths = _fetch_dataset(downloader, name, cells or all_cells)
        return RowList(FetchRow(file=str(path), bytes=path.stat().st_size) for path in paths)
    finally:
        _warn_unverified(downloader.unverified_names)
