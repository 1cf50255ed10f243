"""The genes that a sample is linked to: the user's list, the built-in one, or both.

Genes compete for elements, so a score must not depend on which genes the user lists. The built-in
genes that a list lacks are therefore appended to it, with `Genes.listed` false.
"""

import math
from dataclasses import replace

import numpy as np

from epitool.errors import UserError, require
from epitool.genome import IndexArray
from epitool.genome.coverage import CoveredRegions
from epitool.genome.genes import Genes, strip_id_version
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Intervals, iter_overlaps
from epitool.runtime.progress import log_info
from epitool.sample.builtin import BUILTIN_ASSEMBLIES, read_builtin_genes
from epitool.sample.sample import Reference, Sample
from epitool.sample.validation.assembly_consistency import warn_filename_assembly_ignored

_SITE_TOLERANCE = 500  # bases between a start site and its peak, or the same site in another list
_CONTROL_SHIFTS = np.array([-43_261, -29_683, -19_477, -11_003, 15_331, 24_229, 35_671, 47_111])
# Peaks match an assembly if its promoters have them this much more often than control sites do.
_MIN_EXCESS_FRACTION = 0.2
_MIN_LOG_LIKELIHOOD_RATIO = 6.0  # in nats; also the margin over the second best assembly
_MIN_MATCHED_FRACTION = 0.5  # of a list's genes that must be built-in ones, to identify an assembly


def _score_promoter_overlap(peaks: Intervals, assembly: str) -> float:
    """Return the log-likelihood ratio of `peaks` lying at the assembly's coding start sites."""
    genes = read_builtin_genes(assembly)
    coordinates = GlobalCoordinates()
    start, end = map(np.sort, coordinates.get_spans(peaks.widen(_SITE_TOLERANCE)))
    regions = CoveredRegions.from_spans(start, end)

    def count_overlaps(positions: IndexArray) -> tuple[int, int]:
        positions = positions[regions.contains(positions)]
        depth = np.searchsorted(start, positions, "right") - np.searchsorted(
            end, positions, "right"
        )
        return int(np.count_nonzero(depth)), len(positions)

    sites = np.sort(coordinates.get_midpoints(genes.start_sites)[genes.coding])
    hit_count, site_count = count_overlaps(sites)
    control_hit_count, control_count = count_overlaps((_CONTROL_SHIFTS[:, None] + sites).ravel())
    fraction = (hit_count + 0.5) / (site_count + 1)
    chance = (control_hit_count + 1) / (control_count + 2)
    if fraction - chance < _MIN_EXCESS_FRACTION:
        return 0.0
    miss_term = (site_count - hit_count) * math.log((1 - fraction) / (1 - chance))
    return hit_count * math.log(fraction / chance) + miss_term


def infer_assembly_from_promoters(peaks: Intervals) -> str | None:
    """Return the built-in assembly whose promoters the accessibility peaks overlap, if one does."""
    (second_score, _), (best_score, best) = sorted(
        (_score_promoter_overlap(peaks, assembly), assembly) for assembly in BUILTIN_ASSEMBLIES
    )[-2:]
    return best if best_score - second_score >= _MIN_LOG_LIKELIHOOD_RATIO else None


def match_genes_by_name(genes: Genes, builtin: Genes) -> IndexArray:
    """Return the built-in gene with each gene's id or symbol on the same contig, or -1."""
    coordinates = GlobalCoordinates()
    builtin_contigs = (coordinates.get_offsets(builtin.body) >> CONTIG_BITS).tolist()
    contigs = (coordinates.get_offsets(genes.body) >> CONTIG_BITS).tolist()
    # The pair of names takes precedence, since several built-in genes can share either.
    keys = zip(builtin_contigs, builtin.gene_id, builtin.symbol)
    index_by_key = {
        key: index
        for index, (contig, gene_id, symbol) in enumerate(keys)
        for key in ((contig, gene_id, symbol), (contig, gene_id or symbol), (contig, symbol))
    }
    get_index = index_by_key.get
    indices = [
        get_index(
            (contig, gene_id, symbol),
            get_index((contig, strip_id_version(symbol)), get_index((contig, gene_id), -1)),
        )
        for contig, gene_id, symbol in zip(contigs, genes.gene_id, genes.symbol)
    ]
    return np.array(indices, np.int64)


def _match_by_position(genes: Genes, builtin: Genes) -> IndexArray:
    """Return a built-in gene that starts at a start site of each gene, on its strand, or -1."""
    get_spans = GlobalCoordinates().get_spans
    indices = np.full(len(genes), -1)
    for site_rows, builtin_rows in iter_overlaps(
        get_spans(genes.start_sites.widen(_SITE_TOLERANCE)), get_spans(builtin.start_sites)
    ):
        gene_rows = genes.site_gene[site_rows]
        is_same_strand = genes.strand[gene_rows] * builtin.strand[builtin_rows] >= 0
        np.maximum.at(indices, gene_rows[is_same_strand], builtin_rows[is_same_strand])
    return indices


