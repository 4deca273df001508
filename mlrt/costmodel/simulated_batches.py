"""The batchers' queues in virtual time. Their decisions come from `mlrt.batching.policy`."""

from __future__ import annotations

import abc
import math
from collections import deque
from collections.abc import Callable

import attrs

from mlrt.batching import policy
from mlrt.costmodel.batch_costs import Subject
from mlrt.costmodel.loaded_simulation import LoadedSimulation
from mlrt.costmodel.scripts import Batchable
from mlrt.costmodel.simulator import Busy, Frame, Future, Stream

# Starts a batch of so many calls like a step, which calls the function at its end.
StartBatch = Callable[[Batchable, int, Callable[[], None]], Stream]


@attrs.define(eq=False)
class _Member:
    step: Batchable
    rows: int
    seniority: float
    answer: Future = attrs.Factory(Future)  # True if a batch did its work, and None if it is to.
    due: float = math.inf
    is_running: bool = False  # Whether it runs alone, and others gather meanwhile.


class Queue(abc.ABC):
    """The waiting members and running batches of one subject, as in `mlrt.batching.batch_queue`.

    Attributes:
        sizes: The number of members of each batch so far.
    """

    def __init__(
        self, simulation: LoadedSimulation, first: Batchable, start_batch: StartBatch
    ) -> None:
        self._simulation, self._batcher, self._start_batch = simulation, first.batcher, start_batch
        self._waiting: deque[_Member] = deque()
        self._running = 0
        self._is_dispatch_due = False
        self._timer: object = None  # Identifies the latest, since the others must do nothing.
        self.sizes: list[int] = []

    @abc.abstractmethod
    def _next_batch(self, now: float) -> int | float:
        """Return how many of the first members start together, or as a float when to ask again."""

    def _enter(self, member: _Member) -> None:
        self._waiting.append(member)

    def _begin(self, size: int) -> bool:
        """Note that a batch starts. Returns whether others gather while it runs."""
        return True

    def _end(self, size: int) -> None:
        """Note that a batch, for which `_begin` returned True, has ended."""
        self._running -= 1
        self._notify()

    @property
    def _now(self) -> float:
        return self._simulation.now / 1e9

    def take_turn(self, step: Batchable, subject: Subject, run_alone: Callable[[], Frame]) -> Frame:
        """A frame that does the work of `step`, in a batch or by `run_alone`."""
        member = _Member(step, subject.rows, self._simulation.stream.call.seniority)
        yield Busy(self._simulation.costs.member)
        self._enter(member)
        self._notify()
        yield member.answer
        if not member.answer.value:
            yield from run_alone()
            if member.is_running:
                self._end(1)

    def _notify(self) -> None:
        """Have the event loop run the dispatcher, after what it is already due to do."""
        if self._waiting and not self._is_dispatch_due:
            self._is_dispatch_due = True
            self._simulation.start_call(_spend(self._simulation.overheads.call), self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due, now = False, self._now
        for member in reversed(self._waiting):
            if member.due != math.inf:
                break
            member.due = now + self._batcher.max_delay
        while self._waiting:
            if isinstance(size := self._next_batch(now), float):
                return self._ask_again_at(size)
            self._launch([self._waiting.popleft() for _ in range(size)])
        self._timer = None

    def _ask_again_at(self, time: float) -> None:
        self._timer = timer = object()
        if time != math.inf:
            delay_ns = (time - self._now) * 1e9 + max(1, self._simulation.costs.timer)
            self._simulation.after(
                delay_ns, lambda: self._notify() if self._timer is timer else None
            )

    def _launch(self, members: list[_Member]) -> None:
        if gathers_others := self._begin(len(members)):
            self._running += 1
            self.sizes.append(len(members))
        if len(members) == 1:
            members[0].is_running = gathers_others
            return self._simulation.signal(members[0].answer)

        def deliver() -> None:
            # A batch takes several iterations of the loop to start, so these calls end before it.
            for member in members:
                self._simulation.signal(member.answer, True)
            self._end(len(members))

        batch = self._start_batch(members[0].step, len(members), deliver)
        batch.call.seniority = min(member.seniority for member in members)


def _spend(ns: float) -> Frame:
    yield Busy(ns)


class JoinQueue(Queue):
    """Requests whose rows are joined. They all have the same shapes."""

    def _next_batch(self, now: float) -> int | float:
        batcher, oldest = self._batcher, self._waiting[0]
        if not policy.has_room_to_join(
            self._running, self._simulation.workers, batcher.waits_outside
        ):
            return math.inf
        is_full = len(self._waiting) * oldest.rows >= batcher.max_rows
        if policy.joins_now(is_full, oldest.due <= now, self._running):
            return min(len(self._waiting), batcher.max_rows // oldest.rows)
        return oldest.due

    def _begin(self, size: int) -> bool:
        return size > 1 or not self._batcher.shares_passes


class PassQueue(Queue):
    """Native plans that share a pass over their weights.

    `calls_sharing` gives the number of calls that have come to a pass, and have more to come to.
    """

    def __init__(
        self,
        simulation: LoadedSimulation,
        first: Batchable,
        start_batch: StartBatch,
        calls_sharing: Callable[[], int],
    ) -> None:
        super().__init__(simulation, first, start_batch)
        self._last, self._calls_sharing = policy.LastPass(self._batcher.max_delay), calls_sharing

    def _enter(self, member: _Member) -> None:
        super()._enter(member)
        self._last.note_arrival(self._now, self._calls_sharing() > len(self._waiting))

    def _next_batch(self, now: float) -> int | float:
        rows, workers = (member.rows for member in self._waiting), self._simulation.workers
        count, is_full = policy.next_pass(rows, self._batcher.max_rows, self._running, workers)
        if count and not is_full and count < self._last.expected:
            wait_s = self._last.wait_left_s(now, self._calls_sharing() > len(self._waiting))
            if wait_s > 0:
                return now + wait_s
        return count or math.inf

    def _begin(self, size: int) -> bool:
        self._last.began = self._now
        return True

    def _end(self, size: int) -> None:
        self._last.note_end(self._now, size, len(self._waiting))
        super()._end(size)
