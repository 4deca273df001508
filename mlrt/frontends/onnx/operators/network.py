"""Convolution, pooling, normalisation and activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt.frontends.onnx import tensors
from mlrt.frontends.onnx.operators.layout import flatten
from mlrt.frontends.onnx.registry import Node, dtype, operator, rank
from mlrt.ir.graph import Value
from mlrt_ops import dims
from mlrt_ops.types import RuleError

Ints = list[int] | None


def _padding(auto_pad: str, pads: Ints) -> dict[str, Any]:
    if auto_pad in ("NOTSET", ""):
        return {"pads": pads}
    if auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER"):
        raise RuleError(f"unknown auto_pad {auto_pad!r}")
    return {} if auto_pad == "VALID" else {"padding": auto_pad.lower()}


@operator("Conv")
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
    taps = getattr(w.type, "shape", ())[2:]
    if (
        kernel_shape
        and taps
        and (len(taps) != len(kernel_shape) or any(map(dims.differ, taps, kernel_shape)))
    ):
        raise RuleError(f"kernel_shape {kernel_shape} does not match the weights, {w.type}")
    y = node.emit(
        "nn.conv",
        x,
        w,
        strides=strides,
        dilations=dilations,
        groups=group,
        **_padding(auto_pad, pads),
    )
    if b is None:
        return y
    if count := rank(w) or rank(x):
        ones = node.constant([1] * (count - 2))
    else:
        ones = node.emit("np.minimum", node.sizes(w, start=2), node.constant(1))
    shape = node.emit("np.concatenate", node.sizes(w, end=1), ones)
    return node.emit("np.add", y, node.emit("np.reshape", b, shape))


@operator("MaxPool")
def max_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Sequence[Value]:
    window = {"window": kernel_shape, "strides": strides, "dilations": dilations}
    given = {**window, **_padding(auto_pad, pads), "ceil_mode": bool(ceil_mode)}
    results = [node.emit("nn.max_pool", x, **given)]
    if any(node.outputs[1:]):
        results.append(
            node.emit("nn.max_pool_indices", x, column_major=bool(storage_order), **given)
        )
    return results


@operator("Softmax")
def softmax_1(node: Node, x: Value, *, axis: int = 1) -> Value:
    """Over all the axes from `axis` on, taken together."""
    count = rank(x)
    if count is not None and not -count <= axis < count:
        raise RuleError(f"axis {axis} is out of range for {count} dimensions")
    if axis == -1 or axis + 1 == count:
        return node.emit("nn.softmax", x)
    return node.emit(
        "np.reshape", node.emit("nn.softmax", flatten(node, x, axis=axis)), node.sizes(x)
    )


@operator("Softmax", since=13)
def softmax_13(node: Node, x: Value, *, axis: int = -1) -> Value:
    return node.emit("nn.softmax", x, axis=axis)


@operator("Gelu", since=20)
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    return node.emit("nn.gelu", x, approximate=approximate)


@operator("LayerNormalization", since=17)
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
    bias = b or node.constant(0, dtype(x))
    results = [node.emit("nn.layer_norm", x, scale, bias, axis=axis, epsilon=epsilon)]
    if any(node.outputs[1:]):
        count = 0 if axis < 0 else rank(x)
        if count is None:
            raise RuleError("its statistics need an input of known rank, or a negative axis")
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
