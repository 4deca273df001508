"""Rules of reductions and running totals."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes
from mlrt_ops.gradients.common import each, fitted, holomorphic, indices, known_axes, share, zeros
from mlrt_ops.gradients.elementwise import UFUNCS
from mlrt_ops.gradients.terms import Rule, Term, Update, rt, xp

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


def _backwards(x: Term, axis: int) -> Term:
    return x.part(axis, step=-1)


def _delayed(x: Term, axis: int) -> Term:
    """Each element one place later, after a zero."""
    return x.padded(axis, 1, 0).part(axis, stop=x.shape[axis])


def _recurred_backwards(factors: Term, g: Term, axis: int) -> Term:
    """`total[t] = g[t] + factors[t + 1] * total[t + 1]`."""
    delayed = _delayed(_backwards(factors, axis), axis)
    return _backwards(rt.recur(delayed, _backwards(g, axis), axis=axis), axis)


def _recur(at: int, g: Term, y: Term, factors: Term, terms: Term, axis: int) -> Term:
    total = _recurred_backwards(factors, g, axis)
    return total if at else total * _delayed(y, axis)


def _accumulate(g: Term, y: Term, x: Term, axis: Axes, ufunc: str) -> Term | None:
    (along,) = known_axes(axis, x.rank)
    if ufunc == "add":
        return _backwards(xp.cumsum(_backwards(g, along), axis=[along]), along)
    rule = UFUNCS[ufunc]
    steps = y.part(along, 1), y.part(along, stop=-1), y.like(x).part(along, 1)
    shape = [*x.shape[:along], *steps[0].shape[along:]]
    result, *pair = (step.reshape(shape) for step in steps)  # So that they are known to be alike.

    def slopes(at: int, first: int) -> Term:
        found: Any = rule(at, zeros(result) + 1, result, *pair) if callable(rule) else None
        later = zeros(result) if found is None else found
        before = [int(axis == along) for axis in range(x.rank)]
        whole = xp.pad(later, first, before=before, after=[0] * x.rank)
        return fitted(whole, along, x.shape[along])

    return _recurred_backwards(slopes(0, 0), g, along) * slopes(1, 1)


def scan(ufunc: str) -> Rule:
    return each(functools.partial(_accumulate, ufunc=ufunc))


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


def _reduce_at(g: Term, y: Term, x: Term, starts: Term, axis: int, ufunc: str) -> Update:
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
    return Update(lambda total: xp.setitem(total, x.like(g), places, key=key, combine="add"))


SUM = each(_sum)
MEAN = each(_mean)
EXTREME = each(_extreme)
PROD = each(functools.partial(_reduce, ufunc="multiply"))
REDUCE = each(_reduce)
ACCUMULATE = each(_accumulate)
REDUCE_AT = each(_reduce_at)
RECUR = holomorphic(_recur)
