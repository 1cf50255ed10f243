"""A predictor from a run, a model file or the package, and its binding to a sample."""

import threading
import zipfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from epitool import registry
from epitool.errors import UserError, require
from epitool.features.base import FeatureBuilder, Features
from epitool.features.gene_lookup import CandidateFeatureBuilder, LocatedPairs
from epitool.genome import BoolArray, FloatArray
from epitool.genome.pairs import Pairs
from epitool.models.base import Examples, Model, ModelLoader, load_model
from epitool.predictor import model_file
from epitool.predictor.card import (
    ModelCard,
    check_assembly,
    check_columns,
    check_feature_version,
    check_inputs,
    check_optional_inputs,
    require_stored_model,
    restrict_sample,
)
from epitool.sample.candidates import CandidatePairs, Candidates
from epitool.sample.sample import Sample

MODEL_SUFFIX = ".epitool"
SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")


def list_shipped_models() -> list[str]:
    return sorted(path.stem for path in SHIPPED_DIRECTORY.glob(f"*{MODEL_SUFFIX}"))


@dataclass(frozen=True)
class PairScores:
    """One row per pair."""

    score: FloatArray  # NaN where a required track does not cover the pair
    threshold: FloatArray  # the minimum score of a positive call, or NaN
    held_out: BoolArray  # whether the score is from members not trained on the pair's chromosome


def score_member(
    model: Model, examples: Examples, required_tracks: Sequence[str], is_bound: bool = False
) -> tuple[FloatArray, FloatArray]:
    """Return one member's scores and thresholds. A pair without a required track scores NaN."""
    scores = model.compute_upper_bounds(examples) if is_bound else model.score(examples)
    if examples.features is not None:
        is_uncovered = examples.pair_features.find_uncovered_rows(required_tracks)
        scores = np.where(is_uncovered, np.nan, scores)
    return scores, model.get_thresholds(examples)


