"""Sorting, searching and counting. NaN sorts last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes, Kind, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import (
    Work,
    per_operand_read,
    per_result,
    traffic,
)
from mlrt_ops.gradients import indexing as gradients

_PARTITIONED = 256  # From this length, finding the cut-off first beats sorting everything.
_STABLE_FLOPS = 400  # No stable sort is vectorised.
_REPEATS = np.array([[3, 1, 3], [0, 1, 1], [3, 1, 3]], np.int32)


def _comparable(x: Array) -> Array:
    """`x` in a type of NumPy's own, as those of ml_dtypes do not sort NaN last."""
    return x.astype(dtypes.F32) if dtypes.is_extension(x.dtype) else x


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


def _reordering(name: str, run: Callable[..., Any], flops: int, **attributes: Kind) -> None:
    given = {"kth": [1]} if "kth" in attributes else {}
    define(
        f"np.{name}",
        kind=KernelKind.SEARCH,
        run=run,
        type_rule=tensor_rule(_along, _indices) if name.startswith("arg") else tensor_rule(_along),
        attributes={**attributes, "axis": INT(-1)},
        work=lambda operands, result, given: per_result(
            _STABLE_FLOPS if given.get("stable") else flops
        )(operands, result, given),
        axis_map=axis_maps.along_axis,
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
    kind=KernelKind.SEARCH,
    run=lambda table, values, side: _comparable(table).searchsorted(_comparable(values), side),
    type_rule=tensor_rule(_searched, lambda *both, side: _compared(I64, *both)),
    arity=(2, 2),
    attributes={"side": one_of("left", "right")},
    work=lambda operands, result, _: Work(result.size * 400, traffic(result, result)),
    axis_map=axis_maps.table_lookup(1),
    examples=[example(np.array([-1.0, 0.0, 0.5]), (2, 3), side="right")],
)

define(
    "np.isin",
    kind=KernelKind.SEARCH,
    run=lambda x, among: np.isin(_comparable(x), _comparable(among)),
    type_rule=tensor_rule(type_rules.same_shape, lambda *both: _compared(dtypes.BOOL, *both)),
    arity=(2, 2),
    work=lambda operands, *_: Work(dims.total(x.size for x in operands) * 700),
    axis_map=axis_maps.table_lookup(0),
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
    kind=KernelKind.SEARCH,
    run=_nonzero,
    type_rule=tensor_rule(lambda x: (len(x), UNKNOWN), _indices),
    work=per_operand_read(30),
    shape_operands=slice(1),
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
    kind=KernelKind.SEARCH,
    run=_unique,
    type_rule=tensor_rule(_unique_shape, lambda x, part, **_: x if part == "values" else I64),
    attributes={"part": one_of(*_PARTS), "axis": INT(None), "equal_nan": BOOL(True)},
    work=per_operand_read(300),
    shape_operands=slice(1),
    gradient=gradients.UNIQUE,
    examples=[
        example(_REPEATS, part=part, **axis) for part in _PARTS for axis in ({}, {"axis": 0})
    ],
)


def _top_shape(x: Shape, k: Shape, axis: int, largest: bool) -> Shape:
    axis, count = type_rules.normalize_axis(axis, len(x)), type_rules.single("k", k)
    size = x[axis]
    if isinstance(count, int) and (count < 0 or (isinstance(size, int) and count > size)):
        raise RuleError(f"cannot pick {count} of {size} elements")
    return (*x[:axis], count, *x[axis + 1 :])


def _top_k(x: Array, k: tuple[int], axis: int, largest: bool) -> Array:
    type_rules.ordered(x.dtype)
    count: Any = _top_shape(x.shape, k, axis, largest)[axis]
    keys = np.moveaxis(x.astype(dtypes.F32) if dtypes.is_extension(x.dtype) else x, axis, -1)
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    size = keys.shape[-1]
    if size >= _PARTITIONED and 0 < count < size // 2:
        cut = np.partition(keys, count - 1)[..., count - 1 : count]
        if (cut == cut).all():  # NaN compares with nothing.
            chosen = keys <= cut
            if np.count_nonzero(chosen) > cut.size * count:
                spare = chosen.sum(-1, keepdims=True) - count
                tied = keys == cut
                chosen &= ~tied | (tied[..., ::-1].cumsum(-1)[..., ::-1] > spare)
            places = (np.flatnonzero(chosen) % size).reshape(*keys.shape[:-1], count)
            order = np.take_along_axis(keys, places, -1).argsort(kind="stable")
            return np.moveaxis(np.take_along_axis(places, order, -1), -1, axis)
    return np.moveaxis(keys.argsort(kind="stable")[..., :count], -1, axis).copy()


def _top_work(operands: Sequence[TensorType], result: TensorType, given: Attributes) -> Work:
    (x,) = operands
    length = x.shape[given["axis"]]
    each = 250 if isinstance(length, int) and length < _PARTITIONED else 40
    return Work(x.size * each + result.size * 400 + 100_000, traffic(x))


define(
    "nn.top_k",  # The indices, best first. Of equal elements the earlier wins, and NaN comes last.
    kind=KernelKind.SEARCH,
    run=_top_k,
    type_rule=tensor_rule(_top_shape, lambda x, **_: dtypes.I64),
    attributes={"k": SIZES, "axis": INT(-1), "largest": BOOL(True)},
    work=_top_work,
    axis_map=axis_maps.along_axis,
    examples=[example((2, 5), k=2), example((5, 2), np.int64(3), axis=0, largest=False)],
)
