"""The report's figure sections, built from stored runs, with a panel or a row per run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from epitool import registry
from epitool.audit.comparison import evaluate_across_cell_lines
from epitool.audit.overlap import compute_overlap_percent, count_overlaps, select_overlap_inputs
from epitool.audit.shortcuts import compute_positive_fractions
from epitool.errors import UserError
from epitool.report import figures
from epitool.report.curves import CurveComparison, plot_chromosome_metrics, plot_curves
from epitool.report.figures import Heatmap, LossHistory
from epitool.report.markup import CaptionedFigure, Section
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_status
from epitool.settings import OVERLAP_THRESHOLD
from epitool.store.cells import CellLine
from epitool.store.entry import CorruptEntryError
from epitool.store.records import CELLS
from epitool.store.runs import Run, get_fold_fits
from epitool.store.store import Store
from epitool.training.held_out_scores import RunScores
from epitool.training.predictors import compute_contribution_rows, extract_learned_motifs

_CURVE_ROWS_PER_FIGURE = 4  # fills a printed page
_MOTIF_ROW_COUNT = 6  # rows of two logos, divided among the networks
_CURVE_TERMS = {
    "False positive rate": "The fraction of the negative pairs that are predicted positive.",
    "ROC curve": "Recall against the false positive rate, over all thresholds. AUROC is its area.",
}
_TRAINING_TERMS = {
    "Epoch": "One pass over the training pairs.",
    "Loss": "The error that training minimizes. A low loss does not imply skill on new pairs.",
}
_CONTRIBUTION_TERMS = {
    "Contribution": "The change from the mean score that is attributed to a track, in log-odds.",
    "Track": "One assay's signal along the genome, or a derived signal such as barriers.",
    "Barrier": "A CTCF site that can block cohesin, and so anchor a loop.",
    "Window": "The DNA between the two elements.",
    "Pair (as a region)": "Features that combine both elements.",
}
_MOTIF_TERMS = {"Motif": "The DNA pattern that activates one filter of a network's first layer."}


def build_curve_section(comparisons: Sequence[CurveComparison]) -> Section:
    caption = (
        "Each row uses the pairs that all of its runs hold out. Runs are in colour, and the "
        "strongest baselines are black, with markers. The grey line is chance."
    )
    plots = [
        CaptionedFigure("Precision-recall and ROC curves", caption, plot_curves(comparisons[rows]))
        for rows in parallel.split_range(len(comparisons), _CURVE_ROWS_PER_FIGURE)
    ]
    multi_chromosome = [
        comparison
        for comparison in comparisons
        if comparison.chromosome is not None and np.ptp(comparison.chromosome)
    ]
    if multi_chromosome:
        caption = "A point per chromosome that has both classes, and a bar at their median."
        figure = plot_chromosome_metrics(multi_chromosome)
        plots.append(CaptionedFigure("Scores by chromosome", caption, figure))
    return Section("Curves", plots, _CURVE_TERMS)


def _select_trained_runs(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.record.model in registry.list_trainable_models()]


def _plot_metric_heatmaps(
    store: Store, runs: Sequence[Run], cells: Sequence[CellLine]
) -> Iterator[CaptionedFigure]:
    metrics = evaluate_across_cell_lines(store, runs, cells, "auto", log_failures=False)
    run_names = [run.name for run in runs]
    rows = [[metrics.get((run, cell.name), {}) for cell in cells] for run in run_names]
    for metric in ("auprc", "auroc"):
        values = np.array([[entry.get(metric) for entry in row] for row in rows], float)
        has_value = ~np.isnan(values).all(0)
        if has_value.sum() > 1:
            cell_names = [cells[index].name for index in np.flatnonzero(has_value).tolist()]
            title = metric.upper()
            heatmap = Heatmap(
                values[:, has_value], run_names, cell_names, "Run", "Tested on", title
            )
            yield CaptionedFigure(
                f"{title} across cell lines",
                "Each run on the held-out pairs of each cell line. A dash marks a cell line that "
                "lacks the run's inputs.",
                figures.plot_heatmap(heatmap, ".2f", max_value=1),
            )


def _plot_overlap_heatmap(store: Store, cells: Sequence[CellLine]) -> Iterator[CaptionedFigure]:
    names = [cell.name for cell in cells]
    try:
        counts = count_overlaps(store, *select_overlap_inputs(store, names, ()))
    except UserError as error:
        log_info(f"Skipping the overlap figure: {error}")
        return
    [percent] = compute_overlap_percent(counts)
    np.fill_diagonal(percent, np.nan)
    heatmap = Heatmap(percent, names, names, "Cell line", "Cell line", "Shared positives (%)")
    yield CaptionedFigure(
        "Positive pairs in common",
        "The percentage of positives with a match, in the cell line that has fewer. Two pairs "
        f"match if their enhancers overlap by {OVERLAP_THRESHOLD:.0%} of the shorter one, and so "
        "do their promoters.",
        figures.plot_heatmap(heatmap, ".1f", max_value=max(np.nanmax(percent), 1)),
    )


def build_cross_cell_section(store: Store, runs: Sequence[Run], names: Sequence[str]) -> Section:
    """Compare the labelled cell lines that have the assembly and target of the first run's."""
    reference = store.get(CELLS, runs[0].record.cells[0]).record
    cells = [
        cell
        for cell in store.select(CELLS, names)
        if cell.record.has_labels
        and cell.record.target == reference.target
        and (reference.assembly is None or cell.record.assembly in (None, reference.assembly))
    ]
    plots: list[CaptionedFigure] = []
    if len(cells) > 1:
        if trained_runs := _select_trained_runs(runs):
            plots += _plot_metric_heatmaps(store, trained_runs, cells)
        plots += _plot_overlap_heatmap(store, cells)
    return Section("Across cell lines", plots)


