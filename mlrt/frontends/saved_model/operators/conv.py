"""Convolution, pooling and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs

from mlrt.frontends.emitter import dtype, rank, require_static_values, shape
from mlrt.frontends.lowerings import normalization
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.elementwise import along_channels
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.types import RuleError


@attrs.frozen
class _Window:
    """A node's layout and sliding window. Its attributes have an entry for every axis."""

    node: Node
    spatial_rank: int

    @property
    def _is_channels_last(self) -> bool:
        return bool(self.node.step.node.attributes.get("data_format", "NHWC").endswith("C"))

    def spatial(self, per_axis: Sequence[Any]) -> list[Any]:
        return list(per_axis[1:-1] if self._is_channels_last else per_axis[2:])

    def spatial_only(self, per_axis: Sequence[int]) -> list[int]:
        if math.prod(per_axis) != math.prod(self.spatial(per_axis)):
            raise RuleError("a window that slides over the batch or the channels is not supported")
        return self.spatial(per_axis)

    def enter(self, x: Value) -> Value:
        """`x` in the kernels' layout."""
        x = self.node.with_rank(x, self.spatial_rank + 2)
        return self.node.channels_first(x) if self._is_channels_last else x

    def leave(self, x: Value) -> Value:
        return self.node.channels_last(x) if self._is_channels_last else x

    def attributes(self, strides: Sequence[int] | None = None) -> dict[str, Any]:
        """The kernel's strides, dilations and padding."""
        given = self.node.step.node.attributes
        result: dict[str, Any] = {"strides": self.spatial_only(strides or given["strides"])}
        if "dilations" in given:
            result["dilations"] = self.spatial_only(given["dilations"])
        if given["padding"] == "EXPLICIT":
            pairs = given["explicit_paddings"]
            result["pads"] = [*self.spatial(pairs[::2]), *self.spatial(pairs[1::2])]
        elif given["padding"] == "SAME":
            result["padding"] = "same_upper"
        return result


def _window(node: Node) -> _Window:
    return _Window(node, 3 if "3D" in node.op else 2)


def _filters_first(node: Node, filters: Value, spatial_rank: int) -> Value:
    """Filters as the kernels take them: the last axis, the one before it, and then the window."""
    return node.transpose(node.with_rank(filters, spatial_rank + 2), [-1, -2, *range(spatial_rank)])


@operator("Conv2D", "Conv3D")
def conv(node: Node, x: Value, filters: Value) -> Value:
    """Convolve, in groups if the input has more channels than a filter does."""
    window = _window(node)
    x, filters = window.enter(x), _filters_first(node, filters, window.spatial_rank)
    channels, per_group = shape(x)[1], shape(filters)[1]
    is_known = isinstance(channels, int) and isinstance(per_group, int)
    groups = channels // per_group if is_known else 1  # type: ignore[operator]
    return window.leave(node.emit("nn.conv", x, filters, groups=groups, **window.attributes()))


@operator("DepthwiseConv2dNative")
def depthwise_conv(node: Node, x: Value, filters: Value) -> Value:
    window = _window(node)
    height, width, groups, _ = node.sizes(filters)
    if not isinstance(groups, int):
        raise RuleError("its filters must have a fixed number of channels")
    filters = _filters_first(node, node.reshape(filters, [height, width, 1, -1]), 2)
    return window.leave(
        node.emit("nn.conv", window.enter(x), filters, groups=groups, **window.attributes())
    )


@operator("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_conv(node: Node, result_shape: Value, filters: Value, x: Value) -> Value:
    window = _window(node)
    sizes = node.int_elements(result_shape)
    size = node.size_vector(sizes if len(sizes) == window.spatial_rank else window.spatial(sizes))
    filters = _filters_first(node, filters, window.spatial_rank)
    return window.leave(
        node.emit("nn.conv_transpose", window.enter(x), filters, size, **window.attributes())
    )


def _pool(node: Node, x: Value, sizes: Sequence[int], strides: Sequence[int]) -> Value:
    window, kernel = _window(node), "nn.max_pool" if "Max" in node.op else "nn.average_pool"
    attributes = {"window": window.spatial_only(sizes), **window.attributes(strides)}
    return window.leave(node.emit(kernel, window.enter(x), **attributes))


@operator("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(node: Node, x: Value, *, ksize: Sequence[int], strides: Sequence[int]) -> Value:
    return _pool(node, x, ksize, strides)


@operator("MaxPoolV2")
def max_pool_v2(node: Node, x: Value, ksize: Value, strides: Value) -> Value:
    return _pool(
        node, x, require_static_values(ksize, "window"), require_static_values(strides, "strides")
    )


@operator("ExtractImagePatches")
def image_patches(node: Node, x: Value, *, ksizes: Sequence[int], rates: Sequence[int]) -> Value:
    window = _window(node)
    x, block = window.enter(x), window.spatial_only(ksizes)
    attributes = {**window.attributes(), "dilations": window.spatial_only(rates)}
    columns = node.emit("nn.unfold", x, block=block, **attributes)
    # Pooling has the same windows, and so gives their number along each axis.
    batch, channels, *grid = node.sizes(node.emit("nn.max_pool", x, window=block, **attributes))
    patches = node.transpose(
        node.reshape(columns, [batch, channels, math.prod(block), *grid]), [0, 3, 4, 2, 1]
    )
    return node.reshape(
        patches, [batch, *grid, node.compute_size("np.multiply", channels, math.prod(block))]
    )


@operator("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    node: Node,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
    exponential_avg_factor: float = 1,
) -> Sequence[Value]:
    """Normalise each channel. Keras saves a layer norm as one that is in training."""
    emit, wide, averages = node.elementwise, node.cast(x, dtype(scale)), [mean, variance]

    def per_channel(vector: Value) -> Value:
        return along_channels(node, vector, x, data_format)

    if is_training:
        channel_axis = rank(x) - 1 if data_format.endswith("C") else 1
        axes = [axis for axis in range(rank(x)) if axis != channel_axis]
        mean = node.emit("np.mean", wide, axis=axes)
        wide = emit("np.subtract", wide, per_channel(mean))
        variance = node.emit("np.mean", emit("np.square", wide), axis=axes)
        count = node.cast(
            node.emit("np.prod", node.size_vector([node.size(x, a) for a in axes])), dtype(scale)
        )
        correction = emit("np.divide", count, emit("np.maximum", emit("np.subtract", count, 1), 1))
        statistics = [mean, emit("np.multiply", variance, correction)]
        averages = [
            new
            if exponential_avg_factor == 1
            else emit(
                "np.add",
                old,
                emit("np.multiply", emit("np.subtract", new, old), exponential_avg_factor),
            )
            for old, new in zip(averages, statistics, strict=True)
        ]
    factor = emit("np.divide", scale, emit("np.sqrt", emit("np.add", variance, epsilon)))
    if not is_training:
        offset = emit("np.subtract", offset, emit("np.multiply", mean, factor))
    result = emit("np.add", emit("np.multiply", wide, per_channel(factor)), per_channel(offset))
    return [node.cast(result, dtype(x)), *averages]


@operator("LRN")
def local_response_normalization(
    node: Node, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return normalization.local_response_normalization(
        node, x, radius=depth_radius, bias=bias, alpha=alpha, beta=beta
    )
