"""A discrete-event simulation of the scheduler, which runs one call in virtual time.

Every scheduling decision comes from `mlrt_scheduler.policy`, as it does for a real call. This
module adds what threads and the clock provide there: how long work takes, contention for the GIL
and for cores, and the delay in waking a thread. It logs the same events as a real call does, so one
analysis serves both.

A simulated frame yields the requests of a real one (see `mlrt_scheduler.call`), but with this
module's `Future`, and with an `Outside` in place of a signal. It yields a `Busy` where a real frame
would spend time. All times are in nanoseconds.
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

from mlrt.costmodel.calibration_file import Overheads
from mlrt.ir.op_ids import OpId
from mlrt_scheduler import policy
from mlrt_scheduler.trace import Mark

Frame: TypeAlias = Generator[Any, Any, Any]
# A simulated thread yields how long it is busy. The owner yields None to sleep until notified.
Thread: TypeAlias = Iterator[float | None]
_OWNER, _TIMER = 0, -1  # Thread ids in the log. Workers count up from 1.
_MAX_STEPS = 16  # A kernel's speed is revised at most this often, which bounds the events.
_PRIORITY = 0  # There is only one call, so its jobs start in order of arrival.


@attrs.frozen
class Busy:
    """A request to spend time on the current thread."""

    fixed_ns: float  # Spent holding the GIL.
    compute_ns: float = 0  # Spent without the GIL, as timed on one worker.
    # The fraction of `compute_ns` that more workers do not shorten. None for a time that holds
    # whatever the other workers do, such as one that the user stated.
    serial: float | None = None

    @property
    def ns(self) -> float:
        return self.fixed_ns + self.compute_ns

    def lasting(self, ns: float, stated: bool) -> Busy:
        """Return this work resized to take `ns`. More workers do not shorten a `stated` time."""
        fixed_ns = self.fixed_ns * min(1, ns / self.ns) if self.ns else 0
        return Busy(fixed_ns, ns - fixed_ns, None if stated else self.serial)


@attrs.frozen
class Outside:
    """A request to wait for something outside the call, which occupies no thread."""

    ns: float
    description: str
    cancellable: bool = True


@attrs.frozen
class Chain:
    """The longest chain of kernels up to some point: what no number of workers would shorten."""

    ns: float = 0  # The length of the whole chain.
    op_id: OpId | None = None  # Its last op.
    before: Chain | None = attrs.field(default=None, repr=False, eq=False)


@attrs.define(eq=False)
class Future:
    """A simulated future, which also serves as its own promise."""

    done: bool = False
    value: Any = None
    waiters: list[Stream] = attrs.Factory(list)
    chain: Chain = Chain()  # The kernels that the value had to wait for.


@attrs.define(eq=False)
class Stream(Future):
    """A stack of frames. As a future, it is done when the stack empties."""

    frames: list[Frame] = attrs.Factory(list)
    scale: float = 1  # How many real trips of its loops each simulated one stands for.
    thread: int = _OWNER  # The thread that ran it last.
    attempt: Attempt | None = None
    outside: Outside | None = None  # What it is waiting for.
    # The next user of the resource that this stream last asked for waits for this future.
    resource_released: Future | None = None


@attrs.define(eq=False)
class Attempt(Future):
    """The outcome of the function that a `try_call` tries. Its streams stop once it is done."""

    streams: list[Stream] = attrs.Factory(list)


class Simulation:
    """Simulates one call on `workers` worker slots. With `computes`, its owner does heavy work."""

    def __init__(self, overheads: Overheads, workers: int, computes: bool) -> None:
        self.now = 0.0
        self.events: list[Any] = []  # In the format of `mlrt_scheduler.trace`.
        self.stream = Stream()  # The stream whose frame is running.
        self.workers = workers
        self._overheads, self._owner_computes = overheads, computes
        self._agenda: list[tuple[float, int, Thread]] = []  # A heap of when each thread resumes.
        self._tie_breakers = itertools.count()
        self._ready: deque[Stream] = deque()
        self._woken: list[Stream] = []
        self._slots: policy.SlotTable[Stream] = policy.SlotTable(workers)
        self._idle_workers: list[int] = []
        self._new_workers = itertools.count(_OWNER + 1)
        self._sleeping_owner: Thread | None = None
        self._gil_free_at = 0.0
        self._ended = False

    def run(self, frame: Frame) -> Stream:
        """Simulate a call of `frame`. Returns the root stream, which a deadlock leaves undone."""
        root = self.spawn(frame)
        self._schedule(0, self._owner_thread(root))
        while self._agenda and not self._ended:
            self.now, _, thread = heapq.heappop(self._agenda)
            for delay in thread:  # It keeps running until another thread is due.
                if delay is None:
                    self._sleeping_owner = thread
                    break
                if self._agenda and self._agenda[0][0] <= self.now + delay:
                    self._schedule(delay, thread)
                    break
                self.now += delay
        return root

    def spawn(self, frame: Frame, attempt: Attempt | None = None) -> Stream:
        """Start a child of the running stream, as part of `attempt` or else of the parent's."""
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

        self._schedule(ns, timer())

    def fulfil(self, future: Future, value: Any) -> None:
        future.done, future.value, future.chain = True, value, self.stream.chain
        for waiter in future.waiters:
            self._make_ready(waiter, self.stream.thread)
        future.waiters.clear()

    def log(self, kind: object, subject: object = None, detail: object = None) -> None:
        """Log an event on the thread of the running stream."""
        self.events.append((kind, round(self.now), self.stream.thread, subject, detail))

    def _mark(self, mark: Mark, thread: int, stream: object = None, detail: object = None) -> None:
        self.events.append((mark, round(self.now), thread, stream, detail))

    def _schedule(self, delay: float, thread: Thread) -> None:
        heapq.heappush(self._agenda, (self.now + delay, next(self._tie_breakers), thread))

    def _make_ready(self, stream: Stream, thread: int) -> None:
        self._mark(Mark.READY, thread, stream)
        self._ready.append(stream)

    def _notify_owner(self, scale: float) -> None:
        """Wake the owner if it sleeps, which takes `scale` times the delay of one wakeup."""
        if self._sleeping_owner is not None:
            self._schedule(self._overheads.wake * scale, self._sleeping_owner)
            self._sleeping_owner = None

    def _owner_thread(self, root: Stream) -> Thread:
        """Simulate the call's owner, which loops over `Call.poll` in a real call."""
        while not root.done or self._slots.holders:  # An abandoned kernel still has to end.
            while self._woken:
                self._make_ready(self._woken.pop(0), _OWNER)
            if self._ready:
                self._queue_jobs((yield from self._drain(_OWNER, job=None)), _OWNER)
                if self._owner_computes and (job := self._take_job(_OWNER)):
                    yield from self._run_jobs(_OWNER, job, wake_ns=0)
                self._dispatch(_OWNER)
            else:
                yield None
        self._ended = True

    def _queue_jobs(self, streams: list[Stream], thread: int) -> None:
        for stream in streams:
            self._mark(Mark.QUEUED, thread, stream)
            self._slots.push(stream, _PRIORITY)

    def _take_job(self, thread: int) -> Stream | None:
        """Keep or take a slot for the next job on `thread`, or else give its slot up."""
        if job := self._slots.exchange(thread):
            self._mark(Mark.GOT_SLOT, thread, job)
        return job

    def _dispatch(self, thread: int) -> None:
        """Have `thread` start queued jobs on other workers, for as long as slots are free."""
        while job := self._slots.next_job():
            worker = self._idle_workers.pop() if self._idle_workers else next(self._new_workers)
            self._mark(Mark.GOT_SLOT, thread, job)
            self._slots.start(job, worker)
            self._schedule(0, self._run_jobs(worker, job, self._overheads.wake * job.scale))

    def _run_jobs(self, thread: int, job: Stream, wake_ns: float) -> Thread:
        """Run `job` on a thread that holds a slot, and then more jobs until none is left."""
        yield wake_ns
        while True:
            self._dispatch(thread)
            self._queue_jobs((yield from self._drain(thread, job)), thread)
            yield self._overheads.stream * 2 * job.scale  # Trading jobs, under the pool's lock.
            if self._ready:
                self._notify_owner(job.scale)
            if (next_job := self._take_job(thread)) is None:
                break
            job = next_job
        if thread != _OWNER:
            self._idle_workers.append(thread)
            if not self._slots.holders:
                self._notify_owner(job.scale)

    def _drain(self, thread: int, job: Stream | None) -> Generator[float, None, list[Stream]]:
        """Run `job`, if any, and then ready streams for one slice. Returns those needing a slot."""
        heavy: list[Stream] = []
        if job is not None:
            yield from self._advance(thread, job, heavy, self.now, holds_slot=True)
        slice_start = self.now
        while self._ready:
            stream = self._ready.popleft()
            yield from self._advance(thread, stream, heavy, slice_start, holds_slot=False)
            if self._slice_has_ended(slice_start, stream):
                break
        self._mark(Mark.PAUSED, thread)
        return heavy

    def _slice_has_ended(self, slice_start: float, stream: Stream) -> bool:
        return self.now > slice_start + policy.SLICE_S * 1e9 * stream.scale

    def _advance(
        self, thread: int, stream: Stream, heavy: list[Stream], slice_start: float, holds_slot: bool
    ) -> Iterator[float]:
        """Run `stream` until it ends, waits, is preempted, or joins `heavy` to get a slot."""
        self._mark(Mark.RUNS, thread, stream)
        stream.thread, stream.outside, sent = thread, None, None
        unpreemptible = policy.unpreemptible_requests(holds_slot)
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
                yield from self._spend(request, stream.scale, holds_slot)
                continue
            if isinstance(request, Future):
                return request.waiters.append(stream)
            if isinstance(request, Outside):
                self._mark(Mark.OUTSIDE, thread, stream, request.description)
                stream.outside = request
                return self._schedule(request.ns, self._wake(stream))
            if isinstance(request, GeneratorType):
                stream.frames.append(request)
            elif policy.needs_slot(request, policy.HEAVY_NS, holds_slot, bool(self._ready)):
                return heavy.append(stream)
            if type(request) not in unpreemptible and self._slice_has_ended(slice_start, stream):
                return self._make_ready(stream, thread)
        if stream.resource_released is not None:  # Its attempt has timed out.
            self.stream = stream
            self.fulfil(stream.resource_released, None)

    def _wake(self, stream: Stream) -> Thread:
        """Return a simulated thread that ends the `Outside` wait of `stream`, and takes no time."""
        self._mark(Mark.WOKEN, _TIMER, stream)
        self._woken.append(stream)
        self._notify_owner(scale=0)  # The cost of an async kernel includes this wakeup.
        yield from ()

    def _spend(self, busy: Busy, scale: float, holds_slot: bool) -> Iterator[float]:
        """Spend the time of `busy`, `scale` times over: first with the GIL, and then without."""
        if scale == 1:  # Work that stands for many trips would hold the GIL for far too long.
            while self._gil_free_at > self.now:
                yield self._gil_free_at - self.now + self._overheads.wake
            self._gil_free_at = self.now + busy.fixed_ns
        yield busy.fixed_ns * scale
        remaining = total = busy.compute_ns * scale
        while remaining > 0:  # In steps, since its speed changes as other workers come and go.
            slowdown = self._slowdown(busy, len(self._slots.holders) + (not holds_slot))
            step = remaining
            if self.workers > 1:
                to_next_event = self._agenda[0][0] - self.now + 1 if self._agenda else math.inf
                step = min(remaining, max(to_next_event / slowdown, total / _MAX_STEPS))
            remaining -= step
            yield step * slowdown

    def _slowdown(self, busy: Busy, busy_threads: int) -> float:
        """Return the kernel's time now over its time alone on one worker, by Amdahl's law.

        Idle workers help with the running kernels, unless jobs are waiting for them.
        """
        if busy.serial is None:
            return 1
        workers = 1 if self._slots.queued else max(1, self.workers / busy_threads)
        crowding = self._overheads.crowding if busy_threads > 1 else 1
        return crowding * (busy.serial + (1 - busy.serial) / workers)
