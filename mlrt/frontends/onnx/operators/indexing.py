"""Operators that read, write or find elements by index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from mlrt.frontends.onnx.registry import Node, choice, dtype, last_size, operator, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules, types
from mlrt_ops.core.types import RuleError

_COMBINE = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min", "mean": ""}


def _along(node: Node, vector: Value, axis: int, count: int) -> Value:
    """A vector that lies along one of `count` axes."""
    return node.index(vector, ", ".join([":", *["None"] * (count - 1 - axis)]))


@operator("Gather", moves=True)
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.emit("np.take", x, indices, axis=axis)


@operator("GatherElements", moves=True)
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.emit("np.take_along_axis", x, indices, axis=axis, broadcast=False)


def _columns(node: Node, indices: Value) -> list[Value]:
    if (count := last_size(indices)) > types.MAX_RANK:
        raise RuleError(f"its indices name {count} dimensions")
    return [node.index(indices, f"..., {at}") for at in range(count)]


@operator("GatherND", moves=True)
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    count = len(shape(indices)) - 1
    if not 0 <= batch_dims <= count:
        raise RuleError(f"batch_dims {batch_dims} does not fit indices of {indices.type}")
    batches = [_along(node, node.arange(node.size(x, at)), at, count) for at in range(batch_dims)]
    key = [*batches, *_columns(node, indices)]
    return node.index(x, ", ".join("?" * len(key)), *key)


def _scatter(
    node: Node, x: Value, updates: Value, reduction: str, write: Callable[..., Value]
) -> Value:
    if combine := choice("reduction", reduction, _COMBINE):
        return write(x, updates, combine)
    whole = dtypes.is_integer(dtype(x))
    wide = dtypes.F64 if not whole else dtype(x) if dtype(x).itemsize == 8 else dtypes.I64
    x_wide, updates = node.cast(x, wide), node.cast(updates, wide)
    ones = [node.emit("nn.expand", node.constant(1, wide), node.sizes(v)) for v in (x, updates)]
    total, counts = write(x_wide, updates, "add"), write(*ones, "add")
    return node.cast(
        node.emit("np.floor_divide" if whole else "np.divide", total, counts), dtype(x)
    )


@operator("Scatter", moves=True)
@operator("ScatterElements", moves=True)
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    def write(target: Value, values: Value, combine: str) -> Value:
        given = {"axis": axis, "broadcast": False, "combine": combine}
        return node.emit("np.put_along_axis", target, indices, values, **given)

    return _scatter(node, x, updates, reduction, write)


@operator("ScatterND", moves=True)
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    key = _columns(node, indices)
    if not key:  # Each empty tuple names the whole tensor.
        zeros = node.emit("np.full", 0, node.vector(node.sizes(indices, end=-1), 1))
        return node.index(
            scatter_nd(node, node.index(x, "None"), zeros, updates, reduction=reduction), "0"
        )

    def write(target: Value, values: Value, combine: str) -> Value:
        holes = ", ".join("?" * len(key))
        return node.emit("np.setitem", target, values, *key, key=holes, combine=combine)

    return _scatter(node, x, updates, reduction, write)


@operator("TensorScatter", moves=True)
def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    count = len(shape(cache))
    axis = type_rules.normalize_axis(axis, count)
    first = node.constant([0]) if starts is None else starts
    steps = _along(node, node.arange(node.size(update, axis)), axis, count)
    places = node.add(_along(node, first, 0, count), steps)
    if choice("mode", mode, {"linear": False, "circular": True}):
        places = node.emit("np.remainder", places, node.size(cache, axis))
    return node.emit("np.put_along_axis", cache, places, update, axis=axis)


@operator("ReverseSequence", moves=True)
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise RuleError("one of batch_axis and time_axis must be 0, and the other 1")
    lengths, total = node.cast(lengths, dtypes.I64), node.size(x, time_axis)
    clipped = node.emit("np.clip", lengths, 0, total)
    node.require(node.emit("np.equal", lengths, clipped), "a sequence length is out of range")
    ends, time = (
        _along(node, lengths, batch_axis, 2),
        _along(node, node.arange(total), time_axis, 2),
    )
    mirrored = node.subtract(node.subtract(ends, 1), time)
    time = node.emit("np.where", node.emit("np.less", time, ends), mirrored, time)
    batch = _along(node, node.arange(node.size(x, batch_axis)), batch_axis, 2)
    return node.index(x, "?, ?", *((batch, time) if time_axis else (time, batch)))


@operator("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    return node.emit("np.nonzero", x)


@operator("Compress", moves=True)
def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    chosen = node.index(node.emit("np.nonzero", node.with_rank(condition, 1)), "0")
    return node.emit("np.take", x, chosen, axis=axis)


def _one_hot(
    wraps: bool, node: Node, indices: Value, depth: Value, values: Value, /, *, axis: int = -1
) -> Value:
    depth = node.scalar(node.cast(depth, dtypes.I64))
    indices = node.emit("np.expand_dims", node.cast(indices, dtypes.I64), axis=[axis])
    if wraps:
        negative = node.emit("np.less", indices, 0)
        indices = node.emit("np.where", negative, node.add(indices, depth), indices)
    ones = node.emit("np.full", 1, node.sizes(node.sizes(indices)))
    sizes = node.emit("np.setitem", ones, depth, key=str(axis))
    hot = node.emit("np.equal", indices, node.reshape(node.arange(depth), sizes))
    off, on = (node.index(node.unrounded(values), at) for at in "01")
    return node.narrowed(node.emit("np.where", hot, on, off), dtype(values))


operator("OneHot")(functools.partial(_one_hot, False))
operator("OneHot", since=11)(functools.partial(_one_hot, True))


@operator("TopK", moves=True)
def top_k_1(node: Node, x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return top_k_10(node, x, node.constant([k]), axis=axis)


@operator("TopK", since=10, moves=True)
def top_k_10(
    node: Node, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Value]:
    indices = node.emit("nn.top_k", x, k, axis=axis, largest=bool(largest))
    return [gather_elements(node, x, indices, axis=axis), indices]


@operator("Unique")
def unique(node: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> Sequence[Value]:
    values, first, inverse, counts = (
        node.emit("np.unique", x, part=part, axis=axis)
        for part in ("values", "index", "inverse", "counts")
    )
    if not sorted:
        order = node.emit("np.argsort", first)
        values = node.emit("np.take", values, order, axis=axis)
        first, counts = (node.emit("np.take", part, order) for part in (first, counts))
        inverse = node.emit("np.take", node.emit("np.argsort", order), inverse)
    return [values, first, inverse, counts]
