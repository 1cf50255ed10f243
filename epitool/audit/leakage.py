"""Leakage checks: whether the regions that a model reads overlap between training and test."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epitool import registry
from epitool.audit.findings import InitialModelLeak, SplitFinding, UnverifiedReason
from epitool.audit.footprints import Footprints, InputRegions, is_negligible
from epitool.audit.initial_models import (
    find_pairs_on_initial_chromosomes,
    list_initial_training_sets,
)
from epitool.audit.shortcuts import has_uneven_folds
from epitool.errors import require
from epitool.evaluation.splits import TRAINING, UNUSED, get_training_mask
from epitool.genome import BoolArray, IntArray
from epitool.genome.pairs import ANCHOR_NAMES
from epitool.predictor.card import ModelCard
from epitool.registry import ReceptiveField
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import CELLS, RUNS, DeclaredFolds, InitialModel
from epitool.store.runs import read_held_out
from epitool.store.store import Store
from epitool.training.held_out_scores import RunScores
from epitool.training.splits import open_split

_SEQUENCE_KINDS = (*ANCHOR_NAMES, "window")
# The overlap of flanks is reported for an unknown model, but does not count as a leak.
_UNKNOWN_MODEL_REGIONS = InputRegions(
    (*_SEQUENCE_KINDS, "span"), flank=registry.DEFAULT_RECEPTIVE_FIELD.flank
)
# Format 1 read a column of train, validation and test as up to this many folds.
_MAX_SUBSET_COUNT = 3


def get_input_regions(card: ModelCard | None) -> InputRegions:
    if card is None:
        return _UNKNOWN_MODEL_REGIONS
    spec = card.spec
    if not spec.uses_labels:
        return InputRegions(())
    if spec.input_type == "sequence":
        return InputRegions(_SEQUENCE_KINDS)
    if spec.input_type == "identity":
        return InputRegions(ANCHOR_NAMES)
    if spec.input_type == "coordinates":
        return InputRegions(spec.regions or _UNKNOWN_MODEL_REGIONS.kinds)
    column_regions = {column.region for column in card.columns} or set(ANCHOR_NAMES)
    if spec.regions:
        column_regions &= set(spec.regions)
    kinds = tuple(anchor for anchor in ANCHOR_NAMES if anchor in column_regions)
    if column_regions - set(ANCHOR_NAMES):
        kinds = (*ANCHOR_NAMES, "span")
    field = card.feature_spec.receptive_field if card.feature_spec else ReceptiveField()
    margin = field.enhancer_margin if "enhancer" in kinds else 0
    return InputRegions((*kinds, "flank") if field.flank else kinds, margin, field.flank)


def _get_testable_regions(scores: RunScores) -> InputRegions:
    imported = scores.record.imported
    if imported and imported.model and not imported.model.trained_on:
        return InputRegions(())
    regions = get_input_regions(scores.record.card)
    if regions.kinds and not scores.pairs.has_coordinates:
        return InputRegions(_SEQUENCE_KINDS)
    return regions


def _compute_overlap_fractions(
    store: Store,
    scores: RunScores,
    fold: IntArray,
    training_cells: Sequence[str],
    regions: InputRegions,
) -> dict[str, float]:
    """Compute the fractions of held-out pairs that overlap training pairs of `training_cells`."""
    other_cells = [store.get(CELLS, name) for name in training_cells if name != scores.cell]
    cells = [store.get(CELLS, scores.cell), *other_cells]
    has_coordinates = all(cell.record.has_coordinates for cell in cells)
    require(
        has_coordinates or all(cell.record.has_sequence for cell in cells),
        f"Cannot compare the cell lines {', '.join(cell.name for cell in cells)}: "
        "some have only coordinates and others only sequence.",
        code="incomparable_cells",
    )
    cell_folds = [fold if scores.cell in training_cells else np.full_like(fold, UNUSED)]
    cell_folds += _read_folds(store, scores, other_cells)
    pairs = [read_pairs(cell, sequence=not has_coordinates) for cell in cells]
    fold_masks = [
        (test_mask, [get_training_mask(cell_fold, fold_number) for cell_fold in cell_folds])
        for fold_number, test_mask in scores.get_fold_masks().items()
    ]
    return Footprints(pairs, regions).compute_overlap_fractions(fold_masks)


def _read_folds(store: Store, scores: RunScores, cells: Sequence[CellLine]) -> list[IntArray]:
    if not cells:
        return []
    if scores.record.imported:
        run = store.get(RUNS, scores.run)
        folds = [read_held_out(run, cell.name).fold for cell in cells]
        return [
            np.full(cell.record.pair_count, UNUSED) if fold is None else fold
            for cell, fold in zip(cells, folds)
        ]
    split = open_split(store, scores.record.split, cells)
    return [split.folds[cell.name] for cell in cells]


def _get_declared_folds(scores: RunScores) -> list[DeclaredFolds]:
    columns = scores.record.imported.declared_folds if scores.record.imported else ()
    return [declared for declared in columns if declared.cell == scores.cell]


def _add_declared_leak(finding: SplitFinding, scores: RunScores) -> SplitFinding:
    """Report a leak in the file's fold columns, even if it was imported with a clean split."""
    leaking = [
        folds for folds in _get_declared_folds(scores) if any(folds.overlap_fractions.values())
    ]
    if finding.leaking_kinds or not leaking:
        return finding
    worst = max(leaking, key=lambda folds: sum(folds.overlap_fractions.values()))
    return replace(finding, overlap_fractions=worst.overlap_fractions, leaking_column=worst.column)