class Predictor:
    """A card and its members. `open_member_directory` yields a member's verified files."""

    def __init__(
        self,
        name: str,
        card: ModelCard,
        open_member_directory: Callable[[int], AbstractContextManager[Path]],
        device: str = "auto",
    ) -> None:
        self.name = name
        self.card = card
        self.open_member_directory = open_member_directory
        self.load_model: ModelLoader = load_model  # replaceable until a member is loaded
        self._device = device
        self._models: dict[int, Model] = {}
        self._load_lock = threading.Lock()

    @classmethod
    def open(cls, source: str | Path, device: str = "auto") -> Self:
        """Open a shipped model by name, or a model file."""
        path = Path(source)
        if str(source) in list_shipped_models():
            path = SHIPPED_DIRECTORY / f"{source}{MODEL_SUFFIX}"
        require(
            path.is_file(),
            f"The model file {source} does not exist. Check the path.",
            code="file_not_found",
        )
        card = model_file.read_card(path)
        return cls(str(source), card, partial(model_file.extract_member, path, card), device)

    def save(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            model_file.write_card(archive, self.card)
            for index, member in enumerate(self.card.members):
                with self.open_member_directory(index) as directory:
                    model_file.write_member(archive, index, directory, list(member.files))

    def verify(self) -> None:
        """Check every member's files against their digests."""
        for index in range(len(self.card.members)):
            with self.open_member_directory(index):
                pass

    def load_member(self, index: int) -> Model:
        require_stored_model(self.name, self.card)
        state = self.card.members[index].state
        with self.open_member_directory(index) as directory:
            try:
                return self.load_model(self.card.config, directory, state, self._device)
            except (UserError, MemoryError, ImportError):
                raise
            # Files can match their digests and still not contain what the card describes.
            except Exception as error:
                raise model_file.build_corrupt_model_error(self.name, str(error)[:200]) from error

    def get_member(self, index: int) -> Model:
        with self._load_lock:
            if index not in self._models:
                self._models[index] = self.load_member(index)
            return self._models[index]

    def preload(self) -> None:
        """Load every member now, so that scoring no longer needs their files."""
        for index in range(len(self.card.members)):
            self.get_member(index)

    def bind(self, sample: Sample, candidates: Candidates | None = None) -> "BoundPredictor":
        """Check compatibility with `sample` and build its features, before any pair is read.

        `BoundPredictor.score_candidates` accepts pairs of the `candidates` passed here.
        """
        name = self.name
        card = self.card
        feature_spec = card.feature_spec
        subject = "the sample"
        require_stored_model(name, card)
        reads_dna = card.spec.reads_sequence or (feature_spec and feature_spec.reads_dna)
        require(
            sample.reference.genome or not reads_dna,
            f"Model {name!r} reads DNA. Provide `genome`.",
            code="missing_genome",
        )
        check_assembly(name, card, sample.reference.assembly, subject)
        if not feature_spec:
            return BoundPredictor(self, sample, None)
        check_feature_version(name, card, feature_spec.version, "this release")
        check_optional_inputs(name, card, sample.inputs, subject)
        sample = restrict_sample(name, card, sample)
        check_inputs(
            name, card, list(sample.tracks), sample.reference.ctcf_sites is not None, subject
        )
        builder_class = registry.import_object(feature_spec.builder_path)
        if issubclass(builder_class, CandidateFeatureBuilder):
            builder = builder_class(sample, candidates)
        else:
            builder = builder_class(sample)
        check_columns(name, card, builder.columns, subject)
        return BoundPredictor(self, sample, builder)

    def find_held_out_pairs(self, pairs: Pairs) -> BoolArray:
        """Return (members, pairs): whether a member was trained on neither anchor's chromosome."""
        is_held_out = np.zeros((len(self.card.members), len(pairs)), bool)
        for index, member in enumerate(self.card.members):
            if pairs.has_coordinates and member.chromosomes is not None:
                is_enhancer_seen, is_promoter_seen = (
                    anchor.required_intervals.is_on_chromosomes(member.chromosomes)[anchor.index]
                    for anchor in pairs.anchors
                )
                is_held_out[index] = ~is_enhancer_seen & ~is_promoter_seen
        return is_held_out

    def select_members(self, pairs: Pairs) -> tuple[BoolArray, BoolArray]:
        """Select the members that hold out each pair's chromosomes, or else all.

        Return that (members, pairs) mask, and whether each pair is held out.
        """
        is_held_out = self.find_held_out_pairs(pairs)
        held_out = np.asarray(is_held_out.any(axis=0))
        return is_held_out | ~held_out, held_out

    def score(self, examples: Examples, is_bound: bool = False) -> PairScores:
        """Average over the members that `select_members` selects.

        With `is_bound`, return upper bounds of the scores, from `compute_bound_features`.
        """
        is_used, held_out = self.select_members(examples.pairs)
        sums = np.zeros((2, len(examples)))
        for index, mask in enumerate(is_used):
            if mask.any():
                rows = slice(None) if mask.all() else mask
                subset = examples if mask.all() else examples[mask]
                model = self.get_member(index)
                sums[:, rows] += score_member(model, subset, self.card.required_tracks, is_bound)
        scores, thresholds = sums / is_used.sum(axis=0)
        return PairScores(scores, thresholds, held_out)


@dataclass(frozen=True)
class BoundPredictor:
    """A predictor with the sample that it scores."""

    predictor: Predictor
    sample: Sample  # restricted to the model's inputs
    builder: FeatureBuilder | None

    def build_examples(self, pairs: Pairs, imported: Features | None = None) -> Examples:
        """Add the model's inputs to `pairs`. `imported` holds the features of their table."""
        if self.builder:
            return Examples(pairs, self.builder(pairs))
        if self.predictor.card.spec.reads_sequence and self.sample.reference.genome:
            return Examples(self.sample.reference.genome.attach_sequences(pairs))
        return Examples(pairs, imported)

    def __call__(self, pairs: Pairs, imported: Features | None = None) -> PairScores:
        if not len(pairs):
            return PairScores(np.empty(0), np.empty(0), np.empty(0, bool))
        return self.predictor.score(self.build_examples(pairs, imported))

    def score_candidates(self, block: CandidatePairs) -> PairScores:
        """Score candidate pairs, using their indices instead of a lookup by overlap and name."""
        builder = self.builder
        if not isinstance(builder, CandidateFeatureBuilder) or not len(block.pairs):
            return self(block.pairs)
        features = builder.compute_features(self.locate_candidates(block))
        return self.predictor.score(Examples(block.pairs, features))

    def bound_candidates(self, block: CandidatePairs) -> PairScores | None:
        """Return upper bounds in place of the scores, if they are cheaper to compute."""
        builder = self.builder
        if not isinstance(builder, CandidateFeatureBuilder) or not len(block.pairs):
            return None
        features = builder.compute_bound_features(self.locate_candidates(block))
        if features is None:
            return None
        return self.predictor.score(Examples(block.pairs, features), is_bound=True)

    def locate_candidates(self, block: CandidatePairs) -> LocatedPairs:
        assert isinstance(self.builder, CandidateFeatureBuilder)
        return self.builder.locator.locate_indices(block.element_indices, block.gene_indices)
