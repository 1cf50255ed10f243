"""The context features and the barriers, compared with the reference implementation."""

import re
from dataclasses import astuple, replace

import numpy as np
import pytest

from epitool.features.context import BARRIERS, ContextFeatures, get_anchor_swap_indices
from epitool.features.context.anchors import RankedSites
from epitool.features.context.barriers import BarrierEvidence, find_barriers
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Intervals
from epitool.genome.pairs import Pairs
from epitool.sample.sample import Sample
from tests.contacts import make_pairs, make_sample, simulate_chromosome
from tests.features import slow_context as slow
from tests.support import ROOT, expect_error

# The tracks that a sample has, and whether it has sites.
INPUT_SUBSETS = {
    "everything": ("CTCF RAD21 DNase H3K27ac", True),
    "no cohesin": ("CTCF DNase", True),
    "no CTCF": ("RAD21", True),
    "no motifs": ("CTCF RAD21", False),
    "open chromatin": ("DNase", True),
    "DNA alone": ("", True),
    "no barriers": ("DNase", False),
}


def select_inputs(subset, chromosome=None):
    complete = chromosome or simulate_chromosome()
    tracks, sites = INPUT_SUBSETS[subset]
    selected_tracks = {name: complete.tracks[name] for name in tracks.split()}
    return replace(complete, tracks=selected_tracks, sites=complete.sites if sites else [])


def compute_features(*chromosomes):
    return ContextFeatures(make_sample(*chromosomes))(make_pairs(*chromosomes))


def compute_barriers(chromosome):
    actual = find_barriers(
        BarrierEvidence.from_sample(make_sample(chromosome), GlobalCoordinates())
    )
    return replace(actual, position=actual.position % 2**CONTIG_BITS)


@pytest.mark.parametrize("subset", INPUT_SUBSETS)
def test_context_features_match_reference(subset):
    chromosome = select_inputs(subset)
    tracks = chromosome.tracks
    sites = chromosome.sites
    expected = np.reshape(slow.find_barriers(tracks, sites), (-1, 5))
    assert np.column_stack(astuple(compute_barriers(chromosome))) == pytest.approx(expected)
    actual = compute_features(chromosome)
    for pair, values in zip(chromosome.pairs, actual.values):
        by_name = {column.name: value for column, value in zip(actual.columns, values)}
        expected = slow.compute_features(tracks, sites, *pair)
        assert by_name == pytest.approx(expected, rel=5e-4, abs=1e-5, nan_ok=True)


def test_cohesin_shift_orients_peak_without_motif():
    complete = simulate_chromosome()
    removed_sites = complete.sites[::3]
    actual = compute_barriers(
        replace(complete, sites=[s for s in complete.sites if s not in removed_sites])
    )
    indices = [abs(actual.position - site.position).argmin() for site in removed_sites]
    direction = np.sign(actual.rightward - actual.leftward)[indices]
    is_oriented = (direction != 0) & (actual.motif[indices] == 0)
    assert is_oriented.sum() > 3
    assert np.array_equal(
        direction[is_oriented], np.array([site.strand for site in removed_sites])[is_oriented]
    )


@pytest.mark.parametrize("subset", INPUT_SUBSETS)
def test_features_are_independent_of_other_chromosomes(subset):
    """A track is missing where it has no peaks, and the barriers there use the other evidence."""
    complete = simulate_chromosome("chr1", 1)
    partial = select_inputs(subset, simulate_chromosome("chr2", 2))
    combined = compute_features(complete, partial)
    separate = [
        compute_features(chromosome).align_values(combined.columns)
        for chromosome in (complete, partial)
    ]
    assert np.array_equal(combined.values, np.concatenate(separate), equal_nan=True)


