"""Runs a Python function on tracers, and turns what it did into an exported function of a module.

A program repeats one run of the function for ever. So if there is a sign that another run could
differ (see `side_effects`), the function is run a second time, and the two recordings must agree.
"""

from __future__ import annotations

import contextvars
import functools
import importlib
import inspect
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, cast

import attrs

from mlrt import passes
from mlrt.api.program import Program
from mlrt.batching import statistics_rollup
from mlrt.batching.batcher import Tally
from mlrt.errors import ProgramError, TraceError
from mlrt.ir.graph import ENTRY, Function, Module, Op, Value, output_name
from mlrt.ir.verify import verify
from mlrt.tracing import calls
from mlrt.tracing.arguments import Arguments, Input, unique_names
from mlrt.tracing.errors import defined_at, trace_error
from mlrt.tracing.observation.observer import Observer
from mlrt.tracing.placement import UNPLACED, placed_on
from mlrt.tracing.scope import Scope, Trace
from mlrt.tracing.side_effects import PASS_IT_IN, SideEffectChecker
from mlrt.tracing.tracer import Tracer, WeakScalar, asarray
from mlrt.tracing.user_functions import invoke, lift
from mlrt.values import pytrees
from mlrt.values.active_trace import RECORDER, Recorder
from mlrt.values.pytrees import NUMBERS
from mlrt_ops.core.types import ListType

_log = logging.getLogger("mlrt")


@attrs.frozen
class Output:
    """A leaf of the result that the program computes."""

    weak: bool = False  # Whether the leaf is a Python number.
    is_list: bool = False  # Whether the leaf is a `TensorList`.


@attrs.frozen
class Recording:
    """The functions that one run of a Python function added to a trace, and its result."""

    functions: list[Function]
    structure: pytrees.Structure
    leaves: list[Any]  # Each is an `Output`, or a Python value that is the same at every call.

    def ops(self) -> Iterator[Op]:
        return (op for function in self.functions for op in function.ops)


def add_function(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    output_literals: bool = True,
) -> Recording:
    """Record `function` in `trace`, as an exported function called `name`.

    With `output_literals`, the Python numbers and strings in its result are outputs of the program
    too. Otherwise they stay in `Recording.leaves`.
    """
    importlib.import_module("mlrt.tracing.numpy")  # Registers NumPy's functions and operators.

    def checked_run(
        trace: Trace, covered: Iterable[CodeType] = ()
    ) -> tuple[Recording, SideEffectChecker]:
        checker = SideEffectChecker(function, arguments.static_leaves(), covered)
        trace.captured_state = checker.captured_state
        run = functools.partial(
            _record_run, trace, name, function, arguments, output_literals, checker.observer
        )
        if inspect.iscoroutinefunction(function):
            return _run_without_event_loop(run, checker.captured_state.thread_locals), checker
        return run(), checker

    recording, checker = checked_run(trace)
    if checker.observer.hook.has_missed_events:
        _log.warning(
            "%s is traced under a profiler that cannot share Python's hook, so a use of the time "
            "or of a random number is refused only if two runs differ.",
            defined_at(function),
        )
    trace.context_variables = checker.context_variables()
    # The second run is the one that is judged, since lazy initialisation changes state only once.
    if checker.changed_state_names() or checker.may_vary:
        second_recording, checker = checked_run(Trace(), checker.suspect_functions())
        _check_runs_agree(recording, second_recording, function)
        if names := checker.changed_state_names():
            raise checker.state_error(
                f"the function reads `{names[0]}`, and changes it each time it runs"
            )
        checker.check_nondeterministic_reads()
    return recording


def _run_without_event_loop(
    run: Callable[[], Recording], thread_locals: Sequence[threading.local]
) -> Recording:
    """Call `run` on a new thread, which sees the caller's context variables and `thread_locals`.

    That thread has no event loop, so a timeout or a task in the traced code fails there. On the
    caller's loop it would work while tracing, and be missing from the program.
    """
    from concurrent.futures import ThreadPoolExecutor

    callers_attributes = [vars(local).copy() for local in thread_locals]

    def run_with_callers_locals() -> Recording:
        for local, attributes in zip(thread_locals, callers_attributes, strict=True):
            vars(local).update(attributes)
        return run()

    with ThreadPoolExecutor(1, "mlrt-tracing") as pool:
        return pool.submit(contextvars.copy_context().run, run_with_callers_locals).result()


def _check_runs_agree(first: Recording, second: Recording, function: Callable[..., Any]) -> None:
    """Raise, at the first op that differs, unless two runs of `function` recorded the same."""
    pairs = itertools.zip_longest(first.ops(), second.ops())
    differences = ((a or b).location for a, b in pairs if _fingerprint(a) != _fingerprint(b))
    location = next(differences, None)
    if location is not None or repr(first.leaves) != repr(second.leaves):
        raise TraceError(
            f"{location or defined_at(function)}: this uses a value that differs from run to run, "
            "such as a random number, the time or a count, and the program would keep one\n"
            f"{PASS_IT_IN}"
        )


