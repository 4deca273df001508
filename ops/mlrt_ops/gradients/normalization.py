"""VJP rules of softmax and layer normalisation."""

from __future__ import annotations

from mlrt_ops.core.gradient_rule import Term, xp
from mlrt_ops.gradients.combinators import from_partials
from mlrt_ops.gradients.term_helpers import sum_to, widen


def _softmax(g: Term, y: Term, x: Term, axis: int) -> Term:
    return y * (g - xp.sum(g * y, axis=[axis], keepdims=True))


SOFTMAX = from_partials(_softmax)


def layer_norm(
    position: int, g: Term, y: Term, x: Term, scale: Term, bias: Term, axis: int, epsilon: float
) -> Term:
    """The rule of layer normalisation over `axis` and all later axes.

    The mean and the variance are recomputed, since the kernel does not return them.
    """
    if position == 2:
        return sum_to(g, bias)

    def mean(term: Term) -> Term:
        return xp.mean(term, axis=list(range(axis, 0 if axis < 0 else x.rank)), keepdims=True)

    g, centred = widen(g), widen(x) - mean(widen(x))
    inverse_std = 1 / xp.sqrt(mean(centred * centred) + epsilon)
    normalized = centred * inverse_std
    if position == 1:
        return sum_to(g * normalized, scale)
    g = g * widen(scale)
    return (g - mean(g) - normalized * mean(g * normalized)) * inverse_std
