"""Run plans: the fit tasks of one run, its default name and card, and checks before training."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from epitool.errors import UserError, require
from epitool.evaluation.splits import get_training_mask
from epitool.features.base import list_sources, match_columns, match_tracks, merge_columns
from epitool.genome.assemblies import resolve_assembly
from epitool.predictor.card import ModelCard, Population
from epitool.registry import ModelSpec, TreeParameters, apply_overrides, format_input_names
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_warning
from epitool.sample.optional_inputs import INPUT_SPECS
from epitool.settings import Training, TreeSettings
from epitool.store.cells import CellLine, read_labels, read_pairs
from epitool.store.entry import Entry
from epitool.store.feature_sets import get_feature_set, has_feature_set
from epitool.store.records import FITS, InitialModel
from epitool.store.runs import HeldOutScores, read_fit_scores
from epitool.store.store import Store
from epitool.training.fit_tasks import FitTask
from epitool.training.training_data import TrainingData


@dataclass(frozen=True)
class RunPlan:
    name_components: tuple[str, ...]  # of the default run name, after the model name
    protocol: str
    fits: tuple[FitTask, ...]  # one per held-out fold
    full_fit: FitTask | None = None  # on all the data
    initial_model: InitialModel | None = None  # if it is fine-tuned

    @classmethod
    def from_fits(
        cls, name_components: tuple[str, ...], protocol: str, fits: Sequence[FitTask]
    ) -> "RunPlan":
        fold_fits = tuple(fit for fit in fits if fit.fold is not None)
        full_fit = next((fit for fit in fits if fit.fold is None), None)
        return cls(name_components, protocol, fold_fits, full_fit)

    @property
    def data(self) -> TrainingData:
        return self.fits[0].data

    @property
    def final_fits(self) -> tuple[FitTask, ...]:
        return (*self.fits, self.full_fit) if self.full_fit else self.fits

    @property
    def all_fits(self) -> list[FitTask]:
        return [task for fit in self.final_fits for task in (fit, *fit.prerequisites)]

    @property
    def all_fit_keys(self) -> tuple[str, ...]:
        initial_keys = (fit.initial_fit.key for fit in self.final_fits if fit.initial_fit)
        return (*(fit.key for fit in self.all_fits), *initial_keys)

    @property
    def trained_on(self) -> list[CellLine]:
        return list({cell.name: cell for fit in self.all_fits for cell in fit.data.cells}.values())

    @property
    def sources(self) -> list[Entry[Any]]:
        return [source for fit in self.all_fits for source in fit.data.sources]

    @property
    def key(self) -> str:
        return compute_digest(
            self.protocol, self.data.cell_names, [fit.key for fit in self.final_fits]
        )

    def resolve_assembly(self) -> str | None:
        return resolve_assembly({cell.name: cell.record.assembly for cell in self.trained_on})

    def build_card(self) -> ModelCard:
        """Build the card without its members, which are added when the run is loaded."""
        fit = self.fits[0]
        records = [feature_set.record for feature_set in self.data.feature_sets]
        tracks: list[str] = []
        for record in records:
            matches = match_tracks(record.tracks, tracks)
            tracks += [track for track in record.tracks if track not in matches]
        required_tracks = tuple(match_tracks(fit.required_tracks, tracks).values())
        has_sites = any(record.has_ctcf_sites for record in records)
        input_names = records[0].inputs if records else ()
        population: Population | None = "table"
        if fit.spec.is_baseline or not fit.spec.uses_labels:
            population = None
        if fit.spec.is_calibrated and self.data.has_negative_rates:
            population = "candidates"
        distances = _compute_distance_range(self.trained_on) if fit.spec.uses_labels else None
        return ModelCard(
            config=fit.config,
            target=self.data.cells[0].record.target,
            lengths=self.data.cells[0].record.lengths,
            trained_on=tuple(cell.name for cell in self.trained_on),
            assembly=self.resolve_assembly(),
            features=records[0].set_name if records else None,
            feature_version=records[0].version if records else 1,
            columns=merge_columns(record.columns for record in records),
            required_tracks=required_tracks,
            optional_tracks=tuple(track for track in tracks if track not in required_tracks),
            oriented=None if not records or (has_sites and _drops_ctcf_sites(fit)) else has_sites,
            ubiquitous_genes=records[0].ubiquitous_genes if records else None,
            inputs=tuple(name for name in input_names if not INPUT_SPECS[name].has_default),
            population=population,
            training_distances=distances,
            fine_tuned_from=self.initial_model.name if self.initial_model else "",
            factory_digest=fit.user_model.digest if fit.user_model else "",
        )

    def read_held_out_scores(self, store: Store) -> dict[str, HeldOutScores]:
        """Assemble each cell line's held-out scores from the stored fits."""
        cell_folds = [self.data.split.folds[name] for name in self.data.cell_names]
        fold = np.concatenate(cell_folds)
        score, threshold = np.full((2, len(fold)), np.nan)
        for fit in self.fits:
            mask = fold == fit.fold
            score[mask], threshold[mask] = read_fit_scores(store.get(FITS, fit.key))
        offsets = np.cumsum(list(map(len, cell_folds)))[:-1]
        arrays = cell_folds, np.split(score, offsets), np.split(threshold, offsets)
        return dict(zip(self.data.cell_names, map(HeldOutScores, *arrays)))


