"""The ABC model. It has no parameters: the score is the feature, with published thresholds."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from epitool.genome import FloatArray
from epitool.models.base import Examples, FitContext, Model
from epitool.registry import ModelConfig
from epitool.sample.sample import H3K27AC, get_track_role

# ABC's reference/abc_thresholds.tsv: without and with H3K27ac, by assay and presence of a map.
_THRESHOLDS = {
    ("ATAC", False): (0.013, 0.016),
    ("DNase", False): (0.016, 0.017),
    ("ATAC", True): (0.021, 0.025),
    ("DNase", True): (0.024, 0.027),
}
DEFAULT_ASSAY = "ATAC"
_THRESHOLD, _THRESHOLD_WITH_H3K27AC = _THRESHOLDS[DEFAULT_ASSAY, False]


def get_abc_threshold(assay: str, has_h3k27ac: bool, has_contact_map: bool) -> float:
    return _THRESHOLDS[assay, has_contact_map][has_h3k27ac]


def _extract_scores(examples: Examples) -> tuple[FloatArray, FloatArray]:
    """Return the scores without and with H3K27ac. The latter are NaN where it is unmeasured."""
    features = examples.pair_features
    without_h3k27ac = with_h3k27ac = np.full(len(examples), np.nan)
    for column, values in zip(features.columns, features.values.T):
        if get_track_role(column.source) == H3K27AC:
            with_h3k27ac = values.astype(float)
        else:
            without_h3k27ac = values.astype(float)
    return without_h3k27ac, with_h3k27ac


class AbcModel(Model):
    threshold = _THRESHOLD

    @classmethod
    def fit(cls, config: ModelConfig, examples: Examples, context: FitContext) -> Self:
        return cls()

    @classmethod
    def load(cls, config: ModelConfig, directory: Path, state: Any, device: str) -> Self:
        return cls()

    def save(self, directory: Path) -> None:
        """Write nothing, since the model has no parameters."""

    def score(self, examples: Examples) -> FloatArray:
        without_h3k27ac, with_h3k27ac = _extract_scores(examples)
        return np.where(np.isnan(with_h3k27ac), without_h3k27ac, with_h3k27ac)

    def get_thresholds(self, examples: Examples) -> FloatArray:
        _, with_h3k27ac = _extract_scores(examples)
        return np.where(np.isnan(with_h3k27ac), _THRESHOLD, _THRESHOLD_WITH_H3K27AC)
