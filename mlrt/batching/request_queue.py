"""Gathers concurrent requests into batches.

Each op has one request queue for each runtime and event loop; all plain threads count as one loop.
A batch is a separate call, driven by a task on that loop, so it outlives any request that is
cancelled. A request that merges with no other, or whose batch failed, runs in its own call instead,
and so gets its own error.

A batch starts at once if its queue has none running. Otherwise it starts when it is full or its
oldest request has waited `max_delay`. But no batch starts while every worker has one: it would only
wait in the pool, where it could not grow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mlrt.batching import padding
from mlrt.batching.batcher import Batcher
from mlrt.batching.join_split import Request
from mlrt.eventlog.recording import Recording
from mlrt.execution.context import QUIET, CallContext
from mlrt_scheduler import hosts
from mlrt_scheduler.futures import Frame, Signal
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import RunnerKind, Task

_LOOKAHEAD = 8  # A batch is chosen from at most this many batches' worth of the oldest requests.


def batch_function(
    call: CallContext,
    depth: int,
    operands: list[Any],
    callee: Callable[..., Frame],
    *,
    batcher: Batcher,
) -> Frame:
    """Run an `mlrt.batch_function` op, as a scheduler frame, and return the request's results.

    `operands` are the callee's, and then the fills for padding.
    """
    request = batcher.layout.request(operands)
    operands = operands[: len(batcher.layout.signature.params)]
    # A kernel that calls a program holds a worker slot, which the batch might have to wait for.
    if request is None or request.rows >= batcher.max_rows or call.runs_in_kernel_slot:
        with batcher.lock:
            batcher.requests += 1
            batcher.batches += 1
        return (yield callee(call, depth, *operands))
    member = _Member(call, request)
    # A queue is specific to a runtime, an event loop and the linked callee. The intra-op pool
    # identifies the runtime, and is replaced in the child of a fork.
    key = (call.services.threads, call.event_loops, callee)
    with batcher.lock:
        if (queue := batcher.queues.get(key)) is None:
            queue = batcher.queues[key] = _RequestQueue(batcher, key, call, callee)
        queued = queue.enter(member)
    try:
        if queued:
            yield member.task.signal
            if member.task.signal.value is not None:  # None is from `_Member.run_alone`.
                return member.task.signal.value
        return (yield callee(call, depth, *operands))
    finally:
        queue.release(member)


class _Member:
    """A request in a queue or in a batch.

    The member's `task` is never started. It only keeps the request's call from ending while a batch
    may read its operands, tells the queue when that call stops, and delivers the answer.
    """

    __slots__ = ("call", "request", "task", "due", "batch")

    def __init__(self, call: CallContext, request: Request) -> None:
        self.call, self.request = call, request
        self.task = Task(call, function=_do_nothing, context=QUIET, description="its batch")
        self.due = math.inf  # When `max_delay` is over. The dispatcher sets it, on its own clock.
        self.batch: _Batch | None = None

    def deliver(self, results: list[Any]) -> None:
        """Resume the request's call with its share of the batch's results."""
        self.task.finish(results, error=None)

    def run_alone(self) -> None:
        """Resume the request's call with no results, so that it calls the callee itself."""
        self.task.finish(value=None, error=None)

    def let_call_end(self) -> None:
        """Stop keeping the request's call alive. That call has stopped, and needs no results."""
        self.task.finish(value=None, error=None)


def _do_nothing() -> None:
    pass


class _Batch:
    """A running batch: the call that computes it, and the requests that want its results."""

    __slots__ = ("call", "members")

    def __init__(self, call: CallContext, members: Sequence[_Member]) -> None:
        self.call = call
        self.members = set(members)  # Only the members whose calls have not stopped.


