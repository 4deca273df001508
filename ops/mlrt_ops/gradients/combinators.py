"""Builds VJP rules from simpler ones."""

from __future__ import annotations

from typing import Any

from mlrt_ops.core.gradient_rule import LinearRule, RuleResult, Term, VJPRule


def from_partials(*partials: VJPRule | None) -> VJPRule:
    """Make a rule from one function of `(g, y, *operands, **attributes)` for each operand.

    An operand whose partial is None or missing gets a zero cotangent.
    """

    def rule(position: int, /, *terms: Term, **attributes: Any) -> RuleResult:
        partial = partials[position] if position < len(partials) else None
        return None if partial is None else partial(*terms, **attributes)

    return rule


def linear(*partials: VJPRule | None) -> VJPRule:
    """Make a `LinearRule` from partials, for a kernel linear in the operands that have one."""
    positions = [position for position, partial in enumerate(partials) if partial]
    return LinearRule(from_partials(*partials), positions)


def holomorphic(rule: VJPRule) -> VJPRule:
    """Extend a rule that is written for real numbers to complex ones.

    The complex VJP is `conj(f'(x)) * g`, which equals `conj(f'(x) * conj(g))`.
    """

    def complex_rule(position: int, g: Term, /, *terms: Term, **attributes: Any) -> RuleResult:
        cotangent = rule(position, g.conj(), *terms, **attributes)
        return cotangent.conj() if isinstance(cotangent, Term) else cotangent

    return complex_rule


def pass_through(position: int, g: Term, /, *terms: Term, **attributes: Any) -> Term:
    """The rule of a kernel that returns, or adds up, operands of its result's shape."""
    return g
