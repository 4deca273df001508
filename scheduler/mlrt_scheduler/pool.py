"""The worker threads of one runtime, which share one compute budget.

A pool has `size` *worker slots*, and a thread does heavy work only while it holds one. The pool's
own threads take slots to run queued jobs, or to help with one kernel. A thread that is blocked in a
call may take a slot too. `policy.SlotTable` decides which job starts next; this module adds the
threads and the lock.

A job gives way to a more urgent one in either of two ways. Between kernels, its stream just becomes
a new job. Inside a kernel, it is *suspended*: its thread hands over the slot and sleeps, with all
its state, until the job is first in the queue again.

A Ctrl-C inside a method of the pool could leave its lock or a slot held. So the main thread must
call these methods only with Ctrl-C deferred, under `interrupts.protect`.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import queue
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Protocol, TypeVar

from mlrt_scheduler import interrupts
from mlrt_scheduler.futures import Stream
from mlrt_scheduler.policy import GiveWay, SlotTable
from mlrt_scheduler.stalls import KernelRun, Monitor
from mlrt_scheduler.trace import Mark, Trace
from mlrt_scheduler.urgency import Urgency

Result = TypeVar("Result")

# Each suspended job keeps a thread and its buffers. At this limit, kernels run to their end.
MAX_SUSPENDED_PER_SLOT = 16


class JobSource(Protocol):
    """The part of a `Call` that the pool uses. `Call` documents these members."""

    program: object
    urgency: Urgency
    seniority: float
    stopped: bool
    trace: Trace | None
    activity: set[Any]
    kernel_times: dict[str, float] | None

    def run_job(self, job: Job) -> list[Stream]: ...

    def ask_to_give_way(self, request: GiveWay) -> None: ...

    def charge(self, service_s: float, queued_s: float) -> None: ...

    def job_finished(self) -> None: ...


class Job:
    """A request to run one stream's heavy work on a thread that holds a worker slot.

    From when it is queued until it finishes, a job is in its call's `activity`: the set of work
    in progress that the call waits for before it ends.
    """

    __slots__ = ("call", "stream", "queued_at", "started_at", "wakeups")
    needs_worker = True  # Unlike most tasks.

    def __init__(self, call: JobSource, stream: Stream) -> None:
        self.call = call
        self.stream = stream
        self.queued_at = 0.0  # By `perf_counter`.
        self.started_at = 0.0  # By the pool's service clock.
        self.wakeups: queue.SimpleQueue[None] | None = None  # Only while it is suspended.

    def wake(self) -> None:
        """Wake the job's thread, if it is suspended. A signal handler may call this."""
        if (wakeups := self.wakeups) is not None:
            wakeups.put(None)


class RunningJob(NamedTuple):
    """A snapshot of a job that holds a slot."""

    call: Any
    service_s: float  # Its worker time so far.
    kernel_left_s: float  # Until the user's kernel that it is in ends, and it can give way.


def start_detached(thread: threading.Thread) -> None:
    """Start `thread` in an empty context.

    On free-threaded Python, a thread otherwise keeps its starter's context variables for life.
    """
    contextvars.Context().run(thread.start)


class _Worker:
    """A thread that sleeps until it is assigned a job, or a function that helps with a kernel."""

    def __init__(self, pool: Pool) -> None:
        self._work: Job | Callable[[], object] | None = None
        self._wakeup = threading.Lock()  # Released once for each assignment.
        self._wakeup.acquire()
        self.thread = threading.Thread(
            target=self._serve, args=(pool,), name="mlrt-worker", daemon=True
        )
        start_detached(self.thread)

    def assign(self, work: Job | Callable[[], object] | None) -> None:
        """Wake the thread to run `work`. None ends the thread."""
        self._work = work
        self._wakeup.release()

    def _serve(self, pool: Pool) -> None:
        while self._wakeup.acquire() and self._work is not None:
            self._run_work(pool)

    def _run_work(self, pool: Pool) -> None:
        """Run the assigned job or helper, and then ask the pool for the next job.

        This is a separate function so that no local keeps a call alive while the thread sleeps.
        """
        work, self._work = self._work, None
        if isinstance(work, Job):
            call = work.call
            pool.exchange(call, call.run_job(work), work, self)
            call.job_finished()
        elif work is not None:
            work()
            pool.exchange(call=None, streams=(), finished=None, worker=self)


