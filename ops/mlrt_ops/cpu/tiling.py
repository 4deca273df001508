"""Schedules calls: which share a stage, how each stage is cut, and which stages run at once.

A *stage* takes a block of rows through several calls while it is in cache. A call joins the stage
that writes its input if it reads, for each row, just that row. So a product gets its bias and
activation, and attention never stores its scores, however a model spells them. A buffer that
only one stage touches shrinks to a tile in scratch memory. No cut changes any element's sum.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from mlrt_ops.core.threads import NEVER_CANCELLED, check_cancelled
from mlrt_ops.cpu.arena import Allocator
from mlrt_ops.cpu.commands import Access, Call, HostCallback, Loop, Step, native
from mlrt_ops.cpu.encoding import SCRATCH_BYTES
from mlrt_ops.cpu.microkernels import MAX_TILE_ROWS, ROW_LANES, Product
from mlrt_ops.lowering.views import Buffer

_FIRST_LEVEL, _SECOND_LEVEL = 24 << 10, 128 << 10  # What a tile may fill of each cache.
_TALL = 96  # Large weights are read once for this many rows,
_LOW = 48  # and for no fewer than this, if that can be helped.
_PIECE_NS, _LEAST_PIECE_NS = 30_000, 2_500
_PIECES_EACH = 4  # For each worker, so that a slow one delays the rest little.
_SHORT_NS = 300_000  # Neighbouring stages this short run at once, if they are independent.
_MOST_CALLS, _MOST_STAGES, _PACKING_STAGES = 64, 64, 3
_PLACE = operator.itemgetter(0)


def _rounded(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _even(extent: int, most: int, multiple: int) -> int:
    """A block size near `most` that cuts `extent` into nearly equal parts."""
    parts = -(-extent // max(most, multiple))
    return min(extent, _rounded(-(-extent // parts), multiple))


class Stage:
    def __init__(self, call: Call) -> None:
        self.commands = [call]
        self.count, self.columns, self.by_columns = call.count, call.columns, call.by_columns
        self.ns, self.reused = call.ns, call.reused
        self.row_bytes = _row_bytes(call)
        self.depth = 0  # The length of the longest chain of stages before it.
        # These are set by `cut`. Blocks of rows start afresh at each multiple of `period`.
        self.period = self.height = self.width = self.tiles = self.grain = self.scratch = 0
        self.local: dict[Buffer, tuple[int, int]] = {}  # Each one's offset and row stride.

    @property
    def pieces(self) -> int:
        return -(-self.tiles // self.grain)

    def _least_rows(self, call: Call) -> int:
        return min(self.count, _LOW if self.reused + call.reused > _SECOND_LEVEL else 6)

    def admit(self, call: Call, shared: Sequence[Access], workers: int) -> bool:
        """Adds `call`, which reads `shared` row by row from this stage, if that is worth it."""
        row_bytes = self.row_bytes + _row_bytes(call)
        if len(self.commands) >= _MOST_CALLS:
            return False
        by_cells = call.by_columns and all(x.reach == "cell" for x in shared)
        if not (by_cells and self.by_columns and call.columns == self.columns):
            rows, ns = self._least_rows(call), self.ns + call.ns
            live = sum(x.width * x.itemsize for x in (*shared, call.arrays[-1]))
            # Weights that the tape has just packed are near at hand, and not worth a tall tile.
            far = any(
                c.reused and c.arrays[1].buffer.constant is not None for c in (*self.commands, call)
            )
            tall = rows if rows < _LOW else _TALL if far else _LOW // 3
            wanted = min(workers * _PIECES_EACH, ns // _PIECE_NS) if workers > 1 else 1
            if max(row_bytes, min(tall, self.count) * live) > SCRATCH_BYTES:
                return False
            if self.count // rows < wanted and self.by_columns:
                return False  # Whole rows would leave too few pieces to share.
            self.by_columns = False
        self.commands.append(call)
        self.ns, self.reused = self.ns + call.ns, self.reused + call.reused
        self.row_bytes = row_bytes
        return True

    def cut(self, local: Sequence[Buffer], workers: int) -> None:
        calls = self.commands
        tall = max(call.grain[0] for call in calls)
        wide = math.lcm(*(call.grain[1] for call in calls))
        # A block that straddled two sets of weights would read both for a few rows.
        stacked = [c.rows[-1] for c in calls if c.reused and any(c.arrays[1].strides)]
        self.period = period = min([n for n in stacked if n >= 4 * tall], default=self.count)
        each = max(sum(x.itemsize for x in c.arrays if x.step and any(x.strides)) for c in calls)
        each, width = max(each, 4), self.columns
        cell = sum(c.arrays[-1].itemsize for c in calls if c.arrays[-1].buffer in local)
        if self.by_columns and cell:  # One row of a tile has to fit scratch memory.
            width = _even(width, SCRATCH_BYTES // (2 * cell), wide)
        if self.reused > _FIRST_LEVEL:
            height = period if period <= _TALL + _LOW else _TALL
            if self.by_columns:
                width = _even(width, _SECOND_LEVEL // (4 * height), wide)
        else:
            # A lone formula reads nothing twice, so it need not stay in cache.
            room = _FIRST_LEVEL * (8 if len(calls) == 1 and tall == 1 else 1)
            if self.by_columns:
                width = _even(width, room // (each * min(tall, period)), wide)
            height = max(tall, room // (width * each))
        if any(isinstance(call.routine, Product) for call in calls):
            height = min(height, MAX_TILE_ROWS - tall)
        height = _even(period, height, tall)

        wanted = min(workers * _PIECES_EACH, int(self.ns // _LEAST_PIECE_NS)) if workers > 1 else 1
        blocks = self.count // period

        def tiles() -> int:
            return blocks * -(-period // height) * -(-self.columns // width)

        if (
            tiles() < wanted
            and self.by_columns
            and (self.reused > _FIRST_LEVEL or period < 4 * tall)
        ):
            parts = _rounded(-(-wanted // (blocks * -(-period // height))), workers)
            width = _even(self.columns, -(-self.columns // parts), wide)
        if tiles() < wanted:
            parts = -(-wanted // (blocks * -(-self.columns // width)))
            height = _even(period, -(-period // parts), tall)
        # A formula does its last vector of a row again, so no tile may be narrower than one.
        while 0 < self.columns % width < ROW_LANES and width < self.columns:
            width += wide
        self.width = min(width, self.columns)
        while True:
            self.height = height
            self._place(local)
            if self.scratch <= SCRATCH_BYTES:
                break
            assert height > 1, "`admit` and the width chosen above leave room for one row"
            fitting = min(height - 1, height * SCRATCH_BYTES // self.scratch)
            height = max(1, fitting - fitting % tall or fitting)
        self.tiles = tiles()
        grain = int(_PIECE_NS * self.tiles // max(1, self.ns))
        self.grain = max(1, min(grain, self.tiles // max(1, wanted)))

    def _place(self, local: Sequence[Buffer]) -> None:
        last = {x.buffer: call for call in self.commands for x in call.arrays}
        scratch, self.local = Allocator(), {}
        for call in self.commands:
            made = call.arrays[-1]
            if made.buffer in local:
                columns = min(made.width, self.width) if self.by_columns else made.width
                if isinstance(call.routine, Product):
                    columns = _rounded(columns, call.routine.width)  # It then stores whole panels.
                pitch = columns * made.itemsize
                pitch += 64 * (not pitch % 1024)  # Else its rows would share sets of the cache.
                self.local[made.buffer] = scratch.take(made.buffer, pitch * self.height), pitch
            for buffer in {x.buffer for x in call.arrays if last[x.buffer] is call}:
                scratch.release(buffer)
        self.scratch = scratch.size


def _row_bytes(call: Call) -> int:
    return _rounded(call.arrays[-1].width, 64) * call.arrays[-1].itemsize + 128


@attrs.define(eq=False)
class Wave:
    """Stages that need nothing of each other."""

    nests: list[Stage]

    @property
    def ns(self) -> float:
        return sum(stage.ns for stage in self.nests)

    @property
    def is_parallel(self) -> bool:
        """Whether a helper could save more than it takes to move rows between caches."""
        return self.ns - max(stage.ns / stage.pieces for stage in self.nests) >= _LEAST_PIECE_NS


@attrs.frozen(eq=False)
class Repeat:
    waves: list[Wave]
    trips: int


Scheduled = Wave | HostCallback | Repeat


def _touched(steps: Sequence[Step]) -> Iterator[Buffer]:
    for step in steps:
        if isinstance(step, Call):
            yield from {x.buffer for x in step.arrays}
        elif isinstance(step, HostCallback):
            yield from {x.buffer for x in (*step.operands, step.result)}
        else:
            yield from _touched(list(native([step])))


class _Scheduler:
    def __init__(self, steps: Sequence[Step], workers: int, frugal: bool, cancel_flag: Any) -> None:
        self._workers, self._frugal, self._halt = workers, frugal, cancel_flag
        self._users = Counter(_touched(steps))

    def run(self, steps: Sequence[Step]) -> list[Scheduled]:
        order: list[Stage | HostCallback | Repeat] = []
        writers: dict[Buffer, list[tuple[int, Call | None]]] = {}  # Each list is by place.
        fence = 0  # No call moves up past this, since a loop writes its buffers again.
        for step in steps:
            check_cancelled(self._halt)
            if isinstance(step, Loop):
                waves = [wave for part in step.parts for wave in self.run(part)]
                order.append(Repeat([w for w in waves if isinstance(w, Wave)], step.trips))
                fence = len(order)
            elif isinstance(step, HostCallback):
                writers[step.result.buffer] = [(len(order), None)]
                order.append(step)
            else:
                place = self._join(step, order, writers, fence)
                if place is None and self._sink(step, order, writers, fence):
                    place = self._join(step, order, writers, fence)
                if place is None:
                    place = len(order)
                    order.append(Stage(step))
                sources = {at for x in step.arrays[:-1] for at, _ in writers.get(x.buffer, ())}
                own: Any = order[place]
                depths = (getattr(order[at], "depth", 0) + 1 for at in sources - {place})
                own.depth = max([own.depth, *depths])
                each = writers.setdefault(step.arrays[-1].buffer, [])
                bisect.insort(each, (place, step), key=_PLACE)
        result: list[Scheduled] = []
        written: set[Buffer] = set()
        for item in order:
            check_cancelled(self._halt)
            if not isinstance(item, Stage):
                result.append(item)
                continue
            item.cut(self._local(item), self._workers)
            wave = result[-1] if result and self._workers > 1 and not self._frugal else None
            read = (x.buffer for call in item.commands for x in call.arrays[:-1])
            short = isinstance(wave, Wave) and max(item.ns, wave.nests[-1].ns) < _SHORT_NS
            joins = short and written.isdisjoint(read)
            # The driver goes through a wave's stages to find each piece.
            if isinstance(wave, Wave) and joins and len(wave.nests) < _MOST_STAGES:
                wave.nests.append(item)
            else:
                result.append(Wave([item]))
                written.clear()
            written.update(call.arrays[-1].buffer for call in item.commands)
        return result

    def _sink(
        self,
        call: Call,
        order: list[Stage | HostCallback | Repeat],
        writers: dict[Buffer, list[tuple[int, Call | None]]],
        fence: int,
    ) -> bool:
        """Moves the stage that writes a product's rows past those that only pack its weights."""
        place, _ = writers.get(call.arrays[0].buffer, [(-1, None)])[-1]
        if (
            self._frugal
            or not call.reused
            or not max(fence, len(order) - 1 - _PACKING_STAGES) <= place < len(order) - 1
        ):
            return False
        later, packed = order[place + 1 :], call.arrays[1].buffer
        stage, packing = order[place], [item for item in later if isinstance(item, Stage)]
        if not isinstance(stage, Stage) or len(packing) < len(later):
            return False
        made = {each.arrays[-1].buffer for each in stage.commands}
        for each in (each for other in packing for each in other.commands):
            if each.arrays[-1].buffer is not packed or any(x.buffer in made for x in each.arrays):
                return False
        order.append(order.pop(place))
        for buffer in (*made, packed):
            writers[buffer] = [
                (len(order) - 1 if at == place else at - (at > place), writer)
                for at, writer in writers[buffer]
            ]
            writers[buffer].sort(key=_PLACE)
        return True

    def _join(
        self,
        call: Call,
        order: Sequence[Stage | HostCallback | Repeat],
        writers: dict[Buffer, list[tuple[int, Call | None]]],
        fence: int,
    ) -> int | None:
        """Adds `call` to the last stage that it reads from, and gives that stage's place."""
        inputs = [(x, writers[x.buffer]) for x in call.arrays[:-1] if x.buffer in writers]
        place = max((each[-1][0] for _, each in inputs), default=-1)
        if place < fence or not isinstance(stage := order[place], Stage):
            return None
        shared = [(x, each) for x, each in inputs if each[-1][0] == place]
        for x, each in shared:
            writer = each[0][1]
            if len(each) > 1 or writer is None or x.reach == "any" or call.count != stage.count:
                return None
            if x.pattern(call.rows) != writer.arrays[-1].pattern(writer.rows):
                return None
        # Running early keeps its result for longer, so it must free as much or make little.
        made = call.arrays[-1].buffer.size
        freed = sum(x.buffer.size for x, _ in shared if self._users[x.buffer] == 2)
        if place < len(order) - 1 and made > 2 * freed + 8 * stage.count:
            return None
        if call.reused > _SECOND_LEVEL and not freed:
            return None  # Its own work dwarfs reading its rows, and more would be live at once.
        others = [order[at] for _, each in inputs for at, _ in each if at != place]
        beside = any(isinstance(x, Stage) and x.depth >= stage.depth for x in others)
        if beside and self._workers > 1 and 2 * _LEAST_PIECE_NS < stage.ns < _SHORT_NS:
            return None  # The stage would have to wait for one that it could have run beside.
        if self._frugal and (place < len(order) - 1 or made > freed):
            return None
        return place if stage.admit(call, [x for x, _ in shared], self._workers) else None

    def _local(self, stage: Stage) -> list[Buffer]:
        inside = Counter(_touched(stage.commands))
        made = Counter(call.arrays[-1].buffer for call in stage.commands)
        return [
            buffer
            for buffer, times in made.items()
            if times == 1 and inside[buffer] == self._users[buffer]
            if buffer.is_temporary and not buffer.pinned
        ]


def schedule(
    steps: Sequence[Step], workers: int, frugal: bool = False, cancel_flag: Any = NEVER_CANCELLED
) -> list[Scheduled]:
    """If `frugal`, no more is ever live than if the calls ran one by one."""
    return _Scheduler(steps, workers, frugal, cancel_flag).run(steps)
