"""The genes of each variant: those linked to its elements, ranked by score, and the nearest one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epitool.formats.variants import Variants
from epitool.genome import BoolArray, IndexArray, IntArray
from epitool.genome.intervals import GlobalCoordinates, Intervals, find_overlaps, iter_range_indices
from epitool.linking.scoring import LinkSelection, ScoredCandidates, enumerate_within_groups
from epitool.runtime import parallel
from epitool.sample.candidates import Candidates

_VARIANT_BATCH_SIZE = 20_000


@dataclass(frozen=True)
class VariantOverlaps:
    """One row per overlap of a variant and an element, sorted by variant."""

    variant_indices: IndexArray
    element_indices: IndexArray

    @classmethod
    def from_intervals(cls, variants: Intervals, elements: Intervals) -> Self:
        variant_indices, element_indices = find_overlaps(variants, elements)
        order = np.lexsort((element_indices, variant_indices))
        return cls(variant_indices[order], element_indices[order])

    def iter_batches(self) -> Iterator["VariantOverlaps"]:
        """Yield batches that never split a variant's overlaps."""
        variants = np.unique(self.variant_indices)
        for batch in parallel.split_range(len(variants), _VARIANT_BATCH_SIZE):
            rows = slice(*np.searchsorted(self.variant_indices, variants[batch][[0, -1]] + [0, 1]))
            yield VariantOverlaps(self.variant_indices[rows], self.element_indices[rows])


@dataclass(frozen=True)
class RankedGenes:
    """One row per variant and gene, sorted by variant and rank."""

    variant_indices: IndexArray
    links: ScoredCandidates
    rank: IntArray  # from 1; undefined for a row without a score
    is_nearest: BoolArray  # true for one row of each variant

    @classmethod
    def make_empty(cls) -> Self:
        empty = np.empty(0, np.int64)
        return cls(empty, ScoredCandidates.concatenate([]), empty, np.empty(0, bool))

    def __getitem__(self, rows: BoolArray) -> "RankedGenes":
        return RankedGenes(
            self.variant_indices[rows], self.links[rows], self.rank[rows], self.is_nearest[rows]
        )

    def to_columns(self, variants: Variants) -> dict[str, Any]:
        return {
            "variant": pa.array(variants.name[self.variant_indices], pa.string()),
            "rank": pa.array(self.rank, mask=np.isnan(self.links.score)),
            "nearest": self.is_nearest.astype(np.int8),
        }


def _find_nearest_genes(queries: Intervals, start_sites: Intervals) -> IndexArray:
    """Find the index of the start site nearest to each query, or -1 if its chromosome has none."""
    coordinates = GlobalCoordinates()
    sites = coordinates.get_midpoints(start_sites)
    positions = coordinates.get_midpoints(queries)
    order = np.argsort(sites, kind="stable")
    insertion_points = np.searchsorted(sites[order], positions).clip(max=len(sites) - 1)
    left = order[np.maximum(insertion_points - 1, 0)]
    right = order[insertion_points]
    genes = np.where(abs(sites[left] - positions) <= abs(sites[right] - positions), left, right)
    is_same_contig = coordinates.get_offsets(start_sites)[genes] == coordinates.get_offsets(queries)
    return np.where(is_same_contig, genes, -1)


def _join_variants_to_genes(
    overlaps: VariantOverlaps, nearest_genes: IndexArray, scored: ScoredCandidates
) -> tuple[IndexArray, ScoredCandidates]:
    """Return one link per variant and gene, through the variant's top-scored element."""
    # The nearest gene gets a row even if it is outside the model's distance range.
    has_nearest = nearest_genes >= 0
    variant_batches = [overlaps.variant_indices[has_nearest]]
    link_batches = [
        ScoredCandidates.from_unscored(overlaps.element_indices, nearest_genes)[has_nearest]
    ]
    first = np.searchsorted(scored.element_indices, overlaps.element_indices)
    last = np.searchsorted(scored.element_indices, overlaps.element_indices, "right")
    for overlap_rows, link_rows in iter_range_indices(first, last):
        variant_batches.append(overlaps.variant_indices[overlap_rows])
        link_batches.append(scored[link_rows])
    variant_indices = np.concatenate(variant_batches)
    links = ScoredCandidates.concatenate(link_batches)

    order = np.lexsort((-links.score, links.gene_indices, variant_indices))
    is_new_variant = np.diff(variant_indices[order], prepend=-1) != 0
    is_new_gene = np.diff(links.gene_indices[order], prepend=-1) != 0
    top_rows = order[is_new_variant | is_new_gene]
    return variant_indices[top_rows], links[top_rows]


def rank_genes(
    variants: Intervals, overlaps: VariantOverlaps, scored: ScoredCandidates, candidates: Candidates
) -> Iterator[RankedGenes]:
    """Rank by score, then by distance. `scored` has every pair of the overlapped elements."""
    scored = scored[np.argsort(scored.element_indices, kind="stable")]
    sites = candidates.start_sites
    listed_genes = np.flatnonzero(candidates.genes.is_listed)
    positions = variants.midpoint
    for batch in overlaps.iter_batches():
        nearest = _find_nearest_genes(variants[batch.variant_indices], sites[listed_genes])
        nearest_genes = np.where(nearest >= 0, listed_genes[nearest], -1)
        variant_indices, links = _join_variants_to_genes(batch, nearest_genes, scored)
        distances = abs(positions[variant_indices] - sites.start[links.gene_indices])
        order = np.lexsort((distances, -links.score, variant_indices))
        variant_indices = variant_indices[order]
        ranks = enumerate_within_groups(variant_indices) + 1

        # Both sort orders group by variant, so each variant starts at the same row in both.
        is_nearest = np.zeros(len(variant_indices), bool)
        is_nearest[np.lexsort((distances[order], variant_indices))[ranks == 1]] = True
        yield RankedGenes(variant_indices, links[order], ranks, is_nearest)


def select_ranked(
    ranked: RankedGenes, selection: LinkSelection, gene_mask: BoolArray | None
) -> RankedGenes:
    """Apply `selection`, keeping the nearest gene and, with the default threshold, the top one."""
    is_selected = selection.is_selected(ranked.links)
    if selection.uses_model_threshold:
        is_selected |= ranked.rank == 1
    if selection.top:
        is_selected &= ranked.rank <= selection.top
    is_selected |= ranked.is_nearest
    if gene_mask is not None:
        is_selected &= gene_mask[ranked.links.gene_indices]
    return ranked[is_selected]
