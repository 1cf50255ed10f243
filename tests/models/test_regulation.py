"""The regulation model on a simulated screen, and the shipped models."""

import csv
import gzip
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import epitool
from epitool import registry
from epitool.evaluation.metrics import compute_auprc, compute_auroc, find_threshold_at_recall
from epitool.features.base import Features
from epitool.features.regulation import RegulationFeatures
from epitool.formats.expression import ExpressionTable
from epitool.genome.pairs import Pairs
from epitool.models.base import Examples, FitContext
from epitool.models.regulation import RegulationModel
from epitool.predictor.predictor import SHIPPED_DIRECTORY, Predictor
from epitool.registry import TreeParameters
from epitool.sample.candidates import Candidates
from epitool.settings import Training, TreeSettings
from tests import screens
from tests.support import ROOT, to_columns
from tests.tools.shipped.record import check_record
from tests.tools.shipped.regulation import compute_probe_features

SAMPLE = screens.simulate_sample().select_tracks(["DNase", "H3K27ac", "CTCF"])
HELD_OUT_SAMPLE = screens.simulate_sample(seed=1).select_tracks(["DNase", "H3K27ac", "CTCF"])


def build_examples(sample, tracks=None):
    pairs = screens.simulate_screen(sample)
    # As in a real screen, the genes are known to be expressed.
    symbols = sample.reference.genes.symbol
    table = ExpressionTable(symbols[:, None], np.ones(len(symbols)))
    sample = replace(sample, inputs={"expression": table})
    features = RegulationFeatures(sample.select_tracks(tracks or sample.tracks))(pairs)
    return Examples(pairs, features, pairs.enhancer.pair_intervals.contig)


def fit_model(examples):
    config = registry.MODELS["regulation"].create_config(
        TreeParameters(trees=60, depth=4, learning_rate=0.2)
    )
    return RegulationModel.fit(config, examples, FitContext())


@pytest.fixture(scope="module")
def model():
    return fit_model(build_examples(SAMPLE))


@pytest.mark.parametrize("marks", [[], ["H3K27ac"], ["CTCF"], ["H3K27ac", "CTCF"]])
def test_model_is_calibrated_for_each_track_subset(model, marks):
    examples = build_examples(HELD_OUT_SAMPLE, ["DNase", *marks])
    score = model.score(examples)
    label = examples.pairs.labels
    assert 0.8 < score.sum() / label.sum() < 1.2
    [threshold] = np.unique(model.get_thresholds(examples))
    # The threshold is that of 70% recall, or else its upper limit.
    assert threshold == pytest.approx(
        min(find_threshold_at_recall(label, score)[0], 0.33), abs=0.08
    )
    assert 0.6 < (score >= threshold)[label == 1].mean() < (0.8 if threshold < 0.33 else 0.95)


def test_model_improves_with_informative_track(model):
    accessibility_only, with_marks = (
        build_examples(HELD_OUT_SAMPLE, tracks) for tracks in (["DNase"], None)
    )
    label = accessibility_only.pairs.labels
    assert (
        compute_auprc(label, model.score(with_marks))
        > compute_auprc(label, model.score(accessibility_only)) + 0.05
    )


def test_model_scores_shuffled_labels_at_chance():
    def shuffle_labels(sample):
        examples = build_examples(sample, ["DNase"])
        label = np.random.default_rng(0).permutation(examples.pairs.labels)
        return replace(examples, pairs=replace(examples.pairs, label=label))

    held_out = shuffle_labels(HELD_OUT_SAMPLE)
    assert (
        0.43
        < compute_auroc(held_out.pairs.labels, fit_model(shuffle_labels(SAMPLE)).score(held_out))
        < 0.57
    )


def test_contributions_sum_to_score(model):
    examples = build_examples(HELD_OUT_SAMPLE)
    total = model.compute_contributions(examples).sum(axis=1)
    np.testing.assert_allclose(expit(total), model.score(examples), rtol=1e-6)


def test_model_omits_track_on_uncovered_chromosome(model):
    peaks = HELD_OUT_SAMPLE.tracks["H3K27ac"].peaks
    chr9_track = screens.PeakTrack(
        screens.select_peaks(peaks, peaks.intervals.is_on_chromosomes(["chr9"]))
    )
    complete = build_examples(HELD_OUT_SAMPLE)
    sample = replace(HELD_OUT_SAMPLE, tracks={**HELD_OUT_SAMPLE.tracks, "H3K27ac": chr9_track})
    # Peaks are ranked over the whole track, so the covered scores change a little.
    mixed, without_h3k27ac = (
        build_examples(sample, tracks) for tracks in (None, ["DNase", "CTCF"])
    )
    is_covered = mixed.pairs.enhancer.pair_intervals.is_on_chromosomes(["chr9"])
    expected_scores = model.score(without_h3k27ac)
    expected_scores[is_covered] = model.score(mixed[is_covered])
    assert np.array_equal(model.score(mixed), expected_scores)
    assert np.corrcoef(expected_scores[is_covered], model.score(complete)[is_covered])[0, 1] > 0.95
    expected_thresholds = map(model.get_thresholds, (complete, without_h3k27ac))
    assert np.array_equal(model.get_thresholds(mixed), np.where(is_covered, *expected_thresholds))


