"""Finds the segments of a function that can run as concurrent streams within a memory budget.

A segment qualifies only if it fits under every possible schedule of its streams. Time is the index
of a step in the serial order.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Control, Function, Op, Value
from mlrt.passes import streams
from mlrt.passes.outline import ChildStream, StreamAssignment
from mlrt.remat.steps import Buffer, Step, memory_curve, peak_bytes
from mlrt_ops.core import types


@attrs.frozen
class Segment:
    """A range of steps, `start` to before `stop`, whose streams all end before the next step."""

    start: int
    stop: int
    peak: int  # The most bytes that the function can have live during the segment.


class OverlapPlanner:
    """Bounds the memory of segments of one function, whose steps are in their final order."""

    def __init__(self, function: Function, steps: Sequence[Step], effects: EffectAnalysis) -> None:
        self._function, self._steps, self._effects = function, steps, effects
        self.memory_curve = memory_curve(steps)
        self._write_time: dict[Buffer, int] = {}
        self._last_use: dict[Buffer | Value, int] = {}
        for time, step in enumerate(steps):
            self._write_time.update(dict.fromkeys(step.writes, time))
            self._last_use.update(dict.fromkeys([*step.reads, *step.writes, *step.inputs], time))

    def whole_function(self) -> Segment | None:
        """Return the whole function as one segment, or None if it would get no streams."""
        return self._segment(0, len(self._steps))

    def segments_within(self, budget: int) -> Iterator[Segment]:
        """Yield disjoint segments, in order, that each fit `budget`."""
        whole = self.whole_function()
        if whole is None:
            return
        if whole.peak <= budget:
            yield whole
            return
        pinned = [self._is_pinned(step) for step in self._steps]
        runs = itertools.groupby(range(len(pinned)), pinned.__getitem__)
        for is_pinned, run in runs:
            if not is_pinned:
                times = list(run)
                yield from self._bisect(times[0], times[-1] + 1, budget)

    def outputs(self, start: int, stop: int) -> list[Value]:
        """Return the values that these steps define and that later steps use."""
        results = (
            value for step in self._steps[start:stop] for op in step.ops for value in op.results
        )
        return [value for value in results if self._last_use.get(value, 0) >= stop]

    def _is_pinned(self, step: Step) -> bool:
        """Whether moving `step` into another function would change its meaning."""
        return not step.ops or any(
            streams.is_pinned(op, self._effects)
            or (isinstance(op.definition, Control) and op.definition.checks_results)
            or not all(map(types.is_data, op.operand_types))
            for op in step.ops
        )

    def _bisect(self, start: int, stop: int, budget: int) -> Iterator[Segment]:
        """Yield these steps as one segment if they fit, or else the segments of each half."""
        segment = self._segment(start, stop)
        if segment is not None and segment.peak <= budget:
            yield segment
        elif segment is not None and stop - start > 2:
            # Cut in the middle third, where least is live: independent work likely ends there.
            third, middle = (stop - start) // 3, (start + stop) // 2
            cuts = range(start + third, stop - third + 1)
            cut = min(cuts, key=lambda time: (self._live_before(time), abs(time - middle)))
            yield from self._bisect(start, cut, budget)
            yield from self._bisect(cut, stop, budget)

    def _live_before(self, time: int) -> int:
        return self.memory_curve[time] - self._steps[time].allocated_bytes

    def _segment(self, start: int, stop: int) -> Segment | None:
        """Return these steps as a segment, or None if the compiler would give them no streams."""
        steps, part = self._steps[start:stop], self._function
        if len(steps) < len(self._steps):
            outputs = self.outputs(start, stop)
            part = attrs.evolve(
                part, ops=[op for step in steps for op in step.ops], returns=outputs
            )
            touched = {buffer: None for step in steps for buffer in (*step.reads, *step.writes)}
            live_out = [buffer for buffer in touched if self._last_use[buffer] >= stop]
            steps = [*steps, Step((), outputs, live_out)]
        assignment = streams.assign_streams(part, self._effects)
        if not assignment.streams:
            return None
        live_in = {
            buffer for step in steps for buffer in step.reads if self._write_time[buffer] < start
        }
        untouched_bytes = self._live_before(start) - sum(buffer.size for buffer in live_in)
        return Segment(start, stop, untouched_bytes + _worst_peak(steps, assignment))


def _worst_peak(steps: Sequence[Step], assignment: StreamAssignment) -> int:
    """Return the most bytes that any schedule of the assigned streams could have live.

    Time is the position of the root stream. Each step has a first and a last time at which it may
    run, on any number of workers. A buffer that several streams use counts over all the times of
    its users. The buffers that are private to one stream count together, at their serial peak.
    """
    stream_of = {
        step: assignment.stream_of.get(step.ops[0]) if step.ops else None for step in steps
    }
    first, last = _time_windows(steps, stream_of)
    changes = [0] * (len(steps) + 1)

    def add_live_range(size: int, start: int, end: int) -> None:
        changes[start] += size
        changes[end + 1] -= size

    users_of: defaultdict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in (*step.writes, *step.reads):
            users_of[buffer].append(step)
    private: set[Buffer] = set()
    for buffer, users in users_of.items():
        is_written_here = users[0] is buffer.producer
        user_streams = {stream_of[step] for step in users}
        if is_written_here and len(user_streams) == 1 and None not in user_streams:
            private.add(buffer)
        else:
            start = first[users[0]] if is_written_here else 0
            add_live_range(buffer.size, start, max(last[step] for step in users))
    steps_by_stream: defaultdict[ChildStream | None, list[Step]] = defaultdict(list)
    for step, stream in stream_of.items():
        steps_by_stream[stream].append(step)
    for step in steps_by_stream.pop(None):
        add_live_range(step.scratch, first[step], last[step])
    for stream_steps in steps_by_stream.values():
        private_peak = peak_bytes([_restrict(step, private) for step in stream_steps])
        add_live_range(private_peak, first[stream_steps[0]], last[stream_steps[-1]])
    return max(itertools.accumulate(changes))


def _restrict(step: Step, buffers: set[Buffer]) -> Step:
    """Return a copy of `step` that reads and writes only those of its buffers in `buffers`."""
    reads, writes = buffers.intersection(step.reads), buffers.intersection(step.writes)
    return attrs.evolve(step, reads=list(reads), writes=list(writes))


def _time_windows(
    steps: Sequence[Step], stream_of: dict[Step, ChildStream | None]
) -> tuple[dict[Step, int], dict[Step, int]]:
    """Return the first and the last time at which each step may run.

    A step of the root, whose stream is None, runs at its own index. A step of another stream may
    run at any time between its predecessors and its successors.
    """
    step_of: dict[Op | None, Step] = {op: step for step in steps for op in step.ops}
    predecessors: dict[Step, list[Step]] = {}
    previous_in_stream: dict[ChildStream | None, Step] = {}
    for step, stream in stream_of.items():
        ops = [value.op for value in step.inputs] + ([stream.after] if stream else [])
        predecessors[step] = [step_of[op] for op in ops if op in step_of]
        predecessors[step] += [previous_in_stream[stream]] if stream in previous_in_stream else []
        previous_in_stream[stream] = step
    first: dict[Step, int] = {}
    for time, step in enumerate(steps):
        earliest = max((first[predecessor] for predecessor in predecessors[step]), default=0)
        first[step] = earliest if stream_of[step] else time
    last = {step: len(steps) - 1 if stream_of[step] else first[step] for step in steps}
    for step in reversed(steps):
        for predecessor in predecessors[step]:
            last[predecessor] = min(last[predecessor], last[step])
    return first, last
