"""The HTML report of many samples: quality, similarity, specific links and top genes."""

import itertools
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from epitool import __version__
from epitool.formats.tables.table import format_count
from epitool.genome import IndexArray
from epitool.linking.comparison import Accessibility, Differences, GroupComparison
from epitool.linking.sample_scores import SampleScorer
from epitool.report.locus import plot_stacked_locus
from epitool.report.markup import (
    CaptionedFigure,
    render_captioned_figure,
    render_document,
    render_table,
    render_terms,
    render_value,
)
from epitool.report.sample_figures import (
    LinkScores,
    build_stacked_locus,
    format_label,
    get_sample_noun,
    plot_link_heatmap,
    plot_similarity,
)

_TOP_GENE_COUNT = 20  # per group
_HEATMAP_ROW_COUNT = 48  # shared by the groups, each of which has at least one
_LOCUS_COUNT = 12  # likewise
_MAX_LOCI_PER_GROUP = 3
_MAX_LOCUS_PANELS = 10
_LOCUS_PANEL_HEIGHT = 0.6  # inches
_TERMS = {
    "Element": "A peak of accessible DNA, about 500 bases or wider. All samples share one set.",
    "Link": "An element and a gene whose score reaches the threshold.",
    "Score": "The model's confidence that an element regulates a gene. A gene's score is the sum "
    "over its links.",
    "Group": "Samples that are replicates of each other. A sample without a group is its own.",
    "Normalized accessibility": "An element's signal, corrected for the sample's depth and number "
    "of peaks.",
    "Log2 fold change": "Normalized accessibility in a group against the mean of the other groups. "
    "A gene's is the mean over its elements, weighted by score and proximity.",
    "Specificity": "A ranking, and no probability: the product of a link's score, its log2 fold "
    "change, and how much more probably its gene is expressed here. A gene combines its links.",
    "Open promoters": "The fraction of protein-coding genes with an element at their start site.",
    "Active genes": "Protein-coding genes that are predicted, or measured, to be expressed.",
    "FDR": "The false discovery rate (Benjamini-Hochberg) over all groups. It requires replicates.",
}


