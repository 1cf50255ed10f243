import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import epitool
from epitool import Training, TreeSettings
from epitool.audit.run_audit import audit_run
from epitool.cli.commands.audit import render_audits
from epitool.cli.terminal import Terminal
from epitool.report.answers import build_answers
from epitool.report.curves import build_comparisons, plot_curves
from epitool.report.run_locus import GenomicRegion, build_locus_section
from epitool.report.style import use_figure_style
from epitool.sample.sample import Sample
from epitool.store.records import RUNS
from epitool.store.store import Store
from epitool.training.held_out_scores import read_run_scores
from tests.support import expect_error

SMALL_FOREST = TreeSettings(trees=3)


def extract_texts(svg):
    return {element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")}


def build_audit_row(**overrides):
    row = {"run": "r", "cell": "c", "split": "s", "revealing_columns": None}
    row |= {"status": "clean", "explained_by": "neither"}
    row |= {"skill": "beats baselines", "beats_baselines": True}
    row |= {"split_verdict": "Clean: one.", "benchmark_verdict": "Two.", "run_verdict": "Three."}
    return row | overrides


def audit_runs(store, rows):
    runs = store.select(RUNS, [row["run"] for row in rows])
    return [audit_run(store, read_run_scores(store, run, "a"), 0) for run in runs]


def test_write_report_embeds_every_figure_with_names_escaped(store, simulation_directory):
    name = "<script>$\\x$"
    genes_path = simulation_directory / "a.genes.bed"
    epitool.convert(simulation_directory / "a.tsv", cells=[name])
    epitool.compute_features("epw", cells=[name], tracks=simulation_directory / "a.tracks.csv")
    epitool.train("targetfinder", Training((name, "b"), fold="0"), trees=SMALL_FOREST)
    files = epitool.write_report(
        genes=genes_path, figures="figures", figure_format="svg", cells=[name, "b"]
    )
    page = Path("report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.findall("href=#(\\w+)", page) == re.findall("<section id=(\\w+)", page)

    images = re.findall('src="data:image/svg\\+xml;base64,([^"]*)"', page)
    assert len(images) == page.count("src=") == len(files) - 1 == 8
    assert len(list(Path("figures").iterdir())) == 8
    texts = [extract_texts(base64.b64decode(image)) for image in images]
    assert {"AUPRC", "Tested on", "Run", name} <= texts[2]
    genes = {line.split("\t")[3] for line in genes_path.read_text().splitlines()}
    assert {"CTCF", "positive pair"} <= texts[-1] and genes & texts[-1]


def test_write_report_puts_results_first_and_definitions_last(store):
    [row] = epitool.propensity(["distance"], Training(("a",)))
    epitool.write_report(cells="a")
    page = Path("report.html").read_text()
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert (headings[0], headings[-1]) == ("Verdict", "Definitions")
    assert page.index(f"<td>{row['auprc']:.3f}</td>") < page.index("<nav>")
    assert page.index("<dt>") > page.rindex("<h2>")


@pytest.mark.parametrize("path", ["report.html", "out/01-Precision-recall-and-ROC-curves.png"])
def test_write_report_preserves_existing_user_file(store, path):
    epitool.propensity(["distance"], Training(("a",)))
    Path("out").mkdir()
    Path(path).write_text("user content")
    with expect_error("output_exists", Path(path).name, "replace"):
        epitool.write_report(figures="out", cells=["a"])
    assert Path(path).read_text() == "user content"
    assert {*Path().glob("*.html"), *Path("out").iterdir()} == {Path(path)}


def test_write_report_rejects_figure_format_without_directory():
    with expect_error("unused_option", "`figure_format`", "`figures`"):
        epitool.write_report(figure_format="pdf")


def test_locus_caption_discloses_selection_of_default_region(store):
    rows = epitool.train("targetfinder", Training(("a",), fold="0"), trees=SMALL_FOREST)
    with Store(store) as opened_store, use_figure_style():
        audits = audit_runs(opened_store, rows)
        [default] = build_locus_section(opened_store, audits, None, Sample()).figures
        axis = default.figure.axes[-1]
        region = GenomicRegion(axis.get_xlabel().split()[0], *map(int, axis.get_xlim()))
        [explicit] = build_locus_section(opened_store, audits, region, Sample()).figures
    assert "highest-scoring" in default.caption
    assert "highest-scoring" not in explicit.caption


def test_plot_curves_compares_runs_of_one_split_on_shared_pairs(store):
    [all_folds] = epitool.propensity(["distance"], Training(("a",)))
    [one_fold] = epitool.propensity(["smoothed"], Training(("a",), fold="0"))
    [other_split] = epitool.propensity(["distance"], Training(("a",), split="random"))
    with Store(store) as opened_store:
        audits = audit_runs(opened_store, [all_folds, one_fold, other_split])
    shared, separate = build_comparisons(audits)
    assert list(shared.runs) == [all_folds["run"], one_fold["run"]]
    assert list(separate.runs) == [other_split["run"]]
    assert len(shared.label) == one_fold["pairs"] and one_fold["chance"] != all_folds["chance"]

    with use_figure_style():
        figure = plot_curves([shared])
        figure.draw_without_rendering()
    pr_axis, _, legend_axis = figure.axes
    legend = legend_axis.get_legend()
    for artist in (pr_axis.xaxis.label, legend):
        assert all(figure.bbox.contains(*corner) for corner in artist.get_window_extent().corners())
    assert pr_axis.lines[-1].get_ydata()[0] == pytest.approx(one_fold["chance"])
    styles = [(line.get_color(), line.get_marker()) for line in legend.get_lines()]
    assert len(set(styles)) == len(styles) == len(shared.runs) + len(shared.baselines) + 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"skill": "does not beat baselines", "beats_baselines": False},
        {"skill": "does not beat baselines", "beats_baselines": False, "auprc_difference": 0.1},
        {"skill": "too little data", "beats_baselines": None},
        {"status": "leak"},
        {"status": "unknown"},
        {"revealing_columns": "y"},
    ],
)
def test_build_answers_rates_only_leak_free_skill_as_good(overrides):
    def get_severities(row):
        return [answer.severity for answer in build_answers(row)]

    assert get_severities(build_audit_row()) == ["plain", "plain", "good"]
    assert "good" not in get_severities(build_audit_row(**overrides))


def test_render_audits_prints_each_answer_above_its_explanation(capsys):
    row = build_audit_row()
    render_audits(Terminal(), [row])
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert lines[1:7:2] == [f"{answer.question} {answer.summary}" for answer in build_answers(row)]
    assert lines[2:7:2] == ["One.", "Two.", "Three."]
