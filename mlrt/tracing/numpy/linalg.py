"""Norms, decompositions and what is built on them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.common import (
    MISSING,
    array,
    axes_of,
    cast,
    emit,
    ensure,
    flat,
    implements,
    inexact,
    is_complex,
    larger,
    last,
    only,
    product,
    reshaped,
    smaller,
    stretched,
    widened,
)
from mlrt.tracing.numpy.reductions import root, squared
from mlrt_ops.core import dtypes
from mlrt_ops.kernels.decompositions import FACTORS


def _factors(name: str, a: Any, **attributes: Any) -> list[Any]:
    """The factors that a decomposition's kernel gives joined."""
    joined = emit(f"np.linalg.{name}", a, **attributes)
    *stack, rows, columns = a.shape
    factors, start = [], 0
    for shape in FACTORS[name](rows, columns, smaller(rows, columns), **attributes):
        stop = start + product(shape)
        factors.append(reshaped(joined[..., start:stop], [*stack, *shape]))
        start = stop
    return factors


def _named(function: Any, *parts: Any) -> Any:
    """The named tuple that `function` gives, which NumPy does not export."""
    return type(function(np.ones((1, 1))))(*parts)


implements(np.linalg.det)(lambda a: emit("np.linalg.det", a))
implements(np.linalg.inv)(lambda a: emit("np.linalg.inv", a))
implements(np.linalg.solve)(lambda a, b: emit("np.linalg.solve", a, b))
implements(np.linalg.eigvals)(lambda a: emit("np.linalg.eigvals", a))
implements(np.linalg.svdvals)(lambda x, /: emit("np.linalg.svdvals", x))
implements(np.linalg.eig)(lambda a: _named(np.linalg.eig, *_factors("eig", a)))


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    return emit("np.linalg.cholesky", a, upper=bool(upper))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    sign, logarithm = _factors("slogdet", a)
    return _named(np.linalg.slogdet, sign, logarithm.real)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return emit("np.linalg.eigvalsh", a, UPLO=UPLO.upper())


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    values, vectors = _factors("eigh", a, UPLO=UPLO.upper())
    return _named(np.linalg.eigh, values.real, vectors)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    factors = _factors("qr", a, mode=mode)
    return factors[0] if mode == "r" else _named(np.linalg.qr, *factors)


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian:  # NumPy then reads only the lower triangle.
        a = np.tril(a) + np.tril(a, -1).mT.conj()
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = _factors("svd", a, full_matrices=bool(full_matrices))
    return _named(np.linalg.svd, u, s.real, vh)


def _above(s: Any, tolerance: Any) -> Any:
    """Which singular values exceed `tolerance` times the largest."""
    return s > np.asarray(tolerance, like=s)[..., None] * np.max(s, -1, keepdims=True, initial=0)


def _rounding(a: Any, s: Any) -> Any:
    return larger(*a.shape[-2:]) * float(np.finfo(widened(s).dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = MISSING) -> Any:
    if rcond is not None and rtol is not MISSING:
        raise ValueError("give either rcond or rtol")
    u, s, vh = svd(a, False, hermitian=hermitian)
    if rcond is None:
        rcond = 1e-15 if rtol is MISSING else _rounding(a, s) if rtol is None else rtol
    return vh.mT.conj() @ (np.where(_above(s, rcond), 1 / s, 0)[..., None] * u.mT.conj())


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = inexact(a), inexact(b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise ValueError("needs a matrix, and a vector or a matrix")
    tolerance = larger(*a.shape) * np.finfo(float).eps if rcond is None else rcond
    joined = emit("np.linalg.lstsq", a, b if b.ndim == 2 else b[:, None], cast(tolerance, float))
    (rows, columns), count = a.shape, product(b.shape[1:])
    rest = joined[columns * count :].real
    rank = cast(rest[count], np.int32)
    residuals = rest[: ((rank == columns) & (rows > columns)) * cast(count, None)]
    singular = reshaped(rest[count + 1 :], [smaller(rows, columns)])
    return reshaped(joined[: columns * count], [columns, *b.shape[1:]]), residuals, rank, singular


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("give either tol or rtol")
    if A.ndim < 2:
        return cast(np.any(A != 0), dtypes.I64)
    s = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(s > array(tol)[..., None], -1)
    return np.sum(_above(s, _rounding(A, s) if rtol is None else rtol), -1)


@implements(np.linalg.matrix_power, shares=True)
def matrix_power(a: Any, n: int) -> Any:
    a = ensure(a, a.mT.shape[-1] == a.shape[-1], "the matrices must be square")
    if (n := operator.index(n)) == 0:
        return tracer.copy(stretched(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape))
    result = base = np.linalg.inv(a) if n < 0 else a
    for bit in bin(abs(n))[3:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _vector_norm(x: Any, ord: Any, axis: int, keepdims: bool) -> Any:
    options: Any = {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm of order {ord!r}")
    if ord is None or ord == 2:
        return root(np.sum(squared(x), **options))
    if ord in (math.inf, -math.inf):
        return np.max(abs(x), initial=0, **options) if ord > 0 else np.min(abs(x), **options)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else cast(x != 0, x.real.dtype), **options)
    # Under order 1, the power of each element is infinitely steep at 0 too.
    powers = abs(x) ** float(ord) if ord > 1 else root(abs(x), 1 / ord)
    return root(np.sum(powers, **options), ord)


def _matrix_norm(x: Any, ord: Any) -> Any:
    only("ord", ord, None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if ord in (None, "fro", "f"):
        return root(np.sum(squared(x), (-2, -1)))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    sizes = np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(abs(x), -2 if abs(ord) == 1 else -1)
    return np.max(sizes, -1, initial=0) if ord > 0 else np.min(sizes, -1)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    narrow = inexact(x)
    x, axes = widened(narrow), axes_of(axis, narrow.ndim)
    if len(axes) == 1 and axis is not None:
        result, keepdims = _vector_norm(x, ord, axes[0], keepdims), False
    elif axis is None and ord is None and not is_complex(x):
        result = root(flat(x) @ flat(x))
    elif len(axes) == 1 or (axis is None and ord is None):
        result = _vector_norm(flat(x), ord, 0, False)
    elif len(axes) == 2:
        result = _matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord)
    else:
        raise ValueError("a norm is taken over one or two axes")
    result = cast(result, dtypes.real_part(narrow.dtype))
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1:
        return norm(x, ord, axes, keepdims)
    result = norm(last(x, axes), ord, -1)
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    only("p", p, None, 2, -2)  # The others need an inverse that does not fail when there is none.
    s = np.linalg.svdvals(x)
    ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.where(np.isnan(ratio), math.inf, ratio)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    if ind < 1:
        raise ValueError("ind must be positive")
    matrix = reshaped(a, [product(a.shape[:ind]), product(a.shape[ind:])])
    return reshaped(np.linalg.inv(matrix), [*a.shape[ind:], *a.shape[:ind]])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = array(a), array(b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :]
    return reshaped(np.linalg.solve(reshaped(a, [product(shape)] * 2), flat(b)), shape)
