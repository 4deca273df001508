"""Writes a schedule in the format of `encoding`, and cuts it into the parts of a native plan."""

from __future__ import annotations

import array
from collections.abc import Mapping, Sequence

from mlrt_ops.cpu.commands import Access, Command, HostCallback
from mlrt_ops.cpu.encoding import (
    ABSOLUTE,
    ARENA,
    SCRATCH,
    UNLIMITED,
    ArrayRecord,
    CommandRecord,
    LoopNestRecord,
    PhaseRecord,
    SegmentRecord,
)
from mlrt_ops.cpu.memory_plan import temporaries_of
from mlrt_ops.cpu.microkernels import GemmKernel
from mlrt_ops.cpu.native_plan import PHASE_ORIGIN, HostStep, MemoryStep, Part, array_position
from mlrt_ops.cpu.scheduling import Phase, Scheduled, ScheduledLoop
from mlrt_ops.cpu.thread_pool import Segment
from mlrt_ops.cpu.tiling import LoopNest
from mlrt_ops.lowering.views import Buffer, dense_strides

# A plan returns to Python this often, to see Ctrl-C and to ask again for idle workers. Any more
# often, and it would wait for the GIL beside a busy thread. Cancellation does not wait for this.
SEGMENT_NS = 20_000_000
HELPER_WAKEUP_NS = 40_000  # A segment with less parallel work than this asks for no helpers.


def _to_bytes(words: Sequence[int]) -> bytes:
    return array.array("q", words).tobytes()


class Encoder:
    """Encodes scheduled items, given to `add` in order. Call `finish` after the last."""

    def __init__(
        self, arena_offsets: Mapping[Buffer, int], addresses: Mapping[object, int], workers: int
    ) -> None:
        """Starts an empty encoding. `addresses` locates every microkernel and constant buffer."""
        self._arena_offsets, self._addresses, self._workers = arena_offsets, addresses, workers
        self.parts: list[Part] = []
        self.counter_origins = array.array("i")  # See `NativePlan`.
        self._words: list[int] = []
        self._start_segment()

    def add(self, item: Scheduled) -> None:
        if isinstance(item, Phase):
            self._add_phase(item)
            if self._segment_ns >= SEGMENT_NS:
                self._end_segment()
        elif isinstance(item, ScheduledLoop):
            self._end_segment()
            for phase in item.phases:
                self._add_phase(phase)
            self._end_segment(item.trips)
        else:
            self._add_callback(item)

    def add_memory_step(self, step: MemoryStep) -> None:
        if step.freed or step.allocated:
            self._end_segment()
            self.parts.append(step)

    def finish(self) -> bytes:
        """Completes `parts`, and returns the encoding of all phases."""
        self._end_segment()
        return _to_bytes(self._words)

    def _add_callback(self, callback: HostCallback) -> None:
        self._end_segment()
        offsets = {buffer: self._arena_offsets[buffer] for buffer in temporaries_of(callback)}
        # A profile shows a callback as a phase with one command.
        counters = range(self._new_counter(PHASE_ORIGIN), self._new_counter(callback.origin) + 1)
        self.parts.append(HostStep(callback, offsets, counters))
        self._start_segment()

    def _start_segment(self) -> None:
        self._segment_phases: list[Phase] = []
        self._segment_ns = 0.0
        self._first_word, self._first_counter = len(self._words), len(self.counter_origins)

    def _end_segment(self, trips: int = 1) -> None:
        """Makes a segment of the pending phases. A long loop's trips are split among several."""
        if not self._segment_phases:
            return
        parallel = [phase for phase in self._segment_phases if phase.is_parallel]
        parallel_ns = sum(phase.ns for phase in parallel)
        threads = min(self._workers, max((phase.tasks for phase in parallel), default=1))
        counters = range(self._first_counter, len(self.counter_origins))
        trips_per_segment = max(1, int(SEGMENT_NS // max(1, self._segment_ns)))
        for first_trip in range(0, trips, trips_per_segment):
            count = min(trips_per_segment, trips - first_trip)
            record = SegmentRecord(
                first_phase=self._first_word,
                end_phase=len(self._words),
                first_trip=first_trip,
                end_trip=first_trip + count,
            )
            helpers = threads - 1 if parallel_ns * count >= HELPER_WAKEUP_NS else 0
            self.parts.append(
                Segment(_to_bytes(record), helpers, self._segment_ns * count, counters)
            )
        self._start_segment()

    def _new_counter(self, origin: int) -> int:
        """Adds a profiling counter for the kernel numbered `origin`, and returns its index."""
        self.counter_origins.append(origin)
        return len(self.counter_origins) - 1

    def _add_phase(self, phase: Phase) -> None:
        counter, body = self._new_counter(PHASE_ORIGIN), []
        for nest in phase.nests:
            body += self._encode_loop_nest(nest)
        self._words += PhaseRecord(
            length=len(PhaseRecord._fields) + len(body),
            tasks=phase.tasks,
            is_parallel=phase.is_parallel,
            counter=counter,
        )
        self._words += body
        self._segment_phases.append(phase)
        self._segment_ns += phase.ns

    def _encode_loop_nest(self, nest: LoopNest) -> list[int]:
        body: list[int] = []
        for command in nest.commands:
            body += self._encode_command(command, nest)
        record = LoopNestRecord(
            length=len(LoopNestRecord._fields) + len(body),
            tasks=nest.tasks,
            tiles=nest.tiles,
            tiles_per_task=nest.tiles_per_task,
            period=nest.period,
            tile_rows=nest.tile_rows,
            row_tiles=nest.row_tiles,
            tile_columns=nest.tile_columns if nest.splits_columns else UNLIMITED,
            column_tiles=nest.column_tiles,
        )
        return [*record, *body]

    def _encode_command(self, command: Command, nest: LoopNest) -> list[int]:
        body, row_strides, column_strides = list(command.rows), [], []
        for x in command.arrays:
            if (tile := nest.scratch_tiles.get(x.buffer)) is None:
                body += self._locate(x)
                row_strides.append(x.row_strides)
                column_strides.append(x.column_stride)
            else:
                body += ArrayRecord(SCRATCH, tile.offset, column_stride=0, trip_stride=0)
                row_strides.append(dense_strides(command.rows, tile.row_stride))
                column_strides.append(x.itemsize if x.columns > 1 else 0)
        for strides_of_axis in zip(*row_strides, strict=True):
            body += strides_of_axis
        body += column_strides
        body += command.params
        microkernel, column_multiple = command.microkernel, 1
        if isinstance(microkernel, GemmKernel) and command.output.buffer in nest.scratch_tiles:
            column_multiple = microkernel.panel_width
        record = CommandRecord(
            length=len(CommandRecord._fields) + len(body),
            microkernel=self._addresses[microkernel],
            counter=self._new_counter(command.origin),
            arrays=len(command.arrays),
            rank=len(command.rows),
            columns=command.columns,
            column_multiple=column_multiple,
        )
        return [*record, *body]

    def _locate(self, x: Access) -> ArrayRecord:
        """The record of an array that is not in scratch memory."""
        buffer = x.buffer
        if buffer.constant is not None:
            base, offset = ABSOLUTE, self._addresses[buffer] + x.offset
        elif buffer.slot is None:
            base, offset = ARENA, self._arena_offsets[buffer] + x.offset
        else:
            base, offset = array_position(buffer.slot), x.offset
        column_stride = x.column_stride if x.follows_columns else 0
        return ArrayRecord(base, offset, column_stride, x.trip_stride)
