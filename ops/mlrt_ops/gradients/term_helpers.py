"""Operations on terms that the rules of several kernel families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.gradient_rule import Term, rt, xp
from mlrt_ops.core.types import RuleError


def sum_to(g: Term, x: Term, full_shape: Shape | None = None) -> Term:
    """Sum `g` over the axes along which `x` was broadcast, so that it has the shape of `x`.

    `full_shape` is the shape of `g`, for a caller that knows more of its sizes than its type does.
    """
    if not (x.is_ranked and g.is_ranked):
        return rt.sum_to(g, shape=x.shape_attribute())
    return sum_to_shape(g, x.shape, g.shape if full_shape is None else full_shape)


def sum_to_shape(g: Term, shape: Shape, full_shape: Shape) -> Term:
    """Sum `g`, whose shape is `full_shape`, down to a `shape` that broadcasts to that."""
    num_leading = len(full_shape) - len(shape)
    stretched_axes = []
    for axis, size in enumerate(shape, num_leading):
        if size == full_shape[axis]:
            continue
        if not isinstance(size, int):
            return rt.sum_to(g, shape=shape)  # Whether this size is 1 is known only at run time.
        if size == 1:
            stretched_axes.append(axis)
    if stretched_axes:
        axes = [*range(num_leading), *stretched_axes]
        return xp.sum(g, axis=axes, keepdims=True).reshape(shape)
    return xp.sum(g, axis=list(range(num_leading))) if num_leading else g


def zeros_like(x: Term) -> Term:
    return xp.full(x.coerce(0), shape=x.shape) if x.is_ranked else rt.zeros_like(x)


def arange(anchor: Term, count: Dim | Term) -> Term:
    """The int64 vector `0, 1, ..., count - 1`. `anchor` only supplies the emitter."""
    return xp.arange(*(anchor.coerce(n, dtypes.I64) for n in (0, anchor.dim_value(count), 1)))


def eye(anchor: Term, size: Dim) -> Term:
    """A boolean identity matrix. `anchor` only supplies the emitter."""
    indices = arange(anchor, size)
    return xp.equal(indices[:, None], indices)


def min_size(a: Any, b: Any) -> Any:
    """The smaller of two ints or scalar terms. It is an int if both are."""
    return xp.minimum(a, b) if isinstance(a, Term) or isinstance(b, Term) else min(a, b)


def max_size(a: Any, b: Any) -> Any:
    """The larger of two ints or scalar terms. It is an int if both are."""
    return xp.maximum(a, b) if isinstance(a, Term) or isinstance(b, Term) else max(a, b)


def pad_or_crop(x: Term, axis: int, size: Dim | Term) -> Term:
    """Give an axis this size, by cutting off its end or appending zeros."""
    if x.shape[axis] == size:
        return x
    missing = max_size(x.dim_value(size) - x.length(axis), 0)
    return (x if missing == 0 else x.pad_axis(axis, 0, missing)).slice_axis(axis, stop=size)


def safe_divide(a: Term | int, b: Term) -> Term:
    """`a / b`, but 0 where `b` is 0. Multiplying by a reciprocal would overflow for a tiny `b`."""
    is_zero = xp.equal(b, 0)
    return xp.where(is_zero, 0, a / xp.where(is_zero, 1, b))


def safe_reciprocal(x: Term) -> Term:
    """`1 / x`, but 0 where `x` is 0."""
    return safe_divide(1, x)


def widen(x: Term) -> Term:
    """Convert a float narrower than float32 to float32."""
    return x.astype(dtypes.F32) if x.dtype.itemsize < 4 else x


def static_axes(axis: Sequence[int] | Term | None, rank: int) -> list[int]:
    """Normalise an `axis` attribute, where None means all. Raises if it is computed at run time."""
    if isinstance(axis, Term):
        raise RuleError("its gradient needs `axis` to be known before the program runs")
    return type_rules.normalize_axes(range(rank) if axis is None else axis, rank) or []


def static_shape(description: str, shape: Shape) -> Any:
    """Return `shape`. Raises unless all its sizes are ints."""
    if dims.static_size(shape) is None:
        raise RuleError(f"its gradient needs {description} to be known before the program runs")
    return shape


def scatter_add_flat(g: Term, flat_indices: Term, x: Term) -> Term:
    """Add each element of `g` at its row-major index, to zeros of the shape of `x`."""
    zeros = xp.full(g.coerce(0), shape=[x.size()])
    total = xp.setitem(zeros, g.ravel(), flat_indices.ravel(), key="?", combine="add")
    return total.reshape(x.shape_attribute())


def gather_vjp(gather: Callable[[Term], Term], g: Term, x: Term) -> Term:
    """The cotangent of `x`, for any function `gather` that only moves and repeats its elements.

    Applying `gather` to the elements' flat indices tells where each result element comes from.
    """
    return scatter_add_flat(g, gather(arange(x, x.size()).reshape(x.shape_attribute())), x)
