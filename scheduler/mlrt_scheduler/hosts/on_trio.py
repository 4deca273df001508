"""Drives a call whose owner is a trio task. This module implements `hosts.AsyncHost`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import trio

from mlrt_scheduler.call import Abandoned, Call, Expired, State
from mlrt_scheduler.deadlock_watch import DeadlockWatch
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.runners.trio_runner import TrioRunner
from mlrt_scheduler.tasks import EventLoops

Result = TypeVar("Result")

now = trio.current_time
checkpoint = trio.lowlevel.checkpoint


def clock() -> Callable[[], float]:
    return trio.lowlevel.current_clock().current_time


class _Wakeup:
    """Wakes one task from any thread. A notification that comes before the wait is not lost."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._sleeper: trio.lowlevel.Task | None = None
        self._notified = False

    def notify(self) -> None:
        if self._notified:  # Waking the loop again would be another system call.
            return
        self._notified = True
        if self._sleeper is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._wake, idempotent=True)

    def _wake(self) -> None:
        sleeper, self._sleeper = self._sleeper, None
        if sleeper is not None:
            trio.lowlevel.reschedule(sleeper)

    async def wait(self, on_cancel: Callable[[], None] | None = None) -> None:
        """Sleep until notified.

        If the wait is cancelled, `on_cancel` runs inside the scope's `cancel()` itself, which is
        one iteration of the event loop before this task resumes.
        """

        def abort(raise_cancel: object) -> trio.lowlevel.Abort:
            self._sleeper = None
            if on_cancel is not None:
                on_cancel()
            return trio.lowlevel.Abort.SUCCEEDED

        self._sleeper = trio.lowlevel.current_task()
        if self._notified:
            self._sleeper = None
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_task_rescheduled(abort)
        self._notified = False


@trio.lowlevel.enable_ki_protection
async def run(call: Call, deadline: float | None) -> None:
    wakeup = _Wakeup()
    call.notify = wakeup.notify
    call.event_loops = call.event_loops or EventLoops(
        trio=TrioRunner(trio.lowlevel.current_trio_token())
    )
    deadline = math.inf if deadline is None else deadline

    def stop() -> None:
        call.stop(Expired() if now() >= deadline else Abandoned())

    state, watch = State.RUNNABLE, DeadlockWatch(call)
    try:
        with trio.CancelScope(deadline=deadline):
            while state is not State.ENDED:
                if state is State.RUNNABLE:
                    await trio.lowlevel.checkpoint()
                elif (next_check := watch.check(now())) == math.inf:
                    await wakeup.wait(stop)
                else:
                    with trio.move_on_at(next_check) as until_check:
                        await wakeup.wait(lambda: None if until_check.cancel_called else stop())
                state = call.poll()
    finally:
        if state is not State.ENDED:  # Cancelled or timed out: wait for the running kernels.
            stop()
            with trio.CancelScope(shield=True):
                while call.poll() is not State.ENDED:
                    await wakeup.wait()


@trio.lowlevel.enable_ki_protection
async def wait(signal: Signal, until: float = math.inf) -> None:
    wakeup = _Wakeup()
    signal.subscribe(wakeup.notify)
    try:
        with trio.move_on_at(until):
            await wakeup.wait()
    finally:
        signal.unsubscribe(wakeup.notify)


@trio.lowlevel.enable_ki_protection
async def protect(function: Callable[..., Awaitable[Result]], *args: Any) -> Result:
    return await function(*args)


@trio.lowlevel.enable_ki_protection
async def despite_cancellation(function: Callable[[], Awaitable[None]]) -> None:
    with trio.CancelScope(shield=True):
        await function()


def start_detached(function: Callable[[], Awaitable[None]]) -> None:
    trio.lowlevel.spawn_system_task(function)


@contextlib.asynccontextmanager
async def open_nursery() -> AsyncIterator[trio.Nursery]:
    raised = None
    async with trio.open_nursery() as nursery:
        try:
            yield nursery
        except BaseException as error:
            raised = error
    if raised is not None:
        raise raised
