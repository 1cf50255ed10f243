"""A conditional logit model of the gene through which a variant acts.

A variant's candidate genes compete in one softmax. A gene's logit is linear in a few named
features, so a model is a mapping from feature name to coefficient, and can be stored as JSON.
Probabilities are conditional on the variant being causal and acting through a listed gene.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from epitool.genome import Array, BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.intervals import concatenate_index_pairs, iter_range_indices

type Feature = tuple[str, Array]

MODEL_PATH = Path(__file__).with_name("gene_model.json")  # from tests/tools/shipped/variants.py
MAX_DISTANCE = 1_000_000
TSS_DISTANCE_KNOTS = (100, 1_000, 10_000, 30_000, 100_000, 1_000_000)
BODY_DISTANCE_KNOTS = (1_000, 10_000, 30_000, 100_000, 300_000, 1_000_000)
ANY_TSS_DISTANCE_KNOTS = (100, 1_000, 10_000, 100_000)
END_DISTANCE_KNOTS = (1_000, 10_000)
GENE_LENGTH_RANGE = (1_000, 1_000_000)
# Above the upper bound, a gene counts as expressed in some tissue and gains nothing further.
MAX_RPKM_RANGE = (0.1, 10.0)
MIN_EXPRESSION_PROBABILITY = 0.05
# An assumption, not a fitted value: eQTL carry no information about coding variants.
CODING_WEIGHT = 0.9


@dataclass(frozen=True)
class GeneProfiles:
    """Gene bodies, in any order. Arrays have shape (genes,), unless noted.

    Attributes:
        contigs: Non-negative integer contig codes.
        starts: 0-based starts.
        ends: Exclusive ends.
        is_reverse: Whether the gene is on the minus strand.
        max_rpkm: Highest expression over reference tissues; NaN where the gene is not listed.
        alternative_tss_genes: (sites,) gene index of each alternative start site. May be empty.
        alternative_tss_offsets: (sites,) bases from the body's 5' end, as in `VariantGenePairs`.
    """

    contigs: IndexArray
    starts: IntArray
    ends: IntArray
    is_reverse: BoolArray
    max_rpkm: FloatArray
    alternative_tss_genes: IndexArray
    alternative_tss_offsets: IntArray


@dataclass(frozen=True)
class SoftmaxCalibration:
    """A map from logits to probabilities that preserves each variant's ranking of genes.

    Attributes:
        logit_scale: Inverse temperature of the softmax.
        uniform_weight: Probability that is divided equally among a variant's pairs.
    """

    logit_scale: float
    uniform_weight: float


@dataclass(frozen=True)
class GeneModel:
    """The fitted values. The coefficients are by feature name."""

    gene_coefficients: Mapping[str, float]  # of `iter_gene_features`
    sample_coefficients: Mapping[str, float]  # of `iter_sample_features`
    calibration: SoftmaxCalibration

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"calibration": SoftmaxCalibration(**fields["calibration"])})


@dataclass(frozen=True)
class VariantGenePairs:
    """Variant-gene pairs, sorted by variant, then body distance. Arrays have shape (pairs,).

    Attributes:
        variant_indices: Index of the variant.
        gene_indices: Index into `GeneProfiles`.
        tss_offsets: Bases from the start site in the direction of transcription; upstream is < 0.
        body_distances: Bases from the gene body; 0 inside it.
        body_ranks: Rank of `body_distances` within the variant, from 1; ties share the lowest.
    """

    variant_indices: IndexArray
    gene_indices: IndexArray
    tss_offsets: IntArray
    body_distances: IntArray
    body_ranks: IntArray


@dataclass(frozen=True)
class SetRanking:
    """Set-gene rows, sorted by set, then rank. Arrays have shape (rows,).

    Attributes:
        set_indices: Index of the credible set.
        gene_indices: Index into `GeneProfiles`.
        ranks: From 1; ties are ordered by gene index.
        probabilities: They sum to 1 over each set.
        lead_pair_indices: Index into `VariantGenePairs` of the pair that contributes most.
    """

    set_indices: IndexArray
    gene_indices: IndexArray
    ranks: IntArray
    probabilities: FloatArray
    lead_pair_indices: IndexArray


@cache
def load_gene_model() -> GeneModel:
    return GeneModel.from_json(MODEL_PATH.read_text(encoding="ascii"))


def find_gene_pairs(
    genes: GeneProfiles, contigs: IndexArray, positions: IntArray
) -> VariantGenePairs:
    """Pair each variant with the genes whose body is within `MAX_DISTANCE`, else the nearest.

    Parameters:
        genes: The genes that compete.
        contigs: (variants,) contig codes. A variant on a contig without genes gets no pair.
        positions: (variants,) 0-based positions.
    """
    variant_blocks = [np.empty(0, np.int64)]
    gene_blocks = [np.empty(0, np.int64)]
    for contig in np.intersect1d(contigs, genes.contigs):
        variants = np.flatnonzero(contigs == contig)
        members = np.flatnonzero(genes.contigs == contig)
        members = members[np.argsort(genes.starts[members], kind="stable")]
        starts = genes.starts[members]
        # The running maximum is sorted even where genes are nested.
        last_bases = np.maximum.accumulate(genes.ends[members] - 1)
        queries = positions[variants]
        following = np.searchsorted(starts, queries, side="right")
        left_gaps = queries - np.concatenate([[-np.inf], last_bases])[following]
        right_gaps = np.concatenate([starts, [np.inf]])[following] - queries
        radii = np.maximum(np.minimum(left_gaps, right_gaps), MAX_DISTANCE).astype(np.int64)
        first = np.searchsorted(last_bases, queries - radii)
        last = np.searchsorted(starts, queries + radii, side="right")
        rows, member_rows = concatenate_index_pairs(iter_range_indices(first, last))
        candidates = members[member_rows]
        is_in_range = genes.ends[candidates] > (queries - radii)[rows]
        variant_blocks.append(variants[rows[is_in_range]])
        gene_blocks.append(candidates[is_in_range])

    variant_indices = np.concatenate(variant_blocks)
    gene_indices = np.concatenate(gene_blocks)
    from_start = positions[variant_indices] - genes.starts[gene_indices]
    to_end = genes.ends[gene_indices] - 1 - positions[variant_indices]
    body_distances = np.maximum(-np.minimum(from_start, to_end), 0)
    tss_offsets = np.where(genes.is_reverse[gene_indices], to_end, from_start)
    keys = (variant_indices << 32) + body_distances
    order = np.argsort(keys, kind="stable")
    variant_indices = variant_indices[order]
    return VariantGenePairs(
        variant_indices=variant_indices,
        gene_indices=gene_indices[order],
        tss_offsets=tss_offsets[order],
        body_distances=body_distances[order],
        body_ranks=_find_run_starts(keys[order]) - _find_run_starts(variant_indices) + 1,
    )


def compute_any_tss_distances(genes: GeneProfiles, pairs: VariantGenePairs) -> IndexArray:
    """Return the (pairs,) bases to the gene's nearest start site, alternative ones included."""
    primary_keys = np.arange(len(genes.starts)) << 32
    alternative_keys = (genes.alternative_tss_genes << 32) + genes.alternative_tss_offsets
    keys = np.sort(np.concatenate([primary_keys, alternative_keys]))
    queries = (pairs.gene_indices << 32) + pairs.tss_offsets
    following = np.searchsorted(keys, queries)
    left_gaps = np.abs(queries - keys.take(following - 1, mode="clip"))
    right_gaps = np.abs(queries - keys.take(following, mode="clip"))
    return np.asarray(np.minimum(left_gaps, right_gaps))


