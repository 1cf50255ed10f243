"""Joining external predictions to stored pairs."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, f1_score

import epitool
from epitool.formats.tables.writer import format_tables
from epitool.genome.assemblies import ASSEMBLIES
from tests.benchmark_tables import (
    duplicate_rows,
    get_chromosome_numbers,
    simulate_benchmark,
    simulate_scores,
    write_columns,
)
from tests.support import (
    expect_error,
    get_log_codes,
    get_log_message,
    parse_tsv,
    run_command,
    to_columns,
)

E2G_HEADER = ("chr", "start", "end", "TargetGene")
IGVF_HEADER = ("ElementChr", "ElementStart", "ElementEnd", "GeneSymbol")


@pytest.fixture
def table():
    columns = simulate_benchmark(chromosomes=6)
    epitool.convert(write_columns("x.tsv", columns))
    return columns


def import_score_array(path, *arguments, **options):
    run = epitool.import_scores(path, *arguments, **options)
    return to_columns(epitool.export_scores(run))["score"]


def evaluate_file(path, *arguments, **options):
    return epitool.evaluate([epitool.import_scores(path, *arguments, **options)])[0]


def build_links(table, header):
    """Build three elements per pair: two that overlap its enhancer, and one that abuts it."""
    start = np.concatenate([table["enhancer_start"] + offset for offset in (-100, 300, 500)])
    chrom = np.tile(table["enhancer_chrom"], 3)
    gene = np.tile(table["promoter_name"], 3)
    return dict(zip(header, (chrom, start, start + 200, gene)))


@pytest.mark.parametrize(
    ("header", "column", "options", "aggregate"),
    [
        (E2G_HEADER, "ABC.Score", {}, np.sum),
        (E2G_HEADER, "ENCODE-rE2G.Score", {}, np.mean),
        (IGVF_HEADER, "Score", {"aggregate": "max"}, np.max),
    ],
)
def test_import_scores_aggregates_overlapping_elements(table, header, column, options, aggregate):
    pair_count = len(table["label"])
    values = np.random.default_rng(0).random((3, pair_count))
    is_predicted = np.arange(pair_count) % 3 > 0
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.tile(is_predicted, 3)))
    links = build_links(table, header) | {column: values.ravel()}
    path = write_columns("p.tsv", links, rows, "# Source: x\n")
    expected = np.where(is_predicted, aggregate(values[:2], axis=0), 0)
    assert import_score_array(path, **options) == pytest.approx(expected)


def test_import_scores_counts_irregular_rows(table, caplog):
    pair_count = len(table["label"])
    rows = np.array([*range(pair_count - 1, 2, -1), 5, 0])
    predictions = {name: values[rows] for name, values in table.items()}
    predictions["enhancer_start"][-1] += 1
    row = evaluate_file(write_columns("p.tsv", predictions, score=0.9 * predictions["label"]))
    message = get_log_message(caplog, "unscored_pairs")
    assert all(count in message for count in ("3 missing", "1 duplicate", "1 unmatched"))
    assert (row["pairs"], row["auroc"], row["f1"]) == (pair_count - 3, 1, None)


def test_import_scores_rejects_absent_score_column(table):
    path = write_columns("p.tsv", table, score=simulate_scores(table, 1))
    with expect_error("missing_column", "absent", "`score_column`"):
        epitool.import_scores(path, "absent")


def test_import_scores_prefers_matching_coordinates_to_filename_assembly(caplog):
    table = simulate_benchmark(chromosomes=6)
    epitool.convert(write_columns("x.tsv", table), assembly="hg19")
    score = simulate_scores(table, 1)
    path = write_columns("same.hg38.tsv", table, score=score)
    assert import_score_array(path) == pytest.approx(score)
    assert "filename_assembly_ignored" in get_log_codes(caplog)
    path = write_columns("other.hg38.tsv", build_links(table, E2G_HEADER), Score=np.tile(score, 3))
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        epitool.import_scores(path)


def test_import_scores_prefers_contig_extents_to_filename_assembly():
    table = simulate_benchmark(chromosomes=2)
    epitool.convert(write_columns("x.tsv", table), assembly="hg19")
    lengths = ASSEMBLIES["hg38"].contig_lengths.items()
    end_rows = [(f"chr{name}", length - 900, length - 400, "G") for name, length in lengths]
    links = build_links(table, E2G_HEADER)
    links = {name: np.append(links[name], rows) for name, rows in zip(links, zip(*end_rows))}
    with expect_error("assembly_mismatch", "p.hg19.tsv", "hg38"):
        epitool.import_scores(write_columns("p.hg19.tsv", links, score=links["start"]))


def test_import_scores_matches_start_sites_without_gene_names(table):
    unnamed = {name: values for name, values in table.items() if name != "promoter_name"}
    epitool.convert(write_columns("unnamed.tsv", unnamed))
    score = simulate_scores(table, 1)
    columns = {"Score": np.tile(score, 3), "TargetGeneTSS": np.tile(table["promoter_start"], 3)}
    path = write_columns("p.tsv", build_links(table, E2G_HEADER), **columns)
    assert import_score_array(path, cells=["unnamed"]) == pytest.approx(score)


def test_import_scores_selects_cell_line_named_in_preamble(table):
    epitool.convert("x.tsv", cells=["other"])
    links = build_links(table, IGVF_HEADER) | {"Score": np.tile(simulate_scores(table, 1), 3)}
    path = write_columns("p.tsv", links, preamble="# BiosampleTermName: other\n")
    assert evaluate_file(path)["cell"] == "other"


def test_import_scores_selects_rows_by_cell_type(table):
    epitool.convert("x.tsv", cells=["other"])
    score = np.tile(simulate_scores(table, 1), 3)
    links = duplicate_rows(build_links(table, IGVF_HEADER))
    cell_type = np.repeat(["x_ID_7", "liver"], len(score))
    path = write_columns("p.tsv", links, Score=np.append(score, -score), CellType=cell_type)
    assert import_score_array(path) == pytest.approx(simulate_scores(table, 1))


@pytest.mark.parametrize("style", ["tsv", "bedpe", "e2g", "igvf"])
def test_import_scores_reads_predict_output(table, style):
    [baseline] = epitool.propensity(["geometry"])
    links = epitool.predict(baseline["run"], "x.tsv", style=style)
    Path("p.txt").write_bytes(b"".join(format_tables(links)))
    row = evaluate_file("p.txt", split="chromosome")
    assert row["auprc"] == pytest.approx(baseline["auprc"], abs=0.01)
    assert row["pairs"] == baseline["pairs"]


def test_import_scores_rejects_join_with_too_few_matches(table):
    score = simulate_scores(table, 1)
    shifted_start = table["enhancer_start"] + (np.arange(len(score)) > 3)
    path = write_columns("p.tsv", table, score=score, enhancer_start=shifted_start)
    with expect_error("too_few_matches", " 4 ", len(score)):
        epitool.import_scores(path, join="exact")
    assert import_score_array(path) == pytest.approx(score)


def test_import_scores_rejects_overlaps_at_chance_level(table):
    # The elements of another assembly are displaced like this.
    links = build_links(table, E2G_HEADER)
    start = links["start"] + np.random.default_rng(0).integers(-40_000, 40_000, len(links["start"]))
    score = np.tile(simulate_scores(table, 1), 3)
    path = write_columns("p.tsv", links, start=start, end=start + 500, Score=score)
    with expect_error("matches_at_chance"):
        epitool.import_scores(path)


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_import_scores_ranks_omitted_pairs_last(table, lower_is_better):
    score = simulate_scores(table, 1)
    is_listed = (table["label"] == 0) | (score > 1)
    path = write_columns("p.tsv", table, is_listed, score=-score if lower_is_better else score)
    row = evaluate_file(path, lower_is_better=lower_is_better)
    expected = average_precision_score(table["label"], np.where(is_listed, score, -99))
    assert (row["pairs"], row["auprc"]) == (len(score), pytest.approx(expected))


def test_import_scores_excludes_chromosomes_without_rows(table):
    is_listed = get_chromosome_numbers(table) < 3
    path = write_columns("p.tsv", table, is_listed, score=simulate_scores(table, 1))
    assert evaluate_file(path)["pairs"] == is_listed.sum()


def test_import_scores_requires_threshold_for_f1(table):
    score = np.random.default_rng(0).random(len(table["label"]))
    path = write_columns("p.tsv", table, score=score)
    assert evaluate_file(path)["f1"] is None
    row = evaluate_file(path, threshold=0.2, lower_is_better=True)
    assert row["f1"] == pytest.approx(f1_score(table["label"], score <= 0.2))


def test_import_scores_reads_weights_from_either_table(table):
    score = simulate_scores(table, 1)
    weight = np.random.default_rng(0).random(len(score))
    expected = pytest.approx(average_precision_score(table["label"], score, sample_weight=weight))
    path = write_columns("p.tsv", table, score=score, w=weight)
    assert evaluate_file(path, weight_column="w")["auprc"] == expected
    unweighted = epitool.import_scores(write_columns("q.tsv", table, score=score))
    assert evaluate_file("q.tsv", weight_column="w", weights=path)["auprc"] == expected
    rows = epitool.evaluate([unweighted, epitool.import_scores(path, weight_column="w")])
    assert [(row["auprc"], row["weighted"]) for row in rows] == [(expected, True)] * 2
    assert "weighted" not in epitool.evaluate([unweighted])[0]


def test_import_scores_sums_duplicate_element_once(table):
    links = build_links(table, E2G_HEADER)
    links["ABC.Score"] = np.random.default_rng(0).random(len(links["chr"]))
    expected = import_score_array(write_columns("p.tsv", links))
    rows = np.concatenate([np.arange(len(links["chr"])), np.flatnonzero(table["label"])])
    assert np.array_equal(import_score_array(write_columns("q.tsv", links, rows)), expected)


def test_import_scores_accepts_p_values_only_without_labels(table):
    p_value = np.exp(-simulate_scores(table, 1))
    with expect_error("label_derived_column", "pValue"):
        epitool.import_scores(write_columns("p.tsv", table, pValue=p_value), "pValue")
    del table["label"]
    path = write_columns("q.tsv", table, pValue=p_value)
    assert evaluate_file(path, "pValue", lower_is_better=True)["auroc"] > 0.7


def test_evaluate_omits_benchmark_area_distorted_by_ties(table):
    nearly_constant = np.full(len(table["label"]), 2)
    nearly_constant[table["label"].argmax()] = 3
    nearly_constant[np.flatnonzero(table["label"] == 0)[:2]] = 0, 1
    for score in (nearly_constant, table["label"]):
        assert evaluate_file(write_columns("p.tsv", table, score=score))["benchmark_area"] is None
    row = evaluate_file(write_columns("p.tsv", table, score=simulate_scores(table, 2).clip(1.5)))
    assert row["benchmark_area"] == pytest.approx(row["auprc"], abs=0.05)


@pytest.mark.parametrize("has_names", [True, False])
def test_import_scores_is_independent_of_row_order(has_names):
    """Each start site has two genes. Without their names, their rows are averaged."""
    original = simulate_benchmark(chromosomes=2)
    table = duplicate_rows(original)
    names = original["promoter_name"]
    table["promoter_name"] = np.append(names, np.char.add(names, "-AS"))
    table["label"] = np.append(original["label"], 0 * original["label"])
    epitool.convert(write_columns("x.tsv", table))
    if not has_names:
        del table["promoter_name"]
    table["score"] = table["label"]
    expected = table["label"] if has_names else np.tile(original["label"] / 2, 2)
    for path, step in (("forward.tsv", 1), ("reverse.tsv", -1)):
        score = import_score_array(write_columns(path, table, slice(None, None, step)))
        assert np.array_equal(score, expected)


def test_evaluate_reproduces_abc_on_fulco_pairs(data):
    run_command("convert", data / "crispr/Fulco2019.GRCh38.tsv.gz")
    path = data / "crispr/Fulco2019.GRCh38.abc-predictions.tsv.gz"
    [row] = parse_tsv(run_command("evaluate", "--scores", path).stdout)
    assert int(row["pairs"]) == 3771
    assert float(row["auprc"]) == pytest.approx(0.5990, abs=1e-4)
    assert float(row["benchmark_area"]) == pytest.approx(0.5856, abs=1e-4)


def test_evaluate_reproduces_published_benchmark_areas(data):
    epitool.convert(data / "crispr/K562.GRCh38.tsv.gz")
    path = data / "crispr/K562.GRCh38.peer-scores.tsv.gz"
    expected = {"distanceToTSS": 0.4359, "ABC_dnase_avgHiC": 0.5224, "rE2G_2023_loco": 0.6352}
    for column, area in expected.items():
        row = evaluate_file(path, column, lower_is_better=column == "distanceToTSS")
        assert row["benchmark_area"] == pytest.approx(area, abs=1e-4)
