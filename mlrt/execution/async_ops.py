"""The ops that wait outside their stream: users' kernels, `try_call`, queues and `emit`.

Each is a frame: a generator that yields requests to the scheduler (see `mlrt_scheduler.call`).
Generated code passes the control ops its call, its nesting depth and a list of the operands.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import numpy as np

from mlrt.errors import QueueClosedError
from mlrt.eventlog.events import FellBack
from mlrt.execution import diagnostics
from mlrt.execution.context import CallContext
from mlrt.execution.variable_ops import COPY_BYTES_PER_NS
from mlrt.ir import control
from mlrt.ir.graph import Location
from mlrt.ir.item_structure import ItemBuilder
from mlrt.values.ownership import copy_for_user, copy_value, size_in_bytes
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import data_queue, semaphores
from mlrt_scheduler.call import Call, Expired
from mlrt_scheduler.futures import PENDING, Frame, Future, Signal
from mlrt_scheduler.policy import HEAVY_NS
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import Task


def forward(call: Call, promise: Future, future: Future) -> Frame:
    """Set `promise` to the value of `future`, once that has one."""
    if future.value is PENDING:
        yield future
    call.fulfil(promise, future.value)


def user_kernel(
    kernel: Kernel, run: Callable[..., Any], cost: int, call: CallContext, *operands: Any
) -> Frame:
    """Run a user's kernel that waits or that needs a resource, and return its results.

    A kernel that waits runs as a task, on an event loop or on a thread for blocking calls. Any
    other runs on this thread, after announcing its `cost` in nanoseconds.
    """
    waits_on, resource = kernel.effects.waits_on, kernel.effects.resource
    permits: list[semaphores.Permit] = []
    limits = [] if resource is None else [semaphores.resource(resource)]
    if waits_on == "thread":
        limits.append(semaphores.blocking_threads())
        operands = tuple(map(copy_value, operands))  # The thread may outlive the borrowed inputs.
    try:
        for limit in limits:
            permits.append(limit.request(call.urgency))
            if not permits[-1].signal.done:
                yield permits[-1].signal
        yield 0 if waits_on else cost
        if waits_on is None:
            return call.run_kernel(kernel.name, run, *operands)
        # The task takes over the permits, since its function may go on after a cancellation.
        on_exit, permits = functools.partial(_release_all, permits), []
        task = Task(
            call,
            functools.partial(run, *operands),
            call.caller.copy(),
            f"kernel {kernel.name}",
            on_exit,
        )
        yield start_task(task, waits_on)
        if task.signal.error is not None:
            raise task.signal.error
        return task.signal.value
    finally:
        _release_all(permits)


def _release_all(permits: list[semaphores.Permit]) -> None:
    while permits:
        permits.pop().release()


def try_call(
    call: CallContext,
    depth: int,
    operands: list[Any],
    callee: Callable[..., Frame],
    fallback: Callable[..., Frame],
    *,
    timeout: float | None,
    location: Location,
) -> Frame:
    """Return the results of `callee`, or those of `fallback` if it fails or times out.

    The attempt is a call of its own, so that it can be stopped without stopping `call`.
    """
    from mlrt_scheduler.hosts import on_trio  # Importing trio is slow, and few programs need it.

    attempt, start = _child_call(call), call.trace and perf_counter_ns()
    attempt.begin(callee(attempt, depth, *operands))
    # The fallback starts as soon as the attempt stops, while its running kernels wind down.
    stopped = Signal("the function that try_call tries")
    attempt.on_stop = stopped.set

    async def run_attempt() -> None:
        await on_trio.run(attempt, None if timeout is None else on_trio.now() + timeout)

    call.children.add(attempt)
    task = Task(
        call, run_attempt, call.caller.copy(), "try_call", lambda: call.children.discard(attempt)
    )
    start_task(task, "trio")
    yield stopped
    results, error = attempt.outcome()
    if error is None:
        return results
    if not isinstance(error, Exception):
        raise error
    fallbacks, cause = call.services.fallbacks, None
    if isinstance(error, Expired):
        cause = fallbacks.timed_out(str(location), timeout)
    elif not call.stopped:  # Otherwise the attempt was only cancelled with its caller.
        cause = fallbacks.failed(str(location), diagnostics.explain(error))
    if cause and call.trace:
        call.trace.log(FellBack("try_call", str(location), cause), start)
    del error  # This frame would keep it, and its traceback, alive during the fallback.
    return (yield fallback(call, depth, *operands))


def _child_call(parent: CallContext) -> CallContext:
    """Return a new call with the settings of `parent`, which logs to the same profile."""
    child = CallContext(parent.services)
    child.caller, child.event_loops, child.items = parent.caller, parent.event_loops, parent.items
    child.program, child.heavy_ns = parent.program, parent.heavy_ns
    child.urgency, child.seniority, child.works_for = parent.urgency, parent.seniority, [parent]
    child.sharers = parent.sharers.copy()
    if parent.trace:
        child.log_to(parent.trace)
    return child


def emit(call: CallContext, build: ItemBuilder, *operands: Any) -> Frame:
    """Hand a copy of the operands to the reader of `call.items`, waiting while it is behind."""
    assert call.items is not None
    if (copy_ns := sum(map(size_in_bytes, operands)) // COPY_BYTES_PER_NS) >= HEAVY_NS:
        yield copy_ns
    item = build(map(copy_for_user, operands))
    while (room := call.items.put(item, call)) is not None:
        yield room


def _enqueue(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    # The item is copied because it may outlive the call, whose inputs are only borrowed.
    item = copy_value(operands.pop())
    if not (yield from call.services.find_queue(queue, capacity).put(item)):
        raise QueueClosedError(f"queue {queue!r} is closed")


def _dequeue(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    """Run `dequeue`, or `dequeue_or` if there is an operand.

    `dequeue_or` returns an item and True, or its operand and False once the queue is closed and
    empty. `dequeue` then raises.
    """
    item = yield from call.services.find_queue(queue, capacity).get()
    if operands:
        return [operands[0], np.False_] if item is data_queue.CLOSED else [item, np.True_]
    if item is data_queue.CLOSED:
        raise QueueClosedError(f"queue {queue!r} is closed and empty")
    return [item]


def _close(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    yield 0  # A frame must be a generator. This announces no work.
    call.services.find_queue(queue, capacity).close()


QUEUE_OPS: dict[object, Callable[..., Frame]] = {
    control.ENQUEUE: _enqueue,
    control.DEQUEUE: _dequeue,
    control.DEQUEUE_OR: _dequeue,
    control.CLOSE_QUEUE: _close,
}
