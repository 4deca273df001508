"""Convolution and pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx.operators.normalization import per_channel
from mlrt.frontends.onnx.registry import Ints, Node, choice, dtype, operator, rank, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dims
from mlrt_ops.core.types import RuleError


def _padding(auto_pad: str, pads: Ints) -> dict[str, Any]:
    if auto_pad in ("NOTSET", ""):
        return {"pads": pads}
    kinds = {"VALID": None, "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}
    return {"padding": choice("auto_pad", auto_pad, kinds)}


def _fitted(node: Node, x: Value, w: Value, kernel_shape: Ints) -> list[Value]:
    """The input and the weights, each with the rank that the other or the kernel implies."""
    taps = getattr(w.type, "shape", ())[2:]
    stated = kernel_shape or taps
    if taps and (len(taps) != len(stated) or any(map(dims.differ, taps, stated))):
        raise RuleError(f"kernel_shape {kernel_shape} does not match the weights, {w.type}")
    count = rank(w) or rank(x)
    return [v if count is None or rank(v) is not None else node.with_rank(v, count) for v in (x, w)]


def _biased(node: Node, y: Value, bias: Value | None) -> Value:
    return y if bias is None else node.add(y, per_channel(node, bias, y))


@operator("Conv", wide=True)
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
    window = {"strides": strides, "dilations": dilations, **_padding(auto_pad, pads)}
    y = node.emit("nn.conv", *_fitted(node, x, w, kernel_shape), groups=group, **window)
    return _biased(node, y, b)


@operator("ConvTranspose", wide=True)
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
    x, w = _fitted(node, x, w, kernel_shape)
    window = _padding(auto_pad, pads)
    if output_shape:  # The pads follow from it. Some exporters put the batch and channels first.
        padding = "same_upper" if auto_pad == "SAME_UPPER" else "same_lower"
        window = {"padding": padding, "size": output_shape[2 - len(shape(x)) :]}
    window |= {"strides": strides, "dilations": dilations, "output_padding": output_padding}
    return _biased(node, node.emit("nn.conv_transpose", x, w, groups=group, **window), b)


@operator("CausalConvWithState", since=27, wide=True)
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
    """A filter for each channel. The standard's body needs to be told how many there are."""
    x, w = node.with_rank(x, 3), node.with_rank(w, 3)
    steps, history = node.size(x, 2), node.multiply(node.subtract(node.size(w, 2), 1), dilation)
    sizes = node.vector(node.sizes(x, end=2), history)
    if past is not None:
        node.require(node.equal(node.sizes(past), sizes), "past_state has the wrong shape")
    past = past or node.emit("np.full", node.zero(dtype(x)), sizes)
    whole = node.emit("np.concatenate", past, x, axis=2)
    taps = node.index(node.multiply(node.arange(node.size(w, 2)), dilation), ":, None")
    seen = node.emit("np.take", whole, node.add(taps, node.arange(steps)), axis=2)
    y = _biased(node, node.index(node.emit("np.matmul", w, seen), ":, :, 0"), b)
    if choice("activation", activation, {"none": False, "silu": True, "swish": True}):
        y = node.multiply(y, node.emit("nn.sigmoid", y))
    return [y, node.index(whole, "..., ?:", steps)]