def test_train_on_screen_creates_auditable_run(tmp_path):
    screens.write_sample(SAMPLE.select_tracks(["DNase", "H3K27ac"]), tmp_path)
    epitool.convert(screens.write_screen(screens.simulate_screen(SAMPLE), tmp_path / "screen.tsv"))
    for name in ("regulation", "abc"):
        epitool.compute_features(name, tracks="tracks.csv", genes="genes.bed")
    trees = TreeSettings(trees=40)
    (trained,) = epitool.train("regulation", Training(name="custom"), trees=trees)
    (abc,) = epitool.train("abc")
    assert trained["auprc"] > 0.5 and abc["auprc"] > 0.3
    assert epitool.audit("custom")[0]["status"] == "clean"


def test_shipped_model_matches_current_features():
    check_record(SHIPPED_DIRECTORY / "regulation.epitool", compute_probe_features())


@pytest.mark.parametrize("name", ["regulation", "abc"])
def test_shipped_model_requires_only_accessibility(name):
    card = Predictor.open(name).card
    assert (SHIPPED_DIRECTORY / f"{name}.epitool").stat().st_size < 3e6
    assert card.required_tracks == ("accessibility",)
    assert "H3K27ac" in card.optional_tracks and "Engreitz" in card.credit


def test_silent_gene_has_no_links_and_keeps_order_of_scores():
    pairs = screens.build_all_pairs(SAMPLE)
    symbols = SAMPLE.reference.genes.symbol

    def score_pairs(is_expressed):
        table = ExpressionTable(symbols[:, None], 50.0 * is_expressed)
        sample = replace(SAMPLE, inputs={"expression": table})
        return Predictor.open("regulation").bind(sample)(pairs)

    before = score_pairs(np.ones(len(symbols)))
    row = np.where(pairs.compute_distances() > 5000, before.score, 0).argmax()
    gene = pairs.names["promoter_name"][row]
    rows = pairs.names["promoter_name"] == gene
    assert before.score[row] > before.threshold[row]

    after = score_pairs(symbols != gene)
    assert (after.score[rows] < after.threshold[rows]).all()
    assert np.array_equal(np.argsort(after.score[rows]), np.argsort(before.score[rows]))
    assert np.array_equal(after.score[~rows], before.score[~rows])


@pytest.mark.parametrize("tracks", [["DNase"], ["DNase", "CTCF"], ["DNase", "H3K27ac", "CTCF"]])
def test_upper_bounds_hold_and_exclude_pairs(tracks):
    sample = SAMPLE.select_tracks(tracks)
    candidates = Candidates.from_sample(sample)
    scorer = Predictor.open("regulation").bind(sample, candidates)
    [block] = candidates.iter_pairs(1_000_000)
    scores = scorer.score_candidates(block)
    bounds = scorer.bound_candidates(block)
    assert (scores.score <= bounds.score).all()
    assert np.array_equal(scores.threshold, bounds.threshold)
    assert (bounds.score < bounds.threshold).mean() > 0.2


def test_peaks_without_signal_get_their_own_trees(tmp_path):
    peaks = SAMPLE.candidate_peaks
    constant = screens.replace_peaks(SAMPLE, replace(peaks, signal=np.ones(len(peaks.signal))))
    datasets = [build_examples(sample, ["DNase"]) for sample in (SAMPLE, constant)]
    pooled = fit_model(
        Examples(
            Pairs.concatenate([dataset.pairs for dataset in datasets]),
            Features.concatenate([dataset.features for dataset in datasets]),
            np.concatenate([dataset.fold for dataset in datasets]),
        )
    )
    pooled.save(tmp_path)
    loaded = RegulationModel.load(None, tmp_path, pooled.state, "cpu")
    for dataset in datasets:
        separate = fit_model(dataset)
        assert np.array_equal(loaded.score(dataset), separate.score(dataset))
        assert np.array_equal(loaded.get_thresholds(dataset), separate.get_thresholds(dataset))


def test_scoring_imports_no_training_library():
    program = """
import sys
from epitool.predictor.predictor import Predictor
from tests.screens import build_all_pairs, simulate_sample
sample = simulate_sample(["chr9"])
for name in ("abc", "regulation"):
    Predictor.open(name).bind(sample)(build_all_pairs(sample))
print(*{"lightgbm", "sklearn", "torch"} & set(sys.modules))
"""
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=True
    )
    assert process.stdout.split() == []


def test_abc_reproduces_published_scores(data):
    def read_rows(name):
        with gzip.open(data / "abc" / name, "rt") as file:
            return list(csv.DictReader(file, delimiter="\t"))

    def write_rows(path, table, line):
        Path(path).write_text("".join(line.format_map(row) for row in table))
        return path

    peaks = write_rows(
        "e.bed", read_rows("EnhancerList.txt.gz"), "{chr}\t{start}\t{end}\t.\t{activity_base}\n"
    )
    genes = write_rows(
        "g.bed", read_rows("GeneList.txt.gz"), "{chr}\t{start}\t{end}\t{name}\t0\t{strand}\n"
    )
    links = to_columns(epitool.link(peaks, genes, model="abc", threshold=0.012))
    actual = dict(zip(zip(links["enhancer_start"], links["gene"]), links["score"]))
    expected = {
        (int(row["start"]), row["TargetGene"]): float(row["powerlaw.Score"])
        for row in read_rows("Predictions.threshold0.013.tsv.gz")
    }
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-5)
