"""Puts a graph's nodes in an order that can run: some tools leave them unsorted."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import onnx

from mlrt.ir.graph import Location


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _needs(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {item.name for item in (*graph.input, *graph.initializer)}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in _needs(inner)]
        used += [info.name for info in graph.output]
        yield from (name for name in dict.fromkeys(used) if name not in own)


def in_order(
    nodes: Sequence[onnx.NodeProto],
    given: Iterable[str],
    outside: Container[str],
    place: Callable[[onnx.NodeProto], Location],
) -> Iterator[onnx.NodeProto]:
    """As written, except that producers come first."""
    given, made = set(given), set[str]()
    for node in nodes:
        for name in filter(None, node.output):
            if name in made or name in given:
                raise place(node).error(f"value {name!r} is defined twice")
            made.add(name)
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    lacks = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in _needs(node):
            if name in made:
                waiting[name].append(index)
                lacks[index] += 1
            elif name not in given and name not in outside:
                raise place(node).error(f"nothing computes its input {name!r}")
    ready = [index for index, count in enumerate(lacks) if not count]
    while ready:
        yield (node := nodes[heapq.heappop(ready)])
        for index in (index for name in node.output for index in waiting.pop(name, ())):
            lacks[index] -= 1
            if not lacks[index]:
                heapq.heappush(ready, index)
    for node, count in zip(nodes, lacks, strict=True):
        if count:
            raise place(node).error("the graph has a cycle, which this node waits for")
