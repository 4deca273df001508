"""Finds the user's line, and words the errors that name it."""

from __future__ import annotations

import linecache
import os
import sys
from types import FrameType

from mlrt.errors import TraceError, printable
from mlrt.ir.graph import Location

_LIBRARIES = {"mlrt", "mlrt_ops", "numpy", "contextlib", "functools", "copy"}


def _user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame


def user_location() -> Location:
    frame = _user_frame()
    # Locations are saved with the program, so they hold no folder of this machine.
    return Location(os.path.basename(frame.f_code.co_filename), frame.f_lineno)


def refuse(problem: str, instead: str = "") -> TraceError:
    frame = _user_frame()
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    lines = [f"{user_location()}: {problem}", source and f"    {source[:200]}", instead]
    return TraceError(printable("\n".join(filter(None, lines))))
