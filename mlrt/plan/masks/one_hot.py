"""Restates "one position of each row", as in `x[arange(rows), lengths - 1]`, as a masked sum.

The indices then become a mask in the prelude, and need no renumbering when positions are left out.
An assertion in the prelude sends any other use of these ops, or a bad index, to the whole region.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mlrt.ir.graph import Value
from mlrt_ops.core import index_expr, types
from mlrt_ops.core.dtypes import I64
from mlrt_ops.core.index_expr import HOLE


class Emit(Protocol):
    def __call__(self, name: str, /, *operands: Value, **attributes: Any) -> Value: ...


def as_masked_sum(
    emit: Emit, name: str, attributes: Mapping[str, Any], x: Value, indices: Sequence[Value]
) -> Value | None:
    """Emit the gather `name` from `x` as a sum along axis 1, or return None if it is not one."""
    shape, index_shapes = types.shape_of(x.type), [types.shape_of(i.type) for i in indices]
    if any(types.dtype_of(index.type) != I64 for index in indices):
        return None
    if name == "np.getitem" and len(shape) > 1 and index_shapes == [shape[:1]] * 2:
        key = index_expr.parse(attributes["key"])
        if key[:2] == (HOLE, HOLE) and all(part in (..., slice(None)) for part in key[2:]):
            return _select_in_rows(emit, x, *indices)
    if name == "np.take" and attributes["axis"] == 0:
        return _select_by_offset(emit, x, indices[0])
    if name == "np.take_along_axis" and attributes["axis"] == 1:
        ends = [shape[2:], *[(1,) * len(shape[2:])] * attributes["broadcast"]]
        if index_shapes[0] in [(shape[0], 1, *end) for end in ends]:
            return _select(emit, x, indices[0], keepdims=True)
    return None


def _select_by_offset(emit: Emit, flat: Value, offset: Value) -> Value | None:
    """Handle `x.reshape(rows * length, ...)[offset]`, which is how exporters write it."""
    if flat.op is None or flat.op.name != "np.reshape":
        return None
    x = flat.op.operands[0]
    rows, *sizes = types.shape_of(x.type) or (0,)
    if not sizes or types.shape_of(flat.type) != (rows * sizes[0], *sizes[1:]):
        return None
    if types.shape_of(offset.type) != (rows,):
        return None
    length = _size(emit, x, 1)
    row, position = emit("np.floor_divide", offset, length), emit("np.remainder", offset, length)
    return _select_in_rows(emit, x, row, position)


def _size(emit: Emit, x: Value, axis: int) -> Value:
    return emit("mlrt.dims", x, sizes=(f"d{axis}",), scalar=True)


def _count_along(emit: Emit, x: Value, axis: int) -> Value:
    start, step = (emit("np.const", value=np.array(number, I64)) for number in (0, 1))
    return emit("np.arange", start, _size(emit, x, axis), step)


def _select_in_rows(emit: Emit, x: Value, row: Value, position: Value) -> Value:
    emit("mlrt.assert", emit("np.equal", row, _count_along(emit, x, 0)))
    new_axes = tuple(range(1, len(types.shape_of(x.type))))
    return _select(emit, x, emit("np.expand_dims", position, axis=new_axes), keepdims=False)


def _select(emit: Emit, x: Value, position: Value, keepdims: bool) -> Value:
    """`position` has the rank of `x`, and a size of 1 on axis 1."""
    length = _size(emit, x, 1)
    emit("mlrt.assert", emit("np.less", position, length))
    emit("mlrt.assert", emit("np.greater_equal", position, emit("np.negative", length)))
    new_axes = (0, *range(2, len(types.shape_of(x.type))))
    positions = emit("np.expand_dims", _count_along(emit, x, 1), axis=new_axes)
    is_chosen = emit("np.equal", emit("np.remainder", position, length), positions)
    zero = emit("np.const", value=np.zeros((), types.dtype_of(x.type)))
    return emit("np.sum", emit("np.where", is_chosen, x, zero), axis=(1,), keepdims=keepdims)
