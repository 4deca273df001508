"""Finds a short formula that gives the very results of LiteRT's sum of two 8-bit tensors.

The reference kernel takes three fixed-point products, and rounds each twice. But it has only 65,536
pairs of operands, and one affine function with one shift nearly always matches it on all of them.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from mlrt.frontends.tflite.context import Operand
from mlrt.frontends.tflite.quantized_math import quantize_multiplier
from mlrt_ops.core import dtypes
from mlrt_ops.core.dtypes import I32, I64, Array
from mlrt_ops.kernels.quantization import multiply_fixed

LEFT_SHIFT = 20  # What LiteRT shifts 8-bit operands by, before it rescales them.
_INT32_BITS = 31


class AffineSum(NamedTuple):
    """The function `(a * a_factor + b * b_factor + offset) >> shift`, in wrapping int32."""

    a_factor: int
    b_factor: int
    offset: int
    shift: int


def _rescale(x: Array, ratio: float) -> Array:
    multiplier, shift = quantize_multiplier(ratio)
    rescaled: Array = multiply_fixed(x, multiplier, shift, "twice")
    return rescaled


def find(
    a: Operand, b: Operand, sign: int, scale: float, zero_point: int, limits: tuple[int, int]
) -> AffineSum | None:
    """A function of the stored integers that equals `a + sign * b` once it is clipped to `limits`.

    `scale` and `zero_point` are the result's. Returns None if no function that is tried is exact.
    """
    common = 2 * max(a.scale, b.scale)
    left, right = np.ix_(*(np.arange(256) + int(dtypes.limits(x.dtype)[0]) for x in (a, b)))
    first, second = (
        _rescale((stored - x.quantization.zero_point) << LEFT_SHIFT, x.scale / common)
        for stored, x in ((left, a), (right, b))
    )
    steps = _rescale(first + sign * second, common / (2**LEFT_SHIFT * scale)).astype(I64)
    steps += zero_point
    shift = _INT32_BITS - (int(np.abs(steps).max()) + 2).bit_length()
    want = steps.clip(*limits)
    # A clipped result bounds the offset on one side only.
    above_low, below_high = want > limits[0], want < limits[1]
    exact = [ratio / scale * 2.0**shift for ratio in (a.scale, sign * b.scale)]
    if shift <= 0 or not (above_low.any() and below_high.any()):
        return None
    for nudges in itertools.product((0, 1, -1), repeat=2):
        a_factor, b_factor = (round(x) + nudge for x, nudge in zip(exact, nudges, strict=True))
        products = left * a_factor + right * b_factor
        offsets = (want << shift) - products
        offset = int(offsets[above_low].max())
        fits = np.abs(products + offset).max() < 1 << _INT32_BITS
        if fits and offset < offsets[below_high].min() + (1 << shift):
            return AffineSum(*np.array([a_factor, b_factor, offset, shift]).astype(I32).tolist())
    return None
