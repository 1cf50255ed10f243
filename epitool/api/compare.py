"""The `compare` command: the links or genes that are specific to each group of samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from epitool.errors import require_choice
from epitool.formats.files import FilePath
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.source import TableInput
from epitool.formats.tracks import TracksInput
from epitool.linking.comparison import GroupComparison, select_contrast
from epitool.linking.pair_filter import PairFilter
from epitool.linking.sample_scores import open_sample_scorer
from epitool.linking.scoring import LinkSelection, select_genes
from epitool.report.sample_outputs import FigureOutputs
from epitool.runtime.progress import log_info
from epitool.sample.sample_set_inputs import SampleSetInputs
from epitool.settings import COMPARISON_UNITS, LINK_MODEL
from epitool.store.store import StorePath


@wrap_table_stream
def compare_samples(
    samples: TableInput | None = None,
    *,
    peaks: TableInput | None = None,
    fragments: TableInput | None = None,
    clusters: TableInput | None = None,
    counts: TableInput | None = None,
    contrast: str | Sequence[str] | None = None,
    by: str = "link",
    everything: bool = False,
    genes: TableInput | None = None,
    tracks: TracksInput | None = None,
    genome: FilePath | None = None,
    ctcf_sites: TableInput | None = None,
    assembly: str | None = None,
    model: FilePath = LINK_MODEL,
    threshold: float | None = None,
    gene: str | Sequence[str] = (),
    regions: TableInput | None = None,
    max_distance: int | None = None,
    promoters: bool = True,
    validate: bool = True,
    plot: FilePath | None = None,
    report: FilePath | None = None,
    replace: bool = False,
    store: StorePath = None,
    **inputs: Any,
) -> Iterator[pa.Table]:
    """Rank the links or genes of each group of samples by their specificity to that group.

    Groups with replicates are tested. Without replicates, "p_value" and "fdr" are null.

    Parameters
    ----------
    samples : path or table, optional
        A sample sheet, with the columns sample, name, filename and optionally group. With
        `fragments` or `counts` it adds marks and groups. A sample without a group is its own.
    peaks : path or table, optional
        Consensus peaks, in which `fragments` or the sheet's reads are counted.
    fragments : path or table, optional
        Single-cell fragments. Requires `peaks` and `clusters`.
    clusters : path, table or str, optional
        A table of barcodes and clusters, or the name of a column of obs in an .h5ad file.
    counts : path or table, optional
        A matrix of peaks by samples, or of cells by peaks as .h5ad.
    contrast : pair of str, or str, optional
        Compare only these two groups or samples, such as ("A", "B") or "A,B", in both directions.
        By default each group is compared with the mean of all others.
    by : str
        "link" or "gene": what a row is.
    everything : bool
        Return a row for every group and every link or gene of any sample, specific or not.
    genes : path or table, optional
        A gene list or annotation, as for `link`.
    tracks : path, table or mapping, optional
        Marks that all samples share, such as CTCF.
    genome : path, optional
        A FASTA or 2bit file, for models that read DNA or scan it for CTCF motifs.
    ctcf_sites : path or table, optional
        Stranded CTCF motif sites, instead of `genome`.
    assembly : str, optional
        The assembly of the inputs, such as "hg38". By default it is inferred.
    model : str or path
        A run, a shipped model or a model file, in that order of precedence.
    threshold : float, optional
        The minimum score of a link. The default is the model's threshold.
    gene : str or sequence of str
        Return only the rows of these symbols or ids. This changes no value.
    regions : path or table, optional
        Use only the links of the elements that overlap these.
    max_distance : int, optional
        The largest distance of a link, in bases, as for `link`.
    promoters : bool
        If false, omit the elements of class "promoter".
    validate : bool
        If false, a failed check of a sample's content is a warning, and no sample is too shallow.
    plot : path, optional
        Write a figure that stacks the samples at the locus of the one `gene`.
    report : path, optional
        Write a self-contained HTML page about all samples and genes.
    replace : bool
        Overwrite `plot` or `report` if it exists.
    store : path, optional
        A store in which to look up `model` and to cache results.
    **inputs
        The optional inputs of `link`, such as `expression`.

    Returns
    -------
    TableStream
        Arrow tables in order of descending "specificity". The columns are "group", those of a link
        or "gene" and "gene_id", and "score", "other_score", "log2_fold_change", "specificity",
        "p_value" and "fdr".
    """
    require_choice("by", by, COMPARISON_UNITS)
    gene_names = [gene] if isinstance(gene, str) else list(gene)
    selection = LinkSelection(threshold)
    outputs = FigureOutputs(plot, report, replace)
    outputs.validate(gene_names)
    scorer = open_sample_scorer(
        SampleSetInputs(samples=samples, fragments=fragments, clusters=clusters, counts=counts),
        model=model,
        store=store,
        pair_filter=PairFilter.from_options(regions, max_distance, promoters),
        validate=validate,
        peaks=peaks,
        genes=genes,
        tracks=tracks,
        genome=genome,
        ctcf_sites=ctcf_sites,
        assembly=assembly,
        **inputs,
    )
    if contrast is not None:
        scorer.sample_set = select_contrast(scorer.sample_set, contrast)
    gene_mask = select_genes(scorer.shared_linker, gene_names)
    comparison = GroupComparison(scorer, selection, keeps_all_links=everything and by == "link")
    if report:
        outputs.write_report(scorer, selection, comparison)
    else:
        # A gene's FDR depends on all genes, and a link's only on all elements.
        needs_all_genes = by == "gene" and comparison.design.is_tested.any()
        for block in scorer.iter_blocks(selection, None if needs_all_genes else gene_mask):
            comparison.add(block)
    outputs.write_plot(scorer, gene_mask, selection)

    rows = comparison.links if by == "link" else comparison.genes
    if gene_mask is not None:
        rows = rows[gene_mask[rows.gene_indices]]
    counts_by_group = zip(comparison.group_names, comparison.count_specific(rows))
    log_info(comparison.describe_test(), code="comparison_test")
    summary = "; ".join(f"{count:,} in {name!r}" for name, count in counts_by_group)
    log_info(f"Specific {by}s: {summary}.", code="specific_counts")
    return comparison.iter_tables(rows if everything else rows[rows.is_specific], by)
