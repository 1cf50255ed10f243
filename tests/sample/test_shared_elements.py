"""Shared elements, compared with a slow selection on sets of bases."""

import numpy as np
import pytest

from epitool.genome.intervals import Intervals, Peaks
from epitool.sample.shared_elements import (
    build_consensus_elements,
    map_shared_elements,
    select_shared_elements,
)
from tests.support import expect_error


def make_elements(spans, signal=None, names=None, chrom="chr1"):
    intervals = Intervals.from_columns([chrom] * len(spans), *np.transpose(spans))
    signal = np.ones(len(spans)) if signal is None else np.array(signal, float)
    return Peaks(intervals, signal, intervals.midpoint, names and np.array(names, object))


def select_elements(*samples):
    return select_shared_elements(
        {f"s{index}": lambda _, peaks=peaks: peaks for index, peaks in enumerate(samples)}
    )


def list_spans(peaks):
    return list(zip(peaks.intervals.start.tolist(), peaks.intervals.end.tolist()))


def draw_elements(seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum(rng.integers((0, 500), (1500, 1200), (30, 2)).ravel())
    return make_elements(edges.reshape(-1, 2), rng.permutation(30))


def test_select_shared_elements_equals_brute_force():
    samples = [draw_elements(seed) for seed in range(12)]
    rows = [
        (-signal, summit, summit - start, end - summit)
        for peaks in samples
        for signal, summit, (start, end) in zip(peaks.signal, peaks.summit, list_spans(peaks))
    ]
    used_bases = set()
    expected = []
    for _, summit, left, right in sorted(rows):
        bases = used_bases.intersection(range(summit - left, summit + right))
        start = max((base + 1 for base in bases if base < summit), default=summit - left)
        end = min((base for base in bases if base > summit), default=summit + right)
        if summit not in bases and end - start >= 100:
            expected.append((start, end))
            used_bases.update(range(start, end))
    assert list_spans(select_elements(*samples)) == sorted(expected)
    assert list_spans(select_elements(*reversed(samples))) == sorted(expected)


def test_select_shared_elements_does_not_chain_overlaps():
    samples = [make_elements([(150 * index, 150 * index + 500)]) for index in range(80)]
    shared = select_elements(*samples)
    assert max(end - start for start, end in list_spans(shared)) == 500
    assert all((map_shared_elements(shared, peaks) == 0).any() for peaks in samples)


def test_select_shared_elements_keeps_names_and_qualifies_repeated_ones():
    first = make_elements([(0, 500), (9000, 9500)], names=["peak_1", "enhancer"])
    second = make_elements([(3000, 3500)], names=["peak_1"], chrom="1")
    shared = select_elements(first, second)
    assert shared.name.tolist() == ["s0:peak_1", "s1:peak_1", "enhancer"]
    assert shared.intervals.contigs == ("chr1",)


def test_map_shared_elements_prefers_summits_and_then_signal():
    shared = make_elements([(0, 2000), (2000, 2500), (5000, 5500), (9000, 9500)])
    local = make_elements([(0, 500), (1600, 2100), (5400, 5900)], signal=[1, 2, 3])
    assert map_shared_elements(shared, local).tolist() == [1, -1, 2, -1]


def test_build_consensus_elements_splits_overlaps_and_keeps_ids():
    peaks = make_elements([(400, 900), (0, 500), (100, 200), (2000, 2050)], names=list("abcd"))
    elements, rows = build_consensus_elements(peaks, "peaks")
    assert list_spans(elements) == [(0, 450), (450, 900), (2000, 2050)]
    assert elements.name.tolist() == ["b", "a", "d"]
    assert rows.tolist() == [1, 0, 3]


@pytest.mark.parametrize("span", [(-5, 10), (10, 5)])
def test_build_consensus_elements_rejects_invalid_coordinates(span):
    with expect_error("invalid_cell", f"chr1:{span[0]}-{span[1]}"):
        build_consensus_elements(make_elements([span]), "peaks")
