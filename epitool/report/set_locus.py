"""The locus plot of credible sets: their posteriors above the links of their elements."""

from dataclasses import replace

import numpy as np

from epitool.errors import require
from epitool.formats.fine_mapping import FineMapping, parse_fine_mapping
from epitool.formats.variants import Variants
from epitool.linking.scoring import (
    Linker,
    LinkSelection,
    ScoredCandidates,
    ScoringSummary,
    select_top,
)
from epitool.linking.variants import VariantOverlaps
from epitool.report.link_locus import build_gene_locus, build_link_locus
from epitool.report.locus import LocusView, SetPosteriors, compute_view_bounds, is_in_view
from epitool.sample.sample import Sample

_MAX_EXAMPLES = 3


def _select_credible_set(variants: FineMapping, name: str | None) -> FineMapping:
    """Return the variants of the set `name`, for any trait. None selects a file's only set."""
    variants = variants[variants.set_indices >= 0]
    names = np.asarray(variants.set_names)[variants.set_indices]
    distinct_names = list(dict.fromkeys(names))
    examples = ", ".join(distinct_names[:_MAX_EXAMPLES])
    if name is None:
        require(
            len(distinct_names) == 1,
            f"`plot` requires one `gene` or one `credible_set`: the file has "
            f"{len(distinct_names):,} sets, such as {examples}.",
            code="ambiguous_gene",
        )
    else:
        require(
            name in distinct_names,
            f"`variants` has no credible set {name!r}. Its sets have names such as {examples}.",
            code="unknown_set",
        )
        variants = variants[names == name]
    # A liftover can move a variant to another chromosome.
    contigs = variants.intervals.contig
    return variants[contigs == contigs[variants.posteriors.argmax()]]


def _add_posteriors(locus: LocusView, variants: FineMapping, linker: Linker) -> LocusView:
    """Add the sets that have a variant in the view, those with the most posterior there first."""
    is_visible = is_in_view(variants.intervals, locus.chrom, locus.start, locus.end)
    variants = variants[is_visible & (variants.set_indices >= 0)]
    overlaps = VariantOverlaps.from_intervals(
        variants.intervals, linker.candidates.elements.intervals
    )
    is_in_element = np.isin(np.arange(len(variants)), overlaps.variant_indices)
    masses = np.bincount(variants.set_indices, variants.posteriors)
    sets = []
    for index in sorted(set(variants.set_indices.tolist()), key=lambda index: -masses[index]):
        rows = np.flatnonzero(variants.set_indices == index)
        trait = variants.trait_names[variants.trait_indices[rows[0]]].as_py()
        name = " ".join(filter(None, [trait, variants.set_names[index].as_py()]))
        positions = variants.intervals.midpoint[rows]
        sets.append(
            SetPosteriors(
                name,
                variants.names[rows],
                positions,
                variants.posteriors[rows],
                is_in_element[rows],
            )
        )
    return replace(locus, posteriors=sets)


def _build_set_locus(
    linker: Linker, sample: Sample, variants: FineMapping, selection: LinkSelection
) -> LocusView:
    """Build a view of one set, with the selected links of the elements that hold its variants."""
    elements = linker.candidates.elements.intervals
    overlaps = VariantOverlaps.from_intervals(variants.intervals, elements)
    has_variant = np.isin(np.arange(len(elements)), overlaps.element_indices)
    scored = ScoredCandidates.concatenate(list(linker.iter_scored(elements=has_variant)))
    summary = ScoringSummary()
    scored = summary.add(scored[~np.isnan(scored.score)])
    selected = scored[selection.is_selected(scored)]
    if selection.top:
        selected = select_top(selected, selection.top, per_gene=False)
    if selection.uses_model_threshold:
        # As in the table, an element's top-scored gene is shown regardless of the threshold.
        best = select_top(scored, 1, per_gene=False)
        selected = ScoredCandidates.concatenate([selected, best[~selection.is_selected(best)]])
    links = linker.build_links(selected)
    start, end = compute_view_bounds(
        np.concatenate([variants.intervals.midpoint, links.promoters.start])
    )
    chrom = variants.intervals.chrom[0]
    threshold = summary.threshold if selection.threshold is None else selection.threshold
    locus = build_link_locus(linker, sample, (chrom, start, end), links, threshold)
    return _add_posteriors(locus, variants, linker)


def build_locus(
    linker: Linker,
    sample: Sample,
    selection: LinkSelection,
    gene: int | None,
    variants: Variants | None,
    credible_set: str | None,
) -> LocusView:
    """Build the view of gene index `gene` with any posteriors in it, or else that of a set."""
    if gene is None:
        assert variants is not None
        members = _select_credible_set(parse_fine_mapping(variants), credible_set)
        return _build_set_locus(linker, sample, members, selection)
    locus = build_gene_locus(linker, sample, gene, selection, variants)
    if variants is not None and (fine_mapping := parse_fine_mapping(variants)).has_posteriors:
        return _add_posteriors(replace(locus, variants=()), fine_mapping, linker)
    return locus
