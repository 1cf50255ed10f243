"""Numba intrinsics for matrix products on tiles whose accumulators stay in registers.

The float32 tiles are sized for AVX2. The bfloat16 tiles are sized for AVX-512, whose dot product
instruction multiplies adjacent pairs of values, so one step there reads a pair.

An array argument is an operand: a tuple of a contiguous array, the offset of the first element,
and one stride per axis. No intrinsic checks bounds.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from epitool.runtime.simd import emit_broadcast, emit_call, emit_prefetch

# The accumulators take 16 of AVX-512's 32 registers.
BF16_LANES = 16
BF16_HEIGHT = 8
BF16_WIDTH = 32
# The accumulators take 10 of AVX2's 16 registers.
FP32_LANES = 8
FP32_HEIGHT = 5
FP32_WIDTH = 16
DOT_ROWS = 2

_FLOAT = ir.FloatType()
_FP32_VECTOR = ir.VectorType(_FLOAT, FP32_LANES)
_BF16_VECTOR = ir.VectorType(ir.IntType(16), BF16_WIDTH)
_BF16_PAIR_VECTOR = ir.VectorType(ir.IntType(32), BF16_LANES)


class Operand:
    """Emits the loads and stores for one operand tuple."""

    def __init__(self, context: Any, builder: Any, tuple_type: Any, value: Any) -> None:
        array_type = tuple_type[0]
        array, *integers = cgutils.unpack_tuple(builder, value)
        offset, *self._strides = (
            context.cast(builder, integer, integer_type, types.intp)
            for integer, integer_type in zip(integers, tuple_type[1:])
        )
        self.dtype = array_type.dtype
        self._builder = builder
        data = context.make_array(array_type)(context, builder, array).data
        self._data = builder.gep(data, [offset])

    def get_address(self, value_type: Any, *indices: Any, lane: int = 0) -> Any:
        builder = self._builder
        offset = cgutils.intp_t(lane)
        for stride, index in zip(self._strides, indices):
            index = cgutils.intp_t(index) if isinstance(index, int) else index
            offset = builder.add(offset, builder.mul(stride, index))
        return builder.bitcast(builder.gep(self._data, [offset]), value_type.as_pointer())

    def load(self, value_type: Any, *indices: Any, lane: int = 0) -> Any:
        return self._builder.load(self.get_address(value_type, *indices, lane=lane), align=1)

    def store(self, value: Any, *indices: Any, lane: int = 0) -> None:
        self._builder.store(value, self.get_address(value.type, *indices, lane=lane), align=1)


def unpack_operands(context: Any, builder: Any, tuple_types: Any, values: Any) -> list[Operand]:
    return [
        Operand(context, builder, tuple_type, value)
        for tuple_type, value in zip(tuple_types, values)
    ]


def _load_bf16(builder: Any, operand: Operand, row: int) -> Any:
    """Load BF16_WIDTH values as bfloat16, rounding them if the operand is float32."""
    if operand.dtype != types.float32:
        return operand.load(_BF16_VECTOR, row)
    vector_type = ir.VectorType(_FLOAT, BF16_LANES)
    low, high = (operand.load(vector_type, row, lane=lane) for lane in (0, BF16_LANES))
    return emit_call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BF16_VECTOR, high, low)


def _add_product(builder: Any, accumulator: Any, left: Any, right: Any) -> None:
    """Add left * right to the vector that `accumulator` points to."""
    total = builder.load(accumulator)
    if left.type == _BF16_PAIR_VECTOR:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        arguments = (total, left, right)
    else:
        name = f"llvm.fmuladd.v{FP32_LANES}f32"
        arguments = (left, right, total)
    builder.store(emit_call(builder, name, total.type, *arguments), accumulator)


@intrinsic
def multiply_tile(
    _: Any, left: Any, right: Any, output: Any, step_count: Any, accumulate: Any, prefetches: Any
) -> Any:
    """Write, or add if `accumulate`, sum(left[row, step] * right[step, column]) to `output`.

    The tile has the HEIGHT and WIDTH of its dtype. Each step also prefetches element [step] of
    every operand in `prefetches`.
    """
    is_fp32 = left[0].dtype == types.float32
    vector_type = _FP32_VECTOR if is_fp32 else _BF16_PAIR_VECTOR
    height = FP32_HEIGHT if is_fp32 else BF16_HEIGHT
    lanes = range(0, FP32_WIDTH if is_fp32 else BF16_WIDTH, vector_type.count)
    zeros = ir.VectorType(_FLOAT, vector_type.count)(None)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        a, b, c = unpack_operands(context, builder, (left, right, output), args)
        prefetch_values = cgutils.unpack_tuple(builder, args[5])
        prefetch_operands = unpack_operands(context, builder, prefetches, prefetch_values)
        indices = product(range(height), lanes)
        accumulators = {index: cgutils.alloca_once_value(builder, zeros) for index in indices}
        with builder.if_then(args[4]):
            for (row, lane), accumulator in accumulators.items():
                builder.store(c.load(zeros.type, row, lane=lane), accumulator)
        with cgutils.for_range(builder, args[3]) as loop:
            for operand in prefetch_operands:
                emit_prefetch(builder, operand.get_address(ir.IntType(8), loop.index))
            columns = {lane: b.load(vector_type, loop.index, lane=lane) for lane in lanes}
            for row in range(height):
                scalar = a.load(vector_type.element, row, loop.index)
                factor = emit_broadcast(builder, scalar, vector_type)
                for lane, column in columns.items():
                    _add_product(builder, accumulators[row, lane], column, factor)
        for (row, lane), accumulator in accumulators.items():
            c.store(builder.load(accumulator), row, lane=lane)

    return types.void(left, right, output, types.intp, types.boolean, prefetches), emit


@intrinsic
def compute_dot_tile(_: Any, left: Any, right: Any, output: Any, step_count: Any) -> Any:
    """Write sum(dot(left[row, step], right[column, step])) to `output`, in float32.

    The tile has DOT_ROWS rows and FP32_HEIGHT columns, and a step reads FP32_LANES elements.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        a, b, c = unpack_operands(context, builder, (left, right, output), args)
        zeros = _FP32_VECTOR(None)
        indices = product(range(DOT_ROWS), range(FP32_HEIGHT))
        accumulators = {index: cgutils.alloca_once_value(builder, zeros) for index in indices}
        with cgutils.for_range(builder, args[3]) as loop:
            rows = [a.load(_FP32_VECTOR, row, loop.index) for row in range(DOT_ROWS)]
            for column in range(FP32_HEIGHT):
                factor = b.load(_FP32_VECTOR, column, loop.index)
                for row, values in enumerate(rows):
                    _add_product(builder, accumulators[row, column], values, factor)
        name = f"llvm.vector.reduce.fadd.v{FP32_LANES}f32"
        for (row, column), accumulator in accumulators.items():
            lanes = builder.load(accumulator)
            result = emit_call(builder, name, _FLOAT, _FLOAT(-0.0), lanes, fastmath=["reassoc"])
            c.store(result, row, lane=column)

    return types.void(left, right, output, types.intp), emit


