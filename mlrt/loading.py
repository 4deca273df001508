"""Loads a file or text as a compiled module, whatever its format, and saves a module to a file.

Each format's code is imported on first use, so that a process starts sooner.
"""

from __future__ import annotations

import gc
from pathlib import Path

import attrs

from mlrt import files, passes
from mlrt.bytecode import layout
from mlrt.errors import ProgramError
from mlrt.extras import needs_extra
from mlrt.frontends import file_kinds
from mlrt.frontends.file_kinds import file_error
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import omitted, registry
from mlrt.ir.graph import Module
from mlrt_ops.host import spill
from mlrt_ops.host.garbage import collector_paused
from mlrt_ops.kernels.creation import CONST

_SAVED_MODEL_PACKAGES = ("cramjam", "google_crc32c", "tensorboard")  # Every import needs these.


@attrs.frozen
class LoadOptions:
    """The options of `mlrt.load` and of the command line that affect how a file is read."""

    weights: TrainableWeights = attrs.Factory(TrainableWeights)
    shapes: InputShapes = attrs.Factory(InputShapes)
    mmap: bool = False  # Map weights from the file instead of copying them.
    # Accept unregistered kernels as placeholders, for a module that is only to be inspected.
    placeholders: bool = False
    outputs: OutputSelection = attrs.Factory(OutputSelection)


def compile_text(text: str, file: str = "<text>", placeholders: bool = False) -> Module:
    """Parse and optimise a program's text. `file` names the text in error messages."""
    if not isinstance(text, str):
        raise ProgramError(
            f"parse takes text, not {type(text).__name__}; for a file, use mlrt.load"
        )
    from mlrt.text import parser

    module = parser.parse(text, file, placeholders)
    # The passes need each kernel's effects and cost, which a placeholder lacks.
    if not (placeholders and unregistered_kernels(module)):
        module = passes.optimize(module)
    return omitted.from_functions(module)


def unregistered_kernels(module: Module) -> list[str]:
    """Return the sorted names of the module's placeholder kernels."""
    names = {op.name for function in module.functions.values() for op in function.ops}
    return sorted(filter(registry.is_unregistered, names))


def compile_file(path: Path, options: LoadOptions) -> Module:
    """Read, and if necessary compile, a file of any format, or a SavedModel's folder."""
    try:
        with collector_paused:
            module = _compile_by_format(path, path.suffix.lower(), options)
            settle_constants(module)
    except OSError as error:
        raise file_error(path, f"cannot read it: {error.strerror or error}") from error
    except MemoryError as error:
        raise file_error(path, "it does not fit in memory") from error
    gc.collect(0)  # Frees the unoptimised module, and the weights that folding has replaced.
    options.weights.check_patterns_matched()
    return module


def settle_constants(module: Module) -> None:
    """Move the large constants to spill files, and release the pages that loading has read."""
    ops = [op for f in module.functions.values() for op in f.ops if op.definition is CONST]
    # Functions may share a constant, which is then saved and packed only once.
    arrays = {id(op.attributes["value"]): op.attributes["value"] for op in ops}
    settled = {key: spill.settle(array) for key, array in arrays.items()}
    for op in ops:
        op.attributes = {**op.attributes, "value": settled[id(op.attributes["value"])]}


def _compile_by_format(path: Path, suffix: str, options: LoadOptions) -> Module:
    """Choose the reader: bytecode is recognised by its magic number, the rest by their suffix."""
    if path.is_dir():
        return _import_saved_model(file_kinds.find_saved_model(path), options)
    if path.name.lower() in file_kinds.SAVED_MODEL_FILES:
        return _import_saved_model(path, options)
    with path.open("rb") as file:
        header = file.read(len(files.LFS_POINTER))
    if header.startswith(layout.MAGIC) or suffix in (".mlrt", ".mlir"):
        _refuse_import_options(path, options)
    if header.startswith(layout.MAGIC):
        return _read_bytecode(path, options)
    file_kinds.refuse_other_files(path, suffix, header)
    if suffix == ".mlrt":
        return _read_bytecode(path, options)
    if suffix == ".onnx":
        from mlrt.frontends import onnx

        return passes.optimize(
            onnx.load(path, options.weights, options.shapes, options.mmap, options.outputs)
        )
    if suffix == ".tflite":
        return passes.optimize(_import_tflite(path, options))
    try:
        text = files.decode_text(files.read_bytes(path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise file_error(path, f"line {line} is not UTF-8 text") from None
    # Only the file's name: locations are saved with the program, and must not hold local paths.
    return compile_text(text, path.name, options.placeholders)


def _import_saved_model(graph_file: Path, options: LoadOptions) -> Module:
    try:
        from mlrt.frontends import saved_model
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _SAVED_MODEL_PACKAGES:
            raise
        raise file_error(graph_file, f"reading it {needs_extra('saved-model')}") from None
    module = saved_model.load(
        graph_file, options.weights, options.shapes, options.mmap, options.outputs
    )
    return attrs.evolve(passes.optimize(module), omitted=module.omitted)


def _read_bytecode(path: Path, options: LoadOptions) -> Module:
    from mlrt.bytecode import reader

    return omitted.from_functions(reader.read(path, options.mmap, options.placeholders))


def _refuse_import_options(path: Path, options: LoadOptions) -> None:
    """Raise if `options` asks for something that a compiled program cannot provide."""
    if options.shapes.by_name:
        raise file_error(
            path,
            "its code may rely on the shapes that it declares, so they cannot be replaced; "
            "load the original model with `shapes`, and save that",
        )
    if options.outputs:
        raise file_error(
            path,
            "a compiled program does not keep the names of its intermediate tensors; "
            "load the original model with `outputs`, and save that",
        )
    if options.weights:
        raise file_error(
            path,
            "compiling has folded its weights, so they cannot become variables; "
            "load the original model with `trainable`, and save that",
        )


def _import_tflite(path: Path, options: LoadOptions) -> Module:
    try:
        from mlrt.frontends import tflite
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("tflite", "flatbuffers"):
            raise
        raise file_error(path, f"reading TFLite {needs_extra('tflite')}") from None
    return tflite.load(path, options.weights, options.shapes, options.mmap, options.outputs)


def save_module(module: Module, path: Path) -> None:
    """Write a module atomically: as text if the suffix is .mlir, and otherwise as bytecode."""
    from mlrt.bytecode import writer
    from mlrt.text import printer

    suffix = path.suffix.lower()
    if suffix in (".onnx", ".tflite"):
        raise file_error(path, "mlrt saves programs as .mlrt, or as .mlir text")
    module = omitted.as_functions(module)
    try:
        with files.atomic_write(path) as file:
            if suffix == ".mlir":
                file.write(printer.print_module(module).encode())
            else:
                writer.write(module, file)
    except OSError as error:
        raise file_error(path, f"cannot write it: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        raise file_error(path, f"a string cannot be written as UTF-8: {error.reason}") from None
