"""Functions of one quantized number, as tables with an entry for every integer.

LiteRT approximates them, in 16 bits by tens of steps, and models are checked against it. So the
tables hold its values rather than the nearest ones. Entries run from the lowest integer up.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mlrt.frontends.tflite import integers
from mlrt.frontends.tflite.integers import I16
from mlrt.frontends.tflite.records import Scheme
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import F32, F64, I64, Array, DType
from mlrt_ops.kernels.quantization import multiply_fixed, round_away

Curve: TypeAlias = Callable[[Array], Any]
_SEGMENTS = 512  # In 16 bits, a curve is this many straight lines.


def every(dtype: DType) -> Array:
    low, high = dtypes.limits(dtype)
    return np.arange(low, high + 1)


def _held(steps: Array, dtype: DType) -> Array:
    return np.nan_to_num(steps).clip(*dtypes.limits(dtype)).astype(dtype)


def times(x: Array, ratio: float) -> Array:
    """What `integers.scaled` computes at run time."""
    return np.asarray(multiply_fixed(x, *integers.fixed_point(ratio), "twice"), I64)


def _rounded_once(curve: Curve, x: Array) -> Array:
    """As a C library gives it, where NumPy's float32 may be a few units off."""
    return np.asarray(curve(x.astype(F64)), x.dtype)


def sampled(curve: Curve, dtype: DType, source: Scheme, target: Scheme) -> Array:
    """For integers of 8 bits."""
    reals = (every(dtype) - source.zero_point).astype(F32) * source.scale
    steps = round_away(_rounded_once(curve, reals) * (1 / target.scale))
    return _held(steps + target.zero_point, dtype)


def interpolated(curve: Curve, source: tuple[Any, int], target: tuple[Any, int]) -> Array:
    """For integers of 16 bits. Each scale comes with its zero point, and sets the precision."""
    (start, end), (least, most) = (
        np.subtract(dtypes.limits(I16), zero).astype(type(scale)) * scale
        for scale, zero in (source, target)
    )
    width = (end - start) / _SEGMENTS
    knots = start + np.arange(_SEGMENTS + 1, dtype=width.dtype) * width
    at, between = (
        _rounded_once(curve, x) * (2**16 / (most - least)) for x in (knots, knots[:-1] + width / 2)
    )
    # A line misses most at its middle, so its start is moved by half of that.
    heights = round_away(at)
    missed = round_away((at[1:] + heights[:-1]) / 2) - round_away(between)
    heights[:-1] -= round_away(np.nan_to_num(missed) / 2)
    heights = _held(heights, I16)
    rise = np.diff(heights).astype(I64)[:, None] * np.arange(128)
    return np.ravel(heights[:-1, None] + ((rise + 64) >> 7)).astype(I16)


def sigmoid(scale: float, as_tanh: bool) -> Array:
    """For integers of 16 bits. Both curves come from one half of the sigmoid, at steps of 1/24."""
    exact = 2**16 / (1 + np.exp(np.arange(513) / -48))
    ends, middles = exact[::2], exact[1::2]
    heights = np.rint(ends[:-1] + (middles - (ends[:-1] + ends[1:]) / 2) / 2).astype(I64)
    heights[-1] = 0xFFFF
    factor = scale * 3 * 2**12
    if abs(math.log2(scale) + 12) < 1e-3 or (as_tanh and abs(math.log2(scale) + 11) < 1e-3):
        factor = round(factor)
    shift = min(31, max(0, math.floor(math.log2(32767 / factor))))
    x = (every(I16) * int(min(factor * 2**shift, 2**31)) + (1 << shift >> 1)) >> shift
    bits = 8 if as_tanh else 9
    knot, offset = np.divmod(np.abs(x), 1 << bits)
    inside = np.minimum(knot, 254)
    y = (heights[inside] << bits) + offset * (heights[inside + 1] - heights[inside])
    y = np.where(knot > 254, 0xFFFF << 8 if as_tanh else 0x7FFF << 10, y)
    if as_tanh:
        return np.asarray(np.where(x < 0, 2**23 - y + 127, y - 2**23 + 128) >> 8, I16)
    return np.asarray(np.where(x < 0, 2**25 - y + 511, y + 512) >> 10, I16)


