"""Networks, batches and comparisons that the tests of epitool.models.neural share."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from epitool.models.neural.hardware import Hardware
from epitool.models.neural.layers import ConvReluMaxPool
from epitool.models.neural.networks import Network, NetworkShape, build_network
from tests.support import generate_dna

REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
REQUIRES_MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
PLAIN = Hardware("cpu", "fp32", "plain")
NUMBA_FP32 = Hardware("cpu", "fp32", "numba")
NUMBA_BF16 = Hardware("cpu", "bf16", "numba")
HARDWARE = [
    NUMBA_FP32,
    NUMBA_BF16,
    *(
        pytest.param(Hardware("cuda", precision, engine), marks=REQUIRES_CUDA)
        for precision in ("bf16", "fp16")
        for engine in ("plain", "triton")
    ),
    pytest.param(Hardware("cuda", "fp32", "triton"), marks=REQUIRES_CUDA),
    pytest.param(Hardware("mps", "fp32", "plain"), marks=REQUIRES_MPS),
]
WIDE_SHAPE = {"lengths": (400, 300), "kernels": 300, "kernel_width": 40, "pool": 20, "dense": 80}
ODD_SHAPE = {"lengths": (203, 97), "kernels": 37, "kernel_width": 15, "pool": 7, "dense": 19}
UNPOOLED_SHAPE = {"lengths": (130, 64), "kernels": 5, "kernel_width": 51, "pool": 1, "dense": 130}
SHAPES = [WIDE_SHAPE, ODD_SHAPE, UNPOOLED_SHAPE]


def compute_relative_error(actual, expected):
    """Return the Euclidean norm of the difference, divided by that of `expected`."""
    expected = expected.detach()
    return float((actual.detach().cpu().float() - expected).norm() / expected.norm())


def generate_sequences(rng, count, length):
    """Return DNA codes with scattered Ns, and a long run of N in the first row."""
    codes = generate_dna(rng, count, length)
    codes[rng.random(codes.shape) < 0.05] = 0
    codes[0, : length // 2] = 0
    return torch.as_tensor(codes)


def make_network_and_batches(shape, name="cnn", batch_size=33):
    """Return a network without dropout, and five (enhancer, promoter, label) batches."""
    torch.manual_seed(0)
    network = build_network(name, NetworkShape(**shape | {"dropout": 0.0}))
    rng = np.random.default_rng(0)
    # Bypass the CNN's zero output layer: its first gradients are zero and have no relative error.
    Network.initialize_weights(network, 0.5)
    for layer in network.modules():
        if isinstance(layer, ConvReluMaxPool):
            torch.nn.init.normal_(layer.bias, std=0.05)
    labels = torch.arange(batch_size).float() % 2
    return network, [
        (*(generate_sequences(rng, batch_size, length) for length in shape["lengths"]), labels)
        for _ in range(5)
    ]


@contextmanager
def set_fp32_precision(backend, precision):
    """Set a flag that `monkeypatch` cannot restore, as it exists only through `__getattr__`."""
    previous = backend.fp32_precision
    backend.fp32_precision = precision
    try:
        yield
    finally:
        backend.fp32_precision = previous
