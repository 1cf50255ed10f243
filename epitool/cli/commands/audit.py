"""`epitool audit`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

import epitool
from epitool.cli.commands import Cells, Command, Json, Seed, Split, Store, create_option
from epitool.cli.output import print_rows
from epitool.cli.terminal import ALL_COLUMNS_HINT, Terminal
from epitool.errors import require
from epitool.formats.rows import AuditRow, RowList
from epitool.runtime.progress import log_info

_LEAK_EXIT_CODE = 3
_ANSWER_HEADINGS = ("leak?", "shortcut?", "beats baselines?")
_SEVERITY_STYLES = {
    "good": "bold green",
    "bad": "bold red",
    "caution": "bold yellow",
    "plain": "bold",
}


def summarize_answers(row: AuditRow) -> dict[str, str]:
    """Map a column heading to the short answer of each of the audit's three questions."""
    from epitool.report.answers import build_answers

    return dict(zip(_ANSWER_HEADINGS, (answer.summary for answer in build_answers(row))))


def render_audits(terminal: Terminal, rows: Sequence[Any]) -> None:
    """Draw each AuditRow's three answers, after a summary table if there are several audits."""
    from epitool.report.answers import build_answers, format_audit_title

    audits = RowList[AuditRow].from_dicts(rows)
    if len(audits) > 1:
        summaries = [
            {"run": row["run"], "cell": row["cell"]} | summarize_answers(row) for row in audits
        ]
        terminal.print_summary(summaries, ("run", "cell"), _ANSWER_HEADINGS, _ANSWER_HEADINGS)
        terminal.print_blank_line()
    for row in audits:
        terminal.print_paragraph(format_audit_title(row), "bold")
        for answer in build_answers(row):
            terminal.print_answer(
                answer.question, answer.summary, _SEVERITY_STYLES[answer.severity]
            )
            terminal.print_paragraph(answer.explanation, indent=4)
        terminal.print_blank_line()
    log_info(ALL_COLUMNS_HINT)


def run_audit(
    run: Annotated[
        str | None, typer.Argument(help="A run. Without one, the split is audited for any model.")
    ] = None,
    split: Split = None,
    strict: Annotated[
        bool, create_option("Exit with 3 on a leak, and with 1 if leakage is unknown.", "--strict")
    ] = False,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Test whether a split leaks, a shortcut explains the labels, and a run beats the baselines."""
    rows = epitool.audit(run, store=store, split=split, cells=cells or (), seed=seed)
    print_rows(rows, as_json, render_audits)
    statuses = {row["status"] for row in rows} if strict else set()
    if "leak" in statuses:
        raise typer.Exit(_LEAK_EXIT_CODE)
    require(
        "unknown" not in statuses,
        "--strict failed: the scores are not known to be held out. The verdict gives the reason.",
        code="unknown_leakage",
    )


COMMANDS = [Command("audit", run_audit)]
