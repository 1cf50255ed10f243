"""A small simulated genome, with cell lines whose loops follow a known rule.

Among the CTCF sites that a cell line binds, a loop joins adjacent sites of convergent orientation.
Enhancers and promoters cluster around sites, so their windows overlap, and negatives are sampled
as TargetFinder samples them. That reproduces the leakage of the public benchmark.

Genes and accessibility peaks are independent of the loops. In simulated clusters, the peaks near
some genes are open in one cluster only, and a trait's variants lie in those of the first cluster.
"""

from dataclasses import dataclass, replace

import numpy as np

from epitool.genome import DnaArray, FloatArray, IndexArray, IntArray, dna
from epitool.genome.intervals import Intervals

CTCF_CONSENSUS = "CCACCAGGGGGCGC"
_MEAN_SITE_SPACING = 45_000
_MAX_SITE_OFFSET = 600  # bases between an element and its site
_ELEMENT_LENGTH = 200
_NEGATIVES_PER_POSITIVE = 10
_MAX_DISTANCE = 250_000
_GENE_LENGTH = 15_000
_DISTAL_PEAKS_PER_GENE = 4
_SPECIFIC_GENE_FRACTION = 0.3
_CLOSED_PEAK_SCALE = 0.03  # of a specific peak's signal in the other clusters
_FRAGMENTS_PER_CLUSTER = 100_000  # above `LOW_DEPTH`, once scaled to a human genome
_CELLS_PER_CLUSTER = 50
_CREDIBLE_SET_COUNT = 20
_SET_POSTERIORS = (0.7, 0.2, 0.1)
_SET_OFFSETS = (0, 1500, -2500)  # bases from the causal variant


@dataclass(frozen=True)
class SimulatedCellLine:
    enhancers: Intervals  # a row per pair
    promoters: Intervals
    label: IntArray
    tracks: dict[str, tuple[Intervals, FloatArray]]  # peaks and their signal


@dataclass(frozen=True)
class Simulation:
    chromosomes: dict[str, DnaArray]
    sites: Intervals
    strand: IntArray
    cells: dict[str, SimulatedCellLine]


@dataclass(frozen=True)
class SimulatedClusters:
    genes: Intervals
    strand: IntArray
    peaks: Intervals
    signal: FloatArray  # clusters by peaks
    fragments: Intervals
    fragment_cells: IndexArray
    cell_clusters: IndexArray
    variants: Intervals
    credible_sets: IndexArray  # of each variant
    posteriors: FloatArray


def _sample_elements(
    sites: Intervals, rows: IndexArray, max_offset: int, rng: np.random.Generator
) -> Intervals:
    """Draw an element within `max_offset` bases of each of `sites[rows]`."""
    offsets = rng.integers(-max_offset, max_offset + 1, len(rows))
    start = sites.midpoint[rows] + offsets - _ELEMENT_LENGTH // 2
    return Intervals(sites.contigs, sites.contig[rows], start, start + _ELEMENT_LENGTH)


def _simulate_cell_line(
    sites: Intervals, strand: IntArray, affinity: FloatArray, rng: np.random.Generator
) -> SimulatedCellLine:
    site_count = len(sites)
    binding = np.clip(affinity + rng.normal(0, 0.15, site_count), 0.02, 1)
    bound_sites = np.flatnonzero(binding > 0.35)
    left = bound_sites[:-1]
    right = bound_sites[1:]
    is_loop = (strand[left] > 0) & (strand[right] < 0) & (sites.contig[left] == sites.contig[right])
    loop_partner = np.full(site_count, -1)
    loop_partner[left[is_loop]] = right[is_loop]
    loop_partner[right[is_loop]] = left[is_loop]

    enhancer_sites = np.repeat(np.arange(site_count), rng.poisson(3, site_count))
    promoter_sites = np.flatnonzero(rng.random(site_count) < 0.7)
    enhancers = _sample_elements(sites, enhancer_sites, _MAX_SITE_OFFSET, rng)
    promoters = _sample_elements(sites, promoter_sites, _MAX_SITE_OFFSET, rng)
    distance = abs(enhancers.midpoint[:, None] - promoters.midpoint)
    enhancer_rows, promoter_rows = np.nonzero(
        (enhancers.contig[:, None] == promoters.contig)
        & (distance > 10_000)
        & (distance < _MAX_DISTANCE)
    )
    label = loop_partner[enhancer_sites[enhancer_rows]] == promoter_sites[promoter_rows]
    has_positive_enhancer = np.isin(enhancer_rows, enhancer_rows[label])
    has_positive_promoter = np.isin(promoter_rows, promoter_rows[label])
    eligible_rows = np.flatnonzero(~label & ~(has_positive_enhancer & has_positive_promoter))
    negatives = rng.permutation(eligible_rows)[: _NEGATIVES_PER_POSITIVE * label.sum()]
    rows = np.sort(np.concatenate([np.flatnonzero(label), negatives]))

    def add_noise(signal: FloatArray) -> FloatArray:
        return np.round(100 * signal * rng.lognormal(0, 0.2, len(signal)), 2)

    all_sites = np.arange(site_count)
    tracks = {
        "CTCF": (_sample_elements(sites, all_sites, 10, rng), add_noise(binding)),
        "RAD21": (_sample_elements(sites, all_sites, 10, rng), add_noise(binding**2)),
        "H3K27ac": (enhancers, add_noise(rng.random(len(enhancers)))),
        "H3K4me3": (promoters, add_noise(rng.random(len(promoters)))),
    }
    return SimulatedCellLine(
        enhancers[enhancer_rows[rows]],
        promoters[promoter_rows[rows]],
        label[rows].astype(np.int8),
        tracks,
    )


