"""`mlrt.trace`, `@mlrt.function` and `mlrt.export`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, TypeAlias, overload

import numpy as np

from mlrt.api.futures import Future
from mlrt.api.program import Options, Program
from mlrt.batching import totals
from mlrt.batching.batcher import BatchStatistics
from mlrt.errors import InputError, printable
from mlrt.ir.graph import ENTRY
from mlrt.runtime import engine
from mlrt.runtime.engine import check_count
from mlrt.runtime.entry import Checked
from mlrt.tracing import calls, record
from mlrt.tracing.cache import FLOATS, Cache, Compiled, Key, describe, name_of
from mlrt.tracing.errors import trace_error
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.record import Arguments, Input
from mlrt.tracing.scope import Trace
from mlrt.tracing.tracer import Tracer
from mlrt.tracing.user_functions import invoke
from mlrt.values import conversion, pytrees
from mlrt.values.active_trace import RECORDER
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import RuleError

Python: TypeAlias = Callable[..., Any]

MAX_TRACES = 64
_REMEMBERED = 256  # Notes on kinds of arguments.


def trace(function: Python, /, *examples: Any, **named: Any) -> Program:
    """Compile a NumPy function, for arguments like these: arrays, numbers or `TensorSpec`s.

    Each becomes an input; they may nest. Whatever else the function reads is copied as it is now.
    """
    return record.program_of(record.traced(_python(function), *examples, **named))


def _python(function: Python) -> Python:
    if isinstance(function, Function) and not function._signatures:
        return function._traced  # So that errors name the user's line.
    return function


class Function(Options):
    """A Python function that is traced and compiled for each kind of arguments that it gets.

    Get one from `@mlrt.function`.
    """

    __name__: str
    __wrapped__: Python

    def __init__(self, function: Python, signatures: Sequence[Any], max_traces: int) -> None:
        if not callable(function):
            raise InputError(f"mlrt.function takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._traced, self._signatures = function, signatures
        self._is_async = inspect.iscoroutinefunction(function)
        self._owner: int | None = None  # The id of `self`, for a method.
        # Copies with other options, and the methods of all instances, share these.
        self._cache = Cache(max_traces)
        self._declared: list[Arguments] = []
        self._needs_floats: dict[Key, bool] = {}  # Python looks at them, so they are no inputs.
        self._matched: dict[Key, int] = {}  # The signature that such arrays fit as they are.

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        if instance is None:
            return self
        method = self.__copy__()
        method._traced = method.__wrapped__ = MethodType(self._traced, instance)
        method._owner = id(instance)
        return method

    def __copy__(self) -> Function:
        other = object.__new__(Function)
        other.__dict__ = self.__dict__.copy()
        return other

    def __reduce__(self) -> Any:
        """By name if it has one, as for any function. Its traces and its runtime stay behind."""
        if isinstance(self._traced, MethodType) and self._owner is not None:
            return _with_timeout, (getattr, (self._traced.__self__, self.__name__), self._timeout)
        name = f"{self.__module__}:{name_of(self._traced)}"
        with contextlib.suppress(ValueError, AttributeError, ImportError):
            if getattr(pkgutil.resolve_name(name), "_cache", None) is self._cache:
                return _with_timeout, (pkgutil.resolve_name, (name,), self._timeout)
        arguments = (self._traced, self._signatures, self._cache.limit)
        return _with_timeout, (Function, arguments, self._timeout)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `run` for an `async def`, and as `run_sync` for any other."""
        return self.run(*args, **kwargs) if self._is_async else self._run_sync(args, kwargs)

    def run_sync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it, blocking this thread. The result nests as the Python function's does."""
        return self._run_sync(args, kwargs)

    def _run_sync(self, args: Any, kwargs: Any) -> Any:
        if RECORDER.get():
            return self._inline(args, kwargs)
        compiled, inputs = self._find(args, kwargs)
        runner = self._engine or engine.default_engine()
        return compiled.result(runner.run_sync(compiled.entry, inputs, {}, self._timeout))

    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it under trio or asyncio."""
        if RECORDER.get():
            return self._inline(args, kwargs)
        compiled, inputs = self._find(args, kwargs)
        runner = self._engine or engine.substitute.get() or engine.default_engine()
        return compiled.result(await runner.run(compiled.entry, inputs, {}, self._timeout))

    def program(self, /, *examples: Any, **named: Any) -> Program:
        """A `Program` for these examples, as from `mlrt.trace`; without any, for its signatures."""
        bare = examples or named or not self._signatures
        program = trace(self._traced, *examples, **named) if bare else export({ENTRY: self})
        program._timeout, program._engine = self._timeout, self._engine
        return program

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program for its signatures, as `Program.save` does."""
        export({ENTRY: self}).save(path)

    def batch_statistics(self) -> BatchStatistics:
        """How many requests its calls have batched so far, and in how many batches.

        The totals are over all its traces, including those that it has dropped.
        """
        return totals.sum_statistics(self._cache.batchers.copy().values())

    @property
    def cached_traces(self) -> int:
        return len(self._cache.traces)

    def clear_cache(self) -> None:
        """Forget every trace, which also lets go of the arrays that they kept read-only."""
        self._cache.traces.clear()

    def _find(
        self, args: Any, kwargs: Any, floats: tuple[type, ...] = FLOATS
    ) -> tuple[Compiled, Sequence[Any]]:
        """Floats are inputs, so that a new one costs no trace, unless Python needs their values."""
        if self._signatures:
            return self._find_declared(args, kwargs)
        parts: list[Any] = [self._owner]
        inputs = Checked()
        describe(args, parts, inputs, floats)
        if kwargs:
            parts.append(...)
            describe([kwargs], parts, inputs, floats)
        if compiled := self._cache.find(key := tuple(parts)):
            return compiled, inputs
        if key not in self._needs_floats:
            record.bound(self._traced, args, kwargs)
            leaves, structure = pytrees.flatten((args, kwargs))
            given = [
                record.described(x) if type(x) in floats or record.is_array(x) else x
                for x in leaves
            ]
            try:
                return self._cache.compile(key, self._traced, Arguments(structure, given)), inputs
            except Exception:
                if not any(type(leaf) in floats for leaf in leaves):
                    raise
            _remember(self._needs_floats, key, True)
        return self._find(args, kwargs, ())

    def _find_declared(self, args: Any, kwargs: Any) -> tuple[Compiled, Sequence[Any]]:
        kinds = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args])
        if kwargs or (index := self._matched.get(kinds)) is None:
            index, inputs = self._match(args, kwargs, _converted)
            plain = all(kind and kind[0] != dtypes.STRING for kind in kinds)
            if plain and not kwargs and all(map(operator.is_, inputs, args)):
                _remember(self._matched, kinds, index)
            if not any(isinstance(x, Future) for x in inputs):
                inputs = Checked(inputs)
            else:
                inputs = [x.items() if type(x) is types.TensorList else x for x in inputs]
        else:
            inputs = Checked(args)
        key, cache = (self._owner, index), self._cache
        return cache.find(key) or cache.compile(key, self._traced, self._declared[index]), inputs

    def _arguments(self) -> list[Arguments]:
        if not self._declared:  # Not before now, when a method has its instance.
            self._declared[:] = [
                Arguments.like(self._traced, *(((), s) if isinstance(s, Mapping) else (s, {})))
                for s in self._signatures
            ]
        return self._declared

    def _match(
        self, args: Any, kwargs: Any, fit: Callable[[Any, Input, dict[str, Any]], Any]
    ) -> tuple[int, list[Any]]:
        """The first signature that the arguments fit, and what `fit` makes of its inputs."""
        irregular = kwargs or any(x is None for x in args)
        given = record.bound(self._traced, args, kwargs) if irregular else (args, kwargs)
        problems = []
        for index, declared in enumerate(self._arguments()):
            inputs: list[Any] = []
            sizes: dict[str, Any] = {}
            position = None
            try:
                leaves = pytrees.leaves_like(declared.structure, given)
                for position, wanted in enumerate(declared.leaves):
                    if type(wanted) is Input:
                        inputs.append(fit(leaves[position], wanted, sizes))
                    elif leaves[position] is not wanted:
                        raise RuleError(f"expected {wanted!r}")
            except ValueError as error:
                names = declared.names(self._traced)
                what = f"it takes {', '.join(names)}" if position is None else names[position]
                problems.append(f"\n  {index}: {what}: {error}")
            else:
                return index, inputs
        message = f"the arguments fit no signature of {name_of(self._traced)}:{''.join(problems)}"
        raise trace_error(message) if RECORDER.get() else InputError(printable(message))

    def _inline(self, args: Any, kwargs: Any) -> Any:
        calls.refuse_options(self)
        if self._signatures:
            index, inputs = self._match(args, kwargs, _checked)
            declared, supply = self._declared[index], iter(inputs)
            leaves = (next(supply) if type(x) is Input else x for x in declared.leaves)
            args, kwargs = pytrees.build(declared.structure, leaves)
        return invoke(self._traced, *args, **kwargs)

    def __repr__(self) -> str:
        return printable(f"<mlrt.Function {name_of(self._traced)}>")


