"""Reductions along axes and over segments, and cumulative sums."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.emitter import (
    Emitter,
    Size,
    dtype,
    pending_permutation,
    rank,
    static_axis,
    static_values,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import DType

# How `np.setitem` combines the elements of a segment, for each kind of segment reduction.
COMBINE = {"SUM": "add", "PROD": "multiply", "MAX": "max", "MIN": "min"}


def _static_axes(x: Value, axes: Value) -> list[int] | None:
    """The distinct axes to reduce, or None if they are not constant. They may repeat."""
    values = static_values(axes)
    return values and sorted({type_rules.normalize_axis(axis, rank(x)) for axis in values})


def reduce(node: Emitter, kernel: str, x: Value, axes: Value, keep_dims: bool) -> Value:
    """Reduce `x` along `axes`, keeping its transpose pending."""
    if not rank(x):
        return x
    if (static_axes := _static_axes(x, axes)) is None:
        return node.emit(kernel, x, node.reshape(axes, [-1]), keepdims=keep_dims)
    if (order := pending_permutation(x)) is None:
        return node.emit(kernel, x, axis=static_axes, keepdims=keep_dims)
    reduced = node.emit(
        kernel, node.untranspose(x, order), axis=[order[i] for i in static_axes], keepdims=True
    )
    result = node.transpose(reduced, order)
    return result if keep_dims else node.emit("np.squeeze", result, axis=static_axes)


def identity(kind: str, element_type: DType) -> Any:
    """The starting value of a "SUM", "PROD", "MAX" or "MIN". It is always finite."""
    if kind in ("MAX", "MIN"):
        lowest, highest = dtypes.limits(element_type)
        return lowest if kind == "MAX" else highest
    return 1 if kind == "PROD" else 0


def mean(node: Emitter, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(reduce(node, "np.mean", x, axes, keep_dims), dtype(x))


def cumsum(
    node: Emitter, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return scan(node, "np.cumsum", x, axis, exclusive, reverse)


def scan(
    node: Emitter, kernel: str, x: Value, axis: Value, exclusive: bool, reverse: bool
) -> Value:
    """A cumulative sum or product along `axis`. `kernel` is "np.cumsum" or "np.cumprod"."""
    sum_axis, direction = static_axis(axis, rank(x)), slice(None, None, -1 if reverse else 1)
    x = node.index_axis(x, sum_axis, direction)
    if exclusive:  # Shift the input by one element.
        before = [int(dim == sum_axis) for dim in range(rank(x))]
        padded = node.emit(
            "np.pad", x, int(kernel == "np.cumprod"), before=before, after=[0] * rank(x)
        )
        x = node.index_axis(padded, sum_axis, slice(-1))
    sums = node.cast(node.emit(kernel, x, axis=sum_axis), dtype(x))
    return node.index_axis(sums, sum_axis, direction)


def reduce_segments(node: Emitter, x: Value, ids: Value, count: Size, kind: str) -> Value:
    """Reduce the rows of `x` into `count` segments, by scattering each to its id.

    Rows with a negative id go to a spare segment at the end, which is dropped.
    """
    sizes = [node.compute_size("np.add", count, 1), *node.sizes(x)[rank(ids) :]]
    initial = node.emit(
        "np.full", node.constant(identity(kind, dtype(x)), dtype(x)), node.size_vector(sizes)
    )
    ids = node.to_int64(ids)
    # An id equal to `count` must fail like any larger id, so it is moved past the spare segment.
    targets = node.emit(
        "np.where", node.emit("np.less", ids, count), ids, node.emit("np.add", ids, 1)
    )
    targets = node.emit("np.maximum", targets, -1)
    return node.getitem(node.setitem(initial, [targets], x, COMBINE[kind]), [slice(-1)])
