"""Profile one training step on this CPU, beside stock PyTorch's.

The two alternate, and each figure is the minimum over the rounds, in milliseconds.
"""

import argparse
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch

from epitool import registry
from epitool.models.neural.hardware import Hardware
from epitool.models.neural.kernels.scan_numba import NumbaScan
from epitool.models.neural.networks import NetworkShape, build_network
from epitool.models.neural.training_step import Trainer
from epitool.runtime import parallel
from tests.benchmarks import stock_torch
from tests.support import generate_dna


class Profiler:
    def __init__(self, clock):
        self.min_seconds = {}
        self._clock = clock
        self._round_seconds = Counter()

    def wrap_function(self, name, function):
        def run_timed(*arguments):
            start_time = self._clock()
            result = function(*arguments)
            self._round_seconds[name] += self._clock() - start_time
            return result

        return run_timed

    def end_round(self):
        for name, seconds in self._round_seconds.items():
            self.min_seconds[name] = min(seconds, self.min_seconds.get(name, seconds))
        self._round_seconds.clear()


def make_fused_step(hardware, model, batch_size, width):
    """Return a function that trains on one batch, and its network."""
    sizes = registry.MODELS[model].defaults
    lengths = stock_torch.WINDOW_LENGTHS
    shape = NetworkShape(
        lengths, sizes.kernels, width or sizes.kernel_width, sizes.pool, sizes.dense, sizes.dropout
    )
    network = build_network(model, shape)
    network.initialize_weights(0.05)
    trainer = Trainer(network, hardware, 1e-5, 1e-6)
    rng = np.random.default_rng(0)
    codes = [torch.as_tensor(generate_dna(rng, batch_size, length)) for length in lengths]
    labels = (torch.arange(batch_size) % 20 == 0).float()

    def run_step():
        with hardware.configure_torch(network):
            trainer.step(*codes, labels)

    return run_step, network


def profile_step(model, batch_size, width, precision, round_count, uses_cpu_time):
    hardware = Hardware.select("cpu", precision)
    batch_size = batch_size or registry.MODELS[model].defaults.batch_size
    profiler = Profiler(time.process_time if uses_cpu_time else time.perf_counter)
    fused_step, network = make_fused_step(hardware, model, batch_size, width)
    stock_step = stock_torch.make_step(
        "train", hardware, model, batch_size, width, torch.channels_last
    )
    methods = {
        "Convolution, ReLU, pooling": (NumbaScan, "forward"),
        "Their gradient": (NumbaScan, "backward"),
    }
    if hasattr(network, "dense"):
        methods["Dense layer"] = (network.dense.engine, "run_forward")
        methods["Its two gradients, and Adam"] = (network.dense.engine, "run_backward")
    with ExitStack() as patches:
        for name, (owner, method) in methods.items():
            timed_method = profiler.wrap_function(name, getattr(owner, method))
            patches.enter_context(mock.patch.object(owner, method, timed_method))
        for _ in range(round_count):
            profiler.wrap_function("The whole step", fused_step)()
            profiler.wrap_function("Stock PyTorch", stock_step)()
            profiler.end_round()
    return profiler.min_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--kernel-width", dest="width", type=int)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", dest="round_count", type=int, default=5)
    parser.add_argument(
        "--cpu-time",
        dest="uses_cpu_time",
        action="store_true",
        help="for one thread of a busy host",
    )
    torch.set_num_threads(parallel.get_thread_count())
    seconds = profile_step(**vars(parser.parse_args()))
    for name, duration in seconds.items():
        print(f"| {name} | {duration * 1000:.0f} |")
    print(f"| Ratio | {seconds['Stock PyTorch'] / seconds['The whole step']:.1f} |")


if __name__ == "__main__":
    main()
