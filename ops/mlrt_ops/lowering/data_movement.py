"""Lowers the kernels that view, join, pad or pick elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import index_expr
from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.cpu.commands import Access, Call, CommandList
from mlrt_ops.cpu.elementwise import contiguous, copy, reshape
from mlrt_ops.cpu.microkernels import Gather
from mlrt_ops.kernels.slicing import slices
from mlrt_ops.lowering.views import Sizes, View

_NS_PER_LOOKUP, _NS_PER_BYTE = 2.0, 0.06


def reshaped(draft: CommandList, shape: Sizes, x: View, /, **_: Any) -> View:
    return reshape(draft, x, shape)


def broadcast(draft: CommandList, shape: Sizes, x: View, /, **_: Any) -> View:
    return x.broadcast(shape)


def transposed(draft: CommandList, shape: Sizes, x: View, axes: Sizes | None) -> View:
    return x.transpose(range(len(shape))[::-1] if axes is None else axes)


def sliced(draft: CommandList, shape: Sizes, x: View, **bounds: Any) -> View:
    for axis, part in enumerate(slices(x.shape, **bounds)):
        x = x.index(axis, part)
    return x


def take(draft: CommandList, shape: Sizes, x: View, indices: View, axis: int | None) -> View:
    if axis is None:
        x, axis = reshape(draft, x, [x.size]), 0
    axis %= len(x.shape)
    if indices.dtype.kind not in "iu" or x.dtype.itemsize not in (1, 2, 4, 8):
        raise Unsupported("this index has no native form")
    if indices.is_constant and indices.size == 1:
        if not -x.shape[axis] <= (index := indices.value.item()) < x.shape[axis]:
            raise Unsupported("this index has no native form")
        return reshape(draft, x.index(axis, index), shape)
    outer, columns = x.shape[:axis], math.prod(x.shape[axis + 1 :])
    table = x.reshaped([*outer, x.shape[axis], columns])
    if table is None or table.strides[-1] != x.dtype.itemsize:
        if x.size > math.prod(shape):
            raise Unsupported(
                "this index has no native form"
            )  # Rearranging the table would cost more than the lookups.
        table = reshape(draft, contiguous(draft, x), [*outer, x.shape[axis], columns])
    result = View.new(x.dtype, space := (*outer, *indices.shape, columns))
    source = table.as_strided(space, (*table.strides[:axis], *[0] * (len(space) - axis)))
    picks = indices.as_strided((*indices.shape, 1), (*indices.strides, 0)).broadcast(space)
    draft.add(
        Call(
            Gather(indices.dtype, x.dtype.itemsize if columns == 1 else None),
            space[:-1],
            columns,
            [Access(source, "any"), Access(picks, "row"), Access(result, "row")],
            math.prod(space[:-1]) * _NS_PER_LOOKUP + result.buffer.size * _NS_PER_BYTE,
            [x.shape[axis], table.strides[axis], columns * x.dtype.itemsize],
            by_columns=False,
        )
    )
    return reshape(draft, result, shape)


def getitem(draft: CommandList, shape: Sizes, x: View, *indices: View, key: str) -> View:
    """Slices and integers, and at most one index that is not known yet."""
    late = [index for index in indices if index.shape or not index.is_constant]
    parts = index_expr.parse(key)
    if any(index.dtype.kind not in "iu" for index in indices):
        raise Unsupported("this index has no native form")
    if not late:
        try:
            parts = index_expr.filler(key)([index.value for index in indices])
        except IndexError:
            raise Unsupported("this index has no native form") from None
    elif len(indices) > 1 or index_expr.HOLE not in parts:
        raise Unsupported("this index has no native form")
    elif late[0].shape and any(isinstance(part, int) for part in parts):
        raise Unsupported(
            "this index has no native form"
        )  # NumPy would then move the index's axes.
    used = sum(part is not None and part is not ... for part in parts)
    axis, skipped, picked = 0, len(x.shape) - used, None
    for part in parts:
        if part is ...:
            axis += skipped
        elif part == index_expr.HOLE:
            axis, picked = axis + 1, axis
        elif part is not None:
            if isinstance(part, int) and not -x.shape[axis] <= part < x.shape[axis]:
                raise Unsupported("this index has no native form")
            x = x.index(axis, part)
            axis += isinstance(part, slice)
    if picked is not None:
        taken = (*x.shape[:picked], *late[0].shape, *x.shape[picked + 1 :])
        x = take(draft, taken, x, late[0], picked)
    return reshape(draft, x, shape)


def concatenate(draft: CommandList, shape: Sizes, *parts: View, axis: int) -> View:
    if any(part.dtype != parts[0].dtype for part in parts):
        raise Unsupported("this index has no native form")
    if len(parts) == 1:
        return parts[0]
    largest = max(parts, key=lambda part: (not part.is_constant, part.size))
    result, start = View.new(largest.dtype, shape, largest.order), 0
    for part in parts:
        copy(draft, part, result.index(axis, slice(start, start := start + part.shape[axis])))
    return result


def stack(draft: CommandList, shape: Sizes, *parts: View, axis: int) -> View:
    one = list(shape)
    one[axis] = 1
    return concatenate(draft, shape, *(reshape(draft, part, one) for part in parts), axis=axis)


def surround(
    draft: CommandList,
    target: View,
    margins: Sequence[tuple[int, int]],
    inside: Callable[[View], object],
    fill: View,
) -> View:
    """Has `inside` write all of `target` but its margins, and fills those."""
    borders, rest = [], target
    for axis in target.order:
        before, after = margins[axis]
        end = target.shape[axis] - after
        borders += [rest.index(axis, slice(before))] if before else []
        borders += [rest.index(axis, slice(end, None))] if after else []
        rest = rest.index(axis, slice(before, end))
    inside(rest)
    for border in borders:
        copy(draft, fill, border)
    return target


def pad(
    draft: CommandList, shape: Sizes, x: View, fill: View, before: Sizes, after: Sizes, mode: str
) -> View:
    margins = list(zip(before, after, strict=True))
    if mode == "constant":
        target = View.new(x.dtype, shape, x.order)
        return surround(draft, target, margins, lambda inner: copy(draft, x, inner), fill)
    for axis, (first, last) in enumerate(margins):
        size = x.shape[axis]
        if mode != "edge" and max(first, last) >= size:
            raise Unsupported("its padding is as long as the axis that it repeats")
        if mode == "edge":
            ends = [x.index(axis, slice(1)), x.index(axis, slice(-1, None))]
            ends = [
                end.broadcast((*x.shape[:axis], count, *x.shape[axis + 1 :]))
                for end, count in zip(ends, (first, last), strict=True)
            ]
        else:
            # The tensor is continued by copies of itself, and the nearest parts of those are kept.
            copied, skip = x if mode == "wrap" else x.index(axis, slice(None, None, -1)), 0
            skip += mode == "reflect"
            parts = slice(size - skip - first, size - skip), slice(skip, skip + last)
            ends = [copied.index(axis, part) for part in parts]
        if first or last:
            longer = (*x.shape[:axis], first + size + last, *x.shape[axis + 1 :])
            x = concatenate(draft, longer, ends[0], x, ends[1], axis=axis)
    return x


def full(draft: CommandList, shape: Sizes, fill: View, /, **_: Any) -> View:
    return fill.broadcast(shape)


def zeros_like(draft: CommandList, shape: Sizes, x: View) -> View:
    return zero(x).broadcast(shape)


def zero(like: View) -> View:
    return View.of(np.zeros((), like.dtype))
