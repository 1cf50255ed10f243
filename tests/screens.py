"""A small simulated sample with every track of the regulation model, and a CRISPR screen on it."""

from dataclasses import replace

import numpy as np

from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals, Peaks
from epitool.genome.pairs import Pairs
from epitool.sample.candidates import Candidates
from epitool.sample.sample import Reference, Sample
from epitool.sample.tracks import PeakTrack

CHROMOSOME_LENGTH = 3_000_000
MARKS = ("H3K27ac", "H3K4me3", "POLR2A", "CTCF", "RAD21")


def make_peaks(chrom, summit, signal, width=200):
    return Peaks(
        Intervals.from_columns(chrom, summit - width // 2, summit + width // 2), signal, summit
    )


def replace_peaks(sample, peaks):
    """Replace the accessibility peaks of `sample`."""
    return replace(
        sample, tracks={**sample.tracks, "DNase": PeakTrack(peaks)}, candidate_peaks=peaks
    )


def select_peaks(peaks, rows):
    return Peaks(peaks.intervals[rows], peaks.signal[rows], peaks.summit[rows])


def simulate_sample(chromosomes=("chr9", "chr10", "chr12", "chr14"), seed=0):
    """Simulate 30 genes and 150 peaks per chromosome. Every fifth gene has a closed promoter."""
    # The shipped model's record depends on the random stream, which RandomState keeps stable.
    rng = np.random.RandomState(seed)
    count = 30 * len(chromosomes)
    gene_chrom = np.repeat(chromosomes, 30)
    site = rng.randint(100_000, CHROMOSOME_LENGTH, count).astype(np.int64)
    strand = rng.choice([1, -1], count).astype(np.int8)
    length = rng.randint(2000, 90_000, count)
    start = np.where(strand > 0, site, site + 1 - length)
    symbols = np.array(["ACTB", "GAPDH", *(f"GENE{n}" for n in range(2, count))], object)
    ids = np.array([f"ENSG09{n:09}" for n in range(count)], object)
    body = Intervals.from_columns(gene_chrom, start, start + length)
    genes = Genes(body, symbols, ids, strand, np.arange(count), site)

    is_open = np.arange(count) % 5 != 4
    chrom = np.concatenate([gene_chrom[is_open], np.repeat(chromosomes, 126)])
    summit = np.concatenate(
        [site[is_open], rng.randint(5000, CHROMOSOME_LENGTH, 126 * len(chromosomes))]
    )
    signal = rng.lognormal(2, 1, len(summit))
    signal[: is_open.sum()] += 10
    tracks = {}
    for name in MARKS:
        rows = rng.rand(len(summit)) < 0.4
        height = np.sqrt(signal[rows]) * rng.lognormal(0, 1, rows.sum())
        tracks[name] = PeakTrack(make_peaks(chrom[rows], summit[rows], height, 1600))
    return replace_peaks(
        Sample(reference=Reference(genes=genes), tracks=tracks), make_peaks(chrom, summit, signal)
    )


def build_all_pairs(sample, max_distance=1_000_000):
    """Build the sample's candidate pairs as a user's table would have them, with gene names."""
    candidates = Candidates.from_sample(sample)
    blocks = list(candidates.iter_pairs(max_distance))
    elements = np.concatenate([block.element_indices for block in blocks])
    genes = np.concatenate([block.gene_indices for block in blocks])
    pairs = Pairs.from_intervals(
        candidates.elements.intervals[elements], candidates.start_sites[genes]
    )
    names = {
        "promoter_name": candidates.genes.symbol[genes],
        "gene_id": candidates.genes.gene_id[genes],
    }
    return replace(pairs, names=names)


def simulate_screen(sample, seed=0):
    """Label pairs by acetylation times contact, with noise."""
    pairs = build_all_pairs(sample, 200_000)
    acetylation = sample.tracks["H3K27ac"].sum_signal(pairs.enhancer.pair_intervals)
    effect = (1 + acetylation) * 5000 / (pairs.compute_distances() + 5000)
    noise = np.random.default_rng(seed).lognormal(0, 0.3, len(pairs))
    return replace(pairs, label=(effect * noise > 0.7).astype(np.int8))


def _write_columns(path, *columns, header=""):
    path.write_text(header + "".join("\t".join(map(str, row)) + "\n" for row in zip(*columns)))
    return path


def write_sample(sample, directory):
    """Write genes.bed, tracks.csv and a BED file named after each track."""
    for name, track in sample.tracks.items():
        peaks = track.peaks.intervals
        columns = peaks.chrom, peaks.start, peaks.end, "." * len(peaks), track.peaks.signal
        _write_columns(directory / f"{name}.bed", *columns)
    manifest_rows = "".join(f"{name},{name}.bed\n" for name in sample.tracks)
    (directory / "tracks.csv").write_text("name,filename\n" + manifest_rows)
    genes = sample.reference.genes
    strand = np.where(genes.strand > 0, "+", "-")
    columns = genes.body.chrom, genes.body.start, genes.body.end, genes.symbol, "0" * len(genes)
    _write_columns(directory / "genes.bed", *columns, strand)


def write_screen(pairs, path):
    """Write `pairs` with the columns of the ENCODE CRISPR benchmark."""
    anchors = [anchor.pair_intervals for anchor in pairs.anchors]
    coordinates = [column for a in anchors for column in (a.chrom, a.start, a.end)]
    header = "chrom chromStart chromEnd chrTSS startTSS endTSS measuredGeneSymbol Regulated\n"
    label = np.where(pairs.labels == 1, "TRUE", "FALSE")
    columns = (*coordinates, pairs.names["promoter_name"], label)
    return _write_columns(path, *columns, header=header.replace(" ", "\t"))
