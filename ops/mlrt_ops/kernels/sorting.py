"""Sorting, searching and selecting by value. NaN sorts last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import axis_maps, dims, dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes, Kind, one_of
from mlrt_ops.core.dims import UNKNOWN, Shape
from mlrt_ops.core.dtypes import I64, Array, DType
from mlrt_ops.core.kernel import KernelKind, define, example, first_dtype, tensor_rule
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, per_operand_read, per_result, traffic
from mlrt_ops.gradients import indexing as gradients

_MIN_PARTITION_LENGTH = 256  # From this length, finding the cut-off first beats sorting everything.
_MIN_ROW, _MIN_ROWS_SIZE = 16, 4096  # So it does for short rows, if there are enough of them.
_STABLE_FLOPS = 400  # No stable sort is vectorised.
_REPEATS = np.array([[3, 1, 3], [0, 1, 1], [3, 1, 3]], np.int32)
# The cost of `nn.top_k`.
_SORTED_FLOPS = 250  # For each element that is sorted.
_PARTITIONED_FLOPS = 40  # For each element that is partitioned.
_PICKED_FLOPS = 400  # For each element that is picked.
_TOP_K_CALL_FLOPS = 100_000  # For each call.


def _comparable(x: Array) -> Array:
    """`x` in one of NumPy's own dtypes, since those of ml_dtypes do not sort NaN last."""
    return x.astype(dtypes.F32) if dtypes.is_extension(x.dtype) else x


def _sort_shape(x: Shape, axis: int, **attributes: Any) -> Shape:
    type_rules.normalize_axis(axis, len(x))
    return x


def _index_dtype(*operands: DType, **attributes: Any) -> DType:
    return I64


def _sort(x: Array, stable: bool, axis: int) -> Array:
    result = _comparable(x).copy("K")
    result.sort(axis, "stable" if stable else None)
    return result.astype(x.dtype, copy=False)


def _partition(x: Array, kth: Any, axis: int) -> Array:
    return np.partition(_comparable(x), kth, axis).astype(x.dtype, copy=False)


def _define_sort(name: str, run: Callable[..., Any], flops: int, **attributes: Kind) -> None:
    """Define `np.<name>`, which reorders one axis, or gives the indices that would."""
    gives_indices = name.startswith("arg")
    required = {"kth": [1]} if "kth" in attributes else {}

    def work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
        rule = per_result(_STABLE_FLOPS if attributes.get("stable") else flops)
        return rule(operands, result, attributes)

    define(
        f"np.{name}",
        kind=KernelKind.SEARCH,
        run=run,
        type_rule=tensor_rule(_sort_shape, _index_dtype if gives_indices else first_dtype),
        attributes={**attributes, "axis": INT(-1)},
        work=work,
        axis_map=axis_maps.along_axis,
        gradient=None if gives_indices else gradients.SORT,
        examples=[example((2, 5), **required), example(_REPEATS, axis=0, **required)],
    )


_define_sort("sort", _sort, 50, stable=BOOL(False))
_define_sort(
    "argsort",
    lambda x, stable, axis: _comparable(x).argsort(axis, "stable" if stable else None),
    250,
    stable=BOOL(True),
)
_define_sort("partition", _partition, 25, kth=SIZES)
_define_sort(
    "argpartition", lambda x, kth, axis: _comparable(x).argpartition(kth, axis), 60, kth=SIZES
)


def _searchsorted_shape(table: Shape, values: Shape, side: str) -> Shape:
    if len(table) != 1:
        raise RuleError(f"the sorted tensor must have one dimension, got shape {list(table)}")
    return values


def _comparison_dtype(result: DType, *operands: DType) -> DType:
    """`result`, after checking that `operands` can be compared with each other."""
    type_rules.promote(*operands)
    return result


