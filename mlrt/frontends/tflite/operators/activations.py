"""Activation functions. Most of their quantized forms are in `quantized_activations.py`."""

from __future__ import annotations

import math

from mlrt.frontends.lowerings import activations
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.fused_activation import clip_to_range
from mlrt.frontends.tflite.quantized_math import rescale, saturate_to_output, subtract_zero_point
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value

_RELU_RANGES = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}

operator("LEAKY_RELU")(activations.leaky_relu)
operator("ELU")(activations.elu)
operator("LOG_SOFTMAX")(activations.log_softmax)


@operator(*_RELU_RANGES)
def relu(node: Node, x: Value) -> Value:
    return clip_to_range(node, x, *_RELU_RANGES[node.name])


@quantized(*_RELU_RANGES)
def relu_quantized(node: Node, x: Operand) -> Value:
    steps = rescale(node, subtract_zero_point(node, x), x.scale / node.scale)
    return saturate_to_output(node, steps, _RELU_RANGES[node.name])


@operator("PRELU")
def prelu(node: Node, x: Value, alpha: Value) -> Value:
    return node.elementwise(
        "np.where", node.elementwise("np.less", x, 0), node.elementwise("np.multiply", x, alpha), x
    )


@quantized("LEAKY_RELU", "PRELU")
def leaky_relu_quantized(
    node: Node, x: Operand, slopes: Operand | None = None, *, alpha: float = 0
) -> Value:
    """Translate a quantized leaky ReLU. Its slope is `alpha`, or for PRELU the input `slopes`."""
    steps = negative = subtract_zero_point(node, x)
    if slopes is not None:
        negative, alpha = (
            node.elementwise("np.multiply", steps, subtract_zero_point(node, slopes)),
            slopes.scale,
        )
    negative = rescale(node, negative, x.scale * alpha / node.scale)
    positive = rescale(node, steps, x.scale / node.scale)
    return saturate_to_output(
        node,
        node.elementwise("np.where", node.elementwise("np.less", steps, 0), negative, positive),
    )


@operator("LOGISTIC")
def logistic(node: Node, x: Value) -> Value:
    return node.elementwise("nn.sigmoid", x)


@operator("TANH")
def tanh(node: Node, x: Value) -> Value:
    return node.elementwise("np.tanh", x)


@operator("GELU")
def gelu(node: Node, x: Value, *, approximate: bool = False) -> Value:
    return node.elementwise("nn.gelu", x, approximate="tanh" if approximate else "none")


@operator("HARD_SWISH")
def hard_swish(node: Node, x: Value) -> Value:
    gate = node.elementwise("np.clip", node.elementwise("np.add", x, 3), 0, 6)
    return node.elementwise("np.divide", node.elementwise("np.multiply", x, gate), 6)


@operator("SOFTMAX")
def softmax(node: Node, x: Value, *, beta: float = 0) -> Value:
    return node.emit("nn.softmax", x if beta == 1 else node.emit("np.multiply", x, beta))
