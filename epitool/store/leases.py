"""Leases, which protect the entries that a running job uses from removal.

Each job lists its entries in its own directory, and holds that directory's lock until it exits.
"""

import contextlib
import shutil
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout


class EntryLeases:
    def __init__(self, work_directory: Path) -> None:
        self._jobs_directory = work_directory / "jobs"
        self._job_directory = self._jobs_directory / uuid.uuid4().hex
        self._global_lock_path = work_directory / "locks" / "claims"
        self._liveness_lock = FileLock(self._job_directory / "lock", thread_local=False)
        self._references: set[str] = set()
        self._thread_lock = threading.Lock()

    def prepare(self) -> None:
        """Create the global lock file. Writers call this, so that a reader leaves no new file."""
        if not self._global_lock_path.exists():
            self._global_lock_path.parent.mkdir(exist_ok=True)
            self._global_lock_path.touch()

    def acquire(self, reference: str) -> None:
        """Lease an entry before reading it. OSError is ignored: a full disk must not stop reads."""
        with self._thread_lock, contextlib.suppress(OSError):
            if reference not in self._references:
                with FileLock(self._global_lock_path):
                    if not self._liveness_lock.is_locked:
                        self._job_directory.mkdir(parents=True, exist_ok=True)
                        self._liveness_lock.acquire()
                    with open(self._job_directory / "entries", "a", encoding="utf-8") as file:
                        file.write(reference + "\n")
                self._references.add(reference)

    def release(self) -> None:
        if self._liveness_lock.is_locked:
            self._liveness_lock.release()
            shutil.rmtree(self._job_directory, ignore_errors=True)
        self._references.clear()

    @contextlib.contextmanager
    def lock_foreign_leases(self) -> Iterator[set[str]]:
        """Yield the references that other jobs lease, and block new leases within the context."""
        references: set[str] = set()
        with FileLock(self._global_lock_path):
            for directory in set(self._jobs_directory.glob("*")) - {self._job_directory}:
                try:
                    with FileLock(directory / "lock", timeout=0):
                        shutil.rmtree(directory, ignore_errors=True)
                except Timeout:
                    with contextlib.suppress(FileNotFoundError):
                        references.update((directory / "entries").read_text("utf-8").split("\n"))
                except FileNotFoundError:
                    pass  # the job exited after the directory listing
            yield references
