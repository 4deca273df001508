"""Resizing, cropping and warping of images."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from mlrt.frontends.emitter import Size, dtype
from mlrt.frontends.lowerings import indexing, resize
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.elementwise import polynomial
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.types import RuleError

operator("ResizeNearestNeighbor")(resize.resize_nearest)


@operator("ResizeBilinear")
def resize_bilinear(
    node: Node,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    images = node.cast(node.with_rank(x, 4), F32)
    return resize.resize_bilinear(
        node, images, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers
    )


@operator("ResizeBicubic")
def resize_bicubic(
    node: Node,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    options: dict[str, Any] = {"coordinates": "align_corners" if align_corners else "asymmetric"}
    if half_pixel_centers:
        options = {"coordinates": "half_pixel", "cubic_coefficient": -0.5, "exclude_outside": True}
    images = node.channels_first(node.cast(node.with_rank(x, 4), F32))
    return node.channels_last(
        node.emit("nn.resize", images, size, axes=[2, 3], mode="cubic", **options)
    )


def _floats_up_to(node: Node, count: Size, trailing: int = 0) -> Value:
    return node.cast(indexing.iota(node, count, trailing), F32)


def _float(node: Node, size: Size) -> Value:
    return node.cast(size, F32) if isinstance(size, Value) else node.constant(size, F32)


def _resample(
    node: Node, x: Value, size: Value, weights_of: Callable[[int, Size, Size], Value]
) -> Value:
    """Resize each spatial axis by the (new, old) matrix that `weights_of(axis, old, new)` gives."""
    images = node.channels_first(node.cast(node.with_rank(x, 4), F32))
    vertical, horizontal = (
        weights_of(axis, node.size(images, 2 + axis), new)
        for axis, new in enumerate(node.int_elements(size, 2))
    )
    narrowed = node.emit("np.matmul", images, node.transpose(horizontal, [1, 0]))
    return node.channels_last(node.emit("np.matmul", vertical, narrowed))


@operator("ResizeArea")
def resize_area(node: Node, x: Value, size: Value, *, align_corners: bool = False) -> Value:
    if align_corners:
        raise RuleError("align_corners is not supported")

    def overlaps(axis: int, old: Size, new: Size) -> Value:
        scale, pixels = (
            node.emit("np.divide", _float(node, old), _float(node, new)),
            _floats_up_to(node, old),
        )
        starts = node.emit("np.multiply", _floats_up_to(node, new, 1), scale)
        ends = node.emit(
            "np.minimum", node.emit("np.add", starts, scale), node.emit("np.add", pixels, 1)
        )
        lengths = node.emit("np.subtract", ends, node.emit("np.maximum", starts, pixels))
        return node.emit("np.divide", node.emit("nn.relu", lengths), scale)

    return _resample(node, x, size, overlaps)


def _filter_weights(node: Node, kind: str, distance: Value) -> Value:
    """A resampling filter's weight at each `distance`, up to a constant factor."""
    if kind == "triangle":
        radius, weights = 1.0, polynomial(node, distance, -1, 1)
    elif kind == "gaussian":
        radius, weights = 1.5, node.emit("np.exp", polynomial(node, distance, -2, 0, 0))
    elif kind in ("keyscubic", "mitchellcubic"):
        near, far = _CUBICS[kind]
        pieces = (polynomial(node, distance, *coefficients) for coefficients in (near, far))
        radius, weights = 2.0, node.emit("np.where", node.emit("np.less", distance, 1), *pieces)
    elif kind in ("lanczos1", "lanczos3", "lanczos5"):
        radius, angle = (
            float(kind[-1]),
            node.emit("np.maximum", node.emit("np.multiply", distance, math.pi), 1e-3),
        )
        sines = (node.emit("np.sin", x) for x in (angle, node.emit("np.divide", angle, radius)))
        weights = node.emit(
            "np.divide", node.emit("np.multiply", *sines), node.emit("np.square", angle)
        )
    else:
        raise RuleError(f"the filter {kind!r} is not supported")
    return node.emit("np.where", node.emit("np.less", distance, radius), weights, 0)


# The coefficients of each cubic filter, for distances below 1 and from 1 to 2.
_CUBICS = {
    "keyscubic": ((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)),
    "mitchellcubic": ((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9)),
}


@operator("ScaleAndTranslate")
def scale_and_translate(
    node: Node,
    x: Value,
    size: Value,
    scales: Value,
    shifts: Value,
    *,
    kernel_type: str,
    antialias: bool,
) -> Value:
    def weights_of(axis: int, old: Size, new: Size) -> Value:
        scale, shift = (node.getitem(vector, [axis]) for vector in (scales, shifts))
        centres = node.emit(
            "np.divide",
            node.emit("np.subtract", node.emit("np.add", _floats_up_to(node, new, 1), 0.5), shift),
            scale,
        )
        distance = node.emit(
            "np.abs",
            node.emit("np.subtract", node.emit("np.add", _floats_up_to(node, old), 0.5), centres),
        )
        if antialias:
            distance = node.emit("np.multiply", distance, node.emit("np.minimum", scale, 1))
        weights = _filter_weights(node, kernel_type.lower(), distance)
        totals = node.emit("np.sum", weights, axis=1, keepdims=True)
        is_inside = node.emit(
            "np.equal", centres, node.emit("np.clip", centres, 0, _float(node, old))
        )
        is_kept = node.emit("np.logical_and", is_inside, node.emit("np.not_equal", totals, 0))
        return node.emit("np.where", is_kept, node.emit("np.divide", weights, totals), 0)

    return _resample(node, x, size, weights_of)


