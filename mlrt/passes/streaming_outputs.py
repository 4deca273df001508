"""Makes the form of a function that `runtime.start` runs: futures in, promises out.

Two ops share a stream only if they depend on the same inputs and feed the same outputs, so no
output waits for an input, or for work, that it does not need.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict

import attrs

from mlrt.ir import control
from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Module, Op, Port, Signature, Value
from mlrt.passes import streams
from mlrt.passes.outline import Placement, Plan, outline
from mlrt.passes.rejoin import rejoin
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Sym
from mlrt_ops.core.types import FUTURE, PROMISE, TensorType
from mlrt_ops.kernels.shapes import CONST, DIMS


def with_streaming_outputs(module: Module, name: str) -> tuple[Module, str]:
    """`module` with one more function, and its name. It takes a future for each input of
    function `name`, a future for each of its `shared_sizes`, then a promise for each output."""
    signatures = module.signatures
    names = (f"{name}_started{number or ''}" for number in itertools.count())
    function = _wrap(
        rejoin(module, name), next(n for n in names if n not in signatures), signatures
    )
    if function.signature.scheduled:  # More streams would hold more memory than was planned.
        return Module(module.functions | {function.name: function}), function.name
    effects = EffectAnalysis(module)
    plan = _refine(function, streams.analyse(function, effects), effects)
    parts = {part.name: part for part in outline(function, plan, signatures)}
    return Module(module.functions | parts), function.name


def shared_sizes(signature: Signature) -> list[str]:
    """The sizes that several inputs have, and so the first of them to arrive can tell.

    The future of one holds any i1 tensor of that length.
    """
    counts = Counter(
        name
        for port in signature.params
        for name in dict.fromkeys(map(dims.public_name, getattr(port.type, "shape", ())))
    )
    return [name for name, count in counts.items() if name and count > 1]


def _wrap(function: Function, name: str, signatures: dict[str, Signature]) -> Function:
    old = function.signature
    shared = shared_sizes(old)
    ports = [
        *(Port(p.name, FUTURE) for p in old.params),
        *(Port(size, FUTURE) for size in shared),
        *(Port(p.name, PROMISE) for p in old.results),
    ]
    signatures[name] = attrs.evolve(old, name=name, params=tuple(ports), results=(), exported=False)
    builder = Builder(signatures[name], signatures)
    outputs: defaultdict[Value, list[tuple[Value, Port]]] = defaultdict(list)
    for value, promise, port in zip(
        function.returns, builder.params[len(old.params) + len(shared) :], old.results, strict=True
    ):
        outputs[value].append((promise, port))
    new: dict[Value, Value] = {}

    def define(value: Value, made: Value) -> None:
        new[value] = made
        for promise, port in outputs.get(value, ()):
            place = function.return_location
            checked = made
            if not types.implies(made.type, port.type):
                # The host compares named sizes: here that would tie the outputs together.
                (checked,) = builder.emit(
                    control.CAST, [made], {}, place, [types.anonymous(port.type)]
                )
            builder.emit(control.SET_PROMISE, [promise, checked], {}, place)

    measures = any(op.definition is DIMS for op in function.ops)
    for size, future in zip(shared * measures, builder.params[len(old.params) :], strict=False):
        ruler = TensorType(dtypes.BOOL, (dims.symbol(size),))
        builder.emit(control.AWAIT, [future], {}, old.location, [ruler])
    for value, future, port in zip(function.params, builder.params, old.params, strict=False):
        define(value, *builder.emit(control.AWAIT, [future], {}, old.location, [port.type]))
    for op in function.ops:
        results = builder.copy(op, [new[value] for value in op.operands])
        if op.definition is DIMS and shared:
            results = _from_sources(builder)
        for pair in zip(op.results, results, strict=True):
            define(*pair)
    return builder.finish([], function.return_location)


def _from_sources(builder: Builder) -> tuple[Value, ...]:
    """Make the last op, an `mlrt.dims`, read each size from the first value that has it."""
    op = builder.ops[-1]
    wanted = getattr(op.results[0].type, "values", None)
    if wanted is None or dims.UNKNOWN in wanted or not any(isinstance(d, Sym) for d in wanted):
        return op.results
    operands, sizes = dims_operands(wanted, builder.sources.__getitem__)
    builder.ops.pop()
    return builder.emit(DIMS, operands, {**op.attributes, "sizes": sizes}, op.location, like=op)


def _refine(function: Function, plan: Plan, effects: EffectAnalysis) -> Plan:
    earlier: defaultdict[Op, list[Op]] = defaultdict(list)
    for first, second in plan.ordering:
        earlier[second].append(first)
    bit = {value: 1 << index for index, value in enumerate(function.params)}
    # Sets of parameters, as bits: the futures that an op depends on, and the promises it feeds.
    needs: dict[Op, int] = {}
    feeds: defaultdict[Op, int] = defaultdict(int)
    for op in function.ops:
        earlier[op] += [value.op for value in op.operands if value.op is not None]
        needs[op] = 0
        for value in op.operands:
            if value.op is None and value.type is FUTURE:
                needs[op] |= bit[value]
            elif value.op is None:
                feeds[op] |= bit[value]
        for other in earlier[op]:
            needs[op] |= needs[other]
    for op in reversed(function.ops):
        for other in earlier[op]:
            feeds[other] |= feeds[op]
    classes: defaultdict[object, Placement] = defaultdict(lambda: Placement(None, None))
    placement: dict[Op, Placement] = {}
    for unit in function.units():
        last = unit[-1]
        if last.definition is not CONST and not streams.is_pinned(last, effects):
            key = (plan.placement.get(last), needs[last], feeds[last])
            placement.update(dict.fromkeys(unit, classes[key]))
    return Plan(list(classes.values()), placement, plan.ordering)
