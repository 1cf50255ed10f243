"""Device selection, and PyTorch's backend flags."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import epitool
from epitool.models.neural import hardware
from epitool.models.neural.hardware import Hardware
from tests.models.neural.helpers import (
    NUMBA_FP32,
    ODD_SHAPE,
    PLAIN,
    make_network_and_batches,
    set_fp32_precision,
)
from tests.support import NETWORKS, ROOT, TINY_OPTIONS, expect_error, run_command, train_tiny

BACKENDS = torch.backends
OPERATORS = (
    *(BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.cuda.matmul),
    *(BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn, BACKENDS.mkldnn.matmul),
)


def get_flags():
    cudnn = BACKENDS.cudnn
    precisions = [backend.fp32_precision for backend in (BACKENDS, cudnn, *OPERATORS)]
    return precisions, cudnn.enabled, cudnn.benchmark, cudnn.deterministic


def check_flags_are_restored():
    network, _ = make_network_and_batches(ODD_SHAPE)

    def check_round_trip():
        expected = get_flags()
        with pytest.raises(KeyboardInterrupt), PLAIN.configure_torch(network):
            assert get_flags() == (["ieee"] * 8, True, False, True)
            raise KeyboardInterrupt
        assert get_flags() == expected

    check_round_trip()
    assert BACKENDS.cudnn.allow_tf32  # the legacy getter raises if the flags are inconsistent
    BACKENDS.fp32_precision = "tf32"
    check_round_trip()
    BACKENDS.fp32_precision = "ieee"
    assert BACKENDS.cuda.matmul.fp32_precision == "ieee", "the flag must still inherit"
    BACKENDS.fp32_precision = "none"
    torch.set_float32_matmul_precision("high")
    check_round_trip()
    assert torch.get_float32_matmul_precision() == "high"
    BACKENDS.cudnn.conv.fp32_precision = "ieee"
    BACKENDS.mkldnn.matmul.fp32_precision = "bf16"
    BACKENDS.cudnn.benchmark = True
    BACKENDS.cudnn.enabled = False
    check_round_trip()


def test_configure_torch_restores_backend_flags():
    # The flags are global, and the public API cannot reset them to their defaults.
    code = f"from {__name__} import check_flags_are_restored; check_flags_are_restored()"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_train_preserves_fp32_precision_flag(store):
    with set_fp32_precision(BACKENDS.cudnn.conv, "ieee"):
        expected = get_flags()
        assert train_tiny(store, "a")
        assert get_flags() == expected


@pytest.mark.parametrize("name", NETWORKS)
def test_configure_torch_uses_one_thread_only_for_fused_network(monkeypatch, name):
    monkeypatch.setattr("epitool.runtime.parallel.get_thread_count", lambda: 2)
    network, _ = make_network_and_batches(ODD_SHAPE, name)
    with NUMBA_FP32.configure_torch(network):
        assert torch.get_num_threads() == (1 if name == "cnn" else 2)


def test_select_rejects_unavailable_engine():
    with expect_error("engine_unavailable", "numba", "fp16"):
        Hardware.select("cpu", "fp16", "numba")


@pytest.fixture
def device_stack(monkeypatch):
    """Mock two GPUs, of which only cuda:1 has bf16. The last item is the current device."""
    stack = ["cuda:0"]

    @contextmanager
    def select_device(device):
        stack.append(device)
        yield
        stack.pop()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: stack[-1] == "cuda:1")
    monkeypatch.setattr(hardware, "_can_use_triton", lambda device: device == "cuda:1")
    return stack


def test_select_probes_indexed_device(device_stack):
    network, _ = make_network_and_batches(ODD_SHAPE)
    assert Hardware.select("cuda:0") == Hardware("cuda:0", "fp16", "plain")
    selected = Hardware.select("cuda:1")
    assert selected == Hardware("cuda:1", "bf16", "triton")
    with selected.configure_torch(network):
        assert device_stack[-1] == "cuda:1"
        assert selected.autocast().device == "cuda"
    assert device_stack == ["cuda:0"]


def test_select_rejects_out_of_range_device_index(device_stack):
    with expect_error("device_unavailable", "cuda:2", "is 1."):
        Hardware.select("cuda:2")


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:01", "cuda:1\n", "cpu:0"])
def test_device_option_rejects_malformed_value(device):
    with expect_error("invalid_choice", repr(device), "cuda:N"):
        epitool.NetworkSettings(device=device)
    with expect_error("invalid_choice", repr(device), "cuda:N"):
        Hardware.select(device)
    with expect_error("invalid_choice", repr(device), "cuda:N"):
        list(epitool.predict("contact", device=device))


def test_train_command_parses_device_index(store):
    assert "cuda:N" in run_command("train", "--device=cuda:x", exit_code=2).stderr
    result = run_command("train", "--cell=a", "--device=cuda:999", *TINY_OPTIONS, exit_code=1)
    assert "cuda:999" in result.stderr
