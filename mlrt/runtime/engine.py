"""`Engine`: the workers, queues and live calls of a runtime, and the paths that a call takes.

A call first tries the inline path. Failing that, it goes through `admit`, is run by its owner (the
calling thread or task), and goes through `dismiss`, after which `outputs` gives its outcome.

An engine has no event loop. `mlrt.Runtime` adds one, and the default runtime is a bare engine.
"""

from __future__ import annotations

import contextvars
import math
import os
import weakref
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from mlrt.errors import Error, InputError, OverloadedError, escape_controls
from mlrt.execution import diagnostics
from mlrt.execution.context import CallContext, InlineContext
from mlrt.execution.try_call_fallbacks import Fallbacks
from mlrt.ir import cells
from mlrt.option_checks import check_count, check_flag
from mlrt.runtime import untraced_deadline
from mlrt.runtime.call_log import CallLog, profilers
from mlrt.runtime.entry import Entry
from mlrt.runtime.host_futures import HostFuture, refuse_if_stuck
from mlrt.runtime.inline_call import deadline_error
from mlrt.runtime.streaming_call import StreamingCall
from mlrt_ops.cpu import llvm
from mlrt_ops.cpu.thread_pool import IntraOpPool
from mlrt_ops.host import blas
from mlrt_scheduler import cpu_limits, forks, hosts, interrupts
from mlrt_scheduler.call import Abandoned, Expired
from mlrt_scheduler.data_queue import Queue
from mlrt_scheduler.futures import Frame, Signal, Stream
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.pool import Job, Pool
from mlrt_scheduler.runners import background
from mlrt_scheduler.semaphores import ADMISSION, Permit, Semaphore
from mlrt_scheduler.urgency import Urgency

if TYPE_CHECKING:
    from mlrt.runtime.feedback import Feedback
    from mlrt.runtime.shedding import Shedder, Ticket
MAX_WORKERS = 4096  # More is surely a mistake, and would exhaust the system's threads.
DEFAULT_CAPACITY = 16  # Of a queue.


def worker_count(workers: int | None) -> int:
    """Return the option `workers`, checked. None means `MLRT_WORKERS`, or the usable CPUs."""
    if workers is not None:
        return check_count("workers", workers, 1, MAX_WORKERS)
    text = os.environ.get("MLRT_WORKERS", "").strip()
    if not text:
        return cpu_limits.usable_cpus()
    return check_count("MLRT_WORKERS", int(text) if text.isdecimal() else text, 1, MAX_WORKERS)


class Request(CallContext):
    """A call that a user made, and that runs under the scheduler."""

    __slots__ = ("entry", "arguments", "timeout", "permit", "began", "is_streaming", "ticket")

    entry: Entry
    arguments: Sequence[Any]
    timeout: float | None
    permit: Permit | None  # Its place among the calls in flight, if the engine limits those.
    began: float  # By `perf_counter`.
    is_streaming: bool  # Its outputs go to futures, one by one.
    ticket: Ticket | None  # Its place in the backlog, if the engine sheds load.

    def run_job(self, job: Job) -> list[Stream]:
        if self.ticket is not None and not self.service_s and (error := self.ticket.check_start()):
            self.stop(error)
        return super().run_job(job)


