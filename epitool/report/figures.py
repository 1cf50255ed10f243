"""Heatmaps, propensity histograms, loss curves, contribution bars and sequence logos."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.ticker import MaxNLocator, PercentFormatter

from epitool.genome import FloatArray
from epitool.genome.dna import BASES
from epitool.genome.motifs import Motif
from epitool.report.style import COLORS, FIGURE_WIDTH, create_figure

_REGION_COLORS = dict(zip(("enhancer", "promoter", "window", "pair"), COLORS))
_BASE_COLORS = ("#009E73", "#0072B2", "#E69F00", "#D55E00")
_MAX_TRACK_COUNT = 12
_MARKERS = "osD^v"

# The fraction of a run's total contribution, by (track, region).
type ContributionFractions = Mapping[tuple[str, str], float]


@dataclass(frozen=True)
class Heatmap:
    values: FloatArray  # (rows, columns), NaN if missing
    row_names: Sequence[str]
    column_names: Sequence[str]
    row_title: str
    column_title: str
    value_title: str


def plot_heatmap(heatmap: Heatmap, format_spec: str, max_value: float) -> Figure:
    """Plot a heatmap with each value as text. `max_value` gets the darkest colour."""
    row_count, column_count = heatmap.values.shape
    is_rotated = column_count > 6 or max(map(len, heatmap.column_names)) > 9
    figure, [axis] = create_figure(max(1.6, 0.8 + 0.3 * row_count) + 0.5 * is_rotated)
    label_width = 0.065 * min(max(map(len, heatmap.row_names)), 40)
    figure.set_figwidth(min(FIGURE_WIDTH, 1.5 + label_width + 0.7 * column_count))
    mesh = axis.pcolormesh(heatmap.values, cmap="Blues", vmin=0, vmax=max_value, edgecolors="white")
    size = min(8, 80 / column_count)
    for (row, column), value in np.ndenumerate(heatmap.values):
        text = "\N{EN DASH}" if np.isnan(value) else format(value, format_spec)
        color = "white" if value > 0.55 * max_value else "black"
        axis.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, size=size)
    rotation: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axis.set_xticks(
        np.arange(column_count) + 0.5, heatmap.column_names, **(rotation if is_rotated else {})
    )
    row_labels = [textwrap.fill(name, 40) for name in heatmap.row_names]
    axis.set_yticks(np.arange(row_count) + 0.5, row_labels)
    axis.set(xlabel=heatmap.column_title, ylabel=heatmap.row_title, ylim=(row_count, 0))
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)
    figure.colorbar(mesh, label=heatmap.value_title, aspect=12)
    return figure


def plot_propensities(propensities: Mapping[str, Sequence[FloatArray]]) -> Figure:
    """Plot histograms of each cell line's (enhancer propensities, promoter propensities)."""
    figure, axes = create_figure(max(2.3, 0.2 * len(propensities)), 1, 2, sharey=True)
    styles = zip(itertools.cycle(COLORS), itertools.cycle(_MARKERS))
    for anchors, (color, marker) in zip(propensities.values(), styles):
        for axis, values in zip(axes, anchors):
            fractions = np.bincount(np.rint(10 * values).astype(int), minlength=11) / len(values)
            fractions[fractions == 0] = np.nan
            axis.plot(np.linspace(0, 1, 11), fractions, color=color, marker=marker, ms=4, lw=0.8)
    for axis, anchor in zip(axes, ("enhancer", "promoter")):
        axis.set(xlabel=f"Propensity of the {anchor}", xlim=(-0.05, 1.05), yscale="log")
        axis.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
        axis.minorticks_off()
    axes[0].set_ylabel("Fraction of elements")
    labels = [textwrap.fill(name, 24) for name in propensities]
    figure.legend(axes[0].lines, labels, loc="outside right upper")
    return figure


