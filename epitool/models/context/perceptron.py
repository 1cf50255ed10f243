"""An ensemble of perceptrons with one hidden layer, whose members share concatenated arrays.

Perceptrons are smooth and trees are piecewise constant, so their errors differ. A row is evaluated
in two views, which are permutations of its columns, and its log-odds are the mean of both.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import expit

from epitool.genome import Array, FloatArray, IndexArray, IntArray
from epitool.runtime.jit import kernel

_UNITS_PER_MEMBER = 32
_BATCH_SIZE = 256
_WEIGHT_DECAY = 1.0  # of the first layer, multiplied by the learning rate
_PEAK_LEARNING_RATE = 3e-3
_WARMUP_FRACTION = 0.3  # of the steps
_INPUT_DROPOUT = 0.2
_HIDDEN_DROPOUT = 0.5
# Dropout masks are drawn once and reused, because random numbers cost more than the products.
_DROPOUT_MASK_ROWS = 8 * _BATCH_SIZE
_BETA1 = 0.9
_BETA2 = 0.999
_EPSILON = 1e-8
_MAX_SCALING_ROWS = 10_000
_MIN_STD = 1e-6  # a column with no larger standard deviation is treated as constant
_MAX_Z_SCORE = 4
# Inputs are padded to this many rows: BLAS rounding can depend on the matrix shape, and a row's
# score must not depend on the number of other rows.
_INFERENCE_BATCH_SIZE = 384


@kernel
def _standardize_values(
    values: FloatArray, center: FloatArray, scale: FloatArray, square_root: bool, output: FloatArray
) -> None:
    """Write clipped z-scores of the signed power 3/4, or 1/2 if `square_root`. NaN becomes 0."""
    limit = np.float32(_MAX_Z_SCORE)
    for row in range(len(values)):
        for column in range(len(center)):
            value = values[row, column]
            root = np.sqrt(abs(value))
            power = np.copysign(root if square_root else root * np.sqrt(root), value)
            z = (power - center[column]) * scale[column]
            output[row, column] = min(max(z, -limit), limit) if z == z else np.float32(0)


@kernel
def _compute_sums_and_differences(
    inputs: FloatArray, columns: IndexArray, partners: IndexArray, swapped_count: int
) -> tuple[FloatArray, FloatArray]:
    """Add `partners` to `columns`, and subtract them for the first `swapped_count` columns."""
    sums = np.empty((len(inputs), len(columns)), np.float32)
    differences = np.empty((len(inputs), swapped_count), np.float32)
    for row in range(len(inputs)):
        for index in range(len(columns)):
            value = inputs[row, columns[index]]
            partner_value = inputs[row, partners[index]]
            sums[row, index] = value + partner_value
            if index < swapped_count:
                differences[row, index] = value - partner_value
    return sums, differences


@kernel
def _compute_mean_activation(symmetric: FloatArray, antisymmetric: FloatArray) -> FloatArray:
    zero = np.float32(0)
    return (
        np.maximum(symmetric + antisymmetric, zero) + np.maximum(symmetric - antisymmetric, zero)
    ) / np.float32(2)


class _SymmetrizedLayer(NamedTuple):
    """The first layer, rewritten for the sums and differences of the columns that the views swap.

    A sum is equal in both views and a difference changes sign, so this halves the multiplications.
    """

    columns: IndexArray  # those that are not swapped come last
    partners: IndexArray  # the column that each is swapped with, or itself
    sum_weights: FloatArray
    difference_weights: FloatArray


class InputScaling(NamedTuple):
    center: FloatArray
    scale: FloatArray
    square_root: bool = False  # true for fits of model version 2

    @classmethod
    def from_values(cls, values: FloatArray, views: IndexArray) -> Self:
        """Estimate each input's mean and standard deviation over both views."""
        center, std = np.zeros((2, views.shape[1]))
        for index, columns in enumerate(views.T):
            pooled = values[:, columns].ravel()
            finite = pooled[np.isfinite(pooled)]
            if len(finite):
                powers = np.copysign(abs(finite) ** 0.75, finite)
                center[index] = powers.mean(dtype=float)
                std[index] = powers.std(dtype=float)
        scale = np.where(std > _MIN_STD, 1 / np.maximum(std, _MIN_STD), 0)
        return cls(center.astype(np.float32), scale.astype(np.float32))

    def __call__(self, values: FloatArray, row_count: int | None = None) -> FloatArray:
        """Standardize `values`, and pad them with zeros to `row_count` rows."""
        inputs = np.zeros((row_count or len(values), len(self.center)), np.float32)
        _standardize_values(values, self.center, self.scale, self.square_root, inputs)
        return inputs


