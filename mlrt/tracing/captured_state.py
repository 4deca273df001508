"""Finds what a function can read besides its arguments: globals, closures, attributes and arrays.

A trace holds these values as constants, so it is good only while they stay as they were. They are
found without running the function, by a walk over the objects that it can reach: from a function to
the globals and cells that its code mentions, from an object to those of its attributes that any
such code mentions, and from a container to its items. The walk stops at installed libraries.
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
from typing import Any, NamedTuple

import numpy as np

from mlrt.tracing.errors import is_installed
from mlrt.values import dlpack
from mlrt.values.pytrees import PLAIN
from mlrt_ops.core.dtypes import Array
from mlrt_ops.core.types import RuleError
from mlrt_scheduler import forks
from mlrt_scheduler.frame_packages import MLRT_PACKAGES

MAX_WATCHED = 20_000  # Bindings and containers. A guard checks each of them at every call.
_ABSENT: Any = object()  # The value of a binding that is not set.
_CONTAINERS = (list, dict, set, collections.deque, bytearray)
_RANDOM_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BOUND_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_DESCRIPTORS = (property, functools.cached_property, staticmethod, classmethod)
# Views of a dict. The dict is the only object that such a view refers to.
_DICT_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
# NumPy and pandas read the clock in compiled code, whose calls cannot be observed.
_UNOBSERVED_CLOCKS = {"now", "today"}
# Code that mentions one of these may read attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class StateKey(NamedTuple):
    """Identifies one part of the captured state."""

    object_id: int  # Of the container, array or generator, or of the object that has the binding.
    name: str  # The variable or attribute through which the code reaches it.


class Binding(NamedTuple):
    """A name that can be pointed at another object: a global, a closure cell or an attribute."""

    read: Callable[[], Any]  # Returns the current value.
    value: Any  # The value at the time of the walk.


def contents(container: Any) -> list[Any]:
    """The items of a container; for a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def is_same(a: Any, b: Any) -> bool:
    """Whether these are one object, or equal numbers or strings of one class."""
    # By `repr`, so that -0.0 is not 0.0.
    return a is b or (
        type(a) is type(b) and type(a) in (int, float, complex, str) and repr(a) == repr(b)
    )


def all_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b))


