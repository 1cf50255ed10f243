"""A persistent cache of input file digests, so that a large file is hashed only once."""

import contextlib
import os
import stat
import time
import uuid
from pathlib import Path

from epitool.errors import require
from epitool.formats.files import FilePath, translate_io_errors
from epitool.runtime.digests import compute_digest, compute_file_digest

_MIN_CACHED_BYTES = 2**23
_MIN_AGE_SECONDS = 2


class InputDigestCache:
    """Caches digests in `directory`, keyed by the file's path, size, inode, mtime and ctime."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._pending: dict[str, str] = {}

    def get_digest(self, path: FilePath) -> str:
        with translate_io_errors(path):
            status = os.stat(path)
        require(
            not stat.S_ISFIFO(status.st_mode),
            f"{path} is a pipe, but this input is read twice. Save it to a regular file.",
            code="pipe_unsupported",
        )
        timestamps = status.st_mtime_ns, status.st_ctime_ns
        key = compute_digest(os.path.realpath(path), status.st_size, status.st_ino, *timestamps)
        if key in self._pending:
            return self._pending[key]
        with contextlib.suppress(OSError, ValueError):
            digest, checksum = (self._directory / key).read_text().split()
            if checksum == compute_digest(key, digest):
                return digest
        # A second write within the file system's timestamp resolution would not change the key.
        is_stable = time.time() - status.st_ctime > _MIN_AGE_SECONDS
        with translate_io_errors(path):
            digest = compute_file_digest(path)
        if is_stable and status.st_size >= _MIN_CACHED_BYTES:
            self._pending[key] = digest
        return digest

    def flush(self) -> None:
        """Write the new digests. It is called on success only: a failed command writes nothing."""
        with contextlib.suppress(OSError):
            for key, digest in self._pending.items():
                self._directory.mkdir(exist_ok=True)
                temporary_path = self._directory / uuid.uuid4().hex
                temporary_path.write_text(f"{digest} {compute_digest(key, digest)}")
                temporary_path.replace(self._directory / key)
