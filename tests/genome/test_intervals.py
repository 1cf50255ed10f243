import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from epitool.genome.intervals import (
    Intervals,
    cluster_overlaps,
    factorize_keys,
    has_overlap,
    iter_overlaps,
    iter_range_indices,
)

spans = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 15)), min_size=1, max_size=20).map(
    lambda rows: (
        np.array([start for start, _ in rows]),
        np.array([start + length for start, length in rows]),
    )
)


def build_overlap_matrix(left, right):
    return (left[0][:, None] < right[1]) & (right[0] < left[1][:, None])


@given(spans, spans)
def test_overlap_queries_match_brute_force(left, right):
    actual = sorted(pair for i, j in iter_overlaps(left, right) for pair in zip(i, j))
    assert actual == sorted(zip(*np.nonzero(build_overlap_matrix(left, right))))
    assert np.array_equal(has_overlap(left, right), build_overlap_matrix(left, right).any(1))


@given(spans)
def test_cluster_overlaps_matches_transitive_closure(left):
    reachable = (
        np.linalg.matrix_power(build_overlap_matrix(left, left).astype(float), len(left[0])) > 0
    )
    label = cluster_overlaps(*left)
    assert np.array_equal(label[:, None] == label, reachable)


@given(spans, st.integers(1, 9))
def test_iter_range_indices_is_independent_of_batch_size(left, batch_size):
    actual = [pair for i, j in iter_range_indices(*left, batch_size) for pair in zip(i, j)]
    assert actual == [(i, j) for i, (low, high) in enumerate(zip(*left)) for j in range(low, high)]


def test_to_windows_rounds_midpoint_down():
    window = Intervals.from_columns(["chr1"], [100], [105]).to_windows(7)
    assert (window.start[0], window.end[0]) == (99, 106)


@given(st.lists(st.integers(-3, 3)))
def test_factorize_keys_orders_by_first_row(keys):
    unique_keys = list(dict.fromkeys(keys))
    first, indices = factorize_keys(np.array(keys, int))
    assert first.tolist() == [keys.index(key) for key in unique_keys]
    assert indices.tolist() == [unique_keys.index(key) for key in keys]
