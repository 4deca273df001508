"""float16 and bfloat16 in scalar expressions, which compute in float32 and store uint16.

The conversions use integer arithmetic, since not every CPU has instructions for them.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, DType
from mlrt_ops.core.scalar_expr import Expr

_F16, _BF16 = dtypes.BY_NAME["f16"], dtypes.BY_NAME["bf16"]
FLOAT16_DTYPES = frozenset([_F16, _BF16])
STORAGE_DTYPE = np.dtype(np.uint16)  # Holds the bits of a 16-bit float.
_U32 = np.dtype(np.uint32)

_EXPONENT = 0x7F800000  # The exponent bits of a float32.
_REBIAS = (127 - 15) << 23  # From the exponent bias of a float16 to that of a float32.
_EXTRA_BITS = 13  # A float32 has this many more mantissa bits than a float16.
# Bit patterns of a float16, without the sign.
_F16_INFINITY_BITS = 0x7C00
_F16_MIN_NORMAL_BITS = 0x400
_F16_MIN_SUBNORMAL = 2.0**-24
_F16_MIN_NORMAL = 2.0**-14
_F16_MAX = 65504


def load(storage: Expr, dtype: DType) -> Expr:
    """The float32 value of a `dtype` number whose bits are `storage`."""
    bits = storage.cast(_U32)
    shifted = bits.apply("shl", 16).reinterpret(F32)
    if dtype == _BF16:
        return shifted
    magnitude = bits.apply("and", 0x7FFF)
    normal = magnitude.apply("shl", _EXTRA_BITS) + _REBIAS
    normal = (magnitude < _F16_INFINITY_BITS).where(normal, normal | _EXPONENT).reinterpret(F32)
    subnormal = magnitude.reinterpret(np.dtype(np.int32)).cast(F32) * _F16_MIN_SUBNORMAL
    return (magnitude < _F16_MIN_NORMAL_BITS).where(subnormal, normal).apply("copysign", shifted)


def round_to(x: Expr, dtype: DType) -> Expr:
    """`x` rounded to the nearest `dtype` number, ties to even, but still held as a float32."""
    bits = x.reinterpret(_U32)
    if dtype == _BF16:
        nearest = (bits + 0x7FFF + bits.apply("shr", 16).apply("and", 1)).apply("and", 0xFFFF0000)
        return x.apply("!=", x).where(x.like(math.nan), nearest.reinterpret(F32))
    # Adding a number whose last bit has the weight of a float16's last bit
    # makes the CPU do the rounding.
    power = bits.apply("and", _EXPONENT).reinterpret(F32)
    power = (power < _F16_MIN_NORMAL).where(
        x.like(_F16_MIN_NORMAL), (power < 2.0**16).where(power, 2.0**16)
    )
    magnitude: Expr = abs(x) + power * 2**_EXTRA_BITS - power * 2**_EXTRA_BITS
    return (magnitude > _F16_MAX).where(x.like(math.inf), magnitude).apply("copysign", x)


def store(x: Expr, dtype: DType) -> Expr:
    """The bits of `x` as a `dtype` number. `x` must already be rounded to `dtype`."""
    high_bits = x.reinterpret(_U32).apply("shr", 16)
    if dtype == _BF16:
        return high_bits.cast(STORAGE_DTYPE)
    magnitude = abs(x)
    bits = magnitude.reinterpret(_U32)
    normal = (magnitude < math.inf).where(bits - _REBIAS, bits).apply("shr", _EXTRA_BITS)
    chosen = (magnitude < _F16_MIN_NORMAL).where((magnitude + 0.5).reinterpret(_U32), normal)
    return (chosen.apply("and", 0x7FFF) | high_bits.apply("and", 0x8000)).cast(STORAGE_DTYPE)


def _round_and_store(x: Expr, dtype: DType) -> Expr:
    return store(round_to(x, dtype), dtype)


# By dtype. These are made once, because expressions are cached by their functions' identity.
LOADS = {dtype: functools.partial(load, dtype=dtype) for dtype in FLOAT16_DTYPES}
ROUNDING_STORES = {d: functools.partial(_round_and_store, dtype=d) for d in FLOAT16_DTYPES}
