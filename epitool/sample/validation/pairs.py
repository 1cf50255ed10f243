"""Validation of a pair table, or of candidate elements, against a sample."""

from collections.abc import Collection, Iterable

import numpy as np

from epitool.errors import UserError, require
from epitool.genome.assemblies import (
    get_assembly,
    get_contig_sort_key,
    infer_assembly_from_filename,
    normalize_contig_name,
    resolve_assembly,
)
from epitool.genome.intervals import Intervals
from epitool.genome.pairs import Pairs
from epitool.genome.sequence import validate_interval_ends
from epitool.runtime.progress import log_warning
from epitool.sample.sample import Sample, get_track_role
from epitool.sample.validation.assembly_consistency import (
    build_colocalization_error,
    compare_inputs,
    lacks_expected_colocalization,
    validate_shared_contigs,
    warn_filename_assembly_ignored,
)
from epitool.sample.validation.inputs import ELEMENTS, GENES, SITES, InputProfile, sort_by_priority
from epitool.settings import MAX_COORDINATE

_MAX_REFERENCES = 4  # inputs of the sample that the pairs are compared with
_MAX_UNMEASURED_FRACTION = 0.01  # of the elements, such as those on scaffolds
_MAX_LISTED_CONTIGS = 5  # in a message
_MAX_PENDING_INTERVALS = 1_000_000  # before duplicates are dropped


def validate_contig_bounds(assembly: str | None, anchors: Iterable[Intervals], source: str) -> None:
    """Reject intervals that exceed the assembly's chromosome lengths, where those are known."""
    length_by_name = get_assembly(assembly).contig_lengths if assembly else {}
    for intervals in anchors:
        names = map(normalize_contig_name, intervals.contigs)
        lengths = np.array([length_by_name.get(name, MAX_COORDINATE) for name in names], np.int64)
        try:
            validate_interval_ends(intervals, lengths[intervals.contig], str(assembly))
        except UserError as error:
            raise UserError(f"{source}: {error}", code=error.code) from None


def _warn_unmeasured_chromosomes(
    sample: Sample, elements: Intervals, reported_tracks: Collection[str] = ()
) -> None:
    """Warn of inputs that have no data on the chromosomes of over 1% of the elements."""
    masks = {name: track.is_measured(elements) for name, track in sample.tracks.items()}
    if sample.reference.ctcf_sites is not None:
        site_contigs = sample.reference.ctcf_sites.intervals.get_used_contigs()
        masks["the CTCF sites (or genome)"] = elements.is_on_chromosomes(site_contigs)
    names_by_contigs: dict[str, list[str]] = {}
    for name, is_measured in masks.items():
        if name not in reported_tracks and (~is_measured).mean() > _MAX_UNMEASURED_FRACTION:
            contigs = sorted(elements[~is_measured].get_used_contigs(), key=get_contig_sort_key)
            contig_list = ", ".join(contigs[:_MAX_LISTED_CONTIGS])
            if len(contigs) > _MAX_LISTED_CONTIGS:
                contig_list += f" and {len(contigs) - _MAX_LISTED_CONTIGS} more"
            names_by_contigs.setdefault(contig_list, []).append(name)
    for contig_list, names in names_by_contigs.items():
        log_warning(
            f"Missing on {contig_list}: {', '.join(names)}. Pairs there are scored without these "
            "inputs, or not at all. Use genome-wide files.",
            code="unmeasured_chromosomes",
        )


def validate_track_coverage(sample: Sample) -> None:
    """Reject a track that has no data on the chromosome of any candidate element."""
    if sample.candidate_peaks is None:
        return
    peaks = sample.candidate_peaks.intervals
    for name, track in sample.tracks.items():
        require(
            track.is_measured(peaks).any(),
            f"Track {name!r} shares no chromosome with the peaks: it has "
            f"{', '.join(track.contigs[:3])}, and they have "
            f"{', '.join(peaks.get_used_contigs()[:3])}. "
            "Use the complete file, or remove it from `tracks`.",
            code="no_shared_contigs",
        )
    _warn_unmeasured_chromosomes(sample, peaks)


def _build_profiles(sample: Sample) -> list[InputProfile]:
    profiles = []
    for name, track in sample.tracks.items():
        display_name = f"the track {name}"
        if track.peaks is None:
            profiles.append(InputProfile(display_name, get_track_role(name), signal=track))
        else:
            profiles.append(
                InputProfile.from_peaks(display_name, get_track_role(name), track.peaks)
            )
    if sample.reference.ctcf_sites is not None:
        profiles.append(InputProfile.from_sites("the CTCF sites", sample.reference.ctcf_sites))
    if sample.reference.genes is not None:
        profiles.append(InputProfile.from_genes("the genes", sample.reference.genes))
    return sort_by_priority(profiles)


class _IntervalSet:
    """Accumulates the distinct intervals of a stream."""

    def __init__(self) -> None:
        self._blocks: list[Intervals] = []
        self._pending_count = 0

    def add(self, intervals: Intervals) -> None:
        self._blocks.append(intervals)
        self._pending_count += len(intervals)
        if self._pending_count > max(_MAX_PENDING_INTERVALS, len(self._blocks[0])):
            self.deduplicate()

    def deduplicate(self) -> Intervals:
        """Drop the duplicates so far, and return the remaining intervals."""
        intervals = Intervals.concatenate(self._blocks)
        self._blocks = [intervals[np.unique(intervals.compute_hashes(), return_index=True)[1]]]
        self._pending_count = 0
        return self._blocks[0]