def iter_gene_features(genes: GeneProfiles, pairs: VariantGenePairs) -> Iterator[Feature]:
    """Yield the name and (pairs,) values of each feature that needs no sample."""
    lengths = genes.ends - genes.starts
    offsets = pairs.tss_offsets
    end_distances = np.abs(lengths[pairs.gene_indices] - 1 - offsets)
    yield from _iter_segments("tss_distance", np.abs(offsets), TSS_DISTANCE_KNOTS)
    any_tss_distances = compute_any_tss_distances(genes, pairs)
    yield from _iter_segments("any_tss_distance", any_tss_distances, ANY_TSS_DISTANCE_KNOTS)
    yield from _iter_segments("body_distance", pairs.body_distances, BODY_DISTANCE_KNOTS)
    yield from _iter_segments("end_distance", end_distances, END_DISTANCE_KNOTS)
    yield "log_body_rank", np.log(pairs.body_ranks, dtype=np.float32)
    yield "is_inside", pairs.body_distances == 0
    yield "is_upstream", offsets < 0
    yield "log_length", np.log10(np.clip(lengths, *GENE_LENGTH_RANGE))[pairs.gene_indices]
    # Both are 0 for an expressed gene, and constant for a species without reference tissues.
    relative_rpkm = np.clip(genes.max_rpkm, *MAX_RPKM_RANGE) / MAX_RPKM_RANGE[1]
    yield "log_max_rpkm", np.nan_to_num(np.log10(relative_rpkm))[pairs.gene_indices]
    yield "is_unlisted", np.isnan(genes.max_rpkm)[pairs.gene_indices]


