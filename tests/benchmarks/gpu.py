"""The CNN's training on a CUDA device, beside stock PyTorch: python -m tests.benchmarks.gpu.

The command trains on a simulated cell line of real size.
"""

import contextlib
import sys
import tempfile

import torch

from epitool.store.records import FITS, RUNS
from epitool.store.store import Store
from tests.benchmarks.cases.networks import convert_sequences, count_training_pairs
from tests.benchmarks.job import Benchmark
from tests.benchmarks.stock_torch import measure_throughput
from tests.benchmarks.timing import time_command

BENCHMARK = Benchmark(scale=1)
EPOCH_COUNT = 32


def time_training(epoch_count):
    """Return the pairs per second over all epochs, warm-up included, and the command's seconds."""
    command = f"epitool train --device cuda --epochs {epoch_count} --name run --replace"
    seconds = time_command(BENCHMARK, command).seconds
    [key] = Store().get(RUNS, "run").record.fold_fit_keys
    history = Store().get(FITS, key).record.model["history"]
    return len(history) / sum(1 / epoch["pairs_per_second"] for epoch in history), seconds


def main():
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    stock_rate = measure_throughput("train", "cuda")
    print(f"Stock steps: {stock_rate:,.0f} pairs/s")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        convert_sequences(BENCHMARK, 44_000)
        pair_count = count_training_pairs(BENCHMARK)
        time_training(1)  # fills Triton's disk cache, as stock compilation is not timed either
        rate, seconds = time_training(EPOCH_COUNT)
    print(
        f"{EPOCH_COUNT} epochs of {pair_count:,} pairs: {rate:,.0f} pairs/s, "
        f"{rate / stock_rate:.2f}x; the whole command {seconds:.1f} s, "
        f"{EPOCH_COUNT * pair_count / stock_rate / seconds:.2f}x"
    )


if __name__ == "__main__":
    main()
