"""Gradient rules: optionals."""

from __future__ import annotations

from mlrt_ops.core.gradient_rule import (
    Term,
    rt,
)
from mlrt_ops.gradients.combinators import from_partials


def _if(condition: Term, g: Term, x: Term) -> Term:
    return rt.select(condition, g, rt.zeros_like(x))


OPTIONAL = from_partials(lambda g, *_, element: rt.optional_get(g))
OPTIONAL_GET = from_partials(
    lambda g, y, x, *_: _if(rt.optional_has(x), g, x),
    lambda g, y, x, default: _if(~rt.optional_has(x), g, default),
)
SELECT = from_partials(
    None,
    lambda g, y, condition, yes, no: _if(condition, g, yes),
    lambda g, y, condition, yes, no: _if(~condition, g, no),
)
