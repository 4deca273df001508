"""float16 and bfloat16 in formulas, which hold them as float32 and see their memory as uint16.

The conversions are integer arithmetic, since not every CPU has instructions for them.
"""

from __future__ import annotations

import math

import numpy as np

from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, DType
from mlrt_ops.core.scalar_expr import Expr

_F16, _BF16 = dtypes.BY_NAME["f16"], dtypes.BY_NAME["bf16"]
FLOAT16_DTYPES = frozenset([_F16, _BF16])
STORED, _WORD = np.dtype(np.uint16), np.dtype(np.uint32)

_EXPONENT = 0x7F800000  # Of a float32.
_REBIAS = (127 - 15) << 23
_SPARE_BITS = 13  # A float32 has this many more than a float16.


def loaded(stored: Expr, dtype: DType) -> Expr:
    bits = stored.cast(_WORD)
    shifted = bits.apply("shl", 16).reinterpret(F32)
    if dtype == _BF16:
        return shifted
    size = bits.apply("and", 0x7FFF)
    normal = size.apply("shl", _SPARE_BITS) + _REBIAS
    normal = (size < 0x7C00).where(normal, normal | _EXPONENT).reinterpret(F32)
    subnormal = size.reinterpret(np.dtype(np.int32)).cast(F32) * 2.0**-24
    return (size < 0x400).where(subnormal, normal).apply("copysign", shifted)


def rounded(x: Expr, dtype: DType) -> Expr:
    """The nearest number that `dtype` has, ties to even."""
    bits = x.reinterpret(_WORD)
    if dtype == _BF16:
        nearest = (bits + 0x7FFF + bits.apply("shr", 16).apply("and", 1)).apply("and", 0xFFFF0000)
        return x.apply("!=", x).where(x.like(math.nan), nearest.reinterpret(F32))
    # Adding a number whose last bit is worth a float16's makes the CPU do the rounding.
    power = bits.apply("and", _EXPONENT).reinterpret(F32)
    power = (power < 2.0**-14).where(x.like(2.0**-14), (power < 2.0**16).where(power, 2.0**16))
    size: Expr = abs(x) + power * 2**_SPARE_BITS - power * 2**_SPARE_BITS
    return (size > 65504).where(x.like(math.inf), size).apply("copysign", x)


def stored(x: Expr, dtype: DType) -> Expr:
    """The bits of `x`, which is rounded already."""
    top = x.reinterpret(_WORD).apply("shr", 16)
    if dtype == _BF16:
        return top.cast(STORED)
    size = abs(x)
    bits = size.reinterpret(_WORD)
    normal = (size < math.inf).where(bits - _REBIAS, bits).apply("shr", _SPARE_BITS)
    chosen = (size < 2.0**-14).where((size + 0.5).reinterpret(_WORD), normal)
    return (chosen.apply("and", 0x7FFF) | top.apply("and", 0x8000)).cast(STORED)
