"""The public API of tracing: `mlrt.trace`, `@mlrt.function` and `mlrt.export`.

`trace` and `export` compile a `Program` at once. `function` gives a `Function`, which traces when
it is called, and caches a trace for each kind of arguments or each declared signature. Wherever a
`Function` is used as a `Program`, `Function._resolve` chooses among those traces.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
import os
import pkgutil
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping, Sequence
from types import MethodType
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

import numpy as np

from mlrt.api.devices import with_device_tensors
from mlrt.api.futures import Future
from mlrt.api.program import (
    Program,
    Resolution,
    as_program,
    module_of,
    prepare_question,
    resolve,
    unplaced_entries,
    warm_up,
)
from mlrt.api.runtime import PreparedCall, Runnable, portable_options, with_options_of
from mlrt.api.settable_property import settable_property
from mlrt.api.specs import TensorSpec, spec_of_type
from mlrt.api.variables import Variable
from mlrt.batching import statistics_rollup
from mlrt.batching.batcher import BatchStatistics
from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import ENTRY, Module
from mlrt.option_checks import check_count
from mlrt.runtime import engine, variants
from mlrt.runtime.binding import Checked
from mlrt.tracing import calls, linking, placeholder_arguments, record
from mlrt.tracing.arguments import (
    Arguments,
    Input,
    bind_arguments,
    describe_leaf,
    is_argument_name,
    is_array,
    needs_no_arguments,
)
from mlrt.tracing.errors import trace_error
from mlrt.tracing.placement import placed_on
from mlrt.tracing.scope import Trace
from mlrt.tracing.trace_cache import FLOATS, CompiledTrace, Key, TraceCache, extend_key, name_of
from mlrt.tracing.tracer import Tracer
from mlrt.tracing.user_functions import invoke
from mlrt.values import conversion, pytrees
from mlrt.values.active_trace import RECORDER
from mlrt_ops.core import dtypes, types
from mlrt_ops.core.dims import Dim
from mlrt_ops.core.types import RuleError

if TYPE_CHECKING:  # The cost model is imported on first use.
    from mlrt.costmodel.explanation import Explanation


# The defaults make a bare `Function` mean `Function[..., Any]`. `typing` has them only from Python
# 3.13 on, but every type checker knows `typing_extensions`, even where it is not installed.
if TYPE_CHECKING:
    import typing_extensions

    _Params = typing_extensions.ParamSpec("_Params", default=...)
    _Result = typing_extensions.TypeVar("_Result", default=Any, covariant=True)
else:
    _Params = ParamSpec("_Params")
    _Result = TypeVar("_Result", covariant=True)
_MethodParams = ParamSpec("_MethodParams")
_Instance = TypeVar("_Instance")
_Awaited = TypeVar("_Awaited")

MAX_TRACES = 64  # The default. More usually means that a changing size or int needs a signature.
_MAX_MEMO_SIZE = 256  # Bounds the tables by which a `Function` remembers kinds of arguments.


def trace(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Program:
    """Compile a NumPy function into a program, for arguments like the examples.

    Whatever else the function reads, such as a global array, is copied as it is now.

    Args:
        function: The function to trace. It may be an `async def`.
        *examples: Arrays, numbers, strings or `TensorSpec`s, which may nest in tuples, lists, dicts
            and dataclasses. Each becomes an input. An array fixes that input's dtype and shape, so
            use a spec for sizes that vary.
        **named: The same, for arguments by name.

    Returns:
        A program with an input for each array in the arguments, and an output for each in the
        result. They are named by their paths, such as "batch.ids" or "output_0".

    Raises:
        InputError: The examples do not fit the function's parameters, or cannot be traced.
        TraceError: The function does something that a program cannot.

    Example:
        >>> program = mlrt.trace(lambda x: x.sum(axis=1), mlrt.TensorSpec(("n", 3), "float64"))
        >>> program.run_sync(np.ones((2, 3)))
        {'output_0': array([3., 3.])}
    """
    if isinstance(function, Function) and not function._signatures:
        function = function._traced  # So that errors name the user's line.
    return record.program_of(record.trace_of(function, *examples, **named))


class Function(Runnable, Generic[_Params, _Result]):
    """A Python function that is traced and compiled for each kind of arguments that it gets.

    Get one from `@mlrt.function`, not from the constructor. It has the name, docstring and
    signature of the Python function, which is its `__wrapped__`. Called from traced code, it
    becomes part of the caller's program. For a type checker, `Function[[np.ndarray], float]` takes
    an array and returns a float, and a bare `Function` takes and returns anything.

    It can be used wherever a `Program` can. A *trace* is the program for one kind of arguments, and
    the one that is used is the first of these that applies:

    1. The trace for the arguments, where there are some, as in `Runtime.start`.
    2. The traces for its `signatures`.
    3. The trace for the call that `inputs` and `shapes` describe, by the parameters' names, as in
       `mlrt.cost`. A dtype or an argument that they leave out comes from the most recently used
       trace. If there is none, a shape alone means float32.
    4. The most recently used trace, or that of a call with no arguments if it needs none.

    If none applies, it raises `InputError`. A missing or stale trace is compiled and cached.

    Example:
        >>> double = mlrt.function(lambda x: x * 2)
        >>> double(np.arange(3)).tolist()
        [0, 2, 4]
        >>> double.cached_traces, double.inputs
        (1, {'x': TensorSpec(shape=(3,), dtype=dtype('int64'))})
    """

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[_Params, _Result], signatures: Sequence[Any], max_traces: int
    ) -> None:
        if not callable(function):
            raise InputError(f"mlrt.function takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        # The module `captured_state` reads this attribute by name.
        self._traced: Callable[..., Any] = function
        self._signatures = signatures
        self._is_async = inspect.iscoroutinefunction(function)
        self._instance_id: int | None = None  # For a bound method. It is part of each cache key.
        # Copies with other options, and the methods of all instances, share the next four.
        self._cache = TraceCache(max_traces)
        self._declared: list[Arguments] = []  # See `_declared_arguments`.
        # The keys under which tracing failed with floats as inputs, so they must be constants.
        self._needs_float_values: dict[Key, bool] = {}
        # From the dtypes and shapes of arrays to the signature that they fit without conversion.
        self._signature_indices: dict[Key, int] = {}

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Function[Concatenate[_Instance, _MethodParams], _Result],
        instance: _Instance,
        owner: type | None = None,
    ) -> Function[_MethodParams, _Result]: ...
    # Type checkers apply `__get__` also to a static method and to a dataclass's field.
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method = self.__copy__()
        method._traced = method.__wrapped__ = MethodType(self._traced, instance)
        method._instance_id = id(instance)
        return method

    def __copy__(self) -> Function[_Params, _Result]:
        other = object.__new__(Function)
        other.__dict__ = self.__dict__.copy()
        return other

    def __reduce__(self) -> Any:
        """Pickle by name if possible, as for any function, and without traces or a runtime."""
        options = portable_options(self)
        if isinstance(self._traced, MethodType) and self._instance_id is not None:
            return _with_options, (getattr, (self._traced.__self__, self.__name__), options)
        name = f"{self.__module__}:{name_of(self._traced)}"
        with contextlib.suppress(ValueError, AttributeError, ImportError):
            if getattr(pkgutil.resolve_name(name), "_cache", None) is self._cache:
                return _with_options, (pkgutil.resolve_name, (name,), options)
        arguments = (self._traced, self._signatures, self._cache.limit)
        return _with_options, (Function, arguments, options)

    def __call__(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        """Call `run` if the Python function is an `async def`, and `run_sync` otherwise."""
        result: Any = self.run(*args, **kwargs) if self._is_async else self._run_sync(args, kwargs)
        return result  # type: ignore[no-any-return]

    @overload
    def run_sync(
        self: Function[_Params, Coroutine[Any, Any, _Awaited]],
        /,
        *args: _Params.args,
        **kwargs: _Params.kwargs,
    ) -> _Awaited: ...
    @overload
    def run_sync(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result: ...
    def run_sync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function, blocking this thread. It is traced first if no cached trace fits.

        Args:
            *args: The Python function's arguments.
            **kwargs: Its arguments by name.

        Returns:
            The result, which nests as the Python function's does.

        Raises:
            InputError: The arguments fit none of its signatures, or cannot be traced.
            TraceError: The function does something that a program cannot.
            KernelError: A kernel fails.
            DeadlineError: The timeout from `with_options` runs out.

        Example:
            >>> mlrt.function(np.negative).run_sync(np.arange(3)).tolist()
            [0, -1, -2]
        """
        return self._run_sync(args, kwargs)

    def _run_sync(self, args: Any, kwargs: Any) -> Any:
        if RECORDER.get():
            return self._inline(args, kwargs)
        compiled, inputs = self._find_trace(args, kwargs)
        runner = self._engine or engine.default_engine()
        entry = variants.select(compiled.entry, self._variant) if self._variant else compiled.entry
        outputs = runner.run_sync(entry, inputs, {}, self._timeout, self._priority)
        return compiled.build_result(outputs)

    @overload
    async def run(
        self: Function[_Params, Coroutine[Any, Any, _Awaited]],
        /,
        *args: _Params.args,
        **kwargs: _Params.kwargs,
    ) -> _Awaited: ...
    @overload
    async def run(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> _Result: ...
    async def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function under trio or asyncio.

        The arguments, the result and the errors are those of `run_sync`. Tracing blocks the event
        loop, so make the first call at start-up.

        Example:
            >>> import trio
            >>> trio.run(mlrt.function(np.negative).run, np.arange(3)).tolist()
            [0, -1, -2]
        """
        if RECORDER.get():
            return self._inline(args, kwargs)
        compiled, inputs = self._find_trace(args, kwargs)
        runner = self._engine or engine.substitute.get() or engine.default_engine()
        entry = variants.select(compiled.entry, self._variant) if self._variant else compiled.entry
        outputs = await runner.run(entry, inputs, {}, self._timeout, self._priority)
        return compiled.build_result(outputs)

    def program(self, /, *examples: Any, **named: Any) -> Program:
        """Compile the function into a `Program`, which has the same options.

        Args:
            *examples: As for `mlrt.trace`. Without any, the program is for the `signatures`; or
                else for a call with no arguments, or for the most recently used trace.
            **named: The same, for arguments by name.

        Returns:
            The program. It has copies of what the function reads from outside.

        Raises:
            InputError: The examples do not fit the function's parameters, or cannot be traced.
            TraceError: The function does something that a program cannot.

        Example:
            >>> double = mlrt.function(lambda x: x * 2)
            >>> double.program(mlrt.TensorSpec(("n",), "int64")).run_sync([1, 2])
            {'output_0': array([2, 4])}
        """
        knows_its_arguments = self._signatures or self._cache.latest(self._instance_id)
        if examples or named or not knows_its_arguments:
            return with_options_of(trace(self._traced, *examples, **named), self)
        return with_options_of(export({ENTRY: self}), self)

    @settable_property
    def inputs(self) -> dict[str, TensorSpec]:
        """The spec of each input, by name, as for `Program.inputs`.

        Arguments that are constants of the trace, such as ints, are left out.
        """
        _, arguments = self._default_calls()[0]
        input_types = arguments.input_types(self._traced)
        return {name: spec_of_type(type) for name, type in input_types.items()}

    @settable_property
    def outputs(self) -> dict[str, TensorSpec]:
        """The spec of each output, by name, as for `Program.outputs`.

        Python values that are the same in every result are left out.
        """
        return self._trace_for(*self._default_calls()[0]).program.outputs

    @settable_property
    def input_names(self) -> tuple[str, ...]:
        """The names of the `inputs`, in order."""
        return tuple(self.inputs)

    @settable_property
    def output_names(self) -> tuple[str, ...]:
        """The names of the `outputs`, in order."""
        return tuple(self.outputs)

    @settable_property
    def variables(self) -> dict[str, Variable]:
        """The mutable variables that the traced function uses, by name."""
        return as_program(self).variables

    def batched(
        self,
        max_batch_size: int = 32,
        max_delay: float = 0.002,
        pad: Mapping[str, Any] | None = None,
        *,
        assume_independent: bool | Collection[str] = False,
    ) -> Program:
        """Return a program whose concurrent calls merge into batches of rows.

        The arguments and the errors are those of `Program.batched`. The number of rows must be able
        to vary, so give the function `signatures`. For a `Function` that batches, call
        `mlrt.batch_function` inside one.

        Returns:
            A `Program`, whose result is a flat dict. It has copies of what the function reads from
            outside.

        Example:
            >>> rows = mlrt.TensorSpec(("n", 3), "float64")
            >>> row_sums = mlrt.function(lambda x: x.sum(1), signatures=[(rows,)])
            >>> row_sums.batched().run_sync(np.ones((2, 3)))
            {'output_0': array([3., 3.])}
        """
        return as_program(self).batched(
            max_batch_size, max_delay, pad, assume_independent=assume_independent
        )

    def explain(
        self,
        *,
        shapes: Mapping[str, Sequence[int] | int] = {},
        inputs: Mapping[str, Any] = {},
        workers: int | None = None,
        times: Mapping[str, str | float] = {},
        trips: Mapping[str, int] = {},
    ) -> Explanation:
        """Show which parts of a call run as native code, and why the others do not.

        The function is traced if need be, but not run. The arguments are those of `mlrt.cost`.

        Returns:
            The call's regions, as from `Program.explain`.

        Raises:
            InputError: The arguments do not describe a call of the function.
            TraceError: The function cannot be traced for such a call.

        Example:
            >>> ranked = mlrt.function(lambda x: np.sort(np.tanh(x @ x.T)))
            >>> [region.backend for region in ranked.explain(shapes={"x": (512, 256)}).regions]
            ['native', 'numpy']
        """
        from mlrt.costmodel.explanation import explain

        return explain(*prepare_question(self, shapes, inputs, workers, times, trips))

    def warm_up(
        self,
        shapes: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        *,
        inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
        workers: int | None = None,
    ) -> None:
        """Trace, plan and compile for calls of these shapes, without making them.

        The arguments are those of `Program.warm_up`.

        Raises:
            InputError: The arguments do not describe a call of the function.
            TraceError: The function cannot be traced for such a call.

        Example:
            >>> gram = mlrt.function(lambda x: np.tanh(x @ x.T))
            >>> gram.warm_up(shapes=[{"x": (100, 256)}])
        """
        warm_up(self, shapes, inputs, workers)

    def text(self) -> str:
        """Return the compiled function as text, which `mlrt.parse` reads."""
        return as_program(self).text()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the function to a file that `mlrt.load` reads, as `Program.save` does.

        The program is that of `program()`. So without `signatures`, it takes only the dtypes and
        shapes of the most recently used trace, and keeps that call's ints and strings as constants.

        Args:
            path: The file to write.

        Raises:
            InputError: The function needs arguments, but has no `signatures` and no cached trace.
            TraceError: The function does something that a program cannot.
        """
        export({ENTRY: self}).save(path)

    def batch_statistics(self) -> BatchStatistics:
        """Count the requests that its calls have batched so far, and the batches.

        Returns:
            The totals over all its traces, including those that it has evicted.
        """
        return statistics_rollup.sum_statistics(self._cache.batchers.copy().values())

    @property
    def cached_traces(self) -> int:
        """The number of compiled traces that the function keeps."""
        return len(self._cache.traces)

    def clear_cache(self) -> None:
        """Forget every trace. Arrays that the traces kept read-only become writable again."""
        self._cache.traces.clear()

    def _prepare_call(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> PreparedCall:
        compiled, program_inputs = self._find_trace(inputs, named)
        entry = variants.select(compiled.entry, self._variant) if self._variant else compiled.entry
        return entry, program_inputs, {}, compiled.build_result

    def _resolve(
        self, shapes: Mapping[str, Sequence[int] | int] = {}, inputs: Mapping[str, Any] = {}
    ) -> Resolution:
        """Choose the traces to use as a `Program`, by rules 2 to 4 of the class's docstring."""
        # Keys that name no parameter may be about the results of kernels, as the cost model checks.
        described = [
            {name: x for name, x in given.items() if is_argument_name(self._traced, name)}
            for given in (shapes, inputs)
        ]
        if self._signatures or not any(described):
            traces = [self._trace_for(key, arguments) for key, arguments in self._default_calls()]
        else:
            traces = [self._trace_for_description(*described)]
        input_names = {name for compiled in traces for name in compiled.entry.inputs}
        inputs = placeholder_arguments.flatten_inputs(inputs, input_names)
        if not self._signatures:  # The other arguments have become constants of the trace.
            inputs = {
                name: value
                for name, value in inputs.items()
                if name in input_names or name not in described[1]
            }
        programs = [with_options_of(compiled.program, self) for compiled in traces]
        return Resolution(programs, shapes, inputs, _combine_signatures)

    def _default_calls(self) -> list[tuple[Key, Arguments]]:
        """The cache key and the arguments of each trace to use when no call is described."""
        if self._signatures:
            declared = enumerate(self._declared_arguments())
            return [((self._instance_id, index), arguments) for index, arguments in declared]
        if latest := self._cache.latest(self._instance_id):
            return [(latest.key, latest.arguments)]
        if needs_no_arguments(self._traced):
            return [((self._instance_id,), Arguments.from_examples(self._traced, (), {}))]
        raise _NotTracedError(
            escape_controls(
                f"{name_of(self._traced)} has not been traced, so its inputs are not known: "
                "call it first, give it `signatures`, pass `shapes` or `inputs` where they are "
                "taken, or use its program(*examples)"
            )
        )

    def _trace_for(self, key: Key, arguments: Arguments) -> CompiledTrace:
        return self._cache.find(key) or self._cache.compile(key, self._traced, arguments)

    def _trace_for_description(
        self, shapes: Mapping[str, Sequence[int] | int], inputs: Mapping[str, Any]
    ) -> CompiledTrace:
        """Return the trace for the call that `shapes` and `inputs` describe."""
        latest = self._cache.latest(self._instance_id)
        args, kwargs = placeholder_arguments.make_arguments(
            self._traced, latest.arguments if latest else None, shapes, inputs
        )
        try:
            bind_arguments(self._traced, args, kwargs)
        except InputError as error:
            raise InputError(
                f"{error}; give each parameter by name, in `shapes` or in `inputs`"
            ) from None
        return self._find_trace(args, kwargs)[0]

    def _find_trace(
        self, args: Any, kwargs: Any, input_numbers: tuple[type, ...] = FLOATS
    ) -> tuple[CompiledTrace, Sequence[Any]]:
        """The trace for a call, compiled now if need be, and the inputs of its program.

        Floats are inputs, so that a new value costs no trace. If tracing fails that way, perhaps
        because Python branches on one, it is tried again with no `input_numbers`.
        """
        if self._variant and self._variant.takes_device_tensors:
            args, kwargs = with_device_tensors((args, kwargs))
        if self._signatures:
            return self._find_declared_trace(args, kwargs)
        key_parts: list[Any] = [self._instance_id]
        inputs = Checked()
        extend_key(args, key_parts, inputs, input_numbers)
        if kwargs:
            key_parts.append(...)  # Tells keywords from a last argument that is a dict.
            extend_key([kwargs], key_parts, inputs, input_numbers)
        if compiled := self._cache.find(key := tuple(key_parts)):
            return compiled, inputs
        if key not in self._needs_float_values:
            bind_arguments(self._traced, args, kwargs)  # Raises if they do not fit.
            leaves, structure = pytrees.flatten((args, kwargs))
            arguments = Arguments(
                structure,
                [
                    describe_leaf(x) if type(x) in input_numbers or is_array(x) else x
                    for x in leaves
                ],
            )
            try:
                return self._cache.compile(key, self._traced, arguments), inputs
            except Exception:
                if not any(type(leaf) in input_numbers for leaf in leaves):
                    raise
            _memoize(self._needs_float_values, key, True)
        return self._find_trace(args, kwargs, input_numbers=())

    def _find_declared_trace(self, args: Any, kwargs: Any) -> tuple[CompiledTrace, Sequence[Any]]:
        """Return the trace of the first signature that a call fits, and its program's inputs."""
        array_types = tuple([(x.dtype, x.shape) if type(x) is np.ndarray else None for x in args])
        if kwargs or (index := self._signature_indices.get(array_types)) is None:
            index, inputs = self._match_signature(args, kwargs, _convert_input)
            all_numeric = all(pair and pair[0] != dtypes.STRING for pair in array_types)
            if all_numeric and not kwargs and all(map(operator.is_, inputs, args)):
                _memoize(self._signature_indices, array_types, index)
            if not any(isinstance(x, Future) for x in inputs):
                inputs = Checked(inputs)
            else:  # The engine checks these again, so lists go back to the form that callers give.
                inputs = [x.items() if type(x) is types.TensorList else x for x in inputs]
        else:
            inputs = Checked(args)
        key, cache = (self._instance_id, index), self._cache
        return cache.find(key) or cache.compile(key, self._traced, self._declared[index]), inputs

    def _declared_arguments(self) -> list[Arguments]:
        """The `Arguments` of each signature. They are made late, once a method has its instance."""
        if not self._declared:
            self._declared[:] = [
                Arguments.from_examples(self._traced, (), specs)
                if isinstance(specs, Mapping)
                else Arguments.from_examples(self._traced, specs, {})
                for specs in self._signatures
            ]
        return self._declared

    def _match_signature(
        self, args: Any, kwargs: Any, convert: Callable[[Any, Input, dict[str, Any]], Any]
    ) -> tuple[int, list[Any]]:
        """The index of the first signature that the arguments fit, and its converted inputs.

        `convert(leaf, input, sizes)` raises ValueError if a leaf does not fit. It binds named sizes
        in `sizes`, which all the leaves share.
        """
        needs_binding = kwargs or any(x is None for x in args)
        tree = bind_arguments(self._traced, args, kwargs) if needs_binding else (args, kwargs)
        problems = []
        for index, declared in enumerate(self._declared_arguments()):
            inputs: list[Any] = []
            sizes: dict[str, Any] = {}
            position = None
            try:
                leaves = pytrees.leaves_like(declared.structure, tree)
                for position, expected in enumerate(declared.leaves):
                    if type(expected) is Input:
                        inputs.append(convert(leaves[position], expected, sizes))
                    elif leaves[position] is not expected:
                        raise RuleError(f"expected {expected!r}")
            except ValueError as error:
                names = declared.names(self._traced)
                culprit = f"it takes {', '.join(names)}" if position is None else names[position]
                problems.append(f"\n  {index}: {culprit}: {error}")
            else:
                return index, inputs
        message = f"the arguments fit no signature of {name_of(self._traced)}:{''.join(problems)}"
        raise trace_error(message) if RECORDER.get() else InputError(escape_controls(message))

    def _inline(self, args: Any, kwargs: Any) -> Any:
        """Serve a call from traced code, by tracing the Python function into the caller's scope."""
        device = calls.device_of(self)
        if self._signatures:
            index, inputs = self._match_signature(args, kwargs, _convert_traced_input)
            declared, remaining = self._declared[index], iter(inputs)
            leaves = (next(remaining) if type(x) is Input else x for x in declared.leaves)
            args, kwargs = pytrees.build(declared.structure, leaves)
        with placed_on(device):
            return invoke(self._traced, *args, **kwargs)

    def __repr__(self) -> str:
        return escape_controls(f"<mlrt.Function {name_of(self._traced)}>")


resolve.register(Function, Function._resolve)


class _NotTracedError(InputError, AttributeError):
    """The error for asking about a `Function` whose arguments are not known yet.

    It is an `AttributeError` too, so that `hasattr` and `inspect.getmembers` work on any function.
    """


def _combine_signatures(programs: Sequence[Program]) -> Program:
    """One program whose "main" has the signature of each of `programs`, in order."""
    if len(programs) == 1:
        return programs[0]
    combined = Trace(reserved_names=[ENTRY])
    for program, name in zip(programs, _overload_names(ENTRY), strict=False):
        linking.link(combined, module_of(program), ENTRY, name)
    return with_options_of(record.program_of(combined), programs[0])


def _overload_names(name: str) -> Iterator[str]:
    """The exported names of a function's signatures: "f", "f#1", "f#2" and so on."""
    return itertools.chain([name], (f"{name}#{n}" for n in itertools.count(1)))


def signatures_of(function: Callable[..., Any]) -> Sequence[Any]:
    """The `signatures` of a `Function` or of a wrapper of one. Any other callable has none."""
    return getattr(function, "_signatures", [])


def compiled_module(function: Function, args: Sequence[Any]) -> Module:
    """The module that `function(*args)` runs, from the function's cache if it is there."""
    compiled, _ = function._find_trace(args, {})
    return module_of(compiled.program)


def _convert_input(leaf: Any, expected: Input, sizes: dict[str, int]) -> Any:
    return leaf if isinstance(leaf, Future) else conversion.convert(leaf, expected.type, sizes)


def _convert_traced_input(leaf: Any, expected: Input, sizes: dict[str, Dim]) -> Tracer:
    value = calls.as_operand(leaf, expected.type)
    types.implies(value.type, expected.type, sizes)  # Raises if it can never fit.
    return expected.tracer_for(value)


def _memoize(memo: dict[Key, Any], key: Key, value: Any) -> None:
    """Store `value` in `memo`, which is first emptied if it is full."""
    if len(memo) >= _MAX_MEMO_SIZE:
        memo.clear()
    memo[key] = value


def _with_options(
    make: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Unpickles a `Function`."""
    return make(*arguments).with_options(**options)


@overload
def function(
    python: Callable[_Params, _Result], /, *, signatures: Any = ..., max_traces: int = ...
) -> Function[_Params, _Result]: ...
@overload
def function(
    *, signatures: Any = ..., max_traces: int = ...
) -> Callable[[Callable[_Params, _Result]], Function[_Params, _Result]]: ...
def function(
    python: Callable[..., Any] | None = None,
    /,
    *,
    signatures: Any = (),
    max_traces: int = MAX_TRACES,
) -> Any:
    """Decorate a NumPy function or method, so that it is traced and compiled when it is called.

    Tracing runs the function on placeholders for its arrays, and records what it computes. So its
    Python code, such as `print`, runs while it is traced and not at each call, and it branches on
    an array's values with `mlrt.cond`. docs/tracing.md has the rules.

    Arrays and floats among the arguments are inputs. Without `signatures`, ints, bools and strings
    are constants, so each new value is traced again, and a list is a container, not an array.

    Args:
        python: The function. Leave it out to get a decorator with the other options.
        signatures: A list of signatures, each a tuple of `TensorSpec`s or a dict of them by name. A
            call takes the first that it fits. Without any, each new dtype or shape is traced.
        max_traces: How many traces to keep. The least recently used is evicted.

    Returns:
        A `Function`; or, without `python`, a decorator that makes one.

    Raises:
        InputError: `python` is not callable, or an option is not valid.

    Example:
        >>> @mlrt.function(signatures=[(mlrt.TensorSpec(("n",), "float64"),)])
        ... def centre(x):
        ...     return x - x.mean()
        >>> centre([1, 2, 6]).tolist()
        [-2.0, -1.0, 3.0]
    """
    if not isinstance(signatures, list | tuple) or not all(
        isinstance(signature, list | tuple | Mapping) for signature in signatures
    ):
        raise InputError("signatures is a list of tuples, such as [(mlrt.TensorSpec(...),)]")
    limit = check_count("max_traces", max_traces, 1)
    decorate = functools.partial(Function, signatures=list(signatures), max_traces=limit)
    return decorate if python is None else decorate(python)


def export(functions: Mapping[str, Runnable], /) -> Program:
    """Put several functions and programs in one program, where they share variables and constants.

    Args:
        functions: What to export, by name. A `Function` is traced for its `signatures`, of which
            the second is exported as "name#1", and so on. One without any is traced for a call with
            no arguments if it can be, and otherwise for the arguments of its latest trace.

    Returns:
        A program in which `program[name]` selects a function.

    Raises:
        InputError: A name is empty or has a "#", or a value cannot be exported.
        TraceError: A function does something that a program cannot.

    Example:
        >>> vector = mlrt.TensorSpec(("n",), "int64")
        >>> total = mlrt.function(lambda x: x.sum(), signatures=[(vector,)])
        >>> both = mlrt.export({"total": total, "negate": mlrt.trace(lambda x: -x, vector)})
        >>> both["negate"].run_sync([1, 2])
        {'output_0': array([-1, -2])}
    """
    if not isinstance(functions, Mapping) or not functions:
        raise InputError('export takes a dict, such as {"encode": encode, "decode": decode}')
    combined = Trace(reserved_names=functions)
    for name, callee in functions.items():
        if not isinstance(name, str) or not name or "#" in name:
            raise InputError(f"{name!r} cannot name a function: use a string without '#'")
        overload_names = _overload_names(name)
        if isinstance(callee, Program):
            for entry in unplaced_entries(callee):
                linking.link(combined, module_of(callee), entry.name, next(overload_names))
        elif isinstance(callee, Function):
            for arguments in _arguments_to_export(name, callee):
                record.add_function(combined, next(overload_names), callee._traced, arguments)
        else:
            raise InputError(
                f"{name!r} must be a Function or a Program, not {type(callee).__name__}"
            )
    return record.program_of(combined)


def _arguments_to_export(name: str, function: Function) -> list[Arguments]:
    """The `Arguments` of each of the function's signatures, or else of its one call to export."""
    try:
        return function._declared_arguments() or [Arguments.from_examples(function._traced, (), {})]
    except InputError as error:
        if not function._signatures and (latest := function._cache.latest(function._instance_id)):
            return [latest.arguments]
        hint = "" if function._signatures else ": give it `signatures`, or use mlrt.trace"
        raise InputError(f"{name!r} cannot be exported: {error}{hint}") from None
