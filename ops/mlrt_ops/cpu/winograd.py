"""Winograd's F(2x2, 3x3) convolution: a 2x2 tile of results from 16 multiplies instead of 36.

Each 4x4 patch of the input and each filter is transformed, each of the 16 positions is a GEMM over
the channels, and the output transform combines those. Larger tiles would save more, but would lose
digits and let a result depend on pixels outside its window.

The transforms subtract, and so may turn an infinity into NaN. A result that is not finite
therefore fails the run with `FailureKind.HAND_BACK`, and NumPy computes the right one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.scalar_expr import Expr
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import decide
from mlrt_ops.cpu import gemm, nhwc, packing
from mlrt_ops.cpu.commands import CommandList
from mlrt_ops.cpu.elementwise import compute
from mlrt_ops.lowering.views import Sizes, View

# With fewer channels or tiles, the transforms or the larger weights cost as much as is saved.
_MIN_CHANNELS = 48
_MIN_TILES = 36
_MAX_RESULT_BYTES = 32 << 20  # The GEMMs' outputs take four times as much.
# The transforms along one axis. An input is (first, second, sign): pixel first + sign * second.
_INPUT_TRANSFORM = ((0, 2, -1), (1, 2, 1), (2, 1, -1), (1, 3, -1))
_FILTER_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], F32)
# Signs are operands, so that all positions share one microkernel.
_SIGNS = {sign: View.of(F32.type(sign)) for sign in (1, -1)}


def is_profitable(weights: View, window: Sequence[Axis], shape: Sizes) -> bool:
    """Whether to use Winograd's method for an ungrouped convolution with a result of `shape`."""
    is_3x3 = [(axis.taps, axis.stride, axis.dilation) for axis in window] == [(3, 1, 1)] * 2
    if not (is_3x3 and weights.is_constant and min(weights.shape[:2]) >= _MIN_CHANNELS):
        return False
    return decide(_has_enough_tiles, *shape)


def _has_enough_tiles(*shape: int) -> bool:
    tiles = shape[0] * math.prod(ceil_div(size, 2) for size in shape[2:])
    pixels = shape[0] * math.prod(shape[2:])
    # At an odd size, the last tiles are partly wasted. On average 3 of 4 pixels must be real.
    return _MIN_TILES <= tiles <= pixels / 3 and math.prod(shape) * 4 <= _MAX_RESULT_BYTES


@attrs.frozen
class _FilterTransform:
    """Computes one of the 16 positions of the transformed filters."""

    row: int
    column: int

    def __call__(self, weights: Array) -> Any:
        """From (filters, channels, 3, 3) to (channels, filters)."""
        factors = np.outer(_FILTER_TRANSFORM[self.row], _FILTER_TRANSFORM[self.column])
        taps = zip(*factors.nonzero(), strict=True)
        return np.transpose(sum(weights[..., i, j] * factors[i, j] for i, j in taps))


def _transform_input(a: Expr, b: Expr, c: Expr, d: Expr, row_sign: Expr, column_sign: Expr) -> Expr:
    """(a ± b) ± (c ± d), for pixels a and b of one line, and c and d of another."""
    second_line = d.apply("fma", column_sign, c)
    return second_line.apply("fma", row_sign, b.apply("fma", column_sign, a))


def _transform_output(row_sign: Expr, column_sign: Expr, *block: Expr) -> Expr:
    """m0 ± (m1 + m2) along both axes of a 3x3 block of GEMM outputs."""
    rows = [(block[i + 1] + block[i + 2]).apply("fma", column_sign, block[i]) for i in (0, 3, 6)]
    total = (rows[1] + rows[2]).apply("fma", row_sign, rows[0])
    return total.provided(abs(total) < math.inf)


def convolve(
    commands: CommandList, image: View, weights: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Convolves an NHWC image into a new one. `shape` is the result's, with channels first."""
    (batch, filters, height, width), channels = shape, image.shape[-1]
    (top, bottom), (left, right) = nhwc.window_margins(image, window)
    tile_rows, tile_columns = ceil_div(height, 2), ceil_div(width, 2)
    bottom, right = bottom + 2 * tile_rows - height, right + 2 * tile_columns - width
    image = nhwc.pad(commands, image, [(top, bottom), (left, right)], F32.type(0))

    def pixel_of_each_tile(x: View, row: int, column: int) -> View:
        return x.narrow(1, row, tile_rows, step=2).narrow(2, column, tile_columns, step=2)

    microkernel = gemm.choose_microkernel("gemm", filters)
    k, outputs = gemm.ReductionAxis([0], channels, F32.itemsize), {}
    for row, column in itertools.product(range(4), repeat=2):
        (*ys, row_sign), (*xs, column_sign) = _INPUT_TRANSFORM[row], _INPUT_TRANSFORM[column]
        pixels = [pixel_of_each_tile(image, y, x) for y in ys for x in xs]
        a = View.new(F32, (batch, tile_rows, tile_columns, channels))
        compute(commands, _transform_input, a, *pixels, _SIGNS[row_sign], _SIGNS[column_sign])
        transform = _FilterTransform(row, column)
        panels = packing.pack_constant(weights, transform, (), k, filters, microkernel)
        c = View.new(F32, (batch, tile_rows, tile_columns, filters))
        outputs[row, column] = gemm.emit(commands, microkernel, a, k, panels, c)
    result = View.new(F32, (batch, 2 * tile_rows, 2 * tile_columns, filters))
    for row, column in itertools.product(range(2), repeat=2):
        block = [outputs[row + i, column + j] for i in range(3) for j in range(3)]
        signs = _SIGNS[-1 if row else 1], _SIGNS[-1 if column else 1]
        target = pixel_of_each_tile(result, row, column)
        compute(commands, _transform_output, target, *signs, *block)
    return result.narrow(1, 0, height).narrow(2, 0, width)
