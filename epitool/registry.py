"""The registry of models and feature sets, and the configuration types of a fit.

To add a model or a feature set, write its module and add a spec here.
"""

import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct, field, structs
from msgspec.structs import replace

from epitool.errors import UserError, require, require_choice
from epitool.settings import MAX_DISTANCE, NetworkSettings, TreeSettings, check_ranges

# The source of a cell line's labels: loop calls, or a CRISPR screen.
Target = Literal["contact", "regulation"]
TARGETS: tuple[Target, ...] = ("contact", "regulation")


class NetworkParameters(Struct, frozen=True, kw_only=True, tag="network"):
    """A network's resolved sizes and training schedule."""

    kernels: int
    kernel_width: int
    pool: int
    dense: int
    dropout: float
    learning_rate: float
    l2: float
    batch_size: int
    epochs: int
    augment_epochs: int = 0
    augment_mode: str = "rotate"
    reverse_complement: bool = False
    precision: str = "auto"
    engine: str = "auto"
    frozen: bool = False  # whether the pre-trained branches are frozen

    def __post_init__(self) -> None:
        check_ranges(structs.asdict(self))


class TreeParameters(Struct, frozen=True, kw_only=True, tag="trees"):
    trees: int
    depth: int
    learning_rate: float


Hyperparameters = NetworkParameters | TreeParameters


def apply_overrides[P: (NetworkParameters, TreeParameters)](
    defaults: P, settings: NetworkSettings | TreeSettings
) -> P:
    """Override `defaults` with the `settings` that are not None."""
    values = {name: getattr(settings, name, None) for name in defaults.__struct_fields__}
    overrides = {name: value for name, value in values.items() if value is not None}
    return replace(defaults, **overrides)


class ModelConfig(Struct, frozen=True):
    """The configuration that, with the data, determines a fit."""

    model: str
    version: int
    settings: Hyperparameters | None = None
    seed: int = 0
    # Whether it is trained with track dropout.
    uses_track_dropout: bool = field(default=False, name="hides_tracks")

    @property
    def network(self) -> NetworkParameters:
        if not isinstance(self.settings, NetworkParameters):
            raise UserError(
                f"The configuration of model {self.model!r} has no network settings.",
                code="invalid_model",
            )
        return self.settings

    @property
    def trees(self) -> TreeParameters:
        if not isinstance(self.settings, TreeParameters):
            raise UserError(
                f"The configuration of model {self.model!r} has no tree settings.",
                code="invalid_model",
            )
        return self.settings


@dataclass(frozen=True)
class TuningGrid:
    """The search space of `TreeSettings.tune`."""

    tree_counts: tuple[int, ...]  # ascending
    depths: tuple[int, ...]


@dataclass(frozen=True)
class ModelSpec:
    name: str
    class_path: str  # "module:Class", a subclass of models.base.Model
    # The model's input for a pair. "identity" is only the identifiers of its two elements.
    input_type: Literal["sequence", "features", "coordinates", "identity"]
    version: int = 1  # increment when the same data and settings would give a different fit
    is_baseline: bool = False  # fitted by `propensity` instead of `train`
    uses_labels: bool = True
    targets: tuple[Target, ...] = TARGETS
    feature_sets: tuple[str, ...] = ()  # in order of preference
    accepts_any_feature_set: bool = False  # whether `Training.features` may name another set
    regions: tuple[str, ...] = ()  # if not empty, it reads only the columns of these regions
    defaults: Hyperparameters | None = None
    tuning_grid: TuningGrid | None = None
    can_memorize: bool = True  # whether it can memorize training pairs, so that folds matter
    max_distance: int = MAX_DISTANCE  # of the candidate pairs in `link`, in bases
    score_description: str = ""  # set if its scores are not probabilities of its target
    architecture: str = ""  # of a network: "module:Class"
    is_calibrated: bool = False  # whether it corrects for negative sampling
    # Class weights, balanced batches or a normalized logit shift its scores off the base rate.
    ignores_base_rate: bool = False
    track_dropout: Literal["never", "pooled", "always"] = "never"
    required_track_roles: tuple[str, ...] = ()  # never dropped
    drops_ctcf_sites: bool = False  # whether track dropout includes the CTCF sites
    dropout_needs_samples: bool = True  # whether dropout recomputes multi-track columns
    # A fit uses every core and the global random state, so a process runs one at a time.
    fits_serially: bool = False
    # A fit takes long: one fold is held out by default, and each run is published as it finishes.
    is_expensive: bool = False
    is_user_defined: bool = False  # whether its code comes from a factory that the user passes

    @property
    def reads_sequence(self) -> bool:
        return self.input_type == "sequence"

    @property
    def has_network_settings(self) -> bool:
        return isinstance(self.defaults, NetworkParameters)

    def create_config(
        self, settings: Hyperparameters | None = None, seed: int = 0, pooled: bool = False
    ) -> ModelConfig:
        has_dropout = self.track_dropout == "always" or (pooled and self.track_dropout == "pooled")
        return ModelConfig(self.name, self.version, settings or self.defaults, seed, has_dropout)

    def reflects_base_rate(self, config: ModelConfig) -> bool:
        """Check whether training preserves the class ratio, as a probability requires."""
        uses_shards = (
            isinstance(config.settings, NetworkParameters) and config.network.augment_epochs > 0
        )
        return not (self.ignores_base_rate or uses_shards)

    def get_non_default_settings(self, settings: Hyperparameters | None) -> dict[str, Any]:
        """Get the settings that enter a cache key, so that a new setting invalidates no key."""
        values = structs.asdict(settings) if settings else {}
        return {
            name: value for name, value in values.items() if value != getattr(self.defaults, name)
        }


