"""Convolutions, and Col2Im."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.onnx import qdq
from mlrt.frontends.onnx.attributes import Ints, decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.normalization import reshape_per_channel
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, rank, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dims, types
from mlrt_ops.core.types import RuleError


def padding_attributes(auto_pad: str, pads: Ints) -> dict[str, Any]:
    """ONNX's `auto_pad` and `pads`, as attributes of the convolution and pooling kernels."""
    if auto_pad in ("NOTSET", ""):
        return {"pads": pads}
    modes = {"VALID": None, "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}
    return {"padding": decode_enum("auto_pad", auto_pad, modes)}


def check_kernel_shape(w: Value, kernel_shape: Ints) -> None:
    """Refuse a `kernel_shape` attribute that contradicts the shape of the weights."""
    actual = types.shape_of(w.type)[2:]
    if not kernel_shape or not actual:
        return
    if len(actual) != len(kernel_shape) or any(map(dims.differ, actual, kernel_shape)):
        raise RuleError(f"kernel_shape {kernel_shape} does not match the weights, {w.type}")


def _match_ranks(node: Node, x: Value, w: Value, kernel_shape: Ints) -> list[Value]:
    """Check `kernel_shape`, and return `x` and `w`. An unranked one gets the other's rank."""
    check_kernel_shape(w, kernel_shape)
    ndim = rank(w) or rank(x)
    return [v if ndim is None or rank(v) is not None else node.with_rank(v, ndim) for v in (x, w)]


def _add_bias(node: Node, y: Value, bias: Value | None) -> Value:
    return y if bias is None else node.add(y, reshape_per_channel(node, bias, y))


@operator("Conv", float32=True)
def conv(
    node: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = {"strides": strides, "dilations": dilations, **padding_attributes(auto_pad, pads)}
    x, w = _match_ranks(node, x, w, kernel_shape)
    if (y := qdq.conv(node, x, w, b, groups=group, **window)) is not None:
        return y
    return _add_bias(node, node.emit("nn.conv", x, w, groups=group, **window), b)


@operator("ConvTranspose", float32=True)
def conv_transpose(
    node: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    x, w = _match_ranks(node, x, w, kernel_shape)
    window = padding_attributes(auto_pad, pads)
    if output_shape:
        # This determines the pads. Some exporters include the batch and channel sizes in it.
        padding = "same_upper" if auto_pad == "SAME_UPPER" else "same_lower"
        window = {"padding": padding, "size": output_shape[2 - len(require_shape(x)) :]}
    window |= {"strides": strides, "dilations": dilations, "output_padding": output_padding}
    return _add_bias(node, node.emit("nn.conv_transpose", x, w, groups=group, **window), b)


@operator("CausalConvWithState", since=27, float32=True)
def causal_conv_with_state(
    node: Node,
    x: Value,
    w: Value,
    b: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Sequence[Value]:
    """Emit a depthwise causal convolution over `past` and then `x`, and the next `past`.

    Replaces the standard body, which needs a static number of channels.
    """
    x, w = node.with_rank(x, 3), node.with_rank(w, 3)
    steps, history = node.dim(x, 2), node.multiply(node.subtract(node.dim(w, 2), 1), dilation)
    state_shape = node.int_vector(node.shape_of(x, end=2), history)
    if past is not None:
        node.require(node.equal(node.shape_of(past), state_shape), "past_state has the wrong shape")
    past = past or node.emit("np.full", node.zero(dtype(x)), state_shape)
    extended = node.emit("np.concatenate", past, x, axis=2)
    offsets = node.index(node.multiply(node.arange(node.dim(w, 2)), dilation), ":, None")
    windows = node.emit("np.take", extended, node.add(offsets, node.arange(steps)), axis=2)
    y = _add_bias(node, node.index(node.emit("np.matmul", w, windows), ":, :, 0"), b)
    if decode_enum("activation", activation, {"none": False, "silu": True, "swish": True}):
        y = node.multiply(y, node.emit("nn.sigmoid", y))
    return [y, node.index(extended, "..., ?:", steps)]


@operator("DeformConv", float32=True)
def deform_conv(
    node: Node,
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    """Sample the input at each shifted kernel position, as in im2col, and then do a matmul."""
    x, w = _match_ranks(node, x, w, kernel_shape)
    spatial_rank = len(require_shape(w)) - 2
    offset = node.with_rank(offset, spatial_rank + 2)
    batch = node.dim(x, 0)
    kernel_sizes, output_sizes = node.shape_of(w, start=2), node.shape_of(offset, start=2)
    kernel_points, pixels = (node.emit("np.prod", sizes) for sizes in (kernel_sizes, output_sizes))

    def grid_points(sizes: Value, steps: Ints) -> Value:
        """The coordinates of every point of a grid with these steps, shaped (axis, point)."""
        points = node.emit("np.nonzero", node.emit("np.full", 1, sizes))
        return node.multiply(
            points, node.reshape(node.constant(steps or [1] * spatial_rank), spatial_rank, 1)
        )

    window_origins = node.subtract(
        grid_points(output_sizes, strides),
        node.constant([[n] for n in (pads or [0] * spatial_rank)[:spatial_rank]]),
    )
    kernel_offsets = node.index(
        node.emit("np.transpose", grid_points(kernel_sizes, dilations)), "..., None"
    )
    images = node.multiply(batch, offset_group)
    shifts = node.reshape(offset, images, kernel_points, spatial_rank, pixels)
    points = node.add(shifts, node.cast(node.add(kernel_offsets, window_origins), dtype(x)))
    group_channels = node.divide(node.dim(x, 1), offset_group)
    columns = node.emit(
        "nn.sample",
        node.reshape(x, images, group_channels, node.shape_of(x, start=2)),
        node.emit("np.transpose", points, axes=[0, 1, 3, 2]),
    )
    if mask is not None:
        columns = node.multiply(columns, node.reshape(mask, images, 1, kernel_points, pixels))
    filter_size = node.multiply(node.dim(w, 1), kernel_points)
    filters = node.reshape(w, group, node.divide(node.dim(w, 0), group), filter_size)
    y = node.emit("np.matmul", filters, node.reshape(columns, batch, group, filter_size, pixels))
    return _add_bias(node, node.reshape(y, batch, node.dim(w, 0), output_sizes), b)


@operator("Col2Im", float32=True)
def col2im(
    node: Node,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    window = {"strides": strides, "dilations": dilations, "pads": pads}
    return node.emit("nn.fold", x, image_shape, block_shape, **window)