@operator("CropAndResize")
def crop_and_resize(
    node: Node,
    x: Value,
    boxes: Value,
    owners: Value,
    size: Value,
    *,
    method: str,
    extrapolation_value: float,
) -> Value:
    """Sample each box, whose corners are fractions of the image number `owners[box]`."""
    taps, is_inside = [], node.constant(True)
    for axis, count in enumerate(node.int_elements(size, 2)):
        last = _float(node, node.compute_size("np.subtract", node.size(x, axis + 1), 1))
        low, high = (node.getitem(boxes, [slice(None), axis + side, None, None]) for side in (0, 2))
        extent = node.emit("np.multiply", node.emit("np.subtract", high, low), last)
        intervals = _float(node, node.compute_size("np.subtract", count, 1))
        offsets = node.emit(
            "np.multiply",
            _floats_up_to(node, count, 1 - axis),
            node.emit("np.divide", extent, intervals),
        )
        offsets = node.emit(
            "np.where",
            node.emit("np.greater", intervals, 0),
            offsets,
            node.emit("np.multiply", extent, 0.5),
        )
        places = node.emit("np.add", node.emit("np.multiply", low, last), offsets)
        clipped = node.emit("np.clip", places, 0, last)
        is_inside = node.emit("np.logical_and", is_inside, node.emit("np.equal", places, clipped))
        taps.append(_interpolation_taps(node, clipped, method))
    images = node.getitem(indexing.check_non_negative(node, owners), [..., None, None])
    terms = [
        node.emit(
            "np.multiply",
            node.cast(node.getitem(x, [images, row, column]), F32),
            node.getitem(node.emit("np.multiply", a, b), [..., None]),
        )
        for (row, a), (column, b) in itertools.product(*taps)
    ]
    total = functools.reduce(functools.partial(node.emit, "np.add"), terms)
    return node.emit("np.where", node.getitem(is_inside, [..., None]), total, extrapolation_value)


@operator("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def transform(
    node: Node,
    x: Value,
    matrices: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Value:
    """Sample each image where its matrix sends each pixel. A matrix is its first eight elements."""
    height, width = node.int_elements(size, 2)
    ys, xs = _floats_up_to(node, height, 1), _floats_up_to(node, width)

    def project(row: int) -> Value:
        a, b, *c = (
            node.getitem(matrices, [slice(None), index, None, None])
            for index in range(8)[3 * row :][:3]
        )
        terms = node.emit(
            "np.add", node.emit("np.multiply", a, xs), node.emit("np.multiply", b, ys)
        )
        return node.emit("np.add", terms, c[0] if c else 1)

    taps, divisor = [], project(2)
    for axis in (1, 2):
        length = _float(node, node.size(x, axis))
        places = _moved_inside(
            node, node.emit("np.divide", project(2 - axis), divisor), length, fill_mode
        )
        taps.append(_interpolation_taps(node, places, interpolation.lower()))
    images, terms = indexing.iota(node, node.size(x, 0), 2), []
    for (row, a), (column, b) in itertools.product(*taps):
        inside = [
            node.emit("np.clip", index, 0, node.compute_size("np.subtract", node.size(x, axis), 1))
            for axis, index in ((1, row), (2, column))
        ]
        is_inside = node.emit(
            "np.logical_and",
            node.emit("np.equal", row, inside[0]),
            node.emit("np.equal", column, inside[1]),
        )
        pixels = node.cast(node.getitem(x, [images, *inside]), F32)
        pixels = node.emit("np.where", node.getitem(is_inside, [..., None]), pixels, fill or 0)
        terms.append(
            node.emit(
                "np.multiply", pixels, node.getitem(node.emit("np.multiply", a, b), [..., None])
            )
        )
    return node.cast(functools.reduce(functools.partial(node.emit, "np.add"), terms), dtype(x))


def _moved_inside(node: Node, places: Value, length: Value, mode: str) -> Value:
    """Bring the places that lie outside an axis into it, unless `mode` is "CONSTANT"."""
    if mode == "CONSTANT":
        return places
    last = node.emit("np.subtract", length, 1)
    moved = places
    if mode == "REFLECT":
        period = node.emit("np.multiply", length, 2)
        phase = node.emit("np.remainder", places, period)
        moved = node.emit(
            "np.minimum",
            phase,
            node.emit("np.subtract", node.emit("np.subtract", period, 1), phase),
        )
    elif mode == "WRAP":
        # TensorFlow counts the turns by `last`, but takes off `length` for each.
        turns = node.emit(
            "np.trunc", node.emit("np.divide", places, node.emit("np.maximum", last, 1))
        )
        turns = node.emit(
            "np.where", node.emit("np.less", places, 0), node.emit("np.subtract", turns, 1), turns
        )
        wrapped = node.emit("np.subtract", places, node.emit("np.multiply", turns, length))
        moved = node.emit(
            "np.where",
            node.emit("np.equal", places, node.emit("np.clip", places, 0, last)),
            places,
            wrapped,
        )
    return node.emit("np.clip", moved, 0, last)


def _interpolation_taps(node: Node, places: Value, method: str) -> list[tuple[Value, Value]]:
    """The pixels that each of `places` is interpolated from, with their weights."""
    if method == "nearest":
        return [
            (
                node.cast(node.emit("np.floor", node.emit("np.add", places, 0.5)), I64),
                node.constant([1], F32),
            )
        ]
    below, above = node.emit("np.floor", places), node.emit("np.ceil", places)
    fraction = node.emit("np.subtract", places, below)
    return [
        (node.cast(below, I64), node.emit("np.subtract", 1, fraction)),
        (node.cast(above, I64), fraction),
    ]
