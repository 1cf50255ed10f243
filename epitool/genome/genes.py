"""Genes, each with one or more transcription start sites."""

import re
from dataclasses import dataclass

import numpy as np

from epitool.genome import BoolArray, IndexArray, IntArray, StringArray
from epitool.genome.intervals import Intervals

# Matches Ensembl and RefSeq identifiers only: symbols such as AC004556.1 keep their suffix.
VERSIONED_ID_PATTERN = r"^(ENS[A-Z]*\d+|[NX][MR]_\d+)\.\d+\w*$"
_VERSIONED_ID = re.compile(VERSIONED_ID_PATTERN)


def strip_id_version(name: str) -> str:
    match = _VERSIONED_ID.match(name)
    return match[1] if match else name


@dataclass(frozen=True, eq=False)
class Genes:
    """`site_gene` and `site` have a row per distinct start site, the other fields a row per gene.

    Start sites are grouped by gene. The first of each group is the 5' end of the gene body.
    """

    body: Intervals
    symbol: StringArray
    gene_id: StringArray  # unversioned; empty if the file has none
    strand: IntArray  # int8: 1, -1, or 0 if the file has none
    site_gene: IndexArray
    site: IntArray  # int64: the first transcribed base
    coding: BoolArray | None = None  # whether protein-coding; None if the file has no gene types
    # False for a built-in gene that only competes with the user's; None until `resolve_genes`.
    listed: BoolArray | None = None

    def __len__(self) -> int:
        return len(self.body)

    @property
    def is_coding(self) -> BoolArray:
        """`coding`, where a list without gene types counts as all coding."""
        return np.ones(len(self), bool) if self.coding is None else self.coding

    @property
    def is_listed(self) -> BoolArray:
        """Whether each gene's links are output."""
        return np.ones(len(self), bool) if self.listed is None else self.listed

    @property
    def start_sites(self) -> Intervals:
        """The start sites as intervals of one base."""
        contig = self.body.contig[self.site_gene]
        return Intervals(self.body.contigs, contig, self.site, self.site + 1)
