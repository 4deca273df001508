"""Kernels that reduce along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.types import TensorType
from mlrt_ops.core.work import Work, per_operand
from mlrt_ops.gradients import reduction as gradients

Axes = tuple[int, ...] | None
_AXES = {"axis": SIZES(None), "keepdims": BOOL(False)}
_add_up: Callable[..., Any] = np.add.reduce


def reduced_shape(x: Shape, axis: Shape | int | None, keepdims: bool, **others: Any) -> Shape:
    given = range(len(x)) if axis is None else (axis,) if isinstance(axis, int) else axis
    axes = type_rules.normalize_axes(given, len(x))
    if axes is None:
        return (UNKNOWN,) * (len(x) if keepdims else len(x) - len(given))
    return tuple(1 if i in axes else dim for i, dim in enumerate(x) if keepdims or i not in axes)


def _reduction(
    name: str, run: Callable[..., Any], row: Callable[[Expr], Expr] | None = None, **facts: Any
) -> None:
    def dtype(x: DType, **attributes: Any) -> DType:
        return type_rules.probed(lambda x: run(x, **attributes | {"axis": None}), x)

    def formula(x: Expr, axis: Axes, keepdims: bool, **others: Any) -> Expr:
        assert row is not None
        return row(x.along(*(range(x.rank) if axis is None else axis)))

    facts.setdefault("attributes", _AXES)
    facts.setdefault("work", per_operand(3))
    define(
        f"np.{name}",
        run=run,
        rule=tensor_rule(reduced_shape, dtype),
        formula=formula if row else None,
        widens=True,
        examples=[
            example((2, 3)),
            example((2, 3, 4), axis=-1, keepdims=True),
            example(np.arange(6, dtype=np.int16).reshape(2, 3), axis=0),
        ],
        **facts,
    )


def _sum(x: Array, axis: Axes, keepdims: bool) -> Any:
    total = _add_up(dtypes.widened(x), axis, keepdims=keepdims)
    return total.astype(x.dtype, copy=False) if dtypes.is_float(x.dtype) else total


def _mean(x: Array, axis: Axes, keepdims: bool) -> Any:
    dtype = dtypes.F64 if x.dtype.kind in "iub" else x.dtype
    total = _add_up(dtypes.widened(x.astype(dtype, copy=False)), axis, keepdims=keepdims)
    count = x.size if axis is None else math.prod(x.shape[i] for i in axis)
    return np.divide(total, count).astype(dtype, copy=False)


def _prepare_sum(x: TensorType, axis: Axes, keepdims: bool) -> Callable[..., Any] | None:
    if x.dtype == dtypes.BOOL and not keepdims and (axis is None or len(axis) == x.rank):
        return lambda x: np.int64(np.count_nonzero(x))
    if dtypes.is_float(x.dtype) and x.dtype.itemsize < 4:
        return None
    return lambda x: _add_up(x, axis, None, None, keepdims)


def _prepare_mean(x: TensorType, axis: Axes, keepdims: bool) -> Callable[..., Any] | None:
    count = dims.static_size(x.shape if axis is None else tuple(x.shape[i] for i in axis))
    if count is None or x.dtype not in (dtypes.F32, dtypes.F64):
        return None
    divisor = x.dtype.type(count)
    return lambda x: _add_up(x, axis, None, None, keepdims) / divisor


def _position_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    """Along any axis but the last, NumPy first makes a transposed copy."""
    along_rows = given["axis"] in (None, -1, operands[0].rank - 1)
    return per_operand(1 if along_rows else 25)(operands, result, given)


def _method(name: str) -> Callable[..., Any]:
    """NumPy's function of this name would only call the method, and slowly."""
    return lambda x, axis, keepdims: getattr(x, name)(axis, keepdims=keepdims)


def _extreme(name: str, ufunc: Any) -> None:
    """With `allow_empty`, no elements give the value that every other beats."""

    def run(x: Array, axis: Axes, keepdims: bool, allow_empty: bool) -> Any:
        if allow_empty and not x.size:
            worst = dtypes.extremes(x.dtype)[name == "min"]
            return ufunc.reduce(x, axis, None, None, keepdims, worst)
        return ufunc.reduce(x, axis, None, None, keepdims)

    attributes = {**_AXES, "allow_empty": BOOL(False)}
    _reduction(
        name,
        run,
        lambda x: x.apply(f"row_{name}"),
        attributes=attributes,
        gradient=gradients.EXTREME,
    )


_reduction("sum", _sum, lambda x: x.apply("row_sum"), prepare=_prepare_sum, gradient=gradients.SUM)
_reduction("mean", _mean, Expr.row_mean, prepare=_prepare_mean, gradient=gradients.MEAN)
_extreme("max", np.maximum)
_extreme("min", np.minimum)
_reduction("prod", np.multiply.reduce, symbolic=slice(None), gradient=gradients.PROD)
_reduction("any", _method("any"))
_reduction("all", _method("all"))
for _name in ("argmax", "argmin"):
    _reduction(
        _name,
        _method(_name),
        attributes={"axis": INT(None), "keepdims": BOOL(False)},
        work=_position_work,
    )
