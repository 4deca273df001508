"""Rules for quantized numbers, and for products of them."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from mlrt_ops.core import dtypes, quantized_weights, types
from mlrt_ops.core.dtypes import F32, F64, DType
from mlrt_ops.core.types import Type
from mlrt_ops.kernels.quantization import aligned
from mlrt_ops.xla.contraction import convolve
from mlrt_ops.xla.rules import Traced, Use, convert, divide, rule, widen


def _quantize_declines(x: Type, scale: Type, zero: Type, **_: Any) -> str | None:
    dtype = types.dtype_of(zero)
    return None if dtype is not None and dtypes.is_integer(dtype) else "that quantizes to floats"


@rule("nn.quantize", declines=_quantize_declines)
def _quantize(
    use: Use, x: Traced, scale: Traced, zero: Traced, rounding: str, saturate: bool, **layout: Any
) -> Traced:
    exact = F64 if use.dtype.itemsize > 2 or x.dtype == F64 else F32
    dtype = np.result_type(x.dtype, scale.dtype)
    quotient = divide(widen(convert(x, dtype)), aligned(x, scale, **layout))
    steps = widen(quotient.astype(dtype))
    if rounding == "even":
        steps = jnp.rint(steps)
    else:  # Adding a half would carry up the number just below it.
        just_under_half = np.nextafter(steps.dtype.type(0.5), steps.dtype.type(0))
        steps = jnp.trunc(steps + jnp.copysign(just_under_half, steps))
    low, high = (exact.type(limit) for limit in dtypes.limits(use.dtype))
    return jnp.minimum(jnp.fmax(steps + aligned(x, zero, **layout).astype(exact), low), high)


@rule("nn.dequantize")
def _dequantize(use: Use, x: Traced, scale: Traced, zero: Traced, **layout: Any) -> Traced:
    exact = F64 if x.dtype.itemsize > 2 else F32
    steps = x.astype(exact) - aligned(x, zero, **layout).astype(exact)
    factor = aligned(x, widen(scale), **layout)
    return steps.astype(factor.dtype) * factor


def _centred(x: Traced, zero: Traced, dtype: DType) -> Traced:
    return x.astype(dtype) - zero.astype(dtype).reshape(zero.shape if x.ndim else ())


@rule("nn.matmul_integer")
def _matmul_integer(
    use: Use, x: Traced, w: Traced, x_zero: Traced, w_zero: Traced, dtype: DType
) -> Traced:
    return jnp.matmul(_centred(x, x_zero, dtype), _centred(w, w_zero, dtype))


@rule("nn.conv_integer")
def _conv_integer(
    use: Use, x: Traced, w: Traced, x_zero: Traced, w_zero: Traced, dtype: DType, **window: Any
) -> Traced:
    # GPUs have no convolution of 32-bit integers, and float64 holds these sums exactly.
    sums = convolve(_centred(x, x_zero, F64), _centred(w, w_zero, F64), **window)
    return jnp.rint(sums).astype(dtypes.I64)


def _round_blocks(x: Traced, block_size: int) -> Traced:
    """The device's form of `quantized_weights.round_blocks`."""
    *rows, depth = x.shape
    padded = jnp.pad(x, [*[(0, 0)] * len(rows), (0, -depth % block_size)])
    blocks = padded.reshape(*rows, -1, block_size)
    limit = jnp.abs(blocks).max(-1, keepdims=True, initial=quantized_weights.MIN_BLOCK_MAGNITUDE)
    steps = quantized_weights.MAX_ROUNDED
    rounded = jnp.rint(blocks * divide(jnp.full_like(limit, steps), limit)) * divide(limit, steps)
    return rounded.reshape(padded.shape)[..., :depth]


@rule("nn.matmul_quantized", static=lambda **_: (4,))
def _matmul_quantized(
    use: Use,
    x: Traced,
    codes: Traced,
    scale: Traced,
    zero: Traced,
    blocks: Any = None,
    *,
    depth: int,
    bits: int,
    block_size: int | None,
    round_input: bool,
) -> Traced:
    x, block_size = widen(x), block_size or depth
    if bits < 8:
        fields = codes[..., None] >> np.arange(0, 8, bits).astype("u1") & np.uint8((1 << bits) - 1)
        codes = fields.reshape(len(codes), -1)

    def for_each_code(parameter: Traced) -> Traced:
        parameter = parameter.astype(x.dtype)
        if parameter.shape[-1:] in ((), (1,)):
            return parameter
        if blocks is None:
            return jnp.repeat(parameter, block_size, 1)[:, :depth]
        return jnp.take(parameter, np.arange(parameter.shape[1])[blocks], 1, mode="clip")

    weights = (codes[:, :depth].astype(x.dtype) - for_each_code(zero)) * for_each_code(scale)
    return jnp.matmul(_round_blocks(x, block_size) if round_input else x, weights.T)
