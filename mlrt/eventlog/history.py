"""Builds a call's timeline, kernel times, hand-offs and memory use from its event log."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from mlrt.eventlog.native_counters import NativePartEnded
from mlrt.eventlog.recording import FunctionEntered, OpStarted
from mlrt.ir.op_ids import OpId
from mlrt_scheduler.timeline import Lane, Timeline
from mlrt_scheduler.trace import Mark


@attrs.frozen
class Moment:
    """The time at which one stream ran one op."""

    stream: int
    time: int
    op_id: OpId


_MAX_LISTED_TRIPS = 1000


class History:
    """Replays the events of a real or simulated call. Times are in nanoseconds.

    Attributes:
        times: How long each run of each op took. Of a long native loop, it has only some trips.
        runs, total_ns: How often each op ran, and for how long in all.
        function_runs: How often each function was entered.
        handoffs: Each promise that was set, with each await that read it.
        memory: The bytes that were live after each change, with its time.
        unrecorded: The time at the end of the call, after its log had filled up.
    """

    def __init__(self, events: Iterable[Any], began: int, ended: int) -> None:
        self.timeline = timeline = Timeline(began)
        self.times: defaultdict[OpId, list[int]] = defaultdict(list)
        self.runs: Counter[OpId] = Counter()
        self.total_ns: Counter[OpId] = Counter()
        self.function_runs: Counter[str] = Counter()
        self.stream_names: dict[int, str] = {}
        self.handoffs: list[tuple[Moment, Moment]] = []
        self.unrecorded = 0
        self._promises: dict[object, Moment] = {}
        self._begun: dict[int, tuple[OpId, int]] = {}  # By lane: an op that has not logged its end.
        # For each run of a native plan: its first event, and its time by origin.
        self._native_runs: dict[object, tuple[NativePartEnded, Counter[int]]] = {}
        memory_changes: list[tuple[int, int]] = []
        buffer_bytes: dict[int, int] = {}  # By the id of each buffer's token.
        freed_bytes = 0  # A token has no time, so it counts with the next event.
        for event in events:
            if type(event) is not tuple:  # A bare token: its buffer was freed.
                freed_bytes += buffer_bytes.pop(id(event), 0)
                continue
            what, time, thread, subject, detail = event
            if freed_bytes:
                memory_changes.append((time, -freed_bytes))
                freed_bytes = 0
            if what is Mark.FULL:
                self.unrecorded, ended = ended - time, time
                break
            if type(what) is Mark:
                timeline.add(*event)
                if what is Mark.CUT and (lane := timeline.lane(subject)):
                    self._cut_short(lane, time, thread)
                continue
            if type(detail) is tuple:  # A new buffer. `subject` is the start of the op.
                buffer_bytes[id(detail[0])] = detail[1]
                memory_changes.append((subject, detail[1]))
            if what is not None and (lane := timeline.running(thread)) is not None:
                self._add(lane, what, subject, time, detail)
        for first_part, by_origin in self._native_runs.values():
            self._add_native_run(first_part, by_origin)
        timeline.close(ended)
        memory_changes.sort()
        levels = itertools.accumulate(change for _, change in memory_changes)
        self.memory = [(t, level) for (t, _), level in zip(memory_changes, levels, strict=True)]

    def _add(
        self,
        lane: Lane,
        what: OpId | FunctionEntered | OpStarted | NativePartEnded,
        start: int,
        time: int,
        detail: Any,
    ) -> None:
        """Add one event that generated code logged, on the `lane` of its stream."""
        if isinstance(what, OpStarted):
            self._begun[lane.number] = what.op_id, time
        elif isinstance(what, NativePartEnded):
            first_part, by_origin = self._native_runs.setdefault(what.run, (what, Counter()))
            if what.trips is not None:
                self._native_runs[what.run] = attrs.evolve(first_part, trips=what.trips), by_origin
            for function in itertools.islice(what.origins.function_runs, 1):
                self.stream_names.setdefault(lane.number, function)
            for origin, began, ended in what.intervals(start, time, detail):
                op_id = what.op_ids[what.origins.ops[origin]]
                by_origin[origin] += self.timeline.claim(lane, op_id, began, ended, True)
        elif isinstance(what, FunctionEntered):
            self.function_runs[what.function] += 1
            self.stream_names.setdefault(lane.number, what.function)
        elif what.kind == "promises":
            self._promises[detail[0]] = Moment(lane.number, time, what)
        elif what.kind == "awaits":
            sources = (self._promises[token] for token in detail if token in self._promises)
            self.handoffs += [(source, Moment(lane.number, time, what)) for source in sources]
        elif what.kind == "calls":
            self._count(what, time - start)
        else:
            self._begun.pop(lane.number, None)
            computes = what.kind == "computes"
            self._count(what, self.timeline.claim(lane, what, start, time, computes))

    def _add_native_run(self, event: NativePartEnded, ns_by_origin: Counter[int]) -> None:
        """Add the kernel times of one native run, sharing a loop's equally among its trips."""
        origins, trips = event.origins, 1 if event.trips is None else event.trips
        self.function_runs += {name: runs * trips for name, runs in origins.function_runs.items()}
        for origin, op in enumerate(origins.ops):
            op_id = event.op_ids[op]
            runs = origins.loop_trips.get(origin, 1) * (trips if origin else 1)
            if op_id.kind != "other" and runs:
                self._count(op_id, ns_by_origin[origin], runs)

    def _count(self, op_id: OpId, total_ns: int, runs: int = 1) -> None:
        self.runs[op_id] += runs
        self.total_ns[op_id] += total_ns
        self.times[op_id] += [total_ns // runs] * min(runs, _MAX_LISTED_TRIPS)

    def _cut_short(self, lane: Lane, time: int, thread: int) -> None:
        """Count the time so far of an op that failed or was cancelled, and so logs no end."""
        if lane.number in self._begun:
            op_id, start = self._begun[lane.number]
            computes = op_id.kind == "computes"
            # Another thread's kernel runs on, and logs its own end.
            if not computes or lane is self.timeline.running(thread):
                del self._begun[lane.number]
                if duration := self.timeline.claim(lane, op_id, start, time, computes):
                    self._count(op_id, duration)

    @property
    def peak_bytes(self) -> int:
        return max((level for _, level in self.memory), default=0)
