"""Refuses the calls that cannot meet their deadlines (`open_runtime(shed=True)`).

A call's predicted latency is its wait behind the calls that are at least as urgent, plus its own
work. That is multiplied by a *margin*, which grows when admitted calls are late and shrinks when
they are not. Under overload the queue stays at the limit that this allows, so with no margin half
of the calls would just miss, and waste their work.
"""

from __future__ import annotations

import bisect
import heapq
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import attrs

from mlrt import formatting
from mlrt.errors import OverloadedError, escape_controls
from mlrt.execution.context import CallContext
from mlrt.runtime import service_times
from mlrt.runtime.entry import Entry
from mlrt.runtime.service_times import ServiceTime, ServiceTimes
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.pool import Pool, RunningJob
from mlrt_scheduler.semaphores import ADMISSION, Semaphore

_MIN_MARGIN, _MAX_MARGIN = 1.05, 2.0
# These steps settle where about one admitted call in twenty is late.
_MARGIN_STEP_UP, _MARGIN_STEP_DOWN = 0.04, 0.002
# A queued call is dropped if it has less time left than this share of its predicted work.
_HOPELESS_SHARE = 0.8
# For this long after a call is late, a burst is not counted on to share its cost. That guess may be
# why, and late calls do not get measured.
_CAUTION_S = 10.0
# If a prediction is so low that all admitted calls are late, none is measured. So it grows by this
# factor for each one that began its work, and during whose life no other succeeded.
_UNMEASURED_STEP_UP = 1.5
_MAX_SCANNED = 256  # Of the calls ahead. Any more are taken to be like the last of these.


@attrs.define(eq=False)
class Ticket:
    """A call that was admitted, and has not ended."""

    shedder: Shedder
    call: CallContext
    arguments: Sequence[Any]
    function: _Function
    service: ServiceTime
    timeout: float | None
    order: tuple[Any, ...]  # Its key in the order of service.
    earlier_successes: int  # Those of its function, when it was admitted.
    is_expected_on_time: bool = False  # Despite a predicted wait for a worker.
    is_borderline: bool = False  # Whether a larger margin could have shed it.
    is_probe: bool = False  # Whether it was admitted against its prediction, to measure it.

    def check_start(self) -> OverloadedError | None:
        return self.shedder.check_start(self)

    def before(self, entry: Entry, frame: Frame) -> Frame:
        """Return the call's `frame`, preceded if need be by adding up its function's work."""
        return frame if self.function.is_work_known else self._learn_work_then(entry, frame)

    def _learn_work_then(self, entry: Entry, frame: Frame) -> Frame:
        yield HEAVY_NS
        self.shedder.learn_work(self.function, entry)
        return (yield frame)

    def retire(self) -> None:
        self.shedder.retire(self)


