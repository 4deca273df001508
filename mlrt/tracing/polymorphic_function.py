"""`mlrt.Function`: a Python function that is compiled for each kind of arguments that it gets.

This is the interface, which mirrors `Program`'s. `trace_selection` chooses and compiles the traces.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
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

from mlrt.api.devices import with_device_tensors
from mlrt.api.program import (
    Program,
    Resolution,
    as_program,
    module_of,
    prepare_question,
    resolve,
    warm_up,
)
from mlrt.api.runtime import PreparedCall, Runnable, portable_options, with_options_of
from mlrt.api.settable_property import settable_property
from mlrt.api.specs import TensorSpec, spec_of_type
from mlrt.api.variables import Variable
from mlrt.batching import statistics_rollup
from mlrt.batching.batcher import BatchStatistics
from mlrt.errors import InputError, escape_controls
from mlrt.ir.graph import ENTRY
from mlrt.runtime import engine, variants
from mlrt.runtime.entry import Entry
from mlrt.tracing import calls, linking, placeholder_arguments, record
from mlrt.tracing.arguments import (
    is_argument_name,
)
from mlrt.tracing.placement import placed_on
from mlrt.tracing.scope import Trace
from mlrt.tracing.trace_cache import CompiledTrace, name_of
from mlrt.tracing.trace_selection import TraceSelector, overload_names
from mlrt.tracing.user_functions import invoke
from mlrt.values.active_trace import RECORDER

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
        self._selector = TraceSelector(function, signatures, max_traces)
        self._is_async = inspect.iscoroutinefunction(function)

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
        method._selector = self._selector.bound_to(instance)
        method._traced = method.__wrapped__ = method._selector.function
        return method

    def __copy__(self) -> Function[_Params, _Result]:
        other = object.__new__(Function)
        other.__dict__ = self.__dict__.copy()
        return other

    def __reduce__(self) -> Any:
        """Pickle by name if possible, as for any function, and without traces or a runtime."""
        options = portable_options(self)
        if isinstance(self._traced, MethodType) and self._selector.instance_id is not None:
            return _with_options, (getattr, (self._traced.__self__, self.__name__), options)
        name = f"{self.__module__}:{name_of(self._traced)}"
        with contextlib.suppress(ValueError, AttributeError, ImportError):
            if selector_of(pkgutil.resolve_name(name)).cache is self._selector.cache:
                return _with_options, (pkgutil.resolve_name, (name,), options)
        arguments = (self._traced, signatures_of(self), self._selector.cache.limit)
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
        compiled, entry, inputs = self._find_trace(args, kwargs)
        runner = self._engine or engine.default_engine()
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
        compiled, entry, inputs = self._find_trace(args, kwargs)
        runner = self._engine or engine.substitute.get() or engine.default_engine()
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
        knows_its_arguments = self._selector.signatures or self._selector.latest()
        if examples or named or not knows_its_arguments:
            trace = record.trace_of(self._traced, *examples, **named)
            return with_options_of(record.program_of(trace), self)
        return with_options_of(self._export(), self)

    def _export(self) -> Program:
        self._selector.export(trace := Trace(reserved_names=[ENTRY]), ENTRY)
        return record.program_of(trace)

    @settable_property
    def inputs(self) -> dict[str, TensorSpec]:
        """The spec of each input, by name, as for `Program.inputs`.

        Arguments that are constants of the trace, such as ints, are left out.
        """
        _, arguments = self._selector.default_calls()[0]
        input_types = arguments.input_types(self._traced)
        return {name: spec_of_type(type) for name, type in input_types.items()}

    @settable_property
    def outputs(self) -> dict[str, TensorSpec]:
        """The spec of each output, by name, as for `Program.outputs`.

        Python values that are the same in every result are left out.
        """
        return self._selector.for_arguments(*self._selector.default_calls()[0]).program.outputs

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
        self._export().save(path)

    def batch_statistics(self) -> BatchStatistics:
        """Count the requests that its calls have batched so far, and the batches.

        Returns:
            The totals over all its traces, including those that it has evicted.
        """
        return statistics_rollup.sum_statistics(self._selector.cache.batchers.copy().values())

    @property
    def cached_traces(self) -> int:
        """The number of compiled traces that the function keeps."""
        return len(self._selector.cache.traces)

    def clear_cache(self) -> None:
        """Forget every trace. Arrays that the traces kept read-only become writable again."""
        self._selector.cache.traces.clear()

    def _prepare_call(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> PreparedCall:
        compiled, entry, program_inputs = self._find_trace(inputs, named)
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
        if self._selector.signatures or not any(described):
            traces = [
                self._selector.for_arguments(*call) for call in self._selector.default_calls()
            ]
        else:
            traces = [self._selector.for_description(*described)]
        input_names = {name for compiled in traces for name in compiled.entry.inputs}
        inputs = placeholder_arguments.flatten_inputs(inputs, input_names)
        if not self._selector.signatures:  # The other arguments have become constants of the trace.
            inputs = {
                name: value
                for name, value in inputs.items()
                if name in input_names or name not in described[1]
            }
        programs = [with_options_of(compiled.program, self) for compiled in traces]
        return Resolution(programs, shapes, inputs, _combine_signatures)

    def _find_trace(self, args: Any, kwargs: Any) -> tuple[CompiledTrace, Entry, Sequence[Any]]:
        """The trace for a call, its entry for this function's options, and the entry's inputs."""
        if (variant := self._variant) and variant.takes_device_tensors:
            args, kwargs = with_device_tensors((args, kwargs))
        compiled, inputs = self._selector.for_call(args, kwargs)
        entry = variants.select(compiled.entry, variant) if variant else compiled.entry
        return compiled, entry, inputs

    def _inline(self, args: Any, kwargs: Any) -> Any:
        """Serve a call from traced code, by tracing the Python function into the caller's scope."""
        device = calls.device_of(self)
        if self._selector.signatures:
            args, kwargs = self._selector.signatures.convert_traced_call(self._traced, args, kwargs)
        with placed_on(device):
            return invoke(self._traced, *args, **kwargs)

    def __repr__(self) -> str:
        return escape_controls(f"<mlrt.Function {name_of(self._traced)}>")


resolve.register(Function, Function._resolve)


def selector_of(function: Function) -> TraceSelector:
    return function._selector


def signatures_of(function: Callable[..., Any]) -> Sequence[Any]:
    """The `signatures` of a `Function` or of a wrapper of one. Any other callable has none."""
    selector = getattr(function, "_selector", None)
    return (
        selector.signatures.specs
        if isinstance(selector, TraceSelector) and selector.signatures
        else []
    )


def _combine_signatures(programs: Sequence[Program]) -> Program:
    """One program whose "main" has the signature of each of `programs`, in order."""
    if len(programs) == 1:
        return programs[0]
    combined = Trace(reserved_names=[ENTRY])
    for program, name in zip(programs, overload_names(ENTRY), strict=False):
        linking.link(combined, module_of(program), ENTRY, name)
    return with_options_of(record.program_of(combined), programs[0])


def _with_options(
    make: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
) -> Any:
    """Unpickles a `Function`."""
    return make(*arguments).with_options(**options)