def _compute_distance_range(cells: Sequence[CellLine]) -> tuple[int, int] | None:
    """Compute the minimum and maximum distance of the intrachromosomal pairs, if known."""
    if not all(cell.record.has_coordinates for cell in cells):
        return None
    distances = np.concatenate([read_pairs(cell).compute_distances() for cell in cells])
    distances = distances[np.isfinite(distances)]
    return (int(distances.min()), int(distances.max())) if len(distances) else None


def _drops_ctcf_sites(fit: FitTask) -> bool:
    return fit.config.uses_track_dropout and fit.spec.drops_ctcf_sites


def resolve_tree_parameters(spec: ModelSpec, settings: TreeSettings) -> TreeParameters | None:
    """Apply `settings` to the model's defaults, or return None if it has no tree parameters."""
    if isinstance(spec.defaults, TreeParameters):
        return apply_overrides(spec.defaults, settings)
    return None


def add_tuning_trials(fit: FitTask, settings: TreeSettings) -> FitTask:
    """Add a trial per depth if `settings.tune`. An explicit tree count or depth is not tuned."""
    if not settings.tune:
        return fit
    if not (grid := fit.spec.tuning_grid):
        raise UserError(
            f"`tune` does not apply to model {fit.spec.name!r}, which has no tuning grid.",
            code="conflicting_options",
        )
    tree_counts = (settings.trees,) if settings.trees else grid.tree_counts
    trials = []
    for depth in (settings.depth,) if settings.depth else grid.depths:
        parameters = structs.replace(fit.config.trees, trees=tree_counts[-1], depth=depth)
        config = structs.replace(fit.config, settings=parameters)
        trials.append(replace(fit, config=config, purpose="trial", tree_counts=tree_counts))
    return replace(fit, trials=tuple(trials))


def get_run_name_components(
    data: TrainingData, training: Training, seed: int, *variant: str
) -> tuple[str, ...]:
    """Get the cell line, variant, split, seed and "all-data". Default values are empty."""
    cell = data.cell_names[0] if len(data.cell_names) == 1 and "pooled" not in variant else ""
    split = data.split.name if training.split and data.split.name != "chromosome" else ""
    seed_suffix = f"seed{seed}" if seed or training.repeats > 1 else ""
    return (cell, *variant, split, seed_suffix, "all-data" if training.all_data else "")


def build_run_names(plans: Sequence[RunPlan], name: str | None) -> list[str]:
    """Name each run. With several plans, `name` is a prefix to the components that differ."""
    names = [(plan.fits[0].model_name, *plan.name_components) for plan in plans]
    if name:
        is_distinct = [len(set(values)) > 1 for values in zip(*names)]
        names = [(name, *itertools.compress(components, is_distinct)) for components in names]
    return ["-".join(filter(None, components)) for components in names]


def check_class_counts(plans: Sequence[RunPlan]) -> None:
    """Require both classes in the training folds of every fit, before any of them runs."""
    fits = [fit for plan in plans for fit in plan.all_fits if fit.purpose != "trial"]
    cells = {cell.name: cell for fit in fits for cell in fit.data.cells}
    cell_labels = {name: read_labels(cell) for name, cell in cells.items()}
    for fit in fits:
        labels = np.concatenate([cell_labels[name] for name in fit.data.cell_names])
        fold = np.concatenate([fit.data.split.folds[name] for name in fit.data.cell_names])
        names = ", ".join(fit.data.cell_names)
        fold_name = f"fold {fit.fold} of split {fit.data.split.name!r}"
        negatives, positives = np.bincount(labels[get_training_mask(fold, fit.fold)], minlength=2)
        require(
            (positives and negatives) or not fit.spec.uses_labels,
            f"Training requires both classes, but without {fold_name}, {names} has {positives} "
            f"positives and {negatives} negatives. Use another `fold` or `split`, or more data.",
            code="single_class",
        )
        if fit.spec.is_expensive and fit.purpose == "final" and fit.fold is not None:
            negatives, positives = np.bincount(labels[fold == fit.fold], minlength=2)
            if not (positives and negatives):
                log_warning(
                    f"In {fold_name}, {names} has {positives} positives and {negatives} negatives, "
                    "so its AUROC and AUPRC will be undefined.",
                    code="single_class",
                )


