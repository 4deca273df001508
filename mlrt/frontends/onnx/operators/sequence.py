"""Operators on sequences, which are lists of tensors in mlrt."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from mlrt.frontends.onnx import type_protos
from mlrt.frontends.onnx.importer import Subgraph
from mlrt.frontends.onnx.loop_builder import Iteration, emit_loop
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import require_shape
from mlrt.ir.graph import Value
from mlrt_ops.core import type_rules
from mlrt_ops.core.types import ListType, UnrankedType


@operator("SequenceEmpty")
def sequence_empty(node: Node, *, dtype: int = onnx.TensorProto.FLOAT) -> Value:
    return node.emit("mlrt.list", element=UnrankedType(type_protos.dtype_of(dtype)))


@operator("SequenceConstruct", moves_data=True)
def sequence_construct(node: Node, first: Value, *rest: Value) -> Value:
    return node.emit("mlrt.list", first, *rest)


@operator("SequenceLength", moves_data=True)
def sequence_length(node: Node, items: Value) -> Value:
    return node.emit("mlrt.list_length", items)


@operator("SequenceAt", moves_data=True)
def sequence_at(node: Node, items: Value, position: Value) -> Value:
    return node.emit("mlrt.list_get", items, node.to_scalar(position))


@operator("SequenceInsert", moves_data=True)
def sequence_insert(node: Node, items: Value, x: Value, position: Value | None = None) -> Value:
    if position is None:
        return node.emit("mlrt.list_append", items, x)
    return node.emit("mlrt.list_insert", items, node.to_scalar(position), x)


@operator("SequenceErase", moves_data=True)
def sequence_erase(node: Node, items: Value, position: Value | None = None) -> Value:
    return node.emit("mlrt.list_erase", items, node.to_scalar(position or node.constant(-1)))


@operator("ConcatFromSequence", moves_data=True)
def concat_from_sequence(node: Node, items: Value, *, axis: int, new_axis: int = 0) -> Value:
    return node.emit("mlrt.list_stack" if new_axis else "mlrt.list_concatenate", items, axis=axis)


@operator("SplitToSequence", moves_data=True)
def split_to_sequence(
    node: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    if split is not None or keepdims:
        return node.emit("mlrt.list_split", x, split or node.constant(1), axis=axis)
    if axis:
        order = list(range(len(require_shape(x))))
        order.insert(0, order.pop(type_rules.normalize_axis(axis, len(order))))
        x = node.emit("np.transpose", x, axes=order)
    return node.emit("mlrt.list_unstack", x)


@operator("SequenceMap")
def sequence_map(node: Node, items: Value, *others: Value, body: Subgraph) -> Sequence[Value]:
    """Run `body` on each item. It also gets the other sequences' items, and any tensors as is."""
    count = sequence_length(node, items)
    for other in others:
        if isinstance(other.type, ListType):
            same = node.equal(count, sequence_length(node, other))
            node.require(same, "its sequences differ in length")

    def build_body(inner: Node, index: Value, carried: Sequence[Value]) -> Iteration:
        arguments = [
            sequence_at(inner, x, index) if isinstance(x.type, ListType) else x
            for x in (items, *others)
        ]
        return Iteration((), body(inner, *arguments))

    _, scan_outputs = emit_loop(node, build_body, (), count, will_stack=False)
    return [output.items for output in scan_outputs]
