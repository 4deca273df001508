"""The LLVM instructions for each primitive of a scalar expression, on scalars or vectors alike.

`lanes` is None for a scalar. A bool is one bit in a register, and one byte in memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from mlrt_ops.core.dtypes import BOOL, F64, DType
from mlrt_ops.core.scalar_expr import Node
from mlrt_ops.cpu.llvm.builder import BIT, I32, I64, FunctionBuilder, Int, Value, Variable
from mlrt_ops.cpu.microkernels import vector_unit

_BYTE = ir.IntType(8)
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"}
_SIGNED_OPS = {"and": "and_", "or": "or_", "shr": "ashr", "quotient": "sdiv"}
_UNSIGNED_OPS = _SIGNED_OPS | {"shr": "lshr", "quotient": "udiv"}


def element_type(dtype: DType) -> Value:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return BIT if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def _vector_type(scalar: Value, lanes: int | None) -> Value:
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def _lanes_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def load(
    fn: FunctionBuilder, address: Int, dtype: DType, lanes: int | None, mask: Value = None
) -> Value:
    if dtype != BOOL:
        return fn.load(address, _vector_type(element_type(dtype), lanes), mask)
    stored = fn.load(address, _vector_type(_BYTE, lanes), mask)
    return fn.ir.icmp_unsigned("!=", stored, stored.type(None))


def store(
    fn: FunctionBuilder, address: Int, dtype: DType, value: Value, mask: Value = None
) -> None:
    if dtype == BOOL:
        value = fn.ir.zext(value, _vector_type(_BYTE, _lanes_of(value)))
    fn.store(address, value, mask)


def _lane_addresses(address: Int, stride: Int, lanes: int, count: Int | None) -> list[Int]:
    """Each lane's address. Lanes from `count` on repeat the last valid one, so none faults."""
    return [
        address + stride * (lane if count is None else (count - 1).min(lane))
        for lane in range(lanes)
    ]


def load_strided(
    fn: FunctionBuilder, address: Int, stride: Int, dtype: DType, lanes: int, count: Int | None
) -> Value:
    """Loads a vector element by element. `count` is the number of valid lanes, or None for all."""
    vector = _vector_type(element_type(dtype), lanes)(None)
    for lane, lane_address in enumerate(_lane_addresses(address, stride, lanes, count)):
        vector = fn.ir.insert_element(vector, load(fn, lane_address, dtype, None), I32(lane))
    return vector


def store_strided(
    fn: FunctionBuilder, address: Int, stride: Int, dtype: DType, value: Value, count: Int | None
) -> None:
    """Stores a vector element by element. `count` is the number of valid lanes, or None for all."""
    # Backwards, so that the last real lane overwrites those past it.
    addresses = _lane_addresses(address, stride, value.type.count, count)
    for lane, lane_address in reversed(list(enumerate(addresses))):
        store(fn, lane_address, dtype, fn.ir.extract_element(value, I32(lane)))


def any_lane(fn: FunctionBuilder, conditions: Value) -> Value:
    lanes = _lanes_of(conditions)
    mask = conditions if lanes is None else fn.ir.bitcast(conditions, ir.IntType(lanes))
    return fn.ir.icmp_unsigned("!=", mask, mask.type(0))


def extreme(fn: FunctionBuilder, a: Value, b: Value, is_max: bool) -> Value:
    """The maximum or the minimum of two floats, which is NaN if either is."""
    b_wins = fn.ir.fcmp_ordered(">" if is_max else "<", b, a)
    return fn.ir.select(fn.ir.or_(b_wins, fn.ir.fcmp_unordered("!=", b, b)), b, a)


def _patch_with_libm(
    fn: FunctionBuilder, name: str, dtype: DType, rare: Value, x: Value, usual: Value
) -> Value:
    """`usual`, but for the lanes where `rare` holds, which get the C function `name` of `x`."""
    lanes, result = _lanes_of(x), Variable(fn, usual)
    with fn.ir.if_then(any_lane(fn, rare), likely=False):
        wide = convert(fn, x, dtype, F64)
        buffer = fn.address_of(fn.stack(wide.type))
        fn.store(buffer, wide)
        with fn.range(buffer, buffer + 8 * (lanes or 1), 8) as lane:
            fn.store(lane, fn.call(name, element_type(F64), fn.load(lane, element_type(F64))))
        exact = convert(fn, fn.load(buffer, wide.type), F64, dtype)
        result.set(fn.ir.select(rare, exact, usual))
    return result.get()


