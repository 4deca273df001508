"""Slices, gathers and scatters."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.emitter import I32, Size, dtype, rank
from mlrt.frontends.tflite.registry import Node, Operand, operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.types import RuleError

_ALL = slice(None)


@operator("SLICE", takes="integers")
def slice_(node: Node, x: Value, begin: Value, size: Value) -> Value:
    key = []
    for axis, (start, length) in enumerate(
        zip(node.items(begin, rank(x)), node.items(size, rank(x)), strict=True)
    ):
        whole = node.size(x, axis)
        end = whole if length == -1 else node.compute("np.add", start, length)
        if isinstance(length, Value):
            end = node.compute("np.where", node.emit("np.less", length, 0), whole, end)
        for low, high in itertools.pairwise([0, start, end, whole]):
            if low != 0 or high is not whole:
                fits = node.emit("np.less_equal", low, high)
                x = node.ensure(x, fits, f"the slice does not fit in axis {axis}")
        key.append(slice(start, None if length == -1 else end))
    return node.index(x, key)


@operator("STRIDED_SLICE", takes="integers")
def strided_slice(
    node: Node,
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
    key: list[Any] = []
    for at, (start, stop, step) in enumerate(
        zip(*map(node.items, (begin, end, strides)), strict=True)
    ):
        bit = 1 << at
        if bit & (ellipsis_mask | new_axis_mask):
            key.append(... if bit & ellipsis_mask else None)
        elif bit & shrink_axis_mask:
            key.append(0 if bit & begin_mask else start)
        else:
            if offset:  # The end is a distance from the start.
                origin = 0 if bit & begin_mask else start
                from_end = node.compute("np.add", origin, node.size(x, at))
                stop = node.compute("np.add", node.unless_negative(origin, from_end), stop)
            key.append(
                slice(None if bit & begin_mask else start, None if bit & end_mask else stop, step)
            )
    return node.index(x, key)


def _forwards(node: Node, indices: Value) -> Value:
    """A negative index is an error, where NumPy would count from the end."""
    return node.ensure(indices, node.emit("np.greater_equal", indices, 0), "an index is negative")


def _positions(node: Node, size: Size, trailing: int) -> Value:
    """0 to `size`, along an axis that has `trailing` more after it."""
    return node.reshape(node.emit("np.arange", 0, size, 1), [size, *[1] * trailing])


@operator("GATHER", takes="integers")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    indices = _forwards(node, indices)
    if not batch_dims:
        return node.emit("np.take", x, indices, axis=axis)
    axis = type_rules.normalize_axis(axis, rank(x))
    shared = batch_dims + rank(indices) * (batch_dims < 0)
    if not 0 <= shared <= min(axis, rank(indices)):
        raise RuleError(f"cannot gather along axis {axis} with {batch_dims} batch dimensions")
    # Indexing every axis up to `axis` keeps the result's axes in order.
    own = rank(indices) - shared
    leading = [_positions(node, node.size(x, at), axis - at - 1 + own) for at in range(axis)]
    indices = node.emit("np.expand_dims", indices, axis=list(range(shared, axis)))
    return node.index(x, [*leading, indices])


def _columns(node: Node, indices: Value) -> list[Value]:
    if not isinstance(count := node.size(indices, -1), int) or count > 32:
        raise RuleError(f"its indices need a last axis of a small fixed size, got {indices.type}")
    indices = _forwards(node, indices)
    return [node.along(indices, -1, column) for column in range(count)]


@operator("GATHER_ND", takes="integers")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    if columns := _columns(node, indices):
        return node.index(x, columns)
    return node.emit("np.broadcast_to", x, node.vector([*node.sizes(indices)[:-1], *node.sizes(x)]))


@operator("EMBEDDING_LOOKUP", takes="operands")
def embedding_lookup(node: Node, ids: Operand, table: Operand) -> Value:
    """Only the rows that are looked up are dequantized."""
    places = _forwards(node, ids.value)
    if node.dtype == table.dtype:
        return node.emit("np.take", table.value, places, axis=0)
    table = integers.signed_weights(node, table)
    rows, scheme = node.emit("np.take", table.value, places, axis=0), table.scheme
    if dtypes.is_integer(node.dtype):
        if not scheme.equals(node.scheme):
            raise RuleError("its table and its result are quantized differently")
        return node.cast(rows, node.dtype)
    if scheme.scales.size <= 1 or (scheme.axis and not scheme.block_size):
        return node.cast(integers.real(node, Operand(rows, scheme)), node.dtype)
    scales, zeros = (
        node.emit("np.take", each, places, axis=0) if each.ndim else each
        for each in (scheme.scales, integers.single(scheme.zero_points).astype(table.dtype))
    )
    layout = {"axis": -1, "block_size": scheme.block_size} if scheme.block_size else {"axis": 0}
    return node.cast(node.emit("nn.dequantize", rows, scales, zeros, **layout), node.dtype)


@operator("SCATTER_ND", takes="integers")
def scatter_nd(node: Node, indices: Value, updates: Value, sizes: Value) -> Value:
    zeros = node.emit("np.full", node.constant(0, dtype(updates)), sizes)
    return node.write(zeros, _columns(node, indices), updates, "add")


@operator("SPARSE_TO_DENSE", takes="integers")
def sparse_to_dense(
    node: Node, indices: Value, sizes: Value, values: Value, default: Value
) -> Value:
    key = _columns(node, indices) if rank(indices) == 2 else [_forwards(node, indices)]
    return node.write(node.emit("np.full", node.reshape(default, []), sizes), key, values)


@operator("DYNAMIC_UPDATE_SLICE", takes="integers")
def dynamic_update_slice(node: Node, x: Value, update: Value, starts: Value) -> Value:
    """A start is moved as far as it takes for the update to fit."""
    key = []
    for start, whole, length in zip(node.items(starts), *map(node.sizes, (x, update)), strict=True):
        room = node.compute("np.subtract", whole, length)
        start = 0 if room == 0 else node.compute("np.clip", start, 0, room)
        key.append(slice(start, node.compute("np.add", start, length)))
    return node.write(x, key, update)


@operator("ONE_HOT", takes="integers")
def one_hot(
    node: Node, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0
) -> Value:
    axis = type_rules.normalize_axis(axis, rank(indices) + 1)
    (count,) = node.items(depth)
    classes = _positions(node, count, rank(indices) - axis)
    hot = node.emit("np.equal", node.emit("np.expand_dims", node.wide(indices), axis=axis), classes)
    return node.emit("np.where", hot, node.reshape(on, []), node.reshape(off, []))


@operator("WHERE", takes="integers")
def where(node: Node, condition: Value) -> Value:
    return node.transpose(node.emit("np.nonzero", condition), [1, 0])


@operator("REVERSE_SEQUENCE", takes="integers")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0
) -> Value:
    sequence, batch = type_rules.normalize_axes([seq_dim, batch_dim], rank(x)) or []
    at = _positions(node, node.size(x, sequence), rank(x) - sequence - 1)
    ends = node.reshape(node.wide(lengths), [node.size(x, batch), *[1] * (rank(x) - batch - 1)])
    mirrored = node.emit("np.subtract", node.emit("np.subtract", ends, 1), at)
    sources = node.emit("np.where", node.emit("np.less", at, ends), mirrored, at)
    sources = node.emit("np.expand_dims", sources, axis=list(range(min(sequence, batch))))
    return node.emit("np.take_along_axis", x, sources, axis=sequence)


@operator("MATRIX_DIAG", takes="integers")
def matrix_diag(node: Node, diagonal: Value) -> Value:
    sizes = node.sizes(diagonal)
    zeros = node.emit(
        "np.full", node.constant(0, dtype(diagonal)), node.vector([*sizes, sizes[-1]])
    )
    return matrix_set_diag(node, zeros, diagonal)


@operator("MATRIX_SET_DIAG", takes="integers")
def matrix_set_diag(node: Node, x: Value, diagonal: Value) -> Value:
    at = _positions(node, node.size(diagonal, -1), 0)
    return node.write(x, [..., at, at], diagonal)


@operator("TOPK_V2", takes="integers")
def top_k(node: Node, x: Value, k: Value) -> Sequence[Value]:
    order = node.emit("nn.top_k", x, node.vector(node.items(k)))
    return [
        node.emit("np.take_along_axis", x, order),
        node.cast(order, node.outputs[1].dtype or I32),
    ]


@operator("UNIQUE", takes="integers")
def unique(node: Node, x: Value) -> Sequence[Value]:
    """In the order of their first appearance."""
    firsts, inverse = (node.emit("np.unique", x, part=part) for part in ("index", "inverse"))
    places = node.emit("np.take", node.emit("np.argsort", node.emit("np.argsort", firsts)), inverse)
    values = node.emit("np.take", x, node.emit("np.sort", firsts))
    return [values, node.cast(places, node.outputs[1].dtype or I32)]
