"""Scalar expressions for exp, log, sin, erf and the like, within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4

# erf(x) = x P(x²) / Q(x²), a minimax fit on [0, 3.93]. Past that, float32 rounds erf to 1.
_ERF_LIMIT = 3.93
_ERF_P = (1.12837915, 0.190783875, 0.0527902921, 0.0037796113, 0.00028480868, 2.04197077e-06)
_ERF_Q = (1.0, 0.502410526, 0.114257541, 0.0149974413, 0.00116521328, 3.8004079e-05)
# For float64 from 1 to 6: 1 - erf(x) = exp(-x²) P((x - 3) / (x + 3)), a least-squares fit.
_ERFC_P = (
    *(0.17900115118139026, -0.3262335600430383, 0.24560380171206178),
    *(-0.15011593650211752, 0.07166583722556615, -0.0243924991162731),
    *(0.004269135764408124, 0.0007077387426838938, -0.0005970704040229364),
    *(4.534637171917448e-05, 6.434277761483432e-05, -1.293489759837764e-05),
    *(-9.545209152307562e-06, -4.415807968298339e-07),
)

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")
_TURNS_LIMIT = 2.0**20  # Up to here, a count of quarter turns times 33 bits of π/2 is exact.


def _float_format(x: Expr) -> tuple[DType, int, int]:
    """The integer dtype as wide as `x`, the number of mantissa bits, and the exponent bias."""
    if x.dtype.kind != "f":
        raise Unsupported(f"native transcendental functions take floats, not {x.dtype}")
    info = np.finfo(x.dtype)
    return np.dtype(f"int{info.bits}"), int(info.nmant), int(info.maxexp) - 1


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The constant term is first in `coefficients`."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.apply("fma", x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """`x` limited to the range from `low` to `high`. NaN passes through."""
    x = (x < low).where(x.like(low), x)
    return (x > high).where(x.like(high), x)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """An integer n and a float p such that exp(x) = 2**n * (1 + p)."""
    integer, mantissa, _ = _float_format(x)
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = x.like(1.5 * 2**mantissa)
    shifted = x.apply("fma", 1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.apply("fma", -_LN2_LOW, n.apply("fma", -_LN2_HIGH, x))
    degree = 7 if x.dtype == F32 else 13
    tail = _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return shifted.reinterpret(integer) - shifter.reinterpret(integer), tail.apply("fma", r * r, r)


def _power_of_two(n: Expr, like: Expr) -> Expr:
    """`2**n` in the dtype of `like`. `n` must be the exponent of a normal number."""
    _, mantissa, bias = _float_format(like)
    return (n + bias).apply("shl", mantissa).reinterpret(like.dtype)


def exp(x: Expr) -> Expr:
    _, mantissa, bias = _float_format(x)
    vanishes = x < -(bias + mantissa + 1) * math.log(2)
    high = (bias + 2) * math.log(2)
    # Masked attention scores all vanish. Computing on 0 instead avoids a slow underflow.
    n, p = _split_exp(vanishes.where(x.like(0), (x > high).where(x.like(high), x)))
    half = n.apply("shr", 1)  # Two factors reach subnormals and infinity, which one cannot.
    return vanishes.where(x.like(0), (p + 1) * _power_of_two(half, x) * _power_of_two(n - half, x))


def expm1(x: Expr) -> Expr:
    _, mantissa, bias = _float_format(x)
    n, p = _split_exp(_clamp(x, -40, (bias + 1.2) * math.log(2)))
    half = _power_of_two(n - 1, x)  # 2**n might overflow where the result does not.
    return (abs(x) < 2.0 ** -(mantissa + 2)).where(x, p.apply("fma", half, half - 0.5) * 2)


def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))`. The sum hides a tiny exponential, which spares most of `exp`'s care."""
    _, _, bias = _float_format(x)
    n, p = _split_exp(_clamp(-x, -40, (bias + 1.2) * math.log(2)))
    half = _power_of_two(n - 1, x)  # 2**n might overflow where the exponential does not.
    return x.like(1) / p.apply("fma", half, half).apply("fma", 2, 1)


