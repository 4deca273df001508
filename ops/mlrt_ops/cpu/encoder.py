"""Writes a schedule in the format of `encoding`, and lists the parts of its native plan.

A symbolic word is left blank, and is patched in for each shape.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlrt_ops.core import symbolic
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.symbolic import Symbolic, defer, same
from mlrt_ops.cpu.commands import Access, Command, HostCallback
from mlrt_ops.cpu.conditional_loop import ConditionalLoop
from mlrt_ops.cpu.encoding import (
    ABSOLUTE,
    ARENA,
    BAND,
    NO_CONDITION,
    SCRATCH,
    ArrayRecord,
    CommandRecord,
    LoopNestRecord,
    PhaseRecord,
    SegmentRecord,
    StageRecord,
    Tiles,
)
from mlrt_ops.cpu.loop_nest import LoopNest
from mlrt_ops.cpu.microkernels import GemmKernel
from mlrt_ops.cpu.native_plan import PHASE_ORIGIN, HostStep, MemoryStep, Part, array_position
from mlrt_ops.cpu.scheduling import Phase, Scheduled, ScheduledLoop
from mlrt_ops.cpu.segments import PhaseRun, cut_into_segments
from mlrt_ops.cpu.shared_passes import SharedRun, SharedWeights, Stages
from mlrt_ops.lowering.views import Buffer, View, dense_strides


def _to_array(words: list[Any]) -> Array:
    """The words as an array, which is symbolic if any word is."""
    positions = [position for position, word in enumerate(words) if type(word) is Symbolic]
    distinct = {id(words[position]): words[position] for position in positions}
    number_of = {identity: number for number, identity in enumerate(distinct)}
    sources = [number_of[id(words[position])] for position in positions]
    for position in positions:
        words[position] = 0
    blank = np.array(words, np.int64)
    if not positions:
        return blank
    return defer(_patch, blank, np.array(positions), np.array(sources), *distinct.values())


def _patch(blank: Array, positions: Array, sources: Array, *values: int) -> Array:
    """`blank`, with the word at each of `positions` set to the value that `sources` chooses."""
    words = blank.copy()
    words[positions] = np.fromiter(values, np.int64, len(values))[sources]
    return words


def _flatten(*groups: Part | list[Part]) -> list[Part]:
    parts: list[Part] = []
    for group in groups:
        parts += group if isinstance(group, list) else [group]
    return parts


def _find_stages(phases: Sequence[Phase], starts: Sequence[int]) -> Stages:
    """Divides phases at their shared products. `starts` has each one's position, and their end."""
    headers = sum(len(record._fields) for record in (PhaseRecord, LoopNestRecord, Tiles))
    products = [i for i, phase in enumerate(phases) if phase.nests[0].commands[0].is_shared]
    records, stage_ns = [], []
    for before, after in itertools.pairwise([-1, *products, len(phases)]):
        segment = SegmentRecord(starts[before + 1], starts[after], 0, 1, NO_CONDITION, False)
        records.append([*StageRecord(product=starts[after] + headers), *segment])
        stage_ns.append(sum(symbolic.nominal(phase.ns) for phase in phases[before + 1 : after]))
    weights = SharedWeights.of([phases[i].nests[0].commands[0] for i in products], stage_ns)
    row_positions = [starts[i] + headers + len(CommandRecord._fields) for i in products]
    return Stages(weights, np.array(records, np.int64), np.array(row_positions))


