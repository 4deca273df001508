"""Vector code for a formula of elementwise primitives and reductions along the last axis.

A node is *uniform* if it is the same all along a row, and is then computed once, as a scalar.
Each reduction takes one pass over the row, and a last pass writes the result. A pass may park
one value in the result's row for later passes, which recompute whatever else they need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from mlrt_ops.dtypes import F64, DType
from mlrt_ops.formula import REDUCTIONS, Node
from mlrt_ops.native import grid, jit, primitives
from mlrt_ops.native.loops import Code, Int, Value, Variable

LANES = 16  # The same on every CPU, so that sums are taken in the same order.
_BLOCK = 4096
_RESULT = -1


def uniform_nodes(nodes: Sequence[Node], single: frozenset[int]) -> list[bool]:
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
        starts: dict[int, Int],
        strides: dict[int, Int],
        length: Int,
    ) -> None:
        """Arrays go by their positions, or _RESULT. Only those with gaps have `strides`."""
        self._code, self._nodes, self._uniform = code, nodes, uniform
        self._starts, self._strides, self._length = starts, strides, length
        self._scalars: dict[int, Value] = {}
        self._parked: int | None = None

    def emit(self) -> None:
        code, root = self._code, len(self._nodes) - 1
        for index in range(root + 1):
            if self._uniform[index]:
                self._scalars[index] = self._scalar(index)
        dtype = self._nodes[root][2]
        if self._uniform[root]:
            primitives.store(code, self._starts[_RESULT], dtype, self._scalars[root])
        else:
            self._sweep(root, root, lambda value, mask: None)

    def _scalar(self, index: int) -> Value:
        op, args, dtype, detail = node = self._nodes[index]
        code = self._code
        if op == "input":
            return primitives.load(code, self._starts[detail], dtype, None)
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
        # Beside a sum, that of whole blocks, to keep rounding small; beside an extreme, any NaN.
        total, other = Variable(code, neutral), Variable(code, neutral)

        def combine(a: Value, b: Value) -> Value:
            if op == "row_sum":
                return builder.fadd(a, b)
            wins = builder.fcmp_ordered(">" if op == "row_max" else "<", b, a)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("!=", b, b)), b, a)

        def accumulate(value: Value, mask: Value) -> None:
            value = primitives.convert(code, value, dtype, kept)
            value = value if mask is None else builder.select(mask, value, neutral)
            if op == "row_sum":
                total.set(combine(total.get(), value))
                return
            wins = builder.fcmp_ordered(">" if op == "row_max" else "<", value, total.get())
            total.set(builder.select(wins, value, total.get()))
            other.set(
                builder.select(builder.fcmp_unordered("!=", value, value), value, other.get())
            )

        def end_block() -> None:
            other.set(combine(other.get(), total.get()))
            total.set(neutral)

        in_blocks = op == "row_sum" and dtype == F64
        self._sweep(
            operand, self._worth_parking(index), accumulate, end_block if in_blocks else None
        )
        lanes = (
            total.get() if op == "row_sum" and not in_blocks else combine(total.get(), other.get())
        )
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

    def _place(self, array: int, column: Int, dtype: DType) -> tuple[Int, Int | None]:
        """The address of a column, and the stride if there are gaps."""
        stride = self._strides.get(array)
        return self._starts[array] + column * (stride or dtype.itemsize), stride

    def _sweep(
        self,
        target: int,
        write: int | None,
        use: Callable[[Value, Value], None],
        end_block: Callable[[], None] | None = None,
    ) -> None:
        """One pass that hands `target` to `use`, and stores `write` in the result's row."""
        code = self._code
        needed = self._needed(target)
        outside = sorted({a for i in needed for a in self._nodes[i][1] if self._uniform[a]})
        splats = {index: code.splat(self._scalars[index], LANES) for index in outside}

        def step(column: Int, count: Int | None) -> None:
            values = dict(splats)
            mask = None if count is None else code.first_lanes(count, LANES)
            for index in needed:
                op, args, dtype, detail = node = self._nodes[index]
                if op == "input" or index == self._parked:
                    at, stride = self._place(detail if op == "input" else _RESULT, column, dtype)
                    values[index] = (
                        primitives.load(code, at, dtype, LANES, mask)
                        if stride is None
                        else primitives.gather(code, at, stride, dtype, LANES, count)
                    )
                else:
                    values[index] = self._primitive(node, [values[arg] for arg in args])
            if write is not None:
                dtype = self._nodes[write][2]
                at, stride = self._place(_RESULT, column, dtype)
                if stride is None:
                    primitives.store(code, at, dtype, values[write], mask)
                else:
                    primitives.scatter(code, at, stride, dtype, values[write], count)
            use(values[target], mask)

        whole = self._length - self._length % LANES
        if end_block is None:
            with code.range(0, whole, LANES) as column:
                step(column, None)
        else:
            with code.range(0, whole, _BLOCK) as first:
                with code.range(first, whole.min(first + _BLOCK), LANES) as column:
                    step(column, None)
                end_block()
        with code.ir.if_then(whole < self._length):
            step(whole, self._length - whole)
        if write is not None:
            self._parked = write


def input_positions(nodes: Sequence[Node]) -> list[int]:
    return [detail for op, _, _, detail in nodes if op == "input"]


@jit.once
def compiled(
    nodes: tuple[Node, ...], single: frozenset[int], gaps: tuple[bool, ...]
) -> jit.Library:
    """`gaps` says, for each input and then the result, whether its rows are not contiguous."""
    module = ir.Module()
    code = Code(module, grid.KERNEL, 3)
    arrays = [*input_positions(nodes), _RESULT]
    with grid.tiles(code, len(arrays)) as tile, code.range(0, tile.rows) as row:
        starts = {a: tile.origins[i] + row * tile.row_strides[i] for i, a in enumerate(arrays)}
        strides = {a: tile.column_strides[i] for i, a in enumerate(arrays) if gaps[i]}
        _Row(code, nodes, uniform_nodes(nodes, single), starts, strides, tile.columns).emit()
    return jit.Library(module, grid.KERNEL)