def transform_chromosome(chromosome, map_position, strand=1, signal=lambda value: value):
    def transform_peak(peak):
        edges = sorted([map_position(peak.start), map_position(peak.end)])
        return slow.Peak(*edges, map_position(peak.summit), signal(peak.signal))

    return replace(
        chromosome,
        tracks={
            name: list(map(transform_peak, peaks)) for name, peaks in chromosome.tracks.items()
        },
        sites=[
            slow.Site(map_position(s.position), strand * s.strand, signal(s.score))
            for s in chromosome.sites
        ],
        pairs=[
            [sorted(map(map_position, element)) for element in pair] for pair in chromosome.pairs
        ],
    )


@pytest.mark.parametrize("subset", ["everything", "open chromatin"])
@pytest.mark.parametrize(
    "changes",
    [
        {"map_position": lambda x: x + 1_234_567},
        {"map_position": lambda x: 10**7 - x, "strand": -1},
        {"map_position": lambda x: x, "signal": lambda value: 7 * value**2},
    ],
    ids=["moved", "mirrored", "rescaled"],
)
def test_features_are_invariant_to_shift_mirroring_and_scale(subset, changes):
    changed = compute_features(transform_chromosome(select_inputs(subset), **changes))
    original = compute_features(select_inputs(subset))
    assert changed.values == pytest.approx(original.values, rel=1e-4, abs=1e-4, nan_ok=True)


def test_anchor_swap_indices_give_features_of_swapped_pair():
    chromosome = simulate_chromosome()
    original = compute_features(chromosome)
    swapped = compute_features(replace(chromosome, pairs=[pair[::-1] for pair in chromosome.pairs]))
    assert np.array_equal(
        original.values[:, get_anchor_swap_indices(original.columns)],
        swapped.values,
        equal_nan=True,
    )


def test_interchromosomal_pair_has_empty_window():
    sample = make_sample(simulate_chromosome("chr1", 1), simulate_chromosome("chr2", 2))
    anchors = [Intervals.from_columns([name], [500_000], [501_000]) for name in ("chr1", "chr2")]
    actual = ContextFeatures(sample)(Pairs.from_intervals(*anchors))
    values = {column.name: value for column, value in zip(actual.columns, actual.values[0])}
    assert np.isnan(values["distance (window)"])
    assert values["CTCF total (window)"] == values["barriers total (window)"] == 0


@pytest.mark.parametrize("name", ["distance", "Length", "barriers", "enhancer (promoter)"])
def test_track_name_does_not_collide_with_builtin_sources(name):
    chromosome = simulate_chromosome()
    original = compute_features(chromosome)
    chromosome.tracks[name] = chromosome.tracks.pop("H3K27ac")
    renamed = compute_features(chromosome)
    assert np.array_equal(renamed.values, original.values, equal_nan=True)
    assert np.array_equal(
        get_anchor_swap_indices(renamed.columns), get_anchor_swap_indices(original.columns)
    )
    assert len({column.name.casefold() for column in renamed.columns}) == len(original.columns)
    assert [c.source == BARRIERS for c in renamed.columns] == [
        c.source == BARRIERS for c in original.columns
    ]


def test_site_strength_is_independent_of_weaker_sites():
    complete = simulate_chromosome()
    weak = [slow.Site(site.position + 500, 1, -1.0) for site in complete.sites[:-10]]
    without_weak, with_weak = (
        RankedSites.from_sites(
            make_sample(replace(complete, sites=sites)).reference.ctcf_sites, GlobalCoordinates()
        )
        for sites in (complete.sites, complete.sites + weak)
    )
    assert with_weak.strength[np.isin(with_weak.position, without_weak.position)] == pytest.approx(
        without_weak.strength
    )


def test_context_features_reject_track_without_peaks():
    track = make_sample(simulate_chromosome()).tracks["CTCF"]
    track.peaks = None
    with expect_error("missing_peaks", "CTCF"):
        ContextFeatures(Sample(tracks={"CTCF": track}))


def test_manual_defines_every_measure():
    page = (ROOT / "docs/contact.md").read_text()
    for column in compute_features(simulate_chromosome()).columns:
        measure = re.sub(r"\d+ kb", "N kb", column.measure.partition(",")[0])
        assert f"`{measure or column.source}`" in page
