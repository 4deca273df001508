"""Reductions along axes and over segments, and cumulative sums."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.emitter import (
    Size,
    dtype,
    pending_permutation,
    rank,
    static_axis,
    static_values,
)
from mlrt.frontends.tflite.quantized_math import (
    bit_length,
    quantize_multiplier,
    saturate_to_output,
    subtract_zero_point,
)
from mlrt.frontends.tflite.registry import operator, quantized
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import DType

_KERNELS = {
    "SUM": "np.sum",
    "REDUCE_PROD": "np.prod",
    "REDUCE_ANY": "np.any",
    "REDUCE_ALL": "np.all",
    "REDUCE_MAX": "nn.reduce_max",
    "REDUCE_MIN": "nn.reduce_min",
}
# How `np.setitem` combines the elements of a segment, for each kind of segment reduction.
_COMBINE = {"SUM": "add", "PROD": "multiply", "MAX": "max", "MIN": "min"}


def _static_axes(x: Value, axes: Value) -> list[int] | None:
    """The distinct axes to reduce, or None if they are not constant. TFLite allows repeats."""
    values = static_values(axes)
    return values and sorted({type_rules.normalize_axis(axis, rank(x)) for axis in values})


def _reduce(node: Node, kernel: str, x: Value, axes: Value, keep_dims: bool) -> Value:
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


def _identity(kind: str, element_type: DType) -> Any:
    """The starting value of a "SUM", "PROD", "MAX" or "MIN". LiteRT's is always finite."""
    if kind in ("MAX", "MIN"):
        lowest, highest = dtypes.limits(element_type)
        return lowest if kind == "MAX" else highest
    return 1 if kind == "PROD" else 0


@operator("SUM", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
def reduce(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(_reduce(node, _KERNELS[node.name], x, axes, keep_dims), dtype(x))


@operator("REDUCE_MAX", "REDUCE_MIN", takes="integers")
def reduce_max_or_min(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    result = _reduce(node, _KERNELS[node.name], x, axes, keep_dims)
    if not dtypes.is_float(dtype(x)):
        return result
    # LiteRT starts from the lowest or highest finite number, not from an infinity.
    if node.name == "REDUCE_MAX":
        return node.elementwise("np.maximum", result, _identity("MAX", dtype(x)))
    return node.elementwise("np.minimum", result, _identity("MIN", dtype(x)))


@operator("MEAN")
def mean(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(_reduce(node, "np.mean", x, axes, keep_dims), dtype(x))


@quantized("MEAN", "SUM")
def mean_or_sum_quantized(
    node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False
) -> Value:
    """Sum in integers, and rescale to the output in fixed point, as LiteRT does."""
    total = _reduce(node, "np.sum", subtract_zero_point(node, x), axes.value, keep_dims)
    multiplier, shift = map(int, quantize_multiplier(x.scale / node.scale))
    count: Size = 1
    if node.name == "MEAN":
        counts = (
            node.emit("np.prod", node.emit("np.shape", tensor)) for tensor in (x.value, total)
        )
        count = node.compute_size(
            "np.floor_divide", *(node.compute_size("np.maximum", n, 1) for n in counts)
        )
    # The division by `count` is folded into the multiplier. To keep its precision, the multiplier
    # is first shifted left by about as many bits as `count` has.
    count_bits = bit_length(node, node.emit("np.maximum", count, 1))
    extra_bits = node.compute_size(
        "np.minimum", node.compute_size("np.subtract", count_bits, 1), min(32, 62 - shift)
    )
    widened = node.compute_size("np.left_shift", multiplier, extra_bits)
    factors = (
        node.compute_size("np.floor_divide", widened, count),
        node.compute_size("np.add", shift, extra_bits),
    )
    return saturate_to_output(
        node, node.elementwise("nn.multiply_fixed", total, *factors, rounding="twice")
    )


@operator("ARG_MAX", "ARG_MIN", takes="integers")
def arg_max_or_min(node: Node, x: Value, axis: Value) -> Value:
    kernel = "np.argmax" if node.name == "ARG_MAX" else "np.argmin"
    indices = node.emit(kernel, x, axis=static_axis(axis, rank(x)))
    return node.cast(indices, node.dtype)


@operator("CUMSUM")
def cumsum(
    node: Node, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    sum_axis, direction = static_axis(axis, rank(x)), slice(None, None, -1 if reverse else 1)
    x = node.index_axis(x, sum_axis, direction)
    if exclusive:  # Shift the input by one element.
        before = [int(dim == sum_axis) for dim in range(rank(x))]
        padded = node.emit("np.pad", x, 0, before=before, after=[0] * rank(x))
        x = node.index_axis(padded, sum_axis, slice(-1))
    sums = node.cast(node.emit("np.cumsum", x, axis=sum_axis), dtype(x))
    return node.index_axis(sums, sum_axis, direction)


def _reduce_segments(node: Node, x: Value, ids: Value, count: Size, kind: str) -> Value:
    """Reduce the rows of `x` into `count` segments, by scattering each to its id.

    Rows with a negative id go to a spare segment at the end, which is dropped.
    """
    sizes = [node.compute_size("np.add", count, 1), *node.sizes(x)[rank(ids) :]]
    initial = node.emit(
        "np.full", node.constant(_identity(kind, dtype(x)), dtype(x)), node.size_vector(sizes)
    )
    ids = node.to_int64(ids)
    # An id equal to `count` must fail like any larger id, so it is moved past the spare segment.
    targets = node.emit(
        "np.where", node.emit("np.less", ids, count), ids, node.emit("np.add", ids, 1)
    )
    targets = node.emit("np.maximum", targets, -1)
    return node.getitem(node.setitem(initial, [targets], x, _COMBINE[kind]), [slice(-1)])


@operator(*(f"UNSORTED_SEGMENT_{kind}" for kind in _COMBINE))
def unsorted_segments(node: Node, x: Value, ids: Value, count: Value) -> Value:
    return _reduce_segments(node, x, ids, node.int_elements(count)[0], node.name.rpartition("_")[2])


@operator("SEGMENT_SUM")
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    last = node.emit("np.max", node.emit("np.pad", node.to_int64(ids), -1, before=[1], after=[0]))
    return _reduce_segments(node, x, ids, node.compute_size("np.add", last, 1), "SUM")
