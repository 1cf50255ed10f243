"""The figure of one pair's saturation mutagenesis."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from epitool.genome import DnaArray, FloatArray
from epitool.genome.dna import BASE_INDEX, BASES
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.report.figures import draw_letters
from epitool.report.style import COLORS, GRAY, create_figure

_LOGO_LENGTH = 80  # bases


def compute_importance(effects: FloatArray) -> FloatArray:
    """Compute the mean decrease of the logit over each base's three substitutions."""
    return -effects.sum(1) / 3


def _select_logo_range(importance: FloatArray) -> slice:
    """Centre the logo on the ten consecutive bases with the largest effects."""
    centre = int(np.convolve(abs(importance), np.ones(min(10, len(importance))), "same").argmax())
    start = max(min(centre - _LOGO_LENGTH // 2, len(importance) - _LOGO_LENGTH), 0)
    return slice(start, min(start + _LOGO_LENGTH, len(importance)))


def _draw_window(
    axes: Sequence[Axes], codes: DnaArray, effects: FloatArray, first_position: int, limit: float
) -> None:
    profile, logo, heatmap = axes
    importance = np.where(codes > 0, compute_importance(effects), 0)
    positions = first_position + np.arange(len(codes))
    view = _select_logo_range(importance)
    bounds = positions[view][0] - 0.5, positions[view][-1] + 0.5
    profile.fill_between(positions, importance, step="mid", color=COLORS[0], linewidth=0.3)
    profile.axvspan(*bounds, color=GRAY, alpha=0.2, linewidth=0)
    profile.set(xlim=(positions[0] - 0.5, positions[-1] + 0.5), ylabel="Importance")

    letters = [
        (base, position - 0.475, min(height, 0), abs(height))
        for base, position, height in zip(
            BASE_INDEX[codes[view]], positions[view], importance[view]
        )
        if height
    ]
    draw_letters(logo, letters)
    logo.axhline(0, color=GRAY, linewidth=0.5)
    logo.set(xlim=bounds, ylim=profile.get_ylim(), xticks=[], ylabel="Importance")
    logo.spines["bottom"].set_visible(False)

    extent = (*bounds, 3.5, -0.5)
    options = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "interpolation": "nearest"}
    heatmap.imshow(effects[view].T, extent=extent, aspect="auto", **options)  # type: ignore[arg-type]
    heatmap.set_yticks(range(4), BASES)
    for axis in profile, heatmap:
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axis.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def plot_attributions(pair: Pairs, effects: Sequence[FloatArray], title: str) -> Figure:
    """Plot each window's importance, then a logo and the (length, 4) `effects` around its peak."""
    figure, axes = create_figure(6.4, 6, height_ratios=[1, 1.2, 0.7] * 2)
    limit = max(float(abs(values).max()) for values in effects) or 1
    for index, (name, anchor) in enumerate(zip(ANCHOR_NAMES, pair.anchors)):
        heading = name.capitalize()
        first_position = 1
        if pair.has_coordinates:
            window = anchor.pair_intervals.to_windows(anchor.length)
            heading += f" window on {window.chrom[0]}"
            first_position += int(window.start[0])
        panels = axes[3 * index : 3 * index + 3]
        panels[0].set_title(heading, loc="left")
        codes = anchor.required_sequence[anchor.index[0]]
        _draw_window(panels, codes, effects[index], first_position, limit)
    figure.colorbar(
        axes[-1].images[0],
        ax=axes[-1],
        location="bottom",
        shrink=0.3,
        fraction=0.3,
        label="Change of the logit by a substitution",
    )
    figure.suptitle(title, fontsize=8, wrap=True)
    return figure
