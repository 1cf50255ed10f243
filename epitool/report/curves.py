"""Plots that compare runs and baselines on the same pairs: curves, and metrics by chromosome."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from epitool.audit.run_audit import Audit
from epitool.evaluation.metrics import compute_auprc, compute_auroc, compute_curves
from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.report.style import COLORS, GRAY, create_figure

type _LineStyle = dict[str, Any]

# Baselines are black, with a distinct marker and dash pattern that survive grayscale printing.
_BASELINE_STYLES = {
    "product": ("o", "--"),
    "smoothed": ("P", (0, (2, 1))),
    "nearest": ("s", ":"),
    "distance": ("^", "-."),
    "geometry": ("v", (0, (6, 1, 1, 1, 1, 1))),
    "density": ("p", (0, (1, 2))),
    "learned": ("D", "-"),
}
_DEFAULT_BASELINE_STYLE = ("X", (0, (8, 3)))
_RUN_DASHES = ("-", (0, (4, 1)), (0, (1, 1)))
_CHANCE_STYLE: _LineStyle = {"color": "#c8c8c8", "linewidth": 2.5, "zorder": 0}
_MARKERS_PER_CURVE = 4
_MAX_PANEL_HEIGHT = 3  # inches
_LEGEND_WIDTH = 31  # characters
_MAX_BASELINE_COUNT = 4


@dataclass(frozen=True)
class CurveComparison:
    """Several methods' scores for one set of pairs. Every array has shape (pairs,)."""

    title: str
    label: IntArray
    runs: Mapping[str, FloatArray]
    baselines: Mapping[str, FloatArray]  # by descending AUPRC
    chromosome: IntArray | None
    weight: FloatArray | None = None

    def compute_areas(
        self, score: FloatArray, mask: BoolArray | slice = slice(None)
    ) -> tuple[float | None, float | None]:
        """Compute AUPRC and AUROC on the masked pairs."""
        weight = None if self.weight is None else self.weight[mask]
        arguments = self.label[mask], score[mask], weight
        return compute_auprc(*arguments), compute_auroc(*arguments)


def _get_shared_mask(group: Sequence[Audit]) -> BoolArray:
    return np.logical_and.reduce([audit.scores.held_out_mask for audit in group])


def _has_both_classes(group: Sequence[Audit]) -> bool:
    label = group[0].scores.pairs.labels[_get_shared_mask(group)]
    return 0 < int(label.sum()) < len(label)


def _can_join_group(group: Sequence[Audit], audit: Audit) -> bool:
    first = group[0].scores
    new = audit.scores
    if first.weight is None or new.weight is None:
        has_equal_weights = first.weight is new.weight
    else:
        has_equal_weights = np.array_equal(first.weight, new.weight, equal_nan=True)
    return (
        new.cell == first.cell
        and new.record.split in (None, first.record.split)
        and has_equal_weights
        and _has_both_classes([*group, audit])
    )


def _group_runs(audits: Sequence[Audit]) -> list[list[Audit]]:
    """Group runs by cell line, split and weights. A run without a split matches any split."""
    groups: list[list[Audit]] = []
    for audit in sorted(audits, key=lambda audit: audit.scores.record.split is None):
        if group := next((group for group in groups if _can_join_group(group, audit)), None):
            group.append(audit)
        elif _has_both_classes([audit]):
            groups.append([audit])
    return groups


def _select_best_baselines(group: Sequence[Audit], mask: BoolArray) -> dict[str, FloatArray]:
    """Select baselines by descending AUPRC, using the best of the runs' versions of each."""
    label = group[0].scores.pairs.labels[mask]
    models = {audit.scores.record.model for audit in group}
    candidates = [
        (name, score[mask[audit.scores.held_out_mask]])
        for audit in group
        for name, score in audit.baselines.items()
        if name not in models
    ]
    selected: dict[str, FloatArray] = {}
    for name, score in sorted(candidates, key=lambda item: -(compute_auprc(label, item[1]) or 0)):
        if len(selected) < _MAX_BASELINE_COUNT:
            selected.setdefault(name, score)
    return selected


