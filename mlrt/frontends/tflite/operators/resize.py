"""Image resizing: nearest neighbour and bilinear."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.emitter import Size, dtype
from mlrt.frontends.tflite.quantized_math import U8, round_to_int
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64, I64
from mlrt_ops.core.types import RuleError

_ONE_PIXEL = 1 << 10  # LiteRT resizes signed integers with positions of 10 fractional bits.


def _scale_fraction(
    node: Node, old_size: Size, new_size: Size, align_corners: bool
) -> tuple[Size, Size]:
    """The numerator and denominator of the distance in the input between two output pixels."""
    if not align_corners:
        return old_size, new_size
    # Both sizes are reduced by 1, unless the output has a single pixel and so no two corners.
    reduction = node.compute_size("np.minimum", node.compute_size("np.subtract", new_size, 1), 1)
    numerator = node.compute_size("np.subtract", old_size, reduction)
    denominator = node.compute_size("np.subtract", new_size, reduction)
    return numerator, denominator


@operator("RESIZE_NEAREST_NEIGHBOR", takes="integers")
def resize_nearest(
    node: Node,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """Resize by nearest neighbour. Positions are in float32, so that ties round as in LiteRT."""

    def to_float32(number: Size) -> Value:
        return node.cast(number, F32) if isinstance(number, Value) else node.constant(number, F32)

    x = node.channels_first(x)
    for axis, new_size in zip((3, 2), node.int_elements(size)[::-1], strict=True):
        old_size = node.size(x, axis)
        ratio = node.emit(
            "np.divide", *map(to_float32, _scale_fraction(node, old_size, new_size, align_corners))
        )
        positions = node.emit(
            "np.add", to_float32(node.emit("np.arange", 0, new_size, 1)), half_pixel_centers / 2
        )
        positions = node.emit("np.multiply", positions, ratio)
        rounded = round_to_int(node, positions, np.dtype(np.int32)) if align_corners else positions
        indices = node.emit(
            "np.minimum", node.cast(rounded, I64), node.compute_size("np.subtract", old_size, 1)
        )
        x = node.emit("np.take", x, indices, axis=axis)
    return node.channels_last(x)


@operator("RESIZE_BILINEAR")
def resize_bilinear(
    node: Node,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    if align_corners and half_pixel_centers:
        raise RuleError("it cannot have both align_corners and half_pixel_centers")
    if align_corners:
        coordinates = "align_corners"
    else:
        coordinates = "half_pixel" if half_pixel_centers else "asymmetric"
    x = node.channels_first(x)
    return node.channels_last(
        node.emit("nn.resize", x, size, axes=[2, 3], mode="linear", coordinates=coordinates)
    )


@quantized("RESIZE_BILINEAR")
def resize_bilinear_quantized(
    node: Node,
    x: Operand,
    size: Operand,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """Resize uint8 in floats, and signed types with fixed-point positions, one axis at a time."""
    if x.dtype == U8:
        options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
        resized = resize_bilinear(node, node.cast(x.value, F32), size.value, **options)
        return round_to_int(node, resized, x.dtype)
    images = node.cast(node.channels_first(x.value), F32 if x.dtype.itemsize == 1 else F64)
    for axis, new_size in zip((3, 2), node.int_elements(size.value)[::-1], strict=True):
        images = _interpolate_axis(node, images, axis, new_size, align_corners, half_pixel_centers)
        images = node.cast(images, F64)  # The second pass has more bits than float32 holds.
    return round_to_int(node, node.channels_last(images), x.dtype)


def _interpolate_axis(
    node: Node, x: Value, axis: int, new_size: Size, align_corners: bool, half_pixel_centers: bool
) -> Value:
    """Linearly resize one axis of an NCHW image, with LiteRT's fixed-point positions."""
    old_size = node.size(x, axis)
    numerator, denominator = _scale_fraction(node, old_size, new_size, align_corners)
    rounded_numerator = node.compute_size(
        "np.add",
        node.compute_size("np.multiply", numerator, _ONE_PIXEL),
        node.compute_size("np.floor_divide", denominator, 2),
    )
    step = node.compute_size("np.floor_divide", rounded_numerator, denominator)
    positions = node.emit("np.multiply", node.emit("np.arange", 0, new_size, 1), step)
    if half_pixel_centers:
        shift = node.compute_size(
            "np.subtract", node.compute_size("np.floor_divide", step, 2), _ONE_PIXEL // 2
        )
        positions = node.emit("np.add", positions, shift)
    last = node.compute_size("np.subtract", old_size, 1)
    lower_index = node.emit("np.floor_divide", positions, _ONE_PIXEL)
    lower, upper = (
        node.emit("np.take", x, node.emit("np.clip", index, 0, last), axis=axis)
        for index in (lower_index, node.emit("np.add", lower_index, 1))
    )
    fraction = node.cast(node.emit("np.remainder", positions, _ONE_PIXEL), dtype(x))
    weight = node.reshape(node.emit("np.divide", fraction, _ONE_PIXEL), [-1, *[1] * (3 - axis)])
    difference = node.emit("np.subtract", upper, lower)
    return node.emit("np.add", lower, node.emit("np.multiply", difference, weight))
