"""What the initial model of a fine-tuned run was trained on."""

from dataclasses import dataclass

import numpy as np

from epitool.evaluation.splits import get_training_mask
from epitool.genome import BoolArray
from epitool.genome.assemblies import get_assembly
from epitool.genome.pairs import Pairs
from epitool.store.cells import CellLine
from epitool.store.records import CELLS, RUNS, InitialModel
from epitool.store.store import Store
from epitool.training.splits import open_split


@dataclass(frozen=True)
class TrainingSet:
    cell: CellLine
    mask: BoolArray  # of its training pairs


def list_initial_training_sets(
    store: Store, initial: InitialModel, fold: int | None, assembly: str | None
) -> list[TrainingSet] | None:
    """List the pairs behind the initial weights of `fold`, through any earlier fine-tuning.

    Return None if any are unavailable or not in `assembly`: the weights are from a model file, or
    from a run that has since been replaced, removed or made stale.
    """
    run = store.find(RUNS, initial.name) if initial.run_digest else None
    if not run or run.content_digest != initial.run_digest or store.get_stale_reason(run):
        return None
    record = run.record
    cells = [store.get(CELLS, name) for name in record.trained_on]
    if len({assembly, *(cell.record.assembly for cell in cells)} - {None}) > 1:
        return None
    source_fold = initial.get_fit(fold).source_fold
    folds = open_split(store, record.split, cells).folds
    sets = [TrainingSet(cell, get_training_mask(folds[cell.name], source_fold)) for cell in cells]
    if not record.initial_model:
        return sets
    earlier = list_initial_training_sets(store, record.initial_model, source_fold, assembly)
    return None if earlier is None else [*sets, *earlier]


def find_pairs_on_initial_chromosomes(
    initial: InitialModel, fold: int, pairs: Pairs, assembly: str | None
) -> BoolArray | None:
    """Mask the pairs on a training chromosome of the initial weights. None if that is unknown."""
    species = {get_assembly(name).species for name in (assembly, initial.assembly) if name}
    if len(species - {None}) > 1:
        return np.zeros(len(pairs), bool)
    chromosomes = initial.get_fit(fold).chromosomes
    if chromosomes is None or not pairs.has_coordinates:
        return None
    enhancer, promoter = (
        anchor.pair_intervals.is_on_chromosomes(chromosomes) for anchor in pairs.anchors
    )
    return enhancer | promoter
