"""Finds the line of the user's code that is being traced, and builds the errors that name it."""

from __future__ import annotations

import dis
import functools
import inspect
import linecache
import os
import random
import sys
from pathlib import Path
from types import FrameType
from typing import Any

from mlrt.errors import Error, InputError, TraceError, escape_controls
from mlrt.ir.graph import Location
from mlrt.tracing.placement import PLACEMENT
from mlrt.values.active_trace import RECORDER

# Packages whose frames can lie between the user's code and the tracer.
_LIBRARIES = {"mlrt", "mlrt_ops", "numpy", "contextlib", "functools", "copy"}
_STDLIB_FOLDER = random.__file__.removesuffix("random.py")
_MAX_SOURCE_LENGTH = 200  # Characters of a quoted line: generated code can have very long ones.


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@functools.cache
def is_installed(package: str) -> bool:
    """Whether an imported package is in the standard library, or was put there by an installer."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_stdlib = package in sys.stdlib_module_names and (not file or file.startswith(_STDLIB_FOLDER))
    if is_stdlib or "site-packages" in file or "dist-packages" in file:
        return True
    return bool(file) and any(Path(file).parent.parent.glob(f"{package}-*.dist-info"))


def _user_frame() -> FrameType:
    """The innermost frame on the stack that belongs to none of `_LIBRARIES`."""
    frame = sys._getframe(1)
    while frame.f_back and _package_of(frame) in _LIBRARIES:
        frame = frame.f_back
    return frame


def asked_by_user() -> bool:
    """Whether the function that calls this one was itself called from outside mlrt."""
    frame = sys._getframe(2)
    # `isinstance` goes through these modules for an abstract class or a protocol.
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "typing"):
        frame = frame.f_back
    return _package_of(frame) not in ("mlrt", "mlrt_ops")


def undispatched_numpy_function() -> str:
    """The name of the function of NumPy's that the user called, if NumPy is running it itself.

    NumPy does that when none of the arguments that it dispatches on is traced. Otherwise the name
    is empty. Call this from a tracer's method.
    """
    frame, name = sys._getframe(1), ""
    while frame.f_back and _package_of(frame) == "mlrt":
        frame = frame.f_back
    while frame.f_back and _package_of(frame) == "numpy":
        frame, name = frame.f_back, frame.f_code.co_qualname
    return "" if _package_of(frame) == "mlrt" else name


def keywords_of_call(frame: FrameType) -> tuple[Any, ...]:
    """The names of the keyword arguments that are spelt out in the call that `frame` is making."""
    code = frame.f_code
    executed = [x for x in dis.get_instructions(code) if x.offset <= frame.f_lasti]
    # The names are one constant, loaded just before the instructions that make the call.
    for instruction in reversed(executed):
        if instruction.opname not in ("CALL", "CALL_KW", "PRECALL", "EXTENDED_ARG"):
            has_names = instruction.opname == "KW_NAMES" or executed[-1].opname == "CALL_KW"
            return tuple(code.co_consts[instruction.arg or 0]) if has_names else ()
    return ()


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
    if caller := _caller_of_library(frame):
        location = Location(os.path.basename(caller.f_code.co_filename), caller.f_lineno)
        lines.append(f"That line is in {_package_of(frame)}, which is called at {location}.")
    if instead:
        lines.append(instead)
    return TraceError(escape_controls("\n".join(lines)))


def _caller_of_library(frame: FrameType) -> FrameType | None:
    """If `frame` is in an installed library, return the frame of the traced code that called it."""
    caller: FrameType | None = frame
    while caller and _package_of(caller) != "mlrt" and is_installed(_package_of(caller)):
        caller = caller.f_back
    return None if caller is None or caller is frame or _package_of(caller) == "mlrt" else caller


def usage_error(problem: str) -> Error:
    """A `TraceError` in traced code, and an `InputError` outside it."""
    return trace_error(problem) if RECORDER.get() else InputError(escape_controls(problem))
