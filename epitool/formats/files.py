"""Opening, spooling and atomically replacing users' files, with errors that name the file."""

import codecs
import fcntl
import io
import os
import shutil
import sys
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

import xopen
from xxhash import xxh64_hexdigest

from epitool.errors import UserError, locate_write_errors, require

FilePath = str | Path

_HTML = "an HTML page, probably the error page of a download. Download the raw file again"
_UNSUPPORTED_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run: git lfs pull",
    b"\xeb\xf2\x89\x87": "a bigBed file. Download its BED version, or run UCSC's bigBedToBed",
    b"hic\0": "a Hi-C contact matrix. Call loops from it first, with HiCCUPS or Mustache",
    b"<!doctype html": _HTML,
    b"<html": _HTML,
}
_MAGIC_BYTE_COUNT = 64
_BGZF_EOF_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")

# Excel saves CSV as Windows-1252. This handler sees only bytes that are invalid in UTF-8.
_CP1252_HANDLER = "epitool.cp1252"


def _decode_as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_CP1252_HANDLER, _decode_as_cp1252)


class SpooledFile(Path):
    """A temporary copy of a pipe or an in-memory table. It is deleted with this object."""

    display_name: str
    is_table: bool  # written from an in-memory table, so errors give rows and not lines
    delete: Callable[[], object]

    @classmethod
    def create(cls, display_name: str, *, is_table: bool = False) -> Self:
        directory = tempfile.mkdtemp()
        path = cls(directory, "table" if is_table else "stdin")
        path.display_name = display_name
        path.is_table = is_table
        path.delete = weakref.finalize(path, shutil.rmtree, directory, True)
        return path

    def with_segments(self, *segments: str | os.PathLike[str]) -> Any:
        return Path(*segments)  # a derived path is another file


def get_display_name(path: FilePath) -> str:
    """Get the name of an input in messages."""
    if isinstance(path, SpooledFile):
        return path.display_name
    return "standard input" if str(path) == "-" else str(path)


def check_magic_bytes(path: FilePath, prefix: bytes) -> None:
    """Reject formats that are often mistaken for a data file, by the file's first bytes."""
    for magic_bytes, description in _UNSUPPORTED_FORMATS.items():
        require(
            not prefix.lstrip().lower().startswith(magic_bytes),
            f"{get_display_name(path)} is {description}.",
            code="wrong_file_type",
        )


def read_magic_bytes(path: FilePath) -> bytes:
    """Read and check the first bytes of a file, without decompression."""
    with translate_io_errors(path), open(path, "rb") as file:
        prefix = file.read(_MAGIC_BYTE_COUNT)
    check_magic_bytes(path, prefix)
    return prefix


def _get_decompression_errors() -> tuple[type[Exception], ...]:
    import lzma
    import zipfile
    import zlib

    # xopen sets a backend that this platform lacks to None.
    backends = vars(xopen)
    errors = [backends[name].error for name in ("isal_zlib", "zlib_ng") if backends[name]]
    if backends["zstd"]:
        errors.append(backends["zstd"].ZstdError)
    return OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, *errors


@contextmanager
def translate_io_errors(path: FilePath, *parser_errors: type[Exception]) -> Iterator[None]:
    """Convert read, decompression and decoding errors to a UserError that names the file.

    `parser_errors` are further exception types that mean that the file is corrupt.
    """
    name = get_display_name(path)
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{name} does not exist. Check the path.", code="file_not_found") from None
    except UnicodeDecodeError:
        raise UserError(
            f"{name} is not text, or has an unsupported encoding. Save it as UTF-8.",
            code="invalid_encoding",
        ) from None
    except (*_get_decompression_errors(), *parser_errors) as error:
        # The operating system sets errno. A decoder that rejects the content does not.
        if isinstance(error, OSError) and error.errno:
            raise UserError(
                f"Cannot read {name}: {os.strerror(error.errno)}.", code="unreadable_file"
            ) from None
        raise build_corruption_error(path, error) from None


def build_corruption_error(path: FilePath, cause: object, file_type: str = "file") -> UserError:
    return UserError(
        f"{get_display_name(path)} is a truncated or corrupt {file_type} ({cause}). Copy it again.",
        code="corrupt_file",
    )


