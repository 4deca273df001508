"""Lowers reductions over any axes: along rows where those lie side by side, else across them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from mlrt_ops.core.dtypes import F32, F64
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.elementwise import compute, copy, reduce_rows, reshape
from mlrt_ops.cpu.gemm import Terms, combine, routine_for
from mlrt_ops.lowering.views import Sizes, View, merged

Kind: TypeAlias = Literal["sum", "max", "min"]
_SHORT_ROW, _CHUNK = 4, 256
_ALONG: dict[Kind, Callable[[Expr], Expr]] = {
    "sum": lambda x: x.apply("row_sum"),
    "max": lambda x: x.apply("row_max"),
    "min": lambda x: x.apply("row_min"),
}
_PAIRWISE = {"sum": Expr.__add__, "max": Expr.maximum, "min": Expr.minimum}
_OF_ALL = {
    kind: lambda *parts, pair=pair: functools.reduce(pair, parts)
    for kind, pair in _PAIRWISE.items()
}


def _last_axis(draft: CommandList, x: View, kind: Kind) -> View:
    """Reduces and drops it."""
    *kept, length = x.shape
    rest = x.index(-1, 0)
    if length <= _SHORT_ROW:
        parts = [x.index(-1, at) for at in range(length)]
        return compute(draft, _OF_ALL[kind], View.new(x.dtype, rest.shape, rest.order), *parts)
    itemsize = x.dtype.itemsize
    lanes = [axis for axis, size in enumerate(kept) if size > 1 and x.strides[axis] == itemsize]
    if x.strides[-1] == itemsize or not lanes:
        return reduce_rows(draft, _ALONG[kind], x).index(-1, 0)
    if length > 2 * _CHUNK:  # One running sum would lose too many digits.
        count, step = length // _CHUNK, x.strides[-1]
        chunks = x.as_strided((*kept, count, _CHUNK), (*x.strides[:-1], step * _CHUNK, step))
        parts = [_last_axis(draft, _last_axis(draft, chunks, kind), kind)]
        if length % _CHUNK:
            parts.append(_last_axis(draft, x.index(-1, slice(count * _CHUNK, None)), kind))
        return compute(draft, _OF_ALL[kind], View.new(x.dtype, rest.shape, rest.order), *parts)
    routine = routine_for(kind, kept[lanes[0]], x.dtype)
    if kept[lanes[0]] % routine.width:
        if not x.buffer.is_temporary:
            return _last_axis(draft, copy(draft, x, View.new(x.dtype, x.shape, x.order)), kind)
        x.buffer.overread = True
    order = [*(axis for axis in rest.order if axis != lanes[0]), lanes[0]]
    result, terms = View.new(x.dtype, rest.shape, order), Terms([0], length, x.strides[-1])
    combine(draft, routine, rest.transpose(order), terms, None, result.transpose(order))
    return result


def _reduce(draft: CommandList, x: View, axis: Sequence[int] | None, kind: Kind) -> View:
    """Without the reduced axes."""
    if x.dtype not in (F32, F64):
        raise Unsupported(f"native reductions do not take {x.dtype}")
    rank = len(x.shape)
    gone = set(range(rank) if axis is None else (at % rank for at in axis))
    x = x.transpose([*sorted(set(range(rank)) - gone), *(at for at in x.order if at in gone)])
    split = rank - len(gone)
    axes = merged(x.shape[split:], x.strides[split:])
    width = x.buffer.width
    if len(axes) == 1 and not split and _SHORT_ROW < width < axes[0][0] and not axes[0][0] % width:
        # Row by row first, so that it can share the stage that writes them.
        axes = [(axes[0][0] // width, axes[0][1] * width), (width, axes[0][1])]
    x = x.as_strided(
        (*x.shape[:split], *(size for size, _ in axes)),
        (*x.strides[:split], *(stride for _, stride in axes)),
    )
    for _ in axes:
        x = _last_axis(draft, x, kind)
    return x


def reduction(kind: Kind) -> Callable[..., View]:
    def lower(draft: CommandList, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
        return reshape(draft, _reduce(draft, x, axis, kind), shape)

    return lower


def mean(draft: CommandList, shape: Sizes, x: View, axis: Sizes | None, **_: Any) -> View:
    total = reshape(draft, _reduce(draft, x, axis, "sum"), shape)
    count = View.of(x.dtype.type(x.size // math.prod(shape)))
    return compute(draft, Expr.__truediv__, View.new(x.dtype, shape, total.order), total, count)


def sum_to(draft: CommandList, shape: Sizes, x: View, /, **_: Any) -> View:
    whole = (1,) * (len(x.shape) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(whole) if size == 1]
    return reshape(draft, _reduce(draft, x, axes, "sum"), shape)


def extent(draft: CommandList, shape: Sizes, x: View, axis: Sizes | None) -> View:
    result, zero = View.new(x.dtype, shape), View.of(np.zeros((), x.dtype))
    ends: tuple[Kind, ...] = ("min", "max")
    for at, kind in enumerate(ends):
        end = reshape(draft, _reduce(draft, x, axis, kind), shape[1:])
        compute(draft, _OF_ALL[kind], result.index(0, at), end, zero)
    return result
