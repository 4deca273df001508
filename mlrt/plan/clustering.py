"""Groups a function's ops into the clusters that become its regions, and keeps each in one stream.

A cluster is the ops between two boundaries, divided only where that keeps overlap: two ops share a
cluster if they wait for the same slow boundaries, and the same slow boundaries wait for them.

Clusters follow from the function as it was written, and not from its streams or from measured
costs. So splitting it into streams in another way changes no region, and no result's bits.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs

from mlrt.ir import control
from mlrt.ir.cells import Cell
from mlrt.ir.effects import EffectAnalysis
from mlrt.ir.graph import Control, Function, Module, Op, Signature, Value
from mlrt.passes import streams
from mlrt.passes.outline import outline
from mlrt.passes.streaming_outputs import split_by_dependencies
from mlrt.plan import fusion_groups, thresholds
from mlrt.plan.boundaries import Boundary, Strength
from mlrt.plan.linear_code import ModuleCode
from mlrt_ops.core import dims
from mlrt_ops.kernels.creation import CONST

Group: TypeAlias = Sequence[Op]  # A fusion group, or one other op.


@attrs.frozen(eq=False)
class Block:
    """Ops that stay together: a cluster, or a group that is in none."""

    ops: Sequence[Op]
    is_cluster: bool = False


def form_blocks(
    code: ModuleCode,
    function: Function,
    boundaries: Mapping[Op, Boundary],
    weakest: Strength,
) -> list[Block]:
    """Return the function's ops, without constants, as blocks in a valid order of execution.

    Clusters end at the boundaries of at least the strength `weakest`. No op moves past such a
    boundary, so effects keep their order.
    """
    ops, source = code.program_order(function)
    computed = (op for op in ops if op.definition is not CONST)
    groups = [tuple(group) for _, group in itertools.groupby(computed, lambda op: op.group or op)]
    ends: dict[Group, Boundary] = {
        group: boundaries[op]
        for group in groups
        for op in group
        if op in boundaries and boundaries[op].strength >= weakest
    }
    waits_for, awaited_by = _slow_dependencies(code, groups, source, ends)
    blocks: list[Block] = []
    for is_boundary, run in itertools.groupby(groups, ends.__contains__):
        if is_boundary:
            blocks += map(Block, run)
            continue
        clusters: defaultdict[tuple[int, int], list[Group]] = defaultdict(list)
        for group in run:
            clusters[waits_for[group], awaited_by[group]].append(group)
        # A topological order: along an edge, `waits_for` only grows and `awaited_by` only shrinks.
        for key in sorted(clusters, key=lambda key: (key[0].bit_count(), -key[1].bit_count())):
            blocks += _as_blocks(clusters[key])
    return blocks


def _slow_dependencies(
    code: ModuleCode,
    groups: Sequence[Group],
    source: Callable[[Value], Value],
    ends: Mapping[Group, Boundary],
) -> tuple[Mapping[Group, int], Mapping[Group, int]]:
    """Return two bit sets per group: the slow boundaries it waits for, and those that await it."""
    slow = (group for group, boundary in ends.items() if boundary.is_slow)
    bits = {group: 1 << index for index, group in enumerate(slow)}
    waits_for, awaited_by = defaultdict(int, bits), defaultdict(int, bits)
    group_of: dict[Op | None, Group] = {op: group for group in groups for op in group}
    edges = [
        (group_of[producer], group)
        for group in (groups if bits else ())
        for op in group
        for producer in (source(value).op for value in op.operands)
        if producer in group_of
    ]
    if bits:
        order = {group: position for position, group in enumerate(groups)}
        edges = sorted([*edges, *_variable_order(groups, code)], key=lambda edge: order[edge[1]])
    for producer, consumer in edges:
        waits_for[consumer] |= waits_for[producer]
    for producer, consumer in reversed(edges):
        awaited_by[producer] |= awaited_by[consumer]
    return waits_for, awaited_by


def _variable_order(groups: Sequence[Group], code: ModuleCode) -> list[tuple[Group, Group]]:
    """Return each pair of consecutive groups that use a variable which one of `groups` writes."""
    users: defaultdict[Cell, dict[Group, None]] = defaultdict(dict)
    written = set()
    for group in groups:
        for op in code.variable_ops(group) if isinstance(group[0].definition, Control) else ():
            users[op.attributes["variable"]][group] = None
            if op.definition in control.WRITES:
                written.add(op.attributes["variable"])
    return [pair for cell in users if cell in written for pair in itertools.pairwise(users[cell])]


def _as_blocks(groups: Sequence[Group]) -> Iterator[Block]:
    """Yield one cluster of all `groups`, or a block for each if a region clearly would not pay."""
    ops = [op for group in groups for op in group]
    has_loop = any(op.definition is control.WHILE for op in ops)
    if has_loop or (len(groups) > 1 and not _is_too_small(ops)):
        yield Block(ops, is_cluster=True)
    else:
        yield from map(Block, groups)


def _is_too_small(ops: Sequence[Op]) -> bool:
    """Whether the ops' declared shapes show that they have too little work for a region."""
    min_work_ns = thresholds.min_region_work_ns(len(ops), fusion_groups.count_layers(ops))
    if min_work_ns <= 0:
        return False
    work_ps = dims.total(map(fusion_groups.declared_work_ps, ops))
    return isinstance(work_ps, int) and work_ps // 1000 < min_work_ns


def stream_names(module: Module, function: Function) -> list[str]:
    """Return the names of the streams that the compiler split from `function`, at any depth."""
    names: dict[str, None] = {}
    pending = [function]
    while pending:
        for name in (name for op in pending.pop().ops for name in op.callees()):
            if module.functions[name].signature.is_stream and name not in names:
                names[name] = None
                pending.append(module.functions[name])
    return list(names)


def are_contiguous(blocks: Sequence[Block], functions: Sequence[Function]) -> bool:
    """Whether the ops of each cluster are side by side in one of `functions`."""
    cluster_of = {op: block for block in blocks if block.is_cluster for op in block.ops}
    runs = [
        cluster
        for function in functions
        for cluster, _ in itertools.groupby(
            (op for op in function.ops if op.definition is not CONST), cluster_of.get
        )
        if cluster is not None
    ]
    return len(runs) == len(set(runs))


def in_block_order(function: Function, blocks: Sequence[Block]) -> Function:
    """Return a copy of `function`, which has no streams, with each block's ops side by side."""
    constants = [op for op in function.ops if op.definition is CONST]
    return attrs.evolve(function, ops=constants + [op for block in blocks for op in block.ops])


def split_by_blocks(
    function: Function,
    blocks: Sequence[Block],
    effects: EffectAnalysis,
    signatures: dict[str, Signature],
    streams_outputs: bool,
) -> list[Function]:
    """Split `function`, which has no streams, into streams that each hold whole blocks.

    The compiler gives every costly branch a stream, which suits NumPy kernels. A native region
    shares its branches among the workers by itself, and is faster in one piece. `streams_outputs`
    is for the form that `runtime.start` runs, which gives each output as early as it can.
    """
    reordered = in_block_order(function, blocks)
    assignment = streams.assign_streams(reordered, effects, [block.ops for block in blocks])
    if streams_outputs:
        assignment = split_by_dependencies(reordered, assignment, effects)
    parts = outline(reordered, assignment, signatures)
    # Op ids and clusters go by each op's position in the function as it was written.
    written_position = {op: position for position, op in enumerate(function.ops, 1)}
    for op in (op for part in parts for op in part.ops if op.origin):
        op.origin = written_position[reordered.ops[op.origin - 1]]
    return parts
