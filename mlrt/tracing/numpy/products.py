"""Products of vectors, matrices and tensors. Nearly all become a matrix product."""

from __future__ import annotations

import functools
import operator
import string
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.common import (
    any_layout,
    array,
    axes_of,
    cast,
    dtype_from,
    emit,
    ensure,
    flat,
    implements,
    last,
    only,
    promote,
    reshaped,
)
from mlrt.tracing.numpy.ufuncs import resolved


def _product(a: Any, b: Any, dtype: Any) -> Any:
    return emit("np.matmul", cast(a, dtype), cast(b, dtype))


@dispatch.ufunc(np.matmul)
def matmul(
    a: Any, b: Any, /, *, dtype: Any = None, casting: Any = "same_kind", axes: Any = None
) -> Any:
    if axes is not None and any(tuple(each) != tuple(range(-len(each), 0)) for each in axes):
        raise ValueError("axes= cannot be traced; use np.moveaxis")  # `@=` passes the usual ones.
    a, b = resolved(np.matmul, [array(a), array(b)], dtype, casting)
    return _product(a, b, np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1])


implements(np.linalg.matmul)(lambda x1, x2, /: matmul(x1, x2))


@dispatch.ufunc(np.vecdot)
@implements(np.linalg.vecdot)
def vecdot(
    x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None, keepdims: bool = False
) -> Any:
    a, b = (np.moveaxis(array(x), axis, -1) for x in (x1, x2))
    result = matmul(a.conj()[..., None, :], b[..., None], dtype=dtype)[..., 0, 0]
    return np.copy(np.expand_dims(result, axis) if keepdims else result)


if hasattr(np, "matvec"):  # Since NumPy 2.2.

    @dispatch.ufunc(np.matvec)
    def matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
        return matmul(array(x1).mT.mT, array(x2)[..., :, None], dtype=dtype)[..., 0]

    @dispatch.ufunc(np.vecmat)
    def vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
        return matmul(array(x1).conj()[..., None, :], array(x2).mT.mT, dtype=dtype)[..., 0, :]


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = array(a), array(b)
    if not isinstance(axes, list | tuple):
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = axes_of(axes[0], a.ndim), axes_of(axes[1], b.ndim)
    pairs = zip(left, right, strict=True)
    fits = functools.reduce(operator.and_, [a.shape[i] == b.shape[j] for i, j in pairs], True)
    rows = last(ensure(a, fits, "the axes to sum over differ in size"), left)
    columns = last(b, right)
    matrix = last(columns, range(columns.ndim - 1))
    result = _product(rows, matrix, dtype_from(np.dot, a, b))
    return reshaped(result, [*rows.shape[:-1], *columns.shape[:-1]])


@implements(np.dot, method="dot")
def dot(a: Any, b: Any) -> Any:
    a, b = array(a), array(b)
    dtype = dtype_from(np.dot, a, b)
    if not (a.ndim and b.ndim):
        return cast(a, dtype) * cast(b, dtype)
    return _product(a, b, dtype) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = array(a), array(b)
    return dot(a, b.mT if a.ndim and b.ndim > 1 else b)


implements(np.vdot)(lambda a, b, /: dot(flat(a).conj(), flat(b)))
# The row is read once for each of the others, so it pays to copy it if it has gaps.
implements(np.outer)(lambda a, b: flat(a)[:, None] * np.concatenate([flat(b)]))


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError("both arrays must have one dimension")
    return np.outer(x1, x2)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(array(a).ndim, array(b).ndim)
    a, b = (x[(None,) * (rank - x.ndim)] for x in (array(a), array(b)))
    spread = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return reshaped(spread, list(map(operator.mul, a.shape, b.shape)))


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(np.moveaxis(array(a), axisa, -1), np.moveaxis(array(b), axisb, -1))
    a = ensure(a, (a.shape[-1] == 3) & (b.shape[-1] == 3), "the vectors must have 3 elements")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axisc)


implements(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: cross(x1, x2, axis=axis))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    first, *middle, final = map(array, arrays)
    if any(x.ndim != 2 for x in middle) or not {first.ndim, final.ndim} <= {1, 2}:
        raise ValueError("needs matrices; the first and the last may be vectors")
    chain = [first, *middle, final]
    # Sizes that vary count as large. The cheapest order is found for each run of matrices.
    edges = [first.dims[0] if first.ndim > 1 else 1, *(x.dims[0] for x in chain[1:])]
    edges.append(final.dims[1] if final.ndim > 1 else 1)
    sizes = [size if isinstance(size, int) else 1000 for size in edges]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        costs = (
            (
                best(start, cut)[0] + best(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop],
                cut,
            )
            for cut in range(start + 1, stop)
        )
        return min(costs, default=(0, 0))

    def multiplied(start: int, stop: int) -> Any:
        cut = best(start, stop)[1]
        return dot(multiplied(start, cut), multiplied(cut, stop)) if cut else chain[start]

    return multiplied(0, len(chain))


def _subscripts(labels: Any) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in labels)


@implements(np.einsum, shares=True)
def einsum(
    *operands: Any,
    optimize: Any = False,  # The order of contraction changes no meaning, and we choose it.
    dtype: Any = None,
    casting: Any = "safe",
    order: Any = "K",
) -> Any:
    any_layout(order)
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:
        subscripts = ",".join(map(_subscripts, operands[1::2]))
        subscripts += f"->{_subscripts(operands[-1])}" if len(operands) % 2 else ""
        arrays = list(operands[:-1:2])
    arrays = list(map(array, arrays))
    if dtype is not None:
        arrays = [x.astype(dtype, casting=casting) for x in arrays]
    else:
        only("casting", casting, "safe", "same_kind", "unsafe")
    result = emit("np.einsum", *arrays, subscripts=subscripts)
    return result if len(arrays) == 1 else tracer.copy(result)
