"""Every default, limit and choice. It imports no numerical library, so that `--help` is fast."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from epitool.errors import require, require_choice

DEFAULT_STORE_PATH = "epitool.zarr"
ENHANCER_LENGTH = 3000
PROMOTER_LENGTH = 2000
CHANNEL_ORDER = "ATCG"
MIN_DISTANCE = 10_000
MAX_DISTANCE = 1_000_000
MAX_LINK_DISTANCE = 2_000_000  # the limit of `max_distance`, unless a model's default is larger
NEGATIVE_RATIO = 20
LOOP_FDR = 0.05
OVERLAP_THRESHOLD = 0.2

PROTOCOLS = ("single", "pretrain-others", "transfer", "pooled")
DEFAULT_FOLDS = {"chromosome": 5, "locus": 5, "random": 10}
NEGATIVE_SAMPLINGS = ("all", "random", "distance", "propensity")
AUGMENTATIONS = ("rotate", "shift", "none")
DEVICES = ("auto", "cpu", "cuda", "mps")
DEVICE_CHOICES = "auto, cpu, cuda, cuda:N, mps"  # N is a CUDA device index
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
ENGINES = ("auto", "plain", "numba", "triton")
METRICS = ("auroc", "auprc", "f1", "benchmark_area", "precision_at_70_recall")
JOINS = ("exact", "overlap")
AGGREGATES = ("sum", "mean", "max", "min")
BREAKDOWNS = ("chromosome", "fold", "promoter")
RESAMPLING_UNITS = ("auto", "chromosome", "locus")
LINK_MODEL = "regulation"
COMPARISON_UNITS = ("link", "gene")
LINK_STYLES = ("tsv", "bedpe", "interact", "e2g", "igvf")
SAMPLE_SET_STYLES = (*LINK_STYLES, "matrix")
FIGURE_FORMATS = ("png", "svg", "pdf")
DOWNLOADS = (
    *("genes", "hg38", "hg19", "chains", "ctcf-sites", "core-tracks", "crispr", "eqtl", "models"),
    *("targetfinder", "targetfinder-peaks", "speid"),
)
# The store's group for each kind of entry that has a user-visible name.
ENTRY_GROUPS = {
    "cell": "cells",
    "split": "splits",
    "features": "features",
    "shards": "shards",
    "run": "runs",
}

# Input that exceeds these limits is rejected.
MAX_WINDOW_LENGTH = 100_000
MAX_ROWS = 20_000_000
MAX_LINE_LENGTH = 1_000_000
MAX_COLUMNS = 20_000
MAX_COORDINATE = 2**32 - 1
MAX_SEQUENCE_BYTES = 16 * 2**30
MAX_PARAMETERS = 2_000_000_000
MAX_NAME_LENGTH = 200
MAX_MODEL_BYTES = 16 * 2**30  # of a decompressed model file
MAX_CARD_BYTES = 64 * 2**20
MAX_FOLDS = 1000

# The inclusive bounds of numeric parameters.
_RANGES: dict[str, tuple[float, float]] = {
    "kernels": (1, 4096),
    "kernel_width": (1, 256),
    "pool": (1, 255),
    "dense": (1, 16384),
    "dropout": (0, 0.99),
    "learning_rate": (1e-12, 10),
    "l2": (0, 10),
    "batch_size": (2, 65536),
    "epochs": (1, 100_000),
    "pretrain_epochs": (1, 100_000),
    "augment_epochs": (0, 100_000),
    "trees": (1, 100_000),
    "depth": (1, 20),
    "seed": (0, 2**31 - 1001),
    "repeats": (1, 1000),
    "enhancer_length": (1, MAX_WINDOW_LENGTH),
    "promoter_length": (1, MAX_WINDOW_LENGTH),
    "promoter_flank": (0, MAX_WINDOW_LENGTH),
    "min_distance": (0, MAX_COORDINATE),
    "max_distance": (0, MAX_COORDINATE),
    "ratio": (1, 10_000),
}


def to_tuple[T](values: Iterable[T] | None) -> tuple[T, ...]:
    """Convert a parameter of several values to a tuple. A single string or number is one value."""
    if isinstance(values, str | int | float):
        return (cast(T, values),)
    return () if values is None else tuple(values)


def check_range(name: str, value: float) -> None:
    """Raise UserError unless `value` is within the bounds of the parameter `name`."""
    minimum, maximum = _RANGES[name]
    require(
        math.isfinite(value) and minimum <= value <= maximum,
        f"`{name}` must be from {minimum:,} to {maximum:,}, not {value}.",
        code="out_of_range",
    )


def check_ranges(settings: Mapping[str, Any]) -> None:
    """Check each of the `settings` that has bounds and is not None."""
    for name, value in settings.items():
        if name in _RANGES and value is not None:
            check_range(name, value)


def is_valid_device(device: str) -> bool:
    """Check that `device` is well formed. The device need not exist on this machine."""
    return device in DEVICES or bool(re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", str(device)))


def check_device(device: str) -> None:
    require(
        is_valid_device(device),
        f"Invalid value {device!r} for `device`. Choose from: {DEVICE_CHOICES}.",
        code="invalid_choice",
    )


@dataclass(frozen=True)
class NetworkSettings:
    """A network's sizes and schedule. None means the published value for the chosen network.

    Attributes
    ----------
    kernels, kernel_width : int, optional
        The number of kernels in the first convolution, and their width in bases.
    pool : int, optional
        The width of the max-pooling.
    dense : int, optional
        The number of units in the dense layer.
    dropout, learning_rate, l2 : float, optional
        The dropout probability, Adam's learning rate, and the L2 penalty on the dense weights.
    batch_size : int, optional
        The number of pairs per step.
    epochs, pretrain_epochs, augment_epochs : int, optional
        The number of epochs on the target cell line, on the others, and on balanced shards.
    augment_mode : {"rotate", "shift", "none"}
        How the copies of a positive pair in the shards vary.
    reverse_complement : bool
        Whether the shards include reverse complements.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}
    precision : {"auto", "fp32", "bf16", "fp16"}
    engine : {"auto", "plain", "numba", "triton"}
        Plain PyTorch, or fused kernels.
    """

    kernels: int | None = None
    kernel_width: int | None = None
    pool: int | None = None
    dense: int | None = None
    dropout: float | None = None
    learning_rate: float | None = None
    l2: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    pretrain_epochs: int | None = None
    augment_epochs: int | None = None
    augment_mode: str = "rotate"
    reverse_complement: bool = False
    device: str = "auto"
    precision: str = "auto"
    engine: str = "auto"

    def __post_init__(self) -> None:
        check_ranges(vars(self))
        require_choice("augment_mode", self.augment_mode, AUGMENTATIONS)
        check_device(self.device)
        require_choice("precision", self.precision, PRECISIONS)
        require_choice("engine", self.engine, ENGINES)


@dataclass(frozen=True)
class TreeSettings:
    """The settings of boosted trees. None means the chosen model's default.

    Attributes
    ----------
    trees, depth : int, optional
        The number of trees, and their maximum depth.
    learning_rate : float, optional
    tune : bool
        Whether to search the tree count and depth within the training folds.
    """

    trees: int | None = None
    depth: int | None = None
    learning_rate: float | None = None
    tune: bool = False

    def __post_init__(self) -> None:
        check_ranges(vars(self))


@dataclass(frozen=True)
class Training:
    """The settings that `train` and `propensity` share.

    Attributes
    ----------
    cells : str or sequence of str
        The cell lines. Default: all.
    features : str, optional
        The feature set. Default: the model's own.
    split : str, optional
        "chromosome", "locus", "random" or a stored split. Default: the strictest possible.
    fold : int or "all", optional
        The fold to hold out. Default: the first for networks, and all for other models.
    name : str, optional
        The run's name, or the names' prefix if there are several runs.
    replace : bool
        Whether to overwrite a run of that name.
    seed, repeats : int
        The first seed, and the number of consecutive seeds, each of which makes a run.
    cluster : str, optional
        The address of a Dask scheduler that runs the fits.
    all_data : bool
        Whether to also fit on every fold, and predict with that fit.
    """

    cells: Sequence[str] = ()
    features: str | None = None
    split: str | None = None
    fold: int | str | None = None
    name: str | None = None
    replace: bool = False
    seed: int = 0
    repeats: int = 1
    cluster: str | None = None
    all_data: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "cells", to_tuple(self.cells))
        check_ranges(vars(self))

    def list_fit_folds(self, held_out: Sequence[int]) -> list[int | None]:
        """List the held-out fold of each fit, with None for the fit on all the data."""
        return [*held_out, None] if self.all_data else list(held_out)
