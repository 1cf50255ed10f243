from dataclasses import replace

import numpy as np
import pytest

from epitool.features.gene_lookup import CandidateLocator
from epitool.features.regulation.activity import compute_activity, find_background, impute_signal
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.genome.intervals import Peaks
from epitool.sample.candidates import Candidates
from tests.screens import make_peaks, replace_peaks, simulate_sample

SAMPLE = simulate_sample().select_tracks(["DNase"])


def get_activity(sample, candidates=None):
    locator = CandidateLocator(candidates or Candidates.from_sample(sample))
    return SampleActivityIndex(sample, locator).accessibility.values


def test_lenient_peak_call_keeps_activity_of_strong_peaks():
    signal = np.arange(3000, 0, -1.0)
    lenient = compute_activity(signal, genome_share=0.001)
    strict = compute_activity(signal[:200], genome_share=0.001)
    assert np.array_equal(lenient[:196], strict[:196])  # the weakest 2% of a file fade out
    assert lenient[200:].sum() < 0.1 * strict.sum()


def test_ties_share_mean_activity():
    distinct = compute_activity(np.array([9.0, 5, 4, 1]), 0.001)
    tied = compute_activity(np.array([9.0, 5, 5, 1]), 0.001)
    assert tied == pytest.approx([distinct[0], *[distinct[1:3].mean()] * 2, distinct[3]])


@pytest.mark.parametrize(
    ("signal", "expected"),
    [([0, 0, 0, 4], [1, 1, 1, 0]), ([-3, -1, 0, 4], [1, 0, 0, 0]), ([2, 2, 2, 4], [0, 0, 0, 0])],
)
def test_find_background_selects_zero_or_cutoff(signal, expected):
    assert find_background(np.array(signal, float)).tolist() == expected


def test_weakest_peaks_on_separate_contig_are_closed():
    peaks = SAMPLE.candidate_peaks
    summits = np.arange(1, 26) * 2000
    weak_peaks = make_peaks(["chrY"] * 25, summits, np.full(25, peaks.signal.min()))
    activity = get_activity(replace_peaks(SAMPLE, Peaks.concatenate([peaks, weak_peaks])))
    assert not activity[-25:].any()


def test_few_reads_shrink_activity():
    elements = Candidates.from_sample(SAMPLE).elements
    counts = replace(elements, signal=np.floor(elements.signal / 8))
    as_signal, as_reads = (
        get_activity(SAMPLE, Candidates.from_elements(SAMPLE, counts, has_read_counts))
        for has_read_counts in (False, True)
    )
    for count, fraction in ((0, 0), (1, 0.2), (2, 0.5), (4, 0.8)):
        rows = counts.signal == count
        assert rows.any()
        assert as_reads[rows] == pytest.approx(fraction * as_signal[rows])


def test_impute_signal_prefers_wide_clustered_and_promoter_peaks():
    start = np.array([100_000, 200_000, 300_000, 301_000, 400_000])
    end = start + np.array([500, 900, 500, 500, 500])
    isolated, *others = impute_signal((start, end), (start, end), gene_sites=np.array([400_100]))
    assert isolated < min(others)


def test_constant_signal_equals_no_signal():
    peaks = SAMPLE.candidate_peaks
    constant = replace(peaks, signal=np.full(len(peaks.signal), 1000.0))
    absent = replace(peaks, signal=np.ones(len(peaks.signal)), has_signal=False)
    activity = get_activity(replace_peaks(SAMPLE, constant))
    assert np.array_equal(activity, get_activity(replace_peaks(SAMPLE, absent)))
    assert activity.max() > 5 * np.median(activity)
