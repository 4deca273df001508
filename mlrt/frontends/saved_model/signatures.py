"""Turns a model's signatures and initialisers into graphs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from mlrt.frontends.saved_model import protos
from mlrt.frontends.saved_model.graph import Endpoint, Graph, NodeDef

DEFAULT_KEY = "serving_default"
_INITIALIZER_KEY = "__saved_model_init_op"
_INTERNAL_PREFIX = "__saved_model_"
_INITIALIZER_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")


@attrs.frozen
class SignatureDef:
    """A way to call the model. Its inputs and outputs are `TensorInfo`s, by name."""

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]

    def graph(self, nodes: Mapping[str, NodeDef], also_fed: Sequence[str]) -> Graph:
        """The graph whose parameters are the inputs, and then the tensors `also_fed`."""
        params = [*(info.name for info in self.inputs.values()), *also_fed]
        results = [Endpoint.parse(info.name) for info in self.outputs.values()]
        return Graph("the graph", nodes, list(map(Endpoint.parse, params)), results)


def list_signatures(meta_graph: Any) -> dict[str, SignatureDef]:
    """The model's signatures by key, with the default one first."""
    keys = sorted(meta_graph.signature_def, key=lambda key: (key != DEFAULT_KEY, key))
    protos_by_key = {key: meta_graph.signature_def[key] for key in keys}
    return {
        key: SignatureDef(dict(_flatten(proto.inputs)), dict(_flatten(proto.outputs)))
        for key, proto in protos_by_key.items()
        if key and not key.startswith(_INTERNAL_PREFIX)
    }


def _natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts "output_2" before "output_10"."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def _flatten(infos: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dense tensor with its name. A sparse or ragged tensor gives several."""
    for name in sorted(infos, key=_natural_order):
        info = infos[name]
        if info.HasField("composite_tensor"):
            parts = enumerate(info.composite_tensor.components)
            yield from ((f"{name}/{index}", part) for index, part in parts)
        elif info.HasField("coo_sparse"):
            yield from _sparse_parts(name, info)
        else:
            yield name, info


def _sparse_parts(name: str, info: Any) -> Iterator[tuple[str, Any]]:
    for part, rank in (("indices", 2), ("values", 1), ("dense_shape", 1)):
        dense = type(info)(
            name=getattr(info.coo_sparse, f"{part}_tensor_name"),
            dtype=info.dtype if part == "values" else "DT_INT64",
            tensor_shape={"dim": [{"size": -1}] * rank},
        )
        if part != "values" and not info.tensor_shape.unknown_rank:
            dense.tensor_shape.dim[-1].size = len(info.tensor_shape.dim)
        yield f"{name}/{part}", dense


def declared_type(info: Any) -> Any:
    shape = protos.decode_shape(info.tensor_shape)
    return protos.tensor_type(protos.decode_dtype(info.dtype), shape)


def initializer_nodes(meta_graph: Any) -> list[str]:
    """The nodes that TensorFlow runs after it has restored the variables, to fill tables."""
    if _INITIALIZER_KEY in meta_graph.signature_def:
        names = [info.name for info in meta_graph.signature_def[_INITIALIZER_KEY].outputs.values()]
    else:
        collections = (meta_graph.collection_def[key] for key in _INITIALIZER_COLLECTIONS)
        names = next((x.node_list.value for x in collections if x.node_list.value), [])
    return [Endpoint.parse(name).node for name in names]