class CapturedState:
    """The state that a function and its `arguments` can reach, as it is now.

    The walk does not enter the objects that have `skipped_ids`.
    """

    def __init__(
        self, function: Any, arguments: Iterable[Any], skipped_ids: Container[int] = ()
    ) -> None:
        self.bindings: dict[StateKey, Binding] = {}
        self.containers: dict[StateKey, tuple[Any, list[Any]]] = {}  # Each with its `contents`.
        self.arrays: dict[StateKey, Array] = {}
        self.generators: dict[StateKey, Any] = {}  # Of random numbers, or iterators.
        self.context_variables: list[contextvars.ContextVar[Any]] = []
        self.thread_locals: list[threading.local] = []
        self._visited: dict[int, Any] = {}  # By id. The objects are kept so that their ids last.
        self._skipped_ids = skipped_ids
        self._user_package = ""  # The first function's package, walked even if it is installed.
        self._codes: list[types.CodeType] = []  # Of the user's functions.
        self._mentioned_names: set[str] = set()  # In those codes.
        # The objects whose attributes are followed, each with the names that have been so far.
        self._attribute_owners: list[tuple[Any, set[str]]] = []
        self._pending = collections.deque((x, "an argument") for x in (function, *arguments))
        while self._pending and len(self.bindings) + len(self.containers) < MAX_WATCHED:
            self._visit(*self._pending.popleft())
            if not self._pending:  # New code may have mentioned more attributes.
                for owner, followed in self._attribute_owners:
                    self._visit_attributes(owner, followed)
        self.is_complete = not self._pending
        if "random" in self._mentioned_names:  # The global generators are inside libraries.
            for draw in (random.random, np.random.normal):
                self._visit(getattr(draw, "__self__", None), "random")

    @property
    def may_vary(self) -> bool:
        """Whether the function can reach something that varies without a call that is observed."""
        return bool(self.generators) or not self._mentioned_names.isdisjoint(_UNOBSERVED_CLOCKS)

    @forks.cached_property
    def mutable_ids(self) -> set[int]:
        """The ids of the containers, arrays and generators."""
        return {key.object_id for key in (*self.containers, *self.arrays, *self.generators)}

    def is_library_package(self, package: str) -> bool:
        """Whether a top-level package is mlrt or an installed library, and not the user's code."""
        return package in MLRT_PACKAGES or (package != self._user_package and is_installed(package))

    def changes(self) -> dict[StateKey, tuple[list[Any], list[Any]]]:
        """The old and new items of each container that has changed since the walk.

        A binding counts as a container of one item.
        """
        pairs = {key: ([old], [read()]) for key, (read, old) in self.bindings.items()}
        for key, (container, old_items) in self.containers.items():
            pairs[key] = old_items, contents(container)
        return {key: pair for key, pair in pairs.items() if not all_same(*pair)}

    def is_read(self, name: str) -> bool:
        """Whether the code reads `name`, other than to increment it or to append to it."""
        return not name.isidentifier() or any(_reads(code, name) for code in self._codes)

    def checksums(self) -> dict[StateKey, int]:
        """A checksum of the current contents of each writable array."""
        return {key: _checksum(x) for key, x in self.arrays.items() if x.flags.writeable}

    def generator_states(self) -> dict[StateKey, Any]:
        """Map each generator to a value that changes when the generator is advanced."""
        return {key: _generator_state(generator) for key, generator in self.generators.items()}

    def _is_library(self, definition: Any) -> bool:
        return self.is_library_package(_package(definition))

    def _add_binding(self, owner: Any, name: str, read: Callable[[], Any]) -> None:
        if (key := StateKey(id(owner), name)) not in self.bindings:
            self.bindings[key] = Binding(read, value := read())
            self._pending.append((value, name))

    def _visit(self, obj: Any, name: str) -> None:
        """Record `obj`, which the code reaches through `name`, and queue what it refers to."""
        cls = type(obj)
        if issubclass(cls, PLAIN) and not issubclass(cls, type):
            return
        if id(obj) in self._visited or id(obj) in self._skipped_ids:
            return
        self._visited[id(obj)] = obj
        key = StateKey(id(obj), name)
        children: Iterable[Any] = ()
        if _package(cls) in MLRT_PACKAGES and not issubclass(cls, _CONTAINERS):
            children = (getattr(obj, "__dict__", {}).get("_traced"),)  # Of an `mlrt.Function`.
        elif (array := _as_array(obj)) is not None:
            self.arrays[key] = array
        elif cls is types.FunctionType:
            self._visit_function(obj)
        elif _is_generator_class(cls):
            self.generators[key] = obj
        elif cls is weakref.ref:
            self._add_binding(obj, name, obj)
        elif cls is contextvars.ContextVar:
            self.context_variables.append(obj)
            self._add_binding(obj, name, functools.partial(_read_context_variable, obj))
        elif (wrapped := _wrapped_objects(obj)) is not None:
            children = wrapped
        elif not (issubclass(cls, (types.ModuleType, type)) and self._is_library(obj)):
            children = self._visit_object(obj, key)
        self._pending.extend((child, name) for child in children)

    def _visit_object(self, obj: Any, key: StateKey) -> Iterable[Any]:
        """Record a container or an object with attributes. Returns its items, if it has any."""
        cls = type(obj)
        if cls not in (tuple, object, *_CONTAINERS):
            self._attribute_owners.append((obj, set()))
        if issubclass(cls, threading.local):
            self.thread_locals.append(obj)
        if issubclass(cls, _CONTAINERS):
            items = contents(obj)
            self.containers[key] = obj, items
            return items
        return obj if issubclass(cls, tuple) else ()

    def _visit_function(self, function: types.FunctionType) -> None:
        """Record the globals, imported modules, cells and defaults of a function of the user's."""
        if not self._user_package and _package(function) not in MLRT_PACKAGES:
            self._user_package = _package(function)
        self._pending.append((vars(function).get("__wrapped__"), function.__name__))
        if self._is_library(function):
            return
        codes, namespace = list(_nested_codes(function.__code__)), function.__globals__
        self._codes += codes
        self._attribute_owners.append((function, set()))
        for code in codes:
            strings = (x for x in code.co_consts if type(x) is str and x.isidentifier())
            self._mentioned_names.update(code.co_names, strings)
            for name in code.co_names:
                if name in namespace:
                    read = functools.partial(namespace.get, name, _ABSENT)
                    self._add_binding(namespace, name, read)
                elif name in sys.modules and _imports(code, name):
                    self._pending.append((sys.modules[name], name))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._add_binding(cell, name, functools.partial(_read_cell, cell))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                label = f"{function.__name__}.{name}"
                self._add_binding(function, label, functools.partial(getattr, function, name))

    def _visit_attributes(self, owner: Any, followed: set[str]) -> None:
        """Record the attributes of `owner` that the code may read, and add them to `followed`."""
        is_class = isinstance(owner, type)
        classes = owner.__mro__ if is_class else type(owner).__mro__
        class_dicts = [vars(cls) for cls in classes if not self._is_library(cls)]
        instance_dict = {} if is_class else getattr(owner, "__dict__", {})
        if not followed:
            followed.add("")  # Marks the first visit, which may find no attribute.
            # Operators run methods that no code names. Those never change, so they get no binding.
            self._pending.extend(_special_methods(class_dicts))
        names = {*instance_dict, *itertools.chain(*class_dicts)} & self._mentioned_names
        if self._may_read_any_attribute(owner):
            names.update(instance_dict)
        names -= followed
        followed |= names
        for name in sorted(names, key=str):
            class_dict = next((x for x in class_dicts if name in x), None)
            read = _attribute_reader(owner, instance_dict, class_dict, name)
            self._add_binding(owner, name, read)
        if isinstance(owner, threading.local):
            # Another thread may have set an attribute that this one lacks.
            read = functools.partial(_count_attributes, owner, self._mentioned_names)
            self._add_binding(owner, "__dict__", read)

    def _may_read_any_attribute(self, owner: Any) -> bool:
        """Whether the code may read attributes of `owner` without naming them."""
        is_instance = not isinstance(owner, types.ModuleType | types.FunctionType)
        if is_instance and not self._mentioned_names.isdisjoint(_REFLECTION):
            return True
        return hasattr(type(owner), "__getattr__") or hasattr(owner, "keys")


