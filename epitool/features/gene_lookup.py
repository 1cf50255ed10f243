"""The location of pairs among a sample's candidate elements and genes.

Pairs from a user's table are looked up by overlap and gene name. Candidate pairs carry their
indices. Both become `LocatedPairs`, the input of the regulation and ABC features.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from epitool.features.base import FeatureColumn, Features
from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray, StringArray
from epitool.genome.genes import strip_id_version
from epitool.genome.intervals import GlobalCoordinates, Intervals, iter_range_indices
from epitool.genome.pairs import Pairs
from epitool.sample.candidates import Candidates
from epitool.sample.sample import Sample

type Coordinates = Array  # integer, or float where midpoints are exact


@dataclass(frozen=True)
class TargetGenes:
    """The distinct genes of a set of pairs."""

    gene_indices: IndexArray  # into the sample's genes, or -1 for an unlisted gene
    start_sites: Intervals  # the active start site, or else the midpoint of the pair's promoter
    symbols: StringArray
    gene_ids: StringArray


@dataclass(frozen=True)
class LocatedPairs:
    """Pairs as indices into their distinct enhancers and target genes."""

    enhancers: Intervals
    element_indices: IndexArray  # per enhancer: its candidate element, or -1
    targets: TargetGenes
    enhancer_indices: IndexArray  # per pair, into `enhancers`
    target_indices: IndexArray  # per pair, into `targets`


def _factorize_indices(indices: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Compute np.unique with its inverse, without sorting."""
    is_used = np.zeros(indices.max(initial=0) + 1, bool)
    is_used[indices] = True
    distinct = np.flatnonzero(is_used)
    ranks = np.empty(len(is_used), np.int64)
    ranks[distinct] = np.arange(len(distinct))
    return distinct, ranks[indices]


