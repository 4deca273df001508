"""What a function reads besides its arguments: globals, closures, attributes and their arrays.

A trace holds these as constants, so it is good only while they stay as they were. They are found
by following, from the function, each name that its code mentions.
"""

from __future__ import annotations

import collections
import dis
import functools
import operator
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mlrt.tracing.bodies import PLAIN
from mlrt.tracing.tracer import Tracer
from mlrt_ops.dtypes import Array

MAX_PLACES = 10_000
MAX_ITEMS = 1024  # Of a longer list or dict, only the length is watched.
_ABSENT: Any = object()
_OURS = {"mlrt", "mlrt_ops", "mlrt_scheduler"}
_CONTAINERS = (list, dict, set, collections.deque)
# Code that mentions one of these may give another result each time that it runs.
_CHANCE = {"random", "default_rng", "urandom", "uuid4", "time", "perf_counter", "monotonic", "now"}

Key = tuple[int, Any]  # The id of what holds a value, and the value's name there.


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _contents(container: Any) -> list[Any]:
    if len(container) > MAX_ITEMS:
        return [len(container)]
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is list and type(b) is list:
        return len(a) == len(b) and all(map(_same, a, b))
    # By `repr`, so that -0.0 is not 0.0.
    return type(a) is type(b) and type(a) in (int, float, complex, str) and repr(a) == repr(b)


