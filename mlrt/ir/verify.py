"""The rules that span ops. `Builder` has checked each op's types by the time these run."""

from __future__ import annotations

from collections import Counter

from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import ENTRY, Function, Location, Module, Signature, Value
from mlrt_ops.core import types
from mlrt_ops.core.types import HANDLE, PROMISE, Type

_LINEAR: dict[Type, tuple[str, str]] = {PROMISE: ("promise", "set"), HANDLE: ("handle", "joined")}


def verify(module: Module) -> None:
    if not module.exports:
        raise ProgramError(
            f"the program has no entry point: name a function @{ENTRY}, "
            "or give it `attributes {exported}`"
        )
    for function in module.functions.values():
        if function.signature.exported:
            _verify_export(function.signature)
        _verify_uses(function)
    _verify_updates(module)


def _verify_updates(module: Module) -> None:
    """An update runs its function again if another call got there first."""
    ops = (op for function in module.functions.values() for op in function.ops)
    updates = [op for op in ops if op.definition is control.UPDATE_VARIABLE]
    summaries = EffectAnalysis(module).functions if updates else {}
    for op in updates:
        if summaries[op.attributes["callee"].name].impure:
            raise op.location.error(
                "the function of an atomic update may run more than once, so it cannot use "
                "variables, queues or kernels that are not pure: pass it their results"
            )


def _verify_export(signature: Signature) -> None:
    for what, ports in (("input", signature.params), ("output", signature.results)):
        for port in ports:
            if not types.is_data(port.type):
                raise signature.location.error(
                    f"{what} {port.name!r} of @{signature.name} is a {port.type}; "
                    "an exported function takes and returns only tensors and lists"
                )
        for name, count in Counter(port.name for port in ports).items():
            if count > 1:
                raise signature.location.error(f"@{signature.name} has two {what}s named {name!r}")


def _verify_uses(function: Function) -> None:
    """Values are defined before use, and each promise and handle is consumed exactly once."""
    defined: set[Value] = set()
    owed: dict[Value, Location] = {}
    spent: dict[Value, Location] = {}

    def label(value: Value) -> str:
        return f"{_LINEAR[value.type][0]} {f'%{value.name} ' * bool(value.name)}in @{function.name}"

    def define(value: Value, location: Location) -> None:
        defined.add(value)
        if value.type is PROMISE or value.type is HANDLE:
            owed[value] = location

    def use(value: Value, location: Location) -> None:
        if value not in defined:
            raise location.error(f"a value is used in @{function.name} before it is defined")
        if value in spent:
            verb = _LINEAR[value.type][1]
            raise location.error(
                f"{label(value)} is {verb} twice: already {verb} or passed on at {spent[value]}"
            )
        if owed.pop(value, None) is not None:
            spent[value] = location

    for value in function.params:
        define(value, function.signature.location)
    for op in function.ops:
        for value in op.operands:
            use(value, op.location)
        for value in op.results:
            define(value, op.location)
    for value in function.returns:
        use(value, function.return_location)
    for value, location in owed.items():
        verb = _LINEAR[value.type][1]
        raise location.error(f"{label(value)} is never {verb}, nor passed on")