@dataclass(frozen=True)
class ReceptiveField:
    """The region that a feature set reads beyond a pair's elements, in bases."""

    enhancer_margin: int = 0  # on each side of the enhancer
    flank: int = 0  # on each side of the pair


@dataclass(frozen=True)
class FeatureSpec:
    name: str
    builder_path: str  # "module:Class", a feature builder that is constructed from a Sample
    receptive_field: ReceptiveField
    version: int = 1  # increment when a column's definition changes
    # Inputs by keyword: those of every sample, and the names in sample.optional_inputs.
    required_inputs: tuple[str, ...] = ()
    accepted_inputs: tuple[str, ...] = ()  # in addition to the required ones
    alternative_inputs: tuple[str, ...] = ()  # accepted inputs, of which one is required
    reads_dna: bool = False  # from the genome or, without coordinates, the sequence windows
    merges_roles: bool = False  # whether reads or coverage quantify any peaks of the same role
    # Whether a column depends on several tracks. The sample is then stored with the features,
    # which are recomputed from it for a model that uses only some of its tracks.
    combines_tracks: bool = False
    supports_link: bool = False  # whether it is independent of the promoters' width

    @property
    def input_names(self) -> set[str]:
        return {*self.required_inputs, *self.accepted_inputs}

    @property
    def uses_ctcf_sites(self) -> bool:
        return "ctcf_sites" in self.accepted_inputs

    def format_call(self, cell: str | None = None) -> str:
        """Format the Python call that computes this set, for the remedy in an error message."""
        inputs = (*self.required_inputs, *self.alternative_inputs[:1])
        arguments = [f'"{self.name}"', *(f"{name}=FILE" for name in inputs)]
        if cell:
            arguments.append(f"cells=[{cell!r}]")
        return f"compute_features({', '.join(arguments)})"

    def check_options(self, provided: set[str]) -> None:
        """Raise UserError if the `provided` inputs lack a required one or include an unused one."""
        missing = [name for name in self.required_inputs if name not in provided]
        require(
            not missing,
            f"Feature set {self.name!r} requires {format_input_names(missing)}.",
            code="missing_input",
        )
        require(
            not self.alternative_inputs or provided.intersection(self.alternative_inputs),
            f"Feature set {self.name!r} requires at least one of "
            f"{format_input_names(self.alternative_inputs)}.",
            code="missing_input",
        )
        unused = sorted(provided - self.input_names)
        require(
            not unused,
            f"Feature set {self.name!r} does not use {format_input_names(unused)}.",
            code="unused_option",
        )


def format_input_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def import_object(path: str) -> Any:
    """Import "module:Name" lazily, so that PyTorch, for example, is loaded only for a network."""
    module, name = path.split(":")
    return getattr(importlib.import_module(module), name)


# The features imported from a cell line's table. They are not computed, so they have no spec.
IMPORTED = "imported"
# Default epochs on the target cell line by protocol, after PRETRAIN_EPOCHS of pre-training.
EPOCHS_AFTER_PRETRAINING = {"pretrain-others": 24, "transfer": 20}
PRETRAIN_EPOCHS = 7
FINE_TUNING_EPOCHS = 20
# The receptive field of the context features, which `audit` also assumes for an unknown model.
DEFAULT_RECEPTIVE_FIELD = ReceptiveField(flank=430_000)

