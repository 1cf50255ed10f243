"""`epitool evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import epitool
from epitool import settings
from epitool.cli.commands import (
    Cells,
    Command,
    Device,
    Json,
    Replace,
    Runs,
    Seed,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.output import print_rows
from epitool.cli.terminal import ALL_COLUMNS_HINT, Terminal, format_value, is_missing
from epitool.errors import require
from epitool.formats.rows import MATRIX_KEY_COLUMNS, Row, Rows
from epitool.runtime.progress import log_info

_METRIC_HEADINGS = {"auprc": "AUPRC", "auroc": "AUROC"}
_SCORE_COLUMNS = (
    *("AUPRC", "weighted", "95% interval", "chance", "best baseline", "trees", "depth", "AUROC"),
    *("promoters", "top_hit", "top_hit_chance", "split", "positives", "pairs", "F1"),
)
# A score cannot be interpreted without chance and the baselines, so they outrank its interval.
_REQUIRED_SCORE_COLUMNS = ("AUPRC", "weighted", "chance", "best baseline")


def _format_interval(row: Row, column: str, format_spec: str) -> str | None:
    low = row.get(f"{column}_low")
    high = row.get(f"{column}_high")
    if is_missing(low) or is_missing(high):
        return None
    return f"{low:{format_spec}} to {high:{format_spec}}"


def _format_best_baseline(row: Row) -> str | None:
    """Format the highest AUPRC of a baseline with its name, as in "0.926 nearest"."""
    auprc_by_baseline = {
        name.removesuffix("_auprc"): value
        for name, value in row.items()
        if name.endswith("_auprc") and not is_missing(value)
    }
    best = max(auprc_by_baseline, key=auprc_by_baseline.__getitem__, default=None)
    return best and f"{format_value(auprc_by_baseline[best])} {best}"


def _render_differences(terminal: Terminal, rows: Rows) -> None:
    differences = [
        row
        | {
            "AUPRC difference": f"{row['auprc_difference']:+.3f}",
            "95% interval": _format_interval(row, "auprc_difference", "+.3f")
            or "insufficient data",
        }
        for row in rows
        if row.get("versus") and not is_missing(row.get("auprc_difference"))
    ]
    if differences:
        terminal.print_blank_line()
        columns = ("AUPRC difference", "95% interval")
        terminal.print_summary(differences, ("run", "versus", "cell"), columns, columns)


def render_scores(terminal: Terminal, rows: Rows) -> None:
    display_rows = [
        row
        | {heading: format_value(row[name]) for name, heading in _METRIC_HEADINGS.items()}
        | {
            "best baseline": _format_best_baseline(row),
            "95% interval": _format_interval(row, "auprc", ".3f"),
            "F1": row.get("f1"),
            "weighted": "yes" if row.get("weighted") else None,
        }
        for row in rows
    ]
    keys = ("run", "cell", "chromosome", "fold")
    terminal.print_summary(display_rows, keys, _SCORE_COLUMNS, _REQUIRED_SCORE_COLUMNS)
    _render_differences(terminal, rows)
    log_info("The best baseline is among those without features. `audit()` adds the others.")
    log_info(ALL_COLUMNS_HINT)


def _mark_pretraining(row: Row) -> Row:
    """Append an asterisk to the metrics of the cell lines that the run was pre-trained on."""
    names = (row.get("pretrained_on") or "").split(",")
    return row | {
        name: f"{format_value(row[name])}*"
        for name in names
        if name not in MATRIX_KEY_COLUMNS and not is_missing(row.get(name))
    }


def render_matrices(terminal: Terminal, rows: Rows) -> None:
    """Draw a table per metric, with a row per run and a column per cell line."""
    cells = [name for name in rows[0] if name not in MATRIX_KEY_COLUMNS]
    marked_rows = list(map(_mark_pretraining, rows))
    for index, metric in enumerate(dict.fromkeys(row["metric"] for row in rows)):
        if index:
            terminal.print_blank_line()
        terminal.print_paragraph(f"{metric.upper()} on each cell line's held-out pairs", "bold")
        metric_rows = [row for row in marked_rows if row["metric"] == metric]
        terminal.print_wide_table(metric_rows, ["run", *cells])
    if marked_rows != rows:
        terminal.print_paragraph("* The run was pre-trained on this cell line.", "dim")


def run_evaluate(
    runs: Runs = None,
    matrix: Annotated[
        bool, create_option("Score each run on every cell line.", "--matrix")
    ] = False,
    metrics: Annotated[
        list[str] | None,
        create_choice(
            "For --matrix; repeatable. Default: auroc and auprc.", settings.METRICS, "--metric"
        ),
    ] = None,
    by: Annotated[
        str | None,
        create_choice(
            "Rows per chromosome or fold, or ranks within promoters.", settings.BREAKDOWNS
        ),
    ] = None,
    resample: Annotated[
        str,
        create_choice("The resampling unit of confidence intervals.", settings.RESAMPLING_UNITS),
    ] = "auto",
    path: Annotated[
        Path | None, create_option("Import this table of predictions as a run.", "--scores")
    ] = None,
    score_column: Annotated[
        str | None, create_option("Its score column. Default: score, or the method's own.")
    ] = None,
    fold_column: Annotated[
        str | None, create_option("Its column of held-out folds, or of train and test.")
    ] = None,
    split: Annotated[
        str | None, create_option("The stored split in which you declare its scores held out.")
    ] = None,
    model: Annotated[
        Path | None, create_option("The model file that made it, for epitool's e2g or igvf output.")
    ] = None,
    join: Annotated[
        str | None,
        create_choice(
            "How its rows are joined to pairs. Default: overlap, if the elements differ.",
            settings.JOINS,
        ),
    ] = None,
    aggregate: Annotated[
        str | None,
        create_choice(
            "How a pair's several scores combine. Default: sum for ABC, else mean.",
            settings.AGGREGATES,
        ),
    ] = None,
    fill: Annotated[
        float | None,
        create_option("The score of an unmatched pair. Default: 0, or the lowest rank."),
    ] = None,
    lower_is_better: Annotated[
        bool,
        create_option("Rank low scores first, as for distances and p-values.", "--lower-is-better"),
    ] = False,
    threshold: Annotated[float | None, create_option("The decision threshold, for F1.")] = None,
    weight_column: Annotated[
        str | None, create_option("A column of weights for the pairs.")
    ] = None,
    weights: Annotated[
        Path | None, create_option("The table with that column. Default: --scores.")
    ] = None,
    name: Annotated[str | None, create_option("The imported run's name.")] = None,
    replace: Replace = False,
    device: Device = "auto",
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Measure runs beside chance and the baselines, and compare them with the first."""
    import_options: dict[str, Any] = {
        "score_column": score_column,
        "fold_column": fold_column,
        "split": split,
        "model": model,
        "join": join,
        "aggregate": aggregate,
        "fill": fill,
        "lower_is_better": lower_is_better or None,
        "threshold": threshold,
        "weight_column": weight_column,
        "weights": weights,
        "name": name,
    }
    import_options = {key: value for key, value in import_options.items() if value is not None}
    require(
        path or not import_options,
        f"--scores is required with {', '.join(f'`{keyword}`' for keyword in import_options)}.",
        code="unused_option",
    )
    run_names = list(runs or ())
    if path:
        run_names.append(
            epitool.import_scores(
                path, store=store, cells=cells or (), replace=replace, **import_options
            )
        )
    rows = epitool.evaluate(
        run_names,
        store=store,
        cells=cells or (),
        matrix=matrix,
        metrics=metrics or (),
        by=by,
        resample=resample,
        seed=seed,
        device=device,
    )
    print_rows(rows, as_json, render_matrices if matrix else render_scores)


COMMANDS = [Command("evaluate", run_evaluate, {"evaluate": (), "import_scores": ["path"]})]
