"""The locus plot of one gene's predicted links."""

import dataclasses

import numpy as np

from epitool.formats.files import FilePath
from epitool.formats.links import ScoredLinks
from epitool.formats.variants import Variants
from epitool.linking.scoring import Linker, LinkSelection, ScoringSummary, select_links
from epitool.linking.variants import VariantOverlaps
from epitool.report.locus import Arcs, LocusView, compute_view_bounds, is_in_view, plot_locus
from epitool.report.style import save_figure, use_figure_style
from epitool.sample.sample import ACCESSIBILITY, Sample, get_track_role


def build_link_locus(
    linker: Linker,
    sample: Sample,
    region: tuple[str, int, int],
    links: ScoredLinks,
    threshold: float | None,
) -> LocusView:
    """Build a view of `links` in `region` (chromosome, start, end), with tracks and genes."""
    title = f"Score ({linker.scorer.predictor.card.config.model})"
    track_names = sorted(sample.tracks, key=lambda name: get_track_role(name) != ACCESSIBILITY)
    return LocusView(
        *region,
        Arcs(links.enhancers, links.promoters.start, links.score, title, threshold),
        tracks={name: sample.tracks[name] for name in track_names},
        assembly=sample.reference.assembly,
        genes=linker.candidates.genes,
    )


def build_gene_locus(
    linker: Linker, sample: Sample, gene: int, selection: LinkSelection, variants: Variants | None
) -> LocusView:
    """Build a view of the selected links of gene index `gene`, and of variants in any element."""
    candidates = linker.candidates
    summary = ScoringSummary()
    blocks = linker.iter_scored(np.arange(len(candidates.genes)) == gene, selection=selection)
    selected = select_links(map(summary.add, blocks), selection, per_gene=True)
    links = linker.build_links(selected[~np.isnan(selected.score)])
    start_site = candidates.start_sites[[gene]]
    chrom = start_site.chrom[0]
    start, end = compute_view_bounds(np.concatenate([start_site.start, links.enhancers.midpoint]))

    variant_positions = []
    if variants is not None:
        intervals = variants.intervals
        overlaps = VariantOverlaps.from_intervals(intervals, candidates.elements.intervals)
        rows = np.unique(overlaps.variant_indices)
        rows = rows[is_in_view(intervals, chrom, start, end)[rows]]
        variant_positions = list(zip(variants.name[rows], intervals.midpoint[rows].tolist()))

    threshold = summary.threshold if selection.threshold is None else selection.threshold
    locus = build_link_locus(linker, sample, (chrom, start, end), links, threshold)
    symbol = candidates.genes.symbol[gene]
    return dataclasses.replace(locus, highlighted_gene=symbol, variants=variant_positions)


def save_locus(locus: LocusView, path: FilePath, replace: bool) -> None:
    with use_figure_style():
        save_figure(plot_locus(locus), path, replace)
