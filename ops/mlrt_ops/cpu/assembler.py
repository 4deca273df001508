"""Makes a tape from calls: compiles their routines, packs their weights and writes their words."""

from __future__ import annotations

import array
import itertools
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.threads import NEVER_CANCELLED, check_cancelled
from mlrt_ops.cpu import arena
from mlrt_ops.cpu.commands import Call, CommandList, HostCallback
from mlrt_ops.cpu.encoding import ABSOLUTE, ARENA, SCRATCH
from mlrt_ops.cpu.microkernels import Product
from mlrt_ops.cpu.native_plan import (
    BYTE,
    Allocation,
    HostStep,
    MemoryStep,
    NativePlan,
    NewArray,
    Part,
    ResultLayout,
)
from mlrt_ops.cpu.thread_pool import Segment
from mlrt_ops.cpu.tiling import Repeat, Scheduled, Stage, Wave, schedule
from mlrt_ops.host import mapped_pages
from mlrt_ops.lowering.views import Buffer, dense_strides

# A tape returns to Python this often: to see Ctrl-C, and to ask again for idle workers. Any more
# often, and it would wait for the GIL beside a busy thread. A cancel_flag takes effect within a tile.
SEGMENT_NS = 20_000_000
WORTH_HELP_NS = 40_000  # A helper takes about this long to wake.
# A tape with this much in packed weights and arena takes the place of the compiler in memory,
# so that the two do not add up. The next compile then spends a few milliseconds on page faults.
_WORTH_RELEASING_BYTES = 1 << 24

_packed: weakref.WeakValueDictionary[object, _Packed] = weakref.WeakValueDictionary()


@attrs.frozen(eq=False)
class _Packed:
    array: Array
    source: object  # Held so that its identity, in the key, stays its own.


def loop_nests(scheduled: Sequence[Scheduled]) -> Iterator[Stage]:
    for item in scheduled:
        for wave in item.waves if isinstance(item, Repeat) else [item]:
            yield from wave.nests if isinstance(wave, Wave) else ()


def total_ns(scheduled: Sequence[Scheduled]) -> float:
    return sum(
        item.trips * total_ns(item.waves) if isinstance(item, Repeat) else item.ns
        for item in scheduled
    )


def _touched(item: Scheduled) -> list[Buffer]:
    if isinstance(item, HostCallback):
        touched = [x.buffer for x in (*item.operands, item.result)]
    else:
        touched = [
            x.buffer
            for stage in loop_nests([item])
            for call in stage.commands
            for x in call.arrays
            if x.buffer not in stage.local
        ]
    return list(dict.fromkeys(touched))


def _buffers(item: Scheduled) -> list[Buffer]:
    return [buffer for buffer in _touched(item) if buffer.is_temporary]


def plan_arena(scheduled: Sequence[Scheduled]) -> tuple[dict[Buffer, int], int]:
    """Each temporary buffer's place in the arena, and the bytes to allocate for it."""
    moments: list[list[Buffer]] = []
    born: set[Buffer] = set()
    for item in scheduled:
        buffers = _buffers(item)
        if isinstance(item, Repeat):  # Only what a trip leaves for the next has to last.
            lasting = [buffer for buffer in buffers if buffer.pinned or buffer in born]
            moments += [lasting, *map(_buffers, item.waves), lasting]
        else:
            moments.append(buffers)
        born.update(buffers)
    offsets, size = arena.place(moments)
    return offsets, size and size + arena.LINE + arena.SLACK


def temporary_bytes(commands: CommandList) -> int:
    """The memory that the temporaries need when scheduled for `Allocation.PER_BUFFER`."""
    return plan_arena(schedule(commands.steps, 1, frugal=True))[1]


