"""The command line's options, exit codes, streams, start-up and shutdown."""

import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import epitool
from epitool.cli.app import iter_commands, run_command_line
from tests.support import (
    COMMAND,
    TINY_OPTIONS,
    expect_error,
    parse_tsv,
    read_directory,
    run_command,
    write_pairs,
)
from tests.tools.command_reference import load_commands


def list_imported_modules(*arguments):
    process = run_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def run_main(prelude, *arguments):
    """Run the entry point in a subprocess, after the Python code `prelude`."""
    script = f"{prelude}\nfrom epitool.cli import main\nmain()"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_help_imports_no_heavy_library():
    assert not list_imported_modules("--help") & {"numpy", "torch", "pyarrow", "rich.console"}
    assert not list_imported_modules("train", "--help") & {"numpy", "torch", "pyarrow"}


def test_train_imports_torch_only_to_fit_a_network(store):
    tree_options = ["--model=context", "--trees=2", "--fold=0"]
    assert "torch" not in list_imported_modules("train", "--cell=a", *tree_options)
    assert "torch" in list_imported_modules("train", "--cell=a", *TINY_OPTIONS)
    modules_on_cache_hit = list_imported_modules("train", "--cell=a", *TINY_OPTIONS)
    assert not modules_on_cache_hit & {"torch", "numba", "lightgbm", "sklearn", "pyarrow"}


def test_invalid_input_exits_with_1_and_its_code(store):
    snapshot = read_directory(store)
    path = write_pairs("x.tsv", [["chr1", 1, 2, "chr1", 8, 9, "maybe"]])
    process = run_command("convert", path, exit_code=1)
    table_summary, error = process.stderr.splitlines()
    assert process.stdout == ""
    assert table_summary.startswith("x.tsv")
    assert error.startswith("Error: x.tsv, line 2") and error.endswith(" [invalid_cell]")
    assert read_directory(store) == snapshot


@pytest.mark.parametrize("options", [["--model", "nonsense"], ["--pooled", "--transfer"]])
def test_invalid_usage_exits_with_2(options):
    assert run_command_line(["train", *options]) == 2


def test_audit_strict_exits_with_3_on_leak(store):
    process = run_command("audit", "--split", "random", "--strict", exit_code=3)
    assert parse_tsv(process.stdout)[0]["status"] == "leak"


def test_quiet_json_prints_only_the_result(store):
    process = run_command("audit", "--strict", "--json", "--quiet")
    assert [row["status"] for row in json.loads(process.stdout)] == ["clean"] * 3
    assert process.stderr == ""


def test_unused_common_option_warns(store, capsys):
    assert run_command_line(["info", "--seed=1"]) == 0
    assert "--seed. [unused_option]" in capsys.readouterr().err


@pytest.mark.parametrize("name", list(load_commands()))
def test_repeated_single_valued_option_exits_with_2(name, capsys):
    options = [item for item in load_commands()[name].params if item.param_type_name == "option"]
    flags = [option.opts for option in options if not (option.multiple or option.is_flag)]
    assert flags
    for spellings in flags:
        assert run_command_line([*name.split(), spellings[0], "1", spellings[-1], "2"]) == 2
        assert f"{spellings[0]} takes one value" in capsys.readouterr().err


def test_repeatable_option_collects_its_values(store, capsys):
    assert run_command_line(["export", "pairs", "--cell=a", "--cell", "c", "-q", "-q"]) == 0
    assert {row["cell"] for row in parse_tsv(capsys.readouterr().out)} == {"a", "c"}


def test_commands_cover_the_api_functions():
    functions = {name for command in iter_commands() for name in command.functions}
    python_only = {"load_features", "load_torch_module"}  # they return objects, not tables
    assert functions == {name for name in epitool.__all__ if name.islower()} - python_only


def test_command_parameters_are_named_as_api_keywords():
    """Messages are respelled by these names. A settings class stands for its fields."""
    settings_keywords = {"training", "network", "trees", "protocol"}
    for command in iter_commands():
        option_names = list(inspect.signature(command.function).parameters)
        for function, positional_names in command.functions.items():
            parameters = inspect.signature(getattr(epitool, function)).parameters
            assert set(parameters) - settings_keywords <= set(option_names), function
            first = next(iter(parameters.values()))
            if first.kind is first.POSITIONAL_OR_KEYWORD and not positional_names:
                assert first.name == option_names[0], function


def test_output_round_trips_through_a_pipe(store):
    table = run_command("export", "pairs", "--cell", "a").stdout
    environment = os.environ | {"EPITOOL_STORE": "other"}
    run_command("convert", "-", input=table, env=environment)
    assert run_command("export", "pairs", "--store", "other").stdout == table
    [row] = parse_tsv(run_command("propensity", "--method", "distance", env=environment).stdout)
    scores = run_command("predict", row["run"], "-", input=table, env=environment).stdout
    assert [line.rsplit("\t", 2)[0] for line in scores.splitlines()] == table.splitlines()


def test_closed_pipe_exits_with_0(store):
    command = [*COMMAND, "export", "sequences", "--cell=a", "--element=enhancer"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1) == b">"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_terminal_output_does_not_interpret_markup(simulation_directory):
    epitool.convert(simulation_directory / "a.tsv", cells=["[bold]=x"])
    reader, writer = os.openpty()
    environment = os.environ | {"COLUMNS": "150"}
    subprocess.run([*COMMAND, "info"], stdout=writer, check=True, env=environment)
    text = os.read(reader, 10_000).decode()
    assert "─" in text and "[bold]=x" in text


def test_missing_extra_names_its_install_command(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with expect_error("missing_extra", "pip install '.[cluster]'"):
        epitool.propensity(["distance"], epitool.Training(cluster="tcp://127.0.0.1:1"))


def test_shell_completion_lists_matching_commands():
    variables = {
        "_EPITOOL_COMPLETE": "complete_bash",
        "COMP_WORDS": "epitool pr",
        "COMP_CWORD": "1",
    }
    completions = run_command(env=os.environ | variables).stdout.split()
    assert completions == ["prioritize", "propensity", "predict"]


@pytest.mark.parametrize(("argument", "exit_code"), [("--version", 0), ("nonsense", 2)])
def test_main_runs_exit_handlers(argument, exit_code):
    process = run_main("import atexit; atexit.register(print, 'handled')", argument)
    assert process.returncode == exit_code
    assert process.stdout.endswith("handled\n")


def test_main_can_be_profiled():
    command = [sys.executable, "-m", "cProfile", "-o", "profile", "-m", "epitool", "--version"]
    subprocess.run(command, check=True, capture_output=True)
    assert b"run_command_line" in Path("profile").read_bytes()


def test_failed_command_does_not_wait_for_running_thread():
    prelude = "import threading; threading.Thread(target=threading.Event().wait).start()"
    assert run_main(prelude, "nonsense").returncode == 2


@pytest.mark.parametrize(
    "module", ["epitool.errors", "typer", "epitool.cli.commands.info", "numpy"]
)
def test_interrupt_during_import_prints_no_traceback(module):
    prelude = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt_import(event, arguments):
    if event == "exec" and {module.replace(".", "/")!r} in getattr(arguments[0], "co_filename", ""):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt_import)
"""
    process = run_main(prelude, "info")
    assert process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in process.stderr


def test_kernel_runs_without_cache_directory(monkeypatch):
    from epitool.runtime.jit import kernel

    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert kernel(lambda number: number + 1)(1) == 2
