import numpy as np
import pytest
import torch

import epitool
from epitool.formats.genomes import open_genome
from epitool.genome import dna
from epitool.models.augmentation import SHARD_SIZE
from epitool.models.neural.batches import DeviceElements, make_batch_slices
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS, SHARDS
from epitool.store.splits import read_shards
from epitool.store.store import Store
from tests.support import to_columns


@pytest.fixture(params=["rotate", "shift"])
def mode(request):
    return request.param


@pytest.fixture
def shards(store, mode):
    [row] = epitool.augment(cells=["a"], fold=1, mode=mode, reverse_complement=True)
    return read_shards(Store().get(SHARDS, row["name"]))


def test_augment_stores_balanced_distinct_training_rows(shards):
    table = to_columns(epitool.export_pairs(cells=["a"], split="chromosome"))
    labels = table["label"][shards.pair]
    assert set(shards.pair) == set(np.flatnonzero(table["fold"] != 1))
    for start in range(0, len(labels), SHARD_SIZE):
        assert labels[start : start + SHARD_SIZE].mean() == 0.5
    assert len(set(zip(shards.pair, shards.shift, shards.strand))) == len(labels)
    assert {0, 20, -20} < set(shards.shift) and not (shards.shift % 20).any()
    assert abs(shards.strand[labels == 1].mean() - shards.strand[labels == 0].mean()) < 0.1


def test_get_windows_matches_augmented_genome_sequence(simulation_directory, shards, mode):
    genome = open_genome(simulation_directory / "genome.fa")
    augmentation = torch.as_tensor(np.column_stack([shards.shift, shards.strand])).long()
    for elements in read_pairs(Store().get(CELLS, "a"), sequence=True).anchors:
        device_elements = DeviceElements(elements, "cpu", mode == "rotate")
        actual = device_elements.get_windows(torch.as_tensor(shards.pair), augmentation).numpy()
        windows = elements.pair_intervals.to_windows(elements.length)[shards.pair]
        for codes, chrom, start, shift, strand in zip(
            actual, windows.chrom, windows.start, shards.shift, shards.strand
        ):
            if mode == "shift":
                expected = genome.fetch_range(chrom, start + shift, start + shift + elements.length)
            else:
                expected = np.roll(
                    genome.fetch_range(chrom, start, start + elements.length), -shift
                )
            assert np.array_equal(
                codes, expected if strand > 0 else dna.reverse_complement(expected)
            )


def test_make_batch_slices_merges_final_single_row():
    assert make_batch_slices(201, 100) == [slice(0, 100), slice(100, 201)]
    assert make_batch_slices(202, 100)[-1] == slice(200, 202)