def _package(definition: Any) -> str:
    """The top-level package of a module, a class or a function."""
    is_module = isinstance(definition, types.ModuleType)
    return str(definition.__name__ if is_module else definition.__module__).partition(".")[0]


def _as_array(obj: Any) -> Array | None:
    """`obj` if it is an array, or a view of its memory if it is another library's CPU tensor."""
    if issubclass(type(obj), np.ndarray):
        array: Array = obj
        return array
    if issubclass(type(obj), np.generic) or not hasattr(type(obj), "__dlpack__"):
        return None
    try:
        return dlpack.borrow(obj.detach() if hasattr(obj, "detach") else obj)
    except RuleError:
        return None


def _is_generator_class(cls: type) -> bool:
    """Whether `cls` is a random generator or an iterator. A file, such as a log, is not counted."""
    return issubclass(cls, (*_RANDOM_GENERATORS, Iterator)) and not hasattr(cls, "write")


def _wrapped_objects(obj: Any) -> Iterable[Any] | None:
    """The objects that a bound method, partial, dict view or descriptor wraps, or else None."""
    cls = type(obj)
    if cls in _BOUND_METHODS:
        return getattr(obj, "__func__", None), obj.__self__
    if issubclass(cls, (functools.partial, functools.partialmethod)):
        return obj.func, *obj.args, obj.keywords
    if cls in _DICT_VIEWS:
        return gc.get_referents(obj)
    if issubclass(cls, _DESCRIPTORS):
        return [getattr(obj, name, None) for name in ("fget", "func", "__func__")]
    return None


def _special_methods(class_dicts: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Each method such as `__add__`, with its name."""
    for class_dict in class_dicts:
        for name, method in class_dict.items():
            if name.startswith("__") and type(method) is types.FunctionType:
                yield method, name


def _checksum(array: Array) -> int:
    plain = np.asarray(array)
    if array.dtype.hasobject:
        return zlib.crc32(plain.tobytes())
    return zlib.crc32(plain.ravel("K").view(np.uint8).data)  # Copies only if it is not contiguous.


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return [np.asarray(part).tobytes() for part in generator.get_state()]
    if type(generator) is random.Random:
        return generator.getstate()
    # `itertools.count` shows its state in its repr, and a list's iterator in its length hint.
    return repr(generator), getattr(generator, "__length_hint__", int)()


def _nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the functions and comprehensions that are defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_codes(constant)


def _imports(code: types.CodeType, name: str) -> bool:
    return any(x.opname == "IMPORT_NAME" and x.argval == name for x in dis.get_instructions(code))


def _reads(code: types.CodeType, name: str) -> bool:
    """Whether `code` loads `name`, other than for `name += x`, `name.append` or `name.add`."""
    instructions = list(dis.get_instructions(code))

    def start(instruction: dis.Instruction) -> object:
        positions = instruction.positions
        return positions and (positions.lineno, positions.col_offset)

    increments = {start(x) for x in instructions if x.opname == "BINARY_OP" and x.argrepr == "+="}
    return any(
        instruction.opname in _LOADS
        and instruction.argval == name
        and start(instruction) not in increments
        and following.argval not in ("append", "add")
        for instruction, following in itertools.pairwise(instructions)
    )


def _attribute_reader(
    owner: Any, instance_dict: Any, class_dict: Any, name: str
) -> Callable[[], Any]:
    """A function that reads an attribute without running a property or `__getattr__`.

    `class_dict` is that of the nearest class that defines `name`, or None.
    """
    if isinstance(owner, threading.local):  # Its `__dict__` depends on the thread that asks.
        return functools.partial(_read_thread_local, owner, class_dict or {}, name)
    if class_dict is None:
        return functools.partial(instance_dict.get, name, _ABSENT)
    if isinstance(class_dict[name], types.MemberDescriptorType):  # A slot.
        return functools.partial(getattr, owner, name, _ABSENT)
    return functools.partial(_read_attribute, instance_dict, class_dict, name)


def _read_attribute(instance_dict: Any, class_dict: Any, name: str) -> Any:
    return instance_dict[name] if name in instance_dict else class_dict.get(name, _ABSENT)


def _read_thread_local(local: threading.local, class_dict: Any, name: str) -> Any:
    return _read_attribute(vars(local), class_dict, name)


def _count_attributes(local: threading.local, names: set[str]) -> int:
    return len(vars(local).keys() & names)


def _read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _read_context_variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return _ABSENT
