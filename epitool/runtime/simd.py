"""Explicit SIMD for Numba kernels.

Numba's loop vectoriser cannot keep a running sum of table rows in registers. These intrinsics emit
LLVM vectors, which are split to fit whatever registers the processor has. They do no bounds checks.
A uint16 represents a bfloat16. Vectors support + - * and /, also with scalars.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_F32 = ir.FloatType()


def has_cpu_feature(feature: str) -> bool:
    """Check whether Numba's target CPU has `feature`, in LLVM's spelling."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return f"+{feature}" in features.split(",")


def is_avx2_only() -> bool:
    """Check whether the CPU has AVX2 (16 registers of 8 floats) but not AVX-512."""
    return has_cpu_feature("avx2") and has_cpu_feature("fma") and not has_cpu_feature("avx512f")


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _emit_address(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def emit_broadcast(builder: Any, scalar: Any, vector: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), scalar, _I32(0))
    lane_zero = ir.Constant(ir.VectorType(_I32, vector.count), None)
    return builder.shuffle_vector(first, first, lane_zero)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def emit_prefetch(builder: Any, address: Any) -> None:
    read_access = _I32(0)
    l2_locality = _I32(2)
    data_cache = _I32(1)
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, read_access, l2_locality, data_cache
    )


def _get_type_like(value: Any, element: Any) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def _emit_widen(builder: Any, value: Any) -> Any:
    ints = _get_type_like(value, _I32)
    floats = _get_type_like(value, _F32)
    if value.type == floats:
        return value
    return builder.bitcast(builder.shl(builder.zext(value, ints), ints(16)), floats)


def _emit_narrow(builder: Any, floats: Any, dtype: Any, dither: Any = None) -> Any:
    """Convert a float32 vector to `dtype`. See `store_floats`."""
    if dtype == types.float32:
        return floats
    ints = _get_type_like(floats, _I32)
    bits = builder.bitcast(floats, ints)
    if dither is None:
        is_odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))
        dither = builder.add(is_odd, ints(0x7FFF))
    else:
        dither = emit_broadcast(builder, dither, ints)
    halves = builder.bitcast(builder.add(bits, dither), ir.VectorType(_I16, 2 * ints.count))
    return builder.shuffle_vector(halves, halves, ints(list(range(1, 2 * ints.count, 2))))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, size: Any) -> Any:
    """Load `size` bytes from element `offset` of a contiguous array, whatever its shape."""
    vector = Vector(array.dtype, size.literal_value * 8 // array.dtype.bitwidth)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(vector)
        return builder.load(
            _emit_address(context, builder, array, args[0], args[1], llvm_type), align=1
        )

    return vector(array, types.intp, size), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _emit_address(context, builder, array, args[0], args[1], args[2].type)
        builder.store(args[2], address, align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def load_floats(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """Load float32 or bfloat16 as float32. `lanes` is a constant, or a vector of that length."""
    count = lanes.lanes if isinstance(lanes, Vector) else lanes.literal_value

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        llvm_type = context.get_value_type(Vector(array.dtype, count))
        address = _emit_address(context, builder, array, args[0], args[1], llvm_type)
        return _emit_widen(builder, builder.load(address, align=1))

    return Vector(types.float32, count)(array, types.intp, lanes), emit


@intrinsic
def store_floats(_: Any, array: Any, offset: Any, floats: Any, dither: Any) -> Any:
    """Store float32 values. To bfloat16, it rounds half to even if `dither` is None.

    Otherwise it rounds away from zero where that uint32 and the 16 truncated bits sum to a carry.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        values = _emit_narrow(
            builder, args[2], array.dtype, None if dither == types.none else args[3]
        )
        builder.store(
            values, _emit_address(context, builder, array, args[0], args[1], values.type), align=1
        )

    return types.void(array, types.intp, floats, dither), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch element `offset` into the L2 cache. It may be out of bounds."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        emit_prefetch(builder, _emit_address(context, builder, array, args[0], args[1], _I8))

    return types.void(array, types.intp), emit


def _define_operator(
    operation: Callable[[Any, Any], Any], int_instruction: str, float_instruction: str
) -> None:
    """Overload an arithmetic operator for vectors. A multiply and an add may be fused."""

    @intrinsic
    def apply_operator(_: Any, a: Any, b: Any) -> Any:
        vector = a if isinstance(a, Vector) else b

        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            llvm_type = context.get_value_type(vector)
            left, right = (
                arg if arg.type == llvm_type else emit_broadcast(builder, arg, llvm_type)
                for arg in args
            )
            if isinstance(vector.dtype, types.Float):
                return getattr(builder, float_instruction)(left, right, flags=["contract"])
            return getattr(builder, int_instruction)(left, right)

        return vector(*(operand if operand == vector else vector.dtype for operand in (a, b))), emit

    @overload(operation)
    def resolve_overload(a: Any, b: Any) -> Any:
        def call_intrinsic(a: Any, b: Any) -> Any:
            return apply_operator(a, b)

        return call_intrinsic if isinstance(a, Vector) or isinstance(b, Vector) else None


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.truediv, "sdiv", "fdiv")


@intrinsic
def compute_sqrt(_: Any, floats: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return emit_call(builder, f"llvm.sqrt.v{floats.lanes}f32", args[0].type, args[0])

    return floats(floats), emit


@intrinsic
def update_argmax(_: Any, maximum: Any, argmax: Any, candidate: Any, index: Any) -> Any:
    """Select per lane (candidate, index) if candidate > maximum, else (maximum, argmax)."""
    result = types.UniTuple(maximum, 2)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        is_float = isinstance(maximum.dtype, types.Float)
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        is_larger = compare(">", args[2], args[0])
        index = emit_broadcast(builder, args[3], args[1].type)
        selected = [
            builder.select(is_larger, args[2], args[0]),
            builder.select(is_larger, index, args[1]),
        ]
        return context.make_tuple(builder, result, selected)

    return result(maximum, argmax, candidate, maximum.dtype), emit


@intrinsic
def count_at_least(_: Any, count: Any, values: Any, minimum: Any) -> Any:
    """Increment `count` in each lane where the integer `values` is at least `minimum`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        is_at_least = builder.icmp_signed(">=", args[1], args[2])
        return builder.add(args[0], builder.zext(is_at_least, args[0].type))

    return count(count, values, minimum), emit


@intrinsic
def to_float32(_: Any, value: Any) -> Any:
    """Convert a scalar float32 or bfloat16 to float32."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _emit_widen(builder, args[0])

    return types.float32(value), emit
