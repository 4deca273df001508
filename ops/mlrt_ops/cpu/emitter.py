"""The CPU back end's entry point: collects the commands of one native region."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from mlrt_ops.core.dtypes import DType
from mlrt_ops.core.scalar_expr import Expr, Unsupported
from mlrt_ops.core.sliding_window import Axis
from mlrt_ops.core.symbolic import all_same, same
from mlrt_ops.cpu import conv, conv_transpose, elementwise, gather, matmul, pooling, reduction
from mlrt_ops.cpu.commands import Command, CommandList, HostCallback, Loop, Result, Step
from mlrt_ops.cpu.copy import copy, copy_to_new
from mlrt_ops.lowering.emitter_protocol import ReduceOp, ZeroPoints
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.flat_expr import FlatExpr
from mlrt_ops.lowering.views import Sizes, View


class _Update(NamedTuple):
    """The arguments of `CpuEmitter.update`, and the strides of its result."""

    x: View
    select: Callable[[View], View]
    values: View
    strides: Sizes


class CpuEmitter:
    """Implements `lowering.emitter_protocol.Emitter`, which documents the operations.

    Pass the emitter to `fusion_groups.lower` for each kernel, then call `output` and `finish`.
    """

    def __init__(self, single_kernel: bool = False) -> None:
        self._commands = CommandList(single_kernel)

    # For the planner.

    @property
    def origin(self) -> int:
        """A number for the kernel that is being lowered. Its commands are tagged with it."""
        return self._commands.origin

    @origin.setter
    def origin(self, origin: int) -> None:
        self._commands.origin = origin

    @property
    def is_empty(self) -> bool:
        """Whether everything so far was a view or a constant."""
        return not self._commands.steps

    @contextlib.contextmanager
    def loop(self, trips: int, initial: Sequence[View]) -> Iterator[LoopBuilder]:
        """Repeats what the block emits. The loop has a variable for each of `initial`.

        Loops do not nest. Raises `NotNative` if the block emits a host callback. After any
        exception from the block, the emitter must be discarded.
        """
        commands = self._commands
        loop = LoopBuilder(commands, trips, initial)
        outer_steps, origin, commands.steps = commands.steps, commands.origin, []
        yield loop
        outer_steps += loop.finish()
        commands.steps, commands.origin = outer_steps, origin

    def output(self, x: View, slot: int, c_order: bool = True) -> View:
        """Makes `x` the region's next result. Slots count the operands, and then the results.

        A result is the whole of a buffer, in C order or else in any order of its axes. If `x` is
        not, it is copied, and the copy counts towards the last command's kernel.
        """
        commands, buffer = self._commands, x.buffer
        if commands.steps and not isinstance(commands.steps[-1], Loop):
            commands.origin = commands.steps[-1].origin
        order = list(range(len(x.shape))) if c_order else x.order
        if not (_fills_buffer(x.transpose(order)) and buffer.is_temporary) or buffer.overread:
            x, order = _copy_or_decline(commands, x, View.new(x.dtype, x.shape)), sorted(order)
        x.buffer.slot = slot
        commands.results.append(Result(x, order))
        return x

    def finish(self) -> CommandList:
        """The command list, without dead commands."""
        self._commands.remove_dead_commands()
        return self._commands

    # For lowering rules.

    def elementwise(
        self, expr: FlatExpr, inputs: Sequence[View], dtype: DType, shape: Sizes
    ) -> View:
        if expr.reductions:
            return reduction.evaluate_fused(self._commands, expr, inputs, dtype, shape)
        return elementwise.evaluate(self._commands, expr, inputs, dtype, shape)

    def elementwise_into(
        self, function: Callable[..., Expr], target: View, *operands: View
    ) -> View:
        return elementwise.compute(self._commands, function, target, *operands)

    def copy(self, source: View, target: View) -> View:
        return copy(self._commands, source, target)

    def update(self, x: View, select: Callable[[View], View], values: View) -> View:
        result = copy(self._commands, x, View.new(x.dtype, x.shape, x.order))
        start = self.checkpoint()
        copy(self._commands, values, select(result))
        for command in self._commands.steps[start:]:
            assert isinstance(command, Command)
            command.overwrites = True
        result.buffer.update = _Update(x, select, values, result.strides)
        result.buffer.row_length = 0
        return result

    def gather(self, table: View, indices: View, axis: int, shape: Sizes) -> View:
        return gather.gather(self._commands, table, indices, axis, shape)

    def reduce(self, op: ReduceOp, x: View, axes: Collection[int]) -> View:
        return reduction.reduce(self._commands, op, x, axes)

    def matmul(self, a: View, b: View, zero_points: ZeroPoints | None = None) -> View:
        if zero_points is None:
            return matmul.float_matmul(self._commands, a, b)
        return matmul.integer_matmul(self._commands, a, b, zero_points)

    def conv(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        groups: int,
        shape: Sizes,
        zero_points: ZeroPoints | None = None,
    ) -> View:
        if zero_points is None:
            return conv.float_conv(self._commands, x, weights, window, groups, shape)
        return conv.integer_conv(self._commands, x, weights, window, groups, shape, zero_points)

    def conv_transpose(
        self,
        x: View,
        weights: View,
        window: Sequence[Axis],
        crops: Sequence[int],
        groups: int,
        shape: Sizes,
    ) -> View:
        return conv_transpose.conv_transpose(
            self._commands, x, weights, window, crops, groups, shape
        )

    def pool(self, op: ReduceOp, x: View, window: Sequence[Axis], shape: Sizes) -> View:
        return pooling.pool(self._commands, op, x, window, shape)

    def host_callback(
        self,
        run: Callable[..., Any],
        operands: Sequence[View],
        target: View,
        ns: float,
        reason: str,
    ) -> None:
        self._commands.steps.append(HostCallback(run, operands, target, ns, reason, self.origin))

    def checkpoint(self) -> int:
        return len(self._commands.steps)

    def rollback(self, checkpoint: int) -> None:
        del self._commands.steps[checkpoint:]


def _fills_buffer(x: View) -> bool:
    """Whether `x` is all of its buffer, in C order."""
    is_whole = same(x.size * x.dtype.itemsize, x.buffer.size) and same(x.offset, 0)
    return is_whole and x.is_contiguous


def _copy_or_decline(commands: CommandList, source: View, target: View) -> View:
    """Emits a copy, or raises `NotNative`: it is no kernel's, so no host callback can do it."""
    try:
        return copy(commands, source, target)
    except Unsupported as error:
        raise NotNative(error.reason) from None


