"""Which functions get a *direct* form, which needs no scheduler, and what that form runs."""

from __future__ import annotations

from collections.abc import Sequence

from mlrt.bytecode.registers import Bytecode, Instruction, allocate
from mlrt.ir import control
from mlrt.ir.graph import Function, Module
from mlrt.passes.rejoin import rejoin
from mlrt.plan import fusion_groups
from mlrt.plan.fusion_groups import FusionGroup

# Streams cost some 75 µs to start and join, which less work than this cannot win back.
UNSPLIT_NS = 300_000
_KERNELS = 64
_OPS = 8 * _KERNELS  # With constants, and the ops that join its streams.


def only_few_kernels(steps: Sequence[FusionGroup | Instruction]) -> bool:
    found = [step for step in steps if isinstance(step, FusionGroup)]
    return len(found) == len(steps) and sum(len(unit.members) for unit in found) <= _KERNELS


def loop_bodies(functions: Sequence[Function]) -> set[str]:
    loops = (op for function in functions for op in function.ops if op.definition is control.WHILE)
    return {name for op in loops for name in op.callees()}


def unsplit(module: Module, function: Function) -> tuple[Bytecode, list[FusionGroup]] | None:
    """A short function without its streams, which small inputs should not pay for."""
    if function.signature.is_stream:
        return None
    parts, size = [function], 0
    for part in parts:
        if (size := size + len(part.ops)) > _OPS:
            return None
        callees = (module.functions[name] for op in part.ops for name in op.callees())
        parts += [callee for callee in callees if callee.signature.is_stream]
    if len(parts) == 1 or not function.returns:
        return None
    bytecode = allocate(rejoin(module, function.name))
    steps = list(fusion_groups.steps(bytecode))
    found = [step for step in steps if isinstance(step, FusionGroup)]
    return (bytecode, found) if only_few_kernels(steps) else None
