"""Operators that rescale by a tensor's statistics."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.onnx import tensors
from mlrt.frontends.onnx.registry import Node, choice, dtype, operator, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes


def per_channel(node: Node, parameter: Value, x: Value) -> Value:
    """A vector with an element for each channel of `x`, shaped to broadcast with it."""
    ones = node.emit("np.full", 1, node.sizes(node.sizes(x, start=2)))
    return node.reshape(parameter, node.size(x, 1), ones)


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
    operands = map(node.widened, (x, scale, b or node.zero(dtype(x))))
    y = node.emit("nn.layer_norm", *operands, axis=axis, epsilon=epsilon)
    results = [node.narrowed(y, dtype(x))]
    if any(node.outputs[1:]):
        count = 0 if axis < 0 else len(shape(x))
        over = {"axis": list(range(axis, count)), "keepdims": True}
        stashed = node.cast(x, tensors.dtype_of(stash_type))
        mean = node.emit("np.mean", stashed, **over)
        variance = node.emit(
            "np.mean", node.emit("np.square", node.emit("np.subtract", stashed, mean)), **over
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
    wide, count, running = node.widened(x), len(shape(x)), []
    stored = mean, variance
    scale, bias, mean, variance = (node.cast(v, dtype(wide)) for v in (scale, bias, *stored))

    def spread(parameter: Value) -> Value:
        return per_channel(node, parameter, wide) if spatial and count > 1 else parameter

    if training_mode:
        axes, before = [0, *range(2, count)], (mean, variance)
        mean = node.emit("np.mean", wide, axis=axes)
        squares = node.emit("np.square", node.subtract(wide, spread(mean)))
        variance = node.emit("np.mean", squares, axis=axes)
        for like, old, new in zip(stored, before, (mean, variance), strict=True):
            blend = node.add(node.multiply(old, momentum), node.multiply(new, 1 - momentum))
            running.append(node.cast(blend, dtype(like)))
    factor = node.divide(scale, node.emit("np.sqrt", node.add(variance, epsilon)))
    y = node.add(node.multiply(node.subtract(wide, spread(mean)), spread(factor)), spread(bias))
    return [node.narrowed(y, dtype(x)), *running]


def _normalize_groups(node: Node, x: Value, groups: Value, epsilon: float, *affine: Value) -> Value:
    """`affine` is a scale and a bias for each group, or nothing."""
    each = node.divide(node.size(x, 1), groups)
    width = node.multiply(each, node.emit("np.prod", node.sizes(x, start=2)))
    rows = node.reshape(x, node.size(x, 0), groups, width)
    plain = node.constant(1, dtype(x)), node.zero(dtype(x))
    scale, bias = [node.reshape(v, groups, 1) for v in affine] or plain
    return node.reshape(
        node.emit("nn.layer_norm", rows, scale, bias, epsilon=epsilon), node.sizes(x)
    )


@operator("InstanceNormalization", wide=True)
def instance_normalization(
    node: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    return _normalize_groups(node, x, node.size(x, 1), epsilon, scale, bias)


@operator("GroupNormalization", since=18, wide=True)
def group_normalization_18(
    node: Node, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    return _normalize_groups(node, x, node.constant(num_groups), epsilon, scale, bias)


@operator("GroupNormalization", since=21, wide=True)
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
    y = _normalize_groups(node, x, node.constant(num_groups), epsilon)
    return node.add(node.multiply(y, per_channel(node, scale, x)), per_channel(node, bias, x))


@operator("MeanVarianceNormalization", since=9, wide=True)
def mean_variance_normalization(
    node: Node, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """The standard's body has a gradient of NaN where a channel is constant."""
    over = {"axis": list(axes) or None, "keepdims": True}
    centred = node.subtract(x, node.emit("np.mean", x, **over))
    variance = node.emit("np.mean", node.emit("np.square", centred), **over)
    return node.divide(centred, node.add(node.emit("nn.root", variance), epsilon))


@operator("LRN", wide=True)
def local_response_normalization(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    pixels = node.emit("np.prod", node.sizes(x, start=2))
    squares = node.reshape(node.emit("np.square", x), node.size(x, 0), 1, node.size(x, 1), pixels)
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = node.emit("nn.average_pool", squares, window=[size, 1], pads=pads, count_padding=True)
    base = node.add(node.multiply(node.reshape(mean, node.sizes(x)), alpha), bias)
    return node.divide(x, node.emit("np.power", base, beta))


@operator("LpNormalization", wide=True)
def lp_normalization(node: Node, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    def nonzero(divisor: Value) -> Value:
        return node.emit("np.where", node.emit("np.equal", divisor, 0), 1, divisor)

    over = {"axis": axis, "keepdims": True}
    # Dividing by the largest first keeps the squares from overflowing or vanishing.
    largest = node.emit("nn.reduce_max", node.emit("np.abs", x), **over)
    x = node.divide(x, nonzero(node.emit("np.minimum", largest, dtypes.limits(dtype(x))[1])))
    norm = node.emit("np.sum", node.emit(choice("p", p, {1: "np.abs", 2: "np.square"}), x), **over)
    return node.divide(x, nonzero(norm if p == 1 else node.emit("nn.root", norm)))
