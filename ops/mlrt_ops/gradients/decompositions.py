"""Rules of the LAPACK kernels. A decomposition's result has its factors flattened and joined.

Where a factor is not unique (vectors of equal values, the phase of a complex vector, the extra
columns of a complete factor), the gradient is right for whatever does not depend on the choice.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.gradient_rule import (
    Term,
    VJPRule,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    eye,
    indices,
    inverse,
    least,
    sum_to,
    zeros,
)
from mlrt_ops.gradients.combinators import from_partials


def _factors(packed: Term, shapes: Sequence[Shape]) -> list[Term]:
    start: Dim = 0
    result = []
    for shape in shapes:
        end = start + dims.product(shape)
        result.append(packed[..., start:end].reshape([*packed.shape[:-1], *shape]))
        start = end
    return result


def _sides(a: Term) -> tuple[Dim, Dim, Dim]:
    m, n = a.shape[-2:]
    if (k := dims.least(m, n)) is dims.UNKNOWN:
        (k,) = indices(a, least(a.length(-2), a.length(-1))).shape  # Which gives it a symbol.
    return m, n, k


def _real(x: Term) -> Term:
    return x.like(xp.real(x)) if x.is_complex else x


def _diagonal(values: Term) -> Term:
    return xp.where(eye(values, values.shape[-1]), values[..., None], 0)


def _gaps(values: Term) -> Term:
    """`1 / (values[j] - values[i])`, but 0 between equal ones."""
    return inverse(values[..., None, :] - values[..., None])


def _of_triangle(g: Term, lower: bool) -> Term:
    """From the gradient of a Hermitian matrix, that of the triangle which stands for it."""
    both = g + g.H
    strict = xp.tril(both, k=[-1]) if lower else xp.triu(both, k=[1])
    return xp.where(eye(g, g.shape[-1]), _real(g), strict)


def _over(a: Term, b: Term) -> Term:
    """`a @ inv(b)`."""
    return xp.linalg.solve(b.T, a.T).T


def _slogdet(g: Term, y: Term, a: Term) -> Term:
    scale = _real(g[..., 1])
    if a.is_complex:
        scale = scale + a.like(xp.imag(g[..., 0] * y[..., 0].conj())) * 1j
    return scale[..., None, None] * xp.linalg.inv(a).H


def _solve(at: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        g, y = g[..., None], y[..., None]
    found = xp.linalg.solve(a.H, g)
    if at:
        return sum_to(found[..., 0] if b.rank == 1 else found, b)
    return sum_to(-found @ y.H, a)


def _cholesky(g: Term, y: Term, a: Term, upper: bool) -> Term:
    g, y = (g.H, y.H) if upper else (g, y)
    inner = xp.tril(y.H @ xp.tril(g))
    inner = xp.where(eye(a, a.shape[-1]), inner * 0.5, inner)
    return _of_triangle(_over(xp.linalg.solve(y.H, inner), y), not upper)


def _eigh(g: Term, y: Term, a: Term, UPLO: str) -> Term:
    n = a.shape[-1]
    (values, v), (g_values, g_v) = (_factors(x, [(n,), (n, n)]) for x in (y, g))
    inner = _diagonal(_real(g_values)) + (v.H @ g_v) * _gaps(values)
    return _of_triangle(v @ inner @ v.H, UPLO == "L")


def _eigvalsh(g: Term, y: Term, a: Term, UPLO: str) -> Term:
    n = a.shape[-1]
    v = _factors(xp.linalg.eigh(a, UPLO=UPLO), [(n,), (n, n)])[1]
    return _of_triangle((v * g[..., None, :]) @ v.H, UPLO == "L")


def _eig(g: Term, y: Term, a: Term) -> Term:
    n = a.shape[-1]
    (values, v), (g_values, g_v) = (_factors(x, [(n,), (n, n)]) for x in (y, g))
    # LAPACK gives each vector a length of 1, and turns it so that its largest element is real.
    along = xp.sum(v.conj() * g_v, axis=[-2], keepdims=True)
    largest = xp.equal(indices(a, n)[:, None], xp.argmax(xp.absolute(v), axis=-2, keepdims=True))
    turning = xp.where(largest, (along - _real(along)) * inverse(v), 0)
    inner = (v.H @ (g_v - v * _real(along) - turning)) * _gaps(values).conj()
    return xp.linalg.solve(v.H, (inner + _diagonal(g_values)) @ v.H)


def _eigvals(g: Term, y: Term, a: Term) -> Term:
    n = a.shape[-1]
    values, v = _factors(xp.linalg.eig(a), [(n,), (n, n)])
    # The two kernels need not give the values in one order.
    own = xp.argmin(xp.absolute(values[..., None] - y[..., None, :]), axis=-1)
    near = xp.absolute(values - y) <= xp.absolute(values - xp.take_along_axis(y, own))
    matched = xp.where(near, g, xp.take_along_axis(g, own))
    return xp.linalg.solve(v.H, matched[..., None] * v.H)


def _reduced(full: Term, g: Term, k: Dim) -> tuple[Term, Term]:
    """The first `k` columns, and their gradient. The rest matter as they stay orthogonal."""
    if full.shape[-1] == k:
        return full, g
    first, rest = (full.part(-1, *bounds) for bounds in ((None, k), (k, None)))
    first = first.reshape([*full.shape[:-1], k])
    return first, g.part(-1, stop=k) - rest @ (g.part(-1, k).H @ first)


def _qr(g: Term, y: Term, a: Term, mode: str) -> Term:
    m, n, k = _sides(a)
    if mode == "r":
        q, r = _factors(xp.linalg.qr(a), [(m, k), (k, n)])
        g_q, g_r = zeros(q), g.reshape(r.shape)
    else:
        inner = m if mode == "complete" else k
        (q, r), (g_q, g_r) = (_factors(x, [(m, inner), (inner, n)]) for x in (y, g))
        (q, g_q), r, g_r = _reduced(q, g_q, k), r.part(-2, stop=k), g_r.part(-2, stop=k)
    if k != n:  # The columns beyond the square part are only turned.
        g_rest = g_r.part(-1, k)
        g_q = g_q + a.part(-1, k) @ g_rest.H
    r, g_r = r.part(-1, stop=k), xp.triu(g_r.part(-1, stop=k))
    middle = r @ g_r.H - g_q.H @ q
    below = xp.tril(middle, k=[-1])
    found = _over(g_q + q @ xp.where(eye(a, k), _real(middle), below + below.H), r.H)
    return found if k == n else xp.concatenate(found, q @ g_rest, axis=-1)


def _svd(g: Term, y: Term, a: Term, full_matrices: bool) -> Term:
    m, n, k = _sides(a)
    shapes: Any = [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]
    (u, s, vh), (g_u, g_s, g_vh) = (_factors(x, shapes) for x in (y, g))
    (u, g_u), (v, g_v) = _reduced(u, g_u, k), _reduced(vh.H, g_vh.H, k)
    left, right, rows, columns = u.H @ g_u, v.H @ g_v, s[..., None], s[..., None, :]
    inner = _gaps(s * s) * ((left - left.H) * columns + rows * (right - right.H))
    inner = inner + _diagonal(_real(g_s))
    if a.is_complex:
        inner = inner + xp.where(eye(a, k), (left - left.H) * inverse(2 * rows), 0)
    found = u @ inner
    if m != k:
        found = found + (g_u - u @ left) * inverse(columns)
    found = found @ v.H
    return found if n == k else found + u @ ((g_v - v @ right) * inverse(columns)).H


def _thin_svd(a: Term) -> list[Term]:
    m, n, k = _sides(a)
    return _factors(xp.linalg.svd(a, full_matrices=False), [(m, k), (k,), (k, n)])


def _svdvals(g: Term, y: Term, a: Term) -> Term:
    u, _, vh = _thin_svd(a)
    return (u * g[..., None, :]) @ vh


def least_squares(at: int, g: Term, y: Term, a: Term, b: Term, rcond: Term) -> Term | None:
    if at == 2:
        return None
    a, b = y.like(a), y.like(b)
    (_, n, k), count = _sides(a), b.shape[1]
    shapes: Any = [(n, count), (count,), (), (k,)]
    (x, _, rank, _), (g_x, g_residuals, _, g_singular) = (_factors(t, shapes) for t in (y, g))
    u, s, vh = _thin_svd(a)
    rank = rank.astype(dtypes.F64)
    pseudo = (vh.H * xp.where(indices(a, k) < rank, inverse(s), 0)) @ u.H
    residual, through = b - a @ x, pseudo.H @ g_x
    is_given = xp.equal(rank, a.length(1)) & (rank < a.length(0))
    g_b = through + xp.where(is_given, residual * _real(g_residuals) * 2, 0)
    if at:
        return g_b
    unseen = g_x - pseudo @ (a @ g_x)
    found = residual @ (pseudo @ through).H + (pseudo.H @ x) @ unseen.H - g_b @ x.H
    return found + (u * _real(g_singular)) @ vh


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
