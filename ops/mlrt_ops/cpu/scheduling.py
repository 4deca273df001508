"""Schedules commands: fuses them into loop nests, and groups independent nests into phases.

A command joins the loop nest that writes its input if, for each row, it reads just that row. Fusion
goes by addresses and not by kernels. So a GEMM gets its bias and activation as an epilogue, and
attention never stores its scores, however a model spells them.

No choice here changes a bit of any result, so each goes by the nominal sizes.
"""

from __future__ import annotations

import bisect
import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from mlrt_ops.core.symbolic import defer, key_of, nominal, same
from mlrt_ops.core.threads import NEVER_CANCELLED, planning_checkpoint
from mlrt_ops.cpu import bands, epilogue
from mlrt_ops.cpu.allocation import Allocation
from mlrt_ops.cpu.commands import DISPATCH_NS, Access, Command, HostCallback, Loop, Step
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.cpu.tiling import L2_BYTES, MIN_TASK_NS
from mlrt_ops.lowering.views import Buffer

_SHORT_NS = 300_000  # Adjacent loop nests this short share a phase, if they are independent.
_MAX_PHASE_NESTS = 64  # The driver searches a phase's loop nests to find each task.
# A command may move above other nests if its output is at most this many times the bytes that
# fusing frees, plus one scalar for each row.
_MAX_HOISTED_GROWTH = 2
_SCALAR_BYTES = 8  # The size of that scalar.


@attrs.define(eq=False)
class Phase:
    """Independent loop nests, whose tasks may run in parallel. A barrier follows them."""

    nests: list[LoopNest]

    @functools.cached_property
    def ns(self) -> float:
        return sum(nest.ns + DISPATCH_NS * len(nest.commands) for nest in self.nests)

    @property
    def tasks(self) -> int:
        return sum(nest.tiles.tasks for nest in self.nests)

    @functools.cached_property
    def parallel_tasks(self) -> int:
        """The number of tasks that helpers may share, or 0 if helpers would not pay."""
        numbers = [x for nest in self.nests for x in (nest.ns, nest.tiles.tasks)]
        return defer(_parallel_tasks, *numbers, key=(_parallel_tasks, *key_of(numbers)))


def _parallel_tasks(*numbers: Any) -> int:
    """`Phase.parallel_tasks`, from the nanoseconds and the tasks of each loop nest in turn.

    A helper has to save more than it takes to move rows between caches.
    """
    times, tasks = numbers[::2], numbers[1::2]
    longest_task = max(ns / max(1, count) for ns, count in zip(times, tasks, strict=True))
    return sum(tasks) if sum(times) - longest_task >= MIN_TASK_NS else 0


@attrs.frozen(eq=False)
class ScheduledLoop:
    """A `Loop` whose body and updates have been scheduled into phases."""

    phases: list[Phase]
    trips: int
    condition: Buffer | None
    collected: Sequence[Buffer]

    @property
    def ns(self) -> float:
        return self.trips * sum(phase.ns for phase in self.phases)


Scheduled: TypeAlias = Phase | HostCallback | ScheduledLoop
_Item: TypeAlias = LoopNest | HostCallback | ScheduledLoop  # Before phases are formed.


def schedule(
    steps: Sequence[Step],
    workers: int,
    allocation: Allocation = Allocation.ARENA,
    cancel_flag: Any = NEVER_CANCELLED,
) -> list[Scheduled]:
    """The steps as tiled loop nests in phases, between their host callbacks and loops.

    With `Allocation.PER_BUFFER`, no more memory is ever live than if the steps ran one by one.
    """
    saves_memory = allocation is Allocation.PER_BUFFER
    users = Counter(_buffers_by_step(steps))
    if len(merged := epilogue.merge(steps, users, saves_memory)) < len(steps):
        users = Counter(_buffers_by_step(merged))
    return _Scheduler(workers, saves_memory, cancel_flag, users).schedule(merged)


def phases_of(scheduled: Iterable[Scheduled]) -> Iterator[Phase]:
    for item in scheduled:
        if isinstance(item, Phase):
            yield item
        elif isinstance(item, ScheduledLoop):
            yield from item.phases


def loop_nests(scheduled: Iterable[Scheduled]) -> Iterator[LoopNest]:
    for phase in phases_of(scheduled):
        for nest in phase.nests:
            yield from (nest,) if nest.producer is None else (nest.producer, nest)


def total_ns(scheduled: Sequence[Scheduled]) -> float:
    return sum(item.ns for item in scheduled)


def _buffers_by_step(steps: Sequence[Step]) -> Iterator[Buffer]:
    """Yields a buffer once for each command or host callback that reads or writes it."""
    for step in steps:
        if isinstance(step, Command):
            yield from {x.buffer for x in step.arrays}
        elif isinstance(step, HostCallback):
            yield from {x.buffer for x in (*step.operands, step.result)}
        else:
            yield from _buffers_by_step([*step.body, *step.updates])


