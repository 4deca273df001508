"""Non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32
from mlrt.frontends.tflite.context import Node
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64


@operator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    max_count: Value,
    iou_threshold: Value,
    score_threshold: Value,
    sigma: Value | None = None,
) -> Sequence[Value]:
    """Select boxes. Returns their indices, their scores (V5 only), and the number selected.

    The indices and the scores are padded with zeros to `max_count`.
    """
    max_count, iou_threshold, score_threshold = (
        node.reshape(x, []) for x in (node.to_int64(max_count), iou_threshold, score_threshold)
    )
    if sigma is None or (sigma.constant is not None and not sigma.constant.any()):
        # TFLite also suppresses a box whose IoU equals the threshold, which the kernel does not.
        max_iou = node.emit("np.nextafter", iou_threshold, -np.inf)
        operands = (
            node.getitem(boxes, [None]),
            node.getitem(scores, [None, None]),
            max_count,
            max_iou,
            score_threshold,
        )
        selected = node.index_axis(node.emit("nn.non_max_suppression", *operands), 1, 2)
        selected_scores = node.emit("np.take", scores, selected)
    else:
        selected, selected_scores = _soft_nms(
            node, boxes, scores, max_count, iou_threshold, score_threshold, node.reshape(sigma, [])
        )
    count = node.emit("np.take", node.emit("np.shape", selected), 0)

    def pad(x: Value, zero: np.generic) -> Value:
        zeros = node.emit("np.full", zero, node.size_vector([max_count]))
        return node.setitem(zeros, [slice(count)], x)

    indices = pad(node.cast(selected, I32), I32.type(0))
    padded_scores = pad(selected_scores, F32.type(0))
    if sigma is None:
        return [indices, node.cast(count, I32)]
    return [indices, padded_scores, node.cast(count, I32)]


def _iou_with_box(node: Node, low: Value, high: Value, index: Value) -> Value:
    """The intersection over union of each box with box `index`. `low` and `high` are corners."""

    def area(start: Value, end: Value) -> Value:
        sides = node.emit("np.maximum", node.emit("np.subtract", end, start), 0)
        return node.emit(
            "np.multiply", node.index_axis(sides, -1, 0), node.index_axis(sides, -1, 1)
        )

    start, end = (node.getitem(corners, [index]) for corners in (low, high))
    intersection = area(node.emit("np.maximum", low, start), node.emit("np.minimum", high, end))
    union = node.emit(
        "np.subtract", node.emit("np.add", area(low, high), area(start, end)), intersection
    )
    return node.emit("np.divide", intersection, node.emit("np.maximum", union, np.finfo(F32).tiny))


def _soft_nms(
    node: Node,
    boxes: Value,
    scores: Value,
    max_count: Value,
    iou_threshold: Value,
    score_threshold: Value,
    sigma: Value,
) -> tuple[Value, Value]:
    """Soft NMS, as a loop: each selected box lowers the scores of the boxes that it overlaps.

    Returns the selected indices and their scores. A box that is out of the running has score -inf.
    """
    corners = node.index_axis(boxes, 1, slice(2)), node.index_axis(boxes, 1, slice(2, 4))
    low, high = (node.emit(kernel, *corners) for kernel in ("np.minimum", "np.maximum"))
    rate = node.emit("np.divide", -0.5, sigma)
    rate = node.emit("np.where", node.emit("np.greater", sigma, 0), rate, 0)

    def drop_low_scores(x: Value) -> Value:
        return node.emit("np.where", node.emit("np.greater", x, score_threshold), x, -np.inf)

    def should_continue(remaining: Value, selected: Value) -> Value:
        has_room = node.emit("np.less", node.size(selected, 0), max_count)
        return node.emit(
            "np.logical_and",
            has_room,
            node.emit("np.any", node.emit("np.greater", remaining, score_threshold)),
        )

    def step(carried: Sequence[Value]) -> list[Value]:
        remaining, selected, selected_scores = carried
        best = node.emit("np.argmax", remaining, axis=0)
        selected, selected_scores = (
            node.emit("np.concatenate", so_far, node.reshape(x, [1]))
            for so_far, x in ((selected, best), (selected_scores, node.getitem(remaining, [best])))
        )
        ious = _iou_with_box(node, low, high, best)
        decay = node.emit("np.exp", node.emit("np.multiply", rate, node.emit("np.square", ious)))
        remaining = drop_low_scores(node.emit("np.multiply", remaining, decay))
        remaining = node.emit(
            "np.where", node.emit("np.less", ious, iou_threshold), remaining, -np.inf
        )
        remaining = node.setitem(remaining, [best], -np.inf)
        return [remaining, selected, selected_scores, should_continue(remaining, selected)]

    initial = [drop_low_scores(scores), node.constant([], I64), node.constant([], F32)]
    _, selected, selected_scores = node.scope.context.module.emit_while(
        node, should_continue(*initial[:2]), initial, step
    )
    return selected, selected_scores
