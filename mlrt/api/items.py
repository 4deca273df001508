"""`AsyncItems` and `Items`: what the blocks of `stream` and `stream_sync` read a call through."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, TypeAlias

from mlrt.execution.item_buffer import END
from mlrt.runtime.emitting_call import EmittingCall
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread

# Turns a call's outputs into its result. None if they are the result.
_BuildResult: TypeAlias = Callable[[dict[str, Any]], Any] | None


class _Reader:
    def __init__(self, call: EmittingCall, build_result: _BuildResult) -> None:
        self._call, self._build_result = call, build_result

    def _result(self) -> Any:
        outputs = self._call.outputs()
        return outputs if self._build_result is None else self._build_result(outputs)


class AsyncItems(_Reader):
    """An async iterator over the items that one call emits. Get one from `Runnable.stream`.

    If the call fails, the iterator raises its error after the items that were emitted before it.
    A read that is cancelled has taken no item, and leaves the call running.

    Example:
        >>> import asyncio
        >>> @mlrt.function
        ... def total(x):
        ...     mlrt.map(mlrt.emit, x)
        ...     return x.sum()
        >>> async def main():
        ...     async with total.stream(np.array([3, 4])) as items:
        ...         print([int(item) async for item in items], await items.result())
        >>> asyncio.run(main())
        [3, 4] 7
    """

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        host = hosts.current()
        if (item := await host.protect(self._take, host)) is END:
            self._call.outputs()  # Raises the call's error.
            raise StopAsyncIteration
        return item

    async def result(self) -> Any:
        """Wait for the call to end, and drop any items that have not been read.

        Returns:
            What `run` returns. After the block, it is there only if the items were read to the end.

        Raises:
            Error: The call failed, or the end of the block cancelled it.
        """
        self._call.skip_items()
        await hosts.current().wait(self._call.ended)
        return self._result()

    async def _take(self, host: hosts.AsyncHost) -> Any:
        await host.checkpoint()  # First, since a cancellation at the end would lose the item.
        while type(item := self._call.take()) is Signal:
            await host.wait(item)
        return item


class Items(_Reader):
    """An iterator over the items that one call emits. Get one from `Runnable.stream_sync`.

    If the call fails, the iterator raises its error after the items that were emitted before it.

    Example:
        >>> @mlrt.function
        ... def total(x):
        ...     mlrt.map(mlrt.emit, x)
        ...     return x.sum()
        >>> with total.stream_sync(np.array([3, 4])) as items:
        ...     print([int(item) for item in items], items.result())
        [3, 4] 7
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while type(item := self._take()) is Signal:
            on_thread.wait(item, None)
        if item is END:
            self._call.outputs()  # Raises the call's error.
            raise StopIteration
        return item

    def result(self) -> Any:
        """Block until the call ends, and drop any items that have not been read.

        Returns:
            What `run_sync` returns. After the block, it is there only if the items were read to
            the end.

        Raises:
            Error: The call failed, or the end of the block cancelled it.
        """
        interrupts.protect(self._call.skip_items)()
        on_thread.wait(self._call.ended, None)
        return self._result()

    @interrupts.protect
    def _take(self) -> Any:
        return self._call.take()


# The rest is for mlrt's other modules, and is not public.


@contextlib.asynccontextmanager
async def open_items(call: EmittingCall, build_result: _BuildResult) -> AsyncIterator[AsyncItems]:
    """Run `call` for the length of an `async with` block."""
    host = hosts.current()
    try:
        call.start_as_task(host)
        yield AsyncItems(call, build_result)
    finally:
        call.leave()
        if not call.ended.done:
            await host.despite_cancellation(functools.partial(host.wait, call.ended))
        call.raise_unseen_exit()


@contextlib.contextmanager
def open_items_sync(call: EmittingCall, build_result: _BuildResult) -> Iterator[Items]:
    """Run `call` for the length of a `with` block."""
    try:
        try:
            call.start_as_thread()
            yield Items(call, build_result)
        finally:
            call.leave()
    finally:
        call.leave()  # Again, since Ctrl-C may have come just before the first was protected.
        on_thread.wait(call.ended, None)  # Ctrl-C here gives up on the kernels that still run.
        call.raise_unseen_exit()
