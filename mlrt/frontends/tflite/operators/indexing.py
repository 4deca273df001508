"""Slices, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.frontends.emitter import I32
from mlrt.frontends.lowerings import indexing
from mlrt.frontends.tflite.context import Node, Operand
from mlrt.frontends.tflite.quantized_math import as_signed_weights, dequantize, scalar_if_uniform
from mlrt.frontends.tflite.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.types import RuleError

operator("SLICE", takes="integers")(indexing.slice_)
operator("STRIDED_SLICE", takes="integers")(indexing.strided_slice)
operator("GATHER", takes="integers")(indexing.gather)
operator("GATHER_ND", takes="integers")(indexing.gather_nd)
operator("SCATTER_ND", takes="integers")(indexing.scatter_nd)
operator("SPARSE_TO_DENSE", takes="integers")(indexing.sparse_to_dense)
operator("ONE_HOT", takes="integers")(indexing.one_hot)
operator("WHERE", takes="integers")(indexing.where)
operator("REVERSE_SEQUENCE", takes="integers")(indexing.reverse_sequence)
operator("MATRIX_DIAG", takes="integers")(indexing.matrix_diag)
operator("MATRIX_SET_DIAG", takes="integers")(indexing.matrix_set_diag)


@operator("EMBEDDING_LOOKUP", takes="operands")
def embedding_lookup(node: Node, ids: Operand, table: Operand) -> Value:
    """Gather rows of the table, and dequantize only those rows."""
    indices = indexing.check_non_negative(node, ids.value)
    if node.dtype == table.dtype:
        return node.emit("np.take", table.value, indices, axis=0)
    table = as_signed_weights(node, table)
    rows, quantization = node.emit("np.take", table.value, indices, axis=0), table.quantization
    if dtypes.is_integer(node.dtype):
        if not quantization.equals(node.quantization):
            raise RuleError("its table and its result are quantized differently")
        return node.cast(rows, node.dtype)
    scales_vary_along_other_axis = quantization.axis and not quantization.block_size
    if quantization.scales.size <= 1 or scales_vary_along_other_axis:
        return node.cast(dequantize(node, Operand(rows, quantization)), node.dtype)
    # The scales vary by row, so they are gathered too.
    scales, zero_points = (
        node.emit("np.take", array, indices, axis=0) if array.ndim else array
        for array in (
            quantization.scales,
            scalar_if_uniform(quantization.zero_points).astype(table.dtype),
        )
    )
    layout = (
        {"axis": -1, "block_size": quantization.block_size}
        if quantization.block_size
        else {"axis": 0}
    )
    return node.cast(node.emit("nn.dequantize", rows, scales, zero_points, **layout), node.dtype)


@operator("DYNAMIC_UPDATE_SLICE", takes="integers")
def dynamic_update_slice(node: Node, x: Value, update: Value, starts: Value) -> Value:
    return node.setitem(x, indexing.clamped_index(node, x, starts, node.sizes(update)), update)


@operator("TOPK_V2", takes="integers")
def top_k(node: Node, x: Value, k: Value) -> Sequence[Value]:
    return indexing.top_k(node, x, k, index_type=node.outputs[1].dtype or I32)


@operator("UNIQUE", takes="integers")
def unique(node: Node, x: Value) -> Sequence[Value]:
    return indexing.unique(node, x, out_idx=node.outputs[1].dtype or I32)
