"""The model card, and the checks that a sample or stored features are compatible with it.

In the checks, `name` is the model's name and `subject` describes the input, both for messages.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct, field

from epitool import registry
from epitool.errors import require
from epitool.features.base import FeatureColumn, list_sources, match_columns, match_tracks
from epitool.formats.rows import Row
from epitool.genome.assemblies import resolve_assembly
from epitool.registry import FeatureSpec, ModelConfig, ModelSpec, Target, format_input_names
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.optional_inputs import GENE_CLASSES, INPUT_SPECS
from epitool.sample.sample import Sample

_MAX_LISTED_TRACKS = 20  # in one message

# The pairs on which scores are calibrated: all candidates, or tables like the training table.
Population = Literal["candidates", "table"]


class MemberRecord(Struct, frozen=True):
    """One fitted model of an ensemble."""

    chromosomes: tuple[str, ...] | None  # that it was trained on; None if unknown
    threshold: float | None
    state: Any  # JSON that only the model's class reads
    files: dict[str, str]  # filename -> digest


class ModelCard(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a predictor is, which inputs it requires, and what its scores mean."""

    config: ModelConfig = field(name="recipe")
    target: Target
    lengths: tuple[int, int]  # of the sequence windows
    trained_on: tuple[str, ...]  # cell lines
    assembly: str | None = None
    features: str | None = None
    feature_version: int = 1
    columns: tuple[FeatureColumn, ...] = ()
    required_tracks: tuple[str, ...] = ()
    optional_tracks: tuple[str, ...] = ()
    oriented: bool | None = (
        None  # whether it was trained with CTCF sites; None if they are optional
    )
    ubiquitous_genes: tuple[str, ...] | None = None  # if it was trained with the user's list
    inputs: tuple[str, ...] = ()  # the other optional inputs of training, which it requires
    population: Population | None = None  # None if unknown, or if scores are not probabilities
    # The minimum and maximum bases between the midpoints of its training pairs, if recorded.
    training_distances: tuple[int, int] | None = None
    members: tuple[MemberRecord, ...] = ()
    held_out_metrics: tuple[Row, ...] = ()  # a row per cell line, as `train` prints it
    credit: str = ""
    fine_tuned_from: str = ""  # the name of the run or file that had the initial weights
    factory_digest: str = ""  # of a user's model. The card never names its code.

    @property
    def spec(self) -> ModelSpec:
        return registry.MODELS[self.config.model]

    @property
    def feature_spec(self) -> FeatureSpec | None:
        """None for a model that reads no features, or imported ones."""
        return registry.FEATURE_SETS.get(self.features or "")

    @property
    def digest(self) -> str:
        """16 hexadecimal digits that identify the fitted members, in a run or its exported file."""
        return compute_digest(self.config.model, self.members)[:16]

    @property
    def tracks(self) -> tuple[str, ...]:
        return self.required_tracks + self.optional_tracks

    @property
    def reflects_base_rate(self) -> bool:
        """If false, the scores are not probabilities, whatever the stored `population`."""
        return self.spec.reflects_base_rate(self.config)

    @property
    def score_description(self) -> str:
        """A phrase that completes the sentence "A score is ..."."""
        if self.spec.score_description:
            return self.spec.score_description
        event = {
            "contact": "a loop joins the two elements",
            "regulation": "the element regulates the gene",
        }[self.target]
        if not self.reflects_base_rate:
            return (
                f"higher where it is more likely that {event}, but uncalibrated: it does not "
                "reflect the base rate"
            )
        if self.population == "candidates":
            return f"the probability that {event}, among all candidates"
        if self.population == "table":
            return (
                f"the probability that {event}, among pairs sampled like the training pairs "
                "and not among all candidates"
            )
        return f"higher where it is more likely that {event}"


def require_stored_model(name: str, card: ModelCard) -> None:
    require(
        card.spec is not registry.USER_ESTIMATOR,
        f"Run {name!r} is of a scikit-learn classifier, so it keeps its held-out scores but no "
        "model. To score other pairs, fit the classifier on the output of epitool.load_features.",
        code="scores_only_run",
    )


def _format_tracks(tracks: Sequence[str]) -> str:
    return ", ".join(tracks[:_MAX_LISTED_TRACKS])


def check_feature_version(name: str, card: ModelCard, version: int, subject: str) -> None:
    """Reject another feature version, whose columns have the same names but other definitions."""
    mismatch = (
        f"Model {name!r} was trained on version {card.feature_version} of the {card.features} "
        f"features, but {subject} has version {version}."
    )
    require(
        card.feature_version >= version,
        f"{mismatch} Run `compute_features()` and `train()` again.",
        code="outdated_model",
    )
    require(
        card.feature_version <= version,
        f"{mismatch} Run `compute_features()` for it again.",
        code="outdated_features",
    )


