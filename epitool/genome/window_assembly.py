"""Assembly of sequence windows that have no coordinates into contigs, by their exact overlaps.

Two windows overlap if they agree at every base from the start of one to the end of either. A
repeat that both merely contain does not extend to the ends, so it joins nothing.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from epitool.genome import DnaArray, IndexArray, IntArray
from epitool.genome.dna import BASE_INDEX
from epitool.genome.intervals import Intervals
from epitool.runtime import parallel
from epitool.runtime.jit import kernel

MIN_OVERLAP = 200
_SEED_LENGTH = 31  # bases, so that a seed fits in an int64
_MIN_DISTINCT_TRIPLETS = 10  # a seed with fewer is a simple repeat
_FILTER_BITS = 24


@kernel
def _hash_seed(seed: int) -> int:
    return (seed * 0x2545F4914F6CDD1D >> 38) & ((1 << _FILTER_BITS) - 1)


@kernel
def _find_first_seeds(bases: DnaArray, bounds: IndexArray) -> tuple[IntArray, IndexArray]:
    """Return each window's first seed without N or simple repeats, and its last base's offset.

    The offset is -1 if the window has no such seed.
    """
    seeds = np.zeros(len(bounds) - 1, np.int64)
    seed_ends = np.full(len(seeds), -1)
    for window in range(len(seeds)):
        seed = 0
        bases_since_n = 0
        for position in range(bounds[window], bounds[window + 1]):
            base = BASE_INDEX[bases[position]]
            bases_since_n = 0 if base == 4 else bases_since_n + 1
            seed = (seed << 2 | base & 3) & ((1 << 2 * _SEED_LENGTH) - 1)
            if bases_since_n >= _SEED_LENGTH:
                triplet_mask = 0
                triplet_count = 0
                for shift in range(0, 2 * _SEED_LENGTH - 4, 2):
                    bit = 1 << (seed >> shift & 63)
                    triplet_count += triplet_mask & bit == 0
                    triplet_mask |= bit
                if triplet_count >= _MIN_DISTINCT_TRIPLETS:
                    seeds[window] = seed
                    seed_ends[window] = position - bounds[window]
                    break
    return seeds, seed_ends


@kernel
def _find_overlaps(
    bases: DnaArray,
    bounds: IndexArray,
    queries: IndexArray,
    sorted_seeds: IntArray,
    seed_windows: IndexArray,
    seed_ends: IndexArray,
    seed_filter: IntArray,
) -> IntArray:
    """Return rows of (query, target, start of target within query, overlap length)."""
    overlaps = [(0, 0, 0, 0)]  # gives Numba the element type
    for query in queries:
        query_bases = bases[bounds[query] : bounds[query + 1]]
        seed = 0
        for position in range(len(query_bases)):
            base = BASE_INDEX[query_bases[position]]
            seed = (seed << 2 | base & 3) & ((1 << 2 * _SEED_LENGTH) - 1)
            if not seed_filter[_hash_seed(seed) >> 3] >> (_hash_seed(seed) & 7) & 1:
                continue
            for hit in range(np.searchsorted(sorted_seeds, seed), len(sorted_seeds)):
                if sorted_seeds[hit] != seed:
                    break
                target = seed_windows[hit]
                target_bases = bases[bounds[target] : bounds[target + 1]]
                shift = position - seed_ends[target]
                start = max(shift, 0)
                end = min(len(query_bases), shift + len(target_bases))
                min_overlap = min(MIN_OVERLAP, len(query_bases), len(target_bases))
                if target == query or end - start < min_overlap:
                    continue
                for index in range(start, end):
                    if query_bases[index] != target_bases[index - shift]:
                        break
                else:
                    overlaps.append((query, target, shift, end - start))
    return np.array(overlaps)[1:]


@kernel
def _merge_overlaps(overlaps: IntArray, window_count: int) -> tuple[IndexArray, IntArray]:
    """Return each window's root and its offset from that root, by weighted union-find."""
    parent = np.arange(window_count)
    offset = np.zeros(window_count, np.int64)
    size = np.ones(window_count, np.int64)
    for row in range(len(overlaps)):
        query = overlaps[row, 0]
        target = overlaps[row, 1]
        shift = overlaps[row, 2]
        while parent[query] != query:
            shift += offset[query]
            query = parent[query]
        while parent[target] != target:
            shift -= offset[target]
            target = parent[target]
        if query != target:
            if size[query] < size[target]:
                query, target = target, query
                shift = -shift
            parent[target] = query
            offset[target] = shift
            size[query] += size[target]
    for window in range(window_count):
        while parent[parent[window]] != parent[window]:
            offset[window] += offset[parent[window]]
            parent[window] = parent[parent[window]]
    return parent, offset


def assemble_windows(
    windows: Sequence[DnaArray], identities: Sequence[IntArray]
) -> list[Intervals]:
    """Give each (n, length) array coordinates on synthetic contigs that preserve its overlaps.

    `identities` are hashes that are equal for identical windows, which are assembled once.
    """
    _, first_rows, hash_indices = np.unique(
        np.concatenate(identities), return_index=True, return_inverse=True
    )
    row_bounds = np.cumsum([0] + [len(array) for array in windows])
    unique_rows = np.sort(first_rows)
    inverse = np.asarray(np.searchsorted(unique_rows, first_rows))[hash_indices]
    lengths = np.repeat([array.shape[1] for array in windows], np.diff(row_bounds))[unique_rows]
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    bases = np.concatenate(
        [
            array[unique_rows[(unique_rows >= start) & (unique_rows < stop)] - start].ravel()
            for array, (start, stop) in zip(windows, pairwise(row_bounds))
        ]
    )

    seeds, seed_ends = _find_first_seeds(bases, bounds)
    seed_windows = np.flatnonzero(seed_ends >= 0)
    seed_windows = seed_windows[np.argsort(seeds[seed_windows], kind="stable")]
    has_seed = np.zeros(1 << _FILTER_BITS, bool)
    has_seed[_hash_seed.py_func(seeds[seed_windows])] = True
    index = seeds[seed_windows], seed_windows, seed_ends, np.packbits(has_seed, bitorder="little")
    overlaps = np.concatenate(
        parallel.map_parallel(
            lambda rows: _find_overlaps(bases, bounds, np.arange(rows.start, rows.stop), *index),
            parallel.split_range(len(unique_rows), 4096),
        )
    )
    longest_first = np.argsort(-overlaps[:, 3], kind="stable")
    root, offset = _merge_overlaps(overlaps[longest_first], len(unique_rows))
    roots, contig = np.unique(root, return_inverse=True)
    starts = offset - offset.min()
    contigs = tuple(f"group{number}" for number in range(len(roots)))
    intervals = Intervals(contigs, contig, starts, starts + lengths)
    return [intervals[inverse[start:stop]] for start, stop in pairwise(row_bounds)]
