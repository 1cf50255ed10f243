"""The probability that each gene is expressed, predicted from chromatin or derived from RNA.

`tests/tools/shipped/expression.py` fits the packaged forests.
"""

import json
import lzma
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from epitool.features.forest import Forest
from epitool.features.regulation.activity import REFERENCE_GENE_COUNT
from epitool.features.regulation.gene_features import (
    MARK_COLUMNS,
    GeneColumns,
    compute_accessibility_columns,
    compute_mark_columns,
    compute_prior_columns,
)
from epitool.features.regulation.sample_index import SampleActivityIndex
from epitool.genome import BoolArray, FloatArray
from epitool.sample.expression import match_expression
from epitool.sample.optional_inputs import EXPRESSION

MODEL_PATH = Path(__file__).with_name("expression_model.json.xz")

# A gene can have links above the first probability, and its scores are unlimited from the second.
_CALL_RAMP = (0.54, 0.70)
_CALL_RAMP_WITH_MARKS = (0.66, 0.75)  # marks separate better, so fewer expressed genes are lost
_HALF_PROBABILITY_TPM = 1.8
_TPM_STEEPNESS = 3.0


@dataclass(frozen=True)
class GeneExpression:
    """One row per gene."""

    probability: FloatArray  # of at least 0.5 RPKM, with lineage genes upweighted
    uses_marks: BoolArray  # whether it was predicted with a mark

    @property
    def call_weight(self) -> FloatArray:
        """0 for a gene that is called silent, rising to 1 for one that is clearly expressed."""
        with_marks, without_marks = (
            np.interp(self.probability, ramp, (0, 1))
            for ramp in (_CALL_RAMP_WITH_MARKS, _CALL_RAMP)
        )
        return np.where(self.uses_marks, with_marks, without_marks)

    @property
    def is_active(self) -> BoolArray:
        return self.call_weight > 0


def get_forest_name(has_signal: bool, has_marks: bool, has_prior: bool) -> str:
    tokens = ["signal" if has_signal else "binary"] + ["marks"] * has_marks + ["prior"] * has_prior
    return "-".join(tokens)


def stack_columns(columns: GeneColumns, names: tuple[str, ...]) -> FloatArray:
    """Return (genes, names) float32 values. The columns of an absent mark are NaN."""
    absent = np.full(len(columns["length"]), np.nan)
    return np.array([columns.get(name, absent) for name in names], np.float32).T


@cache
def _read_forest_records(path: Path) -> dict[str, dict]:
    """Return each forest's "columns" and LightGBM's text of its "trees", by `get_forest_name`."""
    return json.loads(lzma.decompress(path.read_bytes()))


@cache
def _load_forest(path: Path, name: str) -> tuple[Forest, tuple[str, ...]]:
    record = _read_forest_records(path)[name]
    return Forest.from_text(record["trees"], len(record["columns"])), tuple(record["columns"])


def _apply_forests(
    columns: GeneColumns, has_signal: bool, has_marks: BoolArray, has_prior: bool
) -> FloatArray:
    margins = np.empty(len(has_marks))
    for with_marks in np.unique(has_marks).tolist():
        forest, names = _load_forest(MODEL_PATH, get_forest_name(has_signal, with_marks, has_prior))
        rows = has_marks == with_marks
        margins[rows] = forest.predict_margins(stack_columns(columns, names)[rows])
    return 1 / (1 + np.exp(-margins))


def predict_expression(index: SampleActivityIndex) -> GeneExpression:
    """Predict from accessibility, from the marks that the sample has, and from the gene's prior."""
    columns = compute_accessibility_columns(index) | compute_mark_columns(index)
    has_marks = ~np.isnan(stack_columns(columns, MARK_COLUMNS)).all(axis=1)
    has_signal = index.locator.candidates.elements.has_signal
    probability = _apply_forests(columns, has_signal, has_marks, has_prior=False)
    prior = index.gene_prior
    if prior.has_prior.any():
        columns |= compute_prior_columns(prior, probability, index.is_gene_covered)
        with_prior = _apply_forests(columns, has_signal, has_marks, has_prior=True)
        probability = np.where(prior.has_prior, with_prior, probability)
    return GeneExpression(probability, has_marks)


def _convert_measurements(
    index: SampleActivityIndex, values: FloatArray, predicted: FloatArray
) -> FloatArray:
    """Map expression to a probability: 0.15 at 1 per million, 0.5 at 1.8 and 0.92 at 4.

    Values are scaled to a million over the coding genes, so their unit does not matter. The total
    of the genes that are NaN in `values` is extrapolated from their `predicted` probability.
    """
    is_coding = index.locator.candidates.genes.is_coding
    is_counted = is_coding & ~np.isnan(values)
    is_covered = index.is_gene_covered
    weights = np.where(
        is_covered, predicted, predicted[is_covered].mean() if is_covered.any() else 1
    )
    measured_fraction = weights[is_counted].sum() / weights[is_coding].sum()
    expected_total = 1e6 * measured_fraction * min(is_coding.sum() / REFERENCE_GENE_COUNT, 1)
    per_million = values * expected_total / values[is_counted].sum()
    odds = (per_million / _HALF_PROBABILITY_TPM) ** _TPM_STEEPNESS
    return odds / (1 + odds)


def estimate_expression(index: SampleActivityIndex) -> GeneExpression:
    """Use the sample's measured expression, and predict that of the genes that it lacks."""
    predicted = predict_expression(index)
    table = index.sample.get_input(EXPRESSION)
    if table is None:
        return predicted
    values = match_expression(table, index.sample.reference)
    is_measured = ~np.isnan(values)
    measured = _convert_measurements(index, values, predicted.probability)
    return GeneExpression(
        np.where(is_measured, measured, predicted.probability), predicted.uses_marks & ~is_measured
    )
