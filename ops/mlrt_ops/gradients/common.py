"""What the rules of several families share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mlrt_ops.core import dims, dtypes, type_rules
from mlrt_ops.core.dims import Dim, Shape
from mlrt_ops.core.types import RuleError
from mlrt_ops.gradients.terms import Linear, Rule, Term, Update, rt, xp


def each(*partials: Rule | None) -> Rule:
    """A rule from one function of `(g, y, *operands)` for each operand. The rest get zero."""

    def rule(at: int, /, *terms: Term, **given: Any) -> Term | Update | None:
        partial = partials[at] if at < len(partials) else None
        return None if partial is None else partial(*terms, **given)

    return rule


def linear(*partials: Rule | None) -> Rule:
    return Linear(each(*partials), [at for at, partial in enumerate(partials) if partial])


def holomorphic(rule: Rule) -> Rule:
    """Extends a rule that is written for real numbers to complex ones."""

    def extended(at: int, g: Term, /, *terms: Term, **given: Any) -> Any:
        found = rule(at, g.conj(), *terms, **given)
        return found.conj() if isinstance(found, Term) else found

    return extended


def passed(at: int, g: Term, /, *terms: Term, **given: Any) -> Term:
    """The rule of a kernel that hands on, or adds up, operands of its result's shape."""
    return g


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


def moves(name: str) -> Rule:
    def rule(g: Term, y: Term, x: Term, /, *others: Term, **given: Any) -> Term:
        return moved(lambda places: x.emitter.emit(name, [places, *others], given), g, x)

    return each(rule)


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
