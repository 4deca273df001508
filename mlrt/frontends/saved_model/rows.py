"""Index arithmetic for rows of different lengths, whose values lie in one vector.

Sparse tensors, ragged tensors and the pieces of strings all have this form.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import Size
from mlrt.frontends.saved_model.context import Node
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import STRING


def count_up_to(node: Node, count: Size) -> Value:
    return node.emit("np.arange", 0, count, 1)


def splits_of(node: Node, lengths: Value) -> Value:
    """Where each row starts, and then where the last one ends."""
    return node.emit("np.concatenate", np.array([0]), node.emit("np.cumsum", lengths))


def lengths_of(node: Node, splits: Value) -> Value:
    splits = node.to_int64(splits)
    ends, starts = node.getitem(splits, [slice(1, None)]), node.getitem(splits, [slice(-1)])
    return node.emit("np.subtract", ends, starts)


def lengths_from_ids(node: Node, row_ids: Value, row_count: Size) -> Value:
    """The length of each row, given the row of each value."""
    zeros = node.emit("np.full", 0, node.size_vector([row_count]))
    return node.setitem(zeros, [row_ids], 1, "add")


def coordinates(node: Node, lengths: Value) -> tuple[Value, Value]:
    """The row of each value, and its position in that row."""
    row_ids = node.emit("np.repeat", count_up_to(node, node.size(lengths, 0)), lengths)
    starts = node.emit("np.take", splits_of(node, lengths), row_ids)
    return row_ids, node.emit("np.subtract", count_up_to(node, node.size(row_ids, 0)), starts)


def longest(node: Node, lengths: Value) -> Value:
    return node.emit("np.maximum", node.emit("nn.reduce_max", lengths), 0)


def ranges(node: Node, starts: Value, lengths: Value) -> Value:
    """The integers from each of `starts` on, as many as `lengths` says, in one vector."""
    row_ids, positions = coordinates(node, lengths)
    return node.emit("np.add", node.emit("np.take", starts, row_ids), positions)


def as_sparse(node: Node, values: Value, lengths: Value) -> list[Value]:
    """The indices, the values and the shape of the sparse matrix that has these rows."""
    indices = node.emit("np.stack", *coordinates(node, lengths), axis=1)
    return [indices, values, node.size_vector([node.size(lengths, 0), longest(node, lengths)])]


def scatter_cropped(
    node: Node, values: Value, index: Sequence[Value], sizes: Sequence[Size], fill: Value
) -> Value:
    """A tensor of `fill` with `values` at `index`. Those beyond its leading `sizes` are dropped."""
    spare_sizes = [
        *(node.compute_size("np.add", size, 1) for size in sizes),
        *node.sizes(values)[1:],
    ]
    blank = node.emit("np.broadcast_to", fill, node.size_vector(spare_sizes))
    clipped = [node.emit("np.minimum", *pair) for pair in zip(index, sizes, strict=True)]
    cropped = node.getitem(node.setitem(blank, clipped, values), [slice(size) for size in sizes])
    return node.reshape(cropped, [*sizes, *spare_sizes[len(sizes) :]])


def join_strings(node: Node, strings: Value, lengths: Value, separator: str) -> Value:
    """Join the strings of each row."""
    row_ids, positions = coordinates(node, lengths)
    if separator:
        separators = node.emit(
            "np.where",
            node.emit("np.greater", positions, 0),
            node.constant(separator, STRING),
            node.zero(STRING),
        )
        strings = node.emit("nn.string_concat", separators, strings)
    zeros = node.emit("np.full", 0, node.emit("np.shape", lengths))
    sizes = node.setitem(
        zeros, [row_ids], node.emit("nn.string_encode", strings, part="lengths"), "add"
    )
    return node.emit("nn.string_decode", node.emit("nn.string_encode", strings), sizes)
