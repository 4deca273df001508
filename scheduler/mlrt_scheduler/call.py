"""Runs the streams of one call of a program, by the rules in `policy`.

A stream's frame is a generator, which any thread may resume. What it yields is a *request*:

| request     | meaning                                                           |
|-------------|-------------------------------------------------------------------|
| an integer  | the next run of kernels will take this many nanoseconds           |
| `BACK_EDGE` | a loop is about to repeat                                         |
| a `Future`  | resume when it is fulfilled (a `Stream` is one: this is a join)   |
| a `Signal`  | resume when something outside the call has resolved it            |
| a frame     | run that frame in this stream, and send back what it returns      |

A *run* is a sequence of kernels between two requests. It is *heavy* if it costs `heavy_ns` or more,
and otherwise *light*. Light runs execute on whichever thread finds them. A stream that reaches a
heavy run becomes a *job*, which waits for a worker slot in the pool.

The thread or task that made the call is its *owner*. Only the owner calls `poll`, which notices
deadlock and cleans up. `activity` holds whatever may still touch the call's buffers: jobs, async
tasks and guests. A call ends only when that set is empty.
"""

from __future__ import annotations

import enum
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from time import perf_counter, sleep
from types import GeneratorType
from typing import Any

from mlrt_scheduler import policy
from mlrt_scheduler.futures import PENDING, Frame, Future, Signal, Stream
from mlrt_scheduler.pool import Job, Pool
from mlrt_scheduler.tasks import EventLoops, Task
from mlrt_scheduler.trace import LoggedQueue, Mark, Trace
from mlrt_scheduler.urgency import ROUTINE

_END: Any = object()  # Replaces the request once a stream's outermost frame has returned.
_FUTURE_TYPES = frozenset({Future, Stream})
# How many steps one `poll` takes under `explore`. The spread lets calls overtake each other.
_EXPLORE_STEPS = (0, 0, 0, 1, 1, 2, 4, 16)
_GIL_RELEASE_PERIOD_S = 0.004  # Just under Python's own switch interval of 5 ms.


class Deadlock(Exception):
    """Raised when streams wait for one another. The argument is `Call.diagnose`'s report."""


class Expired(Exception):
    """The call's deadline passed."""


class Abandoned(Exception):
    """The call's owner was cancelled or interrupted."""


class State(enum.Enum):
    """The result of `Call.poll`, which tells the owner what to do next."""

    RUNNABLE = enum.auto()  # Poll again soon.
    WAITING = enum.auto()  # Sleep until `Call.notify` is called.
    ENDED = enum.auto()  # Take the outcome.


class Guest:
    """A thread that has finished a task, and runs the call's light work before it leaves.

    Attributes:
        next_task: A task that this work has started, and that the thread is to run next.
        leaves_at: When it leaves other streams to the owner, so as not to delay that task.
    """

    next_task: Task | None = None
    leaves_at = math.inf
    needs_worker = False


def _do_nothing() -> None:
    pass


