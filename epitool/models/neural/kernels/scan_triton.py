"""Fused convolution, ReLU and max-pooling of one-hot DNA on a GPU.

A window of one-hot DNA is contiguous, so each step of a pool is one matrix product. Only the
running maximum and argmax are stored: the full activation is never written to memory.

In the kernels a row is one pool of one sequence, and depth is the reduction axis, 4 * width.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from epitool.models.neural.layers import encode_one_hot

FORWARD_CONFIG = {
    "BLOCK_ROWS": 64,
    "BLOCK_CHANNELS": 128,
    "BLOCK_DEPTH": 32,
    "num_warps": 4,
    "num_stages": 2,
}
BACKWARD_CONFIG = {
    "BLOCK_ROWS": 64,
    "BLOCK_CHANNELS": 64,
    "BLOCK_DEPTH": 64,
    "num_warps": 4,
    "num_stages": 2,
}
# A tile's weights stay in shared memory if one channel's weights take at most this many bytes.
_MAX_RESIDENT_BYTES = 320
# The gradient is reduced from partial sums, because atomics would make it nondeterministic.
_MAX_PARTIAL_SUMS = 64


@triton.jit
def _compute_window_starts(
    row: tl.tensor, pool_count: int, stride: int, POOL_SIZE: tl.constexpr
) -> tl.tensor:
    return tl.multiple_of(
        (row // pool_count).to(tl.int64) * stride + row % pool_count * (4 * POOL_SIZE), 4
    )


@triton.jit
def forward_kernel(
    dna: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    argmax: tl.tensor,
    row_count: int,
    pool_count: int,
    stride: int,
    CHANNEL_COUNT: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    UNROLLED_DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    starts = _compute_window_starts(row % row_count, pool_count, stride, POOL_SIZE)
    weight_stride = tl.cdiv(CHANNEL_COUNT, BLOCK_CHANNELS) * BLOCK_CHANNELS
    maximum = tl.full((BLOCK_ROWS, BLOCK_CHANNELS), float("-inf"), tl.float32)
    max_step = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.int32)
    for step in range(POOL_SIZE):
        total = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        for outer_offset in range(0, DEPTH, UNROLLED_DEPTH):
            for inner_offset in tl.static_range(0, UNROLLED_DEPTH, BLOCK_DEPTH):
                depth = outer_offset + inner_offset + tl.arange(0, BLOCK_DEPTH)
                windows = tl.load(dna + starts[:, None] + 4 * step + depth[None, :])
                weights = tl.load(weight + depth[:, None] * weight_stride + channel[None, :])
                total = tl.dot(windows, weights, total, input_precision="ieee")
        max_step = tl.where(total > maximum, step, max_step)
        maximum = tl.maximum(maximum, total)
    maximum += tl.load(bias + channel, channel < CHANNEL_COUNT, 0.0)[None, :]
    offsets = row.to(tl.int64)[:, None] * CHANNEL_COUNT + channel[None, :]
    mask = (row < row_count)[:, None] & (channel < CHANNEL_COUNT)[None, :]
    tl.store(output + offsets, tl.maximum(maximum, 0.0).to(output.dtype.element_ty), mask)
    # An argmax of 255 marks a pool whose output ReLU set to zero.
    tl.store(argmax + offsets, tl.where(maximum > 0, max_step, 255).to(tl.uint8), mask)


@triton.jit
def backward_kernel(
    dna: tl.tensor,
    grad_output: tl.tensor,
    argmax: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    row_count: int,
    pool_count: int,
    stride: int,
    CHANNEL_COUNT: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    POOL_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    depth = tl.program_id(2) * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
    total = tl.zeros((BLOCK_CHANNELS, BLOCK_DEPTH), tl.float32)
    total_bias = tl.zeros((BLOCK_CHANNELS,), tl.float32)
    for tile in range(TILE_COUNT):
        row = (tl.program_id(0) * TILE_COUNT + tile) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        starts = _compute_window_starts(row % row_count, pool_count, stride, POOL_SIZE)
        offsets = row.to(tl.int64)[None, :] * CHANNEL_COUNT + channel[:, None]
        mask = (row < row_count)[None, :] & (channel < CHANNEL_COUNT)[:, None]
        gradients = tl.load(grad_output + offsets, mask, 0.0)
        max_step = tl.load(argmax + offsets, mask, 255)
        total_bias += tl.sum(tl.where(max_step == 255, 0.0, gradients.to(tl.float32)), 1)
        for step in range(POOL_SIZE):
            windows = tl.load(dna + starts[:, None] + 4 * step + depth[None, :])
            step_gradients = tl.where(max_step == step, gradients, 0.0).to(windows.dtype)
            total = tl.dot(step_gradients, windows, total, input_precision="ieee")
    sum_offsets = (tl.program_id(0) * CHANNEL_COUNT + channel[:, None]) * DEPTH + depth[None, :]
    tl.store(weight_sums + sum_offsets, total, (channel < CHANNEL_COUNT)[:, None])
    if tl.program_id(2) == 0:
        tl.store(
            bias_sums + tl.program_id(0) * CHANNEL_COUNT + channel,
            total_bias,
            channel < CHANNEL_COUNT,
        )


class TritonScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        codes: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
        left_padding: int,
        pool_size: int,
        pool_count: int,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        channel_count, _, width = weight.shape
        block_depth = FORWARD_CONFIG["BLOCK_DEPTH"]
        block_channels = FORWARD_CONFIG["BLOCK_CHANNELS"]
        depth = triton.cdiv(4 * width, block_depth) * block_depth
        # Tiles read past the kernel's end, and a stride of a multiple of 16 keeps loads aligned.
        right_padding = width + max(block_depth, BACKWARD_CONFIG["BLOCK_DEPTH"]) // 4
        right_padding += -(left_padding + codes.shape[1] + right_padding) % 4
        dna = encode_one_hot(F.pad(codes, (left_padding, right_padding))).to(dtype).flatten(1)
        weight_matrix = weight.permute(2, 1, 0).reshape(-1, channel_count).to(dtype)
        padding = (0, -channel_count % block_channels, 0, depth - 4 * width)
        weight_matrix = F.pad(weight_matrix, padding).contiguous()
        output = torch.empty(
            len(codes), pool_count, channel_count, dtype=dtype, device=codes.device
        )
        argmax = torch.empty_like(output, dtype=torch.uint8)
        row_count = len(codes) * pool_count
        sizes = row_count, pool_count, dna.shape[1], channel_count
        row_tiles = triton.cdiv(row_count, FORWARD_CONFIG["BLOCK_ROWS"])
        forward_kernel[row_tiles, triton.cdiv(channel_count, block_channels)](
            dna,
            weight_matrix,
            bias,
            output,
            argmax,
            *sizes,
            POOL_SIZE=pool_size,
            DEPTH=depth,
            UNROLLED_DEPTH=depth if depth * dtype.itemsize <= _MAX_RESIDENT_BYTES else block_depth,
            enable_fp_fusion=True,
            **FORWARD_CONFIG,
        )
        ctx.saved = dna, argmax, sizes, pool_size, width
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        dna, argmax, sizes, pool_size, width = ctx.saved
        row_count, _, _, channel_count = sizes
        row_tiles = triton.cdiv(row_count, BACKWARD_CONFIG["BLOCK_ROWS"])
        channel_tiles = triton.cdiv(channel_count, BACKWARD_CONFIG["BLOCK_CHANNELS"])
        depth_tiles = triton.cdiv(4 * width, BACKWARD_CONFIG["BLOCK_DEPTH"])
        depth = depth_tiles * BACKWARD_CONFIG["BLOCK_DEPTH"]
        tiles_per_sum = triton.cdiv(row_tiles, _MAX_PARTIAL_SUMS)
        sum_count = triton.cdiv(row_tiles, tiles_per_sum)
        weight_sums = torch.empty(sum_count, channel_count, depth, device=dna.device)
        bias_sums = weight_sums.new_empty(sum_count, channel_count)
        backward_kernel[sum_count, channel_tiles, depth_tiles](
            dna,
            grad_outputs[0].contiguous(),
            argmax,
            weight_sums,
            bias_sums,
            *sizes,
            TILE_COUNT=tiles_per_sum,
            POOL_SIZE=pool_size,
            DEPTH=depth,
            enable_fp_fusion=True,
            **BACKWARD_CONFIG,
        )
        grad_weight = weight_sums.sum(0)[:, : 4 * width].unflatten(1, (width, 4)).transpose(1, 2)
        return None, grad_weight.contiguous(), bias_sums.sum(0), None, None, None, None
