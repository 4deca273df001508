"""L2 and local response normalisation, both over the last axis."""

from __future__ import annotations

from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.fused_activation import apply_activation
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

_MIN_NORM = 1e-6  # LiteRT's lower bound on the divisor, so that a row of zeros stays zeros.


@operator("L2_NORMALIZATION")
def l2_normalization(node: Node, x: Value, *, fused_activation_function: int = 0) -> Value:
    norm = node.emit(
        "nn.root", node.emit("np.sum", node.emit("np.square", x), axis=-1, keepdims=True)
    )
    normalized = node.emit("np.divide", x, node.emit("np.maximum", norm, _MIN_NORM))
    return apply_activation(node, normalized, fused_activation_function)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    node: Node, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    """`x / (bias + alpha * s) ** beta`, where `s` sums the squares within `radius` channels."""
    if not isinstance(channels := node.size(x, -1), int):
        raise RuleError("its input must have a fixed number of channels")
    radius = min(radius, channels)
    rows = node.reshape(node.emit("np.square", x), [-1, 1, channels])
    width = 2 * radius + 1
    means = node.emit(
        "nn.average_pool", rows, window=[width], pads=[radius] * 2, count_padding=True
    )
    scaled_sums = node.emit("np.multiply", node.reshape(means, node.sizes(x)), alpha * width)
    return node.emit(
        "np.multiply", x, node.emit("np.power", node.emit("np.add", scaled_sums, bias), -beta)
    )
