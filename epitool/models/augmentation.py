"""Class-balanced augmentation, stored as (pair, shift, strand) rows and applied per batch."""

from dataclasses import dataclass

import numpy as np

from epitool.genome import IndexArray, IntArray
from epitool.genome.pairs import FLANK_LENGTH

SHIFT_STEP = 20  # bases
SHARD_SIZE = 4096  # rows


@dataclass(frozen=True)
class ShardRows:
    """A positive `shift` moves both windows right. `strand` -1 then reverse-complements them."""

    pair: IndexArray
    shift: IntArray
    strand: IntArray


def _interleave_arrays(first: IntArray, second: IntArray) -> IntArray:
    return np.column_stack([first, second]).ravel()


def make_balanced_rows(
    rows: IndexArray,
    labels: IntArray,
    mode: str,
    reverse_complement: bool,
    window_length: int,
    rng: np.random.Generator,
) -> ShardRows:
    """Interleave each majority-class pair of `rows` with an augmented minority-class pair.

    Every shard is therefore balanced. `window_length` is that of the shorter window.
    """
    rows_by_class = [rng.permutation(rows[labels[rows] == label]) for label in (0, 1)]
    majority, minority = sorted(rows_by_class, key=len, reverse=True)
    max_shift = {"rotate": (window_length - 1) // 2, "shift": FLANK_LENGTH, "none": 0}[mode]
    max_steps = max_shift // SHIFT_STEP
    steps = sorted(range(-max_steps, max_steps + 1), key=lambda step: (abs(step), -step))
    shifts = np.array(steps) * SHIFT_STEP
    copy_index, minority_index = np.divmod(rng.permutation(len(majority)), len(minority))
    strand_count = 2 if reverse_complement else 1

    pair = _interleave_arrays(majority, minority[minority_index])
    minority_shifts = shifts[copy_index // strand_count % len(shifts)]
    shift = _interleave_arrays(np.zeros(len(majority), int), minority_shifts)
    # Both classes are reversed equally often, or the strand would leak the label.
    is_reversed = _interleave_arrays(
        rng.integers(strand_count, size=len(majority)), (copy_index + minority_index) % strand_count
    )
    return ShardRows(pair, shift.astype(np.int32), (1 - 2 * is_reversed).astype(np.int8))
