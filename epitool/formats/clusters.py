"""Barcode tables, which assign single cells to clusters."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.files import FilePath
from epitool.formats.tables.reader import concatenate_blocks
from epitool.formats.tables.table import TextTable, format_examples
from epitool.formats.tables.untyped import find_column, stream_untyped_table
from epitool.genome import BoolArray, IndexArray, IntArray, StringArray
from epitool.runtime.progress import log_info, log_warning

_BARCODE_COLUMNS = "barcode|barcodes|cell_barcode|cell|cells|cell_id|cell_name|cell_names|index|"
_CLUSTER_COLUMNS = (
    "cluster|clusters|cell_type|seurat_clusters|leiden|louvain|graph-based|annotation|label|ident"
    "|group|sample"
)
_MISSING_LABELS = ("", "NA", "nan", "NaN", "<NA>")


def _get_natural_sort_key(name: str) -> list[str | int]:
    """Order "c2" before "c10"."""
    tokens = re.split(r"(\d+)", name)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


@dataclass(frozen=True)
class CellClusters:
    display_name: str
    barcodes: StringArray
    cluster_indices: IndexArray  # per barcode, into `names`; -1 for a cell without a cluster
    names: tuple[str, ...]
    groups: tuple[str, ...]  # per cluster

    @classmethod
    def from_labels(
        cls,
        display_name: str,
        barcodes: StringArray,
        labels: StringArray,
        groups: StringArray | None = None,
    ) -> Self:
        """Build clusters from each cell's label and group. A cluster's default group is itself."""
        names = sorted(dict.fromkeys(labels).keys() - _MISSING_LABELS, key=_get_natural_sort_key)
        require(names, f"{display_name} assigns no cell to a cluster.", code="empty_input")
        index_by_name = {name: index for index, name in enumerate(names)}
        indices = np.array([index_by_name.get(label, -1) for label in labels])
        if unlabeled_count := int((indices < 0).sum()):
            log_info(
                f"{display_name}: left out {unlabeled_count:,} cells without a cluster "
                f"({format_examples(barcodes[indices < 0])}).",
                code="unlabeled_cells",
            )
        group_by_name = {} if groups is None else dict(zip(labels, groups))
        cluster_groups = tuple(group_by_name.get(name) or name for name in names)
        return cls(display_name, barcodes, indices, tuple(names), cluster_groups)

    def index_barcodes(self) -> dict[str, int]:
        """Map each barcode to its row, also as Cell Ranger spelled it before a tool renamed it.

        ArchR and Seurat prefix the library's name, and some tools drop the suffix "-1". A prefix
        is removed only if all cells share it, since a barcode recurs in other libraries.
        """
        barcodes = self.barcodes.tolist()
        shared_prefix = os.path.commonprefix(barcodes)  # noqa: RUF071
        prefix_length = max(map(shared_prefix.rfind, "#_:")) + 1
        spellings = [barcodes, [barcode[prefix_length:] for barcode in barcodes]]
        if not any("-" in barcode for barcode in spellings[1]):
            spellings.append([f"{barcode}-1" for barcode in spellings[1]])
        return {name: row for names in reversed(spellings) for row, name in enumerate(names)}

    def count_matched_cells(
        self, is_matched: BoolArray, source_name: str, source_barcodes: Sequence[str]
    ) -> IntArray:
        """Count each cluster's cells that occur in a data file, and log those that do not.

        `source_barcodes` are examples from that file, for the error if nothing matches.
        """
        is_labeled = self.cluster_indices >= 0
        require(
            (is_matched & is_labeled).any(),
            f"No barcode of {self.display_name} ({format_examples(self.barcodes)}) occurs in "
            f"{source_name} ({format_examples(source_barcodes)}). Check that both are from one "
            "library, and that prefixes and suffixes agree.",
            code="no_matching_barcodes",
        )
        if len(unmatched := self.barcodes[is_labeled & ~is_matched]):
            log_warning(
                f"{len(unmatched):,} of {is_labeled.sum():,} barcodes of {self.display_name} do "
                f"not occur in {source_name}: {format_examples(unmatched)}",
                code="unmatched_barcodes",
            )
        return np.bincount(self.cluster_indices[is_matched & is_labeled], minlength=len(self.names))


def _bind_fields(table: TextTable) -> tuple[TextTable, bool]:
    """Bind barcode, cluster and the optional fields. Also return whether row 1 is a header."""
    barcode = find_column(table.header, _BARCODE_COLUMNS)
    cluster = find_column(table.header, _CLUSTER_COLUMNS)
    has_header = barcode is not None or cluster is not None
    if barcode is None:
        barcode = int(cluster == 0)
    if cluster is None and len(table.header) == 2:
        cluster = 1 - barcode
    if cluster is None or len(table.header) < 2:
        raise UserError(
            f"{table.display_name} has no cluster column among {', '.join(table.header[:20])}. "
            "Provide two columns, barcode and cluster, or name one 'cluster'.",
            code="missing_column",
        )
    fields = {"barcode": barcode, "cluster": cluster}
    for field in ("group", "replicate"):
        if (index := find_column(table.header, field)) not in (None, cluster):
            fields[field] = index
    return replace(table, fields=fields), has_header


def read_clusters(path: FilePath) -> CellClusters:
    """Read barcodes and clusters, with or without a header.

    A column "group" groups the clusters. A column "replicate" splits each cluster into one sample
    per replicate, and makes the cluster their group.
    """
    table = concatenate_blocks(stream_untyped_table(path, "a barcode table"), path)
    table, has_header = _bind_fields(table)
    table.reject_rows(table.parse_strings("barcode") == "", "barcode", "but a cell needs a barcode")
    columns = {field: table.parse_strings(field) for field in table.fields}
    if not has_header:
        columns = {
            field: np.insert(values, 0, table.get_column_name(field))
            for field, values in columns.items()
        }
    barcodes = columns["barcode"]
    labels = columns["cluster"]
    groups = columns.get("group")
    if "replicate" in columns:
        groups = labels if groups is None else groups
        is_labeled = ~np.isin(labels, _MISSING_LABELS)
        labels = np.where(is_labeled, labels + "_" + columns["replicate"], "")

    def reject_conflicts(keys: StringArray, values: StringArray, field: str, noun: str) -> None:
        first_values = dict(zip(keys[::-1], values[::-1]))
        is_conflict = np.array([first_values[key] != value for key, value in zip(keys, values)])
        is_conflict &= ~np.isin(keys, _MISSING_LABELS)
        problem = f"but an earlier row of this {noun} has another value"
        table.reject_rows(is_conflict[-len(table) :], field, problem, code="conflicting_rows")

    reject_conflicts(barcodes, labels, "cluster", "barcode")
    if "group" in columns:
        reject_conflicts(labels, columns["group"], "group", "cluster")
    rows = list({barcode: row for row, barcode in enumerate(barcodes)}.values())
    clusters = CellClusters.from_labels(
        table.display_name, barcodes[rows], labels[rows], None if groups is None else groups[rows]
    )
    column = f", by column {table.get_column_name('cluster')!r}" if has_header else ""
    log_info(
        f"{table.display_name}: {len(rows):,} cells in {len(clusters.names):,} clusters{column}.",
        code="clusters_read",
    )
    return clusters
