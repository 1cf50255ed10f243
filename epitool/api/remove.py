"""remove: delete an entry, or the cache, from the store."""

from epitool.errors import require, require_choice
from epitool.formats.rows import RemoveRow, RowList
from epitool.runtime.progress import log_info
from epitool.settings import ENTRY_GROUPS
from epitool.store.records import ENTRY_KINDS
from epitool.store.removal import clear_cache, remove_entry
from epitool.store.store import Store, StorePath


def remove(
    name: str | None = None,
    *,
    store: StorePath = None,
    kind: str | None = None,
    cache: bool = False,
) -> RowList[RemoveRow]:
    """Remove an entry, unless a running job uses it. Its dependents become stale.

    Parameters
    ----------
    name : str, optional
        The entry's name or, for a corrupt entry, the name of its directory.
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    kind : {"cell", "split", "features", "shards", "run"}, optional
        The entry's kind, if `name` is ambiguous.
    cache : bool
        Instead of a named entry, remove checkpoints, cached results and unused fitted models.

    Returns
    -------
    list of dict
        One row, with the kind and name of what was removed.
    """
    opened = Store(store)
    require(
        (name is None) == cache,
        "Pass either a name to remove, or `cache=True`.",
        code="conflicting_options",
    )
    require(
        not (cache and kind), "`kind` does not apply to `cache=True`.", code="conflicting_options"
    )
    if name is None:
        clear_cache(opened)
        return RowList([RemoveRow(kind="cache", name=None)])
    if kind:
        require_choice("kind", kind, ENTRY_GROUPS)
    entry_kinds = [ENTRY_KINDS[ENTRY_GROUPS[kind]]] if kind else list(ENTRY_KINDS.values())
    matches = [
        (entry_kind, directory)
        for entry_kind in entry_kinds
        for directory in opened.list_directories(entry_kind)
        if directory == opened.get_directory(entry_kind, name) or directory.name == name
    ]
    require(
        matches,
        f"{opened.path} has no entry named {name!r}. `info()` lists its entries.",
        code="entry_not_found",
    )
    kind_names = " and a ".join(entry_kind.display_name for entry_kind, _ in matches)
    require(
        len(matches) == 1,
        f"{name!r} is the name of a {kind_names}. Select one with `kind`.",
        code="ambiguous_name",
    )
    [(entry_kind, directory)] = matches
    remove_entry(opened, entry_kind, directory)
    dependents = [
        entry.name
        for group in ENTRY_GROUPS.values()
        for entry in opened.scan_entries(ENTRY_KINDS[group])[0]
        if entry_kind.get_reference(name) in entry.dependencies
    ]
    if dependents:
        log_info(f"Now stale: {', '.join(dependents)}.", code="stale_entry")
    return RowList([RemoveRow(kind=entry_kind.display_name, name=name)])
