"""One call of a program: its streams, and the policy that decides where each runs.

A stream's frame is a generator, which any thread may resume. It yields:

| yields     | meaning                                                           |
|------------|-------------------------------------------------------------------|
| an integer | the next run of kernels will take this many nanoseconds           |
| `BACK_EDGE`      | a loop is about to repeat                                         |
| a `Future` | resume when it is fulfilled (a `Stream` is one: this is a join)   |
| a `Signal` | resume when something outside the call has resolved it            |
| a frame    | run that frame in this stream, and send back what it returns      |

Light runs execute on whichever thread finds them, since under the GIL moving them gains
nothing. A heavy run needs a seat in the pool. A thread drains the ready queue before it starts
a heavy run, so other streams are never stuck behind one.

The thread or task that made the call is its *home*. Only the home calls `poll`, which notices
deadlock and cleans up. `activity` holds whatever may still touch the call's buffers: jobs and
async tasks. A call ends only when it is empty.
"""

from __future__ import annotations

import enum
import functools
import math
from collections import deque
from collections.abc import Callable
from time import perf_counter, sleep
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from mlrt_scheduler.futures import PENDING, Frame, Future, Signal, Stream
from mlrt_scheduler.policy import BACK_EDGE, HEAVY_NS, SLICE_S
from mlrt_scheduler.pool import Job, Pool
from mlrt_scheduler.trace import LoggedQueue, Mark, Trace

if TYPE_CHECKING:
    from mlrt_scheduler.tasks import EventLoops, Task

_END: Any = object()
_BURSTS = (0, 0, 0, 1, 1, 2, 4, 16)  # Steps in one turn of `explore`: calls overtake each other.
_BREATH_S = 0.004
_SENIORITY_S = 0.02  # A looping call outranks only calls that are this much younger.


class Deadlock(Exception):
    """Streams wait for one another. The argument is what `Call.diagnose` said of them."""


class Expired(Exception):
    """The call's deadline passed."""


class Abandoned(Exception):
    """The call's home was cancelled or interrupted."""


class State(enum.Enum):
    RUNNABLE = enum.auto()
    WAITING = enum.auto()  # The bell will ring.
    ENDED = enum.auto()


def _silence() -> None:
    pass


