"""The CPU back end's entry point: collects the commands of one native region."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from mlrt_ops.core.scalar_expr import Unsupported
from mlrt_ops.cpu import elementwise
from mlrt_ops.cpu.commands import Call, CommandList, HostCallback, Loop, needed
from mlrt_ops.lowering.errors import NotNative
from mlrt_ops.lowering.views import View


class CpuEmitter(CommandList):
    """Pass it to `lowering.groups.lower` for each kernel, then call `output` and `finish`.

    Set `origin` to a number for the kernel that is being lowered; its commands are tagged with it.
    """

    def __init__(self, single_kernel: bool = False) -> None:
        super().__init__(single_kernel)

    @property
    def is_empty(self) -> bool:
        """Whether everything so far was a view or a constant."""
        return not self.steps

    @contextlib.contextmanager
    def loop(self, trips: int, initial: Sequence[View]) -> Iterator[LoopBuilder]:
        """Repeats what the block emits. The loop has a variable for each of `initial`."""
        loop = LoopBuilder(self, trips, initial)
        outer, origin, self.steps = self.steps, self.origin, []
        yield loop
        outer.append(loop.finish())
        self.steps, self.origin = outer, origin

    def output(self, x: View, slot: int, c_order: bool = True) -> View:
        """Makes `x` the next result. Slots count the operands, and then the results."""
        if self.steps and not isinstance(self.steps[-1], Loop):
            self.origin = self.steps[-1].origin
        buffer = x.buffer
        laid = x if c_order else x.transpose(x.order)
        whole = laid.is_contiguous and x.size * x.dtype.itemsize == buffer.size and not x.offset
        if not (whole and buffer.is_temporary) or buffer.overread:
            try:
                x = elementwise.copy(self, x, View.new(x.dtype, x.shape))
            except Unsupported as error:
                raise NotNative(error.reason) from None
        x.buffer.slot = slot
        self.results.append(x)
        return x

    def finish(self) -> CommandList:
        """The command list, without dead commands."""
        self.steps = needed(self.steps)
        return self


class LoopBuilder:
    """A counted loop whose body is being emitted. After it, `variables` hold the final values."""

    def __init__(self, commands: CommandList, trips: int, initial: Sequence[View]) -> None:
        self._commands, self._trips = commands, trips
        self.variables = [
            elementwise.copy(commands, x, View.new(x.dtype, x.shape)) for x in initial
        ]
        for variable in self.variables:
            variable.buffer.pinned = True
        self._updates: list[tuple[View, View]] = []

    def update(self, variable: View, value: View) -> None:
        """Gives `variable` this value in the next trip."""
        if (value.dtype, value.shape) != (variable.dtype, variable.shape):
            raise NotNative("its loop changes a tensor's shape or dtype")
        if any(value.buffer is other.buffer for other in self.variables):
            value = elementwise.copy(self._commands, value, View.new(value.dtype, value.shape))
        self._updates.append((value, variable))

    def concatenate_trips(self, value: View) -> View:
        """Every trip's `value`, joined along the first axis, for use after the loop."""
        whole = View.new(value.dtype, (self._trips * value.shape[0], *value.shape[1:]))
        whole.buffer.pinned, start = True, len(self._commands.steps)
        elementwise.copy(self._commands, value, whole.index(0, slice(value.shape[0])))
        for call in self._commands.steps[start:]:
            assert isinstance(call, Call)
            call.arrays[-1].trip = whole.buffer.size // self._trips
        return whole

    def finish(self) -> Loop:
        body, self._commands.steps = self._commands.steps, []
        for step in body:
            if isinstance(step, HostCallback):
                raise NotNative(f"its loop has a kernel that runs in NumPy: {step.reason}")
        for value, variable in self._updates:
            elementwise.copy(self._commands, value, variable)
        return Loop([body, self._commands.steps], self._trips)  # type: ignore[list-item]
