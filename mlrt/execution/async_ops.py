"""Frames for the ops that wait on something outside their stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.errors import QueueClosedError
from mlrt.execution import diagnostics
from mlrt.execution.context import CallContext
from mlrt.ir import control
from mlrt.ir.graph import Location
from mlrt.values.ownership import copy_value
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import queues, semaphores
from mlrt_scheduler.call import Call, Expired
from mlrt_scheduler.futures import PENDING, Frame, Future, Signal
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import Task


def forward(call: Call, promise: Future, future: Future) -> Frame:
    if future.value is PENDING:
        yield future
    call.fulfil(promise, future.value)


def user_kernel(
    kernel: Kernel, run: Callable[..., Any], cost: int, call: CallContext, *operands: Any
) -> Frame:
    place, resource = kernel.effects.waits_on, kernel.effects.resource
    held: list[semaphores.Permit] = []

    def release(permits: list[semaphores.Permit]) -> None:
        while permits:
            permits.pop().release()

    limits = [] if resource is None else [semaphores.resource(resource)]
    if place == "thread":
        limits.append(semaphores.blocking_threads())
        operands = tuple(map(copy_value, operands))  # It may outlive the borrowed inputs.
    try:
        for limit in limits:
            held.append(limit.request())
            if not held[-1].signal.done:
                yield held[-1].signal
        yield 0 if place else cost
        if place is None:
            return call.run_kernel(kernel.name, run, *operands)
        # From here the task holds the permits, until its function has really ended.
        on_exit, held = functools.partial(release, held), []
        task = Task(
            call,
            functools.partial(run, *operands),
            call.caller.copy(),
            f"kernel {kernel.name}",
            on_exit,
        )
        yield start_task(task, place)
        if task.signal.error is not None:
            raise task.signal.error
        return task.signal.value
    finally:
        release(held)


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
    """The attempt is a call of its own, so that it can be stopped alone."""
    from mlrt_scheduler.hosts import on_trio

    attempt = CallContext(call.services)
    attempt.caller, attempt.event_loops, attempt.heavy_ns = (
        call.caller,
        call.event_loops,
        call.heavy_ns,
    )
    attempt.program, attempt.priority = call.program, call.priority
    if call.trace:
        attempt.log_to(call.trace)
    attempt.begin(callee(attempt, depth, *operands))
    # The fallback starts as soon as the attempt stops, while its running kernels wind down.
    stopped = Signal("the function that try_call tries")
    attempt.on_stop = stopped.set

    async def home() -> None:
        await on_trio.run(attempt, None if timeout is None else on_trio.now() + timeout)

    call.children.add(attempt)
    task = Task(call, home, call.caller.copy(), "try_call", lambda: call.children.discard(attempt))
    start_task(task, "trio")
    yield stopped
    results, error = attempt.outcome()
    if error is None:
        return results
    if not isinstance(error, Exception):
        raise error
    if isinstance(error, Expired):
        call.services.fallbacks.timed_out(str(location), timeout)
    elif not call.stopped:  # Otherwise the attempt was only cancelled with its caller.
        call.services.fallbacks.failed(str(location), diagnostics.explain(error))
    del error
    return (yield fallback(call, depth, *operands))


def _enqueue(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    item = copy_value(
        operands.pop()
    )  # It may outlive the call, and so the inputs that it borrowed.
    if not (yield from call.services.find_queue(queue, capacity).put(item)):
        raise QueueClosedError(f"queue {queue!r} is closed")


def _dequeue(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    """With an operand, that is the result once the queue is closed and empty."""
    item = yield from call.services.find_queue(queue, capacity).get()
    if operands:
        return [operands[0], np.False_] if item is queues.CLOSED else [item, np.True_]
    if item is queues.CLOSED:
        raise QueueClosedError(f"queue {queue!r} is closed and empty")
    return [item]


def _close(
    call: CallContext, depth: int, operands: list[Any], *, queue: str, capacity: int | None
) -> Frame:
    yield 0
    call.services.find_queue(queue, capacity).close()


QUEUE_OPS: dict[object, Callable[..., Frame]] = {
    control.ENQUEUE: _enqueue,
    control.DEQUEUE: _dequeue,
    control.DEQUEUE_OR: _dequeue,
    control.CLOSE_QUEUE: _close,
}
