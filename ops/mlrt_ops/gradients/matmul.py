"""Gradient rules: matmul."""

from __future__ import annotations

from mlrt_ops.core import dims
from mlrt_ops.core.gradient_rule import (
    Term,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    sum_to,
)
from mlrt_ops.gradients.combinators import holomorphic


def _rows(x: Term) -> Term:
    height = dims.product(x.shape[:-1]) if x.is_ranked else xp.prod(xp.shape(x)[:-1])
    return x.reshape([height, x.shape[-1] if x.is_ranked else x.length(-1)])


def _matmul(at: int, g: Term, y: Term, a: Term, b: Term) -> Term:
    a, b = y.like(a), y.like(b)
    if b.rank == 1:
        return g[..., None] * b if at == 0 else g.flat() @ _rows(a)
    if b.rank == 2:  # One product over the whole stack, and not a stack of products to add up.
        return _rows(a).T @ _rows(g) if at else g @ b.T
    if a.rank == 1:
        return a[:, None] * g[..., None, :] if at else sum_to((b @ g[..., None])[..., 0], a)
    if at == 0:
        return sum_to(g @ b.T, a, (*y.shape[:-1], a.shape[-1]))
    return sum_to(a.T @ g, b, (*y.shape[:-2], *b.shape[-2:]))


MATMUL = holomorphic(_matmul)
