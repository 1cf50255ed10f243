"""Finding the model behind epitool's own output, and the stored pairs that it was trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from epitool.errors import require
from epitool.evaluation.splits import TRAINING
from epitool.formats.files import FilePath
from epitool.formats.predictions import is_same_cell_line
from epitool.genome import IntArray
from epitool.genome.assemblies import get_assembly
from epitool.ingest.joins import TableJoin
from epitool.predictor.predictor import Predictor, list_shipped_models
from epitool.runtime.progress import log_info, log_warning
from epitool.store.records import RUNS, ScoringModel
from epitool.store.store import Store
from epitool.training.predictors import load_run_predictor

# A table keeps its numbers of pairs and positives within this fraction through a liftover.
_MAX_COUNT_DIFFERENCE = 0.01


@dataclass(frozen=True)
class ModelProvenance:
    record: ScoringModel
    # By cell line, each pair's fold: the member that holds it out, or TRAINING. Cell lines for
    # which the model's file implies no folds are omitted.
    folds: dict[str, IntArray]


def _iter_known_predictors(store: Store) -> Iterator[Predictor]:
    yield from map(Predictor.open, list_shipped_models())
    for run in store.list_entries(RUNS):
        if run.record.card:
            yield load_run_predictor(store, run)


def _find_predictor(store: Store, join: TableJoin, path: FilePath | None) -> Predictor | None:
    display_name = join.table.display_name
    tags = join.model_tags
    require(
        len(tags) < 2,
        f"{display_name} mixes the scores of the models {', '.join(map(str, tags))}. "
        "Import each model's rows separately.",
        code="conflicting_scores",
    )
    if path:
        predictor = Predictor.open(path)
        require(
            tags and tags[0].digest == predictor.card.digest,
            f"`model` {path} has digest {predictor.card.digest}, but {display_name} has "
            f"{tags[0].digest if tags else 'none'}. Pass the model file that made these scores.",
            code="model_mismatch",
        )
        return predictor
    if not tags:
        return None
    predictors = _iter_known_predictors(store)
    match = next((item for item in predictors if item.card.digest == tags[0].digest), None)
    if not match:
        log_warning(
            f"{display_name} is from model {tags[0]}, which is neither shipped nor a run of this "
            "store. To check it for leakage, pass its file as `model`.",
            code="unknown_model",
        )
    return match


def _is_training_cell(predictor: Predictor, join: TableJoin) -> bool:
    """Test whether the card has the cell line's name, or its numbers of pairs and positives."""
    card = predictor.card
    counts = len(join.pairs), int(join.pairs.labels.sum())
    return any(is_same_cell_line(name, join.cell.name) for name in card.trained_on) or any(
        np.allclose((row["pairs"], row["positives"]), counts, rtol=_MAX_COUNT_DIFFERENCE)
        for row in card.held_out_metrics
    )


def _is_other_species(predictor: Predictor, join: TableJoin) -> bool:
    assemblies = predictor.card.assembly, join.cell.record.assembly
    return len({get_assembly(name).species for name in assemblies if name} - {None}) > 1


def trace_provenance(
    store: Store, joins: Sequence[TableJoin], path: FilePath | None
) -> ModelProvenance | None:
    """Find the scores' model by its digest: `path`, a shipped model or a run of `store`."""
    predictor = _find_predictor(store, joins[0], path)
    if not predictor:
        return None
    trained_on = predictor.card.trained_on if predictor.card.spec.uses_labels else ()
    folds: dict[str, IntArray] = {}
    unverified_cells = []
    for join in joins if trained_on else ():
        if _is_other_species(predictor, join):
            continue
        is_held_out = predictor.find_held_out_pairs(join.pairs)
        fold = np.where(is_held_out.any(axis=0), is_held_out.argmax(axis=0), TRAINING)
        if is_held_out.any() or _is_training_cell(predictor, join):
            folds[join.cell.name] = fold.astype(np.int16)
        else:
            unverified_cells.append(join.cell.name)
        if is_held_out.any() and (training_count := (fold == TRAINING).sum()):
            log_info(
                f"Excluding {training_count:,} pairs of cell line {join.cell.name!r} on "
                f"chromosomes that model {predictor.name!r} was trained on.",
                code="training_pairs_excluded",
            )
    record = ScoringModel(
        predictor.name, predictor.card.digest, trained_on, tuple(unverified_cells)
    )
    return ModelProvenance(record, folds)
