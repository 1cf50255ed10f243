"""Construction of an assay's track from its files of peaks, reads or coverage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from epitool.errors import UserError, require
from epitool.formats.files import get_display_name
from epitool.formats.peaks import read_peaks
from epitool.formats.tables.overrides import FormatOverride
from epitool.formats.tracks import SignalKind, detect_signal_kind, stream_bedgraph, stream_reads
from epitool.genome.intervals import GlobalCoordinates, Intervals, Peaks, cluster_overlaps
from epitool.runtime.progress import log_info, log_warning
from epitool.sample.streamed_tracks import BedGraphTrack, BigWigTrack, ReadsTrack
from epitool.sample.tracks import ArrayCache, PeakTrack, QuantifiedPeakTrack, SummedTrack, Track
from epitool.sample.validation.inputs import InputProfile

_COVERAGE_KINDS = (SignalKind.BIGWIG, SignalKind.BEDGRAPH)
_MAX_BEDGRAPH_PEAKS = 1_000_000


@dataclass(frozen=True, eq=False)
class SignalFile:
    path: Path
    kind: SignalKind
    track: Track
    profile: InputProfile

    @property
    def is_peak_file(self) -> bool:
        return self.kind is SignalKind.PEAKS


def _read_bedgraph_peaks(path: Path) -> Peaks | None:
    """Return a bedGraph's rows as peaks if at least 90% are not adjacent, as in a peak call."""
    blocks = []
    block_values = []
    for block, values in stream_bedgraph(path):
        blocks.append(block)
        block_values.append(values)
        clusters = cluster_overlaps(*GlobalCoordinates().get_spans(block.widen(1)))
        cluster_count = clusters.max(initial=-1) + 1
        if cluster_count < 0.9 * len(block) or sum(map(len, blocks)) > _MAX_BEDGRAPH_PEAKS:
            return None
    intervals = Intervals.concatenate(blocks)
    return Peaks(intervals, np.concatenate(block_values).astype(float), intervals.midpoint)


def read_signal_file(
    path: Path,
    role: str,
    cache: ArrayCache,
    signal_column: str | None = None,
    override: FormatOverride | None = None,
) -> SignalFile:
    """Open a file of any signal format. With `signal_column`, it is read as peaks."""
    name = get_display_name(path)
    kind = SignalKind.PEAKS if signal_column else detect_signal_kind(path, override)
    if kind is SignalKind.PEAKS:
        peaks = read_peaks(path, signal_column, override)
        return SignalFile(path, kind, PeakTrack(peaks), InputProfile.from_peaks(name, role, peaks))
    track: ReadsTrack | BedGraphTrack | BigWigTrack
    if kind is SignalKind.BIGWIG:
        track = BigWigTrack(path, cache)
        profile = InputProfile(name, role, signal=track, lengths=track.lengths)
    elif kind is SignalKind.BEDGRAPH:
        track = BedGraphTrack(path, cache)
        profile = InputProfile(name, role, signal=track, signal_extents=track.extents)
        track.peaks = _read_bedgraph_peaks(path)
    elif kind is SignalKind.BAM:
        from epitool.formats.bam import BamReader

        reader = BamReader(path)
        track = ReadsTrack(path, cache, reader.iter_reads)
        profile = InputProfile(name, role, signal=track, lengths=reader.lengths)
    else:
        track = ReadsTrack(path, cache, partial(stream_reads, path))
        profile = InputProfile(name, role, signal=track, signal_extents=track.extents)
    detail = f"; used {track.read_count:,} reads" if isinstance(track, ReadsTrack) else ""
    log_info(f"{name}: read as {kind.value}{detail}.")
    return SignalFile(path, kind, track, profile)


def to_peak_file(file: SignalFile) -> SignalFile:
    """Reduce the file of the `peaks` argument to its peaks, which become candidate elements."""
    peaks = file.track.peaks
    if peaks is None:
        raise UserError(
            f"{get_display_name(file.path)} was read as {file.kind.value}, but `peaks` requires "
            "called peaks. Pass those, and list this file as ATAC or DNase in `tracks`.",
            code="missing_peaks",
        )
    profile = InputProfile.from_peaks(file.profile.name, file.profile.role, peaks)
    profile = replace(profile, filename_assembly=file.profile.filename_assembly)
    return replace(file, kind=SignalKind.PEAKS, track=PeakTrack(peaks), profile=profile)


def _sum_tracks(name: str, files: Sequence[SignalFile]) -> Track:
    """Add up reads, or else coverage. The two have different units, so they are never mixed."""
    read_files = [file for file in files if file.kind not in _COVERAGE_KINDS]
    if read_files and len(read_files) < len(files):
        log_warning(
            f"Track {name!r} has both reads and coverage; only its reads are used.",
            code="mixed_signal_units",
        )
    tracks = [file.track for file in read_files or files]
    return tracks[0] if len(tracks) == 1 else SummedTrack(tracks)


def build_track(name: str, files: Sequence[SignalFile]) -> Track:
    """Combine an assay's files. Reads or coverage, if present, give the peaks their signal."""
    peak_files = [file for file in files if file.is_peak_file]
    streamed_files = [file for file in files if not file.is_peak_file]
    if not peak_files:
        return _sum_tracks(name, streamed_files)
    if len(files) == 1:
        return files[0].track
    peaks = Peaks.concatenate([file.track.peaks for file in peak_files if file.track.peaks])
    if not streamed_files:
        return PeakTrack(peaks)
    track = QuantifiedPeakTrack(peaks, _sum_tracks(name, streamed_files))
    sources = ", ".join(get_display_name(file.path) for file in streamed_files)
    require(
        track.peaks.signal.any(),
        f"No peak of track {name!r} has signal in {sources}. "
        "Check that the files have the same assembly and chromosome names.",
        code="no_signal_in_peaks",
    )
    peak_count = len(track.peaks.signal)
    dropped_count = len(peaks.signal) - peak_count
    detail = f"; dropped {dropped_count:,} on chromosomes without signal" if dropped_count else ""
    log_info(
        f"Quantified {peak_count:,} peaks of track {name!r} from {sources}{detail}.",
        code="peaks_quantified",
    )
    return track