class _BgzfEofValidator(io.RawIOBase):
    """A byte stream that raises EOFError at its end if it is BGZF without the EOF block.

    Each BGZF block is a complete gzip member, so a decompressor cannot detect truncation
    between two blocks.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self._prefix = b""
        self._suffix = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = memoryview(buffer)[: self._file.readinto(buffer)]
        size = len(_BGZF_EOF_BLOCK)
        self._prefix += data[: size - len(self._prefix)]
        self._suffix = (self._suffix + data[-size:])[-size:]
        is_bgzf = self._prefix[:4] == _BGZF_EOF_BLOCK[:4] and self._prefix[12:14] == b"BC"
        if not data and is_bgzf and self._suffix != _BGZF_EOF_BLOCK:
            raise EOFError("bgzip's end-of-file block is missing")
        return len(data)


def _open_binary(path: FilePath) -> IO[bytes]:
    return sys.stdin.buffer if str(path) == "-" else open(path, "rb")


class TextFile:
    """A plain or compressed text file, or standard input for "-"."""

    def __init__(self, path: FilePath) -> None:
        self.path = path
        with translate_io_errors(path), ExitStack() as stack:
            raw = io.BufferedReader(_BgzfEofValidator(stack.enter_context(_open_binary(path))))
            decompressed: Any = stack.enter_context(xopen.xopen(raw, "rb", threads=0))
            self._bytes = io.BufferedReader(decompressed)
            self.magic_bytes = self._bytes.peek()[:_MAGIC_BYTE_COUNT]
            check_magic_bytes(path, self.magic_bytes)
            if self.magic_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._text = io.TextIOWrapper(self._bytes, "utf-16")
            else:
                self._text = io.TextIOWrapper(self._bytes, "utf-8-sig", _CP1252_HANDLER)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, size: int, max_line_length: int) -> str:
        """Read `size` characters, and up to `max_line_length` more to complete the last line."""
        with translate_io_errors(self.path):
            return read_lines(self._text, size, max_line_length)

    def read_byte_lines(self, size: int, max_line_length: int) -> bytes:
        """Read as `read` does, but without decoding."""
        with translate_io_errors(self.path):
            return self._bytes.read(size) + self._bytes.readline(max_line_length)

    def read_bytes(self) -> bytes:
        """Read the decompressed content of a file that turned out to be binary."""
        with translate_io_errors(self.path):
            return self._bytes.read()


def read_lines(file: IO[str], size: int, max_line_length: int) -> str:
    text = file.read(size)
    if text and not text.endswith("\n"):
        text += file.readline(max_line_length)
    return text


@contextmanager
def spool_to_file(path: FilePath) -> Iterator[Path]:
    """Yield a path that can be read repeatedly: `path` itself, or a temporary copy of a pipe."""
    if str(path) != "-" and not Path(path).is_fifo():
        yield path if isinstance(path, Path) else Path(path)
        return
    copy = SpooledFile.create(get_display_name(path))
    try:
        with (
            locate_write_errors(copy.parent),
            open(copy, "wb") as output,
            _open_binary(path) as pipe,
        ):
            shutil.copyfileobj(pipe, output)
        yield copy
    finally:
        copy.delete()


def check_parent_directory(path: Path) -> None:
    require(
        path.parent.is_dir(),
        f"Cannot write {path.name}: the directory {path.parent} does not exist.",
        code="directory_not_found",
    )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path with the same suffix, which replaces `path` if the block succeeds."""
    check_parent_directory(path)
    prefix = f".epitool-{xxh64_hexdigest(os.fsencode(path.name))}-"
    # A writer locks its staging file, so an unlocked one was left by a killed process.
    for stale_path in path.parent.glob(prefix + "*"):
        with suppress(OSError), open(stale_path, "rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stale_path.unlink()
    staging_path = path.with_name(prefix + uuid.uuid4().hex + path.suffix)
    try:
        with locate_write_errors(path.absolute().parent), open(staging_path, "xb") as lock:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield staging_path
            staging_path.replace(path)
    finally:
        staging_path.unlink(missing_ok=True)
