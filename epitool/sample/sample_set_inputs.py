"""Reading many samples from a sample sheet, from fragments and clusters, or from a count matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from epitool.errors import require
from epitool.formats.clusters import CellClusters, read_clusters
from epitool.formats.count_matrices import CountMatrix, read_text_matrix
from epitool.formats.expression import ExpressionTable, read_sample_expression
from epitool.formats.files import FilePath, get_display_name, read_magic_bytes, spool_to_file
from epitool.formats.peaks import read_peaks
from epitool.formats.sample_sheets import SheetEntry, read_sample_sheet
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tables.source import TableInput, to_table_path
from epitool.formats.tables.table import format_examples
from epitool.formats.tracks import SignalKind, TrackManifest, detect_signal_kind
from epitool.genome import BoolArray, FloatArray
from epitool.genome.assemblies import infer_assembly_from_filename
from epitool.genome.intervals import (
    GlobalCoordinates,
    Intervals,
    Peaks,
    cluster_overlaps,
    hash_integers,
)
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.assays import SignalFile, read_signal_file, to_peak_file
from epitool.sample.candidates import Candidates
from epitool.sample.inputs import SampleFiles, add_optional_inputs, read_sample
from epitool.sample.messages import SampleMessages
from epitool.sample.optional_inputs import EXPRESSION, INPUT_SPECS
from epitool.sample.reference_genes import resolve_sample_genes
from epitool.sample.sample import ACCESSIBILITY, Reference, Sample, get_track_role
from epitool.sample.sample_set import SampleSet, SetMember, SpooledSample
from epitool.sample.shared_elements import build_consensus_elements, select_shared_elements
from epitool.sample.tracks import PeakTrack, Track, compute_uncached
from epitool.sample.validation.inputs import InputProfile
from epitool.sample.validation.pairs import validate_track_coverage

_HDF5_MAGIC_BYTES = b"\x89HDF\r\n\x1a\n"


@dataclass(frozen=True)
class SampleSetInputs:
    """The arguments that give many samples, under their keywords."""

    samples: TableInput | None = None
    fragments: TableInput | None = None
    clusters: TableInput | None = None  # or the name of a column of an .h5ad file's obs
    counts: TableInput | None = None

    def __bool__(self) -> bool:
        return any(getattr(self, field.name) is not None for field in fields(self))

    def validate(self, has_peaks: bool) -> None:
        has_fragments = self.fragments is not None
        has_counts = self.counts is not None
        require(self, "Provide `samples`, `fragments` or `counts`.", code="missing_input")
        require(
            not (has_fragments and has_counts),
            "`fragments` and `counts` are mutually exclusive.",
            code="conflicting_options",
        )
        require(
            not has_fragments or (has_peaks and self.clusters is not None),
            "`fragments` requires consensus `peaks` and a barcode table as `clusters`.",
            code="missing_input",
        )
        require(
            self.clusters is None or has_fragments or has_counts,
            "`clusters` requires `fragments` or `counts`.",
            code="unused_option",
        )


def _is_accessibility(assay: str) -> bool:
    return get_track_role(assay) == ACCESSIBILITY


def _list_accessibility_files(manifest: TrackManifest | None) -> list[Path]:
    assays = manifest.files if manifest else {}
    return [path for name, paths in assays.items() if _is_accessibility(name) for path in paths]


def _split_manifest(manifest: TrackManifest | None) -> tuple[TrackManifest | None, dict[str, Path]]:
    """Separate the tracks from the rows that name an optional input, such as "expression"."""
    if manifest is None:
        return None, {}
    inputs = {}
    for name, paths in manifest.files.items():
        if name.lower() in INPUT_SPECS:
            require(
                len(paths) == 1,
                f"`samples` lists {len(paths)} files as {name!r}. Keep one.",
                code="duplicate_file",
            )
            inputs[name.lower()] = paths[0]
    tracks = {name: paths for name, paths in manifest.files.items() if name.lower() not in inputs}
    return (replace(manifest, files=tracks) if tracks else None), inputs


def _are_counts(values: FloatArray) -> bool:
    return bool((values >= 0).all() and (values == np.floor(values)).all())


class _SampleReader:
    """Reads the reference and the common tracks once, and then each sample's own files."""

    def __init__(self, files: SampleFiles, read: Callable[[SampleFiles], Sample]) -> None:
        require(
            not _list_accessibility_files(files.tracks),
            "With many samples, `tracks` lists the marks that all of them share. List each "
            "sample's ATAC or DNase in `samples`.",
            code="conflicting_options",
        )
        self._files = files
        self._read = read
        self._messages = SampleMessages()
        self._common_tracks: Mapping[str, Track] = {}
        self._reference: Reference | None = None
        self._common_paths = dict(files.optional_files)
        self._common_inputs: Mapping[str, Any] | None = None
        self._expression: Mapping[str, ExpressionTable] = {}  # by sample

    @property
    def reference(self) -> Reference:
        assert self._reference is not None
        return self._reference

    def _read_tracks(self, manifest: TrackManifest) -> Sample:
        assembly = self._files.assembly
        return self._read(SampleFiles(manifest, assembly=assembly, reference=self.reference))

    def _read_with_reference(
        self, manifest: TrackManifest | None, consensus_peaks: SignalFile | None
    ) -> Sample:
        files = replace(self._files, tracks=manifest, peaks=None, optional_files={})
        sample = resolve_sample_genes(self._read(replace(files, consensus_peaks=consensus_peaks)))
        self._reference = sample.reference
        if self._files.tracks:
            self._common_tracks = self._read_tracks(self._files.tracks).tracks
        return sample

    def read_reference(self, peaks: Peaks, path: FilePath) -> None:
        """Read the reference, and validate it against the consensus peaks from `path`."""
        name = get_display_name(path)
        profile = InputProfile.from_peaks(name, ACCESSIBILITY, peaks)
        profile = replace(profile, filename_assembly=infer_assembly_from_filename(name))
        track = PeakTrack(replace(peaks, has_signal=True))
        self._read_with_reference(None, SignalFile(Path(path), SignalKind.PEAKS, track, profile))

    def read_expression_columns(self, group_by_sample: Mapping[str, str]) -> None:
        """Read the columns of `expression` that are named after these samples or their groups.

        If there are none, or the user has chosen one, all samples share one column.
        """
        path = self._common_paths.get(EXPRESSION.name)
        if not path or "expression_column" in self._files.options:
            return
        self._expression = read_sample_expression(path, group_by_sample)
        if not self._expression:
            log_warning(
                "No column of `expression` is named after a sample "
                f"({format_examples(list(group_by_sample))}), so all of them need to share one.",
                code="shared_expression_column",
            )
            return
        del self._common_paths[EXPRESSION.name]
        if missing := [name for name in group_by_sample if name not in self._expression]:
            log_warning(
                f"`expression` has no column for {len(missing):,} of {len(group_by_sample):,} "
                f"samples, whose expression is predicted: {', '.join(missing)}",
                code="missing_expression_column",
            )

    def _add_optional_inputs(self, sample: Sample, sample_paths: Mapping[str, Path]) -> Sample:
        """Add the common inputs, the sample's column of `expression`, and its own files."""
        options = self._files.options
        if self._common_inputs is None:
            unnamed = replace(sample, name=None)
            self._common_inputs = add_optional_inputs(unnamed, self._common_paths, options).inputs
        inputs = dict(self._common_inputs)
        if sample.name and sample.name in self._expression:
            inputs[EXPRESSION.name] = self._expression[sample.name]
        return add_optional_inputs(replace(sample, inputs=inputs), sample_paths, options)

    def read_sample(self, name: str, entry: SheetEntry) -> tuple[Sample, Candidates | None]:
        """Read a sample, with candidates if it has peaks. The first one reads the reference too."""
        with self._messages.attribute_to(name):
            manifest, sample_paths = _split_manifest(entry.manifest)
            if self._reference is None:
                sample = self._read_with_reference(manifest, None)
            elif manifest:
                sample = self._read_tracks(manifest)
            else:
                sample = Sample(reference=self.reference)
            sample_roles = set(map(get_track_role, sample.tracks))
            common_tracks = {
                assay: track
                for assay, track in self._common_tracks.items()
                if get_track_role(assay) not in sample_roles
            }
            sample = replace(sample, name=name, tracks={**sample.tracks, **common_tracks})
            validate_track_coverage(sample)
            sample = self._add_optional_inputs(sample, sample_paths)
            return sample, Candidates.from_sample(sample) if sample.candidate_peaks else None


