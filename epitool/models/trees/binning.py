"""A feature's histogram bins, by LightGBM's rules for `max_bin` 63."""

import math

import numpy as np

from epitool.genome import FloatArray, IntArray

MAX_BINS = 63  # including the bin of NaN
_MIN_BIN_ROWS = 3
_ZERO_BOUND = float(np.float32(1e-35))  # zero has a bin of its own


def _cut_rare_values(counts: IntArray) -> list[int]:
    """Give each value a bin, merged with the next until it has _MIN_BIN_ROWS rows."""
    cuts = []
    row_count = 0
    for index, count in enumerate(counts[:-1].tolist()):
        row_count += count
        if row_count >= _MIN_BIN_ROWS:
            cuts.append(index)
            row_count = 0
    return cuts


def _cut_at_quantiles(counts: IntArray, bin_count: int) -> list[int]:
    """Give each frequent value a bin, and divide the other rows evenly among the remaining bins."""
    cumulative = counts.cumsum()
    total = int(cumulative[-1])
    bin_count = max(1, min(bin_count, total // _MIN_BIN_ROWS))
    is_frequent = counts >= total / bin_count
    frequent = [*np.flatnonzero(is_frequent).tolist(), len(counts)]
    remaining_bins = bin_count - (len(frequent) - 1)
    remaining_rows = total - int(counts[is_frequent].sum())
    target = remaining_rows / remaining_bins if remaining_bins else total
    cuts: list[int] = []
    assigned = 0  # rows in the closed bins
    while len(cuts) < bin_count - 1:
        cut = int(cumulative.searchsorted(assigned + math.ceil(target)))
        next_frequent = frequent[0]
        if cut >= next_frequent:
            preceding = cumulative[next_frequent - 1] - assigned if next_frequent else 0
            cut = next_frequent - 1 if preceding >= max(1, target / 2) else next_frequent
        if cut >= len(counts) - 1:
            break
        cuts.append(cut)
        remaining_rows -= int(cumulative[cut]) - assigned
        assigned = int(cumulative[cut])
        if cut == next_frequent:
            remaining_rows += int(counts[frequent.pop(0)])
        else:
            remaining_bins -= 1
            target = remaining_rows / remaining_bins if remaining_bins else total
    return cuts


def _find_inner_bounds(sorted_values: FloatArray, bin_count: int) -> FloatArray:
    starts = np.append(0, np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1)
    counts = np.diff(starts, append=len(sorted_values))
    is_few = len(counts) <= bin_count
    cuts = np.array(
        _cut_rare_values(counts) if is_few else _cut_at_quantiles(counts, bin_count), int
    )
    below = sorted_values[starts[cuts]].astype(float)
    return np.nextafter((below + sorted_values[starts[cuts + 1]]) / 2, np.inf)


def find_bin_bounds(column: FloatArray) -> FloatArray:
    """Find the ascending, inclusive upper bounds of the bins of a column's numbers."""
    values = np.sort(column)
    bin_count = MAX_BINS - bool(np.isnan(values[-1]))
    negative = values[values < -_ZERO_BOUND]
    positive = values[values > _ZERO_BOUND]
    bounds: list[float] = []
    if len(negative):
        share = len(negative) / (len(negative) + len(positive))
        bounds += [
            *_find_inner_bounds(negative, max(1, int(share * (bin_count - 1)))),
            -_ZERO_BOUND,
        ]
    if len(positive) and (remaining := bin_count - 1 - len(bounds)) > 0:
        bounds += [_ZERO_BOUND, *_find_inner_bounds(positive, remaining)]
    return np.array([*bounds, np.inf])
