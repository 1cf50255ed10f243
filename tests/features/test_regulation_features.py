"""The regulation features and ABC, compared with brute force and checked for invariances."""

from dataclasses import replace

import numpy as np
import pytest

from epitool.features.abc import AbcFeatures
from epitool.features.base import FeatureColumn
from epitool.features.gene_lookup import CandidateLocator
from epitool.features.monotonicity import MONOTONE_DIRECTIONS
from epitool.features.regulation import MOTIF_MEASURES, PRIOR_MEASURES, RegulationFeatures
from epitool.features.regulation.sample_index import RangeQueryArray, SampleActivityIndex
from epitool.genome.genes import Genes
from epitool.genome.intervals import Peaks
from epitool.genome.pairs import Pairs
from epitool.sample.candidates import Candidates
from epitool.sample.tracks import PeakTrack
from tests.screens import (
    CHROMOSOME_LENGTH,
    build_all_pairs,
    make_peaks,
    replace_peaks,
    simulate_sample,
)
from tests.support import ROOT, get_log_codes

SAMPLE = simulate_sample()
PAIRS = build_all_pairs(SAMPLE)


def compute_columns(sample=SAMPLE, pairs=PAIRS, builder=RegulationFeatures):
    features = builder(sample)(pairs)
    return dict(zip((column.name for column in features.columns), features.values.T))


COLUMNS = compute_columns()


def assert_matches_baseline(actual, rows=slice(None), **tolerance):
    for name, values in actual.items():
        np.testing.assert_allclose(
            values, COLUMNS[name][rows], err_msg=name, **tolerance or {"rtol": 0}
        )


def test_regulation_features_match_brute_force():
    index = SampleActivityIndex(SAMPLE, CandidateLocator(Candidates.from_sample(SAMPLE)))
    intervals = index.locator.candidates.elements.intervals
    activity = index.accessibility.values
    competitor_weights = index.competitors.values
    is_enhancer = index.is_enhancer
    enhancers = PAIRS.enhancer.pair_intervals
    sites = PAIRS.promoter.pair_intervals
    checked_count = 0

    def extrapolate_contacts(values, chromosome, position):
        """Sum the sample's mean density over the bases within 1 Mb that the peaks do not span."""
        on_chromosome = intervals[intervals.chrom == chromosome]
        bases = np.arange(position - 1e6, position + 1e6, 10) + 5
        is_missing = bases < on_chromosome.start.min() - 5000
        is_missing |= bases > on_chromosome.end.max() + 5000
        contacts = 5000 / (abs(bases[is_missing] - position) + 5000)
        return values.sum() / index.regions.base_count * 10 * contacts.sum()

    for row in range(0, len(PAIRS), 97):
        is_same_chromosome = intervals.chrom == sites.chrom[row]
        gene_distances = np.where(
            is_same_chromosome, abs(intervals.midpoint - sites.start[row]), np.inf
        )
        element_distances = np.where(
            is_same_chromosome, abs(intervals.midpoint - enhancers.midpoint[row]), np.inf
        )
        element = element_distances.argmin()
        promoter = gene_distances.argmin()
        if gene_distances[promoter] > 0 or np.sort(gene_distances)[1] < 3000:
            continue
        distance = gene_distances[element]
        contact = 5000 / (gene_distances + 5000) * (gene_distances < 1e6)
        missing_input = extrapolate_contacts(activity, sites.chrom[row], sites.start[row])
        share = (
            (activity[element] + 0.1)
            * contact[element]
            / (activity @ contact + missing_input + 0.1)
        )
        competitor_contacts = (
            5000 / (element_distances + 5000) * (element_distances < 1e6) * competitor_weights
        )
        missing_competition = extrapolate_contacts(
            competitor_weights, sites.chrom[row], enhancers.midpoint[row]
        )
        gene_share = contact[element] / (
            contact[element]
            + missing_competition
            + competitor_contacts.sum()
            - competitor_contacts[promoter]
        )
        is_in_window = (gene_distances + element_distances == distance) & (
            np.minimum(gene_distances, element_distances) > 1500
        )
        is_neighbor = (element_distances > 0) & (element_distances < 25_000)
        expected = {
            "gene distance (pair)": distance,
            "DNase activity (enhancer)": activity[element],
            "DNase activity (promoter)": max(activity[promoter], 1.5),
            "DNase activity in 5 kb (enhancer)": activity[
                element_distances <= 2500 + (intervals.end - intervals.start) / 2
            ].sum(),
            "DNase share (pair)": share,
            "DNase gene share (pair)": gene_share,
            "DNase mutual share (pair)": share * gene_share,
            "DNase sum (window)": activity[is_in_window].sum(),
            "DNase promoters (window)": competitor_weights[is_in_window].sum(),
            "DNase strongest enhancer (window)": activity[is_in_window & is_enhancer].max(
                initial=0
            ),
            "DNase neighbours in 25 kb (enhancer)": activity[is_neighbor & is_enhancer].sum(),
        }
        assert {name: COLUMNS[name][row] for name in expected} == pytest.approx(
            expected, 1e-4, 1e-6
        )
        checked_count += 1
    assert checked_count > 50


