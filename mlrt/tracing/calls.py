"""Programs, users' kernels and variables, as traced code uses them. This is the `Recorder`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlrt.api.lists import TensorList
from mlrt.api.program import Options, Program
from mlrt.batching.batcher import batcher_of
from mlrt.errors import InputError
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes.rejoin import rejoin
from mlrt.runtime.entry import Entry
from mlrt.tracing import size_names
from mlrt.tracing.lists import make_tracer, new_list
from mlrt.tracing.scope import Trace, current
from mlrt.tracing.scope import uncatchable_error as refuse
from mlrt.tracing.tracer import Tracer, coerce, emit
from mlrt.tracing.user_functions import invoke_inner
from mlrt.values import pytrees
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.core.types import TENSOR, ListType, OptionalType, RuleError, Type

__all__ = ["new_list", "refuse"]  # Those of the `Recorder` that are defined elsewhere.


def operand(given: Any, declared: Type) -> Value:
    if isinstance(declared, OptionalType):
        if given is None:
            return emit("mlrt.optional", element=declared.element).value
        declared = declared.element
    listed = isinstance(declared, ListType) and isinstance(given, list | tuple)
    if listed or isinstance(given, TensorList):
        element = declared.element if isinstance(declared, ListType) else None
        items = [coerce(item, element or TENSOR) for item in given]
        return emit("mlrt.list", *items, element=None if items else element).value
    return coerce(given, declared).value


def call_kernel(kernel: Kernel, args: Sequence[Any], declared: Sequence[Type]) -> Any:
    inputs = [operand(x, OptionalType(TENSOR)) for x in args]
    values = current().emit(kernel, inputs, {})
    size_names.equate(values, [[type] for type in declared])
    size_names.declare(values, declared)
    results = pytrees.AwaitableTuple(map(make_tracer, values))
    return results[0] if len(results) == 1 else results


def refuse_options(callee: Options) -> None:
    if callee._timeout is not None or callee._engine is not None:
        raise refuse(
            "this becomes part of the traced program, so its own options would not apply",
            "Put the options on the outer function; for a timeout on one step, use mlrt.try_call.",
        )


def call_program(
    program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    refuse_options(program)
    problems = []
    for entry in program._chosen or [program._entry]:
        try:
            inputs = _inputs(entry, args, kwargs)
            proved = control.match([value.type for value in inputs], entry.signature)[0]
        except (InputError, RuleError) as error:
            problems.append(str(error))
            continue
        results = _call(program._module, entry.name, inputs, proved)
        size_names.declare(results, [port.type for port in entry.signature.results])
        return dict(zip(entry.outputs, map(make_tracer, results), strict=True))
    raise refuse("; ".join(problems))


def _inputs(entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Value]:
    given = entry.unnested(args, kwargs) or entry.in_order(args, kwargs)
    inputs = [operand(x, port.type) for x, port in zip(given, entry.signature.params, strict=True)]
    for index in entry.scalar_inputs:
        if getattr(inputs[index].type, "shape", None) == (1,):
            inputs[index] = make_tracer(inputs[index]).reshape(()).value
    return inputs


def _call(module: Module, name: str, inputs: Sequence[Value], proved: bool) -> Sequence[Value]:
    """Kernels alone are copied in, to be fused and scheduled with their neighbours. Anything
    else stays a function: its checks use its own names for sizes, and its waits its own stream."""
    scope, function = current(), rejoin(module, name)
    pairs = zip(function.returns, function.signature.results, strict=True)
    if (
        proved
        and function.signature.cost_threshold is None
        and all(isinstance(op.definition, Kernel) for op in function.ops)
        and all(types.implies(value.type, port.type) for value, port in pairs)
    ):
        return _copy(function, scope.builder, inputs, {})
    results = scope.emit(control.CALL, inputs, {"callee": adopt(scope.trace, module, name)})
    size_names.equate(results, [[port.type] for port in function.signature.results])
    return results


def adopt(trace: Trace, module: Module, name: str, exported_as: str = "") -> FunctionRef:
    """Copy a compiled function into the trace, with those that it calls, all under new names."""
    if not exported_as and (module, name) in trace.adopted:
        return trace.adopted[module, name]
    functions: dict[str, Function] = {}
    pending = [name]
    while pending:
        if (old := pending.pop()) not in functions:
            functions[old] = rejoin(module, old)
            pending += [callee for op in functions[old].ops for callee in op.callees()]
    names = {old: trace.unused_name(old) for old in functions}
    names[name] = exported_as or names[name]
    for old, function in functions.items():
        was = function.signature
        exported = bool(exported_as) and old == name
        trace.signatures[names[old]] = Signature(
            names[old], was.params, was.results, was.location, exported, was.cost_threshold
        )
    for old, function in functions.items():
        builder = Builder(trace.signatures[names[old]], trace.signatures)
        returns = _copy(function, builder, builder.params, names)
        trace.add(builder.finish(returns, function.return_location))
        for op in function.ops:
            if op.definition is control.BATCH:
                trace.batchers[names[op.attributes["callee"].name]] = batcher_of(module, op)
    return trace.adopted.setdefault((module, name), FunctionRef(names[name]))


def _copy(
    function: Function, builder: Builder, inputs: Sequence[Value], names: Mapping[str, str]
) -> list[Value]:
    def renamed(setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(renamed, setting))
        return FunctionRef(names[setting.name]) if isinstance(setting, FunctionRef) else setting

    new = dict(zip(function.params, inputs, strict=True))
    for op in function.ops:
        # Groups, streams and estimates are worked out again.
        given = {key: renamed(setting) for key, setting in op.attributes.items()}
        cost = op.cost * op.fixed_cost
        plain = Op(op.definition, (), given, op.location, op.results, cost, op.fixed_cost)
        plain.group = op.group * function.signature.scheduled
        results = builder.copy(plain, [new[value] for value in op.operands])
        new.update(zip(op.results, results, strict=True))
    return [new[value] for value in function.returns]


def read_variable(cell: Cell) -> Tracer:
    return _held(*current().emit(control.READ_VARIABLE, [], {"variable": cell}))


def assign_variable(cell: Cell, value: Any) -> None:
    current().emit(control.ASSIGN_VARIABLE, [operand(value, cell.type)], {"variable": cell})


def update_variable(cell: Cell, change: Callable[[Any], Any]) -> Tracer:
    outer = current()
    scope = outer.inner()
    with scope.recording():
        old = scope.builder.parameter(cell.type)
        new = operand(invoke_inner(change, _held(old)), cell.type)
    callee = scope.finish("update", [old, *scope.captures.values()], [new])
    given = {"variable": cell, "callee": callee}
    return _held(*outer.emit(control.UPDATE_VARIABLE, list(scope.captures), given))


def _held(value: Value) -> Tracer:
    return make_tracer(value, "the value of a variable")
