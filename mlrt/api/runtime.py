"""A runtime that a block of async code owns."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import AsyncIterator
from typing import Any

from mlrt.api.futures import Future
from mlrt.api.program import Options, Program
from mlrt.api.queues import Queue
from mlrt.api.statistics import RuntimeStatistics, statistics_of
from mlrt.errors import Error, InputError
from mlrt.runtime.engine import Engine, check_count
from mlrt.values.active_trace import RECORDER, refuse_in_trace
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.futures import Signal

_KEPT_ERRORS = 1000


class Runtime:
    """Worker threads, queues and calls. Get one from `mlrt.open_runtime`."""

    def __init__(self, engine: Engine, host: hosts.AsyncHost, nursery: hosts.Nursery) -> None:
        self._engine, self._host, self._nursery = engine, host, nursery
        self._thread = threading.get_ident()
        self._unseen: dict[int, BaseException] = {}  # Errors of started calls, until awaited.

    @property
    def workers(self) -> int:
        return self._engine.pool.size

    async def run(self, program: Options, /, *inputs: Any, **named: Any) -> Any:
        """As `program.run`, on this runtime. It may be an `mlrt.Function` too."""
        if (type(program) is not Program or RECORDER.get()) and isinstance(program, Options):
            return await program.with_options(runtime=self).run(*inputs, **named)
        entry = checked_program(program)._entry_for(inputs, named)
        return await self._engine.run(entry, inputs, named, program._timeout)

    @interrupts.protect
    def start(self, program: Program, /, *inputs: Any, **named: Any) -> dict[str, Future]:
        """Start a call, and return a future for each output. Any input may be a future.

        An output resolves as soon as it is computed. An error fails those that are left.
        """
        refuse_in_trace("starting a call", "Call the program, or use mlrt.spawn.")
        if threading.get_ident() != self._thread:
            raise Error(
                "start() belongs to the thread that opened the runtime; "
                "from another, use program.with_options(runtime=runtime).run_sync(...)"
            )
        entry = checked_program(program)._entry_for(inputs, named)
        engine, timeout = self._engine, program._timeout
        deadline = None if timeout is None else self._host.now() + timeout
        signals = [Signal(f"output {name!r} of a call of @{entry.name}") for name in entry.outputs]
        arguments = entry.bind(inputs, named)[0]
        code, log = engine.observe(entry)
        call = engine.admit(code, arguments, timeout, True, log, signals)

        def fail(error: BaseException) -> None:
            if len(self._unseen) < _KEPT_ERRORS:
                self._unseen[id(error)] = error
            for signal in signals:
                signal.set(error=error)

        async def home() -> None:
            try:
                await self._host.run(call, deadline)
            finally:
                try:
                    engine.outputs(call)
                except Exception as error:
                    fail(error)
                finally:
                    engine.dismiss(call)

        self._nursery.start_soon(functools.partial(self._host.protect, home))
        return {
            name: Future(signal, self._seen)
            for name, signal in zip(entry.outputs, signals, strict=True)
        }

    def queue(self, name: str, capacity: int | None = None) -> Queue:
        """The queue of this name, which programs on this runtime share. First use creates it."""
        if not isinstance(name, str):
            raise InputError(f"a queue's name must be a string, not {name!r}")
        return Queue(
            self._engine.find_queue(
                name, None if capacity is None else check_count("capacity", capacity, 1)
            )
        )

    def statistics(self) -> RuntimeStatistics:
        """What the workers are doing, and what every live call is waiting for."""
        return statistics_of(self._engine)

    def _seen(self, error: BaseException) -> None:
        self._unseen.pop(id(error), None)

    async def _drain(self) -> None:
        while self._engine.calls:
            idle = self._engine.idle = Signal("the runtime's calls")
            if self._engine.calls:
                await self._host.wait(idle)

    async def _finish(self) -> None:
        self._engine.closed = True
        for call in self._engine.calls.copy():
            call.abandon()
        for queue in self._engine.queues.copy().values():
            queue.close()
        await self._drain()
        while self._engine.feedback and (compiling := self._engine.feedback.compiling.copy()):
            await self._host.wait(compiling.pop())
        self._engine.pool.close()


def checked_program(program: object) -> Program:
    if not isinstance(program, Program):
        hint = ": use its program()" * isinstance(program, Options)
        raise InputError(
            f"the first argument must be an mlrt.Program, not {type(program).__name__}{hint}"
        )
    return program


def open_runtime(
    workers: int | None = None,
    *,
    max_in_flight: int | None = None,
    max_queued: int = 0,
    feedback: bool = False,
) -> contextlib.AbstractAsyncContextManager[Runtime]:
    """Open a runtime under trio or asyncio, with `workers` as its whole compute budget.

    Past `max_in_flight` calls, `max_queued` more wait their turn, and any other raises
    `OverloadedError`. Like a nursery, the block waits for its calls when it ends, cancels them if
    it raises, and raises the error of a started call that nobody awaited.

    With `feedback`, it measures a few calls of each program now and then, and partitions the
    program again if its kernels' costs are wrong.
    """
    return own(Engine(workers, max_in_flight, max_queued, feedback))


@contextlib.asynccontextmanager
async def own(engine: Engine) -> AsyncIterator[Runtime]:
    host = hosts.current()
    async with host.open_nursery() as nursery:
        runtime = Runtime(engine, host, nursery)
        try:
            yield runtime
            await runtime._drain()
        finally:
            await host.despite_cancellation(runtime._finish)
    for error in runtime._unseen.values():
        raise error
