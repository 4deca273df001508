"""`np.linalg`: decompositions, solvers and norms. Its products are in `contractions`."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mlrt.tracing import tracer
from mlrt.tracing.numpy.reductions import abs_squared, norm_root
from mlrt.tracing.numpy.support.arrays import broadcast, emit, flatten, merge_axes_last, reshape_to
from mlrt.tracing.numpy.support.casts import as_tracer, cast, is_complex, to_inexact, widen
from mlrt.tracing.numpy.support.checks import check_option, ensure
from mlrt.tracing.numpy.support.registration import MISSING, implements
from mlrt.tracing.numpy.support.sizes import max_size, min_size, normalize_axes, size_product
from mlrt_ops.core import dtypes
from mlrt_ops.kernels.linalg import FACTORS


def _decompose(name: str, a: Any, **attributes: Any) -> list[Any]:
    """Emit a decomposition's kernel, and split its packed result into the factors."""
    packed = emit(f"np.linalg.{name}", a, **attributes)
    *batch, rows, columns = a.shape
    factors, start = [], 0
    for shape in FACTORS[name](rows, columns, min_size(rows, columns), **attributes):
        stop = start + size_product(shape)
        factors.append(reshape_to(packed[..., start:stop], [*batch, *shape]))
        start = stop
    return factors


def _result_tuple(function: Any, *parts: Any) -> Any:
    """Wrap `parts` in the named tuple that `function` returns, which NumPy does not export."""
    return type(function(np.ones((1, 1))))(*parts)


implements(np.linalg.det)(lambda a: emit("np.linalg.det", a))
implements(np.linalg.inv)(lambda a: emit("np.linalg.inv", a))
implements(np.linalg.solve)(lambda a, b: emit("np.linalg.solve", a, b))
implements(np.linalg.eigvals)(lambda a: emit("np.linalg.eigvals", a))
implements(np.linalg.svdvals)(lambda x, /: emit("np.linalg.svdvals", x))
implements(np.linalg.eig)(lambda a: _result_tuple(np.linalg.eig, *_decompose("eig", a)))


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    return emit("np.linalg.cholesky", a, upper=bool(upper))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    sign, logarithm = _decompose("slogdet", a)
    return _result_tuple(np.linalg.slogdet, sign, logarithm.real)


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return emit("np.linalg.eigvalsh", a, UPLO=UPLO.upper())


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    values, vectors = _decompose("eigh", a, UPLO=UPLO.upper())
    return _result_tuple(np.linalg.eigh, values.real, vectors)


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    factors = _decompose("qr", a, mode=mode)
    return factors[0] if mode == "r" else _result_tuple(np.linalg.qr, *factors)


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if hermitian:  # NumPy then reads only the lower triangle.
        a = np.tril(a) + np.tril(a, -1).mT.conj()
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = _decompose("svd", a, full_matrices=bool(full_matrices))
    return _result_tuple(np.linalg.svd, u, s.real, vh)


def _exceeds_tolerance(s: Any, tolerance: Any) -> Any:
    """Which singular values exceed `tolerance` times the largest."""
    return s > np.asarray(tolerance, like=s)[..., None] * np.max(s, -1, keepdims=True, initial=0)


