"""Aligned and pooled buffers that PyTorch and Numba share."""

import math
import weakref
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from epitool.genome import Array

_CACHE_LINE_BYTES = 64


def _allocate_bytes(size: int) -> Array:
    """Allocate aligned bytes with NumPy, which requests huge pages, unlike PyTorch."""
    buffer = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + size]


def allocate_tensor(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | None = None
) -> torch.Tensor:
    """Allocate an uninitialized tensor that is aligned to a cache line."""
    if device and device.type != "cpu":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    buffer = _allocate_bytes(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(buffer).view(dtype).view(*shape)


@lru_cache(maxsize=16)
def _get_free_list(size: int) -> list[Array]:
    return []


def allocate_pooled_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Allocate a CPU tensor from a pool, which avoids page faults in every training step."""
    size = math.prod(shape) * dtype.itemsize
    free_list = _get_free_list(size)
    try:
        buffer = free_list.pop()
    except IndexError:
        buffer = _allocate_bytes(size)
    # The tensor and all its views reference `view`, so it is finalized after the last of them.
    view = buffer[:]
    weakref.finalize(view, free_list.append, buffer)
    return torch.from_numpy(view).view(dtype).view(*shape)


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return a view of the tensor's memory, with bfloat16 reinterpreted as uint16."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
