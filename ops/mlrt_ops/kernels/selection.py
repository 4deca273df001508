"""Extremes and broadcasting, where networks need more than NumPy's functions give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dtypes, type_rules
from mlrt_ops.core.attributes import BOOL, INT, SIZES, Attributes
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.kernel import define, example, tensor_rule
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.types import RuleError, TensorType
from mlrt_ops.core.work import Work, free, per_operand, traffic
from mlrt_ops.gradients.layout import BROADCAST
from mlrt_ops.gradients.reduction import EXTREME
from mlrt_ops.kernels.reduction import reduced_shape

_PARTITIONED = 256  # From this length, finding the cut-off first beats sorting everything.


def _expand(x: Array, shape: tuple[int, ...]) -> Array:
    whole = np.broadcast_shapes(x.shape, shape)
    return x if whole == x.shape else np.broadcast_to(x, whole)


define(
    "nn.expand",  # Unlike in `np.broadcast_to`, the shape may have 1 where the tensor has more.
    run=_expand,
    rule=tensor_rule(lambda x, shape: type_rules.broadcast(x, shape)),
    attributes={"shape": SIZES},
    work=free,
    aliases=True,
    gradient=BROADCAST,
    examples=[example((3, 1), shape=[2, 1, 4])],
)


def _ordered(x: DType, **attributes: Any) -> DType:
    if x.kind in "cO":
        raise RuleError(f"needs real numbers, got {type_rules.listed([x])}")
    return x


@functools.cache
def _bounds(dtype: DType) -> tuple[Any, Any]:
    if dtypes.is_float(_ordered(dtype)):
        return -np.inf, np.inf
    return (False, True) if dtype == dtypes.BOOL else dtypes.limits(dtype)


def _extreme(name: str, combine: np.ufunc, start: int) -> None:
    """Like `np.max` and `np.min`, but of no elements it is the far end of the dtype."""

    def run(x: Array, axis: tuple[int, ...] | None, keepdims: bool) -> Any:
        initial = _bounds(x.dtype)[start]
        found = combine.reduce(dtypes.widened(x), axis, keepdims=keepdims, initial=initial)
        return found.astype(x.dtype, copy=False)

    def formula(x: Expr, axis: tuple[int, ...] | None, keepdims: bool) -> Expr:
        if not keepdims:
            raise Unsupported("a reduction that drops its axis cannot be fused")
        return x.along(*(range(x.rank) if axis is None else axis)).apply(f"row_{name}")

    define(
        f"nn.reduce_{name}",
        run=run,
        rule=tensor_rule(reduced_shape, _ordered),
        attributes={"axis": SIZES(None), "keepdims": BOOL(False)},
        work=per_operand(3),
        formula=formula,
        gradient=EXTREME,
        examples=[example((2, 3), axis=-1, keepdims=True), example(np.zeros((2, 0), np.int8))],
    )


_extreme("max", np.maximum, 0)
_extreme("min", np.minimum, 1)


def _top_shape(x: Shape, k: Shape, axis: int, largest: bool) -> Shape:
    axis, count = type_rules.normalize_axis(axis, len(x)), type_rules.single("k", k)
    size = x[axis]
    if isinstance(count, int) and (count < 0 or (isinstance(size, int) and count > size)):
        raise RuleError(f"cannot pick {count} of {size} elements")
    return (*x[:axis], count, *x[axis + 1 :])


def _top_k(x: Array, k: tuple[int], axis: int, largest: bool) -> Array:
    _ordered(x.dtype)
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
    run=_top_k,
    rule=tensor_rule(_top_shape, lambda x, **_: dtypes.I64),
    attributes={"k": SIZES, "axis": INT(-1), "largest": BOOL(True)},
    work=_top_work,
    examples=[example((2, 5), k=2), example((5, 2), np.int64(3), axis=0, largest=False)],
)
