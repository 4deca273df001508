"""Watches what holds calls up from outside mlrt: the garbage collector, and the OS's scheduler.

A thread that is not using a CPU is either *off the CPU*, which here means that it could run but the
OS or a hypervisor runs something else, or *asleep*: it waits for I/O, a timer, a lock or the GIL.
Only Linux tells the two apart. Its threads sample their own clocks after each long op.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple, TypeVar

if sys.platform == "linux":
    import resource

Result = TypeVar("Result")

SAMPLE_PERIOD_NS = 200_000  # A thread takes a sample at most this often.
_MIN_LOST_NS = 20_000  # Less than this is an interrupt, or the skew between two clocks.
_MIN_LOST_SHARE = 0.01
_MAX_RECORDS = 1_000_000  # Of each kind. The oldest are dropped.


class Collection(NamedTuple):
    """One run of the garbage collector, which stops all Python code."""

    start: int
    end: int
    thread: int
    cpu: int  # The CPU time that it used.


class LostTime(NamedTuple):
    """The time between two samples in which a thread did not run."""

    start: int
    end: int
    off_cpu: int
    asleep: int
    preemptions: int  # How many stretches `off_cpu` came in.
    by_helpers: int  # More time off the CPU, which it lost through the threads that helped it.


class _SchedulerStatistics:
    """One thread's `schedstat` file. Raises OSError if the system keeps none."""

    def __init__(self, native_id: int) -> None:
        self._file = os.open(f"/proc/self/task/{native_id}/schedstat", os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def read(self) -> tuple[int, int]:
        """Return the nanoseconds that the thread has waited for a CPU, and its turns on one."""
        text = (ctypes.c_char * 64)()
        if _pread()(self._file, text, 63, 0) <= 0:  # The thread has ended.
            return 0, 0
        _, waited, turns = text.value.split()[:3]
        return int(waited), int(turns)


@functools.cache
def _pread() -> Callable[..., int]:
    """C's `pread`. `os.pread` releases the GIL, which a busy thread would then keep for 5 ms."""
    function = ctypes.PyDLL(None).pread
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
    return function


def measures_threads() -> bool:
    """Whether this system counts the time that a thread waits for a CPU."""
    try:
        return _SchedulerStatistics(threading.get_native_id()).read()[1] > 0
    except OSError:
        return False


class _Counters(NamedTuple):
    """What the OS has counted for one thread."""

    waited: int  # For a CPU.
    turns: int  # On a CPU.
    sleeps: int


class _ThreadState(threading.local):
    """One thread's last readings."""

    time = cpu = 0
    ignored = 0  # The time that it has lost since `_counters` were read, in samples that are over.
    _native_id = 0  # It differs in the child of a fork.
    _statistics: _SchedulerStatistics
    _counters: _Counters | None = None

    def read_counters(self) -> _Counters | None:
        """Return how the counters have grown in this sample, or None if that is not known."""
        if self._native_id != (native_id := threading.get_native_id()):
            try:
                self._statistics = _SchedulerStatistics(native_id)
            except OSError:  # The process is out of file descriptors. The call must not fail.
                return None
            self._native_id, self._counters = native_id, None
        last, ignored, self.ignored = self._counters, self.ignored, 0
        now = self._counters = _Counters(*self._statistics.read(), _count_sleeps())
        if last is None:
            return None
        waited = max(0, now.waited - last.waited - ignored)
        return _Counters(waited, now.turns - last.turns, now.sleeps - last.sleeps)


class HostMonitor:
    """Records collections and lost time, for all threads, from its creation until `close`."""

    def __init__(self) -> None:
        self.lost: defaultdict[int, deque[LostTime]] = defaultdict(
            functools.partial(deque, maxlen=_MAX_RECORDS)
        )
        self.measures_threads = measures_threads()
        self._state = _ThreadState()
        self._helpers: dict[int, _SchedulerStatistics] = {}  # By native id.
        self._stamps: deque[tuple[str, int, int, int]] = deque(maxlen=_MAX_RECORDS)
        self._callback = _stamping_callback(self._stamps)
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        gc.callbacks.remove(self._callback)
        self.measures_threads, self._state, self._helpers = False, _ThreadState(), {}

    def collections(self) -> list[Collection]:
        """Return the collections so far, in order."""
        return [
            Collection(start[1], stop[1], start[2], stop[3] - start[3])
            for start, stop in itertools.pairwise(self._stamps.copy())
            if (start[0], stop[0]) == ("start", "stop")
        ]

    def sample(self, helpers: Sequence[int] = (), thread: int | None = None) -> None:
        """Record the time that this thread has lost since its last sample, unless that is recent.

        Args:
            helpers: For each thread that has helped it meanwhile, how long that waited for a CPU.
            thread: The thread that this one stands in for, if any.
        """
        state, now = self._state, perf_counter_ns()
        if (wall := now - state.time) < SAMPLE_PERIOD_NS or not self.measures_threads:
            return
        start, cpu = state.time, thread_time_ns()
        state.time, state.cpu, idle = now, cpu, max(0, wall - (cpu - state.cpu))
        # The counters take ten times as long to read as the clocks, so they are left alone while
        # there is next to nothing to explain.
        if max(idle, *helpers, 0) < max(_MIN_LOST_NS, wall * _MIN_LOST_SHARE):
            state.ignored += idle
        elif (change := state.read_counters()) is not None:
            lost = _lost_time(start, now, idle, change, helpers)
            self.lost[thread or threading.get_ident()].append(lost)

    def watch(
        self,
        helpers_since: Callable[[int], Iterable[int]] | None,
        thread: int | None,
        function: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        """Call `function` between two samples.

        Args:
            helpers_since: Gives the native ids of the threads that have helped since some time.
            thread: The thread that this one stands in for, if any.
        """
        self.sample(thread=thread)
        start = perf_counter_ns()
        before = self._read_helpers(helpers_since(0)) if helpers_since else {}
        try:
            return function(*arguments)
        finally:
            after = self._read_helpers(helpers_since(start)) if helpers_since else {}
            self.sample([max(0, after[x] - before[x]) for x in after if x in before], thread)

    def _read_helpers(self, native_ids: Iterable[int]) -> dict[int, int]:
        """Return how long each of these threads has ever waited for a CPU."""
        readings, helpers = {}, self._helpers
        for native_id in native_ids if self.measures_threads else ():
            with contextlib.suppress(OSError):  # It has ended.
                statistics = helpers.get(native_id) or _SchedulerStatistics(native_id)
                readings[native_id] = helpers.setdefault(native_id, statistics).read()[0]
        return readings


def _count_sleeps() -> int:
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return 0


def _lost_time(
    start: int, end: int, idle: int, change: _Counters, helpers: Sequence[int]
) -> LostTime:
    """Explain why a thread did not run for `idle` of an interval."""
    wall = end - start
    # If it never slept, the CPU's clock also shows what a hypervisor took, which `waited` omits.
    off_cpu = min(idle, change.waited) if change.sleeps else idle
    asleep, preemptions = idle - off_cpu, change.turns - change.sleeps
    # Threads share a plan's work, so it loses at least their mean wait. It also loses all of its
    # owner's, since no other thread can start the next phase.
    mean = (off_cpu + sum([min(wall, waited) for waited in helpers])) // (1 + len(helpers))
    by_helpers = max(0, min(wall - asleep, mean) - off_cpu)
    return LostTime(start, end, off_cpu, asleep, max(1, preemptions), by_helpers)


def _stamping_callback(stamps: deque[Any]) -> Callable[[str, Any], object]:
    """Return a callback for the collector that appends (phase, time, thread, CPU time).

    It is made of built-ins. In a Python function, the handler of a Ctrl-C that came during the
    collection would run, and the collector would swallow the `KeyboardInterrupt`.
    """

    def on(phase: str) -> property:
        clocks = (perf_counter_ns, threading.get_ident, thread_time_ns)
        readings = zip(itertools.repeat(phase), *(iter(clock, None) for clock in clocks))
        return property(functools.partial(next, map(stamps.append, readings)))

    return functools.partial(getattr, type("Phases", (), {x: on(x) for x in ("start", "stop")})())
