"""Work that waits outside the compute budget: coroutines on an event loop, blocking functions.

A `Task` wraps a coroutine or a blocking function, and a `Runner` (see `runners`) executes it.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from mlrt_scheduler.futures import Signal

RunnerKind: TypeAlias = Literal["trio", "asyncio", "thread"]


class TaskSource(Protocol):
    """The part of a `Call` that a task uses. `Call` documents these members."""

    stopped: bool
    activity: set[Any]
    event_loops: EventLoops | None
    notify: Callable[[], object]

    def stop(self, error: BaseException | None) -> None: ...


class Task:
    """Runs `function()` in `context` for a call, and resolves `signal` with its result or error.

    The task is in the call's `activity` from `start` until `finish`, so the call cannot end before.
    `on_exit` is called when the function has really ended, even if the call has abandoned it.
    """

    __slots__ = ("call", "function", "context", "signal", "on_exit", "interrupt", "is_awaited")
    needs_worker = False  # Whether it stands for work that workers will do.

    def __init__(
        self,
        call: TaskSource,
        function: Callable[[], Any],
        context: contextvars.Context,
        description: str,
        on_exit: Callable[[], None] | None = None,
    ) -> None:
        self.call = call
        self.function = function
        self.context = context
        self.signal = Signal(description)
        self.on_exit = on_exit
        self.is_awaited = True  # Whether the function's error, if any, will reach a caller.
        # Cancels the function. A runner sets this before it checks that the call has not stopped,
        # so either the runner sees the stop, or the owner sees this.
        self.interrupt: Callable[[], object] | None = None

    def start(self, runner: Runner) -> Signal:
        """Hand the task to `runner`, and return the task's signal."""
        self.call.activity.add(self)
        try:
            runner.start(self)
        except Exception as error:  # The loop has closed, or no thread could start.
            self.finish(None, error)
        return self.signal

    def cancel(self) -> None:
        interrupt, self.interrupt = self.interrupt, None
        if interrupt is not None:
            interrupt()

    def finish(self, value: Any, error: BaseException | None) -> None:
        """Report that the function has ended, from any thread, and wake the call's owner."""
        self.resolve(value, error)
        self.call.notify()

    def resolve(self, value: Any, error: BaseException | None) -> None:
        """Do what `finish` does, for a caller that will wake the owner itself."""
        if self.on_exit is not None:
            self.on_exit()
        if self.call.stopped and isinstance(error, KeyboardInterrupt | SystemExit):
            self.call.stop(error)
        self.interrupt = None
        self.call.activity.discard(self)
        if not self.call.stopped:
            self.signal.set(value, error)


class Runner(Protocol):
    """Executes tasks on an event loop or on threads."""

    def start(self, task: Task) -> None:
        """Arrange, from any thread, for `task.function` to run and `task.finish` to be called."""


@attrs.frozen
class EventLoops:
    """The runner for the event loop of a call's owner. For None, a background loop is used."""

    trio: Runner | None = None
    asyncio: Runner | None = None
