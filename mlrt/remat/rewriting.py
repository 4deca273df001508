"""Writes a plan back as IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import SCHEDULED, Function, Module, Op, Port, Signature, Value, output_name
from mlrt.passes.outline import outline
from mlrt.passes.streams import analyse
from mlrt.remat.steps import Step
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym


class _Copier:
    def __init__(
        self, signature: Signature, params: Sequence[Value], signatures: Mapping[str, Signature]
    ) -> None:
        self.builder = Builder(signature, signatures)
        self.new = dict(zip(params, self.builder.params, strict=True))
        self.sources: dict[Op, Op] = {}
        self._groups = itertools.count(1)

    def get(self, values: Iterable[Value]) -> list[Value]:
        values = list(values)
        for value in values:
            if value not in self.new and value.op is not None and value.constant is not None:
                self.copy([value.op])
        return [self.new[value] for value in values]

    def copy(self, unit: Sequence[Op]) -> None:
        # Constants first, so that a fused group stays in one piece.
        self.get(value for op in unit for value in op.operands if value.constant is not None)
        group = next(self._groups) if unit[1:] else 0
        for op in unit:
            results = self.builder.copy(op, self.get(op.operands))
            self.new.update(zip(op.results, results, strict=True))
            self.builder.ops[-1].group = group
            self.sources[self.builder.ops[-1]] = op


def reordered(
    function: Function,
    steps: Sequence[Step],
    order: Sequence[Step],
    signatures: Mapping[str, Signature],
) -> tuple[Function, dict[Op, Op]]:
    """The function with its steps in this order, and the op that each new one is a copy of."""
    copier = _Copier(function.signature, function.params, signatures)
    views = {step.ops[-1].results[0]: step for step in steps if step.is_view}
    taken_of: dict[Value, list[Value]] = {}  # The views that were taken of each value.

    def copy(step: Step) -> None:
        stale = list(step.ops[-1].results)
        while stale:
            copier.new.pop(value := stale.pop(), None)
            stale += taken_of.pop(value, ())
        copier.copy(step.ops)

    for step in order:
        pending = list(step.inputs)
        while pending:
            view = views.get(pending[-1])
            if view is None or pending[-1] in copier.new:
                pending.pop()
            elif missing := [v for v in view.inputs if v in views and v not in copier.new]:
                pending += missing
            else:
                copy(view)
                for value in view.inputs:
                    taken_of.setdefault(value, []).append(pending[-1])
        if step.ops:
            copy(step)
    returns = copier.get(function.returns)
    return copier.builder.finish(returns, function.return_location), copier.sources


def extracted(
    function: Function,
    steps: Sequence[Step],
    parts: Mapping[int, tuple[int, Sequence[Value]]],
    signatures: dict[str, Signature],
) -> list[Function]:
    """The function, and one that it calls for each part: a start, its stop and its outputs."""
    root = _Copier(function.signature, function.params, signatures)
    names = (f"{function.name}_part_{number}" for number in itertools.count(1))
    made, time = [], 0
    while steps[time].ops:
        if time not in parts:
            root.copy(steps[time].ops)
            time += 1
            continue
        stop, outputs = parts[time]
        inside = {op for step in steps[time:stop] for op in step.ops}
        used = (value for step in steps[time:stop] for value in step.inputs)
        inputs = list({v: None for v in used if v.op not in inside and v.constant is None})
        name = next(name for name in names if name not in signatures)
        place = steps[time].ops[0].location
        threshold = function.signature.cost_threshold
        signature = Signature(name, *_ports(inputs, outputs), place, cost_threshold=threshold)
        signatures[name] = signature
        part = _Copier(signature, inputs, signatures)
        for step in steps[time:stop]:
            part.copy(step.ops)
        made.append(part.builder.finish(part.get(outputs), place))
        results = root.builder.emit(
            control.CALL, root.get(inputs), {"callee": FunctionRef(name)}, place
        )
        root.builder.ops[-1].cost = 1 + sum(op.cost for op in inside)
        root.new.update(zip(outputs, results, strict=True))
        time = stop
    return [root.builder.finish(root.get(function.returns), function.return_location), *made]


def _ports(
    inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Every size that comes in is named, so that the caller still knows it on the way out."""
    names: dict[Sym, Dim] = {}

    def named(dim: Sym) -> Dim:
        return dim if dim is UNKNOWN else names.setdefault(dim, dims.symbol(f"#{len(names)}"))

    params = [types.map_dims(value.type, named) for value in inputs]
    results = [types.map_dims(v.type, lambda dim: names.get(dim, UNKNOWN)) for v in outputs]
    return (
        tuple(Port(f"arg{index}", type) for index, type in enumerate(params)),
        tuple(Port(output_name(index), type) for index, type in enumerate(results)),
    )


def scheduled(module: Module, planned: Mapping[str, bool]) -> Module:
    """Split the `planned` functions, if true, or leave them whole. Then nothing may change them."""
    effects, signatures = EffectAnalysis(module), module.signatures
    functions: dict[str, Function] = {}
    for name, function in module.functions.items():
        plan = analyse(function, effects) if planned.get(name, True) else None
        for part in outline(function, plan, signatures) if plan and plan.streams else [function]:
            functions[part.name] = part
            if name in planned:  # Its streams become its own, which cannot be rejoined.
                part.signature = attrs.evolve(
                    part.signature, cost_threshold=SCHEDULED, is_stream=False
                )
                for op in part.ops:
                    op.origin = 0
    return Module(functions)
