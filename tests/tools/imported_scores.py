"""Audit real and label-derived scores on the K562 CRISPR benchmark.

`python -m tests.tools.imported_scores DATA_DIRECTORY` prints the table of docs/results.md.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.csv

import epitool


def read_tsv(path):
    return pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))


def build_scores(screen, peers):
    """Map a description to its column name and scores. The two tables have one row order."""
    assert screen["name"] == peers["name"]
    rng = np.random.default_rng(0)
    label = screen["Regulated"].to_numpy() * 1
    distance = abs(screen["distanceToTSS"].to_numpy()) + 1
    gene = np.unique(screen["measuredGeneSymbol"].to_numpy(), return_inverse=True)[1]
    positive_count = np.bincount(gene, label)[gene]
    pair_count = np.bincount(gene)[gene]
    mean = positive_count / pair_count + 0.01
    mean_of_others = (positive_count - label) / np.maximum(pair_count - 1, 1) + 0.01
    abc = np.nan_to_num(peers["ABC_dnase_avgHiC"].to_numpy())
    is_listed = (label == 1) | (rng.random(len(label)) < 0.2)
    jitter = 1e-9 * rng.random(len(label))
    scores = {
        "ENCODE-rE2G's 2023 models": peers["rE2G_2023_loco"].to_numpy(),
        "ABC with average Hi-C": abc,
        "ABC's best tenth": np.where(abc > np.quantile(abc, 0.9), abc, 0),
        "(The gene's mean label + 0.01) / distance": mean / distance,
        "The same, without the pair's own label": mean_of_others / distance,
        "(The gene's mean label + 0.01) x ABC": mean * abc,
        "1 / distance on a list chosen by label, else jitter": np.where(
            is_listed, 1 / distance, jitter
        ),
        "The screen's effect size, renamed": -screen["EffectSize"].to_numpy(),
    }
    named_scores = {name: ("score", score) for name, score in scores.items()}
    return named_scores | {
        "The screen's effect size": ("EffectSize", -screen["EffectSize"].to_numpy())
    }


def audit_scores(data, store):
    """Map each description to its audit, with a declared chromosome split."""
    path = data / "crispr/K562.GRCh38.tsv.gz"
    epitool.convert(path, store=store)
    peers = read_tsv(data / "crispr/K562.GRCh38.peer-scores.tsv.gz")
    rows = {}
    for name, (column, score) in build_scores(read_tsv(path), peers).items():
        table = peers.select(range(4)).append_column(column, [score])
        run = epitool.import_scores(table, column, store=store, split="chromosome")
        [rows[name]] = epitool.audit(run, store=store)
    return rows


def main():
    with tempfile.TemporaryDirectory() as directory:
        for name, row in audit_scores(Path(sys.argv[1]), Path(directory, "store.zarr")).items():
            print(f"| {name} | {row['auprc']:.3f} | {row['status']} | {row['skill']} |")


if __name__ == "__main__":
    main()
