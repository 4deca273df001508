"""Finds the concatenations that lengthen a cache: a value that a loop carries, or a variable.

Such an *append* runs in place (`mlrt_ops.host.growth`). That is right for any concatenation, so
this analysis affects only speed. Elsewhere it would cost a copy, to give the result a plain layout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Function, Module, Op, Value
from mlrt.passes.rejoin import original_order
from mlrt_ops.kernels import KERNELS
from mlrt_ops.kernels.concatenate import CONCATENATE
from mlrt_ops.kernels.splice import SPLICE

_CALLS = (control.CALL, control.BATCH, control.COND, control.CASE)


class Appends(NamedTuple):
    """The appends of a module, and the names of the loop bodies that lengthen what they carry."""

    ops: set[Op]
    bodies: set[str]


class _Extension(NamedTuple):
    """A value that starts with a parameter or a variable, and the concatenations that made it."""

    start: int | Cell
    ops: frozenset[Op] = frozenset()


def find_appends(module: Module) -> Appends:
    """Return the appends in all the functions of `module`."""
    appends, keeps_state = Appends(set(), set()), (control.WHILE, *control.WRITES)
    definitions = {op.definition for function in module.functions.values() for op in function.ops}
    if CONCATENATE in definitions and not definitions.isdisjoint(keeps_state):
        results: dict[str, list[_Extension | None]] = {}
        for function in module.bottom_up(list(module.functions)):
            if not function.signature.is_stream:
                results[function.name] = _follow(module, function, results, appends)
    return appends


def _follow(
    module: Module,
    function: Function,
    callees: dict[str, list[_Extension | None]],
    appends: Appends,
) -> list[_Extension | None]:
    """Return what each result of `function` extends, and add the appends that it closes."""
    ops, source = original_order(module, function)
    known: dict[Value, _Extension | None] = {
        param: _Extension(position) for position, param in enumerate(function.params)
    }
    for op in ops:
        operands = [known.get(source(value)) for value in op.operands]
        returned = [callees[name] for name in op.callees() if name in callees]
        if op.definition is CONCATENATE and (first := operands[0]) and len(operands) > 1:
            known[op.results[0]] = _Extension(first.start, first.ops | {op})
        elif op.definition is control.CAST:
            known[op.results[0]] = operands[0]
        elif op.definition is SPLICE:
            known[op.results[0]] = known.get(_spliced_cache(op, source))
        elif op.definition is control.READ_VARIABLE:
            known[op.results[0]] = _Extension(op.attributes["variable"])
        elif op.definition is control.ASSIGN_VARIABLE:
            if operands[0] and operands[0].start is op.attributes["variable"]:
                appends.ops.update(operands[0].ops)
        elif op.definition in (control.WHILE, control.UPDATE_VARIABLE) and returned:
            known |= _follow_carried(op, returned[0], operands, appends)
        elif op.definition in _CALLS:
            has_selector = op.definition in (control.COND, control.CASE)
            for value, *choices in zip(op.results, *returned, strict=False):
                known[value] = _through_call(choices, operands[has_selector:])
    return [known.get(source(value)) for value in function.returns]


def _spliced_cache(splice: Op, source: Callable[[Value], Value]) -> Value:
    """Return the value that a splice writes to, or that it writes to a slice of.

    For a cache that grows, the slice is all of it, and a write past its end changes nothing.
    """
    target = source(splice.operands[0])
    if target.op is not None and target.op.definition is KERNELS["nn.slice"]:
        return source(target.op.operands[0])
    return target


def _follow_carried(
    op: Op,
    returned: Sequence[_Extension | None],
    operands: Sequence[_Extension | None],
    appends: Appends,
) -> dict[Value, _Extension | None]:
    """Add the appends by which the callee of a loop or an update lengthens what it is given.

    Returns what the results of a loop extend, so that an outer loop can go on with them.
    """
    carried = {at: x for at, x in enumerate(returned) if x and x.start == at}
    if ops := [append for x in carried.values() for append in x.ops]:
        appends.ops.update(ops)
        appends.bodies.update(op.callees())
    if op.definition is not control.WHILE:
        return {}
    # A loop's first operand is its first condition.
    return {op.results[at]: _through_call([x], operands[1:]) for at, x in carried.items()}


def _through_call(
    choices: Sequence[_Extension | None], arguments: Sequence[_Extension | None]
) -> _Extension | None:
    """Return what a call's result extends, given what it does in each function that may run."""
    extensions = [choice for choice in choices if choice is not None]
    if len({extension.start for extension in extensions}) != 1:
        return None
    start, ops = extensions[0].start, frozenset().union(*(x.ops for x in extensions))
    outer = arguments[start] if isinstance(start, int) else _Extension(start)
    return outer and _Extension(outer.start, outer.ops | ops)