def _read_consensus_peaks(path: Path, override: FormatOverride) -> Peaks:
    file = read_signal_file(path, ACCESSIBILITY, compute_uncached, override=override)
    peaks = to_peak_file(file).track.peaks
    assert peaks is not None
    return peaks


def _read_count_matrix(path: Path, clusters: FilePath | None, peaks: Peaks | None) -> CountMatrix:
    if not read_magic_bytes(path).startswith(_HDF5_MAGIC_BYTES):
        return read_text_matrix(path, None if clusters is None else read_clusters(clusters), peaks)
    from epitool.formats.cell_matrices import read_cell_matrix

    labels: CellClusters | str | None = None
    if clusters is not None:
        is_file = str(clusters) == "-" or (Path(clusters).exists() and not Path(clusters).is_dir())
        labels = read_clusters(clusters) if is_file else str(clusters)
    return read_cell_matrix(path, labels, peaks)


def _read_counts(inputs: SampleSetInputs, files: SampleFiles, reader: _SampleReader) -> CountMatrix:
    """Read a count matrix, or count fragments, and read the reference."""
    clusters = to_table_path(inputs.clusters, "clusters")
    if inputs.fragments is not None:
        from epitool.formats.fragments import count_fragments

        assert files.peaks and clusters
        cell_clusters = read_clusters(clusters)
        peaks = _read_consensus_peaks(files.peaks, files.peaks_format)
        reader.read_reference(peaks, files.peaks)  # fails before the long pass, if at all
        return count_fragments(to_table_path(inputs.fragments, "fragments"), peaks, cell_clusters)
    assert inputs.counts is not None
    with spool_to_file(to_table_path(inputs.counts, "counts")) as path:
        named_peaks = read_peaks(files.peaks, override=files.peaks_format) if files.peaks else None
        matrix = _read_count_matrix(path, clusters, named_peaks)
    kind = "read counts" if _are_counts(matrix.values) else "normalized values, not as read counts"
    log_info(
        f"{matrix.display_name}: read {len(matrix.values):,} peaks in {len(matrix.names):,} "
        f"samples as {kind}.",
        code="matrix_read",
    )
    reader.read_reference(replace(matrix.peaks, signal=matrix.values.sum(1, float)), path)
    return matrix


