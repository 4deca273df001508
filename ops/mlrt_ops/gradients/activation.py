"""VJP rules of the activation functions."""

from __future__ import annotations

import math

from mlrt_ops.core.gradient_rule import Term, nn, xp
from mlrt_ops.gradients.elementwise import promoting
from mlrt_ops.gradients.term_helpers import widen

# GELU's approximation is `0.5 * x * (1 + tanh(_SQRT_2_OVER_PI * (x + _GELU_CUBIC * x**3)))`.
_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _root(g: Term, y: Term, x: Term, degree: float) -> Term:
    """The partial of the root in a norm. At zero it is 0, the subgradient that PyTorch takes.

    Zeros are masked in the operand as well as the result, or the second derivative would be NaN.
    """
    is_zero = xp.equal(x, 0)
    if degree == 2:
        return xp.where(is_zero, 0, g / xp.where(is_zero, 1, y + y))
    return xp.where(is_zero, 0, g / degree * xp.power(xp.where(is_zero, 1, x), 1 / degree - 1))


def _gelu(g: Term, y: Term, x: Term, approximate: str) -> Term:
    """The partial of GELU.

    Both variants are `0.5 * x * (1 + gate)`. The gate's derivative is `slope * _SQRT_2_OVER_PI`.
    """
    x = widen(x)
    if approximate == "tanh":
        gate = xp.tanh((x + x * x * x * _GELU_CUBIC) * _SQRT_2_OVER_PI)
        slope = (1 - gate * gate) * (1 + x * x * (3 * _GELU_CUBIC))
    else:
        gate, slope = nn.erf(x * math.sqrt(0.5)), xp.exp(x * x * -0.5)
    return widen(g) * 0.5 * (1 + gate + x * slope * _SQRT_2_OVER_PI)


ERF = promoting(lambda g, y, x: g * (2 / math.sqrt(math.pi)) * xp.exp(-(x * x)))
SIGMOID = promoting(lambda g, y, x: g * y * (1 - y))
RELU = promoting(lambda g, y, x: xp.where(y > 0, g, 0))
ROOT = promoting(_root)
GELU = promoting(_gelu)
