"""A call whose home is a trio task, and async kernels that run on a trio loop."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import attrs
import trio

from mlrt_scheduler.call import Abandoned, Call, Expired, State
from mlrt_scheduler.deadlock_watch import Watch
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.tasks import EventLoops, Task

Result = TypeVar("Result")

now = trio.current_time
checkpoint = trio.lowlevel.checkpoint


@attrs.define(unsafe_hash=True)
class TrioRunner:
    """Starts system tasks: the call's home, not a nursery, is what waits for them."""

    _token: trio.lowlevel.TrioToken  # Runners for one loop are equal.

    def start(self, task: Task) -> None:
        self._token.run_sync_soon(self._spawn, task)

    def _spawn(self, task: Task) -> None:
        trio.lowlevel.spawn_system_task(
            self._run, task, name=task.signal.description, context=task.context
        )

    async def _run(self, task: Task) -> None:
        value = None
        try:
            with trio.CancelScope() as scope:
                task.interrupt = lambda: self._token.run_sync_soon(scope.cancel)
                if not task.call.stopped:
                    value = await task.function()
        except BaseException as error:
            task.finish(None, error)
        else:
            task.finish(value, None)


class _Bell:
    """Wakes one task from any thread. A ring before the wait is not lost."""

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._sleeper: trio.lowlevel.Task | None = None
        self._rung = False

    def ring(self) -> None:
        self._rung = True
        if self._sleeper is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._wake, idempotent=True)

    def _wake(self) -> None:
        sleeper, self._sleeper = self._sleeper, None
        if sleeper is not None:
            trio.lowlevel.reschedule(sleeper)

    async def wait(self, on_cancel: Callable[[], None] | None = None) -> None:
        """`on_cancel` runs inside `cancel()` itself, a turn of the loop before this task does."""

        def abort(raise_cancel: object) -> trio.lowlevel.Abort:
            self._sleeper = None
            if on_cancel is not None:
                on_cancel()
            return trio.lowlevel.Abort.SUCCEEDED

        self._sleeper = trio.lowlevel.current_task()
        if self._rung:
            self._sleeper = None
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_task_rescheduled(abort)
        self._rung = False


@trio.lowlevel.enable_ki_protection
async def run(call: Call, deadline: float | None) -> None:
    bell = _Bell()
    call.notify = bell.ring
    call.event_loops = call.event_loops or EventLoops(
        trio=TrioRunner(trio.lowlevel.current_trio_token())
    )
    deadline = math.inf if deadline is None else deadline

    def stop() -> None:
        call.stop(Expired() if now() >= deadline else Abandoned())

    state, watch = State.RUNNABLE, Watch(call)
    try:
        with trio.CancelScope(deadline=deadline):
            while state is not State.ENDED:
                if state is State.RUNNABLE:
                    await trio.lowlevel.checkpoint()
                elif (due := watch.due(now())) == math.inf:
                    await bell.wait(stop)
                else:
                    with trio.move_on_at(due) as nap:
                        await bell.wait(lambda: None if nap.cancel_called else stop())
                state = call.poll()
    finally:
        if state is not State.ENDED:
            stop()
            with trio.CancelScope(shield=True):
                while call.poll() is not State.ENDED:
                    await bell.wait()


@trio.lowlevel.enable_ki_protection
async def wait(signal: Signal, until: float = math.inf) -> None:
    bell = _Bell()
    signal.subscribe(bell.ring)
    try:
        with trio.move_on_at(until):
            await bell.wait()
    finally:
        signal.unsubscribe(bell.ring)


@trio.lowlevel.enable_ki_protection
async def protect(function: Callable[..., Awaitable[Result]], *args: Any) -> Result:
    return await function(*args)


@trio.lowlevel.enable_ki_protection
async def despite_cancellation(function: Callable[[], Awaitable[None]]) -> None:
    with trio.CancelScope(shield=True):
        await function()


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