def _build_matrix_members(
    matrix: CountMatrix, sheet: Mapping[str, SheetEntry], reader: _SampleReader
) -> tuple[Peaks, list[SetMember]]:
    unknown = [name for name in sheet if name not in matrix.names]
    require(
        not unknown,
        f"`samples` lists {format_examples(unknown)}, but the samples of {matrix.display_name} "
        f"are {', '.join(matrix.names[:30])}. Use these names.",
        code="unknown_sample",
    )
    require(
        not any(_list_accessibility_files(entry.manifest) for entry in sheet.values()),
        "With `fragments` or `counts`, `samples` adds marks and groups. Remove its ATAC or DNase.",
        code="conflicting_options",
    )
    elements, rows = build_consensus_elements(matrix.peaks, matrix.display_name)
    has_read_counts = _are_counts(matrix.values)
    groups = dict(zip(matrix.names, matrix.groups))
    groups |= {name: entry.group for name, entry in sheet.items() if entry.group}
    reader.read_expression_columns(groups)
    members = []
    for index, name in enumerate(matrix.names):
        entry = sheet.get(name, SheetEntry(None, None))
        members.append(
            SetMember(
                name,
                groups[name],
                SpooledSample(reader.read_sample(name, entry)[0]),
                matrix.values[rows, index],
                has_read_counts,
                None if matrix.cell_counts is None else int(matrix.cell_counts[index]),
            )
        )
    return elements, members


