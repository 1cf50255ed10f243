"""Numba compilation with one set of flags.

Kernels release the GIL and run on plain threads. Numba's parallel mode would load a second OpenMP
runtime into a process that already has PyTorch's or LightGBM's.
"""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on the first call, and cache the machine code if a cache directory is writable."""
    # Numba invalidates a cache file only when the kernel's own source file changes, but the machine
    # code also contains imported helpers and constants. It names the file after __qualname__.
    function.__qualname__ += f"_{_hash_dependencies(function.__module__)}"
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True, **options)(function)
    except RuntimeError:  # no writable cache directory, as in a read-only container
        return numba.njit(nogil=True, error_model="numpy", **options)(function)


def borrowing_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel that allocates no array, without the atomic reference counts per call."""
    return kernel(function, _nrt=False)


@cache
def _hash_dependencies(module: str) -> str:
    """Hash the source of every epitool module that `module` imports, transitively."""
    visited: set[str] = set()
    pending = set(_find_imports(module))
    while pending:
        visited |= pending
        pending = {name for importer in pending for name in _find_imports(importer)} - visited
    return hashlib.sha256(b"".join(_read_source(name) for name in sorted(visited))).hexdigest()[:12]


@cache
def _find_imports(module: str) -> frozenset[str]:
    """Find the epitool modules imported at the top level of `module`: all that a kernel can use."""
    names: set[str] = set()
    for statement in ast.parse(_read_source(module)).body:
        if isinstance(statement, ast.Import):
            names.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            names.add(statement.module)
            names.update(f"{statement.module}.{alias.name}" for alias in statement.names)
    return frozenset(name for name in names if name.startswith("epitool.") and name in sys.modules)


@cache
def _read_source(module: str) -> bytes:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path).read_bytes() if path else b""


@kernel
def allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Allocate uint32 zeros of shape (row_count, column_count), aligned to a cache line."""
    buffer = np.zeros(row_count * column_count + 16, np.uint32)
    offset = -np.intp(buffer.ctypes.data // 4) % 16
    return buffer[offset : offset + row_count * column_count].reshape(row_count, column_count)
