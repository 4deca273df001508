"""VJP rules of the elementwise kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from mlrt_ops.core.gradient_rule import PIECEWISE_CONSTANT, Term, VJPRule, ZeroGradient, xp
from mlrt_ops.gradients.combinators import holomorphic
from mlrt_ops.gradients.term_helpers import safe_divide, sum_to

_LN2 = math.log(2)


def broadcasting(*partials: VJPRule | None) -> VJPRule:
    """Make the rule of a broadcasting kernel, from partials written for operands of one shape.

    A partial gets `g.unbroadcast`, so the cotangent from a sum or a mean stays a scalar until it
    meets an array.
    """

    def rule(position: int, g: Term, y: Term, /, *operands: Term, **attributes: Any) -> Term | None:
        if (partial := partials[position]) is None:
            return None
        result: Any = partial(g.unbroadcast, y, *operands, **attributes)
        if result is None:
            return None
        cotangent: Term = result.broadcast_like(y) if g.is_broadcast else result
        if len(operands) == 1:
            return cotangent
        return sum_to(cotangent, operands[position], y.shape if y.is_ranked else None)

    return rule


def promoting(*partials: VJPRule | None) -> VJPRule:
    """Make a `broadcasting` rule whose partials get the operands in the result's dtype.

    That dtype may be complex. The partials are written for real numbers: see `holomorphic`.
    """

    def wrap(partial: VJPRule) -> VJPRule:
        def rule(position: int, g: Term, y: Term, /, *operands: Term, **attributes: Any) -> Any:
            return partial(g, y, *map(y.coerce, operands), **attributes)

        return functools.partial(holomorphic(rule), 0)  # `rule` ignores the position.

    return broadcasting(*(None if partial is None else wrap(partial) for partial in partials))


def _identity(g: Term, *_: Term, **attributes: Any) -> Term:
    return g


def _negate(g: Term, *_: Term) -> Term:
    return -g


def _power_by_base(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    if exponent.constant is not None and exponent.constant.ndim == 0 and exponent.constant == 2:
        return g * (x + x)
    # For an exponent of 0, `x ** -1` would make the product NaN at `x == 0`.
    return g * exponent * xp.power(x, xp.where(xp.equal(exponent, 0), 1, exponent - 1))


def _power_by_exponent(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    return g * y * xp.log(xp.where(xp.equal(x, 0), 1, x))


def _extremum(wins: Callable[[Term, Term], Term]) -> VJPRule:
    """The rule of a kernel that returns `a` where `wins(a, b)`, and `b` where `wins(b, a)`.

    A tie is split evenly, so that `maximum(x, 0) + minimum(x, 0)` has the gradient of `x`.
    """

    def by_first(g: Term, y: Term, a: Term, b: Term) -> Term:
        return xp.where(wins(a, b), g, xp.where(xp.equal(a, b), g * 0.5, 0))

    return promoting(by_first, lambda g, y, a, b: by_first(g, y, b, a))


def _sign(g: Term, y: Term, x: Term) -> Term | None:
    """The partial of `sign`, which is zero for reals. A complex sign varies with the phase."""
    if not x.is_complex:
        return None
    return y * 1j * safe_divide(xp.imag(y.conj() * g), xp.absolute(x))


def _remainder_by_divisor(g: Term, y: Term, a: Term, b: Term) -> Term:
    """The partial of a remainder by its divisor `b`.

    `y = a - q * b`, where the integer `q` is recovered from `y`, however it was rounded.
    """
    return -g * xp.rint((a - y) / b)


_POWER = promoting(_power_by_base, _power_by_exponent)
_ABSOLUTE = broadcasting(lambda g, y, x: g * xp.sign(x))
DIVIDE = promoting(lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
# By the name of the NumPy function.
UFUNCS: dict[str, VJPRule | ZeroGradient] = {
    **dict.fromkeys(
        ["floor", "ceil", "rint", "trunc", "floor_divide", "spacing"], PIECEWISE_CONSTANT
    ),
    **dict.fromkeys(["absolute", "abs", "fabs"], _ABSOLUTE),
    **dict.fromkeys(["power", "float_power"], _POWER),
    **dict.fromkeys(["remainder", "fmod"], promoting(_identity, _remainder_by_divisor)),
    "add": broadcasting(_identity, _identity),
    "subtract": broadcasting(_identity, _negate),
    "multiply": promoting(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": DIVIDE,
    "negative": broadcasting(_negate),
    "positive": broadcasting(_identity),
    "conjugate": broadcasting(lambda g, y, x: g.conj()),
    "sign": broadcasting(_sign),
    "reciprocal": promoting(lambda g, y, x: -g * y * y),
    "square": promoting(lambda g, y, x: g * (x + x)),
    "sqrt": promoting(lambda g, y, x: g / (y + y)),
    "cbrt": promoting(lambda g, y, x: g / (3 * y * y)),
    "exp": promoting(lambda g, y, x: g * y),
    "exp2": promoting(lambda g, y, x: g * _LN2 * y),
    "expm1": promoting(lambda g, y, x: g * xp.exp(x)),
    "log": promoting(lambda g, y, x: g / x),
    "log2": promoting(lambda g, y, x: g / (x * _LN2)),
    "log10": promoting(lambda g, y, x: g / (x * math.log(10))),
    "log1p": promoting(lambda g, y, x: g / (x + 1)),
    "sin": promoting(lambda g, y, x: g * xp.cos(x)),
    "cos": promoting(lambda g, y, x: -g * xp.sin(x)),
    "tan": promoting(lambda g, y, x: g * (1 + y * y)),
    "sinh": promoting(lambda g, y, x: g * xp.cosh(x)),
    "cosh": promoting(lambda g, y, x: g * xp.sinh(x)),
    "tanh": promoting(lambda g, y, x: g * (1 - y * y)),
    "arcsin": promoting(lambda g, y, x: g / xp.sqrt((1 - x) * (1 + x))),
    "arccos": promoting(lambda g, y, x: -g / xp.sqrt((1 - x) * (1 + x))),
    "arctan": promoting(lambda g, y, x: g / (1 + x * x)),
    "arcsinh": promoting(lambda g, y, x: g / xp.cosh(y)),
    "arccosh": promoting(lambda g, y, x: g / xp.sinh(y)),
    "arctanh": promoting(lambda g, y, x: g / ((1 - x) * (1 + x))),
    "deg2rad": promoting(lambda g, y, x: xp.deg2rad(g)),
    "rad2deg": promoting(lambda g, y, x: xp.rad2deg(g)),
    "arctan2": promoting(
        lambda g, y, a, b: g * safe_divide(b, a * a + b * b),
        lambda g, y, a, b: -g * safe_divide(a, a * a + b * b),
    ),
    "hypot": promoting(
        lambda g, y, a, b: g * safe_divide(a, y), lambda g, y, a, b: g * safe_divide(b, y)
    ),
    "logaddexp": promoting(
        lambda g, y, a, b: g * xp.exp(a - y), lambda g, y, a, b: g * xp.exp(b - y)
    ),
    "logaddexp2": promoting(
        lambda g, y, a, b: g * xp.exp2(a - y), lambda g, y, a, b: g * xp.exp2(b - y)
    ),
    "maximum": _extremum(lambda a, b: a > b),
    "minimum": _extremum(lambda a, b: a < b),
    "fmax": _extremum(lambda a, b: (a > b) | (xp.isnan(b) & ~xp.isnan(a))),
    "fmin": _extremum(lambda a, b: (a < b) | (xp.isnan(b) & ~xp.isnan(a))),
    "copysign": promoting(lambda g, y, a, b: g * xp.sign(a) * xp.copysign(1, b), None),
    "heaviside": promoting(None, lambda g, y, x, at_zero: xp.where(xp.equal(x, 0), g, 0)),
    "nextafter": promoting(_identity, None),
    "ldexp": broadcasting(lambda g, y, x, exponent: xp.ldexp(g, exponent), None),
    "frexp": broadcasting(lambda g, y, x, part: xp.ldexp(g, -xp.frexp(x, part="exponent"))),
    "modf": broadcasting(lambda g, y, x, part: g if part == "fraction" else None),
    "real": broadcasting(_identity),
    "imag": broadcasting(lambda g, y, x: x.coerce(g) * 1j if x.is_complex else None),
}
WHERE = broadcasting(
    None,
    lambda g, y, condition, *_: xp.where(condition, g, g.coerce(0)),
    lambda g, y, condition, *_: xp.where(condition, g.coerce(0), g),
)
CLIP = promoting(
    lambda g, y, x, low, high: xp.where((x >= low) & (x <= high), g, 0),
    lambda g, y, x, low, high: xp.where((x < low) & (low <= high), g, 0),
    lambda g, y, x, low, high: xp.where((x > high) | (low > high), g, 0),
)
