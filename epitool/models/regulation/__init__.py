"""The regulation model: small monotone trees, calibrated for each subset of optional tracks.

Peaks without signal have trees and calibrations of their own, if the training data include such a
sample. Otherwise all samples share one set.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from epitool.errors import require
from epitool.features.base import FeatureColumn
from epitool.features.forest import Forest
from epitool.genome import BoolArray, FloatArray
from epitool.models.base import Examples, FitContext, Model
from epitool.models.regulation.forests import (
    ForestCache,
    RuleColumns,
    TrackLayout,
    TrackSetCalibration,
    build_rules,
)
from epitool.models.regulation.rules import ScoreRules
from epitool.registry import ModelConfig

# The prefixes of the forests' names, for peaks with and without signal.
_FOREST_PREFIXES = ("", "no-signal-")


@dataclass(frozen=True)
class RegulationState:
    columns: tuple[FeatureColumn, ...]
    calibrations: tuple[TrackSetCalibration, ...]  # indexed by track mask
    no_signal_calibrations: tuple[TrackSetCalibration, ...] = ()

    def get_calibrations_by_prefix(self) -> dict[str, tuple[TrackSetCalibration, ...]]:
        calibrations = zip(_FOREST_PREFIXES, (self.calibrations, self.no_signal_calibrations))
        return {prefix: by_mask for prefix, by_mask in calibrations if by_mask}


class _RowGroup(NamedTuple):
    """The rows that have the same tracks and the same kind of peaks."""

    rows: BoolArray | slice
    prefix: str
    track_mask: int
    calibration: TrackSetCalibration
    rules: ScoreRules


def _compute_log_odds(probability: FloatArray) -> FloatArray:
    return np.log(probability / (1 - probability))


class RegulationModel(Model):
    State = RegulationState

    def __init__(
        self, state: RegulationState, forest_texts: Mapping[str, Mapping[str, str]]
    ) -> None:
        """`forest_texts` is keyed by prefix, and then by the forest's name."""
        self.state = state
        self.columns = state.columns
        self._forest_texts = forest_texts
        self._layout = TrackLayout(state.columns)
        self._calibrations = state.get_calibrations_by_prefix()
        self._forests = {
            prefix: ForestCache(self._layout, texts) for prefix, texts in forest_texts.items()
        }
        self.threshold = state.calibrations[self._layout.full_mask].threshold

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        from epitool.models.regulation.training import fit_calibrations, train_forests

        layout = TrackLayout(examples.pair_features.columns)
        has_signal = examples.pair_features.values[:, layout.rule_indices.has_signal]
        # The column is NaN on chromosomes without peaks.
        masks = [mask for mask in (has_signal == 1, has_signal == 0) if mask.any()]
        forest_texts = {}
        calibrations = []
        for prefix, mask in zip(_FOREST_PREFIXES, masks or [has_signal == 1]):
            subset = examples[mask]
            labels = subset.pairs.labels
            require(
                len(np.unique(labels)) == 2,
                f"{context.description}: the {len(labels):,} training pairs on chromosomes with "
                "accessibility peaks do not include both classes. Provide genome-wide peaks.",
                code="single_class",
            )
            texts = train_forests(config, layout, subset.pair_features.values, labels)
            forest_texts[prefix] = texts
            calibrations.append(
                fit_calibrations(config, layout, subset, texts, context.description)
            )
        return cls(RegulationState(layout.columns, *calibrations), forest_texts)

    @classmethod
    def load(
        cls, config: ModelConfig, directory: Path, state: RegulationState, device: str
    ) -> Self:
        names = TrackLayout(state.columns).get_forest_masks()
        forest_texts = {
            prefix: {name: (directory / f"{prefix}{name}.txt").read_text() for name in names}
            for prefix in state.get_calibrations_by_prefix()
        }
        return cls(state, forest_texts)

    def save(self, directory: Path) -> None:
        for prefix, texts in self._forest_texts.items():
            for name, text in texts.items():
                (directory / f"{prefix}{name}.txt").write_text(text)

    def _iter_row_groups(self, examples: Examples) -> Iterator[_RowGroup]:
        """Group the rows, reading only the columns of `compute_bound_features`."""
        rule_values = self._layout.get_rule_values(examples.pair_features)
        lacks_signal = RuleColumns(*rule_values.T).has_signal == 0
        row_keys = 2 * self._layout.get_track_masks(examples.pair_features)
        row_keys += lacks_signal & bool(self.state.no_signal_calibrations)
        keys = np.flatnonzero(np.bincount(row_keys)).tolist()
        for key in keys:
            rows = slice(None) if len(keys) == 1 else row_keys == key
            track_mask, prefix_index = divmod(key, 2)
            prefix = _FOREST_PREFIXES[prefix_index]
            calibration = self._calibrations[prefix][track_mask]
            rules = build_rules(rule_values[rows], calibration.threshold)
            yield _RowGroup(rows, prefix, track_mask, calibration, rules)

    def _get_forest(self, group: _RowGroup) -> Forest:
        return self._forests[group.prefix].get_forest(group.track_mask)

    def score(self, examples: Examples) -> FloatArray:
        values = examples.pair_features.align_values(self.columns)
        scores = np.empty(len(examples))
        for group in self._iter_row_groups(examples):
            margins = self._get_forest(group).predict_margins(values[group.rows])
            probability = group.calibration.compute_probabilities(margins)
            scores[group.rows] = group.rules.compute_scores(probability)
        return scores

    def compute_upper_bounds(self, examples: Examples) -> FloatArray:
        bounds = np.empty(len(examples))
        for group in self._iter_row_groups(examples):
            bounds[group.rows] = group.rules.compute_upper_bounds()
        return bounds

    def get_thresholds(self, examples: Examples) -> FloatArray:
        thresholds = np.empty(len(examples))
        for group in self._iter_row_groups(examples):
            thresholds[group.rows] = group.calibration.threshold
        return thresholds

    def compute_contributions(self, examples: Examples) -> FloatArray:
        values = examples.pair_features.align_values(self.columns)
        contributions = np.empty((len(examples), len(self.columns) + 1))
        for group in self._iter_row_groups(examples):
            contributions[group.rows] = self._decompose_log_odds(values[group.rows], group)
        return contributions

    def _decompose_log_odds(self, values: FloatArray, group: _RowGroup) -> FloatArray:
        """Return (pairs, columns + 1) log-odds. A rule's effect is attributed to its column."""
        forest = self._get_forest(group)
        calibration = group.calibration
        rules = group.rules
        contributions = calibration.slope * forest.compute_contributions(values)

        margins = forest.predict_margins(values)
        probability = calibration.compute_probabilities(margins)
        raised = rules.raise_self_promoters(probability)
        columns = self._layout.rule_indices
        scores_by_rule = {
            columns.self_promoter: raised,
            columns.activity: raised * rules.compute_activity_factor(),
            columns.share: raised * rules.compute_element_factor(),
            columns.expression_probability: rules.compute_scores(probability),
        }
        log_odds = calibration.compute_log_odds(margins)
        for column, scores in scores_by_rule.items():
            contributions[:, column] += _compute_log_odds(scores) - log_odds
            log_odds = _compute_log_odds(scores)

        base_values = calibration.compute_log_odds(np.full(len(values), forest.base_margin))
        return np.column_stack([contributions, base_values])