def _fingerprint(op: Op | None) -> object:
    """Return the parts of `op` that must be equal in the corresponding ops of two runs."""
    if op is None:
        return None
    constant = op.results[0].constant if op.results else None
    if constant is not None:
        return constant.shape, constant.tolist() if constant.dtype == object else constant.tobytes()
    # Callees are numbered differently in each run, and their own ops are compared anyway.
    return op.name, None if any(op.callees()) else repr(op.attributes)


def _record_run(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    output_literals: bool,
    observer: Observer,
) -> Recording:
    """Run `function` once under `observer`. The other arguments are those of `add_function`."""
    scope, first_new_function = Scope(trace, location=defined_at(function)), len(trace.functions)
    trace.thread, trace.hook = threading.get_ident(), observer.hook
    token = RECORDER.set(cast(Recorder, calls))
    try:
        # A program may be traced from within placed code, and be called elsewhere later.
        with scope.recording(), placed_on(UNPLACED):
            params, argument_leaves = _add_parameters(scope, function, arguments)
            args, kwargs = pytrees.build(arguments.structure, iter(argument_leaves))
            result = observer.run(functools.partial(invoke, function, *args, **kwargs))
            leaves, structure = pytrees.flatten(result)
            _check_arguments_unchanged((args, kwargs), argument_leaves, arguments.structure)
            leaves = [_lift_result(leaf, output_literals) for leaf in leaves]
            returns = [leaf.value for leaf in leaves if isinstance(leaf, Tracer)]
    except RecursionError as error:
        raise TraceError(
            f"{defined_at(function)}: the function calls itself without end, or too deeply\n"
            "Tracing takes both sides of an mlrt.cond, so write recursion as an mlrt.while_loop."
        ) from error
    except Exception as error:
        # The dummy for an unclaimed size may have caused this error. A TypeError is more likely the
        # reason why it is unclaimed: NumPy has rejected another argument, such as the dtype.
        is_consequence = trace.unclaimed_sizes and not isinstance(error, TypeError)
        if not is_consequence and (trace.fatal_error is None or trace.fatal_error is error):
            raise
    finally:
        RECORDER.reset(token)
    if trace.unclaimed_sizes:
        raise trace.unclaimed_sizes[0]
    if trace.fatal_error is not None:  # NumPy, or the traced code, has caught it or reworded it.
        raise trace.fatal_error
    labelled = zip(_output_names(structure), leaves, strict=True)
    outputs = [label for label, leaf in labelled if isinstance(leaf, Tracer)]
    scope.finish(name, params, returns, outputs)
    new_functions = list(trace.functions.values())[first_new_function:]
    return Recording(new_functions, structure, [_describe_result(leaf) for leaf in leaves])


def _add_parameters(
    scope: Scope, function: Callable[..., Any], arguments: Arguments
) -> tuple[list[Value], list[Any]]:
    """Add a named parameter for each `Input`. Returns those, and the leaves for `function`."""
    params, leaves = [], []
    for name, leaf in zip(arguments.names(function), arguments.leaves, strict=True):
        if isinstance(leaf, Input):
            param = scope.builder.parameter(leaf.type)
            param.name = name
            scope.trace.has_scalar_inputs |= not leaf.mutable
            params.append(param)
            leaf = leaf.tracer_for(param)
        leaves.append(leaf)
    return params, leaves


def _check_arguments_unchanged(
    tree: Any, old_leaves: list[Any], old_structure: pytrees.Structure
) -> None:
    leaves, structure = pytrees.flatten(tree)
    if structure != old_structure or any(
        new is not old for new, old in zip(leaves, old_leaves, strict=True)
    ):
        raise trace_error(
            "the traced function changes a list, dict or dataclass that it was given, "
            "which a program cannot do to its caller's",
            "Make a new one and return it, as with `{**batch, key: value}`.",
        )


def _lift_result(leaf: Any, output_literals: bool) -> Any:
    """Convert a leaf of the result to a tracer, if it is to be an output of the program."""
    if output_literals and isinstance(leaf, str):
        return asarray(lift(leaf))  # `lift` rejects a string that was formatted from a tracer.
    if not output_literals and type(leaf) in NUMBERS:
        return leaf
    return lift(leaf)


def _describe_result(leaf: Any) -> Any:
    if not isinstance(leaf, Tracer):
        return leaf
    return Output(weak=isinstance(leaf, WeakScalar), is_list=isinstance(leaf.type, ListType))


def _output_names(structure: pytrees.Structure) -> list[str]:
    """A name for each leaf of a result, from its path, such as "range.0" or "output_1"."""
    names = []
    for path in pytrees.paths(structure):
        first, *rest = path or (0,)
        names.append(
            pytrees.format_path((output_name(first) if type(first) is int else first, *rest))
        )
    return unique_names(names)


def module_of(trace: Trace) -> Module:
    """The verified module of the trace's exported functions, and of those that they call."""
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
    statistics_rollup.share_statistics(module, trace.batchers, *tallies)
    return program


def trace_of(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Trace:
    """A trace whose entry point is `function`, recorded for arguments like these."""
    trace = Trace()
    add_function(trace, ENTRY, function, Arguments.from_examples(function, examples, named))
    return trace
