"""Effect analysis: what an op may do besides computing its results, directly or in its callees."""

from __future__ import annotations

from collections import defaultdict

import attrs

from mlrt.ir import control, device_ops
from mlrt.ir.cells import Cell
from mlrt.ir.graph import Module, Op
from mlrt_ops.core.attributes import Attributes
from mlrt_ops.core.kernel import Kernel


@attrs.frozen
class EffectSummary:
    """The effects of an op or a function. `|` combines two summaries."""

    impure: bool = False  # Has side effects, which must not move across a barrier.
    barrier: bool = False  # Is, or contains, an op that no side effect may move across.
    waits: bool = False  # Can wait for something outside the call.
    user_code: bool = False  # Runs a user's kernel.
    ordering_keys: frozenset[str] = frozenset()  # Ops that share a key keep their program order.

    @property
    def emits(self) -> bool:
        """Whether it may hand an item to the caller."""
        return control.EMIT_ORDER in self.ordering_keys

    def __or__(self, other: EffectSummary) -> EffectSummary:
        return EffectSummary(
            self.impure or other.impure,
            self.barrier or other.barrier,
            self.waits or other.waits,
            self.user_code or other.user_code,
            self.ordering_keys | other.ordering_keys,
        )


NO_EFFECTS = EffectSummary()


def is_droppable(op: Op) -> bool:
    """Whether `op` may be folded, merged with an equal op, or removed if unused.

    That is never true of control ops, since they check types, wait or loop.
    """
    return isinstance(op.definition, Kernel) and op.definition.effects.pure


def find_emit(module: Module, name: str) -> Op | None:
    """Return an `mlrt.emit` of the function `name` or of one that it calls, if there is any."""
    ops = (op for function in module.bottom_up([name]) for op in function.ops)
    return next((op for op in ops if op.definition is control.EMIT), None)


def iterations_in_flight(module: Module, attributes: Attributes) -> int:
    """Return how many iterations of a concurrent loop may overlap, given the op's attributes.

    Those of a body that emits run one at a time, so that its items keep their order.
    """
    return 1 if find_emit(module, attributes["body"].name) else int(attributes["limit"])


def _direct_effects(op: Op, written: set[Cell]) -> EffectSummary:
    """Return the effects of `op` without its callees'. The module writes the cells `written`."""
    definition = op.definition
    if isinstance(definition, Kernel):
        if definition.builtin:
            return NO_EFFECTS
        effects = definition.effects
        has_resource = effects.resource is not None
        return EffectSummary(
            impure=not effects.pure,
            waits=has_resource or bool(effects.waits_on),
            user_code=True,
            ordering_keys=frozenset([f"resource {effects.resource}"] if has_resource else []),
        )
    cells = [op.attributes["variable"]] if "variable" in op.attributes else []
    if definition is device_ops.LAUNCH:
        cells = [*op.attributes["region"].reads, *op.attributes["region"].writes]
    if cells:
        # Reads of a variable that the program never writes need no order. The serial is padded
        # so that the keys sort in creation order.
        keys = [f"variable {cell.serial:020}" for cell in cells if cell in written]
        return EffectSummary(impure=True, waits=definition.waits, ordering_keys=frozenset(keys))
    keys = [definition.order] if definition.order else []
    return EffectSummary(
        impure=bool(keys),
        barrier=definition.barrier,
        waits=definition.waits,
        ordering_keys=frozenset(keys),
    )


class EffectAnalysis:
    """The effects of a module's functions (`functions`, by name) and of its ops (`of`)."""

    def __init__(self, module: Module) -> None:
        self.functions = dict.fromkeys(module.functions, NO_EFFECTS)
        ops = [op for function in module.functions.values() for op in function.ops]
        self._written = {op.attributes["variable"] for op in ops if op.definition in control.WRITES}
        launches = (op for op in ops if op.definition is device_ops.LAUNCH)
        self._written.update(cell for op in launches for cell in op.attributes["region"].writes)
        callers: defaultdict[str, set[str]] = defaultdict(set)
        for name, function in module.functions.items():
            for op in function.ops:
                if (direct := _direct_effects(op, self._written)) is not NO_EFFECTS:
                    self.functions[name] |= direct
                for callee in op.callees():
                    callers[callee].add(name)
        # Propagate from callees to callers until nothing changes, since calls may be recursive.
        worklist = list(module.functions)
        while worklist:
            callee = worklist.pop()
            for caller in callers[callee]:
                merged = self.functions[caller] | self.functions[callee]
                if merged != self.functions[caller]:
                    self.functions[caller] = merged
                    worklist.append(caller)

    def of(self, op: Op) -> EffectSummary:
        """Return the effects of `op`, including those of the functions that it calls."""
        summary = _direct_effects(op, self._written)
        for callee in op.callees():
            summary |= self.functions[callee]
        if op.definition in (control.AWAIT, control.AWAIT_ALL):
            # An `async_while` goes on emitting until its results arrive, so later items wait too.
            loops = (value.op for value in op.operands if value.op is not None)
            if any(
                loop.definition is control.ASYNC_WHILE and self.of(loop).emits for loop in loops
            ):
                summary |= EffectSummary(ordering_keys=frozenset([control.EMIT_ORDER]))
        return summary
