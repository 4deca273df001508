"""`mlrt.trace`, `@mlrt.function` and `mlrt.export`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import logging
import os
import threading
import types as python_types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, overload

import attrs
import numpy as np

from mlrt import passes
from mlrt.api import engine, trees, values
from mlrt.api.engine import check_count
from mlrt.api.entry import Entry
from mlrt.api.futures import Future
from mlrt.api.lists import TensorList
from mlrt.api.program import Options, Program
from mlrt.api.recording import RECORDER
from mlrt.api.specs import TensorSpec
from mlrt.api.trees import PLAIN
from mlrt.errors import InputError, printable
from mlrt.ir.graph import ENTRY
from mlrt.tracing import calls, record
from mlrt.tracing.bodies import invoke
from mlrt.tracing.guards import Guard
from mlrt.tracing.lists import stand_in
from mlrt.tracing.record import Arguments, Input, Output
from mlrt.tracing.refusals import refuse
from mlrt.tracing.scope import Trace, leaked
from mlrt.tracing.surroundings import MAX_PLACES, Survey
from mlrt.tracing.tracer import Tracer
from mlrt_ops import types
from mlrt_ops.dims import Dim
from mlrt_ops.dtypes import NAMES
from mlrt_ops.types import RuleError

Python: TypeAlias = Callable[..., Any]

MAX_TRACES = 64
_FLOATS = (float, complex)
_log = logging.getLogger("mlrt")
_ticks = itertools.count()


def trace(function: Python, /, *examples: Any, **named: Any) -> Program:
    """Compile a NumPy function, for arguments like these: arrays, numbers or `TensorSpec`s.

    Each becomes an input; they may nest. Whatever else the function reads is copied as it is now.
    """
    return Program(passes.optimize(record.record(_python(function), *examples, **named)))


def _python(function: Python) -> Python:
    if isinstance(function, Function) and not function._signatures:
        return function._traced  # So that errors name the user's line.
    return function


@attrs.define
class _Compiled:
    entry: Entry
    structure: trees.Structure
    leaves: list[Any]
    guard: Guard
    kept: object  # What the key holds the ids of.
    used: int = 0

    def result(self, outputs: dict[str, Any]) -> Any:
        arrays = iter(outputs.values())
        leaves = [_returned(next(arrays), x) if type(x) is Output else x for x in self.leaves]
        return leaves[0] if self.structure is None else trees.build(self.structure, iter(leaves))


def _returned(value: Any, output: Output) -> Any:
    return value.item() if output.weak else TensorList(value) if output.is_list else value


class Function(Options):
    """A Python function that is traced and compiled for each kind of arguments that it gets.

    Get one from `@mlrt.function`.
    """

    def __init__(self, function: Python, signatures: Sequence[Any], max_traces: int) -> None:
        if not callable(function):
            raise InputError(f"mlrt.function takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._traced, self._signatures = function, signatures
        self._is_async = inspect.iscoroutinefunction(function)
        self._max_traces = max_traces
        self._owner: int | None = None  # The id of `self`, for a method.
        # Copies with other options, and the methods of all instances, share these.
        self._cache: dict[Any, _Compiled | None] = {}  # None: the floats must be constants.
        self._declared: list[Arguments] = []
        self._has_evicted = threading.Event()
        self._tracing = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        if instance is None:
            return self
        method = object.__new__(Function)
        bound = python_types.MethodType(self._traced, instance)
        vars(method).update(vars(self), _traced=bound, __wrapped__=bound, _owner=id(instance))
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `run` for an `async def`, and as `run_sync` for any other."""
        return (self.run if self._is_async else self.run_sync)(*args, **kwargs)

    def run_sync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run it, blocking this thread. The result nests as the Python function's does."""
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

    @property
    def cached_traces(self) -> int:
        return sum(compiled is not None for compiled in self._cache.copy().values())

    def clear_cache(self) -> None:
        """Forget every trace, which also lets go of the arrays that they kept read-only."""
        self._cache.clear()

    def _find(self, args: Any, kwargs: Any) -> tuple[_Compiled, Sequence[Any]]:
        key: tuple[Any, ...]
        if self._signatures:
            index, inputs = self._match(args, kwargs, _converted)
            key = (self._owner, index)
            return self._cached(key) or self._compile(key, self._declared[index]), inputs
        kinds = [(x.dtype, x.shape) for x in args if type(x) is np.ndarray and x.dtype in NAMES]
        if kwargs or len(kinds) < len(args):
            return self._find_nested(*trees.flatten((args, kwargs)))
        key = (self._owner, *kinds)
        compiled = self._cached(key) or self._compile(key, Arguments.like(self._traced, args, {}))
        return compiled, args

    def _find_nested(
        self, leaves: list[Any], structure: trees.Structure
    ) -> tuple[_Compiled, Sequence[Any]]:
        """Floats are inputs, so that a new one costs no trace, unless Python needs them."""
        for floats in (_FLOATS, ()):
            inputs: list[Any] = []
            kinds = [_kind(leaf, floats, inputs) for leaf in leaves]
            key = (self._owner, structure, *kinds)
            if compiled := self._cached(key):
                return compiled, inputs
            optimistic = any(type(leaf) in floats for leaf in leaves)
            if optimistic and self._cache.get(key, True) is None:
                continue
            record.bound(self._traced, *trees.build(structure, iter(leaves)))
            given = [
                record.described(x) if type(x) in floats or record.is_array(x) else x
                for x in leaves
            ]
            with contextlib.suppress(*[Exception] * optimistic):
                return self._compile(key, Arguments(structure, given)), inputs
            self._store(key, None)
        raise AssertionError("the second round returns or raises")

    def _cached(self, key: Any) -> _Compiled | None:
        compiled = self._cache.get(key)
        if compiled is None or not compiled.guard.holds():
            return None
        compiled.used = next(_ticks)
        return compiled

    def _compile(self, key: Any, arguments: Arguments) -> _Compiled:
        with self._tracing:
            if compiled := self._cached(key):  # Another thread got there first.
                return compiled
            self._cache.pop(key, None)
            state = Trace()
            recording = record.add_function(state, ENTRY, self._traced, arguments, False)
            guard = self._guard(state, arguments)
            entry = Program(passes.optimize(record.module_of(state)))._entry
            kept = (self._traced, arguments)
            compiled = _Compiled(
                entry, recording.structure, recording.leaves, guard, kept, next(_ticks)
            )
            self._store(key, compiled)
            return compiled

    def _guard(self, state: Trace, arguments: Arguments) -> Guard:
        before, after = state.surroundings, Survey(self._traced, arguments.others())
        assert before is not None
        if not after.is_whole:
            _log.warning(
                "%s can reach more than %d Python values, and a change to the rest will go "
                "unnoticed. Pass what it needs as arguments, or use mlrt.trace.",
                *(self._name, MAX_PLACES),
            )
        tallies = {key for key in before.changes() if not before.is_read(key[1])}
        return Guard(after, state.borrowed_arrays(), tallies)

    def _store(self, key: Any, compiled: _Compiled | None) -> None:
        """Traces and notes about floats each have the whole limit; the longest unused goes."""
        with self._tracing:
            self._cache[key] = compiled
            alike = {k: c for k, c in self._cache.items() if (c is None) == (compiled is None)}
            if len(alike) > self._max_traces:
                del self._cache[min(alike, key=lambda k: getattr(alike[k], "used", 0))]
                if not self._has_evicted.is_set():
                    self._has_evicted.set()
                    _log.warning(
                        "%s has been traced more than %d times. Give it signatures with named "
                        "sizes, or pass ints and strings that keep changing as arrays.",
                        *(self._name, self._max_traces),
                    )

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
        given = record.bound(self._traced, args, kwargs) if kwargs else (args, kwargs)
        problems = []
        for index, declared in enumerate(self._arguments()):
            inputs: list[Any] = []
            sizes: dict[str, Any] = {}
            position = None
            try:
                leaves = trees.leaves_like(declared.structure, given)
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
        message = f"the arguments fit no signature of {self._name}:{''.join(problems)}"
        raise refuse(message) if RECORDER.get() else InputError(printable(message))

    def _inline(self, args: Any, kwargs: Any) -> Any:
        calls.refuse_options(self)
        if self._signatures:
            index, inputs = self._match(args, kwargs, _checked)
            declared, supply = self._declared[index], iter(inputs)
            leaves = (next(supply) if type(x) is Input else x for x in declared.leaves)
            args, kwargs = trees.build(declared.structure, leaves)
        return invoke(self._traced, *args, **kwargs)

    @property
    def _name(self) -> str:
        return str(getattr(self._traced, "__qualname__", self._traced))

    def __repr__(self) -> str:
        return printable(f"<mlrt.Function {self._name}>")


