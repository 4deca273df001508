"""Rewrites TensorFlow 1's dataflow loops and branches as While and If nodes.

In a branch, a Switch passes a tensor to one of its two outputs, nodes run only if all their inputs
arrive, and a Merge passes on the one input that does. In a loop, each carried tensor goes

    Enter -> Merge -> Switch -> (false) Exit
               ^         |
               |       (true) the body
               +--- NextIteration

and every Switch tests the loop's one LoopCond. Only the outermost loops and branches are rewritten
here. The graphs that are made for their bodies are rewritten in their turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import attrs

from mlrt.frontends.saved_model.graph import Endpoint, Graph, NodeDef, sort_nodes
from mlrt.ir.union_find import UnionFindNode
from mlrt_ops.core.types import RuleError

_WITH_REFERENCES = {f"Ref{op}": op for op in ("Enter", "Exit", "Merge", "NextIteration", "Switch")}
OPERATORS = ("LoopCond", *_WITH_REFERENCES, *_WITH_REFERENCES.values())


def structure(graph: Graph) -> Graph:
    """Return `graph` with only the nodes that it needs, and no dataflow loop or branch."""
    nodes = {
        name: attrs.evolve(node, op=_WITH_REFERENCES[node.op])
        if node.op in _WITH_REFERENCES
        else node
        for name, node in graph.reachable_nodes().items()
    }
    if any(node.op == "Enter" for node in nodes.values()):
        for frame in _outermost_frames(nodes):
            _replace(nodes, frame, _Loop(frame).replacement())
    if stray := next((x for x in nodes.values() if x.op == "NextIteration"), None):
        raise RuleError(f"the graph has a cycle through {stray.name!r}, which is in no loop")
    if any(node.op == "Switch" for node in nodes.values()):
        for conditional, sides in _outermost_conditionals(nodes):
            _replace(nodes, conditional, _branch_nodes(conditional, sides))
    return attrs.evolve(graph, nodes=nodes)


def _replace(nodes: dict[str, NodeDef], old: Collection[str], new: Sequence[NodeDef]) -> None:
    for name in old:
        del nodes[name]
    nodes.update((node.name, node) for node in new)


def _outermost_frames(nodes: Mapping[str, NodeDef]) -> list[dict[str, NodeDef]]:
    """The nodes of each loop, from its Enters to its Exits, with those of the loops inside it."""
    frames: defaultdict[str, dict[str, NodeDef]] = defaultdict(dict)
    # For each node, the outermost loop that its outputs are in, and the depth of nesting there.
    places: dict[str, tuple[int, str]] = {}
    for node in sort_nodes(nodes):
        depth, frame = max((places.get(x, (0, "")) for x in node.predecessors), default=(0, ""))
        if node.op == "Enter":
            depth, frame = depth + 1, frame if depth else node.attributes["frame_name"]
        if depth:
            frames[frame][node.name] = node
            places[node.name] = (depth - (node.op == "Exit"), frame)
    return list(frames.values())


class _Loop:
    """The nodes that make one loop. `frame` also has its body, and the loops inside that."""

    def __init__(self, frame: Mapping[str, NodeDef]) -> None:
        self._frame = frame
        all_enters = [node for node in frame.values() if node.op == "Enter"]
        self._name = all_enters[0].attributes["frame_name"]
        self._enters = {x.name: x for x in all_enters if x.attributes["frame_name"] == self._name}
        self._merges = self._readers("Merge", self._enters)
        # A Switch of a branch inside the loop may also read a Merge, but does not test a LoopCond.
        readers = self._readers("Switch", self._merges).items()
        self._switches = {key: x for key, x in readers if frame[x.inputs[1].node].op == "LoopCond"}
        if not self._switches or any(len(merge.inputs) != 2 for merge in self._merges.values()):
            raise RuleError(f"the loop {self._name!r} is malformed")

    def _readers(self, op: str, sources: Collection[str]) -> dict[str, NodeDef]:
        """The nodes of operator `op` whose first input comes from one of `sources`."""
        nodes = self._frame.items()
        return {name: x for name, x in nodes if x.op == op and x.inputs[0].node in sources}

    def replacement(self) -> list[NodeDef]:
        """A While, and an Identity in place of each Exit."""
        loop, positions = self._while_node(), {key: i for i, key in enumerate(self._merges)}
        nodes = [loop]
        for name, node in self._readers("Exit", self._switches).items():
            merge = self._switches[node.inputs[0].node].inputs[0].node
            nodes.append(NodeDef(name, "Identity", [Endpoint(loop.name, positions[merge])]))
        return nodes

    def _while_node(self) -> NodeDef:
        frame, name, merges = self._frame, self._name, self._merges.values()
        predicate = frame[next(iter(self._switches.values())).inputs[1].node].inputs[0]
        invariants = [node for node in self._enters.values() if node.attributes["is_constant"]]
        steps = [frame[merge.inputs[1].node] for merge in merges]
        inner = {
            **frame,
            **{key: _passing_both_ways(switch) for key, switch in self._switches.items()},
            **{step.name: attrs.evolve(step, op="Identity") for step in steps},
        }
        params = [Endpoint(node.name) for node in (*merges, *invariants)]
        results = [Endpoint(node.name) for node in (*steps, *invariants)]
        entering = [*(self._enters[merge.inputs[0].node] for merge in merges), *invariants]
        return NodeDef(
            f"{name}:while",  # No node of a file has a colon in its name.
            "While",
            [enter.inputs[0] for enter in entering],
            [control for enter in entering for control in enter.controls],
            {
                "cond": Graph(f"the condition of {name!r}", inner, params, [predicate]),
                "body": Graph(f"the body of {name!r}", inner, params, results),
            },
        )


def _passing_both_ways(switch: NodeDef) -> NodeDef:
    """What a Switch is in a body or a branch, which reads only the output that is live there."""
    return NodeDef(switch.name, "IdentityN", [switch.inputs[0]] * 2)


@attrs.frozen
class _Sides:
    """Where the nodes of one conditional lie."""

    switches: list[NodeDef] = attrs.Factory(list)  # Those by which tensors enter it.
    # The Merges by which they leave, each with its input for false and its input for true.
    merges: dict[str, list[Endpoint]] = attrs.Factory(dict)


def _outermost_conditionals(
    nodes: Mapping[str, NodeDef],
) -> list[tuple[dict[str, NodeDef], _Sides]]:
    """The nodes of each conditional, from its Switches to its Merges."""
    # For each node inside a conditional: its outputs' depth of nesting, and the outermost side.
    places: dict[str, tuple[int, int]] = {}
    groups: dict[str, UnionFindNode] = {}
    entries: set[str] = set()

    def place_of(tensor: Endpoint) -> tuple[int, int]:
        return (1, tensor.output) if tensor.node in entries else places.get(tensor.node, (0, 0))

    for node in sort_nodes(nodes):
        sources = [*node.inputs, *map(Endpoint, node.controls)]
        depth, side = max(map(place_of, sources), default=(0, 0))
        if not depth and node.op != "Switch":
            continue
        if not depth:
            entries.add(node.name)
        groups[node.name] = group = UnionFindNode()
        for source in sources:
            if place_of(source)[0] and (root := groups[source.node].root()) is not group:
                root.merged_into = group
        places[node.name] = (depth + (node.op == "Switch") - (node.op == "Merge"), side)

    found: defaultdict[UnionFindNode, tuple[dict[str, NodeDef], _Sides]]
    found = defaultdict(lambda: ({}, _Sides()))
    for name, group in groups.items():
        (members, sides), node = found[group.root()], nodes[name]
        members[name] = node
        if name in entries:
            sides.switches.append(node)
        elif not places[name][0]:
            sides.merges[name] = sorted(node.inputs, key=place_of)
            if list(map(place_of, sides.merges[name])) != [(1, 0), (1, 1)]:
                raise RuleError(f"the Merge {name!r} does not join the two sides of a branch")
    return list(found.values())


def _branch_nodes(members: Mapping[str, NodeDef], sides: _Sides) -> list[NodeDef]:
    """An If for the conditional whose nodes are `members`, and an Identity for each Merge."""
    if not sides.merges:
        raise RuleError(f"no Merge follows the Switch {sides.switches[0].name!r}")
    inner = {
        name: attrs.evolve(node, controls=[x for x in node.controls if x in members])
        for name, node in members.items()
    }
    inner |= {switch.name: _passing_both_ways(switch) for switch in sides.switches}
    sources = (x for node in inner.values() for x in node.inputs)
    params = list(dict.fromkeys(x for x in sources if x.node not in members))
    name = next(iter(sides.merges))
    branches = {
        key: Graph(f"a branch of {name!r}", inner, params, [x[side] for x in sides.merges.values()])
        for side, key in enumerate(("else_branch", "then_branch"))
    }
    controls = [x for node in members.values() for x in node.controls if x not in members]
    branch = NodeDef(f"{name}:if", "If", [sides.switches[0].inputs[1], *params], controls, branches)
    outputs = enumerate(sides.merges)
    return [branch, *(NodeDef(key, "Identity", [Endpoint(branch.name, i)]) for i, key in outputs)]
