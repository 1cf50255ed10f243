"""The store: lookup, publication and removal of entries, safe under concurrent jobs."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from msgspec import structs

from epitool.errors import UserError, locate_write_errors, require
from epitool.runtime.progress import log_info
from epitool.settings import DEFAULT_STORE_PATH
from epitool.store import root
from epitool.store.cells import compute_unlabelled_digest
from epitool.store.entry import METADATA_FILE, STORE_FORMAT, CorruptEntryError, Entry, StagedEntry
from epitool.store.input_digests import InputDigestCache
from epitool.store.leases import EntryLeases
from epitool.store.names import build_name_conflict_error, is_slug, to_slug
from epitool.store.records import ENTRY_KINDS, EntryKind, Provenance, Record

_PREVIOUS_SUFFIX = ".previous"
_MAX_LISTED_NAMES = 40

type StorePath = str | Path | None


def get_named_store(path: StorePath) -> StorePath:
    """Return the path that the user named, as an argument or in EPITOOL_STORE, or None."""
    return path or os.environ.get("EPITOOL_STORE") or None


def resolve_store_path(path: StorePath) -> Path:
    return Path(get_named_store(path) or DEFAULT_STORE_PATH).absolute()


def has_entry(path: StorePath, kind: EntryKind[Any], name: str) -> bool:
    """Test if an entry's directory exists, without validating, reading or leasing anything."""
    directory = resolve_store_path(path) / kind.group / to_slug(name)
    return any(map(os.path.isdir, (directory.with_suffix(_PREVIOUS_SUFFIX), directory)))


def is_store(path: StorePath) -> bool:
    return root.is_zarr_group(resolve_store_path(path))


