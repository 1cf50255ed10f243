"""The HTML report of audited runs."""

from collections.abc import Mapping, Sequence
from html import escape

from epitool.audit.run_audit import Audit
from epitool.evaluation.metrics import compute_auprc, compute_auroc
from epitool.formats.rows import AuditRow
from epitool.report.answers import Answer, build_answers, format_audit_title
from epitool.report.markup import (
    Section,
    render_captioned_figure,
    render_document,
    render_table,
    render_terms,
    render_value,
)

_GENERAL_TERMS = {
    "Pair": "An enhancer and a promoter, its two elements. It is positive if they interact.",
    "Run": "A model's scores for pairs that were held out of its training.",
    "Split": "The assignment of pairs to folds. Each fold is held out in turn.",
    "Locus": "A group of pairs that are connected by overlapping DNA.",
    "Leak": "An overlap of held-out pairs with training pairs, which rewards memorization.",
    "Sequence window": "The DNA around an element that a network reads.",
    "Span and flank": "The DNA from one element to the other, and the DNA on each side of that.",
    "Shortcut": "A predictor of the labels that does not model how the two elements interact.",
    "Propensity": "The fraction of an element's pairs that are positive. It is a shortcut.",
    "Exact propensities": "Propensities computed from all labels, with nothing held out.",
    "Geometry": "The distance between the two elements, and their lengths. It is a shortcut.",
    "Baseline": "A simple method that uses a shortcut. A useful model beats every baseline.",
    "Precision": "The fraction of the predicted positives that are positive.",
    "Recall": "The fraction of the positive pairs that are predicted positive.",
    "AUPRC": "Average precision: the area under the precision-recall curve, at most 1.",
    "Chance": "The AUPRC of random scores, which is the fraction of pairs that are positive.",
    "AUROC": "The probability that a positive pair outscores a negative one. Chance is 0.5.",
    "F1": "The harmonic mean of precision and recall at the run's threshold, if it has one.",
    "95% interval": "A confidence interval from a jackknife over chromosomes or loci.",
}
_BASELINE_TERMS = {
    "product": "The product of the two elements' propensities in the training folds.",
    "smoothed": "Like product, with shrinkage for elements that have few pairs.",
    "nearest": "Proximity to a positive training pair, which is pure memorization.",
    "distance": "Closer elements score higher.",
    "geometry": "Trees on the distance and the elements' lengths.",
    "learned": "Propensities predicted from the run's features, for each region separately.",
    "density": "Trees on distance and the number of nearby pairs in the table.",
    "imitation": "Trees that predict the run's scores from geometry and pair density.",
}


def _render_badge(answer: Answer) -> str:
    return f'<span class="tag {answer.severity}">{escape(answer.summary)}</span>'


def _render_verdict_table(rows: Sequence[AuditRow]) -> str:
    questions = [answer.question for answer in build_answers(rows[0])]
    html_rows = [
        [escape(row["run"] or ""), escape(row["cell"]), *map(_render_badge, build_answers(row))]
        for row in rows
    ]
    return render_table(["Run", "Cell line", *questions], html_rows)


def _get_score_columns(audit: Audit) -> dict[str, object]:
    scores = audit.scores
    metrics = scores.compute_metric_row(scores.held_out_mask, {})
    label = scores.pairs.labels[scores.held_out_mask]
    score = scores.score[scores.held_out_mask]
    baseline = audit.best_baseline
    return {
        "Run": scores.run,
        "Cell line": scores.cell,
        "Pairs": len(label),
        "Positives": int(label.sum()),
        "AUPRC": compute_auprc(label, score),
        "Chance": audit.benchmark.chance,
        "Best baseline": baseline,
        "Baseline AUPRC": compute_auprc(label, audit.baselines[baseline]) if baseline else None,
        "AUROC": compute_auroc(label, score),
        "F1": metrics["f1"],
    }


def _render_score_table(audits: Sequence[Audit]) -> str:
    rows = [_get_score_columns(audit) for audit in audits]
    return render_table(rows[0], [map(render_value, row.values()) for row in rows])


def _render_evidence(row: AuditRow) -> str:
    paragraphs = "".join(
        f"<p><b>{answer.question}</b> {_render_badge(answer)}<br>{escape(answer.explanation)}</p>"
        for answer in build_answers(row)
    )
    return f"<article><h3>{escape(format_audit_title(row))}</h3>{paragraphs}</article>"


def _render_settings(run: str, settings: Mapping[str, object]) -> str:
    html_rows = [(escape(name), render_value(value)) for name, value in settings.items()]
    table = render_table(("Setting", "Value"), html_rows)
    return f"<details><summary>{escape(run)}</summary>{table}</details>"


def _render_definitions(audits: Sequence[Audit], sections: Sequence[Section]) -> str:
    """Define the general terms, and those of the baselines and figures on this page."""
    terms = _GENERAL_TERMS | {
        f"Baseline {name!r}": definition
        for name, definition in _BASELINE_TERMS.items()
        if any(name in audit.baselines for audit in audits)
    }
    for section in sections:
        terms.update(section.terms)
    return render_terms(terms)


def render_page(
    audits: Sequence[Audit],
    sections: Sequence[Section],
    settings: Mapping[str, Mapping[str, object]],
) -> str:
    """Render the page from an audit per run and cell line, and `settings` by run name."""
    rows = [audit.to_row() for audit in audits]
    bodies = {
        "Verdict": _render_verdict_table(rows),
        "Held-out scores": _render_score_table(audits),
    }
    result_count = len(bodies)
    bodies["Evidence"] = "\n".join(map(_render_evidence, rows))
    first_number = 1
    for section in sections:
        figures = enumerate(section.figures, first_number)
        bodies[section.title] = "\n".join(render_captioned_figure(*item) for item in figures)
        first_number += len(section.figures)
    run_settings = [_render_settings(*item) for item in settings.items()]
    bodies["Settings and input digests"] = "\n".join(run_settings)
    bodies["Definitions"] = _render_definitions(audits, sections)
    return render_document("epitool report", bodies, result_count)
