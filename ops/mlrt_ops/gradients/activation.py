"""Gradient rules: activation."""

from __future__ import annotations

import math

from mlrt_ops.core.gradient_rule import (
    Term,
    nn,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    widen,
)
from mlrt_ops.gradients.elementwise import smooth

_TANH_SCALE = math.sqrt(2 / math.pi)
ERF = smooth(lambda g, y, x: g * (2 / math.sqrt(math.pi)) * xp.exp(-(x * x)))
SIGMOID = smooth(lambda g, y, x: g * y * (1 - y))
RELU = smooth(lambda g, y, x: xp.where(y > 0, g, 0))


def _root(g: Term, y: Term, x: Term, degree: float) -> Term:
    """A norm is least at zero, so 0 is a subgradient there, and the one that PyTorch takes.

    The operand is made safe as well as the result, or the second derivative would be NaN.
    """
    is_zero = xp.equal(x, 0)
    if degree == 2:
        return xp.where(is_zero, 0, g / xp.where(is_zero, 1, y + y))
    return xp.where(is_zero, 0, g / degree * xp.power(xp.where(is_zero, 1, x), 1 / degree - 1))


def _gelu(g: Term, y: Term, x: Term, approximate: str) -> Term:
    x = widen(x)
    if approximate == "tanh":
        curve = xp.tanh((x + x * x * x * 0.044715) * _TANH_SCALE)
        slope = (1 - curve * curve) * (1 + x * x * (3 * 0.044715))
    else:
        curve, slope = nn.erf(x * math.sqrt(0.5)), xp.exp(x * x * -0.5)
    return widen(g) * 0.5 * (1 + curve + x * slope * _TANH_SCALE)


ROOT = smooth(_root)
GELU = smooth(_gelu)