class Store:
    """A handle on a store. The constructor validates the path and writes nothing.

    With `may_create`, the first write creates the store. Within a `with` block, each entry that is
    looked up by name is leased, so that no other job can remove it.
    """

    def __init__(self, path: StorePath = None, *, may_create: bool = False) -> None:
        self.path = resolve_store_path(path)
        self._work_directory = self.path / "work"
        self.input_digests = InputDigestCache(self._work_directory / "digests")
        self.leases = EntryLeases(self._work_directory)
        self._is_leasing = False
        root.check_root(self.path, may_create)

    def __enter__(self) -> Self:
        self._is_leasing = is_store(self.path) and self.is_writable
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._is_leasing = False
        self.leases.release()
        if not exception_type and self.is_writable:
            self.input_digests.flush()

    @property
    def is_writable(self) -> bool:
        return root.is_writable(self.path)

    def require_writable(self) -> None:
        require(
            self.is_writable,
            f"{self.path} is read-only. Copy it to a writable path, and set `store` to the copy.",
            code="read_only_store",
        )

    def _create_groups(self, *groups: str) -> None:
        self.require_writable()
        if not root.is_zarr_group(self.path):
            root.write_root_metadata(self.path)
        for directory in (self._work_directory, *(self.path / group for group in groups)):
            if not root.is_zarr_group(directory):
                root.create_group(directory, self._work_directory)
        self.leases.prepare()

    def get_directory(self, kind: EntryKind[Any], name: str) -> Path:
        return self.path / kind.group / to_slug(name)

    def _read_entry(self, directory: Path) -> Entry[Any] | None:
        # During a replacement, or after an interrupted one, the previous version is the valid one.
        # Check `directory` again last, because the replacement may finish between the checks.
        candidates = (directory, directory.with_suffix(_PREVIOUS_SUFFIX), directory)
        current_directory = next(filter(Path.is_dir, candidates), None)
        if current_directory is None:
            return None
        try:
            entry = Entry.read(current_directory)
        except CorruptEntryError:
            if current_directory.is_dir():
                raise
            return self._read_entry(directory)
        if self.get_directory(entry.kind, entry.name) != directory:
            cause = f"the directory name does not match its entry {entry.reference!r}"
            raise CorruptEntryError(directory, cause)
        return entry

    def list_directories(self, kind: EntryKind[Any]) -> list[Path]:
        paths = (self.path / kind.group).glob("*-*")
        return sorted({path.with_suffix("") for path in paths if is_slug(path.stem)})

    def acquire_lease(self, kind: EntryKind[Any], name: str) -> None:
        if self._is_leasing:
            self.leases.acquire(kind.get_reference(name))

    def find[R: Record](self, kind: EntryKind[R], name: str) -> Entry[R] | None:
        self.acquire_lease(kind, name)
        return self._read_entry(self.get_directory(kind, name))

    def scan_entries[R: Record](
        self, kind: EntryKind[R]
    ) -> tuple[list[Entry[R]], dict[Path, CorruptEntryError]]:
        """Return the readable entries sorted by name, and the errors of the others by directory."""
        entries = []
        errors = {}
        for directory in self.list_directories(kind):
            try:
                if entry := self._read_entry(directory):
                    entries.append(entry)
            except CorruptEntryError as error:
                errors[directory] = error
        return sorted(entries, key=lambda entry: (entry.name.casefold(), entry.name)), errors

    def list_entries[R: Record](self, kind: EntryKind[R]) -> list[Entry[R]]:
        entries, errors = self.scan_entries(kind)
        if errors:
            raise next(iter(errors.values()))
        return entries

    def format_names(self, kind: EntryKind[Any]) -> str:
        """Format the first entry names as a list for an error message."""
        entries = self.list_entries(kind)[:_MAX_LISTED_NAMES]
        return ", ".join(entry.name for entry in entries) or "none"

    def get[R: Record](self, kind: EntryKind[R], name: str) -> Entry[R]:
        if entry := self.find(kind, name):
            return entry
        raise UserError(
            f"{self.path} has no {kind.display_name} named {name!r}. "
            f"Available: {self.format_names(kind)}.",
            code="entry_not_found",
        )

    def select[R: Record](self, kind: EntryKind[R], names: Sequence[str] = ()) -> list[Entry[R]]:
        """Get the named entries, or all entries if `names` is empty."""
        names = names or [entry.name for entry in self.list_entries(kind)]
        require(names, f"{self.path} has no {kind.display_name}.", code="entry_not_found")
        return [self.get(kind, name) for name in dict.fromkeys(names)]

    def iter_dependencies(self, entry: Entry[Any]) -> Iterator[tuple[EntryKind[Any], str, str]]:
        """Yield the kind, name and recorded digest of each entry that `entry` depends on."""
        for reference, digest in entry.dependencies.items():
            group, name = reference.split("/", 1)
            yield ENTRY_KINDS[group], name, digest

    def get_stale_reason(self, entry: Entry[Any]) -> str | None:
        """Describe the first changed or removed dependency, or return None if there is none."""
        for kind, name, digest in self.iter_dependencies(entry):
            source = self.find(kind, name)
            if not source:
                return f"its {kind.display_name} {name} has been removed"
            if digest not in (source.content_digest, compute_unlabelled_digest(source)):
                return f"its {kind.display_name} {name} has changed"
        return None

    def find_cached[R: Record](self, kind: EntryKind[R], name: str, key: str) -> Entry[R] | None:
        """Find the entry `name` if it has the cache `key` and is not stale."""
        entry = self.find(kind, name)
        return entry if entry and entry.key == key and not self.get_stale_reason(entry) else None

    @contextmanager
    def lock(self, namespace: str, name: str, description: str = "") -> Iterator[None]:
        """Hold an exclusive inter-process lock, which is released if the process dies."""
        self._create_groups()
        lock = FileLock(self._work_directory / "locks" / f"{namespace}-{to_slug(name)}")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log_info(
                f"Waiting for another job to release the lock on {description or name}.",
                code="waiting_for_lock",
            )
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def stage_entry[R: Record](self, kind: EntryKind[R], name: str) -> Iterator[StagedEntry[R]]:
        """Yield an entry in a temporary directory. After a kill, the next writer deletes it."""
        self._create_groups(kind.group)
        staging_root = self._work_directory / "drafts"
        directory = staging_root / uuid.uuid4().hex
        with locate_write_errors(self.path), contextlib.ExitStack() as stack:
            with self.lock("work", "drafts"):
                for other in staging_root.glob("*"):
                    with contextlib.suppress(Timeout, OSError), FileLock(other / "lock", timeout=0):
                        shutil.rmtree(other)
                stack.callback(shutil.rmtree, directory, ignore_errors=True)
                (directory / "entry").mkdir(parents=True)
                stack.enter_context(FileLock(directory / "lock"))
            try:
                yield StagedEntry(directory / "entry", kind, name)
            finally:
                shutil.rmtree(directory / "entry", ignore_errors=True)
                with self.lock("work", "drafts"):
                    stack.close()

    def publish[R: Record](self, entry: Entry[R], *, replace: bool = True) -> Entry[R]:
        """Rename a finalized entry into the store. Unless `replace`, a name conflict raises."""
        directory = self.get_directory(entry.kind, entry.name)
        previous_directory = directory.with_suffix(_PREVIOUS_SUFFIX)
        self.acquire_lease(entry.kind, entry.name)
        with self.lock("publish", entry.reference):
            if not replace:
                self.check_name_conflict(entry)
            # The only migration step: older releases, which cannot read the entry, now refuse.
            if root.read_store_format(self.path) < STORE_FORMAT:
                root.write_root_metadata(self.path)
            if directory.exists():
                shutil.rmtree(previous_directory, ignore_errors=True)
                directory.rename(previous_directory)
            entry.directory.rename(directory)
            shutil.rmtree(previous_directory, ignore_errors=True)
            return Entry.read(directory)

    def check_name_conflict(self, entry: Entry[Any]) -> None:
        """Raise UserError if the store has different content under the name of `entry`."""
        existing = self.find(entry.kind, entry.name)
        if existing and existing.content_digest != entry.content_digest:
            raise build_name_conflict_error(existing)

    def update_provenance(self, entry: Entry[Any], provenance: Provenance) -> None:
        """Record the current paths of the inputs after a cache hit."""
        provenance = structs.replace(provenance, epitool_version=entry.provenance.epitool_version)
        if not self.is_writable or provenance == entry.provenance:
            return
        with (
            self.stage_entry(entry.kind, entry.name) as staged,
            self.lock("publish", entry.reference),
        ):
            current = self.find(entry.kind, entry.name)
            if current and current.key == entry.key:
                replace(current, provenance=provenance).write_metadata(staged.directory)
                (staged.directory / METADATA_FILE).replace(current.directory / METADATA_FILE)

    def remove(self, directory: Path) -> None:
        """Remove an entry atomically, by renaming it into a staging directory."""
        versions = (directory.with_suffix(_PREVIOUS_SUFFIX), directory.with_suffix(""))
        with self.stage_entry(ENTRY_KINDS[directory.parent.name], "") as staged:
            for index, path in enumerate(versions):
                with contextlib.suppress(FileNotFoundError):
                    path.rename(staged.directory / str(index))

    def get_checkpoint_directory(self, key: str = "") -> Path:
        """Get the checkpoint directory of the unfinished fit `key`, or the parent of them all."""
        return self._work_directory / "checkpoints" / key
