"""`Runtime`, which runs calls for a block of async code, and `Runnable`, which is what it runs.

The two classes share a module because each takes the other as an argument.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import numbers
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

from mlrt.api.blocks import AsyncBlock, Block
from mlrt.api.devices import Device, device_name
from mlrt.api.futures import Future
from mlrt.api.items import AsyncItems, Items, open_items, open_items_sync
from mlrt.api.queues import Queue
from mlrt.api.statistics import RuntimeStatistics, statistics_of
from mlrt.errors import Error, InputError
from mlrt.option_checks import check_count, check_flag
from mlrt.runtime.emitting_call import EmittingCall
from mlrt.runtime.engine import Engine, default_engine, substitute
from mlrt.runtime.entry import Entry
from mlrt.runtime.host_futures import Owner
from mlrt.runtime.variants import Variant, numerics_error
from mlrt.values.active_trace import RECORDER, refuse_in_trace
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.futures import Signal

# The entry that serves a call, its inputs by position and by name, and the function that turns its
# outputs into the call's result, if they differ. Every call makes one, so it is a plain tuple.
PreparedCall: TypeAlias = tuple[
    Entry, Sequence[Any], Mapping[str, Any], Callable[[dict[str, Any]], Any] | None
]
_Runnable = TypeVar("_Runnable", bound="Runnable")

_UNCHANGED: Any = object()
_MAX_PRIORITY = 2**61
_MAX_UNSEEN_ERRORS = 1000  # Bounds the memory of a long-lived runtime whose futures are dropped.


class Runnable:  # Not an `abc.ABC`, which would slow down the `isinstance` of each call.
    """A `Program` or a `Function`: something that can be run, with options for its calls.

    Use it in annotations and with `isinstance`. It is not meant for other subclasses.

    Example:
        >>> isinstance(mlrt.function(np.negative), mlrt.Runnable)
        True
    """

    _timeout: float | None = None
    _priority = 0
    _variant: Variant | None = None  # None if all those options are at their defaults.
    _engine: Engine | None = None

    def with_options(
        self,
        *,
        timeout: float | None = _UNCHANGED,
        runtime: Runtime | None = _UNCHANGED,
        priority: int | None = _UNCHANGED,
        check_numerics: bool | None = _UNCHANGED,
        device: str | Device | None = _UNCHANGED,
        keep_on_device: bool | None = _UNCHANGED,
    ) -> Self:
        """Return a copy whose calls have other options. It shares the code and the variables.

        An option that is left out stays as it was, and None removes it.

        Args:
            timeout: The seconds after which a call raises `DeadlineError`. Among calls of one
                priority, the earliest deadline gets a worker first.
            runtime: The runtime on which calls run, instead of the default one.
            priority: Calls of a higher priority get workers first, and running work gives way to
                them. The default is 0, and it may be negative.
            check_numerics: Whether the first NaN or infinity is a `KernelError`, which names the op
                that gave it. Such calls are slower. docs/debugging.md has the rules.
            device: Where calls compute: one of `mlrt.devices()`, or its name. docs/devices.md has
                the rules.
            keep_on_device: Whether the results stay there, as `jax.Array`s.

        Returns:
            The copy.

        Raises:
            InputError: `timeout` is not a number of zero or more, `runtime` is not a `Runtime`,
                `priority` is not an integer, a flag is not a bool, or there is no such device.
            ProgramError: The program cannot be placed on a device.

        Example:
            >>> negate = mlrt.function(np.negative).with_options(timeout=60)
            >>> negate(np.arange(3)).tolist()
            [0, -1, -2]
        """
        other = copy.copy(self)
        if timeout is not _UNCHANGED:
            if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
                raise InputError(f"timeout must be zero or more seconds, not {timeout!r}")
            other._timeout = None if timeout is None else float(timeout)
        if runtime is not _UNCHANGED:
            other._engine = getattr(runtime, "_engine", None)
            if runtime is not None and other._engine is None:
                raise InputError(
                    f"runtime must come from `async with mlrt.open_runtime()`, not {runtime!r}"
                )
        if priority is not _UNCHANGED:
            other._priority = check_count(
                "priority", 0 if priority is None else priority, -_MAX_PRIORITY, _MAX_PRIORITY
            )
        other._variant = _with_changes(self._variant, check_numerics, device, keep_on_device)
        if other._variant and other._variant.device:
            other._place_now(other._variant)
        return other

    def _place_now(self, variant: Variant) -> None:
        """Plan the code for the chosen device now, if possible, and not in the first call."""

    @abc.abstractmethod
    def run_sync(self, /, *inputs: Any, **named: Any) -> Any:
        """Make a call, blocking this thread. See `Program.run_sync` and `Function.run_sync`."""

    @abc.abstractmethod
    async def run(self, /, *inputs: Any, **named: Any) -> Any:
        """Make a call under trio or asyncio. See `Program.run` and `Function.run`."""

    def stream(
        self, /, *inputs: Any, **named: Any
    ) -> contextlib.AbstractAsyncContextManager[AsyncItems]:
        """Run a call for an `async with` block, which reads the items that `mlrt.emit` hands it.

        It works under trio and asyncio. The call runs ahead of its reader by a few items, and then
        waits. A timeout covers the whole stream. Leaving the block cancels the call, and waits for
        its running kernels. docs/streaming.md has the rules.

        Args:
            *inputs: As for `run`. They are borrowed, so leave them alone until the block ends.
            **named: The inputs by name.

        Returns:
            An async context manager that starts the call, and gives its `AsyncItems`.

        Raises:
            InputError: The inputs do not fit.
            OverloadedError: On entering the block, the runtime is full or sheds the call.

        Example:
            >>> import trio
            >>> rows = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), np.zeros((2, 2), int))
            >>> async def main():
            ...     async with rows.stream([[1, 2], [3, 4]]) as items:
            ...         async for row in items:
            ...             print(row)
            >>> trio.run(main)
            [1 2]
            [3 4]
        """
        engine = self._engine or substitute.get() or default_engine()
        manager = open_items(*self._prepare_stream(engine, inputs, named))
        return AsyncBlock(manager, "`async with program.stream(...) as items:`, or use stream_sync")

    def stream_sync(
        self, /, *inputs: Any, **named: Any
    ) -> contextlib.AbstractContextManager[Items]:
        """Run a call for a `with` block, which reads its items and blocks this thread for each.

        The arguments, the errors and the rules are those of `stream`. The call runs on other
        threads, so it goes on while the block works on an item.

        Returns:
            A context manager that starts the call, and gives its `Items`.

        Example:
            >>> rows = mlrt.trace(lambda x: mlrt.map(mlrt.emit, x), np.zeros((2, 2), int))
            >>> with rows.stream_sync([[1, 2], [3, 4]]) as items:
            ...     next(items)
            array([1, 2])
        """
        engine = self._engine or default_engine()
        manager = open_items_sync(*self._prepare_stream(engine, inputs, named))
        return Block(manager, "`with program.stream_sync(...) as items:`, or use stream")

    def _prepare_stream(
        self, engine: Engine, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[EmittingCall, Callable[[dict[str, Any]], Any] | None]:
        refuse_in_trace("reading a call's items", "Call it: its items become the caller's own.")
        entry, args, kwargs, build_result = self._prepare_call(inputs, named)
        return EmittingCall(
            engine, entry, args, kwargs, self._timeout, self._priority
        ), build_result

    @abc.abstractmethod
    def _prepare_call(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> PreparedCall:
        """Choose the code for a call with these arguments, compiling it if need be."""


def _with_changes(
    variant: Variant | None, check_numerics: Any, device: Any, keep_on_device: Any
) -> Variant | None:
    variant = variant or Variant()
    for name, flag in (("check_numerics", check_numerics), ("keep_on_device", keep_on_device)):
        if flag is not _UNCHANGED:
            changes: Any = {name: flag is not None and check_flag(name, flag)}
            variant = variant._replace(**changes)
    if device is not _UNCHANGED:
        variant = variant._replace(device=None if device is None else device_name(device))
    if variant.check_numerics and variant.takes_device_tensors:
        raise numerics_error()
    return variant if any(variant) else None


class Runtime:
    """Worker threads, with the queues and calls that use them. Get one from `mlrt.open_runtime`.

    Example:
        >>> import trio
        >>> double = mlrt.trace(lambda x: {"y": x * 2}, np.int64(0))
        >>> async def main():
        ...     async with mlrt.open_runtime(workers=2) as runtime:
        ...         print((await runtime.run(double, 21))["y"])
        >>> trio.run(main)
        42
    """

    def __init__(self, engine: Engine, host: hosts.AsyncHost, nursery: hosts.Nursery) -> None:
        self._engine, self._host, self._nursery = engine, host, nursery
        self._thread = threading.get_ident()
        # By id, the errors of started calls that no future has raised yet.
        self._unseen: dict[int, BaseException] = {}

    @property
    def workers(self) -> int:
        """How many threads may compute at once."""
        return self._engine.pool.size

    async def run(self, program: Runnable, /, *inputs: Any, **named: Any) -> Any:
        """Call a program or a decorated function on this runtime, and wait for the result.

        Args:
            program: What to run. Its timeout and priority apply.
            *inputs: Its inputs by position.
            **named: Its inputs by name.

        Returns:
            What `program.run` returns.

        Raises:
            OverloadedError: The runtime is full, or sheds the call.
            Error: The runtime is closed, or the call fails as it would in `program.run`.
        """
        if not isinstance(program, Runnable):
            raise not_runnable_error(program)
        if RECORDER.get():  # The tracer explains why a runtime cannot apply there.
            return await program.with_options(runtime=self).run(*inputs, **named)
        entry, args, kwargs, build_result = program._prepare_call(inputs, named)
        outputs = await self._engine.run(entry, args, kwargs, program._timeout, program._priority)
        return outputs if build_result is None else build_result(outputs)

    def start(self, program: Runnable, /, *inputs: Any, **named: Any) -> dict[str, Future]:
        """Start a call without waiting for it.

        Args:
            program: A program, or a decorated function, which is traced first if need be.
            *inputs: Its inputs by position. Any may be a `Future`, unless they are for a function
                that has no `signatures`.
            **named: Its inputs by name.

        Returns:
            A future for each output, by name, also where a function's result nests. Each resolves
            as soon as its output is computed. If the call fails, so do those that are left.

        Raises:
            InputError: The inputs do not fit.
            OverloadedError: The runtime is full, or sheds the call.
            Error: The runtime is closed, or another thread opened it.

        Example:
            >>> import trio
            >>> double = mlrt.trace(lambda x: {"y": x * 2}, np.int64(0))
            >>> async def main():
            ...     async with mlrt.open_runtime() as runtime:
            ...         first = runtime.start(double, 1)
            ...         second = runtime.start(double, first["y"])
            ...         print(await second["y"])
            >>> trio.run(main)
            4
        """
        if RECORDER.get():
            refuse_in_trace("starting a call", "Call the program, or use mlrt.spawn.")
        if threading.get_ident() != self._thread:
            raise Error(
                "start() belongs to the thread that opened the runtime; "
                "from another, use program.with_options(runtime=runtime).run_sync(...)"
            )
        if not isinstance(program, Runnable):
            raise not_runnable_error(program)
        # This may trace the user's code, which Ctrl-C must be able to interrupt.
        entry, args, kwargs, _ = program._prepare_call(inputs, named)
        return self._start_call(entry, args, kwargs, program._timeout, program._priority)

    @interrupts.protect
    def _start_call(
        self,
        entry: Entry,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
        priority: int,
    ) -> dict[str, Future]:
        """Admit a call, and start the task that owns it. Returns the futures of its outputs."""
        engine = self._engine
        deadline = None if timeout is None else self._host.now() + timeout
        signals = [Signal(f"output {name!r} of a call of @{entry.name}") for name in entry.outputs]
        arguments = entry.bind(args, kwargs)[0]
        observed_entry, log = engine.observe(entry)
        call = engine.admit(observed_entry, arguments, timeout, priority, True, log, signals)

        def fail_outputs(error: BaseException) -> None:
            if len(self._unseen) < _MAX_UNSEEN_ERRORS:
                self._unseen[id(error)] = error
            for signal in signals:
                signal.set(error=error)

        async def run_as_owner() -> None:
            try:
                await self._host.run(call, deadline)
            finally:
                try:
                    engine.outputs(call)
                except Exception as error:
                    fail_outputs(error)
                finally:
                    engine.dismiss(call)

        self._nursery.start_soon(functools.partial(self._host.protect, run_as_owner))
        owner = Owner(self._thread, call.activity)
        return {
            name: Future(signal, self._mark_seen, owner)
            for name, signal in zip(entry.outputs, signals, strict=True)
        }

    def queue(self, name: str, capacity: int | None = None) -> Queue:
        """Return the queue of this name, which all the programs on this runtime share.

        Args:
            name: The queue's name. The first use of a name, here or by a program, creates it.
            capacity: The most items that it holds. The default is 16, or what it has already.

        Returns:
            The host's end of the queue. `Queue` has an example.

        Raises:
            InputError: An argument is not valid, or the queue exists with another capacity.
        """
        if not isinstance(name, str):
            raise InputError(f"a queue's name must be a string, not {name!r}")
        if capacity is not None:
            capacity = check_count("capacity", capacity, 1)
        return Queue(self._engine.find_queue(name, capacity))

    def statistics(self) -> RuntimeStatistics:
        """Return a snapshot of what the workers are doing, and what each live call waits for."""
        return statistics_of(self._engine)

    def _mark_seen(self, error: BaseException) -> None:
        self._unseen.pop(id(error), None)

    async def _drain(self) -> None:
        """Wait until no call is live."""
        while self._engine.calls:
            idle = self._engine.idle = Signal("the runtime's calls")
            if self._engine.calls:  # The last one may have ended before `idle` was there to set.
                await self._host.wait(idle)

    async def _close(self) -> None:
        """Cancel the calls, close the queues, and stop the workers once nothing uses them."""
        self._engine.closed = True
        for call in self._engine.calls.copy():
            call.abandon()
        for queue in self._engine.queues.copy().values():
            queue.close()
        await self._drain()
        while self._engine.feedback and (compiling := self._engine.feedback.compiling.copy()):
            await self._host.wait(compiling.pop())
        self._engine.pool.close()


def open_runtime(
    workers: int | None = None,
    *,
    max_in_flight: int | None = None,
    max_queued: int = 0,
    feedback: bool = False,
    shed: bool = False,
) -> contextlib.AbstractAsyncContextManager[Runtime]:
    """Open a runtime for an `async with` block, under trio or asyncio.

    Like a nursery, the block waits for its calls when it ends, cancels them if it raises, and
    raises the error of a started call that nobody awaited.

    Args:
        workers: How many threads may compute at once, for all its calls together. The default is
            `MLRT_WORKERS`, or else the number of CPUs that this process may use.
        max_in_flight: How many calls may run at once. By default there is no limit.
        max_queued: How many more calls may wait their turn. Any other raises `OverloadedError`.
        feedback: Whether to measure a few calls of each program now and then, and to partition the
            program again if its kernels' costs are wrong.
        shed: Whether a call raises `OverloadedError` at once if it cannot meet its timeout, going
            by its predicted cost and the work ahead of it.

    Returns:
        An async context manager that gives the `Runtime`.

    Raises:
        InputError: A count is out of range, or `max_queued` is given without `max_in_flight`.

    Example:
        >>> import asyncio
        >>> async def main():
        ...     async with mlrt.open_runtime(2, max_in_flight=8) as runtime:
        ...         print(runtime.workers)
        >>> asyncio.run(main())
        2
    """
    engine = Engine(workers, max_in_flight, max_queued, feedback, shed)
    return AsyncBlock(open_runtime_on(engine), "`async with mlrt.open_runtime() as runtime:`")


@contextlib.asynccontextmanager
async def open_runtime_on(engine: Engine) -> AsyncIterator[Runtime]:
    """Open a runtime on an engine that the caller made. The block's end closes the engine."""
    host = hosts.current()
    async with host.open_nursery() as nursery:
        runtime = Runtime(engine, host, nursery)
        try:
            yield runtime
            await runtime._drain()
        finally:
            await host.despite_cancellation(runtime._close)
    for error in runtime._unseen.values():
        raise error


