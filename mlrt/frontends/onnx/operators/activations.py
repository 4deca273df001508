"""Activations and softmax. Celu, HardSigmoid and others are expanded from their standard bodies."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from mlrt.frontends.lowerings import activations
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.shape import flatten
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype, rank
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


@operator("Relu", float32=True)
def relu(node: Node, x: Value, /) -> Value:
    return node.emit("nn.relu", x)


@operator("Sigmoid", float32=True)
def sigmoid(node: Node, x: Value, /) -> Value:
    return node.emit("nn.sigmoid", x)


@operator("Gelu", since=20, float32=True)
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    return node.emit("nn.gelu", x, approximate=approximate)


@operator("PRelu", float32=True)
def prelu(node: Node, x: Value, slope: Value) -> Value:
    check_same_dtype(x, slope)
    return node.emit("np.where", node.emit("np.less", x, 0), node.multiply(x, slope), x)


@operator("LeakyRelu", float32=True)
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return prelu(node, x, node.constant(alpha, dtype(x)))


@operator("Elu", float32=True)
def elu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    """Translate Elu. The standard body overflows for large inputs, which spoils their gradient."""
    negative_part = node.multiply(node.emit("np.expm1", node.emit("np.minimum", x, 0)), alpha)
    return node.emit("np.where", node.emit("np.less", x, 0), negative_part, x)


@operator("Selu", float32=True)
def selu(node: Node, x: Value, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Value:
    return node.multiply(elu(node, x, alpha=alpha), gamma)


@operator("Softplus", float32=True)
def softplus(node: Node, x: Value) -> Value:
    return activations.softplus(node.emit, x)


@operator("Shrink", float32=True)
def shrink(node: Node, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """Translate Shrink. The standard body would round the attributes for an input of integers."""
    floats = x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)
    y = node.emit(
        "np.where", node.emit("np.greater", floats, lambd), node.subtract(floats, bias), 0
    )
    y = node.emit("np.where", node.emit("np.less", floats, -lambd), node.add(floats, bias), y)
    return node.cast(y, dtype(x))


def _affine(node: Node, x: Value, alpha: float, beta: float) -> Value:
    return node.add(node.multiply(x, alpha), beta)


def _keep_above(node: Node, x: Value, limit: float, otherwise: Value | float) -> Value:
    return node.emit("np.where", node.emit("np.greater", x, limit), x, otherwise)


# The activations that an attribute of a recurrent or a fused operator can name, in lowercase. Each
# is a function of (node, x, *parameters), with the defaults of its parameters.
BY_NAME: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda node, x: node.emit("nn.relu", x), ()),
    "tanh": (lambda node, x: node.emit("np.tanh", x), ()),
    "sigmoid": (lambda node, x: node.emit("nn.sigmoid", x), ()),
    "softplus": (softplus, ()),
    "softsign": (lambda node, x: node.divide(x, node.add(node.emit("np.abs", x), 1)), ()),
    "affine": (_affine, (1.0, 0.0)),
    "leakyrelu": (lambda node, x, a: leaky_relu(node, x, alpha=a), (0.01,)),
    "thresholdedrelu": (lambda node, x, a: _keep_above(node, x, a, 0), (1.0,)),
    "elu": (
        lambda node, x, a: _keep_above(node, x, 0, node.multiply(node.emit("np.expm1", x), a)),
        (1.0,),
    ),
    "hardsigmoid": (
        lambda node, x, a, b: node.emit("np.clip", _affine(node, x, a, b), 0, 1),
        (0.2, 0.5),
    ),
    "scaledtanh": (
        lambda node, x, a, b: node.multiply(node.emit("np.tanh", node.multiply(x, b)), a),
        (1.0, 1.0),
    ),
    "parametricsoftplus": (
        lambda node, x, a, b: node.multiply(softplus(node, node.multiply(x, b)), a),
        (1.0, 1.0),
    ),
    "selu": (
        lambda node, x, a, b: selu(node, x, alpha=a, gamma=b),
        (_SELU_ALPHA, _SELU_GAMMA),
    ),
    "hardswish": (
        lambda node, x: node.multiply(x, node.emit("np.clip", _affine(node, x, 1 / 6, 0.5), 0, 1)),
        (),
    ),
    "clip": (lambda node, x, a, b: node.emit("np.clip", x, a, b), (-math.inf, math.inf)),
}


def _softmax(node: Node, x: Value, axis: int) -> Value:
    return node.narrow(node.emit("nn.softmax", node.widen(x), axis=axis), dtype(x))


def _log_softmax(node: Node, x: Value, axis: int) -> Value:
    wide, reduction = node.widen(x), {"axis": axis, "keepdims": True}
    shifted = node.subtract(wide, node.emit("nn.reduce_max", wide, **reduction))
    # The maximum adds 1 to the sum, which would swamp tiny terms. `log1p` adds that 1 instead.
    is_max = node.cast(node.emit("np.equal", shifted, 0), dtype(wide))
    rest = node.emit("np.sum", node.subtract(node.emit("np.exp", shifted), is_max), **reduction)
    rest = node.add(rest, node.subtract(node.emit("np.sum", is_max, **reduction), 1))
    return node.narrow(node.subtract(shifted, node.emit("np.log1p", rest)), dtype(x))


def _hardmax(node: Node, x: Value, axis: int) -> Value:
    """1 at the first maximum along `axis`, and 0 elsewhere. NaN counts as the maximum."""
    element, x = dtype(x), node.skip_rounding(x)
    is_max = node.emit("np.equal", x, node.emit("nn.reduce_max", x, axis=axis, keepdims=True))
    is_max = node.emit("np.logical_or", is_max, node.emit("np.isnan", x))
    is_first = node.emit("np.equal", node.emit("np.cumsum", is_max, axis=axis), 1)
    return node.cast(node.emit("np.logical_and", is_max, is_first), element)


AxisFunction: TypeAlias = Callable[[Node, Value, int], Value]


def _over_trailing_axes(function: AxisFunction, node: Node, x: Value, /, *, axis: int = 1) -> Value:
    """Apply `function` as before opset 13: over all the axes from `axis` on, flattened into one."""
    ndim = rank(x)
    if axis == -1 or (ndim is not None and type_rules.normalize_axis(axis, ndim) == ndim - 1):
        return function(node, x, -1)
    wide = node.widen(x)
    rows = function(node, flatten(node, wide, axis=axis), -1)
    return node.narrow(node.reshape(rows, node.shape_of(wide)), dtype(x))


def _over_one_axis(function: AxisFunction, node: Node, x: Value, /, *, axis: int = -1) -> Value:
    return function(node, x, axis)


for _name, _function in {
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}.items():
    operator(_name)(functools.partial(_over_trailing_axes, _function))
    operator(_name, since=13)(functools.partial(_over_one_axis, _function))
