"""Cuts a graph down to what some of its tensors need, for the `outputs` option of `mlrt.load`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx

from mlrt.frontends.onnx.topological_sort import dependencies, subgraphs
from mlrt.frontends.onnx.type_protos import decode_name
from mlrt.frontends.output_selection import OutputSelection


def select_outputs(graph: onnx.GraphProto, outputs: OutputSelection) -> None:
    """Make the selected tensors the graph's outputs, and delete what they do not need.

    All the inputs stay, with their defaults, so that the cut model is called as the whole one is.
    """
    producers = {
        name: index for index, node in enumerate(graph.node) for name in filter(None, node.output)
    }
    sources = [info.name for info in (*graph.initializer, *graph.input)]
    sources += [sparse.values.name for sparse in graph.sparse_initializer]
    tensors = [name for name in (*sources, *producers) if isinstance(name, str)]  # Valid UTF-8.
    outputs.check_names(dict.fromkeys(tensors), dict(_hints(graph)))

    needed, pending = set(outputs.names), list(outputs.names)
    visited: set[int] = set()
    while pending:
        if (index := producers.get(pending.pop())) is not None and index not in visited:
            visited.add(index)
            names = set(dependencies(graph.node[index])) - needed
            needed |= names
            pending += names
    _keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    needed.update(info.name for info in graph.input)
    _keep(graph.initializer, lambda tensor: tensor.name in needed)
    _keep(graph.sparse_initializer, lambda sparse: sparse.values.name in needed)
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.names)


def _keep(field: Any, is_needed: Callable[[Any], bool]) -> None:
    """Filter a repeated field in place. Deleting items one by one would take quadratic time."""
    count = sum(map(is_needed, field))
    field.sort(key=lambda item: not is_needed(item))
    del field[count:]


def _hints(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """Yield the names that a viewer shows but that are not the graph's tensors, with advice."""
    for node in graph.node:
        for name in _inner_tensors(subgraphs(node)):
            owner = f"{decode_name(node.op_type)} node {decode_name(node.name)!r}"
            yield name, f"it is inside the {owner}, and only the main graph's can be outputs"
        if node.name:
            names = ", ".join(repr(decode_name(name)) for name in node.output if name)
            yield node.name, f"that is a node, which computes {names}"


def _inner_tensors(graphs: Iterable[onnx.GraphProto]) -> Iterator[str]:
    for graph in graphs:
        for node in graph.node:
            yield from node.output
            yield from _inner_tensors(subgraphs(node))
