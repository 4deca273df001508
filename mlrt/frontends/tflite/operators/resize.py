"""Image resizing: nearest neighbour and bilinear."""

from __future__ import annotations

from mlrt.frontends.emitter import Size, dtype
from mlrt.frontends.lowerings import resize
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import U8, round_to_int
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64

_ONE_PIXEL = 1 << 10  # LiteRT resizes signed integers with positions of 10 fractional bits.

operator("RESIZE_NEAREST_NEIGHBOR", takes="integers")(resize.resize_nearest)
operator("RESIZE_BILINEAR")(resize.resize_bilinear)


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
        resized = resize.resize_bilinear(node, node.cast(x.value, F32), size.value, **options)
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
    numerator, denominator = resize.scale_fraction(node, old_size, new_size, align_corners)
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
