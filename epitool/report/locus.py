"""A genome browser view of a locus: link arcs, signal tracks, variants and genes."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from epitool.genome import BoolArray, FloatArray, IntArray, StringArray
from epitool.genome.genes import Genes
from epitool.genome.intervals import Intervals
from epitool.report.style import COLORS, FIGURE_WIDTH, GRAY, create_figure
from epitool.sample.tracks import Track

_LINK_COLOR, _HIGHLIGHT_COLOR, _VARIANT_COLOR = COLORS[:3]
# These sizes are in inches.
_PLOT_WIDTH = FIGURE_WIDTH - 1.3
_ARC_PANEL_HEIGHT = 1.6
_POSTERIOR_PANEL_HEIGHT = 1.1
_TRACK_HEIGHT = 0.42
_SAMPLE_PANEL_HEIGHT = 0.8
_MAX_STACK_HEIGHT = 60
_LANE_HEIGHT = 0.17
_LABEL_SIZE = 7  # points
_LABEL_STYLE: dict[str, Any] = {"size": _LABEL_SIZE, "va": "center"}
_TRACK_BIN_COUNT = 700
_MAX_LANE_COUNT = 12
_SET_COLORS = (_VARIANT_COLOR, *COLORS[3:6])  # further sets are gray
_BAR_DEPTH = 1.0  # of the strongest element, as a fraction of the highest arc
_BAR_TICKS = (0.1, 1)  # fractions of the strongest element's accessibility
_BAR_COLOR = "0.25"
_NAME_WIDTH = 20  # characters
_MIN_VIEW_WIDTH = 40_000  # bases


@dataclass(frozen=True)
class Arcs:
    """Links on one chromosome. The height of an arc is its score."""

    elements: Intervals
    start_sites: IntArray
    score: FloatArray
    title: str = "Score"
    threshold: float | None = None
    label: IntArray | None = None


@dataclass(frozen=True)
class SetPosteriors:
    """A credible set. The arrays have a row per variant."""

    name: str
    variant_names: StringArray
    positions: IntArray
    posteriors: FloatArray
    is_in_element: BoolArray


@dataclass(frozen=True)
class _Locus:
    chrom: str
    start: int
    end: int
    _: KW_ONLY
    assembly: str | None = None
    genes: Genes | None = None
    highlighted_gene: str | None = None  # a symbol
    variants: Sequence[tuple[str, int]] = ()  # names and positions


@dataclass(frozen=True)
class LocusView(_Locus):
    arcs: Arcs
    tracks: Mapping[str, Track] = field(default_factory=dict)
    posteriors: Sequence[SetPosteriors] = ()


@dataclass(frozen=True)
class SamplePanel:
    name: str
    arcs: Arcs
    accessibility: FloatArray  # at the elements of the view, on one scale for all panels
    is_measured: bool = True


@dataclass(frozen=True)
class StackedLocusView(_Locus):
    elements: Intervals
    panels: Sequence[SamplePanel]


@dataclass(frozen=True)
class _Annotation:
    """A gene or a variant, drawn as a labelled interval."""

    name: str
    start: int
    end: int
    color: str
    strand: int = 0


def compute_view_bounds(positions: IntArray) -> tuple[int, int]:
    """Compute a (start, end) that contains `positions`, with a margin."""
    start = int(positions.min())
    end = int(positions.max())
    margin = max((end - start) // 10, (_MIN_VIEW_WIDTH - end + start) // 2)
    return max(start - margin, 0), end + margin


def is_in_view(intervals: Intervals, chrom: str, start: int, end: int) -> BoolArray:
    """Mask the intervals whose midpoint is in the region."""
    midpoint = intervals.midpoint
    return intervals.is_on_chromosomes([chrom]) & (midpoint >= start) & (midpoint < end)


def _highlight_positives(axis: Axes, paths: list[FloatArray]) -> None:
    axis.add_collection(LineCollection(paths, colors=_HIGHLIGHT_COLOR, lw=1.5))
    handles = [
        Line2D([], [], color=_HIGHLIGHT_COLOR, lw=1.5, label="positive pair"),
        Line2D([], [], color=_LINK_COLOR, lw=0.8, label="negative pair"),
    ]
    axis.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)


def _draw_arcs(axis: Axes, arcs: Arcs, max_score: float, baseline: float = 0) -> None:
    order = np.argsort(arcs.score)
    element = arcs.elements.midpoint[order]
    start_site = arcs.start_sites[order]
    score = arcs.score[order]
    angle = np.linspace(0, np.pi, 60)
    x = (element + start_site)[:, None] / 2 + (element - start_site)[:, None] / 2 * np.cos(angle)
    y = baseline + score[:, None] * np.sin(angle)
    if paths := list(np.stack([x, y], axis=2)):
        weight = np.clip(score / max_score, 0, 1)
        alpha = 0.35 + 0.6 * weight
        axis.add_collection(LineCollection(paths, colors=_LINK_COLOR, lw=0.5 + weight, alpha=alpha))
        if arcs.label is not None:
            positive_paths = [paths[index] for index in np.flatnonzero(arcs.label[order])]
            _highlight_positives(axis, positive_paths)


def _draw_arc_panel(axis: Axes, arcs: Arcs) -> None:
    max_score = max(float(arcs.score.max(initial=0)), arcs.threshold or 0) or 1
    _draw_arcs(axis, arcs, max_score)
    if not len(arcs.score):
        axis.text(0.5, 0.5, "No link", color=GRAY, ha="center", transform=axis.transAxes)
    if arcs.threshold:
        axis.axhline(arcs.threshold, color=GRAY, linestyle=":", linewidth=0.8, zorder=0)
        transform = axis.get_yaxis_transform()
        axis.text(
            1.005, arcs.threshold, "threshold", transform=transform, color=GRAY, **_LABEL_STYLE
        )
    axis.set(ylim=(0, 1.05 * max_score), ylabel=arcs.title)


def _draw_posteriors(axis: Axes, sets: Sequence[SetPosteriors]) -> None:
    """Draw a stem per variant, filled if it is in an element, and name each set's top variant."""
    handles = []
    for item, color in zip(sets, itertools.chain(_SET_COLORS, itertools.repeat(GRAY))):
        fills = [color if is_inside else "white" for is_inside in item.is_in_element]
        axis.vlines(item.positions, 0, item.posteriors, color=color, linewidth=0.6)
        axis.scatter(
            item.positions, item.posteriors, 14, fills, edgecolors=color, clip_on=False, zorder=3
        )
        if color != GRAY:
            lead = item.posteriors.argmax()
            point = (item.positions[lead], item.posteriors[lead])
            style: dict[str, Any] = _LABEL_STYLE | {"color": color, "textcoords": "offset points"}
            axis.annotate(item.variant_names[lead], point, (5, 0), **style)
            handles.append(Line2D([], [], color=color, label=item.name))
    if len(sets) > len(handles):
        handles.append(Line2D([], [], color=GRAY, label=f"{len(sets) - len(handles)} more"))
    handles.append(
        Line2D([], [], color="0.25", marker="o", markersize=4, linestyle="", label="in an element")
    )
    axis.legend(
        handles=handles,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=2,
        borderaxespad=0,
        fontsize=_LABEL_SIZE,
    )
    axis.set(ylim=(0, 1.15 * max(item.posteriors.max() for item in sets) or 1), ylabel="Posterior")


