"""Lifting intervals to another assembly with a UCSC chain file."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from epitool.errors import require
from epitool.formats import pair_tables
from epitool.formats.files import TextFile, build_corruption_error, get_display_name
from epitool.formats.tables.known_schemas import CRISPR
from epitool.formats.tables.table import TextTable, format_count
from epitool.genome import BoolArray
from epitool.genome.assemblies import infer_assembly_from_lengths, normalize_contig_name
from epitool.genome.intervals import GlobalCoordinates, Intervals, factorize_keys
from epitool.runtime.progress import log_info
from epitool.settings import MAX_LINE_LENGTH

# A chain's header: its score, then name, length, strand, start and end of source and target.
_HEADER_PATTERN = re.compile(r"(?m)^chain\s+\S+\s+(\S+)\s+(\d+)(?:\s+\S+){3}\s+(\S+)\s+(\d+)\s")
# An endpoint in an alignment gap is moved inward by these fractions of the interval's length.
# UCSC's liftOver likewise requires 95% of the bases to be aligned.
_INWARD_FRACTIONS = (0, 0.01, 0.025, 0.05)
_MAX_LENGTH_RATIO = 2  # between an interval before and after lifting


class _Endpoint(NamedTuple):
    contig: str
    position: int
    strand: str


class LiftoverChain:
    def __init__(self, path: Path) -> None:
        from liftover import ChainFile

        self.display_name = get_display_name(path)
        with TextFile(path) as file:
            headers = _HEADER_PATTERN.findall(file.read(MAX_LINE_LENGTH, MAX_LINE_LENGTH))
        require(
            headers,
            f"{self.display_name} is not a chain file: no line starts with 'chain'.",
            code="wrong_file_type",
        )
        source_lengths = {name: int(length) for name, length, _, _ in headers}
        target_lengths = {name: int(length) for _, _, name, length in headers}
        self.source_assembly = infer_assembly_from_lengths(source_lengths)
        self.target_assembly = infer_assembly_from_lengths(target_lengths)
        try:
            self._chains = ChainFile(str(path))
        except (ValueError, RuntimeError, IndexError) as error:
            raise build_corruption_error(path, error, "chain file") from None
        self._contigs = {normalize_contig_name(name): name for name in self._chains.keys()}  # noqa: SIM118

    def _lift_endpoint(self, contig: str, position: int, signed_length: int) -> _Endpoint | None:
        """Lift one endpoint. `signed_length` points toward the interval's other endpoint."""
        for fraction in _INWARD_FRACTIONS:
            shift = int(fraction * signed_length)
            if matches := self._chains[contig][position + shift]:
                if len(matches) > 1:
                    return None
                name, lifted, strand = matches[0]
                return _Endpoint(name, lifted - shift if strand == "+" else lifted + shift, strand)
        return None

    def _lift_interval(self, chrom: str, start: int, end: int) -> tuple[str, int, int] | None:
        contig = self._contigs.get(normalize_contig_name(chrom), chrom)
        first = self._lift_endpoint(contig, start, end - start)
        last = self._lift_endpoint(contig, end - 1, start - end)
        if not first or not last or (first.contig, first.strand) != (last.contig, last.strand):
            return None
        if first.strand != "+":
            first, last = last, first
        length_ratio = (last.position + 1 - first.position) / (end - start)
        if first.position < 0 or not 1 / _MAX_LENGTH_RATIO <= length_ratio <= _MAX_LENGTH_RATIO:
            return None
        return first.contig, first.position, last.position + 1

    def lift_intervals(self, intervals: Intervals) -> tuple[Intervals, BoolArray]:
        """Return the intervals in the target assembly, and the mask of those that were lifted.

        Both endpoints must map uniquely, to one contig and strand. Other intervals are unchanged.
        """
        first_rows, inverse = factorize_keys(intervals.compute_hashes())
        unique = intervals[first_rows]
        originals = list(zip(unique.chrom, unique.start.tolist(), unique.end.tolist()))
        results = [self._lift_interval(*interval) for interval in originals]
        chrom, start, end = zip(*(new or old for new, old in zip(results, originals)))
        is_lifted = np.array([result is not None for result in results])
        return Intervals.from_columns(chrom, start, end)[inverse], is_lifted[inverse]

    def lift_pairs(self, table: TextTable) -> TextTable:
        """Lift pairs. Drop those that fail, or that change between intra- and interchromosomal."""
        enhancers, promoters = pair_tables.parse_anchors(table)
        new_enhancers, has_enhancer = self.lift_intervals(enhancers)
        new_promoters, has_promoter = self.lift_intervals(promoters)
        if table.schema is CRISPR:
            # The benchmark has the start site 0 where only the gene's name is known.
            has_promoter |= promoters.start == 0
        get_offsets = GlobalCoordinates().get_offsets
        was_cis = get_offsets(enhancers) == get_offsets(promoters)
        is_cis = get_offsets(new_enhancers) == get_offsets(new_promoters)
        is_lifted = has_enhancer & has_promoter & (is_cis == was_cis)
        lifted_count = int(is_lifted.sum())
        require(
            2 * lifted_count >= len(table),
            f"{self.display_name} lifts only {lifted_count:,} of the {len(table):,} pairs of "
            f"{table.display_name}. Pass a `chain` whose source is their assembly.",
            code="liftover_failed",
        )
        losses = f"lost {len(table) - lifted_count:,}"
        if lifted_count < len(table) and pair_tables.has_labels(table):
            losses += f", of which {table.parse_labels('label')[~is_lifted].sum():,} are positive"
        log_info(
            f"{table.display_name}: lifted {format_count(lifted_count, 'pair')} with "
            f"{self.display_name}; {losses}.",
            code="pairs_lifted",
        )
        return pair_tables.replace_anchors(table, new_enhancers, new_promoters)[is_lifted]