def check_cell_line_compatibility(plan: RunPlan) -> None:
    """Require that one model can train on the plan's cell lines, and then score each of them."""
    fit = plan.fits[0]
    plan.resolve_assembly()
    targets = {cell.record.target: cell.name for cell in plan.trained_on}
    summary = " and ".join(f"{name!r} has target {target!r}" for target, name in targets.items())
    require(
        len(targets) == 1,
        f"One model requires one target, but {summary}. "
        "Select the cell lines with `cells` and `pretrain_cells`.",
        code="target_mismatch",
    )
    require(
        set(targets) <= set(fit.spec.targets),
        f"Model {fit.spec.name!r} requires target {' or '.join(map(repr, fit.spec.targets))}, but "
        f"{summary}. If that is wrong, convert the table again with `target`.",
        code="target_mismatch",
    )
    records = {cell.name: s.record for cell, s in zip(plan.data.cells, plan.data.feature_sets)}
    cell_by_has_sites = {record.has_ctcf_sites: name for name, record in records.items()}
    require(
        len(cell_by_has_sites) < 2 or _drops_ctcf_sites(fit),
        f"The features of {cell_by_has_sites.get(True)!r} have CTCF orientation, but those of "
        f"{cell_by_has_sites.get(False)!r} do not. Compute both with the same `ctcf_sites` or "
        "`genome`.",
        code="ctcf_sites_mismatch",
    )
    require(
        len({record.ubiquitous_genes for record in records.values()}) < 2,
        f"The features of {', '.join(records)} have different gene classes. "
        "Compute them with the same `gene_classes`.",
        code="gene_classes_mismatch",
    )
    input_names = {name for record in records.values() for name in record.inputs}
    input_names -= {name for name, spec in INPUT_SPECS.items() if spec.has_default}
    for name, record in records.items():
        missing_inputs = sorted(input_names - set(record.inputs))
        require(
            not missing_inputs,
            f"The features of {name!r} lack {format_input_names(missing_inputs)}, unlike those of "
            "another cell line. Compute all with the same inputs.",
            code="input_mismatch",
        )
    if len(records) > 1 and not fit.config.uses_track_dropout:
        columns = merge_columns(record.columns for record in records.values())
        for name, record in records.items():
            indices = match_columns(columns, record.columns)
            missing = list_sources(column for column, index in zip(columns, indices) if index < 0)
            require(
                not missing,
                f"Model {fit.spec.name!r} requires the same tracks in every cell line, but "
                f"{name!r} lacks {', '.join(missing[:20])}. Compute the features from the tracks "
                "that they share.",
                code="missing_tracks",
            )


def find_missing_input(
    store: Store, cell: CellLine, spec: ModelSpec, features: str | None
) -> str | None:
    """Describe the input that the baseline requires and `cell` lacks, or return None."""
    if spec.input_type == "coordinates" and not cell.record.has_coordinates:
        return "coordinates"
    if spec.input_type != "features":
        return None
    if not features or not has_feature_set(store, cell, features):
        return f"{features or 'any'} features; run `compute_features()` first"
    regions = {column.region for column in get_feature_set(store, cell, features).record.columns}
    if spec.regions and not regions & set(spec.regions):
        return f"{' or '.join(spec.regions)} columns in its {features} features"
    return None


def plan_baseline(
    store: Store,
    data: TrainingData,
    spec: ModelSpec,
    features: str | None,
    folds: Sequence[int | None],
    training: Training = Training(),
    seed: int = 0,
    trees: TreeSettings = TreeSettings(),
    track_dropout: bool = False,
) -> RunPlan:
    """Plan a baseline's run. `features` and `trees` apply only if it reads features.

    With `track_dropout` it also scores pairs that lack a track, as a run with track dropout does.
    """
    if spec.input_type == "features" and features:
        feature_sets = tuple(get_feature_set(store, cell, features) for cell in data.cells)
        data = TrainingData(data.cells, data.split, feature_sets)
    else:
        features = ""
        trees = TreeSettings()
    config = spec.create_config(resolve_tree_parameters(spec, trees), seed)
    config = structs.replace(config, uses_track_dropout=track_dropout or config.uses_track_dropout)
    fits = [
        FitTask(str(store.path), config, data, fold, f"{spec.name}, fold {fold}") for fold in folds
    ]
    name_components = get_run_name_components(
        data, training, seed, features, "tuned" if trees.tune else ""
    )
    return RunPlan.from_fits(
        name_components, "single", [add_tuning_trials(fit, trees) for fit in fits]
    )
