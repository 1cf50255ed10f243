"""`epitool link`."""

from pathlib import Path
from typing import Annotated, Any

import epitool
from epitool import settings
from epitool.cli.commands import (
    Assembly,
    Command,
    CtcfSites,
    Json,
    MaxLinkDistance,
    Promoters,
    Regions,
    ReplaceFile,
    Store,
    Tracks,
    Validate,
    create_choice,
    create_option,
)
from epitool.cli.commands.sample_options import Clusters, Counts, Fragments, Report, Samples
from epitool.cli.output import print_tables
from epitool.cli.terminal import TableView, sort_descending

_Peaks = Annotated[
    Path | None,
    create_option("ATAC or DNase peaks, as narrowPeak or BED. Default: those that --tracks lists."),
]
_Genes = Annotated[
    Path | None,
    create_option(
        "Genes, as GTF, GFF3 or a stranded BED of gene bodies. Default: the built-in list of hg19, "
        "hg38, mm10 or mm39."
    ),
]
_Genome = Annotated[
    Path | None, create_option("A genome, as FASTA or 2bit, to scan for CTCF sites.")
]
_Cell = Annotated[
    str | None, create_option("The cell type's name, for the formats e2g, igvf and interact.")
]
_Model = Annotated[
    str,
    create_option("regulation, contact, abc, a model file, or a run in the store.", metavar="NAME"),
]
_Threshold = Annotated[
    float | None, create_option("The minimum score to print. Default: the model's threshold.")
]
_Everything = Annotated[
    bool, create_option("Print every candidate pair, regardless of its score.", "--all")
]
_Top = Annotated[
    int | None,
    create_option(
        "Keep the N best genes of each element or variant; with --gene alone, its N best elements.",
        metavar="N",
    ),
]
_Gene = Annotated[
    list[str] | None, create_option("Only this gene, by symbol or id; repeatable.", metavar="NAME")
]
_Variants = Annotated[
    Path | None,
    create_option("Rank the genes of these variants: VCF, BED or a table of positions."),
]
_Chain = Annotated[
    Path | None, create_option("A UCSC chain that lifts the variants to the peaks' assembly.")
]
_Style = Annotated[str, create_choice("The output format.", settings.SAMPLE_SET_STYLES, "--format")]
_Plot = Annotated[
    Path | None,
    create_option(
        "Draw the locus of --gene, or a set of --variants, in this PNG, SVG or PDF file."
    ),
]
_CredibleSet = Annotated[
    str | None, create_option("The set to draw, if --variants has several.", metavar="NAME")
]

# By format, the columns that repeat the element's coordinates or identify the gene again.
_REPEATED_COLUMNS = {
    **dict.fromkeys(("tsv", "matrix"), ("promoter", "gene_id")),
    "bedpe": ("enhancer", "promoter"),
    "interact": (
        *("chrom", "chromStart", "chromEnd"),
        *("sourceChrom", "sourceStart", "sourceEnd", "sourceName"),
    ),
    "e2g": ("name",),
    "igvf": ("ElementName",),
}


def _create_view(style: str, has_variants: bool) -> TableView:
    """Sort by score, except a matrix and variants, whose genes are already in order of rank."""
    if has_variants or style == "matrix":
        return TableView(omitted_columns=_REPEATED_COLUMNS[style])
    score_column = "Score" if style in ("e2g", "igvf") else "score"
    return TableView(
        omitted_columns=_REPEATED_COLUMNS[style],
        select_rows=lambda table: sort_descending(table[score_column]),
        selection_note="lower scores; try --no-promoters or --gene",
    )


def run_link(
    *,
    peaks: _Peaks = None,
    genes: _Genes = None,
    samples: Samples = None,
    fragments: Fragments = None,
    clusters: Clusters = None,
    counts: Counts = None,
    tracks: Tracks = None,
    genome: _Genome = None,
    ctcf_sites: CtcfSites = None,
    assembly: Assembly = None,
    cell: _Cell = None,
    model: _Model = settings.LINK_MODEL,
    threshold: _Threshold = None,
    everything: _Everything = False,
    top: _Top = None,
    gene: _Gene = None,
    regions: Regions = None,
    max_distance: MaxLinkDistance = None,
    promoters: Promoters = True,
    validate: Validate = True,
    variants: _Variants = None,
    chain: _Chain = None,
    style: _Style = "tsv",
    plot: _Plot = None,
    credible_set: _CredibleSet = None,
    report: Report = None,
    replace: ReplaceFile = False,
    store: Store = None,
    as_json: Json = False,
    **inputs: Any,
) -> None:
    """Link ATAC or DNase peaks, or the variants in them, to the genes that they regulate."""
    tables = epitool.link(
        peaks,
        genes=genes,
        samples=samples,
        fragments=fragments,
        clusters=clusters,
        counts=counts,
        tracks=tracks,
        genome=genome,
        ctcf_sites=ctcf_sites,
        assembly=assembly,
        cell=cell,
        model=model,
        threshold=threshold,
        everything=everything,
        top=top,
        gene=gene or (),
        regions=regions,
        max_distance=max_distance,
        promoters=promoters,
        validate=validate,
        variants=variants,
        chain=chain,
        style=style,
        plot=plot,
        credible_set=credible_set,
        report=report,
        replace=replace,
        store=store,
        **inputs,
    )
    print_tables(tables, as_json, _create_view(style, variants is not None))


COMMANDS = [Command("link", run_link)]
