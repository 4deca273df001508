"""Sorts the operands of a region into families of shapes, each of which one native plan may serve.

Operands are described by a *pattern* and a list of *sizes*. The pattern has all that a plan takes
as fixed: dtypes, declared sizes, which axes are dense, and the *bucket* of every other size. The
region is lowered with a symbol for each of the sizes, and the guards that this leaves cut the
family out of the pattern.

Choices that only affect speed are made for the bucket's *nominal* size, and not for the size that
came first. So a plan is the same whichever member of its family it was made for.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlrt_ops.core.dtypes import Array, DType
from mlrt_ops.core.symbolic import ShapeEnv, nominal
from mlrt_ops.core.types import MAX_ELEMENTS, TensorType, Type
from mlrt_ops.lowering.views import Sizes, View, dense_strides

Layout: TypeAlias = tuple[DType, Sizes, Sizes]  # A dtype, a shape and strides.

# The buckets are 2 to 16, up to 128, up to 1,024 and so on. Each takes a plan, so they are wide.
# Tiles are chosen for each shape, and the other choices are not sensitive to a factor of three.
_FIRST_BUCKET_END = 16
_BUCKET_GROWTH = 8
_MIN_SYMBOLIC_SIZE = 2  # 0 and 1 change what broadcasting means.
_MIN_SYMBOLIC_ROW = 4  # Shorter rows, such as coordinates or colours, are vectorised another way.
SHORT_ROWS = range(1, _MIN_SYMBOLIC_ROW)  # Each of these lengths has a plan of its own.


class _Bucket(NamedTuple):
    """In a pattern, a symbolic size."""

    nominal: int


class _Stride(enum.Enum):
    """In a pattern, the stride of an axis."""

    ZERO = enum.auto()
    DENSE = enum.auto()  # Just past all of the next axis inwards.
    POSITIVE = enum.auto()  # Any other stride is symbolic.
    NEGATIVE = enum.auto()


class _Tensor(NamedTuple):
    """The pattern of an operand whose elements a plan reads when it runs."""

    dtype: DType
    shape: tuple[int | _Bucket, ...]
    strides: tuple[tuple[int, _Stride], ...] | None  # By axis, innermost first. None for C order.


class _Known(NamedTuple):
    """The pattern of a small operand whose elements are known when the plan is made."""

    dtype: DType
    shape: Sizes
    elements: tuple[int | _Bucket, ...] | None  # None if the whole array is one of the sizes.


# An integer is the position of an earlier operand with the very same layout, and so the same sizes.
# The many caches of a decoder then cost no more to check than one.
Pattern: TypeAlias = tuple[_Tensor | _Known | int, ...]


def describe(
    declared: Sequence[Type], layouts: Sequence[Layout], elements: Mapping[int, Array]
) -> tuple[Pattern, list[Any]]:
    """Return the pattern and the sizes of operands whose `declared` types may leave sizes open.

    `elements` has, by position, the operands whose elements are built into the plan.
    """
    sizes: list[Any] = []
    pattern: list[_Tensor | _Known | int] = []
    first_with: dict[Layout, int] = {}
    for position, (type, layout) in enumerate(zip(declared, layouts, strict=True)):
        if position in elements:
            pattern.append(_describe_known(type, elements[position], sizes))
        elif (earlier := first_with.setdefault(layout, position)) < position:
            pattern.append(earlier)
        else:
            pattern.append(_describe_tensor(type, *layout, sizes))
    return tuple(pattern), sizes


def _bucket(size: int, sizes: list[Any]) -> _Bucket:
    sizes.append(size)
    end = _FIRST_BUCKET_END
    while abs(size) > end:
        end *= _BUCKET_GROWTH
    middle = end * 3 // _BUCKET_GROWTH  # Roughly the geometric one.
    return _Bucket(middle if size > 0 else -middle)


def one_size_of_each_bucket(largest: int) -> list[int]:
    """Return a size from each bucket that has symbolic sizes of at most `largest`."""
    sizes, end = [], _FIRST_BUCKET_END
    while end < largest:
        sizes.append(end)
        end *= _BUCKET_GROWTH
    return [*sizes, largest] if largest >= _MIN_SYMBOLIC_SIZE else []


def _describe_tensor(
    declared: Type, dtype: DType, shape: Sizes, strides: Sizes, sizes: list[Any]
) -> _Tensor:
    fixed = declared.shape if isinstance(declared, TensorType) else (None,) * len(shape)
    pattern: list[int | _Bucket] = []
    for axis, size in enumerate(shape):
        smallest = _MIN_SYMBOLIC_ROW if axis == len(shape) - 1 else _MIN_SYMBOLIC_SIZE
        is_fixed = size < smallest or isinstance(fixed[axis], int)
        pattern.append(size if is_fixed else _bucket(size, sizes))
    if strides == dense_strides(shape, dtype.itemsize) or 0 in shape:
        return _Tensor(dtype, tuple(pattern), None)
    return _Tensor(dtype, tuple(pattern), _describe_strides(dtype, shape, strides, sizes))


def _describe_strides(
    dtype: DType, shape: Sizes, strides: Sizes, sizes: list[Any]
) -> tuple[tuple[int, _Stride], ...] | None:
    long_axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    kinds, dense = [], dtype.itemsize
    for axis in sorted(long_axes, key=lambda axis: abs(strides[axis])):
        if not (stride := strides[axis]):
            kinds.append((axis, _Stride.ZERO))
            continue
        if stride == dense:
            kinds.append((axis, _Stride.DENSE))
        else:
            kinds.append((axis, _Stride.POSITIVE if stride > 0 else _Stride.NEGATIVE))
            sizes.append(stride)
        dense = stride * shape[axis]
    return None if kinds == [(axis, _Stride.DENSE) for axis in long_axes] else tuple(kinds)


def _describe_known(declared: Type, array: Array, sizes: list[Any]) -> _Known:
    if array.dtype.kind not in "iub":
        sizes.append(np.array(array, order="C"))
        return _Known(array.dtype, array.shape, None)
    fixed = getattr(declared, "values", None) or (None,) * array.size
    elements = [
        _bucket(value, sizes) if _may_vary(value) and not isinstance(known, int) else value
        for value, known in zip(array.ravel().tolist(), fixed, strict=True)
    ]
    return _Known(array.dtype, array.shape, tuple(elements))


def _may_vary(element: int) -> bool:
    """Whether an integer may be a size or an offset, and not a flag, -1 or "to the end"."""
    return _MIN_SYMBOLIC_SIZE <= abs(element) <= MAX_ELEMENTS


def symbolic_operands(pattern: Pattern, sizes: Sequence[Any], env: ShapeEnv) -> list[View]:
    """Return views of the operands that `describe` described. The sizes become inputs of `env`."""
    remaining = iter(sizes)

    def resolve(items: Sequence[int | _Bucket]) -> Sizes:
        return tuple(
            [env.input(next(remaining), x.nominal) if isinstance(x, _Bucket) else x for x in items]
        )

    views: list[View] = []
    for slot, operand in enumerate(pattern):
        if isinstance(operand, int):
            like = views[operand]
            views.append(View.operand(slot, like.dtype, like.shape, like.strides))
        elif isinstance(operand, _Tensor):
            shape = resolve(operand.shape)
            strides = _symbolic_strides(operand, shape, remaining, env)
            views.append(View.operand(slot, operand.dtype, shape, strides))
        elif operand.elements is None:
            array = env.input(next(remaining), nominal=None)
            views.append(View.of_derived(array, operand.dtype, operand.shape))
        else:
            views.append(View.of_integers(resolve(operand.elements), operand.dtype, operand.shape))
    return views


def _symbolic_strides(
    operand: _Tensor, shape: Sizes, remaining: Iterator[int], env: ShapeEnv
) -> Sizes:
    strides, dense = list(dense_strides(shape, operand.dtype.itemsize)), operand.dtype.itemsize
    for axis, kind in operand.strides or ():
        if kind is _Stride.ZERO:
            strides[axis] = 0
            continue
        if kind is _Stride.DENSE:
            strides[axis] = dense
        else:
            sign = 1 if kind is _Stride.POSITIVE else -1
            strides[axis] = env.input(next(remaining), 2 * sign * abs(nominal(dense)))
        dense = strides[axis] * shape[axis]
    return tuple(strides)