class Engine:
    """Runs calls on a pool of workers. The arguments are those of `mlrt.open_runtime`.

    Attributes:
        choose: Set by `mlrt.testing`. Given how many streams are ready, it picks the one to run.
        threads: The intra-op pool, through which one kernel uses several workers.
        calls: The live calls, in order of arrival. The values are unused.
        admission: Limits the calls in flight. None if there is no limit.
        shedder: Refuses calls that would be late. None if the engine sheds no load.
        queued_s: The sum of `queued_s` over the calls that have ended.
        on_call_end: If set, it is given each scheduled call as it ends, on its owner's thread.
    """

    def __init__(
        self,
        workers: int | None = None,
        max_in_flight: int | None = None,
        max_queued: int = 0,
        feedback: bool = False,
        shed: bool = False,
    ) -> None:
        self.pool = Pool(worker_count(workers))
        self.choose: Callable[[int], int] | None = None
        self.queues: dict[str, Queue] = {}
        self.closed = False
        self.on_call_end: Callable[[Request], None] | None = None
        self._sheds = check_flag("shed", shed)
        self._max_queued = check_count("max_queued", max_queued, 0)
        self._max_in_flight = (
            None if max_in_flight is None else check_count("max_in_flight", max_in_flight, 1)
        )
        if max_queued and max_in_flight is None:
            raise InputError("max_queued needs max_in_flight: without it, no call is ever queued")
        self.feedback: Feedback | None = None
        if feedback:
            from mlrt.runtime import feedback as feedback_module  # Slow to import, and seldom used.

            self.feedback = feedback_module.Feedback(lambda: self.choose is not None)
        self._reset()
        _engines.add(self)

    def _reset(self) -> None:
        """Set up the state that the child of a fork cannot inherit."""
        self.threads = IntraOpPool(self.pool)
        self.inline_context = InlineContext(self.threads)
        # Under a deadline, work of unknown size has to be cancellable.
        self.deadline_context = InlineContext(self.threads, unknown_work_ns=math.inf)
        self.fallbacks = Fallbacks()
        if self.feedback:
            self.feedback.reset()
        self.calls: dict[Request, None] = {}
        self.idle: Signal | None = None  # Set when the last call ends.
        limit = self._max_in_flight
        self.admission = None if limit is None else Semaphore(ADMISSION, limit)
        self.queued_s = 0.0
        self.shedder: Shedder | None = None
        if self._sheds:
            from mlrt.runtime import shedding  # Other runtimes start sooner without it.

            self.shedder = shedding.Shedder(self.pool, self.admission)

    def find_queue(self, name: str, capacity: int | None) -> Queue:
        """Return the queue `name`, creating it if new. Raises `InputError` on another capacity."""
        queue = self.queues.get(name)
        if queue is None:
            queue = self.queues.setdefault(name, Queue(name, capacity or DEFAULT_CAPACITY))
        if capacity not in (None, queue.capacity):
            raise InputError(
                f"queue {name!r} already exists, with capacity {queue.capacity}, not {capacity}"
            )
        return queue

    def observe(self, entry: Entry) -> tuple[Entry, CallLog | None]:
        """Return the code that a new call should run, and its log if anything is watching."""
        watchers = [profiler() for profiler in profilers.copy()]
        if self.feedback and not entry.is_placed:  # Launches have no costs to learn.
            entry, learner = self.feedback.choose(entry)
            watchers.append(learner)
        if not any(watchers):
            return entry, None
        return entry.with_logging(), CallLog(entry, self.pool.size, list(filter(None, watchers)))

    def run_sync(
        self, entry: Entry, args: Any, kwargs: Any, timeout: float | None, priority: int = 0
    ) -> dict[str, Any]:
        """Make a call, and block this thread until it ends."""
        arguments, has_futures = entry.bind(args, kwargs)
        log = None
        if profilers or self.feedback:
            entry, log = self.observe(entry)
            if log is not None:
                log.blocks, log.timeout = True, timeout
        if not (has_futures or self.closed or self.admission):
            results = entry.inline_path.try_run(entry.inline_form, self, arguments, timeout, log)
            if results is not None:
                if log is None:
                    return entry.named_outputs(results, arguments)
                return _inline_outputs(entry, results, arguments, log)
        if has_futures and timeout is None:
            for argument in arguments:
                if isinstance(argument, HostFuture):
                    refuse_if_stuck(argument, "`await program.run(...)`")
        waits = has_futures or entry.effects.waits
        if waits and background.on_background_loop():
            raise Error(
                "run_sync would block the loop that this call needs: use `await program.run(...)`"
            )
        return self._block_on(entry, arguments, timeout, priority, has_futures, log, waits)

    @interrupts.protect
    def _block_on(
        self,
        entry: Entry,
        arguments: Sequence[Any],
        timeout: float | None,
        priority: int,
        has_futures: bool,
        log: CallLog | None,
        waits: bool,
    ) -> dict[str, Any]:
        """Run a call under the scheduler, with this thread as its owner."""
        timeout = untraced_deadline.time_left(timeout)
        call = self.admit(entry, arguments, timeout, priority, has_futures, log)
        try:
            on_thread.run(call, timeout, waits)
        finally:
            self.dismiss(call)
        return self.outputs(call)

    async def run(
        self, entry: Entry, args: Any, kwargs: Any, timeout: float | None, priority: int = 0
    ) -> dict[str, Any]:
        """Make a call from a trio or asyncio task."""
        host = hosts.current()
        deadline = None if timeout is None else host.now() + timeout
        arguments, has_futures = entry.bind(args, kwargs)
        # An inline call has one checkpoint. One that writes has it first, and not once it is done.
        if writes := entry.effects.ordering_keys and entry.inline_form:
            await host.checkpoint()
        entry, log = self.observe(entry) if profilers or self.feedback else (entry, None)
        if log is not None:
            log.timeout = timeout
        # With `choose` set, `mlrt.testing` is exploring schedules, so the call needs the scheduler.
        is_scheduled = has_futures or self.closed or self.admission or self.choose
        if entry.inline_form and not (
            is_scheduled or (cells.any_written_on_device and entry.variables_to_fetch())
        ):
            path, form = entry.inline_path, entry.inline_form
            time_left = max(0, deadline - host.now()) if writes and deadline else timeout
            results = path.try_run(form, self, arguments, time_left, log, may_block=False)
            if results is not None:
                outputs = _inline_outputs(entry, results, arguments, log)
                if not writes:
                    await host.checkpoint()
                return outputs

        async def admit_and_run() -> Request:
            call = self.admit(entry, arguments, timeout, priority, has_futures, log)
            try:
                await host.run(call, deadline)
            finally:
                self.dismiss(call)
            return call

        return self.outputs(await host.protect(admit_and_run))

    def admit(
        self,
        entry: Entry,
        arguments: Sequence[Any],
        timeout: float | None,
        priority: int,
        has_futures: bool,
        log: CallLog | None,
        outputs: Sequence[Signal] | None = None,
    ) -> Request:
        """Register a new call, which its owner must then run and `dismiss`.

        `outputs`, if given, are the signals that receive the outputs as each is computed. Raises
        `OverloadedError` if the engine is full or sheds the call, and `Error` if it is closed.
        """
        call = Request(self)
        call.entry, call.arguments, call.timeout, call.permit = entry, arguments, timeout, None
        call.program, call.ticket = entry.signature, None
        call.began, call.is_streaming = perf_counter(), has_futures or outputs is not None
        if priority or timeout is not None:
            call.urgency = Urgency(-priority, math.inf if timeout is None else call.began + timeout)
        if entry.effects.user_code or entry.effects.waits:
            call.caller = contextvars.copy_context()
        if call.is_streaming:
            signals = [Signal(name) for name in entry.outputs] if outputs is None else outputs
            frame = StreamingCall(call, entry, signals).run(arguments)
        else:
            frame = entry.generator(call, 0, *arguments)
        if cells.any_written_on_device and (values := entry.variables_to_fetch()):
            frame = _run_after_fetching(call, values, frame)
        # A kernel's call runs in the kernel's slot, and its work is part of the kernel's.
        if self.shedder is not None and not self.pool.holds_slot():
            call.ticket = self.shedder.admit(call, entry, arguments, timeout)
            frame = call.ticket.before(entry, frame)
        if self.admission is not None:
            call.permit = self.admission.try_request(self._max_queued, call.urgency)
            if call.permit is None:
                self.dismiss(call)
                raise OverloadedError(
                    f"the runtime is full, with {self.admission.serving} calls in flight "
                    f"and {self.admission.waiting} queued"
                )
            if not call.permit.signal.done:
                frame = _run_after(call, call.permit.signal, frame)
        if log is not None:
            log.begin(arguments)
            call.log_to(log)
        call.begin(frame)
        self.calls[call] = None
        if self.closed:  # Checked last, so that a runtime that is closing sees every call.
            self.dismiss(call)
            raise Error("this runtime is closed: its `async with` block has ended")
        return call

    def dismiss(self, call: Request) -> None:
        """Forget a call that has ended, and give its place to the next."""
        if call.permit is not None:
            call.permit.release()
        if (ticket := call.ticket) is not None:
            call.ticket = None  # The ticket refers to the call.
            ticket.retire()
        if isinstance(call.trace, CallLog):
            call.trace.end(failed=not call.succeeded)
        if call in self.calls:
            del self.calls[call]
            self.queued_s += call.queued_s
            if self.on_call_end is not None:
                self.on_call_end(call)
        if self.idle is not None and not self.calls:
            self.idle.set()

    def outputs(self, call: Request) -> dict[str, Any]:
        """Return the outputs of a call that has ended, or raise its error."""
        results, error = call.outcome()
        if error is None:
            if call.is_streaming:
                return dict(zip(call.entry.outputs, results, strict=True))
            outputs = call.entry.named_outputs(results or (), call.arguments)
            if isinstance(call.trace, CallLog):
                call.trace.outputs_ready()
            return outputs
        name = escape_controls(call.entry.name)
        if isinstance(error, Expired):
            raise deadline_error(call.entry.name, call.timeout)
        if isinstance(error, Abandoned):
            raise Error(f"the call of @{name} was cancelled, because its runtime's block ended")
        raise diagnostics.explain(error)