def iter_sample_features(
    link_scores: FloatArray, expression_probabilities: FloatArray
) -> Iterator[Feature]:
    """Yield the name and (pairs,) values of each feature that needs peaks.

    Parameters:
        link_scores: (pairs,) score of the variant's element for the gene, without a threshold.
            0 where the variant is in no element, which leaves its probabilities unchanged.
        expression_probabilities: (pairs,) probability that the gene is expressed in the sample.
    """
    yield "link_score", link_scores
    yield "log_expression", np.log(np.maximum(expression_probabilities, MIN_EXPRESSION_PROBABILITY))


def compute_logits(features: Iterator[Feature], coefficients: Mapping[str, float]) -> FloatArray:
    """Return (pairs,) logits. Those of gene features and of sample features add."""
    return np.asarray(sum(coefficients[name] * values for name, values in features), np.float64)


def compute_probabilities(
    logits: FloatArray, variant_indices: IndexArray, calibration: SoftmaxCalibration
) -> FloatArray:
    """Return (pairs,) probabilities that sum to 1 over each run of sorted `variant_indices`."""
    softmax = compute_softmax(calibration.logit_scale * logits, variant_indices)
    uniform = 1 / np.bincount(variant_indices)[variant_indices]
    return softmax + calibration.uniform_weight * (uniform - softmax)


def apply_coding_annotations(
    probabilities: FloatArray, variant_indices: IndexArray, is_coding: BoolArray
) -> FloatArray:
    """Give `CODING_WEIGHT` of a variant's probability to the genes whose product it changes.

    Parameters:
        probabilities: (pairs,) from `compute_probabilities`.
        variant_indices: (pairs,) as in `VariantGenePairs`.
        is_coding: (pairs,) whether the variant is a coding or splice variant of that gene.
    """
    counts = np.bincount(variant_indices, is_coding)[variant_indices]
    coding_shares = is_coding / np.maximum(counts, 1)
    mixture = (1 - CODING_WEIGHT) * probabilities + CODING_WEIGHT * coding_shares
    return np.where(counts > 0, mixture, probabilities)


def rank_set_genes(
    pairs: VariantGenePairs,
    probabilities: FloatArray,
    set_indices: IndexArray,
    posteriors: FloatArray,
) -> SetRanking:
    """Average the variants' probabilities over each credible set, weighted by posterior.

    Parameters:
        pairs: The result of `find_gene_pairs`.
        probabilities: (pairs,) probability of each gene, given that the variant is causal.
        set_indices: (variants,) non-negative index of each variant's set.
        posteriors: (variants,) normalized here over a set's variants that have pairs.
            Where all of a set's are 0, its variants count equally.
    """
    pair_sets = set_indices[pairs.variant_indices]
    masses = probabilities * posteriors[pairs.variant_indices]
    masses = np.where(np.bincount(pair_sets, masses)[pair_sets] > 0, masses, probabilities)
    masses /= np.bincount(pair_sets, masses)[pair_sets]

    keys = (pair_sets << 32) + pairs.gene_indices
    order = np.argsort(keys, kind="stable")
    masses = masses[order]
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    totals = np.add.reduceat(masses, starts)
    leads = order[find_maxima(masses, starts)]

    row_order = np.lexsort((-totals, pair_sets[leads]))
    leads = leads[row_order]
    return SetRanking(
        set_indices=pair_sets[leads],
        gene_indices=pairs.gene_indices[leads],
        ranks=np.arange(len(leads)) - _find_run_starts(pair_sets[leads]) + 1,
        probabilities=totals[row_order],
        lead_pair_indices=leads,
    )


def compute_softmax(logits: FloatArray, groups: IndexArray) -> FloatArray:
    """Return the softmax of `logits` within each run of sorted `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    counts = np.diff(starts, append=len(logits))
    weights = np.exp(logits - np.repeat(np.maximum.reduceat(logits, starts), counts))
    return np.asarray(weights / np.repeat(np.add.reduceat(weights, starts), counts))


def find_maxima(values: FloatArray, starts: IndexArray) -> IndexArray:
    """Return the index of the first maximum in each run of `values` that begins at `starts`."""
    maxima = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    indices = np.flatnonzero(values == maxima)
    return indices[np.searchsorted(indices, starts)]


def _iter_segments(name: str, distances: IntArray, knots: tuple[int, ...]) -> Iterator[Feature]:
    """Yield a piecewise linear basis of log10 distance; a coefficient is one segment's slope."""
    logarithms = np.log10(np.maximum(distances, 1), dtype=np.float32)
    for low, high in pairwise(knots):
        bounds = np.log10([low, high], dtype=np.float32)
        yield f"{name}_{low}_{high}", np.clip(logarithms, *bounds) - bounds[0]


def _find_run_starts(keys: IntArray) -> IndexArray:
    """Return, for each of the sorted non-negative `keys`, the index of the first equal key."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return np.repeat(starts, np.diff(starts, append=len(keys)))