class Pool:
    """Runs jobs on at most `size` threads at a time. Threads start when they are first needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Nonzero while jobs wait or the pool is closing. Helpers poll it, also from native code,
        # to know when to give their slots back.
        self.demand = ctypes.c_int64()
        self._closed = False
        self.reset()

    def reset(self) -> None:
        """Forget every thread and job, as the child of a fork must."""
        self._lock = threading.RLock()  # Re-entrant only because a finalizer may run under it.
        self._slots: SlotTable[Job] = SlotTable(self.size)
        self._running: dict[int, Job] = {}  # By thread. The other holders of slots have no job.
        self._suspended: dict[Job, int] = {}  # Each with its thread. They are queued too.
        self._asked: dict[JobSource, GiveWay] = {}  # The calls that are to give way.
        # The service clock gives each running job an equal share of all the slots that are held, so
        # it charges a job for its helpers too.
        self._now = self._service_clock = 0.0
        self._idle: list[_Worker] = []
        self._workers: list[_Worker] = []
        self._kernels: dict[int, KernelRun] = {}  # Users' kernels that are running, by thread.
        self._monitor: Monitor | None = None
        self.demand.value = 0

    def holds_slot(self) -> bool:
        """Whether the current thread holds a worker slot."""
        return threading.get_ident() in self._slots.holders

    @property
    def busy(self) -> int:
        """How many slots are held."""
        return len(self._slots.holders)

    @property
    def queued(self) -> int:
        """How many jobs wait for a slot."""
        return len(self._slots.queued)

    def has_started(self, job: Job) -> bool:
        return job not in self._slots.queued

    def running_jobs(self) -> list[RunningJob]:
        with self._lock:
            self._tick()
            return [
                RunningJob(
                    job.call,
                    self._service_clock - job.started_at,
                    kernel.time_left_s(self._now) if (kernel := self._kernels.get(thread)) else 0,
                )
                for thread, job in self._running.items()
            ]

    def try_acquire_slot(self) -> bool:
        """Give the current thread a slot, if one is free. `release_slot` gives it back."""
        with self._lock:
            holders = self._slots.holders
            if is_free := len(holders) < self.size:
                holders.add(threading.get_ident())
            return is_free

    def release_slot(self) -> None:
        with self._lock:
            self._tick()
            self._slots.holders.discard(threading.get_ident())
            self._dispatch()

    def submit(self, call: JobSource, streams: Sequence[Stream]) -> None:
        """Queue a job for each of `streams`, for the pool's own threads to run."""
        with self._lock:
            self._tick()
            self._push(call, streams)
            self._dispatch()

    def exchange(
        self,
        call: JobSource | None,
        streams: Sequence[Stream],
        finished: Job | None,
        worker: _Worker | None = None,
    ) -> Job | None:
        """Queue `streams` of `call`, retire `finished`, and take the next job for this thread.

        One of the pool's threads passes itself as `worker`, and may take a job of any call. With
        no `worker`, this thread is the owner of `call` (the thread that made the call), and takes
        only that call's jobs.

        Returns the next job, and the thread then holds a slot. If there is no job to take, returns
        None, and the thread holds no slot.
        """
        thread = threading.get_ident()

        def accepts(job: Job) -> bool:
            return job not in self._suspended and (worker is not None or job.call is call)

        with self._lock:
            self._tick()
            if call is not None:
                self._push(call, streams)
                if finished is not None:
                    self._note_stop(thread)
                    call.activity.discard(finished)
            if (job := self._slots.exchange(thread, accepts)) is not None:
                self._note_start(job, thread)
            if worker is not None:
                if job is None and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.assign(job)
            self._dispatch()
            return job

    def give_way(self) -> None:
        """Suspend the current thread's job for as long as a more urgent one needs its slot.

        If the job's call stops meanwhile, this returns without a slot, for the kernel to unwind.
        """
        if (job := self._running.get(threading.get_ident())) is not None:
            self._suspend(job)

    def _suspend(self, job: Job) -> None:
        thread, call = threading.get_ident(), job.call
        with self._lock:
            self._tick()
            if self._request_for(call) is not GiveWay.NOW or thread in self._kernels:
                self._dispatch()
                return
            wakeups = job.wakeups = queue.SimpleQueue()
            self._note_stop(thread)
            self._slots.holders.discard(thread)
            self._suspended[job] = thread
            self._enqueue(job)
            self._dispatch()
        while job in self._suspended and not call.stopped:
            with contextlib.suppress(queue.Empty):
                wakeups.get(timeout=interrupts.MAX_SLEEP_S)
        with self._lock:
            job.wakeups = None
            if self._suspended.pop(job, None) is not None:
                self._tick()
                self._drop(job)
                self._dispatch()
        if call.trace:
            call.trace.mark(Mark.RUNS, job.stream)

    def withdraw(self, call: JobSource) -> None:
        """Drop the jobs of a stopped call that have not started. Only its owner may do this."""
        with self._lock:
            self._tick()
            for job in call.activity.copy():
                if job in self._slots.queued and job not in self._suspended:
                    self._drop(job)
                    call.activity.discard(job)
            self._dispatch()

    def lend(self, helper: Callable[[], object], count: int) -> None:
        """Run `helper` on up to `count` workers, as far as slots are free. This does not wait."""
        if len(self._slots.holders) < self.size:
            self._lend(helper, count)

    # Very short calls skip the scheduler, so their kernels get here without Ctrl-C deferred.
    @interrupts.protect
    def _lend(self, helper: Callable[[], object], count: int) -> None:
        with self._lock:
            self._tick()
            free = self.size - len(self._slots.holders)
            if not self.holds_slot():  # The caller is doing light work, but it uses a core too.
                free -= 1
            for _ in range(min(count, free)):
                self._start_on_worker(helper)

    @interrupts.protect
    def run_protected(self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` with Ctrl-C deferred, for packages that cannot import `interrupts`."""
        return function(*args)

    def run_kernel(
        self, call: JobSource, name: str, function: Callable[..., Result], *args: Any
    ) -> Result:
        """Run a user's plain kernel on this thread, and watch it for stalls (see `stalls`)."""
        thread, kernels = threading.get_ident(), self._kernels
        outer, kernels[thread] = kernels.get(thread), KernelRun(call, name)
        try:
            if self._slots.queued:
                with self._lock:
                    self._wake_monitor()
            return interrupts.unprotected(function, *args)
        finally:
            if call.kernel_times is not None:
                call.kernel_times[name] = perf_counter() - kernels[thread].began
            if outer is None:
                del kernels[thread]
            else:
                kernels[thread] = outer

    def close(self) -> None:
        """End the threads. No call may be running."""
        with self._lock:
            self._closed = True
            self.demand.value = 1
            while self._idle:
                self._idle.pop().assign(None)
        for worker in self._workers:
            worker.thread.join()
        if self._monitor is not None:
            self._monitor.close()

    # The methods below need the lock to be held, except `_sample_kernels`, which takes it.

    def _tick(self) -> None:
        """Bring the clocks up to date, before the queue or the slots change."""
        now = perf_counter()
        if self._running:
            slots_per_job = len(self._slots.holders) / len(self._running)
            self._service_clock += (now - self._now) * slots_per_job
        self._now = now
        self._slots.advance(now)

    def _push(self, call: JobSource, streams: Sequence[Stream]) -> None:
        if call.stopped:
            return
        for stream in streams:
            job = Job(call, stream)
            call.activity.add(job)
            self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        call, job.queued_at = job.call, self._now
        if call.trace:
            call.trace.mark(Mark.QUEUED, job.stream)
        self._slots.push(job, call.seniority, call.urgency)

    def _drop(self, job: Job) -> None:
        """Take the job of a stopped call off the queue."""
        self._slots.remove(job)
        job.call.charge(0, self._now - job.queued_at)

    def _note_start(self, job: Job, thread: int) -> None:
        """Record that `thread` has been given a slot for `job`."""
        self._running[thread], job.started_at = job, self._service_clock
        job.call.charge(0, self._now - job.queued_at)
        if job.call.trace:
            job.call.trace.mark(Mark.GOT_SLOT, job.stream)

    def _note_stop(self, thread: int) -> None:
        """Charge the job of `thread` to its call. There is none if it stopped while suspended."""
        if (job := self._running.pop(thread, None)) is not None:
            job.call.charge(self._service_clock - job.started_at, 0)

    def _dispatch(self) -> None:
        """Start queued jobs on workers, for as long as slots are free."""
        slots = self._slots
        while (job := slots.next_job()) is not None:
            self._start(job)
        if slots.queued and self._kernels:
            self._wake_monitor()
            self._relieve_stall()
        if slots.queued or self._asked:
            self._ask_to_give_way()
        self.demand.value = len(slots.queued) + self._closed

    def _request_for(self, call: JobSource) -> GiveWay:
        request = self._slots.should_give_way(call.urgency)
        if request and len(self._suspended) >= MAX_SUSPENDED_PER_SLOT * self.size:
            return GiveWay.SOON
        return request

    def _ask_to_give_way(self) -> None:
        """Ask every call that a queued job outranks, since any one of them may be slow to stop."""
        calls = [job.call for job in self._running.values()]
        asked = {call: request for call in calls if (request := self._request_for(call))}
        if asked != self._asked:
            for call in self._asked.keys() | asked.keys():
                call.ask_to_give_way(asked.get(call, GiveWay.NO))
            self._asked = asked

    def _start(self, job: Job) -> None:
        """Give `job` a slot: on its own thread if it is suspended, and otherwise on a worker."""
        if (thread := self._suspended.pop(job, None)) is None:
            self._start_on_worker(job)
        else:
            self._slots.start(job, thread)
            self._note_start(job, thread)
            job.wake()

    def _start_on_worker(self, work: Job | Callable[[], object]) -> None:
        """Give a slot and `work` to an idle worker, or to a new one."""
        if not self._idle:
            self._idle.append(_Worker(self))
            self._workers += self._idle  # `_idle` holds only the new worker.
        worker = self._idle.pop()
        assert worker.thread.ident is not None
        if isinstance(work, Job):
            self._slots.start(work, worker.thread.ident)
            self._note_start(work, worker.thread.ident)
        else:
            self._slots.holders.add(worker.thread.ident)
        worker.assign(work)

    def _wake_monitor(self) -> None:
        """Begin to sample: jobs are queued behind a user's kernel, which might wait for them."""
        if self._monitor is None:
            monitor = Monitor(self._sample_kernels)
            start_detached(monitor.thread)
            self._monitor = monitor
        if not self._monitor.is_awake:
            self._monitor.wake()

    def _sample_kernels(self) -> None:
        """Check each user's kernel that holds a slot for a stall. The monitor calls this."""
        with self._lock:
            assert self._monitor is not None
            self._tick()
            self._monitor.is_awake = bool(self._slots.queued)
            for thread, kernel in self._kernels.copy().items():
                if thread in self._slots.holders:
                    kernel.sample(thread)
            self._dispatch()

    def _relieve_stall(self) -> None:
        """Start one extra job if every slot is held by a user's kernel that has stalled.

        Those kernels may be blocked on a queued job, which would never get a slot. Of the jobs
        that all of them may be waiting for, the oldest starts, in a slot beyond the pool's size.
        """
        stalled = []
        for thread in self._slots.holders:
            if (kernel := self._kernels.get(thread)) is None or not kernel.is_stalled:
                return
            stalled.append(kernel)
        candidates = [
            job
            for job in self._slots.queued
            # A suspended job may be making a plan that a kernel's own call needs.
            if job in self._suspended or all(kernel.may_wait_for(job.call) for kernel in stalled)
        ]
        if candidates:
            assert self._monitor is not None
            self._monitor.report(stalled[0].name)
            self._start(min(candidates, key=lambda job: job.call.seniority))
