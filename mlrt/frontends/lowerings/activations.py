"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from mlrt.frontends.emitter import Emitter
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


def softplus(emit: Callable[..., Value], x: Value) -> Value:
    """`log(1 + exp(x))`, in a form that cannot overflow.

    Both halves choose by one comparison. With `maximum` and `abs`, derivatives at 0 would be wrong.
    """
    is_positive = emit("np.greater", x, 0)
    decay = emit("np.exp", emit("np.where", is_positive, emit("np.negative", x), x))
    return emit("np.add", emit("np.where", is_positive, x, 0), emit("np.log1p", decay))


def log_softmax(node: Emitter, x: Value) -> Value:
    x = node.emit("np.subtract", x, node.emit("np.max", x, **_LAST_AXIS))
    total = node.emit("np.sum", node.emit("np.exp", x), **_LAST_AXIS)
    return node.emit("np.subtract", x, node.emit("np.log", total))
