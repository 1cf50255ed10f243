"""`link` on changed inputs, with peaks that are simulated around the built-in genes."""

import re

import numpy as np
import pandas as pd
import pytest

from epitool.sample.builtin import read_builtin_ctcf_sites
from tests import link_cases
from tests.link_cases import CASES, CaseRunner, build_peaks, get_start_sites, run_link
from tests.support import ROOT

CHROMOSOME = "chr13"


def simulate_peaks(genes, seed):
    """Open the ubiquitous genes' promoters and half of the others, and add clustered enhancers."""
    rng = np.random.default_rng(seed)
    classes_path = ROOT / "epitool/features/regulation/housekeeping.tsv"
    classes = pd.read_csv(classes_path, sep="\t", comment="#", header=None)
    is_open = genes["name"].isin(classes[0][classes[2] == 1]) | (rng.random(len(genes)) < 0.6)
    promoters = get_start_sites(genes)[is_open]
    near = rng.choice(promoters, 4 * len(genes)) + rng.laplace(0, 60_000, 4 * len(genes))
    far = rng.uniform(promoters.min(), promoters.max(), 7 * len(genes))
    summit = np.concatenate([promoters, near[near < promoters.max()], far]).astype(int)
    signal = rng.lognormal(3, 1, len(summit))
    signal[: len(promoters)] *= 5
    return build_peaks(CHROMOSOME, summit, signal).sort_values("summit", ignore_index=True)


@pytest.fixture(scope="module")
def runner():
    genes = link_cases.load_builtin_genes("hg38", [CHROMOSOME])
    peaks = simulate_peaks(genes, 0)
    sites = read_builtin_ctcf_sites("hg38")
    motifs = sites.start[sites.is_on_chromosomes([CHROMOSOME])]
    ctcf_peaks = build_peaks(
        CHROMOSOME, motifs, np.random.default_rng(0).lognormal(size=len(motifs))
    )
    h3k27ac_peaks = peaks.assign(start=peaks["summit"] - 1200, end=peaks["summit"] + 1200)
    return CaseRunner(peaks, "hg38", simulate_peaks(genes, 1), ctcf_peaks, h3k27ac_peaks)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_link_tolerates_or_refuses_changed_input(case, runner):
    assert case(runner)


@pytest.mark.parametrize(
    ("spacing", "enhancers_per_gene"),
    [(9000, 1.4), (4500, 0.55), (2000, 0.1)],
    ids=["fly", "arabidopsis", "yeast"],
)
def test_genes_of_dense_genome_are_open(spacing, enhancers_per_gene):
    rng = np.random.default_rng(0)
    sites = 5000 + np.cumsum(rng.integers(spacing // 2, spacing * 3 // 2, 300))
    names = np.array([f"gene{index}" for index in range(len(sites))])
    genes = pd.DataFrame({"chrom": "I", "start": sites, "end": sites + spacing // 2, "name": names})
    genes["end"] -= rng.integers(0, spacing // 4, len(sites))
    has_peak = rng.random(len(sites)) < 0.7
    enhancers = rng.integers(500, sites[-1], round(enhancers_per_gene * len(sites)))
    summits = np.append(sites[has_peak], enhancers)
    peaks = build_peaks("I", summits, rng.lognormal(size=len(summits)))
    result = run_link(
        "--peaks",
        link_cases.write_narrow_peaks(peaks, "peaks.narrowPeak"),
        "--genes",
        link_cases.write_table(genes.assign(score=0, strand="+"), "genes.bed"),
    )
    assert result.exit_code == 0, result.stderr
    # Only the weakest peak, which has no activity, may leave a promoter closed.
    assert int(re.search(r"open promoters (\d+)", result.stderr)[1]) >= has_peak.sum() - 1
    # An open gene can be predicted silent, as about a fifth are in human cells.
    assert np.isin(names[has_peak], result.links["gene"]).mean() >= 0.8


@pytest.mark.parametrize(
    ("peaks", "genes"),
    [
        ("mouse/ATAC.Liver_day_12_2.mm10.narrowPeak.gz", None),
        (
            "fly/scATAC.bulk_peaks.dm6.bed.gz",
            "fly/drosophila_melanogaster.104.promoters2000.gtf.gz",
        ),
    ],
    ids=["mouse", "fly"],
)
def test_other_species_get_plausible_link_counts(data, peaks, genes):
    gene_arguments = ["--genes", data / genes] if genes else []
    result = run_link("--peaks", data / peaks, *gene_arguments, "--max-distance", 100_000)
    assert "unvalidated_species" in result.codes
    gene_count = result.links["gene"].nunique()
    assert 5000 < gene_count < 20_000
    assert 0.3 < len(result.distal_links) / gene_count < 6


@pytest.mark.parametrize("width", [300, 500], ids=["normalized", "as_given"])
def test_abc_calls_only_active_genes(runner, width):
    peaks = runner.peaks[runner.peaks["summit"].diff() > 500]
    peaks = peaks.assign(start=peaks["summit"] - width // 2, end=peaks["summit"] + width // 2)
    is_silent = np.arange(len(runner.genes)) % 3 == 0
    rna = runner.genes[["name"]].assign(tpm=np.where(is_silent, 0, 50))
    options = ("--model", "abc", "--expression", link_cases.write_table(rna, "rna.tsv"))
    called_genes = set(runner.link(peaks, *options, genes=runner.genes).links["gene"])
    assert called_genes == set(runner.genes["name"][~is_silent])
    rows = runner.link(peaks, *options, "--all", "--gene", runner.genes["name"][0]).links
    assert (rows["score"].max() < 0.013) == (width == 300)
