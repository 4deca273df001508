"""Groups the ops that run on a device into regions, as large as overlap allows.

As for native regions, two ops share one only if they wait for the same slow ops of the host, and
the same slow ops wait for them. Unlike there, an op may move past a host op that it does not depend
on, so a string kernel or a variable in the middle of a model does not cut it in two.
"""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.device_ops import DeviceRegion
from mlrt.ir.effects import NO_EFFECTS, EffectAnalysis
from mlrt.ir.graph import Function, Op, Value
from mlrt.passes import streams
from mlrt.plan.devices.assignment import VARIABLE_OPS, static_operands
from mlrt.plan.fusion_groups import builtin_kernel
from mlrt_ops.core import dims, types
from mlrt_ops.core.kernel import Kernel
from mlrt_ops.kernels.creation import CONST

_Edge: TypeAlias = tuple[Op, Op]
# A function with more promises sets them together: a launch for each would cost more than it saves.
_MAX_EARLY_PROMISES = 8


def form_clusters(
    function: Function, devices: Mapping[Op, str], effects: EffectAnalysis
) -> list[list[Op]]:
    """Return the ops of each region, and each host op by itself, in a valid order of execution."""
    ops = [op for op in function.ops if op.definition is not CONST]
    position = {op: index for index, op in enumerate(ops)}
    edges = [(x.op, op) for op in ops for x in op.operands if x.op and x.op in position]
    edges += streams.assign_streams(function, effects).ordering
    edges += _order_of_errors(ops, devices, effects)
    edges.sort(key=lambda edge: position[edge[1]])
    # These keep their order, so that no new deadlock arises, but one need not wait for another.
    ordered = [op for op in ops if op not in devices and _has_effects(op, effects)]
    all_edges = sorted([*edges, *itertools.pairwise(ordered)], key=lambda edge: position[edge[1]])
    # A path that leaves a device and comes back must end in another region.
    round_trips: defaultdict[Op, int] = defaultdict(int)
    for first, second in all_edges:
        leaves = first in devices and devices[first] != devices.get(second)
        round_trips[second] = max(round_trips[second], round_trips[first] + leaves)
    slow = _slow_ops([op for op in ops if op not in devices], effects)
    bits = {op: 1 << index for index, op in enumerate(slow)}
    waits_for, awaited_by = defaultdict(int, bits), defaultdict(int, bits)
    for first, second in edges:
        waits_for[second] |= waits_for[first]
    for first, second in reversed(edges):
        awaited_by[first] |= awaited_by[second]
    clusters: defaultdict[object, list[Op]] = defaultdict(list)
    for op in ops:
        key = (devices.get(op) or op, round_trips[op], waits_for[op], awaited_by[op])
        clusters[key].append(op)
    return list(_in_order(list(clusters.values()), all_edges))


def _has_effects(op: Op, effects: EffectAnalysis) -> bool:
    return streams.is_pinned(op, effects) or effects.of(op) is not NO_EFFECTS


def _slow_ops(host_ops: Sequence[Op], effects: EffectAnalysis) -> list[Op]:
    """Return the ops of the host that a launch could usefully overlap."""
    promises = [op for op in host_ops if op.definition is control.SET_PROMISE]
    slow = [
        op
        for op in host_ops
        if op.definition not in (control.SET_PROMISE, control.CAST, *VARIABLE_OPS)
        if builtin_kernel(op) is None or op.cost >= streams.THRESHOLD_NS
    ]
    return slow + promises if len(promises) <= _MAX_EARLY_PROMISES else slow


def _order_of_errors(
    ops: Sequence[Op], devices: Mapping[Op, str], effects: EffectAnalysis
) -> Iterator[_Edge]:
    """Keep an assertion before the effects that it guards, and an item before later errors."""
    assertions: list[Op] = []
    last_emit = None
    for op in ops:
        if op in devices and last_emit is not None:
            yield last_emit, op
        if (kernel := builtin_kernel(op)) and not kernel.effects.pure:
            assertions.append(op)
        elif (summary := effects.of(op)).impure and op.definition is not control.READ_VARIABLE:
            yield from ((assertion, op) for assertion in assertions)
            last_emit = op if summary.emits else last_emit


