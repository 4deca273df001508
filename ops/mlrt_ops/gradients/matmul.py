"""The VJP rule of `np.matmul`."""

from __future__ import annotations

from mlrt_ops.core import dims
from mlrt_ops.core.gradient_rule import Term, xp
from mlrt_ops.gradients.combinators import holomorphic
from mlrt_ops.gradients.term_helpers import sum_to


def _as_matrix(x: Term) -> Term:
    """Merge all axes but the last."""
    if x.is_ranked:
        return x.reshape([dims.product(x.shape[:-1]), x.shape[-1]])
    return x.reshape([xp.prod(xp.shape(x)[:-1]), x.length(-1)])


def _left_cotangent(g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        return g[..., None] * b
    if b.rank == 2:
        return g @ b.T
    if a.rank == 1:
        return sum_to((b @ g[..., None])[..., 0], a)
    return sum_to(g @ b.T, a, (*y.shape[:-1], a.shape[-1]))


def _right_cotangent(g: Term, y: Term, a: Term, b: Term) -> Term:
    if b.rank == 1:
        return g.ravel() @ _as_matrix(a)
    if b.rank == 2:  # One matmul over the whole batch, instead of a batch of results to sum.
        return _as_matrix(a).T @ _as_matrix(g)
    if a.rank == 1:
        return a[:, None] * g[..., None, :]
    return sum_to(a.T @ g, b, (*y.shape[:-2], *b.shape[-2:]))


def _matmul(position: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    partial = _left_cotangent if position == 0 else _right_cotangent
    return partial(g, y, y.coerce(a), y.coerce(b))


MATMUL = holomorphic(_matmul)
