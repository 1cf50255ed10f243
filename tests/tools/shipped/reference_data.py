"""The package's gene lists, expression prior and CTCF sites, from public files."""

import lzma

import numpy as np
import pandas as pd

from epitool.formats.chains import LiftoverChain
from epitool.formats.peaks import read_sites
from epitool.sample.builtin import (
    COMPONENT_STEP,
    DATA_DIRECTORY,
    GENE_ID_PREFIXES,
    HUMAN_ASSEMBLIES,
    STATISTIC_STEP,
)

GENE_FILES = {
    "hg19": "genes/CollapsedGeneBounds.hg19.bed.gz",
    "hg38": "genes/CollapsedGeneBounds.hg38.bed.gz",
    "mm10": "mouse/genes.mm10.vM25.bed.gz",
    "mm39": "mouse/genes.mm39.vM35.bed.gz",
}
# E000 is a reference mix. The others are ENCODE's cell lines, which the models are tested on.
EXCLUDED_SAMPLES = ["E000", "E114", "E116", "E117", "E118", "E122", "E123", "E127"]
_COMPONENT_COUNT = 24
_CREDIT = "# Derived from the Engreitz laboratory's gene bounds (ABC, CRISPR_comparison; MIT).\n"


def read_roadmap_expression(data):
    """Return RPKM with a row per Ensembl id and a column per sample."""
    table = pd.read_csv(data / "expression/57epigenomes.RPKM.pc.gz", sep="\t", index_col=False)
    return table.set_index("gene_id").sort_index()


def write_genes(source, id_prefix, output):
    genes = pd.read_csv(source, sep="\t", keep_default_na=False)
    genes = genes.sort_values(["#chr", "start"], kind="stable")
    columns = {
        "chrom": genes["#chr"],
        "start_difference": np.diff(genes["start"], prepend=0),
        "length": genes["end"] - genes["start"],
        "strand": genes["strand"],
        "symbol": genes["name"],
        "id_number": genes["Ensembl_ID"].str.extract(rf"^{id_prefix}0*(\d+)")[0].fillna(""),
        "gene_type": genes["gene_type"],
    }
    lines = ["\t".join([name, *map(str, values)]) + "\n" for name, values in columns.items()]
    output.write_bytes(lzma.compress((_CREDIT + "".join(lines)).encode(), preset=9))


def write_prior(table, output):
    values = np.log2(table.drop(columns=EXCLUDED_SAMPLES).to_numpy() + 0.25)
    statistics = np.array([values.mean(1), values.std(1), values.min(1), values.max(1)])
    left, singular_values, right = np.linalg.svd(values - values.mean(0), full_matrices=False)
    signs = np.sign(right[np.arange(len(right)), abs(right).argmax(1)])  # LAPACK's are arbitrary
    # The first component is the gene's mean, which would silence lineage genes.
    components = (left * singular_values * signs).T[1:_COMPONENT_COUNT]
    np.savez_compressed(
        output,
        id_difference=np.diff(table.index.str[4:].astype(int), prepend=0).astype(np.int32),
        statistics=np.clip(np.rint(statistics / STATISTIC_STEP), -127, 127).astype(np.int8),
        components=np.rint(components / COMPONENT_STEP).astype(np.int8),
    )


def read_ctcf_sites(data, assembly):
    """Read the assembly's list of sites. `fetch` gets only that of hg19, which is then lifted."""
    path = data / f"annotation/ctcf_sites.{assembly}.bed.gz"
    if path.exists() or assembly == "hg19":
        return read_sites(path).intervals
    chain = LiftoverChain(data / "chain/hg19ToHg38.over.chain.gz")
    sites, is_lifted = chain.lift_intervals(read_ctcf_sites(data, "hg19"))
    return sites[is_lifted]


def write_ctcf_sites(sites, output):
    differences = {
        contig: np.diff(np.unique(midpoints), prepend=0).astype(np.int32)
        for contig, midpoints in pd.Series(sites.midpoint).groupby(sites.chrom)
    }
    np.savez_compressed(output, **differences)


def write_reference_data(data):
    for assembly, name in GENE_FILES.items():
        output = DATA_DIRECTORY / f"genes.{assembly}.txt.xz"
        write_genes(data / name, GENE_ID_PREFIXES[assembly], output)
    write_prior(read_roadmap_expression(data), DATA_DIRECTORY / "gene_prior.npz")
    for assembly in HUMAN_ASSEMBLIES:
        output = DATA_DIRECTORY / f"ctcf_sites.{assembly}.npz"
        write_ctcf_sites(read_ctcf_sites(data, assembly), output)
