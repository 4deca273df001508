"""Undoes the split of a function into streams, so that it can be split another way.

Splitting records each op's original position in `Op.origin`. The ops without one were added to
start streams and to pass values between them, and rejoining removes those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Module, Op, Signature, Value


def rejoin(module: Module, name: str) -> Function:
    """Return function `name` as it was before it was split. Its ops keep their `origin`."""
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
    """Return a copy of `module` in which every function is rejoined with its streams."""
    signatures = module.signatures
    return Module(
        {
            name: copy_without_origins(rejoin(module, name), signatures)
            for name, signature in signatures.items()
            if not signature.is_stream
        }
    )


def copy_without_origins(function: Function, signatures: Mapping[str, Signature]) -> Function:
    """Return a copy of `function` in which every op's `origin` is 0, as before any split."""
    builder = Builder(function.signature, signatures)
    value_map = dict(zip(function.params, builder.params, strict=True))
    for op in function.ops:
        results = builder.copy(op, [value_map[value] for value in op.operands])
        value_map.update(zip(op.results, results, strict=True))
    for op in builder.ops:
        op.origin = 0
    return builder.finish(
        [value_map[value] for value in function.returns], function.return_location
    )


def _is_split(module: Module, function: Function) -> bool:
    return any(op.origin for op in function.ops) or any(
        module.functions[callee].signature.is_stream
        for op in function.ops
        for callee in op.callees()
    )


def original_order(module: Module, function: Function) -> tuple[list[Op], Callable[[Value], Value]]:
    """Return the ops of a function and its streams in their order before the split.

    Also returns a function that maps an operand of those ops to the value that it really reads,
    looking through futures, promises and stream parameters.
    """
    if not _is_split(module, function):
        return function.ops, lambda value: value
    # The links from an awaited value to its future, its promise and the value that was sent, and
    # from a stream's parameter to its argument.
    aliases: dict[Value, Value] = {}
    ops: list[Op] = []
    visited = {function.name: function}
    pending = [function]
    while pending:
        for op in pending.pop().ops:
            if op.origin:
                ops.append(op)
            elif op.definition is control.ALLOCATE:
                promise_count = len(op.results) // 2
                aliases.update(
                    zip(op.results[promise_count:], op.results[:promise_count], strict=True)
                )
            elif op.definition in (control.AWAIT, control.CAST):
                aliases[op.results[0]] = op.operands[0]
            elif op.definition is control.SET_PROMISE:
                aliases[_resolve_alias(op.operands[0], aliases)] = op.operands[1]
            elif op.definition is control.ASYNC and (callee := next(op.callees())) not in visited:
                visited[callee] = module.functions[callee]
                aliases.update(zip(visited[callee].params, op.operands, strict=True))
                pending.append(visited[callee])
    return sorted(ops, key=lambda op: op.origin), lambda value: _resolve_alias(value, aliases)


def _rejoin(module: Module, function: Function) -> Function:
    ops, source = original_order(module, function)
    builder = Builder(function.signature, module.signatures)
    value_map = dict(zip(function.params, builder.params, strict=True))
    for op in ops:
        results = builder.copy(op, [value_map[source(value)] for value in op.operands])
        value_map.update(zip(op.results, results, strict=True))
    returns = [value_map[source(value)] for value in function.returns]
    return builder.finish(returns, function.return_location)


def _resolve_alias(value: Value, aliases: dict[Value, Value]) -> Value:
    """Follow `aliases` from `value` to the end. Raises ValueError if they form a cycle."""
    for _ in range(len(aliases) + 1):
        if value not in aliases:
            return value
        value = aliases[value]
    raise ValueError("a cycle")
