"""Resizing, sampling and object detection."""

from __future__ import annotations

import functools
import importlib.util
import math
from typing import Any

from mlrt.frontends.onnx.registry import Ints, Node, choice, dtype, last_size, length, operator
from mlrt.frontends.onnx.scope import known
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import F32, F64, I64
from mlrt_ops.core.types import RuleError, TensorType


def _rescale(
    node: Node, x: Value, scales: Value, region: Value | None, axes: Ints, **given: Any
) -> Value:
    factors = known(scales)
    if factors is not None and region is None:
        x = x if axes else node.with_rank(x, factors.size)
        pairs = zip(axes or range(factors.size), factors.tolist(), strict=True)
        changed = {axis: factor for axis, factor in pairs if factor != 1}
        if not changed:
            return x
        axes, scales = list(changed), node.constant(list(changed.values()), F32)
        if all(factor.is_integer() and factor > 0 for factor in changed.values()):
            sizes = [node.multiply(node.size(x, axis), int(f)) for axis, f in changed.items()]
            return node.emit("nn.resize", x, node.vector(*sizes), axes=axes, **given)
    # In float32, as in onnxruntime, so that 10 * 0.7 is 7 and not just under it.
    size = node.cast(node.multiply(node.cast(_sizes(node, x, axes), F32), scales), I64)
    region = region or node.constant([], F32)
    return node.emit("nn.rescale", x, scales, region, size, axes=axes, **given)


def _sizes(node: Node, x: Value, axes: Ints) -> Value:
    return node.emit("np.take", node.sizes(x), axes) if axes else node.sizes(x)


@operator("Upsample", moves=True)
def upsample_7(node: Node, x: Value, *, scales: list[float], mode: str = "nearest") -> Value:
    return resize_10(node, x, node.constant(scales, F32), mode=mode)


@operator("Upsample", since=9, moves=True)
@operator("Resize", since=10, moves=True)
def resize_10(node: Node, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    mode = choice("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    given = {"mode": mode, "coordinates": "asymmetric", "rounding": "ceil_if_shrinking"}
    return _rescale(node, x, scales, None, None, **given)


@operator("Resize", since=11, moves=True)
def resize_11(
    node: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    given: dict[str, Any] = {"mode": mode, "coordinates": coordinate_transformation_mode}
    if mode == "nearest":
        given["rounding"] = nearest_mode
    else:
        given |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
        given["cubic_coefficient"] = cubic_coeff_a if mode == "cubic" else None
    region = roi if coordinate_transformation_mode == "tf_crop_and_resize" else None
    given["fill"] = region and extrapolation_value
    if sizes is None or length(sizes) == 0 or (scales is not None and length(scales)):
        if scales is None:
            raise RuleError("needs either scales or sizes")
        return _rescale(node, x, scales, region, axes, **given)
    if not axes and (count := length(sizes)) is not None:
        x = node.with_rank(x, count)
    policies = {"stretch": None, "not_larger": "np.min", "not_smaller": "np.max"}
    pick = choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies)
    if pick is None and region is None:
        return node.emit("nn.resize", x, sizes, axes=axes, **given)
    scales = nothing = node.constant([], F32)
    if pick is not None:
        old = node.cast(_sizes(node, x, axes), F32)
        scale = node.emit(pick, node.divide(node.cast(sizes, F32), old))
        scales = node.emit("nn.expand", scale, node.sizes(old))
        sizes = node.cast(node.add(node.cast(node.multiply(old, scale), F64), 0.5), I64)
    return node.emit("nn.rescale", x, scales, region or nothing, sizes, axes=axes, **given)


@operator("AffineGrid", since=20, wide=True)
def affine_grid(node: Node, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """The standard's body squeezes away a batch of one, and then fails."""
    count = (length(size) or last_size(theta) + 1) - 2
    if count not in (2, 3):
        raise RuleError(f"needs 2 or 3 spatial axes, got {count}")
    theta = node.checked(theta, TensorType(dtype(theta), (UNKNOWN, count, count + 1)))
    size = node.checked(size, TensorType(I64, (count + 2,)))

    def column(at: int) -> Value:
        return node.index(theta, f":, {'None, ' * count}:, {at}")

    grid = column(count)
    for axis in range(count):
        pixels = node.index(size, str(axis + 2))
        gaps = node.subtract(pixels, 1)
        offsets = node.subtract(node.multiply(node.arange(pixels), 2), gaps)
        span = node.emit("np.maximum", gaps, 1) if align_corners else pixels
        line = node.divide(*(node.cast(v, dtype(theta)) for v in (offsets, span)))
        line = node.index(line, ":" + ", None" * (count - axis))
        grid = node.add(grid, node.multiply(line, column(count - 1 - axis)))  # Innermost first.
    return grid


@operator("GridSample", wide=True)
def grid_sample(
    node: Node,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    # The grid runs from -1 to 1, and lists the innermost axis first.
    unit = node.add(node.index(grid, "::-1", axis=-1), 1)
    sizes = node.cast(node.sizes(x, start=2), dtype(unit))
    if align_corners:
        points = node.multiply(node.divide(unit, 2), node.subtract(sizes, 1))
    else:
        points = node.divide(node.subtract(node.multiply(unit, sizes), 1), 2)
    real = x if dtypes.is_float(dtype(x)) else node.cast(x, F64)
    given = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    y = node.emit("nn.sample", real, points, align_corners=bool(align_corners), **given)
    return node.cast(y, dtype(x))


def _roi_align(
    usual: str,
    node: Node,
    x: Value,
    rois: Value,
    images: Value,
    /,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = choice(
        "coordinate_transformation_mode", coordinate_transformation_mode or usual, shifts
    )
    return node.emit(
        "nn.roi_align",
        x,
        node.subtract(node.multiply(rois, spatial_scale), shift),
        images,
        size=[output_height, output_width],
        mode=choice("mode", mode.lower(), {"avg": "average", "max": "max"}),
        samples=max(sampling_ratio, 0),
        least=None if shift else 1.0,
    )


operator("RoiAlign", wide=True)(functools.partial(_roi_align, "output_half_pixel"))
operator("RoiAlign", since=16, wide=True)(functools.partial(_roi_align, "half_pixel"))


@operator("MaxRoiPool", wide=True)
def max_roi_pool(
    node: Node, x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    boxes = node.multiply(node.index(rois, ":, 1:"), spatial_scale)
    images = node.cast(node.index(rois, ":, 0"), I64)
    return node.emit("nn.roi_max_pool", x, boxes, images, size=pooled_shape)


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centres, halves = node.index(boxes, "..., :2"), node.divide(node.index(boxes, "..., 2:"), 2)
        corners = node.subtract(centres, halves), node.add(centres, halves)
        boxes = node.emit("np.concatenate", *corners, axis=-1)
    limits = [
        node.constant(default, kind) if given is None or length(given) == 0 else node.scalar(given)
        for given, default, kind in ((most, 0, I64), (overlap, 0, F32), (least, -math.inf, F32))
    ]
    return node.emit("nn.non_max_suppression", boxes, scores, *limits)


@operator("ImageDecoder")
def image_decoder(node: Node, data: Value, *, pixel_format: str = "RGB") -> Value:
    if importlib.util.find_spec("PIL") is None:
        raise ValueError("decoding images needs Pillow: pip install pillow")
    gray = choice("pixel_format", pixel_format, {"RGB": False, "BGR": False, "Grayscale": True})
    image = node.emit("nn.decode_image", data, gray=gray)
    return node.index(image, "..., ::-1") if pixel_format == "BGR" else image
