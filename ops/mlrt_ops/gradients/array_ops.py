"""Gradient rules: array_ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.gradient_rule import (
    Term,
    rt,
    xp,
)
from mlrt_ops.core.types import RuleError


def sum_to(g: Term, x: Term, whole: Shape | None = None) -> Term:
    """Undoes the broadcasting of `x` to the shape of `g`, of which `whole` may know more."""
    if not (x.is_ranked and g.is_ranked):
        return rt.sum_to(g, shape=x.extent)
    return sum_to_shape(g, x.shape, g.shape if whole is None else whole)


def sum_to_shape(g: Term, shape: Shape, whole: Shape) -> Term:
    extra = len(whole) - len(shape)
    pairs = list(enumerate(zip(shape, whole[extra:], strict=True), extra))
    if any(own != full and not isinstance(own, int) for _, (own, full) in pairs):
        return rt.sum_to(g, shape=shape)  # Only the run can tell whether such a size is 1.
    inner = [axis for axis, (own, full) in pairs if own == 1 and full != 1]
    if inner:
        return xp.sum(g, axis=[*range(extra), *inner], keepdims=True).reshape(shape)
    return xp.sum(g, axis=list(range(extra))) if extra else g


def zeros(x: Term) -> Term:
    return xp.full(x.like(0), shape=x.shape) if x.is_ranked else rt.zeros_like(x)


def indices(x: Term, count: Dim | Term) -> Term:
    """From 0 to `count`. `x` is any term."""
    return xp.arange(*(x.like(n, dtypes.I64) for n in (0, x.number(count), 1)))


def eye(x: Term, count: Dim) -> Term:
    """A boolean matrix."""
    steps = indices(x, count)
    return xp.equal(steps[:, None], steps)


def least(a: Any, b: Any) -> Any:
    return xp.minimum(a, b) if isinstance(a, Term) or isinstance(b, Term) else min(a, b)


def most(a: Any, b: Any) -> Any:
    return xp.maximum(a, b) if isinstance(a, Term) or isinstance(b, Term) else max(a, b)


def fitted(x: Term, axis: int, size: Dim | Term) -> Term:
    """`x`, cut or filled with zeros to this size."""
    if x.shape[axis] == size:
        return x
    missing = most(x.number(size) - x.length(axis), 0)
    return (x if missing == 0 else x.padded(axis, 0, missing)).part(axis, stop=size)


def quotient(a: Term | int, b: Term) -> Term:
    """`a / b`, but 0 where `b` is 0. Multiplying by the inverse would overflow for a tiny `b`."""
    is_zero = xp.equal(b, 0)
    return xp.where(is_zero, 0, a / xp.where(is_zero, 1, b))


def inverse(x: Term) -> Term:
    return quotient(1, x)


def known(name: str, sizes: Sequence[int] | Term) -> Sequence[int]:
    if isinstance(sizes, Term):
        raise RuleError(f"its gradient needs `{name}` to be known before the program runs")
    return sizes


def known_axes(axis: Sequence[int] | Term | None, rank: int) -> list[int]:
    return (
        type_rules.normalize_axes(range(rank) if axis is None else known("axis", axis), rank) or []
    )


def static(name: str, shape: Shape) -> Any:
    if dims.static_size(shape) is None:
        raise RuleError(f"its gradient needs {name} to be known before the program runs")
    return shape


def scattered(g: Term, places: Term, x: Term) -> Term:
    """Zeros like `x`, with each of `g` added at its place, counted through all axes."""
    nothing = xp.full(g.like(0), shape=[x.count()])
    return xp.setitem(nothing, g.flat(), places.flat(), key="?", combine="add").reshape(x.extent)


def moved(move: Callable[[Term], Term], g: Term, x: Term) -> Term:
    """For a kernel that only moves and repeats elements: it tells where it takes each from."""
    return scattered(g, move(indices(x, x.count()).reshape(x.extent)), x)


def widen(x: Term) -> Term:
    return x.astype(dtypes.F32) if x.dtype.itemsize < 4 else x
