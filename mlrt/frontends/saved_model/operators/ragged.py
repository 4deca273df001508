"""Ragged tensors, which are values with a row partition for each ragged axis."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.emitter import Size, dtype, rank
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.saved_model import rows
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.operators.reduction import count_in_rows
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import F64, I64, DType
from mlrt_ops.core.types import RuleError


def _nested_coordinates(node: Node, partitions: Sequence[Value]) -> tuple[list[Value], list[Size]]:
    """Each value's index on every axis, and those axes' sizes, given the lengths of nested rows."""
    sizes: list[Size] = [node.size(partitions[0], 0)]
    index: list[Value] = []
    for lengths in partitions:
        row_ids, positions = rows.coordinates(node, lengths)
        index = [*([node.emit("np.take", x, row_ids) for x in index] or [row_ids]), positions]
        sizes.append(rows.longest(node, lengths))
    return index, sizes


def _row_lengths(node: Node, tensors: Sequence[Value], kinds: Sequence[str]) -> list[Value]:
    """The rows' lengths for each ragged axis, from partitions in any of TensorFlow's forms."""
    partitions: list[Value] = []
    row_count: Size = 0
    for tensor, kind in zip(tensors, kinds, strict=True):
        if kind == "FIRST_DIM_SIZE":
            (row_count,) = node.int_elements(tensor, 1)
        elif kind == "ROW_SPLITS":
            partitions.append(rows.lengths_of(node, tensor))
            row_count = node.getitem(node.to_int64(tensor), [-1])
        elif kind == "VALUE_ROWIDS":
            partitions.append(rows.lengths_from_ids(node, tensor, row_count))
            row_count = node.size(tensor, 0)
        else:
            raise RuleError(f"a row partition of the kind {kind} is not supported")
    return partitions


@operator("RaggedTensorToTensor")
def to_dense(
    node: Node,
    wanted: Value,
    values: Value,
    fill: Value,
    *tensors: Value,
    row_partition_types: Sequence[str],
) -> Value:
    """Pad or crop to `wanted`. A size of -1 fits an axis's longest row, and a scalar all axes."""
    index, sizes = _nested_coordinates(node, _row_lengths(node, tensors, row_partition_types))
    if rank(wanted):
        given, inner = node.int_elements(wanted), node.sizes(values)[1:]
        sizes = list(map(node.replace_negative, given, sizes))
        inner = list(map(node.replace_negative, given[len(sizes) :], inner))
        values = node.reshape(values, [node.size(values, 0), *inner])
    return rows.scatter_cropped(node, values, index, sizes, fill)


@operator("RaggedTensorToSparse")
def to_sparse(node: Node, *inputs: Value) -> Sequence[Value]:
    *splits, values = inputs
    partitions = [rows.lengths_of(node, x) for x in splits]
    count, *inner = node.sizes(values)
    for size in inner:  # Each dense axis is one more partition, of equal rows.
        partitions.append(node.emit("np.full", size, node.size_vector([count])))
        count = node.compute_size("np.multiply", count, size)
    index, sizes = _nested_coordinates(node, partitions)
    sizes[len(splits) + 1 :] = inner
    return [
        node.emit("np.stack", *index, axis=1),
        node.reshape(values, [-1]),
        node.size_vector(sizes),
    ]


@operator("RaggedRange")
def ragged_range(
    node: Node, starts: Value, limits: Value, steps: Value, *, Tsplits: DType = I64
) -> Sequence[Value]:
    quotients = node.emit(
        "np.divide", node.cast(node.emit("np.subtract", limits, starts), F64), node.cast(steps, F64)
    )
    lengths = node.reshape(
        node.emit("np.maximum", node.cast(node.emit("np.ceil", quotients), I64), 0), [-1]
    )
    lengths = node.ensure(lengths, node.emit("np.not_equal", steps, 0), "a step is zero")
    row_ids, positions = rows.coordinates(node, lengths)
    first, step = (
        node.emit(
            "np.take", node.emit("np.broadcast_to", x, node.emit("np.shape", lengths)), row_ids
        )
        for x in (starts, steps)
    )
    values = node.emit(
        "np.add", first, node.emit("np.multiply", node.cast(positions, dtype(starts)), step)
    )
    return [node.cast(rows.splits_of(node, lengths), Tsplits), values]


@operator("RaggedGather")
def gather(node: Node, *inputs: Value, Tsplits: DType = I64) -> Sequence[Value]:
    *splits, values, indices = inputs
    results, (count, *inner) = [], node.sizes(indices) or [1]
    for size in inner:  # The axes of `indices` become partitions of equal rows.
        results.append(
            node.emit(
                "np.multiply", rows.count_up_to(node, node.compute_size("np.add", count, 1)), size
            )
        )
        count = node.compute_size("np.multiply", count, size)
    chosen = indexing.check_non_negative(node, node.reshape(indices, [-1]))
    for level in splits:
        lengths = node.emit("np.take", rows.lengths_of(node, level), chosen)
        results.append(rows.splits_of(node, lengths))
        chosen = rows.ranges(node, node.emit("np.take", node.to_int64(level), chosen), lengths)
    kept = results if rank(indices) else results[1:]
    return [*(node.cast(x, Tsplits) for x in kept), node.emit("np.take", values, chosen, axis=0)]


@operator("RaggedBincount")
def bincount(
    node: Node,
    splits: Value,
    values: Value,
    size: Value,
    weights: Value,
    *,
    binary_output: bool = False,
) -> Value:
    lengths = rows.lengths_of(node, splits)
    row_ids, _ = rows.coordinates(node, lengths)
    return count_in_rows(node, row_ids, node.size(lengths, 0), values, size, weights, binary_output)
