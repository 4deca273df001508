"""The float32 matrix product, batched, over operands with any strides.

The right operand is read in *panels*: PANEL columns, row after row. Constant weights are packed
into panels once; any other operand is packed on the stack as it is needed. Each element sums
its products in index order, so results depend on neither blocking nor threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from mlrt_ops.dtypes import F32, Array
from mlrt_ops.kernel import Tuned
from mlrt_ops.native import grid, jit
from mlrt_ops.native.loops import Code, Int, Value, Variable
from mlrt_ops.plans import PlanCache
from mlrt_ops.team import Team

_FLOAT = ir.FloatType()
# Six rows of a panel's width fill the vector registers without spilling.
_ROWS = 6
PANEL = 64 if "+avx512f" in jit.host_features().split(",") else 16
DEPTH = 384  # This much of a panel stays in the first-level cache.
_BLOCK_ROWS = 144  # And this much of the left operand in the second.
_UNROLL = 4
_PIECE_PRODUCTS = 1 << 20


def _pack(code: Code, source: Int, strides: tuple[Int, Int], size: tuple[Int, Int]) -> Int:
    """Copy `size` rows and columns of the right operand into a panel on the stack."""
    (down, across), (depth, width) = strides, size
    vector = ir.VectorType(_FLOAT, PANEL)
    panel = code.address_of(code.stack(ir.ArrayType(vector, DEPTH)))
    mask = code.first_lanes(width, PANEL)
    with code.ir.if_else(across.equals(4)) as (contiguous, strided):
        with contiguous, code.range(0, depth) as k:
            code.store(panel + k * PANEL * 4, code.load(source + k * down, vector, mask))
        with strided:
            # Columns past the edge repeat the last one; their sums are never stored.
            starts = [source + (width - 1).min(j) * across for j in range(PANEL)]
            for first in range(0, PANEL, 8):
                with code.range(0, depth) as k:
                    for j in range(first, first + 8):
                        value = code.load(starts[j] + k * down, _FLOAT)
                        code.store(panel + (k * PANEL + j) * 4, value)
    return panel


def _add_pairs(code: Code, x: Value, weights: Value, total: Value) -> Value:
    """As `fmuladd`, where each lane holds two int16, and the total's one int32."""
    short, wide = (ir.VectorType(ir.IntType(bits), 2 * PANEL) for bits in (16, 32))
    products = code.ir.mul(*(code.ir.sext(code.ir.bitcast(v, short), wide) for v in (x, weights)))
    sums = code.ir.add(*(code.shuffle(products, range(at, 2 * PANEL, 2)) for at in (0, 1)))
    return code.ir.bitcast(code.ir.add(code.ir.bitcast(total, sums.type), sums), total.type)


def _strip(
    code: Code,
    left: Sequence[Int],
    panel: Int,
    results: Sequence[Int],
    size: tuple[Int, Int],
    resumes: Value,
    paired: bool,
) -> None:
    """Multiply a few rows by one panel, adding to `results` if `resumes`."""
    depth, width = size
    vector = ir.VectorType(_FLOAT, PANEL)
    mask = code.first_lanes(width, PANEL)
    sums = [Variable(code, vector(None)) for _ in left]
    with code.ir.if_then(resumes):
        for total, address in zip(sums, results, strict=True):
            total.set(code.load(address, vector, mask))

    def accumulate(k: Int) -> None:
        weights = code.load(panel + k * PANEL * 4, vector)
        for total, row in zip(sums, left, strict=True):
            x = code.splat(code.load(row + k * 4, _FLOAT), PANEL)
            operands = x, weights, total.get()
            total.set(
                _add_pairs(code, *operands) if paired else code.intrinsic("fmuladd", *operands)
            )

    unrolled = depth - depth % _UNROLL
    with code.range(0, unrolled, _UNROLL) as k:
        for offset in range(_UNROLL):
            accumulate(k + offset)
    with code.range(unrolled, depth) as k:
        accumulate(k)
    with code.ir.if_else(width.equals(PANEL)) as (whole, partial):
        for branch, lanes in ((whole, None), (partial, mask)):  # Masked stores are slow.
            with branch:
                for total, address in zip(sums, results, strict=True):
                    code.store(address, total.get(), lanes)


