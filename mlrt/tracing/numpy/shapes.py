"""Functions that give the same elements in another shape or order."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.ir.control import CAST
from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.common import (
    array,
    axes_of,
    axis_of,
    count_up,
    emit,
    flat,
    implements,
    integers,
    larger,
    only,
    product,
    reshaped,
    stretched,
)
from mlrt.tracing.scope import current
from mlrt_ops.core import dims, type_rules
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import TensorType, UnrankedType

shared = functools.partial(implements, shares=True)

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: product([a.shape[i] for i in axes_of(axis, a.ndim)]))


@shared(np.reshape)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    only("order", order, "C", "F", None)
    only("copy", copy, None, True)  # Whether NumPy could do without depends on the layout.
    a = tracer.copy(a) if copy else a
    sizes = [-1 if isinstance(size, int) and size < 0 else size for size in integers(shape)]
    if order == "F":
        return emit("np.reshape", a.T, shape=sizes[::-1]).T
    result = emit("np.reshape", a, shape=sizes)
    if isinstance(result.type, UnrankedType):  # Such as a model's output, which this makes usable.
        known = (size if isinstance(size, int) and size >= 0 else UNKNOWN for size in sizes)
        ranked = TensorType(result.dtype, tuple(known))
        return tracer.possible_view(current().emit(CAST, [result.value], {}, [ranked])[0], result)
    return result


@shared(method="reshape")
def _reshape(a: Any, shape: Any, /, *more: Any, order: Any = "C", copy: bool | None = None) -> Any:
    return reshape(a, (shape, *more) if more else shape, order, copy=copy)


shared(np.ravel, method="ravel")(lambda a, order="C": reshape(a, -1, order))
implements(method="flatten")(lambda a, order="C": reshape(a, -1, order))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = flat(a), integers(new_shape)
    a = np.pad(a, (0, larger(1 - a.size, 0)))  # No elements give zeros.
    return reshaped(np.take(a, count_up(product(shape)), mode="wrap"), shape)


@shared(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    a = array(a)
    order = tuple(range(a.ndim))[::-1] if axes is None else axes_of(axes, a.ndim)
    if order == tuple(range(a.ndim)):
        return tracer.view(a, tracer.copy, lambda base, new: new)
    return tracer.view(
        a,
        lambda base: emit("np.transpose", base, axes=order),
        lambda base, new: emit("np.transpose", new, axes=np.argsort(order).tolist()),
    )


@shared(method="transpose")
def _transpose(a: Any, *axes: Any) -> Any:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


dispatch.attribute("T")(lambda a: transpose(a))


@shared(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@dispatch.attribute("mT")
@shared(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -1, -2)


@shared(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources = axes_of(source, a.ndim)
    moved = dict(zip(axes_of(destination, a.ndim), sources, strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@shared(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis, start = axis_of(axis, a.ndim), start if start == a.ndim else axis_of(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


def _with_other_ones(a: Any, kernel: str, axes: Any) -> Any:
    return tracer.view(
        a, lambda base: emit(kernel, base, axis=axes), lambda base, new: reshaped(new, base.dims)
    )


@shared(np.expand_dims)
def expand_dims(a: Any, axis: Any = 0) -> Any:
    count = len(axis) if isinstance(axis, tuple | list) else 1
    return _with_other_ones(a, "np.expand_dims", axes_of(axis, a.ndim + count))


@shared(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Any:
    if axis is None:
        if dims.static_size(a.dims) is None:
            raise ValueError("give axis=, as a size that varies may or may not turn out to be 1")
        axis = [index for index, size in enumerate(a.dims) if size == 1]
    return _with_other_ones(a, "np.squeeze", axes_of(axis, a.ndim) if a.ndim else ())


def _at_least(function: Any, *new_axes: tuple[int, ...]) -> None:
    """`new_axes` has those to add to an array of each rank."""

    @shared(function)
    def at_least(*arys: Any) -> Any:
        grown = [
            expand_dims(a, new_axes[a.ndim] if a.ndim < len(new_axes) else ())
            for a in map(array, arys)
        ]
        return grown[0] if len(grown) == 1 else tuple(grown)


_at_least(np.atleast_1d, (0,))
_at_least(np.atleast_2d, (0, 1), (0,))
_at_least(np.atleast_3d, (0, 1, 2), (0, 2), (2,))


@shared(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    sizes = integers(shape)
    return tracer.view(array, lambda base: stretched(base, sizes))


def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """Where only the run can tell which size wins, it takes the one that is not 1."""
    shapes = tuple(map(integers, shapes))
    whole = type_rules.broadcast((), *(tuple(map(tracer.dim_of, shape)) for shape in shapes))

    def size(axis: int) -> Any:
        if whole[axis] is not UNKNOWN:
            return tracer.size_of(whole[axis])
        sizes = [array(shape[axis]) for shape in shapes if len(shape) >= -axis]
        return functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes)

    return integers([size(axis) for axis in range(-len(whole), 0)])


@shared(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = list(map(array, args))
    first = broadcast_to(arrays[0], broadcast_shapes(*(x.shape for x in arrays)))
    return first, *(broadcast_to(x, first.shape) for x in arrays[1:])


@shared(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else None) for each in range(m.ndim))]


shared(np.flipud)(lambda m: flip(m, 0))
shared(np.fliplr)(lambda m: flip(m, 1))


@shared(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(axes, m.ndim)
    m = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(m, first, second) if k % 2 else m


@shared(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    matrices = moveaxis(a, (axis1, axis2), (-2, -1))
    return tracer.view(matrices, lambda base: emit("np.diagonal", base, offset=offset))


shared(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))


@shared(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    only("writeable", writeable, False)
    axes = range(x.ndim) if axis is None else [axis_of(each, x.ndim) for each in integers(axis)]
    windows = list(zip(integers(window_shape), axes, strict=True))

    def take(base: Any) -> Any:
        for size, each in windows:
            base = emit("np.sliding_window_view", base, size=[size], axis=each)
        return base

    return tracer.view(x, take)
