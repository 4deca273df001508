"""Finds the keys of a model's map inputs, and of its outputs that are sequences of maps.

A map is a row of a matrix inside a program, and only a `Port` has its keys. An output's keys are
ZipMap's labels. An input's are all those that its readers, DictVectorizer and CastMap, ask for.
No other operator but Identity takes a map, so the keys can be found before any node is translated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import onnx

from mlrt.frontends.onnx.topological_sort import subgraphs
from mlrt.frontends.onnx.type_protos import decode_name, dtype_of
from mlrt.ir.graph import Keys
from mlrt_ops.core.dims import UNKNOWN
from mlrt_ops.core.types import RuleError, TensorType

ML_DOMAIN = "ai.onnx.ml"
_READERS = ("DictVectorizer", "CastMap")
_MAX_SPARSE_KEYS = 1 << 20  # CastMap states only their number, but the port lists each.


@attrs.define
class MapPorts:
    """The maps of one model, by the names of their values."""

    keys: dict[str, Keys] = attrs.Factory(dict)
    input_types: dict[str, TensorType] = attrs.Factory(dict)
    # By a reader's output: the columns that it reads, or None if that is all of them, in order.
    _columns: dict[str, list[int] | None] = attrs.Factory(dict)

    def columns_read_for(self, output: str) -> list[int] | None:
        if output not in self._columns:
            raise RuleError("its input must be a map that is an input of the model")
        return self._columns[output]

    def add_input(self, info: onnx.ValueInfoProto, readers: Iterable[onnx.NodeProto]) -> None:
        name, declared = decode_name(info.name), info.type.map_type
        wanted = {node.output[0]: _listed_keys(node) for node in readers if node.output}
        keys: Any = tuple(dict.fromkeys(key for listed in wanted.values() for key in listed))
        if keys and not all(wanted.values()):
            raise RuleError(f"input {name!r} is read both by key and by a dense CastMap")
        key_type = str if declared.key_type == onnx.TensorProto.STRING else int
        if not all(isinstance(key, key_type) for key in keys):
            raise RuleError(f"input {name!r} has keys of another type than its vocabulary")
        if not declared.value_type.HasField("tensor_type"):
            raise RuleError(f"input {name!r} is a map whose values are not numbers or strings")
        element = dtype_of(declared.value_type.tensor_type.elem_type)
        self.keys[name] = keys
        self.input_types[name] = TensorType(element, (UNKNOWN, len(keys) or UNKNOWN))
        positions = {key: position for position, key in enumerate(keys)}
        for output, listed in wanted.items():
            self._columns[output] = None if listed == keys else [positions[key] for key in listed]


def find_maps(model: onnx.ModelProto) -> MapPorts:
    """Analyse a model's maps. Raises `RuleError` if it uses one in a way that a matrix cannot."""
    graph, ports = model.graph, MapPorts()
    inputs = [info for info in graph.input if info.type.HasField("map_type")]
    is_ml = any(entry.domain == ML_DOMAIN for entry in model.opset_import)
    if not (inputs or is_ml):
        return ports
    inner = [node for outer in graph.node for node in _nested(subgraphs(outer))]
    if any(map(_is_zip_map, (*inner, *_nested(model.functions)))):
        raise RuleError("ZipMap is supported only in a model's main graph")
    users: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in (*graph.node, *inner):
        for name in node.input:
            users[name].append(node)
    for info in inputs:
        aliases, readers = _follow(info.name, users, _READERS)
        ports.add_input(info, readers)
        if any(output.name in aliases for output in graph.output):
            raise RuleError(f"input {decode_name(info.name)!r} is a map, and cannot be an output")
    for node in filter(_is_zip_map, graph.node):
        for name in _follow(node.output[0], users, ())[0] if node.output else ():
            ports.keys[decode_name(name)] = _listed_keys(node)
    return ports


def _is_zip_map(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (ML_DOMAIN, "ZipMap")


def _nested(bodies: Iterable[Any]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of some graphs or functions, and those of all their subgraphs."""
    for body in bodies:
        for node in body.node:
            yield node
            yield from _nested(subgraphs(node))


def _follow(
    name: str, users: dict[str, list[onnx.NodeProto]], allowed: Iterable[str]
) -> tuple[set[str], list[onnx.NodeProto]]:
    """A map's names, through any Identity nodes; and its other users, which must be `allowed`."""
    aliases, pending, readers = {name}, [name], []
    while pending:
        for node in users.get(pending.pop(), ()):
            if node.op_type == "Identity":
                pending += set(node.output) - aliases
                aliases.update(node.output)
            elif node.domain == ML_DOMAIN and node.op_type in allowed:
                readers.append(node)
            else:
                raise RuleError(
                    f"{decode_name(node.op_type)} cannot take {decode_name(name)!r}, "
                    "which holds maps"
                )
    return aliases, readers


def _listed_keys(node: onnx.NodeProto) -> Keys:
    """The keys that a node names, in order. A dense CastMap names none."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type == "CastMap":
        if "map_form" not in attributes or attributes["map_form"].s != b"SPARSE":
            return ()
        count = attributes["max_map"].i if "max_map" in attributes else 1
        if not 0 < count <= _MAX_SPARSE_KEYS:
            raise RuleError(f"CastMap's max_map must be between 1 and {_MAX_SPARSE_KEYS:,}")
        return tuple(range(count))
    strings = tuple(decode_name(key) for listed in attributes.values() for key in listed.strings)
    return strings or tuple(key for listed in attributes.values() for key in listed.ints)
