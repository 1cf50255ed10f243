"""From a sample's files to links: `link`, and the reading, checking and joining around it."""

from dataclasses import replace
from functools import partial

import numpy as np

from epitool.formats.tables.writer import build_coordinate_columns
from tests.benchmarks import inputs
from tests.benchmarks.cases.stages import (
    CONTEXT_ARGUMENTS,
    CONTEXT_OPTIONS,
    compute_context_features,
)
from tests.benchmarks.job import CaseUnavailableError, Job


def prepare_link(benchmark, model="regulation"):
    inputs.write_sample(benchmark.scale)
    options = "--tracks tracks.csv"
    arguments = "tracks='tracks.csv'"
    if model == "contact":
        options = CONTEXT_OPTIONS
        arguments = CONTEXT_ARGUMENTS
    return Job(
        f"`link --model {model}`, 200,000 peaks, 20,000 genes, six tracks",
        f"epitool link --model {model} --peaks atac.narrowPeak.gz --genes genes.bed {options}",
        f"link('atac.narrowPeak.gz', 'genes.bed', model={model!r}, {arguments})",
    )


def prepare_first_link(benchmark):
    return replace(prepare_link(benchmark), has_cold_cache=True)


def prepare_first_demo(benchmark):
    if benchmark.scale != 1:
        raise CaseUnavailableError("the demo has one size")
    return Job(
        "The demo, with compilation",
        "epitool demo by-command",
        "demo('by-function')",
        has_cold_cache=True,
    )


def sample_nearby_pairs(rng, peaks, promoters, count):
    """Return indices of random peaks, and of one of the ten promoters around each."""
    element = rng.integers(len(peaks), size=count)
    span = int(peaks.end.max()) + inputs.MARGIN
    global_starts = promoters.contig * span + promoters.start
    next_promoter = np.searchsorted(
        global_starts, peaks.contig[element] * span + peaks.start[element]
    )
    gene = np.clip(next_promoter + rng.integers(-5, 5, count), 0, len(promoters) - 1)
    is_same_contig = peaks.contig[element] == promoters.contig[gene]
    return np.unique(np.column_stack([element, gene])[is_same_contig], axis=0).T


def prepare_validation(benchmark):
    peaks, promoters = inputs.write_sample(benchmark.scale)
    element, gene = sample_nearby_pairs(np.random.default_rng(0), peaks, promoters, 1000)
    inputs.write_table(
        "few.tsv", build_coordinate_columns(peaks[element], promoters[gene]), header=True
    )
    return Job(
        "Reading and validating six tracks, to score 1,000 pairs",
        f"epitool predict contact few.tsv {CONTEXT_OPTIONS}",
        f"predict('contact', 'few.tsv', {CONTEXT_ARGUMENTS})",
    )