def test_max_ranges_matches_brute_force():
    values = np.random.default_rng(0).integers(1, 99, 16).astype(float)
    first, last = np.triu_indices(17)
    expected = [values[a:b].max(initial=0) for a, b in zip(first, last)]
    assert RangeQueryArray(values).max_ranges(first, last).tolist() == expected


def test_features_are_independent_of_other_pairs():
    rows = np.random.default_rng(0).permutation(len(PAIRS))[:200]
    assert_matches_baseline(compute_columns(pairs=PAIRS[rows]), rows)


def test_features_are_missing_on_chromosomes_without_peaks():
    peaks = SAMPLE.candidate_peaks
    actual = compute_columns(replace_peaks(SAMPLE, peaks[peaks.intervals.chrom == "chr12"]))
    rows = PAIRS.enhancer.pair_intervals.is_on_chromosomes(["chr12"])
    assert not np.isnan(actual["DNase share (pair)"][rows]).any()
    assert all(np.isnan(values[~rows]).all() for values in actual.values())


def test_features_are_independent_of_contig_names():
    def rename(intervals):
        names = {"chr9": "chrY", "chr10": "scaffold_7", "chr12": "chr19", "chr14": "4"}
        return replace(intervals, contigs=tuple(map(names.get, intervals.contigs)))

    peaks = SAMPLE.candidate_peaks
    genes = SAMPLE.reference.genes
    sample = replace_peaks(
        replace(SAMPLE, tracks={}), replace(peaks, intervals=rename(peaks.intervals))
    )
    sample = sample.replace_reference(genes=replace(genes, body=rename(genes.body)))
    anchors = (rename(anchor.pair_intervals) for anchor in PAIRS.anchors)
    actual = compute_columns(sample, replace(Pairs.from_intervals(*anchors), names=PAIRS.names))
    expected = compute_columns(SAMPLE.select_tracks(["DNase"]))
    np.testing.assert_equal(actual, expected)


def test_optional_track_adds_only_its_columns():
    actual = compute_columns(SAMPLE.select_tracks(["DNase", "POLR2A"]))
    assert {name.split()[0] for name in actual} == {"gene", "DNase", "POLR2A"}
    # These two read every mark.
    del actual["gene expression probability (promoter)"], actual["gene expression call (promoter)"]
    assert_matches_baseline(actual)


def test_features_depend_only_on_signal_ranks():
    peaks = SAMPLE.candidate_peaks
    assert_matches_baseline(
        compute_columns(replace_peaks(SAMPLE, replace(peaks, signal=np.log2(peaks.signal) - 9)))
    )


@pytest.mark.parametrize("column", ["promoter_name", "gene_id"])
def test_listed_gene_uses_start_site_of_gene_list(column):
    name = PAIRS.names[column] + (".7" if column == "gene_id" else "")
    sites = PAIRS.promoter.pair_intervals
    wrong_sites = replace(sites, start=np.full(len(sites), 5), end=np.full(len(sites), 6))
    assert_matches_baseline(
        compute_columns(
            pairs=replace(
                Pairs.from_intervals(PAIRS.enhancer.pair_intervals, wrong_sites),
                names={column: name},
            )
        )
    )


def test_unlisted_gene_uses_start_site_of_table():
    actual = compute_columns(pairs=replace(PAIRS, names={}))
    assert_matches_baseline(
        {name: actual[name] for name in ("gene distance (pair)", "DNase share (pair)")}
    )
    missing_measures = {
        column.measure
        for column in RegulationFeatures(SAMPLE).columns
        if np.isnan(actual[column.name]).any()
    }
    assert missing_measures == {*PRIOR_MEASURES, *MOTIF_MEASURES}


