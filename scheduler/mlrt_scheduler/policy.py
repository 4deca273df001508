"""The scheduling policy: the decisions that the scheduler and the cost model's simulator share.

Nothing here starts a thread, takes a lock or reads a clock. `Call` and `Pool` apply these rules to
real threads, and `mlrt.costmodel.simulator` applies them in virtual time.

- A *run* is a sequence of kernels that a stream executes without yielding to the scheduler.
- *Light* runs, below `HEAVY_NS`, execute on whichever thread finds them: under the GIL, moving them
  gains nothing. A thread runs light work for one *slice*, and then requeues the stream.
- A *heavy* run needs one of the pool's *worker slots*. A thread drains the ready queue before it
  starts a heavy run, so other streams are never stuck behind that run.
- A stream that waits for a slot is a *job*. Jobs start in the order that `urgency` defines. Among
  equals that is oldest call first, so that a burst of calls finishes one by one and does not hold
  every call's intermediates at once.
- A running job *gives way* when a more urgent one is waiting: it rejoins the queue, and later goes
  on from where it was.
- The thread or task that made a call is its *owner*. An owner that has nothing else to watch
  takes a slot itself, which saves two hand-offs between threads.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from types import GeneratorType
from typing import Any, Generic, TypeVar

from mlrt_scheduler.urgency import ROUTINE, Urgency, UrgencyQueue

JobT = TypeVar("JobT")

HEAVY_NS = 100_000  # Several times the cost of handing a stream to a thread.
SLICE_S = 0.0007  # With its overshoot, a slice lets the event loop run about once a millisecond.
SENIORITY_S = 0.02  # A looping call outranks only calls that are at least this much younger.


class _BackEdge(int):
    """The type of `BACK_EDGE`. Its value is 0, so it compares like a run that costs nothing."""


BACK_EDGE: Any = _BackEdge()  # A frame yields this when a loop is about to repeat.

_COSTS_AND_CALLS = frozenset({int, float, GeneratorType})
_NO_REQUESTS: frozenset[type] = frozenset()


class GiveWay(enum.IntEnum):
    """What the pool asks of a running job. Native code polls the value, and stops if positive."""

    NO = 0
    NOW = 1
    # The job is having a fair turn. No timer ends that, so the job asks again between kernels.
    SOON = -1


def needs_slot(cost_ns: float, heavy_ns: float, holds_slot: bool, others_ready: bool) -> bool:
    """Whether a stream must become a job before it starts a run that costs `cost_ns`.

    Even a thread that holds a slot queues a heavy run if other streams are ready, and drains those
    first. The answer is always False below `heavy_ns`, so the hot loop asks only about heavy runs.
    """
    return cost_ns >= heavy_ns and (others_ready or not holds_slot)


def unpreemptible_requests(holds_slot: bool) -> frozenset[type]:
    """Return the types of request at which a stream goes on even though its slice has ended.

    At any other cost, function call or back edge, such a stream is requeued. A job is preempted
    only at a back edge, so the light kernels that follow a heavy run stay on its thread.
    """
    return _COSTS_AND_CALLS if holds_slot else _NO_REQUESTS


def seniority_after_slice(seniority: float, request: object, now_s: float) -> float:
    """Return a call's seniority once a stream has been preempted at `request`.

    Seniority is a time, at first the call's start, and the earliest wins. A loop moves the time
    forward, so that a long-running call cannot starve the calls that came after it.
    """
    return max(seniority, now_s - SENIORITY_S) if request is BACK_EDGE else seniority


def owner_computes(has_timeout: bool, waits_outside: bool) -> bool:
    """Whether an owner that is a blocked thread runs its call's heavy work itself.

    An owner that has a deadline or outside events to watch must stay free to do so. An async task
    never computes, since that would block its event loop.
    """
    return not (has_timeout or waits_outside)


class SlotTable(Generic[JobT]):
    """Tracks which threads hold the worker slots, and orders the jobs that wait for a slot.

    The caller provides the locking, and wakes the threads.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: set[int] = set()  # Thread ids.
        self._queue: UrgencyQueue[JobT] = UrgencyQueue()
        self.queued = self._queue.items
        self.remove = self._queue.remove
        self.advance = self._queue.advance  # Needed only if urgencies differ.

    def push(self, job: JobT, seniority: float, urgency: Urgency = ROUTINE) -> None:
        self._queue.push(job, seniority, urgency)

    def next_job(self) -> JobT | None:
        """Return the job that should start now: the first in the queue, if a slot is free."""
        return self._queue.first() if self.queued and len(self.holders) < self.size else None

    def start(self, job: JobT, thread: int) -> None:
        """Take `job` off the queue, and give `thread` a slot to run it in."""
        self.holders.add(thread)
        self._queue.take(job)

    def should_give_way(self, urgency: Urgency) -> GiveWay:
        """Whether a running job of this urgency should hand its slot to one that is queued."""
        if not self.queued or self._queue.top_urgency >= urgency:
            return GiveWay.NO
        return GiveWay.SOON if self._queue.is_fair_turn else GiveWay.NOW

    def exchange(self, thread: int, accepts: Callable[[JobT], bool] | None = None) -> JobT | None:
        """Free `thread`'s slot, if it has one, and start the next job on that same thread.

        If `accepts` refuses the next job, the thread gets none: it never skips to a later job.
        """
        self.holders.discard(thread)
        job = self.next_job()
        if job is None or (accepts is not None and not accepts(job)):
            return None
        self.start(job, thread)
        return job
