"""exp, log, tanh and erf as branch-free formulas, within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mlrt_ops.dtypes import F32, DType
from mlrt_ops.formula import Expr, Unsupported

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4

# erf(x) = x P(x²) / Q(x²), a minimax fit on [0, 3.93]. Past that, float32 rounds erf to 1.
_ERF_LIMIT = 3.93
_ERF_P = (1.12837915, 0.190783875, 0.0527902921, 0.0037796113, 0.00028480868, 2.04197077e-06)
_ERF_Q = (1.0, 0.502410526, 0.114257541, 0.0149974413, 0.00116521328, 3.8004079e-05)


def _format(x: Expr) -> tuple[DType, int, int]:
    """The integer type as wide as `x`, its mantissa's bits, and its exponent's bias."""
    if x.dtype.kind != "f":
        raise Unsupported
    info = np.finfo(x.dtype)
    return np.dtype(f"int{info.bits}"), int(info.nmant), int(info.maxexp) - 1


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.apply("fma", x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    """NaN passes through."""
    x = (x < low).where(x.like(low), x)
    return (x > high).where(x.like(high), x)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """An integer n and a float p such that exp(x) = 2**n * (1 + p)."""
    integer, mantissa, _ = _format(x)
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    shifter = x.like(1.5 * 2**mantissa)
    shifted = x.apply("fma", 1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.apply("fma", -_LN2_LOW, n.apply("fma", -_LN2_HIGH, x))
    degree = 7 if x.dtype == F32 else 13
    tail = _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return shifted.reinterpret(integer) - shifter.reinterpret(integer), tail.apply("fma", r * r, r)


def _power_of_two(n: Expr, like: Expr) -> Expr:
    _, mantissa, bias = _format(like)
    return (n + bias).apply("shl", mantissa).reinterpret(like.dtype)


def exp(x: Expr) -> Expr:
    _, mantissa, bias = _format(x)
    vanishes = x < -(bias + mantissa + 1) * math.log(2)
    high = (bias + 2) * math.log(2)
    # Masked attention scores all vanish. Computing with 0 spares them a slow underflow.
    n, p = _split_exp(vanishes.where(x.like(0), (x > high).where(x.like(high), x)))
    half = n.apply("shr", 1)  # Two factors reach subnormals and infinity, which one cannot.
    return vanishes.where(x.like(0), (p + 1) * _power_of_two(half, x) * _power_of_two(n - half, x))


def tanh(x: Expr) -> Expr:
    size = abs(x)
    n, p = _split_exp((size > 20).where(x.like(20), size) * 2)
    scale = _power_of_two(n, x)
    expm1 = p.apply("fma", scale, scale - 1)
    return (expm1 / (expm1 + 2)).apply("copysign", x)


def log(x: Expr) -> Expr:
    integer, mantissa, _ = _format(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = subnormal.where(x * 2.0**mantissa, x).reinterpret(integer)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    n = (bits - x.like(math.sqrt(0.5)).reinterpret(integer)).apply("shr", mantissa)
    f = (bits - n.apply("shl", mantissa)).reinterpret(x.dtype) - 1
    exponent = subnormal.where(n - mantissa, n).cast(np.dtype(np.int32)).cast(x.dtype)
    s = f / (f + 2)
    z = s * s
    series = z * _polynomial(z, [2 / (2 * k + 3) for k in range(4 if x.dtype == F32 else 10)])
    near = s.apply("fma", series - f, f)  # 2 atanh(s), with 2s rewritten as f - sf.
    result = exponent.apply("fma", _LN2_HIGH, exponent.apply("fma", _LN2_LOW, near))
    at_most_zero = x.apply("==", 0).where(x.like(-math.inf), math.nan)
    return (x > 0).where((x < math.inf).where(result, x), at_most_zero)


def erf(x: Expr) -> Expr:
    if x.dtype != F32:
        raise Unsupported
    z = x * x
    ratio = _clamp(x * _polynomial(z, _ERF_P) / _polynomial(z, _ERF_Q), -1, 1)
    return (z > _ERF_LIMIT**2).where(x.like(1).apply("copysign", x), ratio)
