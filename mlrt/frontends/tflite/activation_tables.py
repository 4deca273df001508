"""Builds lookup tables for functions of one quantized integer, with an entry for each integer.

LiteRT approximates these functions, for int16 with errors of tens of steps, and models are
validated against LiteRT. The tables therefore hold LiteRT's values and not the nearest integers.
Entries run from the lowest integer up. `source` and `target` are the quantization of the function's
input and output.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mlrt.frontends.tflite.quantized_math import I16, quantize_multiplier
from mlrt.frontends.tflite.schema import Quantization
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.kernels.quantization import multiply_fixed, round_away

RealFunction: TypeAlias = Callable[[Array], Any]
_SEGMENTS = 512  # For int16, LiteRT interpolates linearly within this many segments.


def all_integers(dtype: DType) -> Array:
    low, high = dtypes.limits(dtype)
    return np.arange(low, high + 1)


def _saturate(steps: Array, dtype: DType) -> Array:
    return np.nan_to_num(steps).clip(*dtypes.limits(dtype)).astype(dtype)


def _rescale(x: Array, ratio: float) -> Array:
    """`x * ratio` in fixed point: what `quantized_math.rescale` computes at run time."""
    return np.asarray(multiply_fixed(x, *quantize_multiplier(ratio), "twice"), I64)


def _evaluate_accurately(function: RealFunction, x: Array) -> Array:
    """Evaluate in float64 and round once, to match libm. NumPy's float32 can be a few ulps off."""
    return np.asarray(function(x.astype(F64)), x.dtype)


def sampled_table(
    function: RealFunction, dtype: DType, source: Quantization, target: Quantization
) -> Array:
    """The 8-bit table of any function: dequantize, evaluate and quantize."""
    reals = (all_integers(dtype) - source.zero_point).astype(F32) * source.scale
    steps = round_away(_evaluate_accurately(function, reals) * (1 / target.scale))
    return _saturate(steps + target.zero_point, dtype)


def interpolated_table(
    function: RealFunction, source: tuple[Any, int], target: tuple[Any, int]
) -> Array:
    """The int16 table of any function, by linear interpolation between knots.

    `source` and `target` are (scale, zero point) pairs. The type of the scale sets the precision in
    which the table is computed.
    """
    (start, end), (lowest, highest) = (
        np.subtract(dtypes.limits(I16), zero_point).astype(type(scale)) * scale
        for scale, zero_point in (source, target)
    )
    width = (end - start) / _SEGMENTS
    knots = start + np.arange(_SEGMENTS + 1, dtype=width.dtype) * width
    knot_values, midpoint_values = (
        _evaluate_accurately(function, x) * (2**16 / (highest - lowest))
        for x in (knots, knots[:-1] + width / 2)
    )
    # A segment's error is largest at its midpoint, so its first knot is moved by half that error.
    heights = round_away(knot_values)
    midpoint_error = round_away((knot_values[1:] + heights[:-1]) / 2) - round_away(midpoint_values)
    heights[:-1] -= round_away(np.nan_to_num(midpoint_error) / 2)
    heights = _saturate(heights, I16)
    # Each segment covers 2**7 inputs.
    rise = np.diff(heights).astype(I64)[:, None] * np.arange(128)
    return np.ravel(heights[:-1, None] + ((rise + 64) >> 7)).astype(I16)


def int16_sigmoid_table(scale: float, as_tanh: bool) -> Array:
    """The int16 table of sigmoid or tanh. Both interpolate sigmoid(x), x >= 0, at steps of 1/24."""
    exact = 2**16 / (1 + np.exp(np.arange(513) / -48))
    ends, middles = exact[::2], exact[1::2]
    heights = np.rint(ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2).astype(I64)
    heights[-1] = 0xFFFF
    # Rescale the input so that its high bits select a knot. LiteRT special-cases the usual scales.
    factor = scale * 3 * 2**12
    if abs(math.log2(scale) + 12) < 1e-3 or (as_tanh and abs(math.log2(scale) + 11) < 1e-3):
        factor = round(factor)
    shift = min(31, max(0, math.floor(math.log2(32767 / factor))))
    x = (all_integers(I16) * int(min(factor * 2**shift, 2**31)) + (1 << shift >> 1)) >> shift
    fraction_bits = 8 if as_tanh else 9
    knot, offset = np.divmod(np.abs(x), 1 << fraction_bits)
    clamped_knot = np.minimum(knot, 254)
    rise = heights[clamped_knot + 1] - heights[clamped_knot]
    y = (heights[clamped_knot] << fraction_bits) + offset * rise
    y = np.where(knot > 254, 0xFFFF << 8 if as_tanh else 0x7FFF << 10, y)
    # Negative inputs follow by symmetry.
    if as_tanh:
        return np.asarray(np.where(x < 0, 2**23 - y + 127, y - 2**23 + 128) >> 8, I16)
    return np.asarray(np.where(x < 0, 2**25 - y + 511, y + 512) >> 10, I16)