@operator("DeformConv", wide=True)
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
    x, w = _fitted(node, x, w, kernel_shape)
    count = len(shape(w)) - 2
    offset = node.with_rank(offset, count + 2)
    batch, taps, outputs = node.size(x, 0), node.sizes(w, start=2), node.sizes(offset, start=2)
    tap_count, pixels = (node.emit("np.prod", sizes) for sizes in (taps, outputs))

    def lattice(sizes: Value, steps: Ints) -> Value:
        """Every point's coordinates, as (axis, point)."""
        points = node.emit("np.nonzero", node.emit("np.full", 1, sizes))
        return node.multiply(points, node.reshape(node.constant(steps or [1] * count), count, 1))

    corners = node.subtract(
        lattice(outputs, strides), node.constant([[n] for n in (pads or [0] * count)[:count]])
    )
    within = node.index(node.emit("np.transpose", lattice(taps, dilations)), "..., None")
    images = node.multiply(batch, offset_group)
    shifts = node.reshape(offset, images, tap_count, count, pixels)
    points = node.add(shifts, node.cast(node.add(within, corners), dtype(x)))
    depth = node.divide(node.size(x, 1), offset_group)
    columns = node.emit(
        "nn.sample",
        node.reshape(x, images, depth, node.sizes(x, start=2)),
        node.emit("np.transpose", points, axes=[0, 1, 3, 2]),
    )
    if mask is not None:
        columns = node.multiply(columns, node.reshape(mask, images, 1, tap_count, pixels))
    rows = node.multiply(node.size(w, 1), tap_count)
    filters = node.reshape(w, group, node.divide(node.size(w, 0), group), rows)
    y = node.emit("np.matmul", filters, node.reshape(columns, batch, group, rows, pixels))
    return _biased(node, node.reshape(y, batch, node.size(w, 0), outputs), b)


@operator("Col2Im", wide=True)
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


def _pool(
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> dict[str, Any]:
    """The attributes that the pooling operators share, as the kernels take them."""
    window = {"window": kernel_shape, "strides": strides, "dilations": dilations}
    return {**window, **_padding(auto_pad, pads), "ceil_mode": bool(ceil_mode)}


@operator("MaxPool", moves=True)
def max_pool(node: Node, x: Value, *, storage_order: int = 0, **attributes: Any) -> Sequence[Value]:
    given = _pool(**attributes)
    x = node.with_rank(x, len(given["window"]) + 2)
    results = [node.emit("nn.max_pool", x, **given)]
    if any(node.outputs[1:]):
        results.append(
            node.emit("nn.max_pool_indices", x, column_major=bool(storage_order), **given)
        )
    return results


@operator("AveragePool", moves=True)
def average_pool(node: Node, x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    given = _pool(**attributes)
    x = node.with_rank(x, len(given["window"]) + 2)
    return node.emit("nn.average_pool", x, count_padding=bool(count_include_pad), **given)


@operator("LpPool", wide=True)
def lp_pool(node: Node, x: Value, *, p: int = 2, **attributes: Any) -> Value:
    given = _pool(**attributes)
    powers = node.emit("np.power", node.emit("np.abs", x), p)
    return node.emit("nn.root", node.emit("nn.sum_pool", powers, **given), degree=float(p))


def _global_pool(kernel: str, node: Node, x: Value, /) -> Value:
    return node.emit(
        kernel, x, node.index(node.arange(node.size(node.sizes(x), 0)), "2:"), keepdims=True
    )


operator("GlobalAveragePool", moves=True)(functools.partial(_global_pool, "np.mean"))
operator("GlobalMaxPool", moves=True)(functools.partial(_global_pool, "nn.reduce_max"))


@operator("GlobalLpPool", wide=True)
def global_lp_pool(node: Node, x: Value, *, p: int = 2) -> Value:
    powers = node.emit("np.power", node.emit("np.abs", x), p)
    return node.emit("nn.root", _global_pool("np.sum", node, powers), degree=float(p))


@operator("MaxUnpool", moves=True)
def max_unpool(
    node: Node,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    count = len(kernel_shape)
    if output_shape is None:
        margins = np.reshape(pads or [0] * 2 * count, (2, count)).sum(0)
        steps = node.multiply(node.subtract(node.sizes(x, start=2), 1), strides or [1] * count)
        spatial = node.add(steps, (kernel_shape - margins).tolist())
        output_shape = node.vector(node.sizes(x, end=2), spatial)
    blank = node.emit("np.full", node.zero(dtype(x)), node.emit("np.prod", output_shape))
    return node.reshape(node.emit("np.setitem", blank, x, indices, key="?"), output_shape)