def root(dtype: DType, source: Scheme, target: Scheme) -> Array:
    """It is rounded down."""
    reals = (every(dtype) - source.zero_point).astype(F32) * source.scale
    return _held(np.trunc(np.sqrt(reals.clip(0)) / target.scale) + target.zero_point, dtype)


def _inverse_root(n: int) -> int:
    """2**20 / sqrt(n), by five of Newton's steps in 32 bits. It can miss the nearest integer."""
    if n == 1:
        return 2**20

    def product(a: int, b: int) -> int:
        return (a * b + 2**30) >> 31

    pairs = (31 - n.bit_length()) // 2 - 1
    half, x = n << 2 * pairs >> 2, 1 << 28  # Both have 28 bits after the point.
    for _ in range(5):
        cube = product(product(x, x), x) << 6
        x = (product(3 << 27, x) - product(half, cube)) << 3
    return product(1 << (9 + pairs), product(x, round(2**30.5)))


def inverse_root(dtype: DType, source: Scheme, target: Scheme) -> Array:
    """For integers of 8 bits. Zero, or less, gives the largest."""
    steps = every(dtype) - source.zero_point
    roots = np.array([_inverse_root(max(each, 1)) for each in steps.tolist()])
    ratio = 2.0**-20 / (math.sqrt(source.scale) * float(target.scale))
    return _held(np.where(steps > 0, times(roots, ratio) + target.zero_point, np.inf), dtype)


def decay(step: float) -> Array:
    """exp(-step * n) for n up to 255, as a series of five terms within each quarter."""
    x = np.rint(np.arange(256) * -step * 2**26) / 2**26
    middle = np.floor(x * 4) / 4 + 1 / 8
    series = sum((x - middle) ** n / math.factorial(n) for n in range(5))
    return np.where(x == 0, 1, np.exp(middle) * series)


def short_decay(step: float) -> Array:
    """exp(-step * n) for n up to 65535, where 2**15 is 1. It falls no lower than exp(-10)."""
    unit = np.float64(1 / 0xFFFF)
    curve = interpolated(np.exp, (10 * unit, 0x7FFF), (2 * unit, 0))
    places = times(-np.arange(2**16), min(step / (10 * unit), 2**14)) + 0xFFFF
    return curve.take(places, mode="clip")


def short_reciprocal() -> Array:
    """1 / (1 + n / 65535) for n up to 65535, where 2**15 is 1."""
    unit = np.float64(1 / 0xFFFF)
    return interpolated(lambda x: 1 / (1 + x), (unit, -0x8000), (2 * unit, 0))


def _times_short(x: Array, ratio: float) -> tuple[Array, int]:
    """`x` times the leading 16 bits of `ratio`, and the shift to the right that is still due."""
    multiplier, shift = integers.fixed_point(ratio)
    short = np.asarray(min((int(multiplier) + (1 << 15)) >> 16, 0x7FFF))
    return multiply_fixed(x, short, np.asarray(15), "once").astype(I64), int(shift) - 31


def _shifted(x: Array, bits: int) -> Array:
    return np.asarray(round_away(x / 2**bits), I64)


def hard_swish(dtype: DType, source: Scheme, target: Scheme) -> Array | None:
    """For integers of 8 bits. LiteRT computes it in 16, where the gate runs from -1 to 1."""
    fine, step = (every(dtype) - source.zero_point) << 7, source.scale / 128
    line, line_shift = _times_short(fine, float(step / target.scale))
    if line_shift < 0:
        return None
    gate_ratio = float(step / np.float32(3 / 32768))
    shift, limits = _times_short(fine, gate_ratio)[1], dtypes.limits(I16)
    # All but one bit of a shift to the left comes first, to keep precision.
    gate = _times_short((fine << max(0, -shift - 1)).clip(*limits), gate_ratio)[0]
    gate = (gate * 2).clip(*limits) if shift < 0 else _shifted(gate, shift)
    product = np.trunc(((gate + 2**15) >> 1) * line / 2**15)
    return _held(_shifted(product, line_shift) + target.zero_point, dtype)
