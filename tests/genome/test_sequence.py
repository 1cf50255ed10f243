import numpy as np

from epitool.genome import dna
from epitool.genome.intervals import GlobalCoordinates, Intervals, cluster_overlaps
from epitool.genome.sequence import NullGenome
from epitool.genome.window_assembly import assemble_windows
from tests.support import generate_dna, to_one_hot


def test_encode_and_reverse_complement():
    codes = dna.encode(b"AcgT\r\nnRy")
    assert codes.tolist() == [1, 2, 4, 8, 0, 0, 0]
    assert dna.decode(dna.reverse_complement(codes)) == "NNNACGT"


def test_pack_one_hot_maps_other_values_to_n():
    array = to_one_hot(dna.encode(b"ACGTACGT")[None])
    array[0, :, 4:] = np.transpose([[0.25] * 4, [1, 1, 0, 0], [1, 0.5, 0, 0], [np.nan, 0, 0, 1]])
    assert dna.decode(dna.pack_one_hot(array, "ATCG")[0]) == "ACGTNNNN"


def test_null_genome_depends_only_on_seed_and_position():
    codes = NullGenome(0).fetch_range("chr1", 1000, 41000)
    assert np.array_equal(NullGenome(0).fetch_range("1", 1003, 1100), codes[3:100])
    for other in (
        NullGenome(1).fetch_range("chr1", 1000, 41000),
        NullGenome(0).fetch_range("chr2", 1000, 41000),
    ):
        assert abs((other == codes).mean() - 0.25) < 0.01
    assert abs(dna.compute_dinucleotide_ratios(codes[None])[0] - 1).max() < 0.08


def cluster_windows(*windows):
    identities = [np.array([hash(row.tobytes()) for row in array]) for array in windows]
    return cluster_overlaps(
        *GlobalCoordinates().get_spans(Intervals.concatenate(assemble_windows(windows, identities)))
    )


def test_assemble_windows_matches_coordinates():
    rng = np.random.default_rng(0)
    genome = generate_dna(rng, 120_000)
    starts = rng.integers(119_000, size=300)
    lengths = np.repeat([900, 500], 150)
    windows = [genome[start : start + length] for start, length in zip(starts, lengths)]
    actual = cluster_windows(np.array(windows[:150]), np.array(windows[150:]))
    expected = cluster_overlaps(starts, starts + lengths - 199)
    assert 10 < expected.max() < 200
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_assemble_windows_ignores_repeats():
    rng = np.random.default_rng(0)
    windows = generate_dna(rng, 30, 1500)
    windows[:10, 600:900] = generate_dna(rng, 300)
    windows[10:20, :300] = windows[10:20, -300:] = dna.encode(b"CA" * 150)
    windows[20:, :300] = windows[20:, -300:] = 0
    assert len(set(cluster_windows(windows))) == 30