def _in_order(clusters: Sequence[list[Op]], edges: Sequence[_Edge]) -> Iterator[list[Op]]:
    """Yield the clusters in a topological order that stays close to the one that they have."""
    number = {op: index for index, cluster in enumerate(clusters) for op in cluster}
    sorter = graphlib.TopologicalSorter[int](dict.fromkeys(range(len(clusters)), ()))
    for first, second in edges:
        if number[first] != number[second]:
            sorter.add(number[second], number[first])
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        yield clusters[index := heapq.heappop(ready)]
        sorter.done(index)


def make_region(
    device: str,
    cluster: Sequence[Op],
    outputs: Sequence[Value],
    function: Function,
    functions: Mapping[str, Function],
) -> DeviceRegion:
    """Return the region that runs `cluster`, which is among the ops of `function`."""
    ops = [part for op in cluster for part in _without_updates(op, functions)]
    outside = _from_outside(ops, function)
    inputs = [value for value in outside if value.constant is None]
    static, data = _classify_operands(ops)
    reads, writes = _variables_of(ops)
    return DeviceRegion(
        device,
        ops,
        inputs,
        outputs,
        static,
        static_inputs=[position for position, value in enumerate(inputs) if value in static],
        data_inputs=[i for i, value in enumerate(inputs) if value in data and value not in static],
        weights=[value for value in outside if value in data and _is_weight(value)],
        reads=reads,
        writes=writes,
        updates={
            op.attributes["variable"] for op in cluster if op.definition is control.UPDATE_VARIABLE
        },
    )


def _from_outside(ops: Sequence[Op], function: Function) -> list[Value]:
    """Return the values that `ops` need and do not define."""
    defined = {value for op in ops for value in op.results}
    used = [value for op in ops for value in op.operands] + _size_sources(ops, function)
    return [value for value in dict.fromkeys(used) if value not in defined]


def _variables_of(ops: Sequence[Op]) -> tuple[list[Cell], list[Cell]]:
    """Return the variables that `ops` read before they assign them, and those that they assign."""
    reads: dict[Cell, None] = {}
    writes: dict[Cell, None] = {}
    for op in ops:
        if op.definition is control.ASSIGN_VARIABLE:
            writes[op.attributes["variable"]] = None
        elif op.definition is control.READ_VARIABLE and op.attributes["variable"] not in writes:
            reads[op.attributes["variable"]] = None
    return list(reads), list(writes)


def _without_updates(op: Op, functions: Mapping[str, Function]) -> Iterator[Op]:
    """Yield `op`, or in place of an update: a read, the function's ops, an assignment, a read."""
    if op.definition is not control.UPDATE_VARIABLE:
        yield op
        return
    callee, cell = functions[op.attributes["callee"].name], op.attributes["variable"]
    access = attrs.evolve(op, definition=control.READ_VARIABLE, attributes={"variable": cell})
    old = Value(cell.type)
    yield attrs.evolve(access, operands=(), results=(old,))
    values = dict(zip(callee.params, (old, *op.operands), strict=True))
    for inner in callee.ops:
        is_constant = inner.definition is CONST
        results = tuple(x if is_constant else Value(x.type) for x in inner.results)
        if not is_constant:
            operands = tuple(values[x] for x in inner.operands)
            yield attrs.evolve(inner, operands=operands, results=results)
        values.update(zip(inner.results, results, strict=True))
    new = values[callee.returns[0]]
    yield attrs.evolve(access, definition=control.ASSIGN_VARIABLE, operands=(new,), results=())
    yield attrs.evolve(access, operands=())


def _size_sources(ops: Sequence[Op], function: Function) -> list[Value]:
    """Return the parameters that have the named sizes with which the casts in `ops` compare."""

    def names(value: Value) -> set[str]:
        return set(filter(None, map(dims.public_name, types.shape_of(value.type))))

    wanted = {x for op in ops if op.definition is control.CAST for x in names(op.results[0])}
    return [param for param in function.params if not wanted.isdisjoint(names(param))]


def _classify_operands(ops: Sequence[Op]) -> tuple[set[Value], set[Value]]:
    """Return the values that are needed when compiling, and those that the device reads."""
    static: set[Value] = set()
    data: set[Value] = set()
    for op in reversed(ops):
        if isinstance(op.definition, Kernel) and not op.definition.reads_data:
            continue
        needed = op.operands if static.intersection(op.results) else static_operands(op)
        static.update(needed)
        data.update(value for value in op.operands if value not in needed)
    return static, data


def _is_weight(value: Value) -> bool:
    """Whether `value` is a constant too large to write into the compiled function."""
    array = value.constant
    return array is not None and array.size > types.MAX_KNOWN_VALUES and any(array.strides)
