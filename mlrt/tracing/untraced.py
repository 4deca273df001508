"""The control-flow helpers as plain Python, for a function whose decorator has been removed.

The user's functions run on the calling thread and in order, so that a debugger can step into them.
As in traced code, they may be `async def`, and a helper may be awaited or not. So a helper that
needs their results is a coroutine, which `run` either hands to the `await` or runs to its end.
"""

from __future__ import annotations

import bdb
import contextvars
import inspect
import types
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from mlrt.api.lists import TensorList
from mlrt.api.untraced_kernels import KernelCoroutine, running_library
from mlrt.errors import DeadlineError, InputError
from mlrt.runtime import engine, untraced_deadline
from mlrt.values import call_sites, pytrees
from mlrt.values.lazy_coroutine import LazyCoroutine, value_of

Caller: TypeAlias = Callable[..., Awaitable[Any]]  # Calls a user's function on some operands.
Helper: TypeAlias = Callable[..., Coroutine[Any, Any, Any]]  # Takes a `Caller` first.


def call_branch(use: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Call the one function of a helper such as `cond`, and pass on what it returns.

    A coroutine stays one, since the caller may await it later, or make a task of it.
    """
    result = function(*operands)
    if use == call_sites.AWAITED:
        if isinstance(result, KernelCoroutine):
            return result.run_on_its_loop()
        return result if inspect.isawaitable(result) else call_sites.ready(result)
    if type(result) is types.CoroutineType:
        result = LazyCoroutine(result.__qualname__, result, _finish)
    return value_of(result) if use == call_sites.DISCARDED else result


def call_to_end(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Call `function`, and run any coroutines that it returns."""
    return _finish(function(*operands))


def run(use: str, helper: Helper, *arguments: Any) -> Any:
    """Run `helper`, or return its coroutine if `use`, from `call_sites`, says it is awaited."""
    if use == call_sites.AWAITED:
        return helper(_call_awaiting, *arguments)
    try:
        helper(_call_blocking, *arguments).send(None)
    except StopIteration as finished:
        return finished.value
    except RuntimeError as error:
        # Python replaces a `StopIteration` that leaves a coroutine. The user's is not in one.
        stop = error.__cause__
        origin = stop.__traceback__ if isinstance(stop, StopIteration) else None
        if stop and origin and origin.tb_frame.f_code is _call_blocking.__code__:
            raise stop from None
        raise
    raise AssertionError("`_call_blocking` never suspends")


async def _call_blocking(function: Callable[..., Any], *operands: Any) -> Any:
    return call_to_end(function, operands)


def _finish(result: Any) -> Any:
    if type(result) is types.CoroutineType:
        result = _run_on_new_loop(result)
    return _with_values(result)


async def _call_awaiting(function: Callable[..., Any], *operands: Any) -> Any:
    result = function(*operands)
    while isinstance(result, Coroutine):
        if isinstance(result, KernelCoroutine):
            result = result.run_on_its_loop()
        result = await _in_time(result)
    return _with_values(result)


def _with_values(tree: Any) -> Any:
    """Replace each `LazyCoroutine` in `tree` with its result."""
    leaves, structure = pytrees.flatten(tree)
    if {LazyCoroutine, KernelCoroutine}.isdisjoint(map(type, leaves)):
        return tree
    return pytrees.build(structure, iter([value_of(leaf) for leaf in leaves]))


def _run_on_new_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine under trio. If this thread has a loop, use another thread, and its kind."""
    import asyncio

    import trio

    def run_loop() -> Any:
        return (
            asyncio.run(_in_time(coroutine))
            if library == "asyncio"
            else trio.run(_in_time, coroutine)
        )

    if (library := running_library()) is None:
        return run_loop()
    with ThreadPoolExecutor(1, "mlrt-untraced") as thread:
        return thread.submit(contextvars.copy_context().run, run_loop).result()


async def _in_time(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Await `coroutine`. Cancel it and raise `DeadlineError` if a `try_call`'s timeout runs out."""
    import asyncio

    import trio

    if (seconds := untraced_deadline.time_left()) is None:
        return await coroutine
    if running_library() == "trio":
        with trio.move_on_after(seconds):
            return await coroutine
    else:
        try:
            async with asyncio.timeout(seconds) as scope:
                return await coroutine
        except TimeoutError:
            if not scope.expired():
                raise
    raise _TimedOut("a function did not finish within mlrt.try_call's timeout")


class _TimedOut(DeadlineError):
    """A timeout that ran out by an event loop's clock, which may not be the real one."""


async def try_call(
    caller: Caller,
    functions: Sequence[Callable[..., Any]],
    operands: Sequence[Any],
    timeout: float | None,
    location: str,
) -> Any:
    """Call the first of `functions`, or else the second. A fallback is logged as in a program."""
    (function, fallback), failure = functions, None
    with untraced_deadline.within(timeout) as deadline:
        try:
            result = await caller(function, *operands)
        except bdb.BdbQuit:  # The user is leaving the debugger.
            raise
        except Exception as error:
            failure = error
        is_late = deadline.time_left() == 0
    if not is_late and failure is None:
        return result
    fallbacks = (engine.substitute.get() or engine.default_engine()).fallbacks
    if failure is None or is_late or isinstance(failure, _TimedOut):
        fallbacks.timed_out(location, timeout)
    else:
        fallbacks.failed(location, failure)
    return await caller(fallback, *operands)


async def while_loop(
    caller: Caller, condition: Callable[..., Any], body: Callable[..., Any], state: Any
) -> Any:
    # The loop gets containers of its own, as it does in a program.
    leaves, structure = pytrees.flatten(state)
    copies = (x.copy() if type(x) is TensorList else value_of(x) for x in leaves)
    state = pytrees.build(structure, copies)
    while await caller(condition, state):
        if untraced_deadline.time_left() == 0:
            raise DeadlineError("a loop did not finish within mlrt.try_call's timeout")
        state = await caller(body, state)
    return state


async def map_rows(
    caller: Caller, function: Callable[..., Any], columns: list[Any], structure: pytrees.Structure
) -> Any:
    for column in columns:
        if not isinstance(column, TensorList) and not np.ndim(column):
            raise InputError(f"mlrt.map goes over arrays with rows, or TensorLists, not {column!r}")
    if len({len(column) for column in columns}) > 1 or not len(columns[0]):
        raise InputError("outside a trace, mlrt.map needs as many rows in each array, and some")
    rows = (pytrees.build(structure, iter(row)) for row in zip(*columns, strict=True))
    results = [await caller(function, row) for row in rows]
    result_structure = pytrees.flatten(results[0])[1]
    by_leaf = zip(*(pytrees.leaves_like(result_structure, x) for x in results), strict=True)
    stacked = (None if leaves[0] is None else np.stack(leaves) for leaves in by_leaf)
    return pytrees.build(result_structure, stacked)