_FEATURE_SETS = [
    FeatureSpec(
        "ep", "epitool.features.signal:ElementSignal", ReceptiveField(), required_inputs=("tracks",)
    ),
    FeatureSpec(
        "eep",
        "epitool.features.signal:ExtendedSignal",
        ReceptiveField(enhancer_margin=3000),
        required_inputs=("tracks",),
    ),
    FeatureSpec(
        "epw", "epitool.features.signal:WindowSignal", ReceptiveField(), required_inputs=("tracks",)
    ),
    FeatureSpec(
        "context",
        "epitool.features.context:ContextFeatures",
        DEFAULT_RECEPTIVE_FIELD,
        version=3,
        alternative_inputs=("tracks", "ctcf_sites", "genome"),
        accepted_inputs=("tracks", "ctcf_sites", "motifs", "genome"),
        merges_roles=True,
        combines_tracks=True,
        supports_link=True,
    ),
    FeatureSpec(
        "regulation",
        "epitool.features.regulation:RegulationFeatures",
        ReceptiveField(flank=1_000_000),
        version=2,
        required_inputs=("tracks",),
        accepted_inputs=("genes", "gene_classes", "expression"),
        merges_roles=True,
        combines_tracks=True,
        supports_link=True,
    ),
    FeatureSpec(
        "abc",
        "epitool.features.abc:AbcFeatures",
        ReceptiveField(flank=5_000_000),
        version=2,
        required_inputs=("tracks",),
        accepted_inputs=("genes", "contacts"),
        merges_roles=True,
        combines_tracks=True,
        supports_link=True,
    ),
    FeatureSpec(
        "pep-motif",
        "epitool.features.pep:MotifFeatures",
        ReceptiveField(enhancer_margin=4000),
        required_inputs=("motifs",),
        accepted_inputs=("genome",),
        reads_dna=True,
    ),
    FeatureSpec(
        "pep-word",
        "epitool.features.pep:WordFeatures",
        ReceptiveField(enhancer_margin=4000),
        accepted_inputs=("genome",),
        reads_dna=True,
    ),
]

CNN = NetworkParameters(
    kernels=300,
    kernel_width=40,
    pool=20,
    dense=800,
    dropout=0.2,
    learning_rate=1e-5,
    l2=1e-6,
    batch_size=100,
    epochs=32,
)
_SPEID = replace(CNN, kernels=200, dropout=0.5, augment_epochs=32, epochs=80)
_EPIANN = replace(
    CNN, kernels=256, kernel_width=15, pool=30, dense=32, learning_rate=1e-3, l2=0.0, batch_size=64
)


def _create_network_spec(
    name: str,
    architecture: str,
    defaults: NetworkParameters,
    version: int,
    ignores_base_rate: bool = False,
) -> ModelSpec:
    return ModelSpec(
        name,
        "epitool.models.neural.model:NeuralModel",
        "sequence",
        version,
        defaults=defaults,
        architecture=f"epitool.models.neural.networks.{architecture}",
        ignores_base_rate=ignores_base_rate,
        fits_serially=True,
        is_expensive=True,
    )


def _create_propensity_spec(name: str, *regions: str) -> ModelSpec:
    return ModelSpec(
        name,
        "epitool.models.baselines.learned:LearnedPropensity",
        "features",
        is_baseline=True,
        feature_sets=("epw", "eep", "ep", IMPORTED, "context", "pep-motif"),
        accepts_any_feature_set=True,
        regions=regions,
        dropout_needs_samples=False,
        defaults=TreeParameters(trees=100, depth=3, learning_rate=0.1),
        tuning_grid=TuningGrid((20, 50, 100, 200, 500, 1000), (2, 3, 4, 5, 6)),
    )


# The baseline that `audit` fits on a run's own features.
LEARNED = _create_propensity_spec("learned", "enhancer", "promoter", "window")

# The baselines that use only the distance between the elements, and their lengths.
DISTANCE = ModelSpec(
    "distance",
    "epitool.models.baselines:DistanceBaseline",
    "coordinates",
    is_baseline=True,
    uses_labels=False,
)
GEOMETRY = ModelSpec(
    "geometry",
    "epitool.models.baselines.geometry:GeometryBaseline",
    "coordinates",
    is_baseline=True,
    regions=("enhancer", "promoter"),
    can_memorize=False,
)

