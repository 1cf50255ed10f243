"""The fixed rules that turn the trees' probability into a score, and the score's upper bound.

Screens test only open elements near expressed genes, so other pairs cannot be learned. A closed
element or a negligible share scales the score down. A gene that is called silent has its scores
compressed to below the threshold, and one that is clearly silent has them scaled down as well.
Every rule preserves the order of the pairs that it applies to equally.
"""

from dataclasses import dataclass

import numpy as np

from epitool.genome import BoolArray, FloatArray

_MAX_FLOOR = 0.25  # of the factor by which a rule scales a score
_BELOW_THRESHOLD = 0.97
_LIMIT_KNEE = 0.9  # scores under this fraction of a gene's limit are not compressed
_SELF_PROMOTER_PROBABILITY = 0.95
# Each rule applies in full up to the first value, and not at all from the second.
_EXPRESSION_RAMP = (0.1, 0.3)
_SHARE_RAMP = (0.0007, 0.001)
_ACTIVITY_RAMP = (0.1, 0.4)


def _apply_ramp(values: FloatArray, ramp: tuple[float, float], floor: float) -> FloatArray:
    """Interpolate from `floor` to 1, as np.interp does, but several times faster."""
    shortfall = np.clip((ramp[1] - values) * (1 / (ramp[1] - ramp[0])), 0, 1, dtype=float)
    return 1 - (1 - floor) * shortfall


@dataclass(frozen=True)
class ScoreRules:
    """The inputs of the rules, with one row per pair. None of them requires the trees."""

    expression_probability: FloatArray
    expression_call: FloatArray  # `GeneExpression.call_weight`
    activity: FloatArray
    share: FloatArray
    is_self_promoter: BoolArray
    threshold: float  # the model's, and never the user's

    @property
    def _floor(self) -> float:
        return min(_MAX_FLOOR, _BELOW_THRESHOLD * self.threshold)

    def compute_activity_factor(self) -> FloatArray:
        return _apply_ramp(self.activity, _ACTIVITY_RAMP, self._floor)

    def compute_element_factor(self) -> FloatArray:
        by_share = _apply_ramp(self.share, _SHARE_RAMP, self._floor)
        by_activity = self.compute_activity_factor()
        return np.minimum(by_activity, np.where(self.is_self_promoter, 1, by_share))

    def _compute_factor(self) -> FloatArray:
        by_gene = _apply_ramp(self.expression_probability, _EXPRESSION_RAMP, self._floor)
        return self.compute_element_factor() * by_gene

    def _compute_limit(self) -> FloatArray:
        return _apply_ramp(self.expression_call, (0, 1), _BELOW_THRESHOLD * self.threshold)

    def compute_upper_bounds(self) -> FloatArray:
        """Return a value that each pair's score cannot exceed, whatever the trees predict."""
        return np.minimum(self._compute_factor(), self._compute_limit())

    def raise_self_promoters(self, probability: FloatArray) -> FloatArray:
        return np.maximum(probability, _SELF_PROMOTER_PROBABILITY * self.is_self_promoter)

    def compute_scores(self, probability: FloatArray) -> FloatArray:
        """Apply every rule to the trees' calibrated `probability`."""
        scores = self.raise_self_promoters(probability) * self._compute_factor()
        limit = self._compute_limit()
        knee = _LIMIT_KNEE * limit
        compressed = knee + (scores - knee) * (limit - knee) / (1 - knee)
        # The last minimum makes the upper bound exact in floating point.
        return np.minimum(np.minimum(scores, compressed), limit)
