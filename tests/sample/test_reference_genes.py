from dataclasses import replace

import numpy as np
import pytest

from epitool.formats.genes import read_genes
from epitool.genome.genes import Genes
from epitool.sample.builtin import BUILTIN_ASSEMBLIES, get_gene_prior, read_builtin_genes
from epitool.sample.reference_genes import resolve_genes
from epitool.sample.sample import Reference
from tests.support import expect_error, get_log_codes
from tests.tools.shipped.reference_data import GENE_FILES


def select_genes(genes, rows):
    sites = genes.site[rows]
    columns = (genes.body, genes.symbol, genes.gene_id, genes.strand)
    return Genes(*(column[rows] for column in columns), np.arange(len(sites)), sites)


def build_promoter_peaks(assembly):
    sites = read_builtin_genes(assembly).start_sites
    return sites[sites.is_on_chromosomes(["chr12"])][::2].widen(200)


@pytest.mark.parametrize("assembly", BUILTIN_ASSEMBLIES)
def test_peaks_of_one_chromosome_identify_assembly(assembly):
    reference = resolve_genes(Reference(), build_promoter_peaks(assembly))
    assert reference.assembly == assembly
    assert reference.genes.is_listed.sum() == len(read_builtin_genes(assembly))


def test_unrelated_peaks_require_genes():
    peaks = build_promoter_peaks("hg19")
    with expect_error("missing_input", "hg19"):
        resolve_genes(Reference(), replace(peaks, start=peaks.start + 7000, end=peaks.end + 7000))


def test_assembly_without_builtin_list_requires_genes():
    with expect_error("missing_input", "dm6"):
        resolve_genes(Reference("dm6"), build_promoter_peaks("hg19"))


def test_peak_content_contradicts_declared_assembly():
    with expect_error("assembly_mismatch", "hg19", "hg38"):
        resolve_genes(Reference("hg19"), build_promoter_peaks("hg38"))


def test_peak_content_overrides_filename(caplog):
    reference = Reference("hg19", is_assembly_from_filename=True)
    assert resolve_genes(reference, build_promoter_peaks("hg38")).assembly == "hg38"
    assert "filename_assembly_ignored" in get_log_codes(caplog)


@pytest.mark.parametrize("has_peaks", [True, False])
def test_short_list_is_completed_with_unlisted_genes(has_peaks):
    builtin = read_builtin_genes("hg38")
    subset = select_genes(builtin, slice(0, None, 300))
    peaks = build_promoter_peaks("hg38") if has_peaks else None
    genes = resolve_genes(Reference(genes=subset), peaks).genes
    assert genes.symbol[genes.is_listed].tolist() == subset.symbol.tolist()
    assert sorted(zip(genes.symbol, genes.site, genes.coding)) == sorted(
        zip(builtin.symbol, builtin.site, builtin.coding)
    )


def test_renamed_gene_replaces_builtin_gene_at_its_position():
    builtin = read_builtin_genes("hg38")
    renamed = replace(
        select_genes(builtin, builtin.symbol == "GATA1"),
        symbol=np.array(["my gene"], object),
        gene_id=np.array([""], object),
    )
    genes = resolve_genes(Reference(genes=renamed), build_promoter_peaks("hg38")).genes
    assert len(genes) == len(builtin)
    assert "GATA1" not in genes.symbol
    assert genes.coding[0]


def test_prior_matches_symbols_only_for_human():
    builtin = read_builtin_genes("hg19")
    genes = replace(select_genes(builtin, builtin.symbol == "ACTB"), gene_id=np.array([""], object))
    assert get_gene_prior(genes, is_human=True).get_statistic("min")[0] > 3
    assert not get_gene_prior(genes, is_human=False).has_prior.any()


@pytest.mark.parametrize("assembly", BUILTIN_ASSEMBLIES)
def test_builtin_genes_equal_their_source(data, assembly):
    def list_rows(genes):
        columns = (genes.body.chrom, genes.symbol, genes.gene_id, genes.strand, genes.coding)
        return set(zip(*(column[genes.site_gene] for column in columns), genes.site))

    assert list_rows(read_builtin_genes(assembly)) == list_rows(
        read_genes(data / GENE_FILES[assembly])
    )
