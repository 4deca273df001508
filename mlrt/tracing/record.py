"""From a Python function to an exported function of a module."""

from __future__ import annotations

import contextvars
import functools
import importlib
import inspect
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, cast

import attrs
import numpy as np

from mlrt import passes
from mlrt.api.lists import TensorList
from mlrt.api.program import Program
from mlrt.api.specs import TensorSpec, type_of_spec
from mlrt.batching import totals
from mlrt.batching.batcher import Tally
from mlrt.errors import InputError, ProgramError, TraceError, printable
from mlrt.ir.graph import ENTRY, Function, Module, Op, output_name
from mlrt.ir.verify import verify
from mlrt.tracing import (
    calls,
    dispatch,  # noqa: F401 - it gives tracers their operators.
)
from mlrt.tracing.errors import defined_at, trace_error
from mlrt.tracing.lists import make_tracer
from mlrt.tracing.observation.observer import Observer
from mlrt.tracing.scope import Scope, Trace
from mlrt.tracing.side_effects import PASS_IT_IN, Watch
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import conversion, pytrees
from mlrt.values.active_trace import RECORDER, Recorder
from mlrt.values.pytrees import NUMBERS, PLAIN
from mlrt_ops.core import types
from mlrt_ops.core.types import ListType, RuleError, Type

_log = logging.getLogger("mlrt")


@attrs.frozen
class Input:
    """A leaf of the arguments that becomes an input of the program."""

    type: Type
    weak: bool = False  # It is a Python number.
    mutable: bool = True  # It is an array, so that `+=` would change the caller's.


@attrs.frozen
class Output:
    """A leaf of the result that the program computes."""

    weak: bool = False
    is_list: bool = False


def is_array(leaf: Any) -> bool:
    arrays = (np.ndarray, np.generic, TensorList)
    kind = type(leaf)
    foreign = hasattr(kind, "__dlpack__") or hasattr(kind, "__array__")
    return isinstance(leaf, arrays) or (foreign and not kind.__module__.startswith("mlrt."))


def as_tensor(leaf: Any, declared: Type = types.TENSOR) -> Any:
    try:
        if isinstance(leaf, np.matrix):
            raise RuleError("the operators of np.matrix have other meanings; pass np.asarray of it")
        return conversion.convert(leaf, declared, {})
    except RuleError as error:
        raise _untraceable(error) from None


def _untraceable(error: RuleError) -> InputError:
    return InputError(printable(f"an argument cannot be traced: {error}"))


def described(leaf: Any) -> Any:
    """The `Input` that an example or a spec stands for. Anything else is left as it is."""
    try:
        if isinstance(leaf, TensorSpec):
            return Input(type_of_spec(leaf), mutable=leaf.shape != ())
        if isinstance(leaf, TensorList):
            return Input(ListType(types.anonymous(_element(leaf))))
        if is_array(leaf) or type(leaf) in (*NUMBERS, str):
            type_ = types.type_of(as_tensor(leaf))
            scalar = isinstance(leaf, (np.generic, *PLAIN))
            return Input(type_, weak=type(leaf) in NUMBERS, mutable=not scalar)
    except RuleError as error:
        raise _untraceable(error) from None
    return leaf


def _element(items: TensorList) -> Type:
    if items.element is not None:
        return type_of_spec(items.element)
    if not items:
        raise RuleError("an empty TensorList needs `element`, the spec of its items")
    first, *rest = (types.type_of(as_tensor(x)) for x in items)
    for other in rest:
        first = types.either(first, other)
    return first


