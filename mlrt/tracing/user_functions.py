"""Calls the user's functions while tracing, and turns what they return into tracers."""

from __future__ import annotations

import inspect
import itertools
import reprlib
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.api.lists import TensorList
from mlrt.api.variables import Variable
from mlrt.tracing.errors import trace_error, usage_error
from mlrt.tracing.scope import call_observed
from mlrt.tracing.side_effects import forbid_side_effects
from mlrt.tracing.traced_list import new_list
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray
from mlrt.values.pytrees import NUMBERS, PLAIN

_EVENT_LOOPS = ("asyncio", "trio", "anyio")
_CANNOT_WAIT = (  # The problem, and what to write instead.
    "traced code has no event loop, and can await only kernels, programs and what mlrt.spawn gives",
    "Independent steps overlap by themselves. For a timeout, use mlrt.try_call; put other waiting "
    "in a kernel.",
)


def check_functions(*functions: Any) -> None:
    """Raise unless each can be called. The usual mistake is to pass a function's result."""
    for function in functions:
        if not callable(function):
            kind = "an array" if isinstance(function, Tracer | np.ndarray | np.generic) else None
            raise usage_error(
                f"this needs a function, not {kind or reprlib.repr(function)}: pass the function "
                "itself without calling it, or a lambda"
            )


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of the user's, with its calls observed.

    A coroutine is run to its end. All that traced code may await is ready at once, so a coroutine
    that suspends is an error.
    """
    check_functions(function)
    result = call_observed(function, *args, **kwargs)
    if not inspect.iscoroutine(result):
        return result
    try:
        call_observed(result.send, None)
        # Thrown in, so that the traceback shows the line that waits.
        result.throw(trace_error(*_CANNOT_WAIT, result.cr_frame))
    except StopIteration as finished:
        return finished.value
    except (RuntimeError, TypeError) as error:
        # An event loop's function fails in these ways when no loop is running.
        frames = traceback.walk_tb(error.__traceback__)
        for (frame, line), (callee, _) in itertools.pairwise(frames):
            if str(callee.f_globals.get("__name__")).partition(".")[0] in _EVENT_LOOPS:
                raise trace_error(*_CANNOT_WAIT, frame, line) from error
        raise
    raise trace_error("this function went on waiting, which traced code cannot do")


def invoke_inner(body: Callable[..., Any], /, *operands: Any) -> Any:
    """Call a branch or a body, which the program may run any number of times, or none.

    Such a function must not change the Python values of the code around it.
    """
    with forbid_side_effects(body, operands):
        return invoke(body, *operands)


def invoke_trip(function: Callable[..., Any], state: Any) -> Any:
    """Call a loop's body or condition, which may change only the new containers of `state`."""
    with forbid_side_effects(function):
        return invoke(function, state)


def lift(leaf: Any) -> Any:
    """A tracer for an array, a number, a variable or a `TensorList`.

    Other immutable leaves, such as None and strings, are returned as they are.
    """
    if isinstance(leaf, Tracer):
        return leaf
    if type(leaf) in NUMBERS:
        return WeakScalar(asarray(leaf).value)
    if isinstance(leaf, TensorList):
        return new_list(leaf, leaf.element)
    if isinstance(leaf, np.ndarray | np.generic | Variable) or hasattr(leaf, "__dlpack__"):
        return asarray(leaf)
    if isinstance(leaf, str) and "<traced " in leaf:
        raise trace_error(
            "this string was formatted from a traced value, which is not known yet",
            "Format it after the call, or in an @mlrt.kernel.",
        )
    if isinstance(leaf, PLAIN):
        return leaf
    if inspect.isgenerator(leaf) or inspect.isasyncgen(leaf):
        raise trace_error(
            "traced code cannot return a generator",
            "Return a list; or, to stream results, write mlrt.emit(value) in place of `yield`.",
        )
    raise trace_error(
        f"traced code cannot return or pass on a value of type {type(leaf).__name__}",
        "Use arrays and numbers, alone or in tuples, lists, dicts and dataclasses. "
        "For a future, use its result().",
    )
