"""Scoring of a sample's candidate pairs, and their selection by threshold, rank and gene."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epitool.errors import UserError, require
from epitool.features.abc import AbcFeatures
from epitool.features.gene_lookup import CandidateFeatureBuilder, CandidateLocator
from epitool.features.regulation import RegulationFeatures
from epitool.features.regulation.expression import GeneExpression, estimate_expression
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.formats.links import ScoredLinks, build_string_column
from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.genome.genes import Genes
from epitool.genome.pairs import Pairs
from epitool.linking.abc_calls import AbcCallRules
from epitool.linking.pair_filter import PairFilter
from epitool.predictor.card import ModelCard
from epitool.predictor.predictor import BoundPredictor, PairScores
from epitool.runtime import parallel
from epitool.runtime.progress import Progress
from epitool.sample.candidates import PROMOTER_MARGIN, CandidatePairs, Candidates
from epitool.sample.optional_inputs import CONTACTS
from epitool.settings import MAX_LINK_DISTANCE, MIN_DISTANCE

_SIGNIFICANT_DIGITS = 5  # of a score
_MAX_CONCURRENT_BLOCKS = 4  # bounds the memory


@dataclass(frozen=True)
class ScoredCandidates:
    """One row per pair. The indices refer to the elements and genes of `Candidates`."""

    element_indices: IndexArray
    gene_indices: IndexArray
    score: FloatArray  # NaN if the model gives none
    threshold: FloatArray  # the model's, or NaN

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @classmethod
    def from_scores(cls, block: CandidatePairs, scores: PairScores) -> Self:
        rounded = round_scores(scores.score)
        return cls(block.element_indices, block.gene_indices, rounded, scores.threshold)

    @classmethod
    def from_unscored(cls, element_indices: IndexArray, gene_indices: IndexArray) -> Self:
        return cls(element_indices, gene_indices, *np.full((2, len(gene_indices)), np.nan))

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        blocks = blocks or [cls.from_unscored(np.empty(0, np.int64), np.empty(0, np.int64))]
        names = [column.name for column in fields(cls)]
        return cls(*(np.concatenate([getattr(block, name) for block in blocks]) for name in names))


def get_distance_range(card: ModelCard, max_distance: int | None = None) -> tuple[int, int]:
    """Return the inclusive range of element-gene distances that a model scores, in bases."""
    min_distance = MIN_DISTANCE if card.target == "contact" else 0
    limit = max(MAX_LINK_DISTANCE, card.spec.max_distance)
    max_distance = max_distance or card.spec.max_distance
    require(
        min_distance <= max_distance <= limit,
        f"`max_distance` must be from {max(min_distance, 1):,} to {limit:,} for this model, "
        f"got {max_distance:,}.",
        code="out_of_range",
    )
    if card.training_distances is None:
        return min_distance, max_distance
    min_trained, max_trained = card.training_distances
    if card.config.model == "regulation" and min_trained <= PROMOTER_MARGIN:
        min_trained = 0  # a fixed rule scores a gene's own promoter
    require(
        min_trained <= max_distance and max_trained >= min_distance,
        f"`model` was trained on pairs {min_trained:,} to {max_trained:,} bases apart, but "
        f"candidates are {min_distance:,} to {max_distance:,} bases apart. Use `predict()`.",
        code="unsupported_model",
    )
    return max(min_distance, min_trained), min(max_distance, max_trained)


def round_scores(scores: FloatArray) -> FloatArray:
    """Round before thresholding, so that filtering the printed scores selects the same rows."""
    exponents = np.floor(np.log10(np.maximum(np.nan_to_num(abs(scores)), 1e-15)))
    scale = 10 ** np.maximum(_SIGNIFICANT_DIGITS - 1 - exponents, 0)
    return np.rint(scores * scale) / scale


def _set_window_lengths(pairs: Pairs, lengths: tuple[int, int]) -> Pairs:
    enhancer = replace(pairs.enhancer, length=lengths[0])
    return replace(pairs, enhancer=enhancer, promoter=replace(pairs.promoter, length=lengths[1]))


@dataclass(frozen=True)
class Linker:
    candidates: Candidates
    scorer: BoundPredictor  # bound with the same candidates
    pair_filter: PairFilter = field(default_factory=PairFilter)

    @cached_property
    def distance_range(self) -> tuple[int, int]:
        return get_distance_range(self.scorer.predictor.card, self.pair_filter.max_distance)

    @cached_property
    def element_mask(self) -> BoolArray | None:
        """The elements that pass `pair_filter`, or None for all."""
        return self.pair_filter.select_elements(self.candidates)

    @cached_property
    def is_gene_covered(self) -> BoolArray:
        """Whether each gene is listed and its chromosome has an element."""
        contigs = self.candidates.elements.intervals.get_used_contigs()
        is_covered = self.candidates.start_sites.is_on_chromosomes(contigs)
        return is_covered & self.candidates.genes.is_listed

    def iter_scored(
        self,
        genes: BoolArray | None = None,
        elements: BoolArray | None = None,
        selection: "LinkSelection | None" = None,
    ) -> Iterator[ScoredCandidates]:
        """Yield blocks of complete genes. The masks select pairs, and change no score.

        A pair that cannot pass `selection` may have an upper bound or 0 in place of its score.
        """
        _, max_distance = self.distance_range
        if self.element_mask is not None:
            elements = self.element_mask if elements is None else elements & self.element_mask
        if selection and selection.uses_model_threshold and self._has_exact_abc_scores:
            genes = (
                self.expression.is_active if genes is None else genes & self.expression.is_active
            )
        is_unfiltered = genes is None and elements is None
        gene_count = int(self.is_gene_covered.sum()) if is_unfiltered else None
        progress = Progress("Scoring", gene_count, "genes")
        blocks = self.candidates.iter_pairs(max_distance, genes=genes, elements=elements)
        # These builders use one thread per block. The others parallelize within a block.
        is_single_threaded = isinstance(self.scorer.builder, CandidateFeatureBuilder)
        worker_count = _MAX_CONCURRENT_BLOCKS if is_single_threaded else 1
        # Genes that the user named are scored, so that the threshold is reported.
        silent_genes = self._find_silent_genes(selection) if genes is None else None
        score_block = partial(self._score_block, selection=selection, silent_genes=silent_genes)
        for scored in parallel.map_prefetched(score_block, blocks, worker_count):
            progress.advance(int(np.count_nonzero(np.diff(scored.gene_indices, prepend=-1))))
            yield scored

    def drop_near_pairs(self, block: CandidatePairs) -> CandidatePairs:
        """Drop the pairs below the model's minimum distance."""
        min_distance, _ = self.distance_range
        if not min_distance:
            return block
        distances = block.pairs.compute_distances()
        is_in_range = distances >= min_distance
        if self.scorer.predictor.card.config.model == "regulation":
            # A fixed rule scores a gene's own promoter, so that is no extrapolation.
            elements = block.pairs.enhancer.pair_intervals
            is_in_range |= distances - (elements.end - elements.start) // 2 < PROMOTER_MARGIN
        return block[is_in_range]

    def _score_block(
        self,
        block: CandidatePairs,
        selection: "LinkSelection | None",
        silent_genes: BoolArray | None,
    ) -> ScoredCandidates:
        block = self.drop_near_pairs(block)
        lengths = self.scorer.predictor.card.lengths
        block = replace(block, pairs=_set_window_lengths(block.pairs, lengths))
        if selection is None or selection.everything:
            return self.score_pairs(block)
        if silent_genes is None:
            return self._score_selectable(block, selection)
        # Without a threshold, these placeholders are never selected.
        scored = ScoredCandidates.from_unscored(block.element_indices, block.gene_indices)
        scored.score[:] = 0
        rows = ~silent_genes[block.gene_indices]
        active = self._score_selectable(block[rows], selection)
        scored.score[rows] = active.score
        scored.threshold[rows] = active.threshold
        return scored

    def _score_selectable(
        self, block: CandidatePairs, selection: "LinkSelection"
    ) -> ScoredCandidates:
        """Score the pairs whose upper bound passes `selection`. The others keep their bound."""
        bounds = self.scorer.bound_candidates(block)
        if bounds is None:
            return self.score_pairs(block)
        # Rounding raises a score by less than this factor.
        upper_bounds = bounds.score * (1 + 10.0 ** (1 - _SIGNIFICANT_DIGITS))
        scored = ScoredCandidates(
            block.element_indices, block.gene_indices, upper_bounds, bounds.threshold
        )
        rows = selection.is_selected(scored)
        scored.score[rows] = self.score_pairs(block[rows]).score
        return scored

    def _find_silent_genes(self, selection: "LinkSelection | None") -> BoolArray | None:
        """Find the genes whose scores the regulation model limits to below its threshold."""
        is_regulation = self.scorer.predictor.card.config.model == "regulation"
        if not (is_regulation and selection and selection.uses_model_threshold):
            return None
        return self.expression.call_weight == 0

    def score_pairs(self, block: CandidatePairs) -> ScoredCandidates:
        scores = self.scorer.score_candidates(block)
        if self.is_abc:
            scores = self._abc_rules.apply(scores, block.gene_indices)
        return ScoredCandidates.from_scores(block, scores)

    @property
    def is_abc(self) -> bool:
        return self.scorer.predictor.card.config.model == "abc"

    @cached_property
    def _abc_rules(self) -> AbcCallRules:
        return AbcCallRules.from_sample(
            self.scorer.sample,
            self.candidates,
            self.expression.is_active,
            self._has_exact_abc_scores,
        )

    @property
    def _has_exact_abc_scores(self) -> bool:
        """Whether silent genes keep ABC's scores, so that they must be omitted from the calls."""
        return self.is_abc and self.activity_index.locator.candidates.are_input_peaks

    @cached_property
    def activity_index(self) -> SampleActivityIndex:
        if isinstance(builder := self.scorer.builder, RegulationFeatures | AbcFeatures):
            return builder.activity_index
        return SampleActivityIndex(self.scorer.sample, CandidateLocator(self.candidates))

    @cached_property
    def expression(self) -> GeneExpression:
        if isinstance(builder := self.scorer.builder, RegulationFeatures):
            return builder.expression
        return estimate_expression(self.activity_index)

    @cached_property
    def _element_columns(self) -> dict[str, pa.Array]:
        columns = {"enhancer_name": self.candidates.names, "element_class": self.candidates.classes}
        return {name: build_string_column(values, len(values)) for name, values in columns.items()}

    @cached_property
    def _gene_columns(self) -> dict[str, pa.Array]:
        genes = self.candidates.genes
        strand = np.array(["-", ".", "+"], object)[genes.strand + 1]
        columns = {"gene": genes.symbol, "gene_id": genes.gene_id, "strand": strand}
        return {name: build_string_column(values, len(values)) for name, values in columns.items()}

    @cached_property
    def _gene_annotations(self) -> dict[str, pa.Array]:
        return {"expression_probability": pa.array(self.expression.probability.round(3))}

    @cached_property
    def _region_names(self) -> pa.Array:
        names = self.pair_filter.format_region_names(self.candidates)
        return build_string_column(names, len(names))

    def _build_annotations(self, scored: ScoredCandidates) -> dict[str, pa.Array]:
        """Build the last columns, which describe a pair and are not part of its key or score."""
        columns = {
            "element_class": self._element_columns["element_class"].take(scored.element_indices)
        }
        for name, column in self._gene_annotations.items():
            columns[name] = column.take(scored.gene_indices)
        if contact_map := self.scorer.sample.get_input(CONTACTS):
            positions = self.candidates.elements.intervals[scored.element_indices].midpoint
            sites = self.candidates.start_sites[scored.gene_indices]
            contacts = round_scores(contact_map.look_up_contacts(sites, positions))
            columns["contact"] = pa.array(contacts, mask=np.isnan(contacts))
        if self.pair_filter.regions is not None:
            columns["region"] = self._region_names.take(scored.element_indices)
        return columns

    def build_links(self, scored: ScoredCandidates, **extra_columns: Any) -> ScoredLinks:
        """Add coordinates and names. A start site gets its element's chromosome spelling."""
        elements = scored.element_indices
        genes = scored.gene_indices
        enhancers = self.candidates.elements.intervals[elements]
        sites = self.candidates.start_sites.start[genes]
        return ScoredLinks(
            enhancers,
            replace(enhancers, start=sites, end=sites + 1),
            scored.score,
            **{name: column.take(elements) for name, column in self._element_columns.items()},
            **{name: column.take(genes) for name, column in self._gene_columns.items()},
            extra_columns=extra_columns | self._build_annotations(scored),
        )


