"""Predicted and measured expression, and the reader of expression tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from epitool.features.regulation import RegulationFeatures
from epitool.formats.expression import ExpressionTable, read_expression
from epitool.sample.builtin import read_builtin_genes
from epitool.sample.expression import match_expression
from epitool.sample.sample import Reference
from epitool.sample.tracks import PeakTrack
from tests.screens import make_peaks, simulate_sample
from tests.support import expect_error

SAMPLE = simulate_sample().select_tracks(["DNase"])
GENES = SAMPLE.reference.genes
HAS_OPEN_PROMOTER = np.arange(len(GENES)) % 5 != 4
HUMAN_GENES = read_builtin_genes("hg38")


def estimate_with_table(names, values):
    table = ExpressionTable(names[:, None], np.asarray(values, float))
    return RegulationFeatures(replace(SAMPLE, inputs={"expression": table})).expression


def test_open_promoter_predicts_active_gene():
    is_active = RegulationFeatures(SAMPLE).expression.is_active
    assert is_active[HAS_OPEN_PROMOTER].mean() > 0.8
    assert is_active[~HAS_OPEN_PROMOTER].mean() < 0.1


def test_mark_applies_only_on_its_chromosomes():
    sites = GENES.start_sites
    is_covered = sites.chrom == "chr9"
    is_marked = is_covered & HAS_OPEN_PROMOTER & (np.arange(len(GENES)) % 2 == 0)
    peaks = make_peaks(
        sites.chrom[is_marked], sites.start[is_marked], np.ones(is_marked.sum()), 8000
    )
    marked = RegulationFeatures(
        replace(SAMPLE, tracks={**SAMPLE.tracks, "H3K4me3": PeakTrack(peaks)})
    )
    probability = marked.expression.probability
    unmarked_probability = RegulationFeatures(SAMPLE).expression.probability
    assert np.array_equal(marked.expression.uses_marks, is_covered)
    assert np.array_equal(probability[~is_covered], unmarked_probability[~is_covered])
    change = probability - unmarked_probability
    assert change[is_marked].mean() > change[is_covered & HAS_OPEN_PROMOTER & ~is_marked].mean()


@pytest.mark.parametrize("unit", [0.001, 1, 5000])
@pytest.mark.parametrize("names", [GENES.symbol, GENES.gene_id + ".12"], ids=["symbol", "id"])
def test_measured_expression_replaces_prediction(names, unit):
    is_expressed = np.arange(len(GENES)) % 3 != 0
    expression = estimate_with_table(names, unit * np.where(is_expressed, 40, 0.05))
    assert np.array_equal(expression.is_active, is_expressed)


def test_gene_absent_from_table_keeps_prediction():
    probability = estimate_with_table(GENES.symbol[10:], np.ones(len(GENES) - 10)).probability
    assert np.array_equal(probability[:10], RegulationFeatures(SAMPLE).expression.probability[:10])
    assert (probability[10:] > 0.99).all()


def test_table_of_other_genes_is_rejected():
    with expect_error("unmatched_expression", "0 of 120"):
        estimate_with_table("Mouse" + GENES.symbol, np.ones(len(GENES)))


def test_logarithms_are_rejected():
    values = np.random.default_rng(0).lognormal(1, 2, len(HUMAN_GENES))
    reference = Reference("hg38", HUMAN_GENES)
    match_expression(ExpressionTable(HUMAN_GENES.symbol[:, None], values), reference)
    with expect_error("log_transformed_expression"):
        match_expression(
            ExpressionTable(HUMAN_GENES.symbol[:, None], np.log2(values + 1)), reference
        )


def test_ids_match_gene_list_that_has_only_symbols():
    genes = replace(HUMAN_GENES, gene_id=np.full(len(HUMAN_GENES), "", object))
    table = ExpressionTable(HUMAN_GENES.gene_id[:, None], 100.0 + np.arange(len(genes)))
    [row] = np.flatnonzero(genes.symbol == "GATA1")
    assert match_expression(table, Reference("hg38", genes))[row] == 100 + row


LAYOUTS = {
    "no header": "A\t5\nB\t0.5\n",
    "commented header": "#gene\tother\tK562\nA\t1\t5\nB\t1\t0.5\n",
    "R": 'other K562\n"A" 1 5\n"B" 1 0.5\n',
    "pandas": ",other,K-562\nA,1,5\nB,1,0.5\n",
    "decimal comma": "gene;K562\r\nA;5\r\nB;0,5\r\n",
    "trailing tab": "gene_id\tK562\tother\nA\t5\t1\t\nB\t0.5\t1\t\n",
    "GCT": "#1.2\n2\t2\nName\tDescription\tK562\tother\nA\tx\t5\t1\nB\ty\t0.5\t1\n",
    "RSEM": "gene_id\ttranscript_id(s)\tlength\texpected_count\tTPM\tFPKM\n"
    "A\tT1\t900\t7\t5\t3\nB\tT2\t800\t1\t0.5\t2\n",
    "featureCounts": "# Program:featureCounts\nGeneid\tChr\tStart\tEnd\tStrand\tLength\ta.bam\n"
    "A\t1\t10\t90\t+\t80\t5\nB\t1\t100\t190\t-\t90\t0.5\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_expression_finds_names_and_values(layout):
    Path("rna.txt").write_text(LAYOUTS[layout])
    table = read_expression("rna.txt", sample_name="K562")
    assert table.names[:, 0].tolist() == ["A", "B"]
    assert table.values.tolist() == [5, 0.5]


def test_column_option_overrides_sample_name():
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 4]}, pd.Index(["A", "B"], name="gene"))
    assert read_expression(frame, "y", "x").values.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gene\tx\ty\nA\t1\t2\n", ("ambiguous_column", "x, y")),
        ("gene\tx\nA\t1\nB\t-2\n", ("invalid_cell", "line 3")),
        ("gene\tx\nA\t1\nB\t2\nC\thigh\n", ("invalid_cell", "line 4")),
        ("7157\t1\n2623\t2\n", ("missing_column",)),
        ("A\nB\n", ("missing_column",)),
        ("\n", ("empty_input",)),
    ],
)
def test_read_expression_rejects_invalid_table(text, expected):
    Path("rna.txt").write_text(text)
    with expect_error(*expected):
        read_expression("rna.txt")
