"""Products of vectors, matrices and tensors. Nearly all of them become a matmul."""

from __future__ import annotations

import functools
import operator
import string
from typing import Any

import numpy as np

from mlrt.tracing import dispatch, tracer
from mlrt.tracing.numpy.support.arrays import emit, flatten, merge_axes_last, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, cast, probe_dtype, promote
from mlrt.tracing.numpy.support.checks import check_option, check_order_and_device, ensure
from mlrt.tracing.numpy.support.registration import implements
from mlrt.tracing.numpy.support.sizes import normalize_axes
from mlrt.tracing.numpy.ufuncs import cast_for_loop

# When `multi_dot` orders its matmuls, a size that varies counts as this large.
_ASSUMED_SIZE = 1000


def _emit_matmul(a: Any, b: Any, dtype: Any) -> Any:
    return emit("np.matmul", cast(a, dtype), cast(b, dtype))


@dispatch.ufunc(np.matmul)
def matmul(
    a: Any, b: Any, /, *, dtype: Any = None, casting: Any = "same_kind", axes: Any = None
) -> Any:
    # `@=` passes the default axes explicitly.
    if axes is not None and any(
        tuple(core_axes) != tuple(range(-len(core_axes), 0)) for core_axes in axes
    ):
        raise ValueError("axes= cannot be traced; use np.moveaxis")
    a, b = cast_for_loop(np.matmul, [as_tracer(a), as_tracer(b)], dtype, casting)
    return _emit_matmul(a, b, np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1])


implements(np.linalg.matmul)(lambda x1, x2, /: matmul(x1, x2))


@dispatch.ufunc(np.vecdot)
@implements(np.linalg.vecdot)
def vecdot(
    x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None, keepdims: bool = False
) -> Any:
    a, b = (np.moveaxis(as_tracer(x), axis, -1) for x in (x1, x2))
    result = matmul(a.conj()[..., None, :], b[..., None], dtype=dtype)[..., 0, 0]
    return np.copy(np.expand_dims(result, axis) if keepdims else result)


if hasattr(np, "matvec"):  # Since NumPy 2.2. Below, `.mT.mT` raises unless given matrices.

    @dispatch.ufunc(np.matvec)
    def matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
        return matmul(as_tracer(x1).mT.mT, as_tracer(x2)[..., :, None], dtype=dtype)[..., 0]

    @dispatch.ufunc(np.vecmat)
    def vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
        return matmul(as_tracer(x1).conj()[..., None, :], as_tracer(x2).mT.mT, dtype=dtype)[
            ..., 0, :
        ]


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    if not isinstance(axes, list | tuple):
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = normalize_axes(axes[0], a.ndim), normalize_axes(axes[1], b.ndim)
    pairs = zip(left, right, strict=True)
    fits = functools.reduce(operator.and_, [a.shape[i] == b.shape[j] for i, j in pairs], True)
    rows = merge_axes_last(ensure(a, fits, "the axes to sum over differ in size"), left)
    columns = merge_axes_last(b, right)
    matrix = merge_axes_last(columns, range(columns.ndim - 1))
    result = _emit_matmul(rows, matrix, probe_dtype(np.dot, a, b))
    return reshape_to(result, [*rows.shape[:-1], *columns.shape[:-1]])


@implements(np.dot, method="dot")
def dot(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    dtype = probe_dtype(np.dot, a, b)
    if not (a.ndim and b.ndim):
        return cast(a, dtype) * cast(b, dtype)
    return _emit_matmul(a, b, dtype) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return dot(a, b.mT if a.ndim and b.ndim > 1 else b)


implements(np.vdot)(lambda a, b, /: dot(flatten(a).conj(), flatten(b)))
# `b` is read once for each element of `a`, so it pays to make it contiguous by concatenating.
implements(np.outer)(lambda a, b: flatten(a)[:, None] * np.concatenate([flatten(b)]))


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Any:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError("both arrays must have one dimension")
    return np.outer(x1, x2)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(as_tracer(a).ndim, as_tracer(b).ndim)
    a, b = (x[(None,) * (rank - x.ndim)] for x in (as_tracer(a), as_tracer(b)))
    interleaved = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return reshape_to(interleaved, list(map(operator.mul, a.shape, b.shape)))


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = promote(np.moveaxis(as_tracer(a), axisa, -1), np.moveaxis(as_tracer(b), axisb, -1))
    a = ensure(a, (a.shape[-1] == 3) & (b.shape[-1] == 3), "the vectors must have 3 elements")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return np.stack(parts, axisc)


implements(np.linalg.cross)(lambda x1, x2, /, *, axis=-1: cross(x1, x2, axis=axis))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    first, *middle, final = map(as_tracer, arrays)
    if any(x.ndim != 2 for x in middle) or not {first.ndim, final.ndim} <= {1, 2}:
        raise ValueError("needs matrices; the first and the last may be vectors")
    chain = [first, *middle, final]
    edges = [first.dims[0] if first.ndim > 1 else 1, *(x.dims[0] for x in chain[1:])]
    edges.append(final.dims[1] if final.ndim > 1 else 1)
    # Matrix `i` has `sizes[i]` rows and `sizes[i + 1]` columns.
    sizes = [size if isinstance(size, int) else _ASSUMED_SIZE for size in edges]

    @functools.cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The least cost of `chain[start:stop]`, and the split that has it; 0 for one matrix."""
        candidates = []
        for split in range(start + 1, stop):
            cost = cheapest(start, split)[0] + cheapest(split, stop)[0]
            candidates.append((cost + sizes[start] * sizes[split] * sizes[stop], split))
        return min(candidates, default=(0, 0))

    def multiply(start: int, stop: int) -> Any:
        _, split = cheapest(start, stop)
        return dot(multiply(start, split), multiply(split, stop)) if split else chain[start]

    return multiply(0, len(chain))


def _spell_subscripts(labels: Any) -> str:
    """Turn the integer labels of einsum's sublist form into letters."""
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in labels)


@implements(np.einsum, may_alias=True)
def einsum(
    *operands: Any,
    optimize: Any = False,  # Ignored: the kernel chooses the order of contraction.
    dtype: Any = None,
    casting: Any = "safe",
    order: Any = "K",
) -> Any:
    check_order_and_device(order)
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:
        subscripts = ",".join(map(_spell_subscripts, operands[1::2]))
        subscripts += f"->{_spell_subscripts(operands[-1])}" if len(operands) % 2 else ""
        arrays = list(operands[:-1:2])
    arrays = list(map(as_tracer, arrays))
    if dtype is not None:
        arrays = [x.astype(dtype, casting=casting) for x in arrays]
    else:
        check_option("casting", casting, "safe", "same_kind", "unsafe")
    result = emit("np.einsum", *arrays, subscripts=subscripts)
    return result if len(arrays) == 1 else tracer.copy(result)
