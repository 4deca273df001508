"""Reductions, ArgMax and ArgMin, and cumulative sums and products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

from mlrt.frontends.onnx.attributes import Ints
from mlrt.frontends.onnx.node import SLICE_END, Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, static_length
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes

# Takes the node, the input, the axes (None for all of them) and `keepdims`.
Reducer: TypeAlias = Callable[[Node, Value, Value | None, bool], Value]


def _register_reduction(name: str, reducer: Reducer, axes_input_since: int = 18) -> None:
    """Register both forms of a Reduce: with its axes as an attribute, and later as an input."""

    def reduce(node: Node, x: Value, axes: Value | None, keepdims: int) -> Value:
        # NumPy widens integers, where ONNX keeps the type.
        return node.narrow(reducer(node, node.widen(x), axes, bool(keepdims)), dtype(x))

    @operator(name)
    def by_attribute(node: Node, x: Value, *, axes: Ints = None, keepdims: int = 1) -> Value:
        return reduce(node, x, node.constant(axes) if axes else None, keepdims)

    @operator(name, axes_input_since)
    def by_input(
        node: Node,
        x: Value,
        axes: Value | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        if axes is None or static_length(axes) == 0:
            axes = node.constant([]) if noop_with_empty_axes else None
        elif static_length(axes) is None and not noop_with_empty_axes:
            axes = _axes_or_all(node, x, node.int_vector(axes))
        return reduce(node, x, axes, keepdims)


def _axes_or_all(node: Node, x: Value, axes: Value) -> Value:
    """`axes`, or every axis of `x` if `axes` turns out to be empty."""
    is_empty = node.emit("np.equal", node.dim(axes, 0), 0)
    return node.int_vector(axes, node.arange(node.emit("np.where", is_empty, node.rank_of(x), 0)))


def _as_float(node: Node, x: Value) -> Value:
    return x if dtypes.is_float(dtype(x)) else node.cast(x, dtypes.F64)


def _kernel_reducer(kernel: str, before: str = "", after: str = "") -> Reducer:
    """A reducer that runs `kernel`, with an optional elementwise kernel before and after it."""

    def reducer(node: Node, x: Value, axes: Value | None, keepdims: bool) -> Value:
        x = _as_float(node, x) if after else x
        y = node.emit(kernel, node.emit(before, x) if before else x, axes, keepdims=keepdims)
        return node.emit(after, y) if after else y

    return reducer


def _log_sum_exp(node: Node, x: Value, axes: Value | None, keepdims: bool) -> Value:
    """Emit `log(sum(exp(x)))`, shifted by the maximum so that `exp` cannot overflow.

    A maximum that is not finite is not used as a shift.
    """
    x = _as_float(node, x)
    shift = node.emit("nn.reduce_max", x, axes, keepdims=True)
    shift = node.emit("np.where", node.emit("np.isfinite", shift), shift, 0)
    total = node.emit("np.sum", node.emit("np.exp", node.subtract(x, shift)), axes, keepdims=True)
    y = node.add(node.emit("np.log", total), shift)
    return y if keepdims else node.emit("nn.reduce_max", y, axes)  # Only drops axes of size 1.


_register_reduction("ReduceL1", _kernel_reducer("np.sum", "np.abs"))
_register_reduction("ReduceL2", _kernel_reducer("np.sum", "np.square", "nn.root"))
_register_reduction("ReduceLogSum", _kernel_reducer("np.sum", after="np.log"))
_register_reduction("ReduceLogSumExp", _log_sum_exp)
_register_reduction("ReduceMax", _kernel_reducer("nn.reduce_max"))
_register_reduction("ReduceMean", _kernel_reducer("np.mean"))
_register_reduction("ReduceMin", _kernel_reducer("nn.reduce_min"))
_register_reduction("ReduceProd", _kernel_reducer("np.prod"))
_register_reduction("ReduceSum", _kernel_reducer("np.sum"), axes_input_since=13)
_register_reduction("ReduceSumSquare", _kernel_reducer("np.sum", "np.square"))


def _arg_extremum(
    kernel: str,
    node: Node,
    x: Value,
    /,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    """ArgMax or ArgMin. To find the last occurrence, it searches the reversed axis."""
    searched = node.index(x, "::-1", axis=axis) if select_last_index else x
    index = node.emit(kernel, searched, axis=axis, keepdims=bool(keepdims))
    return node.subtract(node.subtract(node.dim(x, axis), 1), index) if select_last_index else index


operator("ArgMax", moves_data=True)(functools.partial(_arg_extremum, "np.argmax"))
operator("ArgMin", moves_data=True)(functools.partial(_arg_extremum, "np.argmin"))


def _cumulative(
    kernel: str,
    identity: int,
    node: Node,
    x: Value,
    axis: Value,
    /,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    """CumSum or CumProd. `exclusive` shifts the input by one, and pads it with `identity`."""
    axes = node.int_vector(axis)

    def flip_if_reverse(y: Value) -> Value:
        return node.emit("nn.slice", y, [-1], [-SLICE_END], axes, [-1]) if reverse else y

    y = flip_if_reverse(node.widen(x))
    if exclusive:
        zeros = node.fill_per_axis(0, x)
        before = node.emit("np.setitem", zeros, 1, axes, key="?")
        y = node.emit("np.pad", y, node.constant(identity, dtype(y)), before, zeros)
        y = node.emit("nn.slice", y, [0], [-1], axes)
    return node.narrow(flip_if_reverse(node.emit(kernel, y, axes)), dtype(x))


operator("CumSum")(functools.partial(_cumulative, "np.cumsum", 0))
operator("CumProd")(functools.partial(_cumulative, "np.cumprod", 1))