# What a user's factory can return.
USER_MODULE = ModelSpec(
    "module",
    "epitool.models.neural.model:NeuralModel",
    "sequence",
    defaults=replace(CNN, learning_rate=1e-3, l2=0.0, epochs=10),
    fits_serially=True,
    is_expensive=True,
    is_user_defined=True,
)
USER_ESTIMATOR = ModelSpec(
    "estimator",
    "epitool.models.estimator:EstimatorModel",
    "features",
    feature_sets=("epw", "eep", "ep", IMPORTED, "context", "regulation", "pep-motif"),
    accepts_any_feature_set=True,
    ignores_base_rate=True,
    is_user_defined=True,
)

_MODELS = [
    _create_network_spec("cnn", "cnn:Cnn", CNN, version=2),
    _create_network_spec("deep-cnn", "cnn:DeepCnn", CNN, version=2),
    _create_network_spec("inception", "cnn:Inception", CNN, version=2),
    _create_network_spec("speid", "speid:Speid", _SPEID, version=2, ignores_base_rate=True),
    _create_network_spec("epiann", "epiann:Epiann", _EPIANN, version=1, ignores_base_rate=True),
    ModelSpec(
        "targetfinder",
        "epitool.models.trees.published:TargetFinder",
        "features",
        feature_sets=("epw", "eep", "ep", IMPORTED),
        accepts_any_feature_set=True,
        defaults=TreeParameters(trees=4000, depth=5, learning_rate=0.1),
        tuning_grid=TuningGrid((20, 50, 100, 200, 500, 1000, 2000, 4000), (2, 3, 4, 5, 6)),
    ),
    ModelSpec(
        "pep",
        "epitool.models.trees.published:Pep",
        "features",
        version=2,
        feature_sets=("pep-motif", "pep-word"),
        ignores_base_rate=True,
        accepts_any_feature_set=True,
        defaults=TreeParameters(trees=1000, depth=10, learning_rate=0.1),
        tuning_grid=TuningGrid((20, 50, 100, 200, 500, 1000, 1500, 2000), (2, 3, 4, 5, 10, 15)),
    ),
    ModelSpec(
        "context",
        "epitool.models.context:ContextModel",
        "features",
        version=3,
        feature_sets=("context",),
        defaults=TreeParameters(trees=800, depth=12, learning_rate=0.1),
        is_calibrated=True,
        track_dropout="pooled",
        drops_ctcf_sites=True,
    ),
    ModelSpec(
        "regulation",
        "epitool.models.regulation:RegulationModel",
        "features",
        targets=("regulation",),
        feature_sets=("regulation",),
        defaults=TreeParameters(trees=600, depth=7, learning_rate=0.026),
        track_dropout="always",
        required_track_roles=("accessibility",),
        dropout_needs_samples=False,
    ),
    ModelSpec(
        "abc",
        "epitool.models.abc:AbcModel",
        "features",
        uses_labels=False,
        targets=("regulation",),
        feature_sets=("abc",),
        track_dropout="always",
        required_track_roles=("accessibility",),
        dropout_needs_samples=False,
        max_distance=5_000_000,
        score_description=(
            "the element's share of the gene's activity times contact, not a probability"
        ),
    ),
    USER_MODULE,
    USER_ESTIMATOR,
    ModelSpec("product", "epitool.models.baselines:ProductBaseline", "identity", is_baseline=True),
    ModelSpec(
        "smoothed", "epitool.models.baselines:SmoothedBaseline", "identity", is_baseline=True
    ),
    ModelSpec("gp", "epitool.models.baselines:GaussianPropensity", "identity", is_baseline=True),
    ModelSpec(
        "nearest", "epitool.models.baselines:NearestBaseline", "coordinates", is_baseline=True
    ),
    DISTANCE,
    GEOMETRY,
    LEARNED,
    _create_propensity_spec("enhancer", "enhancer"),
    _create_propensity_spec("promoter", "promoter"),
    _create_propensity_spec("window", "window"),
]

FEATURE_SETS = {spec.name: spec for spec in _FEATURE_SETS}
MODELS = {spec.name: spec for spec in _MODELS}


def list_trainable_models() -> list[str]:
    """List the models that `train` fits, including the kinds of users' models."""
    return [name for name, spec in MODELS.items() if not spec.is_baseline]


def list_builtin_models() -> list[str]:
    """List the names that `model` accepts in `train`."""
    return [name for name in list_trainable_models() if not MODELS[name].is_user_defined]


def list_baselines() -> list[str]:
    """List the values of `methods` in `propensity`."""
    return [name for name, spec in MODELS.items() if spec.is_baseline]


def get_feature_spec(name: str) -> FeatureSpec:
    require_choice("feature_set", name, FEATURE_SETS)
    return FEATURE_SETS[name]
