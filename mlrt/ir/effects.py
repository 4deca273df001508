"""What an op may do besides computing its results, including through the functions it calls."""

from __future__ import annotations

from collections import defaultdict

import attrs

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Module, Op
from mlrt_ops.core.kernel import Kernel


@attrs.frozen
class EffectSummary:
    impure: bool = False  # It has effects, which barriers order.
    barrier: bool = False
    waits: bool = False  # It can wait for something outside the call.
    user_code: bool = False
    orders: frozenset[str] = frozenset()  # Ops that share one of these keep their program order.

    def __or__(self, other: EffectSummary) -> EffectSummary:
        return EffectSummary(
            self.impure or other.impure,
            self.barrier or other.barrier,
            self.waits or other.waits,
            self.user_code or other.user_code,
            self.orders | other.orders,
        )


NO_EFFECTS = EffectSummary()


def is_droppable(op: Op) -> bool:
    """Whether `op` may be folded, merged or removed. Control ops check, wait or loop: they stay."""
    return isinstance(op.definition, Kernel) and op.definition.effects.pure


def _own(op: Op, written: set[Cell]) -> EffectSummary:
    definition = op.definition
    if isinstance(definition, Kernel):
        if definition.builtin:
            return NO_EFFECTS
        effects = definition.effects
        held = effects.resource is not None
        orders = frozenset([f"resource {effects.resource}"] * held)
        return EffectSummary(not effects.pure, False, held or bool(effects.waits_on), True, orders)
    if (cell := op.attributes.get("variable")) is not None:
        # Reads of a variable that the program never writes need no order.
        return EffectSummary(
            True, orders=frozenset([f"variable {cell.serial:020}"] * (cell in written))
        )
    orders = frozenset(filter(None, [definition.order]))
    return EffectSummary(bool(orders), definition.barrier, definition.waits, False, orders)


class EffectAnalysis:
    def __init__(self, module: Module) -> None:
        self.functions = dict.fromkeys(module.functions, NO_EFFECTS)
        self._written = {
            op.attributes["variable"]
            for function in module.functions.values()
            for op in function.ops
            if op.definition in control.WRITES
        }
        callers: defaultdict[str, set[str]] = defaultdict(set)
        for name, function in module.functions.items():
            for op in function.ops:
                if (own := _own(op, self._written)) is not NO_EFFECTS:
                    self.functions[name] |= own
                for callee in op.callees():
                    callers[callee].add(name)
        changed = list(module.functions)
        while changed:
            callee = changed.pop()
            for caller in callers[callee]:
                merged = self.functions[caller] | self.functions[callee]
                if merged != self.functions[caller]:
                    self.functions[caller] = merged
                    changed.append(caller)

    def of(self, op: Op) -> EffectSummary:
        summary = _own(op, self._written)
        for callee in op.callees():
            summary |= self.functions[callee]
        return summary
