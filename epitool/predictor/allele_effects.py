"""Scores of pairs whose sequence windows carry an alternative allele."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from epitool.errors import UserError
from epitool.formats.alleles import Alleles
from epitool.genome import DnaArray, FloatArray, IndexArray, dna
from epitool.genome.intervals import GlobalCoordinates, iter_overlaps
from epitool.genome.pairs import Elements, Pairs
from epitool.genome.sequence import Genome
from epitool.models.base import Examples
from epitool.predictor.predictor import PairScores, Predictor
from epitool.runtime import parallel
from epitool.runtime.progress import log_info, log_warning

_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class AlleleScores:
    """A row per pair and allele in either of its windows, by pair and then in the file's order."""

    pair_rows: IndexArray
    allele_rows: IndexArray
    reference: PairScores
    alt_score: FloatArray


def apply_allele(
    genome: Genome, contig: str, window: range, position: int, ref: str, alt: str
) -> DnaArray:
    """Read `window` with `ref`, at the 0-based `position`, replaced by `alt`.

    An indel keeps the window's centre in place, and moves only the bases beyond itself.
    """
    margin = len(ref)
    codes = genome.fetch_range(contig, window.start - margin, window.stop + margin)
    offset = position - window.start + margin
    codes = np.concatenate([codes[:offset], dna.encode(alt.encode()), codes[offset + len(ref) :]])
    is_right_of_centre = position >= window.start + len(window) // 2
    start = margin if is_right_of_centre else len(codes) - margin - len(window)
    return codes[start : start + len(window)]


class AlleleScorer:
    """Scores the alleles in successive batches of pairs, and counts what has no match."""

    def __init__(self, predictor: Predictor, genome: Genome, alleles: Alleles) -> None:
        self.alleles = alleles
        self._predictor = predictor
        self._genome = genome
        self._coordinates = GlobalCoordinates()
        self._spans = self._coordinates.get_spans(alleles.intervals)
        self._is_matched = np.zeros(len(alleles), bool)
        self._unmatched_pair_count = 0

    def _find_overlaps(self, pairs: Pairs) -> tuple[IndexArray, IndexArray]:
        keys = [np.empty(0, np.int64)]
        for anchor in pairs.anchors:
            windows = self._coordinates.get_spans(anchor.pair_intervals.to_windows(anchor.length))
            keys += [i * len(self.alleles) + j for i, j in iter_overlaps(windows, self._spans)]
        return np.divmod(np.unique(np.concatenate(keys)), len(self.alleles))

    def _check_reference(self, rows: IndexArray) -> None:
        alleles = self.alleles
        intervals = alleles.intervals[rows]
        ranges = zip(intervals.chrom, intervals.start.tolist(), intervals.end.tolist())
        actual = np.array([dna.decode(self._genome.fetch_range(*r)) for r in ranges], object)
        mismatches = np.flatnonzero(actual != alleles.ref[rows])
        if len(mismatches):
            index = mismatches[0]
            raise UserError(
                f"{alleles.source}: {len(mismatches):,} of {len(rows):,} reference alleles in the "
                f"pairs' windows differ from {self._genome.name}. Variant "
                f"{alleles.name[rows[index]]!r} has {alleles.ref[rows[index]][:30]} at "
                f"{intervals.chrom[index]}:{intervals.start[index] + 1}, where the genome has "
                f"{actual[index][:30]}. Check the assembly, that positions are 1-based, and "
                "that ref is the plus strand's reference allele.",
                code="reference_mismatch",
            )

    def _mutate_elements(self, elements: Elements, allele_rows: IndexArray) -> Elements:
        """Apply each pair's allele to its window, if it is in that window."""
        alleles = self.alleles
        windows = elements.pair_intervals.to_windows(elements.length)
        window_start, window_end = self._coordinates.get_spans(windows)
        allele_start, allele_end = (bounds[allele_rows] for bounds in self._spans)
        is_inside = (allele_start < window_end) & (allele_end > window_start)
        keys = np.column_stack([elements.index, np.where(is_inside, allele_rows, -1)])
        keys, rows, index = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        sequence = elements.required_sequence[keys[:, 0]]
        for codes, row, allele in zip(sequence, rows, keys[:, 1]):
            if allele >= 0:
                codes[:] = apply_allele(
                    self._genome,
                    windows.contigs[windows.contig[row]],
                    range(windows.start[row], windows.end[row]),
                    int(alleles.intervals.start[allele]),
                    alleles.ref[allele],
                    alleles.alt[allele],
                )
        intervals = elements.required_intervals[keys[:, 0]]
        return Elements(index, elements.identity[keys[:, 0]], elements.length, intervals, sequence)

    def iter_scores(self, pairs: Pairs) -> Iterator[AlleleScores]:
        """Yield at least one batch of scores. `pairs` need coordinates, but no sequence."""
        pair_rows, allele_rows = self._find_overlaps(pairs)
        self._check_reference(np.unique(allele_rows))
        self._is_matched[allele_rows] = True
        self._unmatched_pair_count += len(pairs) - len(np.unique(pair_rows))
        if not len(pair_rows):
            empty = np.empty(0)
            yield AlleleScores(pair_rows, allele_rows, PairScores(empty, empty, empty > 0), empty)
        for batch in parallel.split_range(len(pair_rows), _BATCH_ROWS):
            enhancers, promoters = (
                anchor.pair_intervals for anchor in pairs[pair_rows[batch]].anchors
            )
            selected = Pairs.from_intervals(
                enhancers, promoters, None, self._predictor.card.lengths
            )
            reference = self._genome.attach_sequences(selected)
            alternative = replace(
                reference,
                enhancer=self._mutate_elements(reference.enhancer, allele_rows[batch]),
                promoter=self._mutate_elements(reference.promoter, allele_rows[batch]),
            )
            yield AlleleScores(
                pair_rows[batch],
                allele_rows[batch],
                self._predictor.score(Examples(reference)),
                self._predictor.score(Examples(alternative)).score,
            )

    def log_summary(self) -> None:
        matched_count = int(self._is_matched.sum())
        log = log_info if matched_count else log_warning
        log(
            f"{matched_count:,} of {len(self.alleles):,} alleles are in a pair's sequence windows. "
            f"Left out {self._unmatched_pair_count:,} pairs without any.",
            code="allele_counts",
        )
