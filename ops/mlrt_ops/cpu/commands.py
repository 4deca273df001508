"""The command list: a native region after lowering and before scheduling.

A command applies a microkernel over an iteration space of rows and columns. The rows may span
several axes, and are numbered in C order. The columns are the innermost axis.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from mlrt_ops.core.symbolic import all_same, same
from mlrt_ops.cpu.microkernels import ElementwiseKernel, GatherKernel, GemmKernel, Microkernel
from mlrt_ops.lowering.views import Buffer, Sizes, View, coalesce_axes

# What a command touches of an array to compute one element of its result: the same element, the
# same row, or anything. It decides whether the command can be fused with the array's writer.
Reach: TypeAlias = Literal["element", "row", "any"]

DISPATCH_NS = 25  # For the driver to start a command. It counts in a loop of tiny ones.


class Access:
    """The offset and strides with which a command reads or writes one array.

    The array has the command's rows, but may have another number of columns.
    """

    __slots__ = (
        "buffer",
        "offset",
        "row_strides",
        "column_stride",
        "columns",
        "itemsize",
        "reach",
        "follows_columns",
        "trip_stride",
    )

    def __init__(self, view: View, reach: Reach) -> None:
        self.buffer: Buffer = view.buffer
        self.offset, self.itemsize, self.reach = view.offset, view.dtype.itemsize, reach
        self.row_strides: Sizes = view.strides[:-1]
        self.column_stride = view.strides[-1]
        self.columns = 1 if same(self.column_stride, 0) else view.shape[-1]
        self.follows_columns = True  # Whether a tile starts at its first column, or else at 0.
        self.trip_stride = view.trip_stride  # How far the array moves with each trip of a loop.

    def copy(self) -> Access:
        return copy.copy(self)

    def has_same_rows(self, rows: Sizes, other: Access, other_rows: Sizes) -> bool:
        """Whether two accesses of a buffer cover the same elements in each row, one by one."""
        mine = (self.offset, self.columns, self.trip_stride)
        if not all_same(mine, (other.offset, other.columns, other.trip_stride)):
            return False
        if not (same(self.columns, 1) or same(self.column_stride, other.column_stride)):
            return False
        if all_same(rows, other_rows) and all_same(self.row_strides, other.row_strides):
            return True
        axes = coalesce_axes(rows, self.row_strides)
        other_axes = coalesce_axes(other_rows, other.row_strides)
        return len(axes) == len(other_axes) and all(map(all_same, axes, other_axes))


class StencilLines(NamedTuple):
    """Which lines of its NHWC images a stencil reads for each line of its result."""

    images: int
    height: int
    width: int
    pixel_bytes: int
    result_height: int
    result_width: int
    stride: int
    before: int
    span: int


@attrs.define(eq=False)
class Command:
    """One application of a microkernel to all the rows and columns of some arrays."""

    microkernel: Microkernel
    rows: Sizes
    columns: int
    arrays: list[Access]  # The inputs, and then the output.
    ns: float  # Estimated, for one core of the reference machine.
    params: Sequence[int] = ()  # The microkernel's parameters. See `encoding`.
    splits_columns: bool = True  # Whether a tile may have only some of the columns.
    row_multiple: int = 1  # A tile is fastest with a multiple of this many rows,
    column_multiple: int = 16  # and must start at a multiple of this many columns.
    reused_bytes: int = 0  # What every block of rows reads again: a contraction's weights.
    overwrites: bool = False  # Whether it writes over part of an earlier command's output.
    runs_alone: bool = False  # Whether it has a phase to itself, past which no command moves.
    is_shared: bool = False  # Whether other calls may add their rows to it: see `shared_passes`.
    takes_epilogue: bool = False  # Whether elementwise steps may be merged into it: see `epilogue`.
    # (images, height, width), if its rows are tiles of 2x2 pixels, but its output's are pixels.
    stored_image: Sizes | None = None
    stencil_lines: StencilLines | None = None  # Set if its first input is a whole, dense image.
    joins_producer: bool = False  # Whether it is known to gain from fusion, even on whole rows.
    origin: int = 0  # The planner's number for the kernel that this command is part of.
    inputs: list[Access] = attrs.field(init=False)
    output: Access = attrs.field(init=False)
    row_count: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.inputs, self.output = self.arrays[:-1], self.arrays[-1]
        self.row_count = math.prod(self.rows)
        if self.stored_image is None:
            self._coalesce_rows()
        output = self.output
        if same(self.row_count * output.columns * output.itemsize, output.buffer.size):
            output.buffer.row_length = output.columns

    def _coalesce_rows(self) -> None:
        """Merges the row axes that every array walks as one, and drops those of size 1."""
        sizes: list[int] = []
        axes: list[int] = []  # The innermost original axis of each merged one.
        for axis, size in enumerate(self.rows):
            if same(size, 1):
                continue
            if axes and all(
                same(x.row_strides[axes[-1]], x.row_strides[axis] * size) for x in self.arrays
            ):
                sizes[-1] *= size
                axes[-1] = axis
            else:
                sizes.append(size)
                axes.append(axis)
        self.rows = tuple(sizes) or (1,)
        for x in self.arrays:
            x.row_strides = tuple([x.row_strides[axis] for axis in axes]) or (0,)

    @property
    def is_contraction(self) -> bool:
        return isinstance(self.microkernel, GemmKernel) and self.microkernel.is_contraction

    @property
    def weights(self) -> Access:
        """The access to operand B. Only for a command whose microkernel is a `GemmKernel`."""
        return self.arrays[1]


@attrs.frozen(eq=False)
class HostCallback:
    """A step that returns to Python for `run(threads, *operands)`, since no microkernel fits."""

    run: Callable[..., Any]
    operands: Sequence[View]
    result: View
    ns: float
    reason: str  # Why the kernel runs in NumPy, as a clause.
    origin: int


@attrs.frozen(eq=False)
class Loop:
    """A native loop. In each trip, the body ends before the updates begin.

    A *counted* loop makes `trips` trips. A *conditional* one goes on while the boolean in
    `condition` is true, and has 1 for `trips`, so that its estimates are those of one trip.
    """

    body: Sequence[Command]
    updates: Sequence[Command]  # Copies of the next trip's values to the loop's variables.
    trips: int
    condition: Buffer | None
    collected: Sequence[Buffer]  # Each trip fills the next part of these.

    @property
    def ns(self) -> float:
        commands = (*self.body, *self.updates)
        return self.trips * sum((command.ns for command in commands), DISPATCH_NS * len(commands))


Step: TypeAlias = Command | HostCallback | Loop


class Result(NamedTuple):
    """One result of a region, which fills its buffer."""

    view: View
    order: list[int]  # Its axes in memory order, outermost first.
    lengthens: int | None = None  # The position of an operand that it starts with, in place.


class CommandList:
    """The steps of one region, in order, and the views that are its results."""

    def __init__(self, single_kernel: bool = False) -> None:
        # A region of one kernel has nothing to gain from fusion or from a layout's reuse.
        self.single_kernel = single_kernel
        self.steps: list[Step] = []
        self.results: list[Result] = []
        self.origin = 0  # The `Command.origin` that `add` gives to new commands.

    def add(self, command: Command) -> None:
        command.origin = self.origin
        self.steps.append(command)

    def remove_dead_commands(self) -> None:
        """Drops the commands that cannot fail and whose outputs nothing reads."""
        self.steps = _live_steps(self.steps, set())

    def _commands(self) -> Iterator[Command]:
        for step in self.steps:
            if isinstance(step, Command):
                yield step
            elif isinstance(step, Loop):
                yield from (*step.body, *step.updates)

    @property
    def native_kernel_count(self) -> int:
        """The number of the region's kernels that have at least one command."""
        return len({command.origin for command in self._commands()})

    @property
    def host_callbacks(self) -> list[HostCallback]:
        return [step for step in self.steps if isinstance(step, HostCallback)]

    @property
    def scalar_expr_nodes(self) -> int:
        """The nodes of all distinct elementwise microkernels. Compile time is proportional."""
        microkernels = {command.microkernel for command in self._commands()}
        return sum(len(m.nodes) for m in microkernels if isinstance(m, ElementwiseKernel))

    @property
    def copied_for_updates(self) -> list[Buffer]:
        """The buffers that commands fill with a whole tensor, in order to change a part of it."""
        outputs = dict.fromkeys(command.output.buffer for command in self._commands())
        return [buffer for buffer in outputs if buffer.update is not None]

    @property
    def loops(self) -> list[Loop]:
        return [step for step in self.steps if isinstance(step, Loop)]

    @property
    def has_conditional_loop(self) -> bool:
        return any(loop.condition is not None for loop in self.loops)


def _live_steps(steps: Sequence[Step], live: set[Buffer]) -> list[Any]:
    """Returns `steps` without the dead commands, by a backward liveness pass.

    `live` has the buffers that later steps read. Those that `steps` read are added to it.
    """
    needed: list[Step] = []
    for step in reversed(steps):
        if isinstance(step, Loop):
            step = _live_loop(step, live)
        elif isinstance(step, HostCallback):
            live.update(x.buffer for x in step.operands)
        else:
            output = step.output.buffer
            is_dead = output.is_temporary and output not in live
            if is_dead and not isinstance(step.microkernel, GatherKernel):
                continue
            live.update(x.buffer for x in step.inputs)
        needed.append(step)
    return needed[::-1]


def _live_loop(loop: Loop, live: set[Buffer]) -> Loop:
    """`_live_steps` for a loop, in which a trip may read what the one before it wrote."""
    if loop.condition is not None:
        live.add(loop.condition)
    while True:
        live_before = len(live)
        updates = _live_steps(loop.updates, live)
        body = _live_steps(loop.body, live)
        if len(live) == live_before:
            return attrs.evolve(loop, body=body, updates=updates)
