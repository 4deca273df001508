"""The LLVM instructions for each primitive of a formula, on scalars or vectors alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from mlrt_ops.core.dtypes import BOOL, F64, DType
from mlrt_ops.core.scalar_expr import Node
from mlrt_ops.cpu.llvm.builder import BIT, I32, FunctionBuilder, Int, Value, Variable

_BYTE = ir.IntType(8)
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"}
_SIGNED_OPS = {"and": "and_", "or": "or_", "shr": "ashr", "quotient": "sdiv"}
_UNSIGNED_OPS = _SIGNED_OPS | {"shr": "lshr", "quotient": "udiv"}


def element(dtype: DType) -> Value:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return BIT if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def _wide(scalar: Value, lanes: int | None) -> Value:
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def lanes_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def load(
    code: FunctionBuilder, address: Int, dtype: DType, lanes: int | None, mask: Value = None
) -> Value:
    if dtype != BOOL:
        return code.load(address, _wide(element(dtype), lanes), mask)
    stored = code.load(address, _wide(_BYTE, lanes), mask)
    return code.ir.icmp_unsigned("!=", stored, stored.type(None))


def store(
    code: FunctionBuilder, address: Int, dtype: DType, value: Value, mask: Value = None
) -> None:
    if dtype == BOOL:
        value = code.ir.zext(value, _wide(_BYTE, lanes_of(value)))
    code.store(address, value, mask)


def _lane_addresses(address: Int, stride: Int, lanes: int, count: Int | None) -> list[Int]:
    """Lanes from `count` on repeat the last address."""
    return [
        address + stride * (at if count is None else (count - 1).min(at)) for at in range(lanes)
    ]


def gather(
    code: FunctionBuilder, address: Int, stride: Int, dtype: DType, lanes: int, count: Int | None
) -> Value:
    vector = _wide(element(dtype), lanes)(None)
    for lane, each in enumerate(_lane_addresses(address, stride, lanes, count)):
        vector = code.ir.insert_element(vector, load(code, each, dtype, None), I32(lane))
    return vector


def scatter(
    code: FunctionBuilder, address: Int, stride: Int, dtype: DType, value: Value, count: Int | None
) -> None:
    # Backwards, so that the last real lane overwrites those past it.
    for lane, each in [*enumerate(_lane_addresses(address, stride, value.type.count, count))][::-1]:
        store(code, each, dtype, code.ir.extract_element(value, I32(lane)))


def any_of(code: FunctionBuilder, conditions: Value) -> Value:
    lanes = lanes_of(conditions)
    mask = conditions if lanes is None else code.ir.bitcast(conditions, ir.IntType(lanes))
    return code.ir.icmp_unsigned("!=", mask, mask.type(0))


def _by_library(
    code: FunctionBuilder, name: str, dtype: DType, rare: Value, x: Value, usual: Value
) -> Value:
    lanes, result = lanes_of(x), Variable(code, usual)
    with code.ir.if_then(any_of(code, rare), likely=False):
        wide = convert(code, x, dtype, F64)
        buffer = code.address_of(code.stack(wide.type))
        code.store(buffer, wide)
        with code.range(buffer, buffer + 8 * (lanes or 1), 8) as lane:
            code.store(lane, code.call(name, element(F64), code.load(lane, element(F64))))
        exact = convert(code, code.load(buffer, wide.type), F64, dtype)
        result.set(code.ir.select(rare, exact, usual))
    return result.get()


def convert(code: FunctionBuilder, x: Value, source: DType, target: DType) -> Value:
    type = _wide(element(target), lanes_of(x))
    if source.kind == "f" and target.kind != "f":
        # As a C compiler does it for NumPy, so that what is out of range comes out the same.
        whole = code.ir.fptosi(x, _wide(ir.IntType(max(32, 8 * target.itemsize)), lanes_of(x)))
        return code.ir.trunc(whole, type)
    if source.kind == "f":
        return (code.ir.fpext if target.itemsize > source.itemsize else code.ir.fptrunc)(x, type)
    if target.kind == "f":
        return (code.ir.sitofp if source.kind == "i" else code.ir.uitofp)(x, type)
    if target.itemsize < source.itemsize:
        return code.ir.trunc(x, type)
    return (code.ir.sext if source.kind == "i" else code.ir.zext)(x, type)


def emit(code: FunctionBuilder, node: Node, args: Sequence[Value], operand: DType) -> Value:
    """One node, whose first argument has the dtype `operand`. No flag relaxes IEEE rules."""
    op, _, dtype, detail = node
    builder = code.ir
    if op == "literal":
        return element(dtype)(np.frombuffer(detail, dtype)[0].item())
    if op == "select":
        return builder.select(*args)
    if op == "library":
        return _by_library(code, detail, dtype, *args)
    if op == "cast":
        return convert(code, args[0], operand, dtype)
    if op == "bits":
        return builder.bitcast(args[0], _wide(element(dtype), lanes_of(args[0])))
    if op[0] in "<>=!":
        if operand.kind == "f":
            return (builder.fcmp_unordered if op == "!=" else builder.fcmp_ordered)(op, *args)
        return (builder.icmp_signed if operand.kind == "i" else builder.icmp_unsigned)(op, *args)
    if dtype.kind == "f":
        if op in ("add", "sub", "mul", "div", "neg"):
            return getattr(builder, f"f{op}")(*args)
        return code.intrinsic(_INTRINSICS.get(op, op), *args)
    if op == "abs":
        return code.intrinsic("abs", args[0], BIT(0)) if dtype.kind == "i" else args[0]
    if op == "neg":
        return builder.sub(args[0].type(None), args[0])
    names = _SIGNED_OPS if dtype.kind == "i" else _UNSIGNED_OPS
    return getattr(builder, names.get(op, op))(*args)
