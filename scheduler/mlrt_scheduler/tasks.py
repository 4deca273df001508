"""Work that waits outside the compute budget: coroutines on an event loop, blocking functions."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias

import attrs

from mlrt_scheduler.call import Call
from mlrt_scheduler.futures import Signal

RunnerKind: TypeAlias = Literal["trio", "asyncio", "thread"]


class Task:
    """Runs `function()` for a call, and resolves `signal` with what came of it."""

    __slots__ = ("call", "function", "context", "signal", "on_exit", "interrupt", "is_awaited")

    def __init__(
        self,
        call: Call,
        function: Callable[[], Any],
        context: contextvars.Context,
        what: str,
        on_exit: Callable[[], None] | None = None,
    ) -> None:
        self.call = call
        self.function = function
        self.context = context
        self.signal = Signal(what)
        self.on_exit = on_exit  # Called when the function has really ended, even if abandoned.
        self.is_awaited = True  # Whether its error, if any, will reach a caller.
        # Set by the runner before it checks that the call has not stopped.
        self.interrupt: Callable[[], object] | None = None

    def start(self, place: RunnerKind) -> Signal:
        loops = self.call.event_loops or EventLoops()
        runner = loops.runner(place)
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
        if self.on_exit is not None:
            self.on_exit()
        if self.call.stopped and isinstance(error, KeyboardInterrupt | SystemExit):
            self.call.stop(error)
        self.interrupt = None
        self.call.activity.discard(self)
        if not self.call.stopped:
            self.signal.set(value, error)
        self.call.notify()


class Runner(Protocol):
    def start(self, task: Task) -> None:
        """Arrange, from any thread, for `task` to run and then finish."""


class _Threads:
    def start(self, task: Task) -> None:
        import trio

        def work() -> Any:
            task.interrupt = lambda: task.call.activity.discard(task)
            return None if task.call.stopped else task.context.run(task.function)

        def deliver(outcome: Any) -> None:
            task.finish(getattr(outcome, "value", None), getattr(outcome, "error", None))

        trio.lowlevel.start_thread_soon(work, deliver, "mlrt-blocking")


@attrs.frozen
class EventLoops:
    """The caller's own event loop, if any. Background loops stand in for the rest."""

    trio: Runner | None = None
    asyncio: Runner | None = None

    def runner(self, place: RunnerKind) -> Runner:
        if place == "thread":
            return _Threads()
        from mlrt_scheduler.runners import background

        own = self.trio if place == "trio" else self.asyncio
        return own or background.runner(place)
