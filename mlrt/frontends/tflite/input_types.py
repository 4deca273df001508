"""Decides the types of a model's inputs: as declared, resized by the user, or unranked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlrt.errors import InputError, escape_controls
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.tflite.schema import Model, SignatureDef, Subgraph
from mlrt.frontends.tflite.tensor_types import declared_dtype, declared_type
from mlrt_ops.core.types import RuleError, Type, UnrankedType


def candidate_input_types(
    model: Model, entries: Sequence[SignatureDef], shapes: InputShapes
) -> list[Mapping[int, Type]]:
    """Return the possible input types, by tensor index, of the subgraph that `entries` all run.

    The caller exports an overload for each candidate that imports without error. (It skips an
    unranked candidate that `unranked_inputs_are_scalars` shows to be needless.)

    An empty shape means a scalar if `has_rank` is set, and otherwise any rank. But a file that
    never sets `has_rank` may predate that field, and then the shape could mean either. In that
    case there are two candidates: first with scalars, then with unranked tensors.
    """
    graph = model.subgraphs[entries[0].subgraph]
    ports = [port for entry in entries for port in entry.inputs]
    declared, resized = _declared_and_resized_types(graph, ports, shapes)
    ranked = declared | resized
    unranked: dict[int, Type] = {
        index: UnrankedType(declared_dtype(tensor))
        for index in declared.keys() - resized.keys()
        if not (tensor := graph.tensors[index]).shape_signature and not tensor.has_rank
    }
    if not unranked:
        return [ranked]
    if any(tensor.has_rank for subgraph in model.subgraphs for tensor in subgraph.tensors):
        return [ranked | unranked]
    return [ranked, ranked | unranked]


def _declared_and_resized_types(
    graph: Subgraph, ports: Sequence[tuple[str, int]], shapes: InputShapes
) -> tuple[dict[int, Type], dict[int, Type]]:
    """The declared type of every input, and the new type of those that `shapes` names."""
    declared: dict[int, Type] = {}
    resized: dict[int, Type] = {}
    for name, index in ports:
        if index not in graph.inputs:
            continue  # The signature is rejected when it is exported.
        try:
            declared[index] = declared_type(graph.tensors[index])
        except RuleError as error:
            raise RuleError(f"input {name!r}: {error}") from None
        if name in shapes.by_name:
            type = shapes.input_type(name, declared[index])
            if resized.setdefault(index, type) != type:
                names = " and ".join(dict.fromkeys(repr(n) for n, i in ports if i == index))
                raise InputError(
                    escape_controls(f"shapes: {names} are one input, but have two shapes")
                )
    return declared, resized


def unranked_inputs_are_scalars(graph: Subgraph, types: Mapping[int, Type]) -> bool:
    """Whether every operator that reads an unranked input has results of static shape.

    If so, the converter knew the shapes of those inputs, and their empty shapes mean scalars.
    """
    unranked = {index for index, type in types.items() if isinstance(type, UnrankedType)}
    shapes = (
        graph.tensors[index].shape_signature
        for operator in graph.operators
        if unranked.intersection(operator.inputs)
        for index in operator.outputs
    )
    return all(shape and -1 not in shape for shape in shapes)
