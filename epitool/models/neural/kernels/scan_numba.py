"""Fused convolution, ReLU and max-pooling of one-hot DNA on the CPU.

Forward: each convolution kernel is split into 4-mers (taps), whose responses are read from a
lookup table. 4-mers are encoded in base 5, so N and padding are exact. Under bf16 the table holds
16-bit integers, which are as compact and far more precise.

Backward: only the argmax of each pool has a gradient, so a channel's weight gradient is the sum of
the one-hot windows at its argmax positions, times their output gradients. Reading the one-hot is
the bottleneck, so a position is encoded as two numbers instead of four: A - C and G - T. Their
absolute values are A + C and G + T, and the four sums follow from the signed and absolute sums.
"""

import math
from itertools import product
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from epitool.genome import Array, DnaArray, FloatArray, IndexArray
from epitool.genome.dna import BASE_INDEX
from epitool.models.neural.kernels.buffers import allocate_pooled_tensor, to_numpy
from epitool.models.neural.kernels.tiles import unpack_operands
from epitool.runtime import parallel
from epitool.runtime.jit import allocate_aligned, kernel
from epitool.runtime.simd import (
    Vector,
    emit_broadcast,
    emit_call,
    is_avx2_only,
    load,
    load_floats,
    prefetch,
    store,
    store_floats,
    to_float32,
    update_argmax,
)

INACTIVE = 255  # the argmax of a pool whose output ReLU set to zero
_KMER_COUNT = 5**4
# The table row of each 4-mer. 4-mers without N come first, to spread evenly over the cache sets.
_KMER_ROWS = np.argsort(np.argsort([4 in kmer for kmer in np.ndindex(5, 5, 5, 5)], kind="stable"))
_ROW_BYTES = 128  # per block of channels, so that a block's table fits in the L2 cache


@intrinsic
def _apply_relu(_: Any, maximum: Any, argmax: Any, scale: Any, bias: Any) -> Any:
    """Return ReLU(maximum * scale + bias) as float32, and `argmax` as uint8 or INACTIVE."""
    result_type = types.Tuple([bias, Vector(types.uint8, bias.lanes)])
    index_type = ir.VectorType(ir.IntType(8), bias.lanes)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values, indices, scales, biases = args
        if maximum.dtype == types.float32:
            indices = builder.fptoui(indices, index_type)
        else:
            values = builder.sitofp(values, biases.type)
            indices = builder.trunc(indices, index_type)
        values = builder.fadd(builder.fmul(values, scales), biases)
        zeros = biases.type(None)
        is_inactive = builder.fcmp_ordered("<=", values, zeros)
        results = [
            builder.select(is_inactive, zeros, values),
            builder.select(is_inactive, index_type(INACTIVE), indices),
        ]
        return context.make_tuple(builder, result_type, results)

    return result_type(maximum, argmax, scale, bias), emit