define(
    "np.searchsorted",
    kind=KernelKind.SEARCH,
    run=lambda table, values, side: _comparable(table).searchsorted(_comparable(values), side),
    type_rule=tensor_rule(
        _searchsorted_shape, lambda *operands, side: _comparison_dtype(I64, *operands)
    ),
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
    type_rule=tensor_rule(
        type_rules.same_shape, lambda *operands: _comparison_dtype(dtypes.BOOL, *operands)
    ),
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
    flat = x.astype(np.bool_, copy=False).ravel().nonzero()[0]
    result = np.empty((x.ndim, flat.size), I64)
    for axis in range(x.ndim - 1, 0, -1) if flat.size else ():
        quotient = flat // x.shape[axis]
        np.subtract(flat, quotient * x.shape[axis], out=result[axis])
        flat = quotient
    result[0] = flat
    return result


define(
    "np.nonzero",  # One row of indices for each dimension.
    kind=KernelKind.SEARCH,
    run=_nonzero,
    type_rule=tensor_rule(lambda x: (len(x), UNKNOWN), _index_dtype),
    work=per_operand_read(30),
    shape_operands=slice(1),
    examples=[example(_REPEATS), example((4,)), example(())],
)

_PARTS = ("values", "index", "inverse", "counts")


def _unique(x: Array, part: str, axis: int | None, equal_nan: bool) -> Any:
    options: Any = {} if part == "values" else {f"return_{part}": True}
    if axis is not None and x.dtype == dtypes.STRING:  # NumPy cannot compare rows of objects.
        strings, codes = np.unique(x, return_inverse=True)
        result = _unique(codes.reshape(x.shape), part, axis, equal_nan)
        return strings[result] if part == "values" else result
    result = np.unique(_comparable(x), axis=axis, equal_nan=equal_nan, **options)
    return result[1].reshape(-1) if options else result.astype(x.dtype, copy=False)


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


def _top_k_shape(x: Shape, k: Shape, axis: int, largest: bool) -> Shape:
    axis, count = type_rules.normalize_axis(axis, len(x)), type_rules.single_size("k", k)
    size = x[axis]
    if isinstance(count, int) and (count < 0 or (isinstance(size, int) and count > size)):
        raise RuleError(f"cannot pick {count} of {size} elements")
    return (*x[:axis], count, *x[axis + 1 :])


def _smallest_by_partition(keys: Array, count: int) -> Array | None:
    """The indices of the `count` smallest keys in each row, in order. None if NaN is among them."""
    cutoff = np.partition(keys, count - 1)[..., count - 1 : count]
    if not (cutoff == cutoff).all():
        return None
    chosen = keys <= cutoff
    if np.count_nonzero(chosen) > cutoff.size * count:  # Drop the last ties with the cutoff.
        excess = chosen.sum(-1, keepdims=True) - count
        tied = keys == cutoff
        chosen &= ~tied | (tied[..., ::-1].cumsum(-1)[..., ::-1] > excess)
    indices = (np.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], count)
    order = np.take_along_axis(keys, indices, -1).argsort(kind="stable")
    return np.take_along_axis(indices, order, -1)


def _top_k(x: Array, k: tuple[int], axis: int, largest: bool) -> Array:
    """The indices of the `k` largest or smallest elements along `axis`, best first."""
    type_rules.require_real(x.dtype)
    count: Any = _top_k_shape(x.shape, k, axis, largest)[axis]
    keys = np.moveaxis(_comparable(x), axis, -1)
    if largest:
        keys = -keys if keys.dtype.kind == "f" else ~keys
    size = keys.shape[-1]
    is_large = size >= _MIN_PARTITION_LENGTH or (size >= _MIN_ROW and x.size >= _MIN_ROWS_SIZE)
    worth_partitioning = is_large and 0 < count < size // 2
    if worth_partitioning and (indices := _smallest_by_partition(keys, count)) is not None:
        return np.moveaxis(indices, -1, axis)
    return np.moveaxis(keys.argsort(kind="stable")[..., :count], -1, axis).copy()


def _top_k_work(operands: Sequence[TensorType], result: TensorType, attributes: Attributes) -> Work:
    (x,) = operands
    length = x.shape[attributes["axis"]]
    sorts_all = isinstance(length, int) and length < _MIN_PARTITION_LENGTH
    flops = _SORTED_FLOPS if sorts_all else _PARTITIONED_FLOPS
    return Work(x.size * flops + result.size * _PICKED_FLOPS + _TOP_K_CALL_FLOPS, traffic(x))


define(
    "nn.top_k",  # The indices, best first. Of equal elements the earlier wins, and NaN comes last.
    kind=KernelKind.SEARCH,
    run=_top_k,
    type_rule=tensor_rule(_top_k_shape, lambda x, **_: dtypes.I64),
    attributes={"k": SIZES, "axis": INT(-1), "largest": BOOL(True)},
    work=_top_k_work,
    axis_map=axis_maps.along_axis,
    examples=[example((2, 5), k=2), example((5, 2), np.int64(3), axis=0, largest=False)],
)
