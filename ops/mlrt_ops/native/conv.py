"""Float32 convolution, as a matrix product whose right operand is never unfolded.

Once an image is padded and flattened, what one tap sees in consecutive windows is consecutive
in memory, so each row of the unfolded matrix is the image itself from some offset. The windows
that wrap round the end of a line are computed too, and left out of the result. A stride of `s`
first deals the image into `s` *phases*, within each of which the stride is 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from llvmlite import ir

from mlrt_ops.dtypes import F32, I64, Array
from mlrt_ops.kernel import Tuned
from mlrt_ops.native import gemm, grid, jit
from mlrt_ops.native.gemm import DEPTH, PANEL
from mlrt_ops.native.loops import I32, VOID, Code, Variable
from mlrt_ops.sliding import Axis
from mlrt_ops.team import Team

_FLOAT = ir.FloatType()
_FEW_FILTERS = 2  # For so few in a group, packing a panel costs more than it saves.
_RUN = 64  # Such a filter is applied to this many windows at once.
_MOST_PHASES = 16  # With more, the windows overlap little, and unfolding them is as cheap.


def _by_panels(code: Code, tile: grid.Tile) -> None:
    (_, image, _, offsets), (total_depth,) = tile.origins, tile.extra
    vector = ir.VectorType(_FLOAT, PANEL)
    panel = code.address_of(code.stack(ir.ArrayType(vector, DEPTH)))
    with code.range(0, total_depth, DEPTH) as k, code.range(0, tile.columns, PANEL) as column:
        depth, width = (total_depth - k).min(DEPTH), (tile.columns - column).min(PANEL)
        mask, start = code.first_lanes(width, PANEL), image + column * 4
        with code.range(0, depth) as row:
            seen = code.load(start + offsets.word(k + row), vector, mask)
            code.store(panel + row * PANEL * 4, seen)
            ahead = code.pointer(start + offsets.word(k + row) + 2 * PANEL * 4, _FLOAT)
            code.call("llvm.prefetch.p0", VOID, ahead, I32(0), I32(2), I32(1))
        gemm.multiply_panel(code, tile, panel, (k, column), (depth, width))


def _by_filters(code: Code, tile: grid.Tile) -> None:
    (weights, image, result, offsets), (depth,) = tile.origins, tile.extra
    vector = ir.VectorType(_FLOAT, _RUN)
    with code.range(0, tile.rows) as row, code.range(0, tile.columns, _RUN) as column:
        taps, start = weights + row * tile.row_strides[0], image + column * 4
        width = (tile.columns - column).min(_RUN)
        masks = None, code.first_lanes(width, _RUN)
        with code.ir.if_else(width.equals(_RUN)) as branches:
            for branch, mask in zip(branches, masks, strict=True):
                with branch:
                    total = Variable(code, vector(None))
                    with code.range(0, depth) as k:
                        weight = code.splat(code.load(taps + k * 4, _FLOAT), _RUN)
                        seen = code.load(start + offsets.word(k), vector, mask)
                        total.set(code.intrinsic("fmuladd", weight, seen, total.get()))
                    code.store(result + row * tile.row_strides[2] + column * 4, total.get(), mask)


@jit.once
def _compile(few_filters: bool) -> jit.Library:
    module = ir.Module()
    code = Code(module, grid.KERNEL, 3)
    with grid.tiles(code, arrays=4, extra=1) as tile:
        (_by_filters if few_filters else _by_panels)(code, tile)
    return jit.Library(module, grid.KERNEL)


@attrs.frozen
class _Dealt:
    """One spatial axis, padded and dealt into the phases that some tap reads."""

    length: int  # Of each phase.
    copies: list[tuple[slice, slice]]  # For each phase, the part that holds what part of the axis.
    phases: Array  # For each tap, the index of its phase,
    shifts: Array  # and where in that it starts.


def _deal(axis: Axis, size: int, count: int) -> _Dealt:
    shifts, residues = np.divmod(np.arange(axis.taps) * axis.dilation, axis.stride)
    used, phases = np.unique(residues, return_inverse=True)
    length, copies = count + int(shifts[-1]), []
    for residue in used.tolist():
        start = residue - axis.margins(size)[0]  # Negative if it starts in the padding.
        first = max(0, -(start // axis.stride))
        source = range(start + first * axis.stride, min(size, start + length * axis.stride))
        source = source[:: axis.stride]
        read = slice(source.start, source.stop, source.step) if source else slice(0)
        copies.append((slice(first, first + len(source)), read))
    return _Dealt(length, copies, phases, shifts)


def plan(
    image: Sequence[int], shape: Sequence[int], axes: Sequence[Axis], groups: int
) -> Tuned | None:
    """From an input of shape `image` to a result of `shape`; None where unfolding is better."""
    dealt = list(map(_deal, axes, image[2:], shape[2:]))
    phases, lengths = [len(each.copies) for each in dealt], [each.length for each in dealt]
    whole = (*shape[:3], *lengths[1:])
    columns = int(np.ravel_multi_index([count - 1 for count in shape[2:]], lengths)) + 1
    if math.prod(phases) > _MOST_PHASES or not 8 <= columns <= 2 * math.prod(shape[2:]):
        return None
    channels, filters = image[1] // groups, shape[1] // groups
    laid_out = (channels, *phases, *lengths)
    taps = np.ix_(*(range(n) for n in (channels, *(axis.taps for axis in axes))))
    pairs = list(zip(dealt, taps[1:], strict=True))
    places = [taps[0], *(d.phases[t] for d, t in pairs), *(d.shifts[t] for d, t in pairs)]
    offsets = np.ravel_multi_index(places, laid_out).ravel().astype(I64) * 4
    depth, group_bytes, row_bytes = len(offsets), math.prod(laid_out) * 4, math.prod(whole[2:]) * 4
    loops = [
        grid.Axis(shape[0], (0, groups * group_bytes, shape[1] * row_bytes, 0)),
        grid.Axis(groups, (filters * depth * 4, group_bytes, filters * row_bytes, 0)),
        grid.Axis(filters, (depth * 4, 0, row_bytes, 0)),
        grid.Axis(columns, (0, 4, 4, 0)),
    ]
    tiles = grid.plan(_compile(filters <= _FEW_FILTERS), loops, *gemm.blocks(loops, depth), [depth])
    copies: list[Any] = [
        ((..., *phase, *(to for to, _ in parts)), (..., *(source for _, source in parts)))
        for phase, parts in zip(
            np.ndindex(*phases), itertools.product(*(d.copies for d in dealt)), strict=True
        )
    ]
    as_given = all(
        axis.stride == 1 and not any(axis.margins(size))
        for axis, size in zip(axes, image[2:], strict=True)
    )
    kept: Any = (..., *map(slice, shape[2:]))

    def run(team: Team, x: Array, weights: Array) -> Any:
        source = np.ascontiguousarray(x) if as_given else np.zeros((*image[:2], *laid_out[1:]), F32)
        for to, part in () if as_given else copies:
            source[to] = x[part]
        result = np.empty(whole, F32)
        tiles.run(team, np.ascontiguousarray(weights), source, result, offsets)
        return result[kept]

    return run
