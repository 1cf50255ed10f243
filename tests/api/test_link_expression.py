"""Expression and pruning in `link`."""

import numpy as np
import pandas as pd
import pytest

import epitool
from tests.screens import simulate_sample, write_sample
from tests.tools.silent_genes import count_locus_links

SAMPLE = simulate_sample()
SYMBOLS = SAMPLE.reference.genes.symbol
IS_EXPRESSED = np.arange(len(SYMBOLS)) % 3 != 0
RNA = pd.DataFrame({"gene": SYMBOLS, "liver": 30.0 * IS_EXPRESSED, "lung": 30.0 * ~IS_EXPRESSED})


def link_sample(tmp_path, **options):
    write_sample(SAMPLE, tmp_path)
    return epitool.link("DNase.bed", "genes.bed", **options).to_pandas()


@pytest.mark.parametrize("options", [{}, {"tracks": "tracks.csv"}])
@pytest.mark.parametrize("threshold", [0.01, 0.25, 0.6])
def test_pruning_selects_same_rows_as_filtering_all_pairs(tmp_path, options, threshold):
    pairs = link_sample(tmp_path, everything=True, **options)
    links = link_sample(tmp_path, threshold=threshold, **options)
    assert 0 < len(links) < len(pairs)
    assert links.equals(pairs[pairs["score"] >= threshold].reset_index(drop=True))


@pytest.mark.parametrize("options", [{"cell": "liver"}, {"expression_column": "liver"}])
def test_only_expressed_genes_have_links(tmp_path, options):
    links = link_sample(tmp_path, expression=RNA, **options)
    assert len(set(links["gene"])) > IS_EXPRESSED.sum() / 2
    assert set(links["gene"]) <= set(SYMBOLS[IS_EXPRESSED])
    assert (links["expression_probability"] > 0.99).all()


def test_stored_features_keep_expression(tmp_path):
    pairs = link_sample(tmp_path, everything=True, expression=RNA, cell="lung")
    table = pairs.iloc[:, :6].assign(promoter_name=pairs["gene"], label=pairs.index % 2)
    epitool.convert(table, cells=["lung"], target="regulation")
    tracks = {"DNase": "DNase.bed"}
    epitool.compute_features("regulation", tracks=tracks, genes="genes.bed", expression=RNA)
    scores = epitool.predict("regulation", table, cells=["lung"]).to_pandas()["score"]
    assert scores.to_numpy() == pytest.approx(pairs["score"].to_numpy(), rel=1e-3)


def test_k562_links_erythroid_genes_and_not_those_of_other_lineages(data):
    genes = ["GATA1", "HBG1", "HBG2", "PAX5", "INS", "MYOD1"]
    links = epitool.link(tracks=data / "tracks/K562/core.csv", gene=genes).to_pandas()
    counts = count_locus_links(links)
    assert min(counts["GATA1"], counts["LCR-HBG1"], counts["LCR-HBG2"]) >= 3
    assert counts["PAX5"] == counts["INS"] == counts["MYOD1"] == 0
