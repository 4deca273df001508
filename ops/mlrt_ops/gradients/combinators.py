"""Gradient rules: combinators."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.gradient_rule import (
    LinearRule,
    SparseCotangent,
    Term,
    VJPRule,
)


def from_partials(*partials: VJPRule | None) -> VJPRule:
    """A rule from one function of `(g, y, *operands)` for each operand. The rest get zero."""

    def rule(at: int, /, *terms: Term, **given: Any) -> Term | SparseCotangent | None:
        partial = partials[at] if at < len(partials) else None
        return None if partial is None else partial(*terms, **given)

    return rule


def linear(*partials: VJPRule | None) -> VJPRule:
    return LinearRule(
        from_partials(*partials), [at for at, partial in enumerate(partials) if partial]
    )


def holomorphic(rule: VJPRule) -> VJPRule:
    """Extends a rule that is written for real numbers to complex ones."""

    def extended(at: int, g: Term, /, *terms: Term, **given: Any) -> Any:
        found = rule(at, g.conj(), *terms, **given)
        return found.conj() if isinstance(found, Term) else found

    return extended


def pass_through(at: int, g: Term, /, *terms: Term, **given: Any) -> Term:
    """The rule of a kernel that hands on, or adds up, operands of its result's shape."""
    return g
