"""Activation functions."""

from __future__ import annotations

from mlrt.frontends.emitter import (
    Emitter,
)
from mlrt.ir.graph import Value

_LAST_AXIS = {"axis": -1, "keepdims": True}


def leaky_relu(node: Emitter, x: Value, *, alpha: float = 0) -> Value:
    return node.elementwise(
        "np.where", node.elementwise("np.less", x, 0), node.elementwise("np.multiply", x, alpha), x
    )


def elu(node: Emitter, x: Value) -> Value:
    # The minimum keeps the unused branch from overflowing, which would spoil the gradient.
    negative = node.elementwise("np.expm1", node.elementwise("np.minimum", x, 0))
    return node.elementwise("np.where", node.elementwise("np.less", x, 0), negative, x)


def log_softmax(node: Emitter, x: Value) -> Value:
    x = node.emit("np.subtract", x, node.emit("np.max", x, **_LAST_AXIS))
    total = node.emit("np.sum", node.emit("np.exp", x), **_LAST_AXIS)
    return node.emit("np.subtract", x, node.emit("np.log", total))
