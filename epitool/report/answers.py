"""An audit row as three questions and answers, for the report and the terminal."""

import re
from dataclasses import dataclass
from typing import Literal

from epitool.formats.rows import AuditRow

type Severity = Literal["good", "bad", "caution", "plain"]


@dataclass(frozen=True)
class Answer:
    question: str
    summary: str
    explanation: str
    severity: Severity


_SPLIT_SUMMARIES: dict[str, tuple[str, Severity]] = {
    "leak": ("Yes: leak", "bad"),
    "clean": ("No: clean", "plain"),
    "unknown": ("Unknown", "caution"),
}


def _strip_status_prefix(verdict: str) -> str:
    """Remove the leading status, which the answer's summary already states."""
    text = re.sub("^(Leak|Clean|Unknown|Too little data): ", "", verdict)
    return text[:1].upper() + text[1:]


def _build_split_answer(row: AuditRow) -> Answer:
    summary, severity = _SPLIT_SUMMARIES[row["status"]]
    explanation = _strip_status_prefix(row["split_verdict"])
    return Answer("Does the split leak?", summary, explanation, severity)


def _build_benchmark_answer(row: AuditRow) -> Answer:
    question = "Does a shortcut explain the labels?"
    explanation = row["benchmark_verdict"]
    match row["explained_by"]:
        case "neither":
            return Answer(question, "No", explanation, "plain")
        case "too little data" | "unknown" as status:
            return Answer(question, status.capitalize(), explanation, "caution")
        case shortcut:
            return Answer(question, f"Yes: {shortcut}", explanation, "caution")


def _build_run_answer(row: AuditRow) -> Answer:
    """Build the only answer that can be "good", which also requires that nothing leaks."""
    question = "Does the run beat the baselines?"
    explanation = _strip_status_prefix(row["run_verdict"] or "")
    if row["beats_baselines"] is None:
        return Answer(question, (row["skill"] or "unknown").capitalize(), explanation, "caution")
    if not row["beats_baselines"]:
        is_higher = (row.get("auprc_difference") or 0) > 0
        return Answer(question, "Not significantly" if is_higher else "No", explanation, "bad")
    if row["status"] != "clean" or row["revealing_columns"]:
        return Answer(question, "Yes, with leakage", explanation, "caution")
    return Answer(question, "Yes", explanation, "good")


def build_answers(row: AuditRow) -> list[Answer]:
    """Build three answers for the audit of a run, or two for that of a split alone."""
    answers = [_build_split_answer(row), _build_benchmark_answer(row)]
    return [*answers, _build_run_answer(row)] if row["run"] else answers


def format_audit_title(row: AuditRow) -> str:
    if not row["run"]:
        return f"The split {row['split']} on {row['cell']}"
    split = f"split {row['split']}" if row["split"] else "no split"
    return f"{row['run']} on {row['cell']}, {split}"
