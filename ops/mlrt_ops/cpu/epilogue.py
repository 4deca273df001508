"""Merges an elementwise command into the command that writes its input, where that saves a pass.

- A convolution takes a chain of simple steps as its *epilogue*, which it applies in registers: a
  bias, a batch norm, a residual, and the bounds of a ReLU or a clip. The steps round as they would
  have apart.
- A copy, as for padding or concatenation, is elided: the writer stores to the copy's target.
- A conversion of bytes, as for an integer GEMM, is appended to the expression that computes them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from mlrt_ops.core.dtypes import F32, Array
from mlrt_ops.core.scalar_expr import Node
from mlrt_ops.core.symbolic import all_same, is_symbolic, nominal, same
from mlrt_ops.cpu.commands import Access, Command, Step
from mlrt_ops.cpu.encoding import EPILOGUE_RADIX, EpilogueParams, EpilogueStep
from mlrt_ops.cpu.microkernels import ElementwiseKernel, GemmKernel, StencilKernel, WinogradKernel
from mlrt_ops.lowering.views import Buffer, Sizes, View, dense_strides

_MAX_STEPS = 12
_MAX_CONVERSION_NODES = 6
_TABLE_PADDING = 64  # A GEMM reads whole panels, of up to this many columns.
_MIN_LINE_ROWS = 48  # A register tile cannot span lines, so shorter ones would waste too much.
_EPILOGUE_SHARE = 0.3  # Of the time that its steps would take as a command.

_Operand = Array | Access  # Constants for the columns, or else an array that a run reads.


class _Step(NamedTuple):
    op: EpilogueStep
    operand: _Operand


@attrs.define
class _Merged:
    """A command, with what has been merged into it so far."""

    command: Command
    position: int
    output: Access
    rows: Sizes
    ns: float
    steps: list[_Step] = attrs.Factory(list)

    def build(self, has_epilogue: bool) -> Command:
        command = self.command
        inputs = [_with_rows(x, command.rows, self.rows) for x in command.inputs]
        microkernel, params = command.microkernel, command.params
        if has_epilogue:
            assert isinstance(microkernel, GemmKernel | StencilKernel | WinogradKernel)
            table = _constant_table(self.steps, command.columns if self.steps else 1)
            residuals = [x for _, x in self.steps if isinstance(x, Access)]
            constants = Access(table.index(0, 0).broadcast((*self.rows, table.shape[1])), "any")
            inputs += constants, residuals[0].copy() if residuals else constants.copy()
            inputs[-1].buffer.overread |= bool(residuals)
            code = sum(op * EPILOGUE_RADIX**index for index, (op, _) in enumerate(self.steps))
            microkernel = attrs.evolve(microkernel, has_epilogue=True)
            params = [*EpilogueParams(steps=code, table_stride=table.strides[0]), *params]
        arrays, rows = [*inputs, self.output.copy()], self.rows
        if command.stored_image is not None:
            rows = command.rows
            for x in arrays[len(command.inputs) :]:
                x.reach = "any"
        return attrs.evolve(
            command,
            microkernel=microkernel,
            rows=rows,
            arrays=arrays,
            ns=self.ns,
            params=params,
            takes_epilogue=False,
        )


def merge(steps: Sequence[Step], users: Mapping[Buffer, int], saves_memory: bool) -> list[Step]:
    """Returns `steps` with epilogues merged and copies elided. No command is changed in place.

    `users` counts the steps that touch each buffer. With `saves_memory`, no output is written
    before any other step that preceded its command.
    """
    result: list[Step] = []
    writers: dict[Buffer, _Merged] = {}  # Of the buffers that have just one reader.
    last_writes: dict[Buffer, int] = {}
    commands: list[_Merged] = []
    for step in steps:
        if not isinstance(step, Command):
            writers.clear()
            result.append(step)
            continue
        merged = _try_merge(step, writers, last_writes)
        if merged is None:
            rows = step.rows if step.stored_image is None else (math.prod(step.stored_image),)
            merged = _Merged(step, len(result), step.output, rows, step.ns)
            result.append(step)
            commands.append(merged)
            if saves_memory:
                writers.clear()
        buffer = step.output.buffer
        last_writes[buffer] = max(merged.position, last_writes.get(buffer, 0))
        is_private = users[buffer] == 2 and buffer.is_temporary and not buffer.loop_carried
        if is_private and not (step.runs_alone or step.overwrites):
            writers[buffer] = merged
    _rebuild(commands, result)
    return result


def _rebuild(commands: Sequence[_Merged], result: list[Step]) -> None:
    """Replaces each command in `result` that has changed.

    A command gets an empty epilogue if it can then share another's microkernel.
    """
    with_epilogue = {merged.command.microkernel for merged in commands if merged.steps}
    for merged in commands:
        command = merged.command
        # A last axis of 1 keeps apart rows with different weights, and a new command would lose it.
        is_free = not (command.runs_alone or (len(command.rows) > 1 and same(command.rows[-1], 1)))
        has_epilogue = is_free and command.microkernel in with_epilogue
        if has_epilogue or merged.output is not command.output:
            result[merged.position] = merged.build(has_epilogue or bool(merged.steps))


def _try_merge(
    command: Command, writers: Mapping[Buffer, _Merged], last_writes: Mapping[Buffer, int]
) -> _Merged | None:
    """Merges `command` into the last writer of its inputs, and returns that, if it can."""
    kernel = command.microkernel
    if not isinstance(kernel, ElementwiseKernel) or not command.inputs or command.overwrites:
        return None
    source = max(command.inputs, key=lambda x: last_writes.get(x.buffer, -1))
    writer = writers.get(source.buffer)
    if writer is None or not _can_retarget(writer, command, source):
        return None
    if (converting := _with_conversion(writer.command, command)) is not None:
        writer.command, steps = converting, []
    elif len(kernel.nodes) > 1:
        if not writer.command.takes_epilogue:
            return None
        steps = _Matcher(kernel, command, source).match() or []
        if not steps or not _is_valid([*writer.steps, *steps]):
            return None
    else:
        steps = []
    writer.steps = [
        _Step(op, _with_rows(x, writer.rows, command.rows) if isinstance(x, Access) else x)
        for op, x in writer.steps
    ] + steps
    writer.output, writer.rows = command.output, command.rows
    writer.ns += command.ns * _EPILOGUE_SHARE
    return writer


def _with_conversion(writer: Command, reader: Command) -> Command | None:
    """`writer` with the expression of `reader` appended, if that only converts its bytes."""
    first, second = writer.microkernel, reader.microkernel
    if not (isinstance(first, ElementwiseKernel) and isinstance(second, ElementwiseKernel)):
        return None
    if len(reader.inputs) > 1 or not 1 < len(second.nodes) <= _MAX_CONVERSION_NODES:
        return None
    nodes, modes, written = list(first.nodes), list(first.modes[:-1]), first.nodes[-1][2]
    root, reader_modes, renumbered = len(nodes) - 1, iter(second.modes), list[int]()
    for op, args, dtype, detail in second.nodes:
        if op == "input" and next(reader_modes) != "immediate":
            if dtype.itemsize > 1 or {dtype.kind, written.kind} - {"i", "u"}:
                return None
            nodes.append(("bits", (root,), dtype, None))
        elif op == "input":
            positions = (position for op, _, _, position in nodes if op == "input")
            nodes.append((op, (), dtype, 1 + max(positions, default=0)))
            modes.append("immediate")
        else:
            nodes.append((op, tuple(renumbered[arg] for arg in args), dtype, detail))
        renumbered.append(len(nodes) - 1)
    kernel = attrs.evolve(first, nodes=tuple(nodes), modes=(*modes, first.modes[-1]))
    arrays = [x.copy() for x in writer.arrays]
    return attrs.evolve(
        writer, microkernel=kernel, arrays=arrays, params=[*writer.params, *reader.params]
    )


def _can_retarget(writer: _Merged, command: Command, source: Access) -> bool:
    """Whether `writer` could store each of its rows where `command` stores that row."""
    kernel, output, written = writer.command.microkernel, command.output, writer.output
    is_elementwise = isinstance(kernel, ElementwiseKernel) and written.reach == "element"
    is_stencil = isinstance(kernel, StencilKernel) and not kernel.is_planar
    if not (is_elementwise or is_stencil or writer.command.takes_epilogue):
        return False
    if not (_has_plain_rows(written) and _has_plain_rows(output) and source.reach == "element"):
        return False
    if not same(command.columns, writer.command.columns) or source.itemsize != written.itemsize:
        return False
    if not source.has_same_rows(command.rows, written, writer.rows):
        return False
    if all_same(command.rows, writer.rows):
        return True
    if len(writer.rows) > 1 or writer.command.stored_image is not None:
        return False
    return is_elementwise or nominal(command.rows[-1]) >= _MIN_LINE_ROWS


def _has_plain_rows(x: Access) -> bool:
    return same(x.column_stride, x.itemsize) and same(x.trip_stride, 0)


def _with_rows(x: Access, rows: Sizes, new_rows: Sizes) -> Access:
    """A copy of `x` for `new_rows`, which are `rows` or else a division of their one axis."""
    x = x.copy()
    if len(rows) != len(new_rows):
        x.row_strides = dense_strides(new_rows, x.row_strides[0])
    return x


def _is_valid(steps: Sequence[_Step]) -> bool:
    return len(steps) <= _MAX_STEPS and sum(isinstance(x, Access) for _, x in steps) <= 1


def _constant_table(steps: Sequence[_Step], columns: int) -> View:
    """A row of constants for each step. Equal tables share one copy, as packed weights do."""
    table = np.zeros((max(1, len(steps)), columns + -columns % _TABLE_PADDING), F32)
    for row, (_, operand) in zip(table, steps, strict=False):
        if not isinstance(operand, Access):
            row[:columns] = operand
    view = View.of(table)
    view.buffer.pack, view.buffer.pack_key = lambda: table, (table.shape, table.tobytes())
    return view


class _Matcher:
    """Reads an elementwise command as a chain of epilogue steps that starts from `source`."""

    def __init__(self, kernel: ElementwiseKernel, command: Command, source: Access) -> None:
        self._nodes, self._source = kernel.nodes, source
        self._is_static = not is_symbolic(command.columns)
        self._operands: dict[int, _Operand] = {}  # By node.
        arrays, immediates, modes = iter(command.inputs), iter(command.params), iter(kernel.modes)
        for index, (op, _, _, detail) in enumerate(kernel.nodes):
            if op == "literal":
                self._operands[index] = np.frombuffer(detail, np.uint8)
            elif op == "input" and next(modes) == "immediate":
                self._operands[index] = np.array([next(immediates)], "<i8").view(np.uint8)
            elif op == "input":
                self._operands[index] = next(arrays)

    def match(self) -> list[_Step] | None:
        """The steps in order, or None if the expression is no such chain."""
        steps: list[_Step] = []
        node = len(self._nodes) - 1
        while self._is_static and self._operands.get(node) is not self._source:
            if (found := self._last_step(node)) is None:
                return None
            node, step = found
            steps.insert(0, step)
        return steps or None

    def _last_step(self, node: int) -> tuple[int, _Step] | None:
        """The step that computes `node`, and the node that it is applied to."""
        op, args, dtype, _ = self._nodes[node]
        if op == "select":
            op, args = _as_bound(self._nodes, *args), args[1:]
        if dtype != F32 or op not in _STEPS:
            return None
        for inner, other in (args,) if op == "sub" else (args, args[::-1]):
            operand = self._operands.get(other)
            if operand is None or operand is self._source:
                continue
            constants = _constants_of(operand)
            if constants is not None and not np.isnan(constants).any():
                return inner, _Step(_STEPS[op], -constants if op == "sub" else constants)
            if op == "add" and isinstance(operand, Access) and self._is_residual(operand):
                return inner, _Step(EpilogueStep.ADD_RESIDUAL, operand)
        return None

    def _is_residual(self, x: Access) -> bool:
        # A GEMM reads whole panels, and only a temporary has slack after its end.
        return x.buffer.is_temporary and x.buffer is not self._source.buffer and _has_plain_rows(x)


_STEPS = {
    "add": EpilogueStep.ADD,
    "sub": EpilogueStep.ADD,
    "mul": EpilogueStep.MULTIPLY,
    ">": EpilogueStep.MAXIMUM,
    "<": EpilogueStep.MINIMUM,
}


def _as_bound(nodes: Sequence[Node], condition: int, a: int, b: int) -> str:
    """The comparison of a selection that `Expr.maximum` or `Expr.minimum` made, or else ""."""
    op, args, _, _ = nodes[condition]
    if op != "or":
        return ""
    (comparison, compared), is_nan = (nodes[arg][:2] for arg in args)
    is_bound = comparison in ("<", ">") and compared == (a, b) and is_nan == ("!=", (a, a))
    return comparison if is_bound else ""


def _constants_of(x: _Operand) -> Array | None:
    """The float32 values of an operand that is constant, and the same for every row."""
    if not isinstance(x, Access):
        return x[: F32.itemsize].view(F32)
    if x.buffer.pack or not all(same(stride, 0) for stride in x.row_strides):
        return None
    view = View(x.buffer, x.offset, F32, (x.columns,), (x.column_stride,), x.trip_stride)
    return view.value if view.is_constant else None
