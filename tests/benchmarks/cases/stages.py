"""The stages from a table of pairs to a report, except the networks."""

import io
from functools import partial

import numpy as np
import pyarrow.csv

from epitool.genome.intervals import Intervals, factorize_keys
from tests.benchmarks import inputs
from tests.benchmarks.job import PEER, Job
from tests.support import write_motifs

CONTEXT_OPTIONS = "--tracks tracks.csv --ctcf-sites sites.bed"
CONTEXT_ARGUMENTS = "tracks='tracks.csv', ctcf_sites='sites.bed'"


def read_output(benchmark, command):
    output = io.BytesIO(benchmark.run_shell(command).encode())
    options = pyarrow.csv.ParseOptions(delimiter="\t")
    table = pyarrow.csv.read_csv(output, parse_options=options)
    return {name: table[name].to_numpy() for name in table.column_names}


def convert_pairs(benchmark, pair_count, name="x", options=""):
    benchmark.run_shell(
        f"epitool convert {inputs.write_pairs(f'{name}.tsv', pair_count, seed=ord(name))} {options}"
    )


def export_folds(benchmark):
    return read_output(benchmark, "epitool export pairs --cell x --split chromosome")["fold"]


def prepare_conversion(benchmark):
    inputs.write_speid("x.h5", min(benchmark.scale_count(32_000), 128_000))
    # Otherwise only the first timed command would read from disk.
    benchmark.run_shell("sync && cat x.h5 > /dev/null")
    return Job(
        "5.1 GB of SPEID's HDF5",
        "epitool convert x.h5",
        "convert('x.h5')",
        "h5py, `argmax` and Zarr",
        (f"{PEER} convert_hdf5",),
    )


def prepare_features(benchmark):
    convert_pairs(benchmark, benchmark.scale_count(36_000))
    inputs.write_tracks(71, 30_000)
    pairs = read_output(benchmark, "epitool export pairs")
    enhancers, promoters = (
        Intervals.from_columns(pairs[f"{role}_chrom"], pairs[f"{role}_start"], pairs[f"{role}_end"])
        for role in ("enhancer", "promoter")
    )
    start = np.minimum(enhancers.end, promoters.end) + 1
    end = np.maximum(enhancers.start, promoters.start) - 1
    between = Intervals(enhancers.contigs, enhancers.contig, start, end)[end > start]
    regions = Intervals.concatenate([enhancers, promoters, between])
    regions = regions[factorize_keys(regions.compute_hashes())[0]]
    inputs.write_bed("regions.bed", regions[np.lexsort((regions.start, regions.chrom.astype(str)))])
    return Job(
        "`epw` features, 36,000 pairs, 71 tracks",
        "epitool features --set epw --tracks tracks.csv",
        "compute_features('epw', tracks='tracks.csv')",
        "`bedtools map` on every core",
        (f"{PEER} map_signal",),
    )


def prepare_targetfinder(benchmark, tune=False):
    benchmark.run_shell(prepare_features(benchmark).command)
    table = read_output(benchmark, "epitool export features")
    values = np.column_stack([table[name] for name in table if name.endswith(")")])
    np.savez("peer.npz", values.astype(np.float32), table["label"], export_folds(benchmark))
    if tune:
        return Job(
            "TargetFinder's tree counts, at one depth and fold",
            "epitool train --model targetfinder --tune --depth 4 --fold 0",
            "train('targetfinder', Training(fold=0), trees=TreeSettings(depth=4, tune=True))",
            "`GridSearchCV`",
            (f"{PEER} fit_trees 4000 4",),
        )
    return Job(
        "1,000 trees, five folds",
        "epitool train --model targetfinder --trees 1000",
        "train('targetfinder', trees=TreeSettings(1000))",
        "scikit-learn",
        (f"{PEER} fit_trees 1000",),
    )


def prepare_overlap(benchmark):
    for name in "xy":
        inputs.write_pairs(
            f"{name}.bedpe", benchmark.scale_count(300_000), ord(name), 1, promoter_count=20_000
        )
        benchmark.run_shell(f"epitool convert {name}.bedpe")
    peer = "bedtools pairtopair -a x.bedpe -b y.bedpe -f 0.2 -is"
    return Job(
        "300,000 stored pairs against 300,000",
        "epitool overlap",
        "overlap()",
        "`bedtools pairtopair`",
        (peer,),
    )


