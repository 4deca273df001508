"""A tape before it is scheduled: calls of routines, each over rows and columns of some arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import attrs

from mlrt_ops.cpu.microkernels import Formula, Gather, Routine
from mlrt_ops.lowering.views import Buffer, Sizes, View, merged

# For each element of its result, a call touches that element of an array, or its row, or more.
Reach: TypeAlias = Literal["cell", "row", "any"]


class Access:
    """An array of a call. It has the call's rows, but maybe another number of columns."""

    __slots__ = (
        "buffer",
        "offset",
        "strides",
        "step",
        "width",
        "itemsize",
        "reach",
        "slides",
        "trip",
    )

    def __init__(self, view: View, reach: Reach) -> None:
        self.buffer: Buffer = view.buffer
        self.offset, self.itemsize, self.reach = view.offset, view.dtype.itemsize, reach
        self.strides: Sizes = view.strides[:-1]
        self.step = view.strides[-1]
        self.width = view.shape[-1] if self.step else 1
        self.slides = True  # Whether a tile starts further along it with each column.
        self.trip = 0  # How far it moves on with each trip of a loop.

    def pattern(self, rows: Sizes) -> object:
        """Equal for two accesses of a buffer if each row of one is that row of the other."""
        return self.offset, merged(rows, self.strides), self.width, self.width > 1 and self.step


@attrs.define(eq=False)
class Call:
    routine: Routine
    rows: Sizes
    columns: int
    arrays: list[Access]  # The last one is written.
    ns: float  # On one core of the reference machine.
    words: Sequence[int] = ()  # The routine's own parameters.
    by_columns: bool = True  # Whether it can do some columns without the others.
    grain: tuple[int, int] = (1, 16)  # Tiles are best a multiple of this; columns have to be.
    reused: int = 0  # The bytes that each block of rows reads again: a product's weights.
    origin: int = 0  # The number of the kernel that it is for.

    def __attrs_post_init__(self) -> None:
        """Merges the axes that every array walks as one."""
        sizes: list[int] = []
        kept: list[int] = []
        for axis, size in enumerate(self.rows):
            if size == 1:
                continue
            if kept and all(x.strides[kept[-1]] == x.strides[axis] * size for x in self.arrays):
                sizes[-1] *= size
                kept[-1] = axis
            else:
                sizes.append(size)
                kept.append(axis)
        self.rows = tuple(sizes) or (1,)
        for x in self.arrays:
            x.strides = tuple([x.strides[axis] for axis in kept]) or (0,)
        made = self.arrays[-1]
        if self.count * made.width * made.itemsize == made.buffer.size:
            made.buffer.width = made.width

    @property
    def count(self) -> int:
        return math.prod(self.rows)


@attrs.frozen(eq=False)
class HostCallback:
    """A kernel that has no routine. The tape pauses, and `run(threads, *operands)` does it."""

    run: Callable[..., Any]
    operands: Sequence[View]
    result: View
    ns: float
    reason: str  # Why the kernel runs in NumPy, as a clause.
    origin: int


@attrs.frozen(eq=False)
class Loop:
    """Each part of the body ends before the next begins."""

    parts: Sequence[Sequence[Call]]
    trips: int


Step: TypeAlias = Call | HostCallback | Loop


def native(steps: Sequence[Step]) -> Iterator[Call]:
    for step in steps:
        if isinstance(step, Loop):
            yield from (call for part in step.parts for call in part)
        elif isinstance(step, Call):
            yield step


def needed(steps: Sequence[Step], read: set[Buffer] | None = None) -> list[Any]:
    """Without the calls that cannot fail and whose results nothing reads."""
    kept: list[Step] = []
    read = set() if read is None else read
    for step in reversed(steps):
        if isinstance(step, Loop):
            step = Loop([needed(part, read) for part in reversed(step.parts)][::-1], step.trips)
        elif isinstance(step, HostCallback):
            read.update(x.buffer for x in step.operands)
        else:
            made = step.arrays[-1].buffer
            unread = made.is_temporary and not made.pinned and made not in read
            if unread and not isinstance(step.routine, Gather):
                continue
            read.update(x.buffer for x in step.arrays[:-1])
        kept.append(step)
    return kept[::-1]


class CommandList:
    """Where lowering puts its calls."""

    def __init__(self, alone: bool = False) -> None:
        self.alone = alone  # It is for one kernel, and so has nothing to gain by fusing.
        self.steps: list[Step] = []
        self.results: list[View] = []
        self.origin = 0

    def add(self, call: Call) -> None:
        call.origin = self.origin
        self.steps.append(call)

    @property
    def native_kernel_count(self) -> int:
        """The number of origins that have at least one command."""
        return len({command.origin for command in native(self.steps)})

    @property
    def host_callbacks(self) -> list[HostCallback]:
        return [step for step in self.steps if isinstance(step, HostCallback)]

    @property
    def scalar_expr_nodes(self) -> int:
        """The nodes of all distinct elementwise microkernels. Compile time is proportional."""
        microkernels = {command.routine for command in native(self.steps)}
        return sum(len(kernel.nodes) for kernel in microkernels if isinstance(kernel, Formula))

    @property
    def has_loop(self) -> bool:
        return any(isinstance(step, Loop) for step in self.steps)