def check_inputs(
    name: str, card: ModelCard, tracks: Sequence[str], has_ctcf_sites: bool, subject: str
) -> None:
    """Check that the available `tracks` and CTCF sites suffice for the model."""
    matches = match_tracks(card.tracks, tracks)
    missing_required = [track for track in card.required_tracks if track not in matches]
    remedy = "Add them to `tracks`."
    if card.spec.track_dropout == "pooled":
        remedy += ' A run trained with `protocol="pooled"` accepts a subset of its tracks.'
    require(
        not missing_required,
        f"Model {name!r} requires tracks that {subject} lacks: "
        f"{_format_tracks(missing_required)}. {remedy}",
        code="missing_tracks",
    )
    require(
        matches or not card.tracks or (has_ctcf_sites and card.oriented is not False),
        f"Model {name!r} requires at least one of the tracks {_format_tracks(card.tracks)}, "
        f"and {subject} has none.",
        code="missing_tracks",
    )
    require(
        card.oriented in (None, has_ctcf_sites),
        f"Model {name!r} was trained {'without' if has_ctcf_sites else 'with'} CTCF orientation, "
        f"unlike {subject}. {'Omit' if has_ctcf_sites else 'Provide'} `ctcf_sites` or `genome`.",
        code="orientation_mismatch",
    )
    if missing_optional := [track for track in card.optional_tracks if track not in matches]:
        log_info(
            f"Model {name!r} scores without the optional tracks that {subject} lacks: "
            f"{', '.join(missing_optional)}.",
            code="missing_optional_tracks",
        )


def check_optional_inputs(
    name: str, card: ModelCard, input_names: Collection[str], subject: str
) -> None:
    missing = [input_name for input_name in card.inputs if input_name not in input_names]
    require(
        not missing,
        f"Model {name!r} was trained with {format_input_names(missing)}, which {subject} lacks.",
        code="missing_input",
    )


def list_unused_inputs(card: ModelCard, input_names: Collection[str]) -> list[str]:
    """List the optional inputs that would give the model other features than in training."""
    accepted = card.feature_spec.input_names if card.feature_spec else set()
    return [
        name
        for name in input_names
        if name in accepted and name not in card.inputs and not INPUT_SPECS[name].has_default
    ]


def check_columns(
    name: str, card: ModelCard, columns: Sequence[FeatureColumn], subject: str
) -> None:
    """Require every column of the card, unless the model was trained with track dropout."""
    if not card.config.uses_track_dropout:
        indices = match_columns(card.columns, columns)
        missing = list_sources(column for column, index in zip(card.columns, indices) if index < 0)
        require(
            not missing,
            f"Model {name!r} requires features that {subject} lacks: {_format_tracks(missing)}.",
            code="missing_features",
        )


def check_assembly(name: str, card: ModelCard, assembly: str | None, subject: str) -> None:
    """Require the training assembly for a model that memorizes coordinates."""
    spec = card.spec
    if spec.input_type in ("coordinates", "identity") and spec.uses_labels and spec.can_memorize:
        resolve_assembly({name: card.assembly, subject: assembly})


def restrict_sample(name: str, card: ModelCard, sample: Sample) -> Sample:
    """Keep only the inputs used in training, since an extra track can change other features."""
    matches = match_tracks(card.tracks, sample.tracks)
    if unused := [track for track in sample.tracks if track not in matches.values()]:
        log_warning(
            f"Model {name!r} does not use {', '.join(unused)}. "
            f"Its tracks are: {', '.join(card.tracks) or 'none'}.",
            code="unused_tracks",
        )
    ctcf_sites = sample.reference.ctcf_sites
    if ctcf_sites is not None and card.oriented is False:
        log_warning(
            f"Model {name!r} was trained without CTCF sites, so it does not use them.",
            code="unused_option",
        )
        ctcf_sites = None
    tracks = {track: sample.tracks[matches[track]] for track in card.tracks if track in matches}
    inputs = dict(sample.inputs)
    for input_name in list_unused_inputs(card, inputs):
        log_warning(
            f"Model {name!r} was trained without `{input_name}`, so it does not use it.",
            code="unused_option",
        )
        del inputs[input_name]
    if card.ubiquitous_genes is not None:
        inputs.setdefault(GENE_CLASSES.name, frozenset(card.ubiquitous_genes))
    return replace(sample, tracks=tracks, inputs=inputs).replace_reference(ctcf_sites=ctcf_sites)