class Call:
    __slots__ = (
        "pool",
        "program",
        "context",
        "diagnose",
        "may_cycle",
        "moved",
        "priority",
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
        "outside",
        "_breathed",
        "_woken",
        "_outcomes",
    )

    def __init__(
        self, pool: Pool, context: Any, diagnose: Callable[[Call, bool], str | None]
    ) -> None:
        self.pool = pool
        self.program: object = None  # `stalls` compares it, to find other programs' calls.
        self.context = context  # Frames are resumed in copies of it.
        self.diagnose = diagnose  # Reports a deadlock. Its flag says that there is certainly one.
        self.may_cycle = False  # A frame sets it before it makes futures that could. See `watch`.
        self.moved = False
        self.priority = self._breathed = perf_counter()  # Its place in the pool's queue.
        self.heavy_ns: float = HEAVY_NS
        self.notify: Callable[[], object] = _silence  # Wakes the home, from any thread.
        self.on_stop: Callable[[], object] = _silence
        self.event_loops: EventLoops | None = None
        self.choose: Callable[[int], int] | None = None  # See `explore`.
        self.trace: Trace | None = None
        self.stopped = self.succeeded = False
        self.attention = False  # While set, frames yield before every kernel.
        self.ready: deque[Stream] = deque()
        self.streams: dict[Stream, None] = {}
        self.activity: set[Job | Task] = set()
        self.outside: dict[Stream, Callable[[], None]] = {}  # Those that wait for a signal.
        self._woken: deque[Stream] = deque()  # Only the home moves these from `outside`.
        self._outcomes: list[tuple[Any, BaseException | None]] = []  # The first one counts.

    def explore(self, choose: Callable[[int], int]) -> None:
        """Run everything at home, a kernel at a time, in the order that `choose(count)` picks."""
        self.choose, self.attention, self.heavy_ns = choose, True, math.inf

    def log_to(self, trace: Trace) -> None:
        self.ready = LoggedQueue()
        self.trace = self.ready.trace = trace

    def begin(self, frame: Frame) -> None:
        self.spawn(self._root(frame))

    def spawn(self, frame: Frame) -> Stream:
        stream = Stream()
        stream.value, stream.waiters = PENDING, []
        stream.frame, stream.callers, stream.waiting = frame, [], None
        self.streams[stream] = None
        self.ready.append(stream)
        return stream

    def fulfil(self, future: Future, value: Any) -> None:
        future.value = value
        waiters = future.waiters
        if len(waiters) > 1:
            waiters.reverse()  # First come, first woken.
        try:
            while waiters:
                self.ready.append(waiters.pop())
        except IndexError:  # Another thread took the last one.
            pass

    def stop(self, error: BaseException | None, result: Any = None) -> None:
        """End the call with `error`, from any thread. No kernel starts afterwards.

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
            self.on_stop()
            self.notify()

    def abandon(self) -> None:
        self.stop(Abandoned())

    def outcome(self) -> tuple[Any, BaseException | None]:
        """The result and the error. It can be taken once, so that no cycle holds either."""
        first = self._outcomes[0]
        self._outcomes.clear()
        return first

    def poll(self, compute: bool = False) -> State:
        """Run light work for one slice and, with `compute`, heavy work while there is a seat."""
        while self._woken:
            if self.outside.pop(stream := self._woken.popleft(), None):
                self.ready.append(stream)
        if self.ready and not self.stopped:
            heavy = self.context.copy().run(self._drain, None)
            if heavy and not compute:
                self.pool.submit(self, heavy)
            elif heavy:
                self._compute(heavy)
        # A job fills `outside` and `ready`, or stops the call, before it leaves `activity`.
        if not (self.activity or self.outside or self.ready or self.stopped):
            self.stop(Deadlock(self.diagnose(self, True)))
        if self.stopped:
            return self._wind_down()
        if not self.ready:
            return State.WAITING
        if (now := perf_counter()) > self._breathed + _BREATH_S:
            # An event loop lets go of the GIL too briefly for another thread to take it, and
            # yet often enough that Python never forces a switch.
            self._breathed = now
            sleep(1e-6)
        return State.RUNNABLE

    def run_job(self, job: Job) -> list[Stream]:
        """Run `job` on a seated thread. Returns the streams that need a seat next."""
        heavy: list[Stream] = self.context.copy().run(self._drain, job.stream)
        return heavy

    def left(self) -> None:
        """A job or task is over; wake the home if that leaves it something to do."""
        if self.stopped or self.ready or self.moved or not self.activity:
            self.notify()

    def _compute(self, heavy: list[Stream]) -> None:
        job = None
        while job := self.pool.exchange(self, heavy, job):
            heavy = self.run_job(job)

    def _root(self, frame: Frame) -> Frame:
        self.stop(None, (yield frame))

    def _drain(self, seated: Stream | None) -> list[Stream]:
        """Run `seated`, then ready streams for one slice. Returns those that need a seat."""
        heavy: list[Stream] = []
        until = perf_counter() + SLICE_S
        try:
            if seated is not None:
                if self.trace:
                    self.trace.mark(Mark.RUNS, seated)
                self._advance(seated, heavy, until, True)
                until = perf_counter() + SLICE_S
            if self.choose is None:
                self._advance(None, heavy, until, False)
            else:
                for _ in range(_BURSTS[self.choose(len(_BURSTS))]):
                    if self.ready:
                        self.ready.rotate(-self.choose(len(self.ready)))
                        self._advance(None, heavy, -math.inf, False)
        except BaseException as error:
            self.stop(error)
        if self.trace:
            self.trace.mark(Mark.PAUSED)
        self.moved = self.may_cycle
        return heavy

    def _advance(
        self, stream: Stream | None, heavy: list[Stream], until: float, seated: bool
    ) -> None:
        """Resume the seated stream, or else ready ones in turn, each as far as it can go.

        This is the hot loop, and so it is one function.
        """
        ready = self.ready
        while not self.stopped:
            if stream is None:
                try:
                    stream = ready.popleft()
                except IndexError:
                    return
            frame, callers = stream.frame, stream.callers
            stream.waiting = sent = None
            while True:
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
                if kind is Future or kind is Stream:
                    stream.waiting = request
                    request.waiters.append(stream)
                    if request.value is not PENDING:
                        self.fulfil(request, request.value)
                elif request is _END:
                    del self.streams[stream]
                    stream.value = None
                    if stream.waiters:
                        self.fulfil(stream, None)
                elif self.stopped:
                    return
                elif kind is Signal:
                    self._wait_outside(stream, request)
                elif kind is int and request >= self.heavy_ns and (ready or not seated):
                    heavy.append(stream)
                else:
                    if kind is GeneratorType:
                        callers.append(frame)
                        frame = stream.frame = request
                    if (seated and request is not BACK_EDGE) or (now := perf_counter()) < until:
                        continue
                    if request is BACK_EDGE:
                        self.priority = max(self.priority, now - _SENIORITY_S)
                    ready.append(stream)
                break
            if seated or perf_counter() > until:
                return
            stream = request = None

    def _wait_outside(self, stream: Stream, signal: Signal) -> None:
        if self.trace:
            self.trace.mark(Mark.OUTSIDE, stream, signal.description)
        stream.waiting = signal
        self.outside[stream] = wake = functools.partial(self._wake, stream)
        signal.subscribe(wake)

    def _wake(self, stream: Stream) -> None:
        if self.trace:
            self.trace.mark(Mark.WOKEN, stream)
        self._woken.append(stream)
        self.notify()

    def _wind_down(self) -> State:
        if self.activity:
            self.pool.withdraw(self)
        for task in self.activity.copy():
            if not isinstance(task, Job):
                task.cancel()
        quiet = not self.activity
        # These give up their places in queues at once, not when the running kernels end.
        while self.outside:
            stream, wake = self.outside.popitem()
            assert isinstance(stream.waiting, Signal)
            stream.waiting.unsubscribe(wake)
            stream.close()
        if not quiet:
            return State.WAITING
        for stream in self.streams:
            if stream.waiting is not None and not isinstance(stream.waiting, Signal):
                stream.waiting.waiters.clear()
            stream.close()
        self.streams.clear()
        self.ready.clear()
        self._woken.clear()
        self.notify = self.on_stop = _silence
        return State.ENDED
