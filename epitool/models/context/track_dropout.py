"""Track dropout, which trains a pooled model to score samples that lack some inputs.

A sample type is the combination of inputs that a sample has. Probabilities depend on it, so each
type has a separate calibration.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from epitool.features.base import FeatureColumn
from epitool.features.context import BARRIERS, BUILTIN_SOURCES, BarrierFeatures
from epitool.features.context.barriers import EVIDENCE_MEASURE_TEMPLATE, EVIDENCE_TYPES, TRACK_ROLES
from epitool.genome import FloatArray, IndexArray, IntArray
from epitool.models.base import Examples
from epitool.sample.sample import ACCESSIBILITY, COHESIN, CTCF, Sample, get_track_role

_OTHER_TRACKS_BIT = 2 ** len(EVIDENCE_TYPES)
SAMPLE_TYPE_COUNT = 2 * _OTHER_TRACKS_BIT


@dataclass(frozen=True)
class TrackDropoutPattern:
    """The inputs to remove from a training row. "Other" tracks are those not in TRACK_ROLES."""

    probability: float  # that a row gets this pattern
    dropped_roles: tuple[str, ...] = ()  # among TRACK_ROLES, from which barriers are computed
    drops_sites: bool = False
    other_track_probability: float = 0.25  # that each other track is dropped
    all_other_tracks_probability: float = 0.15  # that all other tracks are dropped together

    def apply(self, sample: Sample) -> Sample:
        """Return `sample` without `dropped_roles` and, if `drops_sites`, its CTCF sites."""
        tracks = {
            name: track
            for name, track in sample.tracks.items()
            if get_track_role(name) not in self.dropped_roles
        }
        sites = None if self.drops_sites else sample.reference.ctcf_sites
        return replace(sample, tracks=tracks).replace_reference(ctcf_sites=sites)


DROPOUT_PATTERNS = (
    TrackDropoutPattern(0.33, other_track_probability=0, all_other_tracks_probability=0),
    TrackDropoutPattern(0.06),
    TrackDropoutPattern(0.05, (ACCESSIBILITY,)),
    TrackDropoutPattern(0.07, (COHESIN,)),
    TrackDropoutPattern(0.04, (COHESIN, ACCESSIBILITY)),
    TrackDropoutPattern(0.03, (CTCF,)),
    TrackDropoutPattern(0.18, (CTCF, COHESIN), all_other_tracks_probability=0.6),
    TrackDropoutPattern(0.13, TRACK_ROLES, all_other_tracks_probability=0.75),
    TrackDropoutPattern(0.03, drops_sites=True),
    TrackDropoutPattern(0.02, (COHESIN,), drops_sites=True),
    TrackDropoutPattern(0.01, (CTCF,), drops_sites=True),
    TrackDropoutPattern(0.05, (CTCF, COHESIN), drops_sites=True, all_other_tracks_probability=0.5),
)


def _group_columns_by_role(columns: Sequence[FeatureColumn]) -> dict[str, list[int]]:
    indices_by_role: dict[str, list[int]] = {}
    for index, column in enumerate(columns):
        if column.source not in BUILTIN_SOURCES:
            indices_by_role.setdefault(get_track_role(column.source), []).append(index)
    return indices_by_role


def apply_track_dropout(
    values: FloatArray,
    rows: IndexArray,
    examples: Examples,
    pair_indices: IndexArray,
    pattern: TrackDropoutPattern,
    rng: np.random.Generator,
) -> None:
    """Set the dropped tracks of values[rows] to NaN, and recompute their barrier features.

    `pair_indices` has the index in `examples` of each of `rows`.
    """
    columns = examples.shared_features.columns
    drops_all_others = rng.random(len(rows)) < pattern.all_other_tracks_probability
    for role, column_indices in _group_columns_by_role(columns).items():
        if role in TRACK_ROLES:
            is_dropped = np.full(len(rows), role in pattern.dropped_roles)
        else:
            is_dropped = drops_all_others | (
                rng.random(len(rows)) < pattern.other_track_probability
            )
        values[rows[is_dropped, None], column_indices] = np.nan
    if not pattern.dropped_roles and not pattern.drops_sites:
        return
    assert examples.cell_index is not None
    barrier_indices = [index for index, column in enumerate(columns) if column.source == BARRIERS]
    barrier_columns = [columns[index] for index in barrier_indices]
    for cell_index, sample in enumerate(examples.samples):
        is_in_cell = examples.cell_index[pair_indices] == cell_index
        barriers = BarrierFeatures(pattern.apply(sample))(examples.pairs[pair_indices[is_in_cell]])
        values[rows[is_in_cell, None], barrier_indices] = barriers.align_values(barrier_columns)


def apply_random_track_dropout(
    values: FloatArray, examples: Examples, pair_indices: IndexArray, rng: np.random.Generator
) -> None:
    """Apply a random one of DROPOUT_PATTERNS to each row of `values`, in place."""
    probabilities = [pattern.probability for pattern in DROPOUT_PATTERNS]
    pattern_indices = rng.choice(len(DROPOUT_PATTERNS), len(pair_indices), p=probabilities)
    for index, pattern in enumerate(DROPOUT_PATTERNS):
        rows = np.flatnonzero(pattern_indices == index)
        apply_track_dropout(values, rows, examples, pair_indices[rows], pattern, rng)


@dataclass(frozen=True)
class ContextCalibration:
    """The probability is expit(slope * margin + intercept)."""

    slope: float
    intercept: float
    threshold: float  # the probability threshold that maximizes F1


def compute_sample_types(values: FloatArray, columns: Sequence[FeatureColumn]) -> IntArray:
    """Return a bit mask per row: one bit for each of EVIDENCE_TYPES, and one for other tracks."""
    evidence_bits = {
        FeatureColumn(BARRIERS, "pair", EVIDENCE_MEASURE_TEMPLATE.format(evidence)): 2**index
        for index, evidence in enumerate(EVIDENCE_TYPES)
    }
    sample_types = np.zeros(len(values), np.intp)
    seen_sources = set(BUILTIN_SOURCES)
    for index, column in enumerate(columns):
        if column in evidence_bits:
            sample_types[values[:, index] == 1] |= evidence_bits[column]
        elif column.source not in seen_sources:
            seen_sources.add(column.source)
            if get_track_role(column.source) not in TRACK_ROLES:
                sample_types[~np.isnan(values[:, index])] |= _OTHER_TRACKS_BIT
    return sample_types
