"""Finds the line of the user's code that is being traced, and builds the errors that name it."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
from types import FrameType
from typing import Any

from mlrt.errors import TraceError, escape_controls
from mlrt.ir.graph import Location
from mlrt.tracing.placement import PLACEMENT

# Packages whose frames can lie between the user's code and the tracer.
_LIBRARIES = {"mlrt", "mlrt_ops", "numpy", "contextlib", "functools", "copy"}
_MAX_SOURCE_LENGTH = 200  # Characters of a quoted line: generated code can have very long ones.


def _user_frame() -> FrameType:
    """The innermost frame on the stack that belongs to none of `_LIBRARIES`."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def asked_by_user() -> bool:
    """Whether the function that calls this one was itself called from outside mlrt."""
    frame = sys._getframe(2)
    # `isinstance` goes through these modules for an abstract class or a protocol.
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "typing"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("mlrt", "mlrt_ops")


def user_location() -> Location:
    """The line of the user's code that is running."""
    frame = _user_frame()
    # Locations are saved with the program, so they hold no folder of this machine.
    file = os.path.basename(frame.f_code.co_filename)
    return Location(file, frame.f_lineno, device=PLACEMENT.get())


def defined_at(function: Any) -> Location:
    """The first line of `function`, or the user's current line if it has no Python code."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None:
        return user_location()
    return Location(os.path.basename(code.co_filename), code.co_firstlineno)


def trace_error(
    problem: str, instead: str = "", frame: FrameType | None = None, line: int = 0
) -> TraceError:
    """An error that states `problem`, quotes the user's line, and says what to write `instead`.

    `frame` and `line` choose the line to quote; by default it is the one that is running.
    """
    frame = frame or _user_frame()
    file, line = frame.f_code.co_filename, line or frame.f_lineno
    lines = [f"{Location(os.path.basename(file), line)}: {problem}"]
    if source := linecache.getline(file, line).strip():
        lines.append(f"    {source[:_MAX_SOURCE_LENGTH]}")
    if instead:
        lines.append(instead)
    return TraceError(escape_controls("\n".join(lines)))
