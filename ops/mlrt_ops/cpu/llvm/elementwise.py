"""Generates the SIMD microkernel for a scalar expression, with any reductions along the last axis.

A node is *uniform* if it has one value all along a row. It is then computed once, as a scalar.
Each reduction takes one pass over the row, and a last pass writes the result. A pass may *spill*
one node to the result's row for later passes, which recompute whatever else they need. Softmax, for
example, spills its exponentials.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from mlrt_ops.core.dtypes import F64, DType
from mlrt_ops.core.scalar_expr import REDUCTIONS, Node
from mlrt_ops.cpu.encoding import WORD_BYTES
from mlrt_ops.cpu.failure import Status
from mlrt_ops.cpu.llvm import primitives
from mlrt_ops.cpu.llvm.builder import FunctionBuilder, Int, Value, Variable
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import ElementwiseKernel

_SUM_BLOCK = 4096  # A float64 row is summed in blocks of this length, to keep rounding small.
_RESULT = -1  # Arrays are keyed by their input node's operand position, and the result by this.


def generate(kernel: ElementwiseKernel) -> ir.Module:
    """Returns the LLVM module of an elementwise microkernel."""
    keys = [*(position for op, _, _, position in kernel.nodes if op == "input"), _RESULT]
    modes = dict(zip(keys, kernel.modes, strict=True))
    array_keys = [key for key in keys if modes[key] != "immediate"]
    immediate_keys = [key for key in keys if modes[key] == "immediate"]
    module = MicrokernelModule(len(array_keys))
    arrays = dict(zip(array_keys, module.arrays, strict=True))
    strides = {key: x.column_stride for key, x in arrays.items() if modes[key] == "strided"}
    invariants = {key: x.start for key, x in arrays.items() if modes[key] == "invariant"}
    for index, key in enumerate(immediate_keys):
        invariants[key] = module.params + index * WORD_BYTES
    generator = _RowGenerator(module, kernel, strides)
    generator.hoist_invariants(invariants)
    with module.fn.range(0, module.rows) as row:
        generator.emit_row({key: x.row(row) for key, x in arrays.items()})
    return module.finish()


def _find_uniform_nodes(kernel: ElementwiseKernel) -> list[bool]:
    """Whether each node is uniform, that is, has one value all along a row."""
    input_modes = iter(kernel.modes)
    is_uniform: list[bool] = []
    for op, args, _, _ in kernel.nodes:
        if op == "input":
            is_uniform.append(next(input_modes) in ("immediate", "invariant", "per_row"))
        else:
            is_uniform.append(op.startswith("row_") or all(is_uniform[arg] for arg in args))
    return is_uniform


class _Sum:
    """A row's sum in SIMD lanes. It is in float64, to be as accurate as NumPy's pairwise sum."""

    def __init__(self, fn: FunctionBuilder, dtype: DType, lanes: int) -> None:
        self._fn, self._dtype = fn, dtype
        self.in_blocks = dtype == F64
        self._zero = fn.splat(primitives.element_type(F64)(0.0), lanes)
        self._total, self._earlier_blocks = Variable(fn, self._zero), Variable(fn, self._zero)

    def add(self, vector: Value, mask: Value) -> None:
        vector = primitives.convert(self._fn, vector, self._dtype, F64)
        if mask is not None:
            vector = self._fn.ir.select(mask, vector, self._zero)
        self._total.set(self._fn.ir.fadd(self._total.get(), vector))

    def end_block(self) -> None:
        self._earlier_blocks.set(self._fn.ir.fadd(self._earlier_blocks.get(), self._total.get()))
        self._total.set(self._zero)

    def result(self) -> Value:
        fn, total = self._fn, self._total.get()
        if self.in_blocks:
            total = fn.ir.fadd(total, self._earlier_blocks.get())
        return primitives.convert(fn, fn.reduce_lanes(total, fn.ir.fadd), F64, self._dtype)


class _Extreme:
    """A row's maximum or minimum in SIMD lanes. NaNs are tracked apart, which is faster."""

    def __init__(self, fn: FunctionBuilder, dtype: DType, lanes: int, is_max: bool) -> None:
        self._fn, self._is_max = fn, is_max
        identity = primitives.element_type(dtype)(-math.inf if is_max else math.inf)
        self._identity = fn.splat(identity, lanes)
        self._best, self._nans = Variable(fn, self._identity), Variable(fn, self._identity)

    def add(self, vector: Value, mask: Value) -> None:
        builder = self._fn.ir
        if mask is not None:
            vector = builder.select(mask, vector, self._identity)
        wins = builder.fcmp_ordered(">" if self._is_max else "<", vector, self._best.get())
        self._best.set(builder.select(wins, vector, self._best.get()))
        is_nan = builder.fcmp_unordered("!=", vector, vector)
        self._nans.set(builder.select(is_nan, vector, self._nans.get()))

    def result(self) -> Value:
        def combine(a: Value, b: Value) -> Value:
            return primitives.extreme(self._fn, a, b, self._is_max)

        return self._fn.reduce_lanes(combine(self._best.get(), self._nans.get()), combine)


