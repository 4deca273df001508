"""Reductions and running totals. Each Reduce moved its axes to an input at some opset."""

from __future__ import annotations

import functools
from collections.abc import Callable

from mlrt.frontends.onnx.registry import END, Ints, Node, dtype, length, operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes

Reducer = Callable[[Node, Value, Value | None, bool], Value]


def _define(name: str, reducer: Reducer, since: int = 18) -> None:
    def reduce(node: Node, x: Value, axes: Value | None, keepdims: int) -> Value:
        # NumPy widens integers, where ONNX keeps the type.
        return node.narrowed(reducer(node, node.widened(x), axes, bool(keepdims)), dtype(x))

    @operator(name)
    def by_attribute(node: Node, x: Value, *, axes: Ints = None, keepdims: int = 1) -> Value:
        return reduce(node, x, node.constant(axes) if axes else None, keepdims)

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
            axes = node.constant([]) if noop_with_empty_axes else None
        elif length(axes) is None and not noop_with_empty_axes:
            axes = _or_all_axes(node, x, node.vector(axes))
        return reduce(node, x, axes, keepdims)


def _or_all_axes(node: Node, x: Value, axes: Value) -> Value:
    """`axes`, or every axis of `x` if `axes` turns out to be empty."""
    empty = node.emit("np.equal", node.size(axes, 0), 0)
    return node.vector(
        axes, node.arange(node.emit("np.where", empty, node.size(node.sizes(x), 0), 0))
    )


def _real(node: Node, x: Value) -> Value:
    return x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)


def _simple(kernel: str, before: str = "", after: str = "") -> Reducer:
    def reducer(node: Node, x: Value, axes: Value | None, keepdims: bool) -> Value:
        x = _real(node, x) if after else x
        y = node.emit(kernel, node.emit(before, x) if before else x, axes, keepdims=keepdims)
        return node.emit(after, y) if after else y

    return reducer


def _log_sum_exp(node: Node, x: Value, axes: Value | None, keepdims: bool) -> Value:
    x = _real(node, x)
    top = node.emit("nn.reduce_max", x, axes, keepdims=True)
    top = node.emit("np.where", node.emit("np.isfinite", top), top, 0)
    total = node.emit("np.sum", node.emit("np.exp", node.subtract(x, top)), axes, keepdims=True)
    y = node.add(node.emit("np.log", total), top)
    return y if keepdims else node.emit("nn.reduce_max", y, axes)


_define("ReduceL1", _simple("np.sum", "np.abs"))
_define("ReduceL2", _simple("np.sum", "np.square", "nn.root"))
_define("ReduceLogSum", _simple("np.sum", after="np.log"))
_define("ReduceLogSumExp", _log_sum_exp)
_define("ReduceMax", _simple("nn.reduce_max"))
_define("ReduceMean", _simple("np.mean"))
_define("ReduceMin", _simple("nn.reduce_min"))
_define("ReduceProd", _simple("np.prod"))
_define("ReduceSum", _simple("np.sum"), since=13)
_define("ReduceSumSquare", _simple("np.sum", "np.square"))


def _position(
    kernel: str,
    node: Node,
    x: Value,
    /,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    searched = node.index(x, "::-1", axis=axis) if select_last_index else x
    found = node.emit(kernel, searched, axis=axis, keepdims=bool(keepdims))
    return (
        node.subtract(node.subtract(node.size(x, axis), 1), found) if select_last_index else found
    )


operator("ArgMax", moves=True)(functools.partial(_position, "np.argmax"))
operator("ArgMin", moves=True)(functools.partial(_position, "np.argmin"))


def _running(
    kernel: str,
    first: int,
    node: Node,
    x: Value,
    axis: Value,
    /,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    axes = node.vector(axis)

    def directed(y: Value) -> Value:
        return node.emit("nn.slice", y, [-1], [-END], axes, [-1]) if reverse else y

    y = directed(node.widened(x))
    if exclusive:
        none = node.emit("np.full", 0, node.sizes(node.sizes(x)))
        before = node.emit("np.setitem", none, 1, axes, key="?")
        y = node.emit("np.pad", y, node.constant(first, dtype(y)), before, none)
        y = node.emit("nn.slice", y, [0], [-1], axes)
    return node.narrowed(directed(node.emit(kernel, y, axes)), dtype(x))


operator("CumSum")(functools.partial(_running, "np.cumsum", 0))
operator("CumProd")(functools.partial(_running, "np.cumprod", 1))
