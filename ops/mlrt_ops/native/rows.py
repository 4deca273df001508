"""Vector code for a formula of elementwise primitives and reductions along the last axis.

A node is *uniform* if it is the same all along a row, and is then computed once, as a scalar.
Each reduction takes one pass over the row, and a last pass writes the result. A pass may park
one value in the result's row for later passes, which recompute whatever else they need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from mlrt_ops.dtypes import F64, Array
from mlrt_ops.formula import REDUCTIONS, Node
from mlrt_ops.kernel import Tuned
from mlrt_ops.native import grid, jit, primitives
from mlrt_ops.native.loops import Code, Int, Value, Variable
from mlrt_ops.team import Team

LANES = 16  # The same on every CPU, so that sums are taken in the same order.
_PIECE_STEPS = 1 << 18  # Elements times nodes in one piece: some 10 µs.


def _uniform(nodes: Sequence[Node], single: frozenset[int]) -> list[bool]:
    """Which nodes are uniform, given the inputs whose last dimension is 1."""
    result: list[bool] = []
    for op, args, _, detail in nodes:
        if op == "input":
            result.append(detail in single)
        else:
            result.append(op.startswith("row_") or all(result[arg] for arg in args))
    return result


class _Row:
    """Emits the code for one row."""

    def __init__(
        self,
        code: Code,
        nodes: Sequence[Node],
        uniform: Sequence[bool],
        inputs: dict[int, Int],
        result: Int,
        length: Int,
    ) -> None:
        self._code, self._nodes, self._uniform = code, nodes, uniform
        self._inputs, self._result, self._length = inputs, result, length
        self._scalars: dict[int, Value] = {}
        self._parked: int | None = None

    def emit(self) -> None:
        code, root = self._code, len(self._nodes) - 1
        for index in range(root + 1):
            if self._uniform[index]:
                self._scalars[index] = self._scalar(index)
        dtype = self._nodes[root][2]
        if self._uniform[root]:
            primitives.store(code, self._result, dtype, self._scalars[root])
        else:
            self._sweep(root, root, lambda value, mask: None)

    def _scalar(self, index: int) -> Value:
        op, args, dtype, detail = node = self._nodes[index]
        code = self._code
        if op == "input":
            return primitives.load(code, self._inputs[detail], dtype, None)
        if op == "row_length":
            type = primitives.element(dtype)
            return type(1) if self._uniform[args[0]] else code.ir.sitofp(self._length.value, type)
        if op in REDUCTIONS:
            return self._scalars[args[0]] if self._uniform[args[0]] else self._reduce(index)
        return self._primitive(node, [self._scalars[arg] for arg in args])

    def _primitive(self, node: Node, args: Sequence[Value]) -> Value:
        operand = self._nodes[node[1][0]][2] if node[1] else node[2]
        return primitives.emit(self._code, node, args, operand)

    def _reduce(self, index: int) -> Value:
        op, (operand,), dtype, _ = self._nodes[index]
        code, builder = self._code, self._code.ir
        # Sums are kept in float64, so that a long row is as accurate as NumPy's pairwise sum.
        kept = F64 if op == "row_sum" else dtype
        start = {"row_sum": 0.0, "row_max": -math.inf, "row_min": math.inf}[op]
        neutral = code.splat(primitives.element(kept)(start), LANES)
        total = Variable(code, neutral)

        def combine(a: Value, b: Value) -> Value:
            if op == "row_sum":
                return builder.fadd(a, b)
            wins = builder.fcmp_ordered(">" if op == "row_max" else "<", b, a)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", b, b)), b, a)

        def accumulate(value: Value, mask: Value) -> None:
            value = primitives.convert(code, value, dtype, kept)
            value = value if mask is None else builder.select(mask, value, neutral)
            total.set(combine(total.get(), value))

        self._sweep(operand, self._worth_parking(index), accumulate)
        lanes = total.get()
        while (half := lanes.type.count // 2) > 0:
            lanes = combine(*(code.shuffle(lanes, range(at, at + half)) for at in (0, half)))
        return primitives.convert(
            code, builder.extract_element(lanes, ir.IntType(32)(0)), kept, dtype
        )

    def _needed(self, target: int) -> list[int]:
        """The varying nodes that a pass computes or loads to get `target`, in order."""
        needed = {target}
        for index in range(target, -1, -1):
            if index in needed and index != self._parked:
                needed.update(arg for arg in self._nodes[index][1] if not self._uniform[arg])
        return sorted(needed)

    def _worth_parking(self, reduction: int) -> int | None:
        """The last value of this reduction's pass that a later pass reads too."""
        if self._uniform[-1]:
            return None  # The result has no row to park in.
        later = {
            a for op, args, _, _ in self._nodes[reduction + 1 :] if op != "row_length" for a in args
        }
        dtype = self._nodes[-1][2]
        for index in reversed(self._needed(self._nodes[reduction][1][0])):
            op, _, own, _ = self._nodes[index]
            if index in later and own == dtype and op != "input":
                return None if index == self._parked else index
        return None

    def _sweep(self, target: int, write: int | None, use: Callable[[Value, Value], None]) -> None:
        """One pass that hands `target` to `use`, and stores `write` in the result's row."""
        code = self._code
        needed = self._needed(target)
        outside = sorted({a for i in needed for a in self._nodes[i][1] if self._uniform[a]})
        splats = {index: code.splat(self._scalars[index], LANES) for index in outside}

        def step(column: Int, mask: Value) -> None:
            values = dict(splats)
            for index in needed:
                op, args, dtype, detail = node = self._nodes[index]
                if op == "input" or index == self._parked:
                    row = self._inputs[detail] if op == "input" else self._result
                    values[index] = primitives.load(
                        code, row + column * dtype.itemsize, dtype, LANES, mask
                    )
                else:
                    values[index] = self._primitive(node, [values[arg] for arg in args])
            if write is not None:
                dtype = self._nodes[write][2]
                primitives.store(
                    code, self._result + column * dtype.itemsize, dtype, values[write], mask
                )
            use(values[target], mask)

        whole = self._length - self._length % LANES
        with code.range(0, whole, LANES) as column:
            step(column, None)
        with code.ir.if_then(whole < self._length):
            step(whole, code.first_lanes(self._length - whole, LANES))
        if write is not None:
            self._parked = write


