"""A discrete-event simulation of the scheduler, which runs calls in virtual time.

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
from collections import deque
from collections.abc import Callable, Generator, Iterator
from types import GeneratorType
from typing import Any, TypeAlias

import attrs

from mlrt.costmodel.calibration_file import Overheads
from mlrt.ir.op_ids import OpId
from mlrt_scheduler import policy
from mlrt_scheduler.trace import Mark

Frame: TypeAlias = Generator[Any, Any, Any]
# A simulated thread yields how long it is busy, or a `_Kernel`, whose time depends on the others.
# The owner yields None to sleep until notified.
Thread: TypeAlias = Iterator[Any]
OWNER, _TIMER = 0, -1  # Thread ids in the log. Workers count up from 1.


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

    call: Call = attrs.field(factory=lambda: Call(0), repr=False)
    frames: list[Frame] = attrs.Factory(list)
    scale: float = 1  # How many real trips of its loops each simulated one stands for.
    thread: int = OWNER  # The thread that ran it last.
    attempt: Attempt | None = None
    outside: Outside | None = None  # What it is waiting for.
    # The next user of the resource that this stream last asked for waits for this future.
    resource_released: Future | None = None


@attrs.define(eq=False)
class Attempt(Future):
    """The outcome of the function that a `try_call` tries. Its streams stop once it is done."""

    streams: list[Stream] = attrs.Factory(list)


@attrs.define(eq=False)
class Call:
    """The scheduler's state for one simulated call."""

    seniority: float  # As in `policy`, in seconds.
    on_end: Callable[[], object] = lambda: None
    ending: Busy = Busy(0)  # What its owner does between its last stream and `on_end`.
    root: Future = attrs.Factory(Future)
    ready: deque[Stream] = attrs.Factory(deque)
    woken: list[Stream] = attrs.Factory(list)
    jobs: int = 0  # Queued or running.
    is_due: bool = False  # Whether its owner is about to poll it.
    has_ended: bool = False


@attrs.define(eq=False)
class _Kernel:
    """Work in progress without the GIL, which slows down as other threads become busy."""

    remaining_ns: float  # As timed on one worker, at the time `since`.
    serial: float
    holds_slot: bool
    threads: float  # Its own and its helpers. A helper that has left does not come back.
    since: float = 0
    slowdown: float = 1


