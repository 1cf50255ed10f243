"""`epitool prioritize`."""

from pathlib import Path
from typing import Annotated, Any

import epitool
from epitool.cli.commands import Assembly, Command, Json, Validate, create_option
from epitool.cli.commands.sample_options import Clusters, Counts, Fragments, Samples
from epitool.cli.commands.variant_options import BuiltinGenes, Chain, FineMappedVariants
from epitool.cli.output import print_tables
from epitool.cli.terminal import TableView

_Peaks = Annotated[
    Path | None, create_option("One sample's ATAC or DNase peaks, or the consensus peaks of many.")
]
_Top = Annotated[
    int | None, create_option("Keep the N best genes of each set. Default: all.", metavar="N")
]
_PREVIEW_GENE_COUNT = 3  # per set, on a terminal and without --top


def _create_view(gene_count: int) -> TableView:
    def select_top_genes(table: Any) -> Any:
        return (table["rank"].to_numpy() <= gene_count).nonzero()[0]

    return TableView(
        priority_columns=(
            *("trait", "credible_set", "gene", "probability", "nearest", "evidence"),
            *("lead_variant", "link_score"),
        ),
        omitted_columns=("gene_id", "rank"),
        wrapped_column="evidence",
        select_rows=select_top_genes,
        selection_note=f"later sets, or ranks above {gene_count}",
    )


def run_prioritize(
    variants: FineMappedVariants,
    *,
    peaks: _Peaks = None,
    samples: Samples = None,
    fragments: Fragments = None,
    clusters: Clusters = None,
    counts: Counts = None,
    genes: BuiltinGenes = None,
    assembly: Assembly = None,
    chain: Chain = None,
    top: _Top = None,
    validate: Validate = True,
    as_json: Json = False,
) -> None:
    """Rank the genes of each credible set, with probabilities and the evidence for them."""
    tables = epitool.prioritize_genes(
        variants,
        peaks,
        samples=samples,
        fragments=fragments,
        clusters=clusters,
        counts=counts,
        genes=genes,
        assembly=assembly,
        chain=chain,
        top=top,
        validate=validate,
    )
    print_tables(tables, as_json, _create_view(top or _PREVIEW_GENE_COUNT))


COMMANDS = [Command("prioritize", run_prioritize, {"prioritize_genes": ()})]
