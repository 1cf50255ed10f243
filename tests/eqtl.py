"""Compare how often the top-scored gene and the nearest gene are a fine-mapped eQTL's eGene.

    python -m tests.eqtl DATA_DIRECTORY

The directory is the output of `epitool fetch models`, with variants/LCL.eqtl.GRCh38.tsv.gz added.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import epitool
from epitool.ingest.public_data import CORE_TRACKS

EQTL = "variants/LCL.eqtl.GRCh38.tsv.gz"


def read_egenes(data):
    tabs = pyarrow.csv.ParseOptions(delimiter="\t")
    table = pyarrow.csv.read_csv(data / EQTL, parse_options=tabs)
    genes = defaultdict(set)
    for row in table.to_pylist():
        genes[row["varID_hg38"]].add(row["gene_ensembl"])
    return genes


def rank_genes(data, model, with_tracks):
    """Return the link rows of each variant that overlaps a non-promoter element."""
    directory = data / "tracks/GM12878"
    tables = epitool.link(
        directory / CORE_TRACKS["GM12878"]["DNase-seq"],
        data / "genes/CollapsedGeneBounds.hg19.bed.gz",
        tracks=directory / "core.csv" if with_tracks else None,
        model=model,
        variants=data / EQTL,
        chain=data / "chain/hg38ToHg19.over.chain.gz",
        everything=True,
        style="e2g",
        cell="GM12878",
    )
    rows = defaultdict(list)
    for row in pa.concat_tables(tables).to_pylist():
        if row["class"] != "promoter" and row["DistanceToTSS"] <= 1_000_000:
            rows[row["variant"]].append(row)
    return rows


def compare_with_nearest(data, model, with_tracks):
    """Compute accuracies over the variants that have an eGene within 1 Mb."""
    egenes = read_egenes(data)
    outcomes = []
    for variant, rows in rank_genes(data, model, with_tracks).items():
        is_egene = [row["TargetGeneEnsemblID"] in egenes[variant] for row in rows]
        if any(is_egene):
            nearest = next(index for index, row in enumerate(rows) if row["nearest"])
            outcomes.append((is_egene[0], is_egene[nearest], nearest == 0))
    is_top_correct, nearest, is_agreeing = np.array(outcomes).T
    resampled = np.random.default_rng(0).choice(
        is_top_correct.astype(int) - nearest, (2000, len(is_top_correct))
    )
    low, high = np.quantile(resampled.mean(axis=1), [0.025, 0.975])
    return {
        "variants": len(is_top_correct),
        "best": is_top_correct.mean(),
        "nearest": nearest.mean(),
        "lead_low": low,
        "lead_high": high,
        "agree": is_agreeing.mean(),
        "right_if_agree": is_top_correct[is_agreeing].mean(),
        "best_if_not": is_top_correct[~is_agreeing].mean(),
        "nearest_if_not": nearest[~is_agreeing].mean(),
    }


if __name__ == "__main__":
    for model in ("regulation", "abc"):
        for with_tracks in (False, True):
            metrics = compare_with_nearest(Path(sys.argv[1]), model, with_tracks)
            figures = (f"{name} {value:.3g}" for name, value in metrics.items())
            print(model, "core.csv" if with_tracks else "DNase", *figures, sep="\t")