def _positions(nodes: Sequence[Node]) -> list[int]:
    return [detail for op, _, _, detail in nodes if op == "input"]


@jit.once
def _compile(nodes: tuple[Node, ...], single: frozenset[int]) -> jit.Library:
    module = ir.Module()
    code = Code(module, grid.KERNEL, 3)
    positions = _positions(nodes)
    with grid.tiles(code, len(positions) + 1) as tile, code.range(0, tile.rows) as row:
        *inputs, result = (o + row * s for o, s in zip(tile.origins, tile.row_strides, strict=True))
        by_position = dict(zip(positions, inputs, strict=True))
        _Row(code, nodes, _uniform(nodes, single), by_position, result, tile.columns).emit()
    return jit.Library(module, grid.KERNEL)


def plan(nodes: tuple[Node, ...], operands: Sequence[Array], shape: Any) -> Tuned:
    """The formula's implementation for non-empty operands laid out like these."""
    positions = _positions(nodes)
    dtype = nodes[-1][2]
    inputs = [operands[position] for position in positions]
    space = np.broadcast_shapes(shape, *(x.shape for x in inputs)) or (1,)
    reduces = any(node[0] in REDUCTIONS for node in nodes)
    # Rows must be contiguous, and NumPy's scalars are not arrays: those operands get copied.
    direct = [x.ndim > 0 and (x.shape[-1] == 1 or x.strides[-1] == x.itemsize) for x in inputs]
    layouts = [
        (x.shape, x.strides if ok else grid.dense_strides(x.shape, x.itemsize))
        for x, ok in zip(inputs, direct, strict=True)
    ] + [(shape, grid.dense_strides(shape, dtype.itemsize))]
    strides = zip(*(grid.broadcast_strides(a, b, len(space)) for a, b in layouts), strict=True)
    *outer, last = map(grid.Axis, space, strides)
    axes = [*grid.merged(outer), last]
    if not reduces and (fewer := grid.merged(axes)):
        sizes = [*(x.itemsize for x in inputs), dtype.itemsize]
        if all(stride in (0, size) for stride, size in zip(fewer[-1].strides, sizes, strict=True)):
            axes = fewer
    if len(axes) == 1:
        axes.insert(0, grid.Axis(1, last.strides))
    single = frozenset(p for p, s in zip(positions, axes[-1].strides, strict=False) if s == 0)
    if _uniform(nodes, single)[-1] and axes[-1].strides[-1]:
        return lambda team, *operands: None  # The formula ignores the operand that gave the shape.
    library = _compile(nodes, single)

    elements = max(LANES, _PIECE_STEPS // len(nodes) // LANES * LANES)
    columns = axes[-1].extent if reduces else min(axes[-1].extent, elements)
    rows = min(axes[-2].extent, max(1, elements // columns))
    grain = max(1, elements // (rows * columns))
    tiles = grid.plan(library, axes, (rows, columns), grain)
    sources = list(zip(positions, direct, strict=True))

    def run(team: Team, *operands: Array) -> Array:
        result = np.empty(shape, dtype)
        arrays = [operands[p] if ok else np.ascontiguousarray(operands[p]) for p, ok in sources]
        tiles.run(team, *arrays, result)
        return result

    return run
