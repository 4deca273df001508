"""`Queue`: the end of a runtime's named queue that Python code holds.

Each operation is written once, as a generator that yields the signals to wait for. `_drive` runs
one under trio or asyncio, and `_drive_sync` on a blocking thread.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from time import monotonic
from typing import Any

from mlrt.api.futures import check_wait
from mlrt.errors import DeadlineError, InputError, QueueClosedError
from mlrt.values import conversion, ownership
from mlrt.values.active_trace import refuse_in_trace
from mlrt_ops.core.types import TENSOR, RuleError, TensorList
from mlrt_scheduler import data_queue, hosts, interrupts
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread

Steps = Generator[Signal, None, Any]


class Queue:
    """A bounded FIFO queue of tensors. Get one from `Runtime.queue`.

    `async for item in queue` reads until it is closed and empty. A cancelled `put` has added
    nothing, and a cancelled `get` has taken nothing. Traced code cannot use a queue.

    Example:
        >>> import trio
        >>> async def main():
        ...     async with mlrt.open_runtime() as runtime:
        ...         queue = runtime.queue("jobs", capacity=2)
        ...         await queue.put([1, 2])
        ...         queue.close()
        ...         print([item.tolist() async for item in queue])
        >>> trio.run(main)
        [[1, 2]]
    """

    def __init__(self, queue: data_queue.Queue) -> None:
        self._shared = queue

    @property
    def _queue(self) -> data_queue.Queue:
        refuse_in_trace("using a queue", "Use it in an @mlrt.kernel, or call a program that does.")
        return self._shared

    @property
    def capacity(self) -> int:
        """The most items that the queue holds."""
        return self._queue.capacity

    def size(self) -> int:
        """Return how many items the queue holds now."""
        return len(self._queue.items)

    async def put(self, item: Any) -> None:
        """Add an item, waiting while the queue is full.

        Args:
            item: An array, or anything that converts to one. It is copied.

        Raises:
            InputError: `item` is not a tensor.
            QueueClosedError: The queue is closed, or closes during the wait.
        """
        await hosts.current().protect(_drive, self._put(item))

    async def get(self) -> Any:
        """Take the oldest item, waiting while the queue is empty.

        Returns:
            An array, or a list of them if a program put a list.

        Raises:
            QueueClosedError: The queue is closed and empty.
        """
        return await hosts.current().protect(_drive, self._get())

    def put_sync(self, item: Any, timeout: float | None = None) -> None:
        """Add an item like `put`, but block this thread while the queue is full.

        Args:
            item: As for `put`.
            timeout: The most seconds to wait. By default there is no limit.

        Raises:
            DeadlineError: The timeout ran out, and nothing was added.
            InputError: `item` is not a tensor.
            QueueClosedError: The queue is closed, or closes during the wait.
        """
        _drive_sync(self._put(item), timeout)

    def get_sync(self, timeout: float | None = None) -> Any:
        """Take the oldest item like `get`, but block this thread while the queue is empty.

        Args:
            timeout: The most seconds to wait. By default there is no limit.

        Returns:
            An array, or a list of them if a program put a list.

        Raises:
            DeadlineError: The timeout ran out, and nothing was taken.
            QueueClosedError: The queue is closed and empty.
        """
        return _drive_sync(self._get(), timeout)

    @interrupts.protect
    def close(self) -> None:
        """Refuse new items, those of waiting `put`s included. What is queued can still be taken."""
        self._queue.close()

    def __aiter__(self) -> Queue:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.get()
        except QueueClosedError:
            raise StopAsyncIteration from None

    def _put(self, item: Any) -> Steps:
        try:
            value = ownership.copy_value(conversion.convert(item, TENSOR, {}))
        except RuleError as error:
            raise InputError(f"cannot put this in queue {self._queue.name!r}: {error}") from None
        if not (yield from self._queue.put(value)):
            raise QueueClosedError(f"queue {self._queue.name!r} is closed")

    def _get(self) -> Steps:
        item = yield from self._queue.get()
        if item is data_queue.CLOSED:
            raise QueueClosedError(f"queue {self._queue.name!r} is closed and empty")
        return item.items() if isinstance(item, TensorList) else item


async def _drive(steps: Steps) -> Any:
    """Run `steps` under trio or asyncio, awaiting each signal, and return its result."""
    host = hosts.current()
    with contextlib.closing(steps):
        await host.checkpoint()  # First, since a cancellation at the end would lose the item.
        try:
            while True:
                await host.wait(next(steps))
        except StopIteration as returned:
            return returned.value


@interrupts.protect
def _drive_sync(steps: Steps, timeout: float | None) -> Any:
    """Run `steps` on this thread, blocking on each signal, and return its result."""
    check_wait(timeout)
    deadline = None if timeout is None else monotonic() + timeout
    with contextlib.closing(steps):
        try:
            while True:
                signal = next(steps)
                on_thread.wait(signal, None if deadline is None else deadline - monotonic())
                if not signal.done:
                    raise DeadlineError(f"waited {timeout} s for {signal.description}")
        except StopIteration as returned:
            return returned.value
