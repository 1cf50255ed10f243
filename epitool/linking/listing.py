"""The output tables of `link`, with log messages that count the selected and omitted rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.links import LinkMetadata, build_link_table
from epitool.formats.tables.table import format_examples
from epitool.formats.variant_columns import append_variant_columns
from epitool.formats.variants import Variants
from epitool.genome import BoolArray
from epitool.genome.intervals import GlobalCoordinates, has_overlap
from epitool.linking.scoring import (
    Linker,
    LinkSelection,
    ScoredCandidates,
    ScoringSummary,
    select_links,
)
from epitool.linking.variants import RankedGenes, VariantOverlaps, rank_genes, select_ranked
from epitool.runtime.progress import log_info, log_warning

_EXTENSIBLE_STYLES = ("tsv", "e2g")  # whose header is the list of columns


@dataclass(frozen=True)
class LinkListing:
    linker: Linker
    selection: LinkSelection
    gene_mask: BoolArray | None  # of the genes that the user named
    style: str
    metadata: LinkMetadata

    def iter_links(self) -> Iterator[pa.Table]:
        """Yield link tables. All pairs are streamed in blocks; a selection is one table."""
        selection = self.selection
        summary = ScoringSummary()
        blocks = map(summary.add, self.linker.iter_scored(self.gene_mask, selection=selection))
        if selection.everything and not selection.top:
            yield self._build_table(ScoredCandidates.concatenate([]))
            yield from map(self._build_table, blocks)
            self._log_scoring(summary)
            log_info(f"Listed all {summary.pair_count:,} pairs.", code="link_counts")
            return
        links = select_links(blocks, selection, per_gene=self.gene_mask is not None)
        self._log_scoring(summary)
        log_info(
            f"Selected {len(links):,} of {summary.pair_count:,} pairs. "
            f"Genes with a link: {len(np.unique(links.gene_indices)):,}. "
            f"Elements with a link: {len(np.unique(links.element_indices)):,}.",
            code="link_counts",
        )
        if summary.pair_count > summary.unscored_count and not len(links):
            log_info(
                "No pair reaches the threshold. To list the highest scores, use "
                "`everything=True` and `top=5`.",
                code="no_links",
            )
        threshold = summary.threshold if selection.uses_model_threshold else selection.threshold
        metadata = replace(self.metadata, threshold=threshold)
        yield build_link_table(self.style, self.linker.build_links(links), metadata)

    def iter_variant_links(self, variants: Variants) -> Iterator[pa.Table]:
        """Yield tables with the ranked genes of each variant that overlaps an element."""
        candidates = self.linker.candidates
        overlaps = VariantOverlaps.from_intervals(variants.intervals, candidates.elements.intervals)
        all_overlaps = overlaps
        if (mask := self.linker.element_mask) is not None:
            rows = mask[overlaps.element_indices]
            overlaps = VariantOverlaps(
                overlaps.variant_indices[rows], overlaps.element_indices[rows]
            )
        has_variant = np.zeros(len(candidates.elements.intervals), bool)
        has_variant[overlaps.element_indices] = True
        scored = ScoredCandidates.concatenate(list(self.linker.iter_scored(elements=has_variant)))
        summary = ScoringSummary()
        summary.add(scored)
        self._log_scoring(summary)

        batches = []
        ranked_count = 0
        nearest_count = 0
        for ranked in rank_genes(variants.intervals, overlaps, scored, candidates):
            is_top = (ranked.rank == 1) & ~np.isnan(ranked.links.score)
            ranked_count += int(is_top.sum())
            nearest_count += int((is_top & ranked.is_nearest).sum())
            batches.append(select_ranked(ranked, self.selection, self.gene_mask))
        self._log_variant_counts(variants, all_overlaps, ranked_count)
        if ranked_count:
            log_info(
                f"The top-scored gene is the nearest for {nearest_count:,} of {ranked_count:,} "
                "variants. Consider both: the nearest gene is listed regardless of its score.",
                code="nearest_gene_agreement",
            )
        for ranked in batches or [RankedGenes.make_empty()]:
            table = self._build_table(ranked.links, **ranked.to_columns(variants))
            if self.style in _EXTENSIBLE_STYLES:
                table = append_variant_columns(table, variants, ranked.variant_indices)
            yield table

    def _build_table(self, scored: ScoredCandidates, **extra_columns: pa.Array) -> pa.Table:
        links = self.linker.build_links(scored, **extra_columns)
        return build_link_table(self.style, links, self.metadata)

    def _log_scoring(self, summary: ScoringSummary) -> None:
        """Log the unscored pairs and the model's threshold. Raise if a required one is missing."""
        name = self.metadata.model
        if summary.unscored_count:
            log_warning(
                f"{summary.unscored_count:,} of {summary.pair_count:,} pairs have no score: "
                f"a track that model {name!r} requires does not cover their chromosome.",
                code="unscored_pairs",
            )
        if summary.threshold is not None and self.selection.threshold is None:
            log_info(
                f"With these tracks, model {name!r} uses threshold {summary.format_thresholds()}.",
                code="model_threshold",
            )
        elif self.selection.uses_model_threshold:
            require(
                summary.pair_count == summary.unscored_count,
                f"Model {name!r} has no default threshold. Use `threshold` or `everything=True`.",
                code="missing_threshold",
            )

    def _log_variant_counts(
        self, variants: Variants, overlaps: VariantOverlaps, ranked_count: int
    ) -> None:
        """Count every variant once: as ranked, or under the reason for its omission."""
        peaks = self.linker.scorer.sample.candidate_peaks
        in_element = np.zeros(len(variants), bool)
        in_element[overlaps.variant_indices] = True
        contigs = self.linker.candidates.elements.intervals.get_used_contigs()
        is_covered = variants.intervals.is_on_chromosomes(contigs)
        in_peak = in_element.copy()
        if peaks is not None:
            get_spans = GlobalCoordinates().get_spans
            in_peak |= has_overlap(get_spans(variants.intervals), get_spans(peaks.intervals))

        log_info(
            f"{in_element.sum():,} of {len(variants):,} variants overlap an element.",
            code="variant_counts",
        )
        omission_masks = {
            "in no peak": is_covered & ~in_peak,
            "in a peak, but outside its summit window": in_peak & ~in_element,
            "on a chromosome without peaks": ~is_covered,
        }
        omissions = [
            f"{mask.sum():,} {reason} ({format_examples(variants.name[mask])})"
            for reason, mask in omission_masks.items()
            if mask.any()
        ]
        if omissions:
            log = log_info if in_element.any() else log_warning
            log(f"Variants omitted: {'; '.join(omissions)}.", code="omitted_variants")
        if unranked_count := in_element.sum() - ranked_count:
            log_info(
                f"{unranked_count:,} variants overlap an element that is filtered out or has no "
                "scored gene.",
                code="unranked_variants",
            )
