"""train: fit a model per cell line, or one on all of them, with optional pre-training."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from msgspec import structs

from epitool import registry
from epitool.errors import UserError, require, require_choice
from epitool.formats.files import FilePath
from epitool.formats.rows import RowList, ScoreRow
from epitool.ingest.cell_lines import select_labelled_cells
from epitool.models.user_model import ModelArgument, UserModel, resolve_user_model
from epitool.registry import (
    EPOCHS_AFTER_PRETRAINING,
    IMPORTED,
    PRETRAIN_EPOCHS,
    Hyperparameters,
    ModelSpec,
    NetworkParameters,
    apply_overrides,
)
from epitool.settings import PROTOCOLS, NetworkSettings, Training, TreeSettings, to_tuple
from epitool.store.cells import CellLine
from epitool.store.feature_sets import FeatureSet, get_feature_set, has_feature_set
from epitool.store.records import CELLS
from epitool.store.store import Store, StorePath
from epitool.training import fine_tuning
from epitool.training.fit_tasks import FitTask
from epitool.training.plans import (
    RunPlan,
    add_tuning_trials,
    check_cell_line_compatibility,
    get_run_name_components,
    resolve_tree_parameters,
)
from epitool.training.predictors import ResolvedModel, bind_user_model, open_model, require_network
from epitool.training.runs import create_runs, summarize_runs
from epitool.training.splits import choose_folds, open_split
from epitool.training.training_data import (
    TrainingData,
    check_augment_mode,
    check_window_lengths,
    require_numeric_features,
)

# A user's module defines these itself.
_BUILTIN_NETWORK_SETTINGS = ("kernels", "kernel_width", "pool", "dense", "dropout", "l2")


def _resolve_model(
    model: ModelArgument | None, initial: ResolvedModel | None
) -> tuple[ModelSpec, UserModel | None]:
    """Resolve a name or a user's model. By default, use the `initial` one's, or else the CNN."""
    user_model = None
    if model is None:
        spec = initial.predictor.card.spec if initial else registry.MODELS["cnn"]
    elif isinstance(model, str) and ":" not in model:
        require_choice("model", model, [*registry.list_builtin_models(), "package.module:factory"])
        spec = registry.MODELS[model]
    else:
        user_model = resolve_user_model(model)
        spec = user_model.spec
    if initial:
        predictor = initial.predictor
        require_network(predictor, "`init`")
        require(
            spec is predictor.card.spec,
            f"The weights in `init` are of model {predictor.card.config.model!r}, but `model` is "
            f"{spec.name!r}.",
            code="conflicting_options",
        )
        if user_model:
            bind_user_model(predictor, user_model)
    return spec, user_model


def _check_user_module(
    user_model: UserModel, network: NetworkSettings, cells: Sequence[CellLine], frozen: bool
) -> None:
    from epitool.models.neural.user_network import check_user_module

    unused = [name for name in _BUILTIN_NETWORK_SETTINGS if getattr(network, name) is not None]
    unused += [] if network.engine in ("auto", "plain") else ["engine"]
    require(
        not unused,
        f"Omit {registry.format_input_names(unused)}: your module defines its own layers.",
        code="conflicting_options",
    )
    for lengths in {cell.record.lengths for cell in cells}:
        check_user_module(user_model.factory, lengths, frozen)


def _resolve_network_parameters(
    defaults: NetworkParameters, network: NetworkSettings, protocol: str
) -> NetworkParameters:
    if protocol in EPOCHS_AFTER_PRETRAINING:
        epochs = EPOCHS_AFTER_PRETRAINING[protocol]
        frozen = protocol == "transfer"
        defaults = structs.replace(defaults, epochs=epochs, augment_epochs=0, frozen=frozen)
    parameters = apply_overrides(defaults, network)
    if parameters.augment_epochs:
        return parameters
    require(
        not parameters.reverse_complement
        and parameters.augment_mode in (defaults.augment_mode, "none"),
        "`reverse_complement` and `augment_mode` require `augment_epochs` greater than 0.",
        code="conflicting_options",
    )
    return _disable_augmentation(parameters)


def _disable_augmentation(parameters: NetworkParameters) -> NetworkParameters:
    return structs.replace(
        parameters, augment_epochs=0, augment_mode="rotate", reverse_complement=False
    )


def _resolve_parameters(
    spec: ModelSpec,
    defaults: Hyperparameters | None,
    protocol: str,
    network: NetworkSettings,
    trees: TreeSettings,
) -> Hyperparameters | None:
    """Resolve the model's hyperparameters, and reject the settings that it would ignore."""
    if isinstance(defaults, NetworkParameters):
        require(
            trees == TreeSettings(),
            f"`trees`, `depth` and `tune` apply to tree models, not to {spec.name!r}. Set `model`.",
            code="conflicting_options",
        )
        return _resolve_network_parameters(defaults, network, protocol)
    require(
        network in (NetworkSettings(), NetworkSettings(device="cpu"))
        and protocol not in EPOCHS_AFTER_PRETRAINING,
        f"Model {spec.name!r} is not a network, so network settings, a GPU and pre-training do not "
        'apply. To train on several cell lines, use `protocol="pooled"`.',
        code="conflicting_options",
    )
    require(
        spec.defaults or trees == TreeSettings(),
        f"Model {spec.name!r} has no hyperparameters to set.",
        code="conflicting_options",
    )
    return resolve_tree_parameters(spec, trees)


