"""L2 and local response normalisation, both over the last axis."""

from __future__ import annotations

from mlrt.frontends.lowerings import normalization
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.fused_activation import apply_activation
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value

_MIN_NORM = 1e-6  # LiteRT's lower bound on the divisor, so that a row of zeros stays zeros.

operator("LOCAL_RESPONSE_NORMALIZATION")(normalization.local_response_normalization)


@operator("L2_NORMALIZATION")
def l2_normalization(node: Node, x: Value, *, fused_activation_function: int = 0) -> Value:
    norm = node.emit(
        "nn.root", node.emit("np.sum", node.emit("np.square", x), axis=-1, keepdims=True)
    )
    normalized = node.emit("np.divide", x, node.emit("np.maximum", norm, _MIN_NORM))
    return apply_activation(node, normalized, fused_activation_function)
