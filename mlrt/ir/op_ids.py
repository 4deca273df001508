"""Stable identifiers for a program's ops, for profiles, predictions and feedback.

An op keeps its id when the program is split into streams another way, or saved and loaded.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import Literal, TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.graph import Module, Op
from mlrt.ir.source_functions import source_functions
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels.creation import CONST

# Async kernels, blocking kernels, queue ops and emits are "waits". Other kernels are "computes".
Kind: TypeAlias = Literal["computes", "waits", "calls", "promises", "awaits", "other"]
Key: TypeAlias = tuple[str, int]  # A source function's name, and `OpId.index`.

_PROMISES = (control.SET_PROMISE, control.PROMISE_CONTROL, control.PROMISE_FUTURE)
_AWAITS = (control.AWAIT, control.AWAIT_ALL, control.AWAIT_CONTROL, control.AWAIT_ALL_CONTROL)


@attrs.frozen(cache_hash=True)
class OpId:
    """Identifies an op, or a whole fusion group."""

    function: str
    index: int  # Among the source function's ops that compute, wait or call; else -1.
    name: str
    location: str
    kind: Kind

    @property
    def key(self) -> Key:
        return self.function, self.index


def _kind(op: Op) -> Kind:
    definition = op.definition
    if definition is CONST:
        return "other"
    if isinstance(definition, Kernel):
        return "computes" if definition.effects.waits_on is None else "waits"
    if any(True for _ in op.callees()):
        return "calls"
    if definition in _PROMISES:
        return "promises"
    if definition in _AWAITS:
        return "awaits"
    return "waits" if definition.waits or definition is control.EMIT else "other"


def _indexed_groups(module: Module, roots: list[str]) -> dict[str, list[list[Op]]]:
    """Return each source function's groups that compute, wait or call, in their original order.

    A group is a fusion group or one unfused op.
    """
    functions = module.bottom_up(roots)
    source_of = source_functions(module, functions, roots)
    by_source: defaultdict[str, list[list[Op]]] = defaultdict(list)
    for function in functions:
        source = source_of[function.name]
        by_source[source.name] += [
            group
            for group in function.fusion_groups()
            if _kind(group[0]) in ("computes", "waits", "calls")
            and not source.is_compiler_op(group[0])
        ]
    return {
        name: sorted(groups, key=lambda group: group[0].origin)
        for name, groups in by_source.items()
    }


def op_ids_of(module: Module, roots: list[str]) -> dict[Op, OpId]:
    """Return the id of every op reachable from `roots`. A fusion group's members share one id."""
    op_ids: dict[Op, OpId] = {}
    for name, groups in _indexed_groups(module, roots).items():
        for index, group in enumerate(groups):
            names = dict.fromkeys(op.name.partition(".")[2] for op in group)
            label = f"fused {'+'.join(names)}" if len(group) > 1 else group[0].name
            op_id = OpId(name, index, label, str(group[-1].location), _kind(group[0]))
            op_ids.update(dict.fromkeys(group, op_id))
    for function in module.bottom_up(roots):
        for op in function.ops:
            if op not in op_ids:
                kind = "other" if _kind(op) == "calls" else _kind(op)
                op_ids[op] = OpId(function.name, -1, op.name, str(op.location), kind)
    return op_ids


def fingerprint(module: Module) -> str:
    """Return a hash of the work that a module does, ignoring costs, weights and file names."""
    digest = hashlib.sha256()
    for name, groups in sorted(_indexed_groups(module, module.exports).items()):
        signature = module.functions[name].signature
        ports = [str(port.type) for port in (*signature.params, *signature.results)]
        work = [[(op.name, _constant_shapes(op)) for op in group] for group in groups]
        digest.update(ascii((name, ports, work)).encode())
    return digest.hexdigest()[:32]


def _constant_shapes(op: Op) -> list[tuple[int, ...] | None]:
    return [getattr(value.constant, "shape", None) for value in op.operands]
