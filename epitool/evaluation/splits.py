"""Assigning pairs to loci and to cross-validation folds.

A locus is a connected component of pairs whose sequence windows overlap. Each split method can
also extend a frozen assignment to new cell lines. `cells` holds the pairs of each cell line.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.assemblies import get_contig_sort_key, normalize_contig_name
from epitool.genome.intervals import GlobalCoordinates, Intervals, cluster_overlaps, factorize_keys
from epitool.genome.pairs import Pairs
from epitool.runtime import parallel
from epitool.settings import DEFAULT_FOLDS

# The fold of a pair that is neither trained on nor tested.
UNUSED = -1
# The fold of a pair that is always trained on and never tested.
TRAINING = -2
_UNASSIGNED = -3

# A cell line's distinct enhancer windows and promoter windows.
type Windows = tuple[Intervals, Intervals]


def locate_windows_by_coordinates(cells: Sequence[Pairs]) -> list[Windows]:
    return [
        (
            cell.enhancer.required_intervals.to_windows(cell.enhancer.length),
            cell.promoter.required_intervals.to_windows(cell.promoter.length),
        )
        for cell in cells
    ]


def locate_windows_by_sequence(cells: Sequence[Pairs]) -> list[Windows]:
    from epitool.genome.window_assembly import assemble_windows

    anchors = [anchor for cell in cells for anchor in cell.anchors]
    windows = assemble_windows(
        [anchor.required_sequence for anchor in anchors], [anchor.identity for anchor in anchors]
    )
    return list(zip(windows[::2], windows[1::2]))


def label_components(sources: IndexArray, targets: IndexArray, node_count: int) -> IntArray:
    """Label each node with its connected component, for undirected edges (sources, targets)."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def cluster_windows(cells: Sequence[Pairs]) -> list[IntArray]:
    """Label each window with its cluster of overlapping windows: (pairs, 2) per cell line.

    Cell lines with coordinates are compared by coordinates. If any cell line has none, those with
    sequence are also compared by sequence.
    """
    sizes = [len(anchor.identity) for cell in cells for anchor in cell.anchors]
    nodes = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    cell_nodes = list(zip(nodes[::2], nodes[1::2]))
    with_coordinates = [index for index, cell in enumerate(cells) if cell.has_coordinates]
    comparisons = [(locate_windows_by_coordinates, with_coordinates)]
    if len(with_coordinates) < len(cells):
        with_sequence = [i for i, cell in enumerate(cells) if cell.enhancer.sequence is not None]
        comparisons.append((locate_windows_by_sequence, with_sequence))
    sources = []
    targets = []
    for locate_windows, cell_indices in comparisons:
        if not cell_indices:
            continue
        cell_windows = locate_windows([cells[index] for index in cell_indices])
        windows = Intervals.concatenate([anchor for cell in cell_windows for anchor in cell])
        cluster = cluster_overlaps(*GlobalCoordinates().get_spans(windows))
        node_ids = np.concatenate([ids for index in cell_indices for ids in cell_nodes[index]])
        sources.append(node_ids)
        targets.append(node_ids[np.unique(cluster, return_index=True)[1]][cluster])
    component = label_components(np.concatenate(sources), np.concatenate(targets), sum(sizes))
    return [
        np.column_stack([component[ids][anchor.index] for ids, anchor in zip(nodes, cell.anchors)])
        for nodes, cell in zip(cell_nodes, cells)
    ]


def _split_per_cell(values: IntArray, cells: Sequence[Pairs]) -> list[IntArray]:
    return np.split(values, np.cumsum([len(cell) for cell in cells])[:-1])


def _label_edge_components(edges: IntArray, node_count: int) -> IntArray:
    """Label each row of `edges`, (edges, 2), with its connected component, numbered from 0."""
    component = label_components(edges[:, 0], edges[:, 1], node_count)
    return np.unique(component[edges[:, 0]], return_inverse=True)[1]


def assign_loci(cells: Sequence[Pairs]) -> list[IntArray]:
    """Return each pair's locus, numbered from 0 across all the cell lines."""
    edges = np.concatenate(cluster_windows(cells))
    return _split_per_cell(_label_edge_components(edges, edges.max() + 1), cells)


