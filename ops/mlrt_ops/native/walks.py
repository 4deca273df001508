"""Chooses the order in which a formula's code goes over its operands, from their layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrt_ops.dtypes import Array
from mlrt_ops.formula import REDUCTIONS, Node
from mlrt_ops.kernel import Tuned
from mlrt_ops.native import grid, rows
from mlrt_ops.native.rows import LANES
from mlrt_ops.team import Team
from mlrt_ops.types import TensorType

_PIECE_STEPS = 1 << 18  # Elements times nodes in one piece: some 10 µs.
_WORTH_A_COPY = 12  # Nodes. With fewer, NumPy reduces across memory sooner than we rearrange it.
_CACHE_LINE = 64
_TILE_COLUMNS = 128  # Where each is on a line of its own, the next row finds them still cached.


def _memory_order(inputs: Sequence[Array], space: Sequence[int]) -> list[int]:
    """The axes, outermost first: as the full-size inputs lie, if all lie one transposed way."""
    axes = list(range(len(space)))
    orders = [
        sorted(axes, key=lambda axis: (x.shape[axis] > 1, -abs(x.strides[axis])))
        for x in inputs
        if x.shape == space and 0 not in x.strides
    ]
    last = max((axis for axis in axes if space[axis] > 1), default=0)
    return orders[0] if orders and orders[0][-1] != last and orders[1:] == orders[:-1] else axes


def _axes(layouts: Sequence[tuple[Any, Any]], space: Sequence[int]) -> list[grid.Axis]:
    strides = [grid.broadcast_strides(*layout, len(space)) for layout in layouts]
    return list(map(grid.Axis, space, zip(*strides, strict=True)))


def _has_gaps(x: Array) -> bool:
    return x.shape[-1] > 1 and x.strides[-1] != x.itemsize


def plan(nodes: tuple[Node, ...], operands: Sequence[Array], result: TensorType) -> Tuned | None:
    """The formula's implementation for non-empty operands laid out like these, if it is good."""
    positions = rows.input_positions(nodes)
    inputs = [operands[position] for position in positions]
    dtype = result.dtype
    shape: Any = result.shape
    kept = (*shape, 1) if any(x.ndim > len(shape) for x in inputs) else shape
    if len({x[-1] for x in (kept, *(x.shape for x in inputs)) if x} - {1}) > 1:
        return None  # A reduction's rows have another length than the rest.
    space = np.broadcast_shapes(kept, *(x.shape for x in inputs)) or (1,)
    reduces = any(node[0] in REDUCTIONS for node in nodes)
    if reduces and len(nodes) < _WORTH_A_COPY and any(x.ndim and _has_gaps(x) for x in inputs):
        return None
    # NumPy's scalars are not arrays, and a row with gaps that is read often is better copied.
    copied = [not x.ndim or (_has_gaps(x) and (reduces or x.shape != space)) for x in inputs]
    layouts = [
        (x.shape, grid.dense_strides(x.shape, x.itemsize) if copy else x.strides)
        for x, copy in zip(inputs, copied, strict=True)
    ]
    order = list(range(len(kept))) if reduces or not kept else _memory_order(inputs, space)
    stored, back = [kept[axis] for axis in order], np.argsort(order).tolist()
    dense = grid.dense_strides(stored, dtype.itemsize)
    axes = _axes([*layouts, (kept, [dense[axis] for axis in back])], space)
    if reduces:
        axes = [*grid.merged(axes[:-1]), axes[-1]]
    else:
        axes = grid.merged([axes[axis] for axis in order]) or axes[-1:]
        if len(axes) > 1 and axes[-1].extent < LANES // 2 and axes[-2].extent > axes[-1].extent:
            axes[-2:] = axes[:-3:-1]  # Such short rows would leave most lanes idle.
    if len(axes) == 1:
        axes.insert(0, grid.Axis(1, axes[0].strides))

    steps, sizes = axes[-1].strides, [*(x.itemsize for x in inputs), dtype.itemsize]
    single = frozenset(p for p, step in zip(positions, steps, strict=False) if step == 0)
    if rows.uniform_nodes(nodes, single)[-1] and steps[-1]:
        return None  # The formula ignores the operand that gave the shape.
    gaps = tuple(step not in (0, size) for step, size in zip(steps, sizes, strict=True))

    elements = max(LANES, _PIECE_STEPS // len(nodes) // LANES * LANES)
    far_apart = max(map(abs, steps)) >= _CACHE_LINE
    most = _TILE_COLUMNS if far_apart else elements // LANES if gaps[-1] else elements
    width = axes[-1].extent if reduces else min(axes[-1].extent, -(-most // LANES) * LANES)
    height = min(axes[-2].extent, max(LANES if far_apart else 1, elements // width))
    grain = max(1, elements // (height * width))
    tiles = grid.plan(rows.compiled(nodes, single, gaps), axes, (height, width), grain)
    sources = list(zip(positions, copied, strict=True))
    transposed = order != sorted(order)

    def run(team: Team, *operands: Array) -> Array:
        made = np.empty(stored, dtype).transpose(back) if transposed else np.empty(shape, dtype)
        arrays = [np.ascontiguousarray(operands[p]) if copy else operands[p] for p, copy in sources]
        tiles.run(team, *arrays, made)
        return made

    return run
