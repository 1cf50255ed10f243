"""The wide dense layer in bf16 on AVX-512, with custom matrix products.

A library product first loads the weights and then computes. These kernels process one panel at a
time, and prefetch the next operands, so that memory access overlaps arithmetic.
"""

import numpy as np
import torch

from epitool.genome import Array, FloatArray
from epitool.models.neural.kernels.adam_numba import AdamState, AdamStep, update_vector
from epitool.models.neural.kernels.dense_numba import TiledDense
from epitool.models.neural.kernels.tiles import BF16_HEIGHT as HEIGHT
from epitool.models.neural.kernels.tiles import BF16_LANES as LANES
from epitool.models.neural.kernels.tiles import BF16_WIDTH as WIDTH
from epitool.models.neural.kernels.tiles import interleave_rows, multiply_tile, transpose_tile
from epitool.runtime.jit import allocate_aligned, kernel
from epitool.runtime.simd import has_cpu_feature, load, load_floats, prefetch, store, store_floats

# A panel is a block of weight rows that fits in cache together with its inputs.
_FORWARD_PANEL_ROWS = 2 * WIDTH
_BACKWARD_PANEL_ROWS = WIDTH
_WIDTH_BYTES = 2 * WIDTH


def is_supported(dtype: torch.dtype) -> bool:
    """Exclude processors with AMX, on which PyTorch's products can use that instead."""
    return (
        dtype == torch.bfloat16
        and has_cpu_feature("avx512bf16")
        and not has_cpu_feature("amx-bf16")
    )