def get_training_mask(fold: IntArray, held_out: int | None) -> BoolArray:
    """Mask the pairs that a fit may use if it holds out fold `held_out` (None for no fold)."""
    is_used = fold != UNUSED
    return is_used if held_out is None else is_used & (fold != held_out)


def score_out_of_fold(
    fold: IntArray,
    held_out: BoolArray,
    score_fold: Callable[[BoolArray, BoolArray], FloatArray | float],
) -> FloatArray:
    """Score each held-out pair from the other folds. Other pairs get NaN.

    `score_fold(training_mask, test_mask)` returns the scores of the test pairs.
    """
    scores = np.full(len(fold), np.nan)

    def fill_fold(fold_number: int) -> None:
        test_mask = held_out & (fold == fold_number)
        scores[test_mask] = score_fold(get_training_mask(fold, fold_number), test_mask)

    parallel.map_parallel(fill_fold, np.unique(fold[held_out]))
    return scores


def _get_labels_or_zeros(pairs: Pairs) -> IntArray:
    return np.zeros(len(pairs), np.int8) if pairs.label is None else pairs.label


def balance_groups(positives: FloatArray | IntArray, sizes: IntArray, fold_count: int) -> IntArray:
    """Assign each group, largest first, to the fold with the fewest positives, then pairs.

    A group without positives goes to the fold with the fewest pairs.
    """
    loads = [[0, 0] for _ in range(fold_count)]
    assignment = np.empty(len(sizes), np.int16)
    for group in np.lexsort((-sizes, -positives)):
        first_key = 0 if positives[group] else 1
        smallest = min(range(fold_count), key=lambda fold: loads[fold][first_key:])
        assignment[group] = smallest
        loads[smallest][0] += positives[group]
        loads[smallest][1] += sizes[group]
    return assignment


def assign_chromosome_folds(
    cells: Sequence[Pairs], fold_count: int | None, frozen: Mapping[str, int]
) -> dict[str, int]:
    """Assign chromosomes not in `frozen` to balanced folds, or to one each for no `fold_count`."""
    chromosomes = set().union(*(cell.get_chromosomes() for cell in cells))
    names = sorted(chromosomes - set(frozen), key=get_contig_sort_key)
    if fold_count is None:
        return {name: fold for fold, name in enumerate(names, max(frozen.values(), default=-1) + 1)}
    indices = {name: index for index, name in enumerate(names)}
    group = np.concatenate([_map_contigs(cell.enhancer.pair_intervals, indices) for cell in cells])
    label = np.concatenate([_get_labels_or_zeros(cell) for cell in cells])
    is_new = group >= 0
    sizes = np.bincount(group[is_new], minlength=len(names))
    positives = np.bincount(group[is_new], label[is_new], len(names))
    return dict(zip(names, balance_groups(positives, sizes, fold_count).tolist()))


def _map_contigs(intervals: Intervals, values: Mapping[str, int]) -> IntArray:
    """Look up each interval's chromosome in `values`, with UNUSED as the default."""
    contig_values = [values.get(normalize_contig_name(name), UNUSED) for name in intervals.contigs]
    return np.array(contig_values)[intervals.contig]


def split_by_chromosome(pairs: Pairs, chromosome_folds: Mapping[str, int]) -> IntArray:
    """Return each pair's fold, which is UNUSED if its elements' chromosomes are in two folds."""
    enhancer_fold = _map_contigs(pairs.enhancer.pair_intervals, chromosome_folds)
    promoter_fold = _map_contigs(pairs.promoter.pair_intervals, chromosome_folds)
    return np.where(enhancer_fold == promoter_fold, enhancer_fold, UNUSED).astype(np.int16)


def infer_chromosome_folds(cells: Sequence[Pairs], folds: Sequence[IntArray]) -> dict[str, int]:
    """Return each chromosome's fold, or {} if any chromosome is in several folds."""
    assignments: set[tuple[str, int]] = set()
    for cell, fold in zip(cells, folds):
        if not cell.has_coordinates:
            return {}
        is_used = fold != UNUSED
        enhancers = cell.enhancer.pair_intervals[is_used]
        contig_folds = np.unique(np.column_stack([enhancers.contig, fold[is_used]]), axis=0)
        for contig, fold_number in contig_folds.tolist():
            assignments.add((normalize_contig_name(enhancers.contigs[contig]), fold_number))
    chromosome_folds = dict(sorted(assignments))
    return chromosome_folds if len(chromosome_folds) == len(assignments) else {}


