"""Drives a call whose owner is an asyncio task. This module implements `hosts.AsyncHost`."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from mlrt_scheduler import interrupts
from mlrt_scheduler.call import Call, Expired, State
from mlrt_scheduler.deadlock_watch import DeadlockWatch
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.runners.asyncio_runner import AsyncioRunner
from mlrt_scheduler.tasks import EventLoops

Result = TypeVar("Result")


def now() -> float:
    return asyncio.get_running_loop().time()


def clock() -> Callable[[], float]:
    return asyncio.get_running_loop().time


class _Wakeup:
    """Wakes one task from any thread. A notification that comes before the wait is not lost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sleeper: asyncio.Future[None] | None = None
        self._notified = False

    def notify(self) -> None:
        if self._notified:  # Waking the loop again would be another system call.
            return
        self._notified = True
        if self._sleeper is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, until: float = math.inf) -> None:
        self._sleeper = self._loop.create_future()
        timer = None if until == math.inf else self._loop.call_at(until, self._wake)
        try:
            await (asyncio.sleep(0) if self._notified else self._sleeper)
        finally:
            self._sleeper = None
            self._notified = False
            if timer is not None:
                timer.cancel()


async def run(call: Call, deadline: float | None) -> None:
    loop = asyncio.get_running_loop()
    wakeup = _Wakeup()
    call.notify = wakeup.notify
    call.event_loops = call.event_loops or EventLoops(asyncio=AsyncioRunner(loop))
    timer = None if deadline is None else loop.call_at(deadline, call.stop, Expired())
    state, watch = State.RUNNABLE, DeadlockWatch(call)

    async def poll_until_ended() -> None:
        nonlocal state
        while state is not State.ENDED:
            if state is State.RUNNABLE:
                await asyncio.sleep(0)
            else:
                await wakeup.wait(watch.check(now()))
            if deadline is not None and loop.time() >= deadline:
                call.stop(Expired())
            state = _protected_poll(call)

    try:
        await poll_until_ended()
    except GeneratorExit:  # The coroutine is being closed, and can wait no more.
        call.abandon()
        raise
    except BaseException:
        call.abandon()
        if (state := _protected_poll(call)) is not State.ENDED:
            await despite_cancellation(poll_until_ended)
        raise
    finally:
        if timer is not None:
            timer.cancel()


@interrupts.protect  # Only `asyncio.run` turns Ctrl-C into a cancellation, and only the first.
def _protected_poll(call: Call) -> State:
    return call.poll()


async def wait(signal: Signal, until: float = math.inf) -> None:
    wakeup = _Wakeup()
    signal.subscribe(wakeup.notify)
    try:
        await wakeup.wait(until)
    finally:
        signal.unsubscribe(wakeup.notify)


async def checkpoint() -> None:
    await asyncio.sleep(0)


def protect(function: Callable[..., Awaitable[Result]], *args: Any) -> Awaitable[Result]:
    return function(*args)  # `asyncio.run` turns Ctrl-C into a cancellation.


async def despite_cancellation(function: Callable[[], Awaitable[None]]) -> None:
    """Call `function` until it returns, and only then pass on a cancellation."""
    interruption = None
    # Unless it is told not to, anyio cancels again on each iteration of the loop, a busy wait.
    shield = getattr(sys.modules.get("anyio"), "CancelScope", None)
    with shield(shield=True) if shield else contextlib.nullcontext():
        while True:
            try:
                await function()
                break
            except asyncio.CancelledError as error:
                interruption = error
    if interruption is not None:
        raise interruption


class _Nursery:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Future[None]] = set()  # The loop holds tasks only weakly.

    def start_soon(self, function: Callable[[], Awaitable[None]], /) -> None:
        task = asyncio.ensure_future(function())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def join(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)


def start_detached(function: Callable[[], Awaitable[None]]) -> None:
    _detached.start_soon(function)


_detached = _Nursery()  # Never joined: it only keeps its tasks alive.


@contextlib.asynccontextmanager
async def open_nursery() -> AsyncIterator[_Nursery]:
    nursery = _Nursery()
    try:
        yield nursery
    finally:
        await despite_cancellation(nursery.join)
