"""TargetFinder's features: each track's signal in the two elements and the window between them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epitool import registry
from epitool.features.base import FeatureColumn, Features
from epitool.genome import FloatArray, IndexArray
from epitool.genome.intervals import GlobalCoordinates, Intervals
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.runtime import parallel
from epitool.sample.sample import Sample
from epitool.sample.tracks import Track

_CACHE_BLOCK_ROWS = 2000


def _get_windows(pairs: Pairs) -> Intervals:
    """Return the interval from the smaller end + 1 to the larger start - 1 of each pair.

    It is empty if that length is negative, and for interchromosomal pairs.
    """
    enhancers = pairs.enhancer.pair_intervals
    promoters = pairs.promoter.pair_intervals
    start = np.minimum(enhancers.end, promoters.end) + 1
    end = np.maximum(enhancers.start, promoters.start) - 1
    end = np.where(pairs.is_intrachromosomal(), np.maximum(end, start), start)
    return replace(enhancers, start=start, end=end)


def _stack_columns(columns: Sequence[FloatArray]) -> FloatArray:
    """Compute `np.column_stack` in parallel, in blocks that fit the CPU cache."""
    matrix = np.empty((len(columns[0]), len(columns)), columns[0].dtype)

    def fill_rows(rows: slice) -> None:
        matrix[rows] = np.array([column[rows] for column in columns]).T

    parallel.map_parallel(fill_rows, parallel.split_range(len(matrix), _CACHE_BLOCK_ROWS))
    return matrix


class ElementSignal:
    """The set "ep": each track's total signal in each element, divided by the element's length.

    A value is NaN on a chromosome that the track does not cover.
    """

    enhancer_margin = 0
    regions: tuple[str, ...] = ANCHOR_NAMES

    def __init__(self, sample: Sample) -> None:
        self._tracks = sample.tracks
        self.columns = tuple(
            FeatureColumn(track, region) for region in self.regions for track in self._tracks
        )

    def _get_region_intervals(self, pairs: Pairs) -> list[tuple[Intervals, IndexArray]]:
        """Return, for each of `regions`, the distinct intervals and each pair's index into them."""
        enhancers = pairs.enhancer.required_intervals.widen(self.enhancer_margin)
        enhancers = replace(enhancers, start=np.maximum(enhancers.start, 0))
        promoters = pairs.promoter.required_intervals
        return [(enhancers, pairs.enhancer.index), (promoters, pairs.promoter.index)]

    def __call__(self, pairs: Pairs) -> Features:
        regions = self._get_region_intervals(pairs)
        queries = Intervals.concatenate([intervals for intervals, _ in regions])
        offsets = np.cumsum([0] + [len(intervals) for intervals, _ in regions])
        # Binary search is several times faster on sorted queries.
        order = np.argsort(GlobalCoordinates().get_spans(queries)[0])
        queries = queries[order]
        ranks = np.argsort(order)
        rows = np.array([ranks[index + offset] for (_, index), offset in zip(regions, offsets)])
        lengths = queries.end - queries.start

        def compute_density(track: Track) -> FloatArray:
            density = np.where(lengths > 0, track.sum_signal(queries) / np.maximum(lengths, 1), 0)
            return np.where(track.is_measured(queries), density, np.nan).astype(np.float32)

        densities = _stack_columns(parallel.map_parallel(compute_density, self._tracks.values()))
        return Features(self.columns, densities.take(rows.T, axis=0).reshape(len(pairs), -1))


class ExtendedSignal(ElementSignal):
    """The set "eep": "ep" with extended enhancers."""

    enhancer_margin = registry.FEATURE_SETS["eep"].receptive_field.enhancer_margin


class WindowSignal(ElementSignal):
    """The set "epw": "ep" and the window between the elements."""

    regions = (*ANCHOR_NAMES, "window")

    def _get_region_intervals(self, pairs: Pairs) -> list[tuple[Intervals, IndexArray]]:
        return [*super()._get_region_intervals(pairs), (_get_windows(pairs), np.arange(len(pairs)))]