def _draw_track(axis: Axes, name: str, track: Track, locus: LocusView) -> None:
    edges = np.unique(np.linspace(locus.start, locus.end, _TRACK_BIN_COUNT + 1).astype(np.int64))
    bins = Intervals.from_columns([locus.chrom] * (len(edges) - 1), edges[:-1], edges[1:])
    signal = np.nan_to_num(track.sum_signal(bins))
    if track.peaks is None:
        signal = signal / np.diff(edges)
    axis.stairs(signal, edges, fill=True, facecolor="0.45", edgecolor="0.45", linewidth=0.3)
    maximum = float(signal.max())
    axis.set_ylim(0, 1.1 * maximum or 1)
    axis.set_yticks([maximum], [f"{maximum:,.0f}" if maximum >= 10 else f"{maximum:.2g}"])
    axis.tick_params(axis="y", labelsize=_LABEL_SIZE, length=2)
    axis.set_ylabel(name, rotation=0, ha="right", va="center")
    if not track.is_measured(bins[:1]).any():
        axis.text(0.5, 0.3, "Not measured here", color=GRAY, ha="center", transform=axis.transAxes)


def _compute_label_span(annotation: _Annotation, locus: _Locus) -> tuple[float, float]:
    """Position a label, in bases: right of the annotation, else left, else outside the view."""
    bases_per_point = (locus.end - locus.start) / (_PLOT_WIDTH * 72)
    gap = 4 * bases_per_point
    width = 0.72 * _LABEL_SIZE * len(annotation.name) * bases_per_point
    if annotation.end + gap + width <= locus.end:
        return annotation.end + gap, annotation.end + gap + width
    if annotation.start - gap - width >= locus.start:
        return annotation.start - gap - width, annotation.start - gap
    return locus.end + gap, locus.end + gap + width


