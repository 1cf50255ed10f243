"""`compare`, and the plot and report of many samples."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import epitool
from epitool.linking import quality
from epitool.report import sample_figures, sample_page
from epitool.sample.candidates import Candidates
from tests import screens
from tests.support import expect_error, get_log_codes, get_log_message, parse_tsv, run_command
from tests.tools.simulated_replicates import simulate_counts

NAMES = ["A1", "A2", "A3", "B1", "B2", "B3"]
STATISTICS = ["score", "other_score", "log2_fold_change", "specificity", "p_value", "fdr"]
LINK_KEY = ["enhancer_name", "gene"]
GENE = "ACTB"
MARKUP = '<script>alert("$x$")</script>'


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    """Counts of two groups. In group A, the elements near `GENE` are 8 times as accessible."""
    directory = tmp_path_factory.mktemp("compare")
    sample = screens.simulate_sample()
    screens.write_sample(sample, directory)
    candidates = Candidates.from_sample(sample)
    elements = candidates.elements.intervals
    site = candidates.start_sites[candidates.genes.symbol == GENE]
    distances = np.where(elements.chrom == site.chrom[0], abs(elements.midpoint - site.start), 1e9)
    planted = np.argsort(distances)[:4]
    abundance = candidates.elements.signal.copy()
    abundance[planted] = 5
    fold_changes = np.ones((len(elements), 6))
    fold_changes[planted, :3] = 8
    values = simulate_counts(0, [40, 40, 40, 120, 120, 120], 0.01, fold_changes, abundance)
    columns = {"Geneid": [f"peak{index}" for index in range(len(elements))], "Chr": elements.chrom}
    columns |= {"Start": elements.start + 1, "End": elements.end, **dict(zip(NAMES, values.T))}
    counts = pd.DataFrame(columns)
    counts.to_csv(directory / "counts.tsv", sep="\t", index=False)
    sheet = pd.DataFrame({"sample": NAMES, "group": [name[0] for name in NAMES]})
    sheet.to_csv(directory / "groups.csv", index=False)
    return directory, counts, set(counts["Geneid"][planted])


@pytest.fixture(scope="module")
def inputs(experiment):
    directory = experiment[0]
    return {
        "counts": directory / "counts.tsv",
        "samples": directory / "groups.csv",
        "genes": directory / "genes.bed",
    }


def compare(inputs, **options):
    return epitool.compare_samples(**inputs | options).to_pandas()


def read_svg_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_compare_finds_planted_links(experiment, inputs):
    rows = compare(inputs)
    assert set(rows["enhancer_name"]) == experiment[2]
    assert set(rows["group"]) == {"A"}
    assert (rows["fdr"] < 0.05).all()
    assert rows["log2_fold_change"].between(2.4, 3.6).all()
    assert rows["specificity"].is_monotonic_decreasing
    assert [rows.columns[0], *rows.columns[-6:]] == ["group", *STATISTICS]


def test_compare_finds_planted_gene(inputs):
    rows = compare(inputs, by="gene")
    assert list(rows.columns) == ["group", "gene", "gene_id", *STATISTICS]
    assert rows.loc[0, ["group", "gene"]].tolist() == ["A", GENE]
    assert (rows["fdr"] < 0.05).all()


def test_compare_scores_are_group_means_of_link_scores(inputs):
    matrix = epitool.link(**inputs, style="matrix").to_pandas().set_index(LINK_KEY)
    rows = compare(inputs, everything=True)
    assert len(rows) == 2 * len(matrix)
    rows = rows[rows["group"] == "A"].set_index(LINK_KEY).loc[matrix.index]
    np.testing.assert_allclose(rows["score"], matrix[NAMES[:3]].mean(axis=1), rtol=1e-4)
    np.testing.assert_allclose(rows["other_score"], matrix[NAMES[3:]].mean(axis=1), rtol=2e-4)


@pytest.mark.parametrize("by", ["link", "gene"])
def test_compare_without_replicates_claims_no_significance(inputs, by, caplog):
    rows = compare(inputs, contrast="A1,B2", by=by)
    assert GENE in set(rows["gene"][rows["group"] == "A1"])
    assert rows[["p_value", "fdr"]].isna().all(axis=None)
    assert "no significance" in get_log_message(caplog, "comparison_test")


def test_compare_replicates_gives_empty_table_with_columns(inputs):
    rows = compare(inputs, contrast=("B1", "B2"))
    assert rows.empty
    assert list(rows.columns[-6:]) == STATISTICS


@pytest.mark.parametrize("by", ["link", "gene"])
def test_gene_option_changes_no_value(inputs, by):
    rows = compare(inputs, by=by, everything=True)
    expected = rows[rows["gene"] == GENE].reset_index(drop=True)
    pd.testing.assert_frame_equal(compare(inputs, by=by, everything=True, gene=GENE), expected)


def test_threshold_above_all_scores_gives_no_rows(inputs):
    assert compare(inputs, threshold=2, by="gene", everything=True, report="empty.html").empty
    assert "No link is specific" in Path("empty.html").read_text()


def test_compare_omits_chromosome_that_one_sample_lacks(experiment, inputs, caplog):
    counts = experiment[1].copy()
    counts.loc[counts["Chr"] == "chr14", "B1"] = 0
    rows = compare(inputs, counts=counts, everything=True)
    assert set(rows["enhancer_chrom"]) == {"chr9", "chr10", "chr12"}
    assert re.search("chr14.*B1", get_log_message(caplog, "uncompared_elements"))


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"contrast": "A,C"}, "unknown_sample"),
        ({"contrast": "A,A"}, "unknown_sample"),
        ({"contrast": ["A"]}, "unknown_sample"),
        ({"samples": pd.DataFrame({"sample": NAMES, "group": "A"})}, "too_few_groups"),
        ({"by": "element"}, "invalid_choice"),
        ({"plot": "locus.png"}, "ambiguous_gene"),
        ({"report": "report.pdf"}, "invalid_extension"),
        ({"gene": "ABSENT"}, "unknown_gene"),
    ],
)
def test_compare_rejects_invalid_options(inputs, options, code):
    with expect_error(code):
        compare(inputs, **options)


@pytest.mark.parametrize("function", [epitool.link, epitool.compare_samples])
def test_plot_names_samples_and_assembly(inputs, function):
    function(**inputs, gene=GENE, plot="locus.svg", assembly="hg19", validate=False)
    texts = read_svg_texts(Path("locus.svg").read_text())
    assert [text for text in texts if text in NAMES] == NAMES
    assert {GENE, "chr9 (kb, hg19)", "10%", "100%"} <= set(texts)


def test_report_is_self_contained_and_escapes_names(experiment, inputs):
    counts = experiment[1].rename(columns={"A1": MARKUP}).drop(columns=["A2", "A3", "B2", "B3"])
    epitool.link(counts=counts, genes=inputs["genes"], report="links.html")
    page = Path("links.html").read_text()
    assert "<script" not in page
    assert all(re.match("data:|#", target) for target in re.findall('(?:src|href)="?(.{5})', page))
    titles = ["Sample quality", "Sample similarity", "Specific links", "Top genes", "Definitions"]
    assert re.findall("<h2>(.*?)</h2>", page) == titles
    figures = [read_svg_texts(base64.b64decode(svg)) for svg in re.findall('base64,(.*?)"', page)]
    assert MARKUP in figures[0]
    assert GENE in figures[2]


def test_report_heatmap_shows_fold_change_and_labels_numeric_groups(inputs, monkeypatch):
    figures = []

    def record_heatmap(*arguments):
        figures.append(sample_figures.plot_link_heatmap(*arguments))
        return figures[-1]

    monkeypatch.setattr(sample_page, "plot_link_heatmap", record_heatmap)
    sheet = pd.DataFrame({"sample": NAMES, "group": list("111222")})
    compare(inputs, samples=sheet, report="groups.html")
    percentages = figures[0].axes[0].images[0].get_array()
    assert percentages[:, :3].min() > 50 and percentages[:, 3:].max() < 25
    page = Path("groups.html").read_text()
    assert "<h1>Comparison of 6 samples</h1>" in page
    assert re.findall("<h3>(.*?)</h3>", page) == ["Group 1", "Group 2"]


def test_low_depth_samples_share_one_warning(inputs, monkeypatch, caplog):
    monkeypatch.setattr(quality, "LOW_DEPTH", 10**12)
    compare(inputs, gene=GENE)
    assert list(get_log_codes(caplog)).count("low_depth") == 1
    message = get_log_message(caplog, "low_depth")
    assert all(name in message for name in NAMES)


def test_report_of_one_group_lists_linked_genes(experiment, inputs):
    epitool.link(counts=experiment[1].iloc[:, :5], genes=inputs["genes"], report="links.html")
    page = Path("links.html").read_text()
    assert re.findall("<h2>(.*?)</h2>", page) == ["Sample quality", "Top genes", "Definitions"]


def test_report_does_not_overwrite_other_file(inputs):
    Path("notes.html").write_text("notes")
    with expect_error("output_exists"):
        compare(inputs, report="notes.html")
    assert Path("notes.html").read_text() == "notes"


def test_command_prints_missing_significance_as_na(inputs):
    options = [f"--{name}={path}" for name, path in inputs.items()]
    process = run_command("compare", *options, "--contrast", "A1,B1", "--by", "gene")
    row = parse_tsv(process.stdout)[0]
    assert [row[name] for name in ("group", "gene", "p_value", "fdr")] == ["A1", GENE, "NA", "NA"]
