"""The arguments that `prioritize` and `enrich` share."""

from pathlib import Path
from typing import Annotated

import typer

from epitool.cli.commands import create_option

FineMappedVariants = Annotated[
    Path,
    typer.Argument(
        help="A VCF, a BED file or a table of positions, with any columns for the posterior, the "
        "credible set and the trait."
    ),
]
BuiltinGenes = Annotated[
    Path | None,
    create_option(
        "Genes, as GTF, GFF3 or a stranded BED of gene bodies. Default: the built-in list of hg19, "
        "hg38, mm10 or mm39."
    ),
]
Chain = Annotated[
    Path | None,
    create_option("A UCSC chain that lifts the variants to the assembly of the peaks and genes."),
]
