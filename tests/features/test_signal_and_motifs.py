"""The signal, motif and word features, and the range queries."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epitool
from epitool.features import motif_scan, pep
from epitool.features.range_queries import WeightedCoverage, WeightedPoints
from epitool.features.signal import WindowSignal
from epitool.genome import dna
from epitool.genome.intervals import Intervals, Peaks
from epitool.genome.motifs import Motif, MotifScoreMatrix
from epitool.genome.pairs import Pairs
from epitool.sample.sample import Sample
from epitool.sample.tracks import PeakTrack, SummedTrack
from tests.sample.synthetic import write_bigwig_rows
from tests.support import generate_dna, to_columns, write_pairs

span_lists = st.lists(st.tuples(st.integers(0, 80), st.integers(1, 20)), min_size=2, max_size=12)


def make_intervals(spans):
    return Intervals.from_columns(
        ["chr1"] * len(spans), [s for s, _ in spans], [s + n for s, n in spans]
    )


@given(span_lists, span_lists)
def test_window_signal_matches_definition(peaks, elements):
    track = make_intervals(peaks)
    signal = np.arange(len(peaks)) + 0.5
    pairs = Pairs.from_intervals(make_intervals(elements), make_intervals(elements[::-1]))
    files = [PeakTrack(Peaks(track, signal, track.midpoint))] * 2
    actual = WindowSignal(Sample(tracks={"x": SummedTrack(files)}))(pairs)
    assert [column.name for column in actual.columns] == [
        "x (enhancer)",
        "x (promoter)",
        "x (window)",
    ]
    for row, e, p in zip(actual.values, elements, elements[::-1]):
        regions = (e[0], sum(e)), (p[0], sum(p)), (min(sum(e), sum(p)) + 1, max(e[0], p[0]) - 1)
        expected = [
            2 * signal[(track.start < b) & (track.end > a)].sum() / (b - a) if b > a else 0
            for a, b in regions
        ]
        assert row == pytest.approx(expected)


def test_window_signal_is_independent_of_table_size():
    rng = np.random.default_rng(0)

    def make_random_intervals(count):
        start = rng.integers(10**6, size=count)
        end = start + rng.integers(1, 3000, count)
        return Intervals.from_columns(rng.choice(["chr1", "chr2"], count), start, end)

    peaks = {name: make_random_intervals(500) for name in "xy"}
    tracks = {
        name: PeakTrack(Peaks(intervals, rng.random(500), intervals.midpoint))
        for name, intervals in peaks.items()
    }
    builder = WindowSignal(Sample(tracks=tracks))
    enhancers = make_random_intervals(25_000)
    promoters = make_random_intervals(25_000)
    values = builder(Pairs.from_intervals(enhancers, promoters)).values
    chunks = [
        builder(Pairs.from_intervals(enhancers[rows], promoters[rows])).values
        for rows in np.array_split(np.arange(25_000), 50)
    ]
    assert values.any(axis=0).all()
    assert np.array_equal(values, np.concatenate(chunks))


def test_bigwig_signal_is_mean_over_region(tmp_path):
    write_bigwig_rows(
        tmp_path / "x.bw", {"1": 50_000}, [("1", 10_000, 10_050, 4.0), ("1", 12_000, 13_000, 1.0)]
    )
    (tmp_path / "tracks.csv").write_text("name,filename\nx,x.bw\n")
    epitool.convert(write_pairs("a.tsv", [["chr1", 10_000, 10_100, "chr1", 12_500, 13_500, 1]]))
    for name, enhancer in (("ep", 2), ("eep", 1200 / 6100)):
        epitool.compute_features(name, tracks="tracks.csv")
        actual = to_columns(epitool.export_features(name))
        assert [actual["x (enhancer)"][0], actual["x (promoter)"][0]] == pytest.approx(
            [enhancer, 0.5]
        )


def test_motif_scanner_matches_enumeration():
    rng = np.random.default_rng(0)
    motifs = [Motif("m", "m", rng.dirichlet([0.3] * 4, width)) for width in (8, 7, 9)]
    regions = [generate_dna(rng, length) for length in (30_000, 5, 20_000)]
    regions[0][rng.integers(30_000, size=300)] = 0
    hits = motif_scan.MotifScanner(motifs).scan(regions)[0]
    assert hits.sum() > 10
    for index, motif in enumerate(motifs):
        score_matrix = MotifScoreMatrix.from_motif(motif)
        matrix = score_matrix.matrix
        cutoff = score_matrix.get_score_threshold(motif_scan.P_VALUE)
        width = len(matrix)
        all_scores = matrix[
            np.arange(width), np.array(list(itertools.product(range(4), repeat=width)))
        ].sum(1)
        assert (all_scores >= cutoff).mean() < 1e-4 <= (all_scores >= cutoff - 1).mean()
        with_n = np.column_stack([matrix, np.full(width, -(10**6))])
        for region, counts in zip(regions, hits):
            for strand, codes in enumerate((region, dna.reverse_complement(region))):
                starts = np.arange(len(codes) - width + 1)[:, None]
                scores = with_n[
                    np.arange(width), dna.BASE_INDEX[codes][starts + np.arange(width)]
                ].sum(1)
                assert counts[index, strand] == (scores >= cutoff).sum()


def test_encode_words_skips_n():
    assert [pep.VOCABULARY[w] for w in pep.encode_words(dna.encode(b"ACGTACGNTTTTTT"))] == [
        "ACGTAC",
        "CGTACG",
        "TTTTTT",
    ]


@given(span_lists, st.integers(0, 90), st.integers(0, 30))
def test_range_queries_match_brute_force(peak_spans, low, size):
    peaks = make_intervals(sorted(peak_spans))
    weight = np.linspace(0.1, 1, len(peak_spans))
    offset = 2**41
    start = np.array([low + offset])
    end = start + size
    points = WeightedPoints(peaks.start + offset, weight)
    is_inside = (peaks.start >= low) & (peaks.start < low + size)
    assert points.sum_ranges(points.find_ranges(start, end))[0] == pytest.approx(
        weight[is_inside].sum()
    )
    assert points.max_ranges(points.find_ranges(start, end))[0] == weight[is_inside].max(initial=0)
    gap = np.maximum(np.maximum(low - peaks.start, peaks.start - low - size), 0)
    assert points.sum_nearby(start, end, 10)[0] == pytest.approx(
        weight @ np.clip(2 - gap / 5, 0, 1)
    )
    bases = np.maximum(np.minimum(peaks.end, low + size) - np.maximum(peaks.start, low), 0)
    coverage = WeightedCoverage(peaks.start + offset, peaks.end + offset, weight)
    assert coverage.integrate(start, end)[0] == pytest.approx(weight @ bases, abs=1e-3)
