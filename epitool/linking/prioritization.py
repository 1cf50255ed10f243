"""The genes of each credible set, ranked by the gene model, with the evidence for each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epitool.formats.consequences import Consequence
from epitool.formats.fine_mapping import FineMapping
from epitool.formats.links import build_string_column
from epitool.formats.tables.table import format_count
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.genome.genes import Genes, strip_id_version
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.linking import gene_model
from epitool.linking.gene_model import GeneModel, GeneProfiles, SetRanking, VariantGenePairs
from epitool.linking.gene_profiles import build_gene_profiles, encode_contigs
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample import Reference

_BATCH_SIZE = 20_000  # variants; a batch never splits a set
_PROBABILITY_DIGITS = 5
_PROMOTER_RADIUS = 1_000
_MIN_LINKED_SHARE = 0.1
_SILENT_PROBABILITY = 0.25
_SILENT_RPKM = 1.0
# How a variant changes a gene's product. The greater value takes precedence.
_NON_CODING, _SPLICE, _CODING = range(3)


def encode_pairs(indices: IndexArray, gene_indices: IndexArray) -> IntArray:
    """Return int64 keys that sort by `indices`, then by gene."""
    return (indices.astype(np.int64) << 32) + gene_indices


def _find_keys(sorted_keys: IntArray, queries: IntArray) -> IndexArray:
    """Return the index of each non-negative query in `sorted_keys`, or -1."""
    indices = np.searchsorted(sorted_keys, queries)
    return np.where(np.append(sorted_keys, -1)[indices] == queries, indices, -1)


@dataclass(frozen=True)
class SampleEvidence:
    """The highest score of each variant and gene, over all samples and elements."""

    keys: IntArray  # (pairs,) sorted; `encode_pairs` of the variant's id and the gene
    scores: FloatArray  # (pairs,)
    link_counts: IntArray  # (pairs,) samples in which the score reaches the model's threshold
    sample_indices: IndexArray  # (pairs,) into `sample_names`
    sample_names: pa.Array
    expression: FloatArray  # (genes,) highest probability of expression; 1 where it is unknown

    @classmethod
    def make_empty(cls, gene_count: int) -> "SampleEvidence":
        """Return the evidence of no sample, which changes no probability."""
        indices = np.empty(0, np.int64)
        names = pa.array([], pa.string())
        return cls(indices, np.empty(0), indices, indices, names, np.ones(gene_count))

    def find_pairs(self, variant_ids: IndexArray, gene_indices: IndexArray) -> IndexArray:
        """Return each pair's row, or -1 if it has no score."""
        return _find_keys(self.keys, encode_pairs(variant_ids, gene_indices))

    def iter_features(self, rows: IndexArray, genes: IndexArray) -> Iterator[gene_model.Feature]:
        return gene_model.iter_sample_features(
            np.append(self.scores, 0)[rows], self.expression[genes]
        )


