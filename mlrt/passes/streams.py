"""Stream analysis: decides, from costs, which ops of a function run in which stream.

Going forwards, each op's *parent* is the producer on its costliest path. Going backwards, each
op takes its children's streams: those that cost the threshold or more stay apart, cheaper ones
are packed together until they do, and the op joins one of them and launches the rest. So a
chain never splits, and cheap work stays inline. Every stream keeps program order, which is why
splitting can add no deadlock.

Ops that handle the function's own promises, futures or handles are *pinned*: they stay in the
root stream, which also launches the streams that depend on them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from mlrt.ir import control, device_ops
from mlrt.ir.effects import NO_EFFECTS, EffectAnalysis
from mlrt.ir.graph import Function, Module, Op
from mlrt.passes.outline import ChildStream, StreamAssignment, outline
from mlrt_ops.core import dims, types
from mlrt_ops.core.work import DISPATCH_NS
from mlrt_ops.kernels.creation import CONST

THRESHOLD_NS = 200_000  # Handing a stream to a worker and joining it takes some 50 µs.
# Streams with more nodes are not searched for neighbours, so that the pass stays linear.
_MAX_SCANNED_NODES = 64


@attrs.define(eq=False)
class _Node:
    """A node of the dataflow graph: a block of ops that must stay in the same stream.

    The nodes for the function's entry and its return have no ops.
    """

    ops: Sequence[Op]
    cost: int
    index: int
    pinned: bool = False
    path_cost: int = 0  # The cost of the costliest path from the entry, this node included.
    children: list[_Node] = attrs.Factory(list)
    neighbours: list[_Node] = attrs.Factory(list)  # Its producers and consumers.
    after: _Node | None = None  # Its parent: the producer on its costliest path.
    stream: _Stream | None = None


@attrs.define(eq=False)
class _Stream:
    """A set of nodes that will run in the same stream, while the assignment is being built."""

    nodes: list[_Node]
    cost: int = 0
    is_root: bool = False
    after: _Node | None = None  # The node whose end launches it.

    def absorb(self, other: _Stream) -> _Stream:
        """Merge the two streams, and return the one that remains."""
        large, small = (self, other) if len(self.nodes) >= len(other.nodes) else (other, self)
        for node in small.nodes:
            node.stream = large
        large.nodes += small.nodes
        large.cost += small.cost
        large.is_root |= small.is_root
        large.after = min(large.after, small.after, key=lambda node: node.index if node else 0)
        small.nodes = []
        return large


def split_into_streams(module: Module) -> Module:
    """Return `module` with each function's costly independent branches outlined as streams."""
    effects = EffectAnalysis(module)
    signatures = module.signatures
    functions: dict[str, Function] = {}
    for function in module.functions.values():
        assignment = assign_streams(function, effects)
        parts = outline(function, assignment, signatures) if assignment.streams else [function]
        functions.update((part.name, part) for part in parts)
    return Module(functions)


def assign_streams(
    function: Function, effects: EffectAnalysis, blocks: Sequence[Sequence[Op]] | None = None
) -> StreamAssignment:
    """Assign each op to a stream. The ops of a block, by default a fusion group, share one."""
    if function.signature.scheduled:
        return StreamAssignment(streams=[], stream_of={}, ordering=[])
    threshold = function.signature.cost_threshold or THRESHOLD_NS
    blocks = blocks or function.fusion_groups()
    entry, *nodes = _build_nodes(function, blocks, effects, threshold)
    for node in (*reversed(nodes), entry):
        if not node.pinned:
            _assign_stream(node, threshold, is_entry=node is entry)
    root = entry.stream
    children: dict[_Stream | None, ChildStream] = {}
    assignment = StreamAssignment([], {}, list(_ordered_effects(function, effects)), blocks)
    for node in nodes:
        stream = node.stream
        if stream is None or stream is root:
            continue
        if stream not in children:
            launcher = stream.after
            assert launcher is not None
            after = launcher.ops[-1] if launcher.ops else None
            children[stream] = ChildStream(children.get(launcher.stream), after)
            assignment.streams.append(children[stream])
        assignment.stream_of.update(dict.fromkeys(node.ops, children[stream]))
    return assignment


def is_pinned(op: Op, effects: EffectAnalysis) -> bool:
    """Whether `op` has to stay in the root stream."""
    if op.definition is control.CAST:  # A cast checks sizes against names that the root binds.
        return any(map(dims.public_name, types.shape_of(op.results[0].type)))
    return (
        effects.of(op).barrier
        or not all(types.is_data(value.type) for value in op.results)
        or any(value.op is not None and not types.is_data(value.type) for value in op.operands)
    )


