"""Gradient rules: normalization."""

from __future__ import annotations

from mlrt_ops.core.gradient_rule import (
    Term,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    sum_to,
    widen,
)
from mlrt_ops.gradients.combinators import from_partials


def _softmax(g: Term, y: Term, x: Term, axis: int) -> Term:
    return y * (g - xp.sum(g * y, axis=[axis], keepdims=True))


def layer_norm(
    at: int, g: Term, y: Term, x: Term, scale: Term, bias: Term, axis: int, epsilon: float
) -> Term:
    if at == 2:
        return sum_to(g, bias)

    def mean(term: Term) -> Term:
        return xp.mean(term, axis=list(range(axis, 0 if axis < 0 else x.rank)), keepdims=True)

    g, centred = widen(g), widen(x) - mean(widen(x))
    steepness = 1 / xp.sqrt(mean(centred * centred) + epsilon)
    normal = centred * steepness
    if at == 1:
        return sum_to(g * normal, scale)
    g = g * widen(scale)
    return (g - mean(g) - normal * mean(g * normal)) * steepness


SOFTMAX = from_partials(_softmax)
