"""Activations. The standard's own bodies serve for Celu, HardSigmoid and most others."""

from __future__ import annotations

import functools
from collections.abc import Callable

from mlrt.frontends.onnx.operators.layout import flatten
from mlrt.frontends.onnx.registry import Node, dtype, operator, rank, same_dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules


@operator("Gelu", since=20, wide=True)
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    return node.emit("nn.gelu", x, approximate=approximate)


@operator("PRelu", wide=True)
def prelu(node: Node, x: Value, slope: Value) -> Value:
    same_dtype(x, slope)
    return node.emit("np.where", node.emit("np.less", x, 0), node.multiply(x, slope), x)


@operator("LeakyRelu", wide=True)
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return prelu(node, x, node.constant(alpha, dtype(x)))


@operator("Elu", wide=True)
def elu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    """The standard's body overflows for large inputs, which would spoil their gradient."""
    curve = node.multiply(node.emit("np.expm1", node.emit("np.minimum", x, 0)), alpha)
    return node.emit("np.where", node.emit("np.less", x, 0), curve, x)


@operator("Selu", wide=True)
def selu(
    node: Node, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return node.multiply(elu(node, x, alpha=alpha), gamma)


@operator("Softplus", wide=True)
def softplus(node: Node, x: Value) -> Value:
    """At 0, the gradient of `np.maximum` is the half that this needs."""
    tail = node.emit("np.exp", node.emit("np.negative", node.emit("np.abs", x)))
    return node.add(node.emit("np.maximum", x, 0), node.emit("np.log1p", tail))


@operator("Shrink", wide=True)
def shrink(node: Node, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """The standard's body would round the attributes for an input of integers."""
    real = x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)
    y = node.emit("np.where", node.emit("np.greater", real, lambd), node.subtract(real, bias), 0)
    y = node.emit("np.where", node.emit("np.less", real, -lambd), node.add(real, bias), y)
    return node.cast(y, dtype(x))


def _softmax(node: Node, x: Value, axis: int) -> Value:
    return node.narrowed(node.emit("nn.softmax", node.widened(x), axis=axis), dtype(x))


def _log_softmax(node: Node, x: Value, axis: int) -> Value:
    wide, over = node.widened(x), {"axis": axis, "keepdims": True}
    shifted = node.subtract(wide, node.emit("nn.reduce_max", wide, **over))
    # The largest element adds 1 to the sum, which would swamp the others if they are tiny.
    top = node.cast(node.emit("np.equal", shifted, 0), dtype(wide))
    rest = node.emit("np.sum", node.subtract(node.emit("np.exp", shifted), top), **over)
    rest = node.add(rest, node.subtract(node.emit("np.sum", top, **over), 1))
    return node.narrowed(node.subtract(shifted, node.emit("np.log1p", rest)), dtype(x))


def _hardmax(node: Node, x: Value, axis: int) -> Value:
    kind, x = dtype(x), node.unrounded(x)
    best = node.emit("np.equal", x, node.emit("nn.reduce_max", x, axis=axis, keepdims=True))
    best = node.emit("np.logical_or", best, node.emit("np.isnan", x))
    first = node.emit("np.equal", node.emit("np.cumsum", best, axis=axis), 1)
    return node.cast(node.emit("np.logical_and", best, first), kind)


Rowwise = Callable[[Node, Value, int], Value]


def _from_axis_on(function: Rowwise, node: Node, x: Value, /, *, axis: int = 1) -> Value:
    """Before opset 13, over all the axes from `axis` on, taken together."""
    count = rank(x)
    if axis == -1 or (count is not None and type_rules.normalize_axis(axis, count) == count - 1):
        return function(node, x, -1)
    wide = node.widened(x)
    rows = function(node, flatten(node, wide, axis=axis), -1)
    return node.narrowed(node.reshape(rows, node.sizes(wide)), dtype(x))


def _along_axis(function: Rowwise, node: Node, x: Value, /, *, axis: int = -1) -> Value:
    return function(node, x, axis)


for _name, _function in {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    operator(_name)(functools.partial(_from_axis_on, _function))
    operator(_name, since=13)(functools.partial(_along_axis, _function))