@kernel
def _fill_table(weight: Array, table: Array) -> None:
    """Fill the (taps * _KMER_COUNT, lanes) `table` from (positions, 5 bases, lanes) `weight`."""
    position_count, _, lanes = weight.shape
    for tap in range(position_count // 4):
        offset = tap * 20 * lanes
        for prefix in range(25):
            first = load(weight, offset + prefix // 5 * lanes, _ROW_BYTES)
            second = load(weight, offset + (5 + prefix % 5) * lanes, _ROW_BYTES)
            for suffix in range(25):
                third = load(weight, offset + (10 + suffix // 5) * lanes, _ROW_BYTES)
                fourth = load(weight, offset + (15 + suffix % 5) * lanes, _ROW_BYTES)
                row = tap * _KMER_COUNT + _KMER_ROWS[prefix * 25 + suffix]
                store(table, row * lanes, (first + second) + (third + fourth))


@kernel
def _compute_kmer_offsets(
    codes: DnaArray, left_padding: int, position_count: int, lanes: int
) -> IndexArray:
    """Return the (sequences, positions) offset of each padded position's 4-mer in a tap's table."""
    offsets = np.empty((len(codes), position_count), np.uint32)
    bases = np.full(max(position_count + 3, left_padding + codes.shape[1]), 4, np.uint32)
    for sequence in range(len(codes)):
        for i in range(codes.shape[1]):
            bases[np.uint64(left_padding + i)] = BASE_INDEX[codes[sequence, i]]
        for i in range(position_count):
            kmer = ((bases[i] * 5 + bases[i + 1]) * 5 + bases[i + 2]) * 5 + bases[i + 3]
            offsets[sequence, i] = _KMER_ROWS[np.uint64(kmer)] * lanes
    return offsets


@kernel
def _scan_sequences(
    codes: DnaArray,
    blocks: Array,
    scale: FloatArray,
    bias: FloatArray,
    left_padding: int,
    pool_size: int,
    taps: tuple[int, ...],
    output: Array,
    argmax: IndexArray,
) -> None:
    """Fill `output` and `argmax`. `taps` is a tuple so that its loop is unrolled when compiled."""
    lanes = _ROW_BYTES // blocks.itemsize
    sequence_count, pool_count, channel_count = output.shape
    kmer_offsets = _compute_kmer_offsets(
        codes, left_padding, pool_count * pool_size + 4 * len(taps), lanes
    )
    table = allocate_aligned(len(taps) * _KMER_COUNT, _ROW_BYTES // 4).view(blocks.dtype)
    zeros = load(table, 0, _ROW_BYTES)
    for block in range(len(blocks)):
        _fill_table(blocks[block], table)
        first_channel = min(block * lanes, channel_count - lanes)
        for sequence in range(sequence_count):
            offsets = kmer_offsets[sequence]
            for pool in range(pool_count):
                output_offset = (sequence * pool_count + pool) * channel_count + first_channel
                prefetch_offset = output_offset + 4 * channel_count
                prefetch(output, prefetch_offset)
                prefetch(output, prefetch_offset + lanes // 2)
                prefetch(argmax, prefetch_offset)
                maximum = max_step = zeros
                for step in range(pool_size):
                    position = pool * pool_size + step
                    total = load(table, offsets[np.uint64(position)], _ROW_BYTES)
                    for tap in range(1, len(taps)):
                        start = tap * _KMER_COUNT * lanes + offsets[np.uint64(position + 4 * tap)]
                        total = total + load(table, start, _ROW_BYTES)
                    maximum, max_step = update_argmax(
                        maximum if step else total, max_step, total, step
                    )
                scales = load_floats(scale, first_channel, maximum)
                biases = load_floats(bias, first_channel, maximum)
                values, indices = _apply_relu(maximum, max_step, scales, biases)
                store_floats(output, output_offset, values, None)
                store(argmax, output_offset, indices)


def _pack_weights(weight: FloatArray, lanes: int, quantize: bool) -> tuple[Array, FloatArray]:
    """Return the weights as (blocks, positions, 5 bases, lanes), and each channel's scale.

    The last block ends at the last channel, so it may overlap the previous block.
    """
    channel_count, _, width = weight.shape
    scale: FloatArray = np.ones(channel_count, np.float32)
    if quantize:
        # int16 must hold the largest possible response, plus a rounding error per position.
        max_response = np.maximum(abs(weight).max(1).sum(1), np.float32(1e-30))
        scale = max_response / np.float32(32767 - width)
        with np.errstate(invalid="ignore"):  # A non-finite weight propagates through its scale.
            weight = np.rint(weight / scale[:, None, None]).astype(np.int16)
    padded = np.zeros((4 * math.ceil(width / 4), 5, channel_count), weight.dtype)
    padded[:width, :4] = weight.T
    starts = [*range(0, channel_count - lanes, lanes), channel_count - lanes]
    return np.stack([padded[:, :, start : start + lanes] for start in starts]), scale


def scan_forward(
    codes: DnaArray,
    weight: FloatArray,
    bias: FloatArray,
    left_padding: int,
    pool_size: int,
    pool_count: int,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, IndexArray]:
    """Return the (sequences, pools, channels) outputs, and their uint8 argmax within each pool."""
    channel_count = len(weight)
    lanes = _ROW_BYTES // dtype.itemsize
    if channel_count < lanes:
        weight = np.resize(weight, (lanes, *weight.shape[1:]))
        bias = np.resize(bias, lanes)
    blocks, scale = _pack_weights(weight, lanes, dtype == torch.bfloat16)
    taps = tuple(range(blocks.shape[1] // 4))
    output = allocate_pooled_tensor((len(codes), pool_count, len(weight)), dtype)
    values = to_numpy(output)
    argmax = to_numpy(allocate_pooled_tensor(output.shape, torch.uint8))

    def scan_rows(rows: slice) -> None:
        _scan_sequences(
            codes[rows],
            blocks,
            scale,
            bias,
            left_padding,
            pool_size,
            taps,
            values[rows],
            argmax[rows],
        )

    # Tasks are large, because every task builds the full table in its core's cache.
    task_size = math.ceil(len(codes) / (2 * parallel.get_thread_count()))
    parallel.map_parallel(scan_rows, parallel.split_range(len(codes), task_size))
    return (
        output[:, :, :channel_count].contiguous(),
        np.ascontiguousarray(argmax[:, :, :channel_count]),
    )


_BACKWARD_TASK_SIZE = 5  # sequences; constant, so that sums do not depend on the thread count
_POSITIONS_PER_REGISTER = 4 if is_avx2_only() else 8
_POSITIONS_PER_TILE = 600 if is_avx2_only() else 400  # a tile's copies fit in the L1 cache
_LANES = 2 * _POSITIONS_PER_REGISTER
_MAX_REGISTERS = 5  # of positions per pass; each needs two accumulators
_ONE_HOT = (np.arange(16)[:, None] >> np.arange(4) & 1).astype(np.float32)
_DIFFERENCES = _ONE_HOT[:, ::2] - _ONE_HOT[:, 1::2]  # (A - C, G - T), indexed by DNA code


@intrinsic
def _accumulate_rows(
    _: Any, output: Any, source: Any, starts: Any, factors: Any, row_count: Any, registers: Any
) -> Any:
    """Add sum(factors[row] * source[starts[row] :]) to output[0].

    output[1] gets the same sum over abs(source). Each row spans len(registers) registers.
    """
    vector_type = ir.VectorType(ir.FloatType(), _LANES)
    lanes = range(0, len(registers) * _LANES, _LANES)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        def call_llvm(name: str, *vectors: Any) -> Any:
            return emit_call(builder, f"llvm.{name}.v{_LANES}f32", vector_type, *vectors)

        target, values, row_starts, row_factors = unpack_operands(
            context, builder, (output, source, starts, factors), args
        )
        accumulators = {
            (plane, lane): cgutils.alloca_once_value(
                builder, target.load(vector_type, plane, lane=lane)
            )
            for plane, lane in product((0, 1), lanes)
        }
        with cgutils.for_range(builder, args[4]) as loop:
            start = builder.zext(row_starts.load(ir.IntType(32), loop.index), cgutils.intp_t)
            factor = emit_broadcast(
                builder, row_factors.load(vector_type.element, loop.index), vector_type
            )
            for lane in lanes:
                signed = values.load(vector_type, start, lane=lane)
                for plane, row in enumerate([signed, call_llvm("fabs", signed)]):
                    total = accumulators[plane, lane]
                    builder.store(call_llvm("fmuladd", row, factor, builder.load(total)), total)
        for (plane, lane), total in accumulators.items():
            target.store(builder.load(total), plane, lane=lane)

    return types.void(output, source, starts, factors, types.intp, registers), emit


@kernel
def _accumulate_gradients(
    codes: DnaArray,
    grad_output: Array,
    argmax: IndexArray,
    left_padding: int,
    pool_size: int,
    registers: tuple[int, ...],
    sums: FloatArray,
    grad_bias: FloatArray,
) -> None:
    """Add to `grad_bias`, and to the (2, channels, 2 * padded width) signed and absolute `sums`."""
    sequence_count, pool_count, channel_count = grad_output.shape
    width = sums.shape[2] // 2
    pools_per_tile = max(_POSITIONS_PER_TILE // pool_size, 1)
    # There is one copy of the tile per offset within a register, so no load crosses a cache line.
    copy_size = (pools_per_tile * pool_size + width + 7) // 8 * 16
    copies = allocate_aligned(_POSITIONS_PER_REGISTER, copy_size).view(np.float32)
    position_count = max(pool_count * pool_size, left_padding + codes.shape[1])
    differences = np.zeros((position_count + copy_size + _POSITIONS_PER_REGISTER, 2), np.float32)
    gradients = np.empty((pools_per_tile, channel_count), np.float32)
    starts = np.empty((pools_per_tile, channel_count), np.uint32)
    for sequence in range(sequence_count):
        for i in range(codes.shape[1]):
            encoded = load(_DIFFERENCES, 2 * (codes[sequence, i] & 15), 8)
            store(differences, 2 * (left_padding + i), encoded)
        for first_pool in range(0, pool_count, pools_per_tile):
            tile_pools = min(pools_per_tile, pool_count - first_pool)
            for offset in range(_POSITIONS_PER_REGISTER):
                source = 2 * (first_pool * pool_size + offset)
                for i in range(0, copy_size, 16):
                    store(copies, offset * copy_size + i, load(differences, source + i, 64))
            for pool in range(tile_pools):
                pool_grad = grad_output[sequence, first_pool + pool]
                pool_argmax = argmax[sequence, first_pool + pool]
                for channel in range(channel_count):
                    is_active = pool_argmax[channel] != INACTIVE
                    position = np.uint32(pool * pool_size + pool_argmax[channel] * is_active)
                    copy = np.uint32(position & (_POSITIONS_PER_REGISTER - 1))
                    starts[pool, channel] = copy * np.uint32(copy_size) + (position - copy) * 2
                    gradients[pool, channel] = to_float32(pool_grad[channel]) * np.float32(
                        is_active
                    )
                for channel in range(channel_count):
                    grad_bias[channel] += gradients[pool, channel]
            for channel in range(channel_count):
                row_starts = (starts, channel, channel_count)
                factors = (gradients, channel, channel_count)
                for column in range(0, 2 * width, len(registers) * _LANES):
                    output = (sums, 2 * channel * width + column, 2 * channel_count * width)
                    _accumulate_rows(
                        output, (copies, column, 1), row_starts, factors, tile_pools, registers
                    )


def scan_backward(
    codes: DnaArray,
    grad_output: Array,
    argmax: IndexArray,
    left_padding: int,
    pool_size: int,
    width: int,
) -> tuple[FloatArray, FloatArray]:
    """Return the gradients of the (channels, 4, width) weights and of the biases."""
    channel_count = grad_output.shape[2]
    tasks = parallel.split_range(len(codes), _BACKWARD_TASK_SIZE)
    pass_count = math.ceil(width / (_MAX_REGISTERS * _POSITIONS_PER_REGISTER))
    registers = tuple(range(math.ceil(width / (pass_count * _POSITIONS_PER_REGISTER))))
    shape = (len(tasks), 2, channel_count, pass_count * len(registers) * _LANES)
    sums = to_numpy(allocate_pooled_tensor(shape, torch.float32))
    bias_sums = np.zeros((len(tasks), channel_count), np.float32)

    def run_task(index: int) -> None:
        rows = tasks[index]
        sums[index] = 0
        inputs = codes[rows], grad_output[rows], argmax[rows]
        _accumulate_gradients(
            *inputs, left_padding, pool_size, registers, sums[index], bias_sums[index]
        )

    parallel.map_parallel(run_task, range(len(tasks)))
    signed, absolute = sums.sum(0).reshape(2, channel_count, -1, 2)[:, :, :width].swapaxes(2, 3)
    grad_weight = np.empty((channel_count, 4, width), np.float32)
    grad_weight[:, ::2] = (absolute + signed) / 2
    grad_weight[:, 1::2] = (absolute - signed) / 2
    return grad_weight, bias_sums.sum(0)


class NumbaScan(torch.autograd.Function):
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
        bases = to_numpy(codes.contiguous())
        output, argmax = scan_forward(
            bases, to_numpy(weight), to_numpy(bias), left_padding, pool_size, pool_count, dtype
        )
        ctx.saved = bases, argmax, left_padding, pool_size, weight.shape[2]
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        bases, argmax, left_padding, pool_size, width = ctx.saved
        grad_output = to_numpy(grad_outputs[0].contiguous())
        gradients = scan_backward(bases, grad_output, argmax, left_padding, pool_size, width)
        return None, *map(torch.from_numpy, gradients), None, None, None, None
