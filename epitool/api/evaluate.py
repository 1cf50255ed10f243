"""evaluate: compare runs' held-out scores with chance, the baselines and each other."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from epitool.audit import comparison
from epitool.errors import require, require_choice
from epitool.formats.rows import MATRIX_KEY_COLUMNS, Row, RowList, Rows, ScoreRow
from epitool.genome import FloatArray
from epitool.registry import TreeParameters
from epitool.runtime.progress import log_warning
from epitool.settings import BREAKDOWNS, METRICS, RESAMPLING_UNITS, check_range, to_tuple
from epitool.store.cells import CellLine
from epitool.store.records import CELLS
from epitool.store.runs import Run, get_fold_fits
from epitool.store.store import Store, StorePath
from epitool.training.held_out_scores import RunScores, read_run_scores
from epitool.training.runs import select_current_runs


def _summarize_runs(run_scores: Sequence[RunScores], compare: bool, unit: str, seed: int) -> Rows:
    """Summarize each run and, with `compare`, its difference from the first on its cell line."""
    rows: Rows = []
    references: dict[str, RunScores] = {}
    baseline_cache: dict[tuple[object, ...], dict[str, FloatArray]] = {}
    for scores in run_scores:
        folds = None if scores.fold is None else scores.fold.tobytes()
        key = scores.cell, scores.record.imported is None, folds, scores.held_out_mask.tobytes()
        if key not in baseline_cache:
            baseline_cache[key] = scores.score_baselines()
        row = scores.summarize(baseline_cache[key])
        if row["auroc"] is not None:
            row |= comparison.compute_interval_columns(scores, unit, seed)
        reference = references.setdefault(scores.cell, scores)
        if compare and reference is not scores:
            row |= comparison.compare_runs(scores, reference, unit, seed)
        rows.append(row)
    return rows


def _build_matrix(
    store: Store,
    runs: Sequence[Run],
    cells: Sequence[CellLine],
    metrics: Sequence[str],
    device: str,
) -> Rows:
    """Build a row per metric and run, with a column per cell line."""
    results = comparison.evaluate_across_cell_lines(store, runs, cells, device)
    names = [cell.name for cell in cells]
    columns = dict(zip(names, comparison.build_cell_column_names(names, MATRIX_KEY_COLUMNS)))
    pretraining = {run.name: comparison.list_pretraining_cells(run) for run in runs}
    if labels := [f"{run!r} on {', '.join(cells)}" for run, cells in pretraining.items() if cells]:
        log_warning(
            f"Pre-trained: {'; '.join(labels)}. Metrics on these cell lines do not measure "
            "transfer to an unseen cell line; see column 'pretrained_on'.",
            code="pretrained_cells",
        )
    return [
        {"run": run.name, "train": ",".join(run.record.cells), "metric": metric}
        | {columns[name]: results.get((run.name, name), {}).get(metric) for name in names}
        | ({"pretrained_on": ",".join(pretraining[run.name]) or None} if labels else {})
        for metric in metrics
        for run in runs
    ]


def _select_test_cells(run: Run, cells: Sequence[str], is_named: bool) -> Sequence[str]:
    """Select any of `cells` for a run that the caller named, but only its own for another."""
    if not cells:
        return run.record.cells
    return cells if is_named else [name for name in run.record.cells if name in cells]


def _add_tree_parameters(store: Store, runs: Sequence[Run], rows: Rows) -> None:
    """Add each fold's tree count and depth. With tuning, this is the propensity paper's Table 1."""
    fits = {run.name: get_fold_fits(store, run) for run in runs}
    for row in rows:
        fit = fits[row["run"]].get(row["fold"])
        if fit and isinstance(parameters := fit.record.config.settings, TreeParameters):
            row["trees"] = parameters.trees
            row["depth"] = parameters.depth


@overload
def evaluate(  # type: ignore[overload-overlap]
    runs: Sequence[str] = ...,
    *,
    store: StorePath = ...,
    cells: Sequence[str] = ...,
    matrix: Literal[False] = ...,
    metrics: Sequence[str] = ...,
    by: str | None = ...,
    resample: str = ...,
    seed: int = ...,
    device: str = ...,
) -> RowList[ScoreRow]: ...
@overload
def evaluate(
    runs: Sequence[str] = ...,
    *,
    store: StorePath = ...,
    cells: Sequence[str] = ...,
    matrix: bool,
    metrics: Sequence[str] = ...,
    by: str | None = ...,
    resample: str = ...,
    seed: int = ...,
    device: str = ...,
) -> RowList[Row]: ...
def evaluate(
    runs: Sequence[str] = (),
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    matrix: bool = False,
    metrics: Sequence[str] = (),
    by: str | None = None,
    resample: str = "auto",
    seed: int = 0,
    device: str = "auto",
) -> RowList[Any]:
    """Evaluate runs on their held-out pairs, with chance and the baselines on the same pairs.

    Parameters
    ----------
    runs : sequence of str
        The runs. Named runs are compared with the first. Default: every run.
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        The cell lines to evaluate on. Default: each run's own, or all for `matrix`.
    matrix : bool
        Evaluate each run on each cell line, with a row per metric and run. If a run was
        pre-trained, a last column "pretrained_on" lists the cell lines that it saw then. A cell
        line named "run", "train", "metric" or "pretrained_on" gets the prefix ``cell_``.
    metrics : sequence of str
        The metrics of `matrix`. Default: "auroc" and "auprc".
    by : {"chromosome", "fold", "promoter"}, optional
        Return a row per chromosome or fold, or the mean ranking within each promoter's pairs.
    resample : {"auto", "chromosome", "locus"}
        The unit that confidence intervals resample.
    seed : int
        Seeds the resampling groups.
    device : str
        The device on which a network scores another cell line.

    Returns
    -------
    RowList
        A ScoreRow per run and cell line, unless `matrix` or `by` is set.
    """
    runs = to_tuple(runs)
    cells = to_tuple(cells)
    metrics = to_tuple(metrics)
    require_choice("resample", resample, RESAMPLING_UNITS)
    check_range("seed", seed)
    require(not (matrix and by), "Use `matrix` or `by`, not both.", code="conflicting_options")
    require(
        matrix or not metrics,
        "`metrics` requires `matrix=True`. Otherwise every metric is returned.",
        code="unused_option",
    )
    for metric in metrics:
        require_choice("metrics", metric, METRICS)
    if by:
        require_choice("by", by, BREAKDOWNS)
    with Store(store) as opened_store:
        entries = select_current_runs(opened_store, runs)
        test_cells = opened_store.select(CELLS, cells)
        if matrix:
            metrics = metrics or METRICS[:2]
            return RowList(_build_matrix(opened_store, entries, test_cells, metrics, device))
        run_scores = [
            read_run_scores(opened_store, run, name, device)
            for run in entries
            for name in _select_test_cells(run, cells, bool(runs))
        ]
        require(
            run_scores,
            f"No run was trained on {', '.join(cells)}. To evaluate a run of another cell line "
            "on it, name that run.",
            code="no_runs",
        )
        if runs:
            run_scores = comparison.restrict_to_shared_pairs(run_scores)
        if not by:
            return RowList(_summarize_runs(run_scores, bool(runs), resample, seed))
        rows = [row for scores in run_scores for row in comparison.compute_breakdown(scores, by)]
        if by == "fold":
            _add_tree_parameters(opened_store, entries, rows)
        return RowList(rows)
