"""The store's root directory: its validation, format version and write permission."""

import json
import os
import shutil
import uuid
from pathlib import Path

from epitool.errors import UserError, require
from epitool.store.entry import METADATA_FILE, STORE_FORMAT, write_group

_TEMPORARY_PREFIX = ".new-"


def is_zarr_group(directory: Path) -> bool:
    return (directory / METADATA_FILE).is_file()


def read_store_format(root: Path) -> int:
    """Read the format version. Raise UserError unless this release supports it."""
    try:
        metadata = json.loads((root / METADATA_FILE).read_bytes())
        version = metadata.get("attributes", {}).get("epitool_format")
    except (ValueError, AttributeError) as error:
        raise UserError(
            f"{root / METADATA_FILE} is corrupt: {error}. Restore it from a backup.",
            code="corrupt_entry",
        ) from None
    require(
        version is not None,
        f"{root} is a Zarr group, but not an epitool store. Set `store` to another path.",
        code="not_a_store",
    )
    require(
        version in range(1, STORE_FORMAT + 1),
        f"{root} has store format {version}, but this release supports formats 1 to "
        f"{STORE_FORMAT}. Upgrade epitool.",
        code="unsupported_version",
    )
    return int(version)


def check_root(root: Path, may_create: bool) -> None:
    """Require a store or, if `may_create`, a new or empty directory."""
    # List before checking the metadata, which a concurrent creator writes before any other file.
    names = os.listdir(root) if root.is_dir() else []
    if is_zarr_group(root):
        read_store_format(root)
        return
    require(
        all(name.startswith(_TEMPORARY_PREFIX) for name in names) and not root.is_file(),
        f"{root} is not an epitool store. Set `store` to a store, or to a new or empty directory.",
        code="not_a_store",
    )
    require(
        may_create,
        f"There is no store at {root}. Check `store`, or create one with `convert()`.",
        code="store_not_found",
    )


def is_writable(root: Path) -> bool:
    if not root.exists():
        return True
    # access() is always true for the superuser, so check the mode too.
    return os.access(root, os.W_OK) and bool(root.stat().st_mode & 0o222)


def _write_group_atomically(
    directory: Path, attributes: dict[str, int], work_directory: Path
) -> None:
    temporary_directory = work_directory / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    temporary_directory.mkdir(parents=True)
    try:
        write_group(temporary_directory, attributes)
        directory.mkdir(exist_ok=True)
        (temporary_directory / METADATA_FILE).replace(directory / METADATA_FILE)
    finally:
        shutil.rmtree(temporary_directory)


def write_root_metadata(root: Path) -> None:
    """Mark the store as having the current format."""
    _write_group_atomically(root, {"epitool_format": STORE_FORMAT}, root)


def create_group(directory: Path, work_directory: Path) -> None:
    _write_group_atomically(directory, {}, work_directory)