class CandidateLocator:
    """Candidate elements and start sites in global coordinates, where the elements are sorted."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.coordinates = GlobalCoordinates()
        self.start, self.end = self.coordinates.get_spans(candidates.elements.intervals)
        self.midpoint = (self.start + self.end) // 2
        self.gene_site = self.coordinates.get_midpoints(candidates.start_sites)
        self._gene_contig_offset = self.coordinates.get_offsets(candidates.start_sites)

    def find_overlaps(self, start: IntArray, end: IntArray) -> tuple[IndexArray, IndexArray]:
        """Return the query index and the element index of every overlap, in order."""
        first = np.searchsorted(self.end, start, "right")
        batches = list(iter_range_indices(first, np.searchsorted(self.start, end)))
        empty = np.empty(0, int)
        return (
            np.concatenate([empty, *(queries for queries, _ in batches)]),
            np.concatenate([empty, *(elements for _, elements in batches)]),
        )

    def locate_indices(self, element_indices: IndexArray, gene_indices: IndexArray) -> LocatedPairs:
        """Locate candidate pairs from the element index and the gene index of each."""
        element_indices, enhancer_indices = _factorize_indices(element_indices)
        gene_indices, target_indices = _factorize_indices(gene_indices)
        genes = self.candidates.genes
        targets = TargetGenes(
            gene_indices,
            self.candidates.start_sites[gene_indices],
            genes.symbol[gene_indices],
            genes.gene_id[gene_indices],
        )
        enhancers = self.candidates.elements.intervals[element_indices]
        return LocatedPairs(enhancers, element_indices, targets, enhancer_indices, target_indices)

    def locate_pairs(self, pairs: Pairs, activity: FloatArray) -> LocatedPairs:
        """Look up a table's pairs. The elements' `activity` decides among overlapping ones."""
        used_indices, enhancer_indices = np.unique(pairs.enhancer.index, return_inverse=True)
        enhancers = pairs.enhancer.required_intervals[used_indices]
        element_indices = self._find_elements(enhancers, activity)
        targets, target_indices = self._find_targets(pairs)
        return LocatedPairs(enhancers, element_indices, targets, enhancer_indices, target_indices)

    def _find_elements(self, enhancers: Intervals, activity: FloatArray) -> IndexArray:
        """Find each enhancer's element with the largest activity times overlap, or -1."""
        start, end = self.coordinates.get_spans(enhancers)
        queries, elements = self.find_overlaps(start, end)
        overlap = np.minimum(end[queries], self.end[elements])
        overlap -= np.maximum(start[queries], self.start[elements])
        return find_group_argmax(len(enhancers), queries, elements, activity[elements] * overlap)

    def _find_targets(self, pairs: Pairs) -> tuple[TargetGenes, IndexArray]:
        """Find genes by symbol or unversioned id, on the chromosome of the pair's promoter."""
        symbols = pairs.get_text_column("promoter_name")
        gene_ids = pairs.get_text_column("gene_id")
        # A promoter nearly always has one gene, so look up only its first row and the exceptions.
        _, first_rows, target_indices = np.unique(
            pairs.promoter.index, return_index=True, return_inverse=True
        )
        exceptions = np.flatnonzero(
            (symbols != symbols[first_rows][target_indices])
            | (gene_ids != gene_ids[first_rows][target_indices])
        )
        target_indices[exceptions] = len(first_rows) + np.arange(len(exceptions))
        rows = np.concatenate([first_rows, exceptions])

        promoters = pairs.promoter.required_intervals[pairs.promoter.index[rows]]
        contig_offsets = self.coordinates.get_offsets(promoters)
        midpoints = self.coordinates.get_midpoints(promoters)
        matches = map(self._find_gene, symbols[rows], gene_ids[rows], contig_offsets, midpoints)
        gene_indices = np.array(list(matches), int)
        is_listed = gene_indices >= 0
        sites = np.where(is_listed, self.gene_site[gene_indices], midpoints) - contig_offsets
        genes = self.candidates.genes
        targets = TargetGenes(
            gene_indices,
            replace(promoters, start=sites, end=sites + 1),
            np.where(is_listed, genes.symbol[gene_indices], symbols[rows]),
            np.where(is_listed, genes.gene_id[gene_indices], gene_ids[rows]),
        )
        return targets, target_indices

    @cached_property
    def _gene_indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for names in (self.candidates.genes.symbol, self.candidates.genes.gene_id):
            for index, name in enumerate(names):
                indices[name].append(index)
        indices.pop("", None)
        return indices

    def _find_gene(self, symbol: str, gene_id: str, contig_offset: int, position: int) -> int:
        """Find the gene with either name that is nearest to `position`, or -1."""
        indices = [
            index
            for name in (strip_id_version(gene_id), strip_id_version(symbol))
            for index in self._gene_indices_by_name.get(name, ())
            if self._gene_contig_offset[index] == contig_offset
        ]
        return min(indices, key=lambda index: abs(self.gene_site[index] - position), default=-1)


class CandidateFeatureBuilder(ABC):
    """A feature builder whose features are defined on the sample's candidates."""

    columns: tuple[FeatureColumn, ...]
    element_activity: FloatArray  # for `CandidateLocator.locate_pairs`

    def __init__(self, sample: Sample, candidates: Candidates | None = None) -> None:
        """Derive the candidates from `sample`, unless the caller has already done so."""
        self.sample = sample
        self.locator = CandidateLocator(candidates or Candidates.from_sample(sample))

    @abstractmethod
    def compute_features(self, pairs: LocatedPairs) -> Features: ...

    def compute_bound_features(self, pairs: LocatedPairs) -> Features | None:
        """Compute the few columns from which a model can bound its scores, if there are any."""
        return None

    def __call__(self, pairs: Pairs) -> Features:
        return self.compute_features(self.locator.locate_pairs(pairs, self.element_activity))

    def is_covered(self, source: str, pairs: LocatedPairs) -> BoolArray:
        """Test if each pair's chromosome has candidates and, if `source` is one, that track."""
        sites = pairs.targets.start_sites
        is_covered = sites.is_on_chromosomes(self.sample.candidate_contigs)
        if (track := self.sample.tracks.get(source)) is not None:
            is_covered = is_covered & track.is_measured(sites)
        return is_covered[pairs.target_indices]


def find_group_argmax(
    group_count: int, groups: IndexArray, items: IndexArray, values: FloatArray
) -> IndexArray:
    """Return each group's item with the largest value, or -1 for an empty group."""
    order = np.lexsort((-values, groups))
    best_rows = order[np.diff(groups[order], prepend=-1) > 0]
    best_items = np.full(group_count, -1)
    best_items[groups[best_rows]] = items[best_rows]
    return best_items
