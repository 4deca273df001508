"""Pooling and resizing."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import Size, dtype
from mlrt.frontends.tflite.registry import Node, Operand, operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, F64, I64
from mlrt_ops.core.types import RuleError

_FRACTION = 1 << 10  # Where signed integers are resized, positions count in these.


def window(node: Node, count: int) -> dict[str, Any]:
    """The attributes of a window over `count` axes, from the operator's options."""
    options, axes = node.operator.options, "dhw"[-count:]
    if options.get("padding") not in (0, 1):
        raise RuleError("its padding must be SAME or VALID")
    return {
        "strides": [options.get(f"stride_{axis}", 0) for axis in axes],
        "dilations": [options.get(f"dilation_{axis}_factor", 1) for axis in axes],
        "padding": None if options["padding"] else "same_upper",
    }


def _pool(node: Node, kernel: str, x: Value) -> Value:
    given = window(node, 2)
    taps = [node.operator.options.get(f"filter_{side}", 0) for side in ("height", "width")]
    return node.channels_last(node.emit(kernel, node.channels_first(x), window=taps, **given))


@operator("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(node: Node, x: Value, *, fused_activation_function: int = 0) -> Value:
    if node.name == "L2_POOL_2D":
        result = node.map("nn.root", _pool(node, "nn.average_pool", node.map("np.square", x)))
    else:
        result = _pool(node, f"nn.{node.name[:-3].lower()}", x)
    return integers.activate(node, result, fused_activation_function)


@quantized("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool_integers(node: Node, x: Operand, *, fused_activation_function: int = 0) -> Value:
    if node.name == "MAX_POOL_2D":
        result = _pool(node, "nn.max_pool", x.value)
    else:
        result = integers.rounded(
            node, _pool(node, "nn.average_pool", node.cast(x.value, F64)), x.dtype
        )
    if not fused_activation_function:
        return result
    limits = integers.step_bounds(node, *integers.bounds(fused_activation_function))
    return node.map("np.clip", result, *limits)


def _spans(node: Node, old: Size, new: Size, align_corners: bool) -> tuple[Size, Size]:
    """The two lengths whose ratio is how far the source moves for each step in the result."""
    if not align_corners:
        return old, new
    # A result of one element has no two corners to align.
    less = node.compute("np.minimum", node.compute("np.subtract", new, 1), 1)
    return node.compute("np.subtract", old, less), node.compute("np.subtract", new, less)


@operator("RESIZE_NEAREST_NEIGHBOR", takes="integers")
def resize_nearest(
    node: Node,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """Positions are rounded in float32, which decides those that fall between two elements."""

    def floats(number: Size) -> Value:
        return node.cast(number, F32) if isinstance(number, Value) else node.constant(number, F32)

    x = node.channels_first(x)
    for axis, new in zip((3, 2), node.items(size)[::-1], strict=True):
        old = node.size(x, axis)
        ratio = node.emit("np.divide", *map(floats, _spans(node, old, new, align_corners)))
        at = node.emit("np.add", floats(node.emit("np.arange", 0, new, 1)), half_pixel_centers / 2)
        at = node.emit("np.multiply", at, ratio)
        whole = integers.rounded(node, at, np.dtype(np.int32)) if align_corners else at
        places = node.emit("np.minimum", node.cast(whole, I64), node.compute("np.subtract", old, 1))
        x = node.emit("np.take", x, places, axis=axis)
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
    style = (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )
    x = node.channels_first(x)
    return node.channels_last(
        node.emit("nn.resize", x, size, axes=[2, 3], mode="linear", coordinates=style)
    )


@quantized("RESIZE_BILINEAR")
def resize_integers(
    node: Node,
    x: Operand,
    size: Operand,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    if x.dtype == integers.U8:
        options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
        resized = resize_bilinear(node, node.cast(x.value, F32), size.value, **options)
        return integers.rounded(node, resized, x.dtype)
    images = node.cast(node.channels_first(x.value), F32 if x.dtype.itemsize == 1 else F64)
    for axis, new in zip((3, 2), node.items(size.value)[::-1], strict=True):
        images = _interpolate(node, images, axis, new, align_corners, half_pixel_centers)
        images = node.cast(images, F64)  # The second pass has more bits than float32 holds.
    return integers.rounded(node, node.channels_last(images), x.dtype)


def _interpolate(node: Node, x: Value, axis: int, new: Size, corners: bool, centres: bool) -> Value:
    old = node.size(x, axis)
    source, target = _spans(node, old, new, corners)
    nudged = node.compute(
        "np.add",
        node.compute("np.multiply", source, _FRACTION),
        node.compute("np.floor_divide", target, 2),
    )
    step = node.compute("np.floor_divide", nudged, target)
    at = node.emit("np.multiply", node.emit("np.arange", 0, new, 1), step)
    if centres:
        shift = node.compute(
            "np.subtract", node.compute("np.floor_divide", step, 2), _FRACTION // 2
        )
        at = node.emit("np.add", at, shift)
    last = node.compute("np.subtract", old, 1)
    below = node.emit("np.floor_divide", at, _FRACTION)
    near, far = (
        node.emit("np.take", x, node.emit("np.clip", place, 0, last), axis=axis)
        for place in (below, node.emit("np.add", below, 1))
    )
    share = node.emit(
        "np.divide", node.cast(node.emit("np.remainder", at, _FRACTION), dtype(x)), _FRACTION
    )
    share = node.reshape(share, [-1, *[1] * (3 - axis)])
    return node.emit(
        "np.add", near, node.emit("np.multiply", node.emit("np.subtract", far, near), share)
    )
