"""Sorting, searching and counting. NaN sorts last."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import F64, I64, Array, DType
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.types import RuleError
from mlrt_ops.core.work import Work, WorkRule, per_result, traffic
from mlrt_ops.gradients import indexing as gradients
from mlrt_ops.gradients import reduction as reduction_gradients

_STABLE_FLOPS = 400  # No stable sort is vectorised.
_REPEATS = np.array([[3, 1, 3], [0, 1, 1], [3, 1, 3]], np.int32)


def _comparable(x: Array) -> Array:
    """`x` in a type of NumPy's own, as those of ml_dtypes do not sort NaN last."""
    return x.astype(dtypes.F32) if dtypes.is_extension(x.dtype) else x


def _scans(flops: int) -> WorkRule:
    """For results whose size is not known beforehand."""
    return lambda operands, *_: Work(operands[0].size * flops, traffic(*operands))


def _along(x: Shape, axis: int, **attributes: Any) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    return x


def _indices(*operands: DType, **attributes: Any) -> DType:
    return I64


def _sort(x: Array, stable: bool, axis: int) -> Array:
    result = _comparable(x).copy("K")
    result.sort(axis, "stable" if stable else None)
    return result.astype(x.dtype, copy=False)


def _partition(x: Array, kth: Any, axis: int) -> Array:
    return np.partition(_comparable(x), kth, axis).astype(x.dtype, copy=False)


def _reordering(name: str, run: Callable[..., Any], flops: int, **attributes: Any) -> None:
    given = {"kth": [1]} if "kth" in attributes else {}
    define(
        f"np.{name}",
        run=run,
        rule=tensor_rule(_along, _indices) if name.startswith("arg") else tensor_rule(_along),
        attributes={**attributes, "axis": INT(-1)},
        work=lambda operands, result, given: per_result(
            _STABLE_FLOPS if given.get("stable") else flops
        )(operands, result, given),
        gradient=None if name.startswith("arg") else gradients.SORT,
        examples=[example((2, 5), **given), example(_REPEATS, axis=0, **given)],
    )


_reordering("sort", _sort, 50, stable=BOOL(False))
_reordering(
    "argsort",
    lambda x, stable, axis: _comparable(x).argsort(axis, "stable" if stable else None),
    250,
    stable=BOOL(True),
)
_reordering("partition", _partition, 25, kth=SIZES)
_reordering(
    "argpartition", lambda x, kth, axis: _comparable(x).argpartition(kth, axis), 60, kth=SIZES
)


def _searched(table: Shape, values: Shape, side: str) -> Shape:
    if len(table) != 1:
        raise RuleError(f"the sorted tensor must have one dimension, got shape {list(table)}")
    return values


def _compared(result: DType, *operands: DType) -> DType:
    type_rules.promoted(*operands)
    return result


define(
    "np.searchsorted",
    run=lambda table, values, side: _comparable(table).searchsorted(_comparable(values), side),
    rule=tensor_rule(_searched, lambda *both, side: _compared(I64, *both)),
    arity=(2, 2),
    attributes={"side": one_of("left", "right")},
    work=lambda operands, result, _: Work(result.size * 400, traffic(result, result)),
    examples=[example(np.array([-1.0, 0.0, 0.5]), (2, 3), side="right")],
)

define(
    "np.isin",
    run=lambda x, among: np.isin(_comparable(x), _comparable(among)),
    rule=tensor_rule(type_rules.same_shape, lambda *both: _compared(dtypes.BOOL, *both)),
    arity=(2, 2),
    work=lambda operands, *_: Work(dims.total(x.size for x in operands) * 700),
    examples=[example(_REPEATS, np.array([1, 7]))],
)


def _nonzero(x: Array) -> Array:
    if x.ndim == 0:
        return np.empty((0, int(bool(x))), I64)
    if x.ndim == 1:
        return x.nonzero()[0][None]
    # NumPy is many times quicker on one row of booleans.
    rest = x.astype(np.bool_, copy=False).ravel().nonzero()[0]
    result = np.empty((x.ndim, rest.size), I64)
    for axis in range(x.ndim - 1, 0, -1) if rest.size else ():
        whole = rest // x.shape[axis]
        np.subtract(rest, whole * x.shape[axis], out=result[axis])
        rest = whole
    result[0] = rest
    return result


define(
    "np.nonzero",  # One row of indices for each dimension.
    run=_nonzero,
    rule=tensor_rule(lambda x: (len(x), UNKNOWN), _indices),
    work=_scans(30),
    examples=[example(_REPEATS), example((4,)), example(())],
)

_PARTS = ("values", "index", "inverse", "counts")


def _unique(x: Array, part: str, axis: int | None, equal_nan: bool) -> Any:
    wanted: Any = {} if part == "values" else {f"return_{part}": True}
    if axis is not None and x.dtype == dtypes.STRING:  # NumPy compares no rows of objects.
        strings, codes = np.unique(x, return_inverse=True)
        found = _unique(codes.reshape(x.shape), part, axis, equal_nan)
        return strings[found] if part == "values" else found
    found = np.unique(_comparable(x), axis=axis, equal_nan=equal_nan, **wanted)
    return found[1].reshape(-1) if wanted else found.astype(x.dtype, copy=False)


def _unique_shape(x: Shape, part: str, axis: int | None, equal_nan: bool) -> Shape:
    x = (dims.product(x),) if axis is None else x
    axis = type_rules.normalize_axis(axis or 0, len(x))
    if part == "values":
        return (*x[:axis], UNKNOWN, *x[axis + 1 :])
    return (x[axis] if part == "inverse" else UNKNOWN,)


define(
    "np.unique",  # Sorted; the inverse has one dimension.
    run=_unique,
    rule=tensor_rule(_unique_shape, lambda x, part, **_: x if part == "values" else I64),
    attributes={"part": one_of(*_PARTS), "axis": INT(None), "equal_nan": BOOL(True)},
    work=_scans(300),
    gradient=gradients.UNIQUE,
    examples=[
        example(_REPEATS, part=part, **axis) for part in _PARTS for axis in ({}, {"axis": 0})
    ],
)


def _bincount(x: Array, *weights: Array) -> Array:
    counts = np.bincount(index_expr.positions(x), *(w.astype(F64, copy=False) for w in weights))
    return counts.astype(F64, copy=False) if weights else counts


def _bincount_shape(x: Shape, *weights: Shape) -> Shape:
    if len(x) != 1 or any(len(w) != 1 or dims.differ(w[0], x[0]) for w in weights):
        raise RuleError("needs one dimension, and as many weights as values")
    return (UNKNOWN,)


def _bincount_dtype(x: DType, *weights: DType) -> DType:
    if any(w.kind in "cO" for w in weights):
        raise RuleError(f"weights must be real, got {type_rules.listed(weights)}")
    return type_rules.indexed(F64 if weights else I64, x)


define(
    "np.bincount",
    run=_bincount,
    rule=tensor_rule(_bincount_shape, _bincount_dtype),
    arity=(1, 2),
    work=_scans(20),
    gradient=reduction_gradients.BINCOUNT,
    examples=[example(_REPEATS[0]), example(_REPEATS[0], (3,))],
)
