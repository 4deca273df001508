"""Calls of users' kernels from code that was written to be traced, and runs as plain Python.

Traced code need not await an async kernel. Untraced, such a call gives a `KernelCoroutine`, which
runs when its value is used. Kernels that wait run where a program would run them.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
import types
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any

import numpy as np

from mlrt.errors import DeadlineError, Error
from mlrt.execution.context import CallContext
from mlrt.runtime import untraced_deadline
from mlrt.runtime.engine import default_engine
from mlrt.values import call_sites
from mlrt_ops.core.kernel import Kernel
from mlrt_scheduler import hosts, interrupts
from mlrt_scheduler.call import Expired
from mlrt_scheduler.futures import Frame
from mlrt_scheduler.hosts import on_thread
from mlrt_scheduler.runners import background
from mlrt_scheduler.runners.dispatch import start_task
from mlrt_scheduler.tasks import Task

# Checks and converts what a kernel's function returned, and gives the tuple of its results.
ResultChecker = Callable[[Any], Sequence[Any]]
_UNSET: Any = object()
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow")
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")


def call_untraced(kernel: Kernel, invoke: Callable[[], Any], check: ResultChecker, use: str) -> Any:
    """Call a kernel's function by `invoke`. `use` is from `call_sites.use_of_result`."""
    waits_on = kernel.effects.waits_on
    if waits_on in ("trio", "asyncio"):
        coroutine = KernelCoroutine(kernel, invoke(), check)
        if use == call_sites.AWAITED:
            return coroutine.run_on_its_loop()
        return coroutine.value() if use == call_sites.DISCARDED else coroutine
    if waits_on == "thread" and untraced_deadline.time_left() is not None:
        result = _run_blocking(kernel, invoke)  # On a thread, so that it can be abandoned.
    else:
        result = invoke()
    is_awaited = use == call_sites.AWAITED and not hasattr(result, "__await__")
    return call_sites.ready(result) if is_awaited else result


class KernelCoroutine(Coroutine[Any, Any, Any]):
    """The coroutine of an async kernel, which also stands for the kernel's results.

    An event loop runs it as any other. If it is used as an array or unpacked instead, it runs
    then, and this thread waits for it.
    """

    def __init__(
        self, kernel: Kernel, coroutine: Coroutine[Any, Any, Any], check: ResultChecker
    ) -> None:
        self._kernel, self._coroutine, self._check, self._value = kernel, coroutine, check, _UNSET

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.CoroutineType  # For `inspect.iscoroutine`.

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        if self._value is not _UNSET:
            return call_sites.ready(self._value).__await__()
        return self._coroutine.__await__()

    async def run_on_its_loop(self) -> Any:
        """Await the kernel: here if the running loop is of its kind, or else in the background."""
        host = hosts.current()
        if self._value is not _UNSET or running_library() == self._kernel.effects.waits_on:
            return await self
        call = _begin(self._kernel, lambda: self._coroutine)
        with contextlib.closing(self):  # It may be cancelled before it starts.
            await host.protect(host.run, call, None)
        return _outcome(self._kernel, call)

    def value(self) -> Any:
        """The kernel's results as traced code gets them, for which this thread may have to wait."""
        if self._value is _UNSET:
            with contextlib.closing(self):
                returned = _run_blocking(self._kernel, lambda: self._coroutine)
            results = self._check(returned)
            self._value = results[0] if len(results) == 1 else tuple(results) or None
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            return getattr(self.value(), name)
        if name.startswith("cr_") or name in ("__name__", "__qualname__"):
            return getattr(self._coroutine, name)
        raise AttributeError(f"a call of {self._kernel.name} has no attribute {name!r}")

    def __bool__(self) -> bool:
        return True  # As for any coroutine. Otherwise `__len__` would run it.

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        if self._value is _UNSET:
            return f"<a call of {self._kernel.name}, which runs when it is awaited or used>"
        return repr(self._value)


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    """Give `KernelCoroutine` a special method that applies `function` to its value."""

    def method(self: KernelCoroutine, *others: Any) -> Any:
        operands = [self.value(), *map(value_of, others)]
        return function(*(reversed(operands) if reflected else operands))

    setattr(KernelCoroutine, name, method)


for _name in (*_ARITHMETIC, *_BITWISE):
    _forward(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _forward(f"__r{_name}__", getattr(operator, f"__{_name}__"), reflected=True)
for _name in (*_COMPARISONS, "neg", "pos", "abs", "invert", "index", "getitem", "setitem"):
    _forward(f"__{_name}__", getattr(operator, _name))
for _builtin in (iter, len, int, float):
    _forward(f"__{_builtin.__name__}__", _builtin)


def value_of(x: Any) -> Any:
    """The value of a `KernelCoroutine`, or else `x` itself."""
    return x.value() if type(x) is KernelCoroutine else x


def running_library() -> str | None:
    """The async library whose task is running on this thread: "trio", "asyncio" or None."""
    import asyncio

    import trio

    if trio.lowlevel.in_trio_task():
        return "trio"
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return None
    return "asyncio"


def _begin(kernel: Kernel, function: Callable[[], Any]) -> CallContext:
    """Return a call that runs `function` as a task, in the place where `kernel` waits."""
    call = CallContext(default_engine())
    task = Task(call, function, contextvars.copy_context(), f"kernel {kernel.name}")

    def frame() -> Frame:
        assert kernel.effects.waits_on is not None
        yield start_task(task, kernel.effects.waits_on)
        return [task.signal]

    call.begin(frame())
    return call


def _outcome(kernel: Kernel, call: CallContext) -> Any:
    """Return what the task of a call from `_begin` returned, or raise what it raised."""
    results, error = call.outcome()
    if isinstance(error, Expired):
        raise DeadlineError(f"kernel {kernel.name} did not finish within mlrt.try_call's timeout")
    if error is not None or (error := results[0].error) is not None:
        raise error
    return results[0].value


@interrupts.protect
def _run_blocking(kernel: Kernel, function: Callable[[], Any]) -> Any:
    if background.on_background_loop():
        raise Error(f"using {kernel.name}'s result would block the loop that it needs: await it")
    call = _begin(kernel, function)
    on_thread.run(call, untraced_deadline.time_left(), waits=True)
    return _outcome(kernel, call)