@dataclass(frozen=True)
class LinkSelection:
    threshold: float | None = None  # overrides the model's
    everything: bool = False
    top: int | None = None

    def __post_init__(self) -> None:
        require(
            self.threshold is None or not self.everything,
            "`threshold` and `everything=True` are mutually exclusive.",
            code="conflicting_options",
        )
        require(
            math.isfinite(self.threshold or 0),
            f"`threshold` must be a finite number, got {self.threshold}.",
            code="out_of_range",
        )
        require(
            self.top is None or self.top >= 1,
            f"`top` must be at least 1, got {self.top}.",
            code="out_of_range",
        )

    @property
    def uses_model_threshold(self) -> bool:
        return self.threshold is None and not self.everything

    def is_selected(self, scored: ScoredCandidates) -> BoolArray:
        if self.everything:
            return np.ones(len(scored), bool)
        return scored.score >= (scored.threshold if self.threshold is None else self.threshold)


@dataclass
class ScoringSummary:
    """Running counts and the threshold range of the scored blocks."""

    pair_count: int = 0
    unscored_count: int = 0
    min_threshold: float = math.inf
    max_threshold: float = -math.inf

    def add(self, scored: ScoredCandidates) -> ScoredCandidates:
        """Count `scored` and return it unchanged."""
        self.pair_count += len(scored)
        self.unscored_count += int(np.isnan(scored.score).sum())
        thresholds = scored.threshold[np.isfinite(scored.threshold)]
        self.min_threshold = float(thresholds.min(initial=self.min_threshold))
        self.max_threshold = float(thresholds.max(initial=self.max_threshold))
        return scored

    @property
    def threshold(self) -> float | None:
        """The model's lowest threshold. It varies with each chromosome's tracks and fold."""
        return float(self.min_threshold) if math.isfinite(self.min_threshold) else None

    def format_thresholds(self) -> str:
        bounds = (f"{value:.3g}" for value in (self.min_threshold, self.max_threshold))
        return " to ".join(dict.fromkeys(bounds))


