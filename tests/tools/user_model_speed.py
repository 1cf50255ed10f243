"""Time `compute_attributions` beside tangermeme, and `PairDataset` beside h5py, on one thread.

    python -m tests.tools.user_model_speed [--positions N]

It needs tangermeme. The inputs are random DNA in windows of the default lengths, and the network is
the full-size CNN after one epoch. Figures are CPU seconds.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from tangermeme import saturation_mutagenesis as peer
from torch.utils.data import DataLoader, Dataset

import epitool
from epitool.runtime.parallel import limit_threads
from epitool.settings import ENHANCER_LENGTH, PROMOTER_LENGTH
from tests.support import generate_dna, run_command, write_speid

PAIR_COUNT = 2000
BATCH_SIZE = 100


class Hdf5Pairs(Dataset):
    def __init__(self, path):
        file = h5py.File(path)
        self.arrays = file["a_X_enhancers"], file["a_X_promoters"]
        self.labels = file["alabels"][:].astype(np.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        enhancer, promoter = (torch.from_numpy(array[index]).float() for array in self.arrays)
        return enhancer, promoter, self.labels[index]


class SingleWindow(torch.nn.Module):
    """Takes the mutated window first and returns (batch, 1), as tangermeme expects."""

    def __init__(self, module, anchor):
        super().__init__()
        self.module = module
        self.anchor = anchor

    def forward(self, window, other):
        return self.module(*((other, window) if self.anchor else (window, other)))[:, None]


def measure_seconds(function, *arguments, **options):
    start_time = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start_time, result


def compare_datasets(hdf5_path, store):
    datasets = {"h5py": Hdf5Pairs(hdf5_path), "PairDataset": epitool.PairDataset(store=store)}
    rates = dict.fromkeys(datasets, 0)
    for _ in range(5):
        for name, dataset in datasets.items():
            loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
            seconds, count = measure_seconds(sum, (len(batch[2]) for batch in loader))
            rates[name] = max(rates[name], count / seconds)
    print({name: f"{rate:,.0f} pairs/s" for name, rate in rates.items()})
    print(f"PairDataset is {rates['PairDataset'] / rates['h5py']:.1f} times as fast")


def run_tangermeme(module, windows, effects, position_count, fast):
    """Return the seconds for both windows, extrapolated from a slice, and the largest error."""
    total_seconds = 0
    error = 0
    for anchor, window in enumerate(windows):
        length = window.shape[2]
        count = min(position_count, length)
        start = (length - count) // 2
        model = SingleWindow(module, anchor)
        options = {"start": start, "end": start + count, "raw_outputs": True, "fast": fast}
        seconds, (reference, mutated) = measure_seconds(
            peer.saturation_mutagenesis,
            model,
            window,
            (windows[1 - anchor],),
            device="cpu",
            **options,
        )
        total_seconds += seconds * length / count
        expected = (mutated - reference)[0, :, :, 0].T.numpy()
        error = max(error, abs(effects[anchor][start : start + count] - expected).max())
    return total_seconds, error


def compare_attributions(store, position_count):
    network = epitool.NetworkSettings(epochs=1, learning_rate=1e-3)
    epitool.train("cnn", epitool.Training(name="run"), store=store, network=network)
    dataset = epitool.PairDataset(subset="test", store=store)
    pair = int(dataset.rows[0]) + 1

    def compute_effects():
        return epitool.compute_attributions("run", store=store, pair=pair).to_pandas()

    seconds, table = min((measure_seconds(compute_effects) for _ in range(3)), key=lambda r: r[0])
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run_command("attribute", "run", "--store", store, "--pair", pair)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    command_seconds = sum(after[:2]) - sum(before[:2])
    effects = np.split(table[list("ACGT")].to_numpy(), [ENHANCER_LENGTH])
    print(f"compute_attributions {seconds:.2f} s, the command {command_seconds:.2f} s")
    print(f"largest effect {max(abs(values).max() for values in effects):.3g}")
    module = epitool.load_torch_module("run", store=store)
    windows = [window[None] for window in dataset[0][:2]]
    # Its default, fast=True, has a fixed cost for tracing the model, so it is not extrapolated.
    for fast, count in (False, position_count), (True, ENHANCER_LENGTH):
        peer_seconds, error = run_tangermeme(module, windows, effects, count, fast)
        print(
            f"tangermeme, fast={fast}, {count} positions a window: {peer_seconds:.1f} s for "
            f"all, {peer_seconds / seconds:.0f} times as long; largest difference {error:.1e}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", type=int, default=100, help="per window, for fast=False")
    arguments = parser.parse_args()
    limit_threads(1)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    codes = [generate_dna(rng, PAIR_COUNT, length) for length in (ENHANCER_LENGTH, PROMOTER_LENGTH)]
    with tempfile.TemporaryDirectory() as directory:
        path = write_speid(
            Path(directory, "a.h5"), {"a": (*codes, rng.integers(2, size=PAIR_COUNT))}
        )
        store = Path(directory, "epitool.zarr")
        epitool.convert(path, store=store)
        compare_datasets(path, store)
        compare_attributions(store, arguments.positions)


if __name__ == "__main__":
    main()
