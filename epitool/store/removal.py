"""Removal of entries, except those that a run references or a running job leases."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from epitool.errors import require
from epitool.store.records import EXTENSIONS, FITS, RESULTS, RUNS, EntryKind
from epitool.store.store import Store


def remove_unused_fits(store: Store, keys: Iterable[str]) -> None:
    """Remove the fits among `keys` that no run references and no running job leases."""
    with store.leases.lock_foreign_leases() as leased:
        runs, corrupt = store.scan_entries(RUNS)
        if corrupt:
            return  # the fits that a corrupt run references are unknown
        referenced_keys = {key for run in runs for key in run.record.all_fit_keys}
        for key in set(keys) - referenced_keys:
            if FITS.get_reference(key) not in leased:
                store.remove(store.get_directory(FITS, key))


def clear_cache(store: Store) -> None:
    """Remove unused fits, cached results and orphaned checkpoints."""
    store.require_writable()
    fits, _ = store.scan_entries(FITS)
    remove_unused_fits(store, [fit.name for fit in fits])
    with store.leases.lock_foreign_leases() as leased:
        results, corrupt = store.scan_entries(RESULTS)
        unleased = [result.directory for result in results if result.reference not in leased]
        for directory in [*corrupt, *unleased]:
            store.remove(directory)
        for directory in store.get_checkpoint_directory().glob("*"):
            if FITS.get_reference(directory.name) not in leased:
                shutil.rmtree(directory, ignore_errors=True)


def remove_entry(store: Store, kind: EntryKind[Any], directory: Path) -> None:
    """Remove an entry, with the fits, split extensions and cached results that only it uses."""
    store.require_writable()
    entries, _ = store.scan_entries(kind)
    # None if the entry is corrupt.
    entry = next((e for e in entries if store.get_directory(kind, e.name) == directory), None)
    with store.leases.lock_foreign_leases() as leased:
        if entry:
            require(
                entry.reference not in leased,
                f"The {kind.display_name} {entry.name!r} is in use by a running job. "
                "Remove it after the job exits.",
                code="entry_in_use",
            )
        store.remove(directory)
        for derived in (*store.scan_entries(EXTENSIONS)[0], *store.scan_entries(RESULTS)[0]):
            if entry and entry.reference in derived.dependencies:
                store.remove(derived.directory)
    if entry and kind == RUNS:
        remove_unused_fits(store, entry.record.all_fit_keys)