def _weight(op: Op, effects: EffectAnalysis, threshold: int) -> int:
    """Return the nanoseconds that running `op` concurrently with other ops could save.

    Dispatch holds the GIL, so it does not count. An op that waits is always worth a stream.
    """
    weight = op.cost if op.fixed_cost else max(0, op.cost - DISPATCH_NS)
    return max(weight, threshold) if effects.of(op).waits else weight


def _build_nodes(
    function: Function, blocks: Sequence[Sequence[Op]], effects: EffectAnalysis, threshold: int
) -> list[_Node]:
    """Return the nodes of the entry, the blocks and the return, with parents (the forward pass)."""
    entry = _Node(ops=(), cost=1, index=0, path_cost=1)
    nodes = [entry]
    node_of: dict[Op | None, _Node] = {}

    def add(node: _Node, producers: Iterator[Op | None]) -> None:
        inputs = [node_of[op] for op in producers if op in node_of]
        for producer in inputs:
            producer.neighbours.append(node)
        node.neighbours += inputs
        node.after = max(inputs, key=lambda producer: producer.path_cost, default=entry)
        node.path_cost = node.cost + node.after.path_cost
        if not node.pinned:
            (entry if node.after.pinned else node.after).children.append(node)
        node_of.update(dict.fromkeys(node.ops, node))
        nodes.append(node)

    for block in blocks:
        if block[0].definition is not CONST:  # Constants are copied to wherever they are used.
            cost = sum(_weight(op, effects, threshold) for op in block)
            node = _Node(block, cost, len(nodes), is_pinned(block[0], effects))
            add(node, (value.op for op in block for value in op.operands))
    add(_Node(ops=(), cost=1, index=len(nodes)), (value.op for value in function.returns))
    nodes[-1].stream = _Stream([], is_root=True)
    return nodes


def _assign_stream(node: _Node, threshold: int, is_entry: bool) -> None:
    """Put `node` in the stream of one of its children (a step of the backward pass)."""
    if len(node.children) == 1:
        stream = node.children[0].stream
    elif node.children:
        stream = _pack_child_streams(node, threshold, is_entry)
    else:
        stream = node.stream or _Stream([])
    assert stream is not None
    stream.nodes.append(node)
    stream.cost += node.cost
    stream.after = node.after
    node.stream = stream


def _child_streams(node: _Node) -> dict[_Stream, None]:
    return {child.stream: None for child in node.children if child.stream is not None}


def _merge_cheap_neighbours(node: _Node, threshold: int) -> None:
    """Merge the cheap streams of `node`'s children that pass values to one another."""
    siblings = _child_streams(node)
    for stream in list(siblings):
        if stream.cost >= threshold or len(stream.nodes) > _MAX_SCANNED_NODES:
            continue
        for neighbour in [other for member in stream.nodes for other in member.neighbours]:
            other = neighbour.stream
            if other is None or other is stream or other not in siblings:
                continue
            if max(stream.cost, other.cost) < threshold:
                stream = stream.absorb(other)


def _pack_child_streams(node: _Node, threshold: int, is_entry: bool) -> _Stream:
    """Pack the cheap streams of `node`'s children together, and return the stream that it joins."""
    _merge_cheap_neighbours(node, threshold)
    costly: list[_Stream] = []
    leftover = None  # The cheap streams that do not yet add up to the threshold.
    for stream in _child_streams(node):
        if stream.cost < threshold:
            stream = leftover = stream if leftover is None else leftover.absorb(stream)
            if stream.cost < threshold:
                continue
            leftover = None
        costly.append(stream)
    candidates = costly if leftover is None else [*costly, leftover]
    chosen = max(candidates, key=lambda stream: (stream.is_root, stream.cost))
    if leftover is not None and chosen is not leftover:
        return chosen.absorb(leftover)
    if is_entry and chosen.cost < threshold and costly:
        # The root would only wait, so it may as well do the costliest part itself.
        return chosen.absorb(max(costly, key=lambda stream: stream.cost))
    return chosen


def _ordered_effects(function: Function, effects: EffectAnalysis) -> Iterator[tuple[Op, Op]]:
    """Yield the (earlier, later) pairs of ops whose effects must keep their order."""
    last: dict[str, Op] = {}
    barrier: Op | None = None
    since_barrier: list[Op] = []
    for op in function.ops:
        summary = effects.of(op)
        if summary is NO_EFFECTS:
            continue
        # A launch waits, so it gets a stream of its own, where its error could overtake an item.
        if op.definition is device_ops.LAUNCH and control.EMIT_ORDER in last:
            yield last[control.EMIT_ORDER], op
        for key in sorted(summary.ordering_keys):
            if key in last:
                yield last[key], op
            last[key] = op
        # A stream that is started here sees the effects that come before it.
        if summary.barrier or (summary.impure and op.definition is control.ASYNC):
            yield from ((earlier, op) for earlier in since_barrier)
            barrier, since_barrier = op, []
        elif summary.impure:
            since_barrier.append(op)
            if barrier is not None:
                yield barrier, op
