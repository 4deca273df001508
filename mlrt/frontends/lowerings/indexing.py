"""Slices, gathers and scatters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from mlrt.frontends.emitter import (
    I32,
    Emitter,
    Size,
    dtype,
    rank,
)
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError

_MAX_INDEX_DEPTH = 32  # No tensor has more dimensions.


def slice_(node: Emitter, x: Value, begin: Value, size: Value) -> Value:
    """Slice `x`. A length of -1 runs to the end; a slice that does not fit is an error."""
    index = []
    starts, lengths = node.int_elements(begin, rank(x)), node.int_elements(size, rank(x))
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        axis_size = node.size(x, axis)
        end = axis_size if length == -1 else node.compute_size("np.add", start, length)
        if isinstance(length, Value):
            end = node.compute_size("np.where", node.emit("np.less", length, 0), axis_size, end)
        for low, high in itertools.pairwise([0, start, end, axis_size]):
            if low != 0 or high is not axis_size:
                fits = node.emit("np.less_equal", low, high)
                x = node.ensure(x, fits, f"the slice does not fit in axis {axis}")
        index.append(slice(start, None if length == -1 else end))
    return node.getitem(x, index)


def strided_slice(
    node: Emitter,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return node.getitem(x, strided_index(node, x, (begin, end, strides), masks, offset))


def strided_index(
    node: Emitter, x: Value, bounds: Sequence[Value], masks: Sequence[int], offset: bool = False
) -> list[Any]:
    """The index expression of a strided slice, whose `bounds` are its begins, ends and strides.

    Bit `i` of each mask describes item `i`.
    """
    begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask = masks
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(*map(node.int_elements, bounds), strict=True)):
        bit = 1 << axis
        if bit & (ellipsis_mask | new_axis_mask):
            index.append(... if bit & ellipsis_mask else None)
        elif bit & shrink_axis_mask:
            index.append(0 if bit & begin_mask else start)
        else:
            if offset:  # The end is a distance from the start.
                origin = 0 if bit & begin_mask else start
                from_end = node.compute_size("np.add", origin, node.size(x, axis))
                stop = node.compute_size("np.add", node.replace_negative(origin, from_end), stop)
            index.append(
                slice(None if bit & begin_mask else start, None if bit & end_mask else stop, step)
            )
    return index


def clamped_index(node: Emitter, x: Value, starts: Value, lengths: Sequence[Size]) -> list[slice]:
    """The index of a block of `x`. Each start is clamped so that the block fits."""
    index = []
    for start, axis_size, length in zip(
        node.int_elements(starts), node.sizes(x), lengths, strict=True
    ):
        max_start = node.compute_size("np.subtract", axis_size, length)
        start = 0 if max_start == 0 else node.compute_size("np.clip", start, 0, max_start)
        index.append(slice(start, node.compute_size("np.add", start, length)))
    return index


def check_non_negative(node: Emitter, indices: Value) -> Value:
    """Make a negative index an error, as in TensorFlow. NumPy would count it from the end."""
    return node.ensure(indices, node.emit("np.greater_equal", indices, 0), "an index is negative")


def iota(node: Emitter, size: Size, trailing: int) -> Value:
    """`arange(size)`, followed by `trailing` axes of size 1 for broadcasting."""
    return node.reshape(node.emit("np.arange", 0, size, 1), [size, *[1] * trailing])


def gather(node: Emitter, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    indices = check_non_negative(node, indices)
    if not batch_dims:
        return node.emit("np.take", x, indices, axis=axis)
    axis = type_rules.normalize_axis(axis, rank(x))
    batch_rank = batch_dims + rank(indices) if batch_dims < 0 else batch_dims
    if not 0 <= batch_rank <= min(axis, rank(indices)):
        raise RuleError(f"cannot gather along axis {axis} with {batch_dims} batch dimensions")
    # Indexing every axis up to `axis` keeps the result's axes in order.
    index_rank = rank(indices) - batch_rank
    leading = [iota(node, node.size(x, dim), axis - dim - 1 + index_rank) for dim in range(axis)]
    indices = node.emit("np.expand_dims", indices, axis=list(range(batch_rank, axis)))
    return node.getitem(x, [*leading, indices])


def split_coordinates(node: Emitter, indices: Value) -> list[Value]:
    """Split indices of shape [..., n] into n index arrays, one for each indexed axis."""
    if not isinstance(count := node.size(indices, -1), int) or count > _MAX_INDEX_DEPTH:
        raise RuleError(f"its indices need a last axis of a small fixed size, got {indices.type}")
    indices = check_non_negative(node, indices)
    return [node.index_axis(indices, -1, column) for column in range(count)]


def gather_nd(node: Emitter, x: Value, indices: Value) -> Value:
    if coordinates := split_coordinates(node, indices):
        return node.getitem(x, coordinates)
    return node.emit(
        "np.broadcast_to", x, node.size_vector([*node.sizes(indices)[:-1], *node.sizes(x)])
    )


def scatter_nd(node: Emitter, indices: Value, updates: Value, sizes: Value) -> Value:
    zeros = node.emit("np.full", node.constant(0, dtype(updates)), sizes)
    return node.setitem(zeros, split_coordinates(node, indices), updates, "add")


def sparse_to_dense(
    node: Emitter, indices: Value, sizes: Value, values: Value, default: Value
) -> Value:
    index = (
        split_coordinates(node, indices)
        if rank(indices) == 2
        else [check_non_negative(node, indices)]
    )
    return node.setitem(node.emit("np.full", node.reshape(default, []), sizes), index, values)


def one_hot(
    node: Emitter, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0
) -> Value:
    axis = type_rules.normalize_axis(axis, rank(indices) + 1)
    (count,) = node.int_elements(depth)
    classes = iota(node, count, rank(indices) - axis)
    is_hot = node.emit(
        "np.equal", node.emit("np.expand_dims", node.to_int64(indices), axis=axis), classes
    )
    return node.emit("np.where", is_hot, node.reshape(on, []), node.reshape(off, []))


def where(node: Emitter, condition: Value) -> Value:
    return node.transpose(node.emit("np.nonzero", condition), [1, 0])


def reverse_sequence(
    node: Emitter, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0
) -> Value:
    """Reverse the first `lengths[i]` steps of each sequence `i`, and keep the rest in place."""
    seq_axis, batch_axis = type_rules.normalize_axes([seq_dim, batch_dim], rank(x)) or []
    positions = iota(node, node.size(x, seq_axis), rank(x) - seq_axis - 1)
    ends = node.reshape(
        node.to_int64(lengths), [node.size(x, batch_axis), *[1] * (rank(x) - batch_axis - 1)]
    )
    mirrored = node.emit("np.subtract", node.emit("np.subtract", ends, 1), positions)
    sources = node.emit("np.where", node.emit("np.less", positions, ends), mirrored, positions)
    sources = node.emit("np.expand_dims", sources, axis=list(range(min(seq_axis, batch_axis))))
    return node.emit("np.take_along_axis", x, sources, axis=seq_axis)


def matrix_diag(node: Emitter, diagonal: Value) -> Value:
    sizes = node.sizes(diagonal)
    zeros = node.emit(
        "np.full", node.constant(0, dtype(diagonal)), node.size_vector([*sizes, sizes[-1]])
    )
    return matrix_set_diag(node, zeros, diagonal)


def matrix_set_diag(node: Emitter, x: Value, diagonal: Value) -> Value:
    positions = iota(node, node.size(diagonal, -1), 0)
    return node.setitem(x, [..., positions, positions], diagonal)


def top_k(node: Emitter, x: Value, k: Value, *, index_type: DType = I32) -> Sequence[Value]:
    indices = node.emit("nn.top_k", x, node.size_vector(node.int_elements(k)))
    return [node.emit("np.take_along_axis", x, indices), node.cast(indices, index_type)]


def unique(node: Emitter, x: Value, *, out_idx: DType = I32) -> Sequence[Value]:
    """The distinct values in order of first appearance, and each element's index among them."""
    first_indices, inverse = (node.emit("np.unique", x, part=part) for part in ("index", "inverse"))
    indices = node.emit(
        "np.take", node.emit("np.argsort", node.emit("np.argsort", first_indices)), inverse
    )
    values = node.emit("np.take", x, node.emit("np.sort", first_indices))
    return [values, node.cast(indices, out_idx)]