# The rest is for mlrt's other modules, and is not public.


def not_runnable_error(argument: object) -> InputError:
    return InputError(
        "the first argument must be an mlrt.Program, or a function decorated with @mlrt.function, "
        f"not {type(argument).__name__}"
    )


def chosen_engine(runnable: Runnable) -> Engine | None:
    """Return the engine that `with_options` chose, or None if calls use the default runtime."""
    return runnable._engine


def timeout_of(runnable: Runnable) -> float | None:
    return runnable._timeout


def portable_options(runnable: Runnable) -> dict[str, Any]:
    """Return the arguments of `with_options` that are set, and that hold in another process."""
    options = {
        "timeout": runnable._timeout,
        "priority": runnable._priority or None,
        **{name: x or None for name, x in (runnable._variant or Variant())._asdict().items()},
    }
    return {name: value for name, value in options.items() if value is not None}


def with_engine(runnable: _Runnable, engine: Engine) -> _Runnable:
    """Return a copy of `runnable` whose calls run on `engine`, which needs no `Runtime`."""
    other = copy.copy(runnable)
    other._engine = engine
    return other


def with_options_of(runnable: _Runnable, source: Runnable) -> _Runnable:
    """Return a copy of `runnable` that has all the options of `source`."""
    other = copy.copy(runnable)
    other._timeout, other._priority = source._timeout, source._priority
    other._engine, other._variant = source._engine, source._variant
    return other