@dataclass(frozen=True)
class CodingEffects:
    """The genes whose product a variant changes."""

    keys: IntArray  # sorted; `encode_pairs` of the variant's id and the gene
    effects: IntArray  # _SPLICE or _CODING

    @classmethod
    def from_consequences(
        cls, consequences: Sequence[Consequence], intervals: Intervals, genes: Genes
    ) -> "CodingEffects":
        """`Consequence.row` is a variant's id, and `intervals` has a row per consequence."""
        indices_by_name = defaultdict(list)
        for index, gene_names in enumerate(
            zip(genes.symbol, genes.gene_id) if consequences else ()
        ):
            for name in gene_names:
                indices_by_name[name].append(index)
        get_spans = GlobalCoordinates().get_spans
        gene_start, gene_end = get_spans(genes.body)
        effect_by_key: dict[int, int] = defaultdict(int)
        unknown_names = set()
        for (variant_id, names, is_splice), start, end in zip(consequences, *get_spans(intervals)):
            indices = [i for name in names for i in indices_by_name.get(strip_id_version(name), ())]
            if not names:
                is_containing = (gene_start < end) & (start < gene_end) & genes.is_coding
                indices = np.flatnonzero(is_containing).tolist()
            elif not indices:
                unknown_names.add(names[0])
            for index in indices:
                key = (variant_id << 32) + index
                effect_by_key[key] = max(effect_by_key[key], _SPLICE if is_splice else _CODING)
        if unknown_names:
            log_warning(
                f"Coding variants of {format_count(len(unknown_names), 'gene')} count as "
                f"non-coding, because the gene list lacks them, such as {min(unknown_names)}. "
                "To add genes, provide `genes`.",
                code="unknown_gene",
            )
        keys, effects = np.array(sorted(effect_by_key.items()), np.int64).reshape(-1, 2).T
        if len(keys):
            count = format_count(len(np.unique(keys >> 32)), "coding or splice variant")
            log_info(f"Assigned {count} to the annotated gene.", code="coding_variants")
        return cls(keys, effects)

    def get_effects(self, variant_ids: IndexArray, gene_indices: IndexArray) -> IntArray:
        rows = _find_keys(self.keys, encode_pairs(variant_ids, gene_indices))
        return np.append(self.effects, _NON_CODING)[rows]


def _choose_texts(conditions: dict[str, BoolArray]) -> pa.Array:
    """Return, for each row, the first text whose condition holds, or null."""
    indices = np.select(list(conditions.values()), range(len(conditions)), len(conditions))
    return pa.array([*conditions, None], pa.string()).take(indices)


def _select_pairs(pairs: VariantGenePairs, rows: IndexArray) -> VariantGenePairs:
    return replace(pairs, **{name: values[rows] for name, values in vars(pairs).items()})


def _find_nearest_genes(pairs: VariantGenePairs, variants: FineMapping) -> IndexArray:
    """Return, by set, the gene whose start site is nearest to the variant of highest posterior."""
    starts = np.flatnonzero(np.diff(pairs.variant_indices, prepend=-1))
    nearest_pairs = gene_model.find_maxima(-np.abs(pairs.tss_offsets), starts)
    variants = variants[pairs.variant_indices[starts]]
    set_starts = np.flatnonzero(np.diff(variants.set_indices, prepend=-1))
    top_variants = gene_model.find_maxima(variants.posteriors, set_starts)
    genes = np.full(len(variants.set_names), -1)
    genes[variants.set_indices[set_starts]] = pairs.gene_indices[nearest_pairs[top_variants]]
    return genes


