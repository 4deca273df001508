"""Elementwise operators and matrix products."""

from __future__ import annotations

import functools

from mlrt.frontends.onnx.registry import Node, dtype, operator, rank, same_dtype
from mlrt.ir.graph import Value
from mlrt_ops import dtypes
from mlrt_ops.types import RuleError

_UNARY = {
    **{name: f"np.{name.lower()}" for name in ("Abs", "Ceil", "Cos", "Exp", "Floor", "Log")},
    **{name: f"np.{name.lower()}" for name in ("Reciprocal", "Sign", "Sin", "Sqrt", "Tanh")},
    "Neg": "np.negative",
    "Not": "np.logical_not",
    "Relu": "nn.relu",
    "Sigmoid": "nn.sigmoid",
}
_BINARY = {
    "Add": "np.add",
    "Sub": "np.subtract",
    "Mul": "np.multiply",
    "Div": "nn.divide",
    "MatMul": "np.matmul",
    "And": "np.logical_and",
    "Or": "np.logical_or",
    "Equal": "np.equal",
    "Less": "np.less",
    "LessOrEqual": "np.less_equal",
    "Greater": "np.greater",
    "GreaterOrEqual": "np.greater_equal",
}
_VARIADIC = {"Max": "np.maximum", "Min": "np.minimum", "Sum": "np.add"}


def _unary(kernel: str, node: Node, x: Value, /) -> Value:
    return node.emit(kernel, x)


def _binary(kernel: str, node: Node, a: Value, b: Value, /) -> Value:
    same_dtype(a, b)
    return node.emit(kernel, a, b)


def _variadic(kernel: str, node: Node, first: Value, /, *rest: Value) -> Value:
    return functools.reduce(functools.partial(_binary, kernel, node), rest, first)


for _table, _translator in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _kernel in _table.items():
        operator(_name)(functools.partial(_translator, _kernel))


@operator("Erf")
def erf(node: Node, x: Value) -> Value:
    real = x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)  # Opset 9 allows integers.
    return node.cast(node.emit("nn.erf", real), dtype(x))


@operator("Where")
def where(node: Node, condition: Value, x: Value, y: Value) -> Value:
    same_dtype(x, y)
    return node.emit("np.where", condition, x, y)


@operator("Pow")
def power(node: Node, x: Value, y: Value) -> Value:
    """The result has the base's type, whatever the exponent's."""
    base = dtype(x)
    if y.constant is not None and y.constant.ndim == 0 and y.constant == 2:
        return node.emit("np.square", x)
    if dtypes.is_float(base):
        # An exponent may be too precise, or too large, for a narrow base's type.
        wide = base if base.itemsize >= 4 or dtype(y) == base else dtypes.F32
        return node.cast(node.emit("np.power", node.cast(x, wide), node.cast(y, wide)), base)
    if dtypes.is_float(dtype(y)):
        return node.cast(node.emit("np.power", *(node.cast(v, dtypes.F64) for v in (x, y))), base)
    # NumPy refuses negative integer powers. Truncated, they are 0 unless the base is 1 or -1.
    y, zero = node.cast(y, dtypes.I64), node.constant(0)
    result = node.emit("np.power", node.cast(x, dtypes.I64), node.emit("np.abs", y))
    large = node.emit("np.not_equal", node.emit("np.abs", x), node.constant(1, base))
    vanishes = node.emit("np.logical_and", node.emit("np.less", y, zero), large)
    return node.cast(node.emit("np.where", vanishes, zero, result), base)


@operator("Gemm")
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
    count = rank(a)
    if transA and count is None:
        raise RuleError("transA needs an input of known rank")
    swapped = [*range((count or 0) - 2), -1, -2]
    left = node.emit("np.transpose", a, axes=swapped) if transA and count != 1 else a
    right = node.emit("np.transpose", b, axes=[1, 0]) if transB else b
    result = scaled(node.emit("np.matmul", left, right), alpha)
    if c is not None and beta != 0:
        result = node.emit("np.add", result, scaled(c, beta))
    return node.cast(result, dtype(a))
