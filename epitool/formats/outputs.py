"""Writing a result to a path that the user chose, without overwriting a file of the user's.

Each output is signed with a digest of its bytes, in a comment. A file with a valid signature may
be overwritten. Any other file is the user's, including an output that was edited since.
"""

import re
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh64_hexdigest

from epitool.errors import locate_write_errors, require
from epitool.formats.files import FilePath, check_parent_directory, write_atomically

_SIGNATURE_PREFIX = b"written by epitool "
_SIGNATURE_PATTERN = re.compile(_SIGNATURE_PREFIX + rb"[0-9a-f]{16}")
_TAIL_BYTES = 200  # the signature is within this distance of the end of the file
_PNG_TRAILER = b"\0\0\0\0IEND"


@dataclass(frozen=True)
class _OutputFormat:
    """Signing replaces the last `trailer` in a file by `sign_trailer(signature)`."""

    magic_bytes: bytes
    trailer: bytes
    sign_trailer: Callable[[bytes], bytes]


def _build_png_comment(text: bytes) -> bytes:
    data = b"Comment\0" + text
    chunk = b"tEXt" + data
    return struct.pack(">I", len(data)) + chunk + struct.pack(">I", zlib.crc32(chunk))


_FORMATS = (
    _OutputFormat(b"<!doctype html", b"</html>", lambda text: b"<!-- %s --></html>" % text),
    _OutputFormat(b"<?xml", b"</svg>", lambda text: b"<!-- %s --></svg>" % text),
    _OutputFormat(b"%PDF", b"startxref", lambda text: b"%% %s\nstartxref" % text),
    _OutputFormat(b"\x89PNG", _PNG_TRAILER, lambda text: _build_png_comment(text) + _PNG_TRAILER),
    # A zip archive ends with the length of its comment, and then the comment.
    _OutputFormat(b"PK", b"\0\0", lambda text: struct.pack("<H", len(text)) + text),
)


def _detect_format(content: bytes) -> _OutputFormat | None:
    return next((format_ for format_ in _FORMATS if content.startswith(format_.magic_bytes)), None)


def _compute_signature(content: bytes) -> bytes:
    return _SIGNATURE_PREFIX + xxh64_hexdigest(content).encode()


def _sign_content(content: bytes) -> bytes:
    format_ = _detect_format(content)
    if not format_:
        return content
    before, _, after = content.rpartition(format_.trailer)
    return before + format_.sign_trailer(_compute_signature(content)) + after


def _has_valid_signature(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        match = _SIGNATURE_PATTERN.search(file.read())
    if not match:
        return False
    content = path.read_bytes()
    format_ = _detect_format(content)
    if not format_:
        return False
    unsigned = content.replace(format_.sign_trailer(match[0]), format_.trailer)
    return match[0] == _compute_signature(unsigned)


def check_output(path: FilePath, replace: bool) -> None:
    """Reject a path that cannot be written or holds a user's file. Call it before long work."""
    path = Path(path)
    check_parent_directory(path)
    if not path.exists():
        return
    require(
        path.is_file(),
        f"The output path {path} is not a regular file. Specify a file name.",
        code="not_a_file",
    )
    require(
        replace or not path.stat().st_size or _has_valid_signature(path),
        f"{path} exists and is not an unmodified output of epitool. "
        "Choose another name, or pass `replace=True` to overwrite it.",
        code="output_exists",
    )


@contextmanager
def write_signed_output(path: FilePath, replace: bool) -> Iterator[Path]:
    """Yield a staging path with the same suffix, whose content is signed and moved to `path`."""
    path = Path(path)
    check_output(path, replace)
    # Staging outside the output directory leaves nothing there if the process is killed.
    with tempfile.TemporaryDirectory() as directory, locate_write_errors(directory):
        unsigned_path = Path(directory, "output" + path.suffix)
        yield unsigned_path
        content = _sign_content(unsigned_path.read_bytes())
    with write_atomically(path) as staging_path:
        staging_path.write_bytes(content)
        check_output(path, replace)
