"""Builds a call's timeline, kernel times, hand-offs and memory use from its event log."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs

from mlrt.eventlog import interference
from mlrt.eventlog.events import (
    BatchWait,
    FellBack,
    MaskApplied,
    RanNatively,
    ResultsSeen,
    Worked,
)
from mlrt.eventlog.host_monitor import HostMonitor
from mlrt.eventlog.interference import HostHistory
from mlrt.eventlog.native_counters import NativePartEnded, NativeRun, PassOffered
from mlrt.eventlog.recording import FunctionEntered, OpStarted, Recording
from mlrt.ir.op_ids import OpId
from mlrt_scheduler.timeline import Lane, Span, Timeline
from mlrt_scheduler.trace import Mark

# Where an op ran: in this native region, or `ALONE`; or None, for Python.
Placement: TypeAlias = tuple[OpId, object]
ALONE = "a native plan of one kernel"
_MAX_LISTED_TRIPS = 1000


@attrs.frozen
class Moment:
    """The time at which one stream ran one op."""

    stream: int
    time: int
    op_id: OpId


@attrs.frozen
class Fallback:
    """A fallback that a stream took, with the interval of what it had tried first."""

    event: FellBack
    stream: int
    start: int
    end: int


@attrs.define
class _Run:
    """What is known so far of one run of a native plan."""

    spans: defaultdict[int, list[Span]] = attrs.Factory(lambda: defaultdict(list))  # By origin.
    callbacks: set[int] = attrs.Factory(set)  # The origins that ran in NumPy.
    trips: int = 1


@attrs.frozen
class _Queued:
    """A stream that queued for a batch, with the part of a native plan that it offered, if any."""

    wait: BatchWait
    lane: Lane
    time: int
    offer: tuple[PassOffered, Any] | None


class Replayer:
    """Builds the histories of calls, and keeps what several of them need."""

    def __init__(self) -> None:
        self._hosts: dict[HostMonitor, HostHistory] = {}
        self._batches: dict[Recording, History] = {}

    def history(self, log: Recording) -> History:
        events, host = log.events.copy(), None
        if log.host is not None:
            if log.host not in self._hosts:
                self._hosts[log.host] = HostHistory.of(log.host)
            host = self._hosts[log.host]
        ended = log.ended
        if not log.has_ended:  # A batch that goes on without a member that left.
            ended = max((event[1] for event in events if type(event) is tuple), default=log.began)
        return History(events, log.began, ended, log.owner, host, self)

    def batch(self, log: Recording) -> History:
        """Return the history of a batch, which each of its members asks for."""
        if log not in self._batches:
            self._batches[log] = self.history(log)
        return self._batches[log]


class History:
    """Replays the events of a real or simulated call. Times are in nanoseconds.

    Kernels' times leave out garbage collection and time off the CPU, as far as `host` knows them.
    They include the whole time of any batch that the call was in.

    Attributes:
        times: How long each run of each op took. Of a long native loop, it has only some trips.
        runs, total_ns: How often each op ran, and for how long in all.
        placements: The time of each op in each place where it ran.
        function_runs: How often each function was entered.
        handoffs: Each promise that was set, with each await that read it.
        memory: The bytes that were live after each change, with its time.
        results: For each op whose results only a run can tell, those of its first runs.
        batches: Each time that it queued for a batch.
        masks: Each run of a region that skipped masked positions.
        unrecorded: The time at the end of the call, after its log had filled up.
    """

    def __init__(
        self,
        events: Iterable[Any],
        began: int,
        ended: int,
        owner: int | None = None,
        host: HostHistory | None = None,
        replayer: Replayer | None = None,
    ) -> None:
        self.timeline = Timeline(began, owner)
        self.times: defaultdict[OpId, list[int]] = defaultdict(list)
        self.runs: Counter[OpId] = Counter()
        self.total_ns: Counter[OpId] = Counter()
        self.placements: Counter[Placement] = Counter()
        self.function_runs: Counter[str] = Counter()
        self.stream_names: dict[int, str] = {}
        self.handoffs: list[tuple[Moment, Moment]] = []
        self.results: defaultdict[OpId, list[Sequence[Any]]] = defaultdict(list)
        self.fallbacks: list[Fallback] = []
        self.batches: list[BatchWait] = []
        self.masks: list[MaskApplied] = []
        self.unrecorded = 0
        self._promises: dict[object, Moment] = {}
        self._op_runs: list[tuple[OpId, object, list[Span]]] = []  # Each with its region.
        self._native_runs: defaultdict[NativeRun, _Run] = defaultdict(_Run)
        self._queued: list[_Queued] = []
        # By lane: an op that has not logged its end, and events that the next one completes.
        self._begun: dict[int, tuple[OpId, int]] = {}
        self._ran_natively: set[int] = set()
        self._offers: dict[int, tuple[PassOffered, Any]] = {}
        self._memory_changes: list[tuple[int, int]] = []  # Times and bytes.
        self._replay(events, ended)
        native = self._native_span_ids() if host else ()
        if self._queued:
            self._add_batches(replayer or Replayer())
        if host is not None:
            interference.deduct(self.timeline, host, native)
        for op_id, region, spans in self._op_runs:
            self._count(op_id, region, _duration(spans))
        for run, seen in self._native_runs.items():
            self._count_native_run(run, seen)
        changes = sorted(self._memory_changes)
        levels = itertools.accumulate(change for _, change in changes)
        self.memory = [(time, level) for (time, _), level in zip(changes, levels, strict=True)]

    @functools.cached_property
    def critical_path(self) -> list[Span]:
        return self.timeline.critical_path()

    @property
    def peak_bytes(self) -> int:
        return max((level for _, level in self.memory), default=0)

    def _replay(self, events: Iterable[Any], ended: int) -> None:
        """Build and close the timeline."""
        timeline, memory_changes = self.timeline, self._memory_changes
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
                    self._cut_short(lane, time)
                continue
            if type(detail) is tuple:  # A new buffer. `subject` is the start of the op.
                buffer_bytes[id(detail[0])] = detail[1]
                memory_changes.append((subject, detail[1]))
            if what is not None and (lane := timeline.running(thread)) is not None:
                add = self._add_op if type(what) is OpId else self._add_other
                add(lane, what, subject, time, detail)
        timeline.close(ended)

    def _add_op(self, lane: Lane, op_id: OpId, start: int, time: int, detail: Any) -> None:
        """Add the end of an op, on the `lane` of its stream."""
        if op_id.kind == "promises":
            self._promises[detail[0]] = Moment(lane.number, time, op_id)
        elif op_id.kind == "awaits":
            sources = (self._promises[token] for token in detail if token in self._promises)
            self.handoffs += [(source, Moment(lane.number, time, op_id)) for source in sources]
        elif op_id.kind == "calls":
            self._count(op_id, None, time - start)
        else:
            region = ALONE if lane.number in self._ran_natively else None
            self._ran_natively.discard(lane.number)
            self._op_runs.append((op_id, region, self._claim(lane, op_id, start, time)))

    def _claim(self, lane: Lane, op_id: OpId, start: int, end: int) -> list[Span]:
        # A user's kernel logs its start before it has a worker, and then runs without a break.
        if self._begun.pop(lane.number, None) and op_id.kind == "computes":
            start = max(start, lane.spans[-1].start)
        if op_id.kind == "computes":
            return self.timeline.claim(lane, start, end, [(op_id, end - start)])[0]
        return self.timeline.claim_wait(lane, op_id, start)

    def _add_other(self, lane: Lane, event: Any, start: int, time: int, detail: Any) -> None:
        """Add any other event that generated code or a region's runner logged."""
        match event:
            case OpStarted():
                self._begun[lane.number] = event.op_id, time
            case FunctionEntered():
                self.function_runs[event.function] += 1
                self.stream_names.setdefault(lane.number, event.function)
            case NativePartEnded():
                self._add_native_part(lane, event, start, time, detail)
            case RanNatively():
                self._ran_natively.add(lane.number)
            case Worked():
                for span in self.timeline.claim(lane, start, time, [(None, time - start)])[0]:
                    span.state, span.what = event.state, event.what
            case ResultsSeen():
                self.results[event.op_id].append(detail)
            case FellBack():
                self.fallbacks.append(Fallback(event, lane.number, start, time))
            case MaskApplied():
                self.masks.append(event)
            case PassOffered():
                self._offers[lane.number] = event, detail
            case BatchWait():
                offer = self._offers.pop(lane.number, None)
                self._queued.append(_Queued(event, lane, time, offer))

    def _add_native_part(
        self, lane: Lane, event: NativePartEnded, start: int, end: int, times: Any
    ) -> None:
        run, seen = event.run, self._enter_run(lane, event.run)
        self._offers.pop(lane.number, None)  # It has run alone, without queueing.
        if event.trips is not None:
            seen.trips = event.trips
        shares = list(event.shares(self.timeline.running_ns(lane, start, end), times))
        pieces = [(run.op_id(origin), ns) for origin, ns in shares]
        for (origin, _), spans in zip(
            shares, self.timeline.claim(lane, start, end, pieces), strict=True
        ):
            seen.spans[origin] += spans
            if event.is_callback:
                seen.callbacks.add(origin)

    def _enter_run(self, lane: Lane, run: NativeRun) -> _Run:
        for function in itertools.islice(run.origins.function_runs if run.origins else (), 1):
            self.stream_names.setdefault(lane.number, function)
        return self._native_runs[run]

    def _native_span_ids(self) -> set[int]:
        """Return the ids of the spans that a native plan has timed itself, without the GIL."""
        return {
            id(span)
            for seen in self._native_runs.values()
            for origin, spans in seen.spans.items()
            if origin not in seen.callbacks
            for span in spans
        }

    def _cut_short(self, lane: Lane, time: int) -> None:
        """Count the time so far of a wait that failed or was cancelled, and so logs no end."""
        if lane.number in self._begun:
            op_id, start = self._begun[lane.number]
            if op_id.kind != "computes" and (spans := self._claim(lane, op_id, start, time)):
                self._op_runs.append((op_id, None, spans))

    def _add_batches(self, replayer: Replayer) -> None:
        """Replace each wait for a batch, from when the batch began, with its critical path."""
        by_lane: defaultdict[int, list[tuple[int, list[Span]]]] = defaultdict(list)
        for queued in self._queued:
            self.batches.append(wait := queued.wait)
            if wait.log is None:
                continue
            batch = replayer.batch(wait.log)
            path = batch.critical_path
            if queued.offer is None:
                self._merge(batch, queued.lane)
            else:
                path = list(self._own_kernels(path, queued.lane, *queued.offer))
            by_lane[queued.lane.number].append((queued.time, path))
            lane, ended = queued.lane, batch.timeline.ended
            if wait.log.failed and wait.log.has_ended and lane.spans[-1].end > ended:
                event = FellBack("batch", wait.location, "its batch failed, so it ran alone")
                self.fallbacks.append(Fallback(event, lane.number, queued.time, ended))
        for number, paths in by_lane.items():
            lane = self.timeline.lanes[number]
            lane.spans = list(_splice(lane.spans, paths))

    def _merge(self, batch: History, lane: Lane) -> None:
        """Count the kernels and the memory of a batch of joined rows as this call's."""
        self.runs += batch.runs
        self.total_ns.update(batch.total_ns)
        self.placements.update(batch.placements)
        self.function_runs += batch.function_runs
        self.fallbacks += [attrs.evolve(x, stream=lane.number) for x in batch.fallbacks]
        self.masks += batch.masks
        levels = [(0, 0), *batch.memory, (batch.timeline.ended, 0)]
        self._memory_changes += [
            (time, level - before) for (_, before), (time, level) in itertools.pairwise(levels)
        ]
        for op_id, times in batch.times.items():
            self.times[op_id] += times

    def _own_kernels(
        self, path: Sequence[Span], lane: Lane, offer: PassOffered, times: Any
    ) -> Iterator[Span]:
        """Yield the path of a lockstep run, with its steps divided among this call's kernels."""
        steps, seen = offer.steps(times), self._enter_run(lane, offer.run)
        for span in path:
            if span.op_id is None:
                yield span
                continue
            shares, start = steps[span.op_id.index], span.start
            for origin, share in zip(shares, itertools.accumulate(shares.values()), strict=True):
                end = span.start + (span.end - span.start) * share // shares.total()
                piece = Span(0, span.state, start, end, op_id=offer.run.op_id(origin))
                seen.spans[origin].append(piece)
                yield piece
                start = end

    def _count_native_run(self, run: NativeRun, seen: _Run) -> None:
        """Add the kernel times of one native run, sharing a loop's equally among its trips."""
        if (origins := run.origins) is None:
            return
        self.function_runs += {name: n * seen.trips for name, n in origins.function_runs.items()}
        for origin, op in enumerate(origins.ops):
            op_id = run.op_ids[op]
            runs = origins.loop_trips.get(origin, 1) * (seen.trips if origin else 1)
            if op_id.kind != "other" and runs:
                region = None if origin in seen.callbacks else run.region
                self._count(op_id, region, _duration(seen.spans.get(origin, ())), runs)

    def _count(self, op_id: OpId, region: object, total_ns: int, runs: int = 1) -> None:
        self.runs[op_id] += runs
        self.total_ns[op_id] += total_ns
        self.placements[op_id, region] += total_ns
        self.times[op_id] += [total_ns // runs] * min(runs, _MAX_LISTED_TRIPS)


def _duration(spans: Iterable[Span]) -> int:
    return sum([span.end - span.start for span in spans])


def _splice(spans: Iterable[Span], paths: Sequence[tuple[int, list[Span]]]) -> Iterator[Span]:
    """Yield a lane's spans, with each batch's path inside the wait that follows its time."""
    index = 0
    for span in spans:
        if span.state != "batch_wait" or index == len(paths) or span.start < paths[index][0]:
            yield span
            continue
        while index + 1 < len(paths) and paths[index + 1][0] <= span.start:
            index += 1
        path, index = paths[index][1], index + 1
        if not path:
            yield span
            continue
        before = attrs.evolve(span, end=path[0].start)
        delivery = Span(span.stream, "scheduling", path[-1].end, span.end)
        for piece in (before, *path, delivery):
            start, end = max(piece.start, span.start), min(piece.end, span.end)
            if start < end:
                state = "batch_compute" if piece.state == "compute" else piece.state
                is_own = piece is before or piece is delivery
                yield Span(
                    span.stream,
                    state,
                    start,
                    end,
                    None,
                    piece.op_id,
                    piece.what,
                    asleep=min(piece.asleep, end - start),
                    is_final=not is_own,
                )
