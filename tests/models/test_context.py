"""The context model, on simulated loops and on real ones."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logit

import epitool
from epitool import registry
from epitool.evaluation.metrics import compute_metrics
from epitool.features.context import ContextFeatures
from epitool.formats import pair_tables
from epitool.genome.intervals import Intervals, MotifSites, Peaks
from epitool.genome.pairs import Pairs
from epitool.genome.simulation import simulate_dataset
from epitool.models.base import Examples, FitContext
from epitool.models.context import ContextModel, track_dropout, training
from epitool.models.context.ensemble import make_views
from epitool.predictor.predictor import SHIPPED_DIRECTORY, Predictor
from epitool.registry import TreeParameters
from epitool.sample.inputs import open_sample_files, read_sample
from epitool.sample.sample import Reference, Sample
from epitool.sample.tracks import PeakTrack
from tests.contacts import make_pairs, make_sample, simulate_chromosome
from tests.support import get_log_message
from tests.tools.shipped.contact import compute_probe_features
from tests.tools.shipped.record import check_record


def make_examples(sample, pairs):
    """Compute the context features, and assign one fold per chromosome."""
    features = ContextFeatures(sample)(pairs)
    folds = pairs.enhancer.pair_intervals.contig
    cell_indices = np.zeros(len(pairs), int)
    return Examples(pairs, features, folds, np.ones(len(pairs)), cell_indices, (sample,))


def fit_model(examples, pooled=False, trees=40):
    settings = TreeParameters(trees=trees, depth=12, learning_rate=0.2)
    config = registry.MODELS["context"].create_config(settings, pooled=pooled)
    return ContextModel.fit(config, examples, FitContext("test fit"))


@pytest.fixture(scope="module")
def simulated_examples():
    simulation = simulate_dataset(["a"], 16, 30, seed=0)
    cell = simulation.cells["a"]
    tracks = {
        name: PeakTrack(Peaks(intervals, signal, intervals.midpoint))
        for name, (intervals, signal) in cell.tracks.items()
    }
    sites = MotifSites(simulation.sites, simulation.strand, np.ones(len(simulation.strand)))
    pairs = Pairs.from_intervals(cell.enhancers, cell.promoters, cell.label)
    return make_examples(Sample(reference=Reference(ctcf_sites=sites), tracks=tracks), pairs)


@pytest.mark.parametrize("pattern", track_dropout.DROPOUT_PATTERNS[1:])
def test_apply_track_dropout_matches_reduced_sample(pattern):
    chromosome = simulate_chromosome()
    pairs = make_pairs(chromosome)
    examples = make_examples(make_sample(chromosome), pairs)
    pattern = replace(pattern, other_track_probability=1)
    values = examples.pair_features.values.copy()
    rows = np.arange(len(pairs))
    track_dropout.apply_track_dropout(
        values, rows, examples, rows, pattern, np.random.default_rng(0)
    )

    roles = {"CTCF": "CTCF", "RAD21": "cohesin", "DNase": "accessibility"}
    tracks = {
        name: chromosome.tracks[name] for name in roles if roles[name] not in pattern.dropped_roles
    }
    sites = [] if pattern.drops_sites else chromosome.sites
    features = ContextFeatures(make_sample(replace(chromosome, tracks=tracks, sites=sites)))(pairs)
    expected = features.align_values(examples.pair_features.columns)
    assert np.array_equal(values, expected, equal_nan=True)


def test_draw_importance_sample_oversamples_hard_negatives_without_bias(simulated_examples):
    labels = simulated_examples.pairs.labels
    examples = replace(simulated_examples, weight=np.where(labels, 1, 20))
    views = make_views(examples.pair_features.columns)
    round_count = 30
    sample = training.draw_importance_sample(examples, views, round_count, np.random.default_rng(0))
    drawn_labels = labels[sample.pair_indices]
    assert (drawn_labels == 0).sum() < round_count * (labels == 0).sum() / 2
    total_weights = np.bincount(drawn_labels, sample.weights) / round_count
    assert total_weights == pytest.approx(np.bincount(labels, examples.weight), rel=0.05)
    distances = examples.pairs.compute_distances()
    is_near = (distances < np.median(distances[labels == 1]))[labels == 0]
    draw_counts = np.bincount(sample.pair_indices, minlength=len(labels))[labels == 0]
    assert draw_counts[is_near].mean() > 1.5 * draw_counts[~is_near].mean()


def test_pooled_model_is_calibrated_per_sample_type(simulated_examples):
    is_training = simulated_examples.fold < 12
    model = fit_model(simulated_examples[is_training], pooled=True)
    pairs = simulated_examples.pairs[~is_training]
    [sample] = simulated_examples.samples
    thresholds = set()
    auprcs = []
    for tracks in (sample.tracks, []):
        examples = make_examples(sample.select_tracks(tracks), pairs)
        scores = model.score(examples)
        assert scores.mean() == pytest.approx(pairs.labels.mean(), rel=0.4)
        assert model.compute_contributions(examples).sum(1) == pytest.approx(
            logit(scores), abs=1e-3
        )
        thresholds |= set(model.get_thresholds(examples))
        auprcs.append(compute_metrics(pairs.labels, scores)["auprc"])
    assert len(thresholds) == 2
    assert model.threshold in thresholds
    assert auprcs[0] > auprcs[1] > 3 * pairs.labels.mean()


def test_score_is_nan_on_chromosome_without_sites(simulated_examples):
    model = fit_model(simulated_examples)
    [sample] = simulated_examples.samples
    sites = sample.reference.ctcf_sites
    mask = sites.intervals.contig > 0
    sites = MotifSites(sites.intervals[mask], sites.strand[mask], sites.score[mask])
    scores = model.score(
        make_examples(sample.replace_reference(ctcf_sites=sites), simulated_examples.pairs)
    )
    expected = np.where(simulated_examples.fold == 0, np.nan, model.score(simulated_examples))
    assert np.array_equal(scores, expected, equal_nan=True)


def test_fit_warns_when_calibration_fails(simulated_examples, caplog):
    """The two chromosomes have opposite labels, so no member predicts the one it holds out."""
    examples = simulated_examples[simulated_examples.fold < 2]
    distances = examples.pairs.compute_distances()
    labels = ((distances < np.median(distances)) == examples.fold).astype(np.int8)
    model = fit_model(replace(examples, pairs=replace(examples.pairs, label=labels)))
    assert "test fit" in get_log_message(caplog, "calibration_failed")
    assert model.score(examples) == pytest.approx(labels.mean(), abs=0.05)


def test_predict_imports_no_training_library(store):
    epitool.train("context", epitool.Training(("a",), fold=0), trees=epitool.TreeSettings(trees=4))
    script = (
        "import sys, epitool; list(epitool.predict('context-a')); epitool.explain('context-a');"
        "print(*sorted({'lightgbm', 'torch', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_shipped_model_matches_current_features():
    check_record(SHIPPED_DIRECTORY / "contact.epitool", compute_probe_features())


def test_shipped_model_is_under_5_mb():
    assert (SHIPPED_DIRECTORY / "contact.epitool").stat().st_size < 5e6


def test_shipped_model_prefers_convergent_motifs():
    starts = np.arange(1, 41) * 200_000
    sites = Intervals.from_columns(["chr1"] * len(starts), starts, starts + 19)
    sample = Sample(
        reference=Reference(
            ctcf_sites=MotifSites(sites, np.tile([1, -1], 20), np.ones(len(starts)))
        )
    )
    pairs = Pairs.from_intervals(sites[10:30], sites[11:31])
    scores = Predictor.open("contact").bind(sample)(pairs)
    convergent, divergent = scores.score.reshape(-1, 2).T
    assert convergent.min() > scores.threshold[0] > divergent.max()


@pytest.fixture(scope="module")
def hela_fit(data):
    """A small pooled model of HeLa-S3, its sample, and the pairs on its held-out chromosomes."""
    tracks = data / "tracks/HeLa-S3/core.csv"
    sites = data / "annotation/ctcf_sites.hg19.bed.gz"
    with open_sample_files(tracks=tracks, ctcf_sites=sites) as files:
        sample = read_sample(files)
    table = pair_tables.read_pair_table(data / "targetfinder/pairs/HeLa-S3.csv.gz")
    labels = table.parse_integers("label").astype(np.int8)
    pairs = Pairs.from_intervals(*pair_tables.parse_anchors(table), labels)
    chromosomes = [f"chr{number}" for number in range(1, 23, 3)]
    held_out = pairs.enhancer.pair_intervals.is_on_chromosomes(chromosomes)
    model = fit_model(make_examples(sample, pairs[~held_out]), pooled=True, trees=100)
    return model, sample, pairs[held_out]


def test_score_predicts_real_loops(hela_fit):
    """The AUPRC of random scores is 0.048."""
    model, sample, pairs = hela_fit
    for tracks, min_auprc in ((sample.tracks, 0.53), (["DNase"], 0.38), ([], 0.25)):
        scores = model.score(make_examples(sample.select_tracks(tracks), pairs))
        assert compute_metrics(pairs.labels, scores)["auprc"] > min_auprc
        assert scores.mean() == pytest.approx(pairs.labels.mean(), rel=0.5)


def test_score_is_independent_of_other_chromosomes(hela_fit):
    model, sample, pairs = hela_fit
    pairs = pairs[pairs.enhancer.pair_intervals.is_on_chromosomes(["chr1"])]
    tracks = {}
    for name, track in sample.tracks.items():
        peaks = track.peaks
        mask = peaks.intervals.is_on_chromosomes(["chr1"])
        tracks[name] = PeakTrack(
            Peaks(peaks.intervals[mask], peaks.signal[mask], peaks.summit[mask])
        )
    actual = model.score(make_examples(replace(sample, tracks=tracks), pairs))
    assert np.array_equal(actual, model.score(make_examples(sample, pairs)))
