"""Turns a memory plan into IR: reorders and repeats ops, outlines segments, and adds streams."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs

from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import SCHEDULED, Function, Module, Op, Port, Signature, Value, output_name
from mlrt.passes.outline import outline
from mlrt.passes.streams import assign_streams
from mlrt.remat.steps import Step
from mlrt_ops.core import dims, types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dims import UNKNOWN, Dim, Sym


class _Copier:
    """Builds a function from copies of another's ops, each of which may be copied repeatedly."""

    def __init__(
        self, signature: Signature, params: Sequence[Value], signatures: Mapping[str, Signature]
    ) -> None:
        self.builder = Builder(signature, signatures)
        self.value_map = dict(zip(params, self.builder.params, strict=True))
        self.sources: dict[Op, Op] = {}  # The op that each new op is a copy of.
        self._groups = itertools.count(1)

    def lookup(self, values: Iterable[Value]) -> list[Value]:
        """Return the latest copy of each value. A constant is copied at its first use."""
        values = list(values)
        for value in values:
            if value not in self.value_map and value.op is not None and value.constant is not None:
                self.copy([value.op])
        return [self.value_map[value] for value in values]

    def copy(self, group: Sequence[Op]) -> None:
        """Copy one op, or a fusion group under a new group number."""
        # Copy the constants first, so that they do not come between the group's members.
        self.lookup(value for op in group for value in op.operands if value.constant is not None)
        group_number = next(self._groups) if len(group) > 1 else 0
        for op in group:
            results = self.builder.copy(op, self.lookup(op.operands))
            self.value_map.update(zip(op.results, results, strict=True))
            self.builder.ops[-1].group = group_number
            self.sources[self.builder.ops[-1]] = op


def reorder(
    function: Function,
    steps: Sequence[Step],
    order: Sequence[Step],
    signatures: Mapping[str, Signature],
) -> tuple[Function, dict[Op, Op]]:
    """Return `function` with its steps in `order`, and the op that each new op is a copy of.

    `order` has no views. Each view among `steps` is taken just before the first step that needs it.
    """
    copier = _Copier(function.signature, function.params, signatures)
    views = {step.ops[-1].results[0]: step for step in steps if step.is_view}
    views_of: dict[Value, list[Value]] = {}  # The views that were taken of each value.

    def copy(step: Step) -> None:
        # Forget the views of an earlier copy of this result, which would keep that copy alive.
        stale = list(step.ops[-1].results)
        while stale:
            copier.value_map.pop(value := stale.pop(), None)
            stale += views_of.pop(value, ())
        copier.copy(step.ops)

    def is_missing_view(value: Value) -> bool:
        return value in views and value not in copier.value_map

    for step in order:
        pending = list(step.inputs)  # A stack, since a view may be of other missing views.
        while pending:
            value = pending[-1]
            if not is_missing_view(value):
                pending.pop()
            elif missing := list(filter(is_missing_view, views[value].inputs)):
                pending += missing
            else:
                copy(views[value])
                for operand in views[value].inputs:
                    views_of.setdefault(operand, []).append(value)
        if step.ops:
            copy(step)
    returns = copier.lookup(function.returns)
    return copier.builder.finish(returns, function.return_location), copier.sources


def outline_segments(
    function: Function,
    steps: Sequence[Step],
    segments: Mapping[int, tuple[int, Sequence[Value]]],
    signatures: dict[str, Signature],
) -> list[Function]:
    """Move each segment into a function of its own. Returns the caller, then those functions.

    `segments` maps the index of a segment's first step to its stop index and its outputs. The new
    functions' signatures are added to `signatures`.
    """
    root = _Copier(function.signature, function.params, signatures)
    names = (f"{function.name}_part_{number}" for number in itertools.count(1))
    callees, time = [], 0
    while steps[time].ops:
        if time not in segments:
            root.copy(steps[time].ops)
            time += 1
            continue
        stop, outputs = segments[time]
        segment_ops = {op for step in steps[time:stop] for op in step.ops}
        operands = dict.fromkeys(value for step in steps[time:stop] for value in step.inputs)
        inputs = [
            value for value in operands if value.op not in segment_ops and value.constant is None
        ]
        name = next(name for name in names if name not in signatures)
        location = steps[time].ops[0].location
        threshold = function.signature.cost_threshold
        signature = Signature(
            name, *_segment_ports(inputs, outputs), location, cost_threshold=threshold
        )
        signatures[name] = signature
        callee = _Copier(signature, inputs, signatures)
        for step in steps[time:stop]:
            callee.copy(step.ops)
        callees.append(callee.builder.finish(callee.lookup(outputs), location))
        results = root.builder.emit(
            control.CALL, root.lookup(inputs), {"callee": FunctionRef(name)}, location
        )
        root.builder.ops[-1].cost = 1 + sum(op.cost for op in segment_ops)
        root.value_map.update(zip(outputs, results, strict=True))
        time = stop
    return [root.builder.finish(root.lookup(function.returns), function.return_location), *callees]


def _segment_ports(
    inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Return the parameters and results of a segment's function.

    Every incoming symbolic size gets a name, so that the caller can still infer the results' sizes.
    """
    names: dict[Sym, Dim] = {}

    def name_dim(dim: Sym) -> Dim:
        return dim if dim is UNKNOWN else names.setdefault(dim, dims.symbol(f"#{len(names)}"))

    params = [types.map_dims(value.type, name_dim) for value in inputs]
    results = [types.map_dims(value.type, lambda dim: names.get(dim, UNKNOWN)) for value in outputs]
    return (
        tuple(Port(f"arg{index}", type) for index, type in enumerate(params)),
        tuple(Port(output_name(index), type) for index, type in enumerate(results)),
    )


def split_and_freeze(module: Module, may_have_streams: Mapping[str, bool]) -> Module:
    """Split functions into streams, and mark those with a memory plan as scheduled.

    `may_have_streams` has a flag for each function that has a memory plan. Other functions are
    split as usual.
    """
    effects, signatures = EffectAnalysis(module), module.signatures
    functions: dict[str, Function] = {}
    for name, function in module.functions.items():
        assignment = assign_streams(function, effects) if may_have_streams.get(name, True) else None
        for part in (
            outline(function, assignment, signatures)
            if assignment and assignment.streams
            else [function]
        ):
            functions[part.name] = part
            if name in may_have_streams:
                # Erase the marks of the split, so that `rejoin` cannot undo it.
                part.signature = attrs.evolve(
                    part.signature, cost_threshold=SCHEDULED, is_stream=False
                )
                for op in part.ops:
                    op.origin = 0
    return Module(functions)
