"""A call whose caller reads what it emits: the state behind `stream` and `stream_sync`.

The caller is busy with the items, so it cannot be the call's owner. A task or a thread of the
call's own is the owner, and keeps the call running, and its deadline watched, in the meantime.
"""

from __future__ import annotations

import contextvars
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlrt.errors import Error, escape_controls
from mlrt.execution.item_buffer import ItemBuffer
from mlrt.runtime.engine import Engine, Request
from mlrt.runtime.entry import Entry
from mlrt.runtime.inline_call import deadline_error
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.call import Expired
from mlrt_scheduler.futures import Signal
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.pool import start_detached
from mlrt_scheduler.runners import background

# True in the users' kernels of such a call, where `mlrt.emit` would silently lose its item.
IN_KERNEL: contextvars.ContextVar[bool] = contextvars.ContextVar("mlrt.in_kernel", default=False)


class EmittingCall:
    """One call, from `start_as_task` or `start_as_thread` until `leave`.

    Attributes:
        ended: Set once nothing of the call runs, with its outputs or its error.
    """

    def __init__(
        self,
        engine: Engine,
        entry: Entry,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
        priority: int,
    ) -> None:
        self._engine, self._entry, self._timeout, self._priority = engine, entry, timeout, priority
        self._arguments, self._has_futures = entry.bind(args, kwargs)
        self._buffer = ItemBuffer()
        self.ended = Signal(f"a call of @{entry.name}")
        # The call, until its owner or `leave` claims it with an atomic pop. So it is ended once,
        # even if its owner never starts.
        self._unclaimed: list[Request] = []
        self._call: Request | None = None
        self._now: Callable[[], float] = time.monotonic
        self._deadline = math.inf
        self._was_admitted = self._has_expired = self._is_read = self._is_left = False

    @interrupts.protect
    def start_as_task(self, host: hosts.AsyncHost) -> None:
        """Admit the call, with a task on the running event loop as its owner."""

        async def run_as_owner() -> None:
            if call := self._claim():
                try:
                    await host.run(call, None if self._timeout is None else self._deadline)
                finally:
                    self._finish(call)

        self._admit(host.now)
        host.start_detached(run_as_owner)

    @interrupts.protect
    def start_as_thread(self) -> None:
        """Admit the call, with a new thread as its owner."""

        def run_as_owner() -> None:
            if call := self._claim():
                remaining_s = None if self._timeout is None else self._deadline - self._now()
                try:
                    on_thread.run(call, remaining_s, waits=True)
                finally:
                    self._finish(call)

        if (self._has_futures or self._entry.effects.waits) and background.on_background_loop():
            raise Error("stream_sync would block the loop that this call needs: use `stream`")
        call = self._admit(time.monotonic)
        if self._engine.pool.holds_slot():  # A kernel is the caller, and lends the call its slot.
            call.heavy_ns = math.inf
        start_detached(threading.Thread(target=run_as_owner, name="mlrt-owner", daemon=True))

    def take(self) -> Any:
        """Return the next item, `END`, or a signal to wait for before trying again."""
        self._check_not_left()
        if self._timeout is not None and self._now() >= self._deadline:
            self._expire()
        return self._buffer.take()

    def skip_items(self) -> None:
        """Drop the items that have not been read, and let the call go on without a reader."""
        self._check_not_left()
        self._buffer.discard()

    def outputs(self) -> dict[str, Any]:
        """Return the outputs of the call, which has ended, or raise its error."""
        self._check_not_left()
        self._is_read = True
        if self._has_expired:
            raise deadline_error(self._entry.name, self._timeout)
        if self.ended.error is not None:
            raise self.ended.error
        outputs: dict[str, Any] = self.ended.value
        return outputs

    @interrupts.protect
    def leave(self) -> None:
        """Cancel the call if it still runs. The caller must then wait for `ended`."""
        self._is_left = True
        if not self._was_admitted:
            self.ended.set()
        elif (call := self._call) is not None:
            call.abandon()
            if self._claim():  # Nothing has run, so one poll ends it.
                call.poll()
                self._finish(call)
        self._buffer.discard()

    def raise_unseen_exit(self) -> None:
        """Raise a kernel's `SystemExit` or `KeyboardInterrupt` that the reader did not get to."""
        if not (self._is_read or isinstance(self.ended.error, Exception | None)):
            raise self.ended.error

    def _admit(self, now: Callable[[], float]) -> Request:
        if self._timeout is not None:
            self._now, self._deadline = now, now() + self._timeout
        entry, log = self._engine.observe(self._entry)
        if log is not None:
            log.timeout = self._timeout
        call = self._engine.admit(
            entry, self._arguments, self._timeout, self._priority, self._has_futures, log
        )
        call.items, self._arguments = self._buffer, ()
        if entry.effects.user_code:
            call.caller.run(IN_KERNEL.set, True)
        self._call, self._was_admitted = call, True
        self._unclaimed.append(call)
        return call

    def _claim(self) -> Request | None:
        try:
            return self._unclaimed.pop()
        except IndexError:
            return None

    @interrupts.protect
    def _finish(self, call: Request) -> None:
        """Take the outcome of the call, which has ended, and hand it to the reader."""
        try:
            self._end(call, self._engine.outputs(call), None)
        except BaseException as error:
            # The traceback makes a cycle through this object, so keep only what may be raised.
            is_moot = self._is_left and isinstance(error, Exception)
            self._end(call, None, None if is_moot else error)

    def _end(self, call: Request, outputs: object, error: BaseException | None) -> None:
        self._engine.dismiss(call)
        self._call, call.arguments = None, ()
        self.ended.set(outputs, error)
        self._buffer.end()

    def _expire(self) -> None:
        """End the stream at its deadline, even if the call itself finished in time.

        Otherwise the capacity of the buffer would decide whether a slow reader meets the deadline.
        """
        if (call := self._call) is not None:
            call.stop(Expired())
        if self._buffer.discard():
            self._has_expired = True

    def _check_not_left(self) -> None:
        if self._is_left and not self._is_read:
            raise Error(
                f"the call of @{escape_controls(self._entry.name)} was cancelled, because its "
                "`with` block ended before its items did"
            )
