"""Image resizing: nearest neighbour and bilinear."""

from __future__ import annotations

import numpy as np

from mlrt.frontends.emitter import (
    Emitter,
    Size,
)
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F32, I64
from mlrt_ops.core.types import RuleError


def scale_fraction(
    node: Emitter, old_size: Size, new_size: Size, align_corners: bool
) -> tuple[Size, Size]:
    """The numerator and denominator of the distance in the input between two output pixels."""
    if not align_corners:
        return old_size, new_size
    # Both sizes are reduced by 1, unless the output has a single pixel and so no two corners.
    reduction = node.compute_size("np.minimum", node.compute_size("np.subtract", new_size, 1), 1)
    numerator = node.compute_size("np.subtract", old_size, reduction)
    denominator = node.compute_size("np.subtract", new_size, reduction)
    return numerator, denominator


def resize_nearest(
    node: Emitter,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """Resize by nearest neighbour. Positions are float32, so ties round as in TensorFlow."""

    def to_float32(number: Size) -> Value:
        return node.cast(number, F32) if isinstance(number, Value) else node.constant(number, F32)

    x = node.channels_first(x)
    for axis, new_size in zip((3, 2), node.int_elements(size)[::-1], strict=True):
        old_size = node.size(x, axis)
        ratio = node.emit(
            "np.divide", *map(to_float32, scale_fraction(node, old_size, new_size, align_corners))
        )
        positions = node.emit(
            "np.add", to_float32(node.emit("np.arange", 0, new_size, 1)), half_pixel_centers / 2
        )
        positions = node.emit("np.multiply", positions, ratio)
        if align_corners:
            positions = node.emit("nn.quantize", positions, 1, np.int32(0), rounding="away")
        indices = node.emit(
            "np.minimum", node.cast(positions, I64), node.compute_size("np.subtract", old_size, 1)
        )
        x = node.emit("np.take", x, indices, axis=axis)
    return node.channels_last(x)


def resize_bilinear(
    node: Emitter,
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