def test_user_gene_classes_replace_packaged_ones():
    names = PAIRS.names["promoter_name"]
    assert set(names[COLUMNS["gene housekeeping class (promoter)"] == 1]) <= {"ACTB", "GAPDH"}
    assert "GAPDH" in names[COLUMNS["gene ubiquitous (promoter)"] == 1]
    actual = compute_columns(replace(SAMPLE, inputs={"gene_classes": frozenset(["Gene7"])}))
    assert set(names[actual["gene ubiquitous (promoter)"] == 1]) == {"GENE7"}


def test_manual_defines_every_measure():
    manual = (ROOT / "docs/regulation.md").read_text()
    assert [
        c.name for c in RegulationFeatures(SAMPLE).columns if f"`{c.measure}`" not in manual
    ] == []


def test_abc_features_match_formula():
    rng = np.random.default_rng(0)
    summit = np.arange(1000, 3 * CHROMOSOME_LENGTH, 40_000)
    summit[3] = SAMPLE.reference.genes.site[0]
    peaks = make_peaks(["chr9"] * len(summit), summit, rng.lognormal(0, 1, len(summit)), 600)
    marks = Peaks(peaks.intervals, rng.lognormal(0, 1, len(summit)), summit)
    sample = replace_peaks(replace(SAMPLE, tracks={"H3K27ac": PeakTrack(marks)}), peaks)
    assert Candidates.from_sample(sample).are_input_peaks
    pairs = build_all_pairs(sample, 5_000_000)
    actual = compute_columns(sample, pairs, AbcFeatures)
    activities = {"DNase": peaks.signal, "H3K27ac": np.sqrt(peaks.signal * marks.signal)}
    for gene in range(30):
        distance = abs(
            summit - SAMPLE.reference.genes.site[gene] - (SAMPLE.reference.genes.strand[gene] < 0)
        )
        elements = np.argsort(summit)
        elements = elements[distance[elements] < 5e6]
        contact = (np.maximum(distance[elements], 5000) + 1) ** -1.024238616787792
        rows = pairs.names["promoter_name"] == SAMPLE.reference.genes.symbol[gene]
        for name, activity in activities.items():
            share = activity[elements] * contact / (activity[elements] @ contact)
            expected = np.where(distance[elements] < 800, 1, share)
            np.testing.assert_allclose(actual[f"{name} ABC score (pair)"][rows], expected, 1e-6)


def test_regulation_features_warn_of_partial_gene_list(caplog):
    RegulationFeatures(SAMPLE)
    assert "partial_gene_list" not in get_log_codes(caplog)
    genes = SAMPLE.reference.genes
    columns = genes.body, genes.symbol, genes.gene_id, genes.strand, genes.site_gene, genes.site
    RegulationFeatures(SAMPLE.replace_reference(genes=Genes(*(column[:1] for column in columns))))
    assert "partial_gene_list" in get_log_codes(caplog)


@pytest.mark.parametrize("builder_class", [RegulationFeatures, AbcFeatures])
def test_candidate_indices_give_same_features_as_name_lookup(builder_class):
    builder = builder_class(SAMPLE)
    [block] = builder.locator.candidates.iter_pairs(1_000_000)
    located_pairs = builder.locator.locate_indices(block.element_indices, block.gene_indices)
    assert not block.pairs.names
    assert np.array_equal(
        builder.compute_features(located_pairs).values, builder(PAIRS).values, equal_nan=True
    )


def test_monotone_directions_name_existing_columns():
    columns = RegulationFeatures(SAMPLE).columns
    directions = [column.monotone_direction for column in columns]
    assert sum(map(abs, directions)) == sum(map(len, MONOTONE_DIRECTIONS.values()))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (FeatureColumn("gene", "pair", "distance"), -1),
        (FeatureColumn("ATAC-seq", "pair", "share"), 1),
        (FeatureColumn("SMC3", "window", "strongest"), -1),
        (FeatureColumn("H3K4me3", "enhancer", "in 1 kb"), 0),
        (FeatureColumn("DNase", "pair", "undeclared share"), 0),
    ],
)
def test_monotone_direction_is_declared_by_role(column, expected):
    assert column.monotone_direction == expected
