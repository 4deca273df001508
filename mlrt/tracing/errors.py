"""Finds the user's line, and words the errors that name it."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
from types import FrameType
from typing import Any

from mlrt.errors import TraceError, printable
from mlrt.ir.graph import Location

_LIBRARIES = {"mlrt", "mlrt_ops", "numpy", "contextlib", "functools", "copy"}


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def asked_by_user() -> bool:
    """Whether the function that calls this was reached from code other than mlrt's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "typing"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("mlrt", "mlrt_ops")


def user_location() -> Location:
    frame = _user_frame()
    # Locations are saved with the program, so they hold no folder of this machine.
    return Location(os.path.basename(frame.f_code.co_filename), frame.f_lineno)


def defined_at(function: Any) -> Location:
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None:
        return user_location()
    return Location(os.path.basename(code.co_filename), code.co_firstlineno)


def trace_error(
    problem: str, instead: str = "", frame: FrameType | None = None, line: int = 0
) -> TraceError:
    frame = frame or _user_frame()
    file, line = frame.f_code.co_filename, line or frame.f_lineno
    source, place = linecache.getline(file, line).strip(), Location(os.path.basename(file), line)
    lines = [f"{place}: {problem}", source and f"    {source[:200]}", instead]
    return TraceError(printable("\n".join(filter(None, lines))))