def _converted(leaf: Any, wanted: Input, sizes: dict[str, int]) -> Any:
    return leaf if isinstance(leaf, Future) else conversion.convert(leaf, wanted.type, sizes)


def _checked(leaf: Any, wanted: Input, sizes: dict[str, Dim]) -> Tracer:
    value = calls.operand(leaf, wanted.type)
    types.implies(value.type, wanted.type, sizes)
    return make_tracer(value, "an argument" * wanted.mutable, wanted.weak)


def _remember(notes: dict[Key, Any], key: Key, note: Any) -> None:
    if len(notes) >= _REMEMBERED:
        notes.clear()
    notes[key] = note


def _with_timeout(make: Python, arguments: Sequence[Any], timeout: float | None) -> Any:
    return make(*arguments).with_options(timeout=timeout)


@overload
def function(python: Python, /, *, signatures: Any = ..., max_traces: int = ...) -> Function: ...
@overload
def function(*, signatures: Any = ..., max_traces: int = ...) -> Callable[[Python], Function]: ...
def function(
    python: Python | None = None, /, *, signatures: Any = (), max_traces: int = MAX_TRACES
) -> Any:
    """Compile a NumPy function when it is called. docs/tracing.md has the rules.

    A signature is a tuple of `TensorSpec`s, or a dict of them by name; a call takes the first that
    it fits. Without any, each new dtype or shape is traced, and the last `max_traces` are kept.
    """
    if not isinstance(signatures, list | tuple) or not all(
        isinstance(each, list | tuple | Mapping) for each in signatures
    ):
        raise InputError("signatures is a list of tuples, such as [(mlrt.TensorSpec(...),)]")
    limit = check_count("max_traces", max_traces, 1)
    make = functools.partial(Function, signatures=list(signatures), max_traces=limit)
    return make if python is None else make(python)


def export(functions: Mapping[str, Function | Program], /) -> Program:
    """One program with each of these under its name. They share variables and constants.

    A `Function` needs `signatures`, unless it takes no arguments.
    """
    if not isinstance(functions, Mapping) or not functions:
        raise InputError('export takes a dict, such as {"encode": encode, "decode": decode}')
    state = Trace(reserved=functions)
    for name, each in functions.items():
        if not isinstance(name, str) or not name or "#" in name:
            raise InputError(f"{name!r} cannot name a function: use a string without '#'")
        names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(1)))
        if isinstance(each, Program):
            for entry in each._chosen or [each._entry]:
                calls.adopt(state, each._module, entry.name, next(names))
        elif isinstance(each, Function):
            try:
                declared = each._arguments() or [Arguments.like(each._traced, (), {})]
            except InputError as error:
                hint = "" if each._signatures else ": give it `signatures`, or use mlrt.trace"
                raise InputError(f"{name!r} cannot be exported: {error}{hint}") from None
            for arguments in declared:
                record.add_function(state, next(names), each._traced, arguments)
        else:
            raise InputError(f"{name!r} must be a Function or a Program, not {type(each).__name__}")
    return record.program_of(state)
