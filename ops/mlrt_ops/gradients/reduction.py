"""VJP rules of reductions: over axes, over segments (`reduceat`) and into bins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes
from mlrt_ops.core.gradient_rule import CompositeVJP, SparseCotangent, Term, xp
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import arange, safe_reciprocal, static_axes

Axes = Sequence[int] | Term | None

_EXTREMUM_UFUNCS = ("maximum", "minimum", "fmax", "fmin")


def _restore_axes(reduced: Term, axis: Axes, keepdims: bool) -> Term:
    """Make a reduction's result, or its cotangent, broadcast against the operand."""
    if keepdims or axis is None:
        return reduced
    return reduced.unbroadcast if reduced.is_uniform else xp.expand_dims(reduced, axis=axis)


def _sum(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool) -> Term:
    return _restore_axes(g, axis, keepdims).broadcast_like(x)


def _mean(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool) -> Term:
    if isinstance(axis, Term) or not x.is_ranked:
        count = y.coerce(x.size(), dtypes.I64) // xp.maximum(y.coerce(y.size(), dtypes.I64), 1)
    else:
        count = x.dim_value(dims.product(x.shape[index] for index in static_axes(axis, x.rank)))
    # A float16 may not hold the count.
    wide_dtype = dtypes.F32 if g.dtype.itemsize < 4 else g.dtype
    wide_g = _restore_axes(g, axis, keepdims).unbroadcast.astype(wide_dtype)
    return g.coerce(wide_g / g.coerce(count, wide_dtype)).broadcast_like(x)


def _extremum(g: Term, y: Term, x: Term, axis: Axes, keepdims: bool, **attributes: Any) -> Term:
    """The partial of max and min. Elements that tie share the cotangent evenly."""
    is_extremum = xp.equal(x, _restore_axes(y, axis, keepdims))
    num_ties = xp.sum(g.coerce(is_extremum), axis=axis, keepdims=True)
    return xp.where(is_extremum, _restore_axes(g, axis, keepdims).unbroadcast / num_ties, 0)


def _reduce(
    g: Term, y: Term, x: Term, axis: Axes, keepdims: bool, ufunc: str
) -> Term | CompositeVJP:
    """The partial of `ufunc.reduce`. In general, that is the last element of `ufunc.accumulate`."""
    if ufunc == "add":
        return _sum(g, y, x, axis, keepdims)
    if ufunc in _EXTREMUM_UFUNCS:
        return _extremum(g, y, x, axis, keepdims)
    reduced_axes = static_axes(axis, x.rank)
    other_axes = [index for index in range(x.rank) if index not in reduced_axes]
    result_shape = [x.shape[index] for index in other_axes]
    row_length = dims.product([x.shape[index] for index in reduced_axes])

    def reduce_by_scan(x: Term) -> Term:
        rows = xp.transpose(x, axes=[*other_axes, *reduced_axes])
        scanned = xp.accumulate(rows.reshape([*result_shape, row_length]), axis=[-1], ufunc=ufunc)
        return xp.sum(scanned[..., -1:], axis=[-1])  # Unlike `[..., -1]`, this allows empty rows.

    return CompositeVJP(reduce_by_scan, x, g.reshape(result_shape))


def grouped_reduction_partials(
    ufunc: str, items: Term, results: Term, reduce_groups: Callable[[Term, str], Term]
) -> Term:
    """The derivative of each group's result by each of its items, where `ufunc` reduces the groups.

    `results` has, for each item, the result of the item's group. `reduce_groups(values, ufunc)`
    reduces other per-item values by the same groups, and likewise returns a result for each item.
    """
    if ufunc == "multiply":  # The product of the group's other items, without dividing by zero.
        is_zero = xp.equal(items, 0)
        nonzero = xp.where(is_zero, 1, items)
        other_zeros = reduce_groups(items.coerce(is_zero), "add") - items.coerce(is_zero)
        # A single other zero stays in the product as a factor, to keep the second derivative by it.
        zero_items = xp.where(is_zero, items, 0)
        zero_factor = xp.where(
            xp.equal(other_zeros, 1), reduce_groups(zero_items, "add") - zero_items, 1
        )
        return xp.where(
            other_zeros < 2, zero_factor * reduce_groups(nonzero, "multiply") / nonzero, 0
        ).conj()
    if ufunc in _EXTREMUM_UFUNCS:
        is_extremum = items.coerce(xp.equal(items, results))
        return is_extremum * safe_reciprocal(reduce_groups(is_extremum, "add"))
    if ufunc == "hypot":
        return items * safe_reciprocal(results)
    if ufunc == "logaddexp":
        return xp.exp(items - results)
    if ufunc == "logaddexp2":
        return xp.exp2(items - results)
    raise RuleError(f"it has no gradient for {ufunc!r}")


def _reduce_at(g: Term, y: Term, x: Term, starts: Term, axis: int, ufunc: str) -> SparseCotangent:
    """The partial of `ufunc.reduceat`. Segments may overlap, so their items are laid end to end."""
    axis, starts = axis % x.rank, starts.astype(dtypes.I64)
    ends = xp.concatenate(starts, starts.coerce(x.length(axis))[None])[1:]
    lengths = xp.maximum(ends - starts, 1)  # To NumPy, an empty segment is its first element.
    first_items = xp.cumsum(lengths) - lengths
    # For each item: its segment, its offset in that segment, and its index in `x`.
    segments = xp.repeat(arange(x, starts.shape[0]), lengths)
    offsets = arange(x, segments.shape[0]) - xp.take(first_items, segments)
    indices = xp.take(starts, segments) + offsets

    def per_item(per_segment: Term) -> Term:
        return xp.take(per_segment, segments, axis=axis)

    def reduce_groups(values: Term, ufunc: str) -> Term:
        return per_item(xp.reduceat(values, first_items, axis=axis, ufunc=ufunc))

    g = per_item(g)
    if ufunc == "subtract":
        g = xp.where((offsets > 0).reshape([-1, *[1] * (x.rank - 1 - axis)]), -g, g)
    elif ufunc != "add":
        items = y.coerce(xp.take(x, indices, axis=axis))
        g = g * grouped_reduction_partials(ufunc, items, per_item(y), reduce_groups)
    key = ":, " * axis + "?"
    return SparseCotangent(
        lambda total: xp.setitem(total, x.coerce(g), indices, key=key, combine="add")
    )


def _histogram_by_weights(g: Term, y: Term, x: Term, edges: Term, weights: Term) -> Term:
    """The partial of a histogram by its weights.

    A weight gets the cotangent of its bin. Padding gives zero to samples outside all bins.
    """
    on_last_edge = xp.equal(x, edges[-1]).astype(dtypes.I64)  # The last bin includes its end.
    return xp.take(g.pad_axis(0, 1, 1), xp.searchsorted(edges, x, side="right") - on_last_edge)


SUM = from_partials(_sum)
MEAN = from_partials(_mean)
EXTREME = from_partials(_extremum)
PROD = from_partials(functools.partial(_reduce, ufunc="multiply"))
REDUCE = from_partials(_reduce)
REDUCE_AT = from_partials(_reduce_at)
BINCOUNT = from_partials(None, lambda g, y, bins, weights: xp.take(g, bins))
HISTOGRAM = from_partials(None, None, _histogram_by_weights)
