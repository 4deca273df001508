"""Gathers the work of concurrent calls into batches, and keeps each call safe from the others.

A queue is specific to a runtime, a priority and an event loop; all plain threads count as one loop.
A batch is a separate call, driven by a task on that loop, so it outlives any member that is
cancelled. One that merges with no other, or whose batch failed, does its work in its own call.

Priorities never share a batch, so bulk work cannot lengthen an urgent call's. Within a queue the
earliest deadlines go first, and a batch is as urgent as its most urgent member.
"""

from __future__ import annotations

import abc
import bisect
import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

from mlrt.batching.batcher import Batcher
from mlrt.eventlog.recording import log_batch
from mlrt.execution.context import QUIET, CallContext
from mlrt_scheduler import hosts
from mlrt_scheduler.futures import Frame, Signal
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import RunnerKind, Task
from mlrt_scheduler.trace import BATCH
from mlrt_scheduler.urgency import FAIR_SHARE

Work = TypeVar("Work")

_MAX_DELAY_SHARE = 1 / 4  # Of the time that a member has left, to spend on waiting for company.
_BATCHES_PER_FAIR_TURN = round(1 / FAIR_SHARE)  # One in so many takes the oldest members.
_ORDER = operator.attrgetter("order")


def take_turn(
    kind: type[BatchQueue[Work]],
    batcher: Batcher,
    subject: Hashable,
    member: Member[Work],
    run_alone: Callable[[], Frame],
) -> Frame:
    """A frame that returns the member's answer, from a batch or from `run_alone`.

    It uses the batcher's queue of this `kind` for `subject`, which is what the batches run.
    """
    call = member.call
    member.logged_wait = call.trace and call.trace.queue_for_batch(batcher.location)
    # The intra-op pool identifies the runtime, and is replaced in the child of a fork.
    key = (call.services.threads, call.event_loops, call.urgency.rank, subject)
    with batcher.lock:
        if (queue := batcher.queues.get(key)) is None:
            queue = batcher.queues[key] = kind(batcher, key, call, subject)
        queued = queue.enter(member)
    try:
        if queued:
            yield member.task.signal
            if member.task.signal.value is not None:  # None is from `Member.run_alone`.
                return member.task.signal.value
        return (yield from run_alone())  # An error then reaches the frame that takes the turn.
    finally:
        queue.release(member)


class _MemberTask(Task):
    __slots__ = ()
    needs_worker = True


class Member(Generic[Work]):
    """A call's `work`, in a queue or in a batch.

    The member's `task` is never started. It only keeps the call from ending while a batch
    may read its operands, tells the queue when that call stops, and delivers the answer.
    """

    __slots__ = ("call", "work", "task", "entered", "order", "due", "batch", "logged_wait")

    def __init__(self, call: CallContext, work: Work) -> None:
        self.call, self.work = call, work
        self.task = _MemberTask(call, function=_do_nothing, context=QUIET, description=BATCH)
        self.entered = perf_counter()
        self.order = (call.urgency, self.entered, id(self))  # Its key in the order of urgency.
        self.due = math.inf  # When `max_delay` is over. The dispatcher sets it, on its own clock.
        self.batch: Batch | None = None
        self.logged_wait: Any = None  # If its call is profiled.

    @property
    def time_left_s(self) -> float:
        """The time until the call's deadline, which may be infinite."""
        return self.call.urgency.deadline - perf_counter()

    def deliver(self, results: object) -> None:
        """Resume the call with its share of the batch's results."""
        self.task.finish(results, error=None)

    def run_alone(self) -> None:
        """Resume the call with no results, so that it does the work itself."""
        self.task.finish(value=None, error=None)

    def let_call_end(self) -> None:
        """Stop keeping the call alive. It has stopped, and needs no results."""
        self.task.finish(value=None, error=None)


def _do_nothing() -> None:
    pass


class Batch:
    """A running batch: the call that computes it, and the members that want its results."""

    __slots__ = ("call", "members")

    def __init__(self, call: CallContext, members: Sequence[Member[Any]]) -> None:
        self.call = call
        self.members = set(members)  # Only the members whose calls have not stopped.


