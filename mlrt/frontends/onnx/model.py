"""Reads a model's graph, and runs the translators over its nodes."""

from __future__ import annotations

import functools
import heapq
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import onnx
from google.protobuf.message import DecodeError

from mlrt.errors import ProgramError
from mlrt.frontends.onnx import registry, tensors
from mlrt.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, Node
from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, Function, Location, Module, Port, Signature, Value
from mlrt.ir.verify import verify
from mlrt_ops import dims, types
from mlrt_ops.dims import UNKNOWN, Dim
from mlrt_ops.types import RuleError, TensorType, Type, UnrankedType

_STANDARD = ("", "ai.onnx")
_signature_of = functools.cache(inspect.signature)


def load(path: Path) -> Module:
    place = Location(path.name)
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise place.error("not an ONNX model, or a truncated one: it does not parse") from None
    if not model.HasField("graph") or not model.graph.output:
        raise place.error("not an ONNX model, or a truncated one: it has no graph with outputs")
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if not model.opset_import:
        raise place.error("the model names no opset; it may be truncated")
    opset = max(opsets, default=NEWEST_OPSET)
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise place.error(f"its opset is {opset}; mlrt reads {OLDEST_OPSET} to {NEWEST_OPSET}")
    if missing := Counter(_unsupported(model.graph, opset)):
        listed = (f"{name} ({n} node{'s' * (n > 1)})" for name, n in sorted(missing.items()))
        raise place.error(f"unsupported operators at opset {opset}: {', '.join(listed)}")
    module = Module({ENTRY: _Importer(path, opset).function(model.graph)})
    verify(module)
    return module


def _text(name: str | bytes) -> str:
    """Protobuf gives bytes for a string field that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _unsupported(graph: onnx.GraphProto, opset: int) -> Iterator[str]:
    for node in graph.node:
        if node.domain not in _STANDARD:
            yield f"{_text(node.domain)}.{_text(node.op_type)}"
        elif registry.translator_for(node.op_type, opset) is None:
            yield _text(node.op_type)
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _unsupported(subgraph, opset)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    name = _text(dim.dim_param)
    # Exporters also use these words for "any size", on dimensions that are not equal.
    placeholder = name.startswith("?") or name.lower() in ("", "none", "-1", "unk", "dynamic", "*")
    return UNKNOWN if placeholder else dims.symbol(name)


def _declared(info: onnx.ValueInfoProto) -> Type:
    if not info.type.HasField("tensor_type"):
        raise RuleError(
            f"it is of kind {info.type.WhichOneof('value')}; only tensors are supported"
        )
    tensor = info.type.tensor_type
    dtype = tensors.dtype_of(tensor.elem_type)
    if not tensor.HasField("shape"):
        return UnrankedType(dtype)
    return TensorType(dtype, tuple(map(_dimension, tensor.shape.dim)))


class _Importer:
    def __init__(self, path: Path, opset: int) -> None:
        self._path, self._opset = path, opset
        self._values: dict[str, Value] = {}

    def _place(self, name: str) -> Location:
        return Location(self._path.name, node=_text(name))

    def function(self, graph: onnx.GraphProto) -> Function:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        # Old models list their weights as inputs too.
        inputs = [info for info in graph.input if info.name not in stored]
        name = ""
        try:
            params = [Port(_text(name := info.name), _declared(info)) for info in inputs]
            builder = Builder(
                Signature(ENTRY, tuple(params), (), self._place(""), exported=True), {}
            )
            self._values = {info.name: v for info, v in zip(inputs, builder.params, strict=True)}
            for name, tensor in stored.items():
                self._values[name] = builder.constant(self._tensor(tensor), self._place(name))
        except RuleError as error:
            raise self._place(name).error(str(error)) from None
        for node in self._in_order(graph):
            self._translate(builder, node)
        # Declared output shapes are often stale, so inferred ones stand in for them.
        returns, results = [], []
        for info in graph.output:
            if info.name not in self._values:
                raise self._place("").error(f"nothing computes output {info.name!r}")
            returns.append(self._values[info.name])
            results.append(Port(_text(info.name), types.public(returns[-1].type)))
        builder.signature = attrs.evolve(builder.signature, results=tuple(results))
        return builder.finish(returns, self._place(""))

    def _node_place(self, node: onnx.NodeProto) -> Location:
        return self._place(node.name or f"{node.op_type} -> {next(iter(node.output), '')}")

    def _in_order(self, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        """As written, except that producers come first: some tools leave nodes unsorted."""
        nodes = list(graph.node)
        made = set(self._values)
        for node in nodes:
            for name in filter(None, node.output):
                if name in made:
                    raise self._node_place(node).error(f"value {name!r} is defined twice")
                made.add(name)
        waiting: defaultdict[str, list[int]] = defaultdict(list)
        lacks = [0] * len(nodes)
        for index, node in enumerate(nodes):
            for name in filter(None, node.input):
                if name not in made:
                    raise self._node_place(node).error(f"nothing computes its input {name!r}")
                if name not in self._values:
                    waiting[name].append(index)
                    lacks[index] += 1
        ready = [index for index, count in enumerate(lacks) if not count]
        while ready:
            yield (node := nodes[heapq.heappop(ready)])
            for index in (index for name in node.output for index in waiting.pop(name, ())):
                lacks[index] -= 1
                if not lacks[index]:
                    heapq.heappush(ready, index)
        for node, count in zip(nodes, lacks, strict=True):
            if count:
                raise self._node_place(node).error(
                    "the graph has a cycle, which this node waits for"
                )

    def _tensor(self, tensor: Any) -> Any:
        sparse = isinstance(tensor, onnx.SparseTensorProto)
        return (tensors.read_sparse if sparse else tensors.read_tensor)(tensor, self._path)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._attribute(item) for item in value]
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    def _translate(self, builder: Builder, node: onnx.NodeProto) -> None:
        translator = registry.translator_for(node.op_type, self._opset)
        assert translator is not None
        place = self._node_place(node)
        inputs = [self._values[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            given = {
                a.name: self._attribute(onnx.helper.get_attribute_value(a)) for a in node.attribute
            }
            signature = _signature_of(translator)
            for name, value in signature.bind(None, *inputs, **given).arguments.items():
                if (
                    value is None
                    and name != "node"
                    and signature.parameters[name].default is not None
                ):
                    raise RuleError(f"its input {name!r} is required")
            results = translator(Node(builder, place, node.output), *inputs, **given)
        except ProgramError:
            raise
        except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
            # Attributes of the wrong kind show up as any of these.
            raise place.error(f"{node.op_type}: {error}") from error
        values = [results] if isinstance(results, Value) else results
        if any(node.output[len(values) :]):
            raise place.error(f"{node.op_type} gives {len(values)} outputs, not {len(node.output)}")
        self._values.update(zip(node.output, values, strict=False))
