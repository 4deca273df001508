"""Gradient rules: reduction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import (
    SparseCotangent,
    Term,
    xp,
)
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.array_ops import (
    indices,
    inverse,
    known_axes,
)
from mlrt_ops.gradients.combinators import from_partials


def share(ufunc: str, item: Term, result: Term, over: Callable[[Term, str], Term]) -> Term:
    """The derivative by each item, where groups of them are combined into one result each.

    `over(f, ufunc)` combines `f` of the items likewise. It and `result` give each item its group's.
    """
    if ufunc == "multiply":
        is_zero = xp.equal(item, 0)
        safe = xp.where(is_zero, 1, item)
        others = over(item.like(is_zero), "add") - item.like(is_zero)
        # Another's zero stays a factor, so that there is a second derivative by it.
        nothing = xp.where(is_zero, item, 0)
        factor = xp.where(xp.equal(others, 1), over(nothing, "add") - nothing, 1)
        return xp.where(others < 2, factor * over(safe, "multiply") / safe, 0).conj()
    if ufunc in ("maximum", "minimum", "fmax", "fmin"):
        won = item.like(xp.equal(item, result))
        return won * inverse(over(won, "add"))
    if ufunc == "hypot":
        return item * inverse(result)
    if ufunc == "logaddexp":
        return xp.exp(item - result)
    if ufunc == "logaddexp2":
        return xp.exp2(item - result)
    raise RuleError(f"it has no gradient for {ufunc!r}")


BINCOUNT = from_partials(None, lambda g, y, bins, weights: xp.take(g, bins))


def _histogram(g: Term, y: Term, x: Term, edges: Term, weights: Term) -> Term:
    on_last_edge = xp.equal(x, edges[-1]).astype(dtypes.I64)
    return xp.take(g.padded(0, 1, 1), xp.searchsorted(edges, x, side="right") - on_last_edge)


HISTOGRAM = from_partials(None, None, _histogram)
Axes = Sequence[int] | Term | None


def _kept(reduced: Term, axis: Axes, keepdims: bool) -> Term:
    """So that it broadcasts against the operand."""
    if keepdims or axis is None:
        return reduced
    core = reduced.core
    return core if core.is_ranked and not core.rank else xp.expand_dims(reduced, axis=axis)


def _sum(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool) -> Term:
    return _kept(g, axis, keepdims).broadcast_like(x)


def _mean(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool) -> Term:
    if isinstance(axis, Term) or not x.is_ranked:
        count = y.like(x.count(), dtypes.I64) // xp.maximum(y.like(y.count(), dtypes.I64), 1)
    else:
        count = x.number(dims.product(x.shape[at] for at in known_axes(axis, x.rank)))
    # A narrow float may not hold the count.
    wide = dtypes.F32 if g.dtype.itemsize < 4 else g.dtype
    part = _kept(g, axis, keepdims).core.astype(wide) / g.like(count, wide)
    return g.like(part).broadcast_like(x)


def _extreme(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool, **given: Any) -> Term:
    won = xp.equal(x, _kept(y, axis, keepdims))
    ties = xp.sum(g.like(won), axis=axis, keepdims=True)
    return xp.where(won, _kept(g, axis, keepdims).core / ties, 0)


def _reduce(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool, ufunc: str) -> Any:
    if ufunc == "add":
        return _sum(g, y, x, axis, keepdims)
    if ufunc in ("maximum", "minimum", "fmax", "fmin"):
        return _extreme(g, y, x, axis, keepdims)
    axes = known_axes(axis, x.rank)
    others = [at for at in range(x.rank) if at not in axes]
    outer, inner = ([x.shape[at] for at in some] for some in (others, axes))

    def running(x: Term) -> Term:
        rows = xp.transpose(x, axes=[*others, *axes]).reshape([*outer, dims.product(inner)])
        return xp.sum(xp.accumulate(rows, axis=[-1], ufunc=ufunc)[..., -1:], axis=[-1])

    return x.emitter.pull(running, x, g.reshape(outer))


def _reduce_at(g: Term, y: Term, x: Term, starts: Term, axis: int, ufunc: str) -> SparseCotangent:
    axis, starts = axis % x.rank, starts.astype(dtypes.I64)
    ends = xp.concatenate(starts, starts.like(x.length(axis))[None])[1:]
    lengths = xp.maximum(ends - starts, 1)
    firsts = xp.cumsum(lengths) - lengths
    groups = xp.repeat(indices(x, starts.shape[0]), lengths)
    within = indices(x, groups.shape[0]) - xp.take(firsts, groups)
    places = xp.take(starts, groups) + within

    def spread(each: Term) -> Term:
        return xp.take(each, groups, axis=axis)

    def over(f: Term, ufunc: str) -> Term:
        return spread(xp.reduceat(f, firsts, axis=axis, ufunc=ufunc))

    g = spread(g)
    if ufunc == "subtract":
        g = xp.where((within > 0).reshape([-1, *[1] * (x.rank - 1 - axis)]), -g, g)
    elif ufunc != "add":
        g = g * share(ufunc, y.like(xp.take(x, places, axis=axis)), spread(y), over)
    key = ":, " * axis + "?"
    return SparseCotangent(
        lambda total: xp.setitem(total, x.like(g), places, key=key, combine="add")
    )


SUM = from_partials(_sum)
MEAN = from_partials(_mean)
EXTREME = from_partials(_extreme)
PROD = from_partials(functools.partial(_reduce, ufunc="multiply"))
REDUCE = from_partials(_reduce)
REDUCE_AT = from_partials(_reduce_at)
