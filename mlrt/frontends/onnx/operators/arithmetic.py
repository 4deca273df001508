"""Elementwise operators and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.frontends.onnx.registry import (
    Node,
    choice,
    dtype,
    operator,
    rank,
    same_dtype,
    shape,
    symbols,
)
from mlrt.frontends.onnx.scope import known
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import Dim

_LARGEST = dtypes.limits(dtypes.F32)[1]
_UNARY = {
    **{name: f"np.{name.lower()}" for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log")},
    **{name: f"np.{name.lower()}" for name in ("Reciprocal", "Sign", "Sin", "Tanh")},
    **{name: f"np.{name.lower()}" for name in ("Cosh", "Expm1", "IsNaN", "Log1p", "Sinh", "Tan")},
    **{f"A{name}": f"np.arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    "BitwiseNot": "np.invert",
    "Round": "np.rint",
    "Neg": "np.negative",
    "Not": "np.logical_not",
    "Relu": "nn.relu",
    "Sigmoid": "nn.sigmoid",
}
_BINARY = {
    "Add": "np.add",
    "Sub": "np.subtract",
    "Mul": "np.multiply",
    "MatMul": "np.matmul",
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
_TOTALS = {"np.sum", "np.mean", "nn.average_pool"}
_SCALINGS = {"np.multiply", "nn.divide", "np.abs", "np.reshape", "np.squeeze", "np.expand_dims"}
# These are discontinuous, so they must see a float16 as it is stored, and not unrounded.
_STEPS = {"Ceil", "Floor", "Round", "Sign", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def _unary(kernel: str, node: Node, x: Value, /) -> Value:
    return node.emit(kernel, x)


def _binary(kernel: str, node: Node, a: Value, b: Value, /) -> Value:
    same_dtype(a, b)
    return node.emit(kernel, a, b)


def _variadic(kernel: str, node: Node, first: Value, /, *rest: Value) -> Value:
    return functools.reduce(functools.partial(_binary, kernel, node), rest, first)


for _table, _translator in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _kernel in _table.items():
        operator(_name, wide=_name not in _STEPS)(functools.partial(_translator, _kernel))


def _is_total_of_powers(x: Value) -> bool:
    """Whether `x` is a sum or a mean of squares or other powers, perhaps scaled.

    Exporters spell out `std` and many norms as the root of one. A plain root's gradient would then
    be zero times infinity at a row of zeros, so `nn.root` takes its place.
    """
    reduced = False
    while (op := x.op) is not None and op.operands:
        squares = op.name == "np.multiply" and op.operands[0] is op.operands[1]
        if squares or op.name in ("np.square", "np.power"):
            return reduced
        if op.name in _TOTALS:
            reduced = True
        elif op.name not in _SCALINGS:
            break
        # A factor may come first.
        x = next((each for each in op.operands if each.constant is None), op.operands[0])
    return False


@operator("Sqrt", wide=True)
def sqrt(node: Node, x: Value) -> Value:
    is_norm = dtypes.is_float(dtype(x)) and _is_total_of_powers(x)
    return node.emit("nn.root" if is_norm else "np.sqrt", x)


@operator("Erf", wide=True)
def erf(node: Node, x: Value) -> Value:
    real = x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)  # Opset 9 allows integers.
    return node.cast(node.emit("nn.erf", real), dtype(x))


@operator("Equal")
def equal(node: Node, a: Value, b: Value) -> Value:
    same_dtype(a, b)
    return node.equal(a, b)


def _as_sizes(node: Node, result: Value, rule: Callable[..., Dim], *operands: Any) -> Value:
    """`result`, or if `rule` can work it out from sizes, a value whose sizes inference knows."""
    if (
        any(x is None for x in operands)
        or dtype(result) != dtypes.I64
        or rank(result) not in (0, 1)
    ):
        return result
    sizes = node.scope.sizes([rule(*each) for each in np.broadcast(*operands)], node.location)
    return result if sizes is None else sizes if rank(result) else node.scalar(sizes)


@operator("Where")
def where(node: Node, condition: Value, x: Value, y: Value) -> Value:
    same_dtype(x, y)
    result = node.emit("np.where", condition, node.widened(x), node.widened(y))
    result = node.narrowed(result, dtype(x))
    operands = known(condition), symbols(x), symbols(y)
    return _as_sizes(node, result, lambda taken, a, b: a if taken else b, *operands)


@operator("Div", wide=True)
def div(node: Node, a: Value, b: Value) -> Value:
    same_dtype(a, b)
    return _as_sizes(node, node.divide(a, b), dims.exact_quotient, symbols(a), symbols(b))


@operator("Mod")
def mod(node: Node, a: Value, b: Value, *, fmod: int = 0) -> Value:
    if dtypes.is_integer(dtype(b)):
        node.require(node.emit("np.not_equal", b, 0), "integer division by zero")
    return _binary(choice("fmod", fmod, {0: "np.remainder", 1: "np.fmod"}), node, a, b)


@operator("BitShift")
def bit_shift(node: Node, a: Value, b: Value, *, direction: str) -> Value:
    kernels = {"LEFT": "np.left_shift", "RIGHT": "np.right_shift"}
    return _binary(choice("direction", direction, kernels), node, a, b)


@operator("Mean", wide=True)
def mean(node: Node, first: Value, *rest: Value) -> Value:
    return node.divide(_variadic("np.add", node, first, *rest), 1 + len(rest))


@operator("IsInf")
def is_inf(node: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = node.cast(x, dtypes.F32) if dtypes.is_extension(dtype(x)) else x
    if detect_negative and detect_positive:
        return node.emit("np.isinf", x)
    sought = math.inf if detect_positive else -math.inf if detect_negative else math.nan
    return node.emit("np.equal", x, sought)


@operator("Clip", moves=True)
def clip_6(node: Node, x: Value, *, min: float = -_LARGEST, max: float = _LARGEST) -> Value:
    return node.emit("np.clip", x, min, max)


@operator("Clip", since=11, moves=True)
def clip_11(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    for kernel, limit in (("np.maximum", low), ("np.minimum", high)):
        x = x if limit is None else _binary(kernel, node, x, node.scalar(limit))
    return x


@operator("Einsum", wide=True)
def einsum(node: Node, first: Value, *rest: Value, equation: str) -> Value:
    same_dtype(first, *rest)
    return node.emit("np.einsum", first, *rest, subscripts=equation.replace(" ", ""))


@operator("Det", wide=True)
def det(node: Node, x: Value) -> Value:
    return node.emit("np.linalg.det", x)


@operator("Pow", wide=True)
def power(node: Node, x: Value, y: Value) -> Value:
    """The result has the base's type, whatever the exponent's."""
    base = dtype(x)
    if y.constant is not None and y.constant.ndim == 0 and y.constant == 2:
        return node.cast(node.emit("np.square", x), base)
    if dtypes.is_float(base):
        fixed = y.constant
        single = fixed is not None and fixed.size == 1 and fixed.ndim <= (rank(x) or 0)
        exponent = fixed.item() if fixed is not None and single else 1
        if 0 < exponent < 1 and _is_total_of_powers(x):
            return node.emit("nn.root", x, degree=1 / exponent)
        return node.emit("np.power", x, node.cast(y, base))
    if dtypes.is_float(dtype(y)):
        return node.cast(node.emit("np.power", *(node.cast(v, dtypes.F64) for v in (x, y))), base)
    # NumPy refuses negative integer powers. Truncated, they are 0 unless the base is 1 or -1.
    y, zero = node.cast(y, dtypes.I64), node.constant(0)
    result = node.emit("np.power", node.cast(x, dtypes.I64), node.emit("np.abs", y))
    large = node.emit("np.not_equal", node.emit("np.abs", x), node.constant(1, base))
    vanishes = node.emit("np.logical_and", node.emit("np.less", y, zero), large)
    return node.cast(node.emit("np.where", vanishes, zero, result), base)


@operator("Gemm", wide=True)
def gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        real = dtype(x) if dtypes.is_float(dtype(x)) else dtypes.F64
        return node.emit("np.multiply", node.cast(x, real), node.constant(factor, real))

    same_dtype(a, b, c or a)
    left, b = a, node.with_rank(b, 2)
    if transA and (count := len(shape(a))) > 1:
        left = node.emit("np.transpose", a, axes=[*range(count - 2), -1, -2])
    right = node.emit("np.transpose", b, axes=[1, 0]) if transB else b
    result = scaled(node.emit("np.matmul", left, right), alpha)
    if c is not None and beta != 0:
        result = node.emit("np.add", result, scaled(c, beta))
    return node.cast(result, dtype(a))