def prepare_read_counts(benchmark, file_format):
    rng = np.random.default_rng(0)
    peaks = inputs.generate_elements(rng, benchmark.scale_count(150_000), 300)
    # Nine in ten regions are enhancers, each paired with the tenth.
    is_promoter = np.arange(len(peaks)) % 10 == 0
    enhancers = peaks[~is_promoter]
    promoters = peaks[is_promoter]
    promoters = promoters[np.arange(len(enhancers)) // 9]
    is_same_contig = enhancers.contig == promoters.contig
    inputs.write_table(
        "x.tsv",
        build_coordinate_columns(enhancers[is_same_contig], promoters[is_same_contig]),
        header=True,
    )
    benchmark.run_shell("epitool convert x.tsv")
    inputs.write_bed("regions.bed", peaks)
    reads = inputs.generate_reads(rng, benchmark.scale_count(10_000_000), peaks)
    coverage = "bedtools coverage -sorted -counts -a regions.bed -b"
    if file_format == "bam":
        path = inputs.write_bam("atac.bam", rng, reads)
        peer_name = "`samtools view -c`, `bedtools coverage`"
        peers = (f"samtools view -c {path}", f"{coverage} {path}")
    else:
        barcodes = np.array([f"{n:016d}-1" for n in range(5000)], object)
        extra_columns = {
            "name": rng.choice(barcodes, len(reads)),
            "count": np.ones(len(reads), int),
        }
        path = inputs.write_bed("atac_fragments.tsv.gz", reads.widen(50), **extra_columns)
        peer_name = "`bedtools coverage`"
        peers = (f"{coverage} {path}",)
    inputs.write_manifest([("ATAC", path)])
    command = "epitool features --set ep --tracks tracks.csv"
    return Job(
        f"Ten million reads as {file_format}, in 150,000 regions",
        command,
        "compute_features('ep', tracks='tracks.csv')",
        peer_name,
        peers,
    )


def prepare_model_file(benchmark, step):
    description = f"`{step}` of a context model with 800 trees a fold"
    compute_context_features(benchmark, 4000)
    benchmark.run_shell(f"epitool train --model context --trees {benchmark.scale_count(800)}")
    export = "epitool export model context-x -o x.epitool --replace"
    if step == "export":
        return Job(description, export, "export_model('context-x', 'x.epitool', replace=True)")
    benchmark.run_shell(f"{export} && rm -r epitool.zarr")
    if step == "info":
        return Job(description, "epitool info x.epitool", "info('x.epitool')")
    inputs.write_pairs("new.tsv", benchmark.scale_count(100_000), 7)
    return Job(
        description,
        f"epitool predict x.epitool new.tsv {CONTEXT_OPTIONS}",
        f"predict('x.epitool', 'new.tsv', {CONTEXT_ARGUMENTS})",
    )


def prepare_overlap_join(benchmark):
    """Write predictions in ABC's schema, and tested pairs whose elements have other bounds."""
    rng = np.random.default_rng(0)
    peaks = inputs.generate_elements(rng, benchmark.scale_count(1_000_000), 300)
    promoters = inputs.generate_elements(rng, benchmark.scale_count(20_000), 400)
    names = np.array([f"GENE{n}" for n in range(len(promoters))], object)
    element, gene = sample_nearby_pairs(rng, peaks, promoters, benchmark.scale_count(9_200_000))
    elements = peaks[element]
    predictions = {
        "chr": elements.chrom,
        "start": elements.start,
        "end": elements.end,
        "TargetGene": names[gene],
    }
    predictions["ABC.Score"] = rng.random(len(elements)).round(6)
    inputs.write_table("abc.tsv", predictions, header=True)
    tested = rng.choice(len(elements), benchmark.scale_count(10_000), replace=False)
    screen = build_coordinate_columns(elements[tested].widen(100), promoters[gene[tested]])
    screen["promoter_name"] = names[gene[tested]]
    screen["label"] = (rng.random(len(tested)) < 0.05).astype(int)
    benchmark.run_shell(f"epitool convert {inputs.write_table('x.tsv', screen, header=True)}")
    return Job(
        "Six million predictions against 10,000 pairs",
        "epitool evaluate --scores abc.tsv",
        "import_scores('abc.tsv')",
    )


def prepare_genome_scan(benchmark):
    if benchmark.scale > 1:
        raise CaseUnavailableError("ten genomes would take 30 GB of disk")
    length = benchmark.scale_count(150_000_000)
    inputs.write_fasta("genome.fa", length)
    elements = inputs.generate_elements(
        np.random.default_rng(0), 1000, 300, length - 3 * inputs.MARGIN
    )
    promoters = replace(elements, start=elements.start + 100_000, end=elements.end + 100_000)
    inputs.write_table("x.tsv", build_coordinate_columns(elements, promoters), header=True)
    benchmark.run_shell("epitool convert x.tsv")
    command = "epitool features --set context --genome genome.fa"
    return Job(
        "CTCF sites in 3 billion bases of FASTA",
        command,
        "compute_features('context', genome='genome.fa')",
    )


CASES = {
    "link": prepare_link,
    "link-contact": partial(prepare_link, model="contact"),
    "link-abc": partial(prepare_link, model="abc"),
    "link-first": prepare_first_link,
    "demo-first": prepare_first_demo,
    "validation": prepare_validation,
    "count-bam": partial(prepare_read_counts, file_format="bam"),
    "count-fragments": partial(prepare_read_counts, file_format="fragments"),
    "model-export": partial(prepare_model_file, step="export"),
    "model-info": partial(prepare_model_file, step="info"),
    "model-predict": partial(prepare_model_file, step="predict"),
    "overlap-join": prepare_overlap_join,
    "genome-scan": prepare_genome_scan,
}
