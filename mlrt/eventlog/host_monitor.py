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

SAMPLE_PERIOD_NS = 200_000  # A sample takes about 2 µs, and a thread takes one at most this often.
_MIN_LOST_NS = 20_000  # Less than this is an interrupt, or the skew between two clocks.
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


class _Reading(NamedTuple):
    """The clocks and counters of one thread, at one time."""

    time: int
    cpu: int
    waited: int
    turns: int
    sleeps: int


class _ThreadState(threading.local):
    native_id = 0  # It differs in the child of a fork.
    statistics: _SchedulerStatistics
    last: _Reading | None = None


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
        state = self._state
        last, now = state.last, perf_counter_ns()
        if (last and now - last.time < SAMPLE_PERIOD_NS) or not self.measures_threads:
            return
        if state.native_id != (native_id := threading.get_native_id()):
            try:
                state.statistics = _SchedulerStatistics(native_id)
            except OSError:  # The process is out of file descriptors. The call must not fail.
                return
            state.native_id, last, now = native_id, None, perf_counter_ns()
        cpu, sleeps = thread_time_ns(), _count_sleeps()
        state.last = reading = _Reading(now, cpu, *state.statistics.read(), sleeps)
        if last is not None:
            lost = _lost_between(last, reading, helpers)
            if lost.off_cpu + lost.asleep + lost.by_helpers >= _MIN_LOST_NS:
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


def _lost_between(first: _Reading, last: _Reading, helpers: Sequence[int]) -> LostTime:
    wall = last.time - first.time
    idle = max(0, wall - (last.cpu - first.cpu))
    # If it never slept, the CPU's clock also shows what a hypervisor took, which `waited` omits.
    off_cpu = idle if last.sleeps == first.sleeps else min(idle, last.waited - first.waited)
    asleep, preemptions = idle - off_cpu, last.turns - first.turns - (last.sleeps - first.sleeps)
    # Threads share a plan's work, so it loses at least their mean wait. It also loses all of its
    # owner's, since no other thread can start the next phase.
    mean = (off_cpu + sum([min(wall, waited) for waited in helpers])) // (1 + len(helpers))
    by_helpers = max(0, min(wall - asleep, mean) - off_cpu)
    return LostTime(first.time, last.time, off_cpu, asleep, max(1, preemptions), by_helpers)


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