@attrs.frozen
class Arguments:
    """Positional and named arguments, taken apart. Leaves other than `Input`s are passed as is."""

    structure: pytrees.Structure
    leaves: Sequence[Any]

    @classmethod
    def like(
        cls, function: Callable[..., Any], examples: Sequence[Any], named: Mapping[str, Any]
    ) -> Arguments:
        leaves, structure = pytrees.flatten(bound(function, examples, named))
        return cls(structure, [described(leaf) for leaf in leaves])

    def others(self) -> list[Any]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, Input)]

    def names(self, function: Callable[..., Any]) -> list[str]:
        """A name for each leaf, such as "batch.ids"."""
        parameters = getattr(_signature(function), "parameters", {}).values()
        plain = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
        names = []
        for named, first, *path in pytrees.paths(self.structure):
            if not named:
                first = plain[first] if first < len(plain) else f"{rest}_{first - len(plain)}"
            names.append(pytrees.format_path((first, *path)))
        return _distinct(names)


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    if not callable(function):
        raise InputError(f"only a function can be traced, not a {type(function).__name__}")
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return None


def bound(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments in the function's own order, by position if they can be, less default Nones."""
    if (signature := _signature(function)) is None:
        return tuple(args), dict(kwargs)
    try:
        found = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(printable(f"{getattr(function, '__name__', function)}: {error}")) from None
    for name, given in list(found.arguments.items()):
        if given is None and signature.parameters[name].default is None:
            del found.arguments[name]
    return found.args, found.kwargs


def _distinct(names: Sequence[str]) -> list[str]:
    result: dict[str, None] = {}
    for name in names:
        choices = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        result[next(choice for choice in choices if choice not in result)] = None
    return list(result)


@attrs.frozen
class Recording:
    functions: list[Function]
    structure: pytrees.Structure  # Of the result.
    leaves: list[Any]  # An `Output`, or a plain value.

    def ops(self) -> Iterator[Op]:
        return (op for function in self.functions for op in function.ops)


def add_function(
    trace: Trace, name: str, function: Callable[..., Any], arguments: Arguments, whole: bool = True
) -> Recording:
    """With `whole`, the numbers and strings in its result are outputs too."""
    importlib.import_module("mlrt.tracing.numpy")

    def watched_run(trace: Trace, covered: Iterable[CodeType] = ()) -> tuple[Recording, Watch]:
        watch = Watch(function, arguments.others(), covered)
        trace.surroundings = watch.survey
        run = functools.partial(_run, trace, name, function, arguments, whole, watch.observer)
        if inspect.iscoroutinefunction(function):
            return _away_from_the_loop(run, watch.survey.thread_locals), watch
        return run(), watch

    recording, watch = watched_run(trace)
    if watch.observer.hook.has_missed_events:
        _log.warning(
            "%s is traced under a profiler that cannot share Python's hook, so a use of the time "
            "or of a random number is refused only if two runs differ.",
            defined_at(function),
        )
    trace.context_variables = watch.context_variables()
    # What is only set up on first use will not change again, so the second run is the one to judge.
    if watch.changes_that_matter() or watch.may_vary:
        again, watch = watched_run(Trace(), watch.suspect_functions())
        _compare(recording, again, function)
        for changed in watch.changes_that_matter():
            raise watch.refuse(f"the function reads `{changed}`, and changes it each time it runs")
        watch.refuse_frozen_readings()
    return recording


def _away_from_the_loop(
    run: Callable[[], Recording], thread_locals: Sequence[threading.local]
) -> Recording:
    """On a thread with no event loop, so that a timeout or a task fails instead of being lost."""
    from concurrent.futures import ThreadPoolExecutor

    callers = [vars(local).copy() for local in thread_locals]

    def as_the_caller() -> Recording:
        for local, attributes in zip(thread_locals, callers, strict=True):
            vars(local).update(attributes)
        return run()

    with ThreadPoolExecutor(1, "mlrt-tracing") as pool:
        return pool.submit(contextvars.copy_context().run, as_the_caller).result()


def _compare(first: Recording, second: Recording, function: Callable[..., Any]) -> None:
    """Two runs must agree, or else the program would repeat one of them for ever."""

    def meaning(op: Op | None) -> Any:
        array = op.results[0].constant if op and op.results else None
        if array is None:
            return op and (op.name, any(op.callees()) or repr(op.attributes))
        return array.shape, array.tolist() if array.dtype == object else array.tobytes()

    pairs = itertools.zip_longest(first.ops(), second.ops())
    place = next(((a or b).location for a, b in pairs if meaning(a) != meaning(b)), None)
    if place is not None or repr(first.leaves) != repr(second.leaves):
        raise TraceError(
            f"{place or defined_at(function)}: this uses a value that differs from run to run, "
            "such as a random number, the time or a count, and the program would keep one\n"
            f"{PASS_IT_IN}"
        )


def _run(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    whole: bool,
    observer: Observer,
) -> Recording:
    scope, known = Scope(trace, location=defined_at(function)), len(trace.functions)
    trace.thread, trace.hook = threading.get_ident(), observer.hook
    params, given = [], list(arguments.leaves)
    token = RECORDER.set(cast(Recorder, calls))
    try:
        with scope.recording():
            for index, label in enumerate(arguments.names(function)):
                if isinstance(leaf := given[index], Input):
                    params.append(scope.builder.parameter(leaf.type))
                    params[-1].name = label
                    given[index] = make_tracer(params[-1], "an argument" * leaf.mutable, leaf.weak)
            args, kwargs = pytrees.build(arguments.structure, iter(given))
            result = observer.run(functools.partial(invoke, function, *args, **kwargs))
            leaves, structure = pytrees.flatten(result)
            _check_untouched(pytrees.flatten((args, kwargs)), given, arguments.structure)
            leaves = [_result(leaf, whole) for leaf in leaves]
            returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    except RecursionError as error:
        raise TraceError(
            f"{defined_at(function)}: the function calls itself without end, or too deeply\n"
            "Tracing takes both sides of an mlrt.cond, so write recursion as an mlrt.while_loop."
        ) from error
    except Exception as error:
        if trace.refused is None or trace.refused is error:
            raise
    finally:
        RECORDER.reset(token)
    if trace.refused is not None:  # NumPy, or the traced code, has hidden it or reworded it.
        raise trace.refused
    labels = _output_names(structure)
    outputs = [n for n, leaf in zip(labels, leaves, strict=True) if isinstance(leaf, Tracer)]
    scope.finish(name, params, returns, outputs)
    slots = [
        Output(isinstance(x, WeakScalar), isinstance(x.type, ListType))
        if isinstance(x, Tracer)
        else x
        for x in leaves
    ]
    return Recording(list(trace.functions.values())[known:], structure, slots)


def _check_untouched(
    now: tuple[list[Any], pytrees.Structure], given: list[Any], structure: pytrees.Structure
) -> None:
    if now[1] != structure or any(a is not b for a, b in zip(now[0], given, strict=True)):
        raise trace_error(
            "the traced function changes a list, dict or dataclass that it was given, "
            "which a program cannot do to its caller's",
            "Make a new one and return it, as with `{**batch, key: value}`.",
        )


def _result(leaf: Any, whole: bool) -> Any:
    if whole and isinstance(leaf, str):
        return asarray(lift(leaf))
    return leaf if not whole and type(leaf) in NUMBERS else lift(leaf)


def _output_names(structure: pytrees.Structure) -> list[str]:
    return _distinct(
        [
            pytrees.format_path((output_name(first) if type(first) is int else first, *rest))
            for first, *rest in (path or (0,) for path in pytrees.paths(structure))
        ]
    )


def module_of(trace: Trace) -> Module:
    module = Module(dict(trace.functions))
    live = {function.name for function in module.bottom_up(module.exports)}
    module = Module({name: f for name, f in trace.functions.items() if name in live})
    try:
        verify(module)
    except ProgramError as error:
        raise TraceError(str(error)) from None
    return module


def program_of(trace: Trace, *tallies: Tally) -> Program:
    """Compile the trace. The requests that the program batches also count in `tallies`."""
    program = Program(module := passes.optimize(module_of(trace)))
    totals.share_statistics(module, trace.batchers, *tallies)
    return program


def traced(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Trace:
    trace = Trace()
    add_function(trace, ENTRY, function, Arguments.like(function, examples, named))
    return trace


def record(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Module:
    """The module as traced, before any pass."""
    return module_of(traced(function, *examples, **named))