def simulate_dataset(
    names: list[str], chromosome_count: int, sites_per_chromosome: int, seed: int
) -> Simulation:
    """Simulate a genome, its CTCF sites, and a cell line for each of `names`."""
    rng = np.random.default_rng(seed)
    contigs = tuple(f"chr{number}" for number in range(1, chromosome_count + 1))
    shape = chromosome_count, sites_per_chromosome
    starts = rng.integers(_MEAN_SITE_SPACING // 2, _MEAN_SITE_SPACING * 3 // 2, shape).cumsum(1)
    sites = Intervals(
        contigs,
        np.repeat(np.arange(chromosome_count), sites_per_chromosome),
        starts.ravel(),
        starts.ravel() + len(CTCF_CONSENSUS),
    )
    strands = rng.choice([1, -1], len(sites))
    motif = dna.encode(CTCF_CONSENSUS.encode())
    sequences = {
        name: 1 << rng.integers(4, size=last_start + _MEAN_SITE_SPACING, dtype=np.uint8)
        for name, last_start in zip(contigs, starts[:, -1])
    }
    for name, start, strand in zip(sites.chrom, sites.start, strands):
        bases = motif if strand > 0 else dna.reverse_complement(motif)
        sequences[name][start : start + len(motif)] = bases
    affinity = rng.random(len(sites))
    cell_lines = {name: _simulate_cell_line(sites, strands, affinity, rng) for name in names}
    return Simulation(sequences, sites, strands, cell_lines)


def simulate_genes(
    promoters: Intervals, seed: int
) -> tuple[Intervals, IntArray, tuple[Intervals, FloatArray]]:
    """Return a gene body and strand per promoter, and accessibility peaks with their signal."""
    rng = np.random.default_rng(seed)
    strand = rng.choice([1, -1], len(promoters))
    start = np.where(strand > 0, promoters.midpoint, promoters.midpoint + 1 - _GENE_LENGTH)
    bodies = replace(promoters, start=start, end=start + _GENE_LENGTH)
    promoter_rows = np.repeat(np.arange(len(promoters)), _DISTAL_PEAKS_PER_GENE)
    distal_peaks = _sample_elements(promoters, promoter_rows, _MEAN_SITE_SPACING // 3, rng)
    mean_log_signal = np.repeat([4.5, 3.0], [len(promoters), len(distal_peaks)])
    signal = np.round(rng.lognormal(mean_log_signal, 0.8), 1)
    return bodies, strand, (Intervals.concatenate([promoters, distal_peaks]), signal)


def simulate_clusters(promoters: Intervals, cluster_count: int, seed: int) -> SimulatedClusters:
    """Simulate single-cell ATAC of clusters with shared peaks, and fine-mapped variants."""
    genes, strand, (peaks, mean_signal) = simulate_genes(promoters, seed)
    rng = np.random.default_rng([seed, 1])
    gene_indices = np.arange(len(genes))
    peak_genes = np.concatenate([gene_indices, np.repeat(gene_indices, _DISTAL_PEAKS_PER_GENE)])
    is_specific = (rng.random(len(genes)) < _SPECIFIC_GENE_FRACTION)[peak_genes]
    peak_clusters = rng.integers(cluster_count, size=len(genes))[peak_genes]
    is_closed = is_specific & (peak_clusters != np.arange(cluster_count)[:, None])
    noise = rng.lognormal(0, 0.2, is_closed.shape)
    signal = np.round(mean_signal * noise * np.where(is_closed, _CLOSED_PEAK_SCALE, 1), 2)

    cell_clusters = np.repeat(np.arange(cluster_count), _CELLS_PER_CLUSTER)
    fragment_peaks = np.concatenate(
        [rng.choice(len(peaks), _FRAGMENTS_PER_CLUSTER, p=row / row.sum()) for row in signal]
    )
    first_cells = np.repeat(np.arange(cluster_count), _FRAGMENTS_PER_CLUSTER) * _CELLS_PER_CLUSTER
    fragment_cells = first_cells + rng.integers(_CELLS_PER_CLUSTER, size=len(first_cells))
    fragments = _sample_elements(peaks, fragment_peaks, _ELEMENT_LENGTH // 2, rng)
    order = np.lexsort((fragments.start, fragments.contig))

    is_distal = np.arange(len(peaks)) >= len(genes)
    eligible_peaks = np.flatnonzero(is_specific & (peak_clusters == 0) & is_distal)
    causal_peaks = np.sort(rng.permutation(eligible_peaks)[:_CREDIBLE_SET_COUNT])
    credible_sets, members = np.indices((len(causal_peaks), len(_SET_OFFSETS))).reshape(2, -1)
    variant_peaks = peaks[causal_peaks[credible_sets]]
    positions = variant_peaks.midpoint + np.take(_SET_OFFSETS, members)
    return SimulatedClusters(
        genes,
        strand,
        peaks,
        signal,
        fragments[order],
        fragment_cells[order],
        cell_clusters,
        replace(variant_peaks, start=positions, end=positions + 1),
        credible_sets,
        np.take(_SET_POSTERIORS, members),
    )
