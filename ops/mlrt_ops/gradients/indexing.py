"""VJP rules of gathers, scatters and sorts.

A gather's VJP is a scatter-add, and a scatter's VJP gathers. In an index expression (`key`), each
"?" is filled by the next index operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mlrt_ops.core import dtypes, index_expr
from mlrt_ops.core.dims import Shape
from mlrt_ops.core.gradient_rule import SparseCotangent, Term, axis_index, nn, xp
from mlrt_ops.gradients.combinators import from_partials, linear
from mlrt_ops.gradients.reduction import grouped_reduction_partials
from mlrt_ops.gradients.term_helpers import arange, gather_vjp, sum_to, zeros_like

# For the `combine` modes of a scatter that are not named after their ufunc.
_COMBINE_UFUNCS = {"max": "maximum", "min": "minimum"}


def _scatter_add(g: Term, key: str, *indices: Term) -> SparseCotangent:
    return SparseCotangent(lambda total: xp.setitem(total, g, *indices, key=key, combine="add"))


def take(g: Term, y: Term, x: Term, indices: Term, axis: int | None) -> Term | SparseCotangent:
    """The partial of `np.take` by `x`."""
    if axis is None:
        return gather_vjp(lambda source: xp.take(source, indices), g, x)
    return _scatter_add(g, index_expr.format_key(axis_index(axis, index_expr.HOLE)), indices)


def _slice(g: Term, y: Term, x: Term, **attributes: Any) -> Term | SparseCotangent:
    """Scatter `g` into the slice if an index expression can describe it, or else by element."""
    starts, ends, axes, steps = attributes.values()
    num_axes = next((len(v) for v in attributes.values() if isinstance(v, tuple)), None)
    is_dynamic = isinstance(axes, Term) or isinstance(steps, Term)
    if is_dynamic or min(steps or [1]) < 0 or num_axes is None or not x.is_ranked:
        return gather_vjp(lambda source: nn.slice(source, **attributes), g, x)
    key, dynamic_bounds = [slice(None)] * x.rank, []

    def static_bound(bounds: Sequence[int] | Term, index: int) -> Any:
        """Return `bounds[index]`, or a hole for it if it is known only at run time."""
        if not isinstance(bounds, Term):
            return bounds[index]
        dynamic_bounds.append(bounds.ravel()[index])
        return index_expr.HOLE

    # The operands that fill the holes must be in the order of the axes.
    sliced_axes = enumerate(axes or range(num_axes))
    for axis, index in sorted((axis % x.rank, index) for index, axis in sliced_axes):
        start, end = static_bound(starts, index), static_bound(ends, index)
        key[axis] = slice(start, end, steps[index] if steps else None)
    return _scatter_add(g, index_expr.format_key(key), *dynamic_bounds)


def _take_along(g: Term, y: Term, x: Term, indices: Term, **attributes: Any) -> SparseCotangent:
    return SparseCotangent(
        lambda total: xp.put_along_axis(total, indices, g, combine="add", **attributes)
    )


def _diagonal(g: Term, y: Term, x: Term, offset: int) -> SparseCotangent:
    indices = arange(x, y.shape[-1])
    return _scatter_add(g, "..., ?, ?", indices + max(-offset, 0), indices + max(offset, 0))


TAKE = linear(take)
SLICE = linear(_slice)
GETITEM = linear(lambda g, y, x, *indices, key: _scatter_add(g, key, *indices))
TAKE_ALONG = linear(_take_along)
DIAGONAL = linear(_diagonal)


@attrs.frozen
class _Scatter:
    """The primal op `y = write(x, values, combine)`, whichever way it is indexed."""

    y: Term
    x: Term
    values: Term
    combine: str
    read: Callable[[Term], Term]  # Gathers the indexed elements from an array shaped like `x`.
    write: Callable[[Term, Term, str], Term]
    may_repeat: bool  # Whether two values may go to the same element.

    def target_cotangent(self, g: Term) -> Term:
        if self.combine == "set":
            return self.write(g, g.coerce(0), "set")
        if self.combine in ("add", "subtract"):
            return g
        partials, num_target, _ = self._reduction_partials()
        return g * partials[:num_target].reshape(self.x.shape)

    def values_cotangent(self, g: Term) -> Term:
        cotangent = self.read(g)
        if self.combine == "subtract":
            cotangent = -cotangent
        elif self.combine == "set" and self.may_repeat:
            # Only the last write to an element counts. Writing serial numbers shows which that is.
            serials = arange(g, cotangent.size()).reshape(cotangent.shape)
            zeros = xp.full(g.coerce(0, dtypes.I64), shape=self.x.shape)
            last_serials = self.write(zeros, serials, "set")
            cotangent = xp.where(xp.equal(self.read(last_serials), serials), cotangent, 0)
        elif self.combine not in ("set", "add"):
            partials, num_target, indexed_shape = self._reduction_partials()
            cotangent = cotangent * partials[num_target:].reshape(indexed_shape)
        leading_ones = (1,) * (self.values.rank - cotangent.rank)
        return sum_to(cotangent.reshape((*leading_ones, *cotangent.shape)), self.values)

    def _reduction_partials(self) -> tuple[Term, Any, Shape]:
        """View the scatter as a reduction: each element of `x`, with the values written to it.

        Returns a vector of the partial derivatives by the elements of `x` and then by the written
        values, the number of the former, and the shape of the latter.
        """
        x, values = self.x, self.values
        num_target = x.size()
        destinations = self.read(arange(x, x.size()).reshape(x.shape))
        groups = xp.concatenate(arange(x, num_target), destinations.ravel())
        values = values.reshape(values.shape[max(0, values.rank - destinations.rank) :])
        items = xp.concatenate(x.ravel(), values.broadcast_like(destinations).ravel())

        def reduce_groups(per_item: Term, ufunc: str) -> Term:
            identity = xp.full(per_item.coerce(1 if ufunc == "multiply" else 0), shape=[num_target])
            return xp.take(xp.setitem(identity, per_item, groups, key="?", combine=ufunc), groups)

        ufunc = _COMBINE_UFUNCS.get(self.combine, self.combine)
        partials = grouped_reduction_partials(ufunc, items, xp.take(self.y, groups), reduce_groups)
        return partials, num_target, destinations.shape


def setitem(
    position: int, g: Term, y: Term, x: Term, values: Term, *indices: Term, key: str, combine: str
) -> Term:
    def write(target: Term, updates: Term, combine: str) -> Term:
        return xp.setitem(target, updates, *indices, key=key, combine=combine)

    def read(source: Term) -> Term:
        return xp.getitem(source, *indices, key=key)

    may_repeat = any(index.dtype != dtypes.BOOL and index.rank for index in indices)
    scatter = _Scatter(y, x, values, combine, read, write, may_repeat)
    return scatter.values_cotangent(g) if position == 1 else scatter.target_cotangent(g)


def put_along(
    position: int,
    g: Term,
    y: Term,
    x: Term,
    indices: Term,
    values: Term,
    combine: str,
    **attributes: Any,
) -> Term:
    def write(target: Term, updates: Term, combine: str) -> Term:
        return xp.put_along_axis(target, indices, updates, combine=combine, **attributes)

    def read(source: Term) -> Term:
        return xp.take_along_axis(source, indices, **attributes)

    scatter = _Scatter(y, x, values, combine, read, write, may_repeat=True)
    return scatter.values_cotangent(g) if position == 2 else scatter.target_cotangent(g)


def _sort(g: Term, y: Term, x: Term, axis: int, **attributes: Any) -> Term:
    """The partial of `sort` and of `partition`, which moves `g` back to the original order."""
    if "kth" in attributes:  # A partition's order is unspecified, so `g` is put in sorted order.
        g = xp.take_along_axis(g, xp.argsort(y, axis=axis), axis=axis)
    return xp.put_along_axis(zeros_like(x), xp.argsort(x, axis=axis), g, axis=axis)


def _unique(g: Term, y: Term, x: Term, part: str, **attributes: Any) -> Term | SparseCotangent:
    """The partial of `np.unique`. The first of several equal elements gets the whole cotangent."""
    return take(g, y, x, xp.unique(x, part="index", **attributes), attributes["axis"])


SORT = from_partials(_sort)
UNIQUE = from_partials(_unique)