class LoopBuilder:
    """A counted loop whose body is being emitted. After it, `variables` hold the final values."""

    def __init__(self, commands: CommandList, trips: int, initial: Sequence[View]) -> None:
        self._commands, self._trips = commands, trips
        self.variables = [
            _copy_or_decline(commands, x, View.new(x.dtype, x.shape)) for x in initial
        ]
        for variable in self.variables:
            variable.buffer.loop_carried = True
        self._updates: list[tuple[View, View]] = []

    def update(self, variable: View, value: View) -> None:
        """Gives `variable` this value in the next trip."""
        if value.dtype != variable.dtype or list(value.shape) != list(variable.shape):
            raise NotNative("its loop changes a tensor's shape or dtype")
        target, update = variable, value.buffer.update
        if update is not None and _is_update_of(variable, value, update):
            # Writing just the part leaves the copy of the whole dead, unless the body reads it.
            value, target = update.values, update.select(variable)
        if any(value.buffer is other.buffer for other in self.variables):
            value = copy_to_new(self._commands, value)  # Another update may overwrite it first.
        self._updates.append((value, target))

    def concatenate_trips(self, value: View) -> View:
        """Every trip's `value`, joined along the first axis, for use after the loop."""
        length = value.shape[0]
        joined = View.new(value.dtype, (self._trips * length, *value.shape[1:]))
        joined.buffer.loop_carried = True
        part = joined.narrow(0, 0, length)
        part.trip_stride = length * joined.strides[0]
        _copy_or_decline(self._commands, value, part)
        joined.buffer.row_length = 0
        return joined

    def finish(self) -> list[Step]:
        """Returns the commands that need to run only once, and then the loop."""
        body = self._take_commands()
        for value, variable in self._updates:
            copy(self._commands, value, variable)
        varying = {variable.buffer for variable in self.variables}
        count = -1
        while count != len(varying):  # A later writer can make a buffer vary.
            count = len(varying)
            for command in body:
                if any(x.buffer in varying or not same(x.trip_stride, 0) for x in command.arrays):
                    varying.add(command.output.buffer)
        invariant = [command for command in body if command.output.buffer not in varying]
        repeated = [command for command in body if command.output.buffer in varying]
        return [*invariant, Loop(repeated, self._take_commands(), self._trips)]

    def _take_commands(self) -> list[Command]:
        steps, self._commands.steps = self._commands.steps, []
        commands = []
        for step in steps:
            if isinstance(step, HostCallback):
                raise NotNative(f"its loop has a kernel that runs in NumPy: {step.reason}")
            if isinstance(step, Loop):
                raise NotNative("its loop contains another loop")
            commands.append(step)
        return commands


def _is_update_of(variable: View, value: View, update: _Update) -> bool:
    """Whether `value` is all of the result of `update`, which changes all of `variable`."""
    x = update.x
    return (
        x.buffer is variable.buffer
        and all_same((x.offset, *x.shape, *x.strides), (0, *variable.shape, *variable.strides))
        and all_same((value.offset, *value.shape, *value.strides), (0, *x.shape, *update.strides))
    )