@attrs.frozen
class _Scheduler:
    """Fuses and tiles the steps of one region, and groups the loop nests into phases."""

    workers: int
    saves_memory: bool
    cancel_flag: Any
    users: Counter[Buffer]  # How many of the region's commands and callbacks touch each buffer.

    def schedule(self, steps: Sequence[Step]) -> list[Scheduled]:
        fuser = _Fuser(self.workers, self.saves_memory, self.users)
        for step in steps:
            planning_checkpoint(self.cancel_flag)
            if isinstance(step, Command) and step.runs_alone:
                fuser.add_fence(LoopNest(step))
            elif isinstance(step, Command):
                fuser.add_command(step)
            elif isinstance(step, HostCallback):
                fuser.add_callback(step)
            else:
                fuser.add_fence(self._schedule_loop(step))
        return self._form_phases(fuser.items)

    def _schedule_loop(self, loop: Loop) -> ScheduledLoop:
        scheduled = [*self.schedule(loop.body), *self.schedule(loop.updates)]
        return ScheduledLoop(list(phases_of(scheduled)), loop.trips, loop.condition, loop.collected)

    def _form_phases(self, items: Sequence[_Item]) -> list[Scheduled]:
        """Tiles each loop nest, and adds it to the phase before it if it can run alongside."""
        scheduled: list[Scheduled] = []
        written: set[Buffer] = set()  # By the last phase.
        for item in items:
            planning_checkpoint(self.cancel_flag)
            if not isinstance(item, LoopNest):
                scheduled.append(item)
                continue
            item.tile(self._local_buffers(item), self.workers)
            last = scheduled[-1] if scheduled else None
            if isinstance(last, Phase) and self._try_bands(last, item):
                scheduled[-1] = Phase([item])
                written.clear()
            elif isinstance(last, Phase) and self._can_share_phase(item, last, written):
                last.nests.append(item)
            else:
                scheduled.append(Phase([item]))
                written.clear()
            written.update(command.output.buffer for command in item.commands)
        return scheduled

    def _try_bands(self, phase: Phase, nest: LoopNest) -> bool:
        """Moves the one loop nest of `phase` inside `nest`, if it writes its stencil's image."""
        if self.saves_memory or len(phase.nests) > 1:
            return False
        return bands.try_fuse(phase.nests[0], nest, self.users, self.workers)

    def _can_share_phase(self, nest: LoopNest, phase: Phase, written: set[Buffer]) -> bool:
        """Whether `nest` is short, and reads none of the buffers `written` by `phase`."""
        return (
            self.workers > 1
            and not self.saves_memory
            and not (nest.commands[0].runs_alone or phase.nests[0].commands[0].runs_alone)
            and len(phase.nests) < _MAX_PHASE_NESTS
            and max(nominal(nest.ns), nominal(phase.nests[-1].ns)) < _SHORT_NS
            and written.isdisjoint(x.buffer for command in nest.commands for x in command.inputs)
            and not any(c.overwrites and c.output.buffer in written for c in nest.commands)
        )

    def _local_buffers(self, nest: LoopNest) -> list[Buffer]:
        """The temporaries that one command of `nest` writes, and nothing outside it touches."""
        outputs = [command.output.buffer for command in nest.commands]
        users_inside = list(_buffers_by_step(nest.commands))
        return [
            buffer
            for buffer in outputs
            if users_inside.count(buffer) == self.users[buffer] and outputs.count(buffer) == 1
            if buffer.is_temporary and not buffer.loop_carried
        ]


class _Write(NamedTuple):
    """A command or host callback that writes a buffer, and where it is in the schedule."""

    position: int  # In `_Fuser.items`.
    command: Command | None  # None for a host callback.


_POSITION = operator.attrgetter("position")


