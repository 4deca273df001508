"""Generates the microkernel of tree ensembles. `cpu.trees` describes the packed forest.

A branch on a feature is mispredicted about half the time, so a step has none. It is then a chain of
dependent loads, and `TREE_PATHS` such chains are interleaved to hide their latency. That needs no
gather instruction, which is slow on many CPUs and absent from NEON.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from mlrt_ops.cpu.encoding import TreeEntry, TreeNode, TreeParams, TreeRoot
from mlrt_ops.cpu.llvm.builder import I64, Int, IntVariable, RecordPointer, Value
from mlrt_ops.cpu.llvm.microkernel_abi import MicrokernelModule
from mlrt_ops.cpu.microkernels import TREE_VALUE_LANES, TreeKernel

_BLOCK_BYTES = 1 << 17  # Of the rows that go through all the trees together, staying in L2.
_MIN_BLOCK_ROWS = 128  # Enough to repay bringing a group of trees into cache.


def generate(kernel: TreeKernel) -> ir.Module:
    """The module of a `TreeKernel`."""
    return _Generator(kernel).generate()


class _Generator:
    """Emits the loops: over blocks of rows, then groups of trees, then the block's rows."""

    def __init__(self, kernel: TreeKernel) -> None:
        self._kernel, self._module = kernel, MicrokernelModule(3)
        self._fn, self._itemsize = self._module.fn, kernel.dtype.itemsize
        self._float = ir.FloatType() if self._itemsize == 4 else ir.DoubleType()
        self._word = ir.IntType(8 * self._itemsize)
        self._x, forest, self._scores = self._module.arrays
        self._forest = forest.start

    def generate(self) -> ir.Module:
        fn, module, kernel = self._fn, self._module, self._kernel
        trees = RecordPointer(TreeParams, module.params).trees
        row_bytes = fn.select(self._x.row_stride > 0, self._x.row_stride, 1)
        block = (Int(fn, I64(_BLOCK_BYTES)) // row_bytes + _MIN_BLOCK_ROWS) & -kernel.rows
        with fn.range(0, module.rows, block) as first:
            end = module.rows.min(first + block)
            self._clear(first, end)
            with fn.range(0, trees, kernel.trees) as tree:
                records = [(tree + i) * len(TreeRoot._fields) for i in range(kernel.trees)]
                roots = [self._index(record, TreeRoot, "cursor") for record in records]
                steps = self._index(records[0], TreeRoot, "steps")
                with fn.range(first, end, kernel.rows) as row:
                    self._score_rows(row, end, roots, steps)
        return module.finish()

    def _load(self, base: Int, position: Int, offset: int, type: Value) -> Value:
        """Loads word `position + offset` of `base`, in a form that is one x86 addressing mode."""
        fn = self._fn
        pointer = fn.ir.gep(fn.pointer(base, self._word), [position.value])
        pointer = fn.ir.bitcast(fn.ir.gep(pointer, [I64(offset)]), type.as_pointer())
        return fn.ir.load(pointer, align=1)

    def _field(self, position: Int, record: Any, name: str, type: Value) -> Value:
        """Loads a field of the forest's record at `position`. Siblings' fields are interleaved."""
        offset = record._fields.index(name) * (2 if record is TreeNode else 1)
        return self._load(self._forest, position, offset, type)

    def _index(self, position: Int, record: Any, name: str) -> Int:
        word = self._field(position, record, name, self._word)
        return Int(self._fn, word if self._word == I64 else self._fn.ir.zext(word, I64))

    def _clear(self, first: Int, end: Int) -> None:
        fn = self._fn
        identity = self._float(0.0 if self._kernel.combine == "sum" else float("nan"))
        with fn.range(first, end) as row, fn.range(0, self._module.columns) as target:
            fn.store(self._scores.row(row) + target * self._itemsize, identity)

    def _score_rows(self, row: Int, end: Int, roots: Sequence[Int], steps: Int) -> None:
        """Takes a few rows through a group of trees. Rows from `end` on repeat the last one."""
        fn, kernel = self._fn, self._kernel
        rows = [self._x.row((row + i).min(end - 1) if i else row) for i in range(kernel.rows)]
        leaves = self._find_leaves([(features, root) for features in rows for root in roots], steps)
        add = {"scalar": self._add_scalars, "dense": self._add_dense, "sparse": self._add_sparse}
        for i in range(kernel.rows):
            with fn.ir.if_then(row + i < end, likely=True):
                reached = leaves[i * kernel.trees : (i + 1) * kernel.trees]
                add[kernel.leaves](self._scores.row(row + i), reached)

    def _find_leaves(self, paths: Sequence[tuple[Int, Int]], steps: Int) -> list[Int]:
        """Follows each path, a row's address and a root, until all are at leaves."""
        fn = self._fn
        cursors = [IntVariable(fn, root) for _, root in paths]
        total, remaining = IntVariable(fn, 0), IntVariable(fn, steps)
        with fn.endless_loop() as done:
            for (features, _), cursor in zip(paths, cursors, strict=True):
                cursor.assign(self._step(features, cursor.current))
            remaining.assign(remaining.current - 1)
            fn.break_if(remaining.current < 1, done)
            # A cursor only moves forwards, so if their sum is unchanged, none has moved.
            before = total.current
            total.assign(functools.reduce(operator.add, (cursor.current for cursor in cursors)))
            fn.break_if(total.current.equals(before), done)
        return [cursor.current for cursor in cursors]

    def _step(self, features: Int, cursor: Int) -> Int:
        build = self._fn.ir
        feature = self._index(cursor, TreeNode, "feature")
        if self._kernel.flips_signs:
            bits = self._load(features, feature, 0, self._word)
            sign = self._field(cursor, TreeNode, "payload", self._word)
            value = build.bitcast(build.xor(bits, sign), self._float)
        else:
            value = self._load(features, feature, 0, self._float)
        threshold = self._field(cursor, TreeNode, "threshold", self._float)
        is_above = Int(self._fn, build.zext(build.fcmp_unordered("<", threshold, value), I64))
        return self._index(cursor, TreeNode, "next") + is_above

    # Each of these adds the leaves' weights to one row of scores, in the order of the trees.

    def _add_scalars(self, scores: Int, leaves: Sequence[Int]) -> None:
        fn = self._fn
        weights = [self._field(leaf, TreeNode, "payload", self._float) for leaf in leaves]
        fn.store(scores, functools.reduce(fn.ir.fadd, weights, fn.load(scores, self._float)))

    def _add_dense(self, scores: Int, leaves: Sequence[Int]) -> None:
        fn, targets, lanes = self._fn, self._module.columns, TREE_VALUE_LANES
        starts = [self._index(leaf, TreeNode, "payload") for leaf in leaves]

        def add(target: Int, type: Value) -> None:
            address = scores + target * self._itemsize
            weights = [self._load(self._forest, start + target, 0, type) for start in starts]
            fn.store(address, functools.reduce(fn.ir.fadd, weights, fn.load(address, type)))

        with fn.range(0, targets & -lanes, lanes) as target:
            add(target, ir.VectorType(self._float, lanes))
        while lanes := lanes // 2:  # A masked store would stall the next row's load.
            with fn.ir.if_then((targets & lanes) > 0):
                add(targets & -(2 * lanes), ir.VectorType(self._float, lanes))

    def _add_sparse(self, scores: Int, leaves: Sequence[Int]) -> None:
        fn = self._fn
        combine = {
            "sum": fn.ir.fadd,
            "min": functools.partial(fn.intrinsic, "minnum"),
            "max": functools.partial(fn.intrinsic, "maxnum"),
        }[self._kernel.combine]
        for leaf in leaves:
            cursor = IntVariable(fn, self._index(leaf, TreeNode, "payload"))
            with fn.endless_loop() as done:
                entry = cursor.current
                address = scores + self._index(entry, TreeEntry, "target") * self._itemsize
                weight = self._field(entry, TreeEntry, "weight", self._float)
                fn.store(address, combine(fn.load(address, self._float), weight))
                fn.break_if(self._index(entry, TreeEntry, "is_last") > 0, done)
                cursor.assign(entry + len(TreeEntry._fields))
