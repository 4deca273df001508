"""Gathers concurrent requests into batches.

A *lane* holds the requests of one op that share a runtime and an event loop; threads count as one
loop. A batch is a call of its own, at home on that loop, so it outlives any request that leaves.
A request that is left alone, or whose batch failed, runs in its own call, and gets its own error.

A batch starts at once if the lane has none running. Otherwise it starts when it is full or its
oldest request has waited `max_delay`, but not while every worker has one: it would only wait in
the pool, where it could not grow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mlrt.batching import padding
from mlrt.batching.batcher import Batcher
from mlrt.batching.layout import Request
from mlrt.eventlog.recording import Recording
from mlrt.execution.context import QUIET, CallContext
from mlrt_scheduler import hosts
from mlrt_scheduler.futures import Frame, Signal
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import RunnerKind, Task

_HORIZON = 8  # A batch is chosen from at most this many batches' worth of the oldest requests.


def batch_function(
    call: CallContext,
    depth: int,
    operands: list[Any],
    callee: Callable[..., Frame],
    *,
    batcher: Batcher,
) -> Frame:
    request = batcher.layout.request(operands)
    operands = operands[: len(batcher.layout.signature.params)]
    # A kernel that calls a program holds a seat, which the batch might have to wait for.
    seated = call.heavy_ns == math.inf and call.choose is None
    if request is None or request.rows >= batcher.limit or seated:
        with batcher.lock:
            batcher.requests += 1
            batcher.batches += 1
        return (yield callee(call, depth, *operands))
    member = _Member(call, request)
    # The threads stands for the runtime, and is new in the child of a fork.
    key = (call.services.threads, call.event_loops, callee)
    with batcher.lock:
        if (lane := batcher.lanes.get(key)) is None:
            lane = batcher.lanes[key] = _Lane(batcher, key, call, callee)
        queued = lane.enter(member)
    try:
        if queued:
            yield member.task.signal
            if member.task.signal.value is not None:
                return member.task.signal.value
        return (yield callee(call, depth, *operands))
    finally:
        lane.release(member)


class _Member:
    """A request. Its task keeps its call from ending while the lane has it."""

    __slots__ = ("call", "request", "task", "due", "batch")

    def __init__(self, call: CallContext, request: Request) -> None:
        self.call, self.request = call, request
        self.task = Task(call, _nothing, QUIET, "its batch")
        self.due = math.inf
        self.batch: _Batch | None = None


def _nothing() -> None:
    pass


class _Batch:
    __slots__ = ("call", "members")

    def __init__(self, call: CallContext, members: Sequence[_Member]) -> None:
        self.call = call
        self.members = set(members)  # Those that still want it.


class _Lane:
    """Every method that touches its state holds the batcher's lock."""

    def __init__(
        self, batcher: Batcher, key: Hashable, call: CallContext, callee: Callable[..., Frame]
    ) -> None:
        self._batcher, self._key, self._callee = batcher, key, callee
        self._keeper = CallContext(call.services)  # It owns the lane's tasks, and never stops.
        self._keeper.event_loops = call.event_loops
        self._place: RunnerKind = (
            "asyncio" if call.event_loops and call.event_loops.asyncio else "trio"
        )
        self._traced = call.trace is not None
        self._slots = math.inf if batcher.waits else call.pool.size
        self._waiting: dict[Request, _Member] = {}
        self._running: set[_Batch | _Member] = set()
        self._changed: Signal | None = None  # None unless the dispatcher is there.

    def enter(self, member: _Member) -> bool:
        """Whether the request must wait."""
        call = member.call
        self._batcher.requests += 1
        if call.event_loops is None and not (self._waiting or self._running):
            # A thread has no other tasks that are about to ask too.
            self._running.add(member)
            self._batcher.batches += 1
            return False
        call.activity.add(member.task)
        member.task.interrupt = functools.partial(self._leave, member)
        self._waiting[member.request] = member
        if self._changed is None:
            self._changed = Signal("requests")
            finished = Signal("the dispatcher")
            self._start(
                functools.partial(self._dispatch, finished),
                functools.partial(self._abandon, finished),
            )
        else:
            self._changed.set()
        return True

    def release(self, running: _Batch | _Member) -> None:
        with self._batcher.lock:
            if running in self._running:
                self._running.remove(running)
                self._notify()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
        elif not self._running:
            self._batcher.lanes.pop(self._key, None)

    def _start(self, function: Callable[[], Any], on_exit: Callable[[], None]) -> None:
        """`on_exit` is called even if the loop ends before the task can begin."""
        task = Task(self._keeper, function, QUIET.copy(), "mlrt.batch_function", on_exit)
        task.is_awaited = False
        start_task(task, self._place)

    def _leave(self, member: _Member) -> None:
        """Its call has stopped. The last to leave a batch stops that, and stays to see it end."""
        with self._batcher.lock:
            batch = member.batch
            if batch is not None and batch.members == {member}:
                batch.call.abandon()
                return
            if batch is not None:
                batch.members.discard(member)
            elif self._waiting.pop(member.request, None):
                self._notify()
        member.task.finish(None, None)

    async def _dispatch(self, finished: Signal) -> None:
        """It starts a turn of the loop after the first request, so a burst has all arrived."""
        host = hosts.current()
        while True:
            with self._batcher.lock:
                due = self._launch_all(host.now())
                if not self._waiting:
                    self._changed = None
                    self._notify()
                    finished.set()
                    return
                changed = self._changed = Signal("requests")
            await host.wait(changed, due)

    def _abandon(self, finished: Signal) -> None:
        """If the dispatcher was cancelled, those who wait for it go alone."""
        if not finished.done:
            with self._batcher.lock:
                members, self._waiting, self._changed = self._waiting.values(), {}, None
                self._notify()
            for member in members:
                member.task.finish(None, None)

    def _launch_all(self, now: float) -> float:
        """Starts what is ready. Returns when to look again, if nothing else changes."""
        for member in reversed(self._waiting.values()):
            if member.due != math.inf:
                break
            member.due = now + self._batcher.delay
        while self._waiting and len(self._running) < self._slots:
            due = next(iter(self._waiting.values())).due
            if (requests := self._ready(overdue=due <= now or not self._running)) is None:
                return due
            self._launch([self._waiting.pop(request) for request in requests])
        return math.inf

    def _ready(self, overdue: bool) -> list[Request] | None:
        limit, exact = self._batcher.limit, self._batcher.trust.lost
        kinds: dict[Hashable, list[Request]] = {}
        for request, _ in zip(self._waiting, range(_HORIZON * limit), strict=False):
            kinds.setdefault((request.kind, exact and request.lengths), []).append(request)
        for requests in kinds.values():
            if overdue or sum(request.rows for request in requests) >= limit:
                return padding.group(requests, limit)
        return None

    def _launch(self, members: list[_Member]) -> None:
        self._batcher.batches += 1
        if not members[1:]:
            self._running.add(members[0])
            members[0].task.finish(None, None)
            return
        call = CallContext(self._keeper.services)
        call.event_loops, call.priority = self._keeper.event_loops, members[0].call.priority
        call.program = members[0].call.program
        if self._traced:
            call.log_to(Recording())  # A profile shows the wait for a batch, not its kernels.
        call.begin(self._batcher.frame(call, self._callee, [each.request for each in members]))
        batch = _Batch(call, members)
        for member in members:
            member.batch = batch
        self._running.add(batch)
        self._start(
            lambda: hosts.current().run(call, None), functools.partial(self._answer, batch, members)
        )

    def _answer(self, batch: _Batch, members: list[_Member]) -> None:
        answers = batch.call.outcome()[0] if batch.call.stopped else None
        with self._batcher.lock:
            staying, batch.members = batch.members, set()
            if answers is None and not all(each.task.call.stopped for each in staying):
                self._batcher.failed_batches += 1
            self.release(batch)
        for at, member in enumerate(members):
            member.batch = None
            if member in staying:
                member.task.finish(answers and answers[at], None)
