"""Figures of many samples: a stacked locus, their similarity, and a heatmap of specific links."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.linking.comparison import Accessibility, get_thresholds
from epitool.linking.sample_scores import SampleScorer, ScoreBlock
from epitool.linking.scoring import LinkSelection
from epitool.report.figures import Heatmap, plot_heatmap
from epitool.report.locus import (
    Arcs,
    SamplePanel,
    StackedLocusView,
    compute_view_bounds,
    is_in_view,
)
from epitool.report.style import FIGURE_WIDTH, create_figure
from epitool.sample.sample_set import SampleSet

_MAX_ANNOTATED_SAMPLES = 12  # beyond this, a heatmap's cells are too small for numbers
# These sizes are in inches.
_ROW_HEIGHT = 0.115
_CHARACTER_WIDTH = 0.06


@dataclass(frozen=True)
class LinkScores:
    """The pairs that are a link in any sample, in the precision that a figure needs."""

    element_indices: IndexArray
    gene_indices: IndexArray
    scores: FloatArray  # float16, (pairs, samples)
    is_linked: BoolArray  # (pairs, samples)

    @classmethod
    def from_block(cls, block: ScoreBlock, selection: LinkSelection) -> Self:
        return cls(
            block.element_indices,
            block.gene_indices,
            block.scores.astype(np.float16),
            block.scores >= get_thresholds(block, selection),
        )

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(block, name) for block in blocks]) for name in names))


def get_sample_noun(sample_set: SampleSet) -> str:
    has_cells = any(member.cell_count is not None for member in sample_set.members)
    return "cluster" if has_cells else "sample"


def format_label(sample_set: SampleSet, name: str) -> str:
    """Label a sample or group. A numeric `name` gets a noun, as in "Cluster 1"."""
    if not name.isdecimal():
        return name
    noun = (
        get_sample_noun(sample_set) if name in (*sample_set.names, *sample_set.skipped) else "group"
    )
    return f"{noun.capitalize()} {name}"


def build_stacked_locus(
    scorer: SampleScorer,
    accessibility: Accessibility,
    links: LinkScores,
    gene: int,
    panel_samples: Mapping[str, Sequence[int]],
) -> StackedLocusView:
    """Build a view of gene index `gene`. A panel shows the mean of its samples.

    It has the arcs that are a link in at least half of them.
    """
    sample_set = scorer.sample_set
    candidates = sample_set.candidates
    intervals = candidates.elements.intervals
    rows = np.flatnonzero(links.gene_indices == gene)
    linked_elements = intervals[links.element_indices[rows]]
    start_site = candidates.start_sites[[gene]]
    chrom = start_site.chrom[0]
    start, end = compute_view_bounds(np.concatenate([start_site.start, linked_elements.midpoint]))
    element_rows = accessibility.element_rows
    visible = np.flatnonzero(is_in_view(intervals, chrom, start, end) & (element_rows >= 0))
    levels = 2 ** accessibility.signal.values[element_rows[visible]] * sample_set.is_called[visible]
    is_measured = ~np.isnan(sample_set.signal[intervals.is_on_chromosomes([chrom]).argmax()])
    title = f"Link score ({scorer.predictor.card.config.model})"
    panels = []
    for name, samples in panel_samples.items():
        is_linked = links.is_linked[rows][:, samples].mean(axis=1) >= 0.5
        score = links.scores[rows[is_linked]][:, samples].mean(axis=1, dtype=float)
        arcs = Arcs(linked_elements[is_linked], start_site.start.repeat(len(score)), score, title)
        level = levels[:, samples].mean(axis=1)
        label = format_label(sample_set, name)
        panels.append(SamplePanel(label, arcs, level, bool(is_measured[samples].any())))
    return StackedLocusView(
        chrom,
        start,
        end,
        intervals[visible],
        panels,
        assembly=sample_set.reference.assembly,
        genes=candidates.genes,
        highlighted_gene=candidates.genes.symbol[gene],
    )


def _label_columns(axis: Axes, names: Sequence[str]) -> None:
    style: dict[str, Any] = {"size": min(8, 380 / len(names)), "rotation": 90}
    if len(names) * max(map(len, names)) <= 50:
        style["rotation"] = 0
    axis.set_xticks(range(len(names)), [textwrap.fill(name, 30) for name in names], **style)
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)


def plot_similarity(values: FloatArray, names: Sequence[str]) -> Figure:
    """Plot the correlations of the columns of `values`, in the order of a clustering."""
    from scipy.cluster.hierarchy import leaves_list, linkage

    with np.errstate(invalid="ignore", divide="ignore"):  # a constant sample has no correlation
        correlations = np.atleast_2d(np.corrcoef(values.T))
    distances = np.maximum(1 - np.nan_to_num(correlations), 0)[np.triu_indices(len(names), 1)]
    order = leaves_list(linkage(distances, "average", optimal_ordering=True))
    correlations = correlations[np.ix_(order, order)]
    names = [names[index] for index in order]
    title = "Pearson correlation"
    if len(names) <= _MAX_ANNOTATED_SAMPLES:
        figure = plot_heatmap(Heatmap(correlations, names, names, "", "", title), ".2f", 1)
        figure.set_figheight(figure.get_figheight() + _CHARACTER_WIDTH * max(map(len, names)))
        return figure
    figure, [axis] = create_figure(0.85 * FIGURE_WIDTH)
    image = axis.imshow(correlations, cmap="Blues", vmax=1, interpolation="none")
    _label_columns(axis, names)
    axis.set_yticks(range(len(names)), names, size=min(8, 380 / len(names)))
    figure.colorbar(image, label=title, shrink=0.5)
    return figure


def plot_link_heatmap(
    log2_accessibility: FloatArray,
    labels: Sequence[str],
    groups: Sequence[str],
    sample_names: Sequence[str],
) -> Figure:
    """Plot (links, samples) accessibility as a percentage of each row's maximum.

    `groups` has each link's group, and is sorted by it.
    """
    percentages = 100 * 2 ** (log2_accessibility - log2_accessibility.max(axis=1, keepdims=True))
    name_width = _CHARACTER_WIDTH * min(max(map(len, [*sample_names, *groups])), 30)
    figure, [axis] = create_figure(1 + name_width + _ROW_HEIGHT * len(labels))
    figure.set_figwidth(min(FIGURE_WIDTH, 3.2 + name_width + 0.65 * len(sample_names)))
    # Without interpolation an SVG file holds one pixel per cell.
    image = axis.imshow(percentages, cmap="Blues", vmin=0, aspect="auto", interpolation="none")
    _label_columns(axis, sample_names)
    axis.xaxis.tick_top()
    axis.set_yticks(range(len(labels)), labels, size=6.5)
    axis.tick_params(length=0)
    transform = axis.get_yaxis_transform()
    for group in dict.fromkeys(groups):
        first_row = groups.index(group)
        center = first_row + (groups.count(group) - 1) / 2
        axis.axhline(first_row - 0.5, color="white", linewidth=1.5)
        axis.text(1.02, center, textwrap.fill(group, 30), va="center", transform=transform)
    title = "Accessibility, % of row maximum"
    figure.colorbar(image, label=title, shrink=min(1, 15 / len(labels)), anchor=(0, 1))
    return figure
