"""The forests that predict which genes are expressed, from ENCODE's peaks and Roadmap's RNA."""

import json
import lzma
from dataclasses import dataclass, replace

import lightgbm
import numpy as np

from epitool.features.gene_lookup import CandidateLocator
from epitool.features.regulation.expression import get_forest_name, stack_columns
from epitool.features.regulation.gene_features import (
    MARK_COLUMNS,
    MARKS,
    PRIOR_COLUMNS,
    compute_accessibility_columns,
    compute_mark_columns,
    compute_prior_columns,
)
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.sample.builtin import GenePrior
from epitool.sample.candidates import Candidates
from epitool.sample.inputs import open_sample_files, read_sample
from epitool.sample.reference_genes import resolve_sample_genes
from tests.tools.shipped.reference_data import EXCLUDED_SAMPLES, read_roadmap_expression

ROADMAP_COLUMNS = {"K562": "E123", "GM12878": "E116", "HeLa-S3": "E117"}
SILENT_RPKM = 0.5
_TREE_COUNT = 160
_LINEAGE_WEIGHT = 10.0
# Each cell line is also fitted as a strict call of this many peaks, on every sixth gene.
_STRICT_PEAK_COUNT = 50_000
_STRICT_GENE_STRIDE = 6
_UNCONSTRAINED_PREFIXES = ("length", "genes_", "enhancers_100k", "enhancers_500k")
_PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.08,
    "num_leaves": 12,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "feature_fraction": 0.5,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
_TREE_FIELDS = (
    *("Tree", "split_feature", "decision_type", "left_child", "right_child"),
    *("leaf_value", "internal_value", "threshold"),
)


@dataclass(frozen=True)
class GeneExamples:
    """One version of a cell line's peaks, with a row per gene."""

    cell: str
    has_signal: bool
    columns: dict
    prior: GenePrior
    is_covered: np.ndarray
    rpkm: np.ndarray  # NaN for the genes that are not fitted
    is_lineage: np.ndarray  # at least 10 RPKM here, and a median below 1 in the prior's samples


def _iter_peak_versions(peaks):
    """Yield whether the peaks are strict, and the peaks, with and without their signal."""
    strongest = np.sort(np.argsort(-peaks.signal, kind="stable")[:_STRICT_PEAK_COUNT])
    for is_strict, version in enumerate((peaks, peaks[strongest])):
        yield is_strict, version
        yield is_strict, replace(version, summit=version.intervals.midpoint, has_signal=False)


def build_examples(data):
    roadmap = read_roadmap_expression(data)
    examples = []
    for cell_index, (cell, column) in enumerate(ROADMAP_COLUMNS.items()):
        with open_sample_files(tracks=data / f"tracks/{cell}/core.csv") as files:
            sample = resolve_sample_genes(read_sample(files))
        genes = sample.reference.genes
        table = roadmap.reindex(genes.gene_id)
        rpkm = np.where(genes.coding, table[column], np.nan)
        median = table.drop(columns=EXCLUDED_SAMPLES).median(axis=1).to_numpy()
        is_strict_gene = np.arange(len(genes)) % _STRICT_GENE_STRIDE == cell_index
        for is_strict, peaks in _iter_peak_versions(sample.candidate_peaks):
            version = replace(sample, candidate_peaks=peaks)
            index = SampleActivityIndex(version, CandidateLocator(Candidates.from_sample(version)))
            examples.append(
                GeneExamples(
                    cell,
                    peaks.has_signal,
                    compute_accessibility_columns(index) | compute_mark_columns(index),
                    index.gene_prior,
                    index.is_gene_covered,
                    np.where(is_strict_gene | (not is_strict), rpkm, np.nan),
                    (rpkm >= 10) & (median < 1),
                )
            )
    return examples


def _compact_trees(text):
    """Keep the fields that `Forest` reads, with leaf and node values to four decimals."""
    lines = []
    for line in text.split("\nend of trees")[0].splitlines():
        field, _, value = line.partition("=")
        if field.endswith("_value"):
            line = f"{field}={' '.join(f'{float(number):.4f}' for number in value.split())}"
        if field in _TREE_FIELDS or not line:
            lines.append(line)
    return "\n" + "\n".join(lines) + "\nend of trees"


def _mask_marks(columns, rng):
    """Leave half of the genes all marks, and each other gene a random non-empty subset."""
    count = len(columns["length"])
    full_mask = 2 ** len(MARKS) - 1
    masks = np.where(rng.random(count) < 0.5, full_mask, rng.integers(1, full_mask, count))
    return columns | {
        name: np.where(masks >> MARKS.index(name.split("_")[0]) & 1, columns[name], np.nan)
        for name in MARK_COLUMNS
    }


def _train_booster(examples, tables, names):
    rows = np.concatenate([~np.isnan(example.rpkm) & example.is_covered for example in examples])
    labels = np.concatenate([example.rpkm >= SILENT_RPKM for example in examples])
    weights = np.concatenate(
        [np.where(example.is_lineage, _LINEAGE_WEIGHT, 1) for example in examples]
    )
    values = np.vstack([stack_columns(table, names) for table in tables])
    directions = [int(not name.startswith(_UNCONSTRAINED_PREFIXES)) for name in names]
    dataset = lightgbm.Dataset(values[rows], labels[rows], weight=weights[rows])
    return lightgbm.train(_PARAMETERS | {"monotone_constraints": directions}, dataset, _TREE_COUNT)


def _fit_forests(examples, has_signal):
    """Fit the forests with and without marks, each first without and then with the prior."""
    base_names = tuple(name for name in examples[0].columns if name not in MARK_COLUMNS)
    rng = np.random.default_rng(0)
    records = {}
    for has_marks in (False, True):
        tables = [example.columns for example in examples]
        for has_prior in (False, True):
            names = base_names + MARK_COLUMNS * has_marks + PRIOR_COLUMNS * has_prior
            masked_tables = [_mask_marks(table, rng) for table in tables] if has_marks else tables
            booster = _train_booster(examples, masked_tables, names)
            trees = _compact_trees(booster.model_to_string())
            name = get_forest_name(has_signal, has_marks, has_prior)
            records[name] = {"columns": names, "trees": trees}
            for index, example in enumerate(() if has_prior else examples):
                probability = booster.predict(stack_columns(example.columns, names), num_threads=1)
                prior_columns = compute_prior_columns(
                    example.prior, probability, example.is_covered
                )
                tables[index] = example.columns | prior_columns
    return records


def write_expression_model(examples, output):
    records = {}
    for has_signal in sorted({example.has_signal for example in examples}):
        subset = [example for example in examples if example.has_signal == has_signal]
        records |= _fit_forests(subset, has_signal)
    output.write_bytes(lzma.compress(json.dumps(records).encode()))
