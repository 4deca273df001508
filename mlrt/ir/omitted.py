"""How a file records the functions of a model that could not be imported.

Each is stored as an exported function named `omitted:NAME`, whose one assertion fails with the
reason. So both file formats hold them with no syntax of their own, and the passes keep them.
"""

from __future__ import annotations

import numpy as np

from mlrt.ir.builder import Builder
from mlrt.ir.graph import Function, Location, Module, Signature
from mlrt_ops.kernels.creation import CONST

_PREFIX = "omitted:"
_ASSERT = "mlrt.assert"


def as_functions(module: Module) -> Module:
    """Return `module` as it is saved, with a function for each entry of its `omitted`."""
    stubs = (_stub(_PREFIX + name, reason) for name, reason in module.omitted.items())
    return Module(module.functions | {stub.name: stub for stub in stubs})


def from_functions(module: Module) -> Module:
    """Undo `as_functions`."""
    reasons = {
        name: op.attributes["message"]
        for name, function in module.functions.items()
        if name.startswith(_PREFIX) and function.signature.exported
        for op in function.ops
        if op.name == _ASSERT
    }
    return Module(
        {name: function for name, function in module.functions.items() if name not in reasons},
        omitted={name.removeprefix(_PREFIX): reason for name, reason in reasons.items()},
    )


def _stub(name: str, reason: str) -> Function:
    builder, location = Builder(Signature(name, (), (), exported=True), {}), Location()
    false = builder.emit(CONST, (), {"value": np.array(False)}, location)
    builder.emit(_ASSERT, false, {"message": reason.encode(errors="replace").decode()}, location)
    return builder.finish((), location)
