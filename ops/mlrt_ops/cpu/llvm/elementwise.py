"""Vector code for a formula of elementwise primitives and reductions along the last axis.

A node is *uniform* if it is the same all along a row, and is then computed once, as a scalar.
Each reduction takes one pass over the row, and a last pass writes the result. A pass may park
one value in the result's row for later passes, which recompute whatever else they need.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from mlrt_ops.core.dtypes import F64, DType
from mlrt_ops.core.scalar_expr import REDUCTIONS, Node
from mlrt_ops.cpu.elementwise import uniform_nodes
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import Int, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import Frame, report
from mlrt_ops.cpu.microkernels import Formula

_BLOCK = 4096
_RESULT = -1


class _Row:
    """Emits the code for one row. Arrays go by the positions of their inputs, or _RESULT."""

    def __init__(self, frame: Frame, routine: Formula, strides: dict[int, Int]) -> None:
        """Only arrays with gaps have `strides`."""
        self._code, self._nodes, self._lanes = frame.code, routine.nodes, routine.lanes
        self._uniform = uniform_nodes(routine.nodes, routine.readings)
        self._reduces = any(node[0] in REDUCTIONS for node in routine.nodes)
        self._has_row = routine.readings[-1] in ("dense", "gaps")
        self._strides, self._length, self._failed = strides, frame.columns, frame.failed
        self._starts: dict[int, Int] = {}
        self._scalars: dict[int, Value] = {}
        self._splats: dict[int, Value] = {}
        self._parked: int | None = None

    def begin(self, fixed: dict[int, Int]) -> None:
        """Computes what is the same for every row, from the inputs at these addresses."""
        self._starts = fixed
        for index, (op, args, _, detail) in enumerate(self._nodes):
            ready = detail in fixed if op == "input" else all(a in self._scalars for a in args)
            if ready:
                self._scalars[index] = self._scalar(index)
                self._splats[index] = self._code.splat(self._scalars[index], self._lanes)

    def emit(self, starts: dict[int, Int]) -> None:
        code, root, self._starts = self._code, len(self._nodes) - 1, starts
        for index in range(root + 1):
            if self._uniform[index] and index not in self._scalars:
                self._scalars[index] = self._scalar(index)
        if self._has_row:
            self._sweep(root, root, lambda value, mask: None)
        else:
            primitives.store(code, starts[_RESULT], self._nodes[root][2], self._scalars[root])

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
        if node[0] == "provided":
            with self._code.ir.if_then(
                primitives.any_of(self._code, self._code.ir.not_(args[0])), likely=False
            ):
                report(self._code, self._failed, Status.GUARD_FAILED)
            return args[1]
        operand = self._nodes[node[1][0]][2] if node[1] else node[2]
        return primitives.emit(self._code, node, args, operand)

    def _reduce(self, index: int) -> Value:
        op, (operand,), dtype, _ = self._nodes[index]
        code, builder = self._code, self._code.ir
        # Sums are kept in float64, so that a long row is as accurate as NumPy's pairwise sum.
        kept = F64 if op == "row_sum" else dtype
        start = {"row_sum": 0.0, "row_max": -math.inf, "row_min": math.inf}[op]
        neutral = code.splat(primitives.element(kept)(start), self._lanes)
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
        return primitives.convert(code, code.across_lanes(lanes, combine), kept, dtype)

    def _needed(self, target: int) -> list[int]:
        """The varying nodes that a pass computes or loads to get `target`, in order."""
        needed = set() if self._uniform[target] else {target}
        for index in range(target, -1, -1):
            if index in needed and index != self._parked:
                needed.update(arg for arg in self._nodes[index][1] if not self._uniform[arg])
        return sorted(needed)

    def _worth_parking(self, reduction: int) -> int | None:
        """The last value of this reduction's pass that a later pass reads too."""
        if not self._has_row:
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
        read = {target, *(a for i in needed for a in self._nodes[i][1])}
        splats = {
            index: self._splats.get(index) or code.splat(self._scalars[index], self._lanes)
            for index in sorted(read)
            if self._uniform[index]
        }

        def step(column: Int, count: Int | None) -> None:
            values = dict(splats)
            mask = None if count is None else code.first_lanes(count, self._lanes)
            for index in needed:
                op, args, dtype, detail = node = self._nodes[index]
                if op == "input" or index == self._parked:
                    at, stride = self._place(detail if op == "input" else _RESULT, column, dtype)
                    values[index] = (
                        primitives.load(code, at, dtype, self._lanes, mask)
                        if stride is None
                        else primitives.gather(code, at, stride, dtype, self._lanes, count)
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

        if not self._reduces:  # The last vector overlaps the one before, so none needs a mask.
            with code.range(0, self._length, self._lanes) as column:
                step(column.min(self._length - self._lanes), None)
            return
        whole = self._length - self._length % self._lanes
        if end_block is None:
            with code.range(0, whole, self._lanes) as column:
                step(column, None)
        else:
            with code.range(0, whole, _BLOCK) as first:
                with code.range(first, whole.min(first + _BLOCK), self._lanes) as column:
                    step(column, None)
                end_block()
        with code.ir.if_then(whole < self._length):
            step(whole, self._length - whole)
        if write is not None:
            self._parked = write


def formula(routine: Formula) -> ir.Module:
    positions = [*(detail for op, _, _, detail in routine.nodes if op == "input"), _RESULT]
    readings = dict(zip(positions, routine.readings, strict=True))
    arrays = [position for position in positions if readings[position] != "given"]
    given = [position for position in positions if readings[position] == "given"]
    frame = Frame(len(arrays))
    code, starts = frame.code, dict(zip(arrays, frame.starts, strict=True))
    gaps = {a: frame.column_strides[at] for at, a in enumerate(arrays) if readings[a] == "gaps"}
    row = _Row(frame, routine, gaps)
    fixed = {a: start for a, start in starts.items() if readings[a] == "once"}
    row.begin(fixed | {position: frame.own + 8 * at for at, position in enumerate(given)})
    with code.range(0, frame.rows) as index:
        row.emit({a: starts[a] + index * frame.row_strides[at] for at, a in enumerate(arrays)})
    return frame.finish()
