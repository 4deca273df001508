"""TFLite_Detection_PostProcess, the custom operator that ends an SSD detector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import rank, shape
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import dequantize
from mlrt.frontends.tflite.registry import operator
from mlrt.frontends.tflite.schema import DETECTION_POSTPROCESS, Quantization
from mlrt.ir.graph import Value
from mlrt_ops.core import dims
from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.types import RuleError


@operator(DETECTION_POSTPROCESS, takes="operands")
@np.errstate(over="ignore")  # An option that is too large for float32 is infinite, as in LiteRT.
def detection_postprocess(
    node: Node,
    encodings: Operand,
    scores: Operand,
    anchors: Operand,
    *,
    max_detections: float,
    max_classes_per_detection: float,
    num_classes: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    nms_score_threshold: float = 0,
    detections_per_class: float = 100,
    use_regular_nms: float = False,
) -> Sequence[Value]:
    """Decode the boxes, and select the best. Returns their corners, classes, scores and number.

    Regular suppression treats each class by itself. Fast suppression goes by each box's best class,
    and then gives a row for each of its `max_classes_per_detection` best.
    """
    count, rows_per_box, classes = map(
        int, (max_detections, max_classes_per_detection, num_classes)
    )
    if count < 0 or min(rows_per_box, classes) < 1 or not 0 < nms_iou_threshold <= 1:
        raise RuleError(
            "it needs max_detections >= 0, max_classes_per_detection >= 1, num_classes >= 1 "
            "and 0 < nms_iou_threshold <= 1"
        )
    boxes = _decode_boxes(node, encodings, anchors, [y_scale, x_scale, h_scale, w_scale])
    scores = _without_background(node, scores, classes)
    candidates = scores.value
    if not use_regular_nms:
        candidates = node.emit("np.max", candidates, axis=[2], keepdims=True)
    positions = node.emit(
        "nn.select_boxes",
        boxes,
        candidates,
        count=count,
        per_class=int(detections_per_class) if use_regular_nms else max(count, 1),
        max_overlap=float(F32.type(nms_iou_threshold)),
        min_score=_stored_threshold(scores, F32.type(nms_score_threshold)),
    )
    is_found = node.emit("np.greater_equal", positions, 0)
    positions = node.emit("np.maximum", positions, 0)
    indices = node.emit("np.floor_divide", positions, classes) if use_regular_nms else positions
    # Each of these is (batch, detection, its classes), and the corners have one more axis.
    box_scores = _take_boxes(node, scores.value, indices)
    if use_regular_nms:
        labels = node.emit(
            "np.expand_dims", node.emit("np.remainder", positions, classes), axis=[2]
        )
    elif rows_per_box == 1:
        labels = node.emit("np.argmax", box_scores, axis=2, keepdims=True)
    else:
        labels = node.emit("nn.top_k", box_scores, k=min(rows_per_box, classes))
    best = node.emit("np.take_along_axis", box_scores, labels, axis=2)
    corners = node.emit("np.expand_dims", _take_boxes(node, boxes, indices), axis=[2])
    corners = node.emit("np.broadcast_to", corners, node.size_vector([*node.sizes(labels), 4]))
    columns = corners, node.cast(labels, F32), dequantize(node, Operand(best, scores.quantization))
    rows = [_as_rows(node, x, is_found, rows_per_box, bool(use_regular_nms)) for x in columns]
    return [*rows, node.emit("np.sum", node.cast(is_found, F32), axis=[1])]


def _decode_boxes(
    node: Node, encodings: Operand, anchors: Operand, scales: Sequence[float]
) -> Value:
    """The corners (top, left, bottom, right) of boxes that are given relative to their anchors.

    LiteRT works in float64 here, and the last bit can decide whether a box is suppressed.
    """
    is_ranked = (rank(encodings.value), rank(anchors.value)) == (3, 2)
    if not is_ranked or dims.differ(shape(encodings.value)[1], shape(anchors.value)[0]):
        raise RuleError(f"boxes {encodings.value.type} do not fit anchors {anchors.value.type}")
    offsets, sizes = (node.cast(dequantize(node, x), F64) for x in (encodings, anchors))

    def part(x: Value, index: int) -> Value:
        return node.index_axis(x, -1, index)  # Any columns after the fourth are keypoints.

    lows, highs = [], []
    for axis in range(2):
        side, divisors = part(sizes, axis + 2), np.array(scales[axis::2], F32).tolist()
        shift = node.emit("np.divide", part(offsets, axis), divisors[0])
        centre = node.emit("np.add", node.emit("np.multiply", shift, side), part(sizes, axis))
        growth = node.emit("np.exp", node.emit("np.divide", part(offsets, axis + 2), divisors[1]))
        half = node.emit("np.multiply", growth, node.emit("np.multiply", side, 0.5))
        centre, half = node.cast(centre, F32), node.cast(half, F32)
        lows.append(node.emit("np.subtract", centre, half))
        highs.append(node.emit("np.add", centre, half))
    return node.emit("np.stack", *lows, *highs, axis=2)


def _take_boxes(node: Node, x: Value, indices: Value) -> Value:
    """The rows `indices[i]` of `x[i]`, for each image `i`. Whole rows are quicker to gather."""
    if (images := node.size(x, 0)) == 1:
        return node.emit("np.take", node.index_axis(x, 0, 0), indices, axis=0)
    image_indices = node.emit("np.expand_dims", node.emit("np.arange", 0, images, 1), axis=[1])
    return node.getitem(x, [image_indices, indices])


def _without_background(node: Node, scores: Operand, classes: int) -> Operand:
    """The scores of the real classes. Bytes stay as they are, since they sort as their values."""
    if scores.dtype.itemsize > 1 or scores.quantization.scales.size > 1:
        scores = Operand(dequantize(node, scores), Quantization())
    columns = shape(scores.value)[-1] if rank(scores.value) == 3 else 0
    if dims.differ(columns, classes) and dims.differ(columns, classes + 1):
        raise RuleError(f"scores {scores.value.type} are not those of {classes} classes")
    return Operand(node.index_axis(scores.value, 2, slice(-classes, None)), scores.quantization)


def _stored_threshold(scores: Operand, threshold: np.float32) -> float:
    """The lowest stored score that stands for at least `threshold`."""
    if not scores.quantization:
        return float(threshold)
    codes = np.arange(np.iinfo(scores.dtype).min, np.iinfo(scores.dtype).max + 1)
    values = (codes - scores.quantization.zero_point).astype(F32) * scores.quantization.scale
    return float(codes[0] + np.searchsorted(values, threshold))


def _as_rows(node: Node, x: Value, is_found: Value, rows_per_box: int, is_regular: bool) -> Value:
    """Lay out (batch, detection, class, ...) as `rows_per_box` rows a detection, with zeros."""
    batch, count, classes, *rest = node.sizes(x)
    assert isinstance(count, int) and isinstance(classes, int)
    is_found = node.emit("np.expand_dims", is_found, axis=list(range(2, rank(x))))
    x = node.emit("np.where", is_found, x, 0)
    if classes < rows_per_box:
        # Regular suppression leaves its unused rows at the end, and not after each detection.
        full = [count * rows_per_box, 1] if is_regular else [count, rows_per_box]
        zeros = node.emit("np.full", F32.type(0), node.size_vector([batch, *full, *rest]))
        x = node.setitem(zeros, [slice(None), slice(count), slice(classes)], x)
    return node.reshape(x, [batch, count * rows_per_box, *rest])
