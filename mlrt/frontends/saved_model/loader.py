"""Loads a SavedModel as a module, with an exported function for each signature."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from mlrt.errors import InputError, ProgramError, abridge, escape_controls
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.output_selection import OutputSelection, selection_error
from mlrt.frontends.saved_model import signatures
from mlrt.frontends.saved_model.context import ImportContext, Node, Scope
from mlrt.frontends.saved_model.duplicates import structure_of
from mlrt.frontends.saved_model.folder import DamagedFile, ModelFolder
from mlrt.frontends.saved_model.graph import Endpoint, Graph, NodeDef
from mlrt.frontends.saved_model.inner_tensors import select_outputs
from mlrt.frontends.saved_model.pruning import NOTHING, Step
from mlrt.frontends.saved_model.signatures import DEFAULT_KEY, SignatureDef
from mlrt.frontends.saved_model.translation import (
    MALFORMED,
    Unsupported,
    translate_graph,
    translate_signature,
)
from mlrt.frontends.saved_model.values import Output, Stored, Variable
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import control
from mlrt.ir.builder import Builder
from mlrt.ir.graph import ENTRY, SCHEDULED, Location, Module, Port, Signature
from mlrt.ir.verify import verify
from mlrt_ops.core import types
from mlrt_ops.core.attributes import FunctionRef
from mlrt_ops.core.dtypes import STRING
from mlrt_ops.core.types import RuleError

_log = logging.getLogger("mlrt")

# A function on strings is not split into streams. Its many small ops hold the GIL, so they cannot
# overlap, and their unknown sizes would make each look worth a stream.
_NO_STREAMS = SCHEDULED - 1

# Advice for unsupported operators, by a part of their names.
_HINTS = {
    "PyFunc": "mlrt never runs Python from a model",
    "File": "mlrt never lets a model touch files",
    "XlaCallModule": "this is JAX code, which jax2tf stores as StableHLO",
    "Cudnn": "export the model on a machine with no GPU",
}


def load(
    graph_file: Path,
    weights: TrainableWeights,
    shapes: InputShapes,
    mmap: bool,
    outputs: OutputSelection,
) -> Module:
    """Import and verify the model around `graph_file`, which is its saved_model.pb.

    A signature that cannot be imported is left out with a warning, and the module notes why. Raises
    `ProgramError` if that leaves none, or if a file is damaged.
    """
    folder = ModelFolder(graph_file)
    meta_graph = folder.read_meta_graph()
    try:
        context = ImportContext(folder, meta_graph, weights, mmap)
        by_key = signatures.list_signatures(meta_graph)
        if not by_key:
            raise RuleError("it has no signature; pass `signatures` to `tf.saved_model.save`")
        _run_initializers(context, meta_graph)
    except MALFORMED as error:
        raise folder.error(graph_file.name, str(error)) from error
    if outputs:
        by_key = _entry_only(by_key)
    shapes.check_names(dict.fromkeys(name for x in by_key.values() for name in x.inputs))
    context.trusts_declared_sizes = not shapes.by_name
    exporter = _Exporter(context, shapes, outputs)
    omitted = exporter.export_all(by_key)
    if context.bundle is not None:
        context.bundle.check_unread()
    if len(omitted) == len(by_key):
        reasons = "\n".join(f"signature {key!r}: {reason}" for key, reason in omitted.items())
        raise ProgramError(abridge(escape_controls(f"{graph_file.parent}: {reasons}")))
    for key, reason in omitted.items():
        message = f"{graph_file.parent}: the signature {key!r} is left out: {reason}"
        _log.warning("%s", abridge(escape_controls(message)))
    if DEFAULT_KEY in omitted and ENTRY not in by_key:
        omitted[ENTRY] = omitted[DEFAULT_KEY]
    module = Module(context.module.functions, omitted=omitted)
    verify(module)
    return module


def _entry_only(by_key: Mapping[str, SignatureDef]) -> dict[str, SignatureDef]:
    if DEFAULT_KEY not in by_key and len(by_key) > 1:
        raise selection_error(f"the model has several signatures, but no {DEFAULT_KEY!r}")
    return dict([next(iter(by_key.items()))])


def _string(text: str) -> Stored:
    return Stored(lambda: np.array(text, STRING))


def _run_initializers(context: ImportContext, meta_graph: Any) -> None:
    """Restore the variables and fill the tables, by translating the nodes that would do so."""
    saver, fed = meta_graph.saver_def, dict(context.assets)
    restore = [saver.restore_op_name] if saver.restore_op_name else []
    if restore:
        fed[saver.filename_tensor_name] = "variables/variables"
    for targets in (restore, signatures.initializer_nodes(meta_graph)):
        graph = Graph("the graph", context.library.nodes, [*map(Endpoint.parse, fed)], [], targets)
        scope = Scope(context, Builder(Signature("", (), ()), {}), is_initializer=True)
        translate_graph(scope, context.pruner.plan(graph, NOTHING), [*map(_string, fed.values())])


@attrs.frozen
class _Exporter:
    """Adds the exported functions to the module."""

    context: ImportContext
    shapes: InputShapes
    outputs: OutputSelection
    _by_structure: dict[Hashable, str] = attrs.Factory(dict)  # The functions that hold ops.

    def export_all(self, by_key: Mapping[str, SignatureDef]) -> dict[str, str]:
        """Export each signature that can be translated, and return why the others cannot.

        A variable is taken for a constant until a signature is found to write it. Then all are
        translated again.
        """
        context = self.context
        while True:
            context.module.functions.clear()
            self._by_structure.clear()
            omitted: dict[str, str] = {}
            written: set[Variable] = set()
            for key, signature in by_key.items():
                is_entry = key == DEFAULT_KEY and ENTRY not in by_key
                if reason := self._try_export([ENTRY, key] if is_entry else [key], signature):
                    omitted[key] = reason
                else:
                    written |= context.written
            if written <= context.mutable:
                return omitted
            context.mutable |= written

    def _try_export(self, names: Sequence[str], signature: SignatureDef) -> str | None:
        """Export a signature under each of `names`. Returns the reason if that is impossible."""
        context = self.context
        context.reset_budget()
        context.written = set()
        existing = len(context.module.functions)
        try:
            self._export(names, signature)
        except (DamagedFile, InputError):
            raise
        except (ProgramError, *MALFORMED) as error:
            for name in list(context.module.functions)[existing:]:
                del context.module.functions[name]
            return str(error)
        return None

    def _export(self, names: Sequence[str], signature: SignatureDef) -> None:
        context, module = self.context, self.context.module
        location = Location(context.folder.graph_file.name)
        graph = signature.graph(context.library.nodes, list(context.assets))
        if self.outputs:
            graph = select_outputs(context, graph, self.outputs)
        plan = context.pruner.plan(graph, range(len(graph.results)))
        ports = [self._port(name, info) for name, info in signature.inputs.items()]
        result_names = self.outputs.names or list(signature.outputs)

        builder = module.start(names[0], ports, location, exported=True)
        step, scope = Step(NodeDef("", ""), NOTHING, NOTHING), Scope(context, builder)
        arguments: list[Output] = [*builder.params, *map(_string, context.assets.values())]
        try:
            results = translate_signature(
                Node(builder, location, step, graph, scope), plan, arguments
            )
        except Unsupported:
            raise RuleError(_list_unsupported(context.pruner.unsupported(plan))) from None
        if any(types.dtype_of(value.type) == STRING for op in builder.ops for value in op.operands):
            builder.signature = attrs.evolve(builder.signature, cost_threshold=_NO_STREAMS)
        module.finish(builder, list(zip(result_names, results, strict=True)))

        structure = structure_of(module.functions[names[0]], module.functions)
        callee = self._by_structure.setdefault(structure, names[0])
        for name in names:
            if name != callee:
                builder = module.start(name, ports, location, exported=True)
                call = {"callee": FunctionRef(callee)}
                returns = builder.emit(control.CALL, builder.params, call, location)
                module.finish(builder, list(zip(result_names, returns, strict=True)))

    def _port(self, name: str, info: Any) -> Port:
        try:
            declared = signatures.declared_type(info)
        except RuleError as error:
            raise RuleError(f"input {name!r}: {error}") from None
        is_replaced = name in self.shapes.by_name
        return Port(name, self.shapes.input_type(name, declared) if is_replaced else declared)


def _list_unsupported(counts: Counter[str]) -> str:
    listing = ", ".join(
        f"{name} ({count} {'nodes' if count > 1 else 'node'})"
        for name, count in sorted(counts.items())
    )
    hints = [hint for part, hint in _HINTS.items() if any(part in name for name in counts)]
    return "; ".join([f"unsupported operators: {listing}", *hints])
