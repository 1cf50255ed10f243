"""Serialization of the held-out scores of runs and of their fits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epitool.genome import BoolArray, FloatArray, IntArray
from epitool.store.entry import CorruptEntryError, Entry, StagedEntry
from epitool.store.records import FITS, FitRecord, RunRecord
from epitool.store.store import Store

type Run = Entry[RunRecord]
type StoredFit = Entry[FitRecord]


@dataclass(frozen=True)
class HeldOutScores:
    """Arrays of shape (pairs,) for one cell line."""

    fold: IntArray | None  # None for scores imported without folds
    score: FloatArray  # NaN for a pair that was not held out
    threshold: FloatArray  # minimum score of a predicted positive, or NaN
    weight: FloatArray | None = None  # sample weights of imported scores
    is_listed: BoolArray | None = None  # whether the imported file has the pair; None if it has all


def write_held_out(staged: StagedEntry[RunRecord], cell_scores: Sequence[HeldOutScores]) -> None:
    for index, scores in enumerate(cell_scores):
        staged.write_array(f"fold{index}", scores.fold)
        staged.write_array(f"score{index}", scores.score)
        staged.write_array(f"weight{index}", scores.weight)
        if scores.is_listed is not None:
            staged.write_array(f"listed{index}", scores.is_listed.astype(np.int8))
        if not np.isnan(scores.threshold).all():
            staged.write_array(f"threshold{index}", scores.threshold)


def read_held_out(run: Run, cell: str) -> HeldOutScores:
    index = run.record.cells.index(cell)
    fold = run.read_optional_array(f"fold{index}")
    score = run.read_array(f"score{index}")
    threshold = run.read_optional_array(f"threshold{index}")
    if threshold is None:
        threshold = np.full(len(score), np.nan)
        for fold_number, value in zip(run.record.folds, run.record.thresholds):
            threshold[fold == fold_number] = np.nan if value is None else value
    weight = run.read_optional_array(f"weight{index}")
    listed = run.read_optional_array(f"listed{index}")
    return HeldOutScores(fold, score, threshold, weight, None if listed is None else listed == 1)


def write_fit_scores(
    staged: StagedEntry[FitRecord], score: FloatArray, threshold: FloatArray
) -> None:
    staged.write_array("score", np.column_stack([score, threshold]))


def read_fit_scores(fit: StoredFit) -> tuple[FloatArray, FloatArray]:
    """Read the score and threshold of each pair in the fit's held-out fold."""
    score, threshold = fit.read_array("score").T
    return score, threshold


def find_missing_fits(store: Store, run: Run) -> list[str]:
    return [key for key in run.record.all_fit_keys if not store.find(FITS, key)]


def get_stored_fit(store: Store, run: Run, key: str) -> StoredFit:
    if fit := store.find(FITS, key):
        return fit
    cause = f"this fitted model of run {run.name!r} is missing"
    raise CorruptEntryError(store.get_directory(FITS, key), cause)


def get_fold_fits(store: Store, run: Run) -> dict[int, StoredFit]:
    """Get the run's fits by held-out fold. A run of imported scores has none."""
    keys = zip(run.record.folds, run.record.fold_fit_keys)
    return {fold: get_stored_fit(store, run, key) for fold, key in keys}