class _RequestQueue:
    """The waiting requests and running batches of one op, on one runtime and one event loop.

    A *dispatcher* task starts the batches, and exists only while requests wait. The batcher's lock
    guards all the state here.
    """

    def __init__(
        self, batcher: Batcher, key: Hashable, call: CallContext, callee: Callable[..., Frame]
    ) -> None:
        self._batcher, self._key, self._callee = batcher, key, callee
        # Every task must belong to a call. This empty one, which never stops, has the queue's own.
        self._task_holder = CallContext(call.services)
        self._task_holder.event_loops = call.event_loops
        self._runner_kind: RunnerKind = (
            "asyncio" if call.event_loops and call.event_loops.asyncio else "trio"
        )
        self._traced = call.trace is not None
        # A batch that waits for I/O leaves its worker free, so such batches need no limit.
        self._max_running = math.inf if batcher.waits_outside else call.pool.size
        self._waiting: dict[Request, _Member] = {}
        self._running: set[_Batch | _Member] = set()  # A member here is running alone.
        self._changed: Signal | None = None  # Wakes the dispatcher. None while there is none.

    def enter(self, member: _Member) -> bool:
        """Add a request, under the batcher's lock. Returns False if it should run alone now."""
        call = member.call
        self._batcher.requests += 1
        if call.event_loops is None and not (self._waiting or self._running):
            # Unlike an event loop, a thread has no other tasks that are about to make requests.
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
                functools.partial(self._on_dispatcher_exit, finished),
            )
        else:
            self._changed.set()
        return True

    def release(self, running: _Batch | _Member) -> None:
        """Note that a batch, or a request that ran alone, has ended."""
        with self._batcher.lock:
            if running in self._running:
                self._running.remove(running)
                self._notify()

    def _notify(self) -> None:
        """Wake the dispatcher. If there is none and nothing is running, discard this queue."""
        if self._changed is not None:
            self._changed.set()
        elif not self._running:
            self._batcher.queues.pop(self._key, None)

    def _start(self, function: Callable[[], Any], on_exit: Callable[[], None]) -> None:
        """Run `function` on the event loop. `on_exit` is called even if the loop ends first."""
        task = Task(self._task_holder, function, QUIET.copy(), "mlrt.batch_function", on_exit)
        task.is_awaited = False
        start_task(task, self._runner_kind)

    def _leave(self, member: _Member) -> None:
        """Remove a member whose call has stopped.

        The last member to leave a batch stops the batch, and stays until the batch has ended.
        """
        with self._batcher.lock:
            batch = member.batch
            if batch is not None and batch.members == {member}:
                batch.call.abandon()
                return
            if batch is not None:
                batch.members.discard(member)
            elif self._waiting.pop(member.request, None):
                self._notify()
        member.let_call_end()

    async def _dispatch(self, finished: Signal) -> None:
        """Start batches until no request waits, and then set `finished`. This is the dispatcher.

        It begins one iteration of the event loop after the first request, so that all of a burst
        has arrived.
        """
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

    def _on_dispatcher_exit(self, finished: Signal) -> None:
        """If the dispatcher was cancelled, tell the waiting requests to run alone."""
        if not finished.done:
            with self._batcher.lock:
                members, self._waiting, self._changed = self._waiting.values(), {}, None
                self._notify()
            for member in members:
                member.run_alone()

    def _launch_all(self, now: float) -> float:
        """Start the batches that are ready. Returns when to look again, if nothing changes."""
        for member in reversed(self._waiting.values()):
            if member.due != math.inf:
                break
            member.due = now + self._batcher.max_delay
        while self._waiting and len(self._running) < self._max_running:
            due = next(iter(self._waiting.values())).due
            if (requests := self._next_batch(overdue=due <= now or not self._running)) is None:
                return due
            self._launch([self._waiting.pop(request) for request in requests])
        return math.inf

    def _next_batch(self, overdue: bool) -> list[Request] | None:
        """Return the requests of a full batch or, if `overdue`, of the oldest request's batch."""
        max_rows, equal_lengths_only = self._batcher.max_rows, self._batcher.padding_checker.failed
        mergeable: dict[Hashable, list[Request]] = {}
        for request, _ in zip(self._waiting, range(_LOOKAHEAD * max_rows), strict=False):
            key = request.merge_key, request.lengths if equal_lengths_only else None
            mergeable.setdefault(key, []).append(request)
        for requests in mergeable.values():
            if overdue or sum(request.rows for request in requests) >= max_rows:
                return padding.choose_batch(requests, max_rows)
        return None

    def _launch(self, members: list[_Member]) -> None:
        """Start a batch of `members`. A single member is told to run alone instead."""
        self._batcher.batches += 1
        if len(members) == 1:
            self._running.add(members[0])
            members[0].run_alone()
            return
        call = CallContext(self._task_holder.services)
        call.event_loops, call.priority = self._task_holder.event_loops, members[0].call.priority
        call.program = members[0].call.program
        if self._traced:
            call.log_to(Recording())  # A profile shows the wait for a batch, not its kernels.
        requests = [member.request for member in members]
        call.begin(self._batcher.run_batch(call, self._callee, requests))
        batch = _Batch(call, members)
        for member in members:
            member.batch = batch
        self._running.add(batch)
        self._start(
            lambda: hosts.current().run(call, deadline=None),
            functools.partial(self._on_batch_exit, batch, members),
        )

    def _on_batch_exit(self, batch: _Batch, members: list[_Member]) -> None:
        """Give each remaining member its results or, if the batch failed, tell it to run alone."""
        answers = batch.call.outcome()[0] if batch.call.stopped else None
        with self._batcher.lock:
            remaining, batch.members = batch.members, set()
            if answers is None and not all(member.call.stopped for member in remaining):
                self._batcher.failed_batches += 1
            self.release(batch)
        for index, member in enumerate(members):
            member.batch = None
            if member not in remaining:
                continue
            if answers:
                member.deliver(answers[index])
            else:
                member.run_alone()
