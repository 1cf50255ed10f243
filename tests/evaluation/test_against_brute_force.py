"""Interval algorithms against quadratic reference implementations.

A row is (chromosome, enhancer, promoter), and each element is (start, length).
"""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from epitool.audit.footprints import REGION_KINDS, Footprints, InputRegions
from epitool.audit.overlap import DistinctPairs, count_matches, iter_matching_rows
from epitool.evaluation import negative_sampling, splits
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.genome.pairs import Pairs

WINDOW_LENGTHS = (20, 10)


def generate_rows(max_start):
    element = st.tuples(st.integers(0, max_start), st.integers(1, 12))
    row = st.tuples(st.sampled_from(["chr1", "chr2"]), element, element)
    return st.lists(row, min_size=1, max_size=15)


def to_intervals(rows):
    """Convert rows to (enhancers, promoters)."""
    chroms, *anchors = zip(*rows)
    return tuple(
        Intervals.from_columns(chroms, [start for start, _ in elements], list(map(sum, elements)))
        for elements in anchors
    )


def to_pairs(rows):
    label = np.arange(len(rows)) % 2
    return Pairs.from_intervals(*to_intervals(rows), label, lengths=WINDOW_LENGTHS)


def to_distinct_pairs(rows, coordinates):
    return DistinctPairs(*map(coordinates.get_spans, to_intervals(rows)))


def compute_overlap(a, b):
    return min(sum(a), sum(b)) - max(a[0], b[0])


def get_windows(row):
    return [
        ((2 * start + length) // 2 - window_length // 2, window_length)
        for (start, length), window_length in zip(row[1:], WINDOW_LENGTHS)
    ]


def get_span(row, flank):
    start = min(row[1][0], row[2][0]) - flank
    return start, max(sum(row[1]), sum(row[2])) + flank - start


def has_window_overlap(a, b):
    windows = itertools.product(get_windows(a), get_windows(b))
    return a[0] == b[0] and any(compute_overlap(x, y) > 0 for x, y in windows)


@given(generate_rows(12), generate_rows(12), st.sampled_from([0.2, 0.5, 1.0]))
def test_pair_matching_equals_brute_force(a, b, threshold):
    a = a + a[:2]
    expected = [
        (i, j)
        for (i, x), (j, y) in itertools.product(enumerate(a), enumerate(b))
        if x[0] == y[0]
        and all(compute_overlap(x[k], y[k]) / min(x[k][1], y[k][1]) >= threshold for k in (1, 2))
    ]
    coordinates = GlobalCoordinates()
    arguments = to_distinct_pairs(a, coordinates), to_distinct_pairs(b, coordinates), threshold
    assert count_matches(*arguments)[0] == len(expected)
    assert (
        sorted(match for i, j in iter_matching_rows(*arguments) for match in zip(i, j)) == expected
    )


def test_count_matches_does_not_enumerate_duplicates():
    pairs = to_distinct_pairs([("chr1", (0, 5), (50, 5))] * 100_000, GlobalCoordinates())
    assert count_matches(pairs, pairs, 1.0)[0] == 10**10


@given(generate_rows(400), generate_rows(400))
def test_assign_loci_equals_transitive_closure(a, b):
    adjacency = np.array([[has_window_overlap(x, y) for y in a + b] for x in a + b], float)
    expected = np.linalg.matrix_power(adjacency, len(adjacency)) > 0
    locus = np.concatenate(splits.assign_loci([to_pairs(a), to_pairs(b)]))
    assert np.array_equal(locus[:, None] == locus, expected)


@given(generate_rows(400), generate_rows(400))
def test_split_by_locus_extends_frozen_folds_without_leakage(a, b):
    [a_fold] = splits.split_by_locus([to_pairs(a)], 3)
    [b_fold] = splits.split_by_locus([to_pairs(b)], 3, [(to_pairs(a), a_fold)])
    assert (a_fold >= 0).all()
    for (x, x_fold), (y, y_fold) in itertools.combinations(zip(a + b, [*a_fold, *b_fold]), 2):
        assert x_fold == y_fold or splits.UNUSED in (x_fold, y_fold) or not has_window_overlap(x, y)


@given(generate_rows(300), generate_rows(300))
def test_find_overlaps_equals_brute_force(test_rows, training_rows):
    masks = [np.zeros(len(test_rows), bool), np.ones(len(training_rows), bool)]
    regions = InputRegions(REGION_KINDS, flank=700)
    footprints = Footprints([to_pairs(test_rows), to_pairs(training_rows)], regions)
    actual = footprints.find_overlaps(~masks[0], masks)
    for index, row in enumerate(test_rows):
        others = [other for other in training_rows if other[0] == row[0]]
        elements = [element for other in others for element in other[1:]]
        for kind, query in zip(("enhancer", "promoter"), row[1:]):
            expected = any(compute_overlap(query, element) > 0 for element in elements)
            assert actual[kind][index] == expected
        assert actual["window"][index] == any(has_window_overlap(row, other) for other in others)
        for kind, flank in (("span", 0), ("flank", 700)):
            query = get_span(row, flank)
            expected = any(compute_overlap(query, get_span(other, flank)) > 0 for other in others)
            assert actual[kind][index] == expected


@given(generate_rows(60), generate_rows(60))
def test_find_pairs_in_loops_equals_brute_force(rows, loops):
    expected = [
        i * len(rows) + j
        for (i, enhancer_row), (j, promoter_row) in itertools.product(enumerate(rows), repeat=2)
        if any(
            enhancer_row[0] == promoter_row[0] == chrom
            and compute_overlap(enhancer_row[1], x) > 0
            and compute_overlap(promoter_row[2], y) > 0
            for chrom, *anchors in loops
            for x, y in itertools.permutations(anchors)
        )
    ]
    actual = negative_sampling.find_pairs_in_loops(*to_intervals(rows), to_intervals(loops))
    assert actual.tolist() == expected


def simulate_candidates(rng):
    """Simulate distances and labels for 200 enhancers with each of 200 promoters."""
    distance = rng.integers(1, 1000, 40_000)
    return distance, (rng.random(len(distance)) < 0.03 * np.exp(-distance / 200)).astype(int)


def test_sample_by_distance_matches_distances_of_positives():
    rng = np.random.default_rng(0)
    distance, label = simulate_candidates(rng)
    rows = negative_sampling.sample_by_distance(label, distance, 5, rng)
    assert len(rows) == 5 * label.sum()
    assert np.median(distance[rows]) == pytest.approx(np.median(distance[label == 1]), rel=0.1)


def test_sample_by_propensity_gives_each_element_same_ratio():
    rng = np.random.default_rng(0)
    _, label = simulate_candidates(rng)
    enhancer, promoter = np.divmod(np.arange(len(label)), 200)
    rows = negative_sampling.sample_by_propensity(label, enhancer, promoter, 3, rng)
    assert not label[rows].any()
    for element in (enhancer, promoter):
        expected = 3 * np.bincount(element, label)
        assert np.array_equal(np.bincount(element[rows], minlength=200), expected)
