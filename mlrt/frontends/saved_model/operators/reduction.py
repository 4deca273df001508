"""Reductions along axes and over segments, scans and counts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import Size, dtype, rank, shape, static_axis
from mlrt.frontends.lowerings import activations, indexing, reduction
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import I64, DType
from mlrt_ops.core.types import UnrankedType

_KERNELS = {
    **{name: f"np.{name.lower()}" for name in ("All", "Any", "Mean", "Prod", "Sum")},
    "Max": "nn.reduce_max",
    "Min": "nn.reduce_min",
}
_SEGMENT_KINDS = ("Sum", "Prod", "Max", "Min")

operator("Cumsum")(reduction.cumsum)


@operator(*_KERNELS)
def reduce(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    kernel = _KERNELS[node.op]
    if isinstance(x.type, UnrankedType):
        return node.cast(
            node.emit(kernel, x, node.reshape(axes, [-1]), keepdims=keep_dims), dtype(x)
        )
    return node.cast(reduction.reduce(node, kernel, x, axes, keep_dims), dtype(x))


@operator("EuclideanNorm")
def euclidean_norm(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    squares = node.elementwise("np.square", node.elementwise("np.abs", x))
    return node.cast(
        node.emit("np.sqrt", reduction.reduce(node, "np.sum", squares, axes, keep_dims)), dtype(x)
    )


@operator("L2Loss")
def l2_loss(node: Node, x: Value) -> Value:
    return node.emit("np.multiply", node.emit("np.sum", node.emit("np.square", x)), 0.5)


@operator("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(node: Node, logits: Value, labels: Value) -> Sequence[Value]:
    """The loss of each row, and its gradient. `labels` are probabilities, or else classes."""
    logs = activations.log_softmax(node, logits)
    if dtypes.is_integer(dtype(labels)):
        classes = indexing.check_non_negative(node, node.getitem(labels, [..., None]))
        terms = node.emit("np.take_along_axis", logs, classes)
        labels = node.cast(
            node.emit(
                "np.equal", node.to_int64(classes), indexing.iota(node, node.size(logits, -1), 0)
            ),
            dtype(logits),
        )
    else:
        terms = node.emit("np.multiply", logs, labels)
    loss = node.emit("np.negative", node.emit("np.sum", terms, axis=-1))
    return [loss, node.emit("np.subtract", node.emit("np.exp", logs), labels)]


@operator("ArgMax", "ArgMin")
def arg_max_or_min(node: Node, x: Value, axis: Value, *, output_type: DType = I64) -> Value:
    return node.cast(
        node.emit(f"np.{node.op.lower()}", x, axis=static_axis(axis, rank(x))), output_type
    )


@operator("Cumprod")
def cumprod(
    node: Node, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return reduction.scan(node, "np.cumprod", x, axis, exclusive, reverse)


@operator(*(f"UnsortedSegment{kind}" for kind in _SEGMENT_KINDS))
def unsorted_segments(node: Node, x: Value, ids: Value, count: Value) -> Value:
    kind = node.op.removeprefix("UnsortedSegment").upper()
    return reduction.reduce_segments(node, x, ids, node.int_elements(count)[0], kind)


def _segment_count(node: Node, ids: Value, count: Value | None) -> Size:
    """The number of segments: `count`, or else enough for the largest id."""
    if count is not None:
        return node.int_elements(count)[0]
    last = node.emit(
        "nn.reduce_max", node.emit("np.concatenate", node.to_int64(ids), np.array([-1]))
    )
    return node.compute_size("np.add", last, 1)


def _reduce_segments(node: Node, x: Value, ids: Value, count: Size, kind: str) -> Value:
    """Reduce sorted segments, of which an empty one gives 0, or for a product 1."""
    result = reduction.reduce_segments(
        node, x, ids, count, "SUM" if kind in ("Mean", "SqrtN") else kind.upper()
    )
    if kind in ("Sum", "Prod"):
        return result
    ones = node.emit("np.full", 1, node.emit("np.shape", ids))
    sizes = node.reshape(
        reduction.reduce_segments(node, ones, ids, count, "SUM"), [count, *[1] * (rank(x) - 1)]
    )
    if kind in ("Max", "Min"):
        return node.emit("np.where", node.emit("np.equal", sizes, 0), 0, result)
    divisors = node.cast(node.emit("np.maximum", sizes, 1), dtype(x))
    return node.emit(
        "nn.divide", result, node.emit("np.sqrt", divisors) if kind == "SqrtN" else divisors
    )


@operator(*(f"Segment{kind}" for kind in (*_SEGMENT_KINDS, "Mean")), "SegmentSumV2")
def sorted_segments(node: Node, x: Value, ids: Value, count: Value | None = None) -> Value:
    kind = node.op.removeprefix("Segment").removesuffix("V2")
    return _reduce_segments(node, x, ids, _segment_count(node, ids, count), kind)


@operator(
    *(
        f"SparseSegment{kind}{suffix}"
        for kind in ("Sum", "Mean", "SqrtN")
        for suffix in ("", "WithNumSegments")
    )
)
def sparse_segments(
    node: Node, x: Value, indices: Value, ids: Value, count: Value | None = None
) -> Value:
    kind = node.op.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    rows = indexing.gather(node, x, indices)
    return _reduce_segments(node, rows, ids, _segment_count(node, ids, count), kind)


def count_in_rows(
    node: Node, rows: Value, row_count: Size, x: Value, size: Value, weights: Value, binary: bool
) -> Value:
    """A (row, bin) matrix that counts the integers `x`, each in its row, with optional weights.

    Numbers of `size` or more are ignored. Empty `weights` count each number as 1.
    """
    (bins,) = node.int_elements(size)
    x = node.emit("np.minimum", indexing.check_non_negative(node, node.to_int64(x)), bins)
    amounts = node.constant(1, dtype(weights))
    if not binary and 0 not in shape(weights):
        count = node.emit("np.prod", node.emit("np.shape", x))
        ones = node.emit("np.full", amounts, node.size_vector([count]))
        padded = node.emit("np.concatenate", node.reshape(weights, [-1]), ones)
        amounts = node.reshape(node.getitem(padded, [slice(count)]), node.sizes(x))
    sizes = node.size_vector([row_count, node.compute_size("np.add", bins, 1)])
    zeros = node.emit("np.full", node.zero(dtype(weights)), sizes)
    counts = node.setitem(zeros, [rows, x], amounts, "set" if binary else "add")
    return node.getitem(counts, [slice(None), slice(bins)])


@operator("Bincount", "DenseBincount")
def bincount(
    node: Node, x: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> Value:
    if node.op == "Bincount" or rank(x) < 2:
        return node.getitem(
            count_in_rows(node, node.constant(0), 1, x, size, weights, binary_output), [0]
        )
    rows = node.size(x, 0)
    return count_in_rows(node, indexing.iota(node, rows, 1), rows, x, size, weights, binary_output)
