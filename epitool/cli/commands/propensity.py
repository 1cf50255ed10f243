"""`epitool propensity`."""

from typing import Annotated

import epitool
from epitool import registry
from epitool.cli.commands import (
    Cells,
    Command,
    Fold,
    Json,
    Replace,
    Seed,
    Split,
    Store,
    create_choice,
)
from epitool.cli.commands.evaluate import render_scores
from epitool.cli.commands.train import (
    Cluster,
    FeatureSet,
    Repeats,
    RunName,
    TreeCount,
    TreeDepth,
    Tune,
)
from epitool.cli.output import print_rows
from epitool.settings import Training, TreeSettings

_Methods = Annotated[
    list[str] | None,
    create_choice(
        "A baseline; repeatable. Default: all that the store's data supports.",
        registry.list_baselines(),
        "--method",
    ),
]


def run_propensity(
    methods: _Methods = None,
    split: Split = None,
    fold: Fold = None,
    name: RunName = None,
    replace: Replace = False,
    repeats: Repeats = 1,
    cluster: Cluster = None,
    features: FeatureSet = None,
    tune: Tune = False,
    trees: TreeCount = None,
    depth: TreeDepth = None,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Score pairs from their elements alone: the baselines that any model has to beat."""
    training = Training(
        cells=cells or (),
        features=features,
        split=split,
        fold=fold,
        name=name,
        replace=replace,
        seed=seed,
        repeats=repeats,
        cluster=cluster,
    )
    tree_settings = TreeSettings(trees=trees, depth=depth, tune=tune)
    rows = epitool.propensity(methods or (), training, store=store, trees=tree_settings)
    print_rows(rows, as_json, render_scores)


COMMANDS = [Command("propensity", run_propensity)]
