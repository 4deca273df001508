"""Operators that rescale by a tensor's statistics."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.onnx import type_protos
from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, subnormals


def reshape_per_channel(node: Node, parameter: Value, x: Value) -> Value:
    """Reshape a vector with an element for each channel (axis 1) of `x` to broadcast with `x`."""
    ones = node.emit("np.full", 1, node.shape_of(node.shape_of(x, start=2)))
    return node.reshape(parameter, node.dim(x, 1), ones)


@operator("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Value,
    scale: Value,
    b: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Sequence[Value]:
    """Translate LayerNormalization.

    The optional outputs are the mean and the inverse standard deviation, which are computed in the
    dtype that `stash_type` names.
    """
    operands = map(node.widen, (x, scale, b or node.zero(dtype(x))))
    y = node.emit("nn.layer_norm", *operands, axis=axis, epsilon=epsilon)
    results = [node.narrow(y, dtype(x))]
    if any(node.outputs[1:]):
        end_axis = 0 if axis < 0 else len(require_shape(x))
        reduction = {"axis": list(range(axis, end_axis)), "keepdims": True}
        stashed = node.cast(x, type_protos.dtype_of(stash_type))
        mean = node.emit("np.mean", stashed, **reduction)
        variance = node.emit(
            "np.mean", node.emit("np.square", node.emit("np.subtract", stashed, mean)), **reduction
        )
        deviation = node.emit(
            "np.sqrt", node.emit("np.add", variance, node.constant(epsilon, dtype(stashed)))
        )
        results += [mean, node.emit("np.reciprocal", deviation)]
    return results


@operator("BatchNormalization")
def batch_normalization(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Sequence[Value]:
    """Translate BatchNormalization.

    In training mode it uses the batch's statistics, and also returns the updated running ones.
    """
    wide, ndim, running_stats = node.widen(x), len(require_shape(x)), []
    input_stats = mean, variance
    scale, bias = _without_subnormals(node, scale), _without_subnormals(node, bias)
    scale, bias, mean, variance = (node.cast(v, dtype(wide)) for v in (scale, bias, *input_stats))

    def broadcast(parameter: Value) -> Value:
        return reshape_per_channel(node, parameter, wide) if spatial and ndim > 1 else parameter

    if training_mode:
        axes, old_stats = [0, *range(2, ndim)], (mean, variance)
        mean = node.emit("np.mean", wide, axis=axes)
        squares = node.emit("np.square", node.subtract(wide, broadcast(mean)))
        variance = node.emit("np.mean", squares, axis=axes)
        for original, old, new in zip(input_stats, old_stats, (mean, variance), strict=True):
            blend = node.add(node.multiply(old, momentum), node.multiply(new, 1 - momentum))
            running_stats.append(node.cast(blend, dtype(original)))
    factor = node.divide(scale, node.emit("np.sqrt", node.add(variance, epsilon)))
    y = node.add(
        node.multiply(node.subtract(wide, broadcast(mean)), broadcast(factor)), broadcast(bias)
    )
    return [node.narrow(y, dtype(x)), *running_stats]


def _without_subnormals(node: Node, parameter: Value) -> Value:
    """Make dead channels give zeros, which the next layer multiplies at full speed."""
    if parameter.constant is None or not subnormals.has_dead_weights(parameter.constant):
        return parameter
    return node.constant(subnormals.flush(parameter.constant.copy()), dtypes.F32)


def _normalize_groups(node: Node, x: Value, groups: Value, epsilon: float, *affine: Value) -> Value:
    """Normalize each group of channels of each sample, as one row of a layer norm.

    `affine` is empty, or is a scale and a bias with an element for each group.
    """
    group_channels = node.divide(node.dim(x, 1), groups)
    width = node.multiply(group_channels, node.emit("np.prod", node.shape_of(x, start=2)))
    rows = node.reshape(x, node.dim(x, 0), groups, width)
    identity = node.constant(1, dtype(x)), node.zero(dtype(x))
    scale, bias = [node.reshape(v, groups, 1) for v in affine] or identity
    return node.reshape(
        node.emit("nn.layer_norm", rows, scale, bias, epsilon=epsilon), node.shape_of(x)
    )


@operator("InstanceNormalization", float32=True)
def instance_normalization(
    node: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    return _normalize_groups(node, x, node.dim(x, 1), epsilon, scale, bias)


@operator("GroupNormalization", since=18, float32=True)
def group_normalization_18(
    node: Node, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Translate GroupNormalization before opset 21, whose scale and bias are per group."""
    return _normalize_groups(node, x, node.constant(num_groups), epsilon, scale, bias)


@operator("GroupNormalization", since=21, float32=True)
def group_normalization_21(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    """Translate GroupNormalization, whose scale and bias are per channel. Ignores `stash_type`."""
    y = _normalize_groups(node, x, node.constant(num_groups), epsilon)
    return node.add(
        node.multiply(y, reshape_per_channel(node, scale, x)), reshape_per_channel(node, bias, x)
    )


@operator("MeanVarianceNormalization", since=9, float32=True)
def mean_variance_normalization(
    node: Node, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """Subtract the mean along `axes`, and divide by the standard deviation.

    Replaces the standard body, whose gradient is NaN where a channel is constant.
    """
    reduction = {"axis": list(axes) or None, "keepdims": True}
    centred = node.subtract(x, node.emit("np.mean", x, **reduction))
    variance = node.emit("np.mean", node.emit("np.square", centred), **reduction)
    return node.divide(centred, node.add(node.emit("nn.root", variance), epsilon))


@operator("LRN", float32=True)
def local_response_normalization(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """Translate LRN. The mean square of nearby channels is an average pool over the channels."""
    pixels = node.emit("np.prod", node.shape_of(x, start=2))
    squares = node.reshape(node.emit("np.square", x), node.dim(x, 0), 1, node.dim(x, 1), pixels)
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = node.emit("nn.average_pool", squares, window=[size, 1], pads=pads, count_padding=True)
    base = node.add(node.multiply(node.reshape(mean, node.shape_of(x)), alpha), bias)
    return node.divide(x, node.emit("np.power", base, beta))


@operator("LpNormalization", float32=True)
def lp_normalization(node: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    def replace_zeros(divisor: Value) -> Value:
        return node.emit("np.where", node.emit("np.equal", divisor, 0), 1, divisor)

    reduction = {"axis": axis, "keepdims": True}
    # Dividing by the largest element first keeps the squares from overflowing or vanishing.
    largest = node.emit("nn.reduce_max", node.emit("np.abs", x), **reduction)
    x = node.divide(x, replace_zeros(node.emit("np.minimum", largest, dtypes.limits(dtype(x))[1])))
    norm = node.emit(
        "np.sum", node.emit(decode_enum("p", p, {1: "np.abs", 2: "np.square"}), x), **reduction
    )
    return node.divide(x, replace_zeros(norm if p == 1 else node.emit("nn.root", norm)))
