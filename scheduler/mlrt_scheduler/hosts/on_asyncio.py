"""A call whose home is an asyncio task, and async kernels that run on an asyncio loop."""

from __future__ import annotations

import asyncio
import contextlib
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import attrs

from mlrt_scheduler import interrupts
from mlrt_scheduler.call import Call, Expired, State
from mlrt_scheduler.deadlock_watch import Watch
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.tasks import EventLoops, Task

Result = TypeVar("Result")


def now() -> float:
    return asyncio.get_running_loop().time()


@attrs.define(unsafe_hash=True)
class AsyncioRunner:
    _loop: asyncio.AbstractEventLoop  # Runners for one loop are equal.

    def start(self, task: Task) -> None:
        self._loop.call_soon_threadsafe(self._spawn, task)

    def _spawn(self, task: Task) -> None:
        async def run() -> tuple[Any, BaseException | None]:
            try:
                return None if task.call.stopped else await task.function(), None
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio would end the whole loop.
                if not task.is_awaited:
                    raise
                return None, error

        @interrupts.protect
        def finish(done: asyncio.Task[Any]) -> None:
            if done.cancelled():
                task.finish(None, RuntimeError("its asyncio task was cancelled"))
            else:
                task.finish(*((None, done.exception()) if done.exception() else done.result()))

        running = self._loop.create_task(run(), name=task.signal.description, context=task.context)
        running.add_done_callback(finish)
        task.interrupt = lambda: self._loop.call_soon_threadsafe(running.cancel)


class _Bell:
    """Wakes one task from any thread. A ring before the wait is not lost."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sleeper: asyncio.Future[None] | None = None
        self._rung = False

    def ring(self) -> None:
        self._rung = True
        if self._sleeper is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._sleeper is not None and not self._sleeper.done():
            self._sleeper.set_result(None)

    async def wait(self, until: float = math.inf) -> None:
        self._sleeper = self._loop.create_future()
        alarm = None if until == math.inf else self._loop.call_at(until, self._wake)
        try:
            await (asyncio.sleep(0) if self._rung else self._sleeper)
        finally:
            self._sleeper = None
            self._rung = False
            if alarm is not None:
                alarm.cancel()


async def run(call: Call, deadline: float | None) -> None:
    loop = asyncio.get_running_loop()
    bell = _Bell()
    call.notify = bell.ring
    call.event_loops = call.event_loops or EventLoops(asyncio=AsyncioRunner(loop))
    timer = None if deadline is None else loop.call_at(deadline, call.stop, Expired())
    state, watch = State.RUNNABLE, Watch(call)

    async def until_ended() -> None:
        nonlocal state
        while state is not State.ENDED:
            await (asyncio.sleep(0) if state is State.RUNNABLE else bell.wait(watch.due(now())))
            if deadline is not None and loop.time() >= deadline:
                call.stop(Expired())
            state = _poll(call)

    try:
        await until_ended()
    except GeneratorExit:  # The coroutine is being closed, and can wait no more.
        call.abandon()
        raise
    except BaseException:
        call.abandon()
        if (state := _poll(call)) is not State.ENDED:
            await despite_cancellation(until_ended)
        raise
    finally:
        if timer is not None:
            timer.cancel()


@interrupts.protect  # Only `asyncio.run` turns Ctrl-C into a cancellation, and only the first.
def _poll(call: Call) -> State:
    return call.poll()


async def wait(signal: Signal, until: float = math.inf) -> None:
    bell = _Bell()
    signal.subscribe(bell.ring)
    try:
        await bell.wait(until)
    finally:
        signal.unsubscribe(bell.ring)


async def checkpoint() -> None:
    await asyncio.sleep(0)


def protect(function: Callable[..., Awaitable[Result]], *args: Any) -> Awaitable[Result]:
    return function(*args)  # `asyncio.run` turns Ctrl-C into a cancellation.


async def despite_cancellation(function: Callable[[], Awaitable[None]]) -> None:
    """Call `function` until it returns, and only then pass on a cancellation."""
    interruption = None
    # Unless it is told not to, anyio cancels again on every turn of the loop, which spins a core.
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


@contextlib.asynccontextmanager
async def open_nursery() -> AsyncIterator[_Nursery]:
    nursery = _Nursery()
    try:
        yield nursery
    finally:
        await despite_cancellation(nursery.join)
