"""Many samples with one reference and one set of elements.

A sample with its own peak calls is scored on its local elements, exactly as it would be alone, and
its links are reported under the shared elements that represent them. A sample that is only
measured, by reads or by a column of counts, is scored on the shared elements.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epitool.errors import locate_write_errors
from epitool.formats.files import SpooledFile
from epitool.genome import BoolArray, FloatArray, IndexArray
from epitool.genome.intervals import Intervals, Peaks
from epitool.sample.candidates import Candidates
from epitool.sample.optional_inputs import InputSpec
from epitool.sample.sample import ACCESSIBILITY, Reference, Sample
from epitool.sample.shared_elements import map_shared_elements
from epitool.sample.tracks import PeakTrack, Track


class SpooledPeaks:
    """Peaks in a temporary file, so that memory does not grow with the number of samples."""

    def __init__(self, peaks: Peaks, with_names: bool = False) -> None:
        intervals = peaks.intervals
        self._contigs = intervals.contigs
        self._has_signal = peaks.has_signal
        self._path = SpooledFile.create("peaks")
        columns = [intervals.contig, intervals.start, intervals.end, peaks.signal, peaks.summit]
        if with_names and peaks.name is not None:
            columns.append(peaks.name)
        table = pa.table(columns, [str(index) for index in range(len(columns))])
        with (
            locate_write_errors(self._path.parent),
            open(self._path, "wb") as file,
            pa.ipc.new_stream(file, table.schema) as writer,
        ):
            writer.write_table(table)

    def load(self, with_names: bool = False) -> Peaks:
        columns = pa.ipc.open_stream(self._path.read_bytes()).read_all().columns
        contig, start, end, signal, summit = map(np.array, columns[:5])
        names = np.array(columns[5]) if with_names and len(columns) > 5 else None
        intervals = Intervals(self._contigs, contig, start, end)
        return Peaks(intervals, signal, summit, names, self._has_signal)


class SpooledSample:
    """A sample, and any candidates of its own, whose peaks are in temporary files."""

    def __init__(self, sample: Sample, candidates: Candidates | None = None) -> None:
        self._tracks = {
            name: SpooledPeaks(track.peaks) if isinstance(track, PeakTrack) else track
            for name, track in sample.tracks.items()
        }
        self._sample = replace(sample, tracks={}, candidate_peaks=None)
        self._candidates = None
        self.elements = None
        if candidates:
            self.elements = SpooledPeaks(candidates.elements, with_names=True)
            self._candidates = replace(candidates, elements=candidates.elements[np.empty(0, int)])

    def has_input(self, spec: InputSpec[Any]) -> bool:
        return self._sample.get_input(spec) is not None

    def load(self) -> tuple[Sample, Candidates | None]:
        tracks: dict[str, Track] = {
            name: PeakTrack(track.load()) if isinstance(track, SpooledPeaks) else track
            for name, track in self._tracks.items()
        }
        sample = replace(self._sample, tracks=tracks)
        if not self._candidates or not self.elements:
            return sample, None
        track = sample.find_track(ACCESSIBILITY)
        assert track is not None
        candidates = replace(self._candidates, elements=self.elements.load())
        return replace(sample, candidate_peaks=track.peaks), candidates


@dataclass(frozen=True)
class SetMember:
    name: str
    group: str
    data: SpooledSample
    signal: FloatArray | None = None  # at the shared elements, unless there are only peak calls
    has_read_counts: bool = False
    cell_count: int | None = None  # of a cluster of single cells


@dataclass(frozen=True)
class LoadedSample:
    sample: Sample
    candidates: Candidates  # with the local elements
    local_indices: IndexArray  # per shared element: its element in `candidates`, or -1 if uncalled


@dataclass(frozen=True)
class SampleSet:
    reference: Reference
    elements: Peaks  # disjoint and sorted, with the user's ids; the signal ranks them over all
    members: tuple[SetMember, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)  # the depth of each shallow sample

    def __len__(self) -> int:
        return len(self.members)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    @property
    def groups(self) -> tuple[str, ...]:
        """Each sample's group. A sample without one is its own."""
        return tuple(member.group for member in self.members)

    @property
    def has_read_counts(self) -> bool:
        """Whether the signal of every sample is a count of reads or fragments."""
        return all(member.has_read_counts for member in self.members)

    @cached_property
    def candidates(self) -> Candidates:
        """The shared elements, with each gene's most accessible start site over all samples."""
        return Candidates.from_elements(Sample(reference=self.reference), self.elements)

    def skip_samples(self, reasons: Mapping[str, str]) -> Self:
        members = tuple(member for member in self.members if member.name not in reasons)
        return replace(self, members=members, skipped={**self.skipped, **reasons})

    def load_sample(self, index: int) -> LoadedSample:
        member = self.members[index]
        sample, candidates = member.data.load()
        if candidates:
            local_indices = map_shared_elements(self.elements, candidates.elements)
            return LoadedSample(sample, candidates, local_indices)
        assert member.signal is not None
        is_called = _find_called_elements(member)
        signal = member.signal.astype(float)
        elements = replace(self.elements, signal=signal, name=None)[is_called]
        assay = sample.find_track_name(ACCESSIBILITY) or ACCESSIBILITY
        tracks = {**sample.tracks, assay: PeakTrack(elements)}
        sample = replace(sample, tracks=tracks, candidate_peaks=elements)
        candidates = Candidates.from_elements(sample, elements, member.has_read_counts)
        return LoadedSample(sample, candidates, np.where(is_called, np.cumsum(is_called) - 1, -1))

    def get_signal(self, index: int) -> tuple[FloatArray, BoolArray]:
        """Return a sample's signal at the shared elements, and which of them it has called.

        The signal is in the sample's own units, and NaN on a chromosome where it has none. Without
        reads, an uncalled element gets the signal of the sample's weakest peak: it is weak there,
        but not known to be closed. A measured element counts as called if its signal is not 0.
        """
        member = self.members[index]
        if member.data.elements:
            local = member.data.elements.load()
            local_indices = map_shared_elements(self.elements, local)
            is_called = local_indices >= 0
            contigs = local.intervals.get_used_contigs()
            signal = np.where(is_called, local.signal[local_indices], local.signal.min())
            signal = signal if member.signal is None else member.signal
        else:
            assert member.signal is not None
            signal = member.signal
            is_called = signal != 0
            contigs = self.elements.intervals[is_called].get_used_contigs()
        is_covered = self.elements.intervals.is_on_chromosomes(contigs)
        return np.where(is_covered, signal, np.nan), is_called

    @cached_property
    def _matrices(self) -> tuple[FloatArray, BoolArray]:
        shape = (len(self.elements.signal), len(self))
        signal = np.empty(shape, np.float32, order="F")
        is_called = np.empty(shape, bool, order="F")
        for index in range(len(self)):
            signal[:, index], is_called[:, index] = self.get_signal(index)
        return signal, is_called

    @property
    def signal(self) -> FloatArray:
        """`get_signal` of every sample, as float32 of shape (elements, samples)."""
        return self._matrices[0]

    @property
    def is_called(self) -> BoolArray:
        """Whether each sample has called each element, with shape (elements, samples)."""
        return self._matrices[1]


def _find_called_elements(member: SetMember) -> BoolArray:
    """Find a measured sample's local elements. Zero counts stay: activity shrinks with them."""
    assert member.signal is not None
    if member.has_read_counts or member.signal.min() < 0:
        return np.ones(len(member.signal), bool)
    return member.signal > 0
