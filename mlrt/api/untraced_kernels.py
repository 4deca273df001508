"""Calls of users' kernels from code that was written to be traced, and runs as plain Python.

Traced code need not await an async kernel. Untraced, such a call gives a `KernelCoroutine`, which
runs when its value is used. Kernels that wait run where a program would run them.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mlrt.errors import DeadlineError, Error
from mlrt.execution.context import CallContext
from mlrt.runtime import untraced_deadline
from mlrt.runtime.engine import default_engine
from mlrt.values import call_sites
from mlrt.values.call_sites import CallSite
from mlrt.values.lazy_coroutine import AnyCoroutine, LazyCoroutine
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.call import Expired
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.runners import background
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import Task

# Checks and converts what a kernel's function returned, and gives the tuple of its results.
ResultChecker = Callable[[Any], Sequence[Any]]


def call_untraced(
    kernel: Kernel, invoke: Callable[[], Any], check: ResultChecker, site: CallSite
) -> Any:
    """Call a kernel's function by `invoke`, and give the caller what its code at `site` expects."""
    waits_on, use = kernel.effects.waits_on, site.use_of_result()
    if waits_on in ("trio", "asyncio"):
        coroutine = KernelCoroutine(kernel, invoke(), check)
        if use == call_sites.AWAITED:
            return coroutine.run_on_its_loop()
        is_discarded = use == call_sites.DISCARDED and not site.calls_a_routine()
        return coroutine.value() if is_discarded else coroutine
    if waits_on == "thread" and untraced_deadline.time_left() is not None:
        result = _run_blocking(kernel, invoke)  # On a thread, so that it can be abandoned.
    else:
        result = invoke()
    if use != call_sites.AWAITED or inspect.isawaitable(result) or site.calls_a_routine():
        return result
    return call_sites.ready(result)


class KernelCoroutine(LazyCoroutine):
    """The coroutine of an async kernel. If it is not awaited, it runs where a program would."""

    def __init__(self, kernel: Kernel, coroutine: AnyCoroutine, check: ResultChecker) -> None:
        def run(coroutine: AnyCoroutine) -> Any:
            results = check(_run_blocking(kernel, lambda: coroutine))
            return results[0] if len(results) == 1 else tuple(results) or None

        super().__init__(kernel.name, coroutine, run)
        self._kernel = kernel

    async def run_on_its_loop(self) -> Any:
        """Await the kernel: here, or in the background if the running loop is of the other kind."""
        if self.has_value() or running_library() in (None, self._kernel.effects.waits_on):
            return await self
        host, call = hosts.current(), _begin(self._kernel, lambda: self._coroutine)
        with contextlib.closing(self):  # It may be cancelled before it starts.
            await host.protect(host.run, call, None)
        return _outcome(self._kernel, call)


def running_library() -> str | None:
    """The async library whose task is running on this thread: "trio", "asyncio" or None."""
    import asyncio

    import trio

    if trio.lowlevel.in_trio_task():
        return "trio"
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return None
    return "asyncio"


def _begin(kernel: Kernel, function: Callable[[], Any]) -> CallContext:
    """Return a call that runs `function` as a task, in the place where `kernel` waits."""
    call = CallContext(default_engine())
    task = Task(call, function, contextvars.copy_context(), f"kernel {kernel.name}")

    def frame() -> Frame:
        assert kernel.effects.waits_on is not None
        yield start_task(task, kernel.effects.waits_on)
        return [task.signal]

    call.begin(frame())
    return call


def _outcome(kernel: Kernel, call: CallContext) -> Any:
    """Return what the task of a call from `_begin` returned, or raise what it raised."""
    results, error = call.outcome()
    if isinstance(error, Expired):
        raise DeadlineError(f"kernel {kernel.name} did not finish within mlrt.try_call's timeout")
    if error is not None or (error := results[0].error) is not None:
        raise error
    return results[0].value


@interrupts.protect
def _run_blocking(kernel: Kernel, function: Callable[[], Any]) -> Any:
    if background.on_background_loop():
        raise Error(f"using {kernel.name}'s result would block the loop that it needs: await it")
    call = _begin(kernel, function)
    on_thread.run(call, untraced_deadline.time_left(), waits=True)
    return _outcome(kernel, call)
