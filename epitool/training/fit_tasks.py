"""Fit tasks: training or tuning one model on a split's training folds.

A task is picklable, so a cluster worker can run it. Its result is cached in the store by key.
"""

import contextlib
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from epitool import registry
from epitool.errors import require
from epitool.evaluation.metrics import compute_auprc
from epitool.evaluation.splits import get_training_mask
from epitool.genome import FloatArray
from epitool.models.base import Examples, FitContext, Model, load_model_class, make_validation_masks
from epitool.models.user_model import UserModel
from epitool.predictor.predictor import score_member
from epitool.registry import ModelConfig, ModelSpec
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info
from epitool.store.entry import StagedEntry, build_concurrent_modification_error
from epitool.store.records import FITS, FitRecord, TuningTrial
from epitool.store.runs import StoredFit, write_fit_scores
from epitool.store.store import Store
from epitool.training.training_data import SHARDS_VERSION, TrainingData

_INNER_FOLD_COUNT = 3
_SCORING_BLOCK_PAIRS = 10_000
# PyTorch's random state is global, so a multithreaded worker trains one network at a time.
_SERIAL_FIT_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class FitTask:
    store_path: str
    config: ModelConfig
    data: TrainingData
    fold: int | None  # the held-out fold; None fits on all the data
    description: str  # for messages
    purpose: Literal["final", "pretraining", "trial"] = "final"
    pretraining: "FitTask | None" = None
    trials: tuple["FitTask", ...] = ()
    tree_counts: tuple[int, ...] = ()  # at which a trial is evaluated
    device: str = "auto"
    negative_fraction: float = 1  # sampling rate of the training negatives
    user_model: UserModel | None = None
    initial_fit: StoredFit | None = None  # whose weights are fine-tuned

    @property
    def spec(self) -> ModelSpec:
        return registry.MODELS[self.config.model]

    @property
    def model_name(self) -> str:
        return self.user_model.name if self.user_model else self.config.model

    @property
    def prerequisites(self) -> tuple["FitTask", ...]:
        return (self.pretraining,) if self.pretraining else self.trials

    @property
    def uses_shards(self) -> bool:
        return self.spec.has_network_settings and self.config.network.augment_epochs > 0

    @property
    def required_tracks(self) -> tuple[str, ...]:
        if self.config.uses_track_dropout:
            return self.spec.required_track_roles
        return self.data.feature_sets[0].record.tracks if self.data.feature_sets else ()

    @cached_property
    def key(self) -> str:
        config = self.config
        settings = self.spec.get_non_default_settings(config.settings)
        shards_version = SHARDS_VERSION if self.uses_shards else None
        return compute_digest(
            [config.model, config.version, settings, config.seed, config.uses_track_dropout],
            *self.data.key_parts,
            [self.fold, self.purpose, self.tree_counts, shards_version],
            [fit.key for fit in self.prerequisites],
            *([self.negative_fraction] if self.negative_fraction < 1 else []),
            *([self.user_model.digest] if self.user_model else []),
            *([self.initial_fit.content_digest] if self.initial_fit else []),
        )


def run_tuning_trial(
    config: ModelConfig, examples: Examples, tree_counts: tuple[int, ...]
) -> TuningTrial:
    """Cross-validate the depth of `config` within `examples`, at each of the `tree_counts`."""
    labels = examples.pairs.labels
    model_class = load_model_class(config.model)
    masks = make_validation_masks(examples, _INNER_FOLD_COUNT)
    masks = [mask for mask in masks if 0 < labels[mask].sum() < mask.sum()]
    require(
        masks,
        "`tune` requires positives and negatives in at least two training folds or loci.",
        code="single_class",
    )
    auprcs = []
    for mask in masks:
        stages = model_class.compute_staged_scores(
            config, examples[~mask], examples[mask], tree_counts
        )
        auprcs.append([compute_auprc(labels[mask], scores) or 0.0 for scores in stages])
    return TuningTrial(config.trees.depth, tree_counts, tuple(np.mean(auprcs, axis=0).tolist()))


def select_tuned_config(config: ModelConfig, trials: Sequence[TuningTrial]) -> ModelConfig:
    """Set the tree count and depth with the best AUPRC. Ties go to the smaller model."""
    if not trials:
        return config
    _, tree_count, depth = min(
        (-auprc, tree_count, trial.depth)
        for trial in trials
        for tree_count, auprc in zip(trial.tree_counts, trial.auprc)
    )
    return replace(config, settings=replace(config.trees, trees=tree_count, depth=depth))


