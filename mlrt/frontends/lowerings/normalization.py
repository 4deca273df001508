"""Local response normalisation."""

from __future__ import annotations

from mlrt.frontends.emitter import (
    Emitter,
)
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


def local_response_normalization(
    node: Emitter, x: Value, *, radius: int, bias: float, alpha: float, beta: float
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
