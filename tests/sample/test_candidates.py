import numpy as np

from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals, Peaks
from epitool.sample.candidates import Candidates
from epitool.sample.sample import Reference, Sample


def make_peaks(*rows, summits=None):
    chrom, start, end, signal = zip(*rows)
    intervals = Intervals.from_columns(chrom, start, end)
    return Peaks(
        intervals,
        np.array(signal, float),
        intervals.midpoint if summits is None else np.array(summits),
    )


def make_genes(*rows):
    """Make forward-strand genes from rows of a chromosome and its start sites."""
    starts = np.array([sites[0] for _, sites in rows])
    return Genes(
        Intervals.from_columns([chrom for chrom, _ in rows], starts, starts + 30_000),
        np.array([f"G{number}" for number in range(len(rows))], object),
        np.full(len(rows), "", object),
        np.ones(len(rows), np.int8),
        np.repeat(np.arange(len(rows)), [len(sites) for _, sites in rows]),
        np.concatenate([sites for _, sites in rows]),
    )


ONE_GENE = make_genes(("chr1", [10_000]))


def test_from_sample_widens_and_merges_summits():
    rows = [("chr10", 0, 90, 1), ("chr2", 1000, 3000, 2), ("chr2", 1000, 3000, 5)]
    candidates = Candidates.from_sample(
        Sample(
            reference=Reference(genes=ONE_GENE),
            candidate_peaks=make_peaks(*rows, summits=[10, 1500, 1900]),
        )
    )
    assert candidates.names.tolist() == ["chr2:1250-2150", "chr10:0-500"]
    assert candidates.elements.signal.tolist() == [5, 1]
    assert candidates.elements.summit.tolist() == [1900, 10]
    assert not candidates.are_input_peaks


def test_from_sample_keeps_disjoint_wide_peaks():
    rows = [("chr1", 10_400, 11_900, 3), ("chr1", 11_900, 12_400, 2), ("chr1", 90_000, 90_501, 1)]
    candidates = Candidates.from_sample(
        Sample(reference=Reference(genes=ONE_GENE), candidate_peaks=make_peaks(*rows))
    )
    assert candidates.names.tolist() == ["chr1:10400-11900", "chr1:11900-12400", "chr1:90000-90501"]
    assert candidates.classes.tolist() == ["promoter", "genic", "intergenic"]
    assert candidates.are_input_peaks


def test_from_sample_splits_broad_domain():
    candidates = Candidates.from_sample(
        Sample(
            reference=Reference(genes=ONE_GENE), candidate_peaks=make_peaks(("chr1", 0, 24000, 1))
        )
    )
    assert candidates.names.tolist() == ["chr1:0-8000", "chr1:8000-16000", "chr1:16000-24000"]


def test_from_sample_selects_most_accessible_start_site():
    genes = make_genes(("1", [10_000, 20_000, 20_200]), ("1", [50_000, 60_000]))
    peaks = make_peaks(("chr1", 9900, 10_100, 2), ("chr1", 20_100, 20_300, 9))
    candidates = Candidates.from_sample(
        Sample(reference=Reference(genes=genes), candidate_peaks=peaks)
    )
    assert candidates.start_sites.start.tolist() == [20_200, 50_000]


def test_iter_pairs_matches_brute_force(monkeypatch):
    monkeypatch.setattr("epitool.sample.candidates._BLOCK", 50)
    rng = np.random.default_rng(0)
    loci = [
        (f"chr{rng.integers(1, 4)}", int(position)) for position in rng.integers(500, 10**6, 330)
    ]
    peaks = make_peaks(*((chrom, position, position + 150, 1) for chrom, position in loci[30:]))
    genes = make_genes(*((chrom, [position]) for chrom, position in loci[:30]))
    candidates = Candidates.from_sample(
        Sample(reference=Reference(genes=genes), candidate_peaks=peaks)
    )
    intervals = candidates.elements.intervals
    is_selected = rng.random(len(intervals)) < 0.7
    expected = [
        (element, gene)
        for gene, (chrom, position) in enumerate(loci[:30])
        for element in np.flatnonzero(
            is_selected & (intervals.chrom == chrom) & (abs(intervals.midpoint - position) <= 10**5)
        )
    ]
    blocks = list(candidates.iter_pairs(10**5, elements=is_selected))
    assert len(blocks) > 3
    assert sorted(
        pair for block in blocks for pair in zip(block.element_indices, block.gene_indices)
    ) == sorted(expected)
    for block in blocks:
        assert np.array_equal(
            block.pairs.enhancer.pair_intervals.start, intervals.start[block.element_indices]
        )
        assert np.array_equal(
            block.pairs.promoter.pair_intervals.start, genes.site[block.gene_indices]
        )
