"""load_torch_module: a trained network as a plain PyTorch module."""

from typing import TYPE_CHECKING

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.models.user_model import ModelArgument
from epitool.runtime.progress import log_info
from epitool.store.store import StorePath
from epitool.training.predictors import open_model, use_fp32_networks

if TYPE_CHECKING:
    from torch import nn


def load_torch_module(
    run: FilePath,
    fold: int | None = None,
    *,
    store: StorePath = None,
    model: ModelArgument | None = None,
) -> "nn.Module":
    """Load a trained network as a module of standard PyTorch layers.

    Parameters
    ----------
    run : str or path
        A run or a model file.
    fold : int, optional
        For a run, the held-out fold whose network to load. For a file, the network's 0-based
        index. Default: the fit on all the data if there is one, and otherwise the first.
    store : path, optional
        The store. Default: $EPITOOL_STORE, else "epitool.zarr".
    model : callable or str, optional
        For a run of your own module: its factory, as passed to `train`.

    Returns
    -------
    torch.nn.Module
        It maps one-hot `(enhancer, promoter)`, each (batch, 4, length) in ACGT order, to logits
        of shape (batch,). It is float32, on the CPU and in evaluation mode.
    """
    from epitool.models.neural.plain_module import convert_to_plain_module

    with open_model(run, store, "cpu", user_model=model, per_fold=fold is not None) as resolved:
        predictor = resolved.predictor
        use_fp32_networks(predictor, "load_torch_module", engine="plain")
        folds = list(range(len(predictor.card.members)))
        if resolved.run:
            folds = list(resolved.run.record.folds[: len(folds)])
        require(
            fold is None or fold in folds,
            f"Invalid value {fold!r} for `fold`. Model {predictor.name!r} has: {folds}.",
            code="invalid_choice",
        )
        if fold is None and len(folds) > 1:
            log_info(
                f"Model {predictor.name!r} has {len(folds)} networks. Loading `fold={folds[0]}`.",
                code="default_fold",
            )
        member = predictor.load_member(0 if fold is None else folds.index(fold))
    return convert_to_plain_module(member.get_network())
