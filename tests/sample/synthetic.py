"""A synthetic sample, and writers for its files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyBigWig

from epitool.genome.intervals import Intervals
from epitool.sample.inputs import open_sample_files, read_sample


def write_rows(path, *columns):
    """Write a TSV file. A scalar column is repeated."""
    columns = np.broadcast_arrays(*(np.asarray(column, object) for column in columns))
    Path(path).write_text("".join("\t".join(map(str, row)) + "\n" for row in zip(*columns)))
    return Path(path)


def write_bed(path, intervals, *extra_columns):
    return write_rows(path, intervals.chrom, intervals.start, intervals.end, *extra_columns)


def write_peaks(path, intervals, signal=None):
    signal = (
        np.random.default_rng(len(intervals)).integers(1, 999, len(intervals))
        if signal is None
        else signal
    )
    return write_bed(
        path, intervals, ".", 0, ".", signal, -1, -1, (intervals.end - intervals.start) // 2
    )


def write_genes(path, promoters):
    bodies = replace(promoters, start=promoters.midpoint, end=promoters.midpoint + 5000)
    return write_bed(path, bodies, [f"G{row}" for row in range(len(bodies))], 0, "+")


def write_sites(path, intervals, strand=None):
    strand = np.random.default_rng(0).choice([1, -1], len(intervals)) if strand is None else strand
    return write_bed(path, intervals.to_windows(19), "CTCF", 6.5, np.where(strand > 0, "+", "-"))


def write_bigwig(path, *columns):
    """Write a bigWig whose header lists three chromosomes, with or without values."""
    rows = sorted(zip(*(column.tolist() for column in np.broadcast_arrays(*columns))))
    return write_bigwig_rows(path, dict.fromkeys(["chr1", "chr2", "chr3"], 65_000), rows)


def write_bigwig_rows(path, contig_lengths, rows):
    """`rows` are (contig, start, end, value), sorted in the order of `contig_lengths`."""
    with pyBigWig.open(str(path), "w") as writer:
        writer.addHeader(list(contig_lengths.items()))
        if rows:
            contigs, starts, ends, values = map(list, zip(*rows))
            writer.addEntries(contigs, starts, ends=ends, values=list(map(float, values)))
    return Path(path)


def write_manifest(*rows, path="tracks.csv"):
    Path(path).write_text("name,filename\n" + "".join(f"{name},{file}\n" for name, file in rows))
    return Path(path)


def build_sample(*rows, options=(), **files):
    """Read a sample from manifest `rows` and `files`. `options` go to read_sample."""
    if rows:
        files["tracks"] = write_manifest(*rows)
    with open_sample_files(**files) as sample_files:
        return read_sample(sample_files, **dict(options))


def make_random_intervals(seed, count, contigs=("chr1", "chr2"), length=20_000_000, width=200):
    rng = np.random.default_rng(seed)
    start = rng.integers(10_000, length, count)
    return Intervals.from_columns(rng.choice(contigs, count), start, start + width)


def simulate_liftover(intervals):
    """Shift each 4.5 Mb segment but the first by its own offset, as another assembly would."""
    offset = np.array([0, 71_003, 71_900, 350_017, 912_400])[
        np.minimum(intervals.start // 4_500_000, 4)
    ]
    return replace(intervals, start=intervals.start + offset, end=intervals.end + offset)


@dataclass(frozen=True)
class SyntheticSample:
    sites: Intervals
    promoters: Intervals
    enhancers: Intervals

    @classmethod
    def from_seed(cls, seed=0):
        return cls(
            make_random_intervals(seed, 800),
            make_random_intervals(seed + 1, 500),
            make_random_intervals(seed + 2, 900),
        )

    @property
    def ctcf(self):
        return Intervals.concatenate([self.sites[::2], make_random_intervals(9, 300)])

    @property
    def accessible(self):
        return Intervals.concatenate([self.sites[::2], self.promoters[::2], self.enhancers])
