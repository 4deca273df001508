"""Winograd's F(2x2, 3x3): a square of four results from 16 products, where directly it takes 36.

Larger squares would save more, but lose digits and let a result depend on pixels that its window
does not cover. The method subtracts, and so may turn infinity into NaN: a result that is not
finite fails the tape, and the plain kernel then gives the right one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.cpu.gemm import Terms, combine, packed, routine_for
from mlrt_ops.lowering.views import Sizes, View

_LEAST_CHANNELS, _LEAST_SQUARES = 48, 36  # With fewer, transforms or weights cost what is saved.
_MOST_BYTES = 32 << 20  # Of a result: its products take four times as much.
# Along one axis. Each input is a pixel plus or minus another, and each filter a mix of the taps.
_INPUTS = ((0, 2, -1), (1, 2, 1), (2, 1, -1), (1, 3, -1))
_FILTERS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], F32)
_SIGNS = {sign: View.of(F32.type(sign)) for sign in (1, -1)}


def suits(shape: Sizes, w: View, axes: Sequence[Axis]) -> bool:
    plain = [(axis.taps, axis.stride, axis.dilation) for axis in axes] == [(3, 1, 1)] * 2
    if not (plain and w.is_constant and min(w.shape[:2]) >= _LEAST_CHANNELS):
        return False
    squares = shape[0] * math.prod(-(-size // 2) for size in shape[2:])
    pixels = shape[0] * math.prod(shape[2:])
    return _LEAST_SQUARES <= squares <= pixels / 3 and math.prod(shape) * 4 <= _MOST_BYTES


@attrs.frozen
class _Filter:
    row: int
    column: int

    def __call__(self, w: Array) -> Array:
        """From (filters, channels, 3, 3) to (channels, filters)."""
        mix = np.outer(_FILTERS[self.row], _FILTERS[self.column])
        total: Array = sum(
            w[..., at[0], at[1]] * mix[at] for at in zip(*mix.nonzero(), strict=True)
        )  # type: ignore[assignment]
        return total.T


def _input(a: Expr, b: Expr, c: Expr, d: Expr, down: Expr, across: Expr) -> Expr:
    return d.apply("fma", across, c).apply("fma", down, b.apply("fma", across, a))


def _output(down: Expr, across: Expr, *nine: Expr) -> Expr:
    rows = [(nine[at + 1] + nine[at + 2]).apply("fma", across, nine[at]) for at in (0, 3, 6)]
    total = (rows[1] + rows[2]).apply("fma", down, rows[0])
    return total.provided(abs(total) < math.inf)


def convolve(draft: CommandList, shape: Sizes, x: View, w: View) -> View:
    """`x` has its channels last, as has the result, and is padded for whole squares."""
    batch, filters, channels = shape[0], shape[1], x.shape[-1]
    down, across = (-(-size // 2) for size in shape[2:])

    def every_other(image: View, row: int, column: int) -> View:
        lines = image.index(1, slice(row, row + 2 * down, 2))
        return lines.index(2, slice(column, column + 2 * across, 2))

    routine, terms, sums = routine_for("matrix", filters), Terms([0], channels, 4), {}
    for row, column in itertools.product(range(4), repeat=2):
        (*lines, vertical), (*places, horizontal) = _INPUTS[row], _INPUTS[column]
        pixels = (every_other(x, *at) for at in itertools.product(lines, places))
        mixed = View.new(F32, (batch, down, across, channels))
        compute(draft, _input, mixed, *pixels, _SIGNS[vertical], _SIGNS[horizontal])
        panels = packed(w, _Filter(row, column), (), channels, filters, 1, routine)
        made = View.new(F32, (batch, down, across, filters))
        sums[row, column] = combine(draft, routine, mixed, terms, panels, made)
    result = View.new(F32, (batch, 2 * down, 2 * across, filters))
    for row, column in itertools.product(range(2), repeat=2):
        nine = (sums[row + i, column + j] for i, j in itertools.product(range(3), repeat=2))
        signs = _SIGNS[1 - 2 * row], _SIGNS[1 - 2 * column]
        compute(draft, _output, every_other(result, row, column), *signs, *nine)
    return result.index(1, slice(shape[2])).index(2, slice(shape[3]))
