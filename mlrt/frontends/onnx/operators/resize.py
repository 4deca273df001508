"""Resizing images, and sampling them on a grid."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import constant_value, dtype, require_last_dim, static_length
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.dtypes import F32, F64, I64
from mlrt_ops.core.types import RuleError, TensorType


def _resize_by_scales(
    node: Node, x: Value, scales: Value, region: Value | None, axes: Ints, **attributes: Any
) -> Value:
    """Resize `axes`, or all axes, by `scales`. `region` is the part to crop, if any.

    With constant scales, the axes that do not change are left out. If the rest are whole numbers,
    the output's sizes are exact multiples of the input's, which type inference can follow.
    """
    factors = constant_value(scales)
    if factors is not None and region is None:
        x = x if axes else node.with_rank(x, factors.size)
        pairs = zip(axes or range(factors.size), factors.tolist(), strict=True)
        changed = {axis: factor for axis, factor in pairs if factor != 1}
        if not changed:
            return x
        axes, scales = list(changed), node.constant(list(changed.values()), F32)
        if all(factor.is_integer() and factor > 0 for factor in changed.values()):
            sizes = [
                node.multiply(node.dim(x, axis), int(factor)) for axis, factor in changed.items()
            ]
            return node.emit("nn.resize", x, node.int_vector(*sizes), axes=axes, **attributes)
    # The sizes are computed in float32, as in onnxruntime, so that 10 * 0.7 is 7, and not 6.
    size = node.cast(node.multiply(node.cast(_sizes_along(node, x, axes), F32), scales), I64)
    region = region or node.constant([], F32)
    return node.emit("nn.rescale", x, scales, region, size, axes=axes, **attributes)


def _sizes_along(node: Node, x: Value, axes: Ints) -> Value:
    return node.emit("np.take", node.shape_of(x), axes) if axes else node.shape_of(x)


@operator("Upsample", moves_data=True)
def upsample_7(node: Node, x: Value, *, scales: list[float], mode: str = "nearest") -> Value:
    return resize_10(node, x, node.constant(scales, F32), mode=mode)


@operator("Upsample", since=9, moves_data=True)
@operator("Resize", since=10, moves_data=True)
def resize_10(node: Node, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    mode = decode_enum(
        "mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"}
    )
    attributes = {"mode": mode, "coordinates": "asymmetric", "rounding": "ceil_if_shrinking"}
    return _resize_by_scales(node, x, scales, region=None, axes=None, **attributes)


@operator("Resize", since=11, moves_data=True)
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
    attributes: dict[str, Any] = {"mode": mode, "coordinates": coordinate_transformation_mode}
    if mode == "nearest":
        attributes["rounding"] = nearest_mode
    else:
        attributes |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
        attributes["cubic_coefficient"] = cubic_coeff_a if mode == "cubic" else None
    region = roi if coordinate_transformation_mode == "tf_crop_and_resize" else None
    attributes["fill"] = region and extrapolation_value
    # Exporters pass an empty tensor for whichever of `scales` and `sizes` is unused.
    has_scales = scales is not None and static_length(scales)
    if sizes is None or static_length(sizes) == 0 or has_scales:
        if scales is None:
            raise RuleError("needs either scales or sizes")
        return _resize_by_scales(node, x, scales, region, axes, **attributes)
    return _resize_to_sizes(node, x, sizes, region, axes, keep_aspect_ratio_policy, **attributes)


def _resize_to_sizes(
    node: Node,
    x: Value,
    sizes: Value,
    region: Value | None,
    axes: Ints,
    policy: str,
    **attributes: Any,
) -> Value:
    """Resize `axes`, or all axes, to `sizes`. `region` is the part to crop, if any.

    A `policy` that keeps the aspect ratio uses one scale for all axes, and rounds the sizes.
    """
    if not axes and (ndim := static_length(sizes)) is not None:
        x = node.with_rank(x, ndim)
    policies = {"stretch": None, "not_larger": "np.min", "not_smaller": "np.max"}
    scale_reducer = decode_enum("keep_aspect_ratio_policy", policy, policies)
    if scale_reducer is None and region is None:
        return node.emit("nn.resize", x, sizes, axes=axes, **attributes)
    scales = empty = node.constant([], F32)
    if scale_reducer is not None:
        input_sizes = node.cast(_sizes_along(node, x, axes), F32)
        scale = node.emit(scale_reducer, node.divide(node.cast(sizes, F32), input_sizes))
        scales = node.emit("nn.expand", scale, node.shape_of(input_sizes))
        sizes = node.cast(node.add(node.cast(node.multiply(input_sizes, scale), F64), 0.5), I64)
    return node.emit("nn.rescale", x, scales, region or empty, sizes, axes=axes, **attributes)


@operator("AffineGrid", since=20, float32=True)
def affine_grid(node: Node, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """The sampling grid for a batch of affine maps `theta`, in coordinates from -1 to 1.

    Replaces the standard body, which squeezes away a batch of one, and then fails.
    """
    spatial_rank = (static_length(size) or require_last_dim(theta) + 1) - 2
    if spatial_rank not in (2, 3):
        raise RuleError(f"needs 2 or 3 spatial axes, got {spatial_rank}")
    theta = node.with_type(
        theta, TensorType(dtype(theta), (UNKNOWN, spatial_rank, spatial_rank + 1))
    )
    size = node.with_type(size, TensorType(I64, (spatial_rank + 2,)))

    def column(index: int) -> Value:
        return node.index(theta, f":, {'None, ' * spatial_rank}:, {index}")

    grid = column(spatial_rank)
    for axis in range(spatial_rank):
        pixels = node.index(size, str(axis + 2))
        gaps = node.subtract(pixels, 1)
        offsets = node.subtract(node.multiply(node.arange(pixels), 2), gaps)
        span = node.emit("np.maximum", gaps, 1) if align_corners else pixels
        coordinates = node.divide(*(node.cast(v, dtype(theta)) for v in (offsets, span)))
        coordinates = node.index(coordinates, ":" + ", None" * (spatial_rank - axis))
        # The columns of `theta` list the innermost axis first.
        grid = node.add(grid, node.multiply(coordinates, column(spatial_rank - 1 - axis)))
    return grid


@operator("GridSample", float32=True)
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
    shifted = node.add(node.index(grid, "::-1", axis=-1), 1)
    sizes = node.cast(node.shape_of(x, start=2), dtype(shifted))
    if align_corners:
        points = node.multiply(node.divide(shifted, 2), node.subtract(sizes, 1))
    else:
        points = node.divide(node.subtract(node.multiply(shifted, sizes), 1), 2)
    floats = x if dtypes.is_float(dtype(x)) else node.cast(x, F64)
    attributes = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    y = node.emit("nn.sample", floats, points, align_corners=bool(align_corners), **attributes)
    return node.cast(y, dtype(x))
