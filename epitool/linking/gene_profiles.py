"""The gene model's per-gene inputs: the gene body, start sites and highest expression."""

from functools import cache

import numpy as np

from epitool.genome import IndexArray, IntArray
from epitool.genome.genes import Genes
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Intervals
from epitool.linking.gene_model import MAX_RPKM_RANGE, GeneProfiles
from epitool.sample.builtin import (
    BUILTIN_ASSEMBLIES,
    DATA_DIRECTORY,
    HUMAN_ASSEMBLIES,
    get_gene_prior,
    read_builtin_genes,
)
from epitool.sample.reference_genes import match_genes_by_name
from epitool.sample.sample import Reference

START_SITES_PATH = DATA_DIRECTORY / "start_sites.npz"
_RPKM_PSEUDOCOUNT = 0.25  # of `GenePrior`


def encode_contigs(coordinates: GlobalCoordinates, intervals: Intervals) -> IndexArray:
    """Return a positive code per interval, which is equal for the spellings of one contig."""
    return coordinates.get_offsets(intervals) >> CONTIG_BITS


def get_five_prime_ends(genes: Genes) -> IntArray:
    return np.where(genes.strand < 0, genes.body.end - 1, genes.body.start)


@cache
def _read_start_site_offsets() -> dict[str, IntArray]:
    """Return GENCODE's start sites by gene id, in bases downstream of the built-in 5' end."""
    with np.load(START_SITES_PATH) as arrays:
        id_numbers = np.cumsum(arrays["id_difference"]).tolist()
        offsets = np.cumsum(arrays["offset_difference"], dtype=np.int64)
        blocks = np.split(offsets, np.cumsum(arrays["site_count"], dtype=np.int64)[:-1])
    return {f"ENSG{number:011d}": block for number, block in zip(id_numbers, blocks)}


def _find_gencode_sites(builtin: Genes, matches: IndexArray) -> tuple[IndexArray, IntArray]:
    """Return the gene index and position of each GENCODE start site of the matched genes."""
    offsets_by_id = _read_start_site_offsets()
    no_offsets = np.empty(0, np.int64)
    gene_indices = np.flatnonzero(matches >= 0)
    blocks = [
        offsets_by_id.get(name, no_offsets) for name in builtin.gene_id[matches[gene_indices]]
    ]
    gene_indices = np.repeat(gene_indices, list(map(len, blocks)))
    rows = matches[gene_indices]
    offsets = np.concatenate([no_offsets, *blocks])
    return gene_indices, builtin.site[rows] + builtin.strand[rows] * offsets


def build_gene_profiles(reference: Reference, coordinates: GlobalCoordinates) -> GeneProfiles:
    """Profile `reference.genes`, in their order, with contig codes from `coordinates`."""
    genes = reference.genes
    assert genes is not None
    max_log_rpkm = get_gene_prior(genes, reference.is_human).get_statistic("max")
    max_rpkm = 2**max_log_rpkm - _RPKM_PSEUDOCOUNT
    site_genes = genes.site_gene
    sites = genes.site
    is_builtin = np.zeros(len(genes), bool)
    if reference.assembly in BUILTIN_ASSEMBLIES:
        builtin = read_builtin_genes(reference.assembly)
        matches = match_genes_by_name(genes, builtin)
        is_builtin = matches >= 0
        if reference.assembly in HUMAN_ASSEMBLIES:
            gencode_genes, gencode_sites = _find_gencode_sites(builtin, matches)
            site_genes = np.concatenate([site_genes, gencode_genes])
            sites = np.concatenate([sites, gencode_sites])
    # The model is fitted on the built-in list, which lacks the pseudogenes and most non-coding
    # genes of a full annotation. They count as silent, or they would outnumber the others.
    max_rpkm[np.isnan(max_rpkm) & ~genes.is_coding & ~is_builtin] = MAX_RPKM_RANGE[0]
    is_reverse = genes.strand < 0
    from_five_prime_end = sites - get_five_prime_ends(genes)[site_genes]
    return GeneProfiles(
        contigs=encode_contigs(coordinates, genes.body),
        starts=genes.body.start,
        ends=genes.body.end,
        is_reverse=is_reverse,
        max_rpkm=max_rpkm,
        alternative_tss_genes=site_genes.astype(np.int64),
        alternative_tss_offsets=np.where(is_reverse[site_genes], -1, 1) * from_five_prime_end,
    )
