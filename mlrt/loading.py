"""Loads a file or text as a compiled module, whatever its format, and saves a module to a file.

Each format's code is imported on first use, so that a process starts sooner.
"""

from __future__ import annotations

import gc
from pathlib import Path

import attrs

from mlrt import files, passes
from mlrt.bytecode import layout
from mlrt.errors import ProgramError, escape_controls
from mlrt.extras import needs_extra
from mlrt.frontends.input_shapes import InputShapes
from mlrt.frontends.output_selection import OutputSelection
from mlrt.frontends.trainable import TrainableWeights
from mlrt.ir import omitted, registry
from mlrt.ir.graph import Module
from mlrt_ops.host import spill
from mlrt_ops.host.garbage import collector_paused
from mlrt_ops.kernels.creation import CONST

_SUFFIXES = (".mlrt", ".mlir", ".onnx", ".tflite")
_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_SAVED_MODEL_PACKAGES = ("cramjam", "google_crc32c", "tensorboard")  # Every import needs these.
_ORT_IDENTIFIER = b"ORTM"  # A flatbuffer has its identifier after its first four bytes.
_ORT_ADVICE = "this is onnxruntime's own .ort format; load the .onnx file that it was made from"
_KERAS_ADVICE = "export a Keras model with `model.export(folder)`, and load that folder"
_TORCH_ADVICE = "pass a PyTorch module to `mlrt.from_torch`, or load its ONNX export"
# What to do instead, for the formats that people bring most often.
_ADVICE = {
    ".h5": _KERAS_ADVICE,
    ".hdf5": _KERAS_ADVICE,
    ".keras": _KERAS_ADVICE,
    ".pb": "a SavedModel's graph is named saved_model.pb; "
    "a frozen graph has no signature, so save it with `tf.compat.v1.saved_model.simple_save`",
    ".pt": _TORCH_ADVICE,
    ".pt2": _TORCH_ADVICE,
    ".pth": _TORCH_ADVICE,
}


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
        raise _file_error(path, f"cannot read it: {error.strerror or error}") from error
    except MemoryError as error:
        raise _file_error(path, "it does not fit in memory") from error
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
        return _import_saved_model(_find_saved_model(path), options)
    if path.name.lower() in _SAVED_MODEL_FILES:
        return _import_saved_model(path, options)
    with path.open("rb") as file:
        header = file.read(len(files.LFS_POINTER))
    if header.startswith(layout.MAGIC) or suffix in (".mlrt", ".mlir"):
        _refuse_import_options(path, options)
    if header.startswith(layout.MAGIC):
        return _read_bytecode(path, options)
    _refuse_other_files(path, suffix, header)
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
        raise _file_error(path, f"line {line} is not UTF-8 text") from None
    # Only the file's name: locations are saved with the program, and must not hold local paths.
    return compile_text(text, path.name, options.placeholders)


def _refuse_other_files(path: Path, suffix: str, header: bytes) -> None:
    """Raise if the file's suffix or its first bytes show that it is no model that mlrt can read."""
    if suffix == ".ort" or header[4:8] == _ORT_IDENTIFIER:
        raise _file_error(path, _ORT_ADVICE)
    if suffix not in _SUFFIXES:
        formats = f"unknown kind of file; mlrt loads {', '.join(_SUFFIXES)} and SavedModels"
        raise _file_error(path, f"{formats}; {_ADVICE[suffix]}" if suffix in _ADVICE else formats)
    if not header:
        raise _file_error(path, "the file is empty")
    if header == files.LFS_POINTER:
        raise _file_error(
            path, "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
        )


def _find_saved_model(folder: Path) -> Path:
    """The graph file of the SavedModel in `folder`, or else in its highest numbered subfolder."""
    entries = sorted(folder.iterdir())
    versions = [x for x in entries if x.name.isascii() and x.name.isdigit() and x.is_dir()]
    newest = max(versions, key=lambda version: int(version.name), default=None)
    for candidates in (entries, sorted(newest.iterdir()) if newest else []):
        if graphs := [x for x in candidates if x.name.lower() in _SAVED_MODEL_FILES]:
            return graphs[0]
    if newest:  # An older version would silently be another model.
        raise _file_error(newest, "this is the newest version, but it has no saved_model.pb")
    problem = "this folder holds no model: it has no saved_model.pb, and no numbered versions"
    others = (
        x for x in entries if x.suffix.lower() in _SUFFIXES or (x / "saved_model.pb").exists()
    )
    if other := next(others, None):
        raise _file_error(folder, f"{problem}; did you mean {other}?")
    raise _file_error(folder, problem)


def _import_saved_model(graph_file: Path, options: LoadOptions) -> Module:
    try:
        from mlrt.frontends import saved_model
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _SAVED_MODEL_PACKAGES:
            raise
        raise _file_error(graph_file, f"reading it {needs_extra('saved-model')}") from None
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
        raise _file_error(
            path,
            "its code may rely on the shapes that it declares, so they cannot be replaced; "
            "load the original model with `shapes`, and save that",
        )
    if options.outputs:
        raise _file_error(
            path,
            "a compiled program does not keep the names of its intermediate tensors; "
            "load the original model with `outputs`, and save that",
        )
    if options.weights:
        raise _file_error(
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
        raise _file_error(path, f"reading TFLite {needs_extra('tflite')}") from None
    return tflite.load(path, options.weights, options.shapes, options.mmap, options.outputs)


def save_module(module: Module, path: Path) -> None:
    """Write a module atomically: as text if the suffix is .mlir, and otherwise as bytecode."""
    from mlrt.bytecode import writer
    from mlrt.text import printer

    suffix = path.suffix.lower()
    if suffix in (".onnx", ".tflite"):
        raise _file_error(path, "mlrt saves programs as .mlrt, or as .mlir text")
    module = omitted.as_functions(module)
    try:
        with files.atomic_write(path) as file:
            if suffix == ".mlir":
                file.write(printer.print_module(module).encode())
            else:
                writer.write(module, file)
    except OSError as error:
        raise _file_error(path, f"cannot write it: {error.strerror or error}") from error
    except UnicodeEncodeError as error:
        raise _file_error(path, f"a string cannot be written as UTF-8: {error.reason}") from None


def _file_error(path: Path, message: str) -> ProgramError:
    return ProgramError(escape_controls(f"{path}: {message}"))
