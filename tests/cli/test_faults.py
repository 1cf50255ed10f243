"""Kills, interrupts, full disks and concurrent commands, none of them mocked."""

import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import epitool
from epitool.models.base import Epoch
from epitool.models.neural.training_loop import is_checkpoint_due, load_checkpoint, save_checkpoint
from epitool.store.records import ENTRY_KINDS
from epitool.store.store import Store
from tests.support import (
    COMMAND,
    ROOT,
    TINY,
    TINY_OPTIONS,
    get_log_message,
    read_directory,
    run_command,
    train_tiny,
)

WRITE_CALLS = {
    "convert": "convert('{data}/b.tsv', cells=['a'], replace=True, store=STORE)",
    "split": "split('mine', by='random', store=STORE)",
    "augment": "augment(cells=['a'], store=STORE)",
    "features": "compute_features('epw', cells=['a'], tracks='{data}/b.tracks.csv', store=STORE)",
    "propensity": "propensity(['product'], epitool.Training(('a',), fold=0), store=STORE)",
    "scores": "import_scores('{data}/a.tsv', 'enhancer_start', cells=['a'], store=STORE)",
    "overlap": "overlap(store=STORE)",
    "remove": "remove('a/epw', store=STORE)",
}
_verified_fingerprints = set()


def verify_entry(entry):
    """Read all of the entry, unless one with identical bytes has been read."""
    files = read_directory(entry.directory)
    fingerprint = frozenset(
        (path.relative_to(entry.directory), hash(files[path])) for path in files
    )
    if fingerprint not in _verified_fingerprints:
        entry.get_verified_directory()
        for name in entry.array_digests:
            entry.read_array(name)
        _verified_fingerprints.add(fingerprint)


def read_digests(store):
    """Verify the store, and get the digest of every array and file. Timings are in neither."""
    epitool.info(store=store)
    entries = [entry for kind in ENTRY_KINDS.values() for entry in Store(store).list_entries(kind)]
    for entry in entries:
        verify_entry(entry)
    return {entry.reference: (entry.array_digests, entry.file_digests) for entry in entries}


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, 15_000))


def run_concurrently(*commands):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [
        subprocess.Popen([*COMMAND, *map(str, command)], text=True, **pipes) for command in commands
    ]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return [stdout for stdout, _ in outputs]


@pytest.mark.parametrize("stage", WRITE_CALLS)
def test_sigkill_leaves_each_entry_old_or_new(store, simulation_directory, tmp_path, stage):
    call = "epitool." + WRITE_CALLS[stage].format(data=simulation_directory)
    for name in ("b/epw", "b/context", "c/epw", "c/context", "a/context", "c"):
        epitool.remove(name)
    before = read_digests(store)
    reference_store = shutil.copytree(store, "reference")
    eval(call, {"epitool": epitool, "STORE": reference_store})
    after = read_digests(reference_store)
    subprocess.run([sys.executable, ROOT / "tests/cli/kill_points.py", store, call], check=True)
    killed_stores = list(tmp_path.glob("killed-*"))
    assert len(killed_stores) >= 5
    for killed_store in killed_stores:
        actual = read_digests(killed_store)
        for name in {*before, *actual}:
            assert actual.get(name) in (before.get(name), after.get(name))
        if stage != "remove" or actual != after:
            eval(call, {"epitool": epitool, "STORE": killed_store})
        assert read_digests(killed_store) == after


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_training_resumes_to_identical_weights(store, signal_number):
    network = TINY | {"epochs": 30, "pretrain_epochs": 1, "augment_epochs": 1, "device": "cpu"}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in network.items()]
    command = ["train", "--cell=a", "--transfer", *options]
    reference_store = shutil.copytree(store, "reference")
    train_tiny(reference_store, "a", protocol="transfer", network=network)
    # A shell's background job inherits an ignored SIGINT.
    reset_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*COMMAND, *command], stderr=subprocess.PIPE, text=True, preexec_fn=reset_sigint
    ) as process:
        while not list(store.glob("work/checkpoints/*/*.safetensors")) and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    messages = run_command(*command).stderr
    assert "resuming after epoch" in messages.lower() and "Cache hit: pre-training" in messages
    assert read_digests(store) == read_digests(reference_store)
    assert not list(store.glob("work/checkpoints/*")) and not list(store.glob("work/drafts/*"))