class Encoder:
    """Encodes scheduled items, given to `add` in order. Call `finish` after the last."""

    def __init__(
        self, arena_offsets: Mapping[Buffer, int], addresses: Mapping[object, int], workers: int
    ) -> None:
        """Starts an empty encoding. `addresses` locates every microkernel and constant buffer."""
        self._arena_offsets, self._addresses, self._workers = arena_offsets, addresses, workers
        self._parts: list[Any] = []  # Each is a part, or a list of segments.
        self.counter_origins = array.array("i")  # See `NativePlan`.
        self._words: list[int] = []
        # The phases that are in no part yet, each with its first word and its first counter.
        self._pending: list[tuple[Phase, int, int]] = []

    def add(self, item: Scheduled) -> None:
        if isinstance(item, Phase):
            self._add_phase(item)
        elif isinstance(item, ScheduledLoop):
            self._end_run()
            for phase in item.phases:
                self._add_phase(phase)
            self._end_run(item)
        else:
            self._add_callback(item)

    def add_memory_step(self, step: MemoryStep) -> None:
        if step.freed or step.allocated:
            self._end_run()
            self._parts.append(step)

    def finish(self) -> tuple[Array, list[Part]]:
        """Returns the encoding of all phases, and the parts. Either may be symbolic."""
        self._end_run()
        return _to_array(self._words), defer(_flatten, *self._parts)

    def _add_callback(self, callback: HostCallback) -> None:
        def located(x: View) -> View:
            offset = self._arena_offsets[x.buffer] if x.buffer.is_temporary else 0
            return x.as_strided(x.shape, x.strides, offset).concrete()

        self._end_run()
        # A profile shows a callback as a phase with one command.
        counters = range(self._new_counter(PHASE_ORIGIN), self._new_counter(callback.origin) + 1)
        operands, result = symbolic.collect(map(located, callback.operands)), callback.result
        may_adopt = not result.buffer.overread
        self._parts.append(
            defer(HostStep, callback.run, operands, located(result), may_adopt, counters)
        )

    def _end_run(self, loop: ScheduledLoop | None = None) -> None:
        """Makes parts of the pending phases, which may be those of a `loop`."""
        if not self._pending:
            return
        phases, words, counters = zip(*self._pending, strict=True)
        self._pending = []
        words, counters = (*words, len(self._words)), (*counters, len(self.counter_origins))
        run = PhaseRun(words, counters, self._workers, is_loop=loop is not None)
        numbers = [phase.ns for phase in phases]
        if self._workers > 1:
            numbers += [phase.parallel_tasks for phase in phases]
        if any(phase.nests[0].commands[0].is_shared for phase in phases):
            segments = defer(cut_into_segments, run, 1, *numbers)
            self._parts.append(defer(SharedRun, _find_stages(phases, words), segments))
        elif loop is None or loop.condition is None:
            self._parts.append(defer(cut_into_segments, run, loop.trips if loop else 1, *numbers))
        else:
            condition = self._arena_offsets[loop.condition]
            assert self._arena_offsets.keys().isdisjoint(loop.collected)  # Only results can grow.
            growing = [array_position(x.slot) for x in loop.collected if x.slot is not None]
            self._parts.append(defer(ConditionalLoop, run, condition, growing, *numbers))

    def _new_counter(self, origin: int) -> int:
        """Adds a profiling counter for the kernel numbered `origin`, and returns its index."""
        self.counter_origins.append(origin)
        return len(self.counter_origins) - 1

    def _add_phase(self, phase: Phase) -> None:
        self._pending.append((phase, len(self._words), len(self.counter_origins)))
        counter, body = self._new_counter(PHASE_ORIGIN), []
        for nest in phase.nests:
            body += self._encode_loop_nest(nest)
        self._words += PhaseRecord(
            length=len(PhaseRecord._fields) + len(body),
            tasks=phase.tasks,
            is_parallel=phase.parallel_tasks if self._workers > 1 else 0,
            counter=counter,
        )
        self._words += body

    def _encode_loop_nest(self, nest: LoopNest) -> list[int]:
        # The producer is encoded first, since a profile lists counters in the order that they run.
        producer = [] if nest.producer is None else self._encode_loop_nest(nest.producer)
        body = list(nest.tiles)
        for command in nest.commands:
            body += self._encode_command(command, nest)
        header = len(LoopNestRecord._fields)
        commands_end = header + len(body)
        body += *(nest.bands or ()), *producer
        return [*LoopNestRecord(length=header + len(body), commands_end=commands_end), *body]

    def _encode_command(self, command: Command, nest: LoopNest) -> list[int]:
        body, row_strides, column_strides = list(command.rows), [], []
        for x in command.arrays:
            if (tile := nest.scratch_tiles.get(x.buffer)) is None:
                body += self._locate(x, nest)
                row_strides.append(x.row_strides)
                column_strides.append(x.column_stride)
            else:
                body += ArrayRecord(SCRATCH, tile.offset, column_stride=0, trip_stride=0)
                row_strides.append(dense_strides(command.rows, tile.row_stride))
                column_strides.append(0 if same(x.columns, 1) else x.itemsize)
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

    def _locate(self, x: Access, nest: LoopNest) -> ArrayRecord:
        """The record of an array that is not a tile in scratch memory."""
        buffer = x.buffer
        if buffer is nest.banded_image:
            base, offset = BAND, x.offset
        elif buffer.constant is not None:
            base, offset = ABSOLUTE, self._addresses[buffer] + x.offset
        elif buffer.slot is None:
            base, offset = ARENA, self._arena_offsets[buffer] + x.offset
        else:
            base, offset = array_position(buffer.slot), x.offset
        column_stride = x.column_stride if x.follows_columns else 0
        return ArrayRecord(base, offset, column_stride, x.trip_stride)
