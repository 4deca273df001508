"""Records what traced code does with programs, users' kernels and variables.

Those classes cannot import the tracer. While a function is traced they reach this module through
`active_trace.RECORDER`: the module itself implements the protocol `Recorder`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from mlrt.api.lists import TensorList
from mlrt.api.program import Program, module_of, unplaced_entries
from mlrt.api.runtime import Runnable, chosen_engine, portable_options
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Value
from mlrt.runtime.entry import Entry
from mlrt.tracing import linking, size_names
from mlrt.tracing.placement import placed_on
from mlrt.tracing.scope import current
from mlrt.tracing.scope import uncatchable_error as refuse
from mlrt.tracing.traced_list import make_tracer, new_list
from mlrt.tracing.tracer import Tracer, coerce, emit
from mlrt.tracing.user_functions import invoke_inner
from mlrt.values import maps, pytrees
from mlrt_ops.core import types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TENSOR, ListType, OptionalType, RuleError, Type

__all__ = ["new_list", "refuse"]  # The members of `Recorder` that are defined elsewhere.


def as_operand(argument: Any, declared: Type) -> Value:
    """Convert `argument` to an IR value for a parameter of the `declared` type."""
    if isinstance(declared, OptionalType):
        if argument is None:
            return emit("mlrt.optional", element=declared.element).value
        declared = declared.element
    is_python_list = isinstance(declared, ListType) and isinstance(argument, list | tuple)
    if is_python_list or isinstance(argument, TensorList):
        element = declared.element if isinstance(declared, ListType) else None
        items = [coerce(item, element or TENSOR) for item in argument]
        return emit("mlrt.list", *items, element=None if items else element).value
    return coerce(argument, declared).value


def call_kernel(kernel: Kernel, args: Sequence[Any], declared: Sequence[Type]) -> Any:
    """Record a call of an `@mlrt.kernel`, whose results have the `declared` types."""
    inputs = [as_operand(argument, OptionalType(TENSOR)) for argument in args]
    values = current().emit(kernel, inputs, {})
    size_names.equate(values, [[type] for type in declared])
    size_names.declare(values, declared)
    results = pytrees.AwaitableTuple(map(make_tracer, values))
    return results[0] if len(results) == 1 else results


def device_of(callee: Runnable) -> str | None:
    """Return the device of what traced code calls. Raises if that has other options of its own."""
    options = portable_options(callee)
    options.pop("keep_on_device", None)  # Inside a program, results stay there in any case.
    device: str | None = options.pop("device", None)
    if options or chosen_engine(callee) is not None:
        raise refuse(
            "this becomes part of the traced program, so its own options would not apply",
            "Put the options on the outer function; for a timeout on one step, use mlrt.try_call.",
        )
    return device


def call_program(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Record a call of the first of the program's signatures that the arguments can fit."""
    device = device_of(program)
    problems = []
    for entry in unplaced_entries(program):
        try:
            inputs = _program_inputs(entry, args, kwargs)
            always_fit = control.check_call([value.type for value in inputs], entry.signature)[0]
        except (InputError, RuleError) as error:
            problems.append(str(error))
            continue
        with placed_on(device):
            results = linking.emit_call(module_of(program), entry.name, inputs, always_fit)
        size_names.declare(results, [port.type for port in entry.signature.results])
        return {
            port.name: make_tracer(value) if port.keys is None else _UntracedDicts(port.name)
            for port, value in zip(entry.signature.results, results, strict=True)
        }
    raise refuse("; ".join(problems))


class _UntracedDicts:
    """Stands for an output that is a list of dicts. Traced code can use only the other outputs.

    The matrix behind it would not do: a row's key would silently be read as a column's number.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise refuse(
            f"output {self._name!r} is a list of dicts, which traced code cannot hold",
            "For the scores as a matrix, give mlrt.load the input of the model's ZipMap in "
            "outputs=[...], or export the model with zipmap=False.",
        )

    __getitem__ = __iter__ = __len__ = __array__ = __dlpack__ = __dlpack_device__ = _refuse


def _program_inputs(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Value]:
    """A value for each parameter of `entry`, from arguments in any form that a call takes."""
    arguments = entry.flatten_nested(args, kwargs) or entry.in_order(args, kwargs)
    pairs = list(zip(arguments, entry.signature.params, strict=True))
    for argument, port in pairs:
        if port.keys is not None and maps.holds_dicts(argument):
            raise RuleError(f"in traced code, {port.name!r} takes a {port.type}, and not dicts")
    inputs = [as_operand(argument, port.type) for argument, port in pairs]
    for index in entry.scalar_inputs:  # These also take a vector of one element.
        if types.shape_of(inputs[index].type) == (1,):
            inputs[index] = make_tracer(inputs[index]).reshape(()).value
    return inputs


def read_variable(cell: Cell) -> Tracer:
    return _variable_tracer(*current().emit(control.READ_VARIABLE, [], {"variable": cell}))


def assign_variable(cell: Cell, value: Any) -> None:
    current().emit(control.ASSIGN_VARIABLE, [as_operand(value, cell.type)], {"variable": cell})


def update_variable(cell: Cell, change: Callable[[Any], Any]) -> Tracer:
    """Record an atomic replacement of the variable's value by `change(value)`, and return that."""
    outer = current()
    scope = outer.inner()
    with scope.recording():
        old = scope.builder.parameter(cell.type)
        new = as_operand(invoke_inner(change, _variable_tracer(old)), cell.type)
    callee = scope.finish("update", [old, *scope.captures.values()], [new])
    attributes = {"variable": cell, "callee": callee}
    return _variable_tracer(*outer.emit(control.UPDATE_VARIABLE, list(scope.captures), attributes))


def _variable_tracer(value: Value) -> Tracer:
    """Wrap a variable's value in a read-only tracer, as `Variable.read` is read-only too."""
    return make_tracer(value, "the value of a variable")
