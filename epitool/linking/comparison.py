"""The links and genes that are specific to each group of samples.

Fold changes and tests use the elements' normalized accessibility, and never the scores, which
depend on depth through the peak calls. Scores and expression probabilities say which genes a
difference concerns. docs/compare.md has the formulas.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epitool.errors import UserError, require
from epitool.evaluation.differential import (
    Design,
    LogSignal,
    average_others,
    compute_fdr,
    compute_p_values,
    estimate_fold_changes,
    normalize_counts,
    normalize_peak_signal,
)
from epitool.features.regulation.activity import CoveredRegions, estimate_genome_share
from epitool.formats.links import LinkMetadata, build_link_table, build_string_column
from epitool.formats.tables.table import format_examples
from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.genome.intervals import GlobalCoordinates
from epitool.linking.sample_scores import SampleScorer, ScoreBlock
from epitool.linking.scoring import LinkSelection, round_scores
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.sample_set import SampleSet

MAX_FDR = 0.05
MIN_LINK_FOLD_CHANGE = 3  # of a specific link, without replicates
MIN_GENE_LOG2_FOLD_CHANGE = 0.5  # lower, since a gene's mean includes its unchanged elements
_HALF_WEIGHT_DISTANCE = 20_000  # bases: the distance at which a link counts half for its gene
_LINK_COUNT_EXPONENT = 0.25  # keeps genes with many links from leading by number alone
_PROBABILITY_RANGE = (0.01, 0.99)
_TABLE_ROW_COUNT = 200_000


@dataclass(frozen=True)
class Accessibility:
    """The normalized signal of the shared elements that all samples have measured."""

    signal: LogSignal
    element_rows: IndexArray  # per shared element: its row in `signal`, or -1

    @classmethod
    def from_sample_set(cls, sample_set: SampleSet) -> Self:
        has_signal = sample_set.is_called.any(axis=1)
        is_missing = np.isnan(sample_set.signal)
        is_compared = has_signal & ~is_missing.any(axis=1)
        require(
            is_compared.any(),
            "No chromosome has signal in every sample. Check the chromosome names, or leave out "
            "the incomplete samples.",
            code="no_shared_chromosome",
        )
        if (is_omitted := has_signal & ~is_compared).any():
            contigs = sample_set.elements.intervals[is_omitted].get_used_contigs()
            names = np.array(sample_set.names, object)[is_missing[is_omitted].any(axis=0)]
            log = log_warning if is_omitted.mean() > 0.01 else log_info
            log(
                f"{is_omitted.sum():,} elements are not compared: they are on "
                f"{format_examples(contigs)}, without signal in {format_examples(list(names))}.",
                code="uncompared_elements",
            )
        values = sample_set.signal[is_compared]
        if sample_set.has_read_counts:
            signal = normalize_counts(values)
        else:
            coordinates = GlobalCoordinates()
            start, end = coordinates.get_spans(sample_set.elements.intervals[is_compared])
            candidates = sample_set.candidates
            genome_share = estimate_genome_share(
                CoveredRegions.from_spans(np.sort(start), np.sort(end)),
                coordinates.get_midpoints(candidates.start_sites),
                candidates.genes.coding,
            )
            signal = normalize_peak_signal(values, sample_set.is_called[is_compared], genome_share)
        return cls(signal, np.where(is_compared, np.cumsum(is_compared) - 1, -1))


@dataclass(frozen=True)
class Differences:
    """One row per group and link, or per group and gene."""

    group_indices: IndexArray
    gene_indices: IndexArray
    element_indices: IndexArray  # -1 in a gene's row
    score: FloatArray
    other_score: FloatArray
    log2_fold_change: FloatArray
    specificity: FloatArray
    p_value: FloatArray
    fdr: FloatArray
    is_specific: BoolArray

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(block, name) for block in blocks]) for name in names))

    @classmethod
    def from_matrices(cls, mask: BoolArray, **matrices: Any) -> Self:
        """Select from arrays that broadcast to the (features, groups) shape of `mask`."""
        matrices["group_indices"] = np.arange(mask.shape[1], dtype=np.int32)
        indices = np.nonzero(mask)
        return cls(
            **{
                name: np.broadcast_to(matrix, mask.shape)[indices]
                for name, matrix in matrices.items()
            }
        )

    def sort(self) -> Self:
        """Sort by descending specificity."""
        return self[np.argsort(-self.specificity, kind="stable")]


@dataclass(frozen=True)
class _GeneBlock:
    """The contribution of one block of links to the comparison of genes, by gene and group."""

    gene_indices: IndexArray
    values: FloatArray  # (genes, samples), like `counting_variance`
    counting_variance: FloatArray
    score: FloatArray
    log2_fold_change: FloatArray
    specificity: FloatArray
    has_changed_link: BoolArray


def get_thresholds(block: ScoreBlock, selection: LinkSelection) -> FloatArray:
    """Return the minimum score of a link, for each of `block.scores`."""
    if selection.uses_model_threshold:
        return block.thresholds
    return np.full_like(block.scores, -np.inf if selection.everything else selection.threshold)


def select_contrast(sample_set: SampleSet, contrast: str | Sequence[str]) -> SampleSet:
    """Keep two groups. A name that is no group's selects a sample, as a group of its own."""
    known_names = dict.fromkeys([*sample_set.groups, *sample_set.names])
    options: list[tuple[str, ...]]
    if isinstance(contrast, str):  # a name may contain commas
        commas = [index for index, character in enumerate(contrast) if character == ","]
        options = [(contrast[:index].strip(), contrast[index + 1 :].strip()) for index in commas]
    else:
        options = [tuple(map(str, contrast))]
    for names in options:
        if len(names) == len(set(names) & set(known_names)) == 2:
            sample_names = set(names) - set(sample_set.groups)
            members = [
                replace(member, group=member.name) if member.name in sample_names else member
                for member in sample_set.members
            ]
            selected = [member for name in names for member in members if member.group == name]
            return replace(sample_set, members=tuple(selected))
    raise UserError(
        f"`contrast` must be two different names, such as 'A,B', got {contrast!r}. "
        f"The groups and samples are {', '.join(known_names)}.",
        code="unknown_sample",
    )


