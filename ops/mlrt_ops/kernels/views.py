"""Views that reinterpret a tensor's bytes, or take its diagonals or its sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, index_expr, type_rules, types
from mlrt_ops.core.attributes import DTYPE, INT, SIZES, Attributes
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, Type
from mlrt_ops.core.work import free
from mlrt_ops.gradients import indexing as indexing_gradients
from mlrt_ops.gradients import layout as gradients


def _view_rule(operands: Sequence[Type], attributes: Attributes) -> tuple[Type, ...]:
    source, target = types.dtype_of(operands[0]), attributes["dtype"]

    def shape(x: Shape, dtype: DType) -> Shape:
        assert source is not None
        if source.itemsize == target.itemsize:
            return x
        last = dims.exact_quotient(x[-1] * source.itemsize, target.itemsize) if x else UNKNOWN
        if last is UNKNOWN and (not x or isinstance(x[-1], int)):
            raise RuleError(
                f"rows of {operands[0]} do not divide into {type_rules.format_dtypes([target])}"
            )
        return (*x[:-1], last)

    return tensor_rule(shape, lambda x, dtype: type_rules.require_numeric(x, dtype)[1])(
        operands, attributes
    )


def _view(x: Array, dtype: DType) -> Any:
    resized = x.ndim and x.itemsize != dtype.itemsize
    return (np.ascontiguousarray(x) if resized else x).view(dtype)


define(
    "np.view",
    kind=KernelKind.VIEW,
    run=_view,
    type_rule=_view_rule,
    attributes={"dtype": DTYPE},
    work=free,
    aliases=True,
    axis_map=axis_maps.along_last_axis,
    gradient=gradients.VIEW,
    examples=[example((2, 4), dtype=np.dtype(name)) for name in ("int32", "uint8", "complex64")],
)


def _diagonal_shape(x: Shape, offset: int) -> Shape:
    if len(x) < 2:
        raise RuleError(f"needs matrices, got shape {list(x)}")
    rows = index_expr.slice_length(x[-2], max(-offset, 0), None, 1)
    columns = index_expr.slice_length(x[-1], max(offset, 0), None, 1)
    return (*x[:-2], dims.minimum(rows, columns))


define(
    "np.diagonal",  # Of the last two axes.
    kind=KernelKind.VIEW,
    run=lambda x, offset: x.diagonal(offset, -2, -1),
    type_rule=tensor_rule(_diagonal_shape),
    attributes={"offset": INT(0)},
    work=free,
    aliases=True,
    axis_map=axis_maps.over_matrices,
    gradient=indexing_gradients.DIAGONAL,
    examples=[example((3, 3)), example((2, 3, 5), offset=-1)],
)


def _windows_shape(x: Shape, size: Shape, axis: int) -> Shape:
    axis = type_rules.normalize_axis(axis, len(x))
    width = type_rules.single_size("size", size)
    count = x[axis] - width + 1
    if (isinstance(width, int) and width < 0) or (isinstance(count, int) and count < 1):
        raise RuleError(f"a window of {width} does not fit an axis of {x[axis]}")
    return (*x[:axis], count, *x[axis + 1 :], width)


def _windows(x: Array, size: Shape, axis: int) -> Array:
    shape: Any = _windows_shape(x.shape, size, axis)
    strides = (*x.strides, x.strides[axis])
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


define(
    "np.sliding_window_view",
    kind=KernelKind.VIEW,
    run=_windows,
    type_rule=tensor_rule(_windows_shape),
    attributes={"size": SIZES, "axis": INT(-1)},
    work=free,
    aliases=True,
    axis_map=axis_maps.along_axis,
    gradient=gradients.WINDOWS,
    examples=[example((5, 2), size=3, axis=0)],
)
