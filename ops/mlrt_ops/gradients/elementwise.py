"""Gradient rules: elementwise."""

from __future__ import annotations

import math
from typing import Any

from mlrt_ops.core.gradient_rule import (
    PIECEWISE_CONSTANT,
    Term,
    VJPRule,
    ZeroGradient,
    xp,
)
from mlrt_ops.gradients.array_ops import (
    quotient,
    sum_to,
)
from mlrt_ops.gradients.combinators import holomorphic

_LN2 = math.log(2)


def broadcasting(*partials: VJPRule | None) -> VJPRule:
    """Each partial is for operands of one shape. It gets `g` as it was before any broadcasting,
    so that the gradient of a sum or a mean stays a scalar until it meets an array."""

    def rule(at: int, g: Term, y: Term, /, *operands: Term, **given: Any) -> Term | None:
        if (partial := partials[at]) is None:
            return None
        found: Any = partial(g.core, y, *operands, **given)
        if found is None:
            return None
        whole: Term = found.broadcast_like(y) if g.core is not g else found
        if len(operands) == 1:
            return whole
        return sum_to(whole, operands[at], y.shape if y.is_ranked else None)

    return rule


def smooth(*partials: VJPRule | None) -> VJPRule:
    """As `broadcasting`, with the operands in the result's dtype, which may be complex."""

    def promoting(partial: VJPRule) -> VJPRule:
        def promoted(at: int, g: Term, y: Term, /, *operands: Term, **given: Any) -> Any:
            return partial(g, y, *map(y.like, operands), **given)

        return lambda *terms, **given: holomorphic(promoted)(0, *terms, **given)

    return broadcasting(*(partial and promoting(partial) for partial in partials))


def _same(g: Term, *_: Term, **given: Any) -> Term:
    return g


def _negated(g: Term, *_: Term) -> Term:
    return -g


