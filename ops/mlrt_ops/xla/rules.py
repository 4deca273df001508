"""The table of rules that turn kernels into operations of JAX, and the helpers that they share.

A rule is `rule(use, *operands, **attributes)`. Its operands are JAX's tracers, except for the
*static* ones, whose elements it needs: those are NumPy arrays. Its result is then converted to the
kernel's dtype, so a rule computes on 16-bit floats in float32, as the kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import jax.numpy as jnp
import numpy as np
from jax import lax

from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import BOOL, F32, I32, I64, Array, DType

Traced: TypeAlias = Any  # An array of JAX, inside the function that is being compiled.
_Function = TypeVar("_Function", bound=Callable[..., Any])


@attrs.frozen
class Check:
    """A condition that the device tests, since XLA cannot raise an error itself."""

    has_failed: Traced  # A boolean scalar.
    detail: Traced  # An int64 scalar for the message, such as an index.
    error: Callable[[int], Exception]


@attrs.define
class Use:
    """One use of a kernel: its result's type, what is known of its operands, and its checks."""

    dtype: DType
    shape: tuple[Any, ...]
    known: Sequence[Array | None]
    checks: list[Check] = attrs.Factory(list)

    def fail_if(self, is_wrong: Traced, error: Callable[[int], Exception], of: Traced = 0) -> None:
        """Make the call raise `error` if `is_wrong` anywhere. It gets such an element of `of`."""
        if is_wrong.size:
            detail = jnp.where(is_wrong, jnp.asarray(of).astype(I64), np.iinfo(I64).min).max()
            self.checks.append(Check(is_wrong.any(), detail, error))


@attrs.frozen
class Rule:
    """How a kernel runs on a device.

    Attributes:
        declines: Given the operands' types and the attributes, says what the rule does not cover.
        static: Given the attributes, the positions of the static data operands. By default they
            are the kernel's `shape_operands`.
    """

    lower: Callable[..., Traced]
    declines: Callable[..., str | None] | None = None
    static: Callable[..., Sequence[int]] | None = None
    takes_complex: bool = False


RULES: dict[str, Rule] = {}


def rule(
    *names: str,
    declines: Callable[..., str | None] | None = None,
    static: Callable[..., Sequence[int]] | None = None,
    takes_complex: bool = False,
) -> Callable[[_Function], _Function]:
    """Return a decorator that makes a function the rule of the kernels `names`."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names, Rule(function, declines, static, takes_complex)))
        return function

    return register


def wide_dtype(dtype: DType) -> DType:
    return F32 if dtype.itemsize < 4 and dtypes.is_float(dtype) else dtype


def widen(x: Traced) -> Traced:
    return x.astype(wide_dtype(x.dtype))


def convert(x: Traced, dtype: DType) -> Traced:
    """`x.astype(dtype)`, as NumPy does it on this host."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if dtypes.is_float(x.dtype) and dtype.kind in "iu":
        return _float_to_integer(widen(x), dtype)
    return lax.convert_element_type(x, dtype)


def _float_to_integer(x: Traced, dtype: DType) -> Traced:
    """XLA saturates. The host converts to a 32-bit or 64-bit integer, and then wraps around."""
    via = I32 if dtype.itemsize < 4 or dtype == I32 else I64
    with np.errstate(invalid="ignore"):  # What does not fit gives these, which differ among CPUs.
        of_nan, too_high, too_low = np.array([np.nan, np.inf, -np.inf]).astype(via)
    limit = 2.0 ** (8 * via.itemsize - 1)
    whole = jnp.select([x != x, x >= limit, x < -limit], [of_nan, too_high, too_low], x.astype(via))
    if dtype == np.uint64:
        return jnp.where(x >= limit, x.astype(dtype), whole.astype(dtype))
    return whole.astype(dtype)


def extreme(reduce: Callable[..., Traced], x: Traced, axis: Any, **options: Any) -> Traced:
    """Apply `jnp.max` or `jnp.min`. XLA's CPU library would pass over a NaN in a large tensor."""
    result = reduce(x, axis, **options)
    if not dtypes.is_float(x.dtype):
        return result
    return jnp.where(jnp.isnan(x).any(axis).reshape(result.shape), np.nan, result)


def divide(x: Traced, divisor: Traced) -> Traced:
    """`x / divisor`, correctly rounded.

    XLA would multiply by the reciprocal of a divisor that it sees broadcast, and then `x / x.max()`
    could miss 1, and a quantized number could be a step out.
    """
    shape = jnp.broadcast_shapes(x.shape, jnp.shape(divisor))
    return x / lax.optimization_barrier(jnp.broadcast_to(jnp.asarray(divisor, x.dtype), shape))
