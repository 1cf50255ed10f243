"""The `features` command: compute a feature set for cell lines, and cache it in the store."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from epitool import registry
from epitool.errors import require
from epitool.features.base import FeatureBuilder, list_sources, match_tracks
from epitool.formats.rows import FeaturesRow, RowList
from epitool.ingest.samples import (
    build_provenance,
    get_provenance_digests,
    infer_provenance_assemblies,
    inherit_genome,
    read_sample_for_features,
)
from epitool.registry import FeatureSpec
from epitool.runtime.digests import compute_digest
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.inputs import SampleFiles, open_sample_files
from epitool.sample.optional_inputs import GENE_CLASSES
from epitool.sample.validation.pairs import PairValidator
from epitool.settings import to_tuple
from epitool.store.cells import CellLine, compute_unlabelled_digest, read_pairs
from epitool.store.entry import Entry
from epitool.store.feature_sets import (
    can_store_sample,
    get_feature_entry_name,
    write_features,
    write_inputs,
    write_sample,
)
from epitool.store.records import CELLS, FEATURES, FeatureRecord
from epitool.store.store import Store, StorePath


def _resolve_files(
    store: Store, cell: CellLine, spec: FeatureSpec, files: SampleFiles
) -> SampleFiles:
    """Return the user's files, with the cell line's genome if one is required and missing."""
    if cell.record.has_coordinates:
        needs_genome = spec.reads_dna or (files.motifs and not files.ctcf_sites)
        return inherit_genome(store, cell, files) if needs_genome else files
    require(
        spec.reads_dna and not files.genome,
        f"{cell.name} has no coordinates, so it cannot be matched to tracks or a genome. "
        "Convert its pair table.",
        code="missing_coordinates",
    )
    log_info(f"{cell.name} has no coordinates, so its sequence windows are read without a margin.")
    return files


def _get_or_compute_entry(
    store: Store, cell: CellLine, spec: FeatureSpec, files: SampleFiles
) -> Entry[FeatureRecord]:
    name = get_feature_entry_name(cell.name, spec.name)
    pairs_digest = compute_unlabelled_digest(cell)
    provenance = build_provenance(store, files)
    assemblies = [cell.record.assembly, files.assembly, *infer_provenance_assemblies(provenance)]
    input_digests = get_provenance_digests(provenance)
    key = compute_digest(spec.name, spec.version, pairs_digest, input_digests, assemblies)
    if entry := store.find_cached(FEATURES, name, key):
        log_info(f"Cache hit: {name} is already computed from these inputs.", code="cache_hit")
        store.update_provenance(entry, provenance)
        return entry

    sample = read_sample_for_features(spec, files, store, cell.record.chromosomes, name=cell.name)
    pairs = read_pairs(cell, sequence=not cell.record.has_coordinates, names=True)
    validator = PairValidator(sample, cell.name, cell.record.assembly)
    if pairs.has_coordinates:
        validator.add_pairs(pairs)
        validator.finish()
    builder: FeatureBuilder = registry.import_object(spec.builder_path)(sample)
    used_tracks = match_tracks(sample.tracks, list_sources(builder.columns))
    if unused_tracks := [track for track in sample.tracks if track not in used_tracks]:
        log_warning(
            f"Feature set {spec.name!r} does not use {', '.join(unused_tracks)}.",
            code="unused_tracks",
        )
    features = builder(pairs)
    require(
        not np.isinf(features.values).any(),
        f"A feature of {name} exceeds the range of float32. Check the signal values in `tracks`.",
        code="signal_overflow",
    )

    sample = sample.select_tracks(used_tracks)
    gene_classes = sample.get_input(GENE_CLASSES)
    record = FeatureRecord(
        set_name=spec.name,
        version=spec.version,
        columns=features.columns,
        assembly=validator.assembly,
        tracks=tuple(used_tracks),
        has_ctcf_sites=sample.reference.ctcf_sites is not None,
        has_sample=spec.combines_tracks and can_store_sample(sample),
        ubiquitous_genes=None if gene_classes is None else tuple(sorted(gene_classes)),
        inputs=tuple(name for name in sample.inputs if name != GENE_CLASSES.name),
    )
    with store.stage_entry(FEATURES, name) as staged:
        write_features(staged, features)
        write_inputs(staged, sample)
        if record.has_sample:
            write_sample(staged, sample)
        previous = store.find(FEATURES, name)
        dependencies = {cell.reference: pairs_digest}
        return store.publish(staged.finalize(key, record, dependencies, provenance, previous))


def compute_features(
    feature_set: str, *, store: StorePath = None, cells: str | Sequence[str] = (), **inputs: Any
) -> RowList[FeaturesRow]:
    """Compute a feature set for stored cell lines, unless it is cached.

    Parameters
    ----------
    feature_set : str
        "ep", "eep", "epw", "context", "regulation", "abc", "pep-motif" or "pep-word".
    store : path, optional
        The store. Default: $EPITOOL_STORE, or else epitool.zarr.
    cells : str or sequence of str
        The cell lines. Default: all. Required with `tracks` if the store has several.
    **inputs
        The sample's inputs, listed below. A feature set rejects those that it does not use.

    Returns
    -------
    RowList
        A row per cell line, with the keys "cell", "set", "pairs" and "columns".

    Other Parameters
    ----------------
    tracks : path, table or mapping
        A manifest with the columns "name" and "filename", of peaks, reads or coverage.
    ctcf_sites : path or table
        CTCF motif sites with their strands.
    motifs : path
        Motifs in MEME format: those to score for "pep-motif", or CTCF's for "context".
    genome : path
        FASTA or 2bit. Where sequence is required, the default is the cell line's genome.
    genes : path or table
        Gene annotation, such as GTF or BED.
    genes_format : str
        Overrides what is detected in `genes`, as in "exons" or "upstream=2000".
    gene_classes : path or table
        Ubiquitously expressed genes, which replace the built-in list.
    assembly : str
        The assembly of the inputs. Default: inferred from their content or names.
    """
    spec = registry.get_feature_spec(feature_set)
    cells = to_tuple(cells)
    rows: list[FeaturesRow] = []
    with Store(store) as opened_store, open_sample_files(**inputs) as files:
        spec.check_options(files.get_input_names())
        cell_lines = opened_store.select(CELLS, cells)
        require(
            not files.tracks or cells or len(cell_lines) == 1,
            "`tracks` belongs to one cell line. Select it with `cells`: "
            f"{', '.join(cell.name for cell in cell_lines)}.",
            code="ambiguous_cell",
        )
        for cell in cell_lines:
            cell_files = _resolve_files(opened_store, cell, spec, files)
            entry = _get_or_compute_entry(opened_store, cell, spec, cell_files)
            rows.append(
                FeaturesRow(
                    cell=cell.name,
                    set=feature_set,
                    pairs=cell.record.pair_count,
                    columns=len(entry.record.columns),
                )
            )
    return RowList(rows)
