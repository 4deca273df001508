"""Adjustments of colour and contrast. The channels are the last axis."""

from __future__ import annotations

from mlrt.frontends.emitter import dtype
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value


@operator("AdjustContrastv2")
def adjust_contrast(node: Node, x: Value, factor: Value) -> Value:
    means = node.emit("np.mean", x, axis=[-3, -2], keepdims=True)
    changes = node.emit(
        "np.multiply", node.emit("np.subtract", x, means), node.cast(factor, dtype(x))
    )
    return node.emit("np.add", means, changes)


def _channels(node: Node, x: Value) -> list[Value]:
    return [node.getitem(x, [..., channel]) for channel in range(3)]


def _hsv(node: Node, x: Value) -> list[Value]:
    """The hue, from 0 to 1, the saturation and the value of each RGB pixel."""
    red, green, blue = _channels(node, x)
    value = node.emit("np.max", x, axis=-1)
    spread = node.emit("np.subtract", value, node.emit("np.min", x, axis=-1))

    def ratio(a: Value, b: Value) -> Value:
        return node.emit("np.where", node.emit("np.greater", b, 0), node.emit("np.divide", a, b), 0)

    sixths = node.emit("np.add", ratio(node.emit("np.subtract", red, green), spread), 4)
    for largest, a, b, start in ((green, blue, red, 2), (red, green, blue, 0)):
        own = node.emit("np.add", ratio(node.emit("np.subtract", a, b), spread), start)
        sixths = node.emit("np.where", node.emit("np.equal", largest, value), own, sixths)
    hue = node.emit("np.remainder", node.emit("np.divide", sixths, 6), 1)
    return [hue, ratio(spread, value), value]


def _rgb(node: Node, hue: Value, saturation: Value, value: Value) -> Value:
    sixths, channels = node.emit("np.multiply", hue, 6), []
    for centre in (3, 2, 4):  # Red is least at its centre, and the others are greatest at theirs.
        distance = node.emit("np.abs", node.emit("np.subtract", sixths, centre))
        share = node.emit("np.subtract", *((distance, 1) if centre == 3 else (2, distance)))
        lack = node.emit(
            "np.multiply",
            node.emit("np.subtract", 1, node.emit("np.clip", share, 0, 1)),
            saturation,
        )
        channels.append(node.emit("np.multiply", node.emit("np.subtract", 1, lack), value))
    return node.emit("np.stack", *channels, axis=-1)


@operator("RGBToHSV")
def to_hsv(node: Node, x: Value) -> Value:
    return node.emit("np.stack", *_hsv(node, x), axis=-1)


@operator("HSVToRGB")
def to_rgb(node: Node, x: Value) -> Value:
    return _rgb(node, *_channels(node, x))
