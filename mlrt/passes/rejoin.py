"""Undoes the split of a function into streams, so that it can be split another way."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Module, Op, Signature, Value


def rejoin(module: Module, name: str) -> Function:
    function = module.functions[name]
    if not _is_split(module, function):
        return function
    try:
        return _rejoin(module, function)
    except (LookupError, ValueError):  # Only a file that another tool wrote can get here.
        raise function.signature.location.error(
            f"the streams of @{name} do not fit together as their marks say"
        ) from None


def unsplit(module: Module) -> Module:
    """A copy in which every function is whole."""
    signatures = module.signatures
    return Module(
        {
            name: copy_without_origins(rejoin(module, name), signatures)
            for name, signature in signatures.items()
            if not signature.is_stream
        }
    )


def copy_without_origins(function: Function, signatures: Mapping[str, Signature]) -> Function:
    """A copy that has no trace of a split."""
    builder = Builder(function.signature, signatures)
    new = dict(zip(function.params, builder.params, strict=True))
    for op in function.ops:
        results = builder.copy(op, [new[value] for value in op.operands])
        new.update(zip(op.results, results, strict=True))
    for op in builder.ops:
        op.origin = 0
    return builder.finish([new[value] for value in function.returns], function.return_location)


def _is_split(module: Module, function: Function) -> bool:
    return any(op.origin for op in function.ops) or any(
        module.functions[callee].signature.is_stream
        for op in function.ops
        for callee in op.callees()
    )


def original_order(module: Module, function: Function) -> tuple[list[Op], Callable[[Value], Value]]:
    """The ops of a function and its streams as they were, and where each operand comes from."""
    if not _is_split(module, function):
        return function.ops, lambda value: value
    same: dict[Value, Value] = {}  # From an awaited value, via future and promise, to its source.
    ops: list[Op] = []
    parts = {function.name: function}
    pending = [function]
    while pending:
        for op in pending.pop().ops:
            if op.origin:
                ops.append(op)
            elif op.definition is control.ALLOCATE:
                half = len(op.results) // 2
                same.update(zip(op.results[half:], op.results[:half], strict=True))
            elif op.definition in (control.AWAIT, control.CAST):
                same[op.results[0]] = op.operands[0]
            elif op.definition is control.SET_PROMISE:
                same[_source(op.operands[0], same)] = op.operands[1]
            elif op.definition is control.ASYNC and (callee := next(op.callees())) not in parts:
                parts[callee] = module.functions[callee]
                same.update(zip(parts[callee].params, op.operands, strict=True))
                pending.append(parts[callee])
    return sorted(ops, key=lambda op: op.origin), lambda value: _source(value, same)


def _rejoin(module: Module, function: Function) -> Function:
    ops, source = original_order(module, function)
    builder = Builder(function.signature, module.signatures)
    new = dict(zip(function.params, builder.params, strict=True))
    for op in ops:
        results = builder.copy(op, [new[source(value)] for value in op.operands])
        new.update(zip(op.results, results, strict=True))
    returns = [new[source(value)] for value in function.returns]
    return builder.finish(returns, function.return_location)


def _source(value: Value, same: dict[Value, Value]) -> Value:
    for _ in range(len(same) + 1):
        if value not in same:
            return value
        value = same[value]
    raise ValueError("a cycle")
