"""`epitool train`."""

from typing import Annotated, Any

import typer

import epitool
from epitool import registry, settings
from epitool.cli.commands import (
    Cells,
    Command,
    Device,
    Fold,
    Json,
    Replace,
    ReverseComplement,
    Seed,
    Split,
    Store,
    create_choice,
    create_option,
)
from epitool.cli.commands.evaluate import render_scores
from epitool.cli.output import print_rows
from epitool.settings import NetworkSettings, Training, TreeSettings

# The options that `propensity` shares.
RunName = Annotated[str | None, create_option("The run's name; a prefix if there are several.")]
Repeats = Annotated[int, create_option("The number of runs, with consecutive seeds from --seed.")]
Cluster = Annotated[
    str | None, create_option("Run the fits on the Dask scheduler at this address.")
]
FeatureSet = Annotated[str | None, create_option("The feature set. Default: the model's own.")]
Tune = Annotated[
    bool, create_option("Search the tree count and depth within the training folds.", "--tune")
]
TreeCount = Annotated[int | None, create_option("The number of trees.")]
TreeDepth = Annotated[int | None, create_option("The maximum depth of a tree.")]


def _create_network_option(help_text: str, field: str) -> Any:
    return create_option(f"{help_text} Default for cnn: {getattr(registry.CNN, field)}.")


def _validate_model(value: str | None) -> str | None:
    names = registry.list_builtin_models()
    if value is not None and ":" not in value and value not in names:
        raise typer.BadParameter(
            f"{value!r} is not one of {', '.join(names)}, or package.module:factory."
        )
    return value


def run_train(
    model: Annotated[
        str | None,
        create_option(
            f"The model: {', '.join(registry.list_builtin_models())}, or your own as "
            "package.module:factory. Default: that of --init, else cnn.",
            callback=_validate_model,
            autocompletion=registry.list_builtin_models,
            metavar="NAME",
        ),
    ] = None,
    init: Annotated[
        str | None,
        create_option("Fine-tune the network of this run or model file.", metavar="RUN|FILE"),
    ] = None,
    freeze: Annotated[
        bool, create_option("With --init, train only the layers after the branches.", "--freeze")
    ] = False,
    pretrain_others: Annotated[
        bool, create_option("Pre-train on the other cell lines.", "--pretrain-others")
    ] = False,
    transfer: Annotated[
        bool,
        create_option(
            "Pre-train on all cell lines, then train only the dense layers.", "--transfer"
        ),
    ] = False,
    pooled: Annotated[
        bool, create_option("Train one model on all the cell lines.", "--pooled")
    ] = False,
    split: Split = None,
    fold: Fold = None,
    name: RunName = None,
    replace: Replace = False,
    repeats: Repeats = 1,
    cluster: Cluster = None,
    all_data: Annotated[
        bool,
        create_option(
            "Also fit on every fold. predict and export model then use that fit.", "--all-data"
        ),
    ] = False,
    learning_rate: Annotated[
        float | None,
        create_option(
            "The learning rate of Adam or boosting. Default: the model's own.",
            "--learning-rate",
            "--lr",
        ),
    ] = None,
    epochs: Annotated[
        int | None,
        _create_network_option(
            "Epochs on the target (24 with --pretrain-others, 20 with --transfer or --init).",
            "epochs",
        ),
    ] = None,
    pretrain_epochs: Annotated[
        int | None, create_option(f"Epochs of pre-training. Default: {registry.PRETRAIN_EPOCHS}.")
    ] = None,
    pretrain_cells: Annotated[
        list[str] | None,
        create_option("Pre-train only on this cell line; repeatable.", "--pretrain-cell"),
    ] = None,
    augment_epochs: Annotated[
        int | None,
        _create_network_option(
            "Epochs on balanced shards, before --epochs. speid has 32.", "augment_epochs"
        ),
    ] = None,
    augment_mode: Annotated[
        str, create_choice("The shards' augmentation.", settings.AUGMENTATIONS)
    ] = "rotate",
    reverse_complement: ReverseComplement = False,
    batch_size: Annotated[
        int | None, _create_network_option("Pairs per step.", "batch_size")
    ] = None,
    kernels: Annotated[
        int | None, _create_network_option("Kernels in the first layer.", "kernels")
    ] = None,
    kernel_width: Annotated[
        int | None, _create_network_option("Their width, in bases.", "kernel_width")
    ] = None,
    pool: Annotated[int | None, _create_network_option("The max-pooling width.", "pool")] = None,
    dense: Annotated[
        int | None, _create_network_option("Units in the dense layer.", "dense")
    ] = None,
    dropout: Annotated[
        float | None, _create_network_option("The dropout probability.", "dropout")
    ] = None,
    l2: Annotated[
        float | None, _create_network_option("The L2 penalty on the dense weights.", "l2")
    ] = None,
    device: Device = "auto",
    precision: Annotated[
        str, create_choice("The floating-point precision.", settings.PRECISIONS)
    ] = "auto",
    engine: Annotated[
        str, create_choice("Plain PyTorch, or fused kernels.", settings.ENGINES)
    ] = "auto",
    features: FeatureSet = None,
    tune: Tune = False,
    trees: TreeCount = None,
    depth: TreeDepth = None,
    store: Store = None,
    cells: Cells = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a model per cell line, and show its held-out scores beside the baselines."""
    protocol_flags = {"pretrain-others": pretrain_others, "transfer": transfer, "pooled": pooled}
    protocols = [protocol for protocol, is_set in protocol_flags.items() if is_set]
    if len(protocols) > 1:
        raise typer.BadParameter(
            "--pretrain-others, --transfer and --pooled are mutually exclusive."
        )
    # A user's classifier rejects a learning rate of either kind.
    is_network = model not in registry.MODELS or registry.MODELS[model].has_network_settings
    network = NetworkSettings(
        kernels=kernels,
        kernel_width=kernel_width,
        pool=pool,
        dense=dense,
        dropout=dropout,
        learning_rate=learning_rate if is_network else None,
        l2=l2,
        batch_size=batch_size,
        epochs=epochs,
        pretrain_epochs=pretrain_epochs,
        augment_epochs=augment_epochs,
        augment_mode=augment_mode,
        reverse_complement=reverse_complement,
        device=device,
        precision=precision,
        engine=engine,
    )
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
        all_data=all_data,
    )
    rows = epitool.train(
        model,
        training,
        store=store,
        protocol=protocols[0] if protocols else "single",
        pretrain_cells=pretrain_cells or (),
        init=init,
        freeze=freeze,
        network=network,
        trees=TreeSettings(
            trees=trees, depth=depth, learning_rate=None if is_network else learning_rate, tune=tune
        ),
    )
    print_rows(rows, as_json, render_scores)


COMMANDS = [Command("train", run_train)]