class Call:
    """The scheduler's state for one call of a program: its streams, and its outcome.

    Args:
        pool: Runs the call's heavy work.
        context: Frames are resumed in copies of this `contextvars.Context`.
        diagnose: Returns the report of a deadlock, or None if it finds no cycle of waits. Its
            second argument is True when the call is certainly deadlocked.
    """

    __slots__ = (
        "pool",
        "program",
        "context",
        "diagnose",
        "may_cycle",
        "needs_cycle_check",
        "urgency",
        "seniority",
        "gives_way",
        "service_s",
        "queued_s",
        "works_for",
        "kernel_times",
        "heavy_ns",
        "notify",
        "on_stop",
        "event_loops",
        "choose",
        "trace",
        "stopped",
        "succeeded",
        "attention",
        "ready",
        "streams",
        "activity",
        "guests",
        "_signal_waits",
        "_gil_released_at",
        "_woken",
        "_outcomes",
    )

    def __init__(
        self, pool: Pool, context: Any, diagnose: Callable[[Call, bool], str | None]
    ) -> None:
        self.pool = pool
        self.program: object = None  # `stalls` compares this, to find other programs' calls.
        self.context = context
        self.diagnose = diagnose
        # A frame sets `may_cycle` before it makes futures that could form a cycle of waits.
        # From then on, running any stream sets `needs_cycle_check`, for `deadlock_watch`.
        self.may_cycle = self.needs_cycle_check = False
        self.urgency = ROUTINE
        self.seniority = self._gil_released_at = perf_counter()  # The oldest call has the least.
        self.gives_way = False  # Whether its next heavy run has to queue again, even in a slot.
        # The worker time that its finished jobs have used, and how long its jobs have been queued.
        self.service_s = self.queued_s = 0.0
        self.works_for: Sequence[Call] = ()  # The calls whose work it does, which are charged too.
        # If set, it gets the seconds that each user's kernel last took, by the kernel's name.
        self.kernel_times: dict[str, float] | None = None
        self.heavy_ns: float = policy.HEAVY_NS  # Infinite if no run may leave the owner's thread.
        self.notify: Callable[[], object] = _do_nothing  # Wakes the owner, from any thread.
        self.on_stop: Callable[[], object] = _do_nothing
        self.event_loops: EventLoops | None = None  # None if the owner is a plain thread.
        self.choose: Callable[[int], int] | None = None  # See `explore`.
        self.trace: Trace | None = None
        self.stopped = self.succeeded = False
        self.attention = False  # While this is set, frames yield before every kernel.
        self.ready: deque[Stream] = deque()
        self.streams: dict[Stream, None] = {}  # An ordered set of those that have not ended.
        self.activity: set[Job | Task | Guest] = set()
        self.guests: dict[int, Guest] = {}  # By thread.
        # Each stream that waits for a signal, with the callback that it subscribed.
        self._signal_waits: dict[Stream, Callable[[], None]] = {}
        self._woken: deque[Stream] = deque()  # Their signals are set. The owner makes them ready.
        self._outcomes: list[tuple[Any, BaseException | None]] = []  # Only the first counts.

    @property
    def runs_in_kernel_slot(self) -> bool:
        """Whether a user's kernel made this call, which then runs in that kernel's worker slot."""
        # Only such a call, and one under `explore`, keeps even its heavy runs on its owner.
        return self.heavy_ns == math.inf and self.choose is None

    def is_waiting_for(self, description: str) -> bool:
        """Whether any stream waits for a signal with this description."""
        signals = (stream.waiting for stream in self._signal_waits.copy())
        return any(isinstance(x, Signal) and x.description == description for x in signals)

    def explore(self, choose: Callable[[int], int]) -> None:
        """Run all work on the owner, a kernel at a time, in the order that `choose` picks.

        `choose(count)` returns an index below `count`.
        """
        self.choose, self.attention, self.heavy_ns = choose, True, math.inf

    def log_to(self, trace: Trace) -> None:
        """Log the scheduler's events to `trace`. This must come before `begin`."""
        self.ready = LoggedQueue()
        self.trace = self.ready.trace = trace

    def begin(self, frame: Frame) -> None:
        """Spawn the root stream. The call succeeds with whatever `frame` returns."""
        self.spawn(self._root_frame(frame))

    def spawn(self, frame: Frame) -> Stream:
        """Return a new stream that will run `frame`, and make the stream ready."""
        stream = Stream()
        stream.value, stream.waiters = PENDING, []
        stream.frame, stream.callers, stream.waiting = frame, [], None
        self.streams[stream] = None
        self.ready.append(stream)
        return stream

    def fulfil(self, future: Future, value: Any) -> None:
        """Set `future`, and make its waiters ready in the order in which they began to wait."""
        future.value = value
        waiters = future.waiters
        if len(waiters) > 1:
            waiters.reverse()
        try:
            while waiters:
                self.ready.append(waiters.pop())
        except IndexError:  # Another thread took the last waiter.
            pass

    def stop(self, error: BaseException | None, result: Any = None) -> None:
        """End the call with `error`, or with `result`, from any thread. No kernel starts later.

        The first outcome counts, except that a request to exit is never dropped.
        """
        if self.stopped and isinstance(error, KeyboardInterrupt | SystemExit):
            self._outcomes.insert(0, (None, error))
        elif not self.stopped:
            self._outcomes.append((result, error))
            self.succeeded = error is None
            self.attention = self.stopped = True
            if self.trace and error is not None:
                for stream in self.streams.copy():
                    self.trace.mark(Mark.CUT, stream)
            if error is not None:
                for job in self.activity.copy():
                    if isinstance(job, Job):
                        job.wake()
            self.on_stop()
            # Only a frame gives a result. Its thread wakes the owner once it has left `activity`.
            if error is not None:
                self.notify()

    def abandon(self) -> None:
        """Stop the call because its owner no longer wants the result."""
        self.stop(Abandoned())

    def outcome(self) -> tuple[Any, BaseException | None]:
        """Take the result and the error. The call forgets both, so that no cycle holds them."""
        first = self._outcomes[0]
        self._outcomes.clear()
        return first

    def poll(self, compute: bool = False) -> State:
        """Run light work for one slice and, with `compute`, heavy work while a slot is free."""
        while self._woken:
            if self._signal_waits.pop(stream := self._woken.popleft(), None):
                self.ready.append(stream)
        if self.ready and not self.stopped:
            heavy = self.context.copy().run(self._drain, None)
            if heavy and not compute:
                self.pool.submit(self, heavy)
            elif heavy:
                self._run_jobs_on_owner(heavy)
        # A job fills `_signal_waits` and `ready`, or stops the call, before it leaves `activity`.
        # So reading them in this order never mistakes a job that is just ending for a deadlock.
        if not (self.activity or self._signal_waits or self.ready or self.stopped):
            self.stop(Deadlock(self.diagnose(self, True)))  # True: the deadlock is certain.
        if self.stopped:
            return self._wind_down()
        if not self.ready:
            return State.WAITING
        if (now := perf_counter()) > self._gil_released_at + _GIL_RELEASE_PERIOD_S:
            # An event loop lets go of the GIL too briefly for another thread to take it, and
            # yet often enough that Python never forces a switch.
            self._gil_released_at = now
            sleep(1e-6)
        return State.RUNNABLE

    def run_job(self, job: Job) -> list[Stream]:
        """Run `job` on a thread that holds a slot. Returns the streams that need a slot next."""
        heavy: list[Stream] = self.context.copy().run(self._drain, job.stream)
        return heavy

    def finish_and_resume(
        self, guest: Guest, task: Task, value: Any, error: BaseException | None
    ) -> None:
        """Finish `task`, and run the streams that this makes ready, for one slice at most.

        The thread must then run `guest.next_task`, if there is one, or else call `job_finished`.
        """
        # The guest registers before it looks, so it sees a stop, or else the owner waits for it.
        self.activity.add(guest)
        try:
            # Searches for a cycle of waits count on no stream being resumed behind their back.
            if self.stopped or self.may_cycle or self.heavy_ns == math.inf:
                task.finish(value, error)
                return
            self.guests[thread := get_ident()] = guest
            task.resolve(value, error)
            heavy = self.context.copy().run(self._drain, None, guest)
            del self.guests[thread]
            if heavy:
                self.pool.submit(self, heavy)
        except BaseException as failure:  # No worker thread could start.
            self.stop(failure)
        finally:
            self.activity.discard(guest)

    def ask_to_give_way(self, request: policy.GiveWay) -> None:
        """Tell the call's running jobs whether a more urgent one needs a slot."""
        self.gives_way = bool(request)

    def payers(self, share: float = 1) -> Iterator[tuple[Call, float]]:
        """Yield this call and each that it works for, with its share of this one's worker time."""
        yield self, share
        for call in (calls := self.works_for):  # Another thread may end the batch meanwhile.
            yield from call.payers(share / len(calls))

    def charge(self, service_s: float, queued_s: float) -> None:
        """Add to the times of this call, and of those that it works for."""
        self.service_s += service_s
        self.queued_s += queued_s
        for call in self.works_for:
            call.charge(service_s / len(self.works_for), queued_s)

    def job_finished(self) -> None:
        """Wake the owner, if a job or a guest that has just left gave it something to do."""
        if self.stopped or self.ready or self.needs_cycle_check or not self.activity:
            self.notify()

    def _run_jobs_on_owner(self, heavy: list[Stream]) -> None:
        """Queue `heavy`, and run this call's jobs on the current thread while it gets a slot."""
        job = None
        while job := self.pool.exchange(self, heavy, job):
            heavy = self.run_job(job)

    def _root_frame(self, frame: Frame) -> Frame:
        """Run `frame`, and stop the call with no error and with the frame's result."""
        self.stop(None, (yield frame))

    def _drain(self, job_stream: Stream | None, guest: Guest | None = None) -> list[Stream]:
        """Run `job_stream`, if any, and then ready streams for one slice.

        Returns the streams that stopped at a heavy run, and so need a slot.
        """
        heavy: list[Stream] = []
        try:
            if job_stream is not None:
                if self.trace:
                    self.trace.mark(Mark.RUNS, job_stream)
                slice_end = perf_counter() + policy.SLICE_S
                self._advance([job_stream].pop, heavy, slice_end, True)  # Holds a slot.
            if self.choose is not None:
                self._explore_steps(self.choose, heavy)
            elif self.ready:
                slice_end = perf_counter() + policy.SLICE_S
                pop = functools.partial(self._pop_for, guest) if guest else self.ready.popleft
                self._advance(pop, heavy, slice_end, False)  # Holds no slot.
        except BaseException as error:
            self.stop(error)
        if self.trace:
            self.trace.mark(Mark.PAUSED)
        self.needs_cycle_check = self.may_cycle
        return heavy

    def _pop_for(self, guest: Guest) -> Stream:
        if perf_counter() > guest.leaves_at:
            raise IndexError
        return self.ready.popleft()

    def _explore_steps(self, choose: Callable[[int], int], heavy: list[Stream]) -> None:
        """Run a few ready streams that `choose` picks, each only as far as its next request."""
        for _ in range(_EXPLORE_STEPS[choose(len(_EXPLORE_STEPS))]):
            if self.ready:
                self.ready.rotate(-choose(len(self.ready)))
                self._advance(self.ready.popleft, heavy, slice_end=-math.inf, holds_slot=False)

    def _advance(
        self, pop: Callable[[], Stream], heavy: list[Stream], slice_end: float, holds_slot: bool
    ) -> None:
        """Resume streams from `pop`, each as far as it can go, until the time `slice_end`.

        Streams that need a slot are added to `heavy`. This is the hot loop: it is one function,
        and it calls helpers only on its rare branches.
        """
        heavy_ns, unpreemptible = self.heavy_ns, policy.unpreemptible_requests(holds_slot)
        while not self.stopped:
            try:
                stream = pop()
            except IndexError:
                return
            frame, callers = stream.frame, stream.callers
            stream.waiting = sent = request = None  # The last request may hold a tensor.
            while True:  # `continue` resumes this stream, and `break` goes on to the next.
                if sent is None and not callers:
                    request = next(frame, _END)  # A stream returns nothing: spare the exception.
                else:
                    try:
                        request, sent = frame.send(sent), None
                    except StopIteration as returned:
                        if callers:
                            frame = stream.frame = callers.pop()
                            sent = returned.value
                            continue
                        request = _END
                kind = type(request)
                if kind in _FUTURE_TYPES:
                    stream.waiting = request
                    request.waiters.append(stream)
                    if request.value is not PENDING:  # Another thread has just fulfilled it.
                        self.fulfil(request, request.value)
                elif request is _END:
                    del self.streams[stream]
                    stream.value = None
                    if stream.waiters:
                        self.fulfil(stream, None)
                elif self.stopped:
                    return
                elif kind is Signal:
                    self._wait_for_signal(stream, request)
                else:
                    if kind is GeneratorType:
                        callers.append(frame)
                        frame = stream.frame = request
                    elif request >= heavy_ns and policy.needs_slot(
                        request, heavy_ns, holds_slot, self._others_go_first()
                    ):
                        heavy.append(stream)
                        break
                    if kind in unpreemptible or (now := perf_counter()) < slice_end:
                        continue
                    self.seniority = policy.seniority_after_slice(self.seniority, request, now)
                    self.ready.append(stream)
                break
            if perf_counter() > slice_end:
                return

    def _others_go_first(self) -> bool:
        """Whether ready streams, or a more urgent call, come before a heavy run."""
        return bool(self.ready) or self.gives_way

    def _wait_for_signal(self, stream: Stream, signal: Signal) -> None:
        if self.trace:
            self.trace.mark(Mark.OUTSIDE, stream, signal.description)
        stream.waiting = signal
        self._signal_waits[stream] = wake = functools.partial(self._wake, stream)
        signal.subscribe(wake)

    def _wake(self, stream: Stream) -> None:
        """Have `stream` resumed: by the thread that set its signal if a guest, or by the owner."""
        if self.trace:
            self.trace.mark(Mark.WOKEN, stream)
        if not (self.guests and get_ident() in self.guests):
            self._woken.append(stream)
            self.notify()
        elif self._signal_waits.pop(stream, None):
            self.ready.append(stream)

    def _wind_down(self) -> State:
        """Cancel a stopped call's jobs and tasks. Once none is left, close its streams."""
        if self.activity:
            self.pool.withdraw(self)
        for task in self.activity.copy():
            if isinstance(task, Task):
                task.cancel()
        is_idle = not self.activity
        # Streams that wait for signals leave their queues now, not when the running kernels end.
        for stream in self._signal_waits.copy():
            if wake := self._signal_waits.pop(stream, None):  # Or else a guest has taken it.
                assert isinstance(stream.waiting, Signal)
                stream.waiting.unsubscribe(wake)
                stream.close()
        if not is_idle:
            return State.WAITING
        for stream in self.streams:
            if stream.waiting is not None and not isinstance(stream.waiting, Signal):
                stream.waiting.waiters.clear()
            stream.close()
        self.streams.clear()
        self.ready.clear()
        self._woken.clear()
        self.notify = self.on_stop = _do_nothing
        return State.ENDED
