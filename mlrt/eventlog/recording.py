"""The log that generated code writes when a call is profiled.

An event is `(what, time, thread, start, detail)`, as in `mlrt_scheduler.trace`. For an op that has
ended, `what` is its `OpId`. The detail is then a new buffer, as `(token, bytes)`, or the tokens of
the promises that it set or read. When a buffer is freed, its token is logged alone, with no time.
Nothing here keeps a tensor alive. `events` and `native_counters` have the other kinds of event.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
import numpy as np

from mlrt.eventlog.events import PATCHING, PLANNING, BatchWait, RanNatively, ResultsSeen, Worked
from mlrt.eventlog.host_monitor import SAMPLE_PERIOD_NS, HostMonitor
from mlrt.eventlog.native_counters import NativePartEnded, NativeRun, PassOffered
from mlrt.ir.op_ids import OpId
from mlrt_ops.core import types
from mlrt_ops.cpu.thread_pool import LONG_SEGMENT_NS, IntraOpPool, Segment
from mlrt_scheduler.futures import Future
from mlrt_scheduler.trace import Mark, Trace

if TYPE_CHECKING:
    from mlrt_ops.cpu.native_plan import Launchable, NativePlan
    from mlrt_ops.cpu.shared_passes import Participant

Result = TypeVar("Result")

_ARRAY = np.ndarray
_MIN_TRACKED_BYTES = 1024  # Tracking a smaller buffer would take longer than allocating it.
_MAX_KEPT_ELEMENTS = 1 << 16
_MAX_KEPT_RUNS = 64  # Of one op in one call, whose results are kept.
_EVENT_BYTES = 200  # About what one event takes.
_RAN_NATIVELY = RanNatively()
_SAMPLED_MARKS = (Mark.RUNS, Mark.PAUSED)


@attrs.frozen
class FunctionEntered:
    """The event for the start of a function or a stream."""

    function: str


@attrs.frozen
class OpStarted:
    """The start of an op that may fail or be cancelled, and so never log its end."""

    op_id: OpId


def hint_of(value: Any) -> Any:
    """Return what the cost model needs to know of a value: its type, or a copy of its elements.

    Integers and booleans may be sizes, counts of trips or masks.
    """
    is_index = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iub"
    return value.copy() if is_index and value.size <= _MAX_KEPT_ELEMENTS else types.type_of(value)


def log_batch(waits: Sequence[BatchWait | None], members: Iterable[Recording | None]) -> Recording:
    """Return the log for a new batch, some of whose members are profiled."""
    log = Recording(next((member.host for member in members if member and member.host), None))
    log.begin(())
    for wait in filter(None, waits):
        wait.log, wait.size = log, len(waits)
    return log


class Recording(Trace):
    """The event log of one profiled call, or of a batch, which generated code adds to.

    Attributes:
        host: Records what holds the call's threads up. None if only kernels' times are wanted.
        owner: The thread that began the call.
        batch_waits: The events of that kind, whose batches have logs of their own.
    """

    def __init__(self, host: HostMonitor | None = None) -> None:
        super().__init__()
        self.host, self.owner = host, get_ident()
        self.failed = True  # A call that never logs its end has failed.
        self.has_begun = self.has_ended = False
        self.batch_waits: list[BatchWait] = []
        self._buffers: dict[int, weakref.ref[Any]] = {}  # By the id of the array that owns each.
        self._sample_due = 0 if host else math.inf
        self._runs_seen: dict[ResultsSeen, int] = {}
        self._extra_bytes = 0  # In the details of events.

    @property
    def size(self) -> int:
        """The memory that the log takes, with its share of its batches' logs, in events."""
        shares = (wait.log.size // wait.size for wait in self.batch_waits if wait.log)
        return len(self.events) + self._extra_bytes // _EVENT_BYTES + sum(shares)

    def begin(self, arguments: Sequence[Any]) -> None:
        """Start the log, or start it again after an inline attempt has given up.

        Such an attempt is part of the call's time, but only its planning was of any use.
        """
        if self.has_begun:
            events = (event for event in self.events if type(event) is tuple)
            self.events[:] = [event for event in events if type(event[0]) is Worked]
            self._runs_seen.clear()
            return
        for array in arguments:  # Views of the inputs do not count as new memory.
            if type(array) is _ARRAY:
                owner = array.base if type(array.base) is _ARRAY else array
                self._buffers[id(owner)] = weakref.ref(owner)
        self.sample()
        self.began, self.owner, self.has_begun = perf_counter_ns(), get_ident(), True

    def begin_inline(self, arguments: Sequence[Any]) -> None:
        self.begin(arguments)
        # There is no scheduler to log the start of its one stream.
        self.note((Mark.RUNS, perf_counter_ns(), self.owner, "inline", None))

    def end(self, failed: bool) -> None:
        self.ended, self.failed, self.has_ended = perf_counter_ns(), failed, True
        self.sample()
        self._buffers.clear()

    def sample(self) -> None:
        """Let the host's monitor find how much time this thread has lost."""
        if self.host is not None:
            self.host.sample()
            self._sample_due = perf_counter_ns() + SAMPLE_PERIOD_NS

    def mark(self, mark: Mark, stream: object = None, detail: object = None) -> None:
        super().mark(mark, stream, detail)
        if self.host is not None and mark in _SAMPLED_MARKS:
            self.host.sample()

    def log(self, event: object, start: int = 0, detail: object = None) -> None:
        """Log an event for something that has lasted from `start`, or that happens now."""
        self.note((event, now := perf_counter_ns(), get_ident(), start or now, detail))

    @contextlib.contextmanager
    def planning(self, event: Worked = PLANNING) -> Iterator[None]:
        """Log the `with` block as planning, or as `event`. It must not yield to the scheduler."""
        start = perf_counter_ns()
        try:
            yield
        finally:
            self.log(event, start)
            self.sample()

    def planning_frame(
        self, frame: Generator[Any, None, Result], event: Worked = PLANNING
    ) -> Generator[Any, None, Result]:
        """Run `frame`, and log as planning the time that it runs, but not its waits."""
        with contextlib.closing(frame):
            while True:
                try:
                    with self.planning(event):
                        request = next(frame)
                except StopIteration as returned:
                    result: Result = returned.value
                    return result
                yield request

    def patching_frame(
        self, prepare: Callable[[Any], Generator[Any, None, Result]], assemble: Callable[..., Any]
    ) -> Generator[Any, None, Result]:
        """Run `prepare(assemble)`, and log it as patching, apart from its time in `assemble`."""
        preparing = prepare(lambda *arguments: self.planning_frame(assemble(*arguments)))
        return self.planning_frame(preparing, PATCHING)

    def queue_for_batch(self, location: object) -> BatchWait:
        self.batch_waits.append(wait := BatchWait(str(location)))
        self.log(wait)
        return wait

    def logging_advance(
        self, plan: NativePlan, run: NativeRun | None, new_arrays: Sequence[Any] = ()
    ) -> Callable[..., int | None]:
        """Return a version of `plan.advance` that logs, for a run that allocated `new_arrays`.

        `run` is None for a single kernel, which generated code logs.
        """
        if run is None:
            self.log(_RAN_NATIVELY)
            return functools.partial(self._advance, plan, times=None)
        for array in new_arrays:
            self._allocated(array, perf_counter_ns())

        def advance(threads: IntraOpPool, part: Launchable, arrays: Any) -> int | None:
            times, start, trips = self._new_counters(run), perf_counter_ns(), None
            try:
                trips = self._advance(plan, threads, part, arrays, times)
            finally:
                if part.counters:
                    event = NativePartEnded(run, part.counters, trips, type(part) is not Segment)
                    self.log(event, start, times)
            for position, *_ in getattr(part, "allocated", ()):
                self._allocated(arrays[position], start)
            return trips

        return advance

    def _advance(
        self, plan: NativePlan, threads: IntraOpPool, part: Launchable, arrays: Any, times: Any
    ) -> int | None:
        """Run one part of `plan`, and sample the threads that work on it."""
        if (host := self.host) is None:
            return plan.advance(threads, part, arrays, times)
        is_short = type(part) is Segment and part.ns < SAMPLE_PERIOD_NS and not part.helpers
        if is_short and perf_counter_ns() < self._sample_due:
            return plan.advance(threads, part, arrays, times)
        self._sample_due = perf_counter_ns() + SAMPLE_PERIOD_NS
        if type(part) is not Segment:
            return host.watch(None, None, plan.advance, threads, part, arrays, times)
        helpers = threads.helpers_since if part.helpers else None
        if part.ns > LONG_SEGMENT_NS:
            threads = copy.copy(threads)
            threads.watch_stand_in = functools.partial(host.watch, helpers, get_ident())
        return host.watch(helpers, None, plan.advance, threads, part, arrays, times)

    def _new_counters(self, run: NativeRun) -> Any:
        counters = (ctypes.c_int64 * len(run.counter_origins))()
        self._extra_bytes += ctypes.sizeof(counters)
        return counters

    def logging_share(
        self, run: NativeRun, share: Callable[..., Generator[Any, None, None]]
    ) -> Callable[..., Generator[Any, None, None]]:
        """Return a version of `share`, with which a plan counts its own work in a lockstep run."""

        def logging(participant: Participant, run_alone: Any) -> Generator[Any, None, None]:
            times, segments = self._new_counters(run), participant.run.segments
            counters = range(segments[0].counters.start, segments[-1].counters.stop)
            self.log(PassOffered(run, counters, participant.product_counters), detail=times)
            return share(participant._replace(times=times), run_alone)

        return logging

    def _allocated(self, array: Any, time: int) -> None:
        """Track `array` itself, although it may be a view of an arena that is kept for longer."""
        if array.nbytes >= _MIN_TRACKED_BYTES:
            token = self._buffers[id(array)] = weakref.ref(array, self.note)
            self.note((None, time, get_ident(), time, (token, array.nbytes)))

    def started(self, event: FunctionEntered | OpStarted) -> int:
        """Log `event`, and return the time."""
        self.note((event, now := perf_counter_ns(), get_ident(), 0, None))
        return now

    def op_ended(self, op_id: OpId | None, start: int, result: Any = None) -> None:
        """Log an op with its result; or, if `op_id` is None, a further result of the same op."""
        end, detail = perf_counter_ns(), None
        if type(result) is _ARRAY and result.nbytes >= _MIN_TRACKED_BYTES:
            owner = result.base
            if owner is None:
                owner = result
            elif type(owner) is not _ARRAY or not result.flags.writeable:  # It views a constant.
                owner = None
            if owner is not None and (
                (tracked := self._buffers.get(id(owner))) is None or tracked() is None
            ):
                token = self._buffers[id(owner)] = weakref.ref(owner, self.note)
                detail = token, owner.nbytes
        self.note((op_id, end, get_ident(), start, detail))
        if end >= self._sample_due or end - start >= SAMPLE_PERIOD_NS:
            self.sample()

    def saw_results(self, event: ResultsSeen, *results: Any) -> None:
        if (runs := self._runs_seen.get(event, 0)) < _MAX_KEPT_RUNS:
            self._runs_seen[event] = runs + 1
            self.log(event, detail=self.keep_hints(results))

    def keep_hints(self, values: Iterable[Any]) -> list[Any]:
        """Return the `hint_of` each value, and count their memory."""
        hints = list(map(hint_of, values))
        self._extra_bytes += sum([hint.nbytes for hint in hints if type(hint) is _ARRAY])
        return hints

    def setting_promise(self, op_id: OpId, promise: Future) -> None:
        """Log that `promise` is about to be set. Afterwards, a waiter may already be running."""
        now = perf_counter_ns()
        promise.setter = token = object()
        self.note((op_id, now, get_ident(), now, [token]))

    def awaited(self, op_id: OpId, *futures: Future) -> None:
        """Log an await, with the tokens that link it to the ops that set its futures."""
        now = perf_counter_ns()
        self.note((op_id, now, get_ident(), now, [getattr(f, "setter", None) for f in futures]))
