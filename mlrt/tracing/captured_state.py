"""What a function reads besides its arguments: globals, closures, attributes and their arrays.

A trace holds these as constants, so it is good only while they stay as they were. They are found
by following, from the function, each name that its code mentions.
"""

from __future__ import annotations

import collections
import contextvars
import dis
import functools
import gc
import itertools
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlrt.values import dlpack
from mlrt.values.pytrees import PLAIN
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError
from mlrt_scheduler import forks
from mlrt_scheduler.packages import MLRT_PACKAGES

MAX_PLACES = 20_000
ABSENT: Any = object()
_STANDARD = random.__file__.removesuffix("random.py")
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Each of these shows another container, which is the only thing that it refers to.
_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
# NumPy and pandas read the clock in compiled code, whose calls cannot be observed.
_UNOBSERVED = {"now", "today"}
# Code that mentions one of these may read attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")

Key = tuple[int, str]  # The id of a container, an array or a place's holder; and the name for it.


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def same(a: Any, b: Any) -> bool:
    # By `repr`, so that -0.0 is not 0.0.
    return a is b or (
        type(a) is type(b) and type(a) in (int, float, complex, str) and repr(a) == repr(b)
    )


def all_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


class CapturedState:
    """The surroundings of a function as they are now, apart from the things with `skipped` ids."""

    def __init__(
        self, function: Any, arguments: Iterable[Any], skipped: Container[int] = ()
    ) -> None:
        self.places: dict[Key, tuple[Callable[[], Any], Any]] = {}  # How to read it; its value.
        self.containers: dict[Key, tuple[Any, list[Any]]] = {}
        self.arrays: dict[Key, Array] = {}
        self.generators: dict[Key, Any] = {}  # Of random numbers, or iterators.
        self.context_variables: list[contextvars.ContextVar[Any]] = []
        self.thread_locals: list[threading.local] = []
        self._seen: dict[int, Any] = {}
        self._skipped = skipped
        self._home = ""
        self._codes: list[types.CodeType] = []
        self._names: set[str] = set()
        self._holders: list[tuple[Any, set[str]]] = []  # With the names that were looked up.
        self._pending = collections.deque((x, "an argument") for x in (function, *arguments))
        while self._pending and len(self.places) + len(self.containers) < MAX_PLACES:
            self._visit(*self._pending.popleft())
            if not self._pending:  # New code may have mentioned more attributes.
                for holder, done in self._holders:
                    self._attributes(holder, done)
        self.is_whole = not self._pending
        if "random" in self._names:
            for draw in (random.random, np.random.normal):
                self._visit(getattr(draw, "__self__", None), "random")

    @property
    def may_vary(self) -> bool:
        """Whether the function can reach something that varies in a way that no call shows."""
        return bool(self.generators) or not self._names.isdisjoint(_UNOBSERVED)

    @forks.cached_property
    def data(self) -> set[int]:
        """The ids of its containers, arrays and generators."""
        return {key[0] for key in (*self.containers, *self.arrays, *self.generators)}

    def _is_library(self, thing: Any) -> bool:
        return self.is_library_package(_package(thing))

    def is_library_package(self, package: str) -> bool:
        return package in MLRT_PACKAGES or (package != self._home and _is_installed(package))

    def _place(self, holder: Any, name: str, read: Callable[[], Any]) -> None:
        if (id(holder), name) not in self.places:
            self.places[id(holder), name] = read, (value := read())
            self._pending.append((value, name))

    def _visit(self, thing: Any, name: str) -> None:
        kind, key = type(thing), (id(thing), name)
        if issubclass(kind, PLAIN) and not issubclass(kind, type):
            return
        if id(thing) in self._seen or id(thing) in self._skipped:
            return
        self._seen[id(thing)] = thing
        inside: Iterable[Any] = ()
        if _package(kind) in MLRT_PACKAGES and not issubclass(kind, _CONTAINERS):
            inside = (getattr(thing, "__dict__", {}).get("_traced"),)  # Of an `mlrt.Function`.
        elif issubclass(kind, np.ndarray):
            self.arrays[key] = thing
        elif hasattr(kind, "__dlpack__") and (array := _memory_of(thing)) is not None:
            self.arrays[key] = array
        elif kind is types.FunctionType:
            self._function(thing)
        elif issubclass(kind, (*_GENERATORS, Iterator)) and not hasattr(kind, "write"):
            self.generators[key] = thing
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            inside = (getattr(thing, "__func__", None), thing.__self__)
        elif issubclass(kind, (functools.partial, functools.partialmethod)):
            inside = (thing.func, *thing.args, thing.keywords)
        elif kind in _VIEWS:
            inside = gc.get_referents(thing)
        elif kind is weakref.ref:
            self._place(thing, name, thing)
        elif kind is contextvars.ContextVar:
            self.context_variables.append(thing)
            self._place(thing, name, functools.partial(_current_value, thing))
        elif issubclass(kind, (property, functools.cached_property, staticmethod, classmethod)):
            inside = [getattr(thing, each, None) for each in ("fget", "func", "__func__")]
        elif not (issubclass(kind, (types.ModuleType, type)) and self._is_library(thing)):
            if issubclass(kind, _CONTAINERS):
                self.containers[key] = thing, (inside := contents(thing))
            elif issubclass(kind, tuple):
                inside = thing
            if kind not in (tuple, object, *_CONTAINERS):
                self._holders.append((thing, set()))
            if issubclass(kind, threading.local):
                self.thread_locals.append(thing)
        self._pending.extend((item, name) for item in inside)

    def _function(self, function: types.FunctionType) -> None:
        if not self._home and _package(function) not in MLRT_PACKAGES:
            self._home = _package(function)
        self._pending.append((vars(function).get("__wrapped__"), function.__name__))
        if self._is_library(function):
            return
        codes, scope = list(_codes(function.__code__)), function.__globals__
        self._codes += codes
        self._holders.append((function, set()))
        for code in codes:
            self._names.update(code.co_names)
            self._names.update(x for x in code.co_consts if type(x) is str and x.isidentifier())
            for name in code.co_names:
                if name in scope:
                    self._place(scope, name, functools.partial(scope.get, name, ABSENT))
                elif name in sys.modules and _imports(code, name):
                    self._pending.append((sys.modules[name], name))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._place(cell, name, functools.partial(_cell_contents, cell))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                label = f"{function.__name__}.{name}"
                self._place(function, label, functools.partial(getattr, function, name))

    def _attributes(self, holder: Any, done: set[str]) -> None:
        is_class = isinstance(holder, type)
        classes = holder.__mro__ if is_class else type(holder).__mro__
        tables = [vars(each) for each in classes if not self._is_library(each)]
        own = {} if is_class else getattr(holder, "__dict__", {})
        is_per_thread = isinstance(holder, threading.local)
        # Operators run methods that no code names. Those never change, so they are not places.
        self._pending.extend(
            (method, name)
            for table in tables
            for name, method in table.items()
            if not done and name.startswith("__") and type(method) is types.FunctionType
        )
        reflects = not self._names.isdisjoint(_REFLECTION) and _is_instance(holder)
        unnamed = reflects or hasattr(type(holder), "__getattr__") or hasattr(holder, "keys")
        present = {*own, *itertools.chain(*tables)}
        names = (present & self._names).union(own if unnamed else ()) - done
        done |= {"", *names}
        for name in sorted(names, key=str):
            table = next((table for table in tables if name in table), None)
            if is_per_thread:
                self._place(holder, name, functools.partial(_of_thread, holder, table or {}, name))
            elif table is None:
                self._place(holder, name, functools.partial(own.get, name, ABSENT))
            elif isinstance(table[name], types.MemberDescriptorType):
                self._place(holder, name, functools.partial(getattr, holder, name, ABSENT))
            else:
                self._place(holder, name, functools.partial(_attribute, own, table, name))
        if is_per_thread:  # Another thread may have set an attribute that this one lacks.
            self._place(holder, "__dict__", functools.partial(_mentioned, holder, self._names))

    def changes(self) -> dict[Key, tuple[list[Any], list[Any]]]:
        """What has changed since the survey: the items that it had, and those that it has."""
        pairs = {key: ([old], [read()]) for key, (read, old) in self.places.items()}
        pairs |= {key: (old, contents(now)) for key, (now, old) in self.containers.items()}
        return {key: pair for key, pair in pairs.items() if not all_same(*pair)}

    def is_read(self, name: str) -> bool:
        """Whether the code does more with `name` than to count in it, or to append to it."""
        return not name.isidentifier() or any(_reads(code, name) for code in self._codes)

    def checksums(self) -> dict[Key, int]:
        return {
            key: zlib.crc32(np.asarray(x).tobytes() if x.dtype.hasobject else _bytes_of(x))
            for key, x in self.arrays.items()
            if x.flags.writeable
        }

    def generator_states(self) -> dict[Key, Any]:
        return {key: _state_of(generator) for key, generator in self.generators.items()}


