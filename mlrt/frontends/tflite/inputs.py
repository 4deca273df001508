"""Decides the types of the tensors that callers give: as declared, resized, or of any rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlrt.errors import InputError, printable
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.tflite import tensors
from mlrt.frontends.tflite.records import Model, SignatureDef, Subgraph
from mlrt_ops.core.types import RuleError, Type, UnrankedType


def input_types(
    model: Model, entries: Sequence[SignatureDef], shapes: InputShapes
) -> list[Mapping[int, Type]]:
    """The types, by tensor, of the inputs of one subgraph's entries: two readings if unclear.

    An empty shape means a scalar if `has_rank` is set, and otherwise any rank. But a file that
    never sets it may be older than that field, and then the shape could mean either.
    """
    graph = model.subgraphs[entries[0].subgraph]
    ports = [port for entry in entries for port in entry.inputs]
    declared: dict[int, Type] = {}
    resized: dict[int, Type] = {}
    for name, index in ports:
        if index not in graph.inputs:
            continue  # The signature is refused when it is exported.
        try:
            declared[index] = tensors.declared_type(graph.tensors[index])
        except RuleError as error:
            raise RuleError(f"input {name!r}: {error}") from None
        if name in shapes.by_name:
            type = shapes.input_type(name, declared[index])
            if resized.setdefault(index, type) != type:
                same = " and ".join(dict.fromkeys(repr(n) for n, i in ports if i == index))
                raise InputError(printable(f"shapes: {same} are one input, but have two shapes"))
    unranked: dict[int, Type] = {
        index: UnrankedType(tensors.dtype_of(tensor))
        for index in declared.keys() - resized.keys()
        if not (tensor := graph.tensors[index]).shape_signature and not tensor.has_rank
    }
    if any(tensor.has_rank for each in model.subgraphs for tensor in each.tensors):
        return [declared | resized | unranked]
    return [declared | resized, *[declared | resized | unranked] * bool(unranked)]


def only_scalars_fit(graph: Subgraph, types: Mapping[int, Type]) -> bool:
    """Whether every operator that reads an unranked input gives results of one fixed shape.

    Then the converter knew what those inputs were, and they were scalars.
    """
    unranked = {index for index, type in types.items() if isinstance(type, UnrankedType)}
    shapes = (
        graph.tensors[index].shape_signature
        for operator in graph.operators
        if unranked.intersection(operator.inputs)
        for index in operator.outputs
    )
    return all(shape and -1 not in shape for shape in shapes)
