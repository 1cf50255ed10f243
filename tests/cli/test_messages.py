"""Messages, progress and errors on stderr, and the respelling of Python as flags."""

import ast
import errno
import re

import pytest

import epitool
from epitool.cli import output
from epitool.cli.app import format_error, respell_message, run_command_line
from epitool.cli.output import display_messages
from epitool.runtime.progress import Progress, ProgressGroup, log_series_item, log_warning
from tests.support import ROOT


@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("`ctcf_sites`", "--ctcf-sites"),
        ("`cells`", "--cell"),
        ("`Training.split`", "--split"),
        ("`runs`", "RUNS"),
        ("`replace=True`", "--replace"),
        ("`everything=True`", "--all"),
        ("`channel_check=False`", "--no-channel-check"),
        ('`style="e2g"`', "--format e2g"),
        ('`cells=["a", "b c"]`', "--cell a --cell 'b c'"),
        ('`protocol="pretrain-others"`', "--pretrain-others"),
        ("`Training(all_data=True)`", "--all-data"),
        ("`audit`", "`epitool audit`"),
        ('`fetch("genes")`', "`epitool fetch genes`"),
        (
            '`compute_features("context", tracks=FILE)`',
            "`epitool features --set context --tracks FILE`",
        ),
        ('`train("cnn", Training(split="random"))`', "`epitool train --model cnn --split random`"),
        ("`import_scores(FILE)`", "`epitool evaluate --scores FILE`"),
        ("`overlap_matches()`", "`epitool overlap --list`"),
        ("`export_model(RUN, FILE)`", "`epitool export model RUN --output FILE`"),
    ],
)
def test_respell_message_translates_python(python, expected):
    assert respell_message(f"Pass {python}.", ["link"]) == f"Pass {expected}."


@pytest.mark.parametrize(
    "text", ["`git lfs pull`", "`unknown`", "`unknown=1`", "`f(x)`", "`)`", "a`b"]
)
def test_respell_message_preserves_other_text(text):
    assert respell_message(text, ["link"]) == text


@pytest.mark.parametrize(("command", "expected"), [("convert", "FILES"), ("evaluate", "--scores")])
def test_respell_message_prefers_the_running_command(command, expected):
    assert respell_message("`path`", [command]) == expected


def iter_message_literals():
    """Yield the string literals in the package's errors, warnings and notes."""
    for path in (ROOT / "epitool").rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            name = getattr(getattr(call, "func", None), "id", None)
            if name in ("require", "UserError", "log_info", "log_warning"):
                for node in ast.walk(call):
                    if isinstance(node, ast.Constant) and isinstance(node.value, str):
                        yield path, node.value


def test_messages_name_only_existing_parameters():
    untranslated = [
        (path.name, python)
        for path, text in iter_message_literals()
        for python in re.findall(r"`[\w.]+(?:[=(][^`]*)?`", text)
        if respell_message(python) == python
    ]
    assert not untranslated


def test_messages_outside_cli_name_no_flag():
    flags = [
        (path.name, text)
        for path, text in iter_message_literals()
        if "cli" not in path.relative_to(ROOT).parts and re.search(r"(^|\s)--[a-z]", text)
    ]
    assert not flags


def test_error_names_flag_and_code(capsys):
    assert run_command_line(["pairs", "--enhancers=a", "--promoters=b", "--loop-fdr=0.1"]) == 1
    assert re.fullmatch(
        r"Error: --loop-fdr .* --loops.* \[unused_option\]\n", capsys.readouterr().err
    )


def test_warning_is_respelled_and_has_its_code(capsys):
    with display_messages(respell_message):
        log_warning("Pass `replace=True`.", code="name_conflict")
    assert capsys.readouterr().err == "Warning: Pass --replace. [name_conflict]\n"


