"""Pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt.frontends.onnx.attributes import Ints
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operators.conv import padding_attributes
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype
from mlrt.ir.graph import Value


def _window_attributes(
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
    return {**window, **padding_attributes(auto_pad, pads), "ceil_mode": bool(ceil_mode)}


@operator("MaxPool", moves_data=True)
def max_pool(node: Node, x: Value, *, storage_order: int = 0, **attributes: Any) -> Sequence[Value]:
    pooling = _window_attributes(**attributes)
    x = node.with_rank(x, len(pooling["window"]) + 2)
    results = [node.emit("nn.max_pool", x, **pooling)]
    if any(node.outputs[1:]):
        results.append(
            node.emit("nn.max_pool_indices", x, column_major=bool(storage_order), **pooling)
        )
    return results


@operator("AveragePool", moves_data=True)
def average_pool(node: Node, x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    pooling = _window_attributes(**attributes)
    x = node.with_rank(x, len(pooling["window"]) + 2)
    return node.emit("nn.average_pool", x, count_padding=bool(count_include_pad), **pooling)


@operator("LpPool", float32=True)
def lp_pool(node: Node, x: Value, *, p: int = 2, **attributes: Any) -> Value:
    pooling = _window_attributes(**attributes)
    powers = node.emit("np.power", node.emit("np.abs", x), p)
    return node.emit("nn.root", node.emit("nn.sum_pool", powers, **pooling), degree=float(p))


def _global_pool(kernel: str, node: Node, x: Value, /) -> Value:
    """Reduce all the spatial axes with `kernel`. The rank may be dynamic."""
    spatial_axes = node.index(node.arange(node.rank_of(x)), "2:")
    return node.emit(kernel, x, spatial_axes, keepdims=True)


operator("GlobalAveragePool", moves_data=True)(functools.partial(_global_pool, "np.mean"))
operator("GlobalMaxPool", moves_data=True)(functools.partial(_global_pool, "nn.reduce_max"))


@operator("GlobalLpPool", float32=True)
def global_lp_pool(node: Node, x: Value, *, p: int = 2) -> Value:
    powers = node.emit("np.power", node.emit("np.abs", x), p)
    return node.emit("nn.root", _global_pool("np.sum", node, powers), degree=float(p))


@operator("MaxUnpool", moves_data=True)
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
    """Scatter `x` into zeros, at the flat `indices` that MaxPool gave."""
    spatial_rank = len(kernel_shape)
    if output_shape is None:
        margins = np.reshape(pads or [0] * 2 * spatial_rank, (2, spatial_rank)).sum(0)
        spans = node.multiply(
            node.subtract(node.shape_of(x, start=2), 1), strides or [1] * spatial_rank
        )
        spatial_sizes = node.add(spans, (kernel_shape - margins).tolist())
        output_shape = node.int_vector(node.shape_of(x, end=2), spatial_sizes)
    zeros = node.emit("np.full", node.zero(dtype(x)), node.emit("np.prod", output_shape))
    return node.reshape(node.emit("np.setitem", zeros, x, indices, key="?"), output_shape)
