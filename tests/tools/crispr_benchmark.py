"""Measure `regulation` on the CRISPR benchmark: python -m tests.tools.crispr_benchmark DATA CACHE

Each chromosome is scored by trees that were trained without it, and K562 is left out of the
expression model. The calibrations and thresholds are the shipped model's, which saves four of
every five fits. CACHE is that of tests.tools.silent_genes, and also receives the trees.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import epitool
from epitool.evaluation.metrics import compute_benchmark_area
from epitool.features.regulation import RegulationFeatures
from epitool.models.base import Examples
from epitool.models.regulation import RegulationModel
from epitool.models.regulation.forests import TrackLayout
from epitool.models.regulation.training import train_forests
from epitool.predictor.predictor import Predictor
from epitool.sample.inputs import open_sample_files, read_sample
from epitool.sample.reference_genes import resolve_sample_genes
from epitool.store.cells import read_pairs
from epitool.store.records import CELLS
from epitool.store.store import Store
from tests.tools.shipped.crispr import write_without_signal
from tests.tools.silent_genes import hold_out_cell


def read_screen(data, store, **options):
    epitool.convert(data / "crispr/K562.GRCh38.tsv.gz", store=store, **options)
    with Store(store) as opened:
        return read_pairs(opened.get(CELLS, "K562"), names=True)


def build_examples(pairs, **inputs):
    with open_sample_files(**inputs) as files:
        sample = resolve_sample_genes(read_sample(files, merges_roles=True))
    return Examples(pairs, RegulationFeatures(sample)(pairs))


def fit_held_out_models(examples, cache_path, has_signal=True):
    """Return, per chromosome, the shipped model with the forest for these tracks refitted."""
    shipped = Predictor.open("regulation")
    state = shipped.load_member(0).state
    layout = TrackLayout(state.columns)
    name = layout.get_forest_name(int(layout.get_track_masks(examples.features).max()))
    if not cache_path.exists():
        values = examples.features.align_values(state.columns)
        chromosomes = examples.pairs.enhancer.pair_intervals.chrom
        texts = {}
        for chromosome in set(chromosomes):
            rows = chromosomes != chromosome
            labels = examples.pairs.labels[rows]
            texts[chromosome] = train_forests(
                shipped.card.config, layout, values[rows], labels, [name]
            )
        cache_path.write_text(json.dumps(texts))
    calibrations = state.calibrations if has_signal else state.no_signal_calibrations
    state = replace(state, calibrations=calibrations, no_signal_calibrations=())
    texts = json.loads(cache_path.read_text())
    return {chromosome: RegulationModel(state, {"": texts[chromosome]}) for chromosome in texts}


def measure_models(models, examples):
    chromosomes = examples.pairs.enhancer.pair_intervals.chrom
    labels = examples.pairs.labels
    scores, thresholds = np.zeros((2, len(labels)))
    for chromosome, model in models.items():
        rows = chromosomes == chromosome
        scores[rows] = np.nan_to_num(model.score(examples[rows]))
        thresholds[rows] = model.get_thresholds(examples[rows])
    is_odd = np.array([name[-1] in "13579" for name in chromosomes])
    subsets = {"all": slice(None), "odd": is_odd, "even_and_x": ~is_odd}
    is_called = scores >= thresholds
    return {
        **{
            name: compute_benchmark_area(labels[rows], scores[rows])
            for name, rows in subsets.items()
        },
        "recall": is_called[labels == 1].mean(),
        "precision": labels[is_called].mean(),
    }


def iter_cases(data, cache_directory, directory):
    """Yield each case's name, its held-out models and its examples."""
    pairs = read_screen(data, directory / "hg19", chain=data / "chain/hg38ToHg19.over.chain.gz")
    peaks = next(data.glob("tracks/K562/*Dnase*"))
    rna = data / "expression/K562.ENCFF934YBO.TPM.txt.gz"
    inputs_by_name = {
        "DNase": {"peaks": peaks},
        "H3K27ac": {
            "peaks": peaks,
            "tracks": {"H3K27ac": next(data.glob("tracks/K562/*H3k27ac*"))},
        },
        "six tracks": {"tracks": data / "tracks/K562/core.csv"},
        "no signal": {"peaks": write_without_signal(peaks, directory / "peaks.bed")},
    }
    for name, inputs in inputs_by_name.items():
        examples = build_examples(pairs, **inputs)
        cache_path = cache_directory / f"forests-{name}.json"
        models = fit_held_out_models(examples, cache_path, has_signal=name != "no signal")
        yield name, models, examples
        yield f"{name}, RNA", models, build_examples(pairs, **inputs, expression=rna)
        if name == "DNase":
            # The counts are in GRCh38, and are never trained on.
            counts = data / "tracks/K562/counts.GRCh38/elements.DNase.counts.bedgraph.gz"
            unlifted = read_screen(data, directory / "hg38")
            yield "read counts", models, build_examples(unlifted, peaks=counts)
            yield "read counts, RNA", models, build_examples(unlifted, peaks=counts, expression=rna)


def main():
    data, cache_directory = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as directory, hold_out_cell(data, cache_directory, "K562"):
        cases = iter_cases(data, cache_directory, Path(directory))
        rows = {name: measure_models(models, examples) for name, models, examples in cases}
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