def _find_consensus_file(peak_files: Mapping[str, list[Path]], has_reads: bool) -> Path | None:
    """Find the one peak file that several samples with reads all list."""
    paths = {path.resolve(): path for paths in peak_files.values() for path in paths}
    is_consensus = has_reads and len(paths) == 1 and len(peak_files) > 1
    return next(iter(paths.values())) if is_consensus else None


def _measure_member(member: SetMember, intervals: Intervals, track: Track | None) -> SetMember:
    """Add the signal of reads or coverage in the intervals of the shared elements."""
    if track is None:
        return member
    signal = track.sum_signal(intervals).astype(np.float32)
    return replace(member, signal=signal, has_read_counts=track.has_read_counts)


def _are_matrix_columns(members: list[SetMember], digests: list[tuple[int, int]]) -> bool:
    """Test whether the peak files list the same disjoint intervals with different signals."""
    interval_digests, signal_digests = map(set, zip(*digests))
    if len(digests) < len(members) or len(interval_digests) > 1 or len(signal_digests) == 1:
        return False
    peaks = members[0].data.load()[0].candidate_peaks
    assert peaks is not None
    clusters = cluster_overlaps(*GlobalCoordinates().get_spans(peaks.intervals))
    return bool(clusters.max() + 1 == len(clusters))


def _to_matrix_column(member: SetMember) -> SetMember:
    sample, _ = member.data.load()
    assert sample.candidate_peaks is not None
    signal = build_consensus_elements(sample.candidate_peaks, member.name)[0].signal
    return replace(
        member,
        data=SpooledSample(sample),
        signal=signal.astype(np.float32),
        has_read_counts=_are_counts(signal),
    )


def _compute_digests(peaks: Peaks) -> tuple[int, int]:
    """Digest the intervals, and the intervals with their signal, regardless of their order."""
    hashes = peaks.intervals.compute_hashes()
    return int(hashes.sum()), int((hashes * hash_integers(peaks.signal.view(np.int64))).sum())


def _build_sheet_members(
    sheet: Mapping[str, SheetEntry], shared_files: SampleFiles, reader: _SampleReader
) -> tuple[Peaks, list[SetMember]]:
    files = {name: _list_accessibility_files(entry.manifest) for name, entry in sheet.items()}
    missing = [name for name in sheet if not files[name]]
    require(
        not missing,
        f"`samples` lists no ATAC or DNase for {format_examples(missing)}. Add such a row.",
        code="missing_peaks",
    )
    formats = {
        path: entry.manifest.get_format(path)
        for name, entry in sheet.items()
        if entry.manifest
        for path in files[name]
    }
    peak_files = {
        name: [
            path for path in paths if detect_signal_kind(path, formats[path]) is SignalKind.PEAKS
        ]
        for name, paths in files.items()
    }
    has_reads = all(len(peak_files[name]) < len(files[name]) for name in sheet)
    consensus_path = shared_files.peaks or _find_consensus_file(peak_files, has_reads)
    elements = intervals = None
    if consensus_path:
        override = shared_files.peaks_format if shared_files.peaks else formats[consensus_path]
        peaks = _read_consensus_peaks(consensus_path, override)
        reader.read_reference(peaks, consensus_path)
        elements, rows = build_consensus_elements(peaks, get_display_name(consensus_path))
        intervals = peaks.intervals[rows]  # untrimmed, as in a count matrix

    groups = {name: entry.group or name for name, entry in sheet.items()}
    reader.read_expression_columns(groups)
    member_by_name = {}
    signal_tracks = {}
    digests = []
    first_peaks = None
    # Peaks come first, since they identify the assembly.
    for name in sorted(sheet, key=lambda name: not peak_files[name]):
        sample, candidates = reader.read_sample(name, sheet[name])
        track = sample.find_track(ACCESSIBILITY)
        if not isinstance(track, PeakTrack):
            signal_tracks[name] = track
            candidates = None if consensus_path else candidates
        if sample.candidate_peaks:
            first_peaks = first_peaks or sample.candidate_peaks
            digests.append(_compute_digests(sample.candidate_peaks))
        data = SpooledSample(sample, candidates)
        member_by_name[name] = SetMember(name, groups[name], data)
    members = [member_by_name[name] for name in sheet]

    if not elements:
        require(
            first_peaks,
            "`samples` lists reads or coverage, but no peaks. Provide consensus `peaks`.",
            code="missing_peaks",
        )
        assert first_peaks is not None
        if _are_matrix_columns(members, digests):
            elements, _ = build_consensus_elements(first_peaks, members[0].name)
            members = list(map(_to_matrix_column, members))
        else:
            peaks_by_sample = {
                member.name: member.data.elements for member in members if member.data.elements
            }
            elements = select_shared_elements(
                {name: peaks.load for name, peaks in peaks_by_sample.items()}
            )
    intervals = intervals or elements.intervals
    return elements, [
        _measure_member(member, intervals, signal_tracks.get(member.name)) for member in members
    ]