def _choose_feature_set(store: Store, spec: ModelSpec, training: Training) -> str | None:
    """Choose the requested set, or the model's most preferred one that any cell line has."""
    if spec.input_type != "features":
        require(
            not training.features,
            f"`features` applies to tree models, not to {spec.name!r}. Set `model`.",
            code="conflicting_options",
        )
        return None
    if training.features:
        all_sets = (*registry.FEATURE_SETS, IMPORTED)
        choices = all_sets if spec.accepts_any_feature_set else spec.feature_sets
        require_choice("features", training.features, choices)
        return training.features
    cells = store.select(CELLS, training.cells)
    for name in spec.feature_sets:
        if any(has_feature_set(store, cell, name) for cell in cells):
            return name
    call = registry.get_feature_spec(spec.feature_sets[0]).format_call()
    raise UserError(
        f"Model {spec.name!r} requires features. Run `{call}` first.", code="missing_features"
    )


def _select_targets(
    store: Store, spec: ModelSpec, features: str | None, names: Sequence[str]
) -> list[CellLine]:
    def has_inputs(cell: CellLine) -> bool:
        if features:
            return has_feature_set(store, cell, features)
        return cell.record.has_sequence or not spec.reads_sequence

    requirement = f"{features} features" if features else "sequence"
    return select_labelled_cells(store, names, has_inputs, requirement)


def _select_pretraining_cells(
    store: Store, protocol: str, names: Sequence[str], targets: Sequence[CellLine]
) -> list[CellLine]:
    if protocol not in EPOCHS_AFTER_PRETRAINING:
        return []
    cells = select_labelled_cells(store, names, lambda cell: cell.record.has_sequence, "sequence")
    for target in targets:
        require(
            any(cell.name != target.name for cell in cells),
            f'`protocol="{protocol}"` requires a cell line other than {target.name!r} with '
            "sequence and labels.",
            code="too_few_cells",
        )
    return sorted(cells, key=lambda cell: cell.name)


def _check_windows(
    targets: list[CellLine], pretraining_cells: list[CellLine], protocol: str, augment_mode: str
) -> None:
    for cell in targets:
        check_augment_mode(cell, augment_mode)
    for cell in pretraining_cells:
        check_augment_mode(cell, "none")
    if protocol != "single":
        check_window_lengths([*targets, *pretraining_cells])


def _get_current_feature_set(store: Store, cell: CellLine, name: str) -> FeatureSet:
    """Reject an outdated set: a model trained on it could not be applied to new tracks."""
    feature_set = get_feature_set(store, cell, name)
    spec = registry.FEATURE_SETS.get(name)
    if spec and feature_set.record.version != spec.version:
        raise UserError(
            f"The {name!r} features of {cell.name!r} are from an earlier release. "
            f"Run `{spec.format_call(cell.name)}` again.",
            code="outdated_features",
        )
    return feature_set


def _add_pretraining(fit: FitTask, data: TrainingData, epochs: int) -> FitTask:
    parameters = _disable_augmentation(fit.config.network)
    parameters = structs.replace(parameters, epochs=epochs, frozen=False)
    pretraining = replace(
        fit,
        config=structs.replace(fit.config, settings=parameters),
        data=data,
        description=_describe_fit("pre-training", data, fit.fold),
        purpose="pretraining",
    )
    return replace(fit, pretraining=pretraining)


def _describe_fit(prefix: str, data: TrainingData, fold: int | None) -> str:
    suffix = "all folds" if fold is None else f"fold {fold}"
    return f"{prefix} on {', '.join(data.cell_names)}, {suffix}"


