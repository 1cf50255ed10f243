"""The genomic regions that a model reads for each pair, and their overlap between folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epitool.evaluation.splits import locate_windows_by_coordinates, locate_windows_by_sequence
from epitool.genome import BoolArray, IntArray
from epitool.genome.intervals import CONTIG_BITS, GlobalCoordinates, Spans, has_overlap
from epitool.genome.pairs import ANCHOR_NAMES, Pairs

# "window" is an element's sequence window, "span" the interval from one element to the other, and
# "flank" the span extended on both sides.
REGION_KINDS = (*ANCHOR_NAMES, "window", "span", "flank")
_NEGLIGIBLE_PAIR_FRACTION = 0.01
_NEGLIGIBLE_POSITIVE_FRACTION = 0.02

# The held-out mask of the first cell line, and the training mask of each cell line.
type FoldMasks = tuple[BoolArray, Sequence[BoolArray]]


@dataclass(frozen=True)
class InputRegions:
    """The regions of a pair that a model reads. The widths are in bases, on each side."""

    kinds: tuple[str, ...]
    enhancer_margin: int = 0
    flank: int = 0


def is_negligible(mask: BoolArray, pairs: Pairs) -> bool:
    """Test whether the masked pairs are too few to change a metric, like those a pipeline drops."""
    return bool(
        mask.mean() <= _NEGLIGIBLE_PAIR_FRACTION
        and pairs.labels[mask].sum() <= _NEGLIGIBLE_POSITIVE_FRACTION * pairs.labels.sum()
    )


def _stack_anchors(enhancer: Spans, promoter: Spans) -> Spans:
    return np.array([enhancer[0], promoter[0]]), np.array([enhancer[1], promoter[1]])


def _compute_coordinate_footprints(
    pairs: Pairs, coordinates: GlobalCoordinates, regions: InputRegions
) -> dict[str, Spans]:
    start, end = _stack_anchors(
        coordinates.get_spans(pairs.enhancer.pair_intervals.widen(regions.enhancer_margin)),
        coordinates.get_spans(pairs.promoter.pair_intervals),
    )
    is_intrachromosomal = pairs.is_intrachromosomal()
    span_start = np.where(is_intrachromosomal, start.min(0), start)
    span_end = np.where(is_intrachromosomal, end.max(0), end)
    footprints = {"element": (start, end), "span": (span_start, span_end)}
    if regions.flank:
        footprints["flank"] = span_start - regions.flank, span_end + regions.flank
    return footprints


class Footprints:
    """The intervals of each region kind, for the pairs of several cell lines.

    A footprint is a start and an end array in global coordinates, each of shape (2, pairs). The
    held-out pairs belong to the first cell line.
    """

    def __init__(self, cells: Sequence[Pairs], regions: InputRegions) -> None:
        has_coordinates = all(cell.has_coordinates for cell in cells)
        locate = locate_windows_by_coordinates if has_coordinates else locate_windows_by_sequence
        coordinates = GlobalCoordinates()
        self._footprints: list[dict[str, Spans]] = []
        self._contigs: list[IntArray] = []
        for cell, (enhancers, promoters) in zip(cells, locate(cells)):
            start, end = _stack_anchors(
                coordinates.get_spans(enhancers[cell.enhancer.index]),
                coordinates.get_spans(promoters[cell.promoter.index]),
            )
            # Without coordinates, two elements overlap only if their windows are identical.
            footprints = {"window": (start, end), "element": (start, start + 1)}
            if has_coordinates:
                footprints |= _compute_coordinate_footprints(cell, coordinates, regions)
            self._footprints.append(footprints)
            self._contigs.append(end >> CONTIG_BITS)

    def find_overlaps(
        self, held_out: BoolArray, training: Sequence[BoolArray]
    ) -> dict[str, BoolArray]:
        """By region kind, mask the held-out pairs that overlap any cell line's training pairs."""
        # Most training pairs are on other chromosomes, and excluding them shortens the sort.
        test_contigs = np.unique(self._contigs[0][:, held_out])
        masks = [
            mask & np.isin(contigs, test_contigs).any(0)
            for mask, contigs in zip(training, self._contigs)
        ]
        overlaps: dict[str, BoolArray] = {}
        for kind, (start, end) in self._footprints[0].items():
            spans = [(*footprints[kind], mask) for footprints, mask in zip(self._footprints, masks)]
            training_spans = (
                np.concatenate([starts[:, mask].ravel() for starts, _, mask in spans]),
                np.concatenate([ends[:, mask].ravel() for _, ends, mask in spans]),
            )
            by_anchor = has_overlap((start[:, held_out], end[:, held_out]), training_spans)
            if kind == "element":
                overlaps |= dict(zip(ANCHOR_NAMES, by_anchor))
            else:
                overlaps[kind] = by_anchor[0] | by_anchor[1]
        return overlaps

    def compute_overlap_fractions(self, folds: Sequence[FoldMasks]) -> dict[str, float]:
        """By region kind, compute the fraction of all held-out pairs that overlap training."""
        overlaps = [self.find_overlaps(held_out, training) for held_out, training in folds]
        return {
            kind: float(np.concatenate([fold[kind] for fold in overlaps]).mean())
            for kind in REGION_KINDS
            if kind in overlaps[0]
        }