def _find_unverified_reason(
    store: Store, scores: RunScores, fold: IntArray, regions: InputRegions
) -> UnverifiedReason | None:
    """Check imported scores, assuming that any pair not known to be held out was trained on."""
    if store.get(RUNS, scores.run).format == 1:
        return UnverifiedReason.FORMAT_1_IMPORT
    pairs = scores.pairs
    held_out = scores.held_out_mask
    test_folds = np.unique(fold[held_out])
    is_listed = held_out if scores.is_listed is None else held_out & scores.is_listed
    is_unused = fold == UNUSED
    is_computed_split = False
    is_format_1_split = False
    if scores.record.split:
        split = open_split(store, scores.record.split, [store.get(CELLS, scores.cell)])
        is_computed_split = split.method != "column"
        is_format_1_split = any(entry.format == 1 for entry in split.sources[scores.cell])
    is_cross_validation = len(np.unique(fold[~is_unused])) > 1 and is_negligible(is_unused, pairs)
    has_training_rows = (fold == TRAINING).any() or any(
        declared.training_row_count for declared in _get_declared_folds(scores)
    )
    if not (is_computed_split or is_cross_validation or has_training_rows):
        return UnverifiedReason.NO_TRAINING_ROWS
    if not is_negligible(np.isin(fold, test_folds) & ~is_listed, pairs):
        return UnverifiedReason.UNLISTED_ROWS
    if not is_negligible(is_unused, pairs):
        footprints = Footprints([pairs], regions)
        fractions = footprints.compute_overlap_fractions([(held_out, [is_unused])])
        if any(fractions.get(kind) for kind in regions.kinds):
            return UnverifiedReason.UNLISTED_ROWS
    if has_uneven_folds(pairs.labels[held_out], scores.score[held_out], fold[held_out]):
        return UnverifiedReason.UNEVEN_FOLDS
    if is_format_1_split and not is_computed_split and 1 < len(test_folds) <= _MAX_SUBSET_COUNT:
        return UnverifiedReason.FORMAT_1_SPLIT
    return None


def _add_initial_leak(
    finding: SplitFinding, store: Store, scores: RunScores, initial: InitialModel
) -> SplitFinding:
    """Count what a fine-tuned run's initial weights were trained on as seen."""
    cell = store.get(CELLS, scores.cell)
    assembly = cell.record.assembly
    regions = finding.regions
    seen_masks: list[BoolArray] = []
    is_by_chromosome = False
    for fold, held_out in scores.get_fold_masks().items():
        sets = list_initial_training_sets(store, initial, fold, assembly)
        if sets is not None:
            cells = [cell, *(training.cell for training in sets)]
            sequence = not all(entry.record.has_coordinates for entry in cells)
            pairs = [read_pairs(entry, sequence=sequence) for entry in cells]
            masks = [np.zeros_like(held_out), *(training.mask for training in sets)]
            overlaps = Footprints(pairs, regions).find_overlaps(held_out, masks)
            seen_masks.append(np.logical_or.reduce([overlaps[kind] for kind in regions.kinds]))
            continue
        is_by_chromosome = True
        is_seen = find_pairs_on_initial_chromosomes(initial, fold, scores.pairs[held_out], assembly)
        if is_seen is None:
            return replace(finding, unverified_reason=UnverifiedReason.INITIAL_MODEL)
        seen_masks.append(is_seen)
    if fraction := float(np.concatenate(seen_masks).mean()):
        return replace(
            finding, initial_leak=InitialModelLeak(initial.name, fraction, is_by_chromosome)
        )
    return finding


def check_run_leakage(
    store: Store, scores: RunScores, revealing_columns: Sequence[str]
) -> SplitFinding:
    """Check a run's split. `revealing_columns` are the table's columns that encode its labels."""
    record = scores.record
    regions = _get_testable_regions(scores)
    inputs = record.card.columns if record.card and record.features == registry.IMPORTED else ()
    finding = SplitFinding(
        regions,
        is_imported=record.imported is not None,
        scoring_model=record.imported.model if record.imported else None,
        is_declared_training=bool(
            record.imported and scores.cell in record.imported.training_only_cells
        ),
        revealing_columns=tuple(
            column.name for column in inputs if column.name in revealing_columns
        ),
    )
    reason: UnverifiedReason | None = UnverifiedReason.NO_FOLDS
    if (fold := scores.fold) is not None:
        fractions = _compute_overlap_fractions(store, scores, fold, record.trained_on, regions)
        finding = replace(finding, overlap_fractions=fractions)
        reason = _find_unverified_reason(store, scores, fold, regions) if record.imported else None
    if model := finding.scoring_model:
        is_unverified = scores.cell in model.unverified_cells
        reason = UnverifiedReason.SHARED_CHROMOSOMES if is_unverified else None
    elif record.imported and record.imported.has_unknown_model:
        reason = UnverifiedReason.UNKNOWN_MODEL
    finding = replace(finding, unverified_reason=reason)
    if record.initial_model:
        finding = _add_initial_leak(finding, store, scores, record.initial_model)
    return _add_declared_leak(finding, scores)


def check_split_leakage(
    store: Store, scores: RunScores, other_cells: Sequence[str]
) -> SplitFinding:
    """Check a split for an unknown model, which may also be trained on `other_cells`."""
    fold = scores.fold
    assert fold is not None
    regions = _get_testable_regions(scores)
    fractions = _compute_overlap_fractions(store, scores, fold, [scores.cell], regions)
    finding = SplitFinding(regions, fractions, unused_count=int((fold == UNUSED).sum()))
    if finding.leaking_kinds or not other_cells:
        return finding
    all_cells = [scores.cell, *other_cells]
    fractions = _compute_overlap_fractions(store, scores, fold, all_cells, regions)
    return replace(finding, overlap_fractions=fractions, other_cells=tuple(other_cells))