def build_propensity_section(run_scores: Sequence[RunScores]) -> Section:
    propensities = {}
    for cell, pairs in {scores.cell: scores.pairs for scores in run_scores}.items():
        fractions = [compute_positive_fractions(anchor, pairs.labels) for anchor in pairs.anchors]
        propensities[cell] = [values[~np.isnan(values)] for values in fractions]
    caption = (
        "Rounded to the nearest tenth. An element at 0 or 1 is always negative or always positive, "
        "so one training pair determines the labels of its other pairs."
    )
    figure = figures.plot_propensities(propensities)
    plot = CaptionedFigure("Propensities of the elements", caption, figure)
    return Section("Propensities", [plot])


def build_training_section(store: Store, runs: Sequence[Run]) -> Section:
    histories: dict[str, list[LossHistory]] = {}
    for run in _select_trained_runs(runs):
        for fold, fit in get_fold_fits(store, run).items():
            record = fit.record
            if record.history:
                losses = [epoch.loss for epoch in (*record.pretraining_history, *record.history)]
                warm_up_epochs = sum(epoch.augmented for epoch in record.history)
                history = LossHistory(fold, losses, len(record.pretraining_history), warm_up_epochs)
                histories.setdefault(run.name, []).append(history)
    plots = []
    if histories:
        caption = "The mean loss in each epoch, for each held-out fold."
        plots.append(CaptionedFigure("Training loss", caption, figures.plot_losses(histories)))
    return Section("Training", plots, _TRAINING_TERMS)


def build_explanation_section(
    store: Store, runs: Sequence[Run], run_scores: Sequence[RunScores], seed: int
) -> Section:
    """Explain each trained run on its first cell line: motifs for a network, else contributions."""
    contributions = {}
    motifs = {}
    for run in _select_trained_runs(runs):
        log_status(f"Explaining {run.name}")
        cell_name = next(scores.cell for scores in run_scores if scores.run == run.name)
        cell = store.get(CELLS, cell_name)
        try:
            if registry.MODELS[run.record.model].reads_sequence:
                motifs[run.name] = extract_learned_motifs(store, run, cell, seed)
            else:
                rows = compute_contribution_rows(store, run, cell, None, seed)
                fractions = {(row["track"], row["region"]): row["share"] for row in rows}
                contributions[run.name] = fractions
        except CorruptEntryError:
            raise
        except UserError as error:
            log_info(f"Skipping the explanation of run {run.name!r}: {error}")
    plots = []
    terms: dict[str, str] = {}
    if contributions:
        terms |= _CONTRIBUTION_TERMS
        caption = "The tracks with the largest contributions, on a sample of held-out pairs."
        figure = figures.plot_contributions(contributions)
        plots.append(CaptionedFigure("Contributions", caption, figure))
    rows_per_network = max(_MOTIF_ROW_COUNT // max(len(motifs), 1), 1)
    selected_motifs = [
        replace(motif, name=f"{run_name}: {motif.name}")
        for run_name, run_motifs in motifs.items()
        for motif in figures.select_informative_motifs(run_motifs, 2 * rows_per_network)
    ]
    if selected_motifs:
        terms |= _MOTIF_TERMS
        caption = "The motifs of each network with the highest information content."
        plots.append(CaptionedFigure("Motifs", caption, figures.plot_logos(selected_motifs)))
    return Section("Model explanations", plots, terms)
