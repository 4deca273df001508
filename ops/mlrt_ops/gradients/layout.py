"""Rules of the kernels that move, repeat and select elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import dims, dtypes, index_expr
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.common import (
    each,
    indices,
    linear,
    moved,
    moves,
    share,
    sum_to,
    zeros,
)
from mlrt_ops.gradients.terms import Refused, Rule, Term, Update, along, call, nn, xp

_UFUNCS = {"max": "maximum", "min": "minimum"}
_BITS = "it reads the bits of floats as another kind of number"


def _reshaped(g: Term, y: Term, x: Term, **given: Any) -> Term:
    is_uniform = g.core.is_ranked and not g.core.rank
    return g.core.broadcast_like(x) if is_uniform else g.reshape(x.extent)


def _transposed(g: Term, y: Term, x: Term, axes: Sequence[int] | None) -> Term:
    order = axes and np.argsort([axis % len(axes) for axis in axes]).tolist()
    return xp.transpose(g, axes=order)


RESHAPE = linear(_reshaped)
TRANSPOSE = linear(_transposed)
BROADCAST = linear(lambda g, y, x, shape: sum_to(g, x, y.shape if y.is_ranked else None))
FULL = each(lambda g, y, fill, shape: xp.sum(g))
ARANGE = each(
    lambda g, *_: xp.sum(g), None, lambda g, y, *_: xp.sum(g * g.like(indices(g, y.shape[0])))
)


def concatenate(at: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    sizes = [part.shape[axis] if part.is_ranked else dims.UNKNOWN for part in parts[: at + 1]]
    end: Any = dims.total(sizes)
    if end is not dims.UNKNOWN:
        return g.part(axis, end - sizes[-1], end)
    end = sum(part.length(axis) for part in parts[: at + 1])
    return g.part(axis, end - parts[at].length(axis), end)


def stack(at: int, g: Term, y: Term, *parts: Term, axis: int) -> Term:
    return g[along(axis, at)]


def _added(g: Term, key: str, *places: Term) -> Update:
    return Update(lambda total: xp.setitem(total, g, *places, key=key, combine="add"))


def _take(g: Term, y: Term, x: Term, places: Term, axis: int | None) -> Term | Update:
    if axis is None:
        return moved(lambda own: xp.take(own, places), g, x)
    return _added(g, index_expr.spell(along(axis, index_expr.HOLE)), places)


def _slice(g: Term, y: Term, x: Term, **given: Any) -> Term | Update:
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


def _take_along(g: Term, y: Term, x: Term, places: Term, **given: Any) -> Update:
    return Update(lambda total: xp.put_along_axis(total, places, g, combine="add", **given))


TAKE = linear(_take)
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


def _repeat(g: Term, y: Term, x: Term, counts: Term, axis: int) -> Term | Update:
    return _take(g, y, x, xp.repeat(indices(x, x.shape[axis]), counts), axis)


def triangle(name: str) -> Rule:
    return each(lambda g, y, x, k: call(name, g, k=k))


def _diagonal(g: Term, y: Term, x: Term, offset: int) -> Update:
    steps = indices(x, y.shape[-1])
    return _added(g, "..., ?, ?", steps + max(-offset, 0), steps + max(offset, 0))


def _view(g: Term, y: Term, x: Term, dtype: dtypes.DType) -> Term:
    if dtypes.real_part(x.dtype) != dtypes.real_part(dtype):
        raise RuleError(_BITS)
    return xp.view(g, dtype=x.dtype)


def _reordered(g: Term, y: Term, x: Term, axis: int, **given: Any) -> Term:
    if "kth" in given:  # The order within the parts is NumPy's own, so sorting matches them up.
        g = xp.take_along_axis(g, xp.argsort(y, axis=axis), axis=axis)
    return xp.put_along_axis(zeros(x), xp.argsort(x, axis=axis), g, axis=axis)


def _unique(g: Term, y: Term, x: Term, part: str, **given: Any) -> Term | Update:
    return _take(g, y, x, xp.unique(x, part="index", **given), given["axis"])


TILE = linear(_tile)
REPEAT = linear(_repeat)
DIAGONAL = linear(_diagonal)
WINDOWS = moves("np.sliding_window_view")
VIEW = Refused(_BITS, unless=each(_view))
REORDERED = each(_reordered)
UNIQUE = each(_unique)
BINCOUNT = each(None, lambda g, y, bins, weights: xp.take(g, bins))