@kernel
def _interleave_pairs(source: Array, offset: int, row_count: int, output: Array) -> None:
    """Interleave pairs of rows of `source`, WIDTH columns from element `offset`, into `output`.

    An odd last row is paired with itself.
    """
    stride = source.shape[1]
    for row in range(0, row_count, 2):
        pair_stride = stride if row + 1 < row_count else 0
        interleave_rows((source, offset + row * stride, pair_stride), (output, row // 2 * WIDTH))


@kernel
def _run_forward(input: Array, first_column: int, weight: FloatArray) -> FloatArray:
    row_count, unit_count = weight.shape
    tile_count = (len(input) + HEIGHT - 1) // HEIGHT
    padded_rows = tile_count * HEIGHT
    panel = allocate_aligned(padded_rows, _FORWARD_PANEL_ROWS // 2).view(np.uint16)
    paired_weight = allocate_aligned(_FORWARD_PANEL_ROWS // 2, WIDTH)
    output = allocate_aligned(unit_count // WIDTH * padded_rows, WIDTH).view(np.float32)
    prefetch_stride = (2 * WIDTH + tile_count - 1) // tile_count  # next panel's weights per step
    for start in range(0, row_count, _FORWARD_PANEL_ROWS):
        panel_rows = min(_FORWARD_PANEL_ROWS, row_count - start)
        for row in range(len(input)):
            for column in range(0, panel_rows, WIDTH):
                offset = row * input.shape[1] + first_column + start + column
                store(panel, row * _FORWARD_PANEL_ROWS + column, load(input, offset, _WIDTH_BYTES))
        prefetch_offset = (start + _FORWARD_PANEL_ROWS) * unit_count
        for unit in range(0, unit_count, WIDTH):
            _interleave_pairs(weight, start * unit_count + unit, panel_rows, paired_weight)
            for row in range(0, padded_rows, HEIGHT):
                left = (panel, row * _FORWARD_PANEL_ROWS, _FORWARD_PANEL_ROWS, 2)
                sums = (output, unit * padded_rows + row * WIDTH, WIDTH)
                prefetches = ((weight, prefetch_offset, prefetch_stride),)
                right = (paired_weight, 0, WIDTH)
                multiply_tile(left, right, sums, panel_rows // 2, True, prefetches)
                prefetch_offset += panel_rows // 2 * prefetch_stride
    return output.reshape(-1, padded_rows, WIDTH)


@kernel
def _pack_grad_output(grad_output: Array) -> tuple[Array, Array]:
    """Pad `grad_output` with zero rows, and pack it in the read order of its two products.

    Returns (tiles, unit pairs, HEIGHT) and (unit blocks, row pairs, WIDTH).
    """
    batch_size, unit_count = grad_output.shape
    tile_count = (batch_size + HEIGHT - 1) // HEIGHT
    step_count = (batch_size + 1) // 2
    padded = allocate_aligned(tile_count * HEIGHT, unit_count // 2)
    for offset in range(0, grad_output.size, WIDTH):
        store(padded, offset // 2, load(grad_output, offset, _WIDTH_BYTES))
    tiles = allocate_aligned(tile_count * unit_count // 2, HEIGHT).reshape(tile_count, -1, HEIGHT)
    for tile in range(tile_count):
        for pair in range(unit_count // 2):
            for row in range(HEIGHT):
                tiles[tile, pair, row] = padded[tile * HEIGHT + row, pair]
    blocks = allocate_aligned(unit_count // WIDTH * step_count, WIDTH).reshape(
        -1, step_count, WIDTH
    )
    for block in range(len(blocks)):
        _interleave_pairs(padded.view(np.uint16), block * WIDTH, 2 * step_count, blocks[block])
    return tiles, blocks


@kernel
def _compute_grad_input(
    grad_tiles: Array, state: AdamState, start: int, transposed_weight: Array, output: FloatArray
) -> None:
    """Write grad_output @ weight.T for the panel at row `start`, while prefetching its moments."""
    weight, exp_avg, exp_avg_sq = state
    unit_count = weight.shape[1]
    tile_count, step_count, _ = grad_tiles.shape
    for row in range(0, _BACKWARD_PANEL_ROWS, LANES):
        for pair in range(0, step_count, LANES):
            source = (weight, (start + row) * unit_count + 2 * pair, unit_count)
            transpose_tile(source, (transposed_weight, pair * WIDTH + row, WIDTH))
    prefetch_stride = (2 * _BACKWARD_PANEL_ROWS + tile_count - 1) // tile_count
    for tile in range(tile_count):
        offset = start * unit_count + tile * step_count * prefetch_stride
        prefetches = (exp_avg, offset, prefetch_stride), (exp_avg_sq, offset, prefetch_stride)
        left = (grad_tiles, tile * step_count * HEIGHT, 1, HEIGHT)
        sums = (output, tile * HEIGHT * WIDTH, WIDTH)
        multiply_tile(left, (transposed_weight, 0, WIDTH), sums, step_count, False, prefetches)


@kernel
def _update_panel(
    paired_input: Array,
    grad_blocks: Array,
    state: AdamState,
    start: int,
    grad_weight: FloatArray,
    step: AdamStep,
    prefetch_moments: bool,
) -> None:
    """Apply Adam to the panel at row `start`, with `grad_weight` as scratch space.

    Prefetches the next panel's weights and, if `prefetch_moments`, its moments.
    """
    weight, exp_avg, exp_avg_sq = state
    unit_count = weight.shape[1]
    step_count = len(paired_input)
    prefetch_offset = (start + _BACKWARD_PANEL_ROWS) * unit_count
    prefetch_stride = (HEIGHT * WIDTH + step_count - 1) // step_count
    for tile_start in range(0, _BACKWARD_PANEL_ROWS, HEIGHT):
        for unit in range(0, unit_count, WIDTH):
            left = (paired_input, tile_start, 1, WIDTH)
            right = (grad_blocks, unit * step_count, WIDTH)
            prefetches = ((weight, prefetch_offset, prefetch_stride),)
            multiply_tile(left, right, (grad_weight, 0, WIDTH), step_count, False, prefetches)
            for row in range(HEIGHT):
                gradient = load_floats(grad_weight, row * WIDTH, WIDTH)
                update_vector(gradient, state, (start + tile_start + row) * unit_count + unit, step)
                if prefetch_moments:
                    prefetch(exp_avg, prefetch_offset)
                    prefetch(exp_avg_sq, prefetch_offset)
                prefetch_offset += WIDTH


@kernel
def _run_backward(
    input: Array,
    first_column: int,
    grad_output: Array,
    grad_input: Array,
    state: AdamState,
    step: AdamStep,
) -> None:
    batch_size, column_count = input.shape
    grad_tiles, grad_blocks = _pack_grad_output(grad_output)
    paired_input = allocate_aligned(grad_blocks.shape[1], WIDTH)
    transposed_weight = allocate_aligned(grad_tiles.shape[1], WIDTH)
    sums = allocate_aligned(len(grad_tiles) * HEIGHT, WIDTH).view(np.float32)
    for start in range(0, len(state[0]), _BACKWARD_PANEL_ROWS):
        column = first_column + start
        _interleave_pairs(input, column, batch_size, paired_input)
        for row in range(batch_size):
            prefetch(input, row * column_count + column + 2 * WIDTH)
        if len(grad_input):
            _compute_grad_input(grad_tiles, state, start, transposed_weight, sums)
            for row in range(batch_size):
                offset = row * column_count + column
                store_floats(grad_input, offset, load_floats(sums, row * WIDTH, WIDTH), None)
                prefetch(grad_input, offset + 2 * WIDTH)
        _update_panel(paired_input, grad_blocks, state, start, sums, step, not len(grad_input))


class Avx512Dense(TiledDense):
    tile_rows = tile_units = WIDTH
    # This splits the default CNN into 20 tasks of nearly equal size.
    forward_band_rows = backward_band_rows = 118 * WIDTH
    forward_kernel = staticmethod(_run_forward)
    backward_kernel = staticmethod(_run_backward)
