"""The `link` command: scored element-gene links from peaks and genes, without a store."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from epitool.errors import require, require_choice
from epitool.formats.files import FilePath
from epitool.formats.links import LinkMetadata
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.formats.tracks import TracksInput
from epitool.linking.inputs import build_linker, log_link_setup
from epitool.linking.listing import LinkListing
from epitool.linking.pair_filter import PairFilter
from epitool.linking.quality import check_sample
from epitool.linking.sample_listing import SampleListing
from epitool.linking.sample_scores import open_sample_scorer
from epitool.linking.scoring import LinkSelection, select_genes
from epitool.linking.variant_inputs import load_variants
from epitool.report.sample_outputs import FigureOutputs
from epitool.sample.inputs import open_sample_files
from epitool.sample.sample_set_inputs import SampleSetInputs
from epitool.settings import LINK_MODEL, SAMPLE_SET_STYLES
from epitool.store.store import StorePath
from epitool.training.predictors import open_model


@wrap_table_stream
def link(
    peaks: TableInput | None = None,
    genes: TableInput | None = None,
    *,
    samples: TableInput | None = None,
    fragments: TableInput | None = None,
    clusters: TableInput | None = None,
    counts: TableInput | None = None,
    tracks: TracksInput | None = None,
    genome: FilePath | None = None,
    ctcf_sites: TableInput | None = None,
    assembly: str | None = None,
    cell: str | None = None,
    model: FilePath = LINK_MODEL,
    threshold: float | None = None,
    everything: bool = False,
    top: int | None = None,
    gene: str | Sequence[str] = (),
    regions: TableInput | None = None,
    max_distance: int | None = None,
    promoters: bool = True,
    validate: bool = True,
    variants: TableInput | None = None,
    chain: FilePath | None = None,
    style: str = "tsv",
    plot: FilePath | None = None,
    credible_set: str | None = None,
    report: FilePath | None = None,
    replace: bool = False,
    store: StorePath = None,
    **inputs: Any,
) -> Iterator[pa.Table]:
    """Score the links between a sample's accessible elements and its genes.

    The inputs are read, and any plot is written, during the call. With `everything`, the pairs are
    scored while the result is iterated.

    Parameters
    ----------
    peaks : path or table, optional
        ATAC or DNase peaks, which define the candidate elements. Required unless `tracks` lists
        them.
    genes : path or table, optional
        A gene list or annotation. The default is the built-in list of hg19, hg38, mm10 or mm39. For
        these assemblies a shorter list selects genes, and the built-in ones still compete for
        elements. For any other, it must list all genes.
    samples : path or table, optional
        A sample sheet with the columns sample, name, filename and optionally group. With many
        samples, `peaks` are consensus peaks, `tracks` are shared by all, and the result has a last
        column "sample". Beside `fragments` or `counts`, the sheet adds marks and groups.
    fragments : path or table, optional
        Single-cell fragments, which are counted in `peaks` for each of the `clusters`.
    clusters : path, table or str, optional
        A table of barcodes and clusters or, for an .h5ad file, the name of a column of its obs.
    counts : path or table, optional
        Counts of peaks by samples: featureCounts' output or another table, an .h5ad file, or Cell
        Ranger's .h5 file.
    tracks : path, table or mapping, optional
        A manifest of further tracks, such as H3K27ac or CTCF, or a mapping of each track's name to
        its paths or tables.
    genome : path, optional
        A FASTA or 2bit file, for models that read DNA or scan it for CTCF motifs.
    ctcf_sites : path or table, optional
        Stranded CTCF motif sites, instead of `genome`.
    assembly : str, optional
        The assembly of the inputs, such as "hg38". By default it is inferred.
    cell : str, optional
        The cell type, for the output formats that have such a column.
    model : str or path
        A run, a shipped model or a model file, in that order of precedence.
    threshold : float, optional
        The minimum score of a link. The default is the model's threshold.
    everything : bool
        Return every candidate pair, regardless of its score.
    top : int, optional
        Keep this many top-scored genes per element or variant or, with `gene`, elements per gene.
    gene : str or sequence of str
        Return only the links of these symbols or ids. This changes no score.
    regions : path or table, optional
        Return only the elements that overlap these, such as differential peaks, with their names in
        the column "region". This changes no score.
    max_distance : int, optional
        The largest distance of a pair, in bases: up to 2,000,000, or 5,000,000 for "abc". The
        default is 1,000,000, or 5,000,000 for "abc". This changes no score.
    promoters : bool
        If false, omit the elements of class "promoter". This changes no score.
    validate : bool
        If false, a sample that fails a content check, such as a subset of peaks, gives a warning
        instead of an error.
    variants : path or table, optional
        Rank the genes of each variant that overlaps an element. The table's other columns are
        appended to the styles "tsv" and "e2g".
    chain : path, optional
        A liftOver chain from the assembly of `variants` to that of the peaks.
    style : str
        The output format, such as "tsv", "bedpe" or "e2g". With many samples, "matrix" has a
        column of scores per sample.
    plot : path, optional
        Write a figure of the locus of the one `gene`, or of a credible set of `variants`.
    credible_set : str, optional
        The set of `variants` that `plot` draws, as `prioritize_genes` names it. Not needed with
        `gene`, or if there is only one set.
    report : path, optional
        Write a self-contained HTML page about many samples and their differences.
    replace : bool
        Overwrite `plot` or `report` if it exists.
    store : path, optional
        A store in which to look up `model` and to cache results. If neither this nor EPITOOL_STORE
        is set, ./epitool.zarr is used only if `model` is a run in it.
    **inputs
        The sample's optional inputs: `expression` (a table of RNA levels) with `expression_column`,
        `contacts` (a .cool, .mcool or .hic file), and `gene_classes`. `peaks_format` and
        `genes_format` override what is detected in those files, as in "signal=liver" or
        "upstream=2000".

    Returns
    -------
    TableStream
        Arrow tables of the links, with 0-based, half-open coordinates.
    """
    peaks = to_table_path(peaks, "peaks")
    genes = to_table_path(genes, "genes")
    ctcf_sites = to_table_path(ctcf_sites, "ctcf_sites")
    variants = to_table_path(variants, "variants")
    gene_names = [gene] if isinstance(gene, str) else list(gene)
    selection = LinkSelection(threshold, everything, top)
    require("motifs" not in inputs, "Unknown keyword `motifs`.", code="unknown_keyword")
    require_choice("style", style, SAMPLE_SET_STYLES)
    sample_set_inputs = SampleSetInputs(samples, fragments, clusters, counts)
    require(
        peaks or tracks is not None or sample_set_inputs,
        "Provide ATAC or DNase peaks as `peaks`.",
        code="missing_input",
    )
    require(
        style != "matrix" or (sample_set_inputs and not variants),
        '`style="matrix"` requires `samples`, `fragments` or `counts`, and takes no `variants`.',
        code="conflicting_options",
    )
    require(
        not (sample_set_inputs and cell),
        "`cell` requires a single sample.",
        code="conflicting_options",
    )
    require(
        not (genome and ctcf_sites),
        "`genome` and `ctcf_sites` are mutually exclusive.",
        code="conflicting_options",
    )
    require(variants or not chain, "`chain` requires `variants`.", code="unused_option")
    require(
        sample_set_inputs or not report,
        "`report` requires `samples`, `fragments` or `counts`.",
        code="conflicting_options",
    )
    outputs = FigureOutputs(plot, report, replace)
    require(
        credible_set is None or (plot and variants and not gene_names),
        "`credible_set` requires `variants` and `plot`, and replaces `gene`.",
        code="unused_option",
    )
    outputs.validate(gene_names, has_other_locus=bool(variants) and not sample_set_inputs)

    pair_filter = PairFilter.from_options(regions, max_distance, promoters)
    paths = {"peaks": peaks, "genes": genes, "genome": genome, "ctcf_sites": ctcf_sites}
    if sample_set_inputs:
        scorer = open_sample_scorer(
            sample_set_inputs,
            model=model,
            store=store,
            pair_filter=pair_filter,
            validate=validate,
            tracks=tracks,
            assembly=assembly,
            **paths,
            **inputs,
        )
        gene_mask = select_genes(scorer.shared_linker, gene_names)
        shared_sample = scorer.shared_linker.scorer.sample
        loaded_variants = load_variants(variants, chain, shared_sample) if variants else None
        outputs.write_plot(scorer, gene_mask, selection)
        outputs.write_report(scorer, selection)
        sample_listing = SampleListing(scorer, selection, gene_mask)
        if style == "matrix":
            return sample_listing.iter_matrix()
        return sample_listing.iter_links(style, loaded_variants)

    with (
        open_model(model, store, uses_default_store=False) as opened_model,
        open_sample_files(tracks=tracks, assembly=assembly, **paths, **inputs) as files,
    ):
        sample, linker = build_linker(opened_model, files, pair_filter, cell)

    predictor = linker.scorer.predictor
    gene_mask = select_genes(linker, gene_names)
    loaded_variants = load_variants(variants, chain, sample) if variants else None
    log_link_setup(linker, style, cell)
    check_sample(linker, validate)
    if plot:
        # Importing Matplotlib takes longer than scoring a chromosome.
        from epitool.report.link_locus import save_locus
        from epitool.report.set_locus import build_locus

        gene_index = None if gene_mask is None else int(np.argmax(gene_mask))
        locus = build_locus(linker, sample, selection, gene_index, loaded_variants, credible_set)
        save_locus(locus, plot, replace)
    metadata = LinkMetadata(
        predictor.name, cell, sample.reference.assembly, model_digest=predictor.card.digest
    )
    listing = LinkListing(linker, selection, gene_mask, style, metadata)
    if loaded_variants is None:
        return listing.iter_links()
    return listing.iter_variant_links(loaded_variants)