class BatchQueue(abc.ABC, Generic[Work]):
    """The waiting members and running batches of one subject, on one runtime and event loop.

    A *dispatcher* task starts the batches, and exists only while members wait. The batcher's lock
    guards all the state here.
    """

    def __init__(self, batcher: Batcher, key: Hashable, call: CallContext, subject: Any) -> None:
        self._batcher, self._key, self._subject = batcher, key, subject
        # Every task must belong to a call. This empty one, which never stops, has the queue's own.
        self._task_holder = CallContext(call.services)
        self._task_holder.event_loops = call.event_loops
        self._runner_kind: RunnerKind = (
            "asyncio" if call.event_loops and call.event_loops.asyncio else "trio"
        )
        self._workers = call.pool.size
        self._waiting: dict[Member[Work], None] = {}  # An ordered set, the oldest first.
        self._by_urgency: list[Member[Work]] = []  # The same members, the most urgent first.
        self._running: set[Batch | Member[Work]] = set()  # A member here is running alone.
        self._changed: Signal | None = None  # Wakes the dispatcher. None while there is none.
        self._launches = 0

    @abc.abstractmethod
    def _next_batch(
        self, now: float, waiting: Collection[Member[Work]], running: int
    ) -> Sequence[Member[Work]] | float:
        """Return members to start together, or else when to ask again.

        `waiting` is in the order of service, and `running` batches will give way to none of it.
        """

    @abc.abstractmethod
    def _begin(self, members: Sequence[Member[Work]]) -> bool:
        """Count a batch that starts. Returns whether others should gather while it runs."""

    @abc.abstractmethod
    def _run(self, call: CallContext, works: Sequence[Work]) -> Frame:
        """The frame of a batch. It returns an answer for each, or None if they must run alone."""

    def _is_idle(self) -> bool:
        """Whether there is no reason to wait for company."""
        return not (self._waiting or self._running)

    def _end(self, size: int) -> None:
        """Note that a batch of `size` members, for which `_begin` returned True, has ended."""

    def enter(self, member: Member[Work]) -> bool:
        """Add a member, under the batcher's lock. Returns False if it should run alone now."""
        call = member.call
        if call.event_loops is None and self._is_idle():
            # Unlike an event loop, a thread has no other tasks that are about to make requests.
            if self._begin([member]):
                self._running.add(member)
            else:
                self._notify()
            return False
        call.activity.add(member.task)
        member.task.interrupt = functools.partial(self._leave, member)
        self._waiting[member] = None
        bisect.insort(self._by_urgency, member, key=_ORDER)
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

    def release(self, running: Batch | Member[Work], size: int = 1) -> None:
        """Note that a batch of `size`, or a member that ran alone, has ended."""
        with self._batcher.lock:
            if running in self._running:
                self._running.remove(running)
                self._end(size)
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

    def _leave(self, member: Member[Work]) -> None:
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
            elif member in self._waiting:
                self._remove(member)
                self._notify()
        member.let_call_end()

    def _remove(self, member: Member[Work]) -> None:
        del self._waiting[member]
        del self._by_urgency[bisect.bisect_left(self._by_urgency, member.order, key=_ORDER)]

    async def _dispatch(self, finished: Signal) -> None:
        """Start batches until no member waits, and then set `finished`. This is the dispatcher.

        It begins one iteration of the event loop after the first member, so that all of a burst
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
        """If the dispatcher was cancelled, tell the waiting members to run alone."""
        if not finished.done:
            with self._batcher.lock:
                members, self._waiting, self._changed = self._waiting, {}, None
                self._by_urgency.clear()
                self._notify()
            for member in members:
                member.run_alone()

    def _launch_all(self, now: float) -> float:
        """Start the batches that are ready. Returns when to look again, if nothing changes."""
        for member in reversed(self._waiting):
            if member.due != math.inf:
                break
            member.due = now + min(self._batcher.max_delay, self._patience_s(member))
        while self._waiting:
            is_fair_turn = (self._launches + 1) % _BATCHES_PER_FAIR_TURN == 0
            waiting = self._waiting if is_fair_turn else self._by_urgency
            top_urgency = self._by_urgency[0].call.urgency
            running = sum(batch.call.urgency <= top_urgency for batch in self._running)
            if isinstance(members := self._next_batch(now, waiting, running), float | int):
                return members
            if top_urgency.deadline != math.inf:
                pressed, patient = self._split_by_deadline(members)
                members = patient if next(iter(waiting)) in patient else pressed
            for member in members:
                self._remove(member)
                member.call.charge(0, perf_counter() - member.entered)
            self._launch(members)
        return math.inf

    def _patience_s(self, member: Member[Work]) -> float:
        """Return how long the member's deadline lets it wait for company."""
        own_s = self._batcher.member_times.get(self._subject, 0)
        return max(0, member.time_left_s - own_s) * _MAX_DELAY_SHARE

    def _split_by_deadline(
        self, members: Sequence[Member[Work]]
    ) -> tuple[Sequence[Member[Work]], Sequence[Member[Work]]]:
        """Return the members that must go now, and those that would make them late but can wait.

        Under overload none can wait, and batches stay large.
        """
        member_s = self._batcher.member_times.get(self._subject, 0) / self._workers
        batch_s, left_s = member_s * len(members), min(member.time_left_s for member in members)
        if not member_s < left_s < 2 * batch_s:  # The estimate is rough, hence the factor.
            return members, ()
        patient = [member for member in members if member.time_left_s > left_s + 2 * batch_s]
        return [member for member in members if member not in patient], patient

    def _launch(self, members: Sequence[Member[Work]]) -> None:
        """Start a batch of `members`. A single member is told to run alone instead."""
        self._launches += 1
        gathers_others = self._begin(members)
        if len(members) == 1:
            if gathers_others:
                self._running.add(members[0])
            members[0].run_alone()
            return
        call = CallContext(self._task_holder.services)
        call.event_loops = self._task_holder.event_loops
        call.works_for = [member.call for member in members]
        call.urgency = min(member.call.urgency for member in members)
        call.seniority = min(member.call.seniority for member in members)
        call.program = members[0].call.program
        if any(waits := [member.logged_wait for member in members]):
            call.log_to(log_batch(waits, (member.call.trace for member in members)))
        call.begin(self._run(call, [member.work for member in members]))
        batch = Batch(call, members)
        for member in members:
            member.batch = batch
        self._running.add(batch)
        self._start(
            lambda: hosts.current().run(call, deadline=None),
            functools.partial(self._on_batch_exit, batch, members),
        )

    def _on_batch_exit(self, batch: Batch, members: Sequence[Member[Work]]) -> None:
        """Give each remaining member its results or, if the batch failed, tell it to run alone."""
        answers = batch.call.outcome()[0] if batch.call.stopped else None
        if batch.call.trace:
            batch.call.trace.end(failed=answers is None)
        with self._batcher.lock:
            remaining, batch.members = batch.members, set()
            if answers is None and not all(member.call.stopped for member in remaining):
                self._batcher.failed_batches += 1
            if answers is not None:
                self._batcher.member_times[self._subject] = batch.call.service_s / len(members)
            self.release(batch, len(remaining))
        batch.call.works_for = ()
        for index, member in enumerate(members):
            member.batch = None
            if member not in remaining:
                continue
            if answers:
                member.deliver(answers[index])
            else:
                member.run_alone()
