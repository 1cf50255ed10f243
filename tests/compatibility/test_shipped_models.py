"""`link` with the shipped models reproduces the output of epitool 0.3.0 on simulated input."""

import csv
import subprocess
import sys

import pytest

from tests.compatibility import scenario

# `link` rounds scores to five significant digits.
SCORE_TOLERANCE = 2e-4


@pytest.fixture(autouse=True)
def _enter_input_directory(input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)


@pytest.mark.parametrize("case", scenario.LINK_CASES)
def test_link_returns_recorded_rows(case, expected):
    recorded = expected["links"][case]
    scores = pytest.approx(recorded["score"], rel=SCORE_TOLERANCE)
    links = scenario.compute_links(case)
    # Later releases append columns.
    assert dict(list(links.items())[: len(recorded)]) == recorded | {"score": scores}


@pytest.mark.parametrize("case", scenario.LINK_CASES)
def test_default_threshold_selects_recorded_row_count(case, expected):
    links = scenario.compute_links(case, everything=False)
    assert len(links["score"]) == expected["link_counts"][case]


def test_link_command_prints_recorded_rows(expected):
    arguments = ["link", "--peaks", "ATAC.bed", "--genes", "genes.bed", "--all"]
    output = subprocess.check_output([sys.executable, "-m", "epitool", *arguments], text=True)
    rows = list(csv.DictReader(output.splitlines(), delimiter="\t"))
    recorded = expected["links"]["regulation"]
    assert list(rows[0])[: len(recorded)] == list(recorded)
    assert [row["gene"] for row in rows] == recorded["gene"]
    scores = [float(row["score"]) for row in rows]
    assert scores == pytest.approx(recorded["score"], rel=SCORE_TOLERANCE)
