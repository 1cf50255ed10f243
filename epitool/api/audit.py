"""audit: check a run or a split for leakage, shortcuts and skill."""

from collections.abc import Sequence

import numpy as np

from epitool.audit.run_audit import audit_run
from epitool.errors import require
from epitool.formats.rows import AuditRow, RowList
from epitool.genome import IntArray
from epitool.ingest.cell_lines import select_labelled_cells
from epitool.settings import check_range, to_tuple
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import RunRecord
from epitool.store.store import Store, StorePath
from epitool.training.held_out_scores import RunScores, read_run_scores
from epitool.training.runs import select_current_runs
from epitool.training.splits import open_split


def _build_placeholder_scores(cell: CellLine, split: str, fold: IntArray) -> RunScores:
    """Represent a split as an unnamed run whose scores only mark the held-out pairs."""
    record = RunRecord(cells=(cell.name,), split=split, folds=())
    pairs = read_pairs(cell, sequence=not cell.record.has_coordinates)
    score = np.where(fold >= 0, 0.0, np.nan)
    return RunScores("", record, cell.name, pairs, fold, score, np.full(len(fold), np.nan))


def _can_overlap(first: CellLine, second: CellLine) -> bool:
    assemblies = {first.record.assembly, second.record.assembly} - {None}
    return len(assemblies) < 2 and first.record.has_coordinates == second.record.has_coordinates


def _audit_split(
    store: Store, name: str | None, cell_names: Sequence[str], seed: int
) -> RowList[AuditRow]:
    cells = select_labelled_cells(
        store,
        cell_names,
        lambda cell: name != "chromosome" or cell.record.has_coordinates,
        "coordinates",
    )
    split = open_split(store, name, cells)
    cells = [cell for cell in cells if cell_names or (split.folds[cell.name] >= 0).any()]
    require(cells, f"Split {split.name!r} holds out no pairs.", code="no_held_out_pairs")
    rows = RowList[AuditRow]()
    for cell in cells:
        others = [other.name for other in cells if other is not cell and _can_overlap(cell, other)]
        scores = _build_placeholder_scores(cell, split.name, split.folds[cell.name])
        rows.append(audit_run(store, scores, seed, others).to_row())
    return rows


def audit(
    run: str | None = None,
    *,
    store: StorePath = None,
    split: str | None = None,
    cells: Sequence[str] = (),
    seed: int = 0,
) -> RowList[AuditRow]:
    """Audit a run, or a split for any model.

    Parameters
    ----------
    run : str, optional
        The run to audit. Without one, a split is audited.
    store : path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    split : str, optional
        The split to audit instead of a run. Default: the strictest that the data allow.
    cells : sequence of str
        The cell lines. Default: those of the run, or all that the split covers.
    seed : int
        Seeds the label permutations and the resampling groups.

    Returns
    -------
    RowList of AuditRow
        A row per cell line. "status" states whether the split leaks, "explained_by" whether a
        shortcut explains the labels, and "skill" whether the run beats the baselines.
    """
    require(
        not (run and split),
        f"Run {run!r} has its own split, so it cannot be combined with `split`.",
        code="conflicting_options",
    )
    check_range("seed", seed)
    cells = to_tuple(cells)
    with Store(store) as opened_store:
        if not run:
            return _audit_split(opened_store, split, cells, seed)
        [entry] = select_current_runs(opened_store, [run])
        return RowList(
            audit_run(opened_store, read_run_scores(opened_store, entry, name), seed).to_row()
            for name in cells or entry.record.cells
        )