def _converted(leaf: Any, wanted: Input, sizes: dict[str, int]) -> Any:
    return leaf if isinstance(leaf, Future) else values.convert(leaf, wanted.type, sizes)


def _checked(leaf: Any, wanted: Input, sizes: dict[str, Dim]) -> Tracer:
    value = calls.operand(leaf, wanted.type)
    types.implies(value.type, wanted.type, sizes)
    return stand_in(value, "an argument" * wanted.mutable, wanted.weak)


def _kind(leaf: Any, floats: tuple[type, ...], inputs: list[Any]) -> Any:
    """What a trace depends on of one leaf. If the leaf is an input, it is added to `inputs`."""
    kind = type(leaf)
    if kind is np.ndarray and leaf.dtype in NAMES:
        inputs.append(leaf)
        return leaf.dtype, leaf.shape
    if kind in floats or isinstance(leaf, np.generic):
        inputs.append(leaf if kind not in floats else np.array(leaf))
        return kind
    if isinstance(leaf, PLAIN) or kind is python_types.MethodType:
        return kind, repr(leaf) if kind in _FLOATS else leaf  # So that -0.0 is not 0.0.
    if kind is slice:
        return kind, repr(leaf)
    if kind is TensorList:
        inputs.append(leaf)
        return record.described(leaf)
    if record.is_array(leaf):
        return _kind(record.as_tensor(leaf), floats, inputs)
    if isinstance(leaf, Tracer):
        raise leaked()
    if isinstance(leaf, Future | TensorSpec):
        raise InputError(
            f"a {kind.__name__} has no elements to run on: a spec belongs in `signatures` or in "
            "mlrt.trace, and a future needs a function with `signatures`"
        )
    return kind, id(leaf)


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
    return Program(passes.optimize(record.module_of(state)))
