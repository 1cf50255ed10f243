"""The linker of one of many samples, which scores its local elements under the shared ones.

Local elements are those that the sample would have if it were linked alone.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from epitool.features.gene_lookup import CandidateLocator, LocatedPairs
from epitool.features.regulation.expression import GeneExpression
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.formats.links import build_string_column
from epitool.genome import BoolArray, IndexArray
from epitool.genome.pairs import Elements, Pairs
from epitool.linking.scoring import Linker, LinkSelection, ScoredCandidates
from epitool.predictor.predictor import BoundPredictor
from epitool.runtime import parallel
from epitool.sample.candidates import CandidatePairs, Candidates

_BLOCK_PAIRS = 100_000
_MAX_CONCURRENT_BLOCKS = 4


@dataclass(frozen=True)
class _MappedPredictor(BoundPredictor):
    """Scores pairs of shared elements with the features of the sample's local elements."""

    local_candidates: Candidates
    shared_candidates: Candidates
    local_indices: IndexArray  # per shared element, or -1 if the sample has not called it

    @cached_property
    def _locator(self) -> CandidateLocator:
        """Locates a shared element at the bounds that it has in this sample."""
        shared = self.shared_candidates.elements
        local = self.local_candidates.elements.intervals[self.local_indices]
        is_called = self.local_indices >= 0
        intervals = replace(
            shared.intervals,
            start=np.where(is_called, local.start, shared.intervals.start),
            end=np.where(is_called, local.end, shared.intervals.end),
        )
        elements = replace(shared, intervals=intervals)
        return CandidateLocator(replace(self.local_candidates, elements=elements))

    def locate_candidates(self, block: CandidatePairs) -> LocatedPairs:
        located = self._locator.locate_indices(block.element_indices, block.gene_indices)
        return replace(located, element_indices=self.local_indices[located.element_indices])


@dataclass(frozen=True)
class SharedLinker(Linker):
    """Names and filters the pairs of shared elements. It has no sample, so it scores nothing."""

    has_contacts: bool = False  # whether any sample has a contact map

    @cached_property
    def _gene_annotations(self) -> dict[str, pa.Array]:
        return {}


@dataclass(frozen=True, kw_only=True)
class SampleLinker(Linker):
    """The linker of one sample. Its element indices are those of the shared elements."""

    local: Linker  # of the sample's local elements
    shared: SharedLinker
    is_called: BoolArray  # per shared element
    scores_uncalled: bool = True

    @classmethod
    def from_local(cls, local: Linker, shared: SharedLinker, local_indices: IndexArray) -> Self:
        """`local_indices` has each shared element's index among the local ones, or -1."""
        candidates = shared.candidates
        start_sites = local.candidates.start_sites
        if not np.array_equal(start_sites.start, candidates.start_sites.start):
            candidates = replace(candidates, start_sites=start_sites)
        bound = local.scorer
        scorer = _MappedPredictor(
            bound.predictor,
            bound.sample,
            bound.builder,
            local.candidates,
            candidates,
            local_indices,
        )
        return cls(
            candidates,
            scorer,
            shared.pair_filter,
            local=local,
            shared=shared,
            is_called=local_indices >= 0,
        )

    def restrict_to(self, selection: LinkSelection) -> Self:
        """Omit the uncalled elements under the model's threshold, as a run of this sample does."""
        return replace(self, scores_uncalled=not selection.uses_model_threshold)

    @cached_property
    def element_mask(self) -> BoolArray | None:
        mask = self.pair_filter.select_elements(self.candidates)
        if self.scores_uncalled:
            return mask
        return self.is_called if mask is None else mask & self.is_called

    @cached_property
    def activity_index(self) -> SampleActivityIndex:
        """The index of the sample's local elements."""
        return self.local.activity_index

    @cached_property
    def expression(self) -> GeneExpression:
        return self.local.expression

    @cached_property
    def _element_columns(self) -> dict[str, pa.Array]:
        columns = self.shared._element_columns
        if self.candidates is self.shared.candidates:
            return columns
        classes = self.candidates.classes
        return columns | {"element_class": build_string_column(classes, len(classes))}

    @cached_property
    def _gene_columns(self) -> dict[str, pa.Array]:
        return self.shared._gene_columns

    @cached_property
    def _region_names(self) -> pa.Array:
        return self.shared._region_names

    def _build_annotations(self, scored: ScoredCandidates) -> dict[str, pa.Array]:
        columns = super()._build_annotations(scored)
        regions = {"region": columns.pop("region")} if "region" in columns else {}
        if self.shared.has_contacts:
            columns.setdefault("contact", pa.nulls(len(scored), pa.float64()))
        sample = build_string_column(self.scorer.sample.name, len(scored))
        return columns | regions | {"sample": sample}

    def score_indices(
        self, element_indices: IndexArray, gene_indices: IndexArray
    ) -> ScoredCandidates:
        """Score the given pairs, in order. Sorting them by gene is fastest."""
        candidates = self.candidates
        lengths = self.scorer.predictor.card.lengths

        def score_block(rows: slice) -> ScoredCandidates:
            elements = element_indices[rows]
            genes = gene_indices[rows]
            anchors = []
            for intervals, indices, length in zip(
                (candidates.elements.intervals, candidates.start_sites), (elements, genes), lengths
            ):
                distinct_indices, index = np.unique(indices, return_inverse=True)
                distinct = intervals[distinct_indices]
                anchors.append(Elements(index, distinct.compute_hashes(), length, distinct))
            return self.score_pairs(CandidatePairs(Pairs(anchors[0], anchors[1]), elements, genes))

        blocks = parallel.split_range(len(gene_indices), _BLOCK_PAIRS)
        return ScoredCandidates.concatenate(
            list(parallel.map_prefetched(score_block, blocks, _MAX_CONCURRENT_BLOCKS))
        )
