"""Copies the functions of compiled programs into a trace, inline or as functions of their own.

A compiled function is first rejoined, which undoes its split into streams, so that the new program
can be scheduled as a whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mlrt.batching.batcher import batcher_of
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Module, Op, Signature, Value
from mlrt.passes.rejoin import rejoin
from mlrt.tracing import size_names
from mlrt.tracing.placement import PLACEMENT
from mlrt.tracing.scope import Trace, current
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.kernel import Kernel


def emit_call(
    module: Module, name: str, inputs: Sequence[Value], inputs_always_fit: bool
) -> Sequence[Value]:
    """Add a call of the function `name` of `module` to the active scope. Returns its results.

    A function that has only kernels, and needs no check of its types at run time, is inlined, to be
    fused and scheduled with its neighbours. Any other stays a function, because its checks use its
    own names for sizes, and its waits must hold up only its own stream.
    """
    scope, function = current(), rejoin(module, name)
    returns_and_ports = zip(function.returns, function.signature.results, strict=True)
    can_inline = (
        inputs_always_fit
        and function.signature.cost_threshold is None
        and all(isinstance(op.definition, Kernel) for op in function.ops)
        and all(types.implies(value.type, port.type) for value, port in returns_and_ports)
    )
    if can_inline:
        return _copy_ops(function, scope.builder, inputs, new_names={})
    results = scope.emit(control.CALL, inputs, {"callee": link(scope.trace, module, name)})
    size_names.equate(results, [[port.type] for port in function.signature.results])
    return results


def link(trace: Trace, module: Module, name: str, exported_as: str = "") -> FunctionRef:
    """Copy a compiled function into the trace, with those that it calls, all under new names."""
    key = module, name, PLACEMENT.get()
    if not exported_as and key in trace.linked:
        return trace.linked[key]
    functions = _reachable_functions(module, name)
    new_names = {old_name: trace.unused_name(old_name) for old_name in functions}
    new_names[name] = exported_as or new_names[name]
    # All the signatures come first, because copying a call needs its callee's.
    for old_name, function in functions.items():
        old, new_name = function.signature, new_names[old_name]
        exported = bool(exported_as) and old_name == name
        trace.signatures[new_name] = Signature(
            new_name, old.params, old.results, old.location, exported, old.cost_threshold
        )
    for old_name, function in functions.items():
        builder = Builder(trace.signatures[new_names[old_name]], trace.signatures)
        returns = _copy_ops(function, builder, builder.params, new_names)
        trace.add(builder.finish(returns, function.return_location))
        for op in function.ops:
            if op.definition is control.BATCH:
                trace.batchers[new_names[op.attributes["callee"].name]] = batcher_of(module, op)
    return trace.linked.setdefault(key, FunctionRef(new_names[name]))


def _reachable_functions(module: Module, root: str) -> dict[str, Function]:
    """The function `root` and all that it calls, directly or not, each rejoined."""
    functions: dict[str, Function] = {}
    pending = [root]
    while pending:
        if (name := pending.pop()) not in functions:
            functions[name] = rejoin(module, name)
            pending += [callee for op in functions[name].ops for callee in op.callees()]
    return functions


def _copy_ops(
    function: Function, builder: Builder, inputs: Sequence[Value], new_names: Mapping[str, str]
) -> list[Value]:
    """Add the ops of `function`, applied to `inputs`, to `builder`. Returns the copied results."""
    value_map = dict(zip(function.params, inputs, strict=True))
    for op in function.ops:
        # Fusion groups, streams and estimated costs are worked out again. Only a cost or a
        # schedule that the program's author fixed is kept.
        attributes = rename_callees(op.attributes, new_names)
        cost = op.cost if op.fixed_cost else 0
        location = op.location
        if not location.device and (device := PLACEMENT.get()):
            location = attrs.evolve(location, device=device)
        template = Op(op.definition, (), attributes, location, op.results, cost, op.fixed_cost)
        template.group = op.group if function.signature.scheduled else 0
        results = builder.copy(template, [value_map[value] for value in op.operands])
        value_map.update(zip(op.results, results, strict=True))
    return [value_map[value] for value in function.returns]


def rename_callees(attributes: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """An op's attributes, with the new name for each function that they refer to."""

    def rename(setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(rename, setting))
        return FunctionRef(new_names[setting.name]) if isinstance(setting, FunctionRef) else setting

    return {key: rename(setting) for key, setting in attributes.items()}
