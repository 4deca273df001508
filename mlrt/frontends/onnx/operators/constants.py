"""Operators that make a tensor from attributes, sizes or bounds."""

from __future__ import annotations

from typing import Any

import numpy as np

from mlrt.frontends.onnx.attributes import dtype_attribute
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.registry import operator
from mlrt.frontends.onnx.static_info import check_same_dtype, dtype
from mlrt.ir.graph import Value
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, STRING, Array
from mlrt_ops.core.types import RuleError

# The dtype of each attribute of Constant that is not a tensor, such as `value_ints`.
_CONSTANT_DTYPES = {
    f"value_{kind}{plural}": element
    for kind, element in (("float", F32), ("int", I64), ("string", STRING))
    for plural in ("", "s")
}


@operator("Constant")
def constant(node: Node, **attributes: Any) -> Value:
    value_attributes = {"value", "sparse_value", *_CONSTANT_DTYPES}
    if len(attributes) != 1 or not attributes.keys() <= value_attributes:
        raise RuleError(f"needs exactly one value attribute, got {sorted(attributes)}")
    ((name, value),) = attributes.items()
    array = np.array(value, _CONSTANT_DTYPES[name]) if name in _CONSTANT_DTYPES else value
    return node.scope.constant(array, node.location)


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), F32) if value is None else value.reshape(())
    return node.emit("np.full", node.constant(fill, fill.dtype), shape)


@operator("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    """Translate Range. For floats, element `i` is `start + i * delta`.

    `stash_type` is the dtype in which ONNX asks for float16 ranges to be computed. It is accepted
    and ignored, because every range of floats is computed in float64.
    """
    check_same_dtype(start, limit, delta)
    bounds = [node.widen(node.to_scalar(x)) for x in (start, limit, delta)]
    if dtypes.is_integer(dtype(start)):
        return node.emit("np.arange", *bounds)
    first, last, step = (node.cast(x, F64) for x in bounds)
    node.require(node.emit("np.not_equal", step, 0), "the step of a range cannot be 0")
    count = node.emit("np.ceil", node.divide(node.subtract(last, first), step))
    steps = node.cast(node.arange(node.cast(count, I64)), F64)
    return node.cast(node.add(node.multiply(steps, step), first), dtype(start))


@operator("EyeLike")
def eye_like(node: Node, x: Value, *, k: int = 0, **attributes: int) -> Value:
    """Translate EyeLike: ones on diagonal `k`, shaped like `x`. `attributes` may hold `dtype`."""
    target = dtype_attribute(dtype(x), **attributes)
    rows, columns = (node.arange(node.dim(node.with_rank(x, 2), axis)) for axis in (0, 1))
    diagonal_columns = node.add(node.index(rows, ":, None"), k)  # `rows[:, None] + k`
    return node.cast(node.equal(diagonal_columns, columns), target)