class PerceptronWeights(NamedTuple):
    """The field names are the keys of the stored arrays."""

    first: FloatArray  # (inputs, members * units)
    first_bias: FloatArray
    second: FloatArray  # (members * units,)
    second_bias: FloatArray  # (members,)


class PerceptronBatch(NamedTuple):
    inputs: FloatArray  # (views, rows, inputs), after dropout
    dropout_factors: FloatArray  # (views, rows, members * units), for the hidden layer
    labels: FloatArray
    loss_weights: FloatArray  # (rows, members)


def compute_gradients(weights: PerceptronWeights, batch: PerceptronBatch) -> PerceptronWeights:
    """Differentiate the sum of the members' weighted log losses."""
    view_count, row_count, input_count = batch.inputs.shape
    member_count = len(weights.second_bias)
    inputs = batch.inputs.reshape(-1, input_count)
    preactivations = (inputs @ weights.first + weights.first_bias).reshape(
        view_count, row_count, -1
    )
    gates = (preactivations > 0) * batch.dropout_factors
    hidden = (preactivations * gates).mean(axis=0)
    terms = (hidden * weights.second).reshape(row_count, member_count, -1)
    logits = terms.sum(axis=2) + weights.second_bias

    grad_logits = (expit(logits) - batch.labels[:, None]) * batch.loss_weights
    grad_terms = np.repeat(grad_logits, len(weights.second) // member_count, axis=1)
    grad_preactivations = gates * (grad_terms * weights.second / view_count)
    grad_preactivations = grad_preactivations.reshape(len(inputs), -1)
    return PerceptronWeights(
        first=inputs.T @ grad_preactivations,
        first_bias=grad_preactivations.sum(axis=0),
        second=(grad_terms * hidden).sum(axis=0),
        second_bias=grad_logits.sum(axis=0),
    )


class _Dropout:
    def __init__(self, view_count: int, width: int, rate: float, rng: np.random.Generator) -> None:
        mask = rng.random((view_count, _DROPOUT_MASK_ROWS, width), np.float32) >= rate
        self._factors = mask / np.float32(1 - rate)
        self._rng = rng

    def sample_factors(self) -> FloatArray:
        start = self._rng.integers(_DROPOUT_MASK_ROWS - _BATCH_SIZE)
        return self._factors[:, start : start + _BATCH_SIZE]


class _AdamW:
    """AdamW with a linear warmup and a linear decay of the learning rate."""

    def __init__(self, weights: PerceptronWeights, step_count: int) -> None:
        self._weights = weights
        self._step_count = step_count
        self._step = 0
        self._moments = [np.zeros((2, *array.shape), np.float32) for array in weights]

    def step(self, gradients: PerceptronWeights) -> None:
        self._step += 1
        progress = self._step / (self._step_count + 1)
        schedule = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        rate = _PEAK_LEARNING_RATE * schedule
        first_layer = self._weights.first
        first_layer *= 1 - rate * _WEIGHT_DECAY
        rate *= (1 - _BETA2**self._step) ** 0.5 / (1 - _BETA1**self._step)
        for array, gradient, (exp_avg, exp_avg_sq) in zip(self._weights, gradients, self._moments):
            exp_avg += (1 - _BETA1) * (gradient - exp_avg)
            exp_avg_sq += (1 - _BETA2) * (gradient**2 - exp_avg_sq)
            array -= rate * exp_avg / (np.sqrt(exp_avg_sq) + _EPSILON)


def _initialize_weights(
    input_count: int, member_count: int, base_rate: float, rng: np.random.Generator
) -> PerceptronWeights:
    unit_count = member_count * _UNITS_PER_MEMBER
    arrays = (
        rng.uniform(-1, 1, (input_count, unit_count)) / np.sqrt(input_count),
        np.zeros(unit_count),
        rng.uniform(-1, 1, unit_count) / np.sqrt(_UNITS_PER_MEMBER),
        np.full(member_count, np.log(base_rate / (1 - base_rate))),
    )
    return PerceptronWeights(*(array.astype(np.float32) for array in arrays))


@dataclass(frozen=True)
class Perceptrons:
    weights: PerceptronWeights
    scaling: InputScaling
    views: IndexArray  # (2, inputs): the column that each input reads

    @classmethod
    def fit(
        cls,
        values: FloatArray,
        views: IndexArray,
        labels: IntArray,
        loss_weights: FloatArray,
        step_count: int,
        rng: np.random.Generator,
    ) -> Self:
        """Train a member per column of (rows, members) `loss_weights`, where 0 holds a row out."""
        view_count, input_count = views.shape
        row_count, member_count = loss_weights.shape
        scaling_rows = rng.permutation(row_count)[:_MAX_SCALING_ROWS]
        scaling = InputScaling.from_values(values[scaling_rows], views)
        row_weights = loss_weights.mean(axis=1)
        base_rate = np.average(labels, weights=row_weights)
        weights = _initialize_weights(input_count, member_count, base_rate, rng)
        model = cls(weights, scaling, views)
        optimizer = _AdamW(weights, step_count)
        input_dropout = _Dropout(view_count, input_count, _INPUT_DROPOUT, rng)
        hidden_dropout = _Dropout(view_count, len(weights.second), _HIDDEN_DROPOUT, rng)
        loss_weights = (loss_weights / (_BATCH_SIZE * row_weights.mean())).astype(np.float32)
        targets = labels.astype(np.float32)
        epoch_count = -(-step_count * _BATCH_SIZE // row_count)
        order = np.concatenate([rng.permutation(row_count) for _ in range(epoch_count)])
        for rows in order[: step_count * _BATCH_SIZE].reshape(step_count, _BATCH_SIZE):
            scaled = model._column_scaling(values[rows])
            inputs = np.stack([scaled.take(view, axis=1) for view in views])
            inputs *= input_dropout.sample_factors()
            factors = hidden_dropout.sample_factors()
            batch = PerceptronBatch(inputs, factors, targets[rows], loss_weights[rows])
            optimizer.step(compute_gradients(weights, batch))
        return model

    @staticmethod
    def from_arrays(
        arrays: Mapping[str, Array], views: IndexArray, square_root: bool
    ) -> "Perceptrons":
        """Validate and load stored arrays. The kernels check no bounds."""
        weights = PerceptronWeights(*(arrays[name] for name in PerceptronWeights._fields))
        input_count = views.shape[1]
        unit_count = weights.second.size
        member_count = weights.second_bias.size
        expected_shapes = {
            "first": (input_count, unit_count),
            "first_bias": (unit_count,),
            "second": (unit_count,),
            "second_bias": (member_count,),
            "centre": (input_count,),
            "scale": (input_count,),
        }
        for name, shape in expected_shapes.items():
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"Invalid perceptron: {name!r} must be finite, of shape {shape}")
        if not member_count or unit_count % member_count:
            raise ValueError(f"Invalid perceptron: {unit_count} units for {member_count} members")
        scaling = InputScaling(arrays["centre"], arrays["scale"], square_root)
        if square_root:
            return _Version2Perceptrons(
                weights, scaling, views + np.array([[0], [views.max() + 1]])
            )
        return Perceptrons(weights, scaling, views)

    def to_arrays(self) -> dict[str, Array]:
        return self.weights._asdict() | {"centre": self.scaling.center, "scale": self.scaling.scale}

    @cached_property
    def _column_scaling(self) -> InputScaling:
        """The scaling by column. It is estimated over both views, so a column's inputs share it."""
        center, scale = np.zeros((2, self.views.max() + 1), np.float32)
        for view in self.views:
            center[view] = self.scaling.center
            scale[view] = self.scaling.scale
        return InputScaling(center, scale, self.scaling.square_root)

    @cached_property
    def _first_layer_by_view(self) -> FloatArray:
        """The first layer's weights by column: (views, columns, members * units)."""
        layers = np.zeros((2, self.views.max() + 1, len(self.weights.second)), np.float32)
        for layer, view in zip(layers, self.views):
            layer[view] = self.weights.first
        return layers

    @cached_property
    def _symmetrized_layer(self) -> _SymmetrizedLayer:
        pairs = self.views[:, self.views[0] <= self.views[1]]
        columns, partners = pairs[:, np.argsort(pairs[0] == pairs[1], kind="stable")]
        is_swapped = columns != partners
        mean_layer = self._first_layer_by_view.mean(axis=0)
        return _SymmetrizedLayer(
            columns.astype(np.uint32),
            partners.astype(np.uint32),
            mean_layer[columns] / np.where(is_swapped, 1, 2).astype(np.float32)[:, None],
            (self._first_layer_by_view[0] - mean_layer)[columns[is_swapped]],
        )

    def _apply_first_layer(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the two terms whose sum and difference are the two views' preactivations."""
        layer = self._symmetrized_layer
        sums, differences = _compute_sums_and_differences(
            inputs, layer.columns, layer.partners, len(layer.difference_weights)
        )
        symmetric = sums @ layer.sum_weights
        symmetric += self.weights.first_bias
        return symmetric, differences @ layer.difference_weights

    def _apply_second_layer(self, symmetric: FloatArray, antisymmetric: FloatArray) -> FloatArray:
        member_count = len(self.weights.second_bias)
        hidden = _compute_mean_activation(symmetric, antisymmetric)
        hidden = hidden.reshape(len(symmetric), member_count, -1)
        total = np.einsum("rmu,mu->rm", hidden, self.weights.second.reshape(member_count, -1))
        return total + self.weights.second_bias

    def predict_margins(self, values: FloatArray) -> FloatArray:
        """Return (rows, members) log-odds."""
        margins = np.empty((len(values), len(self.weights.second_bias)))
        for start in range(0, len(values), _INFERENCE_BATCH_SIZE):
            batch = values[start : start + _INFERENCE_BATCH_SIZE]
            terms = self._apply_first_layer(self._column_scaling(batch, _INFERENCE_BATCH_SIZE))
            margins[start : start + len(batch)] = self._apply_second_layer(*terms)[: len(batch)]
        return margins

    @property
    def base_margin(self) -> float:
        """The members' mean log-odds for the mean input."""
        bias = self.weights.first_bias[None]
        return float(self._apply_second_layer(bias, np.zeros_like(bias)).mean())

    def compute_contributions(self, values: FloatArray) -> FloatArray:
        """Return (rows, columns) integrated gradients of the mean log-odds, from `base_margin`."""
        inputs = self._column_scaling(values)
        bias = self.weights.first_bias
        symmetric, antisymmetric = self._apply_first_layer(inputs)
        preactivations = np.stack([symmetric + antisymmetric, symmetric - antisymmetric])
        input_deltas = preactivations - bias
        output_deltas = np.maximum(preactivations, 0) - np.maximum(bias, 0)
        relu_slopes = output_deltas / np.where(input_deltas == 0, 1, input_deltas)
        gradients = (relu_slopes * self.weights.second) @ self._first_layer_by_view.swapaxes(1, 2)
        return inputs * gradients.sum(axis=0) / (len(self.views) * len(self.weights.second_bias))


class _Version2Perceptrons(Perceptrons):
    """In model version 2, a column's two inputs may be scaled differently.

    So each view reads a separate copy of the columns.
    """

    def predict_margins(self, values: FloatArray) -> FloatArray:
        return super().predict_margins(np.hstack([values, values]))

    def compute_contributions(self, values: FloatArray) -> FloatArray:
        original, swapped = np.hsplit(super().compute_contributions(np.hstack([values, values])), 2)
        return original + swapped