@intrinsic
def interleave_rows(_: Any, source: Any, target: Any) -> Any:
    """Interleave two rows of BF16_WIDTH values into one row of bfloat16 pairs."""
    order = [column + row * BF16_WIDTH for column in range(BF16_WIDTH) for row in (0, 1)]
    shuffle = ir.VectorType(ir.IntType(32), len(order))(order)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows, pairs = unpack_operands(context, builder, (source, target), args)
        upper, lower = (_load_bf16(builder, rows, row) for row in (0, 1))
        pairs.store(builder.shuffle_vector(upper, lower, shuffle))

    return types.void(source, target), emit


@intrinsic
def transpose_tile(_: Any, source: Any, target: Any) -> Any:
    """Transpose a (BF16_LANES, BF16_LANES) tile of bfloat16 pairs."""
    half = BF16_LANES // 2
    # One shuffle interleaves the first halves of two vectors, and the other their second halves.
    shuffles = [
        _BF16_PAIR_VECTOR([start + lane // 2 + lane % 2 * BF16_LANES for lane in range(BF16_LANES)])
        for start in (0, half)
    ]

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        source_tile, target_tile = unpack_operands(context, builder, (source, target), args)
        rows = [
            builder.bitcast(_load_bf16(builder, source_tile, row), _BF16_PAIR_VECTOR)
            for row in range(BF16_LANES)
        ]
        for _ in range(half.bit_length()):
            rows = [
                builder.shuffle_vector(upper, lower, shuffle)
                for upper, lower in zip(rows, rows[half:])
                for shuffle in shuffles
            ]
        for row, vector in enumerate(rows):
            target_tile.store(vector, row)

    return types.void(source, target), emit