def convert(fn: FunctionBuilder, x: Value, source: DType, target: DType) -> Value:
    """Casts as NumPy's `astype` does. `target` is not bool."""
    type = _vector_type(element_type(target), _lanes_of(x))
    if source.kind == "f" and target.kind != "f":
        # As a C compiler does it for NumPy, so that what is out of range comes out the same.
        integer = fn.ir.fptosi(
            x, _vector_type(ir.IntType(max(32, 8 * target.itemsize)), _lanes_of(x))
        )
        return fn.ir.trunc(integer, type)
    if source.kind == "f":
        return (fn.ir.fpext if target.itemsize > source.itemsize else fn.ir.fptrunc)(x, type)
    if target.kind == "f":
        return (fn.ir.sitofp if source.kind == "i" else fn.ir.uitofp)(x, type)
    if target.itemsize < source.itemsize:
        return fn.ir.trunc(x, type)
    return (fn.ir.sext if source.kind == "i" else fn.ir.zext)(x, type)


def emit(fn: FunctionBuilder, node: Node, args: Sequence[Value], operand_dtype: DType) -> Value:
    """Emits one node, whose first argument has `operand_dtype`. No flag relaxes IEEE rules."""
    op, _, dtype, detail = node
    builder = fn.ir
    if op == "literal":
        return element_type(dtype)(np.frombuffer(detail, dtype)[0].item())
    if op == "select":
        return builder.select(*args)
    if op == "library":
        return _patch_with_libm(fn, detail, dtype, *args)
    if op == "cast":
        return convert(fn, args[0], operand_dtype, dtype)
    if op == "bits":
        return builder.bitcast(args[0], _vector_type(element_type(dtype), _lanes_of(args[0])))
    if op == "mul_q31":
        return _multiply_q31(fn, *args)
    if op[0] in "<>=!":
        return _compare(fn, op, args, operand_dtype)
    return _arithmetic(fn, op, args, dtype)


def _multiply_q31(fn: FunctionBuilder, a: Value, b: Value) -> Value:
    builder, lanes = fn.ir, _lanes_of(a)
    # x86 multiplies the even lanes in place, where widening them all would take many shuffles.
    in_place = lanes is not None and lanes % 2 == 0 and vector_unit().is_x86
    wide = _vector_type(I64, lanes // 2 if lanes and in_place else lanes)

    def rounded_product(x: Value, y: Value) -> Value:
        return builder.add(builder.mul(x, y), wide(1 << 30))

    if not (lanes and in_place):
        product = rounded_product(builder.sext(a, wide), builder.sext(b, wide))
        return builder.trunc(builder.lshr(product, wide(31)), a.type)
    pairs = [builder.bitcast(x, wide) for x in (a, b)]
    even = rounded_product(*(builder.ashr(builder.shl(x, wide(32)), wide(32)) for x in pairs))
    odd = rounded_product(*(builder.ashr(x, wide(32)) for x in pairs))
    halves = builder.lshr(even, wide(31)), builder.shl(odd, wide(1))
    blend = ir.VectorType(I32, lanes)([lane + lane % 2 * lanes for lane in range(lanes)])
    return builder.shuffle_vector(*(builder.bitcast(x, a.type) for x in halves), blend)


def _compare(fn: FunctionBuilder, op: str, args: Sequence[Value], dtype: DType) -> Value:
    if dtype.kind == "f":  # Only != is true of a NaN.
        return (fn.ir.fcmp_unordered if op == "!=" else fn.ir.fcmp_ordered)(op, *args)
    return (fn.ir.icmp_signed if dtype.kind == "i" else fn.ir.icmp_unsigned)(op, *args)


def _arithmetic(fn: FunctionBuilder, op: str, args: Sequence[Value], dtype: DType) -> Value:
    builder = fn.ir
    if dtype.kind == "f":
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, f"f{op}")(*args)
        return fn.intrinsic(_INTRINSICS.get(op, op), *args)
    if op == "abs":
        return fn.intrinsic("abs", args[0], BIT(0)) if dtype.kind == "i" else args[0]
    if op == "neg":
        return builder.sub(args[0].type(None), args[0])
    names = _SIGNED_OPS if dtype.kind == "i" else _UNSIGNED_OPS
    return getattr(builder, names.get(op, op))(*args)
