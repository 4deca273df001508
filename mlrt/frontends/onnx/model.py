"""From a model to a module: its checks, its inputs and its outputs."""

from __future__ import annotations

import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import attrs
import onnx
from google.protobuf.message import DecodeError

from mlrt import files
from mlrt.errors import ProgramError
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.onnx import control_flow, lazy_parser, tensors
from mlrt.frontends.onnx.definitions import opsets_of
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt.frontends.onnx.importer import Importer
from mlrt.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET, Node
from mlrt.frontends.onnx.scope import Functions, Mismatch, Scope
from mlrt.frontends.onnx.tensors import text
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.graph import ENTRY, Location, Module, Value
from mlrt.ir.labels import Labeller
from mlrt.ir.verify import verify
from mlrt_ops.core import types
from mlrt_ops.core.types import OptionalType, RuleError

# Before this IR version every initializer had to be listed as an input, which meant nothing.
_DEFAULTS_SINCE = 4
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x93NUMPY": "a NumPy array",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
}
_IDENTIFIERS = {b"TFL3": "a TFLite model", b"ORTM": "in onnxruntime's own .ort format"}
_LARGE_BYTES = 1 << 24


def load(
    path: Path,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
    mmap: bool = False,
) -> Module:
    with files.open_unchanging(path) as file:
        model = _parse(file, Location(path.name))
        module = convert(model, path.name, ExternalData(path, file, mmap), weights, shapes)
    if path.stat().st_size > _LARGE_BYTES:
        gc.collect()  # The importer's cycles hold weights that folding will replace.
    return module


def _parse(file: BinaryIO, place: Location) -> onnx.ModelProto:
    head = file.read(64)
    other = [kind for start, kind in _SIGNATURES.items() if head.lstrip().startswith(start)]
    if kind := _IDENTIFIERS.get(head[4:8], "".join(other)):
        raise place.error(f"not an ONNX model: it is {kind}")
    try:
        return lazy_parser.parse(file)
    except DecodeError:
        raise place.error("not an ONNX model, or a truncated one: it does not parse") from None


def convert(
    model: onnx.ModelProto,
    name: str,
    external: ExternalData | None = None,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
) -> Module:
    """`name` is for locations."""
    place = Location(name)
    if not model.HasField("graph") or not model.graph.output:
        raise place.error("not an ONNX model, or a truncated one: it has no graph with outputs")
    if not model.opset_import:
        raise place.error("the model names no opset; it may be truncated")
    if (opset := opsets_of(model.opset_import).get("", 0)) > NEWEST_OPSET:
        raise place.error(f"its opset is {opset}; mlrt reads {OLDEST_OPSET} to {NEWEST_OPSET}")
    functions = Functions()
    try:
        importer = Importer(model, name, external, weights or TrainableWeights())
        _main(Node(Scope(functions, place), place, ()), importer, model, shapes or InputShapes())
    except RuleError as error:
        raise place.error(str(error)) from None
    except Mismatch as error:
        raise ProgramError(str(error)) from None
    # Leave out the bodies that were built for types that proved too narrow.
    module = Module({f.name: f for f in Module(functions.made).bottom_up([ENTRY])})
    verify(module)
    return module


def _main(node: Node, importer: Importer, model: onnx.ModelProto, shapes: InputShapes) -> None:
    graph = model.graph
    stored = importer.stored(graph)
    infos = [x for x in graph.input if x.name not in stored or model.ir_version >= _DEFAULTS_SINCE]
    shapes.check_names([text(info.name) for info in infos])
    labeller = Labeller(taken=shapes.dimension_names)
    inputs: dict[str, Value] = {}
    for info in sorted(infos, key=lambda info: info.name in stored):
        try:
            if info.name in inputs:
                raise RuleError("it is an input twice")
            type = tensors.declared(info.type)
            if (name := text(info.name)) in shapes.by_name:
                type = shapes.input_type(name, type)
            else:
                type = labeller.distinct(type)
            tensors.check_tensor_size(type)
            if info.name in stored:
                type = OptionalType(types.anonymous(type))
        except RuleError as error:
            raise importer.place(info.name).error(str(error)) from None
        inputs[info.name] = node.scope.parameter(type)
        inputs[info.name].name = name
    outputs = list(dict.fromkeys(info.name for info in graph.output))

    def build(overridden: bool, inner: Node) -> Sequence[Value]:
        values: dict[str, Value | None] = dict(inputs)
        for name, value in importer.initializers(inner.scope, graph).items():
            values[name] = value
            if overridden and name in inputs:
                values[name] = inner.emit("mlrt.optional_get", inputs[name], value)
        frame = attrs.evolve(importer.frame, values=importer.frame.values.new_child(values))
        return importer.run(inner, frame, graph.node, outputs)

    # Most calls override nothing, and get a copy of the graph in which the weights are constants.
    given = [node.emit("mlrt.optional_has", x) for name, x in inputs.items() if name in stored]
    if given:
        anything = node.emit("np.any", node.emit("np.stack", *given))
        results = control_flow.choose(
            node, anything, [functools.partial(build, o) for o in (False, True)]
        )
    else:
        results = build(False, node)
    # Declared output shapes are often stale, so inferred ones stand in for them.
    named = dict(zip(map(text, outputs), results, strict=True))
    node.scope.define(ENTRY, {x.name: x for x in inputs.values()}, named, exported=True)
