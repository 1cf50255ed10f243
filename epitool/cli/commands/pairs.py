"""`epitool pairs`."""

from pathlib import Path
from typing import Annotated

import epitool
from epitool import settings
from epitool.cli.commands import Command, Json, Seed, create_choice, create_option
from epitool.cli.output import print_tables


def run_pairs(
    enhancers: Annotated[Path, create_option("Peaks, as BED, narrowPeak or a similar format.")],
    promoters: Annotated[Path, create_option("Promoters as BED, or genes as GTF, GFF3 or BED.")],
    min_distance: Annotated[
        int, create_option("Between midpoints, in bases.")
    ] = settings.MIN_DISTANCE,
    max_distance: Annotated[
        int, create_option("Between midpoints, in bases.")
    ] = settings.MAX_DISTANCE,
    promoter_flank: Annotated[int, create_option("Bases on each side of a gene's start site.")] = 0,
    loops: Annotated[
        Path | None, create_option("Loops that label the pairs, as BEDPE or from a loop caller.")
    ] = None,
    loop_fdr: Annotated[
        float | None,
        create_option(f"A loop's maximum FDR, if the file has one. Default: {settings.LOOP_FDR}."),
    ] = None,
    loop_score: Annotated[
        float | None, create_option("A loop's minimum score. Default: 5 for CHiCAGO, else none.")
    ] = None,
    loop_column: Annotated[
        str | None,
        create_option("The column of that score, or else of the FDR, by name or number."),
    ] = None,
    negatives: Annotated[
        str | None,
        create_choice("How negatives are sampled. Default: random.", settings.NEGATIVE_SAMPLINGS),
    ] = None,
    ratio: Annotated[
        int | None, create_option(f"Negatives per positive. Default: {settings.NEGATIVE_RATIO}.")
    ] = None,
    seed: Seed = 0,
    enhancers_format: Annotated[
        str | None,
        create_option('Override what is detected, as in "chrom=2 start=3 end=4 1-based".'),
    ] = None,
    promoters_format: Annotated[
        str | None, create_option("Likewise, and what the rows are: promoters, genes or exons.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print candidate pairs from peaks and promoters, labelled if there are loops."""
    tables = epitool.pairs(
        enhancers,
        promoters,
        min_distance=min_distance,
        max_distance=max_distance,
        promoter_flank=promoter_flank,
        loops=loops,
        loop_fdr=loop_fdr,
        loop_score=loop_score,
        loop_column=loop_column,
        negatives=negatives,
        ratio=ratio,
        seed=seed,
        enhancers_format=enhancers_format,
        promoters_format=promoters_format,
    )
    print_tables(tables, as_json)


COMMANDS = [Command("pairs", run_pairs)]
