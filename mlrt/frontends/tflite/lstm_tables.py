"""Lookup tables for the sigmoid and tanh of an integer LSTM, for each int16 from the lowest up.

LiteRT computes these functions in 16-bit fixed point throughout, so they are off by several steps,
and the error accumulates in the cell state. The tables reproduce its arithmetic. Inputs have
`fraction_bits` bits after the point, and results are in Q0.15, where 2**15 represents 1.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array

_ONE = 0x7FFF  # The nearest that Q0.15 comes to 1.
_ALL_INT16 = np.arange(-(2**15), 2**15)


def _multiply_q15(a: Any, b: Any) -> Any:
    return (a * b + (1 << 14)) >> 15


def _rounding_shift(x: Array, shift: int) -> Any:
    """`x / 2**shift`, rounded half away from zero."""
    return (x + (1 << shift >> 1) - (x < 0)) >> shift


def _exp_of_negative_abs(fraction_bits: int) -> Any:
    """exp(-|x|) for every int16 x.

    A Taylor series around -1/8 covers the remainder modulo 1/4. Each higher bit of |x| then
    contributes a constant factor.
    """
    magnitude, quarter = np.abs(_ALL_INT16), 1 << (fraction_bits - 2)
    remainder = -magnitude % quarter - quarter
    x = (remainder << (15 - fraction_bits)) + (1 << 12)  # The distance from -1/8.
    square = _multiply_q15(x, x)
    higher_terms = _multiply_q15(
        _rounding_shift(_multiply_q15(square, square), 2) + _multiply_q15(square, x),
        round(2**15 / 3),
    )
    exp_at_centre = round(2**15 * math.exp(-1 / 8))
    y = np.minimum(
        exp_at_centre + _multiply_q15(exp_at_centre, x + _rounding_shift(higher_terms + square, 1)),
        _ONE,
    )
    for power in range(-2, 15 - fraction_bits):
        factor = round(2**15 * math.exp(-(2.0**power)))
        y = np.where(
            (remainder + magnitude) >> (fraction_bits + power) & 1, _multiply_q15(y, factor), y
        )
    return np.where(magnitude == 0, _ONE, y)


def _two_over_one_plus(x: Array) -> Any:
    """2 / (1 + x) by three Newton steps, in Q2.13."""
    half_denominator = (x + _ONE + 1) // 2
    y = round(2**13 * 48 / 17) + _multiply_q15(half_denominator, round(2**13 * -32 / 17))
    for _ in range(3):
        y = y + 4 * _multiply_q15(y, 2**13 - _multiply_q15(half_denominator, y))
    return y


@functools.cache
def sigmoid(fraction_bits: int) -> Array:
    """The Q0.15 table of the sigmoid, for inputs with `fraction_bits` bits after the point."""
    y = np.minimum(2 * _two_over_one_plus(_exp_of_negative_abs(fraction_bits)), _ONE)
    return np.asarray(np.select([_ALL_INT16 > 0, _ALL_INT16 < 0], [y, _ONE - y], 2**14), np.int16)


@functools.cache
def tanh(fraction_bits: int) -> Array:
    """The Q0.15 table of tanh, for inputs with `fraction_bits` bits after the point."""
    y = np.minimum(4 * (_two_over_one_plus(_exp_of_negative_abs(fraction_bits - 1)) - 2**13), _ONE)
    return np.asarray(y * np.sign(_ALL_INT16), np.int16)
