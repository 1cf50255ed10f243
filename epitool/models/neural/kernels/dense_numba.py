"""The wide dense layer on the CPU, where memory bandwidth is the bottleneck.

The weight gradient is computed one band of rows at a time, and Adam consumes each band while it is
in cache. Under bf16 the Adam moments are stored in bf16 too, which saves a third of that traffic.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from epitool.genome import Array, FloatArray
from epitool.models.neural.kernels.adam_numba import (
    AdamState,
    AdamStep,
    make_adam_step,
    update_array,
)
from epitool.models.neural.kernels.buffers import allocate_pooled_tensor, to_numpy
from epitool.models.neural.kernels.dense import FusedDense
from epitool.runtime import parallel
from epitool.runtime.jit import kernel


def map_parallel_torch[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Run `parallel.map_parallel` with one PyTorch thread per worker, to avoid oversubscription."""
    caller_thread = threading.get_ident()

    def call_function(item: T) -> R:
        if threading.get_ident() != caller_thread and torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        return function(item)

    return parallel.map_parallel(call_function, items)


class Band(NamedTuple):
    """A range of weight rows, and the input columns that they multiply."""

    input_index: int
    input_columns: slice
    weight_rows: slice


class BandedDense(FusedDense):
    """Computes each band's products with PyTorch."""

    # Band sizes are constant, so that no sum depends on the thread count.
    forward_band_rows = 3750
    backward_band_rows = 750

    @property
    def moments_dtype(self) -> torch.dtype:
        return self.dtype

    def _compute_band_bounds(self, row_count: int, band_rows: int) -> list[int]:
        return [*range(0, row_count, band_rows), row_count]

    def _make_bands(self, weight_rows: Sequence[slice], band_rows: int) -> list[Band]:
        return [
            Band(index, slice(start, stop), slice(rows.start + start, rows.start + stop))
            for index, rows in enumerate(weight_rows)
            for start, stop in pairwise(
                self._compute_band_bounds(rows.stop - rows.start, band_rows)
            )
        ]

    def get_band_state(self, band: Band) -> AdamState:
        weight, exp_avg, exp_avg_sq = (
            to_numpy(tensor)[band.weight_rows] for tensor in self.get_adam_tensors()
        )
        return weight, exp_avg, exp_avg_sq

    def run_forward(self, inputs: Sequence[Tensor], weight_rows: Sequence[slice]) -> Tensor:
        products = map_parallel_torch(
            lambda band: self.run_band_forward(inputs[band.input_index], band),
            self._make_bands(weight_rows, self.forward_band_rows),
        )
        total = products[0].float()
        for product in products[1:]:
            total += product
        return total

    def run_band_forward(self, input: Tensor, band: Band) -> Tensor:
        return input[:, band.input_columns] @ self.compute_weight[band.weight_rows].to(self.dtype)

    def run_backward(
        self,
        inputs: Sequence[Tensor],
        weight_rows: Sequence[slice],
        grad_output: Tensor,
        needs_grad: Sequence[bool],
    ) -> list[Tensor | None]:
        grad_inputs = [
            allocate_pooled_tensor(input.shape, input.dtype) if is_needed else input[:0]
            for input, is_needed in zip(inputs, needs_grad)
        ]
        step = make_adam_step(self.param_group, int(self.state["step"]))

        def run_band(band: Band) -> None:
            index = band.input_index
            self.run_band_backward(inputs[index], band, grad_output, grad_inputs[index], step)

        map_parallel_torch(run_band, self._make_bands(weight_rows, self.backward_band_rows))
        return [grad if is_needed else None for grad, is_needed in zip(grad_inputs, needs_grad)]

    def run_band_backward(
        self, input: Tensor, band: Band, grad_output: Tensor, grad_input: Tensor, step: AdamStep
    ) -> None:
        """Fill the band's columns of `grad_input` unless it is empty, then update its weights."""
        weight_copy = self.compute_weight[band.weight_rows]
        if len(grad_input):
            grad_input[:, band.input_columns] = grad_output @ weight_copy.to(self.dtype).T
        if weight_copy.dtype == self.weight.dtype:
            weight_copy = weight_copy[:0]
        grad_weight = to_numpy(input[:, band.input_columns].T @ grad_output)
        update_array(grad_weight, self.get_band_state(band), to_numpy(weight_copy), step)


@kernel
def _concatenate_blocks(blocks: FloatArray, row_count: int) -> FloatArray:
    """Concatenate the first `row_count` rows of (blocks, rows, columns) along the columns."""
    block_count, _, width = blocks.shape
    output = np.empty((row_count, block_count, width), np.float32)
    for row in range(row_count):
        for block in range(block_count):
            for column in range(width):
                output[row, block, column] = blocks[block, row, column]
    return output.reshape(row_count, -1)


class TiledDense(BandedDense):
    """Runs Numba kernels on the bands that consist of full tiles, and PyTorch on the remainder."""

    tile_rows: int
    tile_units: int
    # (input, first_column, weight) -> the product of a band's weights and its input columns, as
    # (unit blocks, batch size padded to full tiles, tile_units).
    forward_kernel: Callable[[Array, int, FloatArray], FloatArray]
    # (input, first_column, grad_output, grad_input, state, step): see `run_band_backward`.
    backward_kernel: Callable[[Array, int, Array, Array, AdamState, AdamStep], None]

    def _compute_band_bounds(self, row_count: int, band_rows: int) -> list[int]:
        """Put the rows after the last full tile in a separate band."""
        tiled_rows = row_count - row_count % self.tile_rows
        return sorted({*super()._compute_band_bounds(tiled_rows, band_rows), row_count})

    def _can_tile_units(self) -> bool:
        return self.weight.shape[1] % self.tile_units == 0

    def _can_tile_band(self, band: Band) -> bool:
        row_count = band.weight_rows.stop - band.weight_rows.start
        return self._can_tile_units() and row_count % self.tile_rows == 0

    def make_compute_weight(self) -> Tensor:
        """Skip the copy where the kernels apply: rounding the weights on load costs less."""
        return self.weight.data if self._can_tile_units() else super().make_compute_weight()

    def run_band_forward(self, input: Tensor, band: Band) -> Tensor:
        if not self._can_tile_band(band):
            return super().run_band_forward(input, band)
        weight = to_numpy(self.weight)[band.weight_rows]
        blocks = self.forward_kernel(to_numpy(input), band.input_columns.start, weight)
        return torch.from_numpy(_concatenate_blocks(blocks, len(input)))

    def run_band_backward(
        self, input: Tensor, band: Band, grad_output: Tensor, grad_input: Tensor, step: AdamStep
    ) -> None:
        # The AVX2 kernel processes two batch rows at a time.
        if not self._can_tile_band(band) or len(grad_output) == 1:
            return super().run_band_backward(input, band, grad_output, grad_input, step)
        gradients = to_numpy(grad_output), to_numpy(grad_input)
        state = self.get_band_state(band)
        self.backward_kernel(to_numpy(input), band.input_columns.start, *gradients, state, step)
