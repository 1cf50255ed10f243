"""info: list and verify the store's entries, or describe a model."""

import statistics
from collections.abc import Sequence
from typing import Any

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.rows import InfoRow, RowList
from epitool.predictor.predictor import Predictor
from epitool.runtime.progress import log_info
from epitool.settings import ENTRY_GROUPS, to_tuple
from epitool.store.entry import CorruptEntryError, Entry
from epitool.store.records import (
    CELLS,
    ENTRY_KINDS,
    RUNS,
    CellRecord,
    FeatureRecord,
    RunRecord,
    ShardRecord,
    SplitRecord,
)
from epitool.store.runs import find_missing_fits
from epitool.store.store import Store, StorePath
from epitool.training.predictors import open_model


def _describe_cell(cell: CellRecord) -> str:
    details = [f"{cell.pair_count} pairs"]
    details.append(
        f"{cell.positive_count} positive ({cell.target})" if cell.has_labels else "no labels"
    )
    if cell.has_coordinates:
        details.append("coordinates")
    if cell.has_sequence:
        details.append(f"sequence {cell.lengths[0]}+{cell.lengths[1]} bp")
    details.append(cell.assembly or "assembly unknown")
    if cell.columns:
        details.append(f"{len(cell.columns)} imported features")
    return ", ".join(details)


def _describe_record(record: Any) -> str:
    match record:
        case CellRecord():
            return _describe_cell(record)
        case SplitRecord(rule=rule) if rule:
            return f"by {rule.method}, {len(record.folds)} folds"
        case FeatureRecord(columns=columns):
            return f"{len(columns)} columns" if columns else "DNA for word vectors"
        case ShardRecord():
            return f"{record.record_count} records"
        case RunRecord():
            return f"{record.model} on {', '.join(record.cells)}, split {record.split or 'unknown'}"
    return ""


def _find_corruption(entry: Entry[Any]) -> list[str]:
    problems = []
    try:
        entry.get_verified_directory()
    except CorruptEntryError as error:
        problems.append(error.description)
    for name in entry.array_digests:
        try:
            entry.read_array(name)
        except CorruptEntryError as error:
            problems.append(error.description)
    return problems


def _check_store(store: Store, verify: bool) -> None:
    runs, _ = store.scan_entries(RUNS)
    fit_owners = {key: f"run {run.name}" for run in runs for key in run.record.all_fit_keys}
    problems = []
    entry_count = 0
    for kind in ENTRY_KINDS.values():
        entries, errors = store.scan_entries(kind)
        problems += [f"{error.description} (remove {path.name})" for path, error in errors.items()]
        entry_count += len(entries)
        if verify:
            for entry in entries:
                owner = fit_owners.get(entry.name, f"{kind.display_name} {entry.name}")
                problems += [f"{problem} ({owner})" for problem in _find_corruption(entry)]
    problems = problems or [
        f"a fitted model of run {run.name} is missing"
        for run in runs
        if find_missing_fits(store, run)
    ]
    require(
        not problems,
        "The store is corrupt. Restore it from a backup, or remove and recreate these entries:\n"
        + "\n".join(problems),
        code="corrupt_entry",
    )
    if verify:
        log_info(f"Verified {entry_count} entries: all intact.", code="store_verified")


def _describe_store(store: Store, cells: Sequence[str]) -> RowList[InfoRow]:
    references = {cell.reference for cell in store.select(CELLS, cells)} if cells else set()
    rows = RowList[InfoRow]()
    for group in ENTRY_GROUPS.values():
        for entry in sorted(store.list_entries(ENTRY_KINDS[group]), key=lambda entry: entry.name):
            is_unfiltered = not references or isinstance(entry.record, SplitRecord)
            if is_unfiltered or references & {entry.reference, *entry.dependencies}:
                reason = store.get_stale_reason(entry)
                row = InfoRow(
                    kind=entry.kind.display_name,
                    name=entry.name,
                    status=f"stale: {reason}" if reason else "ok",
                    details=_describe_record(entry.record),
                    bytes=entry.compute_size(),
                )
                rows.append(row)
    return rows


def _describe_model(predictor: Predictor) -> InfoRow:
    card = predictor.card
    thresholds = [member.threshold for member in card.members if member.threshold is not None]
    needs = ["genome"] if card.spec.reads_sequence else []
    if card.spec.is_user_defined:
        needs.append("model")
    if card.feature_spec:
        needs += card.feature_spec.required_inputs
    if card.oriented:
        needs.append("ctcf-sites or genome")
    elif card.feature_spec and card.feature_spec.alternative_inputs:
        needs.append(
            "tracks"
            if card.required_tracks
            else " or ".join(card.feature_spec.alternative_inputs).replace("_", "-")
        )
    held_out = [
        f"{row['cell']}: AUPRC {row['auprc']:.3f}, chance {row['chance']:.3f}, split {row['split']}"
        for row in card.held_out_metrics
        if row["auprc"] is not None
    ]
    trained_on = ", ".join(card.trained_on)
    if card.fine_tuned_from:
        trained_on += f" (fine-tuned from {card.fine_tuned_from})"
    return {
        "name": predictor.name,
        "model": card.config.model,
        "target": card.target,
        "score": card.score_description,
        "population": card.population if card.reflects_base_rate else None,
        "threshold": statistics.fmean(thresholds) if thresholds else None,
        "needs": ", ".join(needs) or None,
        "features": card.features,
        "required_tracks": ", ".join(card.required_tracks) or None,
        "optional_tracks": ", ".join(card.optional_tracks) or None,
        "trained_on": trained_on or None,
        "assembly": card.assembly,
        "members": len(card.members),
        "held_out": "; ".join(held_out) or None,
        "credit": card.credit or None,
    }


def info(
    model: FilePath | None = None,
    *,
    store: StorePath = None,
    cells: Sequence[str] = (),
    verify: bool = False,
) -> RowList[InfoRow]:
    """List the store's entries, or describe a model.

    Parameters
    ----------
    model : str or Path, optional
        A run, a shipped model or a model file to describe instead of the store.
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    cells : sequence of str
        List only these cell lines, their dependents and the splits. Default: every entry.
    verify : bool
        Whether to verify the digest of every array and file.

    Returns
    -------
    list of dict
        A row per cell line, split, feature set, shard set and run; or one row for `model`.
    """
    cells = to_tuple(cells)
    if model:
        require(
            not cells,
            "`cells` filters the store's entries, so it does not apply to a model.",
            code="conflicting_options",
        )
        with open_model(model, store) as resolved:
            if verify or not resolved.run:
                resolved.predictor.verify()
            return RowList([_describe_model(resolved.predictor)])
    opened = Store(store)
    _check_store(opened, verify)
    return _describe_store(opened, cells)
