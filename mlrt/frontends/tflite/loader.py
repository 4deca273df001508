"""Loads a TFLite file as a module, with an exported function for each entry point."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from mlrt import files
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.tflite import pruning, reader, registry
from mlrt.frontends.tflite.context import ImportContext
from mlrt.frontends.tflite.entry_points import export_subgraph, list_entry_points
from mlrt.frontends.tflite.input_types import candidate_input_types
from mlrt.frontends.tflite.schema import Model
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir.graph import Location, Module
from mlrt.ir.verify import verify
from mlrt_ops.core.types import RuleError

# Advice for unsupported operators, by the prefix of their names.
_HINTS = {
    "custom Flex": "Flex operators are TensorFlow's own: convert with TFLITE_BUILTINS alone",
    "custom edgetpu": "load the model from before it was compiled for the Edge TPU",
}


def load(
    path: Path,
    weights: TrainableWeights | None = None,
    shapes: InputShapes | None = None,
    mmap: bool = False,
    outputs: OutputSelection | None = None,
) -> Module:
    """Import and verify a model. Raises ProgramError if it is damaged or unsupported.

    `weights` selects the constants that become variables, and `shapes` overrides input shapes. With
    `mmap`, constants are views of the mapped file. `outputs` replaces the model's own.
    """
    location, data = Location(path.name), files.read_aligned(path, mmap)
    try:
        model = reader.read(data)
        entries, shapes = list_entry_points(model), shapes or InputShapes()
        if outputs:
            model, entries = pruning.select_outputs(model, entries, outputs)
        _check_operators_supported(model)
        context = ImportContext(model, path.name, len(data), weights or TrainableWeights())
        shapes.check_names(dict.fromkeys(name for entry in entries for name, _ in entry.inputs))
        for subgraph in dict.fromkeys(entry.subgraph for entry in entries):
            subgraph_entries = [entry for entry in entries if entry.subgraph == subgraph]
            export_subgraph(
                context, subgraph_entries, candidate_input_types(model, subgraph_entries, shapes)
            )
    except RuleError as error:
        raise location.error(str(error)) from None
    module = Module(context.module.functions)
    verify(module)
    return module


def _check_operators_supported(model: Model) -> None:
    """Raise one error that lists every operator with no translator."""
    counts = Counter(op.name for subgraph in model.subgraphs for op in subgraph.operators)
    unsupported = sorted(counts.keys() - registry.OPERATORS.keys())
    if not unsupported:
        return
    listing = ", ".join(
        f"{name} ({counts[name]} {'nodes' if counts[name] > 1 else 'node'})" for name in unsupported
    )
    hints = [
        hint
        for prefix, hint in _HINTS.items()
        if any(name.startswith(prefix) for name in unsupported)
    ]
    raise RuleError("; ".join([f"unsupported operators: {listing}", *hints]))
