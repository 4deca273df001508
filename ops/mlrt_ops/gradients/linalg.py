"""VJP rules of the LAPACK kernels.

A decomposition returns one packed array, in which its factors are flattened and concatenated.
`g_u` is the cotangent of the factor `u`, and so on.

Where a factor is not unique (vectors of equal values, the phase of a complex vector, the extra
columns of a complete factor), the gradient is right for a loss that does not depend on the choice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.gradient_rule import Term, VJPRule, xp
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import (
    arange,
    eye,
    min_size,
    safe_reciprocal,
    sum_to,
    zeros_like,
)


def _unpack(packed: Term, shapes: Sequence[Shape]) -> list[Term]:
    """Split a packed result, or its cotangent, into factors of these shapes."""
    start: Dim = 0
    factors = []
    for shape in shapes:
        end = start + dims.product(shape)
        factors.append(packed[..., start:end].reshape([*packed.shape[:-1], *shape]))
        start = end
    return factors


def _matrix_sizes(a: Term) -> tuple[Dim, Dim, Dim]:
    """The rows `m`, the columns `n`, and `k = min(m, n)`."""
    m, n = a.shape[-2:]
    if (k := dims.minimum(m, n)) is dims.UNKNOWN:
        # The length of an `arange` gets a symbol, which later shapes can refer to.
        (k,) = arange(a, min_size(a.length(-2), a.length(-1))).shape
    return m, n, k


def _real(x: Term) -> Term:
    """The real part, in the dtype of `x`."""
    return x.coerce(xp.real(x)) if x.is_complex else x


def _diagonal_matrix(values: Term) -> Term:
    return xp.where(eye(values, values.shape[-1]), values[..., None], 0)


def _inverse_gaps(values: Term) -> Term:
    """The matrix `1 / (values[j] - values[i])`, but 0 where the two values are equal."""
    return safe_reciprocal(values[..., None, :] - values[..., None])


def _triangle_cotangent(g: Term, lower: bool) -> Term:
    """Fold the cotangent of a Hermitian matrix onto the one triangle that the kernel reads."""
    symmetrized = g + g.H
    strict = xp.tril(symmetrized, k=[-1]) if lower else xp.triu(symmetrized, k=[1])
    return xp.where(eye(g, g.shape[-1]), _real(g), strict)


def _solve_right(a: Term, b: Term) -> Term:
    """`a @ inv(b)`."""
    return xp.linalg.solve(b.T, a.T).T


def _slogdet(g: Term, y: Term, a: Term) -> Term:
    scale = _real(g[..., 1])
    if a.is_complex:
        scale = scale + a.coerce(xp.imag(g[..., 0] * y[..., 0].conj())) * 1j
    return scale[..., None, None] * xp.linalg.inv(a).H


def _solve(position: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        g, y = g[..., None], y[..., None]
    g_b = xp.linalg.solve(a.H, g)
    if position == 1:
        return sum_to(g_b[..., 0] if b.rank == 1 else g_b, b)
    return sum_to(-g_b @ y.H, a)


def _cholesky(g: Term, y: Term, a: Term, upper: bool) -> Term:
    g, y = (g.H, y.H) if upper else (g, y)
    inner = xp.tril(y.H @ xp.tril(g))
    inner = xp.where(eye(a, a.shape[-1]), inner * 0.5, inner)
    return _triangle_cotangent(_solve_right(xp.linalg.solve(y.H, inner), y), not upper)


def _eigh(g: Term, y: Term, a: Term, UPLO: str) -> Term:
    n = a.shape[-1]
    (values, v), (g_values, g_v) = (_unpack(x, [(n,), (n, n)]) for x in (y, g))
    inner = _diagonal_matrix(_real(g_values)) + (v.H @ g_v) * _inverse_gaps(values)
    return _triangle_cotangent(v @ inner @ v.H, UPLO == "L")


def _eigvalsh(g: Term, y: Term, a: Term, UPLO: str) -> Term:
    n = a.shape[-1]
    v = _unpack(xp.linalg.eigh(a, UPLO=UPLO), [(n,), (n, n)])[1]
    return _triangle_cotangent((v * g[..., None, :]) @ v.H, UPLO == "L")


def _eig(g: Term, y: Term, a: Term) -> Term:
    n = a.shape[-1]
    (values, v), (g_values, g_v) = (_unpack(x, [(n,), (n, n)]) for x in (y, g))
    # LAPACK gives each vector a length of 1, and a phase that makes its largest element real.
    overlap = xp.sum(v.conj() * g_v, axis=[-2], keepdims=True)
    largest = xp.equal(arange(a, n)[:, None], xp.argmax(xp.absolute(v), axis=-2, keepdims=True))
    phase_part = xp.where(largest, (overlap - _real(overlap)) * safe_reciprocal(v), 0)
    inner = (v.H @ (g_v - v * _real(overlap) - phase_part)) * _inverse_gaps(values).conj()
    return xp.linalg.solve(v.H, (inner + _diagonal_matrix(g_values)) @ v.H)


def _eigvals(g: Term, y: Term, a: Term) -> Term:
    n = a.shape[-1]
    values, v = _unpack(xp.linalg.eig(a), [(n,), (n, n)])
    # `eig` and `eigvals` may order the values differently, so each is matched to the nearest.
    nearest = xp.argmin(xp.absolute(values[..., None] - y[..., None, :]), axis=-1)
    in_order = xp.absolute(values - y) <= xp.absolute(values - xp.take_along_axis(y, nearest))
    matched = xp.where(in_order, g, xp.take_along_axis(g, nearest))
    return xp.linalg.solve(v.H, matched[..., None] * v.H)


def _thin_factor(full: Term, g: Term, k: Dim) -> tuple[Term, Term]:
    """The first `k` columns of a complete orthogonal factor, and their cotangent.

    The other columns must stay orthogonal to the first `k`, so their cotangent contributes too.
    """
    if full.shape[-1] == k:
        return full, g
    first, rest = full.slice_axis(-1, stop=k), full.slice_axis(-1, start=k)
    first = first.reshape([*full.shape[:-1], k])
    return first, g.slice_axis(-1, stop=k) - rest @ (g.slice_axis(-1, k).H @ first)


def _qr(g: Term, y: Term, a: Term, mode: str) -> Term:
    m, n, k = _matrix_sizes(a)
    if mode == "r":
        q, r = _unpack(xp.linalg.qr(a), [(m, k), (k, n)])
        g_q, g_r = zeros_like(q), g.reshape(r.shape)
    else:
        inner = m if mode == "complete" else k
        (q, r), (g_q, g_r) = (_unpack(x, [(m, inner), (inner, n)]) for x in (y, g))
        q, g_q = _thin_factor(q, g_q, k)
        r, g_r = r.slice_axis(-2, stop=k), g_r.slice_axis(-2, stop=k)
    if k != n:  # In a wide matrix, the columns of `r` beyond the square part are `q.H @ a[:, k:]`.
        g_rest = g_r.slice_axis(-1, k)
        g_q = g_q + a.slice_axis(-1, k) @ g_rest.H
    r, g_r = r.slice_axis(-1, stop=k), xp.triu(g_r.slice_axis(-1, stop=k))
    middle = r @ g_r.H - g_q.H @ q
    below = xp.tril(middle, k=[-1])
    g_square = _solve_right(g_q + q @ xp.where(eye(a, k), _real(middle), below + below.H), r.H)
    return g_square if k == n else xp.concatenate(g_square, q @ g_rest, axis=-1)


def _svd(g: Term, y: Term, a: Term, full_matrices: bool) -> Term:
    m, n, k = _matrix_sizes(a)
    shapes: Any = [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]
    (u, s, vh), (g_u, g_s, g_vh) = (_unpack(x, shapes) for x in (y, g))
    (u, g_u), (v, g_v) = _thin_factor(u, g_u, k), _thin_factor(vh.H, g_vh.H, k)
    left, right = u.H @ g_u, v.H @ g_v
    s_i, s_j = s[..., None], s[..., None, :]
    inner = _inverse_gaps(s * s) * ((left - left.H) * s_j + s_i * (right - right.H))
    inner = inner + _diagonal_matrix(_real(g_s))
    if a.is_complex:
        inner = inner + xp.where(eye(a, k), (left - left.H) * safe_reciprocal(2 * s_i), 0)
    g_a = u @ inner
    if m != k:  # The part of `g_u` outside the span of `u`. Likewise for `v`, below.
        g_a = g_a + (g_u - u @ left) * safe_reciprocal(s_j)
    g_a = g_a @ v.H
    return g_a if n == k else g_a + u @ ((g_v - v @ right) * safe_reciprocal(s_j)).H


def _thin_svd(a: Term) -> list[Term]:
    m, n, k = _matrix_sizes(a)
    return _unpack(xp.linalg.svd(a, full_matrices=False), [(m, k), (k,), (k, n)])


def _svdvals(g: Term, y: Term, a: Term) -> Term:
    u, _, vh = _thin_svd(a)
    return (u * g[..., None, :]) @ vh


def least_squares(position: int, g: Term, y: Term, a: Term, b: Term, rcond: Term) -> Term | None:
    """The rule of `lstsq`, whose result packs the solution, residuals, rank and singular values."""
    if position == 2:
        return None
    a, b = y.coerce(a), y.coerce(b)
    _, n, k = _matrix_sizes(a)
    num_rhs = b.shape[1]
    shapes: Any = [(n, num_rhs), (num_rhs,), (), (k,)]
    (x, _, rank, _), (g_x, g_residuals, _, g_singular) = (_unpack(t, shapes) for t in (y, g))
    u, s, vh = _thin_svd(a)
    rank = rank.astype(dtypes.F64)
    pinv = (vh.H * xp.where(arange(a, k) < rank, safe_reciprocal(s), 0)) @ u.H
    residual, g_b_via_x = b - a @ x, pinv.H @ g_x
    # NumPy returns residuals only for an overdetermined system of full rank.
    has_residuals = xp.equal(rank, a.length(1)) & (rank < a.length(0))
    g_b = g_b_via_x + xp.where(has_residuals, residual * _real(g_residuals) * 2, 0)
    if position == 1:
        return g_b
    g_x_null = g_x - pinv @ (a @ g_x)
    g_a = residual @ (pinv @ g_b_via_x).H + (pinv.H @ x) @ g_x_null.H - g_b @ x.H
    return g_a + (u * _real(g_singular)) @ vh


# By the name of the function in `np.linalg`.
RULES: dict[str, VJPRule] = {
    "det": from_partials(lambda g, y, a: (g * y.conj())[..., None, None] * xp.linalg.inv(a).H),
    "slogdet": from_partials(_slogdet),
    "inv": from_partials(lambda g, y, a: -y.H @ g @ y.H),
    "cholesky": from_partials(_cholesky),
    "solve": _solve,
    "eigh": from_partials(_eigh),
    "eigvalsh": from_partials(_eigvalsh),
    "eig": from_partials(_eig),
    "eigvals": from_partials(_eigvals),
    "qr": from_partials(_qr),
    "svd": from_partials(_svd),
    "svdvals": from_partials(_svdvals),
}