class Simulation:
    """Simulates calls on `workers` worker slots. They have one owner, like an event loop's calls.

    With `computes`, which suits a single call, the owner does heavy work too.

    Attributes:
        events: The log, in the format of `mlrt_scheduler.trace`.
        stream: The stream whose frame is running.
        worker_ns: The time so far that the pool's threads have spent on work.
        owner_ns: The same for the owner.
        python_ns: The time so far that any thread has held the GIL.
    """

    def __init__(self, overheads: Overheads, workers: int, computes: bool) -> None:
        self.now = self.worker_ns = self.owner_ns = self.python_ns = 0.0
        self.events: Any = []
        self.stream = Stream()
        self.workers, self.overheads, self._owner_computes = workers, overheads, computes
        self._agenda: list[list[Any]] = []  # A heap of [when, tie breaker, the thread to resume].
        self._tie_breakers = itertools.count()
        self._due_calls: deque[Call] = deque()
        self._slots: policy.SlotTable[Stream] = policy.SlotTable(workers)
        self._idle_workers: list[int] = []
        self._new_workers = itertools.count(OWNER + 1)
        self._sleeping_owner: Thread | None = None
        self._kernels: dict[Thread, tuple[_Kernel, list[Any]]] = {}  # With their agenda entries.
        self._pool_state = (0, False)  # The slots that are held, and whether any job waits.
        self._gil_free_at = 0.0
        self._is_stopped = False
        self._schedule(0, self._owner_thread())

    def run(self, frame: Frame) -> Stream:
        """Simulate one call of `frame`. Returns the root stream, which a deadlock leaves undone."""
        root = self.start_call(frame, self.stop)
        self.run_until_stopped()
        return root

    def start_call(
        self, frame: Frame, on_end: Callable[[], object], ending: Busy | None = None
    ) -> Stream:
        """Start a call of `frame`, and return its root stream. See `Call` for the arguments."""
        call = Call(self.now / 1e9, on_end, ending or Busy(0))
        call.root = root = Stream(call=call, frames=[frame])
        self._make_ready(root, OWNER)
        self._notify_owner(call, scale=0)
        return root

    def stop(self) -> None:
        self._is_stopped = True

    def run_until_stopped(self) -> None:
        """Advance time until `stop` is called, or until nothing is left to happen."""
        agenda, kernels = self._agenda, self._kernels
        while agenda and not self._is_stopped:
            when, _, thread = heapq.heappop(agenda)
            if thread is None:  # Its kernel has been given another time to end.
                continue
            self.now = when
            kernels.pop(thread, None)
            for request in thread:  # It keeps running until another thread is due.
                if kernels:
                    self._revise_kernels()
                if request is None:
                    self._sleeping_owner = thread
                    break
                is_kernel = type(request) is _Kernel
                delay = self._time_left(request) if is_kernel else request
                if agenda and agenda[0][0] <= self.now + delay:
                    entry = self._schedule(delay, thread)
                    if is_kernel:
                        kernels[thread] = request, entry
                    break
                self.now += delay

    def after(self, ns: float, action: Callable[[], object]) -> None:
        """Call `action` in `ns`, on no simulated thread."""

        def timer() -> Thread:
            action()
            yield from ()

        self._schedule(ns, timer())

    def note(self, event: object) -> None:
        """Receive something that the running stream does and that takes no time. See `scripts`."""

    def spawn(self, frame: Frame, attempt: Attempt | None = None) -> Stream:
        """Start a child of the running stream, as part of `attempt` or else of the parent's."""
        parent = self.stream
        attempt = attempt or parent.attempt
        stream = Stream(
            chain=parent.chain,
            call=parent.call,
            frames=[frame],
            scale=parent.scale,
            attempt=attempt,
        )
        if attempt is not None:
            attempt.streams.append(stream)
        self._make_ready(stream, parent.thread)
        return stream

    def expire(self, attempt: Attempt, ns: float) -> None:
        """Fulfil `attempt` with None after `ns`, unless it is done by then."""
        chain = self.stream.chain

        def time_out() -> None:
            if not attempt.done:
                attempt.done, attempt.chain = True, attrs.evolve(chain, ns=chain.ns + ns)
                for stream in attempt.streams:
                    self._mark(Mark.CUT, _TIMER, stream)
                cancelled = [s for s in attempt.streams if s.outside and s.outside.cancellable]
                for stream in attempt.waiters + cancelled:
                    self._wake(stream)

        self.after(ns, time_out)

    def fulfil(self, future: Future, value: Any) -> None:
        """Set a future whose waiters are in the call of the running stream."""
        future.done, future.value, future.chain = True, value, self.stream.chain
        for waiter in future.waiters:
            self._make_ready(waiter, self.stream.thread)
        future.waiters.clear()

    def signal(self, future: Future, value: Any = None) -> None:
        """Set a future from outside the calls that wait for it."""
        future.done, future.value = True, value
        for waiter in future.waiters:
            self._wake(waiter)
        future.waiters.clear()

    def log(self, kind: object, subject: object = None, detail: object = None) -> None:
        """Log an event on the thread of the running stream."""
        self.events.append((kind, round(self.now), self.stream.thread, subject, detail))

    def _mark(self, mark: Mark, thread: int, stream: object = None, detail: object = None) -> None:
        self.events.append((mark, round(self.now), thread, stream, detail))

    def _schedule(self, delay: float, thread: Thread) -> list[Any]:
        heapq.heappush(self._agenda, entry := [self.now + delay, next(self._tie_breakers), thread])
        return entry

    def _make_ready(self, stream: Stream, thread: int) -> None:
        self._mark(Mark.READY, thread, stream)
        stream.call.ready.append(stream)

    def _notify_owner(self, call: Call, scale: float) -> None:
        """Have the owner poll `call`. If it sleeps, that takes `scale` times one wakeup."""
        if not call.is_due:
            call.is_due = True
            self._due_calls.append(call)
        if self._sleeping_owner is not None:
            self._schedule(self.overheads.wake * scale, self._sleeping_owner)
            self._sleeping_owner = None

    def _trade_jobs(self, thread: int, job: Stream) -> Thread:
        """Spend the time between two jobs, some of which is under the pool's lock."""
        yield self.overheads.stream * 2 * job.scale

    def _owner_thread(self) -> Thread:
        """Simulate the owner, which takes turns at each real call's `Call.poll`."""
        while True:
            if not self._due_calls:
                yield None
                continue
            call = self._due_calls.popleft()
            call.is_due = False
            while call.woken:
                self._make_ready(call.woken.pop(0), OWNER)
            if call.ready and not call.has_ended:
                self._queue_jobs((yield from self._drain(OWNER, call, job=None)), OWNER)
                if self._owner_computes and (job := self._take_job(OWNER)):
                    yield from self._run_jobs(OWNER, job, wake_ns=0)
                self._dispatch(OWNER)
            if call.has_ended:
                continue
            if call.root.done and not call.jobs:  # An abandoned kernel has to end first.
                call.has_ended = True
                if call.ending.ns:
                    yield from self._spend(call.ending, 1, OWNER, holds_slot=False)
                call.on_end()
            elif call.ready:
                self._notify_owner(call, scale=0)

    def _queue_jobs(self, streams: list[Stream], thread: int) -> None:
        for stream in streams:
            self._mark(Mark.QUEUED, thread, stream)
            stream.call.jobs += 1
            self._slots.push(stream, stream.call.seniority)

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
            self._schedule(0, self._run_jobs(worker, job, self.overheads.wake * job.scale))

    def _run_jobs(self, thread: int, first: Stream, wake_ns: float) -> Thread:
        """Run a job on a thread that holds a slot, and then more jobs until none is left."""
        job: Stream | None = first
        yield wake_ns
        while job is not None:
            call = job.call
            self._dispatch(thread)
            self._queue_jobs((yield from self._drain(thread, call, job)), thread)
            yield from self._trade_jobs(thread, job)
            call.jobs -= 1
            if call.ready or not call.jobs:
                self._notify_owner(call, job.scale)
            job = self._take_job(thread)
        if thread != OWNER:
            self._idle_workers.append(thread)

    def _drain(
        self, thread: int, call: Call, job: Stream | None
    ) -> Generator[Any, None, list[Stream]]:
        """Run `job`, if any, and then ready streams for one slice. Returns those needing a slot."""
        heavy: list[Stream] = []
        if job is not None:
            yield from self._advance(thread, job, heavy, self.now, holds_slot=True)
        slice_start = self.now
        while call.ready:
            stream = call.ready.popleft()
            yield from self._advance(thread, stream, heavy, slice_start, holds_slot=False)
            if self._slice_has_ended(slice_start, stream):
                break
        self._mark(Mark.PAUSED, thread)
        return heavy

    def _slice_has_ended(self, slice_start: float, stream: Stream) -> bool:
        return self.now > slice_start + policy.SLICE_S * 1e9 * stream.scale

    def _resume(self, stream: Stream, sent: Any) -> Any:
        """Return the next request of the stream's innermost frame, or raise StopIteration."""
        self.stream = stream
        return stream.frames[-1].send(sent)

    def _advance(
        self, thread: int, stream: Stream, heavy: list[Stream], slice_start: float, holds_slot: bool
    ) -> Thread:
        """Run `stream` until it ends, waits, is preempted, or joins `heavy` to get a slot."""
        self._mark(Mark.RUNS, thread, stream)
        stream.thread, stream.outside, sent, call = thread, None, None, stream.call
        unpreemptible = policy.unpreemptible_requests(holds_slot)
        while stream.attempt is None or not stream.attempt.done:
            try:
                request, sent = self._resume(stream, sent), None
            except StopIteration as returned:
                stream.frames.pop()
                sent = returned.value
                if stream.frames:
                    continue
                return self.fulfil(stream, None)
            if isinstance(request, Busy):
                yield from self._spend(request, stream.scale, thread, holds_slot)
                continue
            if isinstance(request, Future):
                return request.waiters.append(stream)
            if isinstance(request, Outside):
                self._mark(Mark.OUTSIDE, thread, stream, request.description)
                stream.outside = request
                return self.after(request.ns, lambda: self._wake(stream))
            if isinstance(request, GeneratorType):
                stream.frames.append(request)
            elif policy.needs_slot(request, policy.HEAVY_NS, holds_slot, bool(call.ready)):
                return heavy.append(stream)
            if type(request) not in unpreemptible and self._slice_has_ended(slice_start, stream):
                now_s = self.now / 1e9
                call.seniority = policy.seniority_after_slice(call.seniority, request, now_s)
                return self._make_ready(stream, thread)
        if stream.resource_released is not None:  # Its attempt has timed out.
            self.stream = stream
            self.fulfil(stream.resource_released, None)

    def _wake(self, stream: Stream) -> None:
        """End the stream's wait for something outside its call."""
        self._mark(Mark.WOKEN, _TIMER, stream)
        stream.call.woken.append(stream)
        self._notify_owner(stream.call, scale=0)  # The cost of an async kernel includes this.

    def _spend(self, busy: Busy, scale: float, thread: int, holds_slot: bool) -> Thread:
        """Spend the time of `busy`, `scale` times over: first with the GIL, and then without."""
        fixed_ns, compute_ns, wait_ns = busy.fixed_ns * scale, busy.compute_ns * scale, 0.0
        if scale == 1 and fixed_ns:  # Work that stands for many trips would hold the GIL too long.
            start = max(self.now, self._gil_free_at)
            wait_ns = start - self.now + self.overheads.wake if start > self.now else 0
            self._gil_free_at = start + fixed_ns
        self.python_ns += fixed_ns
        if thread == OWNER:
            self.owner_ns += fixed_ns + compute_ns
        else:
            self.worker_ns += fixed_ns + compute_ns
        if busy.serial is None or self.workers == 1 or not compute_ns:
            yield wait_ns + fixed_ns + compute_ns
        else:
            yield wait_ns + fixed_ns
            yield _Kernel(compute_ns, busy.serial, holds_slot, self.workers, since=self.now)

    def _time_left(self, kernel: _Kernel) -> float:
        """Set the kernel's speed by Amdahl's law, and return how long it then has to go.

        Idle workers help with the running kernels, unless jobs are waiting for them.
        """
        self._pool_state = held, is_contended = len(self._slots.holders), bool(self._slots.queued)
        busy_threads = held + (not kernel.holds_slot)
        kernel.remaining_ns -= (self.now - kernel.since) / kernel.slowdown
        kernel.threads = min(kernel.threads, 1 if is_contended else self.workers / busy_threads)
        crowding = self.overheads.crowding if busy_threads > 1 else 1
        parallel = (1 - kernel.serial) / max(1, kernel.threads)
        kernel.since, kernel.slowdown = self.now, crowding * (kernel.serial + parallel)
        return max(0, kernel.remaining_ns) * kernel.slowdown

    def _revise_kernels(self) -> None:
        """Move the ends of the running kernels, if the pool has become more or less busy."""
        if self._pool_state != (len(self._slots.holders), bool(self._slots.queued)):
            for thread, (kernel, entry) in self._kernels.items():
                entry[2] = None
                self._kernels[thread] = kernel, self._schedule(self._time_left(kernel), thread)