def _by_base(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    if exponent.constant is not None and exponent.constant.ndim == 0 and exponent.constant == 2:
        return g * (x + x)
    return g * exponent * xp.power(x, xp.where(xp.equal(exponent, 0), 1, exponent - 1))


def _by_exponent(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    return g * y * xp.log(xp.where(xp.equal(x, 0), 1, x))


def _choosing(wins: Any) -> VJPRule:
    """A tie is shared, so that `maximum(x, 0) + minimum(x, 0)` has the gradient of `x`."""

    def first(g: Term, y: Term, a: Term, b: Term) -> Term:
        return xp.where(wins(a, b), g, xp.where(xp.equal(a, b), g * 0.5, 0))

    return smooth(first, lambda g, y, a, b: first(g, y, b, a))


def _sign(g: Term, y: Term, x: Term) -> Term | None:
    if not x.is_complex:
        return None
    return y * 1j * quotient(xp.imag(y.conj() * g), xp.absolute(x))


def _left_over(g: Term, y: Term, a: Term, b: Term) -> Term:
    return -g * xp.rint((a - y) / b)


def _signs(x: Term) -> Term:
    return xp.copysign(1, x)


_POWER = smooth(_by_base, _by_exponent)
_ABSOLUTE = broadcasting(lambda g, y, x: g * xp.sign(x))
DIVIDE = smooth(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
UFUNCS: dict[str, VJPRule | ZeroGradient] = {
    **dict.fromkeys(
        ["floor", "ceil", "rint", "trunc", "floor_divide", "spacing"], PIECEWISE_CONSTANT
    ),
    **dict.fromkeys(["absolute", "abs", "fabs"], _ABSOLUTE),
    **dict.fromkeys(["power", "float_power"], _POWER),
    **dict.fromkeys(["remainder", "fmod"], smooth(_same, _left_over)),
    "add": broadcasting(_same, _same),
    "subtract": broadcasting(_same, _negated),
    "multiply": smooth(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": DIVIDE,
    "negative": broadcasting(_negated),
    "positive": broadcasting(_same),
    "conjugate": broadcasting(lambda g, y, x: g.conj()),
    "sign": broadcasting(_sign),
    "reciprocal": smooth(lambda g, y, x: -g * y * y),
    "square": smooth(lambda g, y, x: g * (x + x)),
    "sqrt": smooth(lambda g, y, x: g / (y + y)),
    "cbrt": smooth(lambda g, y, x: g / (3 * y * y)),
    "exp": smooth(lambda g, y, x: g * y),
    "exp2": smooth(lambda g, y, x: g * _LN2 * y),
    "expm1": smooth(lambda g, y, x: g * xp.exp(x)),
    "log": smooth(lambda g, y, x: g / x),
    "log2": smooth(lambda g, y, x: g / (x * _LN2)),
    "log10": smooth(lambda g, y, x: g / (x * math.log(10))),
    "log1p": smooth(lambda g, y, x: g / (x + 1)),
    "sin": smooth(lambda g, y, x: g * xp.cos(x)),
    "cos": smooth(lambda g, y, x: -g * xp.sin(x)),
    "tan": smooth(lambda g, y, x: g * (1 + y * y)),
    "sinh": smooth(lambda g, y, x: g * xp.cosh(x)),
    "cosh": smooth(lambda g, y, x: g * xp.sinh(x)),
    "tanh": smooth(lambda g, y, x: g * (1 - y * y)),
    "arcsin": smooth(lambda g, y, x: g / xp.sqrt((1 - x) * (1 + x))),
    "arccos": smooth(lambda g, y, x: -g / xp.sqrt((1 - x) * (1 + x))),
    "arctan": smooth(lambda g, y, x: g / (1 + x * x)),
    "arcsinh": smooth(lambda g, y, x: g / xp.cosh(y)),
    "arccosh": smooth(lambda g, y, x: g / xp.sinh(y)),
    "arctanh": smooth(lambda g, y, x: g / ((1 - x) * (1 + x))),
    "deg2rad": smooth(lambda g, y, x: xp.deg2rad(g)),
    "rad2deg": smooth(lambda g, y, x: xp.rad2deg(g)),
    "arctan2": smooth(
        lambda g, y, a, b: g * quotient(b, a * a + b * b),
        lambda g, y, a, b: -g * quotient(a, a * a + b * b),
    ),
    "hypot": smooth(lambda g, y, a, b: g * quotient(a, y), lambda g, y, a, b: g * quotient(b, y)),
    "logaddexp": smooth(lambda g, y, a, b: g * xp.exp(a - y), lambda g, y, a, b: g * xp.exp(b - y)),
    "logaddexp2": smooth(
        lambda g, y, a, b: g * xp.exp2(a - y), lambda g, y, a, b: g * xp.exp2(b - y)
    ),
    "maximum": _choosing(lambda a, b: a > b),
    "minimum": _choosing(lambda a, b: a < b),
    "fmax": _choosing(lambda a, b: (a > b) | (xp.isnan(b) & ~xp.isnan(a))),
    "fmin": _choosing(lambda a, b: (a < b) | (xp.isnan(b) & ~xp.isnan(a))),
    "copysign": smooth(lambda g, y, a, b: g * xp.sign(a) * _signs(b), None),
    "heaviside": smooth(None, lambda g, y, x, at_zero: xp.where(xp.equal(x, 0), g, 0)),
    "nextafter": smooth(_same, None),
    "ldexp": broadcasting(lambda g, y, x, exponent: xp.ldexp(g, exponent), None),
    "frexp": broadcasting(lambda g, y, x, part: xp.ldexp(g, -xp.frexp(x, part="exponent"))),
    "modf": broadcasting(lambda g, y, x, part: g if part == "fraction" else None),
    "real": broadcasting(_same),
    "imag": broadcasting(lambda g, y, x: x.like(g) * 1j if x.is_complex else None),
}
WHERE = broadcasting(
    None,
    lambda g, y, choice, *_: xp.where(choice, g, g.like(0)),
    lambda g, y, choice, *_: xp.where(choice, g.like(0), g),
)
CLIP = smooth(
    lambda g, y, x, low, high: xp.where((x >= low) & (x <= high), g, 0),
    lambda g, y, x, low, high: xp.where((x < low) & (low <= high), g, 0),
    lambda g, y, x, low, high: xp.where((x > high) | (low > high), g, 0),
)