class _Writer:
    def __init__(self, offsets: dict[Buffer, int], workers: int) -> None:
        self._offsets, self._workers = offsets, workers
        self.words: list[int] = []
        self.parts: list[Part] = []
        self.origins = array.array("i")
        self.kept: dict[int, object] = {}
        self.addresses: dict[object, int] = {}  # Of routines and of constants.
        self._open: list[Wave] = []
        self._first, self._counted, self._ns = 0, 0, 0.0

    def prepare(self, stages: Sequence[Stage], arena_bytes: int) -> Iterator[int]:
        """Compiles the routines that `stages` need, and then packs their weights."""
        from mlrt_ops.cpu.llvm import jit, library

        calls = [call for stage in stages for call in stage.commands]
        for routine in dict.fromkeys(call.routine for call in calls):
            loaded = library.routine(routine)
            self.addresses[routine], self.kept[id(loaded)] = loaded.entry, loaded
            yield 0
        weights = {x.buffer for call in calls for x in call.arrays if x.buffer.make is not None}
        if arena_bytes + sum(buffer.size for buffer in weights) >= _WORTH_RELEASING_BYTES:
            jit.release_compiler()
        for stage in stages:
            for call in stage.commands:
                self._pack_weights(call)
            yield 0

    def _pack_weights(self, call: Call) -> None:
        for buffer in (x.buffer for x in call.arrays):
            if buffer.constant is None or buffer in self.addresses:
                continue
            held: Any = buffer.constant
            constant = buffer.constant
            if buffer.make is not None:
                if (held := _packed.get(buffer.key)) is None:
                    held = _packed.setdefault(buffer.key, _Packed(buffer.make(), constant))
                    mapped_pages.release(constant)
                constant = held.array
            self.addresses[buffer] = constant.__array_interface__["data"][0]
            self.kept[id(held)] = held

    def add(self, item: Scheduled) -> None:
        if isinstance(item, Wave):
            self._wave(item)
            if self._ns >= SEGMENT_NS:
                self.close()
            return
        self.close()
        if isinstance(item, Repeat):
            for wave in item.waves:
                self._wave(wave)
            self.close(item.trips)
        else:
            offsets = {buffer: self._offsets[buffer] for buffer in _buffers(item)}
            self.parts.append(
                HostStep(item, offsets, range(self._counter(-1), self._counter(item.origin) + 1))
            )
            self._counted = len(self.origins)

    def close(self, trips: int = 1) -> None:
        """Makes segments of the waves since the last."""
        shared = [(sum(s.pieces for s in w.nests), w.ns) for w in self._open if w.is_parallel]
        each = max(1, int(SEGMENT_NS // max(1, self._ns)))
        for trip in range(0, trips if self._open else 0, each):
            end = min(trips, trip + each)
            worth = sum(ns for _, ns in shared) * (end - trip) >= WORTH_HELP_NS
            helpers = min(self._workers, max(shared)[0]) - 1 if worth else 0
            words = array.array("q", [self._first, len(self.words), trip, end]).tobytes()
            counters = range(self._counted, len(self.origins))
            self.parts.append(Segment(words, helpers, self._ns * (end - trip), counters))
        self._open, self._ns = [], 0
        self._first, self._counted = len(self.words), len(self.origins)

    def _counter(self, origin: int) -> int:
        self.origins.append(origin)
        return len(self.origins) - 1

    def _wave(self, wave: Wave) -> None:
        words, start = self.words, len(self.words)
        words += [0, sum(stage.pieces for stage in wave.nests), wave.is_parallel, self._counter(-1)]
        for stage in wave.nests:
            at, down = len(words), -(-stage.period // stage.height)
            width, across = stage.width, -(-stage.columns // stage.width)
            words += [0, stage.pieces, stage.tiles, stage.grain, stage.period, stage.height, down]
            words += [width if stage.by_columns else 1 << 62, across]
            for call in stage.commands:
                self._call(call, stage)
            words[at] = len(words) - at
        words[start] = len(words) - start
        self._open.append(wave)
        self._ns += wave.ns

    def _call(self, call: Call, stage: Stage) -> None:
        words, start, routine = self.words, len(self.words), call.routine
        is_local = call.arrays[-1].buffer in stage.local
        multiple = routine.width if isinstance(routine, Product) and is_local else 1
        words += [0, self.addresses[routine], self._counter(call.origin), len(call.arrays)]
        words += [len(call.rows), call.columns, multiple, *call.rows]
        strides, steps = [], []
        for x in call.arrays:
            buffer = x.buffer
            if buffer in stage.local:
                offset, pitch = stage.local[buffer]
                words += [SCRATCH, offset, 0, 0]
                strides.append(dense_strides(call.rows, pitch))
                steps.append(x.itemsize if x.width > 1 else 0)
                continue
            if buffer.constant is not None:
                words += [ABSOLUTE, self.addresses[buffer] + x.offset]
            elif buffer.slot is None:
                words += [ARENA, self._offsets[buffer] + x.offset]
            else:
                words += [ARENA + 1 + buffer.slot, x.offset]
            words += [x.step if x.slides else 0, x.trip]
            strides.append(x.strides)
            steps.append(x.step)
        for axis in zip(*strides, strict=True):
            words += axis
        words += steps
        words += call.words
        words[start] = len(words) - start


def _exchanges(
    scheduled: Sequence[Scheduled], layouts: dict[Buffer, ResultLayout], first: int
) -> tuple[list[MemoryStep], int]:
    """What to free and make before each item, and how many slots from `first` that takes.

    Fresh pages are slow, so an idle array is kept for another buffer while the peak allows.
    """
    moments = [[b for b in _touched(item) if b.is_temporary or b in layouts] for item in scheduled]
    lives = arena.lifetimes(moments)
    changes = [0] * (len(moments) + 1)
    for buffer, (born, dies) in lives.items():
        changes[born] += buffer.size
        changes[-1 if buffer in layouts else dies + 1] -= buffer.size
    room = max(itertools.accumulate(changes))
    exchanges, count = [], 0
    idle: dict[int, list[int]] = {}  # Slots by size.
    free: list[int] = []
    spent: list[int] = []
    for time, buffers in enumerate(moments):
        hosted, fresh = isinstance(scheduled[time], HostCallback), []
        freed, spent = spent, []
        for buffer in (buffer for buffer in buffers if lives[buffer][0] == time):
            if buffer.slot is None and idle.get(buffer.size) and not hosted:
                buffer.slot = idle[buffer.size].pop()
            else:
                fresh.append(buffer)
                room -= buffer.size
        while idle and (room < 0 or hosted):  # A host's kernel has temporaries of its own.
            size, slots = next(iter(idle.items()))
            if slots:
                freed.append(slots.pop())
                room += size
            else:
                del idle[size]
        free += freed
        made = []
        for buffer in fresh:
            if buffer.slot is None:
                count += not free
                buffer.slot = free.pop() if free else first + count - 1
            shape, dtype, *_ = layouts.get(buffer) or (buffer.size + arena.LINE + arena.SLACK, BYTE)
            made.append(NewArray(1 + buffer.slot, shape, dtype))
        exchanges.append(MemoryStep([1 + slot for slot in freed], made))
        for buffer in (b for b in buffers if lives[b][1] == time and b not in layouts):
            if isinstance(scheduled[lives[buffer][0]], HostCallback):  # Its array lacks the slack.
                spent.append(buffer.slot or 0)
                room += buffer.size
            else:
                idle.setdefault(buffer.size, []).append(buffer.slot or 0)
    return exchanges, count


def assemble(
    commands: CommandList,
    workers: int,
    allocation: Allocation = Allocation.ARENA,
    cancel_flag: Any = NEVER_CANCELLED,
) -> Generator[int, None, NativePlan]:
    """It yields between the slow parts, compiling and packing, so that it can be cancelled.

    A `frugal` tape has no arena: each buffer is made when it is written and freed after its last
    use, which is what a memory budget was planned for.
    """
    frugal, results = allocation is Allocation.PER_BUFFER, commands.results
    scheduled = schedule(commands.steps, workers, frugal, cancel_flag)
    layouts = {}
    for x in results:
        back = None if x.order == sorted(x.order) else np.argsort(x.order).tolist()
        layouts[x.buffer] = ResultLayout(x.transpose(x.order).shape, x.dtype, back)
    exchanges: list[MemoryStep] = []
    spare = 0
    if frugal and results and all(x.size for x in results):
        exchanges, spare = _exchanges(scheduled, layouts, (results[-1].buffer.slot or 0) + 1)
    offsets, size = plan_arena(scheduled)
    writer = _Writer(offsets, workers)
    yield from writer.prepare(list(loop_nests(scheduled)), size)
    for item, exchange in itertools.zip_longest(scheduled, exchanges):
        if exchange is not None and (exchange.freed or exchange.allocated):
            writer.close()
            writer.parts.append(exchange)
        check_cancelled(cancel_flag)
        writer.add(item)
    writer.close()
    words, kept = array.array("q", writer.words).tobytes(), tuple(writer.kept.values())
    ns = int(total_ns(scheduled))
    return NativePlan(
        words,
        writer.parts,
        size,
        [*layouts.values()],
        ns,
        writer.origins,
        kept,
        Allocation.PER_BUFFER if exchanges else Allocation.ARENA,
        spare,
    )
