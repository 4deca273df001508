"""Merges requests of any sizes, by letting their native plans share each pass over the weights.

Each request runs the batched function itself, in its own call. Where its plan comes to a run of
products with constant weights (`mlrt_ops.cpu.shared_passes`), it queues for a batch of plans that
are at the same place. So requests join and leave between the steps of a loop.

One batch at a time reads the weights, with all the workers, unless a second is full. After a batch,
the next waits briefly for as many members again. Otherwise the first to come back would go alone,
and the calls would fall into two groups that never meet. Waits that are in vain back off.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import attrs

from mlrt.batching import policy
from mlrt.batching.batch_queue import BatchQueue, Member, take_turn
from mlrt.batching.batcher import Batcher
from mlrt.eventlog.native_counters import NativeRun
from mlrt.execution.context import CallContext
from mlrt_ops.core.bounded_cache import LruCache
from mlrt_ops.cpu.failure import FailureKind, NativeFailure, failure_of
from mlrt_scheduler import hosts
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS
from mlrt_scheduler.tasks import EventLoops

if TYPE_CHECKING:
    from mlrt_ops.cpu.shared_passes import Participant


def run_sharing(call: CallContext, batcher: Batcher, frame: Callable[[], Frame]) -> Frame:
    """A frame that runs a request's `frame`, whose native plans then share their passes."""
    request = _SharingRequest(batcher)
    call.sharers.append(request)
    with batcher.lock:
        batcher.sharing[call.urgency.rank] += 1
    try:
        return (yield frame())
    finally:
        call.sharers.remove(request)
        with batcher.lock:
            batcher.sharing -= Counter([call.urgency.rank])  # This drops a rank that reaches 0.
            batcher.batches += not request.is_counted


class _SharingRequest:
    """Implements `context.Sharer`."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self.is_counted = False  # Whether it is in a batch of `BatchStatistics`.

    def share(
        self, call: CallContext, participant: Participant, run_alone: Callable[[], Frame]
    ) -> Frame:
        weights = participant.run.weights
        if not policy.is_worth_sharing(weights.size, self._batcher.largest_pass):
            return (yield from run_alone())
        self._batcher.largest_pass = max(self._batcher.largest_pass, weights.size)
        work = _Pass(self, participant)

        def run_unless_begun() -> Frame:
            if work.has_begun:  # Its buffers are no longer as they were.
                raise NativeFailure(FailureKind.HAND_BACK, "its batch failed halfway")
            return run_alone()

        member = Member(call, work)
        if status := (
            yield from take_turn(_PassQueue, self._batcher, weights, member, run_unless_begun)
        ):
            raise failure_of(status)


class _Pass:
    """One request's part in one pass over the weights."""

    __slots__ = ("request", "participant", "rows", "has_begun")

    def __init__(self, request: _SharingRequest, participant: Participant) -> None:
        self.request, self.participant, self.has_begun = request, participant, False
        self.rows = int(participant.rows.max())


@attrs.define
class _LastPass(policy.LastPass):
    """The last batch of one queue, which may be gone. Its times are on `clock`."""

    event_loops: EventLoops | None = None
    clock: Callable[[], float] = perf_counter  # The event loop's, once a dispatcher has run on it.


class _PassQueue(BatchQueue[_Pass]):
    """A queue whose subject is a `SharedWeights`."""

    def __init__(self, batcher: Batcher, key: Hashable, call: CallContext, subject: Any) -> None:
        super().__init__(batcher, key, call, subject)
        self._rank = call.urgency.rank
        by_rank = batcher.last_passes.setdefault(subject, LruCache())
        last = by_rank.get(self._rank)
        if last is None or last.event_loops != call.event_loops:
            last = by_rank.put(
                self._rank, _LastPass(batcher.max_delay, event_loops=call.event_loops)
            )
        self._last: _LastPass = last

    def enter(self, member: Member[_Pass]) -> bool:
        self._last.note_arrival(self._last.clock(), self._is_one_coming(entering=True))
        return super().enter(member)

    def _is_one_coming(self, entering: bool = False) -> bool:
        return self._batcher.sharing[self._rank] > len(self._waiting) + entering

    def _is_idle(self) -> bool:
        return super()._is_idle() and self._last.expected <= 1

    def _next_batch(
        self, now: float, waiting: Collection[Member[_Pass]], running: int
    ) -> Sequence[Member[_Pass]] | float:
        if self._last.event_loops is not None:  # Its clock may be a mock one.
            self._last.clock = hosts.current().clock()
        rows = (member.work.rows for member in waiting)
        count, is_full = policy.next_pass(rows, self._batcher.max_rows, running, self._workers)
        if not count:
            return math.inf
        members = list(itertools.islice(waiting, count))
        if not is_full and count < self._last.expected:
            wait_s = self._last.wait_left_s(self._last.clock(), self._is_one_coming())
            most_urgent = self._by_urgency[0]
            waited_s = perf_counter() - most_urgent.entered
            if (wait_s := min(wait_s, self._patience_s(most_urgent) - waited_s)) > 0:
                return now + wait_s
        return members

    def _begin(self, members: Sequence[Member[_Pass]]) -> bool:
        self._last.began = self._last.clock()
        self._batcher.batches += not any(member.work.request.is_counted for member in members)
        for member in members:
            member.work.request.is_counted = True
        return True

    def _end(self, size: int) -> None:
        self._last.note_end(self._last.clock(), size, len(self._waiting))

    def _run(self, call: CallContext, works: Sequence[_Pass]) -> Frame:
        from mlrt_ops.cpu import assembler, shared_passes

        yield HEAVY_NS
        participants, threads = [work.participant for work in works], call.threads
        assemble = functools.partial(assembler.assemble, cancel_flag=threads.cancel_flag)
        prepare = functools.partial(self._subject.prepare, participants, threads.size)
        log = call.trace
        plan, table = yield from log.patching_frame(prepare, assemble) if log else prepare(assemble)
        advance = log and log.logging_advance(plan, NativeRun(plan.counter_origins))
        arrays = plan.allocate(threads, [table])
        for work in works:
            work.has_begun = True
        arrays = yield from plan.run_parts(threads, arrays, BACK_EDGE, advance)
        plan.collect_results(threads, arrays)
        return shared_passes.statuses(table)
