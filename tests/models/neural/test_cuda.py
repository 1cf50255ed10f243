"""Behavior that needs a GPU: CUDA graphs, steps without host synchronization, device selection."""

import copy
import os
import shutil
import subprocess
import sys

import pytest
import torch

from epitool.models.neural import training_loop
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.training_step import CudaGraphStep, Trainer
from epitool.store.records import FITS, RUNS
from epitool.store.store import Store
from tests.models.neural.helpers import (
    ODD_SHAPE,
    PLAIN,
    REQUIRES_CUDA,
    WIDE_SHAPE,
    compute_relative_error,
    make_network_and_batches,
    set_fp32_precision,
)
from tests.support import NETWORKS, ROOT, expect_error, train_tiny

pytestmark = REQUIRES_CUDA


@pytest.mark.parametrize(
    ("precision", "engine"), [("bf16", "triton"), ("fp16", "triton"), ("bf16", "plain")]
)
@pytest.mark.parametrize("name", NETWORKS)
def test_cuda_graph_step_matches_eager_step(monkeypatch, name, precision, engine):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    network, [batch, *_] = make_network_and_batches(ODD_SHAPE, name)
    tensors = [tensor.cuda() for tensor in batch]
    batches = [torch.randperm(33, device="cuda")[:size] for size in (20, 20, 20, 20, 7, 20, 20, 20)]

    def compute_losses(use_graph):
        trainer = Trainer(copy.deepcopy(network), Hardware("cuda", precision, engine), 1e-3, 1e-3)
        trainer.scaler = torch.amp.GradScaler("cuda", 64.0, enabled=trainer.scaler.is_enabled())

        def train_batch(rows):
            return trainer.step(*(tensor[rows] for tensor in tensors))

        step = CudaGraphStep(train_batch, 20) if use_graph else train_batch
        losses = [step(rows).clone() for rows in batches[:-1]]
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses.append(step(batches[-1]))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.stack(losses).cpu()

    assert compute_relative_error(compute_losses(True), compute_losses(False)) < 1e-4


def test_select_prefers_triton_when_usable(tmp_path):
    code = "from epitool.models.neural.hardware import Hardware; print(Hardware.select().engine)"

    def get_engine(**variables):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), **variables}
        return subprocess.check_output(
            [sys.executable, "-c", code], env=environment, cwd=ROOT, text=True
        ).strip()

    assert get_engine(CC="false") == "plain"
    assert get_engine() == ("triton" if torch.cuda.get_device_capability() >= (8, 0) else "plain")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_triton_scan_supports_maximum_kernel_width(precision):
    network, [batch, *_] = make_network_and_batches(WIDE_SHAPE | {"kernel_width": 256, "pool": 255})
    plain = Trainer(copy.deepcopy(network), PLAIN, 1e-5, 0)
    fused = Trainer(network, Hardware("cuda", precision, "triton"), 1e-5, 0)
    loss = fused.step(*(tensor.cuda() for tensor in batch))
    assert compute_relative_error(loss, plain.step(*batch)) < 0.02


def test_train_on_indexed_device_matches_default_device(store):
    other_store = shutil.copytree(store, "other")
    last_device = f"cuda:{torch.cuda.device_count() - 1}"
    [expected] = train_tiny(other_store, "a", network={"device": "cuda", "batch_size": 20})
    [actual] = train_tiny(store, "a", network={"device": last_device, "batch_size": 20})
    assert actual["auroc"] == pytest.approx(expected["auroc"], abs=0.01)
    assert torch.cuda.current_device() == 0


def test_train_reports_gpu_allocation_failure(store, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**45, device="cuda"))
    with expect_error("out_of_memory", "GPU", "`batch_size`"):
        train_tiny(store, "a", network={"device": "cuda"})


@pytest.mark.parametrize("name", ["deep-cnn", "speid"])
def test_configure_torch_overrides_tf32_flags(name):
    network, [(enhancer, promoter, _), *_] = make_network_and_batches(WIDE_SHAPE, name)
    expected = network(enhancer, promoter)
    with (
        set_fp32_precision(torch.backends.cudnn.conv, "tf32"),
        set_fp32_precision(torch.backends.cudnn.rnn, "tf32"),
        set_fp32_precision(torch.backends.cuda.matmul, "tf32"),
        Hardware("cuda", "fp32", "plain").configure_torch(network),
    ):
        actual = network.cuda()(enhancer.cuda(), promoter.cuda())
    assert compute_relative_error(actual, expected) < 5e-5


def train_and_get_digests(store_path):
    """Return the file digests and the threshold of each fit of a four-epoch run."""
    network = {"epochs": 3, "augment_epochs": 1, "batch_size": 20}
    [row] = train_tiny(store_path, "a", network=network)
    store = Store(store_path)
    fits = [store.get(FITS, key) for key in store.get(RUNS, row["run"]).record.all_fit_keys]
    return [(fit.file_digests, fit.record.threshold) for fit in fits]


def test_resumed_fit_equals_uninterrupted_fit(store, monkeypatch):
    expected = train_and_get_digests(shutil.copytree(store, "other"))
    save_checkpoint = training_loop.save_checkpoint

    def save_and_interrupt(directory, state, history):
        save_checkpoint(directory, state, history)
        if len(history) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(training_loop, "is_checkpoint_due", lambda *_: True)
    monkeypatch.setattr(training_loop, "save_checkpoint", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_and_get_digests(store)
    assert train_and_get_digests(store) == expected
