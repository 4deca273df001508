"""VJP rules of `mlrt.select` and the kernels on optionals, whose cotangents are optionals too."""

from __future__ import annotations

from mlrt_ops.core.gradient_rule import Term, rt
from mlrt_ops.gradients.combinators import from_partials


def _if_selected(condition: Term, g: Term, x: Term) -> Term:
    """The cotangent of an operand `x` that is the result only if `condition` holds."""
    return rt.select(condition, g, rt.zeros_like(x))


OPTIONAL = from_partials(lambda g, *_, element: rt.optional_get(g))
OPTIONAL_GET = from_partials(
    lambda g, y, x, *_: _if_selected(rt.optional_has(x), g, x),
    lambda g, y, x, default: _if_selected(~rt.optional_has(x), g, default),
)
SELECT = from_partials(
    None,
    lambda g, y, condition, on_true, on_false: _if_selected(condition, g, on_true),
    lambda g, y, condition, on_true, on_false: _if_selected(~condition, g, on_false),
)
