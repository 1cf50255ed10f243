"""The context features: signal and extrusion barriers around and between the two elements.

docs/contact.md defines every column.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from epitool.features.base import FeatureColumn, Features
from epitool.features.context.anchors import AnchorPairs, Measures, MeasureSource, RankedPeaks
from epitool.features.context.barriers import (
    ROLE_MEASURE_TEMPLATES,
    BarrierEvidence,
    BarrierMeasures,
    find_barriers,
)
from epitool.features.context.track_features import (
    TrackMeasures,
    compute_distance_measures,
    compute_length_measures,
)
from epitool.genome import Array, BoolArray, FloatArray, IndexArray
from epitool.genome.intervals import GlobalCoordinates
from epitool.genome.pairs import ANCHOR_NAMES, Pairs
from epitool.runtime import parallel
from epitool.runtime.jit import kernel
from epitool.runtime.progress import log_warning
from epitool.sample.sample import Sample

DISTANCE = "distance"
LENGTH = "length"
BARRIERS = "barriers"
BUILTIN_SOURCES = (DISTANCE, LENGTH, BARRIERS)  # every other source is a track
_BATCH_SIZE = 20_000  # pairs


def _stack_measures(groups: Sequence[tuple[Mapping[str, Array], BoolArray]]) -> FloatArray:
    """Stack (measures, is_missing) groups into a float32 row per measure, NaN where missing."""
    measure_count = sum(len(measures) for measures, _ in groups)
    stack = np.empty((measure_count, len(groups[0][1])), np.float32)
    rows = iter(stack)
    for measures, is_missing in groups:
        missing_indices = np.flatnonzero(is_missing)
        for values in measures.values():
            row = next(rows)
            row[:] = values
            row[missing_indices] = np.nan
    return stack


@kernel
def _gather_rows(
    anchor_values: FloatArray, indices: IndexArray, pair_values: FloatArray, output: FloatArray
) -> None:
    """Fill each row of `output` with two rows of `anchor_values` and a column of `pair_values`."""
    width = anchor_values.shape[1]
    for pair in range(len(output)):
        for side in range(2):
            source = anchor_values[indices[side, pair]]
            target = output[pair, side * width :]
            for column in range(width):
                target[column] = source[column]
        target = output[pair, 2 * width :]
        for column in range(len(pair_values)):
            target[column] = pair_values[column, pair]


class _MeasureBuilder:
    """Arranges measures as columns: the enhancer's, the promoter's, then those of the pair."""

    def __init__(
        self, sources: Mapping[str, MeasureSource], coordinates: GlobalCoordinates
    ) -> None:
        self._sources = sources
        self._coordinates = coordinates
        empty = np.empty(0, np.int64)
        no_pairs = AnchorPairs.from_elements(empty, empty, empty.reshape(2, 0))
        source_measures = self._compute_measures(no_pairs)
        columns = []
        for anchor in ANCHOR_NAMES:
            for source, measures in source_measures.items():
                columns += [FeatureColumn(source, anchor, name) for name in measures.anchor]
        for source, measures in source_measures.items():
            columns += [FeatureColumn(source, "window", name) for name in measures.window]
            columns += [FeatureColumn(source, "pair", name) for name in measures.pair]
        self.columns = tuple(columns)

    def _compute_measures(self, pairs: AnchorPairs) -> dict[str, Measures]:
        return {name: source(pairs) for name, source in self._sources.items()}

    def _fill_values(self, values: FloatArray, pairs: AnchorPairs) -> None:
        anchor_groups = []
        pair_groups = []
        for measures in self._compute_measures(pairs).values():
            is_missing = np.zeros(len(pairs.anchors.direction), bool)
            if measures.is_covered is not None:
                is_missing = ~measures.is_covered
            is_pair_missing = is_missing[pairs.indices[0]] | is_missing[pairs.indices[1]]
            anchor_groups.append((measures.anchor, is_missing))
            pair_groups += [(measures.window, is_pair_missing), (measures.pair, is_pair_missing)]
        anchor_values = np.ascontiguousarray(_stack_measures(anchor_groups).T)
        _gather_rows(anchor_values, pairs.indices, _stack_measures(pair_groups), values)

    def __call__(self, pairs: Pairs) -> Features:
        enhancers, promoters = (
            self._coordinates.get_spans(elements.required_intervals) for elements in pairs.anchors
        )
        start, end = np.concatenate([enhancers, promoters], axis=1)
        indices = np.stack([pairs.enhancer.index, pairs.promoter.index + len(enhancers[0])])
        values = np.empty((len(pairs), len(self.columns)), np.float32)

        def fill_rows(rows: slice) -> None:
            self._fill_values(values[rows], AnchorPairs.from_elements(start, end, indices[:, rows]))

        parallel.map_parallel(fill_rows, parallel.split_range(len(pairs), _BATCH_SIZE))
        return Features(self.columns, values)


def _build_barrier_source(
    sample: Sample, coordinates: GlobalCoordinates
) -> dict[str, MeasureSource]:
    """Build the barrier source, keyed by name. The result is empty if there are no barriers."""
    evidence = BarrierEvidence.from_sample(sample, coordinates)
    barriers = find_barriers(evidence)
    return {BARRIERS: BarrierMeasures(barriers, evidence)} if len(barriers.position) else {}


class ContextFeatures(_MeasureBuilder):
    def __init__(self, sample: Sample) -> None:
        coordinates = GlobalCoordinates()
        sources: dict[str, MeasureSource] = {
            DISTANCE: compute_distance_measures,
            LENGTH: compute_length_measures,
        }
        for track in sample.tracks:
            name = f"{track} track" if track.casefold() in BUILTIN_SOURCES else track
            sources[name] = TrackMeasures(RankedPeaks.from_sample(sample, track, coordinates))
        sources |= _build_barrier_source(sample, coordinates)
        if sample.reference.ctcf_sites is None:
            effect = "barriers have no motifs" if BARRIERS in sources else "there are no barriers"
            log_warning(
                f"Without CTCF sites {effect}, and far fewer loops are detected. "
                "Provide `genome` or `ctcf_sites`.",
                code="missing_ctcf_sites",
            )
        super().__init__(sources, coordinates)


class BarrierFeatures(_MeasureBuilder):
    """The length and barrier columns. Only the barriers depend on more than one track."""

    def __init__(self, sample: Sample) -> None:
        coordinates = GlobalCoordinates()
        sources = {LENGTH: compute_length_measures} | _build_barrier_source(sample, coordinates)
        super().__init__(sources, coordinates)


def get_anchor_swap_indices(columns: Sequence[FeatureColumn]) -> IndexArray:
    """Return the permutation of `columns` that exchanges the enhancer and the promoter."""
    regions = dict(zip(ANCHOR_NAMES, ANCHOR_NAMES[::-1]))
    measures = {
        template.format(anchor): template.format(opposite)
        for template in ROLE_MEASURE_TEMPLATES
        for anchor, opposite in regions.items()
    }
    indices = {column: index for index, column in enumerate(columns)}
    swapped_columns = [
        FeatureColumn(c.source, regions.get(c.region, c.region), measures.get(c.measure, c.measure))
        for c in columns
    ]
    return np.array([indices[column] for column in swapped_columns])