def _compute_matched_fraction(genes: Genes, assembly: str) -> float:
    """Return the fraction of the coding genes that have a built-in gene's name and start site."""
    builtin = read_builtin_genes(assembly)
    is_match = (match_genes_by_name(genes, builtin) >= 0) & (
        _match_by_position(genes, builtin) >= 0
    )
    return int(is_match[genes.is_coding].sum()) / max(int(genes.is_coding.sum()), 1)


def _append_builtin_genes(genes: Genes, builtin: Genes) -> Genes:
    matches = match_genes_by_name(genes, builtin)
    is_named = np.zeros(len(builtin) + 1, bool)
    is_named[matches] = True
    # A built-in gene that the list names cannot also stand for an unknown name at its position.
    by_position = _match_by_position(genes, builtin)
    matches = np.where((matches >= 0) | is_named[by_position], matches, by_position)
    added = np.setdiff1d(np.arange(len(builtin)), matches)
    coding = (matches >= 0) & builtin.is_coding[matches] if genes.coding is None else genes.coding
    return Genes(
        body=Intervals.concatenate([genes.body, builtin.body[added]]),
        symbol=np.append(genes.symbol, builtin.symbol[added]),
        gene_id=np.append(genes.gene_id, builtin.gene_id[added]),
        strand=np.append(genes.strand, builtin.strand[added]),
        site_gene=np.append(genes.site_gene, len(genes) + np.arange(len(added))),
        site=np.append(genes.site, builtin.site[added]),
        coding=np.append(coding, builtin.is_coding[added]),
        listed=np.arange(len(genes) + len(added)) < len(genes),
    )


def _find_matching_assembly(reference: Reference, peaks: Intervals | None) -> str | None:
    """Return the built-in assembly that the content of the peaks, or else of the genes, matches."""
    assembly = reference.assembly
    if assembly and assembly not in BUILTIN_ASSEMBLIES and not reference.is_assembly_from_filename:
        return None
    if peaks is not None:
        is_builtin = assembly in BUILTIN_ASSEMBLIES
        if is_builtin and _score_promoter_overlap(peaks, str(assembly)) > _MIN_LOG_LIKELIHOOD_RATIO:
            return assembly
        if inferred := infer_assembly_from_promoters(peaks):
            return inferred
    if reference.genes is None:
        return assembly if assembly in BUILTIN_ASSEMBLIES else None
    names = [name for name in BUILTIN_ASSEMBLIES if assembly in (None, name)]
    fractions = {name: _compute_matched_fraction(reference.genes, name) for name in names}
    matching = [name for name in names if fractions[name] >= _MIN_MATCHED_FRACTION]
    return max(matching, key=fractions.__getitem__, default=None)


def resolve_genes(reference: Reference, peaks: Intervals | None) -> Reference:
    """Return the reference with the complete list of genes, and the assembly that it implies.

    `peaks` are accessibility peaks or elements, whose content may identify the assembly.
    """
    genes = reference.genes
    if genes is not None and genes.listed is not None:
        return reference
    assembly = _find_matching_assembly(reference, peaks)
    if assembly is None:
        if genes is not None:
            return replace(reference, genes=replace(genes, listed=np.ones(len(genes), bool)))
        cause = (
            f"There are no built-in genes for {reference.assembly}"
            if reference.assembly
            else "The inputs do not identify their assembly"
        )
        subset_remedy = ""
        if peaks is not None and not reference.assembly:
            subset_remedy = (
                " If the peaks are a subset, such as differential peaks, provide the whole sample, "
                "and the subset as `regions`."
            )
        raise UserError(
            f"{cause}. Provide `genes`, or set `assembly` if it is one of "
            f"{', '.join(BUILTIN_ASSEMBLIES)}.{subset_remedy}",
            code="missing_input",
        )
    if reference.assembly is None:
        log_info(f"Inferred assembly {assembly} from its start sites.", code="assembly_inferred")
    elif reference.assembly != assembly:
        require(
            reference.is_assembly_from_filename,
            f"Assemblies differ: the inputs are declared as {reference.assembly}, but the peaks "
            f"lie at the promoters of {assembly}. Correct `assembly`, or lift the peaks over.",
            code="assembly_mismatch",
        )
        warn_filename_assembly_ignored(["the inputs"], f"the peaks match {assembly}")

    builtin = read_builtin_genes(assembly)
    if genes is None:
        log_info(f"Using the built-in genes of {assembly}.", code="builtin_genes")
        genes = replace(builtin, listed=np.ones(len(builtin), bool))
    else:
        listed_count = len(genes)
        genes = _append_builtin_genes(genes, builtin)
        if added_count := len(genes) - listed_count:
            log_info(
                f"{added_count:,} built-in genes of {assembly} are not in `genes`. They compete "
                "for elements, but their links are not listed.",
                code="builtin_competitors",
            )
    return replace(reference, assembly=assembly, genes=genes)


def resolve_sample_genes(sample: Sample) -> Sample:
    """Apply `resolve_genes` to a sample's reference and candidate peaks."""
    peaks = None if sample.candidate_peaks is None else sample.candidate_peaks.intervals
    return replace(sample, reference=resolve_genes(sample.reference, peaks))
