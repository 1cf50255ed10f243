"""The pass-through columns and the posterior plot of `link --variants`."""

from pathlib import Path

import pandas as pd
import pytest

import epitool
from epitool.report import link_locus
from tests.support import expect_error


@pytest.fixture(scope="module")
def files(simulation_directory):
    return simulation_directory / "a.ATAC.bed", simulation_directory / "a.genes.bed"


@pytest.fixture(scope="module")
def best_link(files):
    return epitool.link(*files).to_pandas().query("distance > 5000").nlargest(1, "score").iloc[0]


@pytest.fixture
def variants(best_link):
    """A set with a variant in the element of `best_link`, and one just outside it."""
    positions = [best_link["enhancer_start"] + 100, best_link["enhancer_start"]]
    columns = {"rsid": ["in", "out"], "chr": best_link["enhancer_chrom"], "pos": positions}
    return pd.DataFrame(columns | {"pip": [0.7, 0.25], "cs": "L1"})


@pytest.fixture
def plotted(monkeypatch):
    """The views that were drawn."""
    views = []
    plot_locus = link_locus.plot_locus
    monkeypatch.setattr(
        link_locus, "plot_locus", lambda view: views.append(view) or plot_locus(view)
    )
    return views


def test_link_passes_variant_columns_through(files, variants):
    plain = epitool.link(*files, variants=variants[["rsid", "chr", "pos"]]).to_pandas()
    table = epitool.link(*files, variants=variants.assign(gene="own")).to_pandas()
    pd.testing.assert_frame_equal(table, plain.assign(pip=0.7, cs="L1", input_gene="own"))


def test_link_keeps_sample_as_last_column(files, variants):
    sheet = pd.DataFrame({"sample": ["a"], "name": "ATAC", "filename": str(files[0])})
    table = epitool.link(samples=sheet, genes=files[1], variants=variants.assign(sample="own"))
    assert table.to_arrow().column_names[-4:] == ["pip", "cs", "input_sample", "sample"]


def test_link_lists_variant_once_per_trait(files, variants):
    repeated = variants.loc[[0, 0, 0]].assign(trait=["x", "y", "x"], transcript=["t1", "t2", "t3"])
    table = epitool.link(*files, variants=repeated).to_pandas().query("rank == 1")
    assert table[["trait", "transcript"]].to_numpy().tolist() == [["x", "t1,t3"], ["y", "t2"]]


@pytest.mark.parametrize("selector", ["only set", "credible_set", "gene"])
def test_link_plots_posteriors_above_links(files, variants, best_link, plotted, selector):
    options = {"credible_set": "L1", "gene": best_link["gene"]}
    options = {selector: options[selector]} if selector in options else {}
    if options:
        variants = pd.concat([variants, variants[:1].assign(chr="elsewhere", cs="L2")])
    epitool.link(*files, variants=variants, plot="set.svg", **options)
    [view] = plotted
    [drawn] = view.posteriors
    assert (drawn.name, list(drawn.posteriors), list(drawn.is_in_element)) == (
        "L1",
        [0.7, 0.25],
        [True, False],
    )
    assert best_link["score"] in view.arcs.score
    assert "Posterior" in Path("set.svg").read_text()


def test_link_plot_requires_one_set(files, variants):
    with expect_error("ambiguous_gene", "L1, L2"):
        epitool.link(*files, variants=variants.assign(cs=["L1", "L2"]), plot="set.svg")
    with expect_error("unknown_set", "L3"):
        epitool.link(*files, variants=variants, credible_set="L3", plot="set.svg")
    with expect_error("unused_option", "credible_set"):
        epitool.link(*files, variants=variants, credible_set="L1")