def test_is_checkpoint_due_scales_with_state_size():
    small_state = {"weights": torch.empty(100_000, device="meta")}
    large_state = {"weights": torch.empty(180_000_000, device="meta")}
    assert is_checkpoint_due(small_state, unsaved_seconds=1)
    assert not is_checkpoint_due(large_state, unsaved_seconds=60)
    assert is_checkpoint_due(large_state, unsaved_seconds=150)


def test_load_checkpoint_ignores_corrupt_file(tmp_path, caplog):
    history = [Epoch(1, False, 0.5, 100.0)]
    save_checkpoint(tmp_path / "fit", {"weight": torch.ones(9)}, history)
    assert load_checkpoint(tmp_path / "fit")[1] == history
    [path] = (tmp_path / "fit").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert load_checkpoint(tmp_path / "fit") == (None, [])
    assert path.name in get_log_message(caplog, "corrupt_checkpoint")


@pytest.mark.parametrize("stage", ["convert", "train"])
def test_full_disk_leaves_store_unchanged(store, simulation_directory, stage):
    train_tiny(store, "b")
    arguments = {
        "convert": [simulation_directory / "b.tsv", "--cell=a", "--null-genome", "--replace"],
        "train": ["--cell=a", *TINY_OPTIONS],
    }[stage]
    before = read_digests(store)
    process = run_command(stage, *arguments, exit_code=1, preexec_fn=limit_file_size)
    assert f"Error: {store}" in process.stderr and "Free some space" in process.stderr
    assert read_digests(store) == before
    run_command(stage, *arguments)
    assert read_digests(store) != before


@pytest.mark.parametrize("source", ["pipe", "genome", "model"])
def test_full_disk_names_temporary_directory(simulation_directory, tmp_path, source):
    directory = tmp_path / "temporary"
    directory.mkdir()
    pairs_path = simulation_directory / "a.tsv"
    arguments = {
        "pipe": ["convert", "-"],
        "genome": ["convert", pairs_path, "--genome", simulation_directory / "genome.fa"],
        "model": ["info", "regulation"],
    }[source]
    environment = os.environ | {"TMPDIR": str(directory)}
    process = run_command(
        *arguments,
        exit_code=1,
        input=pairs_path.read_text(),
        env=environment,
        preexec_fn=limit_file_size,
    )
    assert f"Error: {directory}" in process.stderr and "Free some space" in process.stderr


def test_full_disk_names_standard_output(store):
    with open("pairs.tsv", "w") as file:
        process = subprocess.run(
            [*COMMAND, "export", "pairs"],
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=limit_file_size,
        )
    assert process.returncode == 1
    [error] = process.stderr.splitlines()
    assert error.startswith("Error: standard output: ") and "Free some space" in error


def test_concurrent_commands_match_sequential_ones(simulation_directory):
    run_concurrently(*(["convert", simulation_directory / f"{cell}.tsv"] for cell in "aabc"))
    propensity = ["propensity", "--method=product", "--method=nearest"]
    first, second, *_ = run_concurrently(propensity, propensity, ["overlap"], ["audit"])
    assert first == second
    for cell in "abc":
        epitool.convert(simulation_directory / f"{cell}.tsv", store="sequential")
    epitool.propensity(["product", "nearest"], store="sequential")
    epitool.overlap(store="sequential")
    assert read_digests(None) == read_digests("sequential")


def test_predict_rejects_corrupt_weights(store):
    name = train_tiny(store, "a")[0]["run"]
    [path] = store.glob("models/*/weights.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    process = run_command("predict", name, exit_code=1)
    assert process.stdout == ""
    assert str(path) in process.stderr and "[corrupt_entry]" in process.stderr
    assert name in run_command("info", "--verify", exit_code=1).stderr
