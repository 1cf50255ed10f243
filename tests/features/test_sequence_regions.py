from dataclasses import replace

import numpy as np

import epitool
from epitool.features import pep
from epitool.features.base import SequenceRegions
from epitool.genome.intervals import Intervals
from epitool.genome.pairs import Elements
from epitool.genome.sequence import NullGenome
from tests.support import to_columns, write_pairs


def list_sequences(regions):
    return [regions.read(region).tolist() for region in regions.index]


def test_sequence_regions_survive_concatenation_and_indexing():
    first = SequenceRegions.from_concatenated(
        np.array([1, 0, 1]), np.array([1, 2, 4], np.uint8), np.array([1, 3])
    )
    second = SequenceRegions.from_concatenated(
        np.array([0, 1]), np.array([8, 8, 1], np.uint8), np.array([2, 3])
    )
    selected = SequenceRegions.concatenate([first, second])[[3, 0, 2]].drop_unused()
    assert list_sequences(selected) == [[8, 8], [2, 4], [2, 4]]
    assert [[codes.tolist() for codes in block] for block in selected.iter_blocks()] == [
        [[8, 8], [2, 4]]
    ]


def test_map_to_pairs_reads_shared_region_once():
    elements = Elements.from_intervals(
        Intervals.from_columns(["chr1"] * 3, [10, 500, 10], [30, 505, 30]), 100
    )
    regions = SequenceRegions.from_genome(elements, NullGenome(0), margin=50)
    copying = replace(regions, read=lambda region: regions.read(region).copy())
    received = []

    def measure_lengths(block):
        received.extend(block)
        return np.array([[len(codes)] for codes in block])

    assert copying.map_to_pairs(measure_lengths).tolist() == [[80], [105], [80]]
    assert len(received) == 2


def test_stored_words_match_genome(monkeypatch):
    monkeypatch.setattr("epitool.features.base._REGION_BLOCK_SIZE", 2)
    enhancers = [9000, 100, 9000, 20_000, 30_000]
    rows = [
        ["chr1", start, start + 50, "chr1", 50_000 + 999 * row, 50_300 + 999 * row, row % 2]
        for row, start in enumerate(enhancers)
    ]
    epitool.convert(write_pairs("x.tsv", rows), null_genome=True)
    epitool.compute_features("pep-word")
    table = to_columns(epitool.export_features())
    actual = np.column_stack([table[f"{word} (enhancer)"] for word in pep.VOCABULARY])
    genome = NullGenome(0)
    expected = [
        genome.fetch_range("chr1", max(start - 4000, 0), start + 4050) for start in enhancers
    ]
    assert np.array_equal(actual, pep.count_words(expected))
