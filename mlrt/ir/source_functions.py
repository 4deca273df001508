"""Maps each compiled function to the *source function*, as the user wrote it, that it is part of.

The compiler splits a function into streams, and derives a variant with streaming outputs for
`runtime.start`. Users wrote neither, so reports name the source function.
"""

from __future__ import annotations

import attrs

from mlrt.ir.graph import Function, Module, Op


@attrs.frozen
class SourceFunction:
    """A function as the user wrote it, shared by all the functions compiled from it."""

    name: str
    split: bool = False  # The compiler split it into streams.
    # Compiled for `runtime.start`, and so with futures for inputs and promises for outputs.
    started: bool = False

    def is_compiler_op(self, op: Op) -> bool:
        """Whether the compiler added `op`, to pass values between streams or to await an input."""
        if self.split and not op.origin:
            return True
        reads_parameter = self.started and bool(op.operands) and op.operands[0].op is None
        return reads_parameter and op.name.startswith("mlrt.await")


def source_functions(
    module: Module, functions: list[Function], roots: list[str]
) -> dict[str, SourceFunction]:
    """Return the source function of each of `functions`, by name.

    `functions` must list callees before callers. `roots` names the entry points: one that is not
    exported is the streaming variant of an exported function.
    """
    sources: dict[str, SourceFunction] = {}
    for function in reversed(functions):
        callees = (module.functions[name] for op in function.ops for name in op.callees())
        streams = [callee.name for callee in callees if callee.signature.is_stream]
        started = function.name in roots and not function.signature.exported
        name = function.name.rpartition("_started")[0] if started else function.name
        source = sources.setdefault(function.name, SourceFunction(name, bool(streams), started))
        sources.update(dict.fromkeys(streams, source))
    return sources
