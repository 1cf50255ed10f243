"""Measure the figures of `compare` that docs/results.md reports.

python -m tests.tools.comparison_results DATA [blood] [mouse] [lines] [null] [designs]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import epitool
from epitool.evaluation.differential import Design, average_others, compute_fdr, compute_p_values
from epitool.genome.intervals import GlobalCoordinates
from epitool.linking.comparison import Accessibility
from epitool.sample.builtin import read_builtin_genes
from epitool.sample.inputs import open_sample_files
from epitool.sample.sample_set_inputs import SampleSetInputs, read_sample_set
from tests.tools.simulated_replicates import call_peaks, normalize_simulated, simulate_counts

DESIGN_TYPES = ["B", "CD4", "Ery"]  # the only ones by which the ranking was chosen
HELD_OUT_TYPES = ["HSC", "LMPP", "Mono", "NK"]
TOP_GENE_COUNT = 200
MOUSE_FILES = {
    "kidney1": "ATAC.Kidney_day_15_1.mm10.narrowPeak.gz",
    "kidney2": "ATAC.Kidney_day_15_2.mm10.narrowPeak.gz",
    "liver": "ATAC.Liver_day_12_2.mm10.narrowPeak.gz",
}
# Each sample's depth, the replicates per group, and the dispersion.
NULL_DESIGNS = [
    ([30] * 4, 2, 0.05),
    ([30] * 6, 3, 0.05),
    ([30] * 6, 3, 0.2),
    ([5, 5, 5, 50, 50, 50], 3, 0.05),
    ([10, 10, 40, 40], 2, 0.02),
    ([20] * 10, 2, 0.05),
]


def build_sheet(paths, assay="ATAC"):
    return pd.DataFrame(
        {"sample": list(paths), "name": assay, "filename": map(str, paths.values())}
    )


def rank_by_nearest_gene(sheet):
    """Sum the elements' log2 fold changes by their nearest coding gene, as (genes, samples)."""
    with open_sample_files() as files:
        sample_set = read_sample_set(SampleSetInputs(samples=sheet), files)
    accessibility = Accessibility.from_sample_set(sample_set)
    coordinates = GlobalCoordinates()
    candidates = sample_set.candidates
    midpoints = coordinates.get_midpoints(candidates.elements.intervals)
    sites = pd.Series(coordinates.get_midpoints(candidates.start_sites), candidates.genes.symbol)
    sites = sites[candidates.genes.is_coding].sort_values().drop_duplicates()
    nearest = pd.Index(sites).get_indexer(midpoints[accessibility.element_rows >= 0], "nearest")
    values = accessibility.signal.values
    changes = pd.DataFrame(values - average_others(values), sites.index[nearest], sample_set.names)
    return changes.groupby(level=0).sum()


def measure_blood(data):
    types = DESIGN_TYPES + HELD_OUT_TYPES
    counts = pd.read_csv(data / "expression/blood16.RNAcounts.tsv.gz", sep="\t", index_col=0)
    cpm = (counts / counts.sum() * 1e6)[types].groupby(level=0).sum()
    genes = read_builtin_genes("hg19")
    cpm = cpm[cpm.index.isin(genes.symbol[genes.is_coding])]
    sheet = data / "blood/samples.csv"
    rows = epitool.compare_samples(sheet, by="gene").to_pandas()
    baseline = rank_by_nearest_gene(sheet)
    results = {}
    for name in types:
        others = cpm.drop(columns=name).median(axis=1)
        is_confirmed = (cpm[name] >= 5) & (cpm[name] >= 4 * (others + 0.25))
        rankings = {
            "compare": pd.Index(rows["gene"][rows["group"] == name].unique()),
            "nearest gene": baseline[name].sort_values(ascending=False).index,
        }
        results[name] = {
            method: is_confirmed[symbols[symbols.isin(cpm.index)][:TOP_GENE_COUNT]].sum()
            / TOP_GENE_COUNT
            for method, symbols in rankings.items()
        } | {"chance": is_confirmed.mean()}
    table = pd.DataFrame(results)
    for label, names in {"design": DESIGN_TYPES, "held out": HELD_OUT_TYPES, "all": types}.items():
        table[label] = table[names].mean(axis=1)
    print((100 * table).round(1).to_string())