def test_repeated_message_is_printed_once(capsys):
    with display_messages():
        for text in ("same", "other", "same"):
            log_warning(text, code="example")
    assert capsys.readouterr().err == "Warning: same [example]\nWarning: other [example]\n"


def test_long_series_is_truncated_with_a_count(capsys):
    with display_messages():
        for number in range(30):
            log_series_item("read as BED", f"file {number}")
    assert capsys.readouterr().err.splitlines()[-2:] == ["file 7", "And 22 more: read as BED."]


@pytest.mark.parametrize(("is_terminal", "line_count"), [(True, 1), (False, 3)])
def test_terminal_overwrites_interim_progress(is_terminal, line_count, monkeypatch, capsys):
    monkeypatch.setattr(output.sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(output, "_get_stderr_width", lambda: 80)
    progress = Progress("cnn", 3, "pairs")
    with display_messages():
        for epoch in (1, 2, 3):
            progress.completed = epoch
            progress.log_state(f"epoch {epoch}", persistent=True)
    text = capsys.readouterr().err
    assert (text.count("\n"), text.count("epoch")) == (line_count, 3)


def test_progress_group_estimates_total_remaining_time(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr("epitool.runtime.progress.time.monotonic", lambda: clock[0])
    group = ProgressGroup("Fit", {"a": 1, "b": 4, "c": 5})
    with group.track_step("cached", "skipped"):
        pass
    with group.track_step("a", "small"):
        clock[0] = 60
    with group.track_step("b", "large"):
        progress = Progress("large", 100, "pairs")
        clock[0] = 180
        progress.advance(50)
    assert caplog.messages == [
        "Fit 1 of 3: small",
        "Fit 2 of 3, 9 min left: large",
        "Fit 2 of 3, 7 min left: large: 50 of 100 pairs, 0.4 pairs/s",
    ]


def test_progress_estimate_excludes_startup_time(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr("epitool.runtime.progress.time.monotonic", lambda: clock[0])
    progress = Progress("Scoring", 1100, "genes")
    for clock[0], amount in [(10, 100), (11, 10), (12, 190)]:
        progress.advance(amount)
    assert ["left" in message for message in caplog.messages] == [False, False, True]
    assert caplog.messages[-1].endswith(", 8 s left")


@pytest.mark.parametrize(
    ("total", "expected"), [(None, "1 gene,"), (1, "1 of 1 gene,"), (2, "1 of 2 genes,")]
)
def test_progress_unit_agrees_with_count(total, expected, caplog):
    progress = Progress("Scoring", total, "genes")
    progress.advance(1)
    progress.log_state()
    assert expected in caplog.messages[-1]


def test_progress_group_gives_no_estimate_during_warmup():
    group = ProgressGroup("Fit", {"baseline": 1, "trees": 1000})
    with group.track_step("baseline", "small"):
        pass
    assert group.format_status(2) == "Fit 2 of 2"


def test_train_counts_the_uncached_fits_of_all_runs(store, caplog):
    trees = epitool.TreeSettings(trees=2)
    epitool.train("targetfinder", epitool.Training(("a",), fold="0"), trees=trees)
    caplog.clear()
    epitool.train("targetfinder", epitool.Training(("a", "b")), trees=trees)
    counts = re.findall(r"Fit (\d+) of (\d+)", caplog.text)
    assert sorted(counts) == [(str(number), "9") for number in range(1, 10)]


@pytest.mark.parametrize(
    ("error_number", "hint"),
    [(errno.ENOSPC, "space"), (errno.EMFILE, "ulimit -n"), (errno.EACCES, "permissions")],
)
def test_format_error_gives_hint_for_errno(error_number, hint):
    text = format_error(OSError(error_number, "It failed", "a.tsv"))
    assert text.startswith("Error: a.tsv: It failed.") and hint in text


def test_format_error_gives_no_hint_without_errno():
    text = format_error(OSError("libgomp.so.1 is missing"))
    assert text == "Error: libgomp.so.1 is missing. [os_error]"