@dataclass(frozen=True)
class Prioritizer:
    model: GeneModel
    genes: Genes
    profiles: GeneProfiles
    coordinates: GlobalCoordinates  # of the profiles' contig codes
    coding: CodingEffects
    evidence: SampleEvidence

    @classmethod
    def from_reference(
        cls, reference: Reference, coding: CodingEffects, evidence: SampleEvidence | None
    ) -> "Prioritizer":
        genes = reference.genes
        assert genes is not None
        coordinates = GlobalCoordinates()
        profiles = build_gene_profiles(reference, coordinates)
        evidence = evidence or SampleEvidence.make_empty(len(genes))
        return cls(gene_model.load_gene_model(), genes, profiles, coordinates, coding, evidence)

    def find_pairs(self, variants: Intervals) -> VariantGenePairs:
        contigs = encode_contigs(self.coordinates, variants)
        return gene_model.find_gene_pairs(self.profiles, contigs, variants.midpoint)

    def compute_probabilities(self, pairs: VariantGenePairs, variant_ids: IndexArray) -> FloatArray:
        """Return each pair's probability, given that its variant is causal."""
        pair_ids = variant_ids[pairs.variant_indices]
        features = gene_model.iter_gene_features(self.profiles, pairs)
        logits = gene_model.compute_logits(features, self.model.gene_coefficients)
        rows = self.evidence.find_pairs(pair_ids, pairs.gene_indices)
        features = self.evidence.iter_features(rows, pairs.gene_indices)
        logits += gene_model.compute_logits(features, self.model.sample_coefficients)
        probabilities = gene_model.compute_probabilities(
            logits, pairs.variant_indices, self.model.calibration
        )
        is_coding = self.coding.get_effects(pair_ids, pairs.gene_indices) != _NON_CODING
        return gene_model.apply_coding_annotations(probabilities, pairs.variant_indices, is_coding)

    def iter_tables(self, variants: FineMapping, top: int | None) -> Iterator[pa.Table]:
        """Yield the `top` genes, or all, of each set in file order. Every variant is in a set."""
        variants = variants[np.argsort(variants.set_indices, kind="stable")]
        boundaries = np.searchsorted(variants.set_indices, variants.set_indices[::_BATCH_SIZE])
        ranked_count = 0
        nearest_count = 0
        listed_count = 0
        for start, stop in pairwise([*np.unique(boundaries), len(variants)]):
            batch = variants[np.arange(start, stop)]
            pairs = self.find_pairs(batch.intervals)
            probabilities = self.compute_probabilities(pairs, batch.variant_ids)
            ranking = gene_model.rank_set_genes(
                pairs, probabilities, batch.set_indices, batch.posteriors
            )
            is_nearest = (
                _find_nearest_genes(pairs, batch)[ranking.set_indices] == ranking.gene_indices
            )
            ranked_count += int((ranking.ranks == 1).sum())
            nearest_count += int((ranking.ranks[is_nearest] == 1).sum())
            is_output = self.genes.is_listed[ranking.gene_indices] & (
                ranking.ranks <= (top or np.inf)
            )
            listed_count += len(np.unique(ranking.set_indices[is_output]))
            ranking = SetRanking(*(values[is_output] for values in vars(ranking).values()))
            leads = _select_pairs(pairs, ranking.lead_pair_indices)
            linked_shares = self._compute_linked_shares(batch, pairs, ranking)
            yield self._build_table(batch, ranking, leads, is_nearest[is_output], linked_shares)
        _log_set_counts(
            len(np.unique(variants.set_indices)), ranked_count, listed_count, nearest_count
        )

    def _compute_linked_shares(
        self, variants: FineMapping, pairs: VariantGenePairs, ranking: SetRanking
    ) -> FloatArray:
        """Return, per row, the share of the set's posterior on variants that link to the gene."""
        rows = self.evidence.find_pairs(
            variants.variant_ids[pairs.variant_indices], pairs.gene_indices
        )
        links = _select_pairs(pairs, np.flatnonzero(np.append(self.evidence.link_counts, 0)[rows]))
        link_keys = encode_pairs(variants.set_indices[links.variant_indices], links.gene_indices)
        keys, groups = np.unique(link_keys, return_inverse=True)
        masses = np.append(np.bincount(groups, variants.posteriors[links.variant_indices]), 0)
        totals = np.bincount(variants.set_indices, variants.posteriors)[ranking.set_indices]
        indices = _find_keys(keys, encode_pairs(ranking.set_indices, ranking.gene_indices))
        return masses[indices] / np.maximum(totals, np.finfo(float).tiny)

    def _describe_links(
        self, samples: pa.Array, link_counts: IntArray, shares: FloatArray
    ) -> pa.Array:
        """Describe the lead variant's links, or else those of the set's other variants."""
        suffixes = [f" and {count} more" for count in range(1, len(self.evidence.sample_names))]
        suffix = pa.array([None, "", *suffixes], pa.string()).take(link_counts)
        percent = pa.array(np.rint(100 * shares).astype(np.int64), mask=shares < _MIN_LINKED_SHARE)
        return pc.coalesce(
            pc.binary_join_element_wise("linked in ", samples, suffix, ""),
            pc.binary_join_element_wise(
                percent.cast(pa.string()), "% of the posterior is linked", ""
            ),
        )

    def _describe_evidence(
        self, leads: VariantGenePairs, effects: IntArray, link: pa.Array
    ) -> pa.Array:
        tss_distances = gene_model.compute_any_tss_distances(self.profiles, leads)
        location = _choose_texts(
            {
                "coding variant": effects == _CODING,
                "splice variant": effects == _SPLICE,
                "in the promoter": np.abs(leads.tss_offsets) <= _PROMOTER_RADIUS,
                "in an alternative promoter": tss_distances <= _PROMOTER_RADIUS,
                "inside the gene": leads.body_distances == 0,
                "nearest gene body": leads.body_ranks == 1,
            }
        )
        kilobases = pa.array(np.maximum(np.rint(leads.body_distances / 1000), 1).astype(np.int64))
        distance = pc.binary_join_element_wise(kilobases.cast(pa.string()), "kb from the gene", " ")
        # A lineage gene may be absent from the reference tissues, so the samples take precedence.
        is_rare = (self.profiles.max_rpkm < _SILENT_RPKM) & (len(self.evidence.sample_names) == 0)
        is_silent = self.evidence.expression < _SILENT_PROBABILITY
        expression = _choose_texts(
            {
                "probably silent": is_silent[leads.gene_indices],
                "rarely expressed": is_rare[leads.gene_indices],
            }
        )
        clauses = (pc.coalesce(location, distance), link, expression)
        return pc.binary_join_element_wise(*clauses, "; ", null_handling="skip")

    def _build_table(
        self,
        variants: FineMapping,
        ranking: SetRanking,
        leads: VariantGenePairs,
        is_nearest: BoolArray,
        linked_shares: FloatArray,
    ) -> pa.Table:
        """`leads` has the pair that contributes most to each row of `ranking`."""
        genes = ranking.gene_indices
        variant_ids = variants.variant_ids[leads.variant_indices]
        effects = self.coding.get_effects(variant_ids, genes)
        rows = self.evidence.find_pairs(variant_ids, genes)
        nullable_rows = pa.array(rows, mask=rows < 0)
        samples = self.evidence.sample_names.take(self.evidence.sample_indices).take(nullable_rows)
        link_counts = np.append(self.evidence.link_counts, 0)[rows]
        link = self._describe_links(samples, link_counts, linked_shares)
        return pa.table(
            {
                "trait": variants.trait_names.take(variants.trait_indices[leads.variant_indices]),
                "credible_set": variants.set_names.take(ranking.set_indices),
                "gene": pa.array(self.genes.symbol, pa.string()).take(genes),
                "gene_id": build_string_column(self.genes.gene_id[genes], len(genes)),
                "rank": ranking.ranks,
                "probability": ranking.probabilities.round(_PROBABILITY_DIGITS),
                "nearest": is_nearest.astype(np.int8),
                "distance": np.abs(leads.tss_offsets),
                "lead_variant": pa.array(variants.names, pa.string()).take(leads.variant_indices),
                "sample": samples,
                "link_score": pa.array(self.evidence.scores).take(nullable_rows),
                "evidence": self._describe_evidence(leads, effects, link),
            }
        )


def _log_set_counts(
    set_count: int, ranked_count: int, listed_count: int, nearest_count: int
) -> None:
    log_info(
        f"Ranked the genes of {format_count(ranked_count, 'set')}. The top gene has the nearest "
        f"start site in {nearest_count:,} of them.",
        code="set_counts",
    )
    if ranked_count < set_count:
        log_warning(
            f"Omitted {format_count(set_count - ranked_count, 'set')} on a contig without genes.",
            code="omitted_sets",
        )
    if listed_count < ranked_count:
        log_warning(
            f"Omitted {format_count(ranked_count - listed_count, 'set')} whose genes are not in "
            "`genes`.",
            code="omitted_sets",
        )
