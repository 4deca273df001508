"""Operators that read, write or find elements by index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from mlrt.frontends.onnx.attributes import decode_enum
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import dtype, require_last_dim, require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules, types
from mlrt_ops.core.types import RuleError

# The kernels' `combine` mode for each `reduction`. They have none for "mean".
_COMBINE_MODES = {
    "none": "set",
    "add": "add",
    "mul": "multiply",
    "max": "max",
    "min": "min",
    "mean": "",
}


def _place_on_axis(node: Node, vector: Value, axis: int, ndim: int) -> Value:
    """Reshape a vector so that it lies along `axis` when it is broadcast to rank `ndim`."""
    return node.index(vector, ", ".join([":", *["None"] * (ndim - 1 - axis)]))


@operator("Gather", moves_data=True)
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.emit("np.take", x, indices, axis=axis)


@operator("GatherElements", moves_data=True)
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.emit("np.take_along_axis", x, indices, axis=axis, broadcast=False)


def _split_coordinates(node: Node, indices: Value) -> list[Value]:
    """Split indices, whose last axis holds coordinates, into a tensor for each coordinate."""
    if (count := require_last_dim(indices)) > types.MAX_RANK:
        raise RuleError(f"its indices name {count} dimensions")
    return [node.index(indices, f"..., {position}") for position in range(count)]


@operator("GatherND", moves_data=True)
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    index_rank = len(require_shape(indices)) - 1
    if not 0 <= batch_dims <= index_rank:
        raise RuleError(f"batch_dims {batch_dims} does not fit indices of {indices.type}")
    batch_indices = [
        _place_on_axis(node, node.arange(node.dim(x, axis)), axis, index_rank)
        for axis in range(batch_dims)
    ]
    coordinates = [*batch_indices, *_split_coordinates(node, indices)]
    return node.index(x, ", ".join("?" * len(coordinates)), *coordinates)


def _scatter(
    node: Node, x: Value, updates: Value, reduction: str, write: Callable[..., Value]
) -> Value:
    """Scatter `updates` into `x`. `write(target, values, combine)` emits one scatter."""
    if combine := decode_enum("reduction", reduction, _COMBINE_MODES):
        return write(x, updates, combine)
    # The mean, which includes the element of `x`: scatter the sums and the counts, in 64 bits.
    is_integer = dtypes.is_integer(dtype(x))
    wide = dtypes.F64
    if is_integer:
        wide = dtype(x) if dtype(x).itemsize == 8 else dtypes.I64
    x_wide, updates = node.cast(x, wide), node.cast(updates, wide)
    ones = [node.emit("nn.expand", node.constant(1, wide), node.shape_of(v)) for v in (x, updates)]
    sums, counts = write(x_wide, updates, "add"), write(*ones, "add")
    mean = node.emit("np.floor_divide" if is_integer else "np.divide", sums, counts)
    return node.cast(mean, dtype(x))


@operator("Scatter", moves_data=True)
@operator("ScatterElements", moves_data=True)
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    def write(target: Value, values: Value, combine: str) -> Value:
        attributes = {"axis": axis, "broadcast": False, "combine": combine}
        return node.emit("np.put_along_axis", target, indices, values, **attributes)

    return _scatter(node, x, updates, reduction, write)


@operator("ScatterND", moves_data=True)
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    coordinates = _split_coordinates(node, indices)
    if not coordinates:  # An empty index selects the whole tensor, so index a new leading axis.
        zeros = node.emit("np.full", 0, node.int_vector(node.shape_of(indices, end=-1), 1))
        return node.index(
            scatter_nd(node, node.index(x, "None"), zeros, updates, reduction=reduction), "0"
        )

    def write(target: Value, values: Value, combine: str) -> Value:
        expression = ", ".join("?" * len(coordinates))
        return node.emit(
            "np.setitem", target, values, *coordinates, key=expression, combine=combine
        )

    return _scatter(node, x, updates, reduction, write)


@operator("TensorScatter", moves_data=True)
def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    """Write `update` into a key-value cache along `axis`, at an offset for each batch entry."""
    ndim = len(require_shape(cache))
    axis = type_rules.normalize_axis(axis, ndim)
    offsets = node.constant([0]) if starts is None else starts
    steps = _place_on_axis(node, node.arange(node.dim(update, axis)), axis, ndim)
    indices = node.add(_place_on_axis(node, offsets, 0, ndim), steps)
    if decode_enum("mode", mode, {"linear": False, "circular": True}):
        indices = node.emit("np.remainder", indices, node.dim(cache, axis))
    return node.emit("np.put_along_axis", cache, indices, update, axis=axis)


@operator("ReverseSequence", moves_data=True)
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    """Reverse the first `lengths[i]` steps of batch entry `i`, and leave the rest in place."""
    if {batch_axis, time_axis} != {0, 1}:
        raise RuleError("one of batch_axis and time_axis must be 0, and the other 1")
    lengths, max_length = node.cast(lengths, dtypes.I64), node.dim(x, time_axis)
    clipped = node.emit("np.clip", lengths, 0, max_length)
    node.require(node.emit("np.equal", lengths, clipped), "a sequence length is out of range")
    ends, time = (
        _place_on_axis(node, lengths, batch_axis, 2),
        _place_on_axis(node, node.arange(max_length), time_axis, 2),
    )
    mirrored = node.subtract(node.subtract(ends, 1), time)
    time = node.emit("np.where", node.emit("np.less", time, ends), mirrored, time)
    batch = _place_on_axis(node, node.arange(node.dim(x, batch_axis)), batch_axis, 2)
    return node.index(x, "?, ?", *((batch, time) if time_axis else (time, batch)))


@operator("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    return node.emit("np.nonzero", x)


@operator("Compress", moves_data=True)
def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    indices = node.index(node.emit("np.nonzero", node.with_rank(condition, 1)), "0")
    return node.emit("np.take", x, indices, axis=axis)


def _one_hot(
    wrap_negative: bool,
    node: Node,
    indices: Value,
    depth: Value,
    values: Value,
    /,
    *,
    axis: int = -1,
) -> Value:
    """Compare each index with `arange(depth)` along a new axis. `values` is [off, on]."""
    depth = node.to_scalar(node.cast(depth, dtypes.I64))
    indices = node.emit("np.expand_dims", node.cast(indices, dtypes.I64), axis=[axis])
    if wrap_negative:
        is_negative = node.emit("np.less", indices, 0)
        indices = node.emit("np.where", is_negative, node.add(indices, depth), indices)
    ones = node.fill_per_axis(1, indices)
    class_shape = node.emit("np.setitem", ones, depth, key=str(axis))
    is_hot = node.emit("np.equal", indices, node.reshape(node.arange(depth), class_shape))
    off, on = (node.index(node.skip_rounding(values), position) for position in "01")
    return node.narrow(node.emit("np.where", is_hot, on, off), dtype(values))


operator("OneHot")(functools.partial(_one_hot, False))
operator("OneHot", since=11)(functools.partial(_one_hot, True))


@operator("TopK", moves_data=True)
def top_k_1(node: Node, x: Value, *, k: int, axis: int = -1) -> Sequence[Value]:
    return top_k_10(node, x, node.constant([k]), axis=axis)


@operator("TopK", since=10, moves_data=True)
def top_k_10(
    node: Node, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Sequence[Value]:
    indices = node.emit("nn.top_k", x, k, axis=axis, largest=bool(largest))
    return [gather_elements(node, x, indices, axis=axis), indices]


@operator("Unique")
def unique(node: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> Sequence[Value]:
    values, first_indices, inverse, counts = (
        node.emit("np.unique", x, part=part, axis=axis)
        for part in ("values", "index", "inverse", "counts")
    )
    if not sorted:  # NumPy sorts, so restore the order of first occurrence.
        order = node.emit("np.argsort", first_indices)
        values = node.emit("np.take", values, order, axis=axis)
        first_indices, counts = (
            node.emit("np.take", part, order) for part in (first_indices, counts)
        )
        inverse = node.emit("np.take", node.emit("np.argsort", order), inverse)
    return [values, first_indices, inverse, counts]