def _inline_outputs(
    entry: Entry, results: Sequence[Any], arguments: Sequence[Any], log: CallLog | None
) -> dict[str, Any]:
    outputs = entry.named_outputs(results, arguments)
    if log is not None:
        log.end(failed=False)
    return outputs


def _run_after(call: Request, admitted: Signal, frame: Frame) -> Frame:
    try:
        yield admitted
    finally:
        call.charge(0, perf_counter() - call.began)
    return (yield frame)


def _run_after_fetching(call: Request, values: list[Any], frame: Frame) -> Frame:
    """Bring variables' values to the host on a thread. Reading one is otherwise light work."""
    from mlrt.execution import launches  # It imports JAX.

    yield from launches.to_host(call, 0, values)
    values.clear()
    return (yield frame)


# Ctrl-C may interrupt the built-in kernels, because some loop in Python for seconds.
interrupts.allow_in("mlrt_ops.kernels", library="numpy")

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()  # To reset in the child of a fork.
_default: Engine | None = None
_default_lock = forks.new_lock()
# Stands in for the default runtime inside `mlrt.testing`.
substitute: contextvars.ContextVar[Engine | None] = contextvars.ContextVar("mlrt", default=None)


def open_worker_counts() -> set[int]:
    """Return the numbers of workers of the runtimes that exist and are not closed."""
    return {engine.pool.size for engine in list(_engines) if not engine.closed}


def prepare_to_shed(entry: Entry) -> None:
    """If any open runtime sheds load, do now what the first call of `entry` there would have to."""
    if any(engine.shedder and not engine.closed for engine in list(_engines)):
        from mlrt.runtime import service_times

        service_times.work_of(entry)


def default_engine() -> Engine:
    """Return the engine for calls that name no runtime. The first such call creates it."""
    global _default
    if _default is None:
        with _default_lock:
            _default = _default or Engine()
    return _default


forks.wait_for(llvm.COMPILING)


@forks.in_child
def _reset_engines() -> None:
    """In the child of a fork, forget the parent's threads and calls, which were not copied."""
    blas.one_thread.after_fork()
    for engine in _engines:
        engine.pool.reset()
        engine._reset()
        for queue in engine.queues.values():
            queue.reset()
