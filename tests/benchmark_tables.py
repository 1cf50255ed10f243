"""A small simulated benchmark with loci and repeated elements, as columns that tests can edit."""

from pathlib import Path

import numpy as np

from epitool.formats.tables.known_schemas import COORDINATE_FIELDS


def simulate_benchmark(seed=0, chromosomes=12, loci=4, gap=3_000_000):
    """Pair 8 enhancers with 5 genes per locus. Labels depend on both elements and on noise."""
    rng = np.random.default_rng(seed)
    chrom, locus, enhancer, gene = np.indices((chromosomes, loci, 8, 5)).reshape(4, -1)
    origin = 100_000 + gap * locus
    enhancer_start = origin + 9_000 * enhancer
    promoter_start = origin + 100_000 + 11_000 * gene
    enhancer_effect = rng.normal(size=(chromosomes, loci, 8, 1))
    promoter_effect = rng.normal(size=(chromosomes, loci, 1, 5))
    latent = (enhancer_effect + promoter_effect).ravel() + 0.5 * rng.normal(size=len(chrom))
    chrom_names = np.char.add("chr", (chrom + 1).astype(str))
    enhancers = chrom_names, enhancer_start, enhancer_start + 500
    promoters = chrom_names, promoter_start, promoter_start + 1
    return dict(zip(COORDINATE_FIELDS, (*enhancers, *promoters))) | {
        "promoter_name": np.array(["G{}_{}_{}".format(*key) for key in zip(chrom, locus, gene)]),
        "label": (latent > 1.7).astype(int),
    }


def write_columns(path, columns, rows=slice(None), preamble="", **extra_columns):
    columns = {name: np.asarray(values)[rows] for name, values in (columns | extra_columns).items()}
    lines = [columns, *zip(*columns.values())]
    Path(path).write_text(preamble + "".join("\t".join(map(str, line)) + "\n" for line in lines))
    return path


def duplicate_rows(table):
    return {name: np.tile(values, 2) for name, values in table.items()}


def get_chromosome_numbers(table):
    return np.char.replace(table["enhancer_chrom"], "chr", "").astype(int)


def simulate_scores(table, effect_size, seed=1):
    """Simulate standard normal scores, with `effect_size` added for positives."""
    noise = np.random.default_rng(seed).normal(size=len(table["label"]))
    return effect_size * table["label"] + noise
