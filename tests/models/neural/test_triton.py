"""The GPU kernels without a GPU: run in Triton's interpreter, and compiled for two targets."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from epitool.models.neural.hardware import Hardware
from epitool.models.neural.layers import ConvReluMaxPool
from epitool.models.neural.training_step import Trainer
from tests.models.neural.helpers import (
    ODD_SHAPE,
    PLAIN,
    compute_relative_error,
    make_network_and_batches,
)
from tests.support import ROOT, generate_dna

triton = pytest.importorskip("triton")

AMPERE_MIN_SHARED_BYTES = 99 * 1024


def check_scan_kernels():
    torch.manual_seed(0)
    for kernel_count, width, pool_size, padded, precision, tolerance in (
        (70, 40, 20, True, "fp32", 1e-5),
        (5, 15, 7, False, "fp32", 1e-5),
        (9, 8, 3, True, "fp16", 1e-3),
    ):
        plain = ConvReluMaxPool(kernel_count, width, pool_size, padded=padded)
        for parameter in plain.parameters():
            parameter.data = torch.randn_like(parameter).half().float()
        fused = copy.deepcopy(plain)
        codes = torch.as_tensor(generate_dna(np.random.default_rng(0), 7, 211))
        codes[:, 50:70:3] = 0
        Hardware("cpu", precision, "triton").install_kernels(fused)
        expected = plain(codes)
        actual = fused(codes)
        grad_output = torch.randn_like(expected)
        expected.backward(grad_output)
        actual.backward(grad_output.to(actual))
        assert compute_relative_error(actual, expected) < tolerance
        assert compute_relative_error(fused.weight.grad, plain.weight.grad) < tolerance
        assert compute_relative_error(fused.bias.grad, plain.bias.grad) < tolerance


def check_adam_kernel():
    network, batches = make_network_and_batches(ODD_SHAPE)
    plain = Trainer(copy.deepcopy(network), PLAIN, 1e-3, 1e-3)
    fused = Trainer(copy.deepcopy(network), Hardware("cpu", "fp32", "triton"), 1e-3, 1e-3)
    for batch in batches[:2]:
        plain.step(*batch)
        fused.step(*batch)
    assert fused.network.dense.weight.grad is None
    for name in ("step", "exp_avg", "exp_avg_sq"):
        key = f"adam.dense.weight.{name}"
        assert compute_relative_error(fused.get_state()[key], plain.get_state()[key]) < 1e-3
    updates = [trainer.network.dense.weight - network.dense.weight for trainer in (fused, plain)]
    assert compute_relative_error(*updates) < 5e-3


def test_interpreted_kernels_match_plain_layers():
    # Triton reads TRITON_INTERPRET when a kernel is defined, so this needs a new process.
    code = f"from {__name__} import *; check_scan_kernels(); check_adam_kernel()"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_launches_enable_fp_fusion(monkeypatch):
    """Triton 3.10 disables fusion unless the launch requests it."""
    launch_options = {}

    def record_launch(kernel, *arguments, **options):
        launch_options[kernel.__name__] = options.get("enable_fp_fusion")

    monkeypatch.setattr(triton.JITFunction, "run", record_launch)
    network, [batch, *_] = make_network_and_batches(ODD_SHAPE)
    Trainer(network, Hardware("cpu", "fp32", "triton"), 1e-3, 0).step(*batch)
    assert launch_options == {"forward_kernel": True, "backward_kernel": True, "adam_kernel": True}


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_to_tensor_core_code(capability):
    from triton.backends.compiler import GPUTarget

    from epitool.models.neural.kernels import dense_triton, scan_triton

    names_by_type = {
        "*bf16": "dna weight output grad_output input weight_copy",
        "*fp32": "bias weight_sums bias_sums weights exp_avgs exp_avg_sqs step_number",
        "*u8": "argmax",
        "fp32": "learning_rate weight_decay one_minus_beta1 one_minus_beta2 "
        "log_beta1 log_beta2 epsilon",
    }
    types = {name: dtype for dtype, names in names_by_type.items() for name in names.split()}
    sizes = {
        "POOL_SIZE": 20,
        "DEPTH": 160,
        "UNROLLED_DEPTH": 160,
        "TILE_COUNT": 4,
        "CHANNEL_COUNT": 300,
        "UNIT_COUNT": 800,
        "ROW_COUNT": 45_000,
    }
    for kernel, config in (
        (scan_triton.forward_kernel, scan_triton.FORWARD_CONFIG),
        (scan_triton.backward_kernel, scan_triton.BACKWARD_CONFIG),
        (dense_triton.adam_kernel, dense_triton.ADAM_CONFIG),
    ):
        constants = {
            name: value for name, value in (sizes | config).items() if name in kernel.arg_names
        }
        signature = {
            name: "constexpr" if name in constants else types.get(name, "i32")
            for name in kernel.arg_names
        }
        alignments = {
            (index,): [["tt.divisibility", 16]]
            for index, dtype in enumerate(signature.values())
            if "*" in dtype
        }
        options = {name: value for name, value in config.items() if name not in constants}
        options["enable_fp_fusion"] = True
        source = triton.compiler.ASTSource(kernel, signature, constants, alignments)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert "mma" in compiled.asm["ptx"]
        assert capability == 90 or compiled.metadata.shared <= AMPERE_MIN_SHARED_BYTES
