"""propensity: the baselines that score a pair from its elements alone."""

from collections.abc import Sequence

from epitool import registry
from epitool.errors import UserError, require, require_choice
from epitool.formats.rows import RowList, ScoreRow
from epitool.ingest.cell_lines import select_labelled_cells
from epitool.settings import Training, TreeSettings, to_tuple
from epitool.store.cells import CellLine
from epitool.store.feature_sets import has_feature_set
from epitool.store.store import Store, StorePath
from epitool.training.plans import find_missing_input, plan_baseline
from epitool.training.runs import create_runs, summarize_runs
from epitool.training.splits import choose_folds, open_split
from epitool.training.training_data import TrainingData


def _choose_feature_set(store: Store, cell: CellLine, training: Training) -> str | None:
    stored = (name for name in registry.LEARNED.feature_sets if has_feature_set(store, cell, name))
    return training.features or next(stored, None)


def propensity(
    methods: Sequence[str] = (),
    training: Training = Training(),
    *,
    store: StorePath = None,
    trees: TreeSettings = TreeSettings(),
) -> RowList[ScoreRow]:
    """Fit baselines, store each as a run, and evaluate them on the held-out folds.

    Parameters
    ----------
    methods : sequence of str
        The baselines, such as "product", "distance" or "learned". Default: every baseline whose
        inputs the cell line has.
    training : Training
        The cell lines, feature set, split, folds, run name, seed and cluster.
    store : str or Path, optional
        The store. Default: $EPITOOL_STORE, or "epitool.zarr".
    trees : TreeSettings
        Hyperparameters of "learned", "enhancer", "promoter" and "window".

    Returns
    -------
    list of dict
        The held-out metrics, a row per cell line and method.
    """
    methods = to_tuple(methods)
    for method in methods:
        require_choice("methods", method, registry.list_baselines())
    if training.features:
        require_choice("features", training.features, [*registry.FEATURE_SETS, registry.IMPORTED])
    specs = [registry.MODELS[name] for name in dict.fromkeys(methods or registry.list_baselines())]
    require(
        any(spec.input_type == "features" for spec in specs)
        or (trees == TreeSettings() and not training.features),
        "`features`, `tune` and the tree settings apply only to the methods 'learned', "
        "'enhancer', 'promoter' and 'window'.",
        code="conflicting_options",
    )

    with Store(store) as opened:

        def find_missing_inputs(cell: CellLine) -> dict[str, str]:
            """Describe, by method, the input that `cell` lacks."""
            features = _choose_feature_set(opened, cell, training)
            return {
                spec.name: missing
                for spec in specs
                if (missing := find_missing_input(opened, cell, spec, features))
            }

        def has_inputs(cell: CellLine) -> bool:
            return not methods or not find_missing_inputs(cell)

        cells = select_labelled_cells(opened, training.cells, has_inputs, "the method's inputs")
        for cell in cells:
            if not has_inputs(cell):
                method, missing = find_missing_inputs(cell).popitem()
                raise UserError(
                    f"Method {method!r} cannot run: cell line {cell.name!r} lacks {missing}.",
                    code="missing_input",
                )

        split = open_split(opened, training.split, cells)
        plans = []
        for cell in cells:
            data = TrainingData((cell,), split)
            features = _choose_feature_set(opened, cell, training)
            missing_inputs = find_missing_inputs(cell)
            held_out = choose_folds(split, training.fold, data.cell_names, all_by_default=True)
            folds = training.list_fit_folds(held_out)
            plans += [
                plan_baseline(opened, data, spec, features, folds, training, seed, trees)
                for spec in specs
                if spec.name not in missing_inputs
                for seed in range(training.seed, training.seed + training.repeats)
            ]
        return summarize_runs(opened, create_runs(opened, plans, training), trees.tune)
