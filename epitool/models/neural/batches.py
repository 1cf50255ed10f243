"""Batch construction on the device, from distinct elements that stay in device memory.

An `augmentation` is a (batch, 2) tensor of shifts in bases and strands (1 or -1), or None.
"""

import numpy as np
import torch
from torch import Tensor

from epitool.genome import IndexArray, IntArray
from epitool.genome.pairs import FLANK_LENGTH, Elements


class DeviceElements:
    """One anchor of the training pairs. A shift wraps around if `rotate`, or reads the flanks."""

    def __init__(self, elements: Elements, device: str, rotate: bool) -> None:
        self.length = elements.length
        self.index = torch.as_tensor(elements.index.astype(np.int64), device=device)
        self.codes = torch.as_tensor(elements.required_sequence, device=device)
        self._flanks = None if rotate else torch.as_tensor(elements.flank, device=device)
        self._bounds = None
        if (intervals := elements.intervals) is not None:
            window_start = intervals.to_windows(self.length).start
            bounds = np.column_stack([intervals.start - window_start, intervals.end - window_start])
            self._bounds = torch.as_tensor(bounds.astype(np.float32), device=device)

    def get_windows(self, pair_indices: Tensor, augmentation: Tensor | None) -> Tensor:
        """Return the (batch, length) DNA codes."""
        element_indices = self.index[pair_indices]
        codes = self.codes[element_indices]
        if augmentation is None:
            return codes
        positions = torch.arange(self.length, device=codes.device) + augmentation[:, :1]
        if self._flanks is None:
            codes = codes.gather(1, positions % self.length)
        else:
            flanks = self._flanks[element_indices]
            extended = torch.cat([flanks[:, :FLANK_LENGTH], codes, flanks[:, FLANK_LENGTH:]], 1)
            codes = extended.gather(1, positions + FLANK_LENGTH)
        complement = (codes & 1) << 3 | (codes & 2) << 1 | (codes & 4) >> 1 | (codes & 8) >> 3
        return torch.where(augmentation[:, 1:] < 0, complement.flip(1), codes)

    def get_bounds(self, pair_indices: Tensor, augmentation: Tensor | None) -> Tensor | None:
        """Return (batch, 2) starts and ends as window fractions, or None without coordinates."""
        if self._bounds is None:
            return None
        bounds = self._bounds[self.index[pair_indices]]
        if augmentation is not None:
            bounds = bounds - augmentation[:, :1]
            bounds = torch.where(augmentation[:, 1:] < 0, self.length - bounds.flip(1), bounds)
        return (bounds / self.length).clamp(0, 1)


def make_epoch_order(labels: IntArray, balanced: bool, rng: np.random.Generator) -> IndexArray:
    """Return a permutation of the rows or, if `balanced`, as many rows with alternating classes."""
    if not balanced:
        return rng.permutation(len(labels))
    rows_by_class = [rng.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
    class_size = (len(labels) + 1) // 2
    alternating = np.column_stack([np.resize(rows, class_size) for rows in rows_by_class]).ravel()
    return alternating[: len(labels)]


def make_batch_slices(row_count: int, batch_size: int) -> list[slice]:
    """Split the rows into batches. A final single row is merged, because batch norm needs two."""
    starts = list(range(0, max(row_count - 1, 1), batch_size))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], row_count])]