def multiply_panel(
    code: Code,
    tile: grid.Tile,
    panel: Int,
    corner: tuple[Int, Int],
    size: tuple[Int, Int],
    paired: bool = False,
) -> None:
    """Multiply the tile's rows of array 0 by the panel that starts at `corner`, into array 2."""
    (a, _, c, *_), (a_row, _, c_row, *_), (k, column) = tile.origins, tile.row_strides, corner
    with code.range(0, tile.rows, _ROWS) as top:
        remaining = (tile.rows - top).min(_ROWS)
        for height in range(2, _ROWS + 1, 2):
            with code.ir.if_then(((remaining + 1) // 2).equals(height // 2)):
                # An odd last row is computed twice, which halves the variants.
                rows = [top + (remaining - 1).min(row) for row in range(height)]
                left = [a + row * a_row + k * 4 for row in rows]
                results = [c + row * c_row + column * 4 for row in rows]
                _strip(code, left, panel, results, size, k > 0, paired)


@jit.once
def _compile(packed: bool, paired: bool) -> jit.Library:
    module = ir.Module()
    code = Code(module, grid.KERNEL, 3)
    with grid.tiles(code, arrays=3, extra=2) as tile:
        b, across, (total_depth, down) = tile.origins[1], tile.column_strides[1], tile.extra
        with code.range(0, total_depth, DEPTH) as k, code.range(0, tile.columns, PANEL) as column:
            size = (total_depth - k).min(DEPTH), (tile.columns - column).min(PANEL)
            panel = b + column * across + k * down
            if not packed:
                panel = _pack(code, panel, (down, across), size)
            multiply_panel(code, tile, panel, (k, column), size, paired)
    return jit.Library(module, grid.KERNEL)


def _pack_weights(weights: Array) -> Array:
    depth, columns = weights.shape
    whole, extra = divmod(columns, PANEL)
    count = (whole + bool(extra)) * depth * PANEL
    memory = np.zeros(count + 16, F32)
    skip = -memory.ctypes.data % 64 // 4  # A panel's row then lies in one cache line.
    panels = memory[skip : skip + count].reshape(-1, depth, PANEL)
    panels[:whole] = weights[:, : whole * PANEL].reshape(depth, whole, PANEL).transpose(1, 0, 2)
    panels[whole:, :, :extra] = weights[:, whole * PANEL :]
    return panels


def _even_block(extent: int, most: int, multiple: int) -> int:
    """A block size near `most` that cuts `extent` into nearly equal parts."""
    parts = -(-extent // max(most, multiple))
    return -(-extent // (parts * multiple)) * multiple


def blocks(axes: Sequence[grid.Axis], depth: int) -> tuple[tuple[int, int], int]:
    """The size of a product's tiles, and how many make a piece."""
    rows = _even_block(axes[-2].extent, _BLOCK_ROWS, _ROWS)
    # Wide tiles reuse the left operand; a small product needs narrow ones to be shared out.
    products = math.prod(axis.extent for axis in axes) * depth
    piece = min(_PIECE_PRODUCTS * 32, max(_PIECE_PRODUCTS, products // 64))
    columns = _even_block(axes[-1].extent, piece // (rows * depth), PANEL)
    return (rows, columns), max(1, piece // (rows * columns * depth))


class Gemm:
    """Multiplies non-empty float32 operands. `weights` is the right one, if a constant matrix."""

    _paired = False

    def __init__(self, weights: Array | None) -> None:
        self._panels = None if weights is None else _pack_weights(weights)
        self._plans = PlanCache(self._plan)

    def __call__(self, team: Team, a: Array, b: Array) -> Any:
        if a.strides[-1] != 4:
            a = np.ascontiguousarray(a)
        return self._plans.get((a, b))(team, a, b)

    def _plan(self, a: Array, b: Array) -> Tuned:
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            return lambda team, a, b: None
        panels, (depth, columns) = self._panels, b.shape[-2:]
        shape = (*batch, a.shape[-2], columns)
        rank = len(shape)
        left = grid.broadcast_strides(a.shape, a.strides, rank)
        right = grid.broadcast_strides(b.shape, b.strides, rank)
        out = grid.dense_strides(shape, 4)
        down, across = right[-2:] if panels is None else (PANEL * 4, depth * 4)
        outer = list(map(grid.Axis, batch, zip(left, right, out, strict=True)))
        rows = grid.Axis(shape[-2], (left[-2], 0, out[-2]))
        # Where the right operand is shared, the batch may simply be more rows.
        axes = grid.merged([*outer, rows])
        if not axes or axes[-1].strides[1]:
            axes.append(grid.Axis(1, rows.strides))
        axes.append(grid.Axis(columns, (0, across, 4)))

        tiles = grid.plan(
            _compile(panels is not None, self._paired), axes, *blocks(axes, depth), (depth, down)
        )

        def run(team: Team, a: Array, b: Array) -> Array:
            result = np.empty(shape, F32)
            tiles.run(team, a, b if panels is None else panels, result)
            return result

        return run


class PairedGemm(Gemm):
    """Multiplies int16 by constant int16 into int32, moving each pair of them as one float."""

    _paired = True

    def __init__(self, weights: Array) -> None:
        pairs = _in_pairs(weights.T).T
        super().__init__(pairs)
        self._like = np.broadcast_to(F32.type(0), pairs.shape)

    def __call__(self, team: Team, a: Array, b: Array | None = None) -> Any:
        return super().__call__(team, _in_pairs(a), self._like).view(np.int32)


def _in_pairs(x: Array) -> Array:
    if x.shape[-1] % 2:
        x = np.concatenate([x, np.zeros_like(x[..., :1])], -1)
    return np.ascontiguousarray(x).view(F32)