def find_existing_folds(hashes: IntArray, frozen: Sequence[tuple[IntArray, IntArray]]) -> IntArray:
    """Look up each pair's fold in the (hashes, folds) arrays of `frozen`. Default: UNUSED."""
    fold = np.full(len(hashes), UNUSED, np.int16)
    for frozen_hashes, frozen_fold in frozen:
        order = np.argsort(frozen_hashes)
        index = order[np.minimum(np.searchsorted(frozen_hashes[order], hashes), len(order) - 1)]
        is_match = (fold == UNUSED) & (frozen_hashes[index] == hashes)
        fold = np.where(is_match, frozen_fold[index], fold)
    return fold


def split_randomly(
    pairs: Pairs, fold_count: int, seed: int, frozen: Sequence[tuple[IntArray, IntArray]]
) -> IntArray:
    """Assign random folds, stratified by label. Duplicates, here or in `frozen`, share a fold."""
    hashes = pairs.compute_hashes()
    first_rows, inverse = factorize_keys(hashes)
    fold = find_existing_folds(hashes[first_rows], frozen)
    rng = np.random.default_rng([seed, hashes[0]])
    new_rows = rng.permutation(np.flatnonzero(fold == UNUSED))
    label = _get_labels_or_zeros(pairs)[first_rows]
    new_rows = new_rows[np.argsort(-label[new_rows], kind="stable")]
    fold[new_rows] = np.arange(len(new_rows)) % fold_count
    return fold[inverse]


def split_by_locus(
    cells: Sequence[Pairs], fold_count: int, frozen: Sequence[tuple[Pairs, IntArray]] = ()
) -> list[IntArray]:
    """Assign whole loci to folds, balanced by positives.

    A pair whose windows overlap those of one fold in `frozen` joins that fold. It is UNUSED if they
    overlap two.
    """
    clusters = cluster_windows([*cells, *(cell for cell, _ in frozen)])
    cluster_count = max(cluster.max() for cluster in clusters) + 1
    cluster_fold = np.full(cluster_count, _UNASSIGNED, np.int16)
    for cluster, (_, fold) in zip(clusters[len(cells) :], frozen):
        for fold_number in np.unique(fold[fold != UNUSED]):
            members = np.unique(cluster[fold == fold_number])
            is_consistent = np.isin(cluster_fold[members], (_UNASSIGNED, fold_number))
            cluster_fold[members] = np.where(is_consistent, fold_number, UNUSED)
    edges = np.concatenate(clusters[: len(cells)])
    source, target = np.concatenate([edges, edges[:, ::-1]]).T
    while (frontier := (cluster_fold[source] >= 0) & (cluster_fold[target] == _UNASSIGNED)).any():
        cluster_fold[target[frontier]] = cluster_fold[source[frontier]]

    enhancer_fold, promoter_fold = cluster_fold[edges].T
    fold = np.where(enhancer_fold == promoter_fold, enhancer_fold, UNUSED).astype(np.int16)
    is_unassigned = fold == _UNASSIGNED
    locus = _label_edge_components(edges[is_unassigned], cluster_count)
    label = np.concatenate([_get_labels_or_zeros(cell) for cell in cells])[is_unassigned]
    locus_fold = balance_groups(np.bincount(locus, label), np.bincount(locus), fold_count)
    fold[is_unassigned] = locus_fold[locus]
    return _split_per_cell(fold, cells)


def assign_strictest_folds(pairs: Pairs) -> IntArray:
    """Assign folds by chromosome if there are several, or else by locus."""
    enhancers = pairs.enhancer.pair_intervals
    if len(enhancers.get_chromosomes()) < 2:
        return split_by_locus([pairs], DEFAULT_FOLDS["locus"])[0]
    chromosome_folds = assign_chromosome_folds([pairs], DEFAULT_FOLDS["chromosome"], {})
    return _map_contigs(enhancers, chromosome_folds)


def assign_inner_folds(pairs: Pairs, fold: IntArray, fold_count: int) -> IntArray:
    """Divide training pairs for model selection, keeping outer folds (or else loci) intact."""
    group: IntArray = np.unique(fold, return_inverse=True)[1]
    if group.max() == 0:
        [group] = assign_loci([pairs])
    return balance_groups(np.bincount(group, pairs.labels), np.bincount(group), fold_count)[group]
