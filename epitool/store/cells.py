"""Serialization of cell lines: pairs, elements, sequence windows and imported features."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from epitool.features.base import Features
from epitool.genome import DnaArray, IntArray
from epitool.genome.intervals import Intervals
from epitool.genome.pairs import ANCHOR_NAMES, Elements, Pairs
from epitool.registry import Target
from epitool.runtime.digests import ArrayDigest, compute_digest
from epitool.runtime.progress import Progress
from epitool.store.arrays import ArrayLayout
from epitool.store.entry import Entry, StagedEntry
from epitool.store.records import CellRecord

if TYPE_CHECKING:
    from epitool.formats.onehot import SequencePairs, WindowStream

type CellLine = Entry[CellRecord]

# The attributes of a bit field in the CF conventions.
_ONE_HOT_ATTRIBUTES = {
    "description": "One-hot DNA, a byte per base. A base is N if no bit is set.",
    "flag_masks": [1, 2, 4, 8],
    "flag_meanings": "A C G T",
}
_PAIR_LAYOUT = ArrayLayout(["pair"])


def _get_dna_layout(anchor: str, dimension: str | None = None) -> ArrayLayout:
    return ArrayLayout([anchor, dimension or f"{anchor}_position"], _ONE_HOT_ATTRIBUTES)


def write_intervals(staged: StagedEntry[Any], prefix: str, intervals: Intervals) -> None:
    contigs = np.array(intervals.contigs, object)
    staged.write_array(f"{prefix}_contigs", contigs, ArrayLayout([f"{prefix}_contig"]))
    attributes = {"description": f"An index into {prefix}_contigs, a 0-based start, and the end."}
    staged.write_array(
        f"{prefix}_intervals",
        np.column_stack([intervals.contig, intervals.start, intervals.end]),
        ArrayLayout([prefix, "interval_field"], attributes),
    )


def read_intervals(entry: Entry[Any], prefix: str) -> Intervals:
    contig, start, end = np.ascontiguousarray(entry.read_array(f"{prefix}_intervals").T)
    return Intervals(tuple(entry.read_array(f"{prefix}_contigs")), contig, start, end)


def write_pairs(
    staged: StagedEntry[CellRecord],
    pairs: Pairs,
    target: Target,
    assembly: str | None,
    features: Features | None = None,
) -> CellRecord:
    """Write `pairs` and the `features` imported from their table, and return the record."""
    for anchor, elements in zip(ANCHOR_NAMES, pairs.anchors):
        staged.write_array(f"{anchor}_index", elements.index.astype(np.int32), _PAIR_LAYOUT)
        staged.write_array(f"{anchor}_identity", elements.identity, ArrayLayout([anchor]))
        staged.write_array(f"{anchor}_sequence", elements.sequence, _get_dna_layout(anchor))
        flank_layout = _get_dna_layout(anchor, "flank_position")
        staged.write_array(f"{anchor}_flank", elements.flank, flank_layout)
        if elements.intervals is not None:
            write_intervals(staged, anchor, elements.intervals)
    staged.write_array("label", pairs.label, _PAIR_LAYOUT)
    for name, values in pairs.names.items():
        staged.write_array(name, values, _PAIR_LAYOUT)
    if features and features.columns:
        write_feature_values(staged, features)
    lengths = pairs.enhancer.length, pairs.promoter.length
    return CellRecord(
        pair_count=len(pairs),
        positive_count=None if pairs.label is None else int(pairs.label.sum()),
        element_counts=(len(pairs.enhancer.identity), len(pairs.promoter.identity)),
        lengths=lengths,
        chromosomes=tuple(sorted(pairs.get_chromosomes())) if pairs.has_coordinates else None,
        has_sequence="enhancer_sequence" in staged.array_digests,
        pairs_digest=compute_digest(
            ArrayDigest().update(pairs.compute_hashes()).hexdigest(), lengths
        ),
        target=target,
        name_columns=tuple(pairs.names),
        negative_rate=pairs.negative_rate,
        assembly=assembly,
        columns=features.columns if features else (),
    )


def write_feature_values(staged: StagedEntry[Any], features: Features) -> None:
    attributes = {"columns": [column.name for column in features.columns]}
    staged.write_array("features", features.values, ArrayLayout(["pair", "feature"], attributes))


def _write_windows(
    staged: StagedEntry[CellRecord], anchor: str, windows: "WindowStream"
) -> Elements:
    """Stream the distinct windows to the store, keeping only their digests in memory."""
    index_by_digest: dict[int, int] = {}
    element_index = np.empty(windows.row_count, np.int32)
    progress = Progress(f"{staged.name} {anchor}s", windows.row_count, "pairs")

    def iter_new_windows() -> Iterator[DnaArray]:
        for block in windows.iter_blocks():
            previous_count = len(index_by_digest)
            digests = map(xxhash.xxh3_128_intdigest, block)
            indices = [index_by_digest.setdefault(d, len(index_by_digest)) for d in digests]
            element_index[progress.completed : progress.completed + len(block)] = indices
            progress.advance(len(block))
            unique_indices, first_rows = np.unique(indices, return_index=True)
            yield block[first_rows[unique_indices >= previous_count]]

    staged.write_blocks(f"{anchor}_sequence", iter_new_windows(), _get_dna_layout(anchor))
    identity = np.array([digest % 2**64 for digest in index_by_digest], np.uint64)
    return Elements(element_index, identity, windows.length)


def write_sequence_pairs(
    staged: StagedEntry[CellRecord], source: "SequencePairs", target: Target, assembly: str | None
) -> CellRecord:
    enhancer = _write_windows(staged, "enhancer", source.enhancers)
    promoter = _write_windows(staged, "promoter", source.promoters)
    return write_pairs(staged, Pairs(enhancer, promoter, source.labels), target, assembly)


def read_pairs(cell: CellLine, *, sequence: bool = False, names: bool = False) -> Pairs:
    """Read the pairs, optionally with their `sequence` windows and their columns of `names`."""
    enhancer, promoter = (
        Elements(
            cell.read_array(f"{anchor}_index"),
            cell.read_array(f"{anchor}_identity"),
            length,
            read_intervals(cell, anchor) if cell.record.has_coordinates else None,
            cell.read_optional_array(f"{anchor}_sequence") if sequence else None,
            cell.read_optional_array(f"{anchor}_flank") if sequence else None,
        )
        for anchor, length in zip(ANCHOR_NAMES, cell.record.lengths)
    )
    labels = cell.read_optional_array("label")
    name_columns = (
        {name: cell.read_array(name) for name in cell.record.name_columns} if names else {}
    )
    return Pairs(enhancer, promoter, labels, name_columns, cell.record.negative_rate)


def read_labels(cell: CellLine) -> IntArray:
    return cell.read_array("label")


def has_flanks(cell: CellLine) -> bool:
    return "enhancer_flank" in cell.array_digests


def compute_unlabelled_digest(cell: Entry[Any]) -> str:
    """Digest the arrays that features are computed from, so that relabelling keeps them valid."""
    excluded = ("label", "features")
    return compute_digest(
        {name: digest for name, digest in cell.array_digests.items() if name not in excluded}
    )
