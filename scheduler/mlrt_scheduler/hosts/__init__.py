"""The homes of a call: a blocked thread, a trio task, or an asyncio task.

Each polls the call until it ends, and never leaves before, even when cancelled: running kernels
hold the caller's inputs. The modules load on demand, since trio and asyncio import slowly.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from mlrt_scheduler import interrupts
from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Signal

Result = TypeVar("Result")


class Nursery(Protocol):
    def start_soon(self, function: Callable[[], Awaitable[None]], /) -> None: ...


class AsyncHost(Protocol):
    def now(self) -> float: ...

    async def run(self, call: Call, deadline: float | None) -> None: ...

    async def wait(self, signal: Signal, until: float = ...) -> None: ...

    async def checkpoint(self) -> None: ...

    def protect(self, function: Callable[..., Awaitable[Result]], *args: Any) -> Awaitable[Result]:
        """Await `function(*args)`, which the library's Ctrl-C reaches only where it waits."""

    async def despite_cancellation(self, function: Callable[[], Awaitable[None]]) -> None: ...

    def open_nursery(self) -> AbstractAsyncContextManager[Nursery]:
        """It only waits for its tasks. The block's own exception comes out unwrapped."""


def current() -> AsyncHost:
    """The host for the running task."""
    trio = sys.modules.get("trio")
    # Another thread may be halfway through importing trio; then this is no trio task.
    in_task = getattr(getattr(trio, "lowlevel", None), "in_trio_task", None)
    return _trio_host() if in_task is not None and in_task() else _asyncio_host()


# These are protected because Ctrl-C inside an import can leave Python's import lock held.
@functools.cache
@interrupts.protect
def _trio_host() -> AsyncHost:
    from mlrt_scheduler.hosts import on_trio

    return on_trio


@functools.cache
@interrupts.protect
def _asyncio_host() -> AsyncHost:
    from mlrt_scheduler.hosts import on_asyncio

    return on_asyncio