def _default_rtol(a: Any, s: Any) -> Any:
    """The relative size below which a singular value of `a` is mere rounding error."""
    return max_size(*a.shape[-2:]) * float(np.finfo(widen(s).dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = MISSING) -> Any:
    if rcond is not None and rtol is not MISSING:
        raise ValueError("give either rcond or rtol")
    u, s, vh = svd(a, full_matrices=False, hermitian=hermitian)
    if rcond is None and rtol is MISSING:
        rcond = 1e-15  # NumPy's default.
    elif rcond is None:
        rcond = _default_rtol(a, s) if rtol is None else rtol
    # Even an unused 1 / 0 would fail `check_numerics`.
    is_kept = _exceeds_tolerance(s, rcond)
    inverses = np.where(is_kept, 1 / np.where(is_kept, s, 1), 0)
    return vh.mT.conj() @ (inverses[..., None] * u.mT.conj())


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = to_inexact(a), to_inexact(b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise ValueError("needs a matrix, and a vector or a matrix")
    tolerance = max_size(*a.shape) * np.finfo(float).eps if rcond is None else rcond
    packed = emit("np.linalg.lstsq", a, b if b.ndim == 2 else b[:, None], cast(tolerance, float))
    (rows, columns), num_rhs = a.shape, size_product(b.shape[1:])
    # The kernel packs the solution, the residuals, the rank and the singular values.
    rest = packed[columns * num_rhs :].real
    rank = cast(rest[num_rhs], np.int32)
    has_residuals = (rank == columns) & (rows > columns)  # Otherwise NumPy returns an empty array.
    residuals = rest[: has_residuals * cast(num_rhs, None)]
    singular = reshape_to(rest[num_rhs + 1 :], [min_size(rows, columns)])
    return (
        reshape_to(packed[: columns * num_rhs], [columns, *b.shape[1:]]),
        residuals,
        rank,
        singular,
    )


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("give either tol or rtol")
    if A.ndim < 2:
        return cast(np.any(A != 0), dtypes.I64)
    s = svd(A, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return np.sum(s > as_tracer(tol)[..., None], -1)
    return np.sum(_exceeds_tolerance(s, _default_rtol(A, s) if rtol is None else rtol), -1)


@implements(np.linalg.matrix_power, may_alias=True)
def matrix_power(a: Any, n: int) -> Any:
    a = ensure(a, a.mT.shape[-1] == a.shape[-1], "the matrices must be square")
    if (n := operator.index(n)) == 0:
        return tracer.copy(broadcast(np.eye(a.shape[-1], dtype=a.dtype, like=a), a.shape))
    result = base = np.linalg.inv(a) if n < 0 else a
    for bit in bin(abs(n))[3:]:  # Square and multiply, over the bits after the leading 1.
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _vector_norm(x: Any, ord: Any, axis: int, keepdims: bool) -> Any:
    options: Any = {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm of order {ord!r}")
    if ord is None or ord == 2:
        return norm_root(np.sum(abs_squared(x), **options))
    if ord in (math.inf, -math.inf):
        return np.max(abs(x), initial=0, **options) if ord > 0 else np.min(abs(x), **options)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else cast(x != 0, x.real.dtype), **options)
    # Below order 1, each element's power is also infinitely steep at 0, so it is taken as a root.
    powers = abs(x) ** float(ord) if ord > 1 else norm_root(abs(x), 1 / ord)
    return norm_root(np.sum(powers, **options), ord)


def _matrix_norm(x: Any, ord: Any) -> Any:
    check_option("ord", ord, None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if ord in (None, "fro", "f"):
        return norm_root(np.sum(abs_squared(x), (-2, -1)))
    if ord == "nuc":
        return np.sum(np.linalg.svdvals(x), -1)
    magnitudes = (
        np.linalg.svdvals(x) if abs(ord) == 2 else np.sum(abs(x), -2 if abs(ord) == 1 else -1)
    )
    return np.max(magnitudes, -1, initial=0) if ord > 0 else np.min(magnitudes, -1)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    operand = to_inexact(x)
    x, axes = widen(operand), normalize_axes(axis, operand.ndim)
    if len(axes) == 1 and axis is not None:
        result, keepdims = _vector_norm(x, ord, axes[0], keepdims), False
    elif axis is None and ord is None and not is_complex(x):
        result = norm_root(flatten(x) @ flatten(x))
    elif len(axes) == 1 or (axis is None and ord is None):
        result = _vector_norm(flatten(x), ord, axis=0, keepdims=False)
    elif len(axes) == 2:
        result = _matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord)
    else:
        raise ValueError("a norm is taken over one or two axes")
    result = cast(result, dtypes.real_part(operand.dtype))
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1:
        return norm(x, ord, axes, keepdims)
    result = norm(merge_axes_last(x, axes), ord, -1)
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    # The other norms need an inverse that does not fail for a singular matrix.
    check_option("p", p, None, 2, -2)
    s = np.linalg.svdvals(x)
    ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    return np.where(np.isnan(ratio), math.inf, ratio)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    if ind < 1:
        raise ValueError("ind must be positive")
    matrix = reshape_to(a, [size_product(a.shape[:ind]), size_product(a.shape[ind:])])
    return reshape_to(np.linalg.inv(matrix), [*a.shape[ind:], *a.shape[:ind]])


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :]
    return reshape_to(np.linalg.solve(reshape_to(a, [size_product(shape)] * 2), flatten(b)), shape)