def _find_measured_elements(elements: Peaks, members: list[SetMember]) -> BoolArray:
    """Find the elements on chromosomes where any sample has signal, and log the others."""
    has_signal = np.any([member.signal != 0 for member in members], axis=0)
    require(
        has_signal.any(),
        "No sample has signal in any peak. Check that the inputs have the same assembly and "
        "chromosome names.",
        code="no_signal_in_peaks",
    )
    contigs = elements.intervals[has_signal].get_used_contigs()
    is_measured = elements.intervals.is_on_chromosomes(contigs)
    if not is_measured.all():
        log_info(
            f"Left out {(~is_measured).sum():,} peaks on chromosomes where no sample has signal: "
            f"{format_examples(elements.intervals[~is_measured].get_used_contigs())}",
            code="unmeasured_peaks",
        )
    return is_measured


def _pool_signal(elements: Peaks, members: list[SetMember]) -> tuple[Peaks, list[SetMember]]:
    """Give consensus elements the sum of the samples' shares, and drop unmeasured chromosomes."""
    is_measured = _find_measured_elements(elements, members)
    pooled = np.zeros(int(is_measured.sum()))
    for index, member in enumerate(members):
        assert member.signal is not None
        signal = member.signal[is_measured]
        pooled += signal / (abs(signal).sum(dtype=float) or 1)
        members[index] = replace(member, signal=signal)
    return replace(elements[is_measured], signal=pooled, has_signal=True), members


def read_sample_set(
    inputs: SampleSetInputs, files: SampleFiles, read: Callable[[SampleFiles], Sample] = read_sample
) -> SampleSet:
    """Read many samples. `files` has the reference, any consensus peaks, and the common inputs.

    `read` is `read_sample` with the settings of the model that will score them.
    """
    inputs.validate(has_peaks=files.peaks is not None)
    reader = _SampleReader(files, read)
    sheet_path = to_table_path(inputs.samples, "samples")
    sheet = {} if sheet_path is None else read_sample_sheet(sheet_path)
    if inputs.fragments is None and inputs.counts is None:
        elements, members = _build_sheet_members(sheet, files, reader)
    else:
        matrix = _read_counts(inputs, files, reader)
        elements, members = _build_matrix_members(matrix, sheet, reader)
    if not any(member.data.elements for member in members):
        elements, members = _pool_signal(elements, members)
    empty_names = [
        member.name for member in members if member.signal is not None and not member.signal.any()
    ]
    sample_set = SampleSet(reader.reference, elements, tuple(members))
    return sample_set.skip_samples(dict.fromkeys(empty_names, "0 reads"))
