"""The shipped regulation model, and the packaged data that its features read."""

import csv
import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np

from epitool.features.regulation import RegulationFeatures
from epitool.features.regulation.expression import MODEL_PATH
from epitool.features.regulation.sample_index import GENE_CLASSES_PATH
from epitool.formats.genes import read_genes
from tests.screens import build_all_pairs, simulate_sample
from tests.tools.shipped.crispr import GENES, build_on_benchmark
from tests.tools.shipped.expression import build_examples, write_expression_model
from tests.tools.shipped.record import write_record
from tests.tools.shipped.reference_data import write_reference_data

CREDIT = (
    "Trained on the ENCODE CRISPR benchmark for K562 (EngreitzLab/CRISPR_comparison, MIT), which "
    "joins the screens of Nasser et al. 2021, Gasperini et al. 2019 and Schraivogel et al. 2020, "
    "with ENCODE's K562 peaks. Gene bounds and gene classes are from the Engreitz laboratory "
    "(ABC and ENCODE-rE2G, MIT). Gene expression is from the Roadmap Epigenomics Consortium, and "
    "CTCF sites are matches of JASPAR's MA0139.1, through ibn-salem/sevenC."
)
_HEADER = """\
# From EngreitzLab/ENCODE_rE2G at 8b6e49d (MIT licence). `make models` writes this file.
# symbol, Ensembl id, expressed ubiquitously and uniformly, promoter of class P2
"""


def write_gene_classes(data):
    genes = read_genes(data / GENES)
    ids = dict(zip(genes.symbol, genes.gene_id))
    lines = []
    with gzip.open(data / "genes/gene_classes.tsv.gz", "rt") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            symbol = row["TargetGene"]
            ubiquitous, p2 = (
                row[c] == "True" for c in ("is_ubiquitous_uniform", "P2PromoterClass")
            )
            if ubiquitous or p2:
                lines.append(f"{symbol}\t{ids.get(symbol, '')}\t{ubiquitous:d}\t{p2:d}\n")
    Path(str(GENE_CLASSES_PATH)).write_text(_HEADER + "".join(lines))


def compute_probe_features():
    """Compute features of a simulated sample dense enough to have weak and merged elements."""
    sample = simulate_sample(("chr4", "chr13", "chr19"))
    genes = replace(sample.reference.genes, coding=np.arange(len(sample.reference.genes)) % 6 != 5)
    sample = sample.replace_reference(genes=genes)
    return RegulationFeatures(sample)(build_all_pairs(sample))


def build_model(data, output):
    write_gene_classes(data)
    write_reference_data(data)
    write_expression_model(build_examples(data), MODEL_PATH)
    build_on_benchmark("regulation", data, output, CREDIT, fits_without_signal=True)
    write_record(output, compute_probe_features())
