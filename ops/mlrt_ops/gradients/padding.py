"""VJP rules of the kernels that pad, tile, repeat and mask arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlrt_ops.core.gradient_rule import SparseCotangent, Term, VJPRule, call_kernel, xp
from mlrt_ops.gradients.combinators import from_partials, linear
from mlrt_ops.gradients.indexing import take
from mlrt_ops.gradients.term_helpers import arange, gather_vjp, zeros_like


def pad(position: int, g: Term, y: Term, x: Term, fill: Term, **attributes: Any) -> Term | None:
    if attributes["mode"] != "constant":  # The border repeats elements of `x`; `fill` is unused.
        if position == 1:
            return None
        return gather_vjp(lambda indices: xp.pad(indices, 0, **attributes), g, x)
    if position == 1:
        return xp.sum(g * xp.pad(zeros_like(x), 1, **attributes))
    starts = before = attributes["before"]
    if isinstance(before, Term):
        starts = [before.ravel()[axis] for axis in range(x.rank)]
    return g[tuple(slice(start, start + x.length(axis)) for axis, start in enumerate(starts))]


def _tile(g: Term, y: Term, x: Term, reps: Sequence[int] | Term) -> Term:
    """Split each axis of `g` into (repetition, size), and sum over the repetitions."""
    if isinstance(reps, Term):
        return gather_vjp(lambda indices: xp.tile(indices, reps=reps), g, x)
    full_reps = (1,) * (y.rank - len(reps)) + tuple(reps)
    full_shape = (1,) * (y.rank - x.rank) + tuple(x.shape)
    tiles = g.reshape([size for pair in zip(full_reps, full_shape, strict=True) for size in pair])
    return xp.sum(tiles, axis=list(range(0, 2 * y.rank, 2))).reshape(x.shape)


def _repeat(g: Term, y: Term, x: Term, counts: Term, axis: int) -> Term | SparseCotangent:
    return take(g, y, x, xp.repeat(arange(x, x.shape[axis]), counts), axis)


def triangle(kernel_name: str) -> VJPRule:
    """The rule of `np.tril` or `np.triu`, which masks `g` in the same way."""
    return from_partials(lambda g, y, x, k: call_kernel(kernel_name, g, k=k))


TILE = linear(_tile)
REPEAT = linear(_repeat)
