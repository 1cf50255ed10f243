"""A store entry: a Zarr group whose attributes hold its name, cache key and checksums."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

from epitool import __version__
from epitool.errors import UserError
from epitool.genome import Array
from epitool.runtime.digests import ArrayDigest, compute_digest, compute_file_digest
from epitool.store import arrays, format1
from epitool.store.arrays import ArrayLayout
from epitool.store.records import ENTRY_KINDS, EntryKind, Provenance, Record

STORE_FORMAT = 2
METADATA_FILE = "zarr.json"
_BUFFERED_CHUNKS = 4


class CorruptEntryError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        self.description = f"{path} is corrupt: {cause}"
        super().__init__(
            f"{self.description}. Restore it from a backup, or identify its entry with "
            "`info(verify=True)`, remove the entry, and rerun the command that created it.",
            code="corrupt_entry",
        )


def build_concurrent_modification_error(name: str) -> UserError:
    return UserError(
        f"Another process replaced or removed the entry {name!r}. Rerun the command.",
        code="concurrent_modification",
    )


def write_group(directory: Path, attributes: Mapping[str, Any]) -> None:
    document = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    (directory / METADATA_FILE).write_text(json.dumps(document, indent=1, allow_nan=False))


@dataclass(frozen=True, eq=False)
class Entry[R: Record]:
    directory: Path
    inode: int  # of the directory when it was read; distinguishes replacement from corruption
    format: int
    kind: EntryKind[R]
    name: str
    key: str  # digest of the request: inputs, settings and algorithm version
    content_digest: str  # digest of the result: record, arrays and files
    record: R
    provenance: Provenance
    dependencies: dict[str, str]  # reference of each source entry -> its digest at creation
    array_digests: dict[str, str]
    file_digests: dict[str, str]

    @property
    def reference(self) -> str:
        return self.kind.get_reference(self.name)

    @classmethod
    def read(cls, directory: Path) -> "Entry[Any]":
        try:
            inode = directory.stat().st_ino
            attributes = json.loads((directory / METADATA_FILE).read_bytes())["attributes"]
            if attributes.pop("checksum") != compute_digest(attributes):
                raise ValueError("checksum mismatch")
            if "format" not in attributes:
                attributes = format1.upgrade_attributes(attributes)
            kind = ENTRY_KINDS[attributes["kind"]]
            return cls(
                directory,
                inode,
                attributes["format"],
                kind,
                attributes["name"],
                attributes["key"],
                attributes["content"],
                msgspec.convert(attributes["record"], kind.record_type),
                msgspec.convert(attributes["origin"], Provenance),
                attributes["depends"],
                attributes["arrays"],
                attributes["files"],
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            raise CorruptEntryError(directory / METADATA_FILE, cause) from None

    def write_metadata(self, directory: Path) -> None:
        attributes = {
            "format": STORE_FORMAT,
            "kind": self.kind.group,
            "name": self.name,
            "key": self.key,
            "content": self.content_digest,
            "record": msgspec.to_builtins(self.record),
            "origin": msgspec.to_builtins(self.provenance),
            "depends": self.dependencies,
            "arrays": self.array_digests,
            "files": self.file_digests,
        }
        write_group(directory, {**attributes, "checksum": compute_digest(attributes)})

    def _raise_read_error(self, name: str, cause: str) -> NoReturn:
        if not self.directory.is_dir() or self.directory.stat().st_ino != self.inode:
            raise build_concurrent_modification_error(self.name) from None
        raise CorruptEntryError(self.directory / name, cause) from None

    def read_array(self, name: str) -> Array:
        """Read an array and verify its digest."""
        try:
            values = arrays.read_array(self.directory / name)
        except FileNotFoundError as error:
            self._raise_read_error(name, f"{Path(error.filename or METADATA_FILE).name} is missing")
        except MemoryError:
            raise
        except Exception as error:  # each codec raises its own exception types
            self._raise_read_error(name, f"decoding failed ({str(error)[:80]})")
        if ArrayDigest().update(values).hexdigest() != self.array_digests[name]:
            self._raise_read_error(name, "array digest mismatch")
        return values

    def read_optional_array(self, name: str) -> Array | None:
        return self.read_array(name) if name in self.array_digests else None

    def get_verified_directory(self) -> Path:
        """Verify the digest of every plain file, then return the directory."""
        for name, digest in self.file_digests.items():
            if not (self.directory / name).is_file():
                self._raise_read_error(name, "the file is missing")
            if compute_file_digest(self.directory / name) != digest:
                self._raise_read_error(name, "file digest mismatch")
        return self.directory

    def compute_size(self) -> int:
        """Compute the size on disk, in bytes."""
        return sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())


def get_dependency_digests(sources: Iterable[Entry[Any]]) -> dict[str, str]:
    return {source.reference: source.content_digest for source in sources}


@dataclass
class StagedEntry[R: Record]:
    """An unpublished entry. Plain files may be written directly into `directory`."""

    directory: Path
    kind: EntryKind[R]
    name: str
    array_digests: dict[str, str] = field(default_factory=dict)

    def write_array(
        self, name: str, values: Array | None, layout: ArrayLayout = ArrayLayout()
    ) -> None:
        """Write an array, or nothing if `values` is None."""
        if values is not None:
            arrays.create_array(self.directory / name, values, layout)
            self.array_digests[name] = ArrayDigest().update(values).hexdigest()

    def write_blocks(
        self, name: str, blocks: Iterable[Array], layout: ArrayLayout = ArrayLayout()
    ) -> None:
        """Write an array incrementally from one or more blocks of rows."""
        digest = ArrayDigest()
        array = None
        buffer: list[Array] = []
        for block in blocks:
            if array is None:
                array = arrays.create_array(
                    self.directory / name, block[:0], layout, appendable=True
                )
            digest.update(block)
            buffer.append(block)
            # Append only complete chunks: a partial one would be read and rewritten every time.
            row_count = sum(map(len, buffer))
            if row_count >= _BUFFERED_CHUNKS * array.chunks[0]:
                boundary = row_count - row_count % array.chunks[0]
                complete_chunks, remainder = np.split(np.concatenate(buffer), [boundary])
                array.append(complete_chunks)
                buffer = [remainder]
        if array is not None and any(len(block) for block in buffer):
            array.append(np.concatenate(buffer))
        self.array_digests[name] = digest.hexdigest()

    def finalize(
        self,
        key: str,
        record: R,
        dependencies: Mapping[str, str] | None = None,
        provenance: Provenance = Provenance(),
        replaces: Entry[R] | None = None,
    ) -> Entry[R]:
        """Write the metadata and return the entry, ready for `Store.publish`.

        An entry equal to the one it `replaces` inherits that content digest, so rewriting an entry
        of an older format does not make its dependents stale.
        """
        file_digests = {
            path.name: compute_file_digest(path)
            for path in sorted(self.directory.iterdir())
            if path.is_file() and path.name != METADATA_FILE
        }
        content_digest = compute_digest(record, self.array_digests, file_digests)
        if replaces and content_digest == compute_digest(
            replaces.record, replaces.array_digests, replaces.file_digests
        ):
            content_digest = replaces.content_digest
        Entry(
            directory=self.directory,
            inode=0,
            format=STORE_FORMAT,
            kind=self.kind,
            name=self.name,
            key=key,
            content_digest=content_digest,
            record=record,
            provenance=replace(provenance, epitool_version=__version__),
            dependencies=dict(dependencies or {}),
            array_digests=self.array_digests,
            file_digests=file_digests,
        ).write_metadata(self.directory)
        return Entry.read(self.directory)
