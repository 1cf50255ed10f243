"""Serialization of feature sets, and of the sample (peaks, sites, genes) stored with them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from epitool.errors import UserError, require
from epitool.features.base import Features, SequenceRegions
from epitool.genome.genes import Genes
from epitool.genome.intervals import MotifSites, Peaks
from epitool.genome.pairs import ANCHOR_NAMES
from epitool.registry import IMPORTED, get_feature_spec
from epitool.sample.optional_inputs import GENE_CLASSES, INPUT_SPECS
from epitool.sample.sample import Reference, Sample
from epitool.sample.tracks import PeakTrack
from epitool.store.cells import CellLine, read_intervals, write_feature_values, write_intervals
from epitool.store.entry import Entry, StagedEntry
from epitool.store.records import FEATURES, FeatureRecord
from epitool.store.store import Store

_GENE_ARRAYS = ("symbol", "gene_id", "strand", "site_gene", "site")


def can_store_sample(sample: Sample) -> bool:
    """Check for peak tracks only: reads and coverage are too large, and are reread from files."""
    return all(isinstance(track, PeakTrack) for track in sample.tracks.values())


def _write_peaks(staged: StagedEntry[Any], prefix: str, peaks: Peaks) -> None:
    write_intervals(staged, prefix, peaks.intervals)
    staged.write_array(f"{prefix}_signal", peaks.signal if peaks.has_signal else None)
    staged.write_array(f"{prefix}_summit", peaks.summit)


def _read_peaks(entry: Entry[Any], prefix: str) -> Peaks:
    intervals = read_intervals(entry, prefix)
    summit = entry.read_array(f"{prefix}_summit")
    signal = entry.read_optional_array(f"{prefix}_signal")
    if signal is None:
        return Peaks(intervals, np.ones(len(intervals)), summit, has_signal=False)
    return Peaks(intervals, signal, summit)


def write_sample(staged: StagedEntry[FeatureRecord], sample: Sample) -> None:
    for index, track in enumerate(sample.tracks.values()):
        assert track.peaks is not None
        _write_peaks(staged, f"track{index}", track.peaks)
    if sample.candidate_peaks is not None:
        _write_peaks(staged, "candidates", sample.candidate_peaks)
    if (sites := sample.reference.ctcf_sites) is not None:
        write_intervals(staged, "sites", sites.intervals)
        staged.write_array("sites_strand", sites.strand)
        staged.write_array("sites_score", sites.score)
    if (genes := sample.reference.genes) is not None:
        write_intervals(staged, "genes", genes.body)
        for name in _GENE_ARRAYS:
            staged.write_array(f"genes_{name}", getattr(genes, name))
        if genes.coding is not None:
            staged.write_array("genes_coding", genes.coding.astype(np.int8))


def read_stored_sample(entry: Entry[FeatureRecord]) -> Sample:
    tracks = {
        name: PeakTrack(_read_peaks(entry, f"track{index}"))
        for index, name in enumerate(entry.record.tracks)
    }
    candidates = sites = genes = None
    if "candidates_summit" in entry.array_digests:
        candidates = _read_peaks(entry, "candidates")
    if "sites_strand" in entry.array_digests:
        intervals = read_intervals(entry, "sites")
        sites = MotifSites(
            intervals, entry.read_array("sites_strand"), entry.read_array("sites_score")
        )
    if "genes_site" in entry.array_digests:
        arrays = {name: entry.read_array(f"genes_{name}") for name in _GENE_ARRAYS}
        coding = entry.read_optional_array("genes_coding")
        coding = None if coding is None else coding == 1
        genes = Genes(body=read_intervals(entry, "genes"), coding=coding, **arrays)
    reference = Reference(entry.record.assembly, genes, ctcf_sites=sites)
    return Sample(reference=reference, tracks=tracks, candidate_peaks=candidates)


def write_inputs(staged: StagedEntry[FeatureRecord], sample: Sample) -> None:
    """Write each optional input's arrays as "input.NAME.ARRAY"."""
    for name, value in sample.inputs.items():
        for array_name, values in INPUT_SPECS[name].write_arrays(value).items():
            staged.write_array(f"input.{name}.{array_name}", values)


def read_stored_inputs(entry: Entry[FeatureRecord]) -> dict[str, Any]:
    """Read the optional inputs that are in the entry, as opposed to only in their files."""
    inputs: dict[str, Any] = {}
    if entry.record.ubiquitous_genes is not None:
        inputs[GENE_CLASSES.name] = frozenset(entry.record.ubiquitous_genes)
    for name in entry.record.inputs:
        prefix = f"input.{name}."
        arrays = {
            array_name.removeprefix(prefix): entry.read_array(array_name)
            for array_name in entry.array_digests
            if array_name.startswith(prefix)
        }
        if arrays:
            inputs[name] = INPUT_SPECS[name].read_arrays(arrays)
    return inputs


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """A stored feature set. For imported features, `entry` is the cell line itself."""

    entry: Entry[Any]
    record: FeatureRecord

    def read(self) -> Features:
        entry = self.entry
        anchors = ANCHOR_NAMES if "enhancer_bases" in entry.array_digests else ()
        dna = tuple(_read_regions(entry, anchor) for anchor in anchors)
        return Features(self.record.columns, entry.read_array("features"), dna)


def _read_regions(entry: Entry[Any], anchor: str) -> SequenceRegions:
    index, bases, ends = (
        entry.read_array(f"{anchor}_{suffix}") for suffix in ("index", "bases", "ends")
    )
    return SequenceRegions.from_concatenated(index, bases, ends)


def write_features(staged: StagedEntry[FeatureRecord], features: Features) -> None:
    write_feature_values(staged, features)
    for anchor, all_regions in zip(ANCHOR_NAMES, features.dna):
        regions = all_regions.drop_unused()
        staged.write_array(f"{anchor}_index", regions.index)
        staged.write_blocks(f"{anchor}_bases", map(np.concatenate, regions.iter_blocks()))
        staged.write_array(f"{anchor}_ends", np.cumsum(regions.lengths))


def get_feature_entry_name(cell: str, name: str) -> str:
    return f"{cell}/{name}"


def has_feature_set(store: Store, cell: CellLine, name: str) -> bool:
    if name == IMPORTED:
        return bool(cell.record.columns)
    return store.find(FEATURES, get_feature_entry_name(cell.name, name)) is not None


def get_feature_set(store: Store, cell: CellLine, name: str) -> FeatureSet:
    """Get a cell line's feature set. Raise UserError if it is missing or stale."""
    if name == IMPORTED:
        require(
            cell.record.columns,
            f"Cell line {cell.name!r} has no imported features: its table had no feature columns.",
            code="missing_features",
        )
        return FeatureSet(
            cell, FeatureRecord(set_name=name, version=1, columns=cell.record.columns)
        )
    entry = store.find(FEATURES, get_feature_entry_name(cell.name, name))
    remedy = f"Run `{get_feature_spec(name).format_call(cell.name)}`."
    if not entry:
        raise UserError(
            f"Cell line {cell.name!r} has no {name!r} features. {remedy}", code="missing_features"
        )
    if reason := store.get_stale_reason(entry):
        raise UserError(
            f"Feature set {entry.name!r} is stale: {reason}. {remedy}", code="stale_entry"
        )
    return FeatureSet(entry, entry.record)