def _score_held_out(model: Model, fit: FitTask, examples: Examples) -> FloatArray:
    """Compute scores and thresholds, (2, pairs). Blocks avoid a copy of the fold's features."""
    rows = np.flatnonzero(examples.fold == fit.fold)
    block_count = 1 if examples.features is None else len(rows) // _SCORING_BLOCK_PAIRS + 1
    blocks = np.array_split(rows, block_count)
    return np.hstack([score_member(model, examples[rows], fit.required_tracks) for rows in blocks])


def _get_training_chromosomes(
    training: Examples, pretrained: StoredFit | None
) -> tuple[str, ...] | None:
    """Get the chromosomes of training and pre-training, or None if either are unknown."""
    pretraining_chromosomes = pretrained.record.chromosomes if pretrained else ()
    if not training.pairs.has_coordinates or pretraining_chromosomes is None:
        return None
    return tuple(sorted(training.pairs.get_chromosomes().union(pretraining_chromosomes)))


def _train_model(
    store: Store, fit: FitTask, examples: Examples, staged: StagedEntry[FitRecord]
) -> FitRecord:
    assert examples.fold is not None
    mask = get_training_mask(examples.fold, fit.fold)
    if fit.negative_fraction < 1:
        rng = np.random.default_rng(fit.config.seed)
        mask &= (rng.random(len(mask)) < fit.negative_fraction) | (examples.pairs.labels == 1)
    training = examples if mask.all() else examples[mask]
    if fit.purpose == "trial":
        return FitRecord(fit.config, trial=run_tuning_trial(fit.config, training, fit.tree_counts))

    trials = [store.get(FITS, trial.key).record.trial for trial in fit.trials]
    config = select_tuned_config(fit.config, [trial for trial in trials if trial])
    pretrained = store.get(FITS, fit.pretraining.key) if fit.pretraining else fit.initial_fit
    shards = None
    if fit.uses_shards:
        settings = config.network
        shards = fit.data.load_shard_rows(
            store, fit.fold, mask, settings.augment_mode, settings.reverse_complement, config.seed
        )
    context = FitContext(
        fit.description,
        fit.device,
        store.get_checkpoint_directory(fit.key),
        pretrained.get_verified_directory() if pretrained else None,
        shards,
        fit.user_model.factory if fit.user_model else None,
    )
    model = load_model_class(config.model).fit(config, training, context)
    model.save(staged.directory)
    if fit.purpose == "final" and fit.fold is not None:
        write_fit_scores(staged, *_score_held_out(model, fit, examples))
    return FitRecord(
        config,
        msgspec.to_builtins(model.state),
        model.threshold,
        _get_training_chromosomes(training, pretrained),
        tuple(model.history),
        pretrained.record.history if pretrained else (),
    )


class ExampleLoader:
    """A thread-safe cache of the last examples loaded, which a run's consecutive folds share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cache: dict[str, Examples] = {}

    def load(self, store: Store, fit: FitTask) -> Examples:
        needs_sequence = fit.spec.reads_sequence
        needs_samples = fit.config.uses_track_dropout and fit.spec.dropout_needs_samples
        key = compute_digest(*fit.data.key_parts, needs_sequence, needs_samples)
        with self._lock:
            if key not in self._cache:
                self._cache.clear()
                self._cache[key] = fit.data.load_examples(store, needs_sequence, needs_samples)
            return self._cache[key]


def execute_fit(fit: FitTask, loader: ExampleLoader | None = None) -> None:
    """Run the fit and publish it, unless it is cached. Idempotent, also when run concurrently."""
    with (
        _SERIAL_FIT_LOCK if fit.spec.fits_serially else contextlib.nullcontext(),
        Store(fit.store_path) as store,
        store.lock("models", fit.key, fit.description),
    ):
        if not store.find(FITS, fit.key):
            for source in fit.data.sources:
                current = store.find(source.kind, source.name)
                if not current or current.content_digest != source.content_digest:
                    raise build_concurrent_modification_error(source.name)
            examples = (loader or ExampleLoader()).load(store, fit)
            with store.stage_entry(FITS, fit.key) as staged:
                store.publish(staged.finalize(fit.key, _train_model(store, fit, examples, staged)))
        elif fit.purpose == "pretraining":
            log_info(f"Cache hit: {fit.description} is already complete.", code="cache_hit")
        shutil.rmtree(store.get_checkpoint_directory(fit.key), ignore_errors=True)
