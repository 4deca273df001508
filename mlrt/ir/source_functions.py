"""Which of the program's own functions each linked function is a part of.

The compiler splits a function into streams, and gives `runtime.start` a form of its own. Users
wrote neither, so reports speak of the function that they came from.
"""

from __future__ import annotations

import attrs

from mlrt.ir.graph import Function, Module, Op


@attrs.frozen
class SourceFunction:
    name: str
    split: bool = False
    started: bool = False  # Its parameters are futures and promises for the real ones.

    def is_compiler_op(self, op: Op) -> bool:
        """Whether the compiler made `op`, to pass values between the family's functions."""
        on_ports = self.started and any(value.op is None for value in op.operands[:1])
        return (self.split and not op.origin) or (on_ports and op.name.startswith("mlrt.await"))


def source_functions(
    module: Module, functions: list[Function], roots: list[str]
) -> dict[str, SourceFunction]:
    """`functions` come callees first."""
    result: dict[str, SourceFunction] = {}
    for function in reversed(functions):
        callees = (module.functions[name] for op in function.ops for name in op.callees())
        parts = [callee.name for callee in callees if callee.signature.is_stream]
        started = function.name in roots and not function.signature.exported
        name = function.name.rpartition("_started")[0] if started else function.name
        family = result.setdefault(function.name, SourceFunction(name, bool(parts), started))
        result.update(dict.fromkeys(parts, family))
    return result
