"""Checks the rules that span several ops. `Builder` has already checked each op's types."""

from __future__ import annotations

from collections import Counter

from mlrt.errors import ProgramError
from mlrt.ir import control
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import ENTRY, Function, Location, Module, Signature, Value
from mlrt_ops.core import types
from mlrt_ops.core.types import HANDLE, PROMISE, Type

# Values of these types must be consumed exactly once. Each has a noun and a verb, for messages.
_LINEAR: dict[Type, tuple[str, str]] = {PROMISE: ("promise", "set"), HANDLE: ("handle", "joined")}


def verify(module: Module) -> None:
    """Raise ProgramError if the module's entry points, uses or atomic updates are not valid."""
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
    """Check that atomic updates are pure, since one is retried if another call writes first."""
    ops = (op for function in module.functions.values() for op in function.ops)
    updates = [op for op in ops if op.definition is control.UPDATE_VARIABLE]
    summaries = EffectAnalysis(module).functions if updates else {}
    for op in updates:
        if summaries[op.attributes["callee"].name].impure:
            raise op.location.error(
                "the function of an atomic update may run more than once, so it cannot emit, or "
                "use variables, queues or kernels that are not pure: pass it their results"
            )


def _verify_export(signature: Signature) -> None:
    """Check that an exported function has only data as inputs and outputs, uniquely named."""
    for role, ports in (("input", signature.params), ("output", signature.results)):
        for port in ports:
            if not types.is_data(port.type):
                raise signature.location.error(
                    f"{role} {port.name!r} of @{signature.name} is a {port.type}; "
                    "an exported function takes and returns only tensors and lists"
                )
        for name, count in Counter(port.name for port in ports).items():
            if count > 1:
                raise signature.location.error(f"@{signature.name} has two {role}s named {name!r}")


def _verify_uses(function: Function) -> None:
    """Check that definitions precede uses, and each promise and handle is consumed exactly once."""
    defined: set[Value] = set()
    unconsumed: dict[Value, Location] = {}  # With where each was defined.
    consumed: dict[Value, Location] = {}  # With where each was consumed.

    def describe(value: Value) -> str:
        name = f" %{value.name}" if value.name else ""
        return f"{_LINEAR[value.type][0]}{name} in @{function.name}"

    def define(value: Value, location: Location) -> None:
        defined.add(value)
        if value.type is PROMISE or value.type is HANDLE:
            unconsumed[value] = location

    def use(value: Value, location: Location) -> None:
        if value not in defined:
            raise location.error(f"a value is used in @{function.name} before it is defined")
        if value in consumed:
            verb = _LINEAR[value.type][1]
            raise location.error(
                f"{describe(value)} is {verb} twice: "
                f"already {verb} or passed on at {consumed[value]}"
            )
        if unconsumed.pop(value, None) is not None:
            consumed[value] = location

    for value in function.params:
        define(value, function.signature.location)
    for op in function.ops:
        for value in op.operands:
            use(value, op.location)
        for value in op.results:
            define(value, op.location)
    for value in function.returns:
        use(value, function.return_location)
    for value, location in unconsumed.items():
        verb = _LINEAR[value.type][1]
        raise location.error(f"{describe(value)} is never {verb}, nor passed on")
