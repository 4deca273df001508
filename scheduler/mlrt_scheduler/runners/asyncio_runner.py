"""Runs coroutines on an asyncio loop."""

from __future__ import annotations

import asyncio
from typing import Any

import attrs

from mlrt_scheduler import interrupts
from mlrt_scheduler.tasks import Task


@attrs.define(unsafe_hash=True)
class AsyncioRunner:
    _loop: asyncio.AbstractEventLoop  # Runners for one loop are equal.

    def start(self, task: Task) -> None:
        self._loop.call_soon_threadsafe(self._spawn, task)

    def _spawn(self, task: Task) -> None:
        async def run() -> tuple[Any, BaseException | None]:
            try:
                value = None if task.call.stopped else await task.function()
                return value, None
            except (SystemExit, KeyboardInterrupt) as error:  # asyncio would end the whole loop.
                if not task.is_awaited:
                    raise
                return None, error

        @interrupts.protect
        def finish(done: asyncio.Task[Any]) -> None:
            if done.cancelled():
                task.finish(None, RuntimeError("its asyncio task was cancelled"))
            elif done.exception():
                task.finish(None, done.exception())
            else:
                task.finish(*done.result())

        running = self._loop.create_task(run(), name=task.signal.description, context=task.context)
        running.add_done_callback(finish)
        task.interrupt = lambda: self._loop.call_soon_threadsafe(running.cancel)
