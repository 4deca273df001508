"""Gradient rules: indexing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlrt_ops.core import dtypes, index_expr
from mlrt_ops.core.gradient_rule import (
    SparseCotangent,
    Term,
    along,
    nn,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    indices,
    moved,
    sum_to,
    zeros,
)
from mlrt_ops.gradients.combinators import from_partials, linear
from mlrt_ops.gradients.reduction import share

_UFUNCS = {"max": "maximum", "min": "minimum"}


def _added(g: Term, key: str, *places: Term) -> SparseCotangent:
    return SparseCotangent(lambda total: xp.setitem(total, g, *places, key=key, combine="add"))


def take(g: Term, y: Term, x: Term, places: Term, axis: int | None) -> Term | SparseCotangent:
    if axis is None:
        return moved(lambda own: xp.take(own, places), g, x)
    return _added(g, index_expr.spell(along(axis, index_expr.HOLE)), places)


def _slice(g: Term, y: Term, x: Term, **given: Any) -> Term | SparseCotangent:
    starts, ends, axes, steps = given.values()
    if isinstance(axes, Term) or isinstance(steps, Term) or min(steps or [1]) < 0:
        return moved(lambda own: nn.slice(own, **given), g, x)
    bounds = next((len(each) for each in given.values() if isinstance(each, tuple)), None)
    if bounds is None or not x.is_ranked:
        return moved(lambda own: nn.slice(own, **given), g, x)
    key, places = [slice(None)] * x.rank, []
    for axis, at in sorted((a % x.rank, at) for at, a in enumerate(axes or range(bounds))):
        pair = [side.flat()[at] if isinstance(side, Term) else side[at] for side in (starts, ends)]
        places += [bound for bound in pair if isinstance(bound, Term)]
        start, end = (index_expr.HOLE if isinstance(bound, Term) else bound for bound in pair)
        key[axis] = slice(start, end, steps and steps[at])
    return _added(g, index_expr.spell(key), *places)


def _take_along(g: Term, y: Term, x: Term, places: Term, **given: Any) -> SparseCotangent:
    return SparseCotangent(
        lambda total: xp.put_along_axis(total, places, g, combine="add", **given)
    )


TAKE = linear(take)
SLICE = linear(_slice)
GETITEM = linear(lambda g, y, x, *places, key: _added(g, key, *places))
TAKE_ALONG = linear(_take_along)


def _written(
    of_values: bool,
    g: Term,
    y: Term,
    x: Term,
    values: Term,
    read: Callable[[Term], Term],
    write: Callable[[Term, Term, str], Term],
    combine: str,
    may_repeat: bool,
) -> Term:
    """The gradient of the target or of the values. `read` and `write` apply the key."""
    if not of_values and combine in ("set", "add", "subtract"):
        return write(g, g.like(0), "set") if combine == "set" else g
    picked = read(g)
    if combine == "subtract":
        picked = -picked
    elif combine == "set" and may_repeat:  # Only the last write to a place counts.
        turns = indices(g, picked.count()).reshape(picked.shape)
        last = write(xp.full(g.like(0, dtypes.I64), shape=x.shape), turns, "set")
        picked = xp.where(xp.equal(read(last), turns), picked, 0)
    elif combine not in ("set", "add"):
        count, flat = x.count(), read(indices(x, x.count()).reshape(x.shape))
        groups = xp.concatenate(indices(x, count), flat.flat())
        spread = values.reshape(values.shape[max(0, values.rank - flat.rank) :])
        items = xp.concatenate(x.flat(), spread.broadcast_like(flat).flat())

        def over(f: Term, ufunc: str) -> Term:
            start = xp.full(f.like(ufunc == "multiply"), shape=[count])
            return xp.take(xp.setitem(start, f, groups, key="?", combine=ufunc), groups)

        shares = share(_UFUNCS.get(combine, combine), items, xp.take(y, groups), over)
        if not of_values:
            return g * shares[:count].reshape(x.shape)
        picked = picked * shares[count:].reshape(flat.shape)
    extra = (1,) * (values.rank - picked.rank)
    return sum_to(picked.reshape((*extra, *picked.shape)), values)


def setitem(
    at: int, g: Term, y: Term, x: Term, values: Term, *places: Term, key: str, combine: str
) -> Term:
    def write(target: Term, new: Term, combine: str) -> Term:
        return xp.setitem(target, new, *places, key=key, combine=combine)

    def read(source: Term) -> Term:
        return xp.getitem(source, *places, key=key)

    may_repeat = any(place.dtype != dtypes.BOOL and place.rank for place in places)
    return _written(at == 1, g, y, x, values, read, write, combine, may_repeat)


def put_along(
    at: int, g: Term, y: Term, x: Term, places: Term, values: Term, combine: str, **given: Any
) -> Term:
    def write(target: Term, new: Term, combine: str) -> Term:
        return xp.put_along_axis(target, places, new, combine=combine, **given)

    def read(source: Term) -> Term:
        return xp.take_along_axis(source, places, **given)

    return _written(at == 2, g, y, x, values, read, write, combine, True)


def _diagonal(g: Term, y: Term, x: Term, offset: int) -> SparseCotangent:
    steps = indices(x, y.shape[-1])
    return _added(g, "..., ?, ?", steps + max(-offset, 0), steps + max(offset, 0))


def _reordered(g: Term, y: Term, x: Term, axis: int, **given: Any) -> Term:
    if "kth" in given:  # The order within the parts is NumPy's own, so sorting matches them up.
        g = xp.take_along_axis(g, xp.argsort(y, axis=axis), axis=axis)
    return xp.put_along_axis(zeros(x), xp.argsort(x, axis=axis), g, axis=axis)


def _unique(g: Term, y: Term, x: Term, part: str, **given: Any) -> Term | SparseCotangent:
    return take(g, y, x, xp.unique(x, part="index", **given), given["axis"])


DIAGONAL = linear(_diagonal)
SORT = from_partials(_reordered)
UNIQUE = from_partials(_unique)
