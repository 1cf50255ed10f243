"""Measure `link` against RNA: python -m tests.tools.silent_genes DATA BASELINE CACHE [SAMPLE...]

BASELINE has SAMPLE.parquet, the links of epitool 0.3.0 for each sample. CACHE receives expression
models that each leave out one cell line, which is then linked with that model.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import epitool
from epitool.features.regulation import expression
from epitool.sample.builtin import read_builtin_genes
from tests.tools.shipped.expression import (
    ROADMAP_COLUMNS,
    SILENT_RPKM,
    build_examples,
    write_expression_model,
)
from tests.tools.shipped.reference_data import read_roadmap_expression

SAMPLE_GROUPS = {
    "DNase": list(ROADMAP_COLUMNS),
    "six tracks": [f"{cell}.six" for cell in ROADMAP_COLUMNS],
    "blood": ["B", "CD4", "NK", "Mono", "HSC", "LMPP"],
    "erythroblasts": ["Ery"],
    "with RNA": ["K562.rna", "B.rna"],
}
_BLOOD_COUNTS = "expression/blood16.RNAcounts.tsv.gz"
_MIN_DISTAL_DISTANCE = 2000
_LCR_HG19 = (5_296_000, 5_313_000)  # HS1 to HS5 of the beta-globin locus, on chr11


def hold_out_cell(data, cache_directory, cell):
    """Return a context in which expression is predicted by a model that never saw `cell`."""
    path = cache_directory / f"expression-without-{cell}.json.xz"
    if cell not in ROADMAP_COLUMNS:
        path = expression.MODEL_PATH
    elif not path.exists():
        write_expression_model(
            [example for example in build_examples(data) if example.cell != cell], path
        )
    return patch.object(expression, "MODEL_PATH", path)


def classify_genes(data, cell):
    """Return "is_silent" and "is_lineage" by symbol, for the coding genes that RNA-seq covers."""
    genes = read_builtin_genes("hg19")
    gene_ids = pd.Series(genes.gene_id, genes.symbol)[genes.coding].groupby(level=0).first()
    roadmap = read_roadmap_expression(data).reindex(gene_ids).set_axis(gene_ids.index)
    if cell in ROADMAP_COLUMNS:
        values = roadmap[ROADMAP_COLUMNS[cell]]
        is_silent = values < SILENT_RPKM
    else:
        counts = pd.read_csv(data / _BLOOD_COUNTS, sep="\t").groupby("Genes")[cell].sum()
        values = (counts / counts.sum() * 1e6).reindex(gene_ids.index)
        is_silent = values < 1
    is_lineage = (values >= 10) & (roadmap.drop(columns="E000").median(axis=1) < 1)
    return pd.DataFrame({"is_silent": is_silent, "is_lineage": is_lineage})[values.notna()]


def count_distal_links(links, symbols):
    distal = links[links["distance"] > _MIN_DISTAL_DISTANCE]
    return distal["gene"].value_counts().reindex(symbols, fill_value=0)


def count_locus_links(links):
    """Count the distal links of four genes, and the links from the LCR to HBG1 and HBG2."""
    counts = count_distal_links(links, ["GATA1", "PAX5", "INS", "MYOD1"]).to_dict()
    lcr_genes = links["gene"][links["enhancer_start"].between(*_LCR_HG19)]
    return counts | {f"LCR-{gene}": (lcr_genes == gene).sum() for gene in ("HBG1", "HBG2")}


def get_link_inputs(data, sample):
    cell, _, variant = sample.partition(".")
    if variant == "six":
        return {"tracks": data / f"tracks/{cell}/core.csv"}
    if cell in ROADMAP_COLUMNS:
        inputs = {"peaks": next(data.glob(f"tracks/{cell}/*Dnase*"))}
        table = data / "expression/57epigenomes.RPKM.pc.gz"
    else:
        inputs = {"peaks": data / f"blood/{cell}.narrowPeak.gz"}
        table = data / _BLOOD_COUNTS
    if variant == "rna":
        inputs |= {"expression": table, "expression_column": ROADMAP_COLUMNS.get(cell, cell)}
    return inputs


def measure_sample(data, baseline_directory, cache_directory, sample):
    cell = sample.partition(".")[0]
    with hold_out_cell(data, cache_directory, cell):
        links = epitool.link(**get_link_inputs(data, sample)).to_pandas()
    baseline = pd.read_parquet(baseline_directory / f"{sample.removesuffix('.rna')}.parquet")
    classes = classify_genes(data, cell)
    counts, before = (count_distal_links(table, classes.index) for table in (links, baseline))
    is_silent = classes["is_silent"]
    return {
        "distal_links": counts.sum(),
        "silent": counts[is_silent].sum() / counts.sum(),
        "silent_before": before[is_silent].sum() / before.sum(),
        "lineage_kept": (counts[classes["is_lineage"] & (before > 0)] > 0).mean(),
        "expressed_kept": counts[~is_silent].sum() / before[~is_silent].sum(),
        **count_locus_links(links),
    }


def main():
    directories = list(map(Path, sys.argv[1:4]))
    for group, samples in SAMPLE_GROUPS.items():
        if samples := [name for name in samples if name in (sys.argv[4:] or samples)]:
            table = pd.DataFrame([measure_sample(*directories, name) for name in samples], samples)
            table = pd.concat([table, table.mean().to_frame(f"mean, {group}").T])
            print(table.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
