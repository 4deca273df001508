"""Worker threads under one budget.

A pool has `size` *seats*, and a thread does heavy work only while it holds one. The pool's own
threads take seats for queued jobs or to help with a kernel; a thread that is blocked in a call
may take one too, which saves it two hand-offs. Jobs run oldest call first, so that a burst of
calls finishes one by one and does not hold every call's intermediates at once.

Ctrl-C can strike a calling thread in here, at any call or loop. So work changes hands in lines
that have neither, and `withdraw` copes with whatever else was left half done.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from mlrt_scheduler.futures import Stream
from mlrt_scheduler.trace import Mark

if TYPE_CHECKING:
    from mlrt_scheduler.call import Call

Method = TypeVar("Method", bound=Callable[..., Any])


class Job:
    """A stream that is about to do heavy work. It counts as its call's activity until done."""

    __slots__ = ("call", "stream", "worker")

    def __init__(self, call: Call, stream: Stream) -> None:
        self.call = call
        self.stream = stream
        self.worker: _Worker | None = None  # None while it is queued, or run by its call's home.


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


def _locked(method: Method) -> Method:
    """In Python 3.14, Ctrl-C can strike after `with` takes a lock and before it guards it."""

    @functools.wraps(method)
    def locked(pool: Pool, *arguments: Any) -> Any:
        try:
            with pool._lock:
                return method(pool, *arguments)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # As usual, this thread no longer holds it.
                pool._lock.release()
            raise

    return cast(Method, locked)


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.demand = ctypes.c_int64()  # Nonzero while jobs wait. Native helpers poll it.
        self._order = itertools.count()
        self._closed = False
        self.reset()

    def reset(self) -> None:
        """Forget every thread and job, as the child of a fork must."""
        self._lock = threading.RLock()  # Not for re-entry: it knows its owner.
        self._seats: set[int | None] = set()  # Identities of the threads that hold one.
        self._queue: list[tuple[float, int, list[Job]]] = []
        self._queued: dict[Job, list[Job]] = {}
        self._idle: list[_Worker] = []
        self._workers: list[_Worker] = []
        self.demand.value = 0

    def seated(self) -> bool:
        return threading.get_ident() in self._seats

    @property
    def busy(self) -> int:
        return len(self._seats)

    @property
    def queued(self) -> int:
        return len(self._queued)

    def has_started(self, job: Job) -> bool:
        return job not in self._queued

    @_locked
    def take_seat(self) -> bool:
        """Seat this thread, if one is free. `exchange` gives it up."""
        if free := len(self._seats) < self.size:
            self._seats.add(threading.get_ident())
        return free

    @_locked
    def submit(self, call: Call, streams: Sequence[Stream]) -> None:
        self._push(call, streams)
        self._dispatch()

    @_locked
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
        if call is not None:
            self._push(call, streams)
            if finished is not None:
                call.activity.discard(finished)
        job = self._front()
        self._seats.discard(me)
        if job is not None and len(self._seats) < self.size and (worker or job.call is call):
            self._seats.add(me)
            self._log_seated(job)
            self._unqueue(job)
            job.worker = worker
        else:
            job = None
        if worker is not None:
            self._assign(worker, job)
        self._dispatch()
        return job

    @_locked
    def withdraw(self, call: Call) -> None:
        """For a stopped call's home: drop the jobs that no worker has."""
        for job in call.activity.copy():
            if isinstance(job, Job) and job.worker is None:
                self._unqueue(job)
                call.activity.discard(job)
        self._dispatch()

    def lend(self, job: Callable[[], object], count: int) -> None:
        if len(self._seats) < self.size:
            self._lend(job, count)

    @_locked
    def _lend(self, job: Callable[[], object], count: int) -> None:
        # A caller with no seat is doing light work, but it computes all the same.
        for _ in range(min(count, self.size - len(self._seats) - (not self.seated()))):
            self._wake(job)

    def close(self) -> None:
        """End the threads. No call may be running."""
        with self._lock:
            self._closed = True
            self.demand.value = 1
            while self._idle:
                self._idle.pop().alarm.release()
        for worker in self._workers:
            worker.thread.join()

    def _push(self, call: Call, streams: Sequence[Stream]) -> None:
        for stream in () if call.stopped else streams:
            job = Job(call, stream)
            call.activity.add(job)
            if call.trace:
                call.trace.mark(Mark.QUEUED, stream)
            # The box is emptied on withdrawal, so that the heap keeps no tensor alive.
            self._queued[job] = box = [job]
            heapq.heappush(self._queue, (call.ticket, next(self._order), box))

    def _front(self) -> Job | None:
        while self._queue:
            if not (box := self._queue[0][2]):
                heapq.heappop(self._queue)
            elif box[0].worker is None:
                return box[0]
            else:
                self._unqueue(box[0])
        return None

    def _log_seated(self, job: Job) -> None:
        if job.call.trace:
            job.call.trace.mark(Mark.SEATED, job.stream)

    def _unqueue(self, job: Job) -> None:
        if job in self._queued:
            self._queued[job][:] = ()
            del self._queued[job]

    def _dispatch(self) -> None:
        while (job := self._front()) is not None and len(self._seats) < self.size:
            self._log_seated(job)
            self._wake(job)
        self.demand.value = len(self._queued) + self._closed

    def _assign(self, worker: _Worker, job: Job | None) -> None:
        if job is None and not self._closed:
            self._idle.append(worker)
        else:
            worker.work = job
            worker.alarm.release()

    def _wake(self, work: Job | Callable[[], object]) -> None:
        if not self._idle:
            self._idle += [_Worker(self)]
            self._workers += self._idle
        worker = self._idle[-1]
        seat, job = {worker.thread.ident}, work if isinstance(work, Job) else None
        del self._idle[-1]
        self._seats |= seat
        worker.work = work
        if job is not None:
            job.worker = worker
        worker.alarm.release()
