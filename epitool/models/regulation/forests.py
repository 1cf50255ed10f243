"""Inference for the regulation model, without LightGBM: forest selection and calibration.

A track mask is an integer with one bit per optional track.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from epitool.errors import UserError, require
from epitool.features.base import FeatureColumn, Features, list_sources, match_columns
from epitool.features.forest import Forest
from epitool.features.regulation import (
    EXPRESSION_CALL,
    EXPRESSION_PROBABILITY,
    GENE_SOURCE,
    HAS_SIGNAL,
    RULE_MEASURES,
    SELF_PROMOTER,
)
from epitool.genome import BoolArray, FloatArray, IndexArray, IntArray
from epitool.models.regulation.rules import ScoreRules
from epitool.sample.sample import ACCESSIBILITY, H3K27AC, get_track_role

MIXED_FOREST = "mixed"  # used for every track mask without a dedicated forest
ACCESSIBILITY_FOREST = "accessibility"
_MAX_LOG_ODDS = 30.0


class RuleColumns[T](NamedTuple):
    """One item per input of the fixed rules."""

    expression_probability: T
    expression_call: T
    activity: T
    share: T
    self_promoter: T
    has_signal: T


_RULE_KEYS = RuleColumns(
    (GENE_SOURCE, "promoter", EXPRESSION_PROBABILITY),
    (GENE_SOURCE, "promoter", EXPRESSION_CALL),
    (ACCESSIBILITY, "enhancer", "activity"),
    (ACCESSIBILITY, "pair", "share"),
    (GENE_SOURCE, "pair", SELF_PROMOTER),
    (ACCESSIBILITY, "enhancer", HAS_SIGNAL),
)


def build_rules(values: FloatArray, threshold: float) -> ScoreRules:
    """Build the rules from the (pairs, columns) result of `TrackLayout.get_rule_values`."""
    inputs = RuleColumns(*values.T)
    return ScoreRules(
        inputs.expression_probability,
        inputs.expression_call,
        inputs.activity,
        inputs.share,
        inputs.self_promoter == 1,
        threshold,
    )


class TrackLayout:
    """The mapping between feature columns, optional tracks and forests."""

    def __init__(self, columns: Sequence[FeatureColumn]) -> None:
        self.columns = tuple(columns)
        tracks = [name for name in list_sources(columns) if name != GENE_SOURCE]
        self.optional_tracks = [name for name in tracks if get_track_role(name) != ACCESSIBILITY]
        self.full_mask = 2 ** len(self.optional_tracks) - 1
        track_bits = {name: 1 << index for index, name in enumerate(self.optional_tracks)}
        self._column_bits = np.array([track_bits.get(column.source, 0) for column in columns])
        keys = [(get_track_role(source), region, measure) for source, region, measure, _ in columns]
        require(
            set(_RULE_KEYS) <= set(keys),
            "The regulation features are from an earlier release, which defined activity "
            "differently. Run `compute_features()` and `train()` again.",
            code="outdated_model",
        )
        self.rule_indices = RuleColumns(*map(keys.index, _RULE_KEYS))

        # Each of the most common track subsets gets a forest trained on that subset only.
        self.dedicated_forests = {self.full_mask: "all"}
        for name, bit in track_bits.items():
            if get_track_role(name) == H3K27AC:
                self.dedicated_forests[bit] = "h3k27ac"
        self.dedicated_forests[0] = ACCESSIBILITY_FOREST

    def get_forest_name(self, track_mask: int) -> str:
        return self.dedicated_forests.get(track_mask, MIXED_FOREST)

    def get_forest_masks(self) -> dict[str, int]:
        """Map each forest's name to the mask of the tracks that it may read."""
        masks = {name: track_mask for track_mask, name in self.dedicated_forests.items()}
        if len(masks) <= self.full_mask:
            masks[MIXED_FOREST] = self.full_mask
        return masks

    def get_column_indices(self, forest_name: str) -> IndexArray:
        """Return the indices of the columns that a forest reads."""
        track_mask = self.get_forest_masks()[forest_name]
        is_available = (self._column_bits & ~track_mask) == 0
        return np.flatnonzero(is_available & ~self.has_measure(RULE_MEASURES))

    def has_measure(self, measures: Collection[str]) -> BoolArray:
        return np.array([column.measure in measures for column in self.columns])

    def get_track_masks(self, features: Features) -> IntArray:
        """Return each row's track mask. One column suffices: a track has all columns or none."""
        first_columns = {column.source: column for column in reversed(self.columns)}
        columns = [first_columns[name] for name in self.optional_tracks]
        masks = np.zeros(len(features.values), np.int64)
        for bit_index, column_index in enumerate(match_columns(columns, features.columns)):
            if column_index >= 0:
                masks |= ~np.isnan(features.values[:, column_index]) * (1 << bit_index)
        return masks

    def mask_tracks(self, values: FloatArray, track_mask: IntArray | int) -> FloatArray:
        """Set the columns of tracks outside `track_mask` (scalar or per row) to NaN."""
        is_masked = self._column_bits & ~np.reshape(track_mask, (-1, 1))
        return np.where(is_masked, np.float32("nan"), values)

    def get_rule_values(self, features: Features) -> FloatArray:
        """Return the values of RuleColumns, which are all that `features` must contain."""
        return features.align_values([self.columns[index] for index in self.rule_indices])


@dataclass(frozen=True)
class TrackSetCalibration:
    """Platt scaling for one track mask: a pair's log-odds are slope * margin + intercept."""

    slope: float
    intercept: float
    threshold: float

    def compute_log_odds(self, margins: FloatArray) -> FloatArray:
        return self.slope * margins + self.intercept

    def compute_probabilities(self, margins: FloatArray) -> FloatArray:
        log_odds = np.clip(self.compute_log_odds(margins), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        return 1 / (1 + np.exp(-log_odds))


class ForestCache:
    """Forests parsed on first use, since a sample rarely needs more than one."""

    def __init__(self, layout: TrackLayout, forest_texts: Mapping[str, str]) -> None:
        self._layout = layout
        self._forest_texts = forest_texts
        self._forests: dict[str, Forest] = {}

    def get_forest(self, track_mask: int) -> Forest:
        """Return the forest for `track_mask`. Its input rows have all the model's columns."""
        name = self._layout.get_forest_name(track_mask)
        if name not in self._forests:
            column_indices = self._layout.get_column_indices(name)
            try:
                forest = Forest.from_text(self._forest_texts[name], len(column_indices))
                self._forests[name] = forest.remap_columns(column_indices)
            except (ValueError, KeyError, IndexError) as error:
                raise UserError(
                    f"The model's forest {name!r} is corrupt ({error}). Copy the model again.",
                    code="corrupt_model",
                ) from None
        return self._forests[name]

    def compute_margins(self, values: FloatArray, track_mask: int) -> FloatArray:
        return self.get_forest(track_mask).predict_margins(values)