def sqrt_table(dtype: DType, source: Quantization, target: Quantization) -> Array:
    """The table of the square root, which LiteRT rounds down."""
    reals = (all_integers(dtype) - source.zero_point).astype(F32) * source.scale
    return _saturate(np.trunc(np.sqrt(reals.clip(0)) / target.scale) + target.zero_point, dtype)


def _fixed_point_rsqrt(n: int) -> int:
    """2**20 / sqrt(n), by five Newton steps in 32 bits. It can miss the nearest integer."""
    if n == 1:
        return 2**20

    def multiply_q31(a: int, b: int) -> int:
        return (a * b + 2**30) >> 31

    bit_pairs = (31 - n.bit_length()) // 2 - 1
    half_n, x = n << 2 * bit_pairs >> 2, 1 << 28  # Both have 28 bits after the point.
    for _ in range(5):
        cube = multiply_q31(multiply_q31(x, x), x) << 6
        x = (multiply_q31(3 << 27, x) - multiply_q31(half_n, cube)) << 3
    return multiply_q31(1 << (9 + bit_pairs), multiply_q31(x, round(2**30.5)))


def rsqrt_table(dtype: DType, source: Quantization, target: Quantization) -> Array:
    """The 8-bit table of 1 / sqrt(x). An input of zero or less gives the largest integer."""
    steps = all_integers(dtype) - source.zero_point
    roots = np.array([_fixed_point_rsqrt(max(step, 1)) for step in steps.tolist()])
    ratio = 2.0**-20 / (math.sqrt(source.scale) * float(target.scale))
    return _saturate(np.where(steps > 0, _rescale(roots, ratio) + target.zero_point, np.inf), dtype)


def softmax_exp_table(scale: float) -> Array:
    """exp(-scale * n) for n up to 255, by a five-term series within each interval of 1/4."""
    x = np.rint(np.arange(256) * -scale * 2**26) / 2**26
    middle = np.floor(x * 4) / 4 + 1 / 8
    series = sum((x - middle) ** n / math.factorial(n) for n in range(5))
    return np.where(x == 0, 1, np.exp(middle) * series)


def int16_softmax_exp_table(scale: float) -> Array:
    """exp(-scale * n) for n up to 65535, in Q0.15. The exponent is clamped at -10."""
    unit = np.float64(1 / 0xFFFF)
    table = interpolated_table(np.exp, (10 * unit, 0x7FFF), (2 * unit, 0))
    indices = _rescale(-np.arange(2**16), min(scale / (10 * unit), 2**14)) + 0xFFFF
    return table.take(indices, mode="clip")


def int16_reciprocal_table() -> Array:
    """1 / (1 + n / 65535) for n up to 65535, in Q0.15."""
    unit = np.float64(1 / 0xFFFF)
    return interpolated_table(lambda x: 1 / (1 + x), (unit, -0x8000), (2 * unit, 0))


def _rescale_16bit(x: Array, ratio: float) -> tuple[Array, int]:
    """`x` times the leading 16 bits of `ratio`, and the right shift that is still to be applied."""
    multiplier, shift = quantize_multiplier(ratio)
    multiplier16 = np.asarray(min((int(multiplier) + (1 << 15)) >> 16, 0x7FFF))
    return multiply_fixed(x, multiplier16, np.asarray(15), "once").astype(I64), int(shift) - 31


def _rounding_shift(x: Array, bits: int) -> Array:
    return np.asarray(round_away(x / 2**bits), I64)


def hard_swish_table(dtype: DType, source: Quantization, target: Quantization) -> Array | None:
    """The 8-bit table of hard swish, or None if the output scale is too fine for LiteRT's method.

    LiteRT computes in 16 bits: it multiplies the rescaled input by a gate that runs from -1 to 1.
    """
    x, x_scale = (all_integers(dtype) - source.zero_point) << 7, source.scale / 128
    linear, linear_shift = _rescale_16bit(x, float(x_scale / target.scale))
    if linear_shift < 0:
        return None
    gate_ratio = float(x_scale / np.float32(3 / 32768))
    shift, limits = _rescale_16bit(x, gate_ratio)[1], dtypes.limits(I16)
    # All but one bit of a shift to the left comes first, to keep precision.
    gate = _rescale_16bit((x << max(0, -shift - 1)).clip(*limits), gate_ratio)[0]
    gate = (gate * 2).clip(*limits) if shift < 0 else _rounding_shift(gate, shift)
    product = np.trunc(((gate + 2**15) >> 1) * linear / 2**15)
    return _saturate(_rounding_shift(product, linear_shift) + target.zero_point, dtype)
