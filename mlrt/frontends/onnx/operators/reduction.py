"""The Reduce operators. Each moved its axes from an attribute to an input at some opset."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.onnx.registry import Node, dtype, length, operator
from mlrt.ir.graph import Value
from mlrt_ops import dtypes


def _define(name: str, kernel: str, since: int) -> None:
    def reduce(node: Node, x: Value, *axes: Value, **attributes: Any) -> Value:
        # NumPy widens integers, where ONNX keeps the type.
        return node.cast(node.emit(kernel, x, *axes, **attributes), dtype(x))

    @operator(name)
    def by_attribute(
        node: Node, x: Value, *, axes: list[int] | None = None, keepdims: int = 1
    ) -> Value:
        return reduce(node, x, axis=axes or None, keepdims=bool(keepdims))

    @operator(name, since)
    def by_input(
        node: Node,
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if axes is None or length(axes) == 0:
            return x if noop_with_empty_axes else reduce(node, x, keepdims=bool(keepdims))
        if length(axes) is None and not noop_with_empty_axes:
            axes = _or_all_axes(node, x, axes)
        return reduce(node, x, axes, keepdims=bool(keepdims))


def _or_all_axes(node: Node, x: Value, axes: Value) -> Value:
    """`axes`, or every axis of `x` if `axes` turns out to be empty."""
    zero, one = node.constant(0), node.constant(1)
    axes = node.emit("np.reshape", node.cast(axes, dtypes.I64), shape=[-1])
    rank, given = (node.emit("np.take", node.sizes(v), zero) for v in (node.sizes(x), axes))
    count = node.emit("np.where", node.emit("np.equal", given, zero), rank, zero)
    return node.emit("np.concatenate", axes, node.emit("np.arange", zero, count, one))


_define("ReduceMean", "np.mean", 18)
_define("ReduceSum", "np.sum", 13)
