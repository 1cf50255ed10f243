"""The output tables of `link` for many samples: rows per sample, or a matrix of scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from epitool.errors import require
from epitool.formats.links import LinkMetadata, build_link_table
from epitool.formats.variants import Variants
from epitool.genome import BoolArray
from epitool.linking.listing import LinkListing
from epitool.linking.sample_scores import SampleScorer
from epitool.linking.scoring import LinkSelection
from epitool.runtime.progress import log_info


@dataclass(frozen=True)
class SampleListing:
    scorer: SampleScorer
    selection: LinkSelection
    gene_mask: BoolArray | None  # of the genes that the user named

    @property
    def _metadata(self) -> LinkMetadata:
        sample_set = self.scorer.sample_set
        predictor = self.scorer.predictor
        return LinkMetadata(
            predictor.name,
            assembly=sample_set.reference.assembly,
            model_digest=predictor.card.digest,
            samples=sample_set.names,
        )

    def iter_links(self, style: str, variants: Variants | None) -> Iterator[pa.Table]:
        """Yield each sample's tables in turn, with the last column "sample"."""
        for index, name in enumerate(self.scorer.sample_set.names):
            linker = self.scorer.get_linker(index).restrict_to(self.selection)
            metadata = replace(self._metadata, cell=name)
            listing = LinkListing(linker, self.selection, self.gene_mask, style, metadata)
            tables = (
                listing.iter_links() if variants is None else listing.iter_variant_links(variants)
            )
            yield from self.scorer.messages.iter_attributed(name, tables)

    def iter_matrix(self) -> Iterator[pa.Table]:
        """Yield the pairs that any sample selects, with a column of scores per sample."""
        names = self.scorer.sample_set.names
        pair_count = 0
        for block in self.scorer.iter_blocks(self.selection, self.gene_mask):
            links = self.scorer.build_links(
                block.element_indices, block.gene_indices, np.zeros(len(block))
            )
            table = build_link_table("tsv", links, self._metadata).drop_columns("score")
            require(
                set(names).isdisjoint(table.column_names),
                f"A sample has the name of another column ({', '.join(table.column_names)}). "
                "Rename it.",
                code="duplicate_column",
            )
            pair_count += len(block)
            yield pa.table([*table.columns, *block.scores.T], [*table.column_names, *names])
        log_info(f"Listed {pair_count:,} pairs in {len(names):,} samples.", code="link_counts")
