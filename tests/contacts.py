"""Simulated samples for the context features, with sites bound by every combination of tracks."""

from dataclasses import dataclass

import numpy as np

from epitool.genome.intervals import Intervals, MotifSites, Peaks
from epitool.genome.pairs import Pairs
from epitool.sample.sample import Reference, Sample
from epitool.sample.tracks import PeakTrack
from tests.features.slow_context import Peak, Site


@dataclass
class SimulatedChromosome:
    name: str
    tracks: dict
    sites: list
    pairs: list  # of (enhancer, promoter), each a start and an end


def simulate_chromosome(name="chr1", seed=0):
    rng = np.random.default_rng(seed)
    positions = np.sort(rng.choice(np.arange(10**5, 10**6, 1000), 60, replace=False))
    positions[-5:] += 3 * 10**6  # after a gap that is too long to count as covered
    strands = rng.choice([1, -1], len(positions))

    def sample_peaks(summits):
        summits = summits[rng.random(len(summits)) < 0.7].tolist()
        widths = rng.integers(50, 400, len(summits))
        signals = rng.integers(1, 30, len(summits))
        return [
            Peak(summit - 60, summit + width, summit, signal)
            for summit, width, signal in zip(summits, widths, signals)
        ]

    tracks = {
        "CTCF": sample_peaks(positions),
        "RAD21": sample_peaks(positions + strands * 12 + rng.integers(-9, 10, len(positions))),
        "DNase": sample_peaks(positions + rng.integers(-50, 200, len(positions))),
        "H3K27ac": sample_peaks(positions + 2111),
    }
    sites = [
        Site(position + 20, strand, rng.random()) for position, strand in zip(positions, strands)
    ]
    starts = rng.choice(positions, (8, 2)) + 2 * rng.integers(-1500, 1500, (8, 2))
    ends = starts + 2 * rng.integers(50, 1500, starts.shape)
    pairs = np.stack([starts, ends], axis=2).tolist()
    return SimulatedChromosome(name, tracks, [site for site in sites if rng.random() < 0.7], pairs)


def _collect_columns(chromosomes, get_rows):
    """Return the chromosome name of every row, followed by one array per field."""
    names = [chromosome.name for chromosome in chromosomes for _ in get_rows(chromosome)]
    return names, *np.array([row for chromosome in chromosomes for row in get_rows(chromosome)]).T


def make_sample(*chromosomes):
    tracks = {}
    for name in dict.fromkeys(name for chromosome in chromosomes for name in chromosome.tracks):
        chrom, start, end, summit, signal = _collect_columns(
            chromosomes, lambda chromosome, name=name: chromosome.tracks.get(name, [])
        )
        intervals = Intervals.from_columns(chrom, start, end)
        tracks[name] = PeakTrack(Peaks(intervals, signal.astype(float), summit))
    sites = None
    if any(chromosome.sites for chromosome in chromosomes):
        chrom, position, strand, score = _collect_columns(
            chromosomes, lambda chromosome: chromosome.sites
        )
        intervals = Intervals.from_columns(chrom, position - 10, position + 10)
        sites = MotifSites(intervals, strand.astype(np.int8), score)
    return Sample(reference=Reference(ctcf_sites=sites), tracks=tracks)


def make_pairs(*chromosomes):
    chrom, *bounds = _collect_columns(
        chromosomes,
        lambda chromosome: [[*enhancer, *promoter] for enhancer, promoter in chromosome.pairs],
    )
    return Pairs.from_intervals(
        Intervals.from_columns(chrom, *bounds[:2]), Intervals.from_columns(chrom, *bounds[2:])
    )
