"""Hosts, which drive a call from its owner: a blocked thread, a trio task, or an asyncio task.

A host polls the call until it ends. It never returns sooner, even when cancelled, because running
kernels hold the caller's inputs. The async hosts load on demand: trio and asyncio import slowly.

The glossary in docs/architecture.md defines the project's terms, such as *owner*.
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
    """The interface to an async library, which the modules `on_trio` and `on_asyncio` implement."""

    def now(self) -> float:
        """Return the time on the event loop's clock, which all deadlines here use."""

    def clock(self) -> Callable[[], float]:
        """Return a function like `now` for the running event loop, which any thread may call."""

    async def run(self, call: Call, deadline: float | None) -> None:
        """Poll `call` until it has ended. The deadline, or a cancellation, stops the call."""

    async def wait(self, signal: Signal, until: float = ...) -> None:
        """Wait until `signal` is set, or until the time `until`."""

    async def checkpoint(self) -> None:
        """Let other tasks run, and raise any pending cancellation."""

    def protect(self, function: Callable[..., Awaitable[Result]], *args: Any) -> Awaitable[Result]:
        """Await `function(*args)`, letting the library deliver Ctrl-C only at its awaits."""

    async def despite_cancellation(self, function: Callable[[], Awaitable[None]]) -> None:
        """Await `function()` to its end, even if the task is cancelled."""

    def start_detached(self, function: Callable[[], Awaitable[None]]) -> None:
        """Start `function()` as a task that no nursery or cancel scope holds. It must not raise.

        Unlike a nursery, this is safe in an async generator that yields while the task runs.
        """

    def open_nursery(self) -> AbstractAsyncContextManager[Nursery]:
        """Open a nursery that only waits for its tasks. The block's exception is not wrapped."""


def current() -> AsyncHost:
    """Return the host for the running task."""
    trio = sys.modules.get("trio")
    # Another thread may be halfway through importing trio; then this is no trio task.
    in_task = getattr(getattr(trio, "lowlevel", None), "in_trio_task", None)
    return _trio_host() if in_task is not None and in_task() else _asyncio_host()


# The two imports are protected, because Ctrl-C inside one can leave Python's import lock held.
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
