"""Object detection: pooling over regions of interest, and non-maximum suppression."""

from __future__ import annotations

import functools
import math

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import static_length
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64, DType


def _roi_align(
    default_transformation: str,
    node: Node,
    x: Value,
    rois: Value,
    batch_indices: Value,
    /,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Translate RoiAlign. Opset 16 changed the default of `coordinate_transformation_mode`."""
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = decode_enum(
        "coordinate_transformation_mode",
        coordinate_transformation_mode or default_transformation,
        shifts,
    )
    return node.emit(
        "nn.roi_align",
        x,
        node.subtract(node.multiply(rois, spatial_scale), shift),
        batch_indices,
        size=[output_height, output_width],
        mode=decode_enum("mode", mode.lower(), {"avg": "average", "max": "max"}),
        samples=max(sampling_ratio, 0),
        least=None if shift else 1.0,
    )


operator("RoiAlign", float32=True)(functools.partial(_roi_align, "output_half_pixel"))
operator("RoiAlign", since=16, float32=True)(functools.partial(_roi_align, "half_pixel"))


@operator("MaxRoiPool", float32=True)
def max_roi_pool(
    node: Node, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    """Translate MaxRoiPool. Each row of `rois` is a batch index and then a box."""
    boxes = node.multiply(node.index(rois, ":, 1:"), spatial_scale)
    batch_indices = node.cast(node.index(rois, ":, 0"), I64)
    return node.emit("nn.roi_max_pool", x, boxes, batch_indices, size=pooled_shape)


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    max_boxes: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    def scalar_or_default(x: Value | None, default: float, element: DType) -> Value:
        if x is None or static_length(x) == 0:
            return node.constant(default, element)
        return node.to_scalar(x)

    if center_point_box:
        centres = node.index(boxes, "..., :2")
        half_sizes = node.divide(node.index(boxes, "..., 2:"), 2)
        corners = node.subtract(centres, half_sizes), node.add(centres, half_sizes)
        boxes = node.emit("np.concatenate", *corners, axis=-1)
    return node.emit(
        "nn.non_max_suppression",
        boxes,
        scores,
        scalar_or_default(max_boxes, 0, I64),
        scalar_or_default(iou_threshold, 0, F32),
        scalar_or_default(score_threshold, -math.inf, F32),
    )
