"""Activations and normalisations."""

from __future__ import annotations

import math

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.registry import Node, Operand, operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError

_RELUS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_LAST = {"axis": -1, "keepdims": True}


@operator(*_RELUS)
def relu(node: Node, x: Value) -> Value:
    return integers.clip(node, x, *_RELUS[node.name])


@quantized(*_RELUS)
def relu_of_integers(node: Node, x: Operand) -> Value:
    steps = integers.scaled(node, integers.centred(node, x), x.scale / node.scale)
    return integers.stored(node, steps, _RELUS[node.name])


@operator("LEAKY_RELU")
def leaky_relu(node: Node, x: Value, *, alpha: float = 0) -> Value:
    return node.map("np.where", node.map("np.less", x, 0), node.map("np.multiply", x, alpha), x)


@operator("PRELU")
def prelu(node: Node, x: Value, alpha: Value) -> Value:
    return node.map("np.where", node.map("np.less", x, 0), node.map("np.multiply", x, alpha), x)


@quantized("LEAKY_RELU", "PRELU")
def leaky_relu_of_integers(
    node: Node, x: Operand, slopes: Operand | None = None, *, alpha: float = 0
) -> Value:
    steps = below = integers.centred(node, x)
    if slopes is not None:
        below, alpha = node.map("np.multiply", steps, integers.centred(node, slopes)), slopes.scale
    below = integers.scaled(node, below, x.scale * alpha / node.scale)
    above = integers.scaled(node, steps, x.scale / node.scale)
    return integers.stored(node, node.map("np.where", node.map("np.less", steps, 0), below, above))


@operator("ELU")
def elu(node: Node, x: Value) -> Value:
    curve = node.map("np.expm1", node.map("np.minimum", x, 0))  # An overflow has no gradient.
    return node.map("np.where", node.map("np.less", x, 0), curve, x)


@operator("LOGISTIC")
def logistic(node: Node, x: Value) -> Value:
    return node.map("nn.sigmoid", x)


@operator("TANH")
def tanh(node: Node, x: Value) -> Value:
    return node.map("np.tanh", x)


@operator("GELU")
def gelu(node: Node, x: Value, *, approximate: bool = False) -> Value:
    return node.map("nn.gelu", x, approximate="tanh" if approximate else "none")


@operator("HARD_SWISH")
def hard_swish(node: Node, x: Value) -> Value:
    gate = node.map("np.clip", node.map("np.add", x, 3), 0, 6)
    return node.map("np.divide", node.map("np.multiply", x, gate), 6)


@operator("SOFTMAX")
def softmax(node: Node, x: Value, *, beta: float = 0) -> Value:
    return node.emit("nn.softmax", x if beta == 1 else node.emit("np.multiply", x, beta))


@operator("LOG_SOFTMAX")
def log_softmax(node: Node, x: Value) -> Value:
    x = node.emit("np.subtract", x, node.emit("np.max", x, **_LAST))
    total = node.emit("np.sum", node.emit("np.exp", x), **_LAST)
    return node.emit("np.subtract", x, node.emit("np.log", total))


@operator("L2_NORMALIZATION")
def l2_normalization(node: Node, x: Value, *, fused_activation_function: int = 0) -> Value:
    norm = node.emit("nn.root", node.emit("np.sum", node.emit("np.square", x), **_LAST))
    unit = node.emit("np.divide", x, node.emit("np.maximum", norm, 1e-6))
    return integers.activate(node, unit, fused_activation_function)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    node: Node, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    if not isinstance(channels := node.size(x, -1), int):
        raise RuleError("its input must have a fixed number of channels")
    radius = min(radius, channels)
    rows = node.reshape(node.emit("np.square", x), [-1, 1, channels])
    width = 2 * radius + 1
    means = node.emit(
        "nn.average_pool", rows, window=[width], pads=[radius] * 2, count_padding=True
    )
    energy = node.emit("np.multiply", node.reshape(means, node.sizes(x)), alpha * width)
    return node.emit(
        "np.multiply", x, node.emit("np.power", node.emit("np.add", energy, bias), -beta)
    )
