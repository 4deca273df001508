"""Derives the variant of a function that `runtime.start` runs: futures in, promises out.

Two ops share a stream only if they depend on the same inputs and feed the same outputs, so no
output waits for an input, or for work, that it does not need.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

import attrs

from mlrt.ir import control
from mlrt.ir.builder import Builder, dims_operands
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Function, Location, Module, Op, Port, Signature, Value
from mlrt.passes import streams
from mlrt.passes.outline import ChildStream, StreamAssignment, outline
from mlrt.passes.rejoin import rejoin
from mlrt_ops.core import dims, dtypes, types
from mlrt_ops.core.dims import Sym
from mlrt_ops.core.types import FUTURE, PROMISE, TensorType
from mlrt_ops.kernels.creation import CONST, DIMS


def with_streaming_outputs(module: Module, name: str) -> tuple[Module, str]:
    """Return `module` with a streaming variant of function `name` added, and the variant's name.

    The new function takes a future for each input, a future for each of the `shared_sizes`, and
    then a promise for each output.
    """
    signatures = module.signatures
    names = (f"{name}_started{number or ''}" for number in itertools.count())
    new_name = next(candidate for candidate in names if candidate not in signatures)
    function = _wrap_with_futures(rejoin(module, name), new_name, signatures)
    if function.signature.scheduled:  # More streams would hold more memory than was planned.
        return Module(module.functions | {function.name: function}), function.name
    effects = EffectAnalysis(module)
    assignment = split_by_dependencies(function, streams.assign_streams(function, effects), effects)
    parts = {part.name: part for part in outline(function, assignment, signatures)}
    return Module(module.functions | parts), function.name


def shared_sizes(signature: Signature) -> list[str]:
    """Return the names of the dimensions that several inputs have.

    Each gets a future of its own, so that whichever input arrives first can provide the size. That
    future holds any i1 tensor of that length.
    """
    counts = Counter(
        name
        for port in signature.params
        for name in dict.fromkeys(map(dims.public_name, types.shape_of(port.type)))
    )
    return [name for name, count in counts.items() if name and count > 1]


def _wrap_with_futures(function: Function, name: str, signatures: dict[str, Signature]) -> Function:
    """Return a copy of `function` that awaits its inputs, and sets a promise for each output.

    The copy's signature is added to `signatures`, under `name`.
    """
    original = function.signature
    shared = shared_sizes(original)
    ports = (
        *(Port(port.name, FUTURE) for port in original.params),
        *(Port(size, FUTURE) for size in shared),
        *(Port(port.name, PROMISE) for port in original.results),
    )
    signatures[name] = attrs.evolve(original, name=name, params=ports, results=(), exported=False)
    builder = Builder(signatures[name], signatures)
    params = iter(builder.params)
    input_futures = [next(params) for _ in original.params]
    size_futures = [next(params) for _ in shared]
    outputs: defaultdict[Value, list[tuple[Value, Port]]] = defaultdict(list)
    for value, promise, port in zip(function.returns, params, original.results, strict=True):
        outputs[value].append((promise, port))
    value_map: dict[Value, Value] = {}

    def define(value: Value, copy: Value) -> None:
        value_map[value] = copy
        for promise, port in outputs.get(value, ()):
            _emit_output(builder, copy, promise, port, function.return_location)

    # Awaiting the size futures first makes them the builder's sources of those sizes.
    if any(op.definition is DIMS for op in function.ops):
        for size, future in zip(shared, size_futures, strict=True):
            size_type = TensorType(dtypes.BOOL, (dims.symbol(size),))
            builder.emit(control.AWAIT, [future], {}, original.location, [size_type])
    for value, future, port in zip(function.params, input_futures, original.params, strict=True):
        define(value, *builder.emit(control.AWAIT, [future], {}, original.location, [port.type]))
    for op in function.ops:
        results = builder.copy(op, [value_map[value] for value in op.operands])
        if op.definition is DIMS and shared:
            results = _read_dims_from_sources(builder)
        for result, copy in zip(op.results, results, strict=True):
            define(result, copy)
    return builder.finish([], function.return_location)


def _emit_output(
    builder: Builder, value: Value, promise: Value, port: Port, location: Location
) -> None:
    """Set an output's promise to `value`, after a cast if the output's type is not proved."""
    if not types.implies(value.type, port.type):
        # The host compares named sizes. Doing that here would make outputs wait for each other.
        (value,) = builder.emit(
            control.CAST, [value], {}, location, [types.erase_dim_names(port.type)]
        )
    builder.emit(control.SET_PROMISE, [promise, value], {}, location)


def _read_dims_from_sources(builder: Builder) -> tuple[Value, ...]:
    """Make the last op, an `mlrt.dims`, read each size from the first value that has it."""
    op = builder.ops[-1]
    elements = getattr(op.results[0].type, "values", None)
    if (
        elements is None
        or dims.UNKNOWN in elements
        or not any(isinstance(dim, Sym) for dim in elements)
    ):
        return op.results
    operands, sizes = dims_operands(elements, builder.sources.__getitem__)
    builder.ops.pop()
    return builder.emit(DIMS, operands, {**op.attributes, "sizes": sizes}, op.location, like=op)


def split_by_dependencies(
    function: Function, assignment: StreamAssignment, effects: EffectAnalysis
) -> StreamAssignment:
    """Split the assigned streams further, by the inputs that ops need and the outputs they feed.

    The assignment's blocks stay whole. The root starts all the new streams at once.
    """
    ordering = [*assignment.ordering, *_after_emits(function, assignment, effects)]
    predecessors: defaultdict[Op, list[Op]] = defaultdict(list)
    for first, second in ordering:
        predecessors[second].append(first)
    bit = {value: 1 << index for index, value in enumerate(function.params)}
    # Bit sets of parameters: the futures that an op depends on, and the promises that it feeds.
    inputs_needed: dict[Op, int] = {}
    outputs_fed: defaultdict[Op, int] = defaultdict(int)
    for op in function.ops:
        predecessors[op] += [value.op for value in op.operands if value.op is not None]
        inputs_needed[op] = 0
        for value in op.operands:
            if value.op is None and value.type is FUTURE:
                inputs_needed[op] |= bit[value]
            elif value.op is None:
                outputs_fed[op] |= bit[value]
        for predecessor in predecessors[op]:
            inputs_needed[op] |= inputs_needed[predecessor]
    for op in reversed(function.ops):
        for predecessor in predecessors[op]:
            outputs_fed[predecessor] |= outputs_fed[op]
    stream_by_key: defaultdict[object, ChildStream] = defaultdict(
        lambda: ChildStream(parent=None, after=None)
    )
    stream_of: dict[Op, ChildStream] = {}
    for block in assignment.blocks or function.fusion_groups():
        last = block[-1]
        if last.definition is not CONST and not any(streams.is_pinned(op, effects) for op in block):
            key = (assignment.stream_of.get(last), inputs_needed[last], outputs_fed[last])
            stream_of.update(dict.fromkeys(block, stream_by_key[key]))
    children = list(stream_by_key.values())
    return StreamAssignment(children, stream_of, ordering, assignment.blocks)


def _after_emits(
    function: Function, assignment: StreamAssignment, effects: EffectAnalysis
) -> Iterator[tuple[Op, Op]]:
    """Yield (emit, later op) for the ops that follow an emit in its stream.

    They still follow it after a further split, so that their errors cannot overtake its item.
    """
    last_emit: dict[ChildStream | None, Op] = {}
    for op in function.ops:
        if op.definition is not CONST:
            stream = assignment.stream_of.get(op)
            if stream in last_emit:
                yield last_emit[stream], op
            if effects.of(op).emits:
                last_emit[stream] = op