class _RowGenerator:
    """Emits the code for one row. Nodes are referred to by their indices."""

    def __init__(
        self, module: MicrokernelModule, kernel: ElementwiseKernel, strides: dict[int, Int]
    ) -> None:
        """Starts a generator. `strides` has the column stride of each "strided" array."""
        self._module, self._fn, self._length = module, module.fn, module.columns
        self._nodes, self._lanes, self._strides = kernel.nodes, kernel.lanes, strides
        self._short_rows = kernel.short_rows
        self._is_uniform = _find_uniform_nodes(kernel)
        self._has_reductions = any(op in REDUCTIONS for op, _, _, _ in kernel.nodes)
        self._result_has_row = kernel.modes[-1] in ("contiguous", "strided")
        self._starts: dict[int, Int] = {}  # The address of each array's current row.
        self._scalars: dict[int, Value] = {}  # The uniform nodes that have been emitted.
        self._hoisted_splats: dict[int, Value] = {}
        self._spilled: int | None = None  # The node that the result's row holds.

    def hoist_invariants(self, addresses: dict[int, Int]) -> None:
        """Emits the nodes that are the same for every row, from the inputs at `addresses`."""
        self._starts = addresses
        for index, (op, args, _, position) in enumerate(self._nodes):
            if position in addresses if op == "input" else all(a in self._scalars for a in args):
                self._scalars[index] = self._emit_scalar(index)
                self._hoisted_splats[index] = self._fn.splat(self._scalars[index], self._lanes)

    def emit_row(self, starts: dict[int, Int]) -> None:
        """Emits one row's uniform nodes and its last pass. `starts` has each array's address."""
        root, self._starts = len(self._nodes) - 1, starts
        for index in range(root + 1):
            if self._is_uniform[index] and index not in self._scalars:
                self._scalars[index] = self._emit_scalar(index)
        if self._result_has_row:
            self._emit_pass(root, stored=root)
        else:
            primitives.store(self._fn, starts[_RESULT], self._dtype(root), self._scalars[root])

    def _dtype(self, index: int) -> DType:
        _, _, dtype, _ = self._nodes[index]
        return dtype

    def _args(self, index: int) -> tuple[int, ...]:
        _, args, _, _ = self._nodes[index]
        return args

    def _emit_scalar(self, index: int) -> Value:
        """Emits a uniform node as a scalar. A reduction takes a pass over the row."""
        op, args, dtype, position = node = self._nodes[index]
        if op == "input":
            return primitives.load(self._fn, self._starts[position], dtype, None)
        # A uniform operand of a row op is a row of length 1.
        if op == "row_length":
            type = primitives.element_type(dtype)
            if self._is_uniform[args[0]]:
                return type(1)
            return self._fn.ir.sitofp(self._length.value, type)
        if op in REDUCTIONS:
            return self._scalars[args[0]] if self._is_uniform[args[0]] else self._emit_reduce(index)
        return self._emit_primitive(node, [self._scalars[arg] for arg in args])

    def _emit_primitive(self, node: Node, values: Sequence[Value]) -> Value:
        fn, (op, args, dtype, _) = self._fn, node
        if op == "provided":
            condition, value = values
            with fn.ir.if_then(primitives.any_lane(fn, fn.ir.not_(condition)), likely=False):
                self._module.fail(Status.GUARD_FAILED)
            return value
        return primitives.emit(fn, node, values, self._dtype(args[0]) if args else dtype)

    def _emit_reduce(self, index: int) -> Value:
        """Emits the pass over the row for a reduction node, and returns its scalar result."""
        op, (operand,), dtype, _ = self._nodes[index]
        spill = self._choose_spill(index)
        if op == "row_sum":
            total = _Sum(self._fn, dtype, self._lanes)
            self._emit_pass(operand, spill, total.add, total.end_block if total.in_blocks else None)
            return total.result()
        extreme = _Extreme(self._fn, dtype, self._lanes, is_max=op == "row_max")
        self._emit_pass(operand, spill, extreme.add)
        return extreme.result()

    def _varying_nodes_for(self, target: int) -> list[int]:
        """The nodes, in order, that a pass computes or loads as vectors to get `target`."""
        needed = set() if self._is_uniform[target] else {target}
        for index in range(target, -1, -1):
            if index in needed and index != self._spilled:
                needed.update(arg for arg in self._args(index) if not self._is_uniform[arg])
        return sorted(needed)

    def _choose_spill(self, reduction: int) -> int | None:
        """The last node of this reduction's pass that later passes need and the result can hold."""
        if not self._result_has_row:
            return None
        later_nodes = self._nodes[reduction + 1 :]
        used_later = {arg for op, args, _, _ in later_nodes if op != "row_length" for arg in args}
        (operand,) = self._args(reduction)
        for index in reversed(self._varying_nodes_for(operand)):
            op, _, dtype, _ = self._nodes[index]
            if index in used_later and dtype == self._dtype(-1) and op != "input":
                return None if index == self._spilled else index
        return None

    def _emit_pass(
        self,
        target: int,
        stored: int | None,
        consume: Callable[[Value, Value], None] | None = None,
        end_block: Callable[[], None] | None = None,
    ) -> None:
        """Emits one loop over the row, which computes node `target`.

        It writes node `stored` to the result's row, and calls `consume(vector, mask)` on `target`.
        With `end_block`, it calls that after each block of whole vectors.
        """
        fn, lanes = self._fn, self._lanes
        varying = self._varying_nodes_for(target)
        splats = self._splat_uniform_nodes({target, *(a for i in varying for a in self._args(i))})

        def emit_vector(column: Int, count: Int | None) -> None:
            """Emits one vector of the pass. `count` is the lanes in the row, or None for all."""
            values, mask = dict(splats), None if count is None else fn.mask_below(count, lanes)
            for index in varying:
                op, args, dtype, position = node = self._nodes[index]
                if op == "input" or index == self._spilled:
                    array = position if op == "input" else _RESULT
                    values[index] = self._load(array, column, dtype, count, mask)
                else:
                    values[index] = self._emit_primitive(node, [values[arg] for arg in args])
            if stored is not None:
                self._store_result(values[stored], column, self._dtype(stored), count, mask)
            if consume is not None:
                consume(values[target], mask)

        self._emit_column_loop(emit_vector, end_block)
        if stored is not None:
            self._spilled = stored

    def _splat_uniform_nodes(self, indices: set[int]) -> dict[int, Value]:
        hoisted = self._hoisted_splats
        return {
            index: hoisted.get(index) or self._fn.splat(self._scalars[index], self._lanes)
            for index in sorted(indices)
            if self._is_uniform[index]
        }

    def _emit_column_loop(
        self, emit_vector: Callable[[Int, Int | None], None], end_block: Callable[[], None] | None
    ) -> None:
        """Emits the loop that covers a row with `emit_vector`, with a masked tail if needed."""
        fn, length, lanes = self._fn, self._length, self._lanes
        if not self._has_reductions:  # The last vector overlaps the one before, and needs no mask.
            if self._short_rows:
                with fn.ir.if_then(length < lanes):
                    emit_vector(length * 0, length)
            with fn.range(0, fn.select(length < lanes, 0, length), lanes) as column:
                emit_vector(column.min(length - lanes), None)
            return
        tail_start = length - length % lanes
        if end_block is None:
            with fn.range(0, tail_start, lanes) as column:
                emit_vector(column, None)
        else:
            with fn.range(0, tail_start, _SUM_BLOCK) as first:
                with fn.range(first, tail_start.min(first + _SUM_BLOCK), lanes) as column:
                    emit_vector(column, None)
                end_block()
        with fn.ir.if_then(tail_start < length):
            emit_vector(tail_start, length - tail_start)

    def _load(self, array: int, column: Int, dtype: DType, count: Int | None, mask: Value) -> Value:
        fn, start, stride = self._fn, self._starts[array], self._strides.get(array)
        if stride is None:
            return primitives.load(fn, start + column * dtype.itemsize, dtype, self._lanes, mask)
        address = start + column * stride
        return primitives.load_strided(fn, address, stride, dtype, self._lanes, count)

    def _store_result(
        self, value: Value, column: Int, dtype: DType, count: Int | None, mask: Value
    ) -> None:
        fn, start, stride = self._fn, self._starts[_RESULT], self._strides.get(_RESULT)
        if stride is None:
            primitives.store(fn, start + column * dtype.itemsize, dtype, value, mask)
        else:
            primitives.store_strided(fn, start + column * stride, stride, dtype, value, count)
