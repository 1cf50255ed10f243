"""Validation of entry names, and their mapping to directory names."""

import re
from typing import Any

from epitool.errors import UserError, require
from epitool.runtime.digests import compute_digest
from epitool.settings import MAX_NAME_LENGTH
from epitool.store.entry import Entry


def check_name(kind_name: str, name: str) -> str:
    require(
        0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip(),
        f"Invalid {kind_name} name {name[:MAX_NAME_LENGTH]!r}. Use 1 to {MAX_NAME_LENGTH} "
        "printable characters, without leading or trailing spaces.",
        code="invalid_name",
    )
    return name


def build_name_conflict_error(entry: Entry[Any]) -> UserError:
    return UserError(
        f"The store already has a different {entry.kind.display_name} named {entry.name!r}. "
        "Choose another name, or overwrite it with `replace=True`.",
        code="name_conflict",
    )


def to_slug(name: str) -> str:
    """Convert to a safe directory name that is unique on case-insensitive file systems too."""
    prefix = re.sub(r"[^A-Za-z0-9-]+", "_", name).strip("_-")[:60] or "x"
    return f"{prefix}-{compute_digest(name)[:12]}"


def is_slug(text: str) -> bool:
    return bool(re.search(r"-[0-9a-f]{12}$", text))
