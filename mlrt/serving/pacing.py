"""Shares the event loop between the decoding and encoding of requests, and everything else.

That work holds the GIL, so a thread would not spare the loop, and could not be cancelled. It is
written as generators instead, which yield after each millisecond or so. The `Pacer` runs a few
milliseconds of their steps in each iteration of the loop, however many requests wait. Between
those, the loop accepts connections, answers health checks and fires timeouts.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Generator
from time import perf_counter
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Steps: TypeAlias = Generator[None, None, Result]

_SLICE_S = 0.003  # A new connection takes five iterations of the loop to get its answer.


class Pacer(threading.local):
    """Gives tasks turns on their event loop, in the order in which they ask.

    A mounted application may meet many loops: Starlette's `TestClient` makes one for each request.
    """

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._waiting = 0
        self._slice_end = 0.0
        self._loop_has_run = True  # Whether the loop has begun an iteration during this slice.

    async def run(self, steps: Steps[Result]) -> Result:
        """Run a generator to its end, and return its result."""
        try:
            await self.turn()
            while True:
                next(steps)
                if self._is_spent():
                    await self.turn()
        except StopIteration as finished:
            result: Result = finished.value
            return result

    async def turn(self) -> None:
        """Wait until the loop can spare the time for a step."""
        if not (self._waiting or self._is_spent()):
            return
        if not self._waiting:
            self._queue = asyncio.Lock()  # The last one may be bound to an earlier loop.
        self._waiting += 1
        try:
            async with self._queue:
                await asyncio.sleep(0)
        finally:
            self._waiting -= 1

    def _is_spent(self) -> bool:
        """Whether the loop is owed an iteration. If not, this may begin a new slice."""
        if (now := perf_counter()) < self._slice_end:
            return False
        if not self._loop_has_run:
            return True
        self._slice_end, self._loop_has_run = now + _SLICE_S, False
        asyncio.get_running_loop().call_soon(self._note_iteration)
        return False

    def _note_iteration(self) -> None:
        self._loop_has_run = True
