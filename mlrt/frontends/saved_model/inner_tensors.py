"""The `outputs` option of `mlrt.load`, for a SavedModel.

A tensor of the main graph has TensorFlow's name for it: "dense/Relu" or "split:1". One inside a
called function has the names of the calling nodes before that, each followed by a slash, unless
its own name is unique. Tensors inside loops and branches cannot be chosen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.saved_model.context import ImportContext
from mlrt.frontends.saved_model.graph import Endpoint, Graph
from mlrt.frontends.saved_model.pruning import CALLS


def select_outputs(context: ImportContext, graph: Graph, outputs: OutputSelection) -> Graph:
    """Return a signature's graph with the tensors that `outputs` names as its results."""
    context.pruner.plan(graph, range(len(graph.results)))  # Refuses functions with a cycle.
    paths: list[tuple[str, ...]] = [(name,) for name in graph.nodes]
    paths += (path for path in _node_paths(context, graph) if len(path) > 1)
    counts = Counter(path[-1] for path in paths)
    listed = {path[-1] if counts[path[-1]] == 1 else "/".join(path): path for path in paths}
    by_name = {"/".join(path): path for path in paths} | listed
    tensors = [Endpoint.parse(name) for name in outputs.names]
    OutputSelection(tuple(x.node for x in tensors if x.node not in by_name)).check_names(listed)
    graph = attrs.evolve(graph, results=[])
    for tensor in tensors:
        graph = _with_result(graph, by_name[tensor.node], tensor.output)
    return graph


def _node_paths(context: ImportContext, graph: Graph) -> Iterator[tuple[str, ...]]:
    """Yield the name of each node that the graph runs, after those of the calls that lead to it."""
    for name, node in graph.reachable_nodes().items():
        context.charge(1)
        yield (name,)
        if node.op in CALLS:
            yield from ((name, *path) for path in _node_paths(context, node.attributes["f"]))


def _with_result(graph: Graph, path: Sequence[str], output: int) -> Graph:
    """`graph` with one more result, which each call on `path` passes out."""
    name, *inner = path
    if inner:
        call = graph.nodes[name]
        callee = _with_result(call.attributes["f"], inner, output)
        nodes = {**graph.nodes, name: attrs.evolve(call, attributes={"f": callee})}
        graph, output = attrs.evolve(graph, nodes=nodes), len(callee.results) - 1
    return attrs.evolve(graph, results=[*graph.results, Endpoint(name, output)])
