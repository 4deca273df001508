"""The scheduler's policy, in virtual time. It logs as a real call does, for the same analysis.

Each method mirrors the one of its name in `mlrt_scheduler`. A thread is a generator that yields
how long it is busy. A frame yields what a real one does, or else a `Busy` or an `Outside`.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from types import GeneratorType
from typing import Any, TypeAlias

import attrs

from mlrt.costmodel.machine import Overheads
from mlrt.ir.op_ids import OpId
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS, SLICE_S
from mlrt_scheduler.trace import Mark

Frame: TypeAlias = Generator[Any, Any, Any]
Thread: TypeAlias = Iterator[float | None]  # None waits for the bell.
_SLICE_NS = SLICE_S * 1e9
_HOME, _TIMER = 0, -1
_STRETCHES = 16


@attrs.frozen
class Busy:
    fixed_ns: float  # Under the GIL.
    compute_ns: float = 0
    serial: float | None = None  # What workers cannot share. None for a time that is just stated.

    @property
    def ns(self) -> float:
        return self.fixed_ns + self.compute_ns

    def lasting(self, ns: float, stated: bool) -> Busy:
        fixed = self.fixed_ns * min(1, ns / self.ns) if self.ns else 0
        return Busy(fixed, ns - fixed, None if stated else self.serial)


@attrs.frozen
class Outside:
    ns: float
    what: str
    cancellable: bool = True


@attrs.frozen
class Chain:
    """The longest chain of kernels up to some point: what no number of workers would shorten."""

    ns: float = 0
    op_id: OpId | None = None
    before: Chain | None = attrs.field(default=None, repr=False, eq=False)


@attrs.define(eq=False)
class Future:
    done: bool = False
    value: Any = None
    waiters: list[Stream] = attrs.Factory(list)
    chain: Chain = Chain()


@attrs.define(eq=False)
class Stream(Future):
    frames: list[Frame] = attrs.Factory(list)
    scale: float = 1  # How many real trips of its loops each simulated one stands for.
    thread: int = _HOME
    attempt: Attempt | None = None
    outside: Outside | None = None  # What it is waiting for.
    resource_released: Future | None = None  # At a resource: the next in line waits for this.


@attrs.define(eq=False)
class Attempt(Future):
    """Its streams stop once it is done."""

    streams: list[Stream] = attrs.Factory(list)


class Simulation:
    def __init__(self, overheads: Overheads, workers: int, computes: bool) -> None:
        """`computes` says whether the caller's own thread does heavy work."""
        self.now = 0.0
        self.events: list[Any] = []
        self.stream = Stream()  # The one whose frame is running.
        self._overheads, self.workers, self._computes = overheads, workers, computes
        self._agenda: list[tuple[float, int, Thread]] = []
        self._order = itertools.count()
        self._ready: deque[Stream] = deque()
        self._woken: list[Stream] = []
        self._queue: deque[Stream] = deque()
        self._seats = 0
        self._idle: list[int] = []
        self._threads = itertools.count(_HOME + 1)
        self._sleeping: Thread | None = None
        self._gil_until = 0.0
        self._over = False

    def run(self, frame: Frame) -> Stream:
        """The root stream, which is not done if the call deadlocks."""
        root = self.spawn(frame)
        self._later(0, self._home(root))
        while self._agenda and not self._over:
            self.now, _, thread = heapq.heappop(self._agenda)
            for delay in thread:
                if delay is None:
                    self._sleeping = thread
                    break
                if self._agenda and self._agenda[0][0] <= self.now + delay:
                    self._later(delay, thread)
                    break
                self.now += delay
        return root

    def spawn(self, frame: Frame, attempt: Attempt | None = None) -> Stream:
        parent = self.stream
        attempt = attempt or parent.attempt
        stream = Stream(chain=parent.chain, frames=[frame], scale=parent.scale, attempt=attempt)
        if attempt is not None:
            attempt.streams.append(stream)
        self._make_ready(stream, parent.thread)
        return stream

    def expire(self, attempt: Attempt, ns: float) -> None:
        """Fulfil `attempt` with None after `ns`, unless it is done by then."""
        chain = self.stream.chain

        def timer() -> Thread:
            if not attempt.done:
                attempt.done, attempt.chain = True, attrs.evolve(chain, ns=chain.ns + ns)
                for stream in attempt.streams:
                    self._mark(Mark.CUT, _TIMER, stream)
                cancelled = [s for s in attempt.streams if s.outside and s.outside.cancellable]
                for stream in attempt.waiters + cancelled:
                    yield from self._wake(stream)

        self._later(ns, timer())

    def fulfil(self, future: Future, value: Any) -> None:
        future.done, future.value, future.chain = True, value, self.stream.chain
        for waiter in future.waiters:
            self._make_ready(waiter, self.stream.thread)
        future.waiters.clear()

    def log(self, what: object, subject: object = None, detail: object = None) -> None:
        """An event of the running stream's."""
        self.events.append((what, round(self.now), self.stream.thread, subject, detail))

    def _mark(self, mark: Mark, thread: int, stream: object = None, what: object = None) -> None:
        self.events.append((mark, round(self.now), thread, stream, what))

    def _later(self, delay: float, thread: Thread) -> None:
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), thread))

    def _make_ready(self, stream: Stream, thread: int) -> None:
        self._mark(Mark.READY, thread, stream)
        self._ready.append(stream)

    def _ring(self, scale: float) -> None:
        if self._sleeping is not None:
            self._later(self._overheads.wake * scale, self._sleeping)
            self._sleeping = None

    def _home(self, root: Stream) -> Thread:
        while not root.done or self._seats:  # An abandoned kernel still has to end.
            while self._woken:
                self._make_ready(self._woken.pop(0), _HOME)
            if self._ready:
                self._push((yield from self._drain(_HOME, None)), _HOME)
                if self._computes and self._queue and self._seats < self.workers:
                    self._seats += 1
                    yield from self._serve(_HOME, self._take(_HOME), 0)
                self._dispatch(_HOME)
            else:
                yield None
        self._over = True

    def _push(self, streams: list[Stream], thread: int) -> None:
        for stream in streams:
            self._mark(Mark.QUEUED, thread, stream)
        self._queue += streams

    def _take(self, thread: int) -> Stream:
        self._mark(Mark.SEATED, thread, self._queue[0])
        return self._queue.popleft()

    def _dispatch(self, thread: int) -> None:
        while self._queue and self._seats < self.workers:
            self._seats += 1
            worker, job = (
                self._idle.pop() if self._idle else next(self._threads),
                self._take(thread),
            )
            self._later(0, self._serve(worker, job, self._overheads.wake * job.scale))

    def _serve(self, thread: int, job: Stream, wake_ns: float) -> Thread:
        yield wake_ns
        while True:
            self._dispatch(thread)
            self._push((yield from self._drain(thread, job)), thread)
            yield self._overheads.stream * 2 * job.scale  # Trading jobs, under the pool's lock.
            if self._ready:
                self._ring(job.scale)
            if not self._queue:
                break
            job = self._take(thread)
        self._seats -= 1
        if thread != _HOME:
            self._idle.append(thread)
            if not self._seats:
                self._ring(job.scale)

    def _drain(self, thread: int, seated: Stream | None) -> Generator[float, None, list[Stream]]:
        heavy: list[Stream] = []
        if seated is not None:
            yield from self._advance(thread, seated, heavy, self.now, True)
        began = self.now
        while self._ready:
            stream = self._ready.popleft()
            yield from self._advance(thread, stream, heavy, began, False)
            if self.now > began + _SLICE_NS * stream.scale:
                break
        self._mark(Mark.PAUSED, thread)
        return heavy

    def _advance(
        self, thread: int, stream: Stream, heavy: list[Stream], began: float, seated: bool
    ) -> Iterator[float]:
        self._mark(Mark.RUNS, thread, stream)
        stream.thread, stream.outside, sent = thread, None, None
        while stream.attempt is None or not stream.attempt.done:
            self.stream = stream
            try:
                request, sent = stream.frames[-1].send(sent), None
            except StopIteration as returned:
                stream.frames.pop()
                sent = returned.value
                if stream.frames:
                    continue
                return self.fulfil(stream, None)
            if isinstance(request, Busy):
                yield from self._work(request, stream.scale, seated)
            elif isinstance(request, GeneratorType):
                stream.frames.append(request)
            elif isinstance(request, Future):
                return request.waiters.append(stream)
            elif isinstance(request, Outside):
                self._mark(Mark.OUTSIDE, thread, stream, request.what)
                stream.outside = request
                return self._later(request.ns, self._wake(stream))
            elif request is not BACK_EDGE and request >= HEAVY_NS and (self._ready or not seated):
                return heavy.append(stream)
            elif (
                request is BACK_EDGE or not seated
            ) and self.now > began + _SLICE_NS * stream.scale:
                return self._make_ready(stream, thread)
        if stream.resource_released is not None:
            self.stream = stream
            self.fulfil(stream.resource_released, None)

    def _wake(self, stream: Stream) -> Thread:
        self._mark(Mark.WOKEN, _TIMER, stream)
        self._woken.append(stream)
        self._ring(0)  # The cost of an async kernel includes this wake.
        yield from ()

    def _work(self, busy: Busy, scale: float, seated: bool) -> Iterator[float]:
        if scale == 1:  # A stretch that stands for many would keep others out for far too long.
            while self._gil_until > self.now:
                yield self._gil_until - self.now + self._overheads.wake
            self._gil_until = self.now + busy.fixed_ns
        yield busy.fixed_ns * scale
        left = whole = busy.compute_ns * scale
        while left > 0:  # Its pace changes as other workers come and go.
            pace = self._pace(busy, self._seats + (not seated))
            calm = self._agenda[0][0] - self.now + 1 if self._agenda else math.inf
            done = min(left, max(calm / pace, whole / _STRETCHES)) if self.workers > 1 else left
            left -= done
            yield done * pace

    def _pace(self, busy: Busy, working: int) -> float:
        if busy.serial is None:
            return 1
        share = 1 if self._queue else max(1, self.workers / working)
        crowding = self._overheads.crowding if working > 1 else 1
        return crowding * (busy.serial + (1 - busy.serial) / share)
