"""Functions that return the same elements in another shape or order, mostly as views."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mlrt.ir.control import CAST
from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import broadcast, emit, flatten, iota, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer
from mlrt.tracing.numpy.support.checks import check_option
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import (
    as_integers,
    max_size,
    normalize_axes,
    normalize_axis,
    size_product,
)
from mlrt.tracing.scope import current
from mlrt_ops.core import dims, type_rules
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import TensorType, UnrankedType

implements_view = functools.partial(implements, may_alias=True)

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(
    lambda a, axis=None: size_product([a.shape[i] for i in normalize_axes(axis, a.ndim)])
)


@implements_view(np.reshape)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    check_option("order", order, "C", "F", None)
    check_option("copy", copy, None, True)  # Whether a copy is avoidable depends on the layout.
    a = tracer.copy(a) if copy else a
    sizes = [-1 if isinstance(size, int) and size < 0 else size for size in as_integers(shape)]
    if order == "F":
        return emit("np.reshape", a.T, shape=sizes[::-1]).T
    result = emit("np.reshape", a, shape=sizes)
    if isinstance(result.type, UnrankedType):
        # A model's output may have no rank. Giving it one here lets other functions take it.
        static_sizes = (size if isinstance(size, int) and size >= 0 else UNKNOWN for size in sizes)
        ranked = TensorType(result.dtype, tuple(static_sizes))
        return tracer.possible_view(current().emit(CAST, [result.value], {}, [ranked])[0], result)
    return result


@implements_view(method="reshape")
def _reshape(a: Any, shape: Any, /, *more: Any, order: Any = "C", copy: bool | None = None) -> Any:
    return reshape(a, (shape, *more) if more else shape, order, copy=copy)


implements_view(np.ravel, method="ravel")(lambda a, order="C": reshape(a, -1, order))
implements(method="flatten")(lambda a, order="C": reshape(a, -1, order))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = flatten(a), as_integers(new_shape)
    a = np.pad(a, (0, max_size(1 - a.size, 0)))  # NumPy resizes an empty array to zeros.
    return reshape_to(np.take(a, iota(size_product(shape)), mode="wrap"), shape)


@implements_view(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    a = as_tracer(a)
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axes(axes, a.ndim)
    if order == tuple(range(a.ndim)):
        return tracer.view(a, tracer.copy, lambda base, new: new)
    return tracer.view(
        a,
        lambda base: emit("np.transpose", base, axes=order),
        lambda base, new: emit("np.transpose", new, axes=np.argsort(order).tolist()),
    )


@implements_view(method="transpose")
def _transpose(a: Any, *axes: Any) -> Any:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


dispatch.attribute("T")(lambda a: transpose(a))


@implements_view(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@dispatch.attribute("mT")
@implements_view(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -1, -2)


@implements_view(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources = normalize_axes(source, a.ndim)
    source_of = dict(zip(normalize_axes(destination, a.ndim), sources, strict=True))
    rest = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(
        a, [source_of[axis] if axis in source_of else next(rest) for axis in range(a.ndim)]
    )


@implements_view(np.rollaxis)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    axis = normalize_axis(axis, a.ndim)
    if start != a.ndim:
        start = normalize_axis(start, a.ndim)
    return moveaxis(a, axis, start - 1 if axis < start else start)


def _unit_axes_view(a: Any, kernel: str, axes: Any) -> Any:
    """A writable view made by a kernel that adds or removes axes of size 1."""
    return tracer.view(
        a, lambda base: emit(kernel, base, axis=axes), lambda base, new: reshape_to(new, base.dims)
    )


@implements_view(np.expand_dims)
def expand_dims(a: Any, axis: Any = 0) -> Any:
    count = len(axis) if isinstance(axis, tuple | list) else 1
    return _unit_axes_view(a, "np.expand_dims", normalize_axes(axis, a.ndim + count))


@implements_view(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Any:
    if axis is None:
        if dims.static_size(a.dims) is None:
            raise ValueError("give axis=, as a size that varies may or may not turn out to be 1")
        axis = [index for index, size in enumerate(a.dims) if size == 1]
    return _unit_axes_view(a, "np.squeeze", normalize_axes(axis, a.ndim) if a.ndim else ())


def _register_atleast(function: Any, *new_axes: tuple[int, ...]) -> None:
    """Implement `np.atleast_*d`. `new_axes[n]` has the axes to add to an array of rank `n`."""

    @implements_view(function)
    def at_least(*arys: Any) -> Any:
        results = [
            expand_dims(a, new_axes[a.ndim]) if a.ndim < len(new_axes) else a
            for a in map(as_tracer, arys)
        ]
        return results[0] if len(results) == 1 else tuple(results)


_register_atleast(np.atleast_1d, (0,))
_register_atleast(np.atleast_2d, (0, 1), (0,))
_register_atleast(np.atleast_3d, (0, 1, 2), (0, 2), (2,))


@implements_view(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    sizes = as_integers(shape)
    return tracer.view(array, lambda base: broadcast(base, sizes))


def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """`np.broadcast_shapes` for traced sizes.

    Where the symbols do not tell which size wins, the program takes the one that is not 1.
    """
    shapes = tuple(map(as_integers, shapes))
    result_dims = type_rules.broadcast((), *(tuple(map(tracer.dim_of, shape)) for shape in shapes))

    def result_size(axis: int) -> Any:
        if result_dims[axis] is not UNKNOWN:
            return tracer.size_of(result_dims[axis])
        sizes = [as_tracer(shape[axis]) for shape in shapes if len(shape) >= -axis]
        return functools.reduce(lambda a, b: np.where(a == 1, b, a), sizes)

    return as_integers([result_size(axis) for axis in range(-len(result_dims), 0)])


@implements_view(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = list(map(as_tracer, args))
    first = broadcast_to(arrays[0], broadcast_shapes(*(x.shape for x in arrays)))
    return first, *(broadcast_to(x, first.shape) for x in arrays[1:])


@implements_view(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    axes = normalize_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if index in axes else None) for index in range(m.ndim))]


implements_view(np.flipud)(lambda m: flip(m, 0))
implements_view(np.fliplr)(lambda m: flip(m, 1))


@implements_view(np.rot90)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axes(axes, m.ndim)
    m = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(m, first, second) if k % 2 else m


@implements_view(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    matrices = moveaxis(a, (axis1, axis2), (-2, -1))
    return tracer.view(matrices, lambda base: emit("np.diagonal", base, offset=offset))


implements_view(np.linalg.diagonal)(lambda x, /, *, offset=0: diagonal(x, offset, -2, -1))


@implements_view(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    check_option("writeable", writeable, False)
    axes = (
        range(x.ndim)
        if axis is None
        else [normalize_axis(window_axis, x.ndim) for window_axis in as_integers(axis)]
    )
    windows = list(zip(as_integers(window_shape), axes, strict=True))

    def take(base: Any) -> Any:
        for size, window_axis in windows:
            base = emit("np.sliding_window_view", base, size=[size], axis=window_axis)
        return base

    return tracer.view(x, take)