def tanh(x: Expr) -> Expr:
    magnitude = abs(x)
    n, p = _split_exp((magnitude > 20).where(x.like(20), magnitude) * 2)
    scale = _power_of_two(n, x)
    expm1 = p.apply("fma", scale, scale - 1)
    return (expm1 / (expm1 + 2)).apply("copysign", x)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """Floats n and f such that log(x) = n log(2) + f, for a positive and finite x."""
    integer, mantissa, _ = _float_format(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = subnormal.where(x * 2.0**mantissa, x).reinterpret(integer)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    n = (bits - x.like(math.sqrt(0.5)).reinterpret(integer)).apply("shr", mantissa)
    f = (bits - n.apply("shl", mantissa)).reinterpret(x.dtype) - 1
    exponent = subnormal.where(n - mantissa, n).cast(np.dtype(np.int32)).cast(x.dtype)
    s = f / (f + 2)
    z = s * s
    series = z * _polynomial(z, [2 / (2 * k + 3) for k in range(4 if x.dtype == F32 else 10)])
    return exponent, s.apply("fma", series - f, f)  # 2 atanh(s), with 2s rewritten as f - sf.


def _with_log_limits(x: Expr, result: Expr) -> Expr:
    """`result`, corrected where `x` is zero, negative, infinite or NaN."""
    at_most_zero = x.apply("==", 0).where(x.like(-math.inf), math.nan)
    return (x > 0).where((x < math.inf).where(result, x), at_most_zero)


def log(x: Expr) -> Expr:
    n, fraction = _split_log(x)
    return _with_log_limits(x, n.apply("fma", _LN2_HIGH, n.apply("fma", _LN2_LOW, fraction)))


def log2(x: Expr) -> Expr:
    n, fraction = _split_log(x)
    return _with_log_limits(x, fraction.apply("fma", 1 / math.log(2), n))


def log10(x: Expr) -> Expr:
    if x.dtype != F32:
        # Without a wider type to compute in, powers of ten would not give whole numbers.
        raise Unsupported("native log10 takes only float32")
    return (log(x.cast(F64)) * (1 / math.log(10))).cast(F32)


def log1p(x: Expr) -> Expr:
    total = x + 1
    lost = (x - (total - 1)) / total  # The part of x that rounding dropped from the sum.
    return (log(total) + (abs(lost) < 1).where(lost, 0)).apply("copysign", x)


def _half_pi_parts(count: int) -> list[float]:
    """Numbers that add up to π/2. All but the last have 33 bits."""
    cuts = [Fraction(int(_HALF_PI * 2 ** (33 * i - 1)), 2 ** (33 * i - 1)) for i in range(1, count)]
    return [float(b - a) for a, b in zip([Fraction(0), *cuts], [*cuts, _HALF_PI], strict=True)]


def _split_angle(x: Expr) -> tuple[Expr, Expr, Expr]:
    """An integer n, and the sine and cosine of x - nπ/2."""
    integer, _, _ = _float_format(x)
    rest = x.cast(F64)
    shifted = rest.apply("fma", 2 / math.pi, 1.5 * 2**52)
    for part in _half_pi_parts(2 if x.dtype == F32 else 4):
        rest = (shifted - 1.5 * 2**52).apply("fma", -part, rest)
    r = rest.cast(x.dtype)
    terms = [(-1) ** (k // 2) / math.factorial(k) for k in range(11 if x.dtype == F32 else 18)]
    n = shifted.reinterpret(np.dtype(np.int64)).cast(integer)
    return n, r * _polynomial(r * r, terms[1::2]), _polynomial(r * r, terms[::2])


def _sine(name: str, x: Expr, quarter_turns: int) -> Expr:
    """`sin(x + quarter_turns * π/2)`. For very large `x`, it calls the C function `name`."""
    n, sine, cosine = _split_angle(x)
    magnitude = (n + quarter_turns).apply("and", 1).where(cosine, sine)
    result = (n + quarter_turns).apply("and", 2).where(-magnitude, magnitude)
    return (abs(x) > _TURNS_LIMIT).call_library(name, x, result)


def sin(x: Expr) -> Expr:
    return _sine("sin", x, 0)


def cos(x: Expr) -> Expr:
    return _sine("cos", x, 1)


def tan(x: Expr) -> Expr:
    n, sine, cosine = _split_angle(x)
    odd = n.apply("and", 1)
    result = odd.where(-cosine, sine) / odd.where(sine, cosine)
    return (abs(x) > _TURNS_LIMIT).call_library("tan", x, result)


def _double_erf(x: Expr) -> Expr:
    """erf in float64: a Taylor series below 1, and the `_ERFC_P` fit from there on."""
    _float_format(x)
    scale, magnitude = 2 / math.sqrt(math.pi), _clamp(abs(x), 0, 6)
    series = [scale * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18)]
    near = magnitude * _polynomial(magnitude * magnitude, series)
    far = x.like(1) - exp(-magnitude * magnitude) * _polynomial(
        (magnitude - 3) / (magnitude + 3), _ERFC_P
    )
    return (magnitude < 1).where(near, far).apply("copysign", x)


def erf(x: Expr) -> Expr:
    if x.dtype != F32:
        return _double_erf(x)
    z = x * x
    ratio = _clamp(x * _polynomial(z, _ERF_P) / _polynomial(z, _ERF_Q), -1, 1)
    return (z > _ERF_LIMIT**2).where(x.like(1).apply("copysign", x), ratio)