def compute_context_features(benchmark, pair_count):
    convert_pairs(benchmark, pair_count)
    inputs.write_tracks(6, 60_000)
    benchmark.run_shell(f"epitool features --set context {CONTEXT_OPTIONS}")


def prepare_context_training(benchmark):
    compute_context_features(benchmark, benchmark.scale_count(40_000))
    return Job("Five folds, 40,000 pairs", "epitool train --model context", "train('context')")


def prepare_context_prediction(benchmark):
    compute_context_features(benchmark, 20_000)
    benchmark.run_shell("epitool train --model context")
    pair_count = benchmark.scale_count(5_000_000)
    enhancer_count = benchmark.scale_count(250_000)
    inputs.write_pairs(
        "new.tsv", pair_count, 7, enhancer_count=enhancer_count, promoter_count=20_000
    )
    return Job(
        "Five million candidates",
        f"epitool predict context-x new.tsv {CONTEXT_OPTIONS}",
        f"predict('context-x', 'new.tsv', {CONTEXT_ARGUMENTS})",
    )


def prepare_report(benchmark):
    compute_context_features(benchmark, benchmark.scale_count(40_000))
    benchmark.run_shell("epitool train --model context --trees 50")
    return Job("A context run of 40,000 pairs", "epitool report", "write_report()")


def prepare_stage(command, call, benchmark, options=""):
    convert_pairs(benchmark, benchmark.scale_count(40_000), options=options)
    return Job("40,000 pairs", f"epitool {command}", call)


def prepare_first_audit(benchmark):
    benchmark.run_shell(prepare_features(benchmark).command)
    benchmark.run_shell("epitool train --model targetfinder --trees 50")
    return Job("The first audit of a run on 71 tracks, 36,000 pairs", "epitool audit", "audit()")


def prepare_candidates(benchmark):
    rng = np.random.default_rng(0)
    inputs.write_bed("e.bed", inputs.generate_elements(rng, benchmark.scale_count(150_000), 200))
    inputs.write_bed("p.bed", inputs.generate_elements(rng, 20_000, 999))
    return Job(
        "2.1 million candidates",
        "epitool pairs --enhancers e.bed --promoters p.bed",
        "pairs('e.bed', 'p.bed')",
        "`bedtools window`",
        ("bedtools window -a e.bed -b p.bed -w 1000000",),
    )


def prepare_motif_features(benchmark):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("ACGT"), rng.integers(7, 17))) for _ in range(880)]
    write_motifs("m.meme", words)
    convert_pairs(benchmark, benchmark.scale_count(4000), options="--null-genome")
    return Job(
        "880 motifs, 4,000 pairs",
        "epitool features --set pep-motif --motifs m.meme",
        "compute_features('pep-motif', motifs='m.meme')",
    )


prepare_sequence_stage = partial(prepare_stage, options="--null-genome")
CASES = {
    "convert": prepare_conversion,
    "features": prepare_features,
    "targetfinder": prepare_targetfinder,
    "tune": partial(prepare_targetfinder, tune=True),
    "overlap": prepare_overlap,
    "context-train": prepare_context_training,
    "context-predict": prepare_context_prediction,
    "pairs": prepare_candidates,
    "pep-motif": prepare_motif_features,
    "pep-word": partial(
        prepare_sequence_stage, "features --set pep-word", "compute_features('pep-word')"
    ),
    "split": partial(prepare_stage, "split locus", "split('locus')"),
    "augment": partial(prepare_sequence_stage, "augment", "augment()"),
    "propensity": partial(
        prepare_stage, "propensity --split random", "propensity((), Training(split='random'))"
    ),
    "audit": partial(prepare_stage, "audit --split random", "audit(split='random')"),
    "first-audit": prepare_first_audit,
    "report": prepare_report,
    "help": lambda benchmark: Job("`train --help`", "epitool train --help", "None"),
}
