"""The `prioritize` command: ranked genes for each credible set."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.fine_mapping import FineMapping
from epitool.formats.rows import wrap_table_stream
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.formats.tables.table import format_count
from epitool.linking.prioritization import Prioritizer
from epitool.linking.variant_inputs import VariantFile
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.inputs import SampleFiles, open_sample_files, read_sample
from epitool.sample.reference_genes import resolve_genes
from epitool.sample.sample import Reference
from epitool.sample.sample_set_inputs import SampleSetInputs


def _read_without_peaks(
    path: FilePath, chain: FilePath | None, files: SampleFiles
) -> tuple[VariantFile, Reference]:
    """Read the variants and the genes. Without `genes` or `assembly`, the variants choose them."""
    reference = read_sample(files).reference
    if reference.genes is not None:
        reference = resolve_genes(reference, None)
    variant_file = VariantFile.read(path, chain, reference.assembly)
    if files.assembly and not chain and not variant_file.target_assembly:
        # Without peaks, `assembly` declares that of the variants.
        variants = replace(variant_file.variants, assembly=reference.assembly)
        variant_file = replace(variant_file, variants=variants)
    if reference.genes is None:
        assembly = reference.assembly or variant_file.target_assembly
        reference = resolve_genes(replace(reference, assembly=assembly), None)
    return variant_file, reference


def _select_set_members(variants: FineMapping) -> FineMapping:
    is_member = variants.set_indices >= 0
    require(is_member.any(), "No variant of a credible set lifts.", code="liftover_failed")
    if not is_member.all():
        count = format_count(int((~is_member).sum()), "variant")
        log_info(f"Left out {count} in no credible set.", code="variants_outside_sets")
    return variants[is_member]


@wrap_table_stream
def prioritize_genes(
    variants: TableInput,
    peaks: TableInput | None = None,
    *,
    samples: TableInput | None = None,
    fragments: TableInput | None = None,
    clusters: TableInput | None = None,
    counts: TableInput | None = None,
    genes: TableInput | None = None,
    assembly: str | None = None,
    chain: FilePath | None = None,
    top: int | None = None,
    validate: bool = True,
) -> Iterator[pa.Table]:
    """Rank the genes of each credible set by the probability that the set acts through them.

    Parameters
    ----------
    variants : path or table
        A VCF, a BED file or a table of positions. Columns for the posterior (such as "pip"), the
        credible set ("credible_set", "cs_id" or "region"), "trait" and VEP's "Consequence" are
        used. Without a set, each variant is its own.
    peaks : path or table, optional
        One sample's ATAC or DNase peaks, which add link scores and predicted expression. With
        `samples` or `fragments`, the consensus peaks.
    samples : path or table, optional
        A sample sheet, with the columns sample, name and filename. A gene gets its highest link
        score and expression over the samples.
    fragments : path or table, optional
        Single-cell fragments, to count in `peaks` for each of the `clusters`.
    clusters : path, table or str, optional
        A table of barcodes and clusters, or the name of a column of obs in an .h5ad file.
    counts : path or table, optional
        A matrix of counts, with a row per peak and a column per sample or cell.
    genes : path or table, optional
        A gene list or annotation. The default is the built-in list of hg19, hg38, mm10 or mm39.
        The CDS features of a GTF or GFF3 file identify coding and splice variants.
    assembly : str, optional
        The assembly of the genes and peaks, and without `chain` that of `variants`.
    chain : path, optional
        A liftOver chain from the assembly of `variants` to that of the genes and peaks.
    top : int, optional
        Keep this many genes per set. The default is every gene within 1 Mb of a variant.
    validate : bool
        If false, a sample that fails a content check, such as a subset of peaks, gives a warning
        instead of an error.

    Returns
    -------
    TableStream
        Arrow tables with a row per set and gene. The columns are trait, credible_set, gene,
        gene_id, rank, probability, nearest, distance, lead_variant, sample, link_score, evidence.
    """
    require(top is None or top >= 1, f"`top` must be at least 1, got {top}.", code="invalid_value")
    path = to_table_path(variants, "variants")
    inputs = SampleSetInputs(samples, fragments, clusters, counts)
    with open_sample_files(peaks=peaks, genes=genes, assembly=assembly) as files:
        if inputs or files.peaks:
            # The link model imports Numba, which ranking by distance does not need.
            from epitool.linking.sample_evidence import open_evidence_source

            source = open_evidence_source(inputs, files, validate)
            reference = source.reference
            variant_file = VariantFile.read(path, chain, reference.assembly)
            members = _select_set_members(
                variant_file.load_fine_mapping(reference, source.elements)
            )
            evidence = source.collect_evidence(members)
        else:
            variant_file, reference = _read_without_peaks(path, chain, files)
            members = _select_set_members(variant_file.load_fine_mapping(reference, None))
            evidence = None
        assert reference.genes is not None
        coding = variant_file.load_coding_effects(members, reference.genes, files.genes)
    if not reference.is_human:
        log_warning(
            "The gene model was fitted on human eQTL, and the genes are not known to be human. Its "
            "accuracy is unknown.",
            code="unvalidated_species",
        )
    return Prioritizer.from_reference(reference, coding, evidence).iter_tables(members, top)
