"""Seeded inputs of any size, shaped like the real ones."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
from xopen import xopen

from epitool.formats.tables.writer import build_coordinate_columns
from epitool.genome.intervals import Intervals
from tests.support import generate_dna, to_one_hot

CONTIGS = tuple(f"chr{n}" for n in range(10, 30))
CONTIG_LENGTH = 140_000_000
MARGIN = 10**6  # at each end of a contig, where no element starts


def write_table(path, columns, header=False):
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with xopen(path, "wb", compresslevel=4, threads=0) as file:
        if header:
            file.write("\t".join(columns).encode() + b"\n")
        pyarrow.csv.write_csv(pa.table(columns), file, options)
    return path


def generate_elements(rng, count, width, length=CONTIG_LENGTH):
    """Generate random intervals, sorted by position."""
    contig, start = np.divmod(np.sort(rng.integers(len(CONTIGS) * length, size=count)), length)
    start += MARGIN
    return Intervals(CONTIGS, contig, start, start + rng.integers(width // 2, 2 * width, count))


def write_bed(path, intervals, **extra_columns):
    columns = {
        "chrom": intervals.chrom,
        "start": intervals.start,
        "end": intervals.end,
        "name": ["."] * len(intervals),
    }
    return write_table(path, columns | extra_columns)


def write_narrow_peak(path, intervals, rng):
    """Write the strongest peak first, as ENCODE does."""
    signal = rng.lognormal(3, 1, len(intervals)).round(5)
    order = np.argsort(-signal)
    intervals = intervals[order]
    signal = signal[order]
    unused = {"score": [0] * len(intervals), "strand": ["."] * len(intervals)}
    summit = intervals.midpoint - intervals.start
    return write_bed(
        path, intervals, **unused, signal=signal, p=[-1] * len(intervals), q=signal, summit=summit
    )


def write_manifest(files):
    lines = "".join(f"{name},{path}\n" for name, path in files)
    Path("tracks.csv").write_text("name,filename\n" + lines)


def write_pairs(
    path, row_count, seed=0, positive_rate=0.05, enhancer_count=None, promoter_count=None
):
    """Write TargetFinder-like pairs: 0.75 enhancers and 0.2 shared promoters per pair."""
    rng = np.random.default_rng(seed)
    genes = generate_elements(np.random.default_rng(0), promoter_count or row_count // 5, 1500)
    anchor_promoter = np.sort(rng.integers(len(genes), size=enhancer_count or row_count * 3 // 4))
    offset = rng.choice([-1, 1], len(anchor_promoter)) * rng.integers(
        10_000, 500_000, len(anchor_promoter)
    )
    start = genes.start[anchor_promoter] + offset
    peaks = Intervals(
        CONTIGS,
        genes.contig[anchor_promoter],
        start,
        start + rng.integers(100, 900, len(anchor_promoter)),
    )
    # An enhancer's first pair is with its anchor promoter, and later ones with the next promoters.
    enhancer = np.sort(np.resize(np.arange(len(peaks)), row_count))
    pair_number = np.arange(row_count) - np.searchsorted(enhancer, enhancer)
    promoter = np.minimum(anchor_promoter[enhancer] + pair_number, len(genes) - 1)
    promoter = np.where(
        genes.contig[promoter] == peaks.contig[enhancer], promoter, anchor_promoter[enhancer]
    )
    columns = build_coordinate_columns(peaks[enhancer], genes[promoter])
    columns["label"] = (rng.random(row_count) < positive_rate).astype(np.int8)
    return write_table(path, columns, header=not path.endswith(".bedpe"))


def write_ctcf_sites(rng, intervals):
    return write_bed(
        "sites.bed",
        intervals,
        score=[0] * len(intervals),
        strand=rng.choice(["+", "-"], len(intervals)),
    )


def write_tracks(count, peaks):
    """Write tracks.csv, of CTCF, RAD21 and unrelated marks, and sites.bed."""
    rng = np.random.default_rng(1)
    sites = generate_elements(rng, peaks, 300)
    assays = {"CTCF": sites, "RAD21": sites}
    assays |= {f"mark{n}": generate_elements(rng, peaks, 600) for n in range(count - 2)}
    write_manifest(
        (name, write_narrow_peak(f"{name}.narrowPeak.gz", intervals, rng))
        for name, intervals in assays.items()
    )
    write_ctcf_sites(rng, sites)


def write_sample(scale):
    """Write atac.narrowPeak.gz, genes.bed, sites.bed, and five extra_columns tracks in tracks.csv.

    At scale 1 there are 200,000 accessible peaks and 20,000 genes. The genome grows with the scale,
    so that they stay as dense. Returns the accessible peaks and the promoters.
    """
    rng = np.random.default_rng(2)
    length = int(CONTIG_LENGTH * scale)

    def generate_scaled(count, width):
        return generate_elements(rng, int(count * scale), width, length)

    def subsample(intervals, fraction):
        return intervals[rng.random(len(intervals)) < fraction]

    promoters = generate_scaled(20_000, 400)
    distal = generate_scaled(157_000, 300)
    motifs = generate_scaled(40_000, 16)
    active = subsample(promoters, 0.65)
    bound = subsample(motifs, 0.75).widen(150)
    accessible = Intervals.concatenate([active, distal, bound])
    assays = {
        "CTCF": Intervals.concatenate([bound, subsample(distal, 0.1)]),
        "RAD21": subsample(bound, 0.8),
        "POLR2A": Intervals.concatenate([subsample(active, 0.8), subsample(distal, 0.1)]),
        "H3K27ac": Intervals.concatenate([active, subsample(distal, 0.25)]).widen(800),
        "H3K4me3": Intervals.concatenate([active, subsample(distal, 0.1)]).widen(600),
    }
    files = [
        (name, write_narrow_peak(f"{name}.narrowPeak.gz", intervals, rng))
        for name, intervals in assays.items()
    ]
    write_manifest([("ATAC", write_narrow_peak("atac.narrowPeak.gz", accessible, rng)), *files])
    write_ctcf_sites(rng, motifs)
    write_genes(rng, promoters)
    return accessible, promoters


def write_genes(rng, promoters):
    is_forward = rng.random(len(promoters)) < 0.5
    body = rng.integers(2000, 100_000, len(promoters))
    start = np.where(is_forward, promoters.midpoint, promoters.midpoint - body)
    bodies = Intervals(CONTIGS, promoters.contig, start, start + body)
    names = [f"GENE{n}" for n in range(len(bodies))]
    write_bed(
        "genes.bed",
        bodies,
        name=names,
        score=[0] * len(bodies),
        strand=np.where(is_forward, "+", "-"),
    )


def generate_reads(rng, count, peaks):
    """Generate sorted intervals of 50 bases, of which a third lie in the peaks."""
    inside = peaks[rng.integers(len(peaks), size=count // 3)]
    outside = generate_elements(rng, count - len(inside), 50, int(peaks.start.max()) - MARGIN)
    contig = np.concatenate([inside.contig, outside.contig])
    start = np.concatenate([rng.integers(inside.start, inside.end), outside.start])
    order = np.lexsort((start, contig))
    return Intervals(CONTIGS, contig[order], start[order], start[order] + 50)


def write_bam(path, rng, intervals):
    """Write a sorted, indexed BAM. Bases and qualities repeat beyond gzip's window only."""
    import pysam

    def generate_strings(letters):
        choices = rng.choice(np.frombuffer(letters, np.uint8), (100_000, 50))
        return pa.array(choices.view("S50").ravel())

    bases = generate_strings(b"ACGT")
    qualities = generate_strings(b"FFFFFFFF:,")
    length = int(intervals.end.max()) + MARGIN
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open("reads.sam", "wb") as file:
        file.write(b"@HD\tVN:1.6\tSO:coordinate\n")
        file.writelines(f"@SQ\tSN:{contig}\tLN:{length}\n".encode() for contig in CONTIGS)
        for first in range(0, len(intervals), 10**6):
            block = intervals[first : first + 10**6]
            row_count = len(block)
            choices = rng.integers(len(bases), size=row_count)
            position_columns = [
                rng.permutation(row_count),
                rng.choice([0, 16], row_count),
                block.chrom,
                block.start + 1,
            ]
            constant_columns = [pa.repeat(value, row_count) for value in (60, "50M", "*", 0, 0)]
            columns = [
                *position_columns,
                *constant_columns,
                bases.take(choices),
                qualities.take(choices),
            ]
            pyarrow.csv.write_csv(pa.table(columns, list("abcdefghijk")), file, options)
    pysam.view("-b", "-@", "2", "-o", path, "reads.sam", catch_stdout=False)
    pysam.index(path)
    Path("reads.sam").unlink()
    return path


def write_fasta(path, length):
    """Write random bases, in lines of 60, for every contig."""
    rng = np.random.default_rng(3)
    letters = b"ACGT" * 64
    with open(path, "wb") as file:
        for contig in CONTIGS:
            lines = np.frombuffer(rng.bytes(length // 60 * 61).translate(letters), np.uint8).copy()
            lines[60::61] = ord("\n")
            file.write(f">{contig}\n".encode())
            file.write(lines)
    return path


def write_speid(path, row_count):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for role, length, fraction in (("enhancers", 3000, 0.75), ("promoters", 2000, 0.2)):
            blocks = [
                generate_dna(rng, 100, length) for _ in range(int(row_count * fraction / 100) + 1)
            ]
            distinct = np.concatenate(blocks)
            data = file.create_dataset(f"x_X_{role}", (row_count, 4, length), "f8")
            index = rng.permutation(row_count) % len(distinct)
            for start in range(0, row_count, 500):
                data[start : start + 500] = to_one_hot(distinct[index[start : start + 500]])
        file["xlabels"] = (rng.random(row_count) < 0.05).astype(int)
