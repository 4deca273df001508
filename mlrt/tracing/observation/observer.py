"""Notes the calls that are made while a function is traced, from the events of the profile hook.

Each frame runs code of one of three kinds: the user's, mlrt's, or an installed library's. All that
is noted is attributed to an instruction of the user's code, where the taint analysis can start.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import gc
import random
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from mlrt.tracing import dispatch
from mlrt.tracing.observation.coverage import Coverage
from mlrt.tracing.observation.profile_hook import ProfileHook
from mlrt.tracing.scope import Scope
from mlrt_scheduler.frame_packages import MLRT_PACKAGES, package_of


class CodeOffset(NamedTuple):
    """An instruction of the user's code, by the `f_lasti` of a frame that was running it."""

    code: CodeType
    offset: int


class Source(enum.Enum):
    """The origin of a nondeterministic value. The members' values are the words that errors use."""

    CLOCK = "the time"
    ENTROPY = "a random number"


_USER, _MLRT, _LIBRARY = "user", "mlrt", "library"  # Whose code a frame runs.

# The names of the C functions that matter.
_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {timer + unit for timer in _TIMERS for unit in ("", "_ns")}
# Functions that read the clock unless they get more than this many arguments.
_TIME_CONVERTERS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_DATES = {"now", "utcnow", "today"}
_ENTROPY = {"urandom", "getrandom"}
# PyTorch's draws, from a generator that the traced code may have seeded.
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}
_CONTEXT_CALLS = {"get", "set", "copy_context"}
_WATCHED = {*_CLOCKS, *_TIME_CONVERTERS, *_DATES, *_ENTROPY, *_TORCH_DRAWS, *_CONTEXT_CALLS, "seed"}

# Packages that return what they read. Another library may read the clock for its own ends.
_FORWARDING_PACKAGES = {"random", "secrets", "uuid"}
# Nothing that happens inside these packages reaches the program, or happens again.
_IGNORED_PACKAGES = {"logging", "warnings", "loguru", "structlog", "importlib", "_frozen_importlib"}
# The functions under which every op is recorded. The set has ids, as code objects hash slowly.
_RECORDING_CODE_IDS = {id(Scope.emit.__code__), id(dispatch.call.__code__)}


