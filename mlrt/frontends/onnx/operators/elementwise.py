"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import (
    check_same_dtype,
    constant_value,
    dtype,
    rank,
    symbolic_value,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import Dim
from mlrt_ops.kernels import KERNELS

_FLOAT32_MAX = dtypes.limits(dtypes.F32)[1]
# The operators that are a single kernel each.
_UNARY = {
    **{name: f"np.{name.lower()}" for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log")},
    **{name: f"np.{name.lower()}" for name in ("Reciprocal", "Sign", "Sin", "Tanh")},
    **{name: f"np.{name.lower()}" for name in ("Cosh", "Expm1", "IsNaN", "Log1p", "Sinh", "Tan")},
    **{f"A{name}": f"np.arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "BitwiseNot": "np.invert",
    "Round": "np.rint",
    "Neg": "np.negative",
    "Not": "np.logical_not",
}
_BINARY = {
    "Add": "np.add",
    "Sub": "np.subtract",
    "Mul": "np.multiply",
    "And": "np.logical_and",
    "Or": "np.logical_or",
    "Xor": "np.logical_xor",
    **{f"Bitwise{name}": f"np.bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
    "Less": "np.less",
    "LessOrEqual": "np.less_equal",
    "Greater": "np.greater",
    "GreaterOrEqual": "np.greater_equal",
}
_VARIADIC = {"Max": "np.maximum", "Min": "np.minimum", "Sum": "np.add"}
# The kernels that `_is_sum_of_powers` recognises: a power, then sums and scalings in any order.
_MULTIPLY = KERNELS["np.multiply"]
_POWER_KERNELS = {KERNELS["np.square"], KERNELS["np.power"]}
_SUM_KERNELS = {KERNELS["np.sum"], KERNELS["np.mean"], KERNELS["nn.average_pool"]}
_SCALING_KERNELS = {
    _MULTIPLY,
    KERNELS["nn.divide"],
    KERNELS["np.abs"],
    KERNELS["np.reshape"],
    KERNELS["np.squeeze"],
    KERNELS["np.expand_dims"],
}
# Most operators compute narrow floats, such as float16, in float32, and skip the rounding between
# one operator and the next (see `narrow_floats`). These get their inputs rounded to the narrow
# dtype, since a tiny difference in an input can change their result by a whole step.
_DISCONTINUOUS = {
    "Ceil",
    "Floor",
    "Round",
    "Sign",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
}


def _unary(kernel: str, node: Node, x: Value, /) -> Value:
    return node.emit(kernel, x)


def _binary(kernel: str, node: Node, a: Value, b: Value, /) -> Value:
    check_same_dtype(a, b)
    return node.emit(kernel, a, b)


def _variadic(kernel: str, node: Node, first: Value, /, *rest: Value) -> Value:
    return functools.reduce(functools.partial(_binary, kernel, node), rest, first)


for _table, _translator in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _kernel in _table.items():
        operator(_name, float32=_name not in _DISCONTINUOUS)(
            functools.partial(_translator, _kernel)
        )


def _is_sum_of_powers(x: Value) -> bool:
    """Whether `x` is a sum or a mean of squares or other powers, perhaps scaled.

    Exporters spell out `std` and many norms as the root of such a sum. At a row of zeros, the
    gradient through a plain root would be zero times infinity, so `nn.root` is emitted instead.
    """
    is_summed = False
    while (op := x.op) is not None and op.operands:
        is_square = op.definition is _MULTIPLY and op.operands[0] is op.operands[1]
        if is_square or op.definition in _POWER_KERNELS:
            return is_summed
        if op.definition in _SUM_KERNELS:
            is_summed = True
        elif op.definition not in _SCALING_KERNELS:
            break
        # Follow the operand that is not a constant factor.
        x = next((y for y in op.operands if y.constant is None), op.operands[0])
    return False


@operator("Sqrt", float32=True)
def sqrt(node: Node, x: Value) -> Value:
    """Translate Sqrt, as `nn.root` if it is the last step of a norm. See `_is_sum_of_powers`."""
    is_norm = dtypes.is_float(dtype(x)) and _is_sum_of_powers(x)
    return node.emit("nn.root" if is_norm else "np.sqrt", x)


@operator("Erf", float32=True)
def erf(node: Node, x: Value) -> Value:
    # Opset 9 allows integers.
    floats = x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)
    return node.cast(node.emit("nn.erf", floats), dtype(x))


@operator("Equal")
def equal(node: Node, a: Value, b: Value) -> Value:
    check_same_dtype(a, b)
    return node.equal(a, b)


def _with_symbolic_value(
    node: Node, result: Value, rule: Callable[..., Dim], *operands: Any
) -> Value:
    """`result`, or an equal value whose elements type inference can track as dimensions.

    `operands` are the operands' symbolic or constant values, with None for an unknown one. `rule`
    computes one element from them. This keeps shapes static through an exporter's shape arithmetic.
    """
    if (
        any(x is None for x in operands)
        or dtype(result) != dtypes.I64
        or rank(result) not in (0, 1)
    ):
        return result
    sizes = node.scope.dims_vector(
        [rule(*elements) for elements in np.broadcast(*operands)], node.location
    )
    if sizes is None:
        return result
    return sizes if rank(result) else node.to_scalar(sizes)


@operator("Where")
def where(node: Node, condition: Value, x: Value, y: Value) -> Value:
    check_same_dtype(x, y)
    result = node.emit("np.where", condition, node.widen(x), node.widen(y))
    result = node.narrow(result, dtype(x))
    operands = constant_value(condition), symbolic_value(x), symbolic_value(y)
    return _with_symbolic_value(node, result, lambda taken, a, b: a if taken else b, *operands)


@operator("Div", float32=True)
def div(node: Node, a: Value, b: Value) -> Value:
    check_same_dtype(a, b)
    return _with_symbolic_value(
        node, node.divide(a, b), dims.exact_quotient, symbolic_value(a), symbolic_value(b)
    )


@operator("Mod")
def mod(node: Node, a: Value, b: Value, *, fmod: int = 0) -> Value:
    if dtypes.is_integer(dtype(b)):
        node.require(node.emit("np.not_equal", b, 0), "integer division by zero")
    return _binary(decode_enum("fmod", fmod, {0: "np.remainder", 1: "np.fmod"}), node, a, b)


@operator("BitShift")
def bit_shift(node: Node, a: Value, b: Value, *, direction: str) -> Value:
    kernels = {"LEFT": "np.left_shift", "RIGHT": "np.right_shift"}
    return _binary(decode_enum("direction", direction, kernels), node, a, b)


@operator("Mean", float32=True)
def mean(node: Node, first: Value, *rest: Value) -> Value:
    return node.divide(_variadic("np.add", node, first, *rest), 1 + len(rest))


@operator("IsInf")
def is_inf(node: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = node.cast(x, dtypes.F32) if dtypes.is_extension(dtype(x)) else x
    if detect_negative and detect_positive:
        return node.emit("np.isinf", x)
    if detect_positive:
        return node.emit("np.equal", x, math.inf)
    return node.emit("np.equal", x, -math.inf if detect_negative else math.nan)  # NaN: all false.


@operator("Clip", moves_data=True)
def clip_6(node: Node, x: Value, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Value:
    return node.emit("np.clip", x, min, max)


@operator("Clip", since=11, moves_data=True)
def clip_11(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for kernel, limit in (("np.maximum", low), ("np.minimum", high)):
        x = x if limit is None else _binary(kernel, node, x, node.to_scalar(limit))
    return x


@operator("Pow", float32=True)
def power(node: Node, x: Value, y: Value) -> Value:
    """Translate Pow. The result has the base's dtype, whatever the exponent's is."""
    if y.constant is not None and y.constant.ndim == 0 and y.constant == 2:
        return node.cast(node.emit("np.square", x), dtype(x))
    if dtypes.is_float(dtype(x)):
        return _float_power(node, x, y)
    if dtypes.is_float(dtype(y)):
        result = node.emit("np.power", node.cast(x, dtypes.F64), node.cast(y, dtypes.F64))
        return node.cast(result, dtype(x))
    return _integer_power(node, x, y)


def _float_power(node: Node, x: Value, y: Value) -> Value:
    """`x ** y`, as `nn.root` if that is the last step of a norm. See `_is_sum_of_powers`."""
    if y.constant is not None and y.constant.size == 1 and y.constant.ndim <= (rank(x) or 0):
        exponent = y.constant.item()
        if 0 < exponent < 1 and _is_sum_of_powers(x):
            return node.emit("nn.root", x, degree=1 / exponent)
    return node.emit("np.power", x, node.cast(y, dtype(x)))


def _integer_power(node: Node, x: Value, y: Value) -> Value:
    """`x ** y`, truncated. NumPy refuses a negative power, which is 0 unless `x` is 1 or -1."""
    y, zero = node.cast(y, dtypes.I64), node.constant(0)
    result = node.emit("np.power", node.cast(x, dtypes.I64), node.emit("np.abs", y))
    is_not_unit = node.emit("np.not_equal", node.emit("np.abs", x), node.constant(1, dtype(x)))
    is_zero = node.emit("np.logical_and", node.emit("np.less", y, zero), is_not_unit)
    return node.cast(node.emit("np.where", is_zero, zero, result), dtype(x))