class GroupComparison:
    """Compares each group with the others, over the blocks of links that it is given."""

    def __init__(
        self, scorer: SampleScorer, selection: LinkSelection, keeps_all_links: bool = False
    ) -> None:
        """`selection` has the threshold of a link. By default only the specific links are kept."""
        self.scorer = scorer
        self._selection = selection
        self._keeps_all_links = keeps_all_links
        groups = scorer.sample_set.groups
        self.group_names = list(dict.fromkeys(groups))
        require(
            len(self.group_names) > 1,
            f"A comparison requires at least two groups, got only {groups[0]!r}. Add samples, or "
            "compare two samples of the group with `contrast`.",
            code="too_few_groups",
        )
        self.design = Design(np.array([self.group_names.index(group) for group in groups]))
        self.accessibility = Accessibility.from_sample_set(scorer.sample_set)
        self._link_blocks: list[Differences] = []
        self._gene_blocks: list[_GeneBlock] = []

    @cached_property
    def _element_statistics(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Log2 fold changes, p-values and FDRs, as (elements, groups)."""
        signal = self.accessibility.signal
        p_values = compute_p_values(signal, self.design)
        return estimate_fold_changes(signal, self.design), p_values, compute_fdr(p_values)

    @cached_property
    def _expression_weights(self) -> FloatArray:
        """log2(1 + the odds ratio of expression), as (genes, groups). It is 1 for equal odds."""
        probabilities = np.clip(self.scorer.expression_probabilities, *_PROBABILITY_RANGE)
        log_odds = self.design.average_groups(np.log2(probabilities / (1 - probabilities)))
        return np.logaddexp2(0, log_odds - average_others(log_odds))

    def _compute_distance_weights(self, elements: IndexArray, genes: IndexArray) -> FloatArray:
        candidates = self.scorer.sample_set.candidates
        sites = candidates.start_sites.start[genes]
        distances = abs(candidates.elements.intervals.midpoint[elements] - sites)
        return 1 / (1 + distances[:, None] / _HALF_WEIGHT_DISTANCE)

    def add(self, block: ScoreBlock) -> None:
        """Compare a block of links that has all the links of its genes."""
        rows = self.accessibility.element_rows[block.element_indices]
        is_compared = (rows >= 0) & ~np.isnan(block.scores).any(axis=1)
        rows = rows[is_compared]
        elements = block.element_indices[is_compared].astype(np.int32)
        genes = block.gene_indices[is_compared].astype(np.int32)
        sample_scores = block.scores[is_compared]
        thresholds = get_thresholds(block, self._selection)[is_compared]
        score = round_scores(self.design.average_groups(sample_scores))
        is_linked = score >= self.design.average_groups(thresholds)
        fold_change, p_value, fdr = (matrix[rows] for matrix in self._element_statistics)
        is_changed = is_linked & (fold_change >= np.log2(MIN_LINK_FOLD_CHANGE))
        is_specific = np.where(self.design.is_tested, is_linked & (fdr < MAX_FDR), is_changed)
        other_score = average_others(score)
        weighted_change = fold_change * self._expression_weights[genes]
        self._link_blocks.append(
            Differences.from_matrices(
                is_specific | self._keeps_all_links,
                gene_indices=genes[:, None],
                element_indices=elements[:, None],
                score=score,
                other_score=other_score,
                log2_fold_change=fold_change,
                specificity=score * weighted_change,
                p_value=p_value,
                fdr=fdr,
                is_specific=is_specific,
            )
        )

        starts = np.flatnonzero(np.diff(genes, prepend=-1))

        def sum_by_gene(values: FloatArray) -> FloatArray:
            return np.add.reduceat(values, starts)

        # The weights ignore the groups, so that they cannot create a difference.
        distance_weights = self._compute_distance_weights(elements, genes)
        weights = distance_weights * np.maximum(sample_scores.mean(axis=1, keepdims=True), 1e-9)
        total_weights = sum_by_gene(weights)
        weights /= np.repeat(total_weights, np.diff(starts, append=len(genes)), axis=0)
        gains = distance_weights * np.maximum(score - other_score, 0)
        signal = self.accessibility.signal[rows]
        variance = 0 if signal.counting_variance is None else signal.counting_variance
        self._gene_blocks.append(
            _GeneBlock(
                genes[starts],
                sum_by_gene(weights * signal.values),
                sum_by_gene(weights**2 * variance),
                sum_by_gene(score * is_linked),
                sum_by_gene(weights * fold_change),
                sum_by_gene(gains * weighted_change) / (1 + total_weights) ** _LINK_COUNT_EXPONENT,
                np.logical_or.reduceat(is_changed, starts),
            )
        )

    @cached_property
    def links(self) -> Differences:
        """The kept links, most specific first. Read it after the last `add`."""
        links = Differences.concatenate(self._link_blocks)
        self._link_blocks = []
        return links.sort()

    @cached_property
    def genes(self) -> Differences:
        """Every gene with a link in any sample, for each group, most specific first."""
        genes = _GeneBlock(
            *(
                np.concatenate([getattr(block, field.name) for block in self._gene_blocks])
                for field in fields(_GeneBlock)
            )
        )
        variance = genes.counting_variance if self.scorer.sample_set.has_read_counts else None
        p_value = compute_p_values(LogSignal(genes.values, variance), self.design)
        fdr = compute_fdr(p_value)
        is_changed = genes.has_changed_link & (genes.log2_fold_change >= MIN_GENE_LOG2_FOLD_CHANGE)
        is_significant = (genes.score > 0) & (fdr < MAX_FDR)
        return Differences.from_matrices(
            np.ones(fdr.shape, bool),
            gene_indices=genes.gene_indices[:, None],
            element_indices=-1,
            score=genes.score,
            other_score=average_others(genes.score),
            log2_fold_change=genes.log2_fold_change,
            specificity=genes.specificity,
            p_value=p_value,
            fdr=fdr,
            is_specific=np.where(self.design.is_tested, is_significant, is_changed),
        ).sort()

    def describe_test(self) -> str:
        """State which groups are tested, and what is called specific."""
        untested = np.array(self.group_names, object)[~self.design.is_tested]
        tested_text = f"Specific means an FDR below {MAX_FDR} in a moderated t-test of replicates."
        if not len(untested):
            return tested_text
        untested_text = (
            "a test requires replicates in a group and in another one. A specific link's element "
            f"is at least {MIN_LINK_FOLD_CHANGE} times as accessible as in the other "
            "groups, and no significance is claimed."
        )
        if len(untested) == len(self.group_names):
            return f"Nothing is tested: {untested_text}"
        return f"{tested_text} Not tested are {format_examples(list(untested))}: {untested_text}"

    def count_specific(self, differences: Differences) -> list[int]:
        groups = differences.group_indices[differences.is_specific]
        return np.bincount(groups, minlength=len(self.group_names)).tolist()

    def iter_tables(self, differences: Differences, by: str) -> Iterator[pa.Table]:
        """Yield the rows as at least one table. `by` is "link" or "gene"."""
        genes = self.scorer.sample_set.candidates.genes
        probabilities = self.design.average_groups(self.scorer.expression_probabilities)
        probabilities = probabilities.astype(float).round(3)
        group_names = pa.array(self.group_names, pa.string())
        for rows in list(parallel.split_range(len(differences), _TABLE_ROW_COUNT)) or [slice(0)]:
            block = differences[rows]
            if by == "link":
                links = self.scorer.build_links(
                    block.element_indices, block.gene_indices, block.score
                )
                table = build_link_table("tsv", links, LinkMetadata(self.scorer.predictor.name))
                columns = {name: table[name] for name in table.column_names if name != "score"}
                probability = probabilities[block.gene_indices, block.group_indices]
                columns["expression_probability"] = probability
            else:
                columns = {
                    name: build_string_column(values[block.gene_indices], len(block))
                    for name, values in (("gene", genes.symbol), ("gene_id", genes.gene_id))
                }
            for name in ("score", "other_score", "log2_fold_change", "specificity"):
                columns[name] = round_scores(getattr(block, name).astype(float))
            for name in ("p_value", "fdr"):
                columns[name] = pa.array(getattr(block, name), from_pandas=True)
            yield pa.table({"group": group_names.take(block.group_indices), **columns})
