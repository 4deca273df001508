"""Operators on optionals. Where ONNX allows it, a plain value counts as a present optional."""

from __future__ import annotations

import onnx

from mlrt.frontends.onnx import type_protos
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.types import OptionalType


@operator("Optional", moves_data=True)
def optional(node: Node, x: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    element = None if x or type is None else types.erase_dim_names(type_protos.from_proto(type))
    return node.emit("mlrt.optional", x, element=element)


@operator("OptionalHasElement")
def optional_has_element(node: Node, x: Value | None = None) -> Value:
    if x is not None and isinstance(x.type, OptionalType):
        return node.emit("mlrt.optional_has", x)
    return node.constant(x is not None, dtypes.BOOL)


@operator("OptionalGetElement", moves_data=True)
def optional_get_element(node: Node, x: Value) -> Value:
    return node.emit("mlrt.optional_get", x) if isinstance(x.type, OptionalType) else x
