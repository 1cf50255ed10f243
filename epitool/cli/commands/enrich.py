"""`epitool enrich`."""

from pathlib import Path
from typing import Annotated

import epitool
from epitool.cli.commands import Assembly, Command, Json, Seed, create_option
from epitool.cli.commands.sample_options import Clusters, Counts, Fragments, Samples
from epitool.cli.commands.variant_options import BuiltinGenes, Chain, FineMappedVariants
from epitool.cli.output import print_tables
from epitool.cli.terminal import TableView, sort_descending

_Peaks = Annotated[Path | None, create_option("Consensus peaks, which define the elements.")]
_VIEW = TableView(
    priority_columns=("trait", "sample", "enrichment", "fdr"),
    select_rows=lambda table: sort_descending(table["z"]),
    selection_note="lower z",
)


def run_enrich(
    variants: FineMappedVariants,
    *,
    samples: Samples = None,
    peaks: _Peaks = None,
    fragments: Fragments = None,
    clusters: Clusters = None,
    counts: Counts = None,
    genes: BuiltinGenes = None,
    assembly: Assembly = None,
    chain: Chain = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Test which samples' elements hold the fine-mapped variants of each trait."""
    tables = epitool.compute_enrichment(
        variants,
        samples,
        peaks=peaks,
        fragments=fragments,
        clusters=clusters,
        counts=counts,
        genes=genes,
        assembly=assembly,
        chain=chain,
        seed=seed,
    )
    print_tables(tables, as_json, _VIEW)


COMMANDS = [Command("enrich", run_enrich, {"compute_enrichment": ()})]
