"""Plans the memory of a schedule from its buffers' liveness, for either `Allocation` policy."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from mlrt_ops.cpu import arena
from mlrt_ops.cpu.commands import HostCallback
from mlrt_ops.cpu.native_plan import BYTE, MemoryStep, NewArray, ResultLayout, array_position
from mlrt_ops.cpu.scheduling import Scheduled, ScheduledLoop, loop_nests
from mlrt_ops.lowering.views import Buffer


def _buffers_of(item: Scheduled) -> list[Buffer]:
    """The distinct buffers that `item` reads or writes, but for those in scratch memory."""
    if isinstance(item, HostCallback):
        buffers = [x.buffer for x in (*item.operands, item.result)]
    else:
        buffers = [
            x.buffer
            for nest in loop_nests([item])
            for command in nest.commands
            for x in command.arrays
            if not nest.keeps_in_scratch(x.buffer)
        ]
    return list(dict.fromkeys(buffers))


def temporaries_of(item: Scheduled) -> list[Buffer]:
    return [buffer for buffer in _buffers_of(item) if buffer.is_temporary]


def plan_arena(scheduled: Sequence[Scheduled]) -> arena.Placement:
    """Each temporary's offset in the arena, and the bytes to allocate for the arena."""
    uses: list[list[Buffer]] = []
    defined: set[Buffer] = set()
    for item in scheduled:
        temporaries = temporaries_of(item)
        if isinstance(item, ScheduledLoop):
            # What is made before the loop or carried by it is live throughout. The rest can share
            # space within a trip.
            live_throughout = [b for b in temporaries if b.loop_carried or b in defined]
            uses += [live_throughout, *map(temporaries_of, item.phases), live_throughout]
        else:
            uses.append(temporaries)
        defined.update(temporaries)
    offsets, size = arena.place(uses)
    return arena.Placement(offsets, arena.with_slack(size) if offsets else 0)


def plan_per_buffer(
    scheduled: Sequence[Scheduled], results: Mapping[Buffer, ResultLayout], first_slot: int
) -> tuple[list[MemoryStep], int]:
    """Gives each temporary a slot from `first_slot` up, so that none is left for an arena.

    Returns what to free and allocate before each scheduled item, and the number of slots used.
    """
    uses = [[b for b in _buffers_of(item) if b.is_temporary or b in results] for item in scheduled]
    ranges = arena.live_ranges(uses)
    for buffer in ranges:
        buffer.size = int(buffer.size)  # Such a plan serves one shape.
    allocator = _SlotAllocator(results, first_slot, _peak_bytes(ranges, results, len(uses)))
    steps = []
    for time, (item, buffers) in enumerate(zip(scheduled, uses, strict=True)):
        new_buffers = [buffer for buffer in buffers if ranges[buffer][0] == time]
        steps.append(allocator.allocate(new_buffers, isinstance(item, HostCallback)))
        for buffer in buffers:
            first_use, last_use = ranges[buffer]
            if last_use == time and buffer not in results:
                # A host callback leaves its own array in the slot, which lacks the slack.
                allocator.release(buffer, not isinstance(scheduled[first_use], HostCallback))
    return steps, allocator.slot_count


def _peak_bytes(
    ranges: Mapping[Buffer, tuple[int, int]], results: Mapping[Buffer, ResultLayout], end: int
) -> int:
    """The most bytes that are live at one time. Results stay live until time `end`."""
    changes = [0] * (end + 1)
    for buffer, (first_use, last_use) in ranges.items():
        changes[first_use] += buffer.size
        changes[end if buffer in results else last_use + 1] -= buffer.size
    return max(itertools.accumulate(changes))


class _SlotAllocator:
    """Assigns each buffer a slot that holds an array of its own.

    Fresh pages are slow, so a dead buffer's array is kept for another of the same size, as long as
    the total stays within the peak that the plan reaches anyway.
    """

    def __init__(
        self, results: Mapping[Buffer, ResultLayout], first_slot: int, peak_bytes: int
    ) -> None:
        self._results, self._first_slot = results, first_slot
        self.slot_count = 0
        self._headroom = peak_bytes  # Less the arrays that exist.
        self._idle: dict[int, list[int]] = {}  # Slots with a reusable array, by its size.
        self._dead: list[int] = []  # Slots whose arrays the next step frees.
        self._empty: list[int] = []

    def allocate(self, buffers: Sequence[Buffer], for_callback: bool) -> MemoryStep:
        """The step that provides `buffers`.

        Before a host callback all idle arrays are freed, since NumPy makes temporaries too.
        """
        unserved = []
        for buffer in buffers:
            if buffer.slot is None and self._idle.get(buffer.size) and not for_callback:
                buffer.slot = self._idle[buffer.size].pop()
            else:
                unserved.append(buffer)
                self._headroom -= buffer.size
        while self._idle and (self._headroom < 0 or for_callback):
            self._evict_oldest()
        freed, self._dead = self._dead, []
        self._empty += freed
        return MemoryStep(list(map(array_position, freed)), list(map(self._new_array, unserved)))

    def release(self, buffer: Buffer, is_reusable: bool) -> None:
        """Marks a dead buffer's slot: idle if its array can be reused, and else to be freed."""
        assert buffer.slot is not None
        if is_reusable:
            self._idle.setdefault(buffer.size, []).append(buffer.slot)
        else:
            self._dead.append(buffer.slot)
            self._headroom += buffer.size

    def _evict_oldest(self) -> None:
        size, slots = next(iter(self._idle.items()))
        if slots:
            self._dead.append(slots.pop())
            self._headroom += size
        else:
            del self._idle[size]

    def _new_array(self, buffer: Buffer) -> NewArray:
        if buffer.slot is not None:
            layout = self._results[buffer]
            return NewArray(array_position(buffer.slot), layout.shape, layout.dtype)
        if not self._empty:
            self._empty.append(self._first_slot + self.slot_count)
            self.slot_count += 1
        buffer.slot = self._empty.pop()
        return NewArray(array_position(buffer.slot), arena.with_slack(buffer.size), BYTE)
