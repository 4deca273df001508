"""One form for a model's main graph and for the functions in its library."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from mlrt.frontends.saved_model import op_definitions, protos
from mlrt_ops.core.types import RuleError


class Endpoint(NamedTuple):
    """A tensor: one output of a node."""

    node: str
    output: int = 0

    @classmethod
    def parse(cls, name: str) -> Endpoint:
        """Parse "node" or "node:1", as the main graph and the signatures name tensors."""
        node, _, output = name.rpartition(":")
        return cls(node, int(output)) if node and output.isdecimal() else cls(name)


@attrs.frozen(eq=False)
class NodeDef:
    """A use of an operator."""

    name: str
    op: str
    inputs: Sequence[Endpoint] = ()
    controls: Sequence[str] = ()  # The nodes that must run first, though it uses no output of them.
    attributes: Mapping[str, Any] = attrs.Factory(dict)

    @property
    def predecessors(self) -> list[str]:
        return [*(x.node for x in self.inputs), *self.controls]


@attrs.frozen(eq=False)
class Graph:
    """A function: the part of `nodes` between `params` and `results`, and whatever `targets` need.

    A parameter may be the output of a node, which then does not run.
    """

    name: str
    nodes: Mapping[str, NodeDef]
    params: Sequence[Endpoint]
    results: Sequence[Endpoint]
    targets: Sequence[str] = ()  # The nodes that run for their effects.

    def reachable_nodes(self) -> dict[str, NodeDef]:
        """The nodes that the results and targets depend on, in their written order."""
        params, fed_nodes = set(self.params), {x.node for x in self.params}
        pending = [*(x.node for x in self.results if x not in params), *self.targets]
        reached: set[str] = set()
        while pending:
            if (name := pending.pop()) in reached:
                continue
            if name not in self.nodes:
                raise RuleError(f"{self.name} refers to the node {name!r}, which does not exist")
            reached.add(name)
            pending += (x.node for x in self.nodes[name].inputs if x not in params)
            pending += (x for x in self.nodes[name].controls if x not in fed_nodes)
        return {name: node for name, node in self.nodes.items() if name in reached}

    def skip_identities(self, tensor: Endpoint) -> Endpoint:
        """The tensor that `tensor` is a copy of. The graph must have no cycle."""
        while tensor not in self.params and (node := self.nodes.get(tensor.node)):
            if node.op not in ("Identity", "IdentityN") or tensor.output >= len(node.inputs):
                break
            tensor = node.inputs[tensor.output]
        return tensor


def sort_nodes(nodes: Mapping[str, NodeDef]) -> list[NodeDef]:
    """The nodes in their written order, except that each follows its predecessors among them."""
    ordered = list(nodes.values())
    successors: defaultdict[str, list[int]] = defaultdict(list)
    waiting = [0] * len(ordered)
    for index, node in enumerate(ordered):
        for name in node.predecessors:
            # In TensorFlow 1, a NextIteration feeds the start of its loop.
            if name in nodes and nodes[name].op not in ("NextIteration", "RefNextIteration"):
                successors[name].append(index)
                waiting[index] += 1
    ready = [index for index, count in enumerate(waiting) if not count]  # A heap.
    result = []
    while ready:
        result.append(ordered[heapq.heappop(ready)])
        for index in successors[result[-1].name]:
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if len(result) < len(ordered):
        stuck = next(node for node, count in zip(ordered, waiting, strict=True) if count)
        raise RuleError(f"the graph has a cycle, which the node {stuck.name!r} waits for")
    return result


class _Attributes(Mapping[str, Any]):
    """A node's attributes, with its operator's defaults. Each is decoded when it is read."""

    def __init__(self, library: Library, proto: Any) -> None:
        self._library, self._given = library, proto.attr
        self._defaults = (
            op_definitions.defaults(proto.op) if op_definitions.is_defined(proto.op) else {}
        )

    def __getitem__(self, name: str) -> Any:
        proto = self._given[name] if name in self._given else self._defaults[name]
        return protos.decode_attribute(proto, self._library.function)

    def __contains__(self, name: object) -> bool:
        return name in self._given or name in self._defaults

    def __iter__(self) -> Iterator[str]:
        return iter({*self._given, *self._defaults})

    def __len__(self) -> int:
        return len({*self._given, *self._defaults})


class Library:
    """A model's nodes and functions, and the definitions of the operators that they use."""

    def __init__(self, meta_graph: Any) -> None:
        graph = meta_graph.graph_def
        self._op_defs = {op.name: op for op in meta_graph.meta_info_def.stripped_op_list.op}
        self._protos = {function.signature.name: function for function in graph.library.function}
        self._functions: dict[str, Graph] = {}
        self.nodes = self._convert_nodes(graph.node, Endpoint.parse)
        self.node_count = len(graph.node) + sum(len(f.node_def) + 1 for f in self._protos.values())

    def is_stateless(self, op: str) -> bool:
        """Whether the model's list of operators says that `op` is a pure function."""
        if (op_def := self._op_defs.get(op)) is None:
            return False
        return not op_def.is_stateful and not any(x.is_ref for x in op_def.input_arg)

    def takes_state(self, op: str) -> bool:
        """Whether the model's list of operators says that `op` takes a variable or a table."""
        inputs = self._op_defs[op].input_arg if op in self._op_defs else ()
        return any(x.is_ref or x.type == protos.RESOURCE for x in inputs)

    def function(self, name: str) -> Graph:
        if name not in self._functions:
            if name not in self._protos:
                raise RuleError(f"the function {name!r} does not exist")
            self._functions[name] = self._convert_function(self._protos[name])
        return self._functions[name]

    def _convert_nodes(self, node_protos: Iterable[Any], parse_input: Any) -> dict[str, NodeDef]:
        nodes: dict[str, NodeDef] = {}
        for proto in node_protos:
            if proto.name in nodes:
                raise RuleError(f"two nodes are named {proto.name!r}")
            inputs = [parse_input(name) for name in proto.input if not name.startswith("^")]
            controls = [name[1:] for name in proto.input if name.startswith("^")]
            if proto.op in self._protos:  # An old way to call a function.
                op, attributes = "PartitionedCall", _Attributes(self, _call_of(proto))
            else:
                op, attributes = proto.op, _Attributes(self, proto)
            nodes[proto.name] = NodeDef(proto.name, op, inputs, controls, attributes)
        return nodes

    def _convert_function(self, proto: Any) -> Graph:
        signature, by_name = proto.signature, {node.name: node for node in proto.node_def}

        def parse_input(name: str) -> Endpoint:
            """Parse "parameter", or "node:output:1", whose output may be a list of tensors."""
            node, *rest = name.split(":")
            if node not in by_name or not rest:
                return Endpoint(node)
            return Endpoint(node, self._output_offset(by_name[node], rest[0]) + int(rest[-1]))

        nodes = self._convert_nodes(proto.node_def, parse_input)
        targets = sorted(proto.control_ret.values())
        if signature.is_stateful and not targets:  # Old functions do not list their effects.
            targets = [
                node.name
                for node in nodes.values()
                if node.op in self._op_defs and not self.is_stateless(node.op)
            ]
        return Graph(
            f"the function {signature.name!r}",
            nodes,
            params=[Endpoint(argument.name) for argument in signature.input_arg],
            results=[parse_input(proto.ret[result.name]) for result in signature.output_arg],
            targets=targets,
        )

    def _output_offset(self, node: Any, output: str) -> int:
        """The number of tensors that `node` gives before its output named `output`."""
        if node.op in self._protos:
            op_def = self._protos[node.op].signature
        elif not op_definitions.is_defined(node.op):
            return 0  # It is not supported, so its outputs need not be told apart.
        elif not (op_def := op_definitions.definition(node.op)).output_arg:
            return 0  # It has only one.
        offset, attributes = 0, _Attributes(self, node)
        for argument in op_def.output_arg:
            if argument.name == output:
                return offset
            if argument.number_attr:
                offset += attributes[argument.number_attr]
            elif argument.type_list_attr:
                offset += len(node.attr[argument.type_list_attr].list.type)
            else:
                offset += 1
        raise RuleError(f"the node {node.name!r} has no output {output!r}")


def _call_of(proto: Any) -> Any:
    """A `PartitionedCall` node of the function that the node `proto` names as its operator."""
    call = type(proto)(op="PartitionedCall")
    call.attr["f"].func.name = proto.op
    return call
