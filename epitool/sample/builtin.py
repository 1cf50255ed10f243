"""The packaged reference data: genes, a prior of their expression, and CTCF motif positions.

`tests/tools/shipped/reference_data.py` writes the files, and data/README.md credits their sources.
"""

import lzma
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from epitool.genome import BoolArray, FloatArray
from epitool.genome.assemblies import get_assembly
from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals

DATA_DIRECTORY = Path(__file__).with_name("data")
GENE_ID_PREFIXES = {"hg19": "ENSG", "hg38": "ENSG", "mm10": "ENSMUSG", "mm39": "ENSMUSG"}
BUILTIN_ASSEMBLIES = tuple(GENE_ID_PREFIXES)
HUMAN_ASSEMBLIES = ("hg19", "hg38")
# The prior is stored as int8, in these units of log2 RPKM.
STATISTIC_STEP = 0.125
COMPONENT_STEP = 0.75
PRIOR_STATISTICS = ("mean", "sd", "min", "max")


@dataclass(frozen=True)
class GenePrior:
    """Expression in 49 Roadmap samples, as log2(RPKM + 0.25). Rows without a prior are NaN."""

    statistics: FloatArray  # (genes, 4), in the order of PRIOR_STATISTICS
    components: FloatArray  # (genes, 23): principal components 2 to 24

    @property
    def has_prior(self) -> BoolArray:
        return ~np.isnan(self.statistics[:, 0])

    def get_statistic(self, name: str) -> FloatArray:
        return self.statistics[:, PRIOR_STATISTICS.index(name)]


@cache
def read_builtin_genes(assembly: str) -> Genes:
    """Read the genes of one of BUILTIN_ASSEMBLIES, sorted by position, with one start site each.

    The file has one line per column, with starts as differences, which compresses best.
    """
    text = lzma.decompress((DATA_DIRECTORY / f"genes.{assembly}.txt.xz").read_bytes()).decode()
    rows = (line.split("\t") for line in text.splitlines() if not line.startswith("#"))
    columns = {name: np.array(values, object) for name, *values in rows}
    start = np.cumsum(columns["start_difference"].astype(np.int64))
    end = start + columns["length"].astype(np.int64)
    is_reverse = columns["strand"] == "-"
    prefix = GENE_ID_PREFIXES[assembly]
    gene_ids = [number and prefix + number.zfill(11) for number in columns["id_number"]]
    return Genes(
        body=Intervals.from_columns(columns["chrom"], start, end),
        symbol=columns["symbol"],
        gene_id=np.array(gene_ids, object),
        strand=np.where(is_reverse, -1, 1).astype(np.int8),
        site_gene=np.arange(len(start)),
        site=np.where(is_reverse, end - 1, start),
        coding=columns["gene_type"] == "protein_coding",
    )


@cache
def _read_prior_table() -> tuple[dict[str, int], GenePrior]:
    """Return the row of each Ensembl id, and the table with a last row of NaN."""
    with np.load(DATA_DIRECTORY / "gene_prior.npz") as arrays:
        id_numbers = np.cumsum(arrays["id_difference"]).tolist()
        statistics, components = (
            np.pad(arrays[name].T * step, ((0, 1), (0, 0)), constant_values=np.nan)
            for name, step in (("statistics", STATISTIC_STEP), ("components", COMPONENT_STEP))
        )
    row_by_id = {f"ENSG{number:011d}": row for row, number in enumerate(id_numbers)}
    return row_by_id, GenePrior(statistics, components)


@cache
def read_builtin_gene_ids(species: str | None) -> dict[str, str]:
    """Map the symbols of a species' built-in lists to their Ensembl ids."""
    assemblies = [name for name in BUILTIN_ASSEMBLIES if get_assembly(name).species == species]
    return {
        symbol: gene_id
        for genes in map(read_builtin_genes, assemblies)
        for symbol, gene_id in zip(genes.symbol, genes.gene_id)
        if gene_id
    }


@lru_cache(2)  # samples share their genes
def get_gene_prior(genes: Genes, is_human: bool) -> GenePrior:
    """Look up each gene by its Ensembl id, or else by its symbol if `is_human`."""
    row_by_id, table = _read_prior_table()
    id_by_symbol = read_builtin_gene_ids("human") if is_human else {}
    rows = [
        row_by_id.get(gene_id, row_by_id.get(id_by_symbol.get(symbol, symbol), -1))
        for gene_id, symbol in zip(genes.gene_id, genes.symbol)
    ]
    return GenePrior(table.statistics[rows], table.components[rows])


@cache
def read_builtin_ctcf_sites(assembly: str | None) -> Intervals | None:
    """Return the middle base of each CTCF motif match, or None unless it is hg19 or hg38."""
    if assembly not in HUMAN_ASSEMBLIES:
        return None
    with np.load(DATA_DIRECTORY / f"ctcf_sites.{assembly}.npz") as arrays:
        contigs = tuple(arrays.files)
        positions = [np.cumsum(arrays[contig], dtype=np.int64) for contig in contigs]
    start = np.concatenate(positions)
    contig = np.repeat(np.arange(len(contigs)), list(map(len, positions)))
    return Intervals(contigs, contig, start, start + 1)
