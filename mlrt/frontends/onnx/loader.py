"""The ONNX importer's entry points: they check a model, and build its main function."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from mlrt import files
from mlrt.errors import ProgramError
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.limits import check_tensor_size
from mlrt.frontends.onnx import lazy_parser, pruning
from mlrt.frontends.onnx.branch_builder import emit_branches
from mlrt.frontends.onnx.external_data import ExternalData
from mlrt.frontends.onnx.importer import Importer
from mlrt.frontends.onnx.node import Node
from mlrt.frontends.onnx.operator_resolution import opsets_of
from mlrt.frontends.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from mlrt.frontends.onnx.scope import ModuleState, OperandMismatch, Scope
from mlrt.frontends.onnx.type_protos import decode_name
from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.dim_labels import Labeller
from mlrt.ir.graph import ENTRY, Location, Module, Value
from mlrt.ir.verify import verify
from mlrt_ops.core import types
from mlrt_ops.core.types import OptionalType, RuleError

# From this IR version on, an initializer that is also an input is that input's default. Earlier
# versions had to list every initializer as an input.
_DEFAULTS_SINCE_IR_VERSION = 4
# Files that are often mistaken for ONNX models, so that the error can say what a file is.
_MAGIC_NUMBERS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch or Keras checkpoint",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x93NUMPY": "a NumPy array",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
}
# A FlatBuffers file has its magic number in bytes 4 to 8.
_FLATBUFFER_IDENTIFIERS = {b"TFL3": "a TFLite model", b"ORTM": "in onnxruntime's own .ort format"}
_HEAD_BYTES = 64  # Enough for a magic number, even after some white space.


def load(
    path: Path,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
    mmap: bool = False,
    outputs: OutputSelection | None = None,
) -> Module:
    """Import an .onnx file as a verified, unoptimised module. `outputs` replaces its own."""
    with files.open_unchanging(path) as file:
        model = _parse(file, Location(path.name))
        if outputs and model.graph.output:
            pruning.select_outputs(model.graph, outputs)
        return convert(model, path.name, ExternalData(path, file, mmap), weights, shapes)


def _parse(file: BinaryIO, location: Location) -> onnx.ModelProto:
    """Parse an ONNX file. If it is in another known format, the error names that format."""
    head = file.read(_HEAD_BYTES)
    formats = [kind for start, kind in _MAGIC_NUMBERS.items() if head.lstrip().startswith(start)]
    if kind := _FLATBUFFER_IDENTIFIERS.get(head[4:8], "".join(formats)):
        raise location.error(f"not an ONNX model: it is {kind}")
    try:
        return lazy_parser.parse(file)
    except (DecodeError, UnicodeDecodeError):  # The second is from protobuf in pure Python.
        raise location.error("not an ONNX model, or a truncated one: it does not parse") from None


def convert(
    model: onnx.ModelProto,
    file_name: str,
    external: ExternalData | None = None,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
) -> Module:
    """Import a parsed model as a verified, unoptimised module.

    `file_name` is used only in locations. Without `external`, external data is refused.
    """
    location = Location(file_name)
    if not model.HasField("graph") or not model.graph.output:
        raise location.error("not an ONNX model, or a truncated one: it has no graph with outputs")
    if not model.opset_import:
        raise location.error("the model names no opset; it may be truncated")
    if (opset := opsets_of(model.opset_import).get("", 0)) > NEWEST_OPSET:
        raise location.error(f"its opset is {opset}; mlrt reads {OLDEST_OPSET} to {NEWEST_OPSET}")
    try:
        importer = Importer(model, file_name, external, weights or TrainableWeights())
        state = ModuleState(maps=importer.maps)
        root = Node(Scope(state, location), location, ())
        _build_main(root, importer, model, shapes or InputShapes())
    except RuleError as error:
        raise location.error(str(error)) from None
    except OperandMismatch as error:
        raise ProgramError(str(error)) from None
    # Keep only reachable functions. A loop body that was rebuilt leaves its callees behind.
    module = Module({f.name: f for f in Module(state.functions).bottom_up([ENTRY])})
    verify(module)
    return module


def _build_main(
    node: Node, importer: Importer, model: onnx.ModelProto, shapes: InputShapes
) -> None:
    """Emit the model's graph into the scope of `node`, and finish that as the entry function."""
    graph = model.graph
    initializers = importer.read_initializers(graph)
    has_defaults = model.ir_version >= _DEFAULTS_SINCE_IR_VERSION
    infos = [info for info in graph.input if has_defaults or info.name not in initializers]
    inputs = _declare_inputs(node.scope, importer, infos, initializers, shapes)
    output_names = list(dict.fromkeys(info.name for info in graph.output))

    def emit_graph(use_overrides: bool, inner: Node) -> Sequence[Value]:
        values: dict[str, Value | None] = dict(inputs)
        for name, value in importer.emit_initializers(inner.scope, graph).items():
            values[name] = value
            if use_overrides and name in inputs:
                values[name] = inner.emit("mlrt.optional_get", inputs[name], value)
        return importer.emit_nodes(inner, importer.root_env.nest(values), graph.node, output_names)

    # Most calls override no default. They get a copy of the graph in which those are constants.
    override_flags = [
        node.emit("mlrt.optional_has", x) for name, x in inputs.items() if name in initializers
    ]
    if override_flags:
        any_override = node.emit("np.any", node.emit("np.stack", *override_flags))
        builders = [functools.partial(emit_graph, flag) for flag in (False, True)]
        results = emit_branches(node, any_override, builders)
    else:
        results = emit_graph(use_overrides=False, inner=node)
    # Declared output shapes are often stale, so the signature takes the inferred ones.
    outputs = dict(zip(map(decode_name, output_names), results, strict=True))
    node.scope.finish(ENTRY, {x.name: x for x in inputs.values()}, outputs, exported=True)


def _declare_inputs(
    scope: Scope,
    importer: Importer,
    infos: Sequence[onnx.ValueInfoProto],
    initializers: Container[str],
    shapes: InputShapes,
) -> dict[str, Value]:
    """Make a parameter for each input. One that has an initializer is optional, and comes last."""
    shapes.check_names([decode_name(info.name) for info in infos])
    labeller = Labeller(taken=shapes.dimension_names)
    inputs: dict[str, Value] = {}
    for info in sorted(infos, key=lambda info: info.name in initializers):
        name = decode_name(info.name)
        try:
            if info.name in inputs:
                raise RuleError("it is an input twice")
            type = importer.input_type(info)
            if name in shapes.by_name:
                type = shapes.input_type(name, type)
            else:
                type = labeller.distinct(type)
            check_tensor_size(type)
            if info.name in initializers:
                type = OptionalType(types.erase_dim_names(type))
        except RuleError as error:
            raise importer.locate(info.name).error(str(error)) from None
        inputs[info.name] = scope.parameter(type)
        inputs[info.name].name = name
    return inputs