class _Fuser:
    """Takes steps in order, and moves each command up into the nest that it last reads from."""

    def __init__(self, workers: int, saves_memory: bool, users: Counter[Buffer]) -> None:
        self._workers, self._saves_memory, self._users = workers, saves_memory, users
        self.items: list[_Item] = []
        self._writes: dict[Buffer, list[_Write]] = {}  # Each list is sorted by position.
        self._fence = 0  # No command moves above this position.

    def add_callback(self, callback: HostCallback) -> None:
        self._writes[callback.result.buffer] = [_Write(len(self.items), None)]
        self.items.append(callback)

    def add_fence(self, item: _Item) -> None:
        """Adds an item that nothing fuses with or moves above: a loop rewrites its buffers."""
        self.items.append(item)
        self._fence = len(self.items)

    def add_command(self, command: Command) -> None:
        """Fuses `command` into an earlier loop nest, or else starts a new nest with it."""
        position = self._try_fuse(command)
        if position is None and self._sink_past_packing(command):
            position = self._try_fuse(command)
        if position is None:
            position = len(self.items)
            self.items.append(LoopNest(command))
        nest = self.items[position]
        assert isinstance(nest, LoopNest)
        for producer in self._other_producers(command, position):
            nest.depth = max(nest.depth, 1 + (producer.depth if type(producer) is LoopNest else 0))
        writes = self._writes.setdefault(command.output.buffer, [])
        bisect.insort(writes, _Write(position, command), key=_POSITION)

    def _other_producers(self, command: Command, position: int) -> list[_Item]:
        """The items that write an input of `command`, but for the one at `position`."""
        return [
            self.items[write.position]
            for x in command.inputs
            for write in self._writes.get(x.buffer, ())
            if write.position != position
        ]

    def _try_fuse(self, command: Command) -> int | None:
        """Adds `command` to the last loop nest that it reads from. Returns that nest's position."""
        writes = self._writes
        produced = [
            (x, writes[x.buffer][-1].position) for x in command.inputs if x.buffer in writes
        ]
        position = max([last_write for _, last_write in produced], default=-1)
        if position < self._fence or command.overwrites:
            return None
        nest = self.items[position]
        if not isinstance(nest, LoopNest) or not same(nest.rows, command.row_count):
            return None
        fused_inputs = [x for x, last_write in produced if last_write == position]
        can_fuse = (
            all(self._reads_row_by_row(command, x) for x in fused_inputs)
            and self._suits_memory(command, fused_inputs, position)
            and not self._loses_parallelism(command, nest, position)
        )
        if can_fuse and nest.try_fuse(command, fused_inputs, self._workers):
            return position
        return None

    def _reads_row_by_row(self, command: Command, x: Access) -> bool:
        """Whether each row of `command` reads just what the same row of one writer wrote to `x`."""
        writes = self._writes[x.buffer]
        writer = writes[0].command
        if len(writes) > 1 or writer is None or "any" in (x.reach, writer.output.reach):
            return False
        return x.has_same_rows(command.rows, writer.output, writer.rows)

    def _suits_memory(
        self, command: Command, fused_inputs: Sequence[Access], position: int
    ) -> bool:
        """Whether fusing frees enough to make up for the output's being live earlier."""
        added, rows = nominal(command.output.buffer.size), nominal(command.row_count)
        # With only a writer and this reader, a buffer shrinks to a scratch tile.
        freed = sum(nominal(x.buffer.size) for x in fused_inputs if self._users[x.buffer] == 2)
        moves_up = position < len(self.items) - 1
        if self._saves_memory and (moves_up or added > freed):
            return False
        if moves_up and added > _MAX_HOISTED_GROWTH * freed + _SCALAR_BYTES * rows:
            return False
        # With large weights, the command's own work dwarfs reading its rows again.
        return freed > 0 or nominal(command.reused_bytes) <= L2_BYTES

    def _loses_parallelism(self, command: Command, nest: LoopNest, position: int) -> bool:
        """Whether `nest` would then have to wait for a nest that it could have run alongside."""
        if self._workers <= 1 or not 2 * MIN_TASK_NS < nominal(nest.ns) < _SHORT_NS:
            return False
        producers = self._other_producers(command, position)
        return any(isinstance(item, LoopNest) and item.depth >= nest.depth for item in producers)

    def _sink_past_packing(self, command: Command) -> bool:
        """Moves the nest that writes a GEMM's A to the end, past a nest that only packs its B.

        The GEMM can then join that nest. Returns whether anything moved.
        """
        items, a_writes = self.items, self._writes.get(command.arrays[0].buffer)
        if self._saves_memory or not command.is_contraction or not a_writes:
            return False
        position, last = a_writes[-1].position, len(items) - 1
        if position < self._fence or position != last - 1:
            return False
        nest, panels = items[position], command.weights.buffer
        if not isinstance(nest, LoopNest):
            return False
        outputs = {member.output.buffer for member in nest.commands}
        if not _only_packs(items[last], panels, outputs):
            return False
        items.append(items.pop(position))
        new_positions = {last: position, position: last}
        for buffer in (*outputs, panels):
            moved = [_Write(new_positions.get(old, old), c) for old, c in self._writes[buffer]]
            self._writes[buffer] = sorted(moved, key=_POSITION)
        return True


def _only_packs(item: _Item, panels: Buffer, forbidden: set[Buffer]) -> bool:
    """Whether `item` writes only `panels`, and touches none of `forbidden`."""
    return isinstance(item, LoopNest) and all(
        command.output.buffer is panels and forbidden.isdisjoint(x.buffer for x in command.arrays)
        for command in item.commands
    )
