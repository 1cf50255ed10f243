"""The audit's statuses for leaking, misleading and valid scores and splits."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import epitool
from epitool import Training, TreeSettings
from epitool.audit import run_audit
from epitool.audit.findings import ScoreArtifact, UnverifiedReason
from epitool.formats.rows import AuditRow
from epitool.models.baselines.geometry import count_neighbors
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS, RUNS
from epitool.store.store import Store
from epitool.training.held_out_scores import read_run_scores
from tests.benchmark_tables import (
    duplicate_rows,
    get_chromosome_numbers,
    simulate_benchmark,
    simulate_scores,
    write_columns,
)
from tests.support import train_tiny, write_pairs

SMALL_FOREST = TreeSettings(trees=10)
CHROMOSOME_SPLIT = {"split": "chromosome"}


@pytest.fixture
def table():
    columns = simulate_benchmark()
    epitool.convert(write_columns("x.tsv", columns))
    return columns


def import_columns(table, options, rows=slice(None), **columns):
    return epitool.import_scores(write_columns("scores.tsv", table, rows, **columns), **options)


def audit_scores(table, options, rows=slice(None), **columns):
    return epitool.audit(import_columns(table, options, rows, **columns))[0]


def get_findings(run):
    """Audit a run on cell line x, for the findings that have no column."""
    with Store(None) as store:
        return run_audit.audit_run(store, read_run_scores(store, store.get(RUNS, run), "x"), 0)


def simulate_memorization(table, is_training):
    """Simulate scores that equal the labels on training rows, and are noise elsewhere."""
    return np.where(is_training, 10 * table["label"] - 5, 0) + simulate_scores(table, 0)


def sample_mask(table, fraction):
    return np.random.default_rng(2).random(len(table["label"])) < fraction


def convert_subset(table, mask):
    subset = {name: values[mask] for name, values in table.items()}
    epitool.convert(write_columns("x.tsv", subset))
    return subset


def write_track_manifest():
    lines = [
        f"chr{number}\t{start}\t{start + 400}\tpeak\t{1 + start % 7}\n"
        for number in range(1, 13)
        for start in range(100_000, 1_000_000, 9_000)
    ]
    Path("peaks.bed").write_text("".join(lines))
    Path("tracks.csv").write_text("name,filename\nCTCF,peaks.bed\n")
    return "tracks.csv"


def convert_nested_pairs(starts, label, **options):
    """Convert pairs that share no element or window, but whose spans are nested."""
    rows = [
        ["chr1", start, start + 100, "chr1", 10**6 - start, 10**6 - start + 100, int(value)]
        for start, value in zip(starts, label)
    ]
    epitool.convert(write_pairs("x.tsv", rows), **options)


def test_audit_accepts_skill_on_held_out_chromosomes(table):
    row = audit_scores(table, CHROMOSOME_SPLIT, score=simulate_scores(table, 2))
    assert (row["status"], row["skill"]) == ("clean", "beats baselines")
    assert row["beats_baselines"] is True
    baseline_auprc = row[f"{row['best_baseline']}_auprc"]
    assert row["auprc_difference"] == pytest.approx(row["auprc"] - baseline_auprc)
    assert row.keys() <= AuditRow.__annotations__.keys()


def test_audit_cannot_confirm_skill_without_folds(table):
    row = audit_scores(table, {}, score=simulate_scores(table, 2))
    assert (row["status"], row["skill"], row["beats_baselines"]) == ("unknown", "unknown", None)
    assert audit_scores(table, {}, score=simulate_scores(table, 0))["beats_baselines"] is False


@pytest.mark.parametrize(
    ("column", "training_value", "test_value", "is_named"),
    [
        ("part", "train", "test", True),
        ("part", "Validation", "held-out", True),
        ("part", "training", "val", True),
        ("is_train", "TRUE", "FALSE", True),
        ("split", "train", "test", False),
        ("held_out", "0", "1", False),
    ],
)
def test_audit_evaluates_only_test_rows(table, column, training_value, test_value, is_named):
    is_test = get_chromosome_numbers(table) > 8
    subsets = {column: np.where(is_test, test_value, training_value)}
    options = {"fold_column": column} if is_named else {}
    row = audit_scores(table, options, score=simulate_memorization(table, ~is_test), **subsets)
    assert (row["pairs"], row["status"], row["beats_baselines"]) == (is_test.sum(), "clean", False)
    assert row["auprc"] < 2 * row["chance"]


def test_audit_excludes_training_rows_of_stored_split(table):
    is_test = get_chromosome_numbers(table) > 8
    path = write_columns("subsets.tsv", table, subset=np.where(is_test, "test", "train"))
    epitool.split("external", table=path, fold_column="subset")
    row = audit_scores(table, {"split": "external"}, score=simulate_memorization(table, ~is_test))
    [baseline] = epitool.propensity(["geometry"], Training(split="external"))
    assert row["pairs"] == baseline["pairs"] == is_test.sum()


def test_audit_detects_training_rows_declared_as_fold(table):
    is_test = get_chromosome_numbers(table) > 8
    score = simulate_memorization(table, ~is_test)
    run = import_columns(table, {"fold_column": "fold"}, score=score, fold=is_test * 1)
    findings = get_findings(run)
    row = findings.to_row()
    assert (row["status"], row["beats_baselines"]) == ("unknown", None)
    assert findings.split.unverified_reason is UnverifiedReason.UNEVEN_FOLDS


def test_audit_treats_fold_minus_one_as_training(table):
    fold = np.where(sample_mask(table, 0.8), -1, get_chromosome_numbers(table) % 2)
    row = audit_scores(table, {"fold_column": "fold"}, score=simulate_scores(table, 2), fold=fold)
    assert row["status"] == "leak" and row["shared_promoter"] > 0.9
    assert row["smoothed_auroc"] > 0.8


@pytest.mark.parametrize("options", [{"fold_column": "fold"}, CHROMOSOME_SPLIT])
def test_audit_cannot_verify_file_of_only_test_rows(table, options):
    columns = {"score": simulate_scores(table, 3), "fold": get_chromosome_numbers(table) % 2}
    row = audit_scores(table, options, sample_mask(table, 0.3), **columns)
    assert row["status"] == "unknown" and not row["beats_baselines"]


def test_audit_reports_leak_if_no_row_is_held_out(table):
    columns = {"score": simulate_scores(table, 3), "held_out": 0 * table["label"]}
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, **columns))
    row = findings.to_row()
    assert (row["status"], row["beats_baselines"]) == ("leak", None)
    assert findings.split.is_declared_training


def test_audit_rejects_copy_of_labels(table):
    for score in (table["label"], simulate_scores(table, 4)):
        assert audit_scores(table, CHROMOSOME_SPLIT, score=score)["skill"] == "unknown"


def test_audit_rejects_function_of_distance():
    table = simulate_benchmark()
    proximity = -abs(np.log((table["promoter_start"] - table["enhancer_start"]) / 80_000))
    table["label"] = (proximity + 0.1 * simulate_scores(table, 0) > -0.05).astype(int)
    epitool.convert(write_columns("x.tsv", table))
    row = audit_scores(table, CHROMOSOME_SPLIT, score=proximity)
    assert row["auprc"] > 1.5 * row["distance_auprc"]
    assert (row["beats_baselines"], row["explained_by"]) == (False, "geometry")


@pytest.mark.parametrize("noise_scale", [0, 1.5])
def test_audit_rejects_row_count_of_element(noise_scale):
    table = simulate_benchmark()
    enhancer = np.arange(len(table["label"])) // 5
    has_positive = np.bincount(enhancer, table["label"])[enhancer] > 0
    mask = np.where(has_positive, table["label"] == 1, sample_mask(table, 0.95))
    table = convert_subset(table, mask)
    row_count = np.bincount(enhancer[mask])[enhancer[mask]]
    score = -row_count + noise_scale * simulate_scores(table, 0)
    row = audit_scores(table, CHROMOSOME_SPLIT, score=score)
    assert row["auprc"] > 2 * row["geometry_auprc"]
    assert row["beats_baselines"] is False and row["best_baseline"] in ("imitation", "density")


@pytest.mark.parametrize("options", [CHROMOSOME_SPLIT, {"fold_column": "other"}, {}])
def test_audit_reports_leak_in_unselected_fold_column(table, options):
    columns = {
        "score": simulate_scores(table, 2),
        "fold": np.random.default_rng(0).integers(0, 10, len(table["label"])),
        "other": get_chromosome_numbers(table),
    }
    findings = get_findings(import_columns(table, options, **columns))
    row = findings.to_row()
    assert (row["status"], row["beats_baselines"]) == ("leak", None)
    assert findings.split.leaking_column == "fold" and "'fold'" in row["split_verdict"]


def test_audit_accepts_clean_folds_or_fold_changes_in_fold_column(table):
    for fold in (get_chromosome_numbers(table) % 3, simulate_scores(table, 0)):
        row = audit_scores(table, CHROMOSOME_SPLIT, score=simulate_scores(table, 2), fold=fold)
        assert (row["status"], row["beats_baselines"]) == ("clean", True)


@pytest.mark.parametrize("options", [CHROMOSOME_SPLIT, {"fold_column": "split"}])
@pytest.mark.parametrize("status", ["leak", "clean"])
def test_audit_checks_training_rows_that_match_no_pair(options, status):
    table = simulate_benchmark(chromosomes=24)
    is_test = sample_mask(table, 0.5) if status == "leak" else get_chromosome_numbers(table) > 12
    convert_subset(table, is_test)
    split = np.where(is_test, "test", "train")
    row = audit_scores(table, options, score=simulate_scores(table, 2), split=split)
    assert row["status"] == status


def test_audit_checks_training_rows_of_other_cell_line(table):
    cell = np.repeat(["x", "y"], len(table["label"]))
    table = duplicate_rows(table) | {"cell": cell, "split": np.where(cell == "x", "test", "train")}
    row = audit_scores(table, CHROMOSOME_SPLIT, score=simulate_scores(table, 2))
    assert (row["status"], row["shared_promoter"]) == ("leak", 1)


@pytest.mark.parametrize("placeholder", ["NA", "0"])
def test_audit_rejects_list_selected_by_label(table, placeholder):
    is_listed = (table["label"] == 1) | sample_mask(table, 0.2)
    score = np.where(is_listed, np.exp(simulate_scores(table, 0)).astype(str), placeholder)
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, score=score))
    row = findings.to_row()
    assert row["auprc_difference_low"] > 0 and row["skill"] == "unknown"
    assert findings.run.artifact is ScoreArtifact.PAIR_SELECTION
    assert row["tied"] == pytest.approx(1 - is_listed.mean())
    assert f"{row['tied']:.0%}" in row["run_verdict"]


def test_audit_accepts_thresholded_list_with_ranking_skill(table):
    score = simulate_scores(table, 2)
    score = np.where(score > 0.5, score, np.nan)
    assert audit_scores(table, CHROMOSOME_SPLIT, score=score)["beats_baselines"]


def test_audit_detects_sampling_density_shortcut():
    table = simulate_benchmark(loci=12)
    table["label"] = (np.arange(len(table["label"])) // 40 % 6 == 0) * 1
    table = convert_subset(table, (table["label"] == 1) | sample_mask(table, 0.4))
    positions = np.array([table["enhancer_start"], table["promoter_start"]])
    positions = positions + 1e9 * get_chromosome_numbers(table)
    distances = abs(positions[:, :, None] - positions[:, None]).max(0)
    with Store(None) as store:
        pairs = read_pairs(store.get(CELLS, "x"))
    assert np.array_equal(count_neighbors(pairs, 22_000), (distances <= 22_000).sum(1))
    score = (distances <= 20_000).sum(1) + simulate_scores(table, 0)
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, score=score))
    row = findings.to_row()
    assert row["auprc"] > 2 * row["geometry_auprc"] and row["beats_baselines"] is False
    assert findings.benchmark.is_explained_by_density
    [split_row] = epitool.audit()
    assert "geometry" in split_row["explained_by"]
    assert f"{row['density_auprc']:.3f}" in split_row["benchmark_verdict"]


def test_audit_rejects_scores_that_exploit_sampling_density():
    table = simulate_benchmark(loci=12)
    is_dense = np.arange(len(table["label"])) // 40 % 6 == 0
    table["label"] = (is_dense & (simulate_scores(table, 0, seed=5) > -0.5)) * 1
    mask = is_dense | sample_mask(table, 0.3)
    convert_subset(table, mask)
    score = 5 * is_dense + simulate_scores(table, 1)
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, mask, score=score))
    row = findings.to_row()
    assert row["auprc_difference_low"] > 0 and row["skill"] == "unknown"
    assert findings.run.artifact is ScoreArtifact.SAMPLING_DENSITY


def compute_promoter_mean_label(table):
    promoter = np.unique(table["promoter_name"], return_inverse=True)[1]
    return np.bincount(promoter, table["label"])[promoter] / 8 + 0.01 * simulate_scores(table, 0)


def test_audit_rejects_promoter_mean_label_as_score(table):
    score = compute_promoter_mean_label(table)
    findings = get_findings(import_columns(table, CHROMOSOME_SPLIT, score=score))
    assert findings.to_row()["skill"] == "unknown"
    assert findings.run.artifact is ScoreArtifact.ELEMENT_LABELS


@pytest.mark.parametrize(
    "compute_feature",
    [compute_promoter_mean_label, lambda table: 1 - table["label"]],
    ids=["promoter_mean_label", "inverted_label"],
)
def test_audit_reports_feature_that_encodes_labels(compute_feature):
    table = simulate_benchmark()
    path = write_columns("x.tsv", table, y=compute_feature(table), z=simulate_scores(table, 1))
    epitool.convert(path, feature_columns=["y", "z"])
    [row] = epitool.audit(epitool.train("targetfinder", trees=SMALL_FOREST)[0]["run"])
    assert (row["status"], row["revealing_columns"]) == ("leak", "y")
    assert row["beats_baselines"] is None
    [split_row] = epitool.audit()
    assert (split_row["explained_by"], split_row["revealing_columns"]) == ("a feature column", "y")


def test_audit_reports_too_little_data_for_few_loci():
    table = simulate_benchmark(chromosomes=1, loci=4)
    epitool.convert(write_columns("x.tsv", table))
    row = audit_scores(table, {"split": "locus"}, score=simulate_scores(table, 3))
    assert (row["skill"], row["beats_baselines"]) == ("too little data", None)
    assert row["auprc_difference_low"] is None


def test_audit_compares_propensities_with_shuffled_labels():
    table = simulate_benchmark()
    random_label = sample_mask(table, 0.08)[::-1] * 1
    path = write_columns("shuffled.tsv", table, sample_mask(table, 0.25), label=random_label)
    epitool.convert(path)
    enhancer, gene = np.divmod(np.arange(len(random_label)), 5)
    planted_label = ((enhancer % 3 == 0) & (gene < 2)) * 1
    epitool.convert(write_columns("planted.tsv", table, label=planted_label))
    planted, shuffled = epitool.audit()
    assert shuffled["exact_propensity_auroc"] > 0.95
    assert "elements" not in shuffled["explained_by"]
    assert "elements" in planted["explained_by"]


def test_audit_reports_leak_through_other_cell_line():
    table = duplicate_rows(simulate_benchmark())
    cell = np.repeat(["liver", "lung"], len(table["label"]) // 2)
    fold = (get_chromosome_numbers(table) + (cell == "lung")) % 2
    path = write_columns("pairs.tsv", table, cell=cell, fold=fold)
    epitool.convert(path)
    epitool.split("external", table=path)
    liver, lung = epitool.audit(split="external")
    assert liver["status"] == lung["status"] == "leak"
    assert "lung" in liver["split_verdict"]
    assert epitool.audit(split="external", cells=["liver"])[0]["status"] == "clean"


def test_audit_reports_leak_through_flanks():
    table = simulate_benchmark(chromosomes=3, gap=175_000)
    path = write_columns("x.tsv", table, fold=np.arange(len(table["label"])) // 40 % 2)
    epitool.convert(path)
    epitool.split("adjacent", table=path)
    epitool.compute_features("context", tracks=write_track_manifest())
    [run] = epitool.train("context", Training(split="adjacent", fold=0), trees=SMALL_FOREST)
    [row] = epitool.audit(run["run"])
    assert (row["status"], row["shared_span"], row["shared_flank"]) == ("leak", 0, 1)


def test_audit_ignores_span_for_single_element_baseline():
    starts = np.arange(100_000, 500_000, 9_000)
    convert_nested_pairs(starts, starts % 4000 == 0)
    epitool.compute_features("epw", tracks=write_track_manifest())
    runs = epitool.propensity(["enhancer", "window"], Training(split="locus"), trees=SMALL_FOREST)
    assert [epitool.audit(run["run"])[0]["status"] for run in runs] == ["clean", "leak"]


def test_audit_status_depends_on_model_inputs():
    starts = np.arange(10**4, 4 * 10**5, 10**4)
    convert_nested_pairs(starts, starts % 3 == 0, null_genome=True)
    runs = {"cnn": train_tiny(None, "x", split="locus")}
    for name in ("ep", "epw"):
        epitool.compute_features(name, tracks=write_track_manifest())
        training = Training(features=name, split="locus")
        runs[name] = epitool.train("targetfinder", training, trees=SMALL_FOREST)
    statuses = {name: epitool.audit(rows[0]["run"])[0]["status"] for name, rows in runs.items()}
    assert statuses == {"cnn": "clean", "ep": "clean", "epw": "leak"}
    assert epitool.audit(split="locus")[0]["shared_span"] == 1


def test_audit_counts_pretraining_as_training():
    for name, shift in (("x", 0), ("y", 5)):
        rows = [
            ["chr1", start + shift, start + shift + 9, "chr1", start + 9000, start + 9009, label]
            for start in range(0, 10**7, 10**5)
            for label in [start % 3 == 0]
        ]
        epitool.convert(write_pairs(f"{name}.tsv", rows), null_genome=True)
    [single] = train_tiny(None, "x", split="random")
    [pretrained] = train_tiny(
        None, "x", protocol="pretrain-others", network={"pretrain_epochs": 1}, split="random"
    )
    assert epitool.audit(single["run"])[0]["status"] == "clean"
    assert epitool.audit(pretrained["run"])[0]["shared_promoter"] > 0.5


def test_audit_subsamples_only_negatives_for_learned_baseline(store, monkeypatch):
    from epitool.models.trees import histogram_boosting

    training = Training(("a",), fold="0")
    [row] = epitool.train("targetfinder", training, trees=TreeSettings(trees=3))
    labels = []
    train_model_text = histogram_boosting.train_model_text

    def record_labels(values, label, *args, **kwargs):
        labels.append(label)
        return train_model_text(values, label, *args, **kwargs)

    monkeypatch.setattr(histogram_boosting, "train_model_text", record_labels)
    epitool.audit(row["run"])
    all_labels = labels[-1]
    monkeypatch.setattr(run_audit, "_MAX_LEARNED_PAIRS", (len(all_labels) + row["pairs"]) // 2)
    epitool.audit(row["run"])
    negative_fraction, positive_fraction = np.bincount(labels[-1]) / np.bincount(all_labels)
    assert positive_fraction == 1 and 0.4 < negative_fraction < 0.6


def test_pooled_uninformative_baseline_scores_at_chance():
    table = simulate_benchmark(chromosomes=3)
    positive_fraction = 0.3 / get_chromosome_numbers(table) ** 2
    epitool.convert(write_columns("x.tsv", table, label=sample_mask(table, positive_fraction) * 1))
    [row] = epitool.propensity(["smoothed"])
    assert row["auroc"] == row["product_auroc"] == row["nearest_auroc"] == 0.5
    assert row["geometry_auroc"] == pytest.approx(0.5, abs=0.1)


def test_f1_weights_negatives_by_sampling_rate():
    table = simulate_benchmark(chromosomes=4)
    epitool.convert(write_columns("x.tsv", table, negative_rate=np.full(len(table["label"]), 0.1)))
    epitool.compute_features("context", tracks=write_track_manifest())
    [row] = epitool.train("context", Training(fold=0), trees=SMALL_FOREST)
    with Store(None) as store:
        scores = read_run_scores(store, store.get(RUNS, row["run"]), "x")
    label = table["label"][scores.held_out_mask]
    predicted = scores.compute_predictions()[scores.held_out_mask]
    assert row["f1"] == pytest.approx(f1_score(label, predicted, sample_weight=10 - 9 * label))
    assert row["f1"] < f1_score(label, predicted)