def measure_mouse(data):
    for pair in (["kidney1", "kidney2"], ["kidney1", "liver"], ["kidney2", "liver"]):
        sheet = build_sheet({name: data / "mouse" / MOUSE_FILES[name] for name in pair})
        for by in ("link", "gene"):
            rows = epitool.compare_samples(sheet, by=by).to_pandas()
            print(*pair, by, len(rows), rows["group"].value_counts().to_dict())
        print(rows.groupby("group")["gene"].agg(lambda genes: " ".join(genes[:10])).to_dict())


def measure_lines(data):
    paths = {
        line: next((data / "tracks" / line).glob("wgEncodeAwgDnaseUwduke*"))
        for line in ("K562", "GM12878", "HeLa-S3")
    }
    rows = epitool.compare_samples(build_sheet(paths, "DNase"), by="gene").to_pandas()
    for line, genes in rows.groupby("group")["gene"]:
        print(line, ", ".join(genes[:20]))
    ranks = {gene: rank for rank, gene in enumerate(rows["gene"][rows["group"] == "K562"], 1)}
    print({gene: ranks.get(gene) for gene in ("HBG1", "HBG2", "HBZ", "HBE1", "GATA1", "LIN28B")})


def measure_null_designs(comparison_count=100, element_count=10_000):
    """Run the test alone, without scoring, so that many designs are affordable."""
    for depths, replicate_count, dispersion in NULL_DESIGNS:
        design = Design(np.arange(len(depths)) // replicate_count)
        for has_counts in (True, False):
            fold_changes = np.ones((element_count, len(depths)))
            reports = []
            for seed in range(comparison_count + 1):
                if seed == comparison_count:
                    fold_changes[:300, :replicate_count] = 4
                counts = simulate_counts(1000 + seed, depths, dispersion, fold_changes)
                has_signal = (counts > 0 if has_counts else call_peaks(counts)).any(axis=1)
                signal = normalize_simulated(counts[has_signal], has_counts)
                reports.append(compute_fdr(compute_p_values(signal, design)) < 0.05)
            planted = reports.pop()[: has_signal[:300].sum(), 0].sum() / 300
            false_count = sum(report.any() for report in reports)
            kind = "counts" if has_counts else "peaks"
            print(depths, dispersion, kind, f"{false_count} of {comparison_count}; {planted:.0%}")


def measure_null(data, comparison_count=60):
    """Run `compare_samples` on three against three replicates of the B cells' chr22."""
    peaks = pd.read_csv(data / "blood/B.narrowPeak.gz", sep="\t", header=None)
    peaks = peaks[peaks[0] == "chr22"].drop_duplicates([1, 2])
    names = [f"{group}{index}" for group in "AB" for index in range(3)]
    sheet = pd.DataFrame({"sample": names, "group": [name[0] for name in names]})
    columns = {"Geneid": peaks[3], "Chr": "chr22", "Start": peaks[1] + 1, "End": peaks[2]}

    def compare(seed, fold_changes, by):
        values = simulate_counts(seed, [4, 4, 4, 8, 8, 8], 0.05, fold_changes, peaks[6])
        counts = pd.DataFrame(columns | dict(zip(names, values.T)))
        return epitool.compare_samples(sheet, counts=counts, assembly="hg19", by=by).to_pandas()

    fold_changes = np.ones((len(peaks), 6))
    for by in ("link", "gene"):
        row_counts = [len(compare(seed, fold_changes, by)) for seed in range(comparison_count)]
        print(by, np.count_nonzero(row_counts), "of", comparison_count)
    fold_changes[::40, :3] = 4
    detected = set(compare(0, fold_changes, "link")["enhancer_name"])
    planted = set(peaks[3][::40])
    print(
        f"found {len(detected & planted)} of {len(planted)} planted, "
        f"and {len(detected - planted)} more"
    )


MEASUREMENTS = {
    "blood": measure_blood,
    "mouse": measure_mouse,
    "lines": measure_lines,
    "null": measure_null,
    "designs": lambda data: measure_null_designs(),
}

if __name__ == "__main__":
    for measurement in sys.argv[2:] or MEASUREMENTS:
        MEASUREMENTS[measurement](Path(sys.argv[1]).resolve())
