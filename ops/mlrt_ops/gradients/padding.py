"""Gradient rules: padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core.gradient_rule import (
    SparseCotangent,
    Term,
    VJPRule,
    call,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    indices,
    moved,
    zeros,
)
from mlrt_ops.gradients.combinators import from_partials, linear
from mlrt_ops.gradients.indexing import take


def pad(at: int, g: Term, y: Term, x: Term, fill: Term, **given: Any) -> Term | None:
    if given["mode"] != "constant":
        return None if at else moved(lambda own: xp.pad(own, 0, **given), g, x)
    if at:
        return xp.sum(g * xp.pad(zeros(x), 1, **given))
    before = given["before"]
    starts = [before.flat()[axis] for axis in range(x.rank)] if isinstance(before, Term) else before
    return g[tuple(slice(n, n + x.length(axis)) for axis, n in enumerate(starts))]


def _tile(g: Term, y: Term, x: Term, reps: Sequence[int] | Term) -> Term:
    if isinstance(reps, Term):
        return moved(lambda own: xp.tile(own, reps=reps), g, x)
    pairs = zip(*((1,) * (y.rank - len(s)) + tuple(s) for s in (reps, x.shape)), strict=True)
    parted = g.reshape([size for pair in pairs for size in pair])
    return xp.sum(parted, axis=list(range(0, 2 * y.rank, 2))).reshape(x.shape)


def _repeat(g: Term, y: Term, x: Term, counts: Term, axis: int) -> Term | SparseCotangent:
    return take(g, y, x, xp.repeat(indices(x, x.shape[axis]), counts), axis)


def triangle(name: str) -> VJPRule:
    return from_partials(lambda g, y, x, k: call(name, g, k=k))


TILE = linear(_tile)
REPEAT = linear(_repeat)
