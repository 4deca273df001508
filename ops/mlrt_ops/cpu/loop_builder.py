"""Builds a native loop: its variables, their updates, and the commands that can run just once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlrt_ops.core.symbolic import same
from mlrt_ops.cpu.commands import Command, CommandList, HostCallback, Loop, Step
from mlrt_ops.cpu.copy import copy, copy_or_decline, copy_to_new
from mlrt_ops.cpu.microkernels import GatherKernel
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import Buffer, Sizes, View


class PartialUpdate(NamedTuple):
    """The arguments of `CpuEmitter.update`, and the strides of its result."""

    x: View
    select: Callable[[View], View]
    values: View
    strides: Sizes


class LoopBuilder:
    """A loop whose body is being emitted. After it, `variables` hold the final values."""

    def __init__(self, commands: CommandList, trips: int, initial: Sequence[View]) -> None:
        self._commands, self._trips = commands, trips
        self.variables = [copy_or_decline(commands, x, View.new(x.dtype, x.shape)) for x in initial]
        for variable in self.variables:
            variable.buffer.loop_carried = True
        self._updates: list[tuple[View, View]] = []
        self._condition: Buffer | None = None
        self._collected: list[Buffer] = []

    def repeat_while(self, variable: View) -> None:
        """Makes the loop conditional: a trip starts only if this boolean variable is true."""
        self._condition = variable.buffer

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
        copy_or_decline(self._commands, value, part)
        joined.buffer.row_length = 0
        self._collected.append(joined.buffer)
        return joined

    def finish(self) -> list[Step]:
        """Returns the commands that need to run only once, and then the loop."""
        body = self._take_commands()
        for value, variable in self._updates:
            copy(self._commands, value, variable)
        varying = {variable.buffer for variable in self.variables}
        if self._condition is not None:  # There may be no trip, and then nothing may fail.
            varying |= {c.output.buffer for c in body if isinstance(c.microkernel, GatherKernel)}
        count = -1
        while count != len(varying):  # A later writer can make a buffer vary.
            count = len(varying)
            for command in body:
                if any(x.buffer in varying or not same(x.trip_stride, 0) for x in command.arrays):
                    varying.add(command.output.buffer)
        invariant = [command for command in body if command.output.buffer not in varying]
        repeated = [command for command in body if command.output.buffer in varying]
        updates = self._take_commands()
        return [*invariant, Loop(repeated, updates, self._trips, self._condition, self._collected)]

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


def _is_update_of(variable: View, value: View, update: PartialUpdate) -> bool:
    """Whether `value` is all of the result of `update`, which changes all of `variable`."""
    whole = View(value.buffer, 0, value.dtype, variable.shape, update.strides)
    return update.x.is_same_as(variable) and value.is_same_as(whole)
