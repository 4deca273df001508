"""Operators that create tensors from shapes, or reshape, join and split tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import (
    I32,
    Emitter,
    Size,
    dtype,
    is_small,
    pending_permutation,
    rank,
    require_static_values,
    static_axis,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.dtypes import I64


def rank_of(node: Emitter, x: Value) -> Value:
    return node.constant(rank(x), I32)


def fill(node: Emitter, sizes: Value, value: Value) -> Value:
    return node.emit("np.full", node.reshape(value, []), sizes)


def zeros_like(node: Emitter, x: Value) -> Value:
    return node.emit("np.full", node.constant(0, dtype(x)), node.emit("np.shape", x))


def arange(node: Emitter, start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (node.reshape(x, []) for x in (start, limit, delta))
    if dtypes.is_integer(dtype(start)):
        bounds = map(node.to_int64, (start, limit, delta))
        return node.cast(node.emit("np.arange", *bounds), dtype(start))
    # The length is computed in the element type: in float64, 0.3 / 0.1 may come to more than 3.
    length = node.emit("np.divide", node.emit("np.subtract", limit, start), delta)
    count = node.cast(node.emit("np.ceil", length), I64)
    indices = node.cast(node.emit("np.arange", 0, count, 1), dtype(start))
    return node.emit("np.add", node.emit("np.multiply", indices, delta), start)


def squeeze(node: Emitter, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    axes = sorted({type_rules.normalize_axis(axis, rank(x)) for axis in squeeze_dims})
    return node.emit("np.squeeze", x, axis=axes or None)


def expand_dims(node: Emitter, x: Value, axis: Value) -> Value:
    return node.emit("np.expand_dims", x, axis)


def transpose(node: Emitter, x: Value, permutation: Value) -> Value:
    return node.transpose(x, require_static_values(permutation, "permutation"))


def broadcast_to(node: Emitter, x: Value, sizes: Value) -> Value:
    return node.emit("np.broadcast_to", x, sizes)


def tile(node: Emitter, x: Value, multiples: Value) -> Value:
    return node.emit("np.tile", x, multiples)


def pack(node: Emitter, *parts: Value, axis: int = 0) -> Value:
    return node.emit("np.stack", *parts, axis=axis)


def split_v(node: Emitter, x: Value, lengths: Value, axis: Value) -> Sequence[Value]:
    split_axis, part_lengths = static_axis(axis, rank(x)), node.int_elements(lengths)
    # A length of -1 means the remainder. Starting 1 lower cancels that -1 in the sum.
    remainder = node.compute_size("np.add", node.size(x, split_axis), -1)
    for length in part_lengths:
        remainder = node.compute_size("np.subtract", remainder, length)
    return _split(node, x, split_axis, [node.replace_negative(n, remainder) for n in part_lengths])


def _split(node: Emitter, x: Value, axis: int, lengths: Sequence[Size]) -> Sequence[Value]:
    """Cut `x` along `axis` into consecutive parts, whose `lengths` must add up to its size."""
    bounds: list[Size] = [0]
    for length in lengths:
        bounds.append(node.compute_size("np.add", bounds[-1], length))
    sizes = node.sizes(x)
    if sizes[axis] != bounds[-1]:  # The reshape fails, unless they are equal at run time.
        x = node.reshape(x, [*sizes[:axis], bounds[-1], *sizes[axis + 1 :]])
    return [node.index_axis(x, axis, slice(*pair)) for pair in itertools.pairwise(bounds)]


def reverse(node: Emitter, x: Value, axes: Value) -> Value:
    reversed_axes = type_rules.normalize_axes(require_static_values(axes, "axes"), rank(x)) or ()
    return node.getitem(
        x, [slice(None, None, -1 if i in reversed_axes else None) for i in range(rank(x))]
    )


def reshape(node: Emitter, x: Value, sizes: Value) -> Value:
    if is_small(sizes):
        return node.reshape(x, node.int_elements(sizes))
    return node.emit("np.reshape", x, sizes)


def broadcast_shapes(node: Emitter, a: Value, b: Value) -> Value:
    """The shape that the shapes `a` and `b` broadcast to, in int64."""
    views = (node.emit("np.broadcast_to", np.False_, sizes) for sizes in (a, b))
    return node.emit("np.shape", node.emit("np.logical_or", *views))


def concatenate(node: Emitter, parts: Sequence[Value], axis: int) -> Value:
    """Concatenate `parts`, keeping the first one's transpose pending."""
    first, *others = parts
    order = pending_permutation(first)
    if not order or any(rank(x) != len(order) for x in others):
        return node.emit("np.concatenate", *parts, axis=axis) if others else first
    untransposed = (node.untranspose(x, order) for x in parts)
    axis = order[type_rules.normalize_axis(axis, len(order))]
    return node.transpose(node.emit("np.concatenate", *untransposed, axis=axis), order)


def unpack(node: Emitter, x: Value, *, num: int, axis: int = 0) -> Sequence[Value]:
    sizes = node.sizes(x)
    sizes[type_rules.normalize_axis(axis, len(sizes))] = num
    if node.size(x, axis) != num:  # The reshape fails, unless they are equal at run time.
        x = node.reshape(x, sizes)
    return [node.index_axis(x, axis, index) for index in range(num)]


def split(node: Emitter, axis: Value, x: Value, *, num_split: int) -> Sequence[Value]:
    split_axis = static_axis(axis, rank(x))
    length = node.compute_size("np.floor_divide", node.size(x, split_axis), num_split or 1)
    return _split(node, x, split_axis, [length] * num_split)