@functools.cache
def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
    if standard or "site-packages" in file or "dist-packages" in file:
        return True
    return bool(file) and any(Path(file).parent.parent.glob(f"{package}-*.dist-info"))


def _is_instance(holder: Any) -> bool:
    return not isinstance(holder, types.ModuleType | types.FunctionType)


def _memory_of(tensor: Any) -> Array | None:
    try:
        return dlpack.borrow(tensor.detach() if hasattr(tensor, "detach") else tensor)
    except RuleError:
        return None


def _bytes_of(array: Array) -> Any:
    return np.asarray(array).ravel("K").view(np.uint8).data


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in generator.get_state()]
    if type(generator) is random.Random:
        return generator.getstate()
    return repr(generator), getattr(generator, "__length_hint__", int)()


def _imports(code: types.CodeType, name: str) -> bool:
    return any(x.opname == "IMPORT_NAME" and x.argval == name for x in dis.get_instructions(code))


def _reads(code: types.CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))

    def start(step: dis.Instruction) -> object:
        return step.positions and (step.positions.lineno, step.positions.col_offset)

    counts = {start(step) for step in steps if step.opname == "BINARY_OP" and step.argrepr == "+="}
    return any(
        step.opname in _LOADS
        and step.argval == name
        and start(step) not in counts
        and following.argval not in ("append", "add")
        for step, following in itertools.pairwise(steps)
    )


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _attribute(own: Any, table: Any, name: str) -> Any:
    return own[name] if name in own else table.get(name, ABSENT)


def _of_thread(local: threading.local, table: Any, name: str) -> Any:
    return _attribute(vars(local), table, name)


def _mentioned(local: threading.local, names: set[str]) -> int:
    return len(vars(local).keys() & names)


def _current_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