class Survey:
    """The surroundings of a function, as they are now."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.places: dict[Key, tuple[Callable[[], Any], Any]] = {}
        self.containers: dict[Key, tuple[Any, list[Any]]] = {}
        self.arrays: dict[Key, Array] = {}
        self.chancy = False
        self._home = ""
        self._codes: list[types.CodeType] = []
        self._names = {"__call__", "__getitem__"}
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[Any, set[str]]] = []  # With the names that were looked up.
        self._pending = collections.deque((x, "an argument") for x in (function, *arguments))
        while self._pending and len(self.places) + len(self.containers) < MAX_PLACES:
            self._visit(*self._pending.popleft())
            if not self._pending:  # New code may have mentioned more attributes.
                for holder, done in self._holders:
                    self._attributes(holder, sorted(self._names - done))
                    done |= self._names
        self.chancy |= not self._names.isdisjoint(_CHANCE)

    def _is_library(self, thing: Any) -> bool:
        package = _package(thing)
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        installed = "site-packages" in file or "dist-packages" in file
        standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
        return package in _OURS or (package != self._home and (installed or standard))

    def _place(self, holder: Any, name: str, read: Callable[[], Any]) -> None:
        if (id(holder), name) not in self.places:
            self.places[id(holder), name] = read, (value := read())
            self._pending.append((value, name))

    def _visit(self, thing: Any, name: str) -> None:
        if id(thing) in self._seen or (isinstance(thing, PLAIN) and not isinstance(thing, type)):
            return
        self._seen[id(thing)] = thing
        inside: Iterable[Any] = ()
        if isinstance(thing, np.ndarray):
            self.arrays[id(thing), name] = thing
        elif isinstance(thing, types.FunctionType):
            self._function(thing)
        elif isinstance(thing, np.random.Generator | np.random.RandomState | random.Random):
            self.chancy = True
        elif isinstance(thing, types.MethodType | types.BuiltinMethodType):
            inside = (getattr(thing, "__func__", None), thing.__self__)
        elif isinstance(thing, functools.partial):
            inside = (thing.func, *thing.args, *thing.keywords.values())
        elif isinstance(thing, property | functools.cached_property | staticmethod | classmethod):
            inside = [getattr(thing, each, None) for each in ("fget", "func", "__func__")]
        elif _package(type(thing)) in _OURS and not isinstance(thing, _CONTAINERS):
            inside = (getattr(thing, "__dict__", {}).get("_traced"),)  # Of an `mlrt.Function`.
        elif not (isinstance(thing, types.ModuleType | type) and self._is_library(thing)):
            if isinstance(thing, _CONTAINERS):
                self.containers[id(thing), name] = thing, (inside := _contents(thing))
            elif isinstance(thing, tuple):
                inside = thing[:MAX_ITEMS]
            if type(thing) not in (tuple, object, *_CONTAINERS):
                self._holders.append((thing, set()))
        self._pending.extend((item, name) for item in inside)

    def _function(self, function: types.FunctionType) -> None:
        if not self._home and _package(function) not in _OURS:
            self._home = _package(function)
        self._pending.append((vars(function).get("__wrapped__"), function.__name__))
        if self._is_library(function):
            return
        codes, scope = list(_codes(function.__code__)), function.__globals__
        self._codes += codes
        for code in codes:
            self._names.update(code.co_names)
            self._names.update(x for x in code.co_consts if type(x) is str and x.isidentifier())
            for name in filter(scope.__contains__, code.co_names):
                self._place(scope, name, functools.partial(scope.get, name, _ABSENT))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._place(cell, name, functools.partial(_cell_contents, cell))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._pending.append((default, "a default"))

    def _attributes(self, holder: Any, names: list[str]) -> None:
        is_class = isinstance(holder, type)
        classes = holder.__mro__ if is_class else type(holder).__mro__
        tables = [vars(each) for each in classes if not self._is_library(each)]
        own = {} if is_class else getattr(holder, "__dict__", {})
        for name in names:
            table = next((table for table in tables if name in table), None)
            if table is not None and isinstance(table[name], types.MemberDescriptorType):
                self._place(holder, name, functools.partial(getattr, holder, name, _ABSENT))
            elif table is not None:
                self._place(holder, name, functools.partial(_attribute, own, table, name))
            elif name in own:
                self._place(holder, name, functools.partial(own.get, name, _ABSENT))

    def changes(self, later: Survey) -> Iterator[tuple[Key, Any, Any]]:
        """What has another value in `later`: its key, and both values."""
        for old, new in ((self.places, later.places), (self.containers, later.containers)):
            for key in old.keys() & new.keys():
                if not _same(old[key][1], new[key][1]):
                    yield key, old[key][1], new[key][1]

    def is_read(self, name: str) -> bool:
        """Whether the code does more with `name` than to count in it, or to append to it."""
        instructions = (each for code in self._codes for each in dis.get_instructions(code))
        loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
        return sum(each.opname in loads and each.argval == name for each in instructions) > 1

    def checksums(self) -> dict[Key, int]:
        numeric = {k: x for k, x in self.arrays.items() if x.flags.writeable and x.dtype != object}
        return {key: zlib.crc32(x.ravel("K").view(np.uint8).data) for key, x in numeric.items()}


_STANDARD = random.__file__.removesuffix("random.py")


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _attribute(own: Any, table: Any, name: str) -> Any:
    return own[name] if name in own else table.get(name, _ABSENT)


def holds_state(old: Any, new: Any) -> bool:
    """Whether a place that held numbers was given a traced value, as a way to keep it."""
    if type(old) is list and type(new) is list:
        return any(map(holds_state, old, new))
    return isinstance(new, Tracer) and isinstance(old, np.ndarray | np.generic | int | float)


class Guard:
    """Tells, quickly, whether the surroundings are as they were when a trace ended."""

    def __init__(self, before: Survey, after: Survey, arrays: Callable[[], bool]) -> None:
        # What the function itself changes, such as a count of its runs, would never match. A value
        # that it made on first use is another matter.
        own = {
            key for key, old, _ in before.changes(after) if old is not None and old is not _ABSENT
        }
        places = [place for key, place in after.places.items() if key not in own]
        self._reads, self._values = [read for read, _ in places], [value for _, value in places]
        self._containers = [each for key, each in after.containers.items() if key not in own]
        self._arrays = arrays

    def holds(self) -> bool:
        if not all(map(operator.is_, map(operator.call, self._reads), self._values)):
            values = [read() for read in self._reads]
            if not _same(values, self._values):
                return False
            self._values = values
        for container, contents in self._containers:
            now = _contents(container)
            identical = len(now) == len(contents) and all(map(operator.is_, now, contents))
            if not (identical or _same(now, contents)):
                return False
        return self._arrays()
