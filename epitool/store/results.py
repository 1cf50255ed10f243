"""A cache of recomputable results. A read-only store recomputes whatever it lacks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from epitool.genome import Array
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info
from epitool.store.entry import Entry, get_dependency_digests
from epitool.store.records import RESULTS, ResultRecord
from epitool.store.store import Store


def _compute_key(request: Any, sources: Sequence[Entry[Any]]) -> str:
    return compute_digest(request, [source.reference + source.content_digest for source in sources])


def get_cached_value[T](
    store: Store,
    request: Any,
    sources: Sequence[Entry[Any]],
    value_type: type[T],
    compute: Callable[[], T],
    hit_message: str = "",
) -> T:
    """Get a small result, cached as JSON. `request` holds its name, version and settings."""
    key = _compute_key(request, sources)
    if entry := store.find_cached(RESULTS, key, key):
        if hit_message:
            log_info(hit_message, code="cache_hit")
        return msgspec.convert(entry.record.value, value_type)
    value = compute()
    if store.is_writable:
        with store.stage_entry(RESULTS, key) as staged:
            dependencies = get_dependency_digests(sources)
            store.publish(staged.finalize(key, ResultRecord(value), dependencies))
    return value


def get_cached_arrays(
    store: Store,
    request: Any,
    sources: Sequence[Entry[Any]],
    compute: Callable[[], dict[str, Array]],
) -> dict[str, Array]:
    """Get named arrays, cached as Zarr. `request` holds their name, version and settings."""
    key = _compute_key(request, sources)
    if entry := store.find_cached(RESULTS, key, key):
        return {name: entry.read_array(name) for name in entry.array_digests}
    arrays = compute()
    if store.is_writable:
        with store.stage_entry(RESULTS, key) as staged:
            for name, values in arrays.items():
                staged.write_array(name, values)
            store.publish(staged.finalize(key, ResultRecord(), get_dependency_digests(sources)))
    return arrays


class FileResultCache:
    """A sample's ArrayCache: arrays computed from input files, keyed by the files' content."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __call__(
        self, request: str, files: Sequence[Path], compute: Callable[[], dict[str, Array]]
    ) -> dict[str, Array]:
        digests = [self._store.input_digests.get_digest(path) for path in files]
        return get_cached_arrays(self._store, [request, digests], [], compute)
