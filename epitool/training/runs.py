"""Creation of runs: executing the uncached fits, and publishing their held-out scores by name."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from epitool.errors import require
from epitool.formats.rows import RowList, ScoreRow
from epitool.runtime.progress import log_info, log_warning
from epitool.settings import Training
from epitool.store.entry import Entry, get_dependency_digests
from epitool.store.names import build_name_conflict_error, check_name
from epitool.store.records import FITS, RUNS, RunRecord
from epitool.store.removal import remove_unused_fits
from epitool.store.runs import HeldOutScores, Run, find_missing_fits, get_fold_fits, write_held_out
from epitool.store.store import Store
from epitool.training.executors import create_progress_group, run_fits
from epitool.training.held_out_scores import summarize_run
from epitool.training.plans import RunPlan, build_run_names, check_class_counts


@dataclass(frozen=True)
class RunName:
    text: str
    is_explicit: bool  # whether the user chose it; a default name that exists gets a number
    replace: bool


def find_cached_run(store: Store, name: RunName, is_match: Callable[[Run], bool]) -> Run | None:
    """Find a current, matching run. Raise UserError if another run has the explicit `name`."""
    named_run = store.find(RUNS, check_name("run", name.text))
    candidates = [named_run] if named_run else []
    if not name.is_explicit:
        candidates += store.list_entries(RUNS)
    for run in candidates:
        if is_match(run) and not store.get_stale_reason(run):
            return run
    if name.is_explicit and named_run and not name.replace:
        raise build_name_conflict_error(named_run)
    return None


def log_cache_hit(runs: Sequence[Run]) -> None:
    if runs:
        names = ", ".join(run.name for run in runs)
        log_info(
            f"Cache hit: reusing {names}, with the same inputs and settings.", code="cache_hit"
        )


def publish_run(
    store: Store,
    name: RunName,
    key: str,
    record: RunRecord,
    held_out: Sequence[HeldOutScores],
    sources: Sequence[Entry[Any]],
) -> Run:
    """Publish a run under `name`, or under the first free numbered variant of a default name."""
    with store.lock("runs", "names"):
        for number in itertools.count(1):
            candidate = f"{name.text}-{number}" if number > 1 else name.text
            existing = store.find(RUNS, candidate)
            if existing and existing.key == key and not store.get_stale_reason(existing):
                return existing
            if not existing or name.replace:
                break
            if name.is_explicit:
                raise build_name_conflict_error(existing)
        with store.stage_entry(RUNS, candidate) as staged:
            write_held_out(staged, held_out)
            run = store.publish(staged.finalize(key, record, get_dependency_digests(sources)))
    if existing:
        remove_unused_fits(store, existing.record.all_fit_keys)
    return run


def _publish_plan(store: Store, plan: RunPlan, name: RunName) -> Run:
    record = RunRecord(
        cells=plan.data.cell_names,
        split=plan.data.split.name,
        folds=tuple(fit.fold for fit in plan.fits if fit.fold is not None),
        card=plan.build_card(),
        protocol=plan.protocol,
        fold_fit_keys=tuple(fit.key for fit in plan.fits),
        full_fit_key=plan.full_fit.key if plan.full_fit else None,
        all_fit_keys=plan.all_fit_keys,
        initial_model=plan.initial_model,
    )
    held_out = list(plan.read_held_out_scores(store).values())
    return publish_run(store, name, plan.key, record, held_out, plan.sources)


def _find_plan_run(store: Store, plan: RunPlan, name: RunName) -> Run | None:
    key = plan.key
    return find_cached_run(store, name, lambda run: run.key == key)


def create_runs(store: Store, plans: Sequence[RunPlan], training: Training) -> list[Run]:
    """Get a run per plan, executing the fits that are not cached."""
    names = [
        RunName(text, bool(training.name), training.replace)
        for text in build_run_names(plans, training.name)
    ]
    runs: dict[int, Run] = {}
    for index, plan in enumerate(plans):
        for fit in plan.all_fits:
            store.acquire_lease(FITS, fit.key)
        run = _find_plan_run(store, plan, names[index])
        if run and find_missing_fits(store, run):
            log_warning(f"Refitting a missing model of run {run.name!r}.", code="missing_fit")
            names[index] = RunName(run.name, is_explicit=True, replace=False)
        elif run:
            runs[index] = run
    log_cache_hit(list(runs.values()))

    pending = [index for index in range(len(plans)) if index not in runs]
    check_class_counts([plans[index] for index in pending])
    publishes_each_run = plans[0].fits[0].spec.is_expensive and not training.cluster
    batches = [[index] for index in pending] if publishes_each_run else [pending]
    progress = create_progress_group(store, [fit for i in pending for fit in plans[i].final_fits])
    for batch in batches:
        fits = [fit for index in batch for fit in plans[index].final_fits]
        run_fits(fits, training.cluster, progress)
        for index in batch:
            runs[index] = _publish_plan(store, plans[index], names[index])
    return [runs[index] for index in range(len(plans))]


def summarize_runs(store: Store, runs: Sequence[Run], is_tuned: bool) -> RowList[ScoreRow]:
    """Get the runs' metrics and, if `is_tuned`, log the parameters that tuning selected."""
    for run in runs:
        if is_tuned and run.record.card and run.record.card.spec.tuning_grid:
            choices = []
            for fold, fit in get_fold_fits(store, run).items():
                parameters = fit.record.config.trees
                choices.append(
                    f"{parameters.trees} trees of depth {parameters.depth} in fold {fold}"
                )
            log_info(f"Tuning of {run.name} selected {', '.join(choices)}.", code="tuning_result")
    return RowList.from_dicts(row for run in runs for row in summarize_run(store, run))


def select_current_runs(store: Store, names: Sequence[str]) -> list[Run]:
    """Get the named runs, which must not be stale, or by default every run that is not stale."""
    runs = []
    for run in store.select(RUNS, names):
        if reason := store.get_stale_reason(run):
            message = f"Run {run.name!r} is stale: {reason}."
            require(not names, f"{message} Create it again.", code="stale_entry")
            log_warning(f"{message} Skipping it.", code="stale_entry")
        else:
            runs.append(run)
    require(runs, "Every run is stale. Create them again.", code="stale_entry")
    return runs
