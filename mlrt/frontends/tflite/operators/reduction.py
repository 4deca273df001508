"""Reductions along axes and over segments, running sums, and the Fourier transform."""

from __future__ import annotations

from typing import Any

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import (
    Size,
    axis_of,
    dtype,
    known,
    pending_order,
    rank,
)
from mlrt.frontends.tflite.registry import Node, Operand, operator, quantized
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
_COMBINE = {"SUM": "add", "PROD": "multiply", "MAX": "max", "MIN": "min"}


def _axes(x: Value, axes: Value) -> list[int] | None:
    """TFLite allows an axis to be named twice."""
    given = known(axes)
    return given and sorted({type_rules.normalize_axis(axis, rank(x)) for axis in given})


def _reduce(node: Node, kernel: str, x: Value, axes: Value, keep: bool) -> Value:
    if not rank(x):
        return x
    if (chosen := _axes(x, axes)) is None:
        return node.emit(kernel, x, node.reshape(axes, [-1]), keepdims=keep)
    if (order := pending_order(x)) is None:
        return node.emit(kernel, x, axis=chosen, keepdims=keep)
    inner = node.emit(
        kernel, node.beneath(x, order), axis=[order[i] for i in chosen], keepdims=True
    )
    result = node.transpose(inner, order)
    return result if keep else node.emit("np.squeeze", result, axis=chosen)


def _neutral(kind: str, element: DType) -> Any:
    return dtypes.limits(element)[kind == "MIN"] if kind in ("MAX", "MIN") else int(kind == "PROD")


@operator("SUM", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
def reduce(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(_reduce(node, _KERNELS[node.name], x, axes, keep_dims), dtype(x))


@operator("REDUCE_MAX", "REDUCE_MIN", takes="integers")
def extreme(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    found = _reduce(node, _KERNELS[node.name], x, axes, keep_dims)
    if not dtypes.is_float(dtype(x)):
        return found
    # LiteRT starts from the far end of the finite numbers, not from an infinity.
    kind = node.name[-3:]
    return node.map(f"np.{kind.lower()}imum", found, _neutral(kind, dtype(x)))


@operator("MEAN")
def mean(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return node.cast(_reduce(node, "np.mean", x, axes, keep_dims), dtype(x))


@quantized("MEAN", "SUM")
def mean_of_integers(node: Node, x: Operand, axes: Operand, *, keep_dims: bool = False) -> Value:
    total = _reduce(node, "np.sum", integers.centred(node, x), axes.value, keep_dims)
    multiplier, shift = map(int, integers.fixed_point(x.scale / node.scale))
    count: Size = 1
    if node.name == "MEAN":
        counts = (node.emit("np.prod", node.emit("np.shape", each)) for each in (x.value, total))
        count = node.compute("np.floor_divide", *(node.compute("np.maximum", n, 1) for n in counts))
    # The division is folded into the multiplier, which is first widened by as many bits.
    length = integers.bit_length(node, node.emit("np.maximum", count, 1))
    more = node.compute("np.minimum", node.compute("np.subtract", length, 1), min(32, 62 - shift))
    wider = node.compute("np.left_shift", multiplier, more)
    factors = node.compute("np.floor_divide", wider, count), node.compute("np.add", shift, more)
    return integers.stored(node, node.map("nn.multiply_fixed", total, *factors, rounding="twice"))


@operator("ARG_MAX", "ARG_MIN", takes="integers")
def arg_extreme(node: Node, x: Value, axis: Value) -> Value:
    found = node.emit(f"np.arg{node.name[-3:].lower()}", x, axis=axis_of(axis, rank(x)))
    return node.cast(found, node.dtype)


@operator("CUMSUM")
def cumsum(
    node: Node, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along, direction = axis_of(axis, rank(x)), slice(None, None, -1 if reverse else 1)
    x = node.along(x, along, direction)
    if exclusive:
        before = [int(each == along) for each in range(rank(x))]
        x = node.along(
            node.emit("np.pad", x, 0, before=before, after=[0] * rank(x)), along, slice(-1)
        )
    return node.along(node.cast(node.emit("np.cumsum", x, axis=along), dtype(x)), along, direction)


def _segments(node: Node, x: Value, ids: Value, count: Size, kind: str) -> Value:
    """Whatever has a negative id goes to a spare segment at the end, and is dropped."""
    sizes = [node.compute("np.add", count, 1), *node.sizes(x)[rank(ids) :]]
    start = node.emit(
        "np.full", node.constant(_neutral(kind, dtype(x)), dtype(x)), node.vector(sizes)
    )
    ids = node.wide(ids)
    # An id of exactly `count` is as wrong as any larger one, so it must miss the spare one too.
    places = node.emit(
        "np.where", node.emit("np.less", ids, count), ids, node.emit("np.add", ids, 1)
    )
    places = node.emit("np.maximum", places, -1)
    return node.index(node.write(start, [places], x, _COMBINE[kind]), [slice(-1)])


@operator(*(f"UNSORTED_SEGMENT_{kind}" for kind in _COMBINE))
def unsorted_segments(node: Node, x: Value, ids: Value, count: Value) -> Value:
    return _segments(node, x, ids, node.items(count)[0], node.name.rpartition("_")[2])


@operator("SEGMENT_SUM")
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    last = node.emit("np.max", node.emit("np.pad", node.wide(ids), -1, before=[1], after=[0]))
    return _segments(node, x, ids, node.compute("np.add", last, 1), "SUM")


@operator("RFFT2D")
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    rows, columns = node.items(lengths)
    half = node.emit("np.fft.rfft", x, columns, axis=-1)
    return half if rows == 1 == node.size(x, -2) else node.emit("np.fft.fft", half, rows, axis=-2)
