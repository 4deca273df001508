"""Sequences and optionals."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from mlrt.frontends.onnx import control_flow, tensors
from mlrt.frontends.onnx.importer import Subgraph
from mlrt.frontends.onnx.registry import Node, operator, shape
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, type_rules, types
from mlrt_ops.core.types import ListType, OptionalType, UnrankedType


@operator("SequenceEmpty")
def sequence_empty(node: Node, *, dtype: int = onnx.TensorProto.FLOAT) -> Value:
    return node.emit("mlrt.list", element=UnrankedType(tensors.dtype_of(dtype)))


@operator("SequenceConstruct", moves=True)
def sequence_construct(node: Node, first: Value, *rest: Value) -> Value:
    return node.emit("mlrt.list", first, *rest)


@operator("SequenceLength", moves=True)
def sequence_length(node: Node, items: Value) -> Value:
    return node.emit("mlrt.list_length", items)


@operator("SequenceAt", moves=True)
def sequence_at(node: Node, items: Value, position: Value) -> Value:
    return node.emit("mlrt.list_get", items, node.scalar(position))


@operator("SequenceInsert", moves=True)
def sequence_insert(node: Node, items: Value, x: Value, position: Value | None = None) -> Value:
    if position is None:
        return node.emit("mlrt.list_append", items, x)
    return node.emit("mlrt.list_insert", items, node.scalar(position), x)


@operator("SequenceErase", moves=True)
def sequence_erase(node: Node, items: Value, position: Value | None = None) -> Value:
    return node.emit("mlrt.list_erase", items, node.scalar(position or node.constant(-1)))


@operator("ConcatFromSequence", moves=True)
def concat_from_sequence(node: Node, items: Value, *, axis: int, new_axis: int = 0) -> Value:
    return node.emit("mlrt.list_stack" if new_axis else "mlrt.list_concatenate", items, axis=axis)


@operator("SplitToSequence", moves=True)
def split_to_sequence(
    node: Node, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    if split is not None or keepdims:
        return node.emit("mlrt.list_split", x, split or node.constant(1), axis=axis)
    if axis:
        order = list(range(len(shape(x))))
        order.insert(0, order.pop(type_rules.normalize_axis(axis, len(order))))
        x = node.emit("np.transpose", x, axes=order)
    return node.emit("mlrt.list_unstack", x)


@operator("SequenceMap")
def sequence_map(node: Node, items: Value, *others: Value, body: Subgraph) -> Sequence[Value]:
    count = sequence_length(node, items)
    for other in others:
        if isinstance(other.type, ListType):
            same = node.equal(count, sequence_length(node, other))
            node.require(same, "its sequences differ in length")

    def trip(inner: Node, index: Value, carried: Sequence[Value]) -> control_flow.Trip:
        arguments = [
            sequence_at(inner, x, index) if isinstance(x.type, ListType) else x
            for x in (items, *others)
        ]
        return control_flow.Trip((), body(inner, *arguments))

    return [rows.items for rows in control_flow.repeat(node, trip, (), count, stacks=False)[1]]


@operator("Optional", moves=True)
def optional(node: Node, x: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    element = None if x or type is None else types.anonymous(tensors.declared(type))
    return node.emit("mlrt.optional", x, element=element)


@operator("OptionalHasElement")
def optional_has_element(node: Node, x: Value | None = None) -> Value:
    if x is not None and isinstance(x.type, OptionalType):
        return node.emit("mlrt.optional_has", x)
    return node.constant(x is not None, dtypes.BOOL)


@operator("OptionalGetElement", moves=True)
def optional_get_element(node: Node, x: Value) -> Value:
    return node.emit("mlrt.optional_get", x) if isinstance(x.type, OptionalType) else x