def _build_comparison(group: Sequence[Audit]) -> CurveComparison:
    first = group[0].scores
    mask = _get_shared_mask(group)
    pairs = first.pairs[mask]
    split = f"split {first.record.split}" if first.record.split else "no split"
    suffix = "" if first.weight is None else ", weighted"
    return CurveComparison(
        title=f"{first.cell}, {split}: {len(pairs):,} pairs{suffix}",
        label=pairs.labels,
        runs={audit.scores.run: audit.scores.score[mask] for audit in group},
        baselines=_select_best_baselines(group, mask),
        chromosome=pairs.enhancer.pair_intervals.contig if pairs.has_coordinates else None,
        weight=first.get_weights(mask),
    )


def build_comparisons(audits: Sequence[Audit]) -> list[CurveComparison]:
    return [_build_comparison(group) for group in _group_runs(audits)]


def _get_run_style(index: int) -> _LineStyle:
    colors = COLORS[:-1]  # black is reserved for baselines
    dashes = _RUN_DASHES[index // len(colors) % len(_RUN_DASHES)]
    color = colors[index % len(colors)]
    return {"color": color, "linestyle": dashes, "linewidth": 1.4, "zorder": 3}


def _get_baseline_style(name: str) -> _LineStyle:
    marker, dashes = _BASELINE_STYLES.get(name, _DEFAULT_BASELINE_STYLE)
    return {
        "color": "#333333",
        "linewidth": 0.8,
        "linestyle": dashes,
        "marker": marker,
        "markersize": 4,
        "markerfacecolor": "white",
    }


def _draw_curve(axis: Axes, x: FloatArray, y: FloatArray, style: _LineStyle, phase: float) -> None:
    """Draw a curve. Markers are evenly spaced in x, and offset by `phase` steps to stay visible."""
    axis.plot(x, y, **style)[0].set_marker("")
    if "marker" in style:
        marker_x = (np.arange(_MARKERS_PER_CURVE) + phase) / _MARKERS_PER_CURVE
        axis.plot(marker_x, np.interp(marker_x, x, y), **style)[0].set_linestyle("")


def _draw_row_title(axis: Axes, title: str) -> None:
    """Draw a title that extends over the row's other panels without affecting their layout."""
    text = textwrap.fill(title, 58)
    axis.set_title("\n" * text.count("\n") + " ")
    axis.annotate(
        text, (0, 1), (0, 5), "axes fraction", "offset points", weight="bold", in_layout=False
    )


def _draw_comparison(
    comparison: CurveComparison, pr_axis: Axes, roc_axis: Axes, legend_axis: Axes
) -> None:
    runs = comparison.runs.items()
    baselines = comparison.baselines.items()
    methods = [(name, score, _get_run_style(index)) for index, (name, score) in enumerate(runs)]
    methods += [(name, score, _get_baseline_style(name)) for name, score in baselines]
    handles = []
    labels = []
    for index, (name, score, style) in enumerate(methods):
        fpr, recall, precision = compute_curves(comparison.label, score, comparison.weight)
        phase = (max(index - len(runs), 0) + 1) / (len(baselines) + 1)
        # The area under a step function equals the average precision.
        step_edges = np.repeat(np.r_[0, recall], 2)[1:-1]
        _draw_curve(pr_axis, step_edges, np.repeat(precision, 2), style, phase)
        _draw_curve(roc_axis, np.r_[0, fpr], np.r_[0, recall], style, phase)
        auprc, auroc = comparison.compute_areas(score)
        handles.append(Line2D([], [], **style))
        labels.append(textwrap.fill(f"{name} ({auprc:.3f},\xa0{auroc:.2f})", _LEGEND_WIDTH))
    chance = float(np.average(comparison.label, weights=comparison.weight))
    pr_axis.axhline(chance, **_CHANCE_STYLE)
    roc_axis.plot([0, 1], [0, 1], **_CHANCE_STYLE)
    pr_axis.set(xlabel="Recall", ylabel="Precision")
    roc_axis.set(xlabel="False positive rate", ylabel="Recall")
    for axis in (pr_axis, roc_axis):
        axis.set(xlim=(-0.01, 1.01), ylim=(0, 1.02))
        if _compute_row_height(comparison) > _MAX_PANEL_HEIGHT:  # a long legend would stretch it
            axis.set(box_aspect=1, anchor="N")
    _draw_row_title(pr_axis, comparison.title)
    legend_axis.set_axis_off()
    legend = legend_axis.legend(
        [*handles, Line2D([], [], **_CHANCE_STYLE)],
        [*labels, f"chance ({chance:.3f}, 0.50)"],
        title="Method (AUPRC, AUROC)",
        alignment="left",
        loc="upper left",
        borderaxespad=0,
        borderpad=0,
        fontsize=7,
        handlelength=3,
    )
    legend.set(in_layout=False)


def _compute_row_height(comparison: CurveComparison) -> float:
    """Compute the height in inches that fits the legend."""
    names = [*comparison.runs, *comparison.baselines]
    line_count = sum(len(textwrap.wrap(f"{name} (0.000,0.00)", _LEGEND_WIDTH)) for name in names)
    return max(2.3, 0.9 + 0.15 * line_count)


def plot_curves(comparisons: Sequence[CurveComparison]) -> Figure:
    """Plot a row per comparison: precision-recall curves, ROC curves and their legend."""
    heights = [_compute_row_height(comparison) for comparison in comparisons]
    figure, axes = create_figure(
        sum(heights), len(comparisons), 3, width_ratios=(1, 1, 1.3), height_ratios=heights
    )
    for row, comparison in enumerate(comparisons):
        _draw_comparison(comparison, *axes[3 * row : 3 * row + 3])
    return figure


def _draw_chromosome_metrics(comparison: CurveComparison, axes: Sequence[Axes]) -> None:
    chromosome = np.asarray(comparison.chromosome)
    masks = [chromosome == contig for contig in np.unique(chromosome)]
    methods = [
        (name, score, _get_run_style(index)["color"])
        for index, (name, score) in enumerate(comparison.runs.items())
    ]
    if best_baseline := next(iter(comparison.baselines), None):
        methods.append((f"baseline: {best_baseline}", comparison.baselines[best_baseline], GRAY))
    for row, (_, score, color) in enumerate(methods):
        areas = [comparison.compute_areas(score, mask) for mask in masks]
        for axis, metric_values in zip(axes, zip(*areas)):
            if values := [value for value in metric_values if value is not None]:
                jitter = np.linspace(-0.22, 0.22, len(values) + 2)[1:-1]
                axis.scatter(values, row + jitter, s=12, color=color, alpha=0.7, linewidths=0)
                axis.vlines(np.median(values), row - 0.35, row + 0.35, color="black")
    for axis in axes:
        axis.set(xlim=(-0.02, 1.02), ylim=(len(methods) - 0.5, -0.5))
        axis.set_yticks(range(len(methods)), [textwrap.fill(name, 40) for name, *_ in methods])
    _draw_row_title(axes[0], comparison.title)


def plot_chromosome_metrics(comparisons: Sequence[CurveComparison]) -> Figure:
    """Plot each run and the best baseline, with a point per chromosome and a bar at the median."""
    method_counts = [len(item.runs) + bool(item.baselines) for item in comparisons]
    height = 0.4 + 0.3 * len(comparisons) + 0.26 * sum(method_counts)
    figure, axes = create_figure(
        height, len(comparisons), 2, sharex=True, sharey="row", height_ratios=method_counts
    )
    for row, comparison in enumerate(comparisons):
        _draw_chromosome_metrics(comparison, axes[2 * row : 2 * row + 2])
    axes[-2].set_xlabel("AUPRC")
    axes[-1].set_xlabel("AUROC")
    return figure
