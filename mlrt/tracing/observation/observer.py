"""Notes the calls that are made while a function is traced."""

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
from mlrt_scheduler.packages import MLRT_PACKAGES, package_of


class Site(NamedTuple):
    """An instruction of the user's code, by the `f_lasti` of a frame that was running it."""

    code: CodeType
    offset: int


class Source(enum.Enum):
    CLOCK = "the time"
    ENTROPY = "a random number"


_USER, _MLRT, _LIBRARY = "user", "mlrt", "library"  # Whose code a frame runs.
_TIMERS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCKS = {timer + unit for timer in _TIMERS for unit in ("", "_ns")}
# These read the clock unless they get more arguments than this.
_CONVERTERS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_DATES = {"now", "utcnow", "today"}
_ENTROPY = {"urandom", "getrandom"}
# PyTorch's draws, from a generator that the traced code may have seeded.
_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial"}
_WATCHED = {
    *_CLOCKS,
    *_CONVERTERS,
    *_DATES,
    *_ENTROPY,
    *_DRAWS,
    "seed",
    "get",
    "set",
    "copy_context",
}
# What these packages read, they return. Another library may read the clock for its own ends.
_FORWARDING = {"random", "secrets", "uuid"}
# Nothing that happens inside these packages reaches the program, or happens again.
_IGNORED = {"logging", "warnings", "loguru", "structlog", "importlib", "_frozen_importlib"}
# Each op is recorded under one of these. Code objects are slow to hash.
_RECORDING = {id(Scope.emit.__code__), id(dispatch.call.__code__)}


def _is_cleanup(frame: FrameType) -> bool:
    """Whether it is a finalizer or a callback of the garbage collector, which can run anywhere."""
    code = frame.f_code
    return (
        code.co_name == "__del__"
        or code.co_qualname == "finalize.__call__"
        or any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)
    )


def _site(frame: FrameType) -> Site:
    return Site(frame.f_code, frame.f_lasti)


class Observer:
    """What one run of a traced function has done, with the path that it took through `covered`."""

    def __init__(self, is_library: Callable[[str], bool], covered: Iterable[CodeType]) -> None:
        self.readings: dict[Site, Source] = {}
        self.unset: dict[Site, set[str]] = {}  # The locals that were None at a reading of entropy.
        self.copies_context = False  # It can then read any context variable without `get`.
        # Where each variable was read, and whether the user's code itself called `get`.
        self.context_reads: dict[contextvars.ContextVar[Any], dict[Site, bool]] = {}
        self.may_vary = False  # It has made a reading, or a call that may hide one.
        self.codes: set[CodeType] = set()  # The user's functions that ran.
        self.op_sites: set[Site] = set()  # Those during which an op was recorded.
        self.callees: dict[Site, set[CodeType]] = collections.defaultdict(set)
        # Where each return or yield went on; None for a result that mlrt got.
        self.callers: dict[Site, set[Site | None]] = collections.defaultdict(set)
        self.coverage = Coverage(covered)
        # The calls and returns that have been noted. The codes are kept so that their ids last.
        self._noted: dict[tuple[object, ...], tuple[CodeType, CodeType]] = {}
        self._is_library = is_library
        self._owners: dict[Any, str] = {}  # By the module's name.
        self.hook = ProfileHook(self._event)

    def run(self, function: Callable[[], Any]) -> Any:
        return self.coverage.run(lambda: self.hook.run(function))

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_return":
            return
        owner = self._owners.get(frame.f_globals.get("__name__")) or self._owner(frame)
        if owner is _MLRT:  # Most events are, so they must cost little.
            if event == "call" and id(frame.f_code) in _RECORDING:
                self.op_sites.update(_site(x) for x in _stack(frame) if self._owner(x) is _USER)
        elif event == "c_call":
            if getattr(argument, "__name__", "") in _WATCHED:
                self._c_call(frame, argument)
        elif owner is _USER and (event == "call" or self.readings or self.context_reads):
            back = frame.f_back or frame
            key = event, id(frame.f_code), frame.f_lasti, id(back.f_code), back.f_lasti
            if key not in self._noted and event != "c_exception":
                if self._owner(back) is _USER:  # A library's frame may serve another user next.
                    self._noted[key] = frame.f_code, back.f_code
                self._call(frame) if event == "call" else self._return(frame)

    def _owner(self, frame: FrameType) -> str:
        if (module := frame.f_globals.get("__name__")) not in self._owners:
            package = package_of(frame)
            other = _LIBRARY if self._is_library(package) else _USER
            self._owners[module] = _MLRT if package in MLRT_PACKAGES else other
        return self._owners[module]

    def _call(self, frame: FrameType) -> None:
        self.codes.add(frame.f_code)
        if frame.f_back is not None and self._owner(frame.f_back) is _USER:
            self.callees[_site(frame.f_back)].add(frame.f_code)

    def _return(self, frame: FrameType) -> None:
        if caller := self._on_behalf(frame.f_back)[0]:
            is_users = self._owner(caller) is _USER
            self.callers[_site(frame)].add(_site(caller) if is_users else None)

    def _on_behalf(self, frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
        """The nearest frame that is not a library's, and the libraries' frames below it."""
        below = []
        while frame is not None and self._owner(frame) is _LIBRARY:
            below.append(frame)
            frame = frame.f_back
        return (None if any(package_of(x) in _IGNORED for x in below) else frame), below

    def _c_call(self, frame: FrameType, function: Any) -> None:
        name, receiver = function.__name__, getattr(function, "__self__", None)
        variable = receiver if isinstance(receiver, contextvars.ContextVar) else None
        source = _source(frame, name, receiver)
        self.copies_context |= name == "copy_context" and self._owner(frame) is _USER
        if not (variable or source or name in _DRAWS):
            return
        caller, below = self._on_behalf(frame)
        if caller is None or self._owner(caller) is not _USER:
            return
        if any(package_of(each) in _IGNORED or _is_cleanup(each) for each in _stack(frame)):
            return
        if variable and name == "get":
            self.context_reads.setdefault(variable, {})[_site(caller)] = not below
        elif variable:
            self.may_vary |= not below  # The user's code may count in it.
        else:
            self.may_vary = True
            forwarded = all(package_of(each) in _FORWARDING for each in below)
            if source and (forwarded or below[-1].f_code.co_name in _DATES):
                self.readings[_site(caller)] = source
                if source is Source.ENTROPY:
                    variables = caller.f_locals.items()
                    self.unset[_site(caller)] = {name for name, x in variables if x is None}


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from this one out to where tracing began."""
    while frame is not None and frame.f_code is not ProfileHook.run.__code__:
        yield frame
        frame = frame.f_back


def _source(frame: FrameType, name: str, receiver: Any) -> Source | None:
    """What the C function of this name reads, when `frame` calls it."""
    if getattr(receiver, "__name__", None) == "time":
        count = frame.f_code.co_code[frame.f_lasti + 1]  # The call's number of arguments.
        return Source.CLOCK if name in _CLOCKS or count <= _CONVERTERS.get(name, -1) else None
    if name in _DATES and isinstance(receiver, type):
        return Source.CLOCK
    if name == "seed" and frame.f_code is random.Random.seed.__code__:
        return Source.ENTROPY if frame.f_locals["a"] is None else None
    return Source.ENTROPY if name in _ENTROPY else None
