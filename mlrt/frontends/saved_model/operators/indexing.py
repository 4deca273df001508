"""Slices, gathers, scatters and searches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mlrt.frontends.emitter import I32, dtype, rank, require_static_values
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.saved_model.context import Node
from mlrt.frontends.saved_model.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError

operator("GatherNd")(indexing.gather_nd)
operator("Gather")(indexing.gather)
operator("MatrixDiag")(indexing.matrix_diag)
operator("MatrixSetDiag")(indexing.matrix_set_diag)
operator("OneHot")(indexing.one_hot)
operator("ReverseSequence")(indexing.reverse_sequence)
operator("ScatterNd")(indexing.scatter_nd)
operator("Slice")(indexing.slice_)
operator("StridedSlice")(indexing.strided_slice)
operator("TopKV2")(indexing.top_k)
operator("Unique")(indexing.unique)
operator("Where")(indexing.where)

# How `np.setitem` combines values, by the end of a scatter's name.
COMBINE = {"Update": "set", "Add": "add", "Sub": "subtract", "Min": "min", "Max": "max"}
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


@operator("GatherV2")
def gather(node: Node, x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    (gather_axis,) = require_static_values(axis, "axis")
    return indexing.gather(node, x, indices, axis=gather_axis, batch_dims=batch_dims)


@operator(*(f"TensorScatter{kind}" for kind in COMBINE))
def tensor_scatter(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    combine = COMBINE[node.op.removeprefix("TensorScatter")]
    return node.setitem(x, indexing.split_coordinates(node, indices), updates, combine)


@operator("TensorStridedSliceUpdate")
def update_slice(node: Node, x: Value, *inputs: Value) -> Value:
    *bounds, values = inputs
    masks = [node.step.node.attributes[f"{name}_mask"] for name in _MASKS]
    return node.setitem(x, indexing.strided_index(node, x, bounds, masks), values)


@operator("XlaDynamicUpdateSlice")
def dynamic_update_slice(node: Node, x: Value, update: Value, starts: Value) -> Value:
    return node.setitem(x, indexing.clamped_index(node, x, starts, node.sizes(update)), update)


@operator("XlaDynamicSlice")
def dynamic_slice(node: Node, x: Value, starts: Value, sizes: Value) -> Value:
    lengths = node.int_elements(sizes)
    return node.reshape(node.getitem(x, indexing.clamped_index(node, x, starts, lengths)), lengths)


@operator("UniqueWithCounts")
def unique_with_counts(node: Node, x: Value, *, out_idx: DType = I32) -> Sequence[Value]:
    values, indices = indexing.unique(node, x, out_idx=out_idx)
    return [values, indices, node.cast(node.emit("np.bincount", indices), out_idx)]


@operator("ListDiff")
def list_difference(node: Node, x: Value, y: Value, *, out_idx: DType = I32) -> Sequence[Value]:
    is_kept = node.emit("np.logical_not", node.emit("np.isin", x, y))
    indices = node.getitem(node.emit("np.nonzero", is_kept), [0])
    return [node.emit("np.take", x, indices), node.cast(indices, out_idx)]


@operator("LowerBound", "UpperBound")
def search_sorted(node: Node, rows: Value, x: Value, *, out_type: DType = I32) -> Value:
    """For each row of `x`, the places of its elements in that row of `rows`, which are sorted."""
    if node.size(rows, 0) == 1:
        side = "left" if node.op == "LowerBound" else "right"
        return node.cast(
            node.emit("np.searchsorted", node.getitem(rows, [0]), x, side=side), out_type
        )
    kernel = "np.less" if node.op == "LowerBound" else "np.less_equal"
    precedes = node.emit(
        kernel, node.getitem(rows, [slice(None), None]), node.getitem(x, [..., None])
    )
    return node.cast(node.emit("np.sum", precedes, axis=-1), out_type)


@operator("InTopKV2")
def in_top_k(node: Node, scores: Value, targets: Value, k: Value) -> Value:
    classes = node.getitem(node.to_int64(targets), [..., None])
    clipped = node.emit(
        "np.clip", classes, 0, node.compute_size("np.subtract", node.size(scores, 1), 1)
    )
    target_scores = node.emit("np.take_along_axis", scores, clipped)
    better = node.emit("np.sum", node.emit("np.greater", scores, target_scores), axis=1)
    is_valid = node.emit(
        "np.logical_and", node.emit("np.isfinite", scores), node.emit("np.equal", classes, clipped)
    )
    return node.emit(
        "np.logical_and",
        node.emit("np.less", better, node.to_int64(k)),
        node.emit("np.all", is_valid, axis=1),
    )


@operator("DynamicPartition")
def partition(node: Node, x: Value, numbers: Value, *, num_partitions: int) -> Sequence[Value]:
    is_valid = node.emit("np.equal", numbers, node.emit("np.clip", numbers, 0, num_partitions - 1))
    x = node.ensure(x, is_valid, "a partition's number is out of range")
    node.context.charge(num_partitions)
    return [node.getitem(x, [node.emit("np.equal", numbers, n)]) for n in range(num_partitions)]


@operator("DynamicStitch", "ParallelDynamicStitch")
def stitch(node: Node, *inputs: Value) -> Value:
    """Place the rows of the second half of the inputs at the indices in the first half."""
    index_parts, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row_sizes = node.sizes(parts[0])[rank(index_parts[0]) :]
    flat_indices = [node.reshape(node.to_int64(x), [-1]) for x in index_parts]
    flat_parts = [
        node.reshape(x, [node.size(i, 0), *row_sizes])
        for i, x in zip(flat_indices, parts, strict=True)
    ]
    indices = indexing.check_non_negative(node, node.emit("np.concatenate", *flat_indices))
    last = node.emit("nn.reduce_max", node.emit("np.concatenate", indices, np.array([-1])))
    sizes = node.size_vector([node.compute_size("np.add", last, 1), *row_sizes])
    zeros = node.emit("np.full", node.zero(dtype(parts[0])), sizes)
    return node.setitem(zeros, [indices], node.emit("np.concatenate", *flat_parts))


@operator("MatrixBandPart")
def band_part(node: Node, x: Value, lower: Value, upper: Value) -> Value:
    """Keep `lower` diagonals below the main one, and `upper` above. A negative count is all."""
    rows, columns = node.size(x, -2), node.size(x, -1)
    below = node.replace_negative(node.int_elements(lower)[0], rows)
    above = node.replace_negative(node.int_elements(upper)[0], columns)
    diagonals = node.emit(
        "np.subtract", indexing.iota(node, columns, 0), indexing.iota(node, rows, 1)
    )
    clipped = node.emit("np.clip", diagonals, node.compute_size("np.negative", below), above)
    return node.emit("np.where", node.emit("np.equal", diagonals, clipped), x, node.zero(dtype(x)))


def _one_diagonal(k: Value) -> int:
    if len(set(offsets := require_static_values(k, "diagonal"))) != 1:
        raise RuleError("a band of several diagonals is not supported")
    return offsets[0]


@operator("MatrixDiagPartV3", "MatrixDiagPartV2", "MatrixDiagPart")
def diagonal(node: Node, x: Value, k: Value | None = None, fill: Value | None = None) -> Value:
    return node.emit("np.diagonal", x, offset=_one_diagonal(k) if k else 0)


@operator("MatrixSetDiagV3", "MatrixSetDiagV2")
def set_diagonal(node: Node, x: Value, values: Value, k: Value) -> Value:
    offset, positions = _one_diagonal(k), indexing.iota(node, node.size(values, -1), 0)
    rows, columns = (node.emit("np.add", positions, max(shift, 0)) for shift in (-offset, offset))
    return node.setitem(x, [..., rows, columns], values)


@operator("MatrixDiagV3", "MatrixDiagV2")
def from_diagonal(
    node: Node, values: Value, k: Value, rows: Value, columns: Value, fill: Value
) -> Value:
    *batch, length = node.sizes(values)
    offset, sizes = _one_diagonal(k), [*node.int_elements(rows), *node.int_elements(columns)]
    least = [node.compute_size("np.add", length, max(shift, 0)) for shift in (-offset, offset)]
    if sizes == [-1, -1]:
        least = [node.compute_size("np.add", length, abs(offset))] * 2
    sizes = list(map(node.replace_negative, sizes, least))
    return set_diagonal(
        node, node.emit("np.full", fill, node.size_vector([*batch, *sizes])), values, k
    )
