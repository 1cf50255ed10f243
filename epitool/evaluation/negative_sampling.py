"""Labelling candidate pairs from chromatin loops, and sampling negatives.

No sampler drops a negative because its elements also occur in positives. TargetFinder's sampling
does, which makes its labels predictable from the elements alone. Each sampler returns row indices.
"""

import numpy as np

from epitool.genome import IndexArray, IntArray
from epitool.genome.intervals import Intervals, find_overlaps

_DISTANCE_BIN_COUNT = 20
# A ratio is feasible if the maximum flow supplies this fraction of the negatives that it requests.
_MIN_FILL_FRACTION = 0.9


def find_pairs_in_loops(
    enhancers: Intervals, promoters: Intervals, loops: tuple[Intervals, Intervals]
) -> IntArray:
    """Find the pairs whose elements overlap the two anchors of one loop.

    Returns sorted keys: enhancer index * len(promoters) + promoter index.
    """
    from scipy.sparse import coo_array

    def build_overlap_matrix(elements: Intervals, anchors: Intervals) -> coo_array:
        rows, columns = find_overlaps(elements, anchors)
        shape = len(elements), len(anchors)
        return coo_array((np.ones(len(rows), bool), (rows, columns)), shape)

    enhancer_overlaps = build_overlap_matrix(enhancers, Intervals.concatenate(loops))
    promoter_overlaps = build_overlap_matrix(promoters, Intervals.concatenate(loops[::-1]))
    enhancer, promoter = (enhancer_overlaps @ promoter_overlaps.T).nonzero()
    return np.unique(enhancer.astype(np.int64) * len(promoters) + promoter)


def sample_uniformly(label: IntArray, ratio: int, rng: np.random.Generator) -> IndexArray:
    negatives = np.flatnonzero(label == 0)
    return rng.choice(negatives, min(len(negatives), ratio * int(label.sum())), replace=False)


def sample_by_distance(
    label: IntArray, distance: IntArray, ratio: int, rng: np.random.Generator
) -> IndexArray:
    """Sample up to `ratio` negatives per positive in each quantile of the positives' distances."""
    edges = np.quantile(distance[label == 1], np.linspace(0, 1, _DISTANCE_BIN_COUNT + 1))
    edges[-1] += 1
    bins = np.searchsorted(edges, distance, "right")
    bin_rows = [np.flatnonzero(bins == index) for index in np.unique(bins[label == 1])]
    return np.concatenate([rows[sample_uniformly(label[rows], ratio, rng)] for rows in bin_rows])


def sample_by_propensity(
    label: IntArray,
    enhancer: IndexArray,
    promoter: IndexArray,
    ratio: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Sample negatives in proportion to each element's positive count.

    Uses the highest feasible ratio up to `ratio`. At an infeasible one, the elements that lack
    negatives would be identifiable by their fraction of positives.
    """
    selected = _sample_by_max_flow(label, enhancer, promoter, 1, rng)
    low = 1
    high = ratio
    while low < high:
        trial_ratio = (low + high + 1) // 2
        rows = _sample_by_max_flow(label, enhancer, promoter, trial_ratio, rng)
        if len(rows) >= _MIN_FILL_FRACTION * trial_ratio * label.sum():
            selected = rows
            low = trial_ratio
        else:
            high = trial_ratio - 1
    return selected


def _sample_by_max_flow(
    label: IntArray,
    enhancer: IndexArray,
    promoter: IndexArray,
    ratio: int,
    rng: np.random.Generator,
) -> IndexArray:
    """Select the most negatives such that no element has more than `ratio` per positive."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    enhancer_count = int(enhancer.max()) + 1
    node_count = enhancer_count + int(promoter.max()) + 1
    # Node numbers are shuffled, because the flow would otherwise favour one end of a chromosome.
    node = rng.permutation(node_count)
    left = node[enhancer]
    right = node[promoter + enhancer_count]
    source = node_count
    sink = node_count + 1
    positive_nodes = np.concatenate([left[label == 1], right[label == 1]])
    quota = ratio * np.bincount(positive_nodes, minlength=node_count)
    rows = np.flatnonzero((label == 0) & (quota[left] > 0) & (quota[right] > 0))
    if not len(rows):
        return rows
    left_nodes = np.unique(left[rows])
    right_nodes = np.unique(right[rows])
    tails = np.concatenate([np.full(len(left_nodes), source), left[rows], right_nodes])
    heads = np.concatenate([left_nodes, right[rows], np.full(len(right_nodes), sink)])
    capacity = np.concatenate([quota[left_nodes], np.ones(len(rows), int), quota[right_nodes]])
    graph = csr_array(
        (capacity.astype(np.int32), (tails.astype(np.int32), heads.astype(np.int32))),
        (node_count + 2,) * 2,
    )
    flow = csr_array(maximum_flow(graph, source, sink).flow)
    return rows[flow[left[rows], right[rows]] > 0]
