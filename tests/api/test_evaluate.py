"""Evaluating and comparing runs, and counting the overlap of cell lines."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import epitool
from epitool import Training, TreeSettings
from epitool.store.records import RUNS
from epitool.store.runs import get_fold_fits
from epitool.store.store import Store
from tests.benchmark_tables import simulate_benchmark, write_columns
from tests.support import get_log_codes, get_log_message, to_columns, train_tiny, write_pairs


def test_evaluate_matches_exported_scores_in_every_breakdown(store):
    trees = TreeSettings(trees=30, tune=True)
    run = epitool.train("targetfinder", Training(("a",)), trees=trees)[0]["run"]
    scores = to_columns(epitool.export_scores(run))
    [row] = epitool.evaluate([run])
    assert row["auprc"] == pytest.approx(average_precision_score(scores["label"], scores["score"]))
    assert row["auprc_low"] < row["auprc"] < row["auprc_high"]

    fold_rows = epitool.evaluate([run], by="fold")
    assert row["auroc_sd"] == pytest.approx(np.std([fold["auroc"] for fold in fold_rows], ddof=1))
    fits = get_fold_fits(Store(), Store().get(RUNS, run)).values()
    expected_depths = [fit.record.config.settings.depth for fit in fits]
    assert [fold["depth"] for fold in fold_rows] == expected_depths

    on_chr1 = scores["enhancer_chrom"] == "chr1"
    expected_auroc = roc_auc_score(scores["label"][on_chr1], scores["score"][on_chr1])
    assert epitool.evaluate([run], by="chromosome")[0]["auroc"] == pytest.approx(expected_auroc)
    assert epitool.evaluate([run], by="promoter")[0]["promoters"] > 20


def test_evaluate_matrix_holds_out_same_folds_in_other_cell_lines(store):
    rows = train_tiny(store, None)
    matrix = epitool.evaluate(matrix=True, metrics=["auroc"])
    diagonal = [matrix_row[row["cell"]] for matrix_row, row in zip(matrix, rows)]
    assert diagonal == [row["auroc"] for row in rows]
    a_scores = to_columns(epitool.export_scores("cnn-a"))
    b_scores = to_columns(epitool.export_scores("cnn-a", cells=["b"]))
    assert set(b_scores["enhancer_chrom"]) == set(a_scores["enhancer_chrom"])
    assert matrix[0]["b"] == pytest.approx(roc_auc_score(b_scores["label"], b_scores["score"]))


def test_evaluate_matrix_renames_cell_line_that_collides_with_key_column(caplog):
    for seed, name in enumerate(("train", "cell_train")):
        epitool.convert(write_columns(f"{name}.tsv", simulate_benchmark(seed, chromosomes=3)))
    [run] = epitool.propensity(["distance"], Training(("train",)))
    [row] = epitool.evaluate(matrix=True, metrics="auroc")
    assert row.keys() == {"run", "train", "metric", "cell_train", "cell_cell_train"}
    assert row["train"] == "train"
    assert row["cell_cell_train"] == run["auroc"] != row["cell_train"]
    assert "cell_cell_train" in get_log_message(caplog, "column_renamed")


def test_evaluate_compares_runs_on_shared_pairs(store):
    network = train_tiny(store, "a")[0]["run"]
    trees = epitool.train("context", Training(("a",)), trees=TreeSettings(trees=30))[0]["run"]
    first, second = epitool.evaluate([network, trees])
    assert first["pairs"] == second["pairs"] == second["shared_pairs"]
    assert second["auprc_difference"] == pytest.approx(second["auprc"] - first["auprc"])


def test_overlap_puts_larger_threshold_in_upper_triangle(store):
    low, high, combined = map(epitool.overlap, ([0.2], [0.8], [0.8, 0.2]))
    assert combined[0]["b"] == high[0]["b"] < low[0]["b"] == combined[1]["a"]


def test_overlap_agrees_with_listed_matches(store, caplog):
    counts = epitool.overlap()
    matches = to_columns(epitool.overlap_matches(cells=["a", "b"]))
    assert len(matches["other_row"]) == counts[0]["b"]
    positive_count, column = min((counts[0]["a"], "row"), (counts[1]["b"], "other_row"))
    expected = 100 * len(set(matches[column])) / positive_count
    assert epitool.overlap(percent=True)[0]["b"] == pytest.approx(expected)
    assert "cache_hit" in get_log_codes(caplog)


def test_overlap_reports_matched_positives_separately_from_matches(caplog):
    def convert_positives(name, starts):
        rows = [["chr1", start, start + 100, "chr1", 900_000, 900_100, 1] for start in starts]
        epitool.convert(write_pairs(f"{name}.tsv", rows))

    convert_positives("cell", [1_000, 20_000, 30_000, 40_000])
    convert_positives("other", [1_000, 1_010, 1_020, 50_000, 60_000])
    assert epitool.overlap()[0] == {"cell": "cell", "cell_cell": 4, "other": 3}
    message = get_log_message(caplog, "overlap_summary")
    assert all(value in message for value in ("1 of the 4", "25.00%", "3 matches"))
