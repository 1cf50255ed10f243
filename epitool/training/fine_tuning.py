"""Fine-tuning: the initial weights of each fit, and the record of what they were trained on."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from epitool import registry
from epitool.errors import require
from epitool.genome.pairs import Pairs
from epitool.predictor.card import ModelCard
from epitool.registry import NetworkParameters
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_warning
from epitool.settings import NetworkSettings
from epitool.store.cells import CellLine, read_pairs
from epitool.store.records import FITS, FitRecord, InitialFit, InitialModel
from epitool.store.runs import StoredFit, get_stored_fit
from epitool.store.store import Store
from epitool.training.fit_tasks import FitTask
from epitool.training.plans import RunPlan
from epitool.training.predictors import ResolvedModel, check_window_lengths_match

_ARCHITECTURE_SETTINGS = ("kernels", "kernel_width", "pool", "dense")


def get_fine_tuning_defaults(
    card: ModelCard, network: NetworkSettings, freeze: bool
) -> NetworkParameters:
    """Get the initial model's sizes and optimizer settings, with the schedule of fine-tuning."""
    initial = card.config.network
    for name in _ARCHITECTURE_SETTINGS:
        require(
            getattr(network, name) in (None, getattr(initial, name)),
            f"The weights in `init` have `{name}={getattr(initial, name)}`. Omit `{name}`.",
            code="conflicting_options",
        )
    inherited = (*_ARCHITECTURE_SETTINGS, "dropout", "learning_rate", "l2", "batch_size")
    values = {name: getattr(initial, name) for name in inherited}
    return NetworkParameters(**values, epochs=registry.FINE_TUNING_EPOCHS, frozen=freeze)


def check_initial_model(initial: ResolvedModel, cells: Sequence[CellLine]) -> None:
    """Check the window lengths, and that the weights load, before any fit starts."""
    for cell in cells:
        check_window_lengths_match(initial.predictor, cell)
    if initial.predictor.card.spec.is_user_defined:
        initial.predictor.load_member(0)


def _import_member(store: Store, initial: ResolvedModel, index: int) -> StoredFit:
    """Get a member as a stored fit. One from a file is copied, so that any worker can read it."""
    if initial.run:
        key = initial.run.record.member_fit_keys[index]
        store.acquire_lease(FITS, key)
        return get_stored_fit(store, initial.run, key)
    card = initial.predictor.card
    member = card.members[index]
    key = compute_digest("imported", card.config, member)
    store.acquire_lease(FITS, key)
    with store.lock("models", key):
        if fit := store.find(FITS, key):
            return fit
        with (
            initial.predictor.open_member_directory(index) as directory,
            store.stage_entry(FITS, key) as staged,
        ):
            for filename in member.files:
                shutil.copyfile(directory / filename, staged.directory / filename)
            record = FitRecord(card.config, member.state, member.threshold, member.chromosomes)
            return store.publish(staged.finalize(key, record))


def _select_member(initial: ResolvedModel, fit: FitTask) -> int:
    """Select the member that saw the least of the fit's held-out fold, and warn if it saw any."""
    if fit.fold is None:
        return 0
    split = fit.data.split
    record = initial.run.record if initial.run else None
    if record and record.split == split.name and fit.fold in record.member_folds:
        return record.member_folds.index(fit.fold)
    held_out = [read_pairs(cell)[split.folds[cell.name] == fit.fold] for cell in fit.data.cells]
    is_held_out = initial.predictor.find_held_out_pairs(Pairs.concatenate(held_out))
    index = int(is_held_out.sum(1).argmax())
    if not is_held_out[index].all():
        log_warning(
            f"Model {initial.predictor.name!r} may have been trained on regions in fold {fit.fold} "
            f"of split {split.name!r}, which would inflate the held-out scores. Audit the new run.",
            code="initial_model_overlap",
        )
    return index


def add_initial_weights(store: Store, plan: RunPlan, initial: ResolvedModel) -> RunPlan:
    """Start each fit of `plan` from a member of `initial`."""
    card = initial.predictor.card
    run = initial.run
    fits = []
    initial_fits = []
    for fit in plan.final_fits:
        index = _select_member(initial, fit)
        stored = _import_member(store, initial, index)
        # The layers must be those of the version that the weights are from.
        config = structs.replace(fit.config, version=card.config.version)
        fits.append(replace(fit, config=config, initial_fit=stored))
        source_fold = run.record.member_folds[index] if run else None
        initial_fits.append(InitialFit(fit.fold, source_fold, stored.record.chromosomes))
    record = InitialModel(
        name=run.name if run else Path(initial.predictor.name).name,
        run_digest=run.content_digest if run else None,
        assembly=None if card.fine_tuned_from else card.assembly,
        fits=tuple(initial_fits),
    )
    return replace(
        RunPlan.from_fits(plan.name_components, plan.protocol, fits), initial_model=record
    )
