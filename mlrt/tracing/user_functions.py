"""Calls the user's functions while tracing, and sorts what they return."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrt.api.lists import TensorList
from mlrt.api.variables import Variable
from mlrt.tracing.errors import trace_error
from mlrt.tracing.lists import new_list
from mlrt.tracing.scope import call_with_observation
from mlrt.tracing.side_effects import contained
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray
from mlrt.values.pytrees import NUMBERS, PLAIN

_EVENT_LOOPS = ("asyncio", "trio", "anyio")
_WAITS = (
    "traced code has no event loop, and can await only kernels, programs and what mlrt.spawn gives",
    "Independent steps overlap by themselves. For a timeout, use mlrt.try_call; put other waiting "
    "in a kernel.",
)


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An `async def` is run to its end: what it may await is there at once."""
    if not callable(function):
        raise trace_error(f"this needs a function, not a {type(function).__name__}")
    result = call_with_observation(True, function, *args, **kwargs)
    if not inspect.iscoroutine(result):
        return result
    try:
        call_with_observation(True, result.send, None)
        # Thrown in, so that the traceback shows the line that waits.
        result.throw(trace_error(*_WAITS, result.cr_frame))
    except StopIteration as finished:
        return finished.value
    except (RuntimeError, TypeError) as error:
        for (frame, line), (called, _) in itertools.pairwise(
            traceback.walk_tb(error.__traceback__)
        ):
            if str(called.f_globals.get("__name__")).partition(".")[0] in _EVENT_LOOPS:
                raise trace_error(*_WAITS, frame, line) from error
        raise
    raise trace_error("this function went on waiting, which traced code cannot do")


def invoke_inner(body: Callable[..., Any], /, *operands: Any) -> Any:
    """For a function that the program may run any number of times, or none."""
    with contained(body, operands):
        return invoke(body, *operands)


def lift(leaf: Any) -> Any:
    """A tracer for a leaf that holds numbers. None, a string and their like stay as they are."""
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
    raise trace_error(
        f"a program cannot hand on a {type(leaf).__name__}",
        "Use arrays and numbers, alone or in tuples, lists, dicts and dataclasses. "
        "For a future, use its result().",
    )
