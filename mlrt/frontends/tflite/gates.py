"""The sigmoid and tanh of an integer LSTM, as tables for integers of 16 bits, from the lowest up.

LiteRT computes them with 16 bits throughout, so they are off by several steps, and the cell
remembers that. Results count 1 as 2**15.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mlrt_ops.core.dtypes import Array

_ONE = 0x7FFF
_EVERY = np.arange(-(2**15), 2**15)


def _times(a: Any, b: Any) -> Any:
    return (a * b + (1 << 14)) >> 15


def _halved(x: Array, times: int) -> Any:
    return (x + (1 << times >> 1) - (x < 0)) >> times


def _decay(bits: int) -> Any:
    """exp(-|x|), where x has `bits` after the point: a series, times a factor for each high bit."""
    size, quarter = np.abs(_EVERY), 1 << (bits - 2)
    low = -size % quarter - quarter
    x = (low << (15 - bits)) + (1 << 12)  # Its distance from -1/8.
    square = _times(x, x)
    higher = _times(_halved(_times(square, square), 2) + _times(square, x), round(2**15 / 3))
    centre = round(2**15 * math.exp(-1 / 8))
    y = np.minimum(centre + _times(centre, x + _halved(higher + square, 1)), _ONE)
    for power in range(-2, 15 - bits):
        factor = round(2**15 * math.exp(-(2.0**power)))
        y = np.where((low + size) >> (bits + power) & 1, _times(y, factor), y)
    return np.where(size == 0, _ONE, y)


def _twice_inverse(x: Array) -> Any:
    """2 / (1 + x) by three of Newton's steps, counting 1 as 2**13."""
    half = (x + _ONE + 1) // 2
    y = round(2**13 * 48 / 17) + _times(half, round(2**13 * -32 / 17))
    for _ in range(3):
        y = y + 4 * _times(y, 2**13 - _times(half, y))
    return y


@functools.cache
def sigmoid(bits: int) -> Array:
    y = np.minimum(2 * _twice_inverse(_decay(bits)), _ONE)
    return np.asarray(np.select([_EVERY > 0, _EVERY < 0], [y, _ONE - y], 2**14), np.int16)


@functools.cache
def tanh(bits: int) -> Array:
    y = np.minimum(4 * (_twice_inverse(_decay(bits - 1)) - 2**13), _ONE)
    return np.asarray(y * np.sign(_EVERY), np.int16)