def enumerate_within_groups(groups: IndexArray) -> IndexArray:
    """Return each row's zero-based index within its group. `groups` must be sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def select_top(scored: ScoredCandidates, count: int, per_gene: bool) -> ScoredCandidates:
    """Select the `count` highest scores of each element or gene, in descending order."""
    scored = scored[~np.isnan(scored.score)]
    groups = scored.gene_indices if per_gene else scored.element_indices
    order = np.lexsort((-scored.score, groups))
    return scored[order[enumerate_within_groups(groups[order]) < count]]


def select_links(
    blocks: Iterable[ScoredCandidates], selection: LinkSelection, per_gene: bool
) -> ScoredCandidates:
    def apply_top(scored: ScoredCandidates) -> ScoredCandidates:
        return select_top(scored, selection.top, per_gene) if selection.top else scored

    selected_blocks = [apply_top(block[selection.is_selected(block)]) for block in blocks]
    return apply_top(ScoredCandidates.concatenate(selected_blocks))


def find_genes(genes: Genes, names: Sequence[str]) -> BoolArray:
    """Return a mask of the genes with these symbols or ids. An exact match takes precedence."""
    mask = np.zeros(len(genes), bool)
    upper_symbols = np.array([symbol.upper() for symbol in genes.symbol], object)
    for name in names:
        is_match = (genes.symbol == name) & genes.is_listed
        if not is_match.any():
            gene_id = name.upper().partition(".")[0]
            is_id_match = (genes.gene_id == gene_id) & bool(gene_id)
            is_match = ((upper_symbols == name.upper()) | is_id_match) & genes.is_listed
        if not is_match.any():
            similar = difflib.get_close_matches(name.upper(), list(upper_symbols[genes.is_listed]))
            symbols = ", ".join(genes.symbol[upper_symbols == symbol][0] for symbol in similar)
            remedy = f"Did you mean {symbols}?" if similar else "Use a symbol or an id from it."
            raise UserError(
                f"`gene` {name!r} is not in the gene list. {remedy}", code="unknown_gene"
            )
        mask |= is_match
    return mask


def select_genes(linker: Linker, names: Sequence[str]) -> BoolArray | None:
    """Return a mask of the named genes, or None without names."""
    if not names:
        return None
    genes = linker.candidates.genes
    is_named = find_genes(genes, names)
    mask = is_named & linker.is_gene_covered
    # A pseudoautosomal gene is listed on both X and Y, and peaks on either suffice.
    uncovered = sorted(set(genes.symbol[is_named]) - set(genes.symbol[mask]))
    require(
        not uncovered,
        f"There are no peaks on the chromosome of `gene` {', '.join(uncovered)}.",
        code="uncovered_gene",
    )
    return mask
