"""The networks in stock PyTorch. Prints the pairs per second of the fastest variant.

Only steps are timed, on precomputed one-hot input. Pooling precedes the ReLU, which gives the same
result faster.
"""

import argparse
import sys
import time

import torch
from torch import nn

from epitool import registry
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.layers import ConvReluMaxPool, WideDense
from epitool.models.neural.networks import NetworkShape, build_network

WINDOW_LENGTHS = (3000, 2000)


class StockConvolution(nn.Module):
    """ConvReluMaxPool from library layers, on padded one-hot of shape (batch, 4, 1, length)."""

    def __init__(self, layer, memory_format):
        super().__init__()
        kernel_count, _, width = layer.weight.shape
        self.layers = nn.Sequential(
            nn.Conv2d(4, kernel_count, (1, width)),
            nn.MaxPool2d((1, layer.pool_size)),
            nn.ReLU(True),
        ).to(memory_format=memory_format)

    def forward(self, dna):
        return self.layers(dna).squeeze(2).transpose(1, 2)


class StockDense(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat([features.flatten(1) for features in inputs], 1))


def build_stock_network(model, width, memory_format):
    """Return the network with library layers only, and the padding that its input needs."""
    sizes = registry.MODELS[model].defaults
    width = width or sizes.kernel_width
    shape = NetworkShape(
        WINDOW_LENGTHS, sizes.kernels, width, sizes.pool, sizes.dense, sizes.dropout
    )
    network = build_network(model, shape)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, ConvReluMaxPool):
            padding = sum(layer.padding)
            network.set_submodule(name, StockConvolution(layer, memory_format))
        elif isinstance(layer, WideDense):
            network.set_submodule(name, StockDense(*layer.weight.shape))
    return network, padding


def generate_one_hot(batch_size, length, memory_format, device):
    bases = torch.randint(4, (batch_size, 1, length), device=device)
    return (
        nn.functional.one_hot(bases).movedim(3, 1).float().contiguous(memory_format=memory_format)
    )


def make_step(mode, hardware, model, batch_size, width, memory_format, compile_mode=None):
    """Return a function that trains on one batch, or scores it."""
    network, padding = build_stock_network(model, width, memory_format)
    network.to(hardware.device)
    inputs = [
        generate_one_hot(batch_size, length + padding, memory_format, hardware.device)
        for length in WINDOW_LENGTHS
    ]
    if mode == "score":
        network.to(hardware.dtype).eval().classifier[-1].float()
        inputs = [dna.to(hardware.dtype) for dna in inputs]
        return torch.no_grad()(lambda: network(*inputs))
    network.branches.requires_grad_(mode != "frozen")
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, 1e-5, weight_decay=2e-6, fused=True)
    labels = (torch.arange(batch_size, device=hardware.device) % 20 == 0).float()
    forward = torch.compile(network, mode=compile_mode) if compile_mode else network

    def run_step():
        optimizer.zero_grad()
        with hardware.autocast():
            loss = nn.functional.binary_cross_entropy_with_logits(forward(*inputs).float(), labels)
        loss.backward()
        optimizer.step()

    return run_step


def time_call(function, device):
    """Return the seconds per call in the best of three rounds, after a warm-up round."""
    call_count = 50 if device == "cuda" else 1
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        if device == "cuda":
            torch.cuda.synchronize()
        durations.append((time.perf_counter() - start_time) / call_count)
    return min(durations[1:])


def measure_throughput(mode, device, model="cnn", batch_size=None, width=None, precision="auto"):
    torch.backends.cudnn.benchmark = True
    hardware = Hardware.select(device, precision, "plain")
    batch_size = batch_size or registry.MODELS[model].defaults.batch_size
    seconds = {}
    for memory_format in (torch.contiguous_format, torch.channels_last):
        for compile_mode in [None, "max-autotune"] if device == "cuda" else [None]:
            step = make_step(mode, hardware, model, batch_size, width, memory_format, compile_mode)
            seconds[memory_format, compile_mode] = time_call(step, device)
            del step
    print("Seconds per stock step, by memory format and compile mode:", seconds, file=sys.stderr)
    return batch_size / min(seconds.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["train", "frozen", "score"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--kernel-width", dest="width", type=int)
    parser.add_argument("--precision", default="auto")
    print(measure_throughput(**vars(parser.parse_args())))
