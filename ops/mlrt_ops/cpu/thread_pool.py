"""The intra-op pool: shares a kernel's tasks with idle workers, and stops it when it is cancelled.

The thread that runs a kernel is its *owner*, and the workers that join in are *helpers*. Tasks are
claimed one at a time, so a helper that comes late, or never, costs nothing. How a kernel is cut
into tasks never depends on who helps, and so neither do its results.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import math
import mmap
import operator
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, Protocol, TypeVar

import attrs

from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.threads import GIVE_WAY, NEVER_CANCELLED, CancelFlag, check_cancelled
from mlrt_ops.cpu.arena import OVERREAD_BYTES, ArenaCache
from mlrt_ops.cpu.encoding import (
    BAND_BYTES,
    QUEUE_SLOT_BYTES,
    QUEUE_SLOTS,
    SCRATCH_BYTES,
    WORD_BYTES,
)

Result = TypeVar("Result")

LONG_SEGMENT_NS = 100_000_000  # The main thread does not go this long without seeing signals.
_SIGNAL_PERIOD_S = 0.05


@attrs.frozen
class Segment:
    """The part of a native plan that one call of the driver runs."""

    record: bytes  # An `encoding.SegmentRecord`.
    helpers: int  # How many to ask for.
    ns: float
    counters: range  # The profiling counters that it adds to.
    end_trip: int  # As in the record.


class Workers(Protocol):
    """The runtime's worker pool, which lends its idle workers."""

    size: int
    demand: ctypes.c_int64  # Nonzero while other work waits for a worker: helpers must leave.

    def lend(self, job: Callable[[], object], count: int) -> None:
        """Start `job` on at most `count` idle workers, and don't wait for it."""

    def run_protected(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` on this thread, deferring Ctrl-C until it returns."""


class _Scratch(threading.local):
    """A thread's scratch buffer for native code. It would not fit musl's 128 KB thread stacks.

    Native code is given `memory` itself, and not its address. At exit Python clears the locals of
    threads that still run, and only the argument then keeps it mapped.
    """

    def __init__(self) -> None:
        # A private mapping, so that only the pages in use are resident, and a fork copies them.
        size = SCRATCH_BYTES + BAND_BYTES + OVERREAD_BYTES
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.memory = (ctypes.c_char * len(mapping)).from_buffer(mapping)


_scratch = _Scratch()


class _WorkQueue:
    """Where a runtime's native plans offer tasks to helpers. `llvm.driver` has the protocol."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._last_request = object()  # A new token for each request.
        # For profiles: by native thread id, when each helper last left. Infinite while it serves.
        self.helpers: dict[int, float] = {}
        self._slots = (ctypes.c_int64 * (QUEUE_SLOTS * QUEUE_SLOT_BYTES // WORD_BYTES))()

    def request_helpers(self, count: int) -> Any:
        """Sends idle workers to the queue, and returns its memory."""
        self._last_request = object()
        self._workers.lend(self._serve, count)
        return self._slots

    def _serve(self) -> None:
        """Runs on a helper: takes tasks from the queue until it is idle or other work waits."""
        # A helper that is leaving still holds its worker slot, so `lend` cannot start it again. It
        # must notice a new request itself.
        (_, serve), demand, served_request = _entry_points(), self._workers.demand, None
        thread = threading.get_native_id()
        while served_request is not self._last_request and not demand.value:
            served_request, self.helpers[thread] = self._last_request, math.inf
            serve(self._slots, ctypes.byref(demand), _scratch.memory)
            self.helpers[thread] = perf_counter_ns()


class IntraOpPool:
    """Implements `core.threads.Threads`, and also runs the segments of native plans."""

    __slots__ = ("workers", "size", "arenas", "cancel_flag", "_queue", "watch_stand_in")

    # Only a profiled call sets this. It calls `run` on a thread that stands in for the main one.
    watch_stand_in: Callable[..., Any]

    def __init__(self, workers: Workers) -> None:
        self.workers, self.size, self.cancel_flag = workers, workers.size, NEVER_CANCELLED
        self.arenas, self._queue = ArenaCache(workers.size), _WorkQueue(workers)

    def for_one_call(self) -> IntraOpPool:
        """The same pool with a cancel flag of its own."""
        threads = object.__new__(IntraOpPool)
        threads.workers, threads.size, threads.cancel_flag = self.workers, self.size, CancelFlag()
        threads.arenas, threads._queue = self.arenas, self._queue
        return threads

    def launch(
        self, encoding: Array, arrays: tuple[Array, ...], segment: Segment, times: Any
    ) -> int:
        """Runs a segment, without the GIL unless it is short. It gives way if its call is asked to.

        Returns a `failure.Status`; or `~trips`, which is negative, if its loop's condition turned
        false after that many trips of the whole loop.
        """
        run, flag = _entry_points()[0], self.cancel_flag
        is_long = segment.ns > LONG_SEGMENT_NS
        outcome: int | bytes = segment.record
        while isinstance(outcome, bytes):  # What is left of the segment.
            if flag[GIVE_WAY]:
                flag.give_way()
            queue = self._queue.request_helpers(segment.helpers) if segment.helpers else None
            if is_long and threading.current_thread() is threading.main_thread():
                arguments = (encoding, arrays, outcome, queue, flag, times, _scratch.memory)
                watched = functools.partial(getattr(self, "watch_stand_in", operator.call), run)
                outcome = self.workers.run_protected(_run_on_another_thread, watched, arguments)
            else:
                outcome = run(encoding, arrays, outcome, queue, flag, times, _scratch.memory)
        return outcome

    def helpers_since(self, time_ns: int) -> list[int]:
        """The native ids of the threads that have helped with native plans since that time."""
        return [thread for thread, left in self._queue.helpers.copy().items() if left >= time_ns]

    def parallel_for(self, task: Callable[[int], None], count: int) -> None:
        """Calls `task(0)` to `task(count - 1)`, which should release the GIL, and waits for them.

        Raises the first error of a task, or `KernelCancelled`.
        """
        unclaimed = list(range(count))
        errors: list[Exception] = []
        helper_locks: list[threading.Lock] = []  # Each helper holds its own while it works.
        context = contextvars.copy_context()  # It holds NumPy's error state.

        def run_next() -> bool:
            """Runs a task if any is left, and returns whether to go on."""
            try:
                index = unclaimed.pop()
            except IndexError:
                return False
            try:
                check_cancelled(self.cancel_flag)
                task(index)
            except Exception as error:
                errors.append(error)
            return not errors

        def serve() -> None:
            with (lock := threading.Lock()):
                helper_locks.append(lock)
                while not self.workers.demand.value and context.copy().run(run_next):
                    pass

        try:
            while unclaimed and not errors:
                self.workers.lend(serve, len(unclaimed) - 1)
                run_next()
        finally:
            unclaimed.clear()
            for lock in helper_locks:
                with lock:  # Waits for that helper's last task.
                    pass
        if errors:
            del errors[1:]
            raise errors.pop()  # If the list kept the error, its traceback would make a cycle.


def _run_on_another_thread(run: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    """Keeps the main thread in Python, the only place where signal handlers can run."""
    status: list[Result] = []
    thread = threading.Thread(target=lambda: status.append(run(*arguments)), name="mlrt-native")
    try:
        thread.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        return run(*arguments)
    while thread.is_alive():
        thread.join(_SIGNAL_PERIOD_S)
    return status[0]


@functools.cache
def _entry_points() -> tuple[Callable[..., int | bytes], Callable[..., None]]:
    """The driver's `run` and `serve`. Loading them imports llvmlite, so it waits for first use."""
    from mlrt_ops.cpu.llvm import library

    return library.entry_points()