def _create_panels(titles: Sequence[str], row_height: float) -> tuple[Figure, list[Axes]]:
    """Create a titled panel per title, in two columns."""
    column_count = min(len(titles), 2)
    row_count = math.ceil(len(titles) / column_count)
    figure, axes = create_figure(0.3 + row_height * row_count, row_count, column_count)
    for axis, title in zip(axes, titles):
        axis.set_title(textwrap.fill(title, 80 // column_count - 6), loc="left", weight="bold")
    for axis in axes[len(titles) :]:
        axis.set_visible(False)
    return figure, axes


@dataclass(frozen=True)
class LossHistory:
    """The mean loss in each epoch of one fit, starting with the pre-training epochs."""

    fold: int
    losses: Sequence[float]
    pretraining_epochs: int
    warm_up_epochs: int


def _shade_phases(axis: Axes, history: LossHistory) -> None:
    start = 0.5
    for name, epoch_count, color in (
        ("pre-training", history.pretraining_epochs, "0.93"),
        ("balanced warm-up", history.warm_up_epochs, "0.83"),
    ):
        if epoch_count:
            axis.axvspan(start, start + epoch_count, color=color, zorder=0, label=name)
        start += epoch_count


def plot_losses(runs: Mapping[str, Sequence[LossHistory]]) -> Figure:
    figure, axes = _create_panels(list(runs), 1.7)
    legend_handles: dict[str, Any] = {}
    for axis, histories in zip(axes, runs.values()):
        for history in histories:
            axis.plot(
                np.arange(len(history.losses)) + 1,
                history.losses,
                color=COLORS[history.fold % len(COLORS)],
                marker=_MARKERS[history.fold // len(COLORS) % len(_MARKERS)],
                markersize=3,
                label=f"fold {history.fold}",
            )
        _shade_phases(axis, histories[0])
        max_loss = max(max(history.losses) for history in histories)
        axis.set(xlabel="Epoch", ylabel="Training loss", ylim=(0, 1.1 * max_loss or 1))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        handles, labels = axis.get_legend_handles_labels()
        legend_handles |= dict(zip(labels, handles))
    figure.legend(legend_handles.values(), legend_handles, loc="outside upper center", ncols=6)
    return figure


def _draw_contributions(axis: Axes, fractions: ContributionFractions) -> None:
    totals: dict[str, float] = {}
    for (track, _), fraction in fractions.items():
        totals[track] = totals.get(track, 0) + fraction
    tracks = sorted(totals, key=lambda track: -totals[track])[:_MAX_TRACK_COUNT]
    left = np.zeros(len(tracks))
    for region, color in _REGION_COLORS.items():
        widths = np.array([fractions.get((track, region), 0) for track in tracks])
        axis.barh(range(len(tracks)), widths, left=left, color=color, edgecolor="white", lw=0.5)
        left += widths
    axis.set_yticks(range(len(tracks)), [textwrap.fill(track, 24) for track in tracks])
    axis.set(xlabel="Fraction of all contributions", ylim=(len(tracks) - 0.5, -0.5))
    axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axis.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def plot_contributions(runs: Mapping[str, ContributionFractions]) -> Figure:
    track_count = max(len({track for track, _ in fractions}) for fractions in runs.values())
    figure, axes = _create_panels(list(runs), 0.7 + 0.17 * min(track_count, _MAX_TRACK_COUNT))
    for axis, fractions in zip(axes, runs.values()):
        _draw_contributions(axis, fractions)
    regions = {region for fractions in runs.values() for _, region in fractions}
    handles = [
        Patch(color=color, label=name) for name, color in _REGION_COLORS.items() if name in regions
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=4)
    return figure


def compute_information_content(motif: Motif) -> FloatArray:
    """Compute the information content of each position, in bits."""
    return 2 + (motif.probabilities * np.log2(np.maximum(motif.probabilities, 1e-12))).sum(1)


@cache
def _get_unit_glyph(letter: str) -> Path:
    """Return a letter's outline, scaled to the unit square."""
    font = FontProperties(family="DejaVu Sans", weight="bold")
    path = TextPath((0, 0), letter, size=1, prop=font)
    box = path.get_extents()
    return Path((path.vertices - box.min) / box.size, path.codes)


def draw_letters(axis: Axes, letters: Sequence[tuple[int, float, float, float]]) -> None:
    """Draw bases, each given as its index in ACGT, its left edge, its bottom and its height."""
    paths = []
    for base, left, bottom, height in letters:
        glyph = _get_unit_glyph(BASES[base])
        vertices = np.asarray(glyph.vertices) * np.array([0.95, height]) + np.array([left, bottom])
        paths.append(Path(vertices, glyph.codes))
    colors = [_BASE_COLORS[base] for base, *_ in letters]
    axis.add_collection(PathCollection(paths, facecolors=colors, linewidths=0))


def _draw_logo(axis: Axes, motif: Motif) -> None:
    letters: list[tuple[int, float, float, float]] = []
    letter_heights = motif.probabilities * compute_information_content(motif)[:, None]
    for position, heights in enumerate(letter_heights):
        order = np.argsort(heights)
        for base, top in zip(order, np.cumsum(heights[order])):
            if heights[base] > 0.01:
                letters.append((base, position, top - heights[base], heights[base]))
    draw_letters(axis, letters)
    axis.set(xlim=(0, len(motif.probabilities)), ylim=(0, 2), xticks=[], yticks=[0, 2])
    axis.set_ylabel("bits")
    axis.set_title(textwrap.fill(motif.name, 50), loc="left", pad=2)


def select_informative_motifs(motifs: Sequence[Motif], count: int) -> list[Motif]:
    return sorted(motifs, key=lambda motif: -compute_information_content(motif).sum())[:count]


def plot_logos(motifs: Sequence[Motif]) -> Figure:
    """Plot sequence logos in two columns."""
    row_count = math.ceil(len(motifs) / 2)
    figure, axes = create_figure(0.2 + 0.75 * row_count, row_count, 2)
    for axis, motif in zip(axes, motifs):
        _draw_logo(axis, motif)
    for axis in axes[len(motifs) :]:
        axis.set_visible(False)
    return figure