def _pack_lanes(annotations: Sequence[_Annotation], locus: _Locus) -> list[list[_Annotation]]:
    """Put each annotation in the first lane where it and its label overlap no other."""
    gap = (locus.end - locus.start) / 80
    lanes: list[dict[tuple[float, float], _Annotation]] = []  # by occupied span
    for annotation in annotations:
        edges = (annotation.start, annotation.end, *_compute_label_span(annotation, locus))
        start = min(edges) - gap
        end = max(edges)
        for lane in lanes:
            if all(end < other_start or other_end < start for other_start, other_end in lane):
                lane[start, end] = annotation
                break
        else:
            lanes.append({(start, end): annotation})
    return [list(lane.values()) for lane in lanes]


def _draw_lanes(
    axis: Axes, title: str, lanes: Sequence[Sequence[_Annotation]], locus: _Locus
) -> None:
    label_style: dict[str, Any] = _LABEL_STYLE | {
        "style": "italic" if title == "Genes" else "normal"
    }
    for y, lane in enumerate(lanes[:_MAX_LANE_COUNT]):
        for annotation in lane:
            color = annotation.color
            axis.hlines(y, annotation.start, annotation.end, color=color, linewidth=1.5)
            marker_x = annotation.end if annotation.strand > 0 else annotation.start
            marker = {1: ">", -1: "<", 0: "|"}[annotation.strand]
            axis.plot(marker_x, y, marker, markersize=4, color=color, clip_on=False)
            left, right = _compute_label_span(annotation, locus)
            x, alignment = (right, "right") if right < annotation.start else (left, "left")
            axis.text(x, y, annotation.name, ha=alignment, color=color, **label_style)
    if hidden_count := sum(map(len, lanes[_MAX_LANE_COUNT:])):
        title += f"\n({hidden_count} more\nnot shown)"
    axis.set(ylim=(min(len(lanes), _MAX_LANE_COUNT) - 0.3, -0.7), yticks=[])
    axis.set_ylabel(title, rotation=0, ha="right", va="center")
    axis.spines["left"].set_visible(False)


def _build_gene_annotations(locus: _Locus) -> list[_Annotation]:
    """Clip the genes to the view, with the highlighted gene first."""
    if (genes := locus.genes) is None:
        return []
    body = genes.body
    is_visible = (body.start < locus.end) & (body.end > locus.start)
    is_visible &= body.is_on_chromosomes([locus.chrom])
    order = np.lexsort((body.start, genes.symbol != locus.highlighted_gene))
    return [
        _Annotation(
            genes.symbol[row],
            max(body.start[row], locus.start),
            min(body.end[row], locus.end),
            _HIGHLIGHT_COLOR if genes.symbol[row] == locus.highlighted_gene else "0.25",
            int(genes.strand[row]),
        )
        for row in order[is_visible[order]]
    ]


def _create_locus_figure(locus: _Locus, data_heights: Sequence[float]) -> tuple[Figure, list[Axes]]:
    """Draw the annotations and the coordinates, and return an empty axis per data panel."""
    variants = [
        _Annotation(name, position, position + 1, _VARIANT_COLOR)
        for name, position in locus.variants
    ]
    annotations = {"Variants": variants, "Genes": _build_gene_annotations(locus)}
    panels = {title: _pack_lanes(items, locus) for title, items in annotations.items() if items}
    heights = [
        *data_heights,
        *(_LANE_HEIGHT * (min(len(lanes), _MAX_LANE_COUNT) + 0.4) for lanes in panels.values()),
    ]
    figure, axes = create_figure(
        sum(heights) + 0.7, len(heights), sharex=True, height_ratios=heights
    )
    for axis, (title, lanes) in zip(axes[len(data_heights) :], panels.items()):
        _draw_lanes(axis, title, lanes, locus)

    for axis in axes[:-1]:
        axis.tick_params(axis="x", bottom=False)
        axis.spines["bottom"].set_color("0.75")
    bottom_axis = axes[-1]
    bottom_axis.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    bottom_axis.xaxis.set_major_formatter(lambda x, _: f"{x / 1000:,.10g}")
    label = f"{locus.chrom} (kb, {locus.assembly})" if locus.assembly else f"{locus.chrom} (kb)"
    bottom_axis.set(xlim=(locus.start, locus.end), xlabel=label)
    figure.align_ylabels(axes)
    if gene := locus.highlighted_gene:
        axes[0].set_title(gene, loc="left", style="italic", color=_HIGHLIGHT_COLOR)
    return figure, axes[: len(data_heights)]


