"""The wide dense layer in float32 on AVX2, with custom matrix products.

A BLAS product first packs the weights, which is expensive for a small batch. These kernels read
the weights in place, and prefetch the next operands, so that memory access overlaps arithmetic.
"""

import numpy as np
import torch

from epitool.genome import FloatArray
from epitool.models.neural.kernels.adam_numba import AdamState, AdamStep, update_vector
from epitool.models.neural.kernels.dense_numba import TiledDense
from epitool.models.neural.kernels.tiles import (
    DOT_ROWS,
    FP32_LANES,
    compute_dot_tile,
    multiply_tile,
)
from epitool.models.neural.kernels.tiles import FP32_HEIGHT as HEIGHT
from epitool.models.neural.kernels.tiles import FP32_WIDTH as WIDTH
from epitool.runtime.jit import allocate_aligned, kernel
from epitool.runtime.simd import is_avx2_only, load, load_floats, prefetch, store

# A panel is a block of weight rows that fits in cache together with its inputs.
_FORWARD_PANEL_ROWS = 64
_BACKWARD_PANEL_ROWS = 30 * HEIGHT
_CACHE_LINE_FLOATS = 16  # equal to WIDTH
_CACHE_LINE_BYTES = 64


def is_supported(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and is_avx2_only()


@kernel
def _run_forward(input: FloatArray, first_column: int, weight: FloatArray) -> FloatArray:
    unit_count = weight.shape[1]
    tile_count = (len(input) + HEIGHT - 1) // HEIGHT
    padded_rows = tile_count * HEIGHT
    panel = allocate_aligned(padded_rows, _FORWARD_PANEL_ROWS).view(np.float32)
    output = allocate_aligned(unit_count // WIDTH * padded_rows, WIDTH).view(np.float32)
    lines_per_tile = (_FORWARD_PANEL_ROWS + tile_count - 1) // tile_count
    for start in range(0, len(weight), _FORWARD_PANEL_ROWS):
        step_count = min(_FORWARD_PANEL_ROWS, len(weight) - start)
        for row in range(len(input)):
            source = input[row, first_column + start :]
            target = panel[row]
            for step in range(step_count):
                target[step] = source[step]
        prefetch_offset = (start + _FORWARD_PANEL_ROWS) * unit_count
        for unit in range(0, unit_count, WIDTH):
            for row in range(0, padded_rows, HEIGHT):
                for _ in range(lines_per_tile):
                    prefetch(weight, prefetch_offset)
                    prefetch_offset += _CACHE_LINE_FLOATS
                left = (panel, row * _FORWARD_PANEL_ROWS, _FORWARD_PANEL_ROWS, 1)
                right = (weight, start * unit_count + unit, unit_count)
                sums = (output, unit * padded_rows + row * WIDTH, WIDTH)
                multiply_tile(left, right, sums, step_count, True, ())
    return output.reshape(-1, padded_rows, WIDTH)


@kernel
def _compute_grad_input(
    grad_output: FloatArray, weight: FloatArray, grad_input: FloatArray, first_column: int
) -> None:
    """Write grad_output @ weight.T to grad_input[:, first_column:]."""
    batch_size, unit_count = grad_output.shape
    column_count = grad_input.shape[1]
    for start in range(0, len(weight), HEIGHT):
        for next_row in range(0, batch_size, DOT_ROWS):
            row = min(next_row, batch_size - DOT_ROWS)  # an odd batch computes one row twice
            left = (grad_output, row * unit_count, unit_count, FP32_LANES)
            right = (weight, start * unit_count, unit_count, FP32_LANES)
            sums = (grad_input, row * column_count + first_column + start, column_count)
            compute_dot_tile(left, right, sums, unit_count // FP32_LANES)


@kernel
def _update_panel(
    transposed_input: FloatArray, grad_blocks: FloatArray, state: AdamState, step: AdamStep
) -> None:
    """Apply Adam to one panel, while prefetching its moments and the next panel's weights.

    `transposed_input` is (panel rows, batch), and `grad_blocks` is (unit blocks, batch, WIDTH).
    """
    weight, exp_avg, exp_avg_sq = state
    row_count, unit_count = weight.shape
    batch_size = grad_blocks.shape[1]
    grad_weight = allocate_aligned(HEIGHT, WIDTH).view(np.float32)
    prefetch_offset = 0
    for start in range(0, row_count, HEIGHT):
        for unit in range(0, unit_count, WIDTH):
            for _ in range(HEIGHT):
                prefetch(exp_avg, prefetch_offset + HEIGHT * unit_count)
                prefetch(exp_avg_sq, prefetch_offset + HEIGHT * unit_count)
                prefetch(weight, prefetch_offset + weight.size)
                prefetch_offset += _CACHE_LINE_FLOATS
            left = (transposed_input, start * batch_size, batch_size, 1)
            right = (grad_blocks, unit * batch_size, WIDTH)
            multiply_tile(left, right, (grad_weight, 0, WIDTH), batch_size, False, ())
            for row in range(HEIGHT):
                gradient = load_floats(grad_weight, row * WIDTH, WIDTH)
                update_vector(gradient, state, (start + row) * unit_count + unit, step)


@kernel
def _run_backward(
    input: FloatArray,
    first_column: int,
    grad_output: FloatArray,
    grad_input: FloatArray,
    state: AdamState,
    step: AdamStep,
) -> None:
    weight, exp_avg, exp_avg_sq = state
    batch_size, unit_count = grad_output.shape
    buffer = allocate_aligned(unit_count // WIDTH * batch_size, WIDTH)
    grad_blocks = buffer.view(np.float32).reshape(-1, batch_size, WIDTH)
    for block in range(len(grad_blocks)):
        for row in range(batch_size):
            values = load(grad_output, row * unit_count + block * WIDTH, _CACHE_LINE_BYTES)
            store(grad_blocks, (block * batch_size + row) * WIDTH, values)
    transposed_input = np.empty((_BACKWARD_PANEL_ROWS, batch_size), np.float32)
    for start in range(0, len(weight), _BACKWARD_PANEL_ROWS):
        stop = min(start + _BACKWARD_PANEL_ROWS, len(weight))
        if len(grad_input):
            _compute_grad_input(grad_output, weight[start:stop], grad_input, first_column + start)
        for row in range(batch_size):
            source = input[row, first_column + start :]
            for column in range(stop - start):
                transposed_input[column, row] = source[column]
        panel_state = (weight[start:stop], exp_avg[start:stop], exp_avg_sq[start:stop])
        _update_panel(transposed_input, grad_blocks, panel_state, step)


class Avx2Dense(TiledDense):
    tile_rows = HEIGHT
    tile_units = WIDTH
    forward_kernel = staticmethod(_run_forward)
    backward_kernel = staticmethod(_run_backward)
