"""Worker threads under one budget.

A pool has `size` *seats*, and a thread does heavy work only while it holds one. The pool's own
threads take seats for queued jobs or to help with a kernel; a thread that is blocked in a call
may take one too, which saves it two hand-offs. Jobs run oldest call first, so that a burst of
calls finishes one by one and does not hold every call's intermediates at once.

The main thread enters only from code that `interrupts` protects.
"""

from __future__ import annotations

import contextvars
import ctypes
import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Stream
from mlrt_scheduler.stalls import KernelRun, Monitor
from mlrt_scheduler.trace import Mark

if TYPE_CHECKING:
    from mlrt_scheduler.call import Call

Result = TypeVar("Result")


class Job:
    """A stream that is about to do heavy work. It counts as its call's activity until done."""

    __slots__ = ("call", "stream")

    def __init__(self, call: Call, stream: Stream) -> None:
        self.call = call
        self.stream = stream


def start_detached(thread: threading.Thread) -> None:
    """On free-threaded Python, it would otherwise keep its starter's context variables for life."""
    contextvars.Context().run(thread.start)


class _Worker:
    def __init__(self, pool: Pool) -> None:
        self.work: Job | Callable[[], object] | None = None
        self.alarm = threading.Lock()  # Released once for each piece of work, and to end.
        self.alarm.acquire()
        self.thread = threading.Thread(
            target=self._serve, args=(pool,), name="mlrt-worker", daemon=True
        )
        start_detached(self.thread)

    def _serve(self, pool: Pool) -> None:
        while self.alarm.acquire() and self.work is not None:
            self._do(pool)

    def _do(self, pool: Pool) -> None:
        work, self.work = self.work, None
        if isinstance(work, Job):
            call = work.call
            pool.exchange(call, call.run_job(work), work, self)
            call.left()
        elif work is not None:
            work()
            pool.exchange(None, (), None, self)


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.demand = ctypes.c_int64()  # Nonzero while jobs wait. Native helpers poll it.
        self._order = itertools.count()
        self._closed = False
        self.reset()

    def reset(self) -> None:
        """Forget every thread and job, as the child of a fork must."""
        self._lock = threading.RLock()  # Not for re-entry, but a finalizer may run under it.
        self._seats: set[int] = set()  # Identities of the threads that hold one.
        self._queue: list[tuple[float, int, list[Job]]] = []
        self._queued: dict[Job, list[Job]] = {}
        self._idle: list[_Worker] = []
        self._workers: list[_Worker] = []
        self._kernels: dict[int, KernelRun] = {}  # Users' kernels that are running, by thread.
        self._monitor: Monitor | None = None
        self.demand.value = 0

    def holds_slot(self) -> bool:
        return threading.get_ident() in self._seats

    @property
    def busy(self) -> int:
        return len(self._seats)

    @property
    def queued(self) -> int:
        return len(self._queued)

    def has_started(self, job: Job) -> bool:
        return job not in self._queued

    def try_acquire_slot(self) -> bool:
        """Seat this thread, if one is free. `exchange` gives it up."""
        with self._lock:
            if free := len(self._seats) < self.size:
                self._seats.add(threading.get_ident())
            return free

    def release_slot(self) -> None:
        self.exchange(None, (), None)

    def submit(self, call: Call, streams: Sequence[Stream]) -> None:
        with self._lock:
            self._push(call, streams)
            self._dispatch()

    def exchange(
        self,
        call: Call | None,
        streams: Sequence[Stream],
        finished: Job | None,
        worker: _Worker | None = None,
    ) -> Job | None:
        """Queue `streams`, then keep or take a seat for the next job, or else give the seat up.

        A worker takes any job. A calling thread takes only a job of `call`, and gets it back.
        """
        me = threading.get_ident()
        with self._lock:
            if call is not None:
                self._push(call, streams)
                if finished is not None:
                    call.activity.discard(finished)
            job = self._front()
            self._seats.discard(me)
            if job is not None and len(self._seats) < self.size and (worker or job.call is call):
                self._seats.add(me)
                self._take(job)
            else:
                job = None
            if worker is not None:
                self._assign(worker, job)
            self._dispatch()
            return job

    def withdraw(self, call: Call) -> None:
        """For a stopped call's home: drop the jobs that have not started."""
        with self._lock:
            for job in call.activity.copy():
                if isinstance(job, Job) and job in self._queued:
                    self._queued.pop(job).clear()
                    call.activity.discard(job)
            self._dispatch()

    def lend(self, job: Callable[[], object], count: int) -> None:
        if len(self._seats) < self.size:
            self._lend(job, count)

    @interrupts.protect  # The shortest calls run kernels with no protection of their own.
    def _lend(self, job: Callable[[], object], count: int) -> None:
        with self._lock:
            # A caller with no seat is doing light work, but it computes all the same.
            for _ in range(min(count, self.size - len(self._seats) - (not self.holds_slot()))):
                self._wake(job)

    @interrupts.protect
    def run_protected(self, function: Callable[..., Result], *args: Any) -> Result:
        return function(*args)

    def run_kernel(
        self, call: Call, name: str, function: Callable[..., Result], *args: Any
    ) -> Result:
        """Run a user's plain kernel on this thread, where `stalls` can see it."""
        me, kernels = threading.get_ident(), self._kernels
        outer, kernels[me] = kernels.get(me), KernelRun(call, name)
        try:
            if self._queued:
                with self._lock:
                    self._watch()
            return interrupts.unprotected(function, *args)
        finally:
            if outer is None:
                del kernels[me]
            else:
                kernels[me] = outer

    def close(self) -> None:
        """End the threads. No call may be running."""
        with self._lock:
            self._closed = True
            self.demand.value = 1
            while self._idle:
                self._idle.pop().alarm.release()
        for worker in self._workers:
            worker.thread.join()
        if self._monitor is not None:
            self._monitor.close()

    def _push(self, call: Call, streams: Sequence[Stream]) -> None:
        for stream in () if call.stopped else streams:
            job = Job(call, stream)
            call.activity.add(job)
            if call.trace:
                call.trace.mark(Mark.QUEUED, stream)
            # The box is emptied when the job leaves, so that the heap keeps no tensor alive.
            self._queued[job] = box = [job]
            heapq.heappush(self._queue, (call.priority, next(self._order), box))

    def _front(self) -> Job | None:
        while self._queue:
            if box := self._queue[0][2]:
                return box[0]
            heapq.heappop(self._queue)
        return None

    def _take(self, job: Job) -> None:
        if job.call.trace:
            job.call.trace.mark(Mark.SEATED, job.stream)
        self._queued.pop(job).clear()

    def _dispatch(self) -> None:
        while (job := self._front()) is not None and len(self._seats) < self.size:
            self._wake(job)
        if job is not None and self._kernels:
            self._watch()
            self._relieve_stall()
        self.demand.value = len(self._queued) + self._closed

    def _assign(self, worker: _Worker, job: Job | None) -> None:
        if job is None and not self._closed:
            self._idle.append(worker)
        else:
            worker.work = job
            worker.alarm.release()

    def _wake(self, work: Job | Callable[[], object]) -> None:
        if not self._idle:
            self._idle.append(_Worker(self))
            self._workers += self._idle
        worker = self._idle.pop()
        assert worker.thread.ident is not None
        self._seats.add(worker.thread.ident)
        if isinstance(work, Job):
            self._take(work)
        worker.work = work
        worker.alarm.release()

    def _watch(self) -> None:
        """Jobs are queued behind a user's kernel, which might be waiting for one of them."""
        if self._monitor is None:
            monitor = Monitor(self._sample_kernels)
            start_detached(monitor.thread)
            self._monitor = monitor
        if not self._monitor.is_awake:
            self._monitor.wake()

    def _sample_kernels(self) -> None:
        with self._lock:
            assert self._monitor is not None
            self._monitor.is_awake = bool(self._queued)
            for thread, kernel in self._kernels.copy().items():
                if thread in self._seats:
                    kernel.sample(thread)
            self._dispatch()

    def _relieve_stall(self) -> None:
        """If every seat is stalled, start the oldest job that a holder may be waiting for."""
        holders = []
        for thread in self._seats:
            if (kernel := self._kernels.get(thread)) is None or not kernel.is_stalled:
                return
            holders.append(kernel)
        wanted = [job for job in self._queued if all(k.may_wait_for(job.call) for k in holders)]
        if wanted:
            assert self._monitor is not None
            self._monitor.report(holders[0].name)
            self._wake(min(wanted, key=lambda job: job.call.priority))
