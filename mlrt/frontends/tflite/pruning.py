"""Cuts a model down to what some of its tensors need, for the `outputs` option of `mlrt.load`.

An operator stays if a selected tensor depends on it, in this call or, through a variable, in a
later one. So a stateful model that is cut gives the same sequence of values as the whole one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import attrs

from mlrt.frontends.output_selection import OutputSelection, selection_error
from mlrt.frontends.tflite.schema import Model, Operator, SignatureDef, Subgraph

_HANDLES = ("VAR_HANDLE", "HASHTABLE")
_WRITERS = ("ASSIGN_VARIABLE", "HASHTABLE_IMPORT")


def select_outputs(
    model: Model, entries: Sequence[SignatureDef], outputs: OutputSelection
) -> tuple[Model, list[SignatureDef]]:
    """Return the cut model, and those of its entry points that have all the selected tensors.

    Every input stays, so that the cut model is called as the whole one is.
    """
    names = {entry.subgraph: _tensors_by_name(model, entry.subgraph) for entry in entries}
    outputs.check_names(
        dict.fromkeys(name for by_name in names.values() for name in by_name),
        {
            tensor.name: "it is inside a branch or a loop, whose tensors cannot be outputs"
            for graph in model.subgraphs
            for tensor in graph.tensors
        },
    )
    ports = {
        index: [(name, _only_tensor(name, by_name[name])) for name in outputs.names]
        for index, by_name in names.items()
        if by_name.keys() >= set(outputs.names)
    }
    if not ports:
        raise selection_error("no one signature has all of these tensors")
    graphs = list(model.subgraphs)
    for index, selected in ports.items():
        graphs[index] = _cut(model, graphs[index], [tensor for _, tensor in selected])
    used = _reachable(graphs, ports)
    graphs = [x if i in used else attrs.evolve(x, operators=()) for i, x in enumerate(graphs)]
    kept = [attrs.evolve(x, outputs=ports[x.subgraph]) for x in entries if x.subgraph in ports]
    return attrs.evolve(model, subgraphs=graphs), kept


def _tensors_by_name(model: Model, index: int) -> dict[str, list[int]]:
    """The tensors of a subgraph that have each name. A signature's name for one comes first."""
    graph = model.subgraphs[index]
    by_name: defaultdict[str, list[int]] = defaultdict(list)
    for number, tensor in enumerate(graph.tensors):
        if tensor.name:
            by_name[tensor.name].append(number)
    signatures = [signature for signature in model.signatures if signature.subgraph == index]
    ports = [port for signature in signatures for port in (*signature.inputs, *signature.outputs)]
    return by_name | {name: [number] for name, number in ports if 0 <= number < len(graph.tensors)}


def _only_tensor(name: str, tensors: Sequence[int]) -> int:
    if len(tensors) > 1:
        raise selection_error(f"{len(tensors)} tensors are named {name!r}")
    return tensors[0]


def _cut(model: Model, graph: Subgraph, outputs: Sequence[int]) -> Subgraph:
    """`graph` with these outputs, and only the operators that they need."""
    handles = {i: _resource(x) for x in graph.operators if x.name in _HANDLES for i in x.outputs}
    # A key is a tensor's index, or a resource's identity.
    writers: defaultdict[Hashable, list[int]] = defaultdict(list)
    reads: list[list[Hashable]] = []
    for number, op in enumerate(graph.operators):
        resources, writes_them = _resources_used(model, op, handles)
        states = [i for i in op.inputs if i >= 0 and graph.tensors[i].is_variable]
        for key in (*op.outputs, *states, *(resources if writes_them else ())):
            writers[key].append(number)
        reads.append([*op.inputs, *resources])
    kept: set[int] = set()
    pending: list[Hashable] = [*outputs]
    while pending:
        for number in set(writers.pop(pending.pop(), ())) - kept:
            kept.add(number)
            pending += reads[number]
    operators = [graph.operators[number] for number in sorted(kept)]
    return attrs.evolve(graph, outputs=outputs, operators=operators)


def _resources_used(
    model: Model, op: Operator, handles: Mapping[int, Hashable]
) -> tuple[list[Hashable], bool]:
    """The resources that an operator and its subgraphs use, and whether they write to any."""
    callees = [model.subgraphs[i] for i in _reachable(model.subgraphs, _callees(op))]
    ops = [op, *(inner for callee in callees for inner in callee.operators)]
    resources = [handles[i] for i in op.inputs if i in handles]
    resources += [_resource(inner) for inner in ops if inner.name in _HANDLES]
    return resources, any(inner.name in _WRITERS for inner in ops)


def _resource(handle: Operator) -> Hashable:
    """What identifies the variable or the table that an operator gives a handle to."""
    return tuple(handle.options.get(key) or "" for key in ("container", "shared_name", "table_id"))


def _callees(op: Operator) -> list[int]:
    return [index for name, index in op.options.items() if name.endswith("subgraph_index")]


def _reachable(graphs: Sequence[Subgraph], roots: Iterable[int]) -> set[int]:
    """The indices of the subgraphs `roots`, and of those that they run, directly or not."""
    reached: set[int] = set()
    pending = list(roots)
    while pending:
        if (index := pending.pop()) not in reached and 0 <= index < len(graphs):
            reached.add(index)
            pending += [callee for op in graphs[index].operators for callee in _callees(op)]
    return reached