def _render_rows(rows: Sequence[Mapping[str, object]]) -> str:
    """Render the columns that have any value."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    return render_table(names, [[render_value(row[name]) for name in names] for row in rows])


def _render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


class SamplePage:
    """Render inside `use_figure_style()`. `comparison` is None if there is one group."""

    def __init__(
        self, scorer: SampleScorer, links: LinkScores, comparison: GroupComparison | None
    ) -> None:
        self._scorer = scorer
        self._links = links
        self._comparison = comparison
        self._sample_set = sample_set = scorer.sample_set
        self._accessibility = (
            comparison.accessibility if comparison else Accessibility.from_sample_set(sample_set)
        )
        self._genes = sample_set.candidates.genes
        self._group_samples: dict[str, list[int]] = {group: [] for group in sample_set.groups}
        for index, group in enumerate(sample_set.groups):
            self._group_samples[group].append(index)
        self._sample_labels = [format_label(sample_set, name) for name in sample_set.names]
        self._figure_numbers = itertools.count(1)

    def _render_figure(self, figure: CaptionedFigure) -> str:
        return render_captioned_figure(next(self._figure_numbers), figure)

    def _render_quality(self) -> str:
        sample_set = self._sample_set
        rows = []
        for index, member in enumerate(sample_set.members):
            is_linked = self._links.is_linked[:, index]
            quality = self._scorer.qualities[member.name]
            gene_count = max(quality["gene_count"], 1)
            rows.append(
                {
                    "Sample": self._sample_labels[index],
                    "Group": None if sample_set.groups == sample_set.names else member.group,
                    "Cells": member.cell_count,
                    "Reads in elements": quality["read_count"],
                    "Open elements": int(sample_set.is_called[:, index].sum()),
                    "Open promoters": f"{quality['open_promoter_count'] / gene_count:.0%}",
                    "Active genes": quality["active_gene_count"],
                    "Links": int(is_linked.sum()),
                    "Genes with a link": len(np.unique(self._links.gene_indices[is_linked])),
                    "Checks": (quality["finding"] or "passed").replace("_", " "),
                }
            )
        summary = (
            f"Assembly: {sample_set.reference.assembly or 'not identified'}. "
            f"Shared elements: {len(sample_set.elements.intervals):,}. "
            f"Model: {self._scorer.predictor.name!r}. epitool {__version__}."
        )
        notes = [
            f"Too shallow to score: {format_label(sample_set, name)} ({reason})."
            for name, reason in sample_set.skipped.items()
        ]
        return "".join(
            [_render_paragraph(summary), _render_rows(rows), *map(_render_paragraph, notes)]
        )

    def _render_similarity(self) -> str:
        values = self._accessibility.signal.values
        caption = (
            f"Correlation of log normalized accessibility over {len(values):,} elements, ordered "
            "by average-linkage clustering. Replicates should be each other's nearest neighbours."
        )
        figure = plot_similarity(values, self._sample_labels)
        return self._render_figure(CaptionedFigure("Sample similarity", caption, figure))

    def _select_specific(self, differences: Differences, group: int) -> Differences:
        return differences[differences.is_specific & (differences.group_indices == group)]

    def _render_heatmap(self, comparison: GroupComparison) -> str:
        candidates = self._sample_set.candidates
        row_count = max(_HEATMAP_ROW_COUNT // len(comparison.group_names), 1)
        rows = []
        labels = []
        groups = []
        for index, group in enumerate(comparison.group_names):
            specific = self._select_specific(comparison.links, index)
            first_rows = np.sort(np.unique(specific.gene_indices, return_index=True)[1])
            top = specific[first_rows[:row_count]]
            for element, gene in zip(top.element_indices, top.gene_indices):
                rows.append(self._accessibility.element_rows[element])
                interval = candidates.elements.intervals[[element]]
                position = f"{interval.chrom[0]}:{interval.start[0]:,}"
                labels.append(f"{self._genes.symbol[gene]}  {position}")
                groups.append(format_label(self._sample_set, group))
        if not rows:
            return _render_paragraph("No link is specific to any group.")
        samples = list(itertools.chain(*self._group_samples.values()))
        names = [self._sample_labels[index] for index in samples]
        log2_accessibility = self._accessibility.signal.values[rows][:, samples]
        caption = (
            "Each group's most specific links, one per gene, with their element's normalized "
            "accessibility in every sample. A row shows its gene and its element's start at the "
            "left, and its group at the right."
        )
        figure = plot_link_heatmap(log2_accessibility, labels, groups, names)
        return self._render_figure(CaptionedFigure("Specific links", caption, figure))

    def _render_counts(self, comparison: GroupComparison) -> str:
        counts = zip(*map(comparison.count_specific, (comparison.links, comparison.genes)))
        rows = [
            {
                "Group": format_label(self._sample_set, group),
                "Samples": len(samples),
                "Specific links": link_count,
                "Specific genes": gene_count,
            }
            for (group, samples), (link_count, gene_count) in zip(
                self._group_samples.items(), counts
            )
        ]
        return _render_paragraph(comparison.describe_test()) + _render_rows(rows)

    def _render_locus(self, gene: int, group: str) -> str:
        scores = self._links.scores[self._links.gene_indices == gene].sum(axis=0, dtype=float)
        groups = self._group_samples
        ranked = sorted(groups, key=lambda name: (name != group, -scores[groups[name]].mean()))
        panels = {name: groups[name] for name in groups if name in ranked[:_MAX_LOCUS_PANELS]}
        caption = "Arcs are links, and bars are the elements' normalized accessibility."
        if len(groups) < len(self._sample_set):
            caption += " Replicates are averaged."
        if len(panels) < len(groups):
            label = format_label(self._sample_set, group)
            caption += f" Shown are {label} and the {len(panels) - 1} others that score highest."
        locus = build_stacked_locus(self._scorer, self._accessibility, self._links, gene, panels)
        figure = plot_stacked_locus(locus, max(_LOCUS_PANEL_HEIGHT, 1.4 / len(panels)))
        return self._render_figure(CaptionedFigure(self._genes.symbol[gene], caption, figure))

    def _render_genes(self, group: str, genes: IndexArray, columns: Mapping[str, list]) -> str:
        heading = f"<h3>{escape(format_label(self._sample_set, group))}</h3>"
        if not len(genes):
            return heading + _render_paragraph("No gene qualifies.")
        sites = self._sample_set.candidates.start_sites[genes]
        columns = {
            "Gene": list(self._genes.symbol[genes]),
            "Start site": [f"{chrom}:{start:,}" for chrom, start in zip(sites.chrom, sites.start)],
            **columns,
        }
        table = _render_rows([dict(zip(columns, row)) for row in zip(*columns.values())])
        summary = escape(", ".join(columns["Gene"]))
        locus_count = np.clip(_LOCUS_COUNT // len(self._group_samples), 1, _MAX_LOCI_PER_GROUP)
        loci = "".join(self._render_locus(gene, group) for gene in genes[:locus_count])
        return f"{heading}<details><summary>{summary}</summary>{table}</details>{loci}"

    def _render_specific_genes(self, comparison: GroupComparison) -> str:
        blocks = [_render_paragraph("Most specific first. Click a list of genes for its table.")]
        for index, group in enumerate(comparison.group_names):
            top = self._select_specific(comparison.genes, index)[:_TOP_GENE_COUNT]
            columns = {
                "Score": top.score.tolist(),
                "Score in others": top.other_score.tolist(),
                "Log2 fold change": top.log2_fold_change.tolist(),
                "Specificity": top.specificity.tolist(),
                "FDR": [None if np.isnan(fdr) else fdr for fdr in top.fdr.tolist()],
            }
            blocks.append(self._render_genes(group, top.gene_indices, columns))
        return "".join(blocks)

    def _render_linked_genes(self) -> str:
        links = self._links
        weights = np.where(links.is_linked, links.scores, 0).mean(axis=1, dtype=float)
        scores = np.bincount(links.gene_indices, weights)
        genes = np.argsort(-scores, kind="stable")[: min(_TOP_GENE_COUNT, np.count_nonzero(scores))]
        note = "There is one group, so nothing is compared. These genes have the highest scores."
        columns = {"Score": scores[genes].tolist()}
        return _render_paragraph(note) + self._render_genes(
            self._sample_set.groups[0], genes, columns
        )

    def render(self) -> str:
        bodies = {"Sample quality": self._render_quality()}
        if len(self._sample_set) > 1:
            bodies["Sample similarity"] = self._render_similarity()
        if comparison := self._comparison:
            heatmap = self._render_heatmap(comparison)
            bodies["Specific links"] = self._render_counts(comparison) + heatmap
            bodies["Top genes"] = self._render_specific_genes(comparison)
        else:
            bodies["Top genes"] = self._render_linked_genes()
        bodies["Definitions"] = render_terms(_TERMS)
        subject = format_count(len(self._sample_set), get_sample_noun(self._sample_set))
        title = f"Comparison of {subject}" if comparison else f"Links in {subject}"
        return render_document(title, bodies, 0)
