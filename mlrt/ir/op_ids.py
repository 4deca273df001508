"""Names for a program's ops that stay the same however it is split into streams, or saved."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import Literal, TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Module, Op
from mlrt.ir.source_functions import source_functions
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels.shapes import CONST

# A kernel computes or, if it is async, blocking or a queue op, waits.
Kind: TypeAlias = Literal["computes", "waits", "calls", "promises", "awaits", "other"]
Key: TypeAlias = tuple[str, int]

_PROMISES = (control.SET_PROMISE, control.PROMISE_CONTROL, control.PROMISE_FUTURE)
_AWAITS = (control.AWAIT, control.AWAIT_ALL, control.AWAIT_CONTROL, control.AWAIT_ALL_CONTROL)


@attrs.frozen(cache_hash=True)
class OpId:
    """An op, or a fused group."""

    function: str
    index: int  # Among its function's ops that compute, wait or call; -1 for any other.
    name: str
    location: str
    kind: Kind

    @property
    def key(self) -> Key:
        return self.function, self.index


def _kind(op: Op) -> Kind:
    definition = op.definition
    if isinstance(definition, Kernel):
        waits = definition.effects.waits_on is not None
        return "other" if definition is CONST else "waits" if waits else "computes"
    if any(True for _ in op.callees()):
        return "calls"
    if definition in _PROMISES or definition in _AWAITS:
        return "promises" if definition in _PROMISES else "awaits"
    return "waits" if definition.waits else "other"


def _own_units(module: Module, roots: list[str]) -> dict[str, list[list[Op]]]:
    """For each function as it was written, the units that have an index, in order."""
    functions = module.bottom_up(roots)
    family_of = source_functions(module, functions, roots)
    found: defaultdict[str, list[list[Op]]] = defaultdict(list)
    for function in functions:
        family = family_of[function.name]
        found[family.name] += [
            unit
            for unit in function.units()
            if _kind(unit[0]) in ("computes", "waits", "calls")
            and not family.is_compiler_op(unit[0])
        ]
    return {name: sorted(units, key=lambda unit: unit[0].origin) for name, units in found.items()}


def op_ids_of(module: Module, roots: list[str]) -> dict[Op, OpId]:
    """The members of a fused group share one."""
    result: dict[Op, OpId] = {}
    for name, units in _own_units(module, roots).items():
        for index, unit in enumerate(units):
            names = dict.fromkeys(op.name.partition(".")[2] for op in unit)
            label = f"fused {'+'.join(names)}" if unit[1:] else unit[0].name
            site = OpId(name, index, label, str(unit[-1].location), _kind(unit[0]))
            result.update(dict.fromkeys(unit, site))
    for function in module.bottom_up(roots):
        for op in function.ops:
            if op not in result:
                kind = "other" if _kind(op) == "calls" else _kind(op)
                result[op] = OpId(function.name, -1, op.name, str(op.location), kind)
    return result


def fingerprint(module: Module) -> str:
    """Equal for programs that do the same work, whatever their costs, weights and file names."""
    digest = hashlib.sha256()
    for name, units in sorted(_own_units(module, module.exports).items()):
        signature = module.functions[name].signature
        ports = [str(port.type) for port in (*signature.params, *signature.results)]
        work = [
            [(op.name, [getattr(v.constant, "shape", None) for v in op.operands]) for op in unit]
            for unit in units
        ]
        digest.update(ascii((name, ports, work)).encode())
    return digest.hexdigest()[:32]
