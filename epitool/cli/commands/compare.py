"""`epitool compare`."""

from pathlib import Path
from typing import Annotated, Any

import epitool
from epitool import settings
from epitool.cli.commands import (
    Assembly,
    Command,
    CtcfSites,
    Genes,
    Genome,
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
from epitool.cli.terminal import TableView

_Peaks = Annotated[
    Path | None, create_option("Consensus peaks, in which to count --fragments or reads.")
]
_Contrast = Annotated[
    str | None,
    create_option(
        "Compare only these two groups or samples. Default: each group with all others.",
        metavar="A,B",
    ),
]
_By = Annotated[str, create_choice("What a row is.", settings.COMPARISON_UNITS)]
_Everything = Annotated[bool, create_option("Also print the rows that are not specific.", "--all")]
_Model = Annotated[str, create_option("The model that scores links, as for link.", metavar="NAME")]
_Threshold = Annotated[
    float | None, create_option("The minimum score of a link. Default: the model's threshold.")
]
_Gene = Annotated[
    list[str] | None, create_option("Print only this gene's rows; repeatable.", metavar="NAME")
]
_Plot = Annotated[
    Path | None, create_option("Stack the samples at --gene in this PNG, SVG or PDF file.")
]
_VIEW = TableView(
    priority_columns=(
        *("group", "gene", "enhancer", "specificity", "score", "log2_fold_change", "fdr"),
        *("other_score", "distance", "p_value"),
    ),
    omitted_columns=("promoter", "gene_id"),
)


def run_compare(
    *,
    samples: Samples = None,
    peaks: _Peaks = None,
    fragments: Fragments = None,
    clusters: Clusters = None,
    counts: Counts = None,
    contrast: _Contrast = None,
    by: _By = "link",
    everything: _Everything = False,
    genes: Genes = None,
    tracks: Tracks = None,
    genome: Genome = None,
    ctcf_sites: CtcfSites = None,
    assembly: Assembly = None,
    model: _Model = settings.LINK_MODEL,
    threshold: _Threshold = None,
    gene: _Gene = None,
    regions: Regions = None,
    max_distance: MaxLinkDistance = None,
    promoters: Promoters = True,
    validate: Validate = True,
    plot: _Plot = None,
    report: Report = None,
    replace: ReplaceFile = False,
    store: Store = None,
    as_json: Json = False,
    **inputs: Any,
) -> None:
    """Rank the links or genes that are specific to each sample, cluster or group of replicates."""
    tables = epitool.compare_samples(
        samples,
        peaks=peaks,
        fragments=fragments,
        clusters=clusters,
        counts=counts,
        contrast=contrast,
        by=by,
        everything=everything,
        genes=genes,
        tracks=tracks,
        genome=genome,
        ctcf_sites=ctcf_sites,
        assembly=assembly,
        model=model,
        threshold=threshold,
        gene=gene or (),
        regions=regions,
        max_distance=max_distance,
        promoters=promoters,
        validate=validate,
        plot=plot,
        report=report,
        replace=replace,
        store=store,
        **inputs,
    )
    print_tables(tables, as_json, _VIEW)


COMMANDS = [Command("compare", run_compare, {"compare_samples": ()})]
