"""Winograd's F(2x2, 3x3) convolution: a 2x2 tile of results from 16 multiplies instead of 36.

Each 4x4 patch of the input and each filter is transformed, each of the 16 positions is a GEMM over
the channels, and the output transform combines those. Larger tiles would save more, but would lose
digits and let a result depend on pixels outside its window.

The transforms subtract, and so may turn an infinity into NaN. A result that is not finite
therefore fails the run with `FailureKind.HAND_BACK`, and NumPy computes the right one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.core.dims import ceil_div
from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import decide
from mlrt_ops.cpu import gemm, microkernels, nhwc, packing
from mlrt_ops.cpu.commands import Access, Command, CommandList, Reach
from mlrt_ops.cpu.copy import contiguous
from mlrt_ops.cpu.encoding import WinogradParams
from mlrt_ops.cpu.microkernels import ROW_LANES, WinogradKernel, WinogradTransform
from mlrt_ops.host.alignment import CACHE_LINE
from mlrt_ops.lowering.views import Buffer, Sizes, View

_POSITIONS = 16
# The transforms take time for channels + filters, and the GEMMs save it for channels * filters.
_MIN_PRODUCT_PER_SUM = 10
# With up to this many channels + filters, enough tiles fit scratch memory to fuse the three steps.
_MAX_FUSED_CHANNELS = 160
# Beyond that, the larger weights need enough tiles to repay them, and the steps need memory.
_MIN_TILES = 36
_MAX_RESULT_BYTES = 32 << 20  # The GEMMs' outputs take four times as much.
_NS_PER_CHANNEL = 1.5  # For either transform of one tile, on the reference machine.
_FILTER_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], F32)


def is_profitable(weights: View, window: Sequence[Axis], shape: Sizes) -> bool:
    """Whether to use Winograd's method for an ungrouped convolution with a result of `shape`."""
    is_3x3 = [(axis.taps, axis.stride, axis.dilation) for axis in window] == [(3, 1, 1)] * 2
    if not (is_3x3 and weights.is_constant):
        return False
    sizes = weights.shape[:2]
    if min(sizes) < ROW_LANES or math.prod(sizes) < _MIN_PRODUCT_PER_SUM * sum(sizes):
        return False
    if sum(sizes) <= _MAX_FUSED_CHANNELS:
        return shape[2] > 1 and shape[3] > 1
    return decide(_has_enough_tiles, *shape)


def _has_enough_tiles(*shape: int) -> bool:
    tiles = shape[0] * math.prod(ceil_div(size, 2) for size in shape[2:])
    pixels = shape[0] * math.prod(shape[2:])
    # At an odd size, the last tiles are partly wasted. On average 3 of 4 pixels must be real.
    return _MIN_TILES <= tiles <= pixels / 3 and math.prod(shape) * 4 <= _MAX_RESULT_BYTES


def _transform_filters(weights: Array) -> Any:
    """From (filters, channels, 3, 3) to (positions, channels, filters)."""
    taps = weights.transpose(2, 3, 1, 0)
    result = np.zeros((4, 4, *taps.shape[2:]), F32)
    for position in np.ndindex(4, 4):
        factors = np.outer(*_FILTER_TRANSFORM[list(position)])
        for tap in zip(*factors.nonzero(), strict=True):
            result[position] += taps[tap] * factors[tap]
    return result.reshape(_POSITIONS, *taps.shape[2:])


def convolve(
    commands: CommandList, image: View, weights: View, window: Sequence[Axis], shape: Sizes
) -> View:
    """Convolves an NHWC image into a new one. `shape` is the result's, with channels first."""
    (batch, filters, height, width), channels = shape, image.shape[-1]
    if image.has_strided_rows:
        image = contiguous(commands, image)
    (top, _), (left, _) = nhwc.window_margins(image, window)
    grid = ceil_div(height, 2), ceil_div(width, 2)
    tiles, is_fused = batch * grid[0] * grid[1], channels + filters <= _MAX_FUSED_CHANNELS
    microkernel = gemm.choose_microkernel("gemm", filters)
    k = gemm.ReductionAxis([0], channels, F32.itemsize)
    panels = packing.pack_constant(
        weights, _transform_filters, (_POSITIONS,), k, filters, microkernel
    )
    a = _new_positions(tiles, channels, is_fused)
    c = _new_positions(tiles, filters + -filters % microkernel.panel_width, is_fused)
    reach: Reach = "row" if is_fused else "any"

    def transform(
        name: WinogradTransform, columns: int, arrays: list[Access], params: Sizes, **traits: Any
    ) -> None:
        kernel = WinogradKernel(name, microkernels.vector_unit().lanes)
        ns = tiles * (columns * _NS_PER_CHANNEL)
        commands.add(
            Command(kernel, (tiles,), columns, arrays, ns, params, splits_columns=False, **traits)
        )

    source = Access(image.as_strided((tiles, channels), (0, F32.itemsize)), "any")
    layout = *image.shape[1:3], top, left, *image.strides[:3]
    params = WinogradParams._make((*grid, a.strides[0], *layout))
    transform("input", channels, [source, Access(_by_tile(a), reach)], params)
    if is_fused:
        side_by_side = (_POSITIONS * panels.shape[1], *panels.shape[2:])
        panels = panels.as_strided(side_by_side, panels.strides[1:])
        gemm.emit(commands, microkernel, _by_tile(a), k, panels, _by_tile(c), groups=_POSITIONS)
    else:
        gemm.emit(commands, microkernel, a, k, panels, c)
    result = nhwc.new_image(F32, shape)
    target = Access(result.as_strided((tiles, filters), result.strides[2:]), "any")
    transform(
        "output",
        filters,
        [Access(_by_tile(c), reach), target],
        WinogradParams(*grid, c.strides[0], height, width),
        takes_epilogue=True,
        joins_producer=is_fused,
        stored_image=(batch, height, width),
    )
    result.buffer.row_length = filters
    return result


def _new_positions(tiles: int, columns: int, is_fused: bool) -> View:
    """A new (positions, tiles, columns). To be fused, each tile's positions are one row."""
    if is_fused:
        return View.new(F32, (_POSITIONS, tiles, columns), [1, 0, 2])
    row_bytes = columns * F32.itemsize
    stride = tiles * row_bytes + CACHE_LINE  # The positions then compete for no cache set.
    shape, strides = (_POSITIONS, tiles, columns), (stride, row_bytes, F32.itemsize)
    return View(Buffer(_POSITIONS * stride), 0, F32, shape, strides)


def _by_tile(x: View) -> View:
    """The result of `_new_positions`, with a row for each tile."""
    return x.as_strided((x.shape[1], x.strides[1] // F32.itemsize), x.strides[1:])
