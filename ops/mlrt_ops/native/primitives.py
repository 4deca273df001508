"""The LLVM instructions for each primitive of a formula, on scalars or vectors alike."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from mlrt_ops.dtypes import BOOL, DType
from mlrt_ops.formula import Node
from mlrt_ops.native.loops import BIT, Code, Int, Value

_BYTE = ir.IntType(8)
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"}
_INTEGER_OPS = {"and": "and_", "or": "or_", "shr": "ashr"}


def element(dtype: DType) -> Value:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return BIT if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


def _wide(scalar: Value, lanes: int | None) -> Value:
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def lanes_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def load(code: Code, address: Int, dtype: DType, lanes: int | None, mask: Value = None) -> Value:
    if dtype != BOOL:
        return code.load(address, _wide(element(dtype), lanes), mask)
    stored = code.load(address, _wide(_BYTE, lanes), mask)
    return code.ir.icmp_unsigned("!=", stored, stored.type(None))


def store(code: Code, address: Int, dtype: DType, value: Value, mask: Value = None) -> None:
    if dtype == BOOL:
        value = code.ir.zext(value, _wide(_BYTE, lanes_of(value)))
    code.store(address, value, mask)


def convert(code: Code, x: Value, source: DType, target: DType) -> Value:
    type = _wide(element(target), lanes_of(x))
    if source.kind == "f":
        return (code.ir.fpext if target.itemsize > source.itemsize else code.ir.fptrunc)(x, type)
    if target.kind == "f":
        return (code.ir.sitofp if source.kind == "i" else code.ir.uitofp)(x, type)
    if target.itemsize < source.itemsize:
        return code.ir.trunc(x, type)
    return (code.ir.sext if source.kind == "i" else code.ir.zext)(x, type)


def emit(code: Code, node: Node, args: Sequence[Value], operand: DType) -> Value:
    """One node, whose first argument has the dtype `operand`. No flag relaxes IEEE rules."""
    op, _, dtype, detail = node
    builder = code.ir
    if op == "literal":
        return element(dtype)(np.frombuffer(detail, dtype)[0].item())
    if op == "select":
        return builder.select(*args)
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
    return getattr(builder, _INTEGER_OPS.get(op, op))(*args)