def plot_locus(locus: LocusView) -> Figure:
    """Plot a locus. Call this, and save the figure, inside `use_figure_style()`."""
    heights = [_ARC_PANEL_HEIGHT, *(_TRACK_HEIGHT for _ in locus.tracks)]
    if locus.posteriors:
        heights.insert(0, _POSTERIOR_PANEL_HEIGHT)
    figure, axes = _create_locus_figure(locus, heights)
    if locus.posteriors:
        _draw_posteriors(axes[0], locus.posteriors)
    arc_axis, *track_axes = axes[bool(locus.posteriors) :]
    arcs = locus.arcs
    _draw_arc_panel(arc_axis, arcs)
    linked_positions = np.unique(arcs.elements.midpoint[arcs.score >= (arcs.threshold or np.inf)])
    for axis, (name, track) in zip(track_axes, locus.tracks.items()):
        _draw_track(axis, name, track, locus)
        for position in linked_positions:
            axis.axvline(position, color=_LINK_COLOR, alpha=0.2, linewidth=2, zorder=0)
    return figure


def _draw_accessibility(
    axis: Axes, positions: IntArray, fractions: FloatArray, baseline: float, max_depth: float
) -> None:
    """Draw `fractions` of the maximum as bars below `baseline`, on a square-root scale."""
    is_open = fractions > 0
    bottoms = baseline - max_depth * np.sqrt(fractions[is_open])
    axis.vlines(positions[is_open], bottoms, baseline, color=_BAR_COLOR, linewidth=1.8)
    axis.axhline(baseline, color="0.75", linewidth=0.6, zorder=0)
    style: dict[str, Any] = _LABEL_STYLE | {"size": _LABEL_SIZE - 1, "color": GRAY}
    for tick in _BAR_TICKS:
        y = baseline - max_depth * np.sqrt(tick)
        axis.axhline(y, color="0.8", linewidth=0.5, linestyle=":", zorder=0)
        axis.text(1.005, y, f"{tick:.0%}", transform=axis.get_yaxis_transform(), **style)


def plot_stacked_locus(
    locus: StackedLocusView, panel_height: float = _SAMPLE_PANEL_HEIGHT
) -> Figure:
    """Plot each sample's arcs above its accessibility, on common scales, as `plot_locus` does."""
    panels = locus.panels
    # The panels share one axis, since the layout takes quadratic time in the number of axes.
    height = min(panel_height * len(panels), _MAX_STACK_HEIGHT)
    figure, [axis] = _create_locus_figure(locus, [height])
    max_score = max(float(panel.arcs.score.max(initial=0)) for panel in panels) or 1
    max_accessibility = max(panel.accessibility.max(initial=0) for panel in panels) or 1
    spacing = (1.15 + _BAR_DEPTH) * max_score
    baselines = -spacing * np.arange(len(panels))
    for baseline, panel in zip(baselines, panels):
        _draw_arcs(axis, panel.arcs, max_score, baseline)
        fractions = panel.accessibility / max_accessibility
        max_depth = _BAR_DEPTH * max_score
        _draw_accessibility(axis, locus.elements.midpoint, fractions, baseline, max_depth)
        count = len(panel.arcs.score)
        note = f"{count or 'no'} link{'s' * (count != 1)}" if panel.is_measured else "not measured"
        transform = axis.get_yaxis_transform()
        axis.text(
            1.005, baseline + 0.4 * max_score, note, transform=transform, color=GRAY, **_LABEL_STYLE
        )
    axis.set_yticks(baselines, [textwrap.fill(panel.name, _NAME_WIDTH) for panel in panels])
    axis.set_ylim(baselines[-1] - 1.1 * _BAR_DEPTH * max_score, 1.05 * max_score)
    axis.tick_params(axis="y", length=0)
    axis.spines["left"].set_visible(False)
    bar_label = "Accessibility, % of maximum (square-root scale)"
    handles = [
        Line2D([], [], color=_LINK_COLOR, label=f"{panels[0].arcs.title}, up to {max_score:.2g}"),
        Line2D([], [], color=_BAR_COLOR, marker="|", mew=1.8, linestyle="", label=bar_label),
    ]
    axis.legend(
        handles=handles,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        borderaxespad=0,
        fontsize=_LABEL_SIZE,
    )
    return figure