def train(
    model: ModelArgument | None = None,
    training: Training = Training(),
    *,
    store: StorePath = None,
    protocol: str = "single",
    pretrain_cells: Sequence[str] = (),
    init: FilePath | None = None,
    freeze: bool = False,
    network: NetworkSettings = NetworkSettings(),
    trees: TreeSettings = TreeSettings(),
) -> RowList[ScoreRow]:
    """Train a model, store it as a run, and evaluate it on the held-out folds.

    Parameters
    ----------
    model : str, callable or classifier, optional
        A model's name, such as "cnn", "targetfinder", "context" or "regulation". Or your own: a
        scikit-learn classifier, or a factory without arguments that returns a classifier or an
        `nn.Module`, also as "package.module:factory". Default: that of `init`, else "cnn".
    training : Training
        The cell lines, feature set, split, folds, run name, seed and cluster. By default a network
        holds out one fold, and other models hold out every fold in turn.
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    protocol : {"single", "pretrain-others", "transfer", "pooled"}
        "single" makes a run per cell line, and "pooled" one run on all of them. For networks,
        "pretrain-others" first trains on the other cell lines; "transfer" first trains on all of
        them, then freezes the branches.
    pretrain_cells : sequence of str
        The cell lines for pre-training. Default: all that have sequence and labels.
    init : str or path, optional
        A run or a model file whose network is fine-tuned.
    freeze : bool
        Whether fine-tuning keeps the weights of the branches fixed.
    network : NetworkSettings
        Overrides of a network's hyperparameters, and its device.
    trees : TreeSettings
        Overrides of a tree model's hyperparameters, and whether to tune them.

    Returns
    -------
    list of dict
        The held-out metrics and baselines, a row per run and cell line.
    """
    pretrain_cells = to_tuple(pretrain_cells)
    require_choice("protocol", protocol, PROTOCOLS)
    require(
        protocol in EPOCHS_AFTER_PRETRAINING or not (pretrain_cells or network.pretrain_epochs),
        '`pretrain_cells` and `pretrain_epochs` require `protocol="pretrain-others"` or '
        '`protocol="transfer"`.',
        code="conflicting_options",
    )
    require(init or not freeze, "`freeze` requires `init`.", code="conflicting_options")
    require(
        not (init and protocol in EPOCHS_AFTER_PRETRAINING),
        f'`init` replaces pre-training, so it cannot be combined with `protocol="{protocol}"`.',
        code="conflicting_options",
    )
    is_pooled = protocol == "pooled"

    with ExitStack() as stack:
        initial = stack.enter_context(open_model(init, store, "cpu")) if init else None
        spec, user_model = _resolve_model(model, initial)
        defaults = spec.defaults
        if initial:
            defaults = fine_tuning.get_fine_tuning_defaults(initial.predictor.card, network, freeze)
        parameters = _resolve_parameters(spec, defaults, protocol, network, trees)
        name = user_model.name if user_model else spec.name

        opened = initial.store if initial and initial.store else stack.enter_context(Store(store))
        features = _choose_feature_set(opened, spec, training)
        targets = _select_targets(opened, spec, features, training.cells)
        sources = _select_pretraining_cells(opened, protocol, pretrain_cells, targets)
        if spec.reads_sequence:
            _check_windows(targets, sources, protocol, network.augment_mode)
        if user_model and isinstance(parameters, NetworkParameters):
            _check_user_module(user_model, network, targets, parameters.frozen)
        if initial:
            fine_tuning.check_initial_model(initial, targets)
        cells = tuple({cell.name: cell for cell in (*targets, *sources)}.values())
        sets = tuple(_get_current_feature_set(opened, cell, features) for cell in cells if features)
        if user_model:
            require_numeric_features(sets)
        all_data = TrainingData(cells, open_split(opened, training.split, cells), sets)

        variant = (
            features if features and features != spec.name else "",
            "" if protocol == "single" else protocol,
            ("frozen" if freeze else "fine-tuned") if initial else "",
            "tuned" if trees.tune else "",
        )
        target_names = [cell.name for cell in targets]
        plans = []
        for names in [target_names] if is_pooled else [[target] for target in target_names]:
            data = all_data.select_cells(names)
            source_names = [
                cell.name for cell in sources if protocol == "transfer" or cell.name not in names
            ]
            folds = choose_folds(data.split, training.fold, names, not spec.is_expensive)
            for seed in range(training.seed, training.seed + training.repeats):
                config = spec.create_config(parameters, seed, is_pooled)
                fits = []
                for fold in training.list_fit_folds(folds):
                    description = _describe_fit(name, data, fold)
                    fit = FitTask(
                        str(opened.path),
                        config,
                        data,
                        fold,
                        description,
                        device=network.device,
                        user_model=user_model,
                    )
                    if source_names:
                        epochs = network.pretrain_epochs or PRETRAIN_EPOCHS
                        fit = _add_pretraining(fit, all_data.select_cells(source_names), epochs)
                    fits.append(add_tuning_trials(fit, trees))
                name_components = get_run_name_components(data, training, seed, *variant)
                plan = RunPlan.from_fits(name_components, protocol, fits)
                check_cell_line_compatibility(plan)
                if initial:
                    plan = fine_tuning.add_initial_weights(opened, plan, initial)
                plans.append(plan)

        return summarize_runs(opened, create_runs(opened, plans, training), trees.tune)