class Observer:
    """Runs a traced function once, and notes what it does.

    `is_library` tells whether a top-level package is a library's. The branches that the run takes
    are recorded for the functions in `covered`.
    """

    def __init__(self, is_library: Callable[[str], bool], covered: Iterable[CodeType]) -> None:
        self.nondeterministic_reads: dict[CodeOffset, Source] = {}
        # For each read of entropy, the caller's locals that were None: one may have been the seed.
        self.none_locals: dict[CodeOffset, set[str]] = {}
        self.copies_context = False  # The code can then read any context variable without `get`.
        # Where each variable was read, and whether the user's code itself called `get`.
        self.context_reads: dict[contextvars.ContextVar[Any], dict[CodeOffset, bool]] = {}
        self.may_vary = False  # There was a nondeterministic read, or a call that may hide one.
        self.codes: set[CodeType] = set()  # The user's functions that ran.
        self.op_offsets: set[CodeOffset] = set()  # The instructions during which ops were recorded.
        # For each call, the user's functions that it ran.
        self.callees: dict[CodeOffset, set[CodeType]] = collections.defaultdict(set)
        # For each return or yield, the calls that got its value. None means mlrt.
        self.callers: dict[CodeOffset, set[CodeOffset | None]] = collections.defaultdict(set)
        self.coverage = Coverage(covered)
        # The calls and returns that have been noted. The codes are kept so that their ids last.
        self._noted: dict[tuple[object, ...], tuple[CodeType, CodeType]] = {}
        self._is_library = is_library
        self._owners: dict[Any, str] = {}  # Caches `_owner`, by the module's name.
        self.hook = ProfileHook(self._on_event)

    def run(self, function: Callable[[], Any]) -> Any:
        return self.coverage.run(lambda: self.hook.run(function))

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle a profile event: note a recorded op, a C call, a call or a return."""
        if event == "c_return":
            return
        owner = self._owners.get(frame.f_globals.get("__name__")) or self._owner(frame)
        if owner is _MLRT:  # Most events are mlrt's own, so they must cost little.
            if event == "call" and id(frame.f_code) in _RECORDING_CODE_IDS:
                self.op_offsets.update(_offset(x) for x in _stack(frame) if self._owner(x) is _USER)
        elif event == "c_call":
            if getattr(argument, "__name__", "") in _WATCHED:
                self._note_c_call(frame, argument)
        # Returns matter only once there is a value to follow.
        elif owner is _USER and (
            event == "call" or self.nondeterministic_reads or self.context_reads
        ):
            caller = frame.f_back or frame
            key = event, id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti
            if key not in self._noted and event != "c_exception":
                if self._owner(caller) is _USER:  # A library's frame may serve another user next.
                    self._noted[key] = frame.f_code, caller.f_code
                if event == "call":
                    self._note_call(frame)
                else:
                    self._note_return(frame)

    def _owner(self, frame: FrameType) -> str:
        """Whose code the frame runs: `_USER`, `_MLRT` or `_LIBRARY`."""
        if (module := frame.f_globals.get("__name__")) not in self._owners:
            package = package_of(frame)
            if package in MLRT_PACKAGES:
                self._owners[module] = _MLRT
            else:
                self._owners[module] = _LIBRARY if self._is_library(package) else _USER
        return self._owners[module]

    def _note_call(self, frame: FrameType) -> None:
        self.codes.add(frame.f_code)
        if frame.f_back is not None and self._owner(frame.f_back) is _USER:
            self.callees[_offset(frame.f_back)].add(frame.f_code)

    def _note_return(self, frame: FrameType) -> None:
        caller, _ = self._skip_libraries(frame.f_back)
        if caller:
            is_user = self._owner(caller) is _USER
            self.callers[_offset(frame)].add(_offset(caller) if is_user else None)

    def _skip_libraries(self, frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
        """The nearest frame that is not a library's, and the libraries' frames on the way to it.

        The first is None if the way leads through one of the `_IGNORED_PACKAGES`.
        """
        library_frames = []
        while frame is not None and self._owner(frame) is _LIBRARY:
            library_frames.append(frame)
            frame = frame.f_back
        is_ignored = any(package_of(x) in _IGNORED_PACKAGES for x in library_frames)
        return (None if is_ignored else frame), library_frames

    def _note_c_call(self, frame: FrameType, function: Any) -> None:
        """Note the call that `frame` makes of a C function with one of the `_WATCHED` names."""
        name, receiver = function.__name__, getattr(function, "__self__", None)
        variable = receiver if isinstance(receiver, contextvars.ContextVar) else None
        source = _source(frame, name, receiver)
        self.copies_context |= name == "copy_context" and self._owner(frame) is _USER
        if not (variable or source or name in _TORCH_DRAWS):
            return
        caller, library_frames = self._skip_libraries(frame)
        if caller is None or self._owner(caller) is not _USER or _is_incidental(frame):
            return
        if variable and name == "get":
            self.context_reads.setdefault(variable, {})[_offset(caller)] = not library_frames
        elif variable:
            self.may_vary |= not library_frames  # The user's code may keep a count in it.
        else:
            self.may_vary = True
            if source and _passes_result_on(library_frames):
                self._note_read(caller, source)

    def _note_read(self, caller: FrameType, source: Source) -> None:
        self.nondeterministic_reads[_offset(caller)] = source
        if source is Source.ENTROPY:
            variables = caller.f_locals.items()
            self.none_locals[_offset(caller)] = {name for name, x in variables if x is None}


def _offset(frame: FrameType) -> CodeOffset:
    return CodeOffset(frame.f_code, frame.f_lasti)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to where tracing began."""
    while frame is not None and frame.f_code is not ProfileHook.run.__code__:
        yield frame
        frame = frame.f_back


def _is_incidental(frame: FrameType) -> bool:
    """Whether `frame` runs on behalf of logging, an import or the garbage collector."""
    return any(package_of(x) in _IGNORED_PACKAGES or _is_cleanup(x) for x in _stack(frame))


def _is_cleanup(frame: FrameType) -> bool:
    """Whether `frame` runs a finalizer or a `gc` callback, which can run anywhere."""
    code = frame.f_code
    return (
        code.co_name == "__del__"
        or code.co_qualname == "finalize.__call__"
        or any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)
    )


def _passes_result_on(library_frames: list[FrameType]) -> bool:
    """Whether the user's code gets what was read below these frames, which are innermost first."""
    is_forwarded = all(package_of(frame) in _FORWARDING_PACKAGES for frame in library_frames)
    return is_forwarded or library_frames[-1].f_code.co_name in _DATES


def _source(frame: FrameType, name: str, receiver: Any) -> Source | None:
    """Return the clock or entropy source that a call of the C function `name` reads, or None."""
    if getattr(receiver, "__name__", None) == "time":
        argument_count = frame.f_code.co_code[frame.f_lasti + 1]  # The operand of the CALL.
        reads_clock = name in _CLOCKS or argument_count <= _TIME_CONVERTERS.get(name, -1)
        return Source.CLOCK if reads_clock else None
    if name in _DATES and isinstance(receiver, type):
        return Source.CLOCK
    if name == "seed" and frame.f_code is random.Random.seed.__code__:
        return Source.ENTROPY if frame.f_locals["a"] is None else None  # `a` is the seed.
    return Source.ENTROPY if name in _ENTROPY else None