class _Function:
    """What has been learnt about the calls of one exported function."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.margin = entry.name, _MIN_MARGIN
        # Until `Shedder.learn_work` has run, the calls of a large function count as taking no time.
        self.is_work_known = service_times.is_work_at_hand(entry)
        self.times = ServiceTimes(entry, None if self.is_work_known else service_times.UNKNOWN_WORK)
        self.live_calls, self.successes, self.late_at = 0, 0, -math.inf
        # An `OverloadedError` means that the call has done nothing, so that it can be made again.
        self.may_drop_late = not (entry.effects.impure or entry.effects.ordering_keys)


class Shedder:
    """The live calls of one runtime, in the order in which they will be served.

    Attributes:
        count: How many calls have been shed.
    """

    def __init__(self, pool: Pool, admission: Semaphore | None) -> None:
        self._pool, self._admission = pool, admission
        self._lock = threading.RLock()  # Re-entrant only because a finalizer may run under it.
        self._tickets: list[Ticket] = []
        # By the module's function, which an entry shares with its profiled form.
        self._functions: weakref.WeakKeyDictionary[object, _Function] = weakref.WeakKeyDictionary()
        self.count = 0

    def admit(
        self, call: CallContext, entry: Entry, arguments: Sequence[Any], timeout: float | None
    ) -> Ticket:
        """Return the ticket of a new call, to `retire` at its end. Raises `OverloadedError`."""
        key = entry.module.functions[entry.name]
        function = self._functions.get(key) or self._functions.setdefault(key, _Function(entry))
        running = self._pool.running_jobs() if timeout is not None else ()
        with self._lock:
            service = function.times.predict(arguments, self._company(function))
            order = (call.urgency, call.seniority, id(call))
            ticket = Ticket(
                self, call, arguments, function, service, timeout, order, function.successes
            )
            position = bisect.bisect(self._tickets, order, key=_order)
            if timeout is not None and self._tickets:
                self._check(ticket, timeout, position, running)
            self._tickets.insert(position, ticket)
            function.live_calls += 1
        call.kernel_times = service.correction.kernel_times
        return ticket

    def learn_work(self, function: _Function, entry: Entry) -> None:
        """Add up the work of a function, and predict its live calls again. This needs a worker."""
        times = ServiceTimes(entry)
        with self._lock:
            if function.is_work_known:
                return
            function.times, function.is_work_known = times, True
            for ticket in self._tickets:
                if ticket.function is function:
                    ticket.service = times.predict(ticket.arguments, function.live_calls - 1)
                    ticket.call.kernel_times = ticket.service.correction.kernel_times

    def check_start(self, ticket: Ticket) -> OverloadedError | None:
        """Return an error if a call that has only now got a worker is too late to use it.

        That happens when more urgent calls came after it. It may try, if no other call waits.
        """
        if not (self._pool.queued and ticket.function.may_drop_late and ticket.timeout):
            return None
        now, own_s = perf_counter(), ticket.service.seconds / self._pool.size
        left_s = ticket.call.urgency.deadline - now
        if left_s >= own_s * _HOPELESS_SHARE or ticket.is_probe or ticket.service.is_stale(now):
            return None
        with self._lock:
            return self._refusal(ticket, ticket.timeout, ticket.timeout - left_s, own_s)

    def retire(self, ticket: Ticket) -> None:
        """Forget a call that has ended, and learn from it."""
        call, function, now = ticket.call, ticket.function, perf_counter()
        with self._lock:
            del self._tickets[bisect.bisect_left(self._tickets, ticket.order, key=_order)]
            function.live_calls -= 1
            if now > call.urgency.deadline:
                function.late_at = now
            _learn_service_time(ticket, now)
            if ticket.is_borderline and now > call.urgency.deadline:
                function.margin = min(_MAX_MARGIN, function.margin + _MARGIN_STEP_UP)
            elif call.succeeded:
                function.margin = max(_MIN_MARGIN, function.margin - _MARGIN_STEP_DOWN)

    def _company(self, function: _Function) -> int:
        """Return the size of the burst that a new call joins, if that has found a worker free.

        Calls that queue for busy workers are priced as those before them were measured.
        """
        if self._pool.busy >= self._pool.size or perf_counter() < function.late_at + _CAUTION_S:
            return 0
        return function.live_calls

    def _forecast(
        self, ticket: Ticket, position: int, running: Sequence[RunningJob]
    ) -> tuple[float, float]:
        """Return how long a new call would wait for a worker, and how long it would then take."""
        workers = self._pool.size
        in_progress: defaultdict[Call, float] = defaultdict(float)
        for job in running:
            for payer, share in job.call.payers():
                in_progress[payer] += job.service_s * share

        def work_left_s(other: Ticket) -> float:
            done_s = other.call.service_s + in_progress.get(other.call, 0)
            return max(0.0, other.service.seconds - done_s)

        # A less urgent call keeps its worker while in a user's kernel, and its place until it ends.
        urgency = ticket.call.urgency
        ahead = [x.kernel_left_s for x in running if x.kernel_left_s and x.call.urgency > urgency]
        ahead += [
            work_left_s(other)
            for other in self._tickets[: min(position, _MAX_SCANNED)]
            # One with a later deadline may still be waiting for the outside when this one ends.
            if other.call.urgency.deadline <= urgency.deadline or _needs_workers(other.call)
        ]
        if len(ahead) < workers:
            wait_s = 0.0
            if self._admission is not None and self._admission.serving >= self._admission.capacity:
                started = (x for x in self._tickets[:_MAX_SCANNED] if x.call in in_progress)
                wait_s = min(map(work_left_s, started), default=0)
            return wait_s, ticket.service.seconds / (workers - len(ahead))
        free_at = sorted(ahead[:workers])  # When each worker is next free, as a heap.
        for work_s in ahead[workers:]:
            heapq.heapreplace(free_at, free_at[0] + work_s)
        unscanned_s = max(0, position - _MAX_SCANNED) * ahead[-1]
        return free_at[0] + unscanned_s / workers, ticket.service.seconds

    def _check(
        self, ticket: Ticket, timeout: float, position: int, running: Sequence[RunningJob]
    ) -> None:
        """Raise `OverloadedError` unless the call should be given a try."""
        wait_s, own_s = self._forecast(ticket, position, running)
        margin, service, now = ticket.function.margin, ticket.service, perf_counter()
        if (wait_s + own_s) * margin <= timeout:
            ticket.is_expected_on_time = wait_s > 0
            ticket.is_borderline = wait_s > 0 and (wait_s + own_s) * _MAX_MARGIN > timeout
            return
        # Whether the runtime is idle is asked only now, since that may look at every call.
        if not (running or any(_needs_workers(other.call) for other in self._tickets)):
            return
        # If the queue leaves time, the call's own prediction sheds it. Only a run can correct that.
        if wait_s * margin < timeout and service.is_stale(now, timeout):
            ticket.is_probe = own_s * margin > timeout or service.has_long_been_shed(now, timeout)
        if not ticket.is_probe:
            service.note_shed(now)
            raise self._refusal(ticket, timeout, wait_s * margin, own_s * margin)
        service.retest(now)

    def _refusal(
        self, ticket: Ticket, timeout: float, wait_s: float, own_s: float
    ) -> OverloadedError:
        self.count += 1
        own, wait, limit = (formatting.duration(s * 1e9) for s in (own_s, wait_s, timeout))
        return OverloadedError(
            f"@{escape_controls(ticket.function.name)} cannot meet its timeout of {limit}: "
            f"its predicted cost is {own}, and the work ahead of it takes {wait}"
        )


def _learn_service_time(ticket: Ticket, now: float) -> None:
    """Correct the prediction for calls like one that has ended."""
    call, function, service = ticket.call, ticket.function, ticket.service
    if call.succeeded:
        function.successes += 1
        service.record(call.service_s, now)
    elif (
        ticket.is_expected_on_time
        and now > call.urgency.deadline
        and call.service_s
        and function.successes == ticket.earlier_successes
    ):
        service.record(max(call.service_s, service.seconds) * _UNMEASURED_STEP_UP, now)
    elif call.service_s > service.seconds:  # It was cut short, so it needs at least what it had.
        service.record(call.service_s, now)


def _order(ticket: Ticket) -> Any:
    return ticket.order


def _needs_workers(call: CallContext) -> bool:
    """Whether `call` is computing or waiting to, as opposed to waiting for the outside."""
    return not call.stopped and (
        bool(call.ready)
        or any(work.needs_worker for work in call.activity.copy())
        or any(map(_needs_workers, call.children.copy()))
        or call.is_waiting_for(ADMISSION)
    )
