"""The files that `link` and `compare` write beside their tables: a locus plot and a report.

Matplotlib is imported only if one is requested, since that takes longer than scoring a chromosome.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epitool.errors import require
from epitool.formats.files import FilePath
from epitool.formats.outputs import check_output, write_signed_output
from epitool.genome import BoolArray
from epitool.linking.comparison import Accessibility, GroupComparison
from epitool.linking.sample_scores import SampleScorer
from epitool.linking.scoring import LinkSelection
from epitool.runtime.progress import log_status


@dataclass(frozen=True)
class FigureOutputs:
    plot: FilePath | None
    report: FilePath | None
    replace: bool

    def validate(self, gene_names: Sequence[str], has_other_locus: bool = False) -> None:
        """Raise the errors of writing, before any slow work.

        With `has_other_locus`, such as a credible set, `plot` needs no gene.
        """
        require(
            self.plot or self.report or not self.replace,
            "`replace=True` requires `plot` or `report`.",
            code="unused_option",
        )
        if self.plot:
            from epitool.report.style import check_figure_path

            require(
                len(gene_names) == 1 or (has_other_locus and not gene_names),
                f"`plot` requires exactly one `gene`, got {len(gene_names)}.",
                code="ambiguous_gene",
            )
            check_figure_path(self.plot, self.replace)
        if self.report:
            require(
                str(self.report).lower().endswith((".html", ".htm")),
                f"`report` must have the extension .html, got {self.report}.",
                code="invalid_extension",
            )
            check_output(self.report, self.replace)

    def write_plot(
        self, scorer: SampleScorer, gene_mask: BoolArray | None, selection: LinkSelection
    ) -> None:
        """Stack the samples at the first gene of `gene_mask`, if there is a `plot`."""
        if not self.plot or gene_mask is None:
            return
        from epitool.report.locus import plot_stacked_locus
        from epitool.report.sample_figures import LinkScores, build_stacked_locus
        from epitool.report.style import save_figure, use_figure_style

        sample_set = scorer.sample_set
        blocks = scorer.iter_blocks(selection, gene_mask)
        links = LinkScores.concatenate(
            [LinkScores.from_block(block, selection) for block in blocks]
        )
        order = np.argsort(
            [sample_set.groups.index(group) for group in sample_set.groups], stable=True
        )
        panels = {sample_set.names[index]: [index] for index in order}
        accessibility = Accessibility.from_sample_set(sample_set)
        locus = build_stacked_locus(scorer, accessibility, links, int(gene_mask.argmax()), panels)
        with use_figure_style():
            save_figure(plot_stacked_locus(locus), self.plot, self.replace)

    def write_report(
        self,
        scorer: SampleScorer,
        selection: LinkSelection,
        comparison: GroupComparison | None = None,
    ) -> None:
        """Score all genes and write the `report`, if any. This fills an empty `comparison`."""
        if not self.report:
            return
        from epitool.report.sample_figures import LinkScores
        from epitool.report.sample_page import SamplePage
        from epitool.report.style import use_figure_style

        selection = LinkSelection(selection.threshold)
        if not comparison and len(set(scorer.sample_set.groups)) > 1:
            comparison = GroupComparison(scorer, selection)
        blocks = []
        for block in scorer.iter_blocks(selection):
            blocks.append(LinkScores.from_block(block, selection))
            if comparison:
                comparison.add(block)
        log_status("Drawing the figures")
        with use_figure_style():
            page = SamplePage(scorer, LinkScores.concatenate(blocks), comparison).render()
        with write_signed_output(self.report, self.replace) as temporary_path:
            temporary_path.write_text(page, "utf-8")
