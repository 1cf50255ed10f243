"""What a terminal shows of each command's result."""

import re
import sys

import pytest

import epitool
from epitool.cli.app import run_command_line
from epitool.cli.commands.evaluate import render_scores
from epitool.cli.commands.info import render_entries
from epitool.cli.commands.split import render_folds
from epitool.cli.terminal import Terminal, render_all_columns, render_pairs
from tests.support import parse_tsv, write_pairs


@pytest.fixture(params=[80, 120])
def screen_reader(request, monkeypatch, capsys):
    """A function that returns the lines drawn so far, after checking that they fit the width."""
    monkeypatch.setenv("COLUMNS", str(request.param))

    def read_lines():
        lines = capsys.readouterr().out.splitlines()
        assert max(map(len, lines)) <= request.param
        return lines

    return read_lines


def build_score_row(run, auprc):
    counts = {"run": run, "cell": "K562", "split": "chromosome", "pairs": 41477, "positives": 1977}
    metrics = {"auroc": 0.9, "auprc": auprc, "auprc_low": 0.1, "auprc_high": 0.9, "chance": 0.048}
    return counts | metrics | {"product_auprc": 0.04, "nearest_auprc": 0.07, "distance_auprc": None}


def test_render_scores_lists_a_single_row(screen_reader):
    render_scores(Terminal(), [build_score_row("mine", 0.5)])
    values = dict(re.split(r"\s{2,}", line.strip()) for line in screen_reader())
    assert (values["AUPRC"], values["best baseline"]) == ("0.500", "0.070 nearest")


def test_render_scores_shows_chance_and_best_baseline(screen_reader):
    long_name = "targetfinder-K562-epw-random-seed1"
    render_scores(Terminal(), [build_score_row(long_name, 0.5), build_score_row("b", 0.25)])
    constant_columns, _, _, first_row, second_row = screen_reader()
    assert constant_columns.strip() == "cell K562"
    assert first_row.startswith(f"{long_name} ")
    assert {"0.250", "0.048", "0.070", "nearest"} <= set(second_row.split())


def test_render_entries_wraps_details_but_not_names(screen_reader):
    name = "cnn-HeLa-S3-pretrain-others-random-seed10"
    entry = {"kind": "run", "name": name, "details": "word " * 40, "bytes": 2_500_000}
    render_entries(Terminal(), [entry | {"status": "stale: K562 changed"}])
    lines = screen_reader()
    assert lines[2].split()[:3] == [name, "2.5", "MB"]
    assert "stale: K562 changed" in " ".join(" ".join(lines).split())


def test_render_folds_wraps_between_chromosomes(screen_reader):
    names = [f"chr{number}" for number in range(1, 23)]
    fold = {"split": "held", "cell": "K562", "fold": 0, "pairs": 9, "chromosomes": ",".join(names)}
    render_folds(Terminal(), [fold, fold | {"fold": 1, "chromosomes": "chrX"}])
    lines = screen_reader()
    assert re.findall(r"chr\d+", " ".join(lines)) == names
    assert lines[-1].split() == ["held", "K562", "1", "9", "chrX"]


def test_render_all_columns_keeps_every_value_of_a_wide_matrix(screen_reader):
    cells = [f"cell_line_{number}" for number in range(20)]
    render_all_columns(Terminal(), [{"cell": cell} | dict.fromkeys(cells, 77) for cell in cells])
    assert " ".join(screen_reader()).split().count("77") == 400


def test_render_pairs_prioritizes_gene_and_score(screen_reader):
    enhancer = {"enhancer_chrom": "chr1", "enhancer_start": 1000, "enhancer_end": 1500}
    features = {f"feature_{number}": 1.0 for number in range(30)}
    row = enhancer | features | {"gene": "[red]\x1b[2J", "score": 0.75}
    hidden_columns = render_pairs(Terminal(), [row, row])
    values = screen_reader()[-1].split()
    assert (values[0], *values[-2:]) == ("chr1:1000-1500", r"[red]\x1b[2J", "0.750")
    assert "feature_29" in hidden_columns


def render_command(monkeypatch, capsys, command):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command_line(command.split()) == 0
    return capsys.readouterr().out


def test_renderer_does_not_depend_on_column_names(monkeypatch, capsys):
    """The matrix of these cell lines has the columns of the result of `remove`."""
    path = write_pairs("x.tsv", [["chr1", 10, 20, "chr1", 50, 60, 1]])
    for cell in ("kind", "name"):
        epitool.convert(path, cells=cell)
    lines = render_command(monkeypatch, capsys, "overlap").splitlines()
    assert lines[-1].split() == ["name", "1", "1"]


def test_commands_render_their_results(store, monkeypatch, capsys):
    for command, expected in {
        "train --model context --cell a --trees 2 --fold 0 --name r": "best baseline",
        "evaluate r --by promoter": "top_hit",
        "evaluate r --matrix": "AUROC on each",
        "explain r": "contribution",
        "info r": "required_tracks",
        "split --by random --cell a": "positives",
        "export scores r": "score",
        "remove r": "Removed the run r",
    }.items():
        assert expected in render_command(monkeypatch, capsys, command), command


@pytest.mark.parametrize("options", ["", "--all"])
def test_link_shows_highest_scores_without_repeated_coordinates(
    options, simulation_directory, monkeypatch, capsys
):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(simulation_directory)
    command = f"link --peaks a.ATAC.bed --genes a.genes.bed {options}"
    assert run_command_line(command.split()) == 0
    scores = [float(row["score"]) for row in parse_tsv(capsys.readouterr().out)]
    screen = render_command(monkeypatch, capsys, command)
    header, _, *lines = re.sub(r"\x1b\[\d+m", "", screen).splitlines()
    shown_scores = [float(line.split()[header.split().index("score")]) for line in lines]
    assert shown_scores == pytest.approx(sorted(scores, reverse=True)[:40], abs=1e-3)
    assert {line.count("chr") for line in lines} == {1}