class PairValidator:
    """Validates a pair table against a sample, one block at a time."""

    def __init__(self, sample: Sample, source: str, assembly: str | None) -> None:
        """`source` names the table. `assembly` is its declared assembly, not an inferred one."""
        self._sample = sample
        self._source = source
        reference = sample.reference
        is_inferred = reference.is_assembly_from_filename
        self._declared = {
            "the sample": None if is_inferred else reference.assembly,
            source: assembly,
        }
        inferred = {
            "a file of the sample": reference.assembly if is_inferred else None,
            source: None if assembly else infer_assembly_from_filename(source),
        }
        self._filename_assemblies = {file: name for file, name in inferred.items() if name}
        self.assembly = resolve_assembly(self._declared) or reference.assembly
        self._profiles = _build_profiles(sample)
        self._enhancers = _IntervalSet()
        self._promoters = _IntervalSet()
        self._block_count = 0
        self._deferred_error: UserError | None = None

    def _validate_colocalization(self, enhancers: Intervals, promoters: Intervals) -> bool:
        """Return whether the rows so far align with the sample. Reject a constant offset."""
        comparisons = []
        for anchor in (
            InputProfile(f"the promoters of {self._source}", GENES, promoters),
            InputProfile(f"the enhancers of {self._source}", ELEMENTS, enhancers),
        ):
            for reference in self._profiles[:_MAX_REFERENCES]:
                result = compare_inputs(anchor, reference)
                comparisons.append((anchor, reference, result))
                if result.is_aligned:
                    break
        failures = [entry for entry in comparisons if lacks_expected_colocalization(*entry)]
        self._deferred_error = None
        if failures and not any(result.is_enriched for *_, result in comparisons):
            other_cause = "the promoter columns do not contain promoters"
            self._deferred_error = build_colocalization_error(*failures[0], other_cause)
        return any(result.is_aligned for *_, result in comparisons)

    def _validate_assembly(self) -> None:
        enhancers = self._enhancers.deduplicate()
        promoters = self._promoters.deduplicate()
        elements = Intervals.concatenate([enhancers, promoters])
        content_assembly = InputProfile(self._source, ELEMENTS, elements).content_assembly
        evidence = {**self._declared, f"{self._source}, by its coordinates,": content_assembly}
        self.assembly = resolve_assembly(evidence)
        is_aligned = self._validate_colocalization(enhancers, promoters)
        # Alignment tests every file name, and the table's own content tests only its name.
        testable = {
            file: name
            for file, name in self._filename_assemblies.items()
            if is_aligned or (content_assembly and file == self._source)
        }
        if len({self.assembly, *testable.values()} - {None}) > 1:
            contradicted = [file for file, name in testable.items() if name != self.assembly]
            warn_filename_assembly_ignored(contradicted)
            for file in contradicted:
                del self._filename_assemblies[file]
        names = {f"{file}, by its name,": name for file, name in self._filename_assemblies.items()}
        self.assembly = resolve_assembly(names | evidence)

    def add_pairs(self, pairs: Pairs) -> None:
        """Add a block, and raise as soon as the rows so far show a mismatch."""
        if not len(pairs):
            return
        enhancers, promoters = (
            anchor.required_intervals[np.flatnonzero(np.bincount(anchor.index))]
            for anchor in pairs.anchors
        )
        self._enhancers.add(enhancers)
        self._promoters.add(promoters)
        self._block_count += 1
        if self._block_count == 1:
            self._validate_assembly()
        validate_contig_bounds(self.assembly, (enhancers, promoters), self._source)

    def _validate_coverage(self) -> None:
        """Allow an input to lack the pairs' chromosomes only if it overlaps one that has them."""
        enhancers = self._enhancers.deduplicate()
        pair_contigs = enhancers.get_used_contigs()
        tracks = self._sample.tracks
        missing = [name for name, track in tracks.items() if not track.is_measured(enhancers).any()]
        if missing and len(missing) == len(tracks):
            contigs = tracks[missing[0]].contigs
            validate_shared_contigs(f"The track {missing[0]}", contigs, self._source, pair_contigs)
        overlapping = [
            profile
            for profile in self._profiles
            if enhancers.is_on_chromosomes(profile.contigs).any()
        ]
        all_contigs = pair_contigs + [name for profile in overlapping for name in profile.contigs]
        for profile in self._profiles:
            if profile in overlapping:
                validate_shared_contigs(profile.name, profile.contigs, self._source, pair_contigs)
            elif missing or profile.role in (SITES, GENES):
                validate_shared_contigs(profile.name, profile.contigs, self._source, all_contigs)
        if missing:
            log_warning(
                f"Missing on every chromosome of {self._source}: {', '.join(missing)}.",
                code="unmeasured_chromosomes",
            )
        _warn_unmeasured_chromosomes(self._sample, enhancers, missing)

    def finish(self) -> None:
        """Run the checks that require the complete table."""
        if not self._block_count:
            return
        self._validate_coverage()
        if self._block_count > 1:
            self._validate_assembly()
        if self._deferred_error:
            raise self._deferred_error
