"""Rules for elementwise kernels: NumPy's ufuncs, casts, activations and checks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.types import RuleError, Type
from mlrt_ops.xla.rules import Traced, Use, convert, divide, rule, widen

# JAX's functions of these names agree with NumPy's, once the operands have the dtypes of its loop.
_SAME_FOR_COMPLEX = "add subtract multiply negative positive square conjugate equal not_equal"
_SAME_FOR_COMPLEX += " absolute abs exp isnan isinf isfinite"
_SAME_FOR_REAL = """
    maximum minimum sqrt cbrt exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sin cos tan sinh
    cosh tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh hypot floor ceil trunc heaviside
    left_shift right_shift bitwise_count
"""
_MAX_MULTIPLIED_POWER = 4  # As in native code.


def _define_ufunc(name: str, lower: Callable[..., Traced], takes_complex: bool = False) -> None:
    """Make `lower(use, *operands)` the rule of a ufunc. It gets operands of one dtype."""
    ufunc: np.ufunc = getattr(np, name)

    def loop_dtypes(*operands: Any) -> tuple[DType, ...]:
        return ufunc.resolve_dtypes((*operands, None))[:-1]

    def declines(*operands: Type) -> str | None:
        is_mixed = len(set(loop_dtypes(*map(types.dtype_of, operands)))) > 1
        return "for signed and unsigned 64-bit integers together" if is_mixed else None

    @rule(f"np.{name}", declines=declines, takes_complex=takes_complex)
    def promoted(use: Use, *operands: Traced) -> Traced:
        dtype = loop_dtypes(*(x.dtype for x in operands))[0]
        return lower(use, *(widen(convert(x, dtype)) for x in operands))


def _without_use(function: Callable[..., Traced]) -> Callable[..., Traced]:
    return lambda use, *operands: function(*operands)


def _fmod(x: Traced, y: Traced) -> Traced:
    """The remainder that has the sign of `x`. For integers and a divisor of 0, it is 0."""
    x, y = jnp.broadcast_arrays(x, y)
    return lax.rem(x, y) if x.dtype.kind == "f" else jnp.where(y == 0, 0, lax.rem(x, y))


def _rounds_down(remainder: Traced, y: Traced) -> Traced:
    """Where flooring a quotient differs from truncating it."""
    return (remainder != 0) & ((remainder < 0) != (y < 0))


def _remainder(x: Traced, y: Traced) -> Traced:
    remainder = _fmod(x, y)
    result = jnp.where(_rounds_down(remainder, y), remainder + y, remainder)
    return (
        jnp.where(result == 0, jnp.copysign(result, y), result) if x.dtype.kind == "f" else result
    )


def _floor_divide(x: Traced, y: Traced) -> Traced:
    x, y = jnp.broadcast_arrays(x, y)
    remainder = _fmod(x, y)
    step = _rounds_down(remainder, y).astype(x.dtype)
    if x.dtype.kind != "f":
        return jnp.where(y == 0, 0, lax.div(x, y) - step)
    exact, nearly_whole = divide(x, y), divide(x - remainder, y) - step
    whole = jnp.floor(nearly_whole)
    whole = jnp.where(nearly_whole - whole > 0.5, whole + 1, whole)
    return jnp.where(y == 0, exact, jnp.where(nearly_whole == 0, jnp.copysign(whole, exact), whole))


def _power(use: Use, x: Traced, exponent: Traced) -> Traced:
    known = use.known[1]
    if known is not None and known.size == 1 and known.item() in range(_MAX_MULTIPLIED_POWER + 1):
        return lax.integer_pow(x, int(known.item()))
    x, exponent = jnp.broadcast_arrays(x, exponent)
    if x.dtype.kind == "f":
        return lax.pow(x, exponent)
    message = "Integers to negative integer powers are not allowed."
    use.fail_if(exponent < 0, lambda _: ValueError(message))

    def square(_: Traced, state: tuple[Traced, ...]) -> tuple[Traced, ...]:
        result, base, bits = state
        return jnp.where(bits & 1, result * base, result), base * base, bits >> 1

    # JAX's own power reads only the low six bits of an exponent.
    return lax.fori_loop(0, 8 * x.dtype.itemsize, square, (jnp.ones_like(x), x, exponent))[0]


for _name in (*_SAME_FOR_COMPLEX.split(), *_SAME_FOR_REAL.split()):
    _define_ufunc(_name, _without_use(getattr(jnp, _name)), _name in _SAME_FOR_COMPLEX.split())
_define_ufunc("divide", _without_use(divide), takes_complex=True)
_define_ufunc("fmod", _without_use(_fmod))
_define_ufunc("remainder", _without_use(_remainder))
_define_ufunc("floor_divide", _without_use(_floor_divide))
_define_ufunc("power", _power)
_define_ufunc("float_power", _power)


@rule("nn.divide")
def _truncating_divide(use: Use, x: Traced, y: Traced) -> Traced:
    x, y = (widen(convert(operand, use.dtype)) for operand in (x, y))
    if x.dtype.kind == "f":
        return divide(x, y)
    use.fail_if(y == 0, lambda _: ZeroDivisionError("integer division by zero"))
    return lax.div(*jnp.broadcast_arrays(x, y))


@rule("np.astype", "mlrt.stop_gradient", takes_complex=True)
def _unchanged(use: Use, x: Traced, **_: Any) -> Traced:
    return x


@rule("np.real", takes_complex=True)
def _real(use: Use, x: Traced) -> Traced:
    return jnp.real(x)


@rule("np.imag", takes_complex=True)
def _imaginary(use: Use, x: Traced) -> Traced:
    return jnp.imag(x)


@rule("np.where", takes_complex=True)
def _where(use: Use, condition: Traced, yes: Traced, no: Traced) -> Traced:
    return jnp.where(
        convert(condition, dtypes.BOOL), convert(yes, use.dtype), convert(no, use.dtype)
    )


@rule("nn.root")
def _root(use: Use, x: Traced, degree: float) -> Traced:
    return jnp.sqrt(widen(x)) if degree == 2 else jnp.power(widen(x), 1 / degree)


@rule("nn.erf")
def _erf(use: Use, x: Traced) -> Traced:
    return lax.erf(widen(x))


@rule("nn.sigmoid")
def _sigmoid(use: Use, x: Traced) -> Traced:
    return lax.logistic(widen(x))


@rule("nn.gelu")
def _gelu(use: Use, x: Traced, approximate: str) -> Traced:
    x = widen(x)
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return x * 0.5 * (lax.erf(x * math.sqrt(0.5)) + 1)


@rule("mlrt.zeros_like", takes_complex=True)
def _zeros_like(use: Use, x: Traced) -> Traced:
    return jnp.zeros_like(x)


@rule("mlrt.accumulate", takes_complex=True)
def _accumulate(use: Use, x: Traced, y: Traced) -> Traced:
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        raise RuleError("needs operands of one dtype, shape and length")
    return widen(x) + widen(y)


@rule("mlrt.assert")
def _assert(use: Use, condition: Traced, message: str) -> Traced:
    use.fail_if(~convert(condition, dtypes.BOOL), lambda _: RuleError(message))
    return jnp.asarray(True)


@rule("mlrt.ensure", takes_complex=True)
def _ensure(use: Use, x: Traced, condition: Traced, message: str) -> Traced:
    if use.known[1] is None or not use.known[1].all():
        use.fail_if(~convert(condition, dtypes.BOOL), lambda _: ValueError(message))
    return x
