"""Non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.tflite.emitter import I32
from mlrt.frontends.tflite.registry import Node, operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppress(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    least: Value,
    sigma: Value | None = None,
) -> Sequence[Value]:
    """The indices, and in V5 their scores, padded with zeros to `most`; then their number."""
    most, overlap, least = (node.reshape(x, []) for x in (node.wide(most), overlap, least))
    if sigma is None or (sigma.constant is not None and not sigma.constant.any()):
        # Here an overlap of just the limit is too much.
        allowed = node.emit("np.nextafter", overlap, -np.inf)
        operands = node.index(boxes, [None]), node.index(scores, [None, None]), most, allowed, least
        chosen = node.along(node.emit("nn.non_max_suppression", *operands), 1, 2)
        kept = node.emit("np.take", scores, chosen)
    else:
        chosen, kept = _soft(node, boxes, scores, most, overlap, least, node.reshape(sigma, []))
    count = node.emit("np.take", node.emit("np.shape", chosen), 0)
    padded = (
        node.write(node.emit("np.full", zero, node.vector([most])), [slice(count)], x)
        for x, zero in ((node.cast(chosen, I32), I32.type(0)), (kept, F32.type(0)))
    )
    return [*list(padded)[: 1 + (sigma is not None)], node.cast(count, I32)]


def _overlaps(node: Node, low: Value, high: Value, which: Value) -> Value:
    """Intersection over union, of each box with one of them."""

    def area(start: Value, end: Value) -> Value:
        sides = node.emit("np.maximum", node.emit("np.subtract", end, start), 0)
        return node.emit("np.multiply", node.along(sides, -1, 0), node.along(sides, -1, 1))

    start, end = (node.index(corners, [which]) for corners in (low, high))
    shared = area(node.emit("np.maximum", low, start), node.emit("np.minimum", high, end))
    union = node.emit("np.subtract", node.emit("np.add", area(low, high), area(start, end)), shared)
    return node.emit("np.divide", shared, node.emit("np.maximum", union, np.finfo(F32).tiny))


def _soft(
    node: Node, boxes: Value, scores: Value, most: Value, overlap: Value, least: Value, sigma: Value
) -> tuple[Value, Value]:
    """Each box that is chosen lowers the scores of those that it overlaps."""
    corners = node.along(boxes, 1, slice(2)), node.along(boxes, 1, slice(2, 4))
    low, high = (node.emit(kernel, *corners) for kernel in ("np.minimum", "np.maximum"))
    rate = node.emit("np.divide", -0.5, sigma)
    rate = node.emit("np.where", node.emit("np.greater", sigma, 0), rate, 0)

    def alive(x: Value) -> Value:
        return node.emit("np.where", node.emit("np.greater", x, least), x, -np.inf)

    def again(left: Value, chosen: Value) -> Value:
        room = node.emit("np.less", node.size(chosen, 0), most)
        return node.emit(
            "np.logical_and", room, node.emit("np.any", node.emit("np.greater", left, least))
        )

    def step(carried: Sequence[Value]) -> list[Value]:
        left, chosen, kept = carried
        best = node.emit("np.argmax", left, axis=0)
        chosen, kept = (
            node.emit("np.concatenate", earlier, node.reshape(x, [1]))
            for earlier, x in ((chosen, best), (kept, node.index(left, [best])))
        )
        shares = _overlaps(node, low, high, best)
        decay = node.emit("np.exp", node.emit("np.multiply", rate, node.emit("np.square", shares)))
        left = alive(node.emit("np.multiply", left, decay))
        left = node.emit("np.where", node.emit("np.less", shares, overlap), left, -np.inf)
        left = node.write(left, [best], -np.inf)
        return [left, chosen, kept, again(left, chosen)]

    start = [alive(scores), node.constant([], I64), node.constant([], F32)]
    _, chosen, kept = node.frame.importer.functions.repeat(node, again(*start[:2]), start, step)
    return chosen, kept
