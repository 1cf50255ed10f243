"""Random access to a genome's sequence: the base class of the readers, and the null genome."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import xxhash

from epitool.errors import UserError, require
from epitool.genome import DnaArray, IntArray
from epitool.genome.assemblies import (
    infer_assembly_from_filename,
    infer_assembly_from_lengths,
    normalize_contig_name,
)
from epitool.genome.intervals import Intervals, hash_integers
from epitool.genome.pairs import ANCHOR_NAMES, FLANK_LENGTH, Elements, Pairs
from epitool.runtime.progress import log_info
from epitool.settings import MAX_COORDINATE, MAX_SEQUENCE_BYTES


class Genome(ABC):
    def __init__(self, name: str, lengths: dict[str, int]) -> None:
        self.name = name
        self.lengths = lengths
        self._resolved_contigs: dict[str, str] = {}
        self._aliases: dict[str, list[str]] = {}
        for contig in lengths:
            self._aliases.setdefault(normalize_contig_name(contig), []).append(contig)

    @abstractmethod
    def read_range(self, contig: str, start: int, end: int) -> DnaArray:
        """Read a range that is inside a contig. `contig` is the genome's own spelling."""

    @property
    def assembly(self) -> str | None:
        return infer_assembly_from_lengths(self.lengths) or infer_assembly_from_filename(self.name)

    def get_ambiguous_contigs(self) -> set[str]:
        """Return contigs, such as `1` and `chr1`, that are aliases but both in this genome."""
        return {name for names in self._aliases.values() if len(names) > 1 for name in names}

    def resolve_contig(self, contig: str) -> str:
        """Return the genome's name for a contig: the exact name, or else its only alias."""
        if contig in self.lengths:
            return contig
        if contig not in self._resolved_contigs:
            matches = self._aliases.get(normalize_contig_name(contig), [])
            if len(matches) != 1:
                problem = "several contigs that match" if matches else "no contig"
                examples = ", ".join(list(self.lengths)[:5])
                raise UserError(
                    f"{self.name} has {problem} {contig} (it has {examples}). Use the complete "
                    "genome, or convert only the pairs that it covers with `chromosomes`.",
                    code="ambiguous_contig" if matches else "missing_contig",
                )
            if not self._resolved_contigs:
                log_info(
                    f"{self.name} names contigs differently: reading {contig} as {matches[0]}.",
                    code="contig_alias",
                )
            self._resolved_contigs[contig] = matches[0]
        return self._resolved_contigs[contig]

    def fetch_range(self, contig: str, start: int, end: int) -> DnaArray:
        """Read any range, padded with N beyond the contig's ends."""
        contig = self.resolve_contig(contig)
        clipped_start = max(start, 0)
        clipped_end = min(end, self.lengths[contig])
        codes = np.zeros(end - start, np.uint8)
        if clipped_start < clipped_end:
            bases = self.read_range(contig, clipped_start, clipped_end)
            codes[clipped_start - start : clipped_end - start] = bases
        return codes

    def get_contig_lengths(self, intervals: Intervals) -> IntArray:
        """Return the length of each interval's contig, and reject intervals that exceed it."""
        length_by_name = {
            name: self.lengths[self.resolve_contig(name)] for name in intervals.get_used_contigs()
        }
        contig_lengths = [length_by_name.get(name, 0) for name in intervals.contigs]
        lengths = np.array(contig_lengths, np.int64)[intervals.contig]
        validate_interval_ends(intervals, lengths, self.name)
        return lengths

    def extract_windows(self, windows: Intervals, length: int) -> DnaArray:
        """Read intervals of equal length into an (n, length) array."""
        require(
            len(windows) * length <= MAX_SEQUENCE_BYTES,
            f"{len(windows):,} windows of {length:,} bases exceed the limit of "
            f"{MAX_SEQUENCE_BYTES:,} bases. Use shorter windows or fewer chromosomes.",
            code="sequence_too_large",
        )
        codes = np.empty((len(windows), length), np.uint8)
        for row, (contig, start) in enumerate(zip(windows.chrom, windows.start.tolist())):
            codes[row] = self.fetch_range(contig, start, start + length)
        return codes

    def attach_sequences(self, pairs: Pairs) -> Pairs:
        """Add each element's sequence window and its flanks."""
        enhancer, promoter = map(self._attach_anchor_sequences, pairs.anchors, ANCHOR_NAMES)
        return replace(pairs, enhancer=enhancer, promoter=promoter)

    def _attach_anchor_sequences(self, elements: Elements, anchor_name: str) -> Elements:
        lengths = self.get_contig_lengths(elements.required_intervals)
        windows = elements.required_intervals.to_windows(elements.length)
        if padded_count := np.count_nonzero((windows.start < 0) | (windows.end > lengths)):
            log_info(
                f"{padded_count:,} {anchor_name} windows cross a contig's end and were padded "
                "with N.",
                code="windows_padded",
            )
        codes = self.extract_windows(
            windows.widen(FLANK_LENGTH), elements.length + 2 * FLANK_LENGTH
        )
        require(
            codes.any(),
            f"{self.name} has only N at every {anchor_name}. Use an unmasked genome.",
            code="masked_genome",
        )
        flank = np.hstack([codes[:, :FLANK_LENGTH], codes[:, -FLANK_LENGTH:]])
        return replace(elements, sequence=codes[:, FLANK_LENGTH:-FLANK_LENGTH], flank=flank)


def validate_interval_ends(intervals: Intervals, lengths: IntArray, source: str) -> None:
    """Reject intervals that end past `lengths`, which has each interval's contig length."""
    invalid_rows = np.flatnonzero(intervals.end > lengths)
    if len(invalid_rows):
        row = invalid_rows[0]
        contig = intervals.contigs[intervals.contig[row]]
        raise UserError(
            f"{len(invalid_rows):,} elements end past their contig in {source}, such as "
            f"{contig}:{intervals.start[row]}-{intervals.end[row]} (length {lengths[row]:,}). "
            "They are probably from another assembly: use the matching one.",
            code="contig_bounds_exceeded",
        )


class NullGenome(Genome):
    """Random DNA that depends only on the seed, the chromosome and the position."""

    def __init__(self, seed: int) -> None:
        super().__init__("the null genome", {})
        self.seed = seed

    def resolve_contig(self, contig: str) -> str:
        self.lengths.setdefault(contig, MAX_COORDINATE)
        return contig

    def read_range(self, contig: str, start: int, end: int) -> DnaArray:
        contig_hash = xxhash.xxh3_64_intdigest(normalize_contig_name(contig).encode(), self.seed)
        # Each 64-bit hash gives eight bases.
        counters = np.arange(start // 8, (end + 7) // 8, dtype=np.uint64) + np.uint64(contig_hash)
        random_bytes = hash_integers(counters).astype("<u8").view(np.uint8)
        return np.left_shift(1, random_bytes[start % 8 :][: end - start] & 3, dtype=np.uint8)
