import contextlib
import os
import shutil
import signal
import time

import pytest
import torch
from distributed import Client, LocalCluster, as_completed

import epitool
from epitool import Training, TreeSettings
from epitool.models.neural import training_loop
from epitool.store.records import RUNS
from epitool.store.store import Store
from epitool.training import executors
from tests.support import expect_error, get_log_codes, train_tiny


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as running:
        yield running


@pytest.fixture
def empty_cluster():
    """A cluster without workers. Those that it starts run in this process."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        protocol="tcp://",
        scheduler_port=0,
        worker_dashboard_address="127.0.0.1:0",
        **options,
    ) as running:
        yield running


def train_trees(store, cluster):
    training = Training(("a",), cluster=cluster.scheduler_address)
    return epitool.train("targetfinder", training, store=store, trees=TreeSettings(trees=5))


def read_score_digests(store):
    return {run.name: run.array_digests for run in Store(store).list_entries(RUNS)}


def kill_after_first_checkpoint(marker_path):
    """Patch a worker, so that the first one to write a checkpoint is killed right after it."""
    save = training_loop.save_checkpoint

    def save_then_kill(*arguments):
        save(*arguments)
        with contextlib.suppress(FileExistsError):
            marker_path.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)

    training_loop.save_checkpoint = save_then_kill
    training_loop.is_checkpoint_due = lambda *_: True


def test_cluster_matches_local_results_after_worker_kill(store, cluster, tmp_path):
    local = shutil.copytree(store, "local")
    with Client(cluster) as client:
        client.run(kill_after_first_checkpoint, tmp_path / "killed")
    for path, address in ((store, cluster.scheduler_address), (local, None)):
        train_tiny(path, "a", network={"epochs": 3, "device": "cpu"}, fold="all", cluster=address)
        epitool.train(
            "targetfinder",
            Training(("a",), repeats=2, cluster=address),
            store=path,
            trees=TreeSettings(trees=5, tune=True),
        )
    assert (tmp_path / "killed").exists()
    assert len(read_score_digests(store)) == 3
    assert read_score_digests(store) == read_score_digests(local)


def test_cluster_without_workers_times_out(store, empty_cluster, monkeypatch, caplog):
    monkeypatch.setenv("EPITOOL_WORKER_TIMEOUT", "0.3")
    with expect_error("no_workers", "0.3 s", "EPITOOL_WORKER_TIMEOUT"):
        train_trees(store, empty_cluster)
    assert get_log_codes(caplog).count("no_workers") == 1
    assert not read_score_digests(store)


def test_adaptive_cluster_starts_workers_for_queued_fits(store, empty_cluster, monkeypatch):
    monkeypatch.setenv("EPITOOL_WORKER_TIMEOUT", "60")
    empty_cluster.adapt(minimum=0, maximum=1, interval="300ms")
    assert not empty_cluster.workers
    train_trees(store, empty_cluster)
    assert len(read_score_digests(store)) == 1


def test_worker_timeout_applies_only_without_workers(empty_cluster):
    empty_cluster.scale(1)
    with Client(empty_cluster, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=30)
        future = client.submit(time.sleep, 1)
        completed = as_completed([future], loop=client.loop)
        assert list(executors._iterate_completed(client, completed, "address", 0.1)) == [future]


def test_cluster_losing_last_worker_times_out(empty_cluster):
    empty_cluster.scale(1)
    with Client(empty_cluster, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=30)
        futures = [client.submit(abs, 1), client.submit(abs, 2, resources={"unavailable": 1})]
        completed = as_completed(futures, loop=client.loop)
        results = executors._iterate_completed(client, completed, "address", 0.1)
        assert next(results).result() == 1
        empty_cluster.scale(0)
        with expect_error("no_workers"):
            next(results)


def test_cancelled_fit_is_reported(store, empty_cluster, monkeypatch):
    iterate_completed = executors._iterate_completed

    def cancel_futures(client, completed, *arguments):
        client.cancel(list(completed.futures))
        return iterate_completed(client, completed, *arguments)

    monkeypatch.setattr(executors, "_iterate_completed", cancel_futures)
    with expect_error("fit_cancelled"):
        train_trees(store, empty_cluster)


@pytest.mark.parametrize("value", ["ten", "0", "-1", "nan"])
def test_invalid_worker_timeout_is_rejected(store, empty_cluster, monkeypatch, value):
    monkeypatch.setenv("EPITOOL_WORKER_TIMEOUT", value)
    with expect_error("invalid_environment", "EPITOOL_WORKER_TIMEOUT", value):
        train_trees(store, empty_cluster)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_workers_match_local_results(store, cluster):
    local = shutil.copytree(store, "local")
    for path, address in ((store, cluster.scheduler_address), (local, None)):
        train_tiny(path, "a", network={"epochs": 2, "device": "cuda"}, fold="all", cluster=address)
    assert read_score_digests(store) == read_score_digests(local)
