"""Sorts a graph's nodes so that producers come first, since some tools leave them unsorted."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import onnx

from mlrt.ir.graph import Location


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs among a node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def sort_nodes(
    nodes: Sequence[onnx.NodeProto],
    graph_inputs: Iterable[str],
    outer_names: Container[str],
    locate: Callable[[onnx.NodeProto], Location],
) -> Iterator[onnx.NodeProto]:
    """Yield the nodes in their written order, except that each waits for its producers.

    `graph_inputs` includes initializers. A node may shadow one of `outer_names`, but not one of
    those. Raises `ProgramError` for a value that is undefined or defined twice, and for a cycle.
    """
    graph_inputs = set(graph_inputs)
    node_outputs = _collect_outputs(nodes, graph_inputs, locate)
    consumers: defaultdict[str, list[int]] = defaultdict(list)
    pending_inputs = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in dependencies(node):
            if name in node_outputs:
                consumers[name].append(index)
                pending_inputs[index] += 1
            elif name not in graph_inputs and name not in outer_names:
                raise locate(node).error(f"nothing computes its input {name!r}")
    ready = [index for index, count in enumerate(pending_inputs) if not count]  # A heap.
    while ready:
        node = nodes[heapq.heappop(ready)]
        yield node
        for name in node.output:
            for index in consumers.pop(name, ()):
                pending_inputs[index] -= 1
                if not pending_inputs[index]:
                    heapq.heappush(ready, index)
    for node, count in zip(nodes, pending_inputs, strict=True):
        if count:
            raise locate(node).error("the graph has a cycle, which this node waits for")


def _collect_outputs(
    nodes: Sequence[onnx.NodeProto],
    graph_inputs: Container[str],
    locate: Callable[[onnx.NodeProto], Location],
) -> set[str]:
    """The names of all the nodes' outputs. Raises for a name that is defined twice."""
    outputs: set[str] = set()
    for node in nodes:
        for name in filter(None, node.output):
            if name in outputs or name in graph_inputs:
                raise locate(node).error(f"value {name!r} is defined twice")
            outputs.add(name)
    return outputs


def dependencies(node: onnx.NodeProto) -> Iterator[str]:
    """The names of a node's inputs, and of the outer values that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        local_names = {item.name for item in (*graph.input, *graph.initializer)}
        local_names.update(sparse.values.name for sparse in graph.sparse_initializer)
        local_names.update(name for inner in graph.node for name in inner.output)
        uses = [name for inner in graph.node for name in dependencies(inner)]
        uses += [info.name for info in graph.output]
        yield from (name for name in dict.fromkeys(uses) if name not in local_names)
